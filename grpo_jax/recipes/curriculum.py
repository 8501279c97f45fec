"""Stages of a run: short limits at first, and at last only the tasks not yet always solved."""

import bisect
import logging
from dataclasses import replace

from ml_collections import ConfigDict

from grpo_jax import hosts, seeds
from grpo_jax.checkpoint import Progress
from grpo_jax.learning.learner import State
from grpo_jax.loop import Trainer
from grpo_jax.reporting.progress import progress
from grpo_jax.tasks.suite import Suite
from grpo_jax.trainee import LanguageTrainee
from grpo_jax.types import InputError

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
