"""SAGE's skill-integrated reward."""

from collections.abc import Sequence
from dataclasses import replace

from grpo_jax.agents.skill_trace import trace_of
from grpo_jax.stages.base import with_rewards
from grpo_jax.types import Group, Trajectory


async def skill_bonus(group: Group) -> Group:
    """Sets "bonus", so that with the verifier's r it makes SAGE's reward. For a chain of two:

        R1 = r1 + [r1 = 1][r2 = 1] u        R2 = r2 + [r2 = 1] u

    where u is 1 if task 2 used a skill made in task 1. In a longer chain, a success earns 1 for
    using any earlier task's skill, and 1 if any later success used one of its own. An episode
    without code has R = -1.
    """
    return replace(group, chains=tuple(map(_with_bonuses, group.chains)))


def _with_bonuses(chain: Sequence[Trajectory]) -> tuple[Trajectory, ...]:
    traces = [trace_of(episode) for episode in chain]
    solved = [episode.rewards["success"] == 1 for episode in chain]
    handed_on = [
        (maker, user)
        for user in range(len(chain))
        for maker in range(user)
        if solved[user] and set(traces[maker].saved) & set(traces[user].used)
    ]
    makers, users = {pair[0] for pair in handed_on}, {pair[1] for pair in handed_on}

    def bonus(k: int) -> float:
        if not traces[k].has_code:
            return -1 - chain[k].rewards["verifier"]
        return float(solved[k] * ((k in makers) + (k in users)))

    return tuple(with_rewards(episode, bonus=bonus(k)) for k, episode in enumerate(chain))
