"""Estimates with 95% confidence intervals."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from scipy import special

from grpo_jax.types import InputError

_Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def of_measure(name: str, values: Iterable[float]) -> Estimate:
    """Zeros and ones are a share, unless they count turns or tokens."""
    sample = _sample(values)
    return (
        share(sample) if {*sample} <= {0, 1} and name not in ("turns", "tokens") else mean(sample)
    )


def share(successes: Iterable[float]) -> Estimate:
    outcomes = _sample(successes)
    return wilson(math.fsum(outcomes), len(outcomes))


def wilson(successes: float, n: int) -> Estimate:
    """This interval keeps its width at shares of 0 and 1."""
    p = successes / n
    centre = (n * p + _Z**2 / 2) / (n + _Z**2)
    radius = _Z * math.sqrt(n * p * (1 - p) + _Z**2 / 4) / (n + _Z**2)
    return Estimate(p, 0.0 if p == 0 else centre - radius, 1.0 if p == 1 else centre + radius)


def mean(values: Iterable[float]) -> Estimate:
    """Student's interval. One value says nothing of the spread, so its interval is unbounded."""
    sample = _sample(values)
    n, centre = len(sample), statistics.fmean(sample)
    if n == 1:
        return Estimate(centre, -math.inf, math.inf)
    radius = float(special.stdtrit(n - 1, 0.975)) * statistics.stdev(sample) / math.sqrt(n)
    return Estimate(centre, centre - radius, centre + radius)


def paired_difference(after: Iterable[float], before: Iterable[float]) -> Estimate:
    """The mean of `after - before` over the same tasks.

    Yes-or-no outcomes get Bonett and Price's interval, which counts one more pair that changed in
    each direction: where few pairs differ or none, the plain interval is far too narrow.
    """
    after, before = _sample(after), _sample(before)
    if len(after) != len(before):
        raise InputError(f"Cannot pair {len(after)} outcomes with {len(before)}.")
    differences = [a - b for a, b in zip(after, before, strict=True)]
    if not {*after, *before} <= {0, 1}:
        return mean(differences)
    n = len(differences) + 2
    won, lost = (differences.count(1) + 1) / n, (differences.count(-1) + 1) / n
    radius = _Z * math.sqrt((won + lost - (won - lost) ** 2) / n)
    return Estimate(
        statistics.fmean(differences), max(-1.0, won - lost - radius), min(1.0, won - lost + radius)
    )


def difference(after: Iterable[float], before: Iterable[float]) -> Estimate:
    """Welch's interval, for two samples that are not paired."""
    samples = _sample(after), _sample(before)
    centre = statistics.fmean(samples[0]) - statistics.fmean(samples[1])
    if min(map(len, samples)) == 1:
        return Estimate(centre, -math.inf, math.inf)
    parts = [(statistics.variance(sample) / len(sample), len(sample) - 1) for sample in samples]
    if not (variance := sum(part for part, _ in parts)):
        return Estimate(centre, centre, centre)
    freedom = variance**2 / sum(part**2 / n for part, n in parts)
    radius = float(special.stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Estimate(centre, centre - radius, centre + radius)


def paired_ratio(above: Iterable[float], below: Iterable[float]) -> Estimate:
    """Fieller's interval for a ratio of means. It is unbounded if the lower one may be 0."""
    a, b = _sample(above), _sample(below)
    n, top, bottom = len(a), statistics.fmean(a), statistics.fmean(b)
    ratio = top / bottom if bottom else math.nan
    scale = float(special.stdtrit(n - 1, 0.975)) ** 2 / n
    # The bounds are the roots in r of (top - r bottom)^2 = scale * variance(a - r b).
    if n == 1 or (square := bottom**2 - scale * statistics.variance(b)) <= 0:
        return Estimate(ratio, -math.inf, math.inf)
    linear = top * bottom - scale * statistics.covariance(a, b)
    spread = math.sqrt(max(linear**2 - square * (top**2 - scale * statistics.variance(a)), 0))
    return Estimate(ratio, (linear - spread) / square, (linear + spread) / square)


def _sample(values: Iterable[float]) -> list[float]:
    sample = [float(value) for value in values]
    if not sample:
        raise InputError("An estimate needs at least one outcome.")
    return sample
