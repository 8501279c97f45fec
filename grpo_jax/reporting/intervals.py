"""Estimates with 95% confidence intervals.

`clusters` gives each value a label. Values with one label may rise and fall together, as the tasks
of a chain do, so the interval treats whole clusters as what was drawn at random.

    A mean                     Student's, with a jackknife over clusters. The degrees of freedom
                               are Kish's effective number of clusters, less one.
    A share                    Wilson's, at the effective sample size
    A paired change in share   Bonett and Price's, at the effective sample size
    An unpaired difference     Newcombe's
    A ratio                    Fieller's

For independent values the first two equal those of `scipy.stats`. That module cannot take their
place, since it has no clusters, and its Wilson interval accepts only whole counts.
"""

import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from grpo_jax.types import InputError

Clusters = Sequence[Hashable] | None  # None for independent values.

_Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """Holds a mean, and the bounds of its interval."""

    mean: float
    low: float
    high: float


def mean(values: Iterable[float], clusters: Clusters = None) -> Estimate:
    """Returns Student's interval, with a cluster-robust error. One cluster leaves it unbounded."""
    sample = _sample(values)
    centre, radius = statistics.fmean(sample), _radius(sample, _numbered(clusters, len(sample)))
    return Estimate(centre, centre - radius, centre + radius)


def share(successes: Iterable[float], clusters: Clusters = None) -> Estimate:
    """Returns Wilson's interval for values from 0 to 1, at their effective sample size."""
    sample = _sample(successes)
    p, n = statistics.fmean(sample), _effective_size(sample, clusters)
    return wilson(p * n, n)._replace(mean=p)


def wilson(successes: float, n: float) -> Estimate:
    """Returns Wilson's interval for independent trials. It keeps its width at 0 and 1."""
    p = successes / n
    centre = (n * p + _Z**2 / 2) / (n + _Z**2)
    radius = _Z * math.sqrt(n * p * (1 - p) + _Z**2 / 4) / (n + _Z**2)
    return Estimate(p, 0.0 if p == 0 else centre - radius, 1.0 if p == 1 else centre + radius)


def paired_difference(
    after: Iterable[float],
    before: Iterable[float],
    *,
    clusters: Clusters = None,
    are_shares: bool = False,
) -> Estimate:
    """Returns the mean of `after - before` over the same tasks.

    Yes-or-no outcomes, and means of them that `are_shares` marks, get Bonett and Price's interval.
    It counts one more pair that changed in each direction: where few pairs differ or none, the
    plain interval is far too narrow.
    """
    new, old = _sample(after), _sample(before)
    if len(new) != len(old):
        raise InputError(f"Cannot pair {len(new)} outcomes with {len(old)}.")
    changes = new - old
    if not (are_shares or {*new, *old} <= {0, 1}):
        return mean(changes, clusters)
    n, change = _effective_size(changes, clusters), statistics.fmean(changes)
    centre, square = n * change / (n + 2), (n * statistics.fmean(changes**2) + 2) / (n + 2)
    radius = _Z * math.sqrt((square - centre**2) / (n + 2))
    return Estimate(change, max(-1.0, centre - radius), min(1.0, centre + radius))


def unpaired_difference(after: Estimate, before: Estimate) -> Estimate:
    """Combines two intervals into one for the difference of their means, by Newcombe's rule."""
    centre = after.mean - before.mean
    below = math.hypot(after.mean - after.low, before.high - before.mean)
    above = math.hypot(after.high - after.mean, before.mean - before.low)
    return Estimate(centre, centre - below, centre + above)


def ratio(top: float, bottom: float, radii: Sequence[float]) -> Estimate:
    """Returns Fieller's interval for `top / bottom`. It is unbounded if `bottom` may be 0.

    `radii` are half the widths of the intervals of `top`, of `bottom` and of their difference.
    """
    value = top / bottom if bottom else math.nan
    of_top, of_bottom, of_difference = (radius**2 for radius in radii)
    # The bounds are the roots in r of (top - r bottom)^2 = radius(top - r bottom)^2.
    if not all(map(math.isfinite, radii)) or (square := bottom**2 - of_bottom) <= 0:
        return Estimate(value, -math.inf, math.inf)
    linear = top * bottom - (of_top + of_bottom - of_difference) / 2
    spread = math.sqrt(max(linear**2 - square * (top**2 - of_top), 0))
    return Estimate(value, (linear - spread) / square, (linear + spread) / square)


def widened(estimate: Estimate, radius: float) -> Estimate:
    """Adds an independent error, whose own interval has this radius."""
    centre, low, high = estimate
    if not radius:
        return estimate
    below, above = math.hypot(centre - low, radius), math.hypot(high - centre, radius)
    return Estimate(centre, centre - below, centre + above)


def _radius(sample: np.ndarray, labels: np.ndarray) -> float:
    """Returns half the width of Student's interval, by a jackknife that leaves out each cluster."""
    weights = np.bincount(labels) / len(sample)
    if (k := len(weights)) == 1:
        return math.inf
    shifts = np.bincount(labels, sample - statistics.fmean(sample)) / len(sample) / (1 - weights)
    return _student(weights) * math.sqrt((k - 1) / k * np.sum(shifts**2))


def _student(weights: np.ndarray) -> float:
    """Returns the 97.5% quantile of t, for clusters of these weights. Unequal ones count less."""
    return float(special.stdtrit(max(1 / np.sum(weights**2) - 1, 1), 0.975))


def _effective_size(sample: np.ndarray, clusters: Clusters) -> float:
    """Returns the effective sample size of clustered values (after Korn and Graubard).

    Only clusters that hold something other than the commonest value show how correlated the values
    are. So one more, fully correlated cluster is counted, which decides the size near 0 and 1.
    """
    labels = _numbered(clusters, len(sample))
    weights = np.bincount(labels) / len(sample)
    if len(weights) in (1, len(sample)):
        return len(weights)
    values, counts = np.unique(sample, return_counts=True)
    informative = len(np.unique(labels[sample != values[counts.argmax()]]))
    # Both are squared radii, in units of the variance of one value.
    together = _student(weights) ** 2 * np.sum(weights**2)
    observed = _radius(sample, labels) ** 2 / sample.var() if informative else 0.0
    size = _Z**2 * (informative + 1) / (informative * observed + together)
    return min(float(size), len(sample))


def _numbered(clusters: Clusters, n: int) -> np.ndarray:
    if clusters is None:
        return np.arange(n)
    if len(clusters) != n:
        raise InputError(f"Cannot pair {n} outcomes with {len(clusters)} clusters.")
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in clusters])


def _sample(values: Iterable[float]) -> np.ndarray:
    sample = np.array([float(value) for value in values])
    if not len(sample):
        raise InputError("An estimate needs at least one outcome.")
    return sample
