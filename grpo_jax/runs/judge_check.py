"""Tries a config's judge on a few groups, and works out what a run would cost."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.clients.costs import Price
from grpo_jax.reporting import intervals
from grpo_jax.runs.export import load_trained
from grpo_jax.stages import rewards
from grpo_jax.stages.base import chain
from grpo_jax.stages.ruler import Judge, ruler
from grpo_jax.stages.verify import verifier
from grpo_jax.tasks.suite import Suite, build_suite
from grpo_jax.training import policy
from grpo_jax.training.builders import build_rollout
from grpo_jax.training.judges import Judges, for_suite
from grpo_jax.types import Group, InputError, Stage, Usage, Verifier


async def check(
    config: ConfigDict, workdir: str | Path | None, count: int, price: Price | None
) -> dict[str, Any]:
    """Returns the judge's agreement, sensitivity to order, failures and cost, on `count` groups."""
    policy.start_jax(config.system)
    suite = build_suite(config)
    config = for_suite(config, suite)
    source, groups = await _groups(config, suite, workdir, count)
    judges = Judges(config)
    judge, started = judges.relative, time.perf_counter()
    found = await _measure(judge, suite.verify, groups, config.grpo.groups_per_step)
    seconds, usages = time.perf_counter() - started, judges.model.usages

    # Each group was judged twice.
    scale = config.grpo.steps * config.grpo.groups_per_step / (2 * len(groups))
    calls, paid = scale * judges.model.calls, judges.model.calls - judges.cache.hits
    usage = Usage(
        round(scale * sum(usage.prompt_tokens for usage in usages)),
        round(scale * sum(usage.completion_tokens for usage in usages)),
    )
    cost = {"calls": round(calls), **vars(usage), "money": price.of(usage) if price else None}
    cost["minutes"] = calls * seconds / paid / 60 if paid else None
    if suite.verify is None:  # Evaluation then uses the judge too, with another prompt.
        assess = judges.assessor(suite)
        graded = await asyncio.gather(*(assess(g.tasks[0], g.trajectories[0]) for g in groups))
        found["grading_failure_rate"] = graded.count(None) / len(graded)
    return {"attempts_from": source, **found, "calls_paid_now": paid, "cost_of_the_run": cost}


async def _groups(
    config: ConfigDict, suite: Suite, workdir: str | Path | None, count: int
) -> tuple[str, list[Group]]:
    """Returns where the attempts come from, and the groups to judge.

    Without a run, demonstrations of the format serve: they are right or wrong by chance, and need
    no model.
    """
    tasks, size = suite.train[:count], config.grpo.group_size
    if not tasks:
        raise InputError(f"The {config.data.name} tasks are for evaluation only.")
    drawn = [(task, seeds.derive(config.seed, "judge check", task.id)) for task in tasks]
    if workdir is None and (demonstrate := suite.demonstrate):
        groups = []
        for task, seed in drawn:
            shown = [(await demonstrate(task, "format", seed + i),) for i in range(size)]
            groups.append(Group((task,), tuple(shown), seed))
        return "demonstrations of the format", groups
    rollout = build_rollout(config, suite, load_trained(workdir, config))
    sampling = (rollout.group([task], [None] * size, seed) for task, seed in drawn)
    source = "the run's best weights" if workdir else "the untrained model"
    return source, await asyncio.gather(*sampling)


async def _measure(
    judge: Judge, verify: Verifier | None, groups: Sequence[Group], at_once: int
) -> dict[str, Any]:
    """Judges each group twice, in two orders. The intervals are over groups, not pairs."""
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
    """Runs the stage on `size` groups at a time, as a run does, so that the timing is a run's."""
    judged: list[Group] = []
    for start in range(0, len(groups), size):
        judged += await asyncio.gather(*map(stage, groups[start : start + size]))
    return judged


def _changes(first: Group, second: Group) -> list[bool]:
    """Returns, for each pair of attempts that either judgement ranks, whether the two disagree."""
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
