"""PPO's critic: a value head on the policy's own hidden states, GAE, and the head's loss.

Axes: N sampled tokens, each trajectory's in one run and in the order that they were sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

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
