"""Reads an evaluation's stored scores, and estimates from them over one seed or several.

With several seeds, Student's interval over the seeds' means is added in quadrature to the interval
over tasks. Variants with the same seeds are paired by seed.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo_jax.reporting import intervals
from grpo_jax.reporting.intervals import Estimate
from grpo_jax.text import printable

Scores = Mapping[str, Any]  # One agent's evaluation, as `evaluation.summarise` writes it.

# The paired change in a measure since the warm start, by its name in a summary and a report.
GAINS = {"gain": "success", "reward_gain": "reward"}

# The ways in which success is broken down: each one's name in an evaluation, and its heading.
BREAKDOWNS = {"by_family": "Family", "by_calls": "Calls needed", "by_calls_made": "Calls made"}
UNLABELLED = "(none)"  # The part of the tasks that name no family, or no number of calls.

_IMITATED = ("demonstrations", "correct_demonstrations", "written_by_memory")
_COUNTS = ("turns", "tokens")  # Not shares, even where every value is 0 or 1.
# What format 1 stored as `tool_accuracy` for these suites.
_MISNAMED = {
    "own": "no_tool_error",
    "gsm8k": "ran_code_without_error",
    "art_e": "source_found",
    "mail_questions": "source_found",
    "enron_web": "right_source",
}


@dataclass(frozen=True)
class Sample:
    """Holds one measure's values in one evaluation."""

    values: Sequence[float]
    positions: Sequence[int]  # Of each value's task in the test.
    clusters: Sequence[int]
    is_share: bool


BySeed = Mapping[int, Sample]  # Of runs that differ only by seed, on the same test.


