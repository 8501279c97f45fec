"""From an error budget to the least chance at which a turn is served."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import gammaincinv

_CONFIDENCE = 0.9
_LEAST_RISK = 0.005  # No prediction is taken to be surer than this.
_LEAST_CHANCE = 0.5  # Room in the budget is no reason to serve what is probably wrong.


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
    levels = np.unique(levels[levels >= _LEAST_CHANCE])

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
    predicted, ahead = (_above(s, 1 - s.chance + _LEAST_RISK, levels) for s in (labelled, traffic))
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
