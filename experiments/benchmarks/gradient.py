"""Compares our loss and gradient with TRL's on one batch, to show that both do the same work."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks import peers
from grpo_jax.experiments.benchmarks.workloads import one_turn
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.logprobs import target_logprobs
from grpo_jax.learning.losses import Objective
from grpo_jax.models.hub import model_folder
from grpo_jax.training import policy
from grpo_jax.types import InputError

_OBJECTIVE = Objective(temperature=0.9)
_ROWS, _PROMPT, _COMPLETION = 8, 40, 16


def compare(config: ConfigDict) -> dict[str, Any]:
    """Returns both losses, both gradients' norms, and the gradients' relative difference.

    The batch has two groups that share a prefix, unequal lengths, and ratios on both sides of the
    clip.
    """
    peers.check(["trl"], config)
    if not config.model.lora_rank:
        raise InputError("The comparison is of LoRA gradients: model.lora_rank must be above 0.")
    policy.start_jax(config.system)
    plan, rng = policy.plan(config), np.random.default_rng(config.seed)
    lora = jax.tree.map(lambda s: rng.normal(0, 0.01, s.shape).astype(s.dtype), plan.trainable)
    frozen = policy.load_frozen(config, plan)
    learner = Learner(plan.decoder, plan.mesh, frozen, optax.identity(), _OBJECTIVE, [256])

    vocabulary = plan.decoder.architecture.vocab_size
    prompts = rng.integers(vocabulary, size=(2, _PROMPT)).repeat(_ROWS // 2, axis=0)
    prompts[:, :24] = prompts[0, :24]
    completions = rng.integers(vocabulary, size=(_ROWS, _COMPLETION))
    completions[1, :5] = completions[0, :5]
    lengths, advantages = rng.integers(6, _COMPLETION + 1, _ROWS), rng.normal(size=_ROWS)
    advantages[3] = 0

    old, trajectories = np.zeros(completions.shape), []
    logprobs = jax.jit(target_logprobs, static_argnums=(0, 1))
    for row, length in enumerate(lengths):
        prompt, ids = prompts[row], completions[row, :length]
        (alone,) = learner.pack([one_turn(prompt, ids, 1.0)])
        true = logprobs(plan.decoder, _OBJECTIVE.temperature, frozen | lora, alone)[0, :length]
        old[row, :length] = true + rng.normal(0, 0.3, length)
        trajectories.append(one_turn(prompt, ids, advantages[row], old[row, :length]))
    batches = [b._replace(old_logprobs=b.sampler_logprobs) for b in learner.pack(trajectories)]
    gradient, sums = learner.gradient(lora, batches)

    with tempfile.TemporaryDirectory() as folder:
        given, found = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(
            given,
            prompt_ids=prompts,
            completion_ids=completions,
            completion_mask=np.arange(_COMPLETION) < lengths[:, None],
            old_logprobs=old,
            advantages=advantages,
            temperature=_OBJECTIVE.temperature,
            loss_type="grpo",
            lora_alpha=config.model.lora_alpha,
            **_by_name(lora),
        )
        peers.run("trl", config, "trl_gradient.py", given, found, model_folder(config.model.name))
        theirs = dict(np.load(found))
    their_loss = float(theirs.pop("loss"))
    difference = jax.tree.map(np.subtract, _by_name(gradient), theirs)
    return {
        "loss": float(sums["loss"]),
        "trl_loss": their_loss,
        "share_clipped": float(sums["clipped"] / sums["tokens"]),
        "gradient_norm": float(optax.tree.norm(gradient)),
        "trl_gradient_norm": float(optax.tree.norm(theirs)),
        "relative_gradient_error": float(optax.tree.norm(difference) / optax.tree.norm(theirs)),
    }


def _by_name(lora: Any) -> dict[str, Any]:
    layers = lora["lora"]["layers"]
    return {f"lora/{name}/{side}": layers[name][side] for name in layers for side in "ab"}
