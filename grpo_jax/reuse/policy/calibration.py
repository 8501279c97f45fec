"""Sets the chances at which proposed turns are served, so that they keep to the error budget.

A threshold is the lowest chance, of at least a half, at which an upper bound on the wrong turns per
served query is within the error budget (`_within_budget`). This is an estimate and no guarantee:
many thresholds are tried, and exact repeats rest on their rating alone.

Labels for familiar wordings say nothing about "... in business class". So each degree of `Novelty`
is served only above a floor, which labels of at least that novelty must support.

`Drift` notices when the traffic is no longer what the thresholds were set on.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import gammaincinv

from grpo_jax.reuse.adapter import Novelty

_CONFIDENCE = 0.9
_NEWER_CONFIDENCE = 0.5
# Even the surest turns are sometimes wrong, and they are seldom labelled. So the budget must hold
# with either of these added to every predicted chance of error.
_MIN_RISKS = (0.005, 0.01)
_MIN_CHANCE = 0.5  # Room in the budget is no reason to serve what is probably wrong.
MIN_NOVEL_LABELS = 50  # However loose the budget is.
_NOVEL_SLACK = 2.5  # New wording may err at this multiple of the budget, if the whole keeps to it.

_ALARM = math.log(100_000)  # A log likelihood ratio: about one false alarm in 100,000 observations.
_WORSE_ODDS = 4
_MIN_DRIFT_RISK = 0.01
_DRIFT_WINDOW = 300  # The share of unfamiliar queries is averaged over this many.


class Scored(NamedTuple):
    """Holds proposed turns as columns, each with its predicted chance of being right."""

    chance: Float[np.ndarray, " n"]
    query: Int[np.ndarray, " n"]
    is_answer: Bool[np.ndarray, " n"]
    novelty: Int[np.ndarray, " n"]
    right: Bool[np.ndarray, " n"]  # Not used for traffic, which has no labels.

    def where(self, mask: np.ndarray) -> "Scored":
        """Returns the rows that `mask` selects."""
        return Scored(*(column[mask] for column in self))


class Thresholds(NamedTuple):
    """Holds the minimum chances at which calls and answers are served. The default serves none.

    `floors` has a further minimum for each `Novelty`: first for calls, and then for answers.
    """

    calls: float = math.inf
    answers: float = math.inf
    floors: Sequence[Sequence[float]] = 2 * (len(Novelty) * (0.0,),)


def calibrate(labelled: Scored, traffic: Scored, error_budget: float) -> Thresholds:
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


def _levels(labelled: Scored, error_budget: float) -> Float[np.ndarray, " levels"]:
    """Returns the thresholds to try: the labels' chances, and one just below the lowest.

    That one admits turns that are nearly as sure as the least sure label.
    """
    levels = np.append(labelled.chance, labelled.chance.min(initial=1) - error_budget / 2)
    return np.unique(levels[levels >= _MIN_CHANCE])


def _floors(labelled: Scored, traffic: Scored, is_answer: bool, error_budget: float) -> list[float]:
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
        holds &= tried >= MIN_NOVEL_LABELS
        floors.append(float(levels[holds].min(initial=math.inf)))
    return floors


def _within_budget(
    labelled: Scored,
    traffic: Scored,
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
    labelled: Scored, levels: np.ndarray, error_budget: float
) -> Bool[np.ndarray, " levels"]:
    """Marks the levels with 2.3 / error_budget labelled queries, the fewest that could prove it."""
    tried = _above(labelled, _best_of_each_query(labelled), levels)
    return tried * error_budget >= gammaincinv(1, _CONFIDENCE)


def _above(scored: Scored, amounts: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Returns, for each level, the sum of `amounts` over the turns with at least that chance."""
    order = np.argsort(-scored.chance, kind="stable")
    totals = np.concatenate([[0], np.cumsum(amounts[order])])
    return totals[np.searchsorted(-scored.chance[order], -levels, side="right")]


def _best_of_each_query(scored: Scored) -> Bool[np.ndarray, " n"]:
    """Marks the turn with the highest chance of each query, so that a query is counted once."""
    order = np.argsort(-scored.chance, kind="stable")
    best = np.zeros(len(order), bool)
    best[order[np.unique(scored.query[order], return_index=True)[1]]] = True
    return best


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
