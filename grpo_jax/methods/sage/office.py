"""An incident desk and a mailbox, as functions for code: they return values, not prose."""

import collections
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.tasks.enron.mailbox import MailIndex, MailQuery
from grpo_jax.tasks.incidents.desk import FIELDS, Desk, Snapshot, normalise
from grpo_jax.tools.functions import FunctionTool, ToolError, no_such_tool, tool_result
from grpo_jax.types import Message, Session, Task, ToolCall

Effects = collections.Counter[tuple[str, ...]]
CHANGING = ("assign", "resolve", "send")
# What the model is told of each tool, besides its signature. Prompts are kept short.
_DESCRIPTIONS = {"find": "open ids"}


@dataclass(frozen=True)
class OfficeData:
    """The incidents and the mail, which all episodes share and none changes."""

    snapshot: Snapshot
    mail: MailIndex
    mailbox: str


class Office:
    """One episode's copy of the world. All its methods but `effects` are the agent's tools."""

    def __init__(self, world: OfficeData) -> None:
        self._world, self._desk = world, Desk(world.snapshot)
        self._sent: list[tuple[str, str]] = []

    def find(self, caller: str) -> list[str]:
        """Returns the ids of a caller's open incidents."""
        found = self._desk.find({"caller": caller})
        return [id for id in found if self._desk.history(id)[-1].is_open]

    def get(self, id: str, field: str) -> str:
        """Returns one field of an incident."""
        if normalise(field) not in FIELDS:
            raise ToolError(f"the field is one of {', '.join(FIELDS)}")
        return getattr(self._desk.history(id)[-1], normalise(field))

    def assign(self, id: str, group: str = "", assignee: str = "") -> None:
        """Gives an incident to a group, a person, or both."""
        self._desk.assign(id, group, assignee)

    def resolve(self, id: str) -> None:
        """Resolves an incident."""
        self._desk.resolve(id)

    def sender(self, subject: str) -> str:
        """Returns who sent the mail with this subject."""
        hits = self._world.mail.search(self._world.mailbox, MailQuery(subject=subject), 1)
        if not hits or not any(map(str.isalnum, subject)):
            raise ToolError("no such mail")
        return hits[0].sender.name

    def send(self, text: str, to: str) -> None:
        """Puts a mail in the outbox."""
        self._sent.append((to, text))

    def effects(self) -> Effects:
        """Returns how the state differs from the start: the changed fields, and the outbox."""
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
    """The `Environment` of the scenarios."""

    world: OfficeData
    instructions: str

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a fresh office for one episode."""
        yield _OfficeSession(Office(self.world), self.instructions)


class _OfficeSession:
    def __init__(self, office: Office, instructions: str) -> None:
        self.instructions, self._office = instructions, office
        self.tools = tuple(
            replace(tool.spec, description=_DESCRIPTIONS.get(name, ""))
            for name, tool in _TOOLS.items()
        )

    async def call(self, call: ToolCall) -> Message:
        return await tool_result(call, self._run(call))

    async def _run(self, call: ToolCall) -> str:
        if call.name not in _TOOLS:
            raise no_such_tool(_TOOLS)
        return await _TOOLS[call.name].run(call.arguments, {"self": self._office}, _at_once)


async def _at_once(function: Callable[[], Any]) -> Any:
    return function()
