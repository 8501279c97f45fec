"""SAGE's agent: each message is Python, and a function that ran is kept for later tasks."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from grpo_jax.agents.tool_loop import ToolLoop, drop_until_it_fits
from grpo_jax.methods.sage.library import SCENARIO, Definitions, Library, Skill
from grpo_jax.tools.python import signature
from grpo_jax.tools.sandbox import Interpreter, Result, Sandbox
from grpo_jax.types import (
    Conversation,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Task,
    ToolCall,
    Trajectory,
)

_NOTE = "trace"
DONE = "done"
NO_OUTPUT = "ok"
_FENCED = re.compile(r"^```\w*[ \t]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)


@dataclass
class Trace:
    """What happened when an episode's code ran. Verifiers and rewards read this, not its text."""

    has_code: bool = False
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # Those that succeeded.
    used: list[str] = field(default_factory=list)  # The ids of skills from the library.
    saved: list[str] = field(default_factory=list)

    def as_notes(self) -> dict[str, str]:
        """Returns the trace as a trajectory's notes."""
        return {_NOTE: json.dumps(asdict(self))}


def trace_of(trajectory: Trajectory) -> Trace:
    """Returns the trace that a trajectory's notes hold."""
    return Trace(**json.loads(trajectory.notes.get(_NOTE, "{}")))


class _RecordedSession:
    """A session that adds each successful tool call to a trace."""

    def __init__(self, session: Session, trace: Trace) -> None:
        self.instructions, self.tools = session.instructions, session.tools
        self._session, self._trace = session, trace

    async def call(self, call: ToolCall) -> Message:
        result = await self._session.call(call)
        if not result.is_error:
            self._trace.calls.append((call.name, json.loads(call.arguments or "{}")))
        return result


class _Workbench:
    """Runs one episode's code, and records the skills that it uses and makes.

    A function counts, as used or as made, once it has run in a step that did not fail.
    """

    def __init__(
        self, python: Interpreter, task: Task, given: Sequence[Skill], trace: Trace
    ) -> None:
        self.made: dict[str, Skill] = {}  # By name.
        self._python, self._task, self._trace = python, task, trace
        self._given = {skill.id: skill for skill in given}
        self._definitions = Definitions()
        self._is_loaded, self._steps = False, 0

    async def run(self, code: str) -> Result:
        if not self._is_loaded:
            # The nearest skill goes last, so that its helpers win a clash of names.
            for id, skill in reversed(self._given.items()):
                self._definitions.read(skill.source, id)
                await self._python.run(skill.source, origin=id)
        self._steps += 1
        step = f"step {self._steps}"
        self._trace.has_code |= self._definitions.read(code, step)
        result = await self._python.run(code, origin=step)
        self._is_loaded = not result.is_state_lost
        if not result.is_error:
            for origin, name in sorted(result.called):
                self._count(origin, name)
        return result

    def _count(self, origin: str, name: str) -> None:
        if origin in self._given:
            self._trace.used = sorted({*self._trace.used, origin})
        elif source := self._definitions.source(origin, name):
            replaces = next((id for id, old in self._given.items() if old.name == name), "")
            scenario = self._task.context.get(SCENARIO, "")
            self.made[name] = Skill(name, source, self._task.prompt, scenario, replaces)


@dataclass(frozen=True)
class SkillAgent:
    """An agent whose messages are Python. With a library, it saves and reuses its functions."""

    model: LanguageModel
    max_turns: int
    sandbox: Sandbox
    library: Library | None = None

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one episode, with as many of the retrieved skills as fit the context."""
        found = self.library.retrieve(memory, task) if self.library and memory is not None else []
        attempt = functools.partial(self.attempt, task, session, memory, options)
        return await drop_until_it_fits(found, attempt)

    async def attempt(
        self,
        task: Task,
        session: Session,
        memory: Memory | None,
        options: Options,
        skills: Sequence[Skill],
    ) -> Trajectory:
        """Runs one episode in which these skills are shown, and already defined."""
        messages, trace = _opening(task, session, skills), Trace()
        loop = ToolLoop(self.model, self.max_turns)
        async with self.sandbox.interpreter(_RecordedSession(session, trace)) as python:
            workbench = _Workbench(python, task, skills, trace)
            respond = functools.partial(_run_code, workbench)
            status = await loop.converse(task, messages, (), options, respond)
        if self.library and memory is not None:
            for skill in workbench.made.values():
                self.library.save(memory, skill)
                trace.saved.append(skill.id)
        answer = messages[-1].content if status == "answered" else ""
        return Trajectory((Conversation(tuple(messages)),), answer, status, notes=trace.as_notes())


async def _run_code(workbench: _Workbench, reply: Message) -> list[Message]:
    code = "".join(_FENCED.findall(reply.content)) or reply.content
    if code.strip(" \n.!").casefold() in (DONE, ""):
        return []
    result = await workbench.run(code)
    # Not a tool's message: endpoints refuse one that answers no call.
    return [Message("user", result.text or NO_OUTPUT, is_error=result.is_error)]


def _opening(task: Task, session: Session, skills: Sequence[Skill]) -> list[Message]:
    system = "\n".join(filter(None, [*map(signature, session.tools), session.instructions]))
    defined = ["Defined:", *(skill.source for skill in skills), ""] if skills else []
    return [Message("system", system), Message("user", "\n".join([*defined, task.prompt]))]
