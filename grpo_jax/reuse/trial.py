"""Serves one stream of queries without reuse and with it, and compares the two."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from grpo_jax import seeds
from grpo_jax.memory.store import Fork, Store
from grpo_jax.reuse.episodes import FAILURE, SUCCESS, partition_key, remember
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.reuse.outcomes import leave_one_out
from grpo_jax.reuse.policy import Policy, fit_policy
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
class Trial:
    """Arrays with one element for each query, in the order of the stream."""

    success_with: np.ndarray
    success_without: np.ndarray
    calls_with: np.ndarray
    calls_without: np.ndarray
    action: np.ndarray  # "adapt" if any turn was adapted, else "replay" if any was replayed.
    exact_repeat: np.ndarray  # Of an earlier query of the stream, or of a stored one.

    def summary(self) -> dict[str, float]:
        reused = self.action != "regenerate"
        return {
            "n": len(self.action),
            "model_calls_saved": float(1 - self.calls_with.sum() / self.calls_without.sum()),
            "success_with": float(self.success_with.mean()),
            "success_without": float(self.success_without.mean()),
            "exact_repeats": float(self.exact_repeat.mean()),
            **{action: float(np.mean(self.action == action)) for action in get_args(ReuseAction)},
            "calls_with": int(self.calls_with.sum()),
            "calls_without": int(self.calls_without.sum()),
            "reused": int(reused.sum()),
            "reused_and_failed": int((reused & ~self.success_with).sum()),
        }


class _Counted:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.calls = 0

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        self.calls += 1
        return await self._model.complete(messages, tools, options)


@dataclass(frozen=True)
class _Served:
    trajectory: Trajectory
    success: bool
    calls: int


async def run_trial(
    *,
    make_agent: Callable[[LanguageModel], Agent],
    model: LanguageModel,
    model_name: str,
    environment: Environment,
    verify: Verifier,
    tasks: Sequence[Task],
    memory: Store | Fork,
    options: Options,
    error_budget: float,
    seed: int,
    batch_size: int = 32,
    on_progress: Callable[[int], None] | None = None,
) -> Trial:
    """Both arms decode greedily. `on_progress` gets the size of each finished batch.

    After each batch the verifier's verdicts are remembered, on a fork, and the policy is refitted.
    """
    if not tasks or batch_size < 1:
        raise InputError("A reuse trial needs at least one query, in batches of at least one.")
    fork = memory.fork()
    stored = [entry for kind in (SUCCESS, FAILURE) for entry in fork.entries(kind=kind)]
    queries = dict.fromkeys((entry.partition, entry.query) for entry in stored)
    outcomes = {key: leave_one_out(fork, *key) for key in queries}

    async def serve(position: int, policy: Policy | None) -> _Served:
        task, counted = tasks[position], _Counted(model)
        agent = make_agent(Reuse(counted, fork, policy, model_name) if policy else counted)
        greedy = replace(options, temperature=0.0, seed=seeds.derive("reuse", seed, position))
        async with environment.open(task.blind()) as session:
            trajectory = await agent(task.blind(), session, memory.fork(), greedy)
        return _Served(trajectory, verify(task, trajectory).success, counted.calls)

    plain: list[_Served] = []
    reusing: list[_Served] = []
    repeats = []
    for start in range(0, len(tasks), batch_size):
        batch = range(start, min(start + batch_size, len(tasks)))
        policy = fit_policy([o for found in outcomes.values() for o in found], error_budget, seed)
        plain += await asyncio.gather(*(serve(position, None) for position in batch))
        reusing += await asyncio.gather(*(serve(position, policy) for position in batch))
        for position in batch:
            task, served = tasks[position].blind(), reusing[position]
            remember(fork, task, served.trajectory, float(served.success), model_name)
            opening = served.trajectory.conversations[0]
            partition = partition_key(task.context, opening.messages, opening.tools, model_name)
            repeats.append((partition, task.prompt) in outcomes)
            outcomes[partition, task.prompt] = leave_one_out(fork, partition, task.prompt)
        if on_progress:
            on_progress(len(batch))
    return Trial(
        success_with=np.array([served.success for served in reusing]),
        success_without=np.array([served.success for served in plain]),
        calls_with=np.array([served.calls for served in reusing]),
        calls_without=np.array([served.calls for served in plain]),
        action=np.array([_action(served.trajectory) for served in reusing]),
        exact_repeat=np.array(repeats),
    )


def _action(trajectory: Trajectory) -> ReuseAction:
    taken = {turn.action for turn in trajectory.turns}
    return "adapt" if "adapt" in taken else "replay" if "replay" in taken else "regenerate"
