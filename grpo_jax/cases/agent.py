"""The planner and executor as an `Agent`: cases from the bank, and every tool through MCP."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

import numpy as np

from grpo_jax.agents.coordinator import Handoffs, TeamSession
from grpo_jax.agents.planner import PlannerExecutor
from grpo_jax.agents.planner_prompts import Case
from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.cases import bank
from grpo_jax.cases.q_function import Choice
from grpo_jax.cases.retriever import Retriever
from grpo_jax.tools.mcp_session import McpTools
from grpo_jax.types import Memory, Options, Session, Task, Trajectory


@dataclass(frozen=True, kw_only=True)
class Attempt(Trajectory):
    """An episode, with what the bank and the Q-function take from it."""

    case: Case
    choice: Choice = field(compare=False, repr=False)


@runtime_checkable
class _Staged(Protocol):
    """The session of a user's own task, which leaves these two to its agent."""

    async def set_up(self) -> None: ...

    async def final_state(self) -> str: ...


@dataclass(frozen=True)
class CaseAgent:
    team: PlannerExecutor
    retriever: Retriever
    tools: McpTools = field(default_factory=McpTools)
    case_chars: int = 600  # Of each result in a case that is shown.
    specialist_turns: int = 10  # Where a suite's tools are agents, the executor's model plays them.
    # With too many episodes under way, the sampler forgets a prompt between two of its turns.
    places: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(32))

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Attempt:
        async with self.places:
            cases, choice = self.retriever.retrieve(memory, task.prompt, options)
            cases = [bank.shortened(case, self.case_chars) for case in cases]
            episode, case, shown = await self._solve(task, session, cases, options)
        listing = {"cases": "\n".join(c.question for c in cases[:shown])} if shown else {}
        return Attempt(
            **vars(replace(episode, notes={**episode.notes, **listing})),
            case=case,
            choice=choice._replace(shown=np.arange(self.retriever.candidates) < shown),
        )

    async def _solve(
        self, task: Task, session: Session, cases: Sequence[Case], options: Options
    ) -> tuple[Trajectory, Case, int]:
        if isinstance(session, TeamSession):
            executor = self.team.executor
            greedy = replace(options, max_tokens=executor.max_tokens, temperature=0.0)
            loop = ToolLoop(executor.model, self.specialist_turns)
            session = Handoffs(loop, task, session, greedy)
        if isinstance(session, _Staged):
            await session.set_up()
        async with self.tools.beside(session) as joined:
            episode, case, shown = await self.team.solve(task, joined, cases, options)
        if isinstance(session, _Staged):
            episode = replace(episode, notes={"state": await session.final_state()})
        if isinstance(session, Handoffs):
            asked = (conversation for held in session.conversations for conversation in held)
            episode = replace(episode, conversations=(*episode.conversations, *asked))
        return episode, case, shown


def remember(memory: Memory, task: Task, attempt: Trajectory, keep_guesses: bool | None) -> None:
    """Stores an attempt that was scored, whether or not it succeeded.

    A guess is an attempt without a step. `keep_guesses` makes it an ordinary case (True), drops it
    (False), or leaves the bank to show it only where guessing works (None).
    """
    assert isinstance(attempt, Attempt)
    success, is_guess = attempt.rewards.get("success"), not attempt.case.steps
    if success is None or (is_guess and keep_guesses is False):
        return
    had_tools = bool(attempt.conversations[0].tools)  # Or there was no other way to answer.
    may_be_luck = is_guess and had_tools and keep_guesses is None
    bank.add(memory, replace(attempt.case, succeeded=bool(success)), may_be_luck)
