"""Resample-on-Correct, from rStar2-Agent (arXiv 2508.20722): keep the cleanest successes."""

import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from grpo_jax import seeds
from grpo_jax.types import Group, Stage, Trajectory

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
