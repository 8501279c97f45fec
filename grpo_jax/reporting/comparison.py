"""Runs grouped into variants, and each variant's differences from a baseline."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_jax.reporting import intervals
from grpo_jax.reporting.intervals import Estimate
from grpo_jax.types import Group


@dataclass(frozen=True)
class Run:
    settings: Mapping[str, Any]  # Dotted fields.
    summary: Mapping[str, Any] | None  # None until it has ended.
    metrics: Sequence[Mapping[str, Any]]
    groups: Mapping[str, Sequence[Group]]  # A sample, by when they were rolled out.


@dataclass(frozen=True)
class Variant:
    """Runs that differ only by seed."""

    name: str
    runs: Sequence[Run]

    def scores(self, agent: str = "final") -> list[Mapping[str, Any]]:
        tested = (run.summary["eval"] for run in self.runs if run.summary)
        return [scores[agent] for scores in tested if agent in scores]

    def outcomes(self, agent: str = "final") -> list[float]:
        """Each task's mean over the seeds."""
        return _by_task(_successes(self.scores(agent)))


@dataclass(frozen=True)
class Row:
    variant: str
    measure: str
    seeds: int
    n: int
    estimate: Estimate
    seed_range: tuple[float, float] | None = None
    difference: Estimate | None = None  # From the baseline.
    is_paired: bool = False
    ratio: Estimate | None = None  # To the baseline; for gains only.


def compare(variants: Sequence[Variant], baseline: Variant) -> list[Row]:
    """Intervals are over tasks. Only variants tested on the same tasks get a difference."""
    rows, of_baseline = [], _samples(baseline) if baseline.scores() else {}
    for variant in variants:
        if not (scores := variant.scores()):
            continue
        tasks = {found.get("tasks") for found in (*scores, *baseline.scores())}
        theirs = of_baseline if variant is not baseline and len(tasks) == 1 else {}
        for measure, (values, by_seed, is_paired) in _samples(variant).items():
            estimate = intervals.of_measure(measure, values)
            difference = ratio = None
            if measure == "gain":
                estimate = intervals.paired_difference(
                    *map(variant.outcomes, ("final", "warm_start"))
                )
            if measure in theirs:
                base, _, is_whole = theirs[measure]
                is_paired = is_paired and is_whole
                differ = intervals.paired_difference if is_paired else intervals.difference
                difference = differ(values, base)
                ratio = intervals.paired_ratio(values, base) if measure == "gain" else None
            spread = (min(by_seed), max(by_seed)) if len(by_seed) > 1 else None
            about = (variant.name, measure, len(by_seed), len(values))
            rows.append(Row(*about, estimate, spread, difference, is_paired, ratio))
    measures = list(dict.fromkeys(row.measure for row in rows))
    return sorted(rows, key=lambda row: measures.index(row.measure))


def differing_settings(variants: Sequence[Variant]) -> dict[str, list[Any]]:
    settings = [variant.runs[0].settings for variant in variants]
    values = {name: [found[name] for found in settings] for name in settings[0]}
    del values["seed"]
    return {name: found for name, found in values.items() if len(set(map(repr, found))) > 1}


def _samples(variant: Variant) -> dict[str, tuple[list[float], list[float], bool]]:
    """By measure: its values, each seed's mean, and whether every task or chain has a value."""
    scores = variant.scores()
    by_seed = {"success": _successes(scores)}
    if starts := variant.scores("warm_start"):
        by_seed["gain"] = [
            [after - before for after, before in zip(a, b, strict=True)]
            for a, b in zip(_successes(scores), _successes(starts), strict=True)
        ]
    for found in scores:
        for name, values in found["values"].items():
            if name != "success":
                by_seed.setdefault(name, []).append(values)
    samples = {}
    for name, lists in by_seed.items():
        is_whole = name == "chain_success" or all(len(x) == scores[0]["n"] for x in lists)
        values = _by_task(lists) if is_whole else [value for x in lists for value in x]
        samples[name] = (values, list(map(statistics.fmean, lists)), is_whole)
    return samples


def _successes(by_seed: Sequence[Mapping[str, Any]]) -> list[Sequence[float]]:
    return [scores["values"]["success"] for scores in by_seed]


def _by_task(by_seed: Sequence[Sequence[float]]) -> list[float]:
    return list(map(statistics.fmean, zip(*by_seed, strict=True)))
