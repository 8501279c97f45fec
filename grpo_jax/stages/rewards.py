"""Stages that shape, combine and compare named rewards."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from grpo_jax.stages.base import Outcome, per_task, per_trajectory, with_rewards
from grpo_jax.types import InputError, Stage, Task, Trajectory


def mix(weights: Mapping[str, float]) -> Stage:
    """Returns a stage that sets `reward` to the weighted sum, or to None if a term is missing."""
    used = {name: weight for name, weight in weights.items() if weight}
    if not used or not all(map(math.isfinite, used.values())):
        raise InputError(f"Reward weights must be finite and not all 0, but are {dict(weights)}.")

    def combine(task: Task, attempt: Trajectory) -> Trajectory:
        total = sum(weight * _reward(attempt, name) for name, weight in used.items())
        return replace(attempt, reward=total if math.isfinite(total) else None)

    return per_trajectory(combine)


def unfinished_last() -> Stage:
    """Returns a stage that applies `lower_unfinished` to the attempts at each task."""

    async def lower(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        return lower_unfinished(attempts), {}

    return per_task(lower)


def lower_unfinished(attempts: Sequence[Trajectory]) -> list[Trajectory]:
    """Returns the attempts, with an unfinished one's `reward` lowered to the worst finished one's.

    Without this, a reward that takes finished attempts below 0 would teach the policy not to
    finish. An unfinished attempt with a reward above 0 keeps it.
    """
    finished = (a.reward for a in attempts if a.status == "answered" and a.reward is not None)
    worst = min(finished, default=0.0)

    def lowered(attempt: Trajectory) -> Trajectory:
        if attempt.status == "answered" or attempt.reward is None or attempt.reward > 0:
            return attempt
        return replace(attempt, reward=min(attempt.reward, worst))

    return list(map(lowered, attempts))


def overlong_penalty(limit: int, buffer: int) -> Stage:
    """Returns a stage that sets the reward "length" to DAPO's soft penalty.

    It falls from 0 to -1 as the longest turn grows from `limit - buffer` to `limit` tokens.
    """
    if not 0 < buffer <= limit:
        raise InputError(f"The length buffer must be from 1 to the limit, {limit}, not {buffer}.")

    def penalise(task: Task, attempt: Trajectory) -> Trajectory:
        longest = max((turn.usage.completion_tokens for turn in attempt.turns), default=0)
        return with_rewards(
            attempt, length=max(-1.0, min(0.0, (limit - buffer - longest) / buffer))
        )

    return per_trajectory(penalise)


def agreement(judge: str = "ruler", truth: str = "success", count: str = "judge/pairs") -> Stage:
    """Returns a stage that counts how often the reward `judge` orders attempts as `truth` does.

    `count` gets the pairs that `truth` separates, and `{count}_agreed` those that `judge` orders
    alike. A tie counts half, so that a judge who knows nothing agrees on half of the pairs.
    """

    async def compare(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        scores = [(_reward(attempt, truth), _reward(attempt, judge)) for attempt in attempts]
        complete = [pair for pair in scores if all(map(math.isfinite, pair))]
        agreed = [
            0.5 if better == worse else float(better > worse)
            for (high, better), (low, worse) in itertools.permutations(complete, 2)
            if high > low
        ]
        return attempts, {count: len(agreed), f"{count}_agreed": sum(agreed)}

    return per_task(compare)


def _reward(trajectory: Trajectory, name: str) -> float:
    reward = trajectory.rewards.get(name)
    return math.nan if reward is None else reward
