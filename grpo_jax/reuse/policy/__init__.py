"""Decides whether a proposed turn is likely enough to be right to be served.

A small MLP predicts that chance from the proposal's `Features`.

Labels: each success that the model wrote shows whether the adapter would have made the same turns
(`label_episode`). Arguments must be equal but for harmless rewording, and answers but for case and
punctuation. So a model that varies its prose goes on writing its own answers.

Threshold: the lowest chance, of at least a half, at which an upper bound on the wrong turns per
served query is within the error budget (`_within_budget`). This is an estimate and no guarantee:
many thresholds are tried, and exact repeats rest on their rating alone.

New wording: labels for familiar wordings say nothing about "... in business class". So each degree
of `Novelty` is served only above a floor, which labels of at least that novelty must support.

Drift: two CUSUM tests notice when the traffic is no longer what the threshold was set on.
"""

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
from scipy.special import expit, gammaincinv

from grpo_jax import seeds
from grpo_jax.reuse.adapter import ACTIONS, Action, Adapter, Features, Neighbours, Novelty, Refusal
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import Episode

# Calibration.
_CONFIDENCE = 0.9
_NEWER_CONFIDENCE = 0.5
# Even the surest turns are sometimes wrong, and they are seldom labelled. So the budget must hold
# with either of these added to every predicted chance of error.
_MIN_RISKS = (0.005, 0.01)
_MIN_CHANCE = 0.5  # Room in the budget is no reason to serve what is probably wrong.
_MIN_NOVEL_LABELS = 50  # However loose the budget is.
_NOVEL_SLACK = 2.5  # New wording may err at this multiple of the budget, if the whole keeps to it.

# The networks and their training.
_FOLDS = 4
_WIDTH = 16
_STEPS = 150
_PRIOR = 0.5  # The weight of the L2 penalty, against the sum of the examples' losses.
_SIZES = (512, 2048, 8192)  # Examples are padded to these, so that few shapes are compiled.
_MIN_IN_TRAFFIC = 100
_OPTIMISER = optax.adam(optax.cosine_decay_schedule(0.08, _STEPS), b1=0.8)

_MAX_OUTCOMES = _SIZES[-1]

# The drift tests.
_ALARM = math.log(100_000)  # A log likelihood ratio: about one false alarm in 100,000 observations.
_WORSE_ODDS = 4
_MIN_DRIFT_RISK = 0.01
_DRIFT_WINDOW = 300  # The share of unfamiliar queries is averaged over this many.


class _Scored(NamedTuple):
    """Holds proposed turns as columns, each with its predicted chance of being right."""

    chance: Float[np.ndarray, " n"]
    query: Int[np.ndarray, " n"]
    is_answer: Bool[np.ndarray, " n"]
    novelty: Int[np.ndarray, " n"]
    right: Bool[np.ndarray, " n"]  # Not used for traffic, which has no labels.

    def where(self, mask: np.ndarray) -> "_Scored":
        """Returns the rows that `mask` selects."""
        return _Scored(*(column[mask] for column in self))


class Thresholds(NamedTuple):
    """Holds the minimum chances at which calls and answers are served. The default serves none.

    `floors` has a further minimum for each `Novelty`: first for calls, and then for answers.
    """

    calls: float = math.inf
    answers: float = math.inf
    floors: Sequence[Sequence[float]] = 2 * (len(Novelty) * (0.0,),)


