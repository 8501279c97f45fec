"""Compares variants with a baseline, and writes the comparison as text, Markdown or CSV.

    Mean           over tasks and seeds, with its 95% interval
    Seeds' range   the lowest and the highest seed
    Difference     from the baseline, paired by task. It is unpaired for a measure that only some
                   episodes have, and empty if the tests or the task file's version differ.
    Ratio          of the two gains over the warm start; unbounded if the baseline's may be 0

After the measures come the numbers of demonstrations, and then the success of each family and of
each number of calls.

Names stay text in Markdown and in a spreadsheet.
"""

import csv
import io
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.reporting import scores
from grpo_jax.reporting.intervals import Estimate
from grpo_jax.reporting.scores import BySeed, Sample, Scores
from grpo_jax.text import printable
from grpo_jax.types import Group

HEADINGS = ("Variant", "Measure", "Seeds", "n", "Mean", "Seeds' range", "Difference", "Ratio")

_BOUNDS = ("", "_low", "_high")


@dataclass(frozen=True)
class Run:
    """Holds what a report reads from one run."""

    settings: Mapping[str, Any]  # Dotted fields.
    summary: Mapping[str, Any] | None  # None until it has ended.
    metrics: Sequence[Mapping[str, Any]]
    groups: Mapping[str, Sequence[Group]]  # A sample, by when they were rolled out.


@dataclass(frozen=True)
class Variant:
    """Holds runs that differ only by seed."""

    name: str
    runs: Sequence[Run]

    def tested(self, agent: str = "final") -> dict[int, Scores]:
        """Returns the agent's evaluation in each run that has one, by seed."""
        return {
            run.settings.get("seed", place): run.summary["eval"][agent]
            for place, run in enumerate(self.runs)
            if run.summary and agent in run.summary["eval"]
        }


@dataclass(frozen=True)
class Row:
    """Holds one measure of one variant, with its comparison to the baseline."""

    variant: str
    measure: str
    seeds: int
    n: int
    estimate: Estimate
    seed_range: tuple[float, float] | None = None
    difference: Estimate | None = None  # From the baseline.
    is_paired: bool = False
    ratio: Estimate | None = None  # To the baseline; for gains only.


def compare(variants: Sequence[Variant], baseline: Variant, by_part: bool = False) -> list[Row]:
    """Returns a row for each measure of each variant. A difference needs the same tasks.

    With `by_part`, the measures are the success in each family, and at each number of calls.
    """
    samples_of = _parts if by_part else _samples
    rows, of_baseline = [], samples_of(baseline)
    for variant in variants:
        is_compared = variant is not baseline and are_comparable(variant, baseline)
        theirs = of_baseline if is_compared else {}
        for measure, runs in samples_of(variant).items():
            row = _row(variant, measure, runs, theirs.get(measure))
            if measure in scores.GAINS and row.is_paired:
                row = replace(row, ratio=scores.ratio(runs, theirs[measure]))
                new, start = _ends(variant, scores.GAINS[measure])
                old, their_start = _ends(baseline, scores.GAINS[measure])
                if start == their_start:  # It cancels, and shares have the safer interval.
                    row = replace(row, difference=scores.difference(new, old))
            rows.append(row)
    return _by_measure(rows)


def are_comparable(one: Variant, other: Variant) -> bool:
    """Returns whether two variants had the same test, and the same version of any task file."""
    runs = [(run.settings, run.summary) for run in (*one.runs, *other.runs) if run.summary]
    recorded = [
        ((x.get("data.task_file"), x.get("data.name")), found["inputs"])
        for x, found in runs
        if "inputs" in found
    ]
    versions = {(source, inputs.get("task_file")) for source, inputs in recorded}
    return (
        len({found["eval"]["final"].get("tasks") for _, found in runs}) <= 1
        and len({inputs.get("test") for _, inputs in recorded}) <= 1
        and len(versions) == len({source for source, _ in versions})
    )


def count_demonstrations(variants: Sequence[Variant]) -> list[Row]:
    """Returns rows that say how many demonstrations each variant's final weights have had."""
    rows = []
    for variant in variants:
        tested = list(variant.tested().values())
        used = list(map(scores.demonstrations_of, tested))
        for name in dict.fromkeys(name for counts in used for name in counts):
            counts = [x[name] for x in used if name in x]
            exact = Estimate(statistics.fmean(counts), math.nan, math.nan)
            spread = (min(counts), max(counts)) if len(set(counts)) > 1 else None
            rows.append(Row(variant.name, name, len(counts), tested[0]["n"], exact, spread))
    return _by_measure(rows)


def differing_settings(variants: Sequence[Variant]) -> dict[str, list[Any]]:
    """Returns each variant's value of the config fields in which they differ, or None if unset."""
    settings = [variant.runs[0].settings for variant in variants]
    names = dict.fromkeys(name for found in settings for name in found if name != "seed")
    values = {name: [found.get(name) for found in settings] for name in names}
    return {name: found for name, found in values.items() if len(set(map(repr, found))) > 1}


