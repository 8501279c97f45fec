"""Group-relative advantages."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from grpo_jax.stages.base import Outcome, per_task
from grpo_jax.types import InputError, Stage, Task, Trajectory

_EPSILON = 1e-4


def advantages(divide_by_std: bool = True, min_gap: float = 1e-6, min_std: float = 0.1) -> Stage:
    """Sets `A = (r - mean) / (max(std, min_std) + 1e-4)` among the attempts at each task.

    An attempt without a reward gets no advantage, and is left out of the mean and std.

    Args:
      divide_by_std: False gives Dr. GRPO's `r - mean`.
      min_gap: rewards that all lie this close together are tied, and their advantages exactly 0.
      min_std: keeps a judge's 0.81 against 0.80 from counting as much as right against wrong.
        The default does not touch rewards of 0 and 1 in groups of up to 100.
    """
    if not (min_gap >= 0 and min_std >= 0):
        raise InputError(f"min_gap and min_std must be 0 or more, not {min_gap} and {min_std}.")

    async def compare(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        rewards = {
            member: attempt.reward
            for member, attempt in enumerate(attempts)
            if attempt.reward is not None and math.isfinite(attempt.reward)
        }
        values = list(rewards.values())
        tied = not values or max(values) - min(values) <= min_gap
        if tied:
            found = dict.fromkeys(rewards, 0.0)
        else:
            mean = statistics.fmean(values)
            scale = max(statistics.stdev(values), min_std) + _EPSILON if divide_by_std else 1.0
            found = {member: (reward - mean) / scale for member, reward in rewards.items()}
        missing = len(attempts) - len(rewards)
        return (
            [replace(attempt, advantage=found.get(g)) for g, attempt in enumerate(attempts)],
            {"groups": 1, "tied_groups": int(tied), "missing_rewards": missing},
        )

    return per_task(compare)
