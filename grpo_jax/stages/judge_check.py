"""Whether a judge is worth training on: its agreement, its sensitivity to order, its failures."""

import asyncio
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grpo_jax import seeds
from grpo_jax.reporting import intervals
from grpo_jax.stages import rewards
from grpo_jax.stages.base import chain
from grpo_jax.stages.ruler import Judge, ruler
from grpo_jax.stages.verify import verifier
from grpo_jax.types import Group, Stage, Verifier


async def check_judge(
    judge: Judge, verify: Verifier | None, groups: Sequence[Group], at_once: int
) -> dict[str, Any]:
    """Each group is judged twice, in two orders. Intervals are over groups, not pairs."""
    stages = [ruler(judge)]
    if verify:
        credit = rewards.agreement(truth="verifier", count="judge/credit_pairs")
        stages += [verifier(verify), rewards.agreement(), credit]
    first = await _in_steps(chain(*stages), groups, at_once)
    reseeded = [replace(group, seed=seeds.derive(group.seed, "again")) for group in groups]
    second = await _in_steps(ruler(judge), reseeded, at_once)

    def total(name: str) -> float:
        return sum(group.counts[name] for group in (*first, *second))

    def agreement(count: str) -> dict[str, Any] | None:
        counted = [group.counts for group in first if group.counts.get(count)]
        return _over_groups([counts[f"{count}_agreed"] / counts[count] for counts in counted])

    changes = [_changes(a, b) for a, b in zip(first, second, strict=True)]
    notes = (t.notes["ruler"] for g in first for t in g.trajectories if "ruler" not in t.rewards)
    return {
        "groups": len(groups),
        "agreement": agreement("judge/pairs"),
        "credit_agreement": agreement("judge/credit_pairs"),
        "changed_by_order": _over_groups([statistics.fmean(found) for found in changes if found]),
        "failure_rate": total("judge/failures") / total("judge/judgements"),
        "first_failure": next(notes, None),
        "shortened": total("judge/shortened") / total("judge/judgements"),
    }


async def _in_steps(stage: Stage, groups: Sequence[Group], size: int) -> list[Group]:
    """As few at once as in a run, so that the time is a run's."""
    judged: list[Group] = []
    for start in range(0, len(groups), size):
        judged += await asyncio.gather(*map(stage, groups[start : start + size]))
    return judged


def _changes(first: Group, second: Group) -> list[bool]:
    """For each pair of attempts that either judgement separates, whether the two disagree."""
    both = zip(first.trajectories, second.trajectories, strict=True)
    scores = [
        (a.rewards["ruler"], b.rewards["ruler"])
        for a, b in both
        if "ruler" in a.rewards.keys() & b.rewards.keys()
    ]
    signs = (
        [(x > y) - (x < y) for x, y in zip(one, other, strict=True)]
        for one, other in itertools.combinations(scores, 2)
    )
    return [before != after for before, after in signs if before or after]


def _over_groups(shares: Sequence[float]) -> dict[str, Any] | None:
    if not shares:
        return None
    mean, *interval = intervals.share(shares)
    return {"groups": len(shares), "mean": mean, "interval": interval}
