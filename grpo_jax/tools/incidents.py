"""The tools of an incident desk. Each episode gets a desk of its own."""

import contextlib
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace

from grpo_jax.tools.calls import ToolError
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.tools.incident_desk import FIELDS, Desk, Snapshot, changes_of, normalise
from grpo_jax.types import Session, Task

DONE = "done"
CHANGING = ("assign", "resolve")  # Tools, and the methods of `Desk` behind them.
_INSTRUCTIONS = f"Manage incidents. Reply with the value alone, or {DONE} after a change."


class IncidentEnvironment:
    """The docstrings of the tools are what the model is told.

    They are coroutines that never wait, so the calls of one message take effect in their order.
    """

    def __init__(self, snapshot: Snapshot, max_rows: int) -> None:
        self._snapshot, self._max_rows = snapshot, max_rows
        self._desks: dict[str, Desk] = {}
        methods = (self.get, self.history, self.find, self.count, self.assign, self.resolve)
        tools = [
            FunctionTool(method, replayable=method.__name__ not in CHANGING, bound=["desk"])
            for method in methods
        ]
        self._functions = FunctionEnvironment(tools, _INSTRUCTIONS)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        desk = uuid.uuid4().hex
        self._desks[desk] = Desk(self._snapshot)
        try:
            async with self._functions.open(replace(task, context={"desk": desk})) as session:
                yield session
        finally:
            del self._desks[desk]

    async def get(self, desk: str, id: str) -> str:
        """Show an incident."""
        event = self._desks[desk].history(id)[-1]
        return ", ".join(f"{field}: {getattr(event, field)}" for field in FIELDS)

    async def history(self, desk: str, id: str, field: str) -> str:
        """List the values that a field has had."""
        if (field := normalise(field)) not in FIELDS:
            raise ToolError(f"the field is one of {', '.join(FIELDS)}")
        events = changes_of(self._desks[desk].history(id), field)
        return "\n".join(f"{event.time[:10]}: {getattr(event, field)}" for event in events)

    async def find(
        self,
        desk: str,
        state: str = "",
        priority: str = "",
        group: str = "",
        assignee: str = "",
        caller: str = "",
        category: str = "",
    ) -> str:
        """List incidents."""
        found = self._matching(desk, state, priority, group, assignee, caller, category)
        more = f" and {len(found) - self._max_rows} more" if len(found) > self._max_rows else ""
        return ", ".join(found[: self._max_rows]) + more or "No incident found."

    async def count(
        self,
        desk: str,
        state: str = "",
        priority: str = "",
        group: str = "",
        assignee: str = "",
        caller: str = "",
        category: str = "",
    ) -> str:
        """Count incidents."""
        return str(len(self._matching(desk, state, priority, group, assignee, caller, category)))

    async def assign(self, desk: str, id: str, group: str = "", assignee: str = "") -> str:
        """Hand an incident over."""
        self._desks[desk].assign(id, group, assignee)
        return "Assigned."

    async def resolve(self, desk: str, id: str) -> str:
        """Mark an incident resolved."""
        self._desks[desk].resolve(id)
        return "Resolved."

    def _matching(self, desk: str, *values: str) -> list[str]:
        filters = {field: value for field, value in zip(FIELDS, values, strict=True) if value}
        return self._desks[desk].find(filters)
