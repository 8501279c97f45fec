"""The settings of rStar2-Agent. Its selection and its curriculum each work with any tasks."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from grpo_jax import registry
from grpo_jax.runs.config import require
from grpo_jax.types import InputError


def _add_fields(config: ConfigDict) -> None:
    # Resample-on-Correct rolls out twice `grpo.group_size` attempts, and keeps half. It draws the
    # successes by their penalties ("sample"), or keeps the "lowest" penalties. Empty turns it off.
    config.grpo.selection = ""
    # The lowest reward that selection counts as a success. None asks the verifier.
    config.grpo.success_threshold = placeholder(float)

    # Early stages of training, with limits below the agent's own. Evaluation uses the agent's.
    config.curriculum = curriculum = ConfigDict()
    curriculum.until = ()  # The step at which each stage ends.
    curriculum.max_tokens = ()  # Each stage's limit on the tokens in a turn.
    curriculum.max_turns = ()  # Each stage's limit on turns.
    # The step at which always-solved tasks are dropped, and the optimiser is reset. 0 is never.
    curriculum.hard_from = 0
    curriculum.probes = 8  # How many attempts must all succeed for a task to be dropped.


def _has_curriculum(config: ConfigDict) -> bool:
    return bool(config.curriculum.until or config.curriculum.hard_from)


def _check(config: ConfigDict) -> None:
    rule, until = config.grpo.selection, config.curriculum.until
    require(config, "grpo.selection", rule in ("", "sample", "lowest"), "empty, sample or lowest")
    if rule and config.reward.weights.ruler:
        is_set = config.grpo.success_threshold is not None
        require(config, "grpo.success_threshold", is_set, "set, to select by a judge's scores")
    require(config, "curriculum.probes", config.curriculum.probes > 0, "above 0")
    require(config, "curriculum.until", list(until) == sorted(set(until)), "a rising list of steps")
    for name in ("max_tokens", "max_turns"):
        limits, last = config.curriculum[name], config.agent[name]
        holds = len(limits) == len(until) and all(0 < limit <= last for limit in limits)
        what = f"a limit from 1 to {last} for each of curriculum.until"
        require(config, f"curriculum.{name}", holds, what)
    if _has_curriculum(config) and not registry.method_of(config).trains_model:
        raise InputError(f"{config.method} has no curriculum.")


DECLARATION = registry.Declaration(
    _add_fields,
    _check,
    is_on=lambda config: bool(config.grpo.selection) or _has_curriculum(config),
    training_fields=["curriculum."],
)
