"""rStar2-Agent (arXiv 2508.20722): learn from the cleanest successes.

It has two parts, which work with any tasks, together or apart. Resample-on-Correct
(`grpo.selection`) oversamples each group, and keeps the successes with the fewest tool and format
errors. The curriculum (`curriculum.*`) trains under short limits at first, and at last only on the
tasks that are not yet always solved.
"""

import bisect
import logging
import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ml_collections import ConfigDict

from grpo_jax import methods, seeds
from grpo_jax.learning.learner import State
from grpo_jax.reporting.progress import progress
from grpo_jax.tasks.suite import Suite
from grpo_jax.training import hosts
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.trainer import LanguageTrainee, Trainer
from grpo_jax.types import Group, InputError, Stage, Trajectory

_EPSILON = 0.1  # Our choice. A flawless success is 11 times as likely as one with a penalty of 1.
_MARKED_ANSWER = re.compile(r"<answer>|\\boxed\b")

_log = logging.getLogger(__name__)


async def build(config: ConfigDict, suite: Suite) -> Trainer:
    """Returns GRPO's trainer, with the selection and the curriculum that the config asks for."""
    return await methods.build_grpo(config, suite)  # It adds `parts`.


def parts(config: ConfigDict, suite: Suite) -> methods.Parts:
    """Returns the selection stage and the schedule that this method adds to GRPO."""
    if config.curriculum.hard_from and suite.verify is None:
        raise InputError("curriculum.hard_from needs references or reward functions.")
    found = methods.Parts(schedule=Curriculum(config.curriculum, suite))
    if rule := config.grpo.selection:
        found["selection"] = resample_on_correct(rule, config.grpo.success_threshold)
    return found


def penalty(attempt: Trajectory) -> float:
    """Returns an attempt's penalty, `p_err + p_format`.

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
    """Returns a stage that keeps half of a group.

    It keeps half of the failures, rounded down and drawn uniformly, and successes for the rest. A
    chain succeeds if all of its episodes do. Chains that lack a reward are dropped first, since
    nothing can be learnt from them.

    Args:
      rule: "sample", the paper's rule, draws successes without replacement, with the weights
        `1 / (penalty + eps)`. "lowest", that of its released code, keeps the lowest penalties.
      threshold: the lowest reward of a success. None goes by the verifier's "success".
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
            # Sorting by exponential variates gives weighted draws without replacement.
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


@dataclass(frozen=True)
class Curriculum:
    """The `Schedule` of `config.curriculum`. A run can resume in any of its stages."""

    settings: ConfigDict
    suite: Suite

    async def __call__(
        self, trainer: Trainer, state: State, at: Progress
    ) -> tuple[Trainer, State, Progress]:
        """Returns the trainer of the stage that `at` is in, with the state and the progress."""
        # A run that resumes with stale rollouts asks again for the trainer of its last step.
        if self.settings.hard_from and at.step == self.settings.hard_from and not at.always_solved:
            state, at = await self._drop_solved(trainer, state, at)
        settings = self.settings
        if (stage := bisect.bisect_right(settings.until, at.step)) < len(settings.until):
            assert isinstance(trainer.trainee, LanguageTrainee)
            agent = self.suite.agent(trainer.trainee.model, settings.max_turns[stage])
            options = replace(trainer.rollout.options, max_tokens=settings.max_tokens[stage])
            rollout = replace(trainer.rollout, agent=agent, options=options)
            trainer = replace(trainer, rollout=rollout)
        if dropped := set(at.always_solved):
            kept = [chain for index, chain in enumerate(trainer.chains) if index not in dropped]
            trainer = replace(trainer, chains=kept)
        return trainer, state, at

    async def _drop_solved(
        self, trainer: Trainer, state: State, at: Progress
    ) -> tuple[State, Progress]:
        """Finds the always-solved chains, and resets the optimiser and the KL's reference."""
        rollout, verify, indices = trainer.rollout, self.suite.verify, range(len(trainer.chains))
        assert verify
        trainer.trainee.act_with(state.trainable, at.step)
        with progress("Finding the hard tasks", len(hosts.my_share(indices))) as advance:

            async def is_always_solved(index: int) -> bool:
                chain, solved = trainer.chains[index], True
                # One at a time, since the first failure settles it.
                for probe in range(self.settings.probes):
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
