"""Defines the policy losses, the KL estimate and PPO's critic, as functions of arrays.

Axis N is a flat list of sampled tokens. Each trajectory's tokens are adjacent, in the order that
they were sampled. An update minimises

    L = sum_t w_t (c_t loss_t + kl * k3_t + value_weight * value_loss_t)

where w is from `token_weights`, c is from `importance_weights`, `loss` is a `Loss`, and the last
term exists only under PPO. Below, A is a token's advantage and rho = exp(logprobs - old_logprobs)
is its importance ratio.

Guidance adds `imitation * sum_t w_t (-logprobs_t)` over the tokens of its guides, whose w are
computed among the guides alone. To every other term, a guide's tokens are padding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.types import InputError

PerToken = Float[Array, " N"]
Flags = Bool[Array, " N"]
Head = dict[str, Array]
Average = Literal["sequence", "token", "constant"]

_MAX_LOG_RATIO = 20.0  # Keeps the exponentials finite.
# Adam moves every weight by about the learning rate. With a mean over the width, a step then moves
# a value by about this many times that, however wide the model is.
_VALUE_GAIN = 256.0


class LossInputs(NamedTuple):
    """Holds what a loss is given: one row of a microbatch, with whole trajectories and padding."""

    logprobs: PerToken  # Under the weights being trained. Only these have a gradient.
    old_logprobs: PerToken  # Under the weights before this batch's first update.
    advantages: PerToken
    sequence: Int[Array, " N"]  # The number of each token's trajectory. Padding has its own.
    clip_low: float = 0.2
    clip_high: float = 0.2
    mask: Flags | None = None  # False for padding.
    sampler_logprobs: PerToken | None = None  # As the sampler computed them, when it sampled.
    reference_logprobs: PerToken | None = None  # Under the run's start. None without a KL.


# Returns each token's loss [N], or that and whether each token was clipped [N], for the metrics.
# The learner does the averaging. A token's loss may depend only on its own trajectory.
Loss = Callable[[LossInputs], PerToken | tuple[PerToken, Flags]]


def ppo_loss(tokens: LossInputs) -> tuple[PerToken, Flags]:
    """Returns the clipped surrogate of PPO and GRPO: -min(rho A, clip(rho, 1-low, 1+high) A)."""
    return _clipped_surrogate(tokens.logprobs - tokens.old_logprobs, tokens)


def gspo_loss(tokens: LossInputs) -> tuple[PerToken, Flags]:
    """Returns GSPO's loss: `ppo_loss` with the geometric mean of rho over each trajectory."""
    log_ratio = sequence_mean(tokens.logprobs - tokens.old_logprobs, tokens.sequence)
    return _clipped_surrogate(log_ratio, tokens)


def cispo_loss(tokens: LossInputs) -> tuple[PerToken, Flags]:
    """Returns CISPO's loss: -stop_gradient(clip(rho, 1-low, 1+high)) A logprobs."""
    ratio, bounded = _ratios(tokens.logprobs - tokens.old_logprobs, tokens)
    return -jax.lax.stop_gradient(bounded) * tokens.advantages * tokens.logprobs, bounded != ratio


def likelihood_loss(tokens: LossInputs) -> PerToken:
    """Returns -A logprobs, which with A = 1 is the loss of supervised fine-tuning."""
    return -tokens.advantages * tokens.logprobs


@dataclass(frozen=True)
class Critic:
    """Holds the settings of PPO's value head and of GAE."""

    discount: float = 1.0
    gae_lambda: float = 0.95
    value_weight: float = 0.5
    value_clip: float = 0.2
    min_std: float = 0.1  # The floor of the standard deviation that advantages are divided by.


@dataclass(frozen=True)
class Objective:
    """Holds everything that defines an update's loss. The defaults are GRPO's."""

    loss: Loss = ppo_loss
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl: float = 0.0
    average: Average = "sequence"
    constant_length: int = 1  # What the "constant" average divides by.
    temperature: float = 1.0
    critic: Critic | None = None  # With one, advantages come from rewards and a value head: PPO.
    importance_cap: float = 0.0  # The cap of `importance_weights`. 0 leaves the weights out.
    imitation: float = 0.0  # The weight of the cross-entropy on guides. At 0 there can be none.

    @property
    def skips_zero_advantages(self) -> bool:
        """Returns whether an advantage of 0 is known to give no gradient."""
        is_built_in = self.loss in (ppo_loss, gspo_loss, cispo_loss, likelihood_loss)
        return is_built_in and not self.kl and not self.critic


