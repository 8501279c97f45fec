"""A run's weights, as a language model on this machine."""

from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.checkpoint import Checkpoints
from grpo_jax.models.decoder import Weights
from grpo_jax.recipes import grpo, policy
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.types import InputError


def restore(run: Workdir, shapes: Weights, checkpoint: str = "best") -> tuple[int, Weights]:
    """The step and the trainable weights of a run's "best" or "latest" checkpoint."""
    if checkpoint not in ("best", "latest"):
        raise InputError(f'The checkpoint is "best" or "latest", not {checkpoint!r}.')
    checkpoints = Checkpoints(run.checkpoints)
    at = checkpoints.latest()
    assert at, "`run.config()` refuses a folder without a checkpoint."
    step = at.best_step if checkpoint == "best" else at.step
    return step, checkpoints.restore(step, trainable=shapes)["trainable"]


def language_weights(run: Workdir, plan: policy.Plan, checkpoint: str = "best") -> Weights:
    if (method := run.config().method) != "grpo":
        raise InputError(f"{run.path} is a run of {method}, which trains no language model.")
    return restore(run, plan.trainable, checkpoint)[1]


def load_trained(workdir: str | Path | None, config: ConfigDict) -> LocalModel:
    """Without a run, the model is untrained."""
    if run := Workdir(workdir) if workdir else None:
        run.require_same_weights(config)
    policy.start_jax(config.system)
    plan = policy.plan(config)
    chat = policy.chat_format(config.model.name, config.model.call_syntax)
    model = grpo.build_model(config, chat, plan)
    trainable = language_weights(run, plan) if run else policy.load_untrained(config, plan)
    model.load(policy.load_frozen(config, plan) | trainable)
    return model
