"""AGILE's session-level reward: advice is worth more when later questions can use it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from grpo_jax.agents.advised import was_advised
from grpo_jax.stages.base import with_rewards
from grpo_jax.types import Group, Stage, Trajectory


def session_bonus(
    embed: Callable[[Sequence[str]], np.ndarray], min_similarity: float, scale: float = 0.1
) -> Stage:
    """Sets the reward "bonus": `scale [N > 0] / (M + 1)` after advice, and otherwise 0.

    N counts the chain's later questions that are like this one, and M the earlier ones that are
    like it and already in memory, because they were advised too. `embed` gives unit vectors.
    """

    async def stage(group: Group) -> Group:
        vectors = embed([task.prompt for task in group.tasks])
        alike = vectors @ vectors.T >= min_similarity
        needed_later = np.triu(alike, 1).any(axis=1)

        def rewarded(chain: Sequence[Trajectory]) -> tuple[Trajectory, ...]:
            advised = np.array([was_advised(episode) for episode in chain])
            stored = (np.tril(alike, -1) & advised).sum(axis=1)
            bonuses = (scale * (advised & needed_later) / (stored + 1)).tolist()
            return tuple(with_rewards(e, bonus=b) for e, b in zip(chain, bonuses, strict=True))

        return replace(group, chains=tuple(map(rewarded, group.chains)))

    return stage
