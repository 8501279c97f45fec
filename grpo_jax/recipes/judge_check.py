"""Tries a config's judge on a few groups, and works out what a run would cost."""

import asyncio
import time
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.recipes import policy
from grpo_jax.recipes.grpo import build_rollout
from grpo_jax.recipes.judges import Judges, for_suite
from grpo_jax.recipes.suites import build_suite
from grpo_jax.recipes.trained import load_trained
from grpo_jax.reporting.prices import Price
from grpo_jax.stages.judge_check import check_judge
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import Group, InputError, Usage


async def check(
    config: ConfigDict, workdir: str | Path | None, count: int, price: Price | None
) -> dict[str, Any]:
    policy.start_jax(config.system)
    suite = build_suite(config)
    config = for_suite(config, suite)
    source, groups = await _groups(config, suite, workdir, count)
    judges = Judges(config)
    judge, started = judges.relative, time.perf_counter()
    found = await check_judge(judge, suite.verify, groups, config.grpo.groups_per_step)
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
    if suite.verify is None:  # Evaluation then asks the judge in other words.
        assess = judges.assessor(suite)
        graded = await asyncio.gather(*(assess(g.tasks[0], g.trajectories[0]) for g in groups))
        found["grading_failure_rate"] = graded.count(None) / len(graded)
    return {"attempts_from": source, **found, "calls_paid_now": paid, "cost_of_the_run": cost}


async def _groups(
    config: ConfigDict, suite: Suite, workdir: str | Path | None, count: int
) -> tuple[str, list[Group]]:
    """Demonstrations of the format are right and wrong by chance, and need no model."""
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
    return "the run's best weights" if workdir else "the untrained model", await asyncio.gather(
        *sampling
    )
