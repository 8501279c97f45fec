"""A small MLP that says how likely each action is to be right, and when that is likely enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy.special import gammaincinv

from grpo_jax import seeds
from grpo_jax.reuse.adapter import ACTIONS, Action, Adapter, Features, Neighbours, Refusal
from grpo_jax.reuse.steps import Episode

# MERGED: From an error budget to the least chance at which a turn is served.

_CONFIDENCE = 0.9
_MIN_RISK = 0.005  # No prediction is taken to be surer than this.
_MIN_CHANCE = 0.5  # Room in the budget is no reason to serve what is probably wrong.


class Scored(NamedTuple):
    """Turns, each with its predicted chance of being right."""

    chance: Float[np.ndarray, " n"]
    query: Int[np.ndarray, " n"]
    is_answer: Bool[np.ndarray, " n"]
    right: Bool[np.ndarray, " n"]  # Unknown, and unread, for traffic.

    def where(self, mask: np.ndarray) -> "Scored":
        return Scored(*(column[mask] for column in self))


class Thresholds(NamedTuple):
    calls: float = math.inf
    answers: float = math.inf


def calibrate(labelled: Scored, traffic: Scored, error_budget: float) -> Thresholds:
    """The budget holds for calls, for answers and for both, so neither hides the other's errors."""
    # Where all the labels are sure, a turn that is a hair less sure should not be refused.
    levels = np.append(labelled.chance, labelled.chance.min(initial=1) - error_budget / 2)
    levels = np.unique(levels[levels >= _MIN_CHANCE])

    def holds(is_answer: bool | None) -> Bool[np.ndarray, " levels"]:
        known, ahead = labelled, traffic
        if is_answer is not None:
            known, ahead = (s.where(s.is_answer == is_answer) for s in (labelled, traffic))
        return _within_budget(known, ahead, levels, error_budget)

    both = holds(None)
    calls = levels[holds(False) & both].min(initial=math.inf)
    at_least = calls if math.isfinite(calls) else 0
    answers = levels[holds(True) & both & (levels >= at_least)].min(initial=math.inf)
    if not math.isfinite(answers):  # Then the calls are alone in the budget.
        calls = levels[holds(False)].min(initial=math.inf)
    return Thresholds(float(calls), float(answers))


def _within_budget(
    labelled: Scored, traffic: Scored, levels: np.ndarray, error_budget: float
) -> Bool[np.ndarray, " levels"]:
    """Whether an upper bound on wrong turns per served query is in the budget, at each level.

    Labels come mostly from what was not served, so their error rate is not the traffic's. What
    carries over is the ratio of errors seen to errors predicted:

        bound = Poisson bound on errors seen / errors predicted * errors predicted in the traffic
                / queries served in the traffic
    """
    seen = gammaincinv(_above(labelled, ~labelled.right, levels) + 1, _CONFIDENCE)
    predicted, ahead = (_above(s, 1 - s.chance + _MIN_RISK, levels) for s in (labelled, traffic))
    tried, served = (_above(s, _best_of_each_query(s), levels) for s in (labelled, traffic))
    could_tell = tried * error_budget >= gammaincinv(1, _CONFIDENCE)
    return could_tell & (served > 0) & (seen * ahead <= error_budget * predicted * served)


def _above(scored: Scored, amounts: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(-scored.chance, kind="stable")
    totals = np.concatenate([[0], np.cumsum(amounts[order])])
    return totals[np.searchsorted(-scored.chance[order], -levels, side="right")]


def _best_of_each_query(scored: Scored) -> Bool[np.ndarray, " n"]:
    order = np.argsort(-scored.chance, kind="stable")
    best = np.zeros(len(order), bool)
    best[order[np.unique(scored.query[order], return_index=True)[1]]] = True
    return best


# MERGED: The policy's training data: would memory have made the turns that the model made?


@dataclass(frozen=True)
class Case:
    """A proposal, as the policy sees it."""

    query: int  # A hash, so that no text is kept.
    action: Action
    features: Features


@dataclass(frozen=True)
class Outcome(Case):
    right: bool


def label_episode(
    adapter: Adapter,
    query: int,
    episode: Episode,
    turns: Sequence[int],
    successes: Sequence[Episode],
    neighbours: Neighbours,
    is_live: Callable[[str], bool],
) -> list[Outcome]:
    """Proposes each of `turns` after the episode's own earlier ones.

    A proposal is right if any of the query's `successes` made it there, rewording aside.
    """
    outcomes = []
    for depth in turns:
        so_far = episode.before(depth)
        try:
            proposal = adapter.propose(so_far, lambda _: neighbours, is_live)
        except Refusal:
            continue
        made = (success.next_turn(so_far) for success in successes)
        same = adapter.habits.rewording.same
        right = any(turn is not None and same(proposal.turn, turn) for turn in made)
        outcomes.append(Outcome(query, proposal.action, proposal.features, right))
    return outcomes


# MERGED: A small MLP that says how likely each action is to be right, and when that is likely enough.

_FOLDS = 4
_WIDTH = 16
_STEPS = 150
_PRIOR = 0.5  # The weight of the squared parameters, against the sum of the examples' losses.
_SIZES = (512, 2048, 8192)  # Examples are padded to these, so that few shapes are compiled.
_MIN_IN_TRAFFIC = 100
_OPTIMISER = optax.adam(optax.cosine_decay_schedule(0.08, _STEPS), b1=0.8)

MAX_OUTCOMES = _SIZES[-1]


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
    recent: int = MAX_OUTCOMES,
    traffic: Sequence[Case] = (),
) -> Policy:
    """Trains on `outcomes`, oldest first, and calibrates on the `recent` last of them.

    `traffic` is what has lately been proposed, whether it was served or not.
    """
    outcomes = outcomes[-MAX_OUTCOMES:]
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
    ahead = scored(traffic) if len(traffic) >= _MIN_IN_TRAFFIC else labelled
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


# MERGED: Notices when the traffic is no longer what the policy was calibrated on.

_ALARM = math.log(100_000)  # A likelihood ratio: about one false alarm in as many observations.
_WORSE_ODDS = 4
_MIN_RISK_DRIFT = 0.01
_MEMORY = 300  # Queries, over which the familiar share is averaged.


class Drift:
    """Two CUSUM tests, each for the odds of a bad event having risen fourfold."""

    def __init__(self) -> None:
        self._errors = self._strangers = 0.0
        self._queries, self._strange_share = 0, 0.0

    @property
    def alarm(self) -> bool:
        return max(self._errors, self._strangers) > _ALARM

    def observe_outcome(self, chance: float, right: bool) -> None:
        """Proposals that fail more often than predicted: the model or the tools have changed."""
        self._errors = _accumulate(self._errors, 1 - chance, not right)

    def observe_query(self, is_familiar: bool) -> None:
        """More queries that memory is unsure of. It needs no labels, so it is quick."""
        if self._queries >= _MEMORY:
            self._strangers = _accumulate(self._strangers, self._strange_share, not is_familiar)
        self._queries += 1
        self._strange_share += (1 - is_familiar - self._strange_share) / min(self._queries, _MEMORY)


def _accumulate(total: float, risk: float, happened: bool) -> float:
    if total > _ALARM:  # It stands until it is answered.
        return total
    ratio = _WORSE_ODDS**happened / (1 + (_WORSE_ODDS - 1) * max(risk, _MIN_RISK_DRIFT))
    return max(0.0, total + math.log(ratio))
