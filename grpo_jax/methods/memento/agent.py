"""Memento's agent: a planner writes subtasks, an executor does them, and the planner goes on."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

import numpy as np
from ml_collections import ConfigDict

from grpo_jax.agents.coordinator import Handoffs, TeamSession
from grpo_jax.agents.tool_loop import ToolLoop, drop_until_it_fits, opening, run_calls
from grpo_jax.methods.memento import bank, prompts
from grpo_jax.methods.memento.bank import Retriever
from grpo_jax.methods.memento.prompts import Case, Examples, Plan, Subtask
from grpo_jax.methods.memento.q_function import CandidateFeatures
from grpo_jax.tools.mcp_client import McpTools
from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Status,
    Task,
    Trajectory,
)


@dataclass(frozen=True)
class Role:
    """The frozen model of the planner or of the executor."""

    model: LanguageModel
    max_tokens: int  # In one turn.


@dataclass(frozen=True)
class PlannerExecutor:
    """A planner and an executor, with their examples. Their limits are in `config.memento`."""

    planner: Role
    executor: Role
    settings: ConfigDict
    examples: Examples

    async def solve(
        self, task: Task, session: Session, cases: Sequence[Case], options: Options
    ) -> tuple[Trajectory, Case, int]:
        """Returns the episode, its own case, and how many of `cases`, best first, had room.

        The trajectory is one conversation with what both models wrote, in order. It leaves out
        the examples and the cases, whose calls and results a verifier would take for the agent's.
        """
        options = replace(options, context=task.context)
        solver = _Solver(self, task, session, list(cases), options)
        try:
            status, answer = await solver.run()
        except ContextOverflow as overflow:
            if not solver.said:
                raise ContextOverflow(f"Task {task.id}: {overflow}") from None
            status, answer = "out_of_context", ""
        said = Conversation((*opening(task, session), *solver.said), session.tools)
        case = Case(task.prompt, tuple(solver.subtask_memory), answer)
        return Trajectory((said,), answer, status), case, len(solver.cases)


@dataclass
class _Solver:
    """The state of one episode, as planning and execution alternate."""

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
            reply = await self._plan()
            self.said.append(reply)
            steps = prompts.read_reply(reply)
            if isinstance(steps, str):
                return ("truncated", "") if reply.truncated else ("answered", steps)
            if len(self.subtask_memory) == self.agent.settings.cycles:
                return "out_of_turns", ""
            steps = steps[: self.agent.settings.max_subtasks]
            self.subtask_memory.append(tuple([Subtask(s, await self._execute(s)) for s in steps]))

    async def _plan(self) -> Message:
        planner, settings = self.agent.planner, self.agent.settings
        cycles = range(settings.min_cycles, settings.cycles + 1)
        options = replace(self.options, max_tokens=planner.max_tokens)

        async def ask(cases: Sequence[Case]) -> Message:
            self.cases = list(cases)  # Later cycles keep to those that fit.
            shown = [*self.agent.examples.planner, *reversed(self.cases)]  # The best is nearest.
            prompt = prompts.planner_prompt(
                self.session, shown, self.task.prompt, self.subtask_memory, cycles
            )
            return replace(await planner.model.complete(prompt, (), options), tool_calls=())

        return await drop_until_it_fits(self.cases, ask)

    async def _execute(self, subtask: str) -> str:
        """Does one subtask, and returns the report on it.

        It decodes greedily: no case holds the executor's choices, so exploring would teach nothing.
        """
        executor, session = self.agent.executor, self.session
        options = replace(self.options, max_tokens=executor.max_tokens, temperature=0.0)
        preamble = (prompts.executor_opening(session), *self.agent.examples.executor)
        earlier = self.tool_memory if self.agent.settings.tool_memory else []
        self.tool_memory = [*earlier, Message("user", subtask)]
        results: list[Message] = []
        for _ in range(self.agent.settings.executor_turns):
            prompt = (*preamble, *self.tool_memory)
            reply = await executor.model.complete(prompt, session.tools, options)
            reply = replace(reply, tool_calls=()) if reply.truncated else reply
            latest = await run_calls(session, reply)
            self.tool_memory += [reply, *latest]
            self.said += [reply, *latest]
            if not latest:
                if reply.content and not reply.truncated:
                    return reply.content
                break
            results = latest
        return "\n".join(result.content for result in results) or "none"


@dataclass(frozen=True, kw_only=True)
class CaseTrajectory(Trajectory):
    """An episode, with what the bank and the Q-function take from it."""

    case: Case
    choice: CandidateFeatures = field(compare=False, repr=False)


@runtime_checkable
class _Staged(Protocol):
    """The session of a user's own task, which its agent must set up and read the state of."""

    async def set_up(self) -> None: ...

    async def final_state(self) -> str: ...


@dataclass(frozen=True)
class CaseAgent:
    """An `Agent` that shows the planner cases from the bank, and reaches tools through MCP."""

    team: PlannerExecutor
    retriever: Retriever
    tools: McpTools
    specialist_turns: int  # Where a suite's tools are agents, the executor's model plays them.
    # With too many episodes under way, the sampler forgets a prompt between two of its turns.
    places: asyncio.Semaphore

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> CaseTrajectory:
        """Runs one episode."""
        async with self.places:
            cases, choice = self.retriever.retrieve(memory, task.prompt, options)
            cases = [bank.shortened(case, self.team.settings.case_chars) for case in cases]
            episode, case, shown = await self._solve(task, session, cases, options)
        listing = {"cases": "\n".join(c.question for c in cases[:shown])} if shown else {}
        return CaseTrajectory(
            **vars(replace(episode, notes={**episode.notes, **listing})),
            case=case,
            choice=choice._replace(shown=np.arange(self.team.settings.candidates) < shown),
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
            episode = session.added_to(episode)
        return episode, case, shown


def remember(settings: ConfigDict, memory: Memory, task: Task, attempt: Trajectory) -> None:
    """Stores an attempt that was scored, whether or not it succeeded.

    A guess is an attempt without a step. `memento.keep_guesses` makes it an ordinary case (True),
    drops it (False), or leaves the bank to show it only where guessing works (None).
    """
    assert isinstance(attempt, CaseTrajectory)
    success, is_guess = attempt.rewards.get("success"), not attempt.case.steps
    if success is None or (is_guess and settings.keep_guesses is False):
        return
    had_tools = bool(attempt.conversations[0].tools)  # Or there was no other way to answer.
    may_be_luck = is_guess and had_tools and settings.keep_guesses is None
    case = replace(attempt.case, succeeded=bool(success))
    bank.add(memory, case, may_be_luck, settings.mask_names)
