"""A small MLP that says how likely each action is to be right, and when that is likely enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from grpo_jax import seeds
from grpo_jax.reuse.calibration import Scored, Thresholds, calibrate
from grpo_jax.reuse.outcomes import Case, Outcome
from grpo_jax.reuse.proposals import ACTIONS, Features

_FOLDS = 4
_WIDTH = 16
_STEPS = 150
_PRIOR = 0.5  # The weight of the squared parameters, against the sum of the examples' losses.
_SIZES = (512, 2048, 8192)  # Examples are padded to these, so that few shapes are compiled.
_FEWEST_IN_TRAFFIC = 100
_OPTIMISER = optax.adam(optax.cosine_decay_schedule(0.08, _STEPS), b1=0.8)

MOST_OUTCOMES = _SIZES[-1]


class _Network(nn.Module):
    """Its input is the features, then the action as one-hot."""

    @nn.compact
    def __call__(self, inputs: Float[Array, "... f"]) -> Float[Array, "..."]:
        hidden = nn.tanh(nn.Dense(_WIDTH)(inputs))
        return nn.Dense(1)(jnp.concatenate([hidden, inputs], -1))[..., 0]


@dataclass(frozen=True)
class Policy:
    """One network for each fold of the queries, trained on the other folds.

    A query is always scored by its own fold's network. So every outcome helps to calibrate, none
    calibrates a network that trained on it, and the scores served are the kind calibrated.
    """

    params: Any
    thresholds: Thresholds  # Infinite until the evidence suffices.

    def chance(self, case: Case) -> float:
        return float(_chances(self.params, [case], 1)[0])

    def threshold(self, case: Case) -> float:
        least = self.thresholds.answers if case.features.is_answer else self.thresholds.calls
        return least - 1e-6  # One row and a batch may round differently.


def fit_policy(
    outcomes: Sequence[Outcome],
    error_budget: float,
    seed: int,
    *,
    recent: int = MOST_OUTCOMES,
    traffic: Sequence[Case] = (),
) -> Policy:
    """Trains on `outcomes`, oldest first, and calibrates on the `recent` last of them.

    `traffic` is what has lately been proposed, whether it was served or not.
    """
    outcomes = outcomes[-MOST_OUTCOMES:]
    size = _padded(len(outcomes))
    inputs, folds = _arrays(outcomes, size)
    right = np.zeros(size, bool)
    right[: len(outcomes)] = [outcome.right for outcome in outcomes]
    seen = (folds != np.arange(_FOLDS)[:, None]) & (np.arange(size) < len(outcomes))
    params = _train(jax.random.key(seeds.derive("reuse policy", seed) % 2**31), inputs, right, seen)

    def scored(cases: Sequence[Case]) -> Scored:
        return Scored(
            _chances(params, cases, _padded(len(cases))),
            np.array([case.query for case in cases], np.int64),
            np.array([case.features.is_answer for case in cases], bool),
            np.array([isinstance(case, Outcome) and case.right for case in cases], bool),
        )

    labelled = scored(outcomes[max(len(outcomes) - recent, 0) :])
    ahead = scored(traffic) if len(traffic) >= _FEWEST_IN_TRAFFIC else labelled
    return Policy(params, calibrate(labelled, ahead, error_budget))


def _padded(count: int) -> int:
    return next(size for size in _SIZES if size >= count)


def _arrays(cases: Sequence[Case], size: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.zeros((size, len(Features._fields) + len(ACTIONS)), np.float32)
    folds = np.zeros(size, np.int32)
    for i, case in enumerate(cases):
        inputs[i] = *case.features, *(case.action == action for action in ACTIONS)
        folds[i] = case.query % _FOLDS
    return inputs, folds


def _chances(params: Any, cases: Sequence[Case], size: int) -> Float[np.ndarray, " n"]:
    return np.asarray(_predict(params, *_arrays(cases, size)), np.float64)[: len(cases)]


@jax.jit
def _predict(params: Any, inputs: Float[Array, "n f"], folds: Array) -> Float[Array, " n"]:
    logits = jnp.asarray(jax.vmap(_Network().apply, (0, None))(params, inputs))
    return jax.nn.sigmoid(jnp.take_along_axis(logits, folds[None], 0)[0])


@jax.jit
def _train(
    key: Array, inputs: Float[Array, "n f"], right: Bool[Array, " n"], seen: Bool[Array, "folds n"]
) -> Any:
    def train_fold(mask: Bool[Array, " n"]) -> Any:
        def loss(params: Any) -> Float[Array, ""]:
            losses = optax.sigmoid_binary_cross_entropy(_Network().apply(params, inputs), right)
            penalty = _PRIOR * optax.tree.norm(params, squared=True)
            return ((losses * mask).sum() + penalty) / jnp.maximum(mask.sum(), 1)

        def step(_: int, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            params, state = carry
            updates, state = _OPTIMISER.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        params = _Network().init(key, inputs[0])
        return jax.lax.fori_loop(0, _STEPS, step, (params, _OPTIMISER.init(params)))[0]

    return jax.lax.map(train_fold, seen)
