"""A run's weights, as a language model on this machine."""

from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.checkpoint import Checkpoints
from grpo_jax.models.decoder import Weights
from grpo_jax.recipes import grpo, inputs, policy
from grpo_jax.recipes.config import CHECKPOINTS
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.types import InputError


def step_of(run: Workdir, checkpoint: str | int = "best") -> int:
    """Returns the step of a run's "best" or "latest" checkpoint, or checks that a step is kept."""
    checkpoints = Checkpoints(run.checkpoints)
    at = checkpoints.latest()
    assert at, "`run.config()` refuses a folder without a checkpoint."
    if checkpoint in ("best", "latest"):
        return at.best_step if checkpoint == "best" else at.step
    if not str(checkpoint).isdecimal():
        raise InputError(f"The checkpoint is {CHECKPOINTS}, not {checkpoint!r}.")
    if int(checkpoint) not in checkpoints.steps():
        kept = ", ".join(map(str, checkpoints.steps()))
        raise InputError(f"{run.path} has no checkpoint of step {checkpoint}, only of {kept}.")
    return int(checkpoint)


def restore(run: Workdir, shapes: Weights, checkpoint: str | int = "best") -> tuple[int, Weights]:
    """Returns the step and the trainable weights of one of a run's checkpoints."""
    step = step_of(run, checkpoint)
    return step, Checkpoints(run.checkpoints).restore(step, trainable=shapes)["trainable"]


def language_weights(run: Workdir, plan: policy.Plan, checkpoint: str | int = "best") -> Weights:
    if (method := run.config().method) != "grpo":
        raise InputError(f"{run.path} is a run of {method}, which trains no language model.")
    return restore(run, plan.trainable, checkpoint)[1]


def load_trained(workdir: str | Path | None, config: ConfigDict) -> LocalModel:
    """Loads a run's best weights on the base that it recorded, or else the untrained model."""
    if run := Workdir(workdir) if workdir else None:
        config = inputs.config_for(run, config)
    policy.start_jax(config.system)
    plan = policy.plan(config)
    chat = policy.chat_format(config.model.name, config.model.call_syntax)
    model = grpo.build_model(config, chat, plan)
    trainable = language_weights(run, plan) if run else policy.load_untrained(config, plan)
    model.load(policy.load_frozen(config, plan) | trainable)
    return model
