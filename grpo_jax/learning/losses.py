"""Losses as array functions over a flat list of sampled tokens (axis N). They know no model."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from grpo_jax.learning.critic import Critic, PerToken

Average = Literal["sequence", "token", "constant"]

_MAX_LOG_RATIO = 20.0  # Keeps the exponentials finite.


@dataclass(frozen=True)
class Objective:
    """The defaults are GRPO's; its variants are other settings."""

    surrogate: Literal["ppo", "cispo", "likelihood"] = "ppo"
    ratio: Literal["token", "sequence"] = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl: float = 0.0
    average: Average = "sequence"
    constant_length: int = 1  # What the "constant" average divides by.
    temperature: float = 1.0
    critic: Critic | None = None  # With one, advantages come from rewards and a value head: PPO.


SFT = Objective(surrogate="likelihood", average="token")


def token_weights(lengths: np.ndarray, objective: Objective) -> np.ndarray:
    """The weight of one token of each sequence, given the lengths of all in the update.

    Losses are then plain weighted sums, which no split into microbatches can change.
    """
    divisors = {
        "sequence": lengths * len(lengths),
        "token": np.full(len(lengths), lengths.sum()),
        "constant": np.full(len(lengths), objective.constant_length * len(lengths)),
    }
    return 1 / divisors[objective.average]


def sequence_mean(values: PerToken, sequence: Int[Array, " N"]) -> PerToken:
    """Replaces each value by its sequence's mean. Sequences are numbered below N."""
    totals = jax.ops.segment_sum(values, sequence, len(values))
    counts = jax.ops.segment_sum(jnp.ones_like(values), sequence, len(values))
    return totals[sequence] / counts[sequence]


def k3(logprobs: PerToken, reference: PerToken) -> PerToken:
    """An estimate of KL(policy, reference): exp(d) - d - 1, with d = reference - logprobs."""
    d = jnp.clip(reference - logprobs, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return jnp.expm1(d) - d


def policy_loss(
    logprobs: PerToken,
    old_logprobs: PerToken,
    advantages: PerToken,
    sequence: Int[Array, " N"],
    objective: Objective,
) -> tuple[PerToken, Array]:
    """Returns each token's loss, and whether its ratio was clipped.

    With rho = exp(logprobs - old_logprobs), or its geometric mean over the sequence (GSPO):
      ppo:        -min(rho A, clip(rho, 1 - low, 1 + high) A)
      cispo:      -stop_gradient(clip(rho, 1 - low, 1 + high)) A logprobs
      likelihood: -A logprobs
    """
    if not logprobs.shape == old_logprobs.shape == advantages.shape == sequence.shape:
        raise ValueError("Every argument needs one value for each token.")
    log_ratio = logprobs - old_logprobs
    if objective.ratio == "sequence":
        log_ratio = sequence_mean(log_ratio, sequence)
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
    bounded = jnp.clip(ratio, 1 - objective.clip_low, 1 + objective.clip_high)
    match objective.surrogate:
        case "ppo":
            clipped = bounded * advantages < ratio * advantages
            return -jnp.where(clipped, bounded, ratio) * advantages, clipped
        case "cispo":
            return -jax.lax.stop_gradient(bounded) * advantages * logprobs, bounded != ratio
        case "likelihood":
            return -advantages * logprobs, jnp.zeros_like(ratio, bool)
