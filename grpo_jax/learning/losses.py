"""Losses as array functions over a flat list of sampled tokens (axis N). They know no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# MERGED: PPO's critic: a value head on the policy's own hidden states, GAE, and the head's loss.
#
# Axes: N sampled tokens, each trajectory's in one run and in the order that they were sampled.

PerToken = Float[Array, " N"]
Head = dict[str, Array]

# Adam moves every weight by about the learning rate. With a mean over the width, a step then moves
# a value by about this many times that, however wide the model is.
_GAIN = 256.0


@dataclass(frozen=True)
class Critic:
    discount: float = 1.0
    gae_lambda: float = 0.95
    value_weight: float = 0.5
    value_clip: float = 0.2
    min_std: float = 0.1  # The least that advantages are divided by.


def init_head(width: int) -> Head:
    return {"weight": jnp.zeros(width), "bias": jnp.zeros(())}


def values(head: Head, hidden: Float[Array, "*T D"]) -> Float[Array, "*T"]:
    unit = jax.nn.standardize(hidden.astype(jnp.float32))  # Models differ in their states' scale.
    return _GAIN * (unit * head["weight"]).mean(-1) + head["bias"]


def gae(values: PerToken, rewards: PerToken, sequence: Int[Array, " N"], critic: Critic) -> Array:
    """A_t = delta_t + discount lambda A_t+1, with delta_t = r_t + discount V_t+1 - V_t.

    A step is one sampled token, so tool results and new conversations take no time. `rewards` holds
    each trajectory's reward at all its tokens. It is paid at the last, after which V is 0.
    """
    if not values.shape == rewards.shape == sequence.shape:
        raise ValueError("Every argument needs one value for each token.")
    goes_on = jnp.append(sequence[1:] == sequence[:-1], False)
    deltas = jnp.where(goes_on, critic.discount * jnp.roll(values, -1), rewards) - values
    decays = goes_on * critic.discount * critic.gae_lambda

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros(()), (deltas, decays), reverse=True)[1]


def whitened(advantages: Sequence[Array], weights: Sequence[Array], min_std: float) -> list[Array]:
    """(A - mean) / max(std, min_std), with the weighted mean and std of all the arrays together."""
    total, first, second = sum(map(_moments, advantages, weights), jnp.zeros(3))
    return [_standardised(each, total, first, second, min_std) for each in advantages]


def value_loss(values: PerToken, old: PerToken, returns: PerToken, clip: float) -> PerToken:
    """max((V - R)^2, (clip(V, old - clip, old + clip) - R)^2) / 2."""
    bounded = jnp.clip(values, old - clip, old + clip)
    return jnp.maximum((values - returns) ** 2, (bounded - returns) ** 2) / 2


@jax.jit
def _moments(x: Array, weight: Array) -> Array:
    return jnp.stack([(weight * x**power).sum() for power in range(3)])


@jax.jit
def _standardised(x: Array, total: Array, first: Array, second: Array, min_std: float) -> Array:
    mean = first / total
    std = jnp.sqrt(jnp.maximum(second / total - mean**2, 0))
    return (x - mean) / (jnp.maximum(std, min_std) + 1e-8)


# MERGED: Losses as array functions over a flat list of sampled tokens (axis N). They know no model.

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
