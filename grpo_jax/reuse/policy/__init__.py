"""Decides whether a proposed turn is likely enough to be right to be served.

A small MLP predicts that chance from the proposal's `Features`.

Labels: each success that the model wrote shows whether the adapter would have made the same turns
(see `learners`). Arguments must be equal but for harmless rewording, and answers but for case and
punctuation. So a model that varies its prose goes on writing its own answers.

`calibration` turns the chances into thresholds, and notices when those no longer hold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float
from scipy.special import expit

from grpo_jax import seeds
from grpo_jax.reuse.adapter import ACTIONS, Action, Features, Novelty
from grpo_jax.reuse.policy.calibration import MIN_NOVEL_LABELS, Scored, Thresholds, calibrate
from grpo_jax.reuse.priority import paced

_FOLDS = 4
_WIDTH = 16
_STEPS = 150
_PRIOR = 0.5  # The weight of the L2 penalty, against the sum of the examples' losses.
_SIZES = (512, 2048, 8192)  # Examples are padded to these, so that few shapes are compiled.
_MIN_IN_TRAFFIC = 100
_OPTIMISER = optax.adam(optax.cosine_decay_schedule(0.08, _STEPS), b1=0.8)

_MAX_OUTCOMES = _SIZES[-1]


@dataclass(frozen=True)
class PolicyInput:
    """Holds what the policy sees of a proposal."""

    query: int  # A hash, so that no text is kept.
    action: Action
    features: Features


@dataclass(frozen=True)
class Outcome(PolicyInput):
    """Holds a case with its label: whether the proposal was right."""

    right: bool


class _Network(nn.Module):
    """Maps the features and the one-hot action to a logit, with one hidden layer and a skip."""

    @nn.compact
    def __call__(self, inputs: Float[Array, "... f"]) -> Float[Array, "..."]:
        hidden = nn.tanh(nn.Dense(_WIDTH)(inputs))
        return nn.Dense(1)(jnp.concatenate([hidden, inputs], -1))[..., 0]


@dataclass(frozen=True)
class ReusePolicy:
    """Holds one network for each fold of the queries, and the calibrated thresholds.

    Each network is trained on the other folds, and a query is always scored by its own fold's. So
    every outcome can be used for calibration, and its score is out of sample, as served ones are.
    """

    params: Any
    thresholds: Thresholds  # Infinite until the evidence suffices.
    max_novelty: int = Novelty.NEW_WORDS  # The highest that it was trained on enough labels of.

    def can_judge(self, case: PolicyInput) -> bool:
        """Returns whether `chance` means anything for a wording as new as this proposal's."""
        return case.features.novelty <= self.max_novelty

    def chance(self, case: PolicyInput) -> float:
        """Returns the predicted probability that the proposal is right."""
        return float(_chances(self.params, [case])[0])

    def threshold(self, case: PolicyInput) -> float:
        """Returns the minimum chance at which the proposal is served."""
        (calls, answers, floors), is_answer = self.thresholds, bool(case.features.is_answer)
        floor = floors[is_answer][int(case.features.novelty)]
        minimum = max(answers if is_answer else calls, floor)
        return minimum - 1e-6  # One row and a batch may round differently.


def fit_policy(
    outcomes: Sequence[Outcome],
    error_budget: float,
    seed: int,
    *,
    recent: int = _MAX_OUTCOMES,
    traffic: Sequence[PolicyInput] = (),
) -> ReusePolicy:
    """Trains a policy and calibrates its thresholds.

    Args:
      outcomes: the labelled proposals, oldest first.
      error_budget: the share of served queries that may get a wrong turn.
      seed: initialises the networks.
      recent: how many of the latest outcomes to calibrate on.
      traffic: the latest proposals, served or not. If they are few, the outcomes stand in.
    """
    outcomes = outcomes[-_MAX_OUTCOMES:]
    size = next(size for size in _SIZES if size >= len(outcomes))
    inputs, folds = _arrays(outcomes, size)
    right = np.zeros(size, bool)
    right[: len(outcomes)] = [outcome.right for outcome in outcomes]
    seen = (folds != np.arange(_FOLDS)[:, None]) & (np.arange(size) < len(outcomes))
    key = jax.random.key(seeds.derive("reuse policy", seed) % 2**31)
    params = jax.device_get(_train(key, inputs, right, seen))

    def scored(cases: Sequence[PolicyInput]) -> Scored:
        return Scored(
            _chances(params, cases),
            np.array([case.query for case in cases], np.int64),
            np.array([case.features.is_answer for case in cases], bool),
            np.array([case.features.novelty for case in cases], int),
            np.array([isinstance(case, Outcome) and case.right for case in cases], bool),
        )

    labelled = scored(outcomes[max(len(outcomes) - recent, 0) :])
    expected = scored(traffic) if len(traffic) >= _MIN_IN_TRAFFIC else labelled
    newest = sorted(int(outcome.features.novelty) for outcome in outcomes)[-MIN_NOVEL_LABELS:]
    max_novelty = newest[0] if len(newest) == MIN_NOVEL_LABELS else Novelty.SEEN
    return ReusePolicy(params, calibrate(labelled, expected, error_budget), max_novelty)


def _arrays(cases: Sequence[PolicyInput], size: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.zeros((size, len(Features._fields) + len(ACTIONS)), np.float32)
    folds = np.zeros(size, np.int32)
    for i, case in enumerate(paced(cases)):
        inputs[i] = *case.features, *(case.action == action for action in ACTIONS)
        folds[i] = case.query % _FOLDS
    return inputs, folds


def _chances(params: Any, cases: Sequence[PolicyInput]) -> Float[np.ndarray, " n"]:
    """Applies each case's `_Network` in NumPy, so that a request never waits for XLA."""
    inputs, folds = _arrays(cases, len(cases))
    inner, out = (params["params"][name] for name in ("Dense_0", "Dense_1"))
    hidden = np.tanh(inputs @ inner["kernel"] + inner["bias"][:, None])
    logits = hidden @ out["kernel"][:, :_WIDTH] + inputs @ out["kernel"][:, _WIDTH:]
    logits = logits[folds, np.arange(len(cases)), 0] + out["bias"][folds, 0]
    return expit(logits).astype(np.float64)


@jax.jit
def _train(
    key: Array, inputs: Float[Array, "n f"], right: Bool[Array, " n"], seen: Bool[Array, "folds n"]
) -> Any:
    """Returns the stacked parameters of each fold's network. `seen` marks its training rows."""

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
