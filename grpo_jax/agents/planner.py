"""Memento's agent: a planner writes subtasks, an executor does them, and the planner goes on."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from grpo_jax.agents import planner_prompts as prompts
from grpo_jax.agents.planner_examples import Examples
from grpo_jax.agents.planner_prompts import Case, Plan, Subtask
from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    LanguageModel,
    Message,
    Options,
    Session,
    Status,
    Task,
    Trajectory,
)


@dataclass(frozen=True)
class Role:
    model: LanguageModel
    max_tokens: int  # In one turn.


@dataclass(frozen=True)
class PlannerExecutor:
    planner: Role
    executor: Role
    cycles: int = 3  # The most plans for one task.
    max_subtasks: int = 4  # In one plan.
    executor_turns: int = 4  # For one subtask. After the last, its results are the report.
    examples: Examples = field(default_factory=Examples)

    async def solve(
        self, task: Task, session: Session, cases: Sequence[Case], options: Options
    ) -> tuple[Trajectory, Case, int]:
        """Returns the episode, its own case, and how many of `cases`, best first, had room.

        The trajectory is one conversation with what both models wrote, in order. It leaves out
        the examples and the cases, whose calls and results a verifier would take for the agent's.
        """
        options = replace(options, context=task.context)
        episode = _Episode(self, task, session, list(cases), options)
        try:
            status, answer = await episode.run()
        except ContextOverflow as overflow:
            if not episode.said:
                raise ContextOverflow(f"Task {task.id}: {overflow}") from None
            status, answer = "out_of_context", ""
        opening = [Message("system", session.instructions)] if session.instructions else []
        said = Conversation((*opening, Message("user", task.prompt), *episode.said), session.tools)
        case = Case(task.prompt, tuple(episode.subtask_memory), answer)
        return Trajectory((said,), answer, status), case, len(episode.cases)


@dataclass
class _Episode:
    agent: PlannerExecutor
    task: Task
    session: Session
    cases: list[Case]
    options: Options
    subtask_memory: list[Plan] = field(default_factory=list)  # The planner's: subtasks, results.
    tool_memory: list[Message] = field(default_factory=list)  # The executor's: calls, results.
    said: list[Message] = field(default_factory=list)

    async def run(self) -> tuple[Status, str]:
        while True:
            is_last = len(self.subtask_memory) == self.agent.cycles
            reply = await self._plan(is_last)
            self.said.append(reply)
            steps = prompts.read_reply(reply)
            if isinstance(steps, str):
                return ("truncated", "") if reply.truncated else ("answered", steps)
            if is_last:
                return "out_of_turns", ""
            steps = steps[: self.agent.max_subtasks]
            self.subtask_memory.append(tuple([Subtask(s, await self._execute(s)) for s in steps]))

    async def _plan(self, is_last: bool) -> Message:
        planner = self.agent.planner
        options = replace(self.options, max_tokens=planner.max_tokens)
        while True:
            shown = [*self.agent.examples.planner, *reversed(self.cases)]  # The best is nearest.
            prompt = prompts.planner_prompt(
                self.session, shown, self.task.prompt, self.subtask_memory, is_last
            )
            try:
                return replace(await planner.model.complete(prompt, (), options), tool_calls=())
            except ContextOverflow:
                if not self.cases:
                    raise
                self.cases.pop()

    async def _execute(self, subtask: str) -> str:
        """Greedily: no case holds the executor's choices, so exploring would teach nothing."""
        executor, session = self.agent.executor, self.session
        options = replace(self.options, max_tokens=executor.max_tokens, temperature=0.0)
        opening = (prompts.executor_opening(session), *self.agent.examples.executor)
        self.tool_memory.append(Message("user", subtask))
        results: list[Message] = []
        for _ in range(self.agent.executor_turns):
            prompt = (*opening, *self.tool_memory)
            reply = await executor.model.complete(prompt, session.tools, options)
            reply = replace(reply, tool_calls=()) if reply.truncated else reply
            latest = await asyncio.gather(*map(session.call, reply.tool_calls))
            self.tool_memory += [reply, *latest]
            self.said += [reply, *latest]
            if not latest:
                if reply.content and not reply.truncated:
                    return reply.content
                break
            results = latest
        return "\n".join(result.content for result in results) or "none"
