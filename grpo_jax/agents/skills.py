"""SAGE's agent: each message is Python, and a function that ran is kept for later tasks."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_jax.agents.skill_library import Library, Skill
from grpo_jax.agents.skill_trace import Trace
from grpo_jax.agents.skill_workbench import RecordedSession, Workbench
from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.tools.python import signature
from grpo_jax.tools.sandbox import Sandbox
from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Task,
    Trajectory,
)

DONE = "done"
NO_OUTPUT = "ok"
_FENCED = re.compile(r"^```\w*[ \t]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class SkillAgent:
    """Without a library, it is a plain agent that acts by code."""

    model: LanguageModel
    max_turns: int
    sandbox: Sandbox
    library: Library | None = None

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        found = self.library.retrieve(memory, task) if self.library and memory is not None else []
        return await self.attempt(task, session, memory, options, found)

    async def attempt(
        self,
        task: Task,
        session: Session,
        memory: Memory | None,
        options: Options,
        skills: Sequence[Skill],
    ) -> Trajectory:
        """With these skills shown, and defined."""
        messages, trace = _opening(task, session, skills), Trace()
        loop = ToolLoop(self.model, self.max_turns)
        try:
            async with self.sandbox.interpreter(RecordedSession(session, trace)) as python:
                workbench = Workbench(python, task, skills, trace)
                respond = functools.partial(_run_code, workbench)
                status = await loop.converse(task, messages, (), options, respond)
        except ContextOverflow:
            if not skills:
                raise
            return await self.attempt(task, session, memory, options, skills[:-1])
        if self.library and memory is not None:
            for skill in workbench.made.values():
                self.library.save(memory, skill)
                trace.saved.append(skill.id)
        answer = messages[-1].content if status == "answered" else ""
        return Trajectory((Conversation(tuple(messages)),), answer, status, notes=trace.as_notes())


async def _run_code(workbench: Workbench, reply: Message) -> list[Message]:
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
