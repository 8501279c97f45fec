"""A small MLP that says how likely each action is to be right, and when that is likely enough."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy.special import betaincinv

from grpo_jax import seeds
from grpo_jax.reuse.outcomes import Outcome
from grpo_jax.reuse.proposals import ACTIONS, Action, Features, Proposal
from grpo_jax.types import InputError

_FOLDS = 4
_CONFIDENCE = 0.9
_WIDTH = 16
_STEPS = 120
_OPTIMISER = optax.adamw(0.03, weight_decay=0.1)


class _Network(nn.Module):
    @nn.compact
    def __call__(self, features: Float[Array, "... f"]) -> Float[Array, "... actions"]:
        return nn.Dense(len(ACTIONS))(nn.tanh(nn.Dense(_WIDTH)(features)))


@dataclass(frozen=True)
class Policy:
    """One network for each fold of the queries, trained on the other folds.

    A query is always scored by its own fold's network. So every outcome helps to calibrate, none
    calibrates a network that trained on it, and the scores served are the kind calibrated.
    """

    params: Any
    thresholds: Mapping[Action, float]  # Infinite for an action that has not proved itself.

    def chance(self, query: str, proposal: Proposal) -> float:
        features = np.array(proposal.features, np.float32)
        return float(_chance(self.params, _fold(query), features, ACTIONS.index(proposal.action)))

    def choose(self, query: str, proposals: Sequence[Proposal]) -> Proposal | None:
        """The first proposal within the error budget. None means regenerate."""
        trusted = (p for p in proposals if self.chance(query, p) >= self.thresholds[p.action])
        return next(trusted, None)


def fit_policy(outcomes: Sequence[Outcome], error_budget: float, seed: int) -> Policy:
    """`error_budget` is the share of reused queries that may get a wrong turn."""
    if not 0 <= error_budget <= 1:
        raise InputError(f"The error budget is a share from 0 to 1, not {error_budget}.")
    count = len(outcomes)
    size = 1024
    while size < count:  # Few sizes, so few compilations.
        size *= 2
    features = np.zeros((size, len(Features._fields)), np.float32)
    actions, folds, right = np.zeros((3, size), np.int32)
    for i, outcome in enumerate(outcomes):
        features[i], actions[i] = outcome.features, ACTIONS.index(outcome.action)
        folds[i], right[i] = _fold(outcome.query), outcome.right
    seen = (folds != np.arange(_FOLDS)[:, None]) & (np.arange(size) < count)
    key = jax.random.key(seeds.derive("reuse policy", seed) % 2**31)
    params, all_chances = _train(key, features, actions, right, seen)
    chances = np.asarray(all_chances)[folds, np.arange(size)]
    scored = list(zip(chances[:count].tolist(), outcomes, strict=True))
    thresholds = {
        action: _calibrate([pair for pair in scored if pair[1].action == action], error_budget)
        for action in ACTIONS
    }
    return Policy(params, thresholds)


def _calibrate(scored: Sequence[tuple[float, Outcome]], error_budget: float) -> float:
    """The lowest chance at which the Clopper-Pearson bound on the error is within the budget.

    It counts queries, not turns: one wrong turn spoils a query, and its turns are not independent.
    """
    threshold, served, wrong = np.inf, set(), set()
    ranked = sorted(scored, key=lambda pair: -pair[0])
    for i, (chance, outcome) in enumerate(ranked):
        if chance < 0.5:  # Room in the budget is no reason to serve what is probably wrong.
            break
        served.add(outcome.query)
        if not outcome.right:
            wrong.add(outcome.query)
        tied = i + 1 < len(ranked) and ranked[i + 1][0] == chance
        if not tied and _error_bound(len(wrong), len(served)) <= error_budget:
            threshold = chance - 1e-6  # One row and a batch may round differently.
    return threshold


def _error_bound(wrong: int, served: int) -> float:
    return 1.0 if wrong == served else betaincinv(wrong + 1, served - wrong, _CONFIDENCE)


def _fold(query: str) -> int:
    return seeds.derive("reuse fold", query) % _FOLDS


@jax.jit
def _chance(params: Any, fold: int, features: Float[Array, " f"], action: int) -> Float[Array, ""]:
    logits = _Network().apply(jax.tree.map(lambda p: p[fold], params), features)
    return jax.nn.sigmoid(jnp.asarray(logits)[action])


@jax.jit
def _train(
    key: Array,
    features: Float[Array, "n f"],
    actions: Int[Array, " n"],
    right: Int[Array, " n"],
    seen: Bool[Array, "folds n"],
) -> tuple[Any, Float[Array, "folds n"]]:
    def logits(params: Any) -> Float[Array, " n"]:
        of_each_action = jnp.asarray(_Network().apply(params, features))
        return (of_each_action * jax.nn.one_hot(actions, len(ACTIONS))).sum(-1)

    def train_fold(mask: Bool[Array, " n"]) -> tuple[Any, Float[Array, " n"]]:
        def loss(params: Any) -> Float[Array, ""]:
            losses = optax.sigmoid_binary_cross_entropy(logits(params), right)
            return (losses * mask).sum() / jnp.maximum(mask.sum(), 1)

        def step(_: int, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            params, state = carry
            updates, state = _OPTIMISER.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        params = _Network().init(key, features[0])
        params, _ = jax.lax.fori_loop(0, _STEPS, step, (params, _OPTIMISER.init(params)))
        return params, jax.nn.sigmoid(logits(params))

    return jax.lax.map(train_fold, seen)
