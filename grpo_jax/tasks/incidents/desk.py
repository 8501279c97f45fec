"""Incidents as they stood at one moment, and the tools that read and change them.

Changes go to a copy that is private to the episode. `assign` and `resolve` are not replayable.
"""

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.types import Session, Task

FIELDS = ("state", "priority", "group", "assignee", "caller", "category")
MISSING = "none"
RESOLVED = "Resolved"
_ENDED = re.compile(
    r"\b(closed|resolved|solved|cancell?ed|completed?|done|rejected|withdrawn|duplicate)\b"
)
_OPEN = re.compile(
    r"\b(new|open|re ?opened|active|(un)?assigned|acknowledged|accepted|escalated|queued|to do"
    r"|(work )?in progress|(on )?hold|pending|a?waiting|investigating)\b"
)
Changes = dict[str, dict[str, str]]  # {number: {field: its new value}}

DONE = "done"
CHANGING = ("assign", "resolve")  # Tools, and the methods of `Desk` behind them.
_INSTRUCTIONS = f"Manage incidents. Reply with the value alone, or {DONE} after a change."


@functools.cache
def is_open_state(state: str) -> bool | None:
    """Returns whether an incident in this state is open, or None if the name does not say.

    The first words decide, as in `Closed Complete` and `Awaiting Vendor`. A name with words of
    both kinds, such as `Resolved Pending Approval`, is unknown.
    """
    words = " ".join(re.findall(r"[^\W\d_]+", state.casefold()))
    if _ENDED.match(words) and not _OPEN.search(words):
        return False
    if _OPEN.match(words) and not (_ENDED.search(words) or "clos" in words):
        return True
    return None


class Event(NamedTuple):
    """An incident's fields after one update."""

    time: str  # YYYY-MM-DD HH:MM:SS
    state: str
    priority: str
    group: str
    assignee: str
    caller: str
    category: str

    @property
    def is_open(self) -> bool:
        """Returns whether the incident is open after this update."""
        return bool(is_open_state(self.state))  # The reader lets no unknown state through.


History = tuple[Event, ...]  # Oldest first.


@dataclass(frozen=True)
class Snapshot:
    """Every incident's history up to `now`. All episodes share it, and none changes it."""

    now: str
    histories: Mapping[str, History]  # By number, newest incident first.

    def value(self, field: str, text: str) -> str:
        """Returns the log's own spelling of a value, or raises `ToolError`.

        `field` is one of `FIELDS`, or "incident" for a number.
        """
        if normalise(text) not in self._values[field]:
            raise ToolError(f"no such {field}")
        return self._values[field][normalise(text)]

    @functools.cached_property
    def _values(self) -> dict[str, dict[str, str]]:
        events = [event for history in self.histories.values() for event in history]
        values = {field: {MISSING, *(getattr(e, field) for e in events)} for field in FIELDS}
        values["state"].add(RESOLVED)
        values["incident"] = set(self.histories)
        return {field: {normalise(x): x for x in sorted(values[field])} for field in values}


class Desk:
    """A private copy of a snapshot. It holds only the incidents that were changed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._changed: dict[str, History] = {}

    def history(self, id: str) -> History:
        """Returns an incident's events, with this desk's changes, oldest first."""
        number = self.snapshot.value("incident", id)
        return self._changed.get(number) or self.snapshot.histories[number]

    def find(self, filters: Mapping[str, str]) -> list[str]:
        """Returns the numbers of the incidents that have all these values now, newest first."""
        found = list({**self.snapshot.histories, **self._changed}.items())
        for field, text in filters.items():
            index, value = Event._fields.index(field), self.snapshot.value(field, text)
            found = [incident for incident in found if incident[1][-1][index] == value]
        return [number for number, _ in found]

    def assign(self, id: str, group: str = "", assignee: str = "") -> None:
        """Sets an open incident's group, assignee or both, to values that the log knows."""
        given = {"group": group, "assignee": assignee}
        values = {field: self.snapshot.value(field, text) for field, text in given.items() if text}
        if not values:
            raise ToolError("give a group or an assignee")
        self._update(id, values)

    def resolve(self, id: str) -> None:
        """Sets an open incident's state to Resolved."""
        self._update(id, {"state": self.snapshot.value("state", RESOLVED)})

    def changes(self) -> Changes:
        """Returns each field that now differs from the snapshot, by incident."""
        changes: Changes = {}
        for number, history in self._changed.items():
            for field in FIELDS:
                value = getattr(history[-1], field)
                if value != getattr(self.snapshot.histories[number][-1], field):
                    changes.setdefault(number, {})[field] = value
        return changes

    def _update(self, id: str, values: Mapping[str, str]) -> None:
        history = self.history(id)
        if not history[-1].is_open:
            raise ToolError(f"the incident is already {history[-1].state}")
        event = history[-1]._replace(time=self.snapshot.now, **values)
        self._changed[self.snapshot.value("incident", id)] = (*history, event)


def changes_of(history: History, field: str) -> list[Event]:
    """Returns the events at which the field took a new value."""
    values = [getattr(event, field) for event in history]
    return [event for i, event in enumerate(history) if i == 0 or values[i] != values[i - 1]]


def normalise(text: str) -> str:
    """Returns `text` without case, spaces, or punctuation at its ends."""
    return re.sub(r"\s+", "", text).strip(".,;:!?\"'").casefold()


class IncidentEnvironment:
    """The desk's tools, whose docstrings are what the model is told.

    They are coroutines that never wait, so the calls of one message take effect in their order.
    """

    def __init__(self, snapshot: Snapshot, max_rows: int) -> None:
        self._snapshot, self._max_rows = snapshot, max_rows
        methods = (self.get, self.history, self.find, self.count, self.assign, self.resolve)
        tools = [
            FunctionTool(method, replayable=method.__name__ not in CHANGING, bound=["desk"])
            for method in methods
        ]
        self._functions = FunctionEnvironment(tools, _INSTRUCTIONS)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session with a desk of its own."""
        yield self._functions.session({"desk": Desk(self._snapshot)})

    async def get(self, desk: Desk, id: str) -> str:
        """Show an incident."""
        event = desk.history(id)[-1]
        return ", ".join(f"{field}: {getattr(event, field)}" for field in FIELDS)

    async def history(self, desk: Desk, id: str, field: str) -> str:
        """List the values that a field has had."""
        if (field := normalise(field)) not in FIELDS:
            raise ToolError(f"the field is one of {', '.join(FIELDS)}")
        events = changes_of(desk.history(id), field)
        return "\n".join(f"{event.time[:10]}: {getattr(event, field)}" for event in events)

    async def find(
        self,
        desk: Desk,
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
        desk: Desk,
        state: str = "",
        priority: str = "",
        group: str = "",
        assignee: str = "",
        caller: str = "",
        category: str = "",
    ) -> str:
        """Count incidents."""
        return str(len(self._matching(desk, state, priority, group, assignee, caller, category)))

    async def assign(self, desk: Desk, id: str, group: str = "", assignee: str = "") -> str:
        """Hand an incident over."""
        desk.assign(id, group, assignee)
        return "Assigned."

    async def resolve(self, desk: Desk, id: str) -> str:
        """Mark an incident resolved."""
        desk.resolve(id)
        return "Resolved."

    def _matching(self, desk: Desk, *values: str) -> list[str]:
        filters = {field: value for field, value in zip(FIELDS, values, strict=True) if value}
        return desk.find(filters)
