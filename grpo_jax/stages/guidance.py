"""Gives a group in which no attempt succeeded one verified trajectory to imitate.

Such a group teaches GRPO nothing about success, though its task has the most to teach. As in HPT
(arXiv 2509.04419), the learner takes the cross-entropy of a solution in its place:

    L = L_GRPO(the other groups) + grpo.guidance_weight * L_SFT(the guides)

The test is success and not a tie, since part credit unties failures.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from grpo_jax.stages.base import Outcome, per_task, with_rewards
from grpo_jax.types import Group, Stage, Task, Trajectory, Verdict

APPROVED = "judge_approved"  # The reward that stands for "success" where a judge decides.


class Found(NamedTuple):
    """Holds a verified trajectory, if one was found, and the number of episodes tried."""

    guide: Trajectory | None
    tries: int = 1


def guidance(
    find: Callable[[Task], Awaitable[Found]], replaces_attempts: bool = True, by: str = "success"
) -> Stage:
    """Returns a stage that sets `Group.guides`. It runs last, after the advantages.

    It counts "guidance/groups", of which "guidance/unsolved" had no success and "guided_groups" got
    a guide, and the episodes that were tried for them, "guidance/tries".

    Args:
      find: returns a guide for a task, with its tokens.
      replaces_attempts: whether a guided task's attempts lose their advantages, and so leave the
        policy loss. A critic must still learn from them.
      by: the reward that says whether an attempt succeeded: the verifier's, or `APPROVED`.
    """

    async def stage(group: Group) -> Group:
        columns = [[member[k] for member in group.chains] for k in range(len(group.tasks))]
        unsolved = [k for k in range(len(columns)) if _is_unsolved(attempts_at(group, k), by)]
        found = await asyncio.gather(*(find(group.tasks[k]) for k in unsolved))
        guides = {k: guide for k, (guide, _) in zip(unsolved, found, strict=True) if guide}
        counts = Counter(group.counts)
        counts.update({"guidance/groups": len(columns), "guidance/unsolved": len(unsolved)})
        counts.update({"guided_groups": len(guides), "guidance/tries": sum(x.tries for x in found)})
        for k in guides if replaces_attempts else ():
            if counts["tied_groups"] and not any(attempt.advantage for attempt in columns[k]):
                counts["tied_groups"] -= 1  # It gives a signal after all.
            columns[k] = [replace(attempt, advantage=None) for attempt in columns[k]]
        return replace(
            group,
            chains=tuple(zip(*columns, strict=True)),
            counts=dict(counts),
            guides=tuple(map(guides.get, range(len(columns)))) if guides else (),
        )

    return stage


def approval(assess: Callable[[Task, Trajectory], Awaitable[Verdict | None]]) -> Stage:
    """Returns a stage that asks a judge whether each task's best attempt solved it.

    RULER's scores only order the attempts, so they cannot say that all of them failed.
    """

    async def approve(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        scored = [(a.reward, -g) for g, a in enumerate(attempts) if a.reward is not None]
        judged = list(attempts)
        if scored and (verdict := await assess(task, attempts[(best := -max(scored)[1])])):
            judged[best] = with_rewards(attempts[best], **{APPROVED: float(verdict.success)})
        return judged, {}

    return per_task(approve)


def attempts_at(group: Group, k: int) -> list[Trajectory]:
    """Returns every attempt at a group's k-th task, with those that a selection dropped."""
    return [member[k] for member in (*group.chains, *group.dropped)]


def _is_unsolved(attempts: Sequence[Trajectory], by: str) -> bool:
    """Returns whether some attempt is known to have failed, and none to have succeeded."""
    return {attempt.rewards.get(by) for attempt in attempts} - {None} == {0}
