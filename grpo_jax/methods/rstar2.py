"""Resample-on-Correct, from rStar2-Agent (arXiv 2508.20722): keep the cleanest successes."""

import bisect
import logging
import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.learning.learner import State
from grpo_jax.reporting.progress import progress
from grpo_jax.tasks.suite import Suite
from grpo_jax.training import hosts
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.trainer import LanguageTrainee, Trainer
from grpo_jax.types import Group, InputError, Stage, Trajectory

# MERGED: Resample-on-Correct, from rStar2-Agent (arXiv 2508.20722): keep the cleanest successes.

_EPSILON = 0.1  # Our choice. A flawless success is 11 times as likely as one with a penalty of 1.
_MARKED_ANSWER = re.compile(r"<answer>|\\boxed\b")


def penalty(attempt: Trajectory) -> float:
    """`p_err + p_format`.

    p_err is the share of tool calls that failed, or 0.5 with no call. p_format is 1 with no answer,
    or else `min(1, (answers - 1) / turns)`. A reply with no marked answer counts as one.
    """
    results = [message.is_error for message in attempt.results]
    errors = statistics.fmean(results) if results else 0.5
    if attempt.status != "answered" or not attempt.answer.strip():
        return errors + 1
    answers = max(sum(len(_MARKED_ANSWER.findall(turn.content)) for turn in attempt.turns), 1)
    return errors + min(1, (answers - 1) / len(attempt.turns))


def resample_on_correct(
    rule: Literal["sample", "lowest"] = "sample", threshold: float | None = None
) -> Stage:
    """Keeps half of a group: half of its failures, rounded down, and successes for the rest.

    Failures are drawn uniformly. A chain succeeds if all of its episodes do. Chains that lack a
    reward go first, since nothing can be learnt from them.

    Args:
      rule: the paper's draws successes without replacement, by `1 / (penalty + eps)`. That of the
        released code keeps those with the lowest penalties.
      threshold: the least reward of a success. None goes by the verifier's "success".
    """

    def succeeded(attempt: Trajectory) -> bool:
        if threshold is None:
            return bool(attempt.rewards["success"])
        is_finished = attempt.status == "answered"
        return is_finished and attempt.reward is not None and attempt.reward >= threshold

    async def select(group: Group) -> Group:
        rng, chains = random.Random(seeds.derive(group.seed, "selection")), group.chains
        members = rng.sample(range(len(chains)), len(chains))
        unscored = [g for g in members if any(attempt.reward is None for attempt in chains[g])]
        successes = [g for g in members if g not in unscored and all(map(succeeded, chains[g]))]
        failures = [g for g in members if g not in unscored and g not in successes]

        def rank(chain: Sequence[Trajectory]) -> float:
            cost = statistics.fmean(map(penalty, chain))
            # Exponential clocks ring in the order of weighted draws without replacement.
            return rng.expovariate(1 / (cost + _EPSILON)) if rule == "sample" else cost

        successes.sort(key=lambda g: rank(chains[g]))
        half = len(failures) // 2
        order, size = [*failures[:half], *successes, *failures[half:], *unscored], len(chains) // 2
        return replace(
            group,
            chains=tuple(chains[g] for g in sorted(order[:size])),
            dropped=tuple(chains[g] for g in sorted(order[size:])),
        )

    return select


# MERGED: Stages of a run: short limits at first, and at last only the tasks not yet always solved.

_log = logging.getLogger(__name__)


def check(config: ConfigDict, suite: Suite) -> None:
    settings = config.curriculum
    if (settings.until or settings.hard_from) and config.method != "grpo":
        raise InputError(f"{config.method} has no curriculum.")
    if settings.hard_from and suite.verify is None:
        raise InputError("curriculum.hard_from needs references or reward functions.")


def at_step(config: ConfigDict, trainer: Trainer, suite: Suite, at: Progress) -> Trainer:
    """The trainer for the next step. It follows from `at` alone, so a resume finds it again."""
    settings = config.curriculum
    if (stage := bisect.bisect_right(settings.until, at.step)) < len(settings.until):
        assert isinstance(trainer.trainee, LanguageTrainee)
        agent = suite.agent(trainer.trainee.model, settings.max_turns[stage])
        options = replace(trainer.rollout.options, max_tokens=settings.max_tokens[stage])
        trainer = replace(trainer, rollout=replace(trainer.rollout, agent=agent, options=options))
    if dropped := set(at.always_solved):
        kept = [chain for index, chain in enumerate(trainer.chains) if index not in dropped]
        trainer = replace(trainer, chains=kept)
    return trainer


async def enter(
    config: ConfigDict, trainer: Trainer, suite: Suite, state: State, at: Progress
) -> tuple[State, Progress]:
    """At `hard_from`, finds the chains that are always solved, and starts the learner afresh."""
    settings, rollout, verify = config.curriculum, trainer.rollout, suite.verify
    if not (verify and settings.hard_from and at.step == settings.hard_from):
        return state, at
    trainer.trainee.act_with(state.trainable, at.step)
    indices = range(len(trainer.chains))
    with progress("Finding the hard tasks", len(hosts.my_share(indices))) as advance:

        async def is_always_solved(index: int) -> bool:
            chain, solved = trainer.chains[index], True
            # One at a time, since the first failure settles it.
            for probe in range(settings.probes):
                seed = seeds.derive(at.seed, "probe", index, probe)
                group = await rollout.group(chain, [rollout.fork(trainer.memory)], seed)
                attempts = zip(chain, group.trajectories, strict=True)
                if not (solved := all(verify(*attempt).success for attempt in attempts)):
                    break
            advance()
            return solved

        found = await hosts.share_out(is_always_solved, indices)
    solved = [index for index in indices if found[index]]
    _log.info("%d of %d training tasks are always solved.", len(solved), len(found))
    if all(found):
        warning = f"Step {at.step}: Every training task is always solved, so none was dropped."
        return state, replace(at, warnings=[*at.warnings, warning])
    return trainer.trainee.init(state.trainable), replace(at, always_solved=solved)