def sample_of(scores: Scores, measure: str) -> Sample:
    """Returns a measure's values, with the task and the cluster of each."""
    values, n = scores["values"][measure], scores["n"]
    clusters = scores.get("clusters") or _consecutive_chains(scores)
    positions = scores.get("positions", {}).get(measure)
    if positions is None:  # Every task has a value, or format 1 does not say which do.
        firsts = [i for i in range(n) if not i or clusters[i] != clusters[i - 1]]
        spread = [i * n // len(values) for i in range(len(values))]
        positions = firsts if measure == "chain_success" else spread
    is_share = measure not in _COUNTS and {*values} <= {0, 1}
    return Sample(values, positions, [clusters[i] for i in positions], is_share)


def estimate(runs: BySeed) -> Estimate:
    """Returns the mean, with an interval that covers the variance of both tasks and seeds."""
    samples = list(runs.values())
    if are_paired(runs):
        values, clusters = list(_by_task(runs)), samples[0].clusters
    else:
        values = [value for sample in samples for value in sample.values]
        clusters = [cluster for sample in samples for cluster in sample.clusters]
    if not all(sample.is_share for sample in samples):
        return intervals.widened(intervals.mean(values, clusters), _seed_radius(runs))
    return _within(intervals.widened(intervals.share(values, clusters), _seed_radius(runs)), 0, 1)


def difference(after: BySeed, before: BySeed) -> Estimate:
    """Returns the difference of two means on one test, paired by task where each has a value."""
    if not are_paired(after, before):
        return intervals.unpaired_difference(estimate(after), estimate(before))
    samples = [*after.values(), *before.values()]
    are_shares = all(sample.is_share for sample in samples)
    new, old, clusters = _by_task(after), _by_task(before), samples[0].clusters
    if are_shares:
        over_tasks = intervals.paired_difference(new, old, clusters=clusters, are_shares=True)
    else:
        over_tasks = intervals.mean(new - old, clusters)
    found = intervals.widened(over_tasks, _seed_radius_of_difference(after, before))
    return _within(found, -1, 1) if are_shares else found


def ratio(above: BySeed, below: BySeed) -> Estimate:
    """Returns the ratio of two paired means that are not shares, such as gains."""
    top, bottom, gap = estimate(above), estimate(below), difference(above, below)
    return intervals.ratio(top.mean, bottom.mean, [x.high - x.mean for x in (top, bottom, gap)])


def are_paired(*runs: BySeed) -> bool:
    """Returns whether every run has its values for the same tasks."""
    return len({tuple(sample.positions) for by_seed in runs for sample in by_seed.values()}) == 1


def with_intervals(scores: Scores) -> dict[str, Any]:
    """Adds each measure's mean under its name, and its interval under `NAME_interval`."""
    found = dict(scores)
    for name in scores["values"]:
        mean = as_data(estimate({0: sample_of(scores, name)}))
        found |= {name: mean["mean"], f"{name}_interval": mean["interval"]}
    return found


def demonstrations_of(scores: Scores) -> dict[str, int]:
    """Returns an evaluation's counts of what its weights have imitated. An older one has none."""
    return {name: scores[name] for name in _IMITATED if name in scores}


def parts_of(scores: Scores, breakdown: str) -> dict[str, Sample]:
    """Returns the successes of each part of a breakdown. An older evaluation has no parts."""
    if not (labels := scores.get("labels", {}).get(breakdown)):
        return {}
    whole = sample_of(scores, "success")
    members: dict[str, list[int]] = {}
    for position, label in enumerate(labels):
        members.setdefault(label, []).append(position)
    return {
        label: Sample([whole.values[i] for i in own], own, [whole.clusters[i] for i in own], True)
        for label in in_order(members)
        if (own := members[label])
    }


def in_order(labels: Iterable[str]) -> list[str]:
    """Returns distinct labels with the numbers first, by their value, and then the others."""
    return sorted(set(labels), key=lambda x: (not x.isdecimal(), x.isdecimal() and len(x), x))


def with_breakdowns(scores: Scores) -> dict[str, Any]:
    """Adds each breakdown that the evaluation has labels for, as `{part: {"success", "n"}}`."""
    found = dict(scores)
    for breakdown in scores["labels"]:
        found[breakdown] = {
            label: {"success": statistics.fmean(part.values), "n": len(part.values)}
            for label, part in parts_of(scores, breakdown).items()
        }
    return found


def gains(tested: Mapping[str, Scores]) -> dict[str, Any]:
    """Returns a summary's `gain` and `reward_gain`, from its evaluations by agent."""
    found, ends = {}, (tested["final"], tested["warm_start"])
    for name, measure in GAINS.items():
        if all(measure in scores["values"] for scores in ends):
            found[name] = as_data(difference(*({0: sample_of(x, measure)} for x in ends)))
    return found


def as_data(found: Estimate) -> dict[str, Any]:
    """Returns an estimate as JSON data, in which an unbounded interval is None."""
    bounds = [found.low, found.high]
    return {"mean": found.mean, "interval": bounds if all(map(math.isfinite, bounds)) else None}


def headline(scores: Scores) -> str:
    """Returns the means on one line, without the counts of turns and tokens."""
    names = (name for name in scores["values"] if name not in _COUNTS)
    return ", ".join(f"{printable(name)} {scores[name]:.3f}" for name in names)


def upgraded(summary: Mapping[str, Any], suite: str) -> dict[str, Any]:
    """Corrects a summary of format 1: its intervals over chains, and its misnamed measure."""
    tested, is_chained = {}, False
    for agent, scores in summary["eval"].items():
        if "clusters" not in scores and suite in _MISNAMED:
            scores = _renamed(scores, "tool_accuracy", _MISNAMED[suite])
        if "clusters" not in scores and "chain_success" in scores["values"]:
            scores, is_chained = with_intervals(scores), True
        tested[agent] = scores
    return {
        **summary,
        "eval": tested,
        **(gains(tested) if is_chained and "gain" in summary else {}),
    }


def _renamed(scores: Scores, old: str, new: str) -> Scores:
    names = {old: new, f"{old}_interval": f"{new}_interval"}
    values = {names.get(name, name): found for name, found in scores["values"].items()}
    return {names.get(name, name): found for name, found in scores.items()} | {"values": values}


def _consecutive_chains(scores: Scores) -> list[int]:
    """Returns each task's chain in format 1, which stored only how many chains there were."""
    n = scores["n"]
    chains = len(scores["values"].get("chain_success", range(n)))
    length = math.ceil(n / chains)
    if math.ceil(n / length) == chains:  # Only the last can be short.
        return [i // length for i in range(n)]
    return [i * chains // n for i in range(n)]


def _by_task(runs: BySeed) -> np.ndarray:
    return np.mean([sample.values for sample in runs.values()], axis=0)


def _seed_radius(runs: BySeed) -> float:
    return _radius([statistics.fmean(sample.values) for sample in runs.values()])


def _seed_radius_of_difference(after: BySeed, before: BySeed) -> float:
    """Pairs the runs by seed where it can, since runs of one seed share their warm start."""
    if after.keys() == before.keys():
        mean = statistics.fmean
        return _radius([mean(after[seed].values) - mean(before[seed].values) for seed in after])
    fewer, more = sorted((after, before), key=len)
    if len(fewer) == 1:  # A lone run is given the variance of the other variant's seeds.
        return _seed_radius(more) * math.sqrt(1 + len(more))
    return math.hypot(_seed_radius(after), _seed_radius(before))


def _radius(means: Sequence[float]) -> float:
    """Returns the radius of Student's interval over seeds, or 0 for one, which shows no spread."""
    found = intervals.mean(means)
    return found.high - found.mean if len(means) > 1 else 0.0


def _within(found: Estimate, low: float, high: float) -> Estimate:
    return Estimate(found.mean, max(found.low, float(low)), min(found.high, float(high)))