def _calibrate(labelled: _Scored, traffic: _Scored, error_budget: float) -> Thresholds:
    """Returns the lowest thresholds that keep to the error budget.

    The budget must hold for calls, for answers and for both together, so that neither can hide the
    other's errors.
    """
    floors = [_floors(labelled, traffic, kind, error_budget) for kind in (False, True)]
    labelled, traffic = (
        s.where(s.chance >= np.array(floors)[s.is_answer.astype(int), s.novelty])
        for s in (labelled, traffic)
    )
    levels = _levels(labelled, error_budget)

    def holds(is_answer: bool | None) -> Bool[np.ndarray, " levels"]:
        known, expected = labelled, traffic
        if is_answer is not None:
            known, expected = (s.where(s.is_answer == is_answer) for s in (labelled, traffic))
        # Old labels judged a weaker adapter, which was sure only of easy queries. They can flatter
        # the present one, so the newer half, where it has enough labels, must agree by itself.
        newer = known.where(np.arange(len(known.chance)) >= len(known.chance) / 2)
        agrees = _within_budget(newer, expected, levels, error_budget, _NEWER_CONFIDENCE)
        agrees |= ~_has_enough_labels(newer, levels, error_budget)
        return agrees & _within_budget(known, expected, levels, error_budget)

    both = holds(None)
    calls = levels[holds(False) & both].min(initial=math.inf)
    at_least = calls if math.isfinite(calls) else 0
    answers = levels[holds(True) & both & (levels >= at_least)].min(initial=math.inf)
    if not math.isfinite(answers):  # No answer is served, so only the calls count.
        calls = levels[holds(False)].min(initial=math.inf)
    return Thresholds(float(calls), float(answers), floors)


def _levels(labelled: _Scored, error_budget: float) -> Float[np.ndarray, " levels"]:
    """Returns the thresholds to try: the labels' chances, and one just below the lowest.

    That one admits turns that are nearly as sure as the least sure label.
    """
    levels = np.append(labelled.chance, labelled.chance.min(initial=1) - error_budget / 2)
    return np.unique(levels[levels >= _MIN_CHANCE])


def _floors(
    labelled: _Scored, traffic: _Scored, is_answer: bool, error_budget: float
) -> list[float]:
    """Returns, for each `Novelty`, the lowest chance that labels of such wordings support."""
    floors = [0.0]
    for novelty in list(Novelty)[1:]:
        known, expected = (
            s.where((s.is_answer == is_answer) & (s.novelty >= novelty))
            for s in (labelled, traffic)
        )
        levels = _levels(known, error_budget)
        tried = _above(known, _best_of_each_query(known), levels)
        holds = _within_budget(known, expected, levels, _NOVEL_SLACK * error_budget)
        holds &= tried >= _MIN_NOVEL_LABELS
        floors.append(float(levels[holds].min(initial=math.inf)))
    return floors


def _within_budget(
    labelled: _Scored,
    traffic: _Scored,
    levels: np.ndarray,
    error_budget: float,
    confidence: float = _CONFIDENCE,
) -> Bool[np.ndarray, " levels"]:
    """Returns, for each level, whether a bound on wrong turns per served query is in budget.

    Labels come mostly from queries that were not served, so their error rate is not the traffic's.
    What carries over is the ratio of errors seen to errors predicted:

        bound = Poisson bound on errors seen / errors predicted * errors predicted in the traffic
                / queries served in the traffic
    """
    seen = gammaincinv(_above(labelled, ~labelled.right, levels) + 1, confidence)
    served = _above(traffic, _best_of_each_query(traffic), levels)
    holds = (served > 0) & _has_enough_labels(labelled, levels, error_budget)
    for risk in _MIN_RISKS:
        predicted, expected = (_above(s, 1 - s.chance + risk, levels) for s in (labelled, traffic))
        holds &= seen * expected <= error_budget * predicted * served
    return holds


def _has_enough_labels(
    labelled: _Scored, levels: np.ndarray, error_budget: float
) -> Bool[np.ndarray, " levels"]:
    """Marks the levels with 2.3 / error_budget labelled queries, the fewest that could prove it."""
    tried = _above(labelled, _best_of_each_query(labelled), levels)
    return tried * error_budget >= gammaincinv(1, _CONFIDENCE)