SFT = Objective(likelihood_loss, average="token")


def policy_loss(
    logprobs: PerToken,
    old_logprobs: PerToken,
    advantages: PerToken,
    sequence: Int[Array, " N"],
    objective: Objective,
    **others: Any,
) -> tuple[PerToken, Flags]:
    """Returns each token's loss, times its importance weight, and whether it was clipped.

    `others` are the optional fields of `LossInputs`.
    """
    if not logprobs.shape == old_logprobs.shape == advantages.shape == sequence.shape:
        raise ValueError("Every argument needs one value for each token.")
    bounds = objective.clip_low, objective.clip_high
    tokens = LossInputs(logprobs, old_logprobs, advantages, sequence, *bounds, **others)
    each, clipped = _with_flags(objective.loss(tokens))
    if objective.importance_cap and tokens.sampler_logprobs is not None:
        each *= importance_weights(old_logprobs, tokens.sampler_logprobs, objective)[0]
    return each, clipped


def importance_weights(
    old_logprobs: Float[Array, "*N"], sampler_logprobs: Float[Array, "*N"], objective: Objective
) -> tuple[Float[Array, "*N"], Bool[Array, "*N"]]:
    """Returns each token's weight c, and whether the cap binds. Without a cap, c is 1.

        c = stop_gradient(min(exp(old_logprobs - sampler_logprobs), importance_cap))

    The tokens came from the sampler, which may round differently or hold older weights. Below the
    cap, c rho = exp(logprobs - sampler_logprobs) is the ratio to the policy that really sampled,
    while the clips still bound the move from the weights that the update starts with.
    """
    if not (cap := objective.importance_cap):
        return jnp.ones_like(old_logprobs), jnp.zeros(old_logprobs.shape, bool)
    ratio = jnp.exp(jnp.minimum(old_logprobs - sampler_logprobs, _MAX_LOG_RATIO))
    return jax.lax.stop_gradient(jnp.minimum(ratio, cap)), ratio > cap


def checked(loss: Loss, name: str, has_reference: bool) -> Loss:
    """Returns a user's loss with its padding masked, after trying it on a few made-up tokens.

    It refuses a loss that has the wrong shape, is not finite, or mixes trajectories, as a mean over
    axis N does. The result of that would depend on the padding and on the split into microbatches.
    """

    def masked(tokens: LossInputs) -> tuple[PerToken, Flags]:
        # `where` on both sides keeps a NaN in the padding out of the sum and out of the gradient.
        mask = True if tokens.mask is None else tokens.mask
        logprobs = jnp.where(mask, tokens.logprobs, jax.lax.stop_gradient(tokens.logprobs))
        each, clipped = _with_flags(loss(tokens._replace(logprobs=logprobs)))
        if not getattr(each, "shape", None) == jnp.shape(clipped) == logprobs.shape:
            raise InputError(
                f"The loss {name} must return one loss for each token, in the shape of "
                f"tokens.logprobs, not {getattr(each, 'shape', each)}. The learner averages them."
            )
        return jnp.where(mask, each, 0.0), clipped

    def probe(size: int) -> np.ndarray:
        """Returns the losses and gradients [2, size] of the first tokens of four trajectories."""
        sequence, old = np.arange(size) // 2, -1 - np.arange(size, dtype=np.float32) / 4
        advantages = np.array([1.0, -0.5, 0.0, 2.0], np.float32)[sequence]
        # The third trajectory has a ratio of 1, as all do at a batch's first update.
        logprobs = old + np.array([0.1, -0.05, 0.3, -0.4, 0, 0, 0.02, 0.01], np.float32)[:size]

        def total(logprobs: Array, old: Array, advantages: Array, sequence: Array) -> Any:
            tokens = LossInputs(logprobs, old, advantages, sequence, sampler_logprobs=old)
            reference = old - 0.1 if has_reference else None
            each, _ = masked(tokens._replace(mask=sequence >= 0, reference_logprobs=reference))
            return each.sum(), each

        gradient, each = jax.jit(jax.grad(total, has_aux=True))(logprobs, old, advantages, sequence)
        return np.array([each, gradient])

    try:
        together, alone = probe(8), probe(2)
    except TypeError as error:
        hint = "" if has_reference else " tokens.reference_logprobs is None unless grpo.kl > 0."
        raise InputError(f"The loss {name} fails under jax.jit: {error}\n{hint}".strip()) from error
    if not np.isfinite(together).all():
        raise InputError(
            f"The loss {name} or its gradient is not finite on ordinary tokens. It also gets "
            "advantages of 0 and ratios of exactly 1."
        )
    if not np.allclose(together[:, :2], alone, rtol=1e-4, atol=1e-6):
        raise InputError(
            f"The loss {name} mixes trajectories, so it would change with the split into "
            "microbatches. Use sequence_mean within a trajectory, and grpo.advantage across them."
        )
    return masked


