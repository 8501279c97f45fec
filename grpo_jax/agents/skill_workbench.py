"""Runs one episode's code, and keeps account of the skills that it uses and makes."""

import json
from collections.abc import Sequence

from grpo_jax.agents.skill_library import SCENARIO, Skill
from grpo_jax.agents.skill_source import Definitions
from grpo_jax.agents.skill_trace import Trace
from grpo_jax.tools.sandbox import Interpreter, Result
from grpo_jax.types import Message, Session, Task, ToolCall


class RecordedSession:
    def __init__(self, session: Session, trace: Trace) -> None:
        self.instructions, self.tools = session.instructions, session.tools
        self._session, self._trace = session, trace

    async def call(self, call: ToolCall) -> Message:
        result = await self._session.call(call)
        if not result.is_error:
            self._trace.calls.append((call.name, json.loads(call.arguments or "{}")))
        return result


class Workbench:
    """A function counts, as used or as made, once it has run in a step that did not fail."""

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