def _above(scored: _Scored, amounts: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Returns, for each level, the sum of `amounts` over the turns with at least that chance."""
    order = np.argsort(-scored.chance, kind="stable")
    totals = np.concatenate([[0], np.cumsum(amounts[order])])
    return totals[np.searchsorted(-scored.chance[order], -levels, side="right")]


def _best_of_each_query(scored: _Scored) -> Bool[np.ndarray, " n"]:
    """Marks the turn with the highest chance of each query, so that a query is counted once."""
    order = np.argsort(-scored.chance, kind="stable")
    best = np.zeros(len(order), bool)
    best[order[np.unique(scored.query[order], return_index=True)[1]]] = True
    return best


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


def label_episode(
    adapter: Adapter,
    query: int,
    episode: Episode,
    turns: Sequence[int],
    successes: Sequence[Episode],
    neighbours: Neighbours,
    is_live: Callable[[str], bool],
) -> list[Outcome]:
    """Returns labelled proposals for an episode, each made after the episode's own earlier turns.

    A proposal is right if any success made that turn at that point, harmless rewording aside. A
    turn that the adapter refuses gives no outcome.

    Args:
      adapter: one that was not trained on this episode.
      query: the hash of the episode's query.
      episode: a success.
      turns: the indices of the turns to propose.
      successes: all the successes of the same query.
      neighbours: the stored entries that are nearest to the query.
      is_live: says whether an entry is still stored and trusted.
    """
    outcomes = []
    for depth in turns:
        so_far = episode.before(depth)
        try:
            proposal = adapter.propose(so_far, lambda _: neighbours, is_live)
        except Refusal:
            continue
        made = (success.next_turn(so_far) for success in successes)
        same = adapter.value_rules.rewording.same
        right = any(turn is not None and same(proposal.turn, turn) for turn in made)
        outcomes.append(Outcome(query, proposal.action, proposal.features, right))
    return outcomes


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
    size = _padded(len(outcomes))
    inputs, folds = _arrays(outcomes, size)
    right = np.zeros(size, bool)
    right[: len(outcomes)] = [outcome.right for outcome in outcomes]
    seen = (folds != np.arange(_FOLDS)[:, None]) & (np.arange(size) < len(outcomes))
    key = jax.random.key(seeds.derive("reuse policy", seed) % 2**31)
    params = jax.device_get(_train(key, inputs, right, seen))

    def scored(cases: Sequence[PolicyInput]) -> _Scored:
        return _Scored(
            _chances(params, cases),
            np.array([case.query for case in cases], np.int64),
            np.array([case.features.is_answer for case in cases], bool),
            np.array([case.features.novelty for case in cases], int),
            np.array([isinstance(case, Outcome) and case.right for case in cases], bool),
        )

    labelled = scored(outcomes[max(len(outcomes) - recent, 0) :])
    expected = scored(traffic) if len(traffic) >= _MIN_IN_TRAFFIC else labelled
    newest = sorted(int(outcome.features.novelty) for outcome in outcomes)[-_MIN_NOVEL_LABELS:]
    max_novelty = newest[0] if len(newest) == _MIN_NOVEL_LABELS else Novelty.SEEN
    return ReusePolicy(params, _calibrate(labelled, expected, error_budget), max_novelty)


def _padded(count: int) -> int:
    return next(size for size in _SIZES if size >= count)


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


class Drift:
    """Runs two CUSUM tests, each for the odds of a bad event having risen fourfold."""

    def __init__(self) -> None:
        self._errors = self._unfamiliar = 0.0
        self._queries, self._unfamiliar_share = 0, 0.0

    @property
    def alarm(self) -> bool:
        """Returns whether either test has found a change."""
        return max(self._errors, self._unfamiliar) > _ALARM

    def observe_outcome(self, chance: float, right: bool) -> None:
        """Feeds the test for more errors than predicted, as after a change of model or tools."""
        self._errors = _cusum_step(self._errors, 1 - chance, not right)

    def observe_query(self, is_familiar: bool) -> None:
        """Feeds the test for more unfamiliar queries. It needs no labels, so it reacts quickly."""
        if self._queries >= _DRIFT_WINDOW:
            self._unfamiliar = _cusum_step(
                self._unfamiliar, self._unfamiliar_share, not is_familiar
            )
        self._queries += 1
        self._unfamiliar_share += (1 - is_familiar - self._unfamiliar_share) / min(
            self._queries, _DRIFT_WINDOW
        )


def _cusum_step(total: float, risk: float, happened: bool) -> float:
    """Returns the CUSUM statistic after one observation of an event with probability `risk`."""
    if total > _ALARM:  # An alarm stays on until the learner replaces its `Drift`.
        return total
    ratio = _WORSE_ODDS**happened / (1 + (_WORSE_ODDS - 1) * max(risk, _MIN_DRIFT_RISK))
    return max(0.0, total + math.log(ratio))