def token_weights(lengths: np.ndarray, objective: Objective) -> np.ndarray:
    """Returns the weight [S] of one token of each trajectory, from all S lengths in the update.

    It is 1 / (length S) for the "sequence" average, 1 / sum(lengths) for "token", and
    1 / (constant_length S) for "constant". Losses are then plain weighted sums, which no split into
    microbatches can change.
    """
    divisors = {
        "sequence": lengths * len(lengths),
        "token": np.full(len(lengths), lengths.sum()),
        "constant": np.full(len(lengths), objective.constant_length * len(lengths)),
    }
    return 1 / divisors[objective.average]


def sequence_mean(values: PerToken, sequence: Int[Array, " N"]) -> PerToken:
    """Returns for each token the mean of `values` over its trajectory, whose number is below N."""
    totals = jax.ops.segment_sum(values, sequence, len(values))
    counts = jax.ops.segment_sum(jnp.ones_like(values), sequence, len(values))
    return totals[sequence] / counts[sequence]


def k3(logprobs: PerToken, reference: PerToken) -> PerToken:
    """Returns the estimate exp(d) - d - 1 of KL(policy, reference); d = reference - logprobs."""
    d = jnp.clip(reference - logprobs, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return jnp.expm1(d) - d


def init_head(width: int) -> Head:
    """Returns a value head that predicts 0 everywhere."""
    return {"weight": jnp.zeros(width), "bias": jnp.zeros(())}


def values(head: Head, hidden: Float[Array, "*T D"]) -> Float[Array, "*T"]:
    """Returns the value of each hidden state: a linear function of the standardised state."""
    unit = jax.nn.standardize(hidden.astype(jnp.float32))  # Models differ in their states' scale.
    return _VALUE_GAIN * (unit * head["weight"]).mean(-1) + head["bias"]


def gae(values: PerToken, rewards: PerToken, sequence: Int[Array, " N"], critic: Critic) -> Array:
    """Returns each token's generalised advantage estimate [N].

        A_t = delta_t + discount lambda A_t+1,  delta_t = r_t + discount V_t+1 - V_t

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
    """Returns (A - mean) / max(std, min_std), with the weighted moments of all the arrays."""
    total, first, second = sum(map(_moments, advantages, weights), jnp.zeros(3))
    return [_standardised(each, total, first, second, min_std) for each in advantages]


def value_loss(values: PerToken, old: PerToken, returns: PerToken, clip: float) -> PerToken:
    """Returns max((V - R)^2, (clip(V, old - clip, old + clip) - R)^2) / 2."""
    bounded = jnp.clip(values, old - clip, old + clip)
    return jnp.maximum((values - returns) ** 2, (bounded - returns) ** 2) / 2


@jax.jit
def _moments(x: Array, weight: Array) -> Array:
    return jnp.stack([(weight * x**power).sum() for power in range(3)])


@jax.jit
def _standardised(x: Array, total: Array, first: Array, second: Array, min_std: float) -> Array:
    total = jnp.where(total > 0, total, 1)  # An update may hold nothing but guides.
    mean = first / total
    std = jnp.sqrt(jnp.maximum(second / total - mean**2, 0))
    return (x - mean) / (jnp.maximum(std, min_std) + 1e-8)


def _ratios(log_ratio: PerToken, tokens: LossInputs) -> tuple[PerToken, PerToken]:
    """Returns the importance ratio, and the same clipped to its bounds."""
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
    return ratio, jnp.clip(ratio, 1 - tokens.clip_low, 1 + tokens.clip_high)


def _clipped_surrogate(log_ratio: PerToken, tokens: LossInputs) -> tuple[PerToken, Flags]:
    ratio, bounded = _ratios(log_ratio, tokens)
    clipped = bounded * tokens.advantages < ratio * tokens.advantages
    return -jnp.where(clipped, bounded, ratio) * tokens.advantages, clipped


def _with_flags(result: PerToken | tuple[PerToken, Flags]) -> tuple[PerToken, Flags]:
    return result if isinstance(result, tuple) else (result, jnp.zeros(np.shape(result), bool))
