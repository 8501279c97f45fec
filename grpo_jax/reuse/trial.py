"""Runs a reuse trial: one stream of queries without the engine and with it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from grpo_jax import seeds
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import FAILURE, SAMPLED, SUCCESS, by_conversation, to_entry
from grpo_jax.types import (
    Agent,
    Environment,
    InputError,
    LanguageModel,
    Message,
    Options,
    ReuseAction,
    Task,
    Tool,
    Trajectory,
    Verifier,
)


@dataclass(frozen=True)
class ReusingModel:
    """A language model that answers from memory when it safely can.

    `name` is the model's name that episodes are remembered under.
    """

    model: LanguageModel
    reuse: Reuse
    name: str

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns memory's turn if the engine serves one, and otherwise the model's."""
        context = {**options.context, SAMPLED: "true"} if options.temperature else options.context
        decision = self.reuse.decide(messages, tools, self.name, context)
        return decision.message or await self.model.complete(messages, tools, options)


@dataclass(frozen=True)
class Served:
    """Holds one query's episode in one arm of a trial."""

    trajectory: Trajectory
    success: bool
    seconds: float

    @property
    def calls(self) -> int:
        """Returns how many turns the model wrote."""
        return sum(turn.action == "regenerate" for turn in self.trajectory.turns)

    @property
    def action(self) -> ReuseAction:
        """Returns the most that memory did: adapt, else replay, else regenerate."""
        taken = {turn.action for turn in self.trajectory.turns}
        return "adapt" if "adapt" in taken else "replay" if "replay" in taken else "regenerate"

    def teach(self, reuse: Reuse, model_name: str, task: Task) -> None:
        """Records the episode, and rates it by its success."""
        for part in by_conversation(self.trajectory):
            reuse.feedback(reuse.record(part, model_name, task.context), self.success)


@dataclass(frozen=True)
class Trial:
    """Holds the results of both arms, with one element for each query of the stream."""

    plain: Sequence[Served]
    reusing: Sequence[Served]
    exact_repeat: Sequence[bool]  # Of an earlier query of the stream, or of a stored one.

    def summary(self) -> dict[str, float]:
        """Returns the means of both arms, and the share of model calls that was saved."""
        summary: dict[str, float] = {"n": len(self.plain)}
        for way, arm in (("with", self.reusing), ("without", self.plain)):
            summary[f"success_{way}"] = float(np.mean([served.success for served in arm]))
            summary[f"seconds_{way}"] = float(np.mean([served.seconds for served in arm]))
        calls = [sum(served.calls for served in arm) for arm in (self.reusing, self.plain)]
        actions = [served.action for served in self.reusing]
        return summary | {
            "model_calls_saved": 1 - calls[0] / calls[1],
            "exact_repeats": float(np.mean(self.exact_repeat)),
            **{action: actions.count(action) / len(actions) for action in get_args(ReuseAction)},
        }


async def run_trial(
    *,
    make_agent: Callable[[LanguageModel], Agent],
    model: LanguageModel,
    model_name: str,
    environment: Environment,
    verify: Verifier,
    tasks: Sequence[Task],
    reuse: Reuse,
    options: Options,
    concurrency: int,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Trial:
    """Serves the tasks without reuse and then with it.

    Both arms decode greedily, `concurrency` queries at a time. The verifier gives the feedback.
    """
    if not tasks or concurrency < 1:
        raise InputError("A reuse trial needs at least one query, served at least one at a time.")

    async def serve(position: int, model: LanguageModel) -> Served:
        task, started = tasks[position], time.perf_counter()
        greedy = replace(options, temperature=0.0, seed=seeds.derive("reuse", position))
        async with environment.open(task.blind()) as session:
            trajectory = await make_agent(model)(task.blind(), session, None, greedy)
        seconds = time.perf_counter() - started
        return Served(trajectory, verify(task, trajectory).success, seconds)

    positions = range(len(tasks))
    batches = [positions[start : start + concurrency] for start in positions[::concurrency]]
    plain: list[Served] = []
    for batch in batches:
        plain += await asyncio.gather(*(serve(position, model) for position in batch))
        on_progress(len(batch))

    # Time is counted for requests only, so what is already stored is learned before they begin.
    for task, served in zip(tasks, plain, strict=True):
        for said in served.trajectory.conversations:
            reuse.prepare(said.messages, said.tools, model_name, task.context)
    reusing: list[Served] = []
    repeats = []
    for batch in batches:
        remembering = ReusingModel(model, reuse, model_name)
        reusing += await asyncio.gather(*(serve(position, remembering) for position in batch))
        for position in batch:
            served, context = reusing[position], tasks[position].context
            entry = to_entry(served.trajectory, context, model_name, None)
            known = reuse.store.last_of(entry.partition, (SUCCESS, FAILURE), entry.query, 1)
            repeats.append(bool(known))
            served.teach(reuse, model_name, tasks[position])
        on_progress(len(batch))
    return Trial(plain, reusing, repeats)
