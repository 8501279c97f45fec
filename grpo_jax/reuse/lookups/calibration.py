"""Finds the lowest score at which look-ups keep to the waste budget.

Nobody can tell whether a read that memory served was wasted. But a conversation in which memory
served nothing shows what any threshold would have served in it, and which of those reads the model
went on to make. That count is noisy, since a list's reads fail together, so it is combined with the
waste that the network predicts for the same reads. The threshold is the lowest at which the result,
plus a margin, is within the budget. If there is none, nothing is served.
"""

import collections
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from grpo_jax.reuse.lookups.candidates import Candidate, Family
from grpo_jax.reuse.lookups.sketch import Read, Sketch, SketchStep

MIN_SCORE = 0.6  # Room in the budget is no reason to serve what is nearly as often wasted.
_LEVELS = np.linspace(0.98, MIN_SCORE, 20).tolist()
_MARGINS = ((1, 1), (0, 1), (0, 0.15))  # How much higher `started` and `ahead` may be.
_PREDICTION_ERROR = 0.05  # How far the predicted share of waste is taken to be from the true one.
# In standard errors of the counted share: the margin, and by how much a count over the budget
# overrules any prediction.
_Z, _Z_OF_VETO = 0.4, 1.0
MIN_GROUPS = 10  # Of conversations in which it would have served.
_RECENT = (4, 8, 16, 32)  # The waste of the latest so many conversations is tested for a rise.
_Z_OF_RISE = 2.5


class Scored(NamedTuple):
    """Holds a candidate at one step, scored by a network that has not seen its conversation."""

    step: int
    candidate: Candidate
    score: float
    is_useful: bool = False  # Known only in an audit.


class Audit(NamedTuple):
    """Holds a conversation in which memory served nothing, with its candidates in order."""

    sketch: Sketch
    group: int
    scored: list[Scored]


class Thresholds(NamedTuple):
    """Holds the lowest scores that are served. The default serves nothing.

    Siblings are useful or wasted together. If memory makes just one, and the model goes on with the
    next, the rest can follow at the cost of that one turn. So they have thresholds of their own.

    Attributes:
      usual: for the best of a family.
      started: for the rest of a family that the model has started on.
      ahead: for the rest of any other.
    """

    usual: float = math.inf
    started: float = math.inf
    ahead: float = math.inf

    def select(self, rows: Iterable[Scored], by_memory: Container[Read]) -> Iterator[Scored]:
        """Yields those of one turn's candidates that are served, the best first."""
        families = set[Family]()
        for row in sorted(rows, key=lambda row: -row.score):
            family, made = row.candidate.family, row.candidate.siblings_made
            rest = self.started if any(read not in by_memory for read in made) else self.ahead
            if row.score >= (rest if family in families else self.usual):
                yield row
            families.add(family)


def calibrate(audits: Sequence[Audit], waste_budget: float) -> tuple[Thresholds, int]:
    """Returns the thresholds that make the most useful reads within the budget.

    It also returns in how many of the audits, which are oldest first, they would have served. They
    fail if the latest audits clearly break the budget, as they do after a change of model.
    """
    best, evidence, most = Thresholds(), 0, 0.0
    audits = [audit for audit in audits if audit.scored]
    for level, (started, ahead) in itertools.product(_LEVELS, _MARGINS):
        thresholds = Thresholds(level, level + started, level + ahead)
        reads, wasted, predicted, groups = _tally(audits, thresholds)
        if len(set(groups)) < MIN_GROUPS:
            continue
        counted, error = _waste(reads, wasted, groups)
        trust = _PREDICTION_ERROR**2 / (_PREDICTION_ERROR**2 + error**2)  # In the count.
        share = trust * counted + (1 - trust) * predicted.sum() / reads.sum()
        gain = reads.sum() * (1 - 2 * share)  # The useful reads, less the wasted ones.
        if gain <= most or max(share + _Z * error, counted - _Z_OF_VETO * error) > waste_budget:
            continue
        recent = (_waste(reads[-n:], wasted[-n:], np.arange(len(reads[-n:]))) for n in _RECENT)
        if all(share - _Z_OF_RISE * error <= waste_budget for share, error in recent):
            best, evidence, most = thresholds, len(reads), gain
    return best, evidence


def _tally(
    audits: Sequence[Audit], thresholds: Thresholds
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the reads, counted waste, predicted waste and group of each audit that is served.

    An audit lacks the result of a wasted read, and so the reads that memory would have made from
    that result. Those are estimated from the ones that it makes from the tool's useful reads.
    """
    served = [(audit, list(_replay(audit, thresholds))) for audit in audits]
    counts = collections.Counter(
        (row.candidate.read.signature.tool, row.is_useful) for _, rows in served for row, _ in rows
    )
    followers = collections.Counter(parent for _, rows in served for _, parent in rows)
    tallies = []
    for audit, rows in served:
        useful, wasted, predicted = 0, 0.0, 0.0
        for row, _ in rows:
            tool = row.candidate.read.signature.tool
            cost = 1 + followers[tool] / max(counts[tool, True], 1)
            useful += row.is_useful
            wasted += cost * (not row.is_useful)
            predicted += cost * (1 - row.score)
        if rows:
            tallies.append((useful + wasted, wasted, predicted, audit.group))
    *sums, groups = np.array(tallies).reshape(-1, 4).T
    return sums[0], sums[1], sums[2], groups.astype(int)


def _replay(audit: Audit, thresholds: Thresholds) -> Iterator[tuple[Scored, str]]:
    """Yields the reads that a level would have served in an audit.

    If one follows from the result of a read of memory's alone, it comes with that read's tool.
    """
    steps, served = audit.sketch.steps, set[Read]()
    served_at: dict[Family, int] = {}

    def is_saved(step: SketchStep) -> bool:
        return bool(step.reads) and not step.writes and served.issuperset(step.reads)

    def model_wrote(start: int, end: int) -> bool:
        return any(step.speaker == "model" and not is_saved(step) for step in steps[start:end])

    likely = (row for row in audit.scored if row.score >= thresholds.usual)
    for at, rows in itertools.groupby(likely, lambda row: row.step):
        closed = {family for family, step in served_at.items() if not model_wrote(step, at)}
        new = [
            r for r in rows if r.candidate.read not in served and r.candidate.family not in closed
        ]
        for row in list(thresholds.select(new, served)):
            is_started = not served.issuperset(row.candidate.siblings_made)
            served.add(row.candidate.read)
            family = row.candidate.family
            served_at[family] = at
            is_chained = not model_wrote(_turn_before(steps, family.step), family.step)
            yield row, steps[family.step].tool if is_chained and not is_started else ""


def _turn_before(steps: Sequence[SketchStep], index: int) -> int:
    return next((i for i in reversed(range(index)) if steps[i].speaker == "model"), 0)


def _waste(reads: np.ndarray, wasted: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Returns the share of reads that are wasted, and its standard error.

    Reads of one group go wrong together, so the error is that of a cluster sample, and at least the
    binomial one. One wasted and one useful read are added, so that a few reads prove nothing.
    """
    total = reads.sum() + 2
    share = (wasted.sum() + 1) / total
    residuals = np.bincount(groups, wasted - share * reads)
    return share, math.sqrt(max(residuals @ residuals, total * share * (1 - share))) / total
