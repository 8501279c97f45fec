"""Turns the rewards of a group's attempts into advantages."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from grpo_jax.stages.base import Outcome, per_task
from grpo_jax.types import InputError, Stage, Task, Trajectory

# Maps the rewards of the attempts at one task, a 1-D float64 array, to one advantage for each.
AdvantageFunction = Callable[[np.ndarray], ArrayLike]

_EPSILON = 1e-4
_MIN_GAP = 1e-6


def group_relative(
    rewards: np.ndarray, divide_by_std: bool = True, min_gap: float = _MIN_GAP, min_std: float = 0.1
) -> np.ndarray:
    """Returns GRPO's `A = (r - mean) / (max(std, min_std) + 1e-4)`, with the sample std.

    Args:
      rewards: [G], those of the attempts at one task.
      divide_by_std: False gives Dr. GRPO's `r - mean`.
      min_gap: rewards that all lie this close together are tied, and their advantages exactly 0.
      min_std: keeps a judge's 0.81 against 0.80 from counting as much as right against wrong.
        The default does not touch rewards of 0 and 1 in groups of up to 100.
    """
    if np.ptp(rewards) <= min_gap:
        return np.zeros(len(rewards))
    values = rewards.tolist()
    scale = max(statistics.stdev(values), min_std) + _EPSILON if divide_by_std else 1.0
    return (rewards - statistics.fmean(values)) / scale


def advantages(
    divide_by_std: bool = True, min_gap: float = _MIN_GAP, min_std: float = 0.1
) -> Stage:
    """Returns the stage that sets advantages by `group_relative`, with these settings."""
    if not (min_gap >= 0 and min_std >= 0):
        raise InputError(f"min_gap and min_std must be 0 or more, not {min_gap} and {min_std}.")
    function = functools.partial(
        group_relative, divide_by_std=divide_by_std, min_gap=min_gap, min_std=min_std
    )
    return advantages_by(function, min_gap)


def advantages_by(function: AdvantageFunction, min_gap: float = _MIN_GAP) -> Stage:
    """Returns the stage that sets advantages by calling `function` once for each task.

    An attempt without a reward is left out of the array, and gets no advantage. The function is
    called on tied rewards too, but never on an empty array.

    The stage counts "groups", "missing_rewards", and "tied_groups": those whose rewards lie within
    `min_gap` of each other, or that have none.
    """

    async def compare(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        rewards = {
            member: attempt.reward
            for member, attempt in enumerate(attempts)
            if attempt.reward is not None and math.isfinite(attempt.reward)
        }
        values = list(rewards.values())
        found = dict(zip(rewards, _checked(function, values) if values else [], strict=True))
        tied = not values or max(values) - min(values) <= min_gap
        missing = len(attempts) - len(rewards)
        return (
            [replace(attempt, advantage=found.get(g)) for g, attempt in enumerate(attempts)],
            {"groups": 1, "tied_groups": int(tied), "missing_rewards": missing},
        )

    return per_task(compare)


def _checked(function: AdvantageFunction, rewards: list[float]) -> list[float]:
    """Returns the function's advantages, if it gave one finite number for each reward."""
    result = function(np.array(rewards, float))
    found = np.asarray(result)
    problem = f"For the rewards {rewards}, grpo.advantage returned {result!r}."
    if found.shape != (len(rewards),) or found.dtype.kind in "OSUc":
        raise InputError(f"{problem} It must return one number for each reward.")
    if not np.isfinite(found := found.astype(float)).all():
        raise InputError(
            f"{problem} Advantages must be finite, also when the rewards are tied or there is only "
            "one. If you divide by their standard deviation, add a small number to it."
        )
    return found.tolist()