def _row(variant: Variant, measure: str, runs: BySeed, base: BySeed | None) -> Row:
    """Returns a measure's row, with its difference from the baseline's `base` if there is one."""
    if measure in scores.GAINS:
        estimate = scores.difference(*_ends(variant, scores.GAINS[measure]))
    else:
        estimate = scores.estimate(runs)
    means = [statistics.fmean(sample.values) for sample in runs.values()]
    tasks = {position for sample in runs.values() for position in sample.positions}
    spread = (min(means), max(means)) if len(means) > 1 else None
    compared = (scores.difference(runs, base), scores.are_paired(runs, base)) if base else ()
    return Row(variant.name, measure, len(means), len(tasks), estimate, spread, *compared)


def _samples(variant: Variant) -> dict[str, BySeed]:
    """Returns each measure's samples by seed. A gain follows the measure that it is in."""
    samples: dict[str, BySeed] = {}
    measured = (name for found in variant.tested().values() for name in found["values"])
    for measure in dict.fromkeys(measured):
        samples[measure] = _measure(variant, "final", measure)
        for gain in (gain for gain, of in scores.GAINS.items() if of == measure):
            after, before = _ends(variant, measure)
            if after:
                samples[gain] = {seed: _change(after[seed], before[seed]) for seed in after}
    return samples


def _parts(variant: Variant) -> dict[str, BySeed]:
    """Returns the final successes by seed in each part, under names such as "Family: refund"."""
    samples: dict[str, BySeed] = {}
    for breakdown, heading in scores.BREAKDOWNS.items():
        by_seed = {seed: scores.parts_of(x, breakdown) for seed, x in variant.tested().items()}
        labels = scores.in_order(label for parts in by_seed.values() for label in parts)
        for label in labels if labels != [scores.UNLABELLED] else []:
            samples[f"{heading}: {label}"] = {s: x[label] for s, x in by_seed.items() if label in x}
    return samples


def _by_measure(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows with those of one measure together, in the order that measures appear."""
    places = {measure: i for i, measure in enumerate(dict.fromkeys(row.measure for row in rows))}
    return sorted(rows, key=lambda row: places[row.measure])


def _measure(variant: Variant, agent: str, measure: str) -> BySeed:
    tested = variant.tested(agent).items()
    return {seed: scores.sample_of(x, measure) for seed, x in tested if measure in x["values"]}


def _ends(variant: Variant, measure: str) -> tuple[BySeed, BySeed]:
    """Returns the final and the first samples of the runs that have both, for the same tasks."""
    after, before = (_measure(variant, agent, measure) for agent in ("final", "warm_start"))
    both = [s for s in after if s in before and after[s].positions == before[s].positions]
    return {seed: after[seed] for seed in both}, {seed: before[seed] for seed in both}


def _change(after: Sample, before: Sample) -> Sample:
    changes = [new - old for new, old in zip(after.values, before.values, strict=True)]
    return replace(after, values=changes, is_share=False)


def cells(row: Row) -> list[str]:
    """Returns a row as text, with one cell for each of `HEADINGS`."""
    spread = "{:.3f} to {:.3f}".format(*row.seed_range) if row.seed_range else ""
    unpaired = " unpaired" if row.difference and not row.is_paired else ""
    return [
        *map(printable, (row.variant, row.measure)),
        *map(str, (row.seeds, row.n)),
        with_interval(row.estimate, ".3f"),
        spread,
        with_interval(row.difference, "+.3f") + unpaired,
        with_interval(row.ratio, ".2f"),
    ]


def as_markdown(rows: Sequence[Row]) -> str:
    """Returns the rows as a Markdown table."""
    lines: list[Sequence[str]] = [HEADINGS, ["---"] * len(HEADINGS)]
    for shown in map(cells, rows):
        lines.append([*(re.sub(r"([^\w\s.,=+/-])", r"\\\1", x) for x in shown[:2]), *shown[2:]])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_csv(rows: Sequence[Row]) -> str:
    """Returns the rows as CSV, with a column for each bound of an interval."""
    writer = csv.writer(text := io.StringIO())
    estimates = [name + bound for name in ("mean", "difference", "ratio") for bound in _BOUNDS]
    writer.writerow(["variant", "measure", "seeds", "n", *estimates, "paired"])
    for row in rows:
        found = (row.estimate, row.difference, row.ratio)
        numbers = [x if math.isfinite(x) else "" for e in found for x in e or [math.nan] * 3]
        paired = row.is_paired if row.difference else ""
        writer.writerow(
            [_inert(row.variant), _inert(row.measure), row.seeds, row.n, *numbers, paired]
        )
    return text.getvalue()


def with_interval(estimate: Estimate | None, style: str) -> str:
    """Returns "mean [low, high]" in the format `style`, or "" if there is no estimate."""
    if estimate is None or math.isnan(estimate.mean):
        return ""
    if math.isnan(estimate.low):  # A count, which has no interval.
        return f"{estimate.mean:g}"
    bounds = f"{estimate.low:{style}}, {estimate.high:{style}}"
    return f"{estimate.mean:{style}} [{bounds if math.isfinite(estimate.low) else 'unbounded'}]"


def _inert(text: str) -> str:
    """Returns text that a spreadsheet will not run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
