"""An incident desk and a mailbox, as functions for code: they return values, not prose."""

import collections
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from grpo_jax.tasks.enron.mailbox import MailIndex, Query
from grpo_jax.tasks.incidents.desk import FIELDS, Desk, Snapshot, normalise
from grpo_jax.tools.functions import FunctionTool, ToolError, no_such_tool, tool_result
from grpo_jax.types import Message, Session, Task, ToolCall

Effects = collections.Counter[tuple[str, ...]]
CHANGING = ("assign", "resolve", "send")


@dataclass(frozen=True)
class World:
    """Shared by all episodes, and never changed."""

    snapshot: Snapshot
    mail: MailIndex
    mailbox: str


class Office:
    """One episode's copy of the world. The docstrings of its tools are what the model is told."""

    def __init__(self, world: World) -> None:
        self._world, self._desk = world, Desk(world.snapshot)
        self._sent: list[tuple[str, str]] = []

    def find(self, caller: str) -> list[str]:
        """open ids"""
        found = self._desk.find({"caller": caller})
        return [id for id in found if self._desk.history(id)[-1].is_open]

    def get(self, id: str, field: str) -> str:
        if normalise(field) not in FIELDS:
            raise ToolError(f"the field is one of {', '.join(FIELDS)}")
        return getattr(self._desk.history(id)[-1], normalise(field))

    def assign(self, id: str, group: str = "", assignee: str = "") -> None:
        self._desk.assign(id, group, assignee)

    def resolve(self, id: str) -> None:
        self._desk.resolve(id)

    def sender(self, subject: str) -> str:
        hits = self._world.mail.search(self._world.mailbox, Query(subject=subject), 1)
        if not hits or not any(map(str.isalnum, subject)):
            raise ToolError("no such mail")
        return hits[0].sender.name

    def send(self, text: str, to: str) -> None:
        self._sent.append((to, text))

    def effects(self) -> Effects:
        """How the final state differs from the start: changed fields, and the outbox."""
        changes = self._desk.changes()
        changed = [(id, *change) for id, fields in changes.items() for change in fields.items()]
        sent = [("mail", normalise(to), normalise(text)) for to, text in self._sent]
        return collections.Counter([*changed, *sent])


_TOOLS = {
    name: FunctionTool(getattr(Office, name), replayable=name not in CHANGING, bound=["self"])
    for name in ("find", "get", "assign", "resolve", "sender", "send")
}


@dataclass(frozen=True)
class OfficeEnvironment:
    world: World
    instructions: str

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield _OfficeSession(Office(self.world), self.instructions)


class _OfficeSession:
    def __init__(self, office: Office, instructions: str) -> None:
        self.instructions, self.tools = instructions, tuple(t.spec for t in _TOOLS.values())
        self._office = office

    async def call(self, call: ToolCall) -> Message:
        return await tool_result(call, self._run(call))

    async def _run(self, call: ToolCall) -> str:
        if call.name not in _TOOLS:
            raise no_such_tool(_TOOLS)
        return await _TOOLS[call.name].run(call.arguments, {"self": self._office}, _at_once)


async def _at_once(function: Callable[[], Any]) -> Any:
    return function()
