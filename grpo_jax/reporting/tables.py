"""The rows of a comparison as text. Names stay text in Markdown and in a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Sequence

from grpo_jax.reporting.comparison import Row
from grpo_jax.reporting.intervals import Estimate
from grpo_jax.text import printable

HEADINGS = ("Variant", "Measure", "Seeds", "n", "Mean", "Seeds' range", "Difference", "Ratio")

_BOUNDS = ("", "_low", "_high")


def cells(row: Row) -> list[str]:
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
    lines: list[Sequence[str]] = [HEADINGS, ["---"] * len(HEADINGS)]
    for shown in map(cells, rows):
        lines.append([*(re.sub(r"([^\w\s.,=+/-])", r"\\\1", x) for x in shown[:2]), *shown[2:]])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_csv(rows: Sequence[Row]) -> str:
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
    if estimate is None or math.isnan(estimate.mean):
        return ""
    bounds = f"{estimate.low:{style}}, {estimate.high:{style}}"
    return f"{estimate.mean:{style}} [{bounds if math.isfinite(estimate.low) else 'unbounded'}]"


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
