"""The report's page. It has no script, and loads nothing."""

import base64
import collections
import importlib.resources
import io
import itertools
import statistics
from collections.abc import Sequence

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grpo_jax.reporting import comparison
from grpo_jax.reporting.comparison import Row, Variant, differing_settings
from grpo_jax.reporting.metrics import SMOOTHING_STEPS, curve
from grpo_jax.text import printable
from grpo_jax.types import Group, Task, Trajectory

# MERGED: A report's figures, as images that a page can hold.

_CURVES = {
    "validation/success": ("Validation success", 1),
    "success": (f"Training success, mean of {SMOOTHING_STEPS} steps", SMOOTHING_STEPS),
    "validation/reward": ("Validation reward", 1),
    "reward/mixed": (f"Training reward, mean of {SMOOTHING_STEPS} steps", SMOOTHING_STEPS),
    "entropy": (f"Entropy, mean of {SMOOTHING_STEPS} steps", SMOOTHING_STEPS),
}


def learning_curves(variants: Sequence[Variant]) -> str | None:
    """A line is the mean over seeds, and its band their range."""
    logged = {name for v in variants for run in v.runs for row in run.metrics for name in row}
    curves = _CURVES | {
        name: (f"{printable(name)}, mean of {SMOOTHING_STEPS} steps", SMOOTHING_STEPS)
        for name in sorted(logged - {"reward/mixed", "reward/verifier"})
        if name.startswith("reward/")
    }
    if not (names := [name for name in curves if name in logged]):
        return None
    figure = Figure(figsize=(11, 3.4 * ((len(names) + 1) // 2)), layout="constrained")
    for place, name in enumerate(names, 1):
        axes, (title, window) = figure.add_subplot((len(names) + 1) // 2, 2, place), curves[name]
        for index, variant in enumerate(variants):
            by_step = collections.defaultdict(list)
            for run in variant.runs:
                for step, value in curve(run.metrics, name, window).items():
                    by_step[step].append(value)
            if steps := sorted(by_step):
                mean, low, high = (
                    [f(by_step[s]) for s in steps] for f in (statistics.fmean, min, max)
                )
                axes.plot(steps, mean, ".-", ms=3, color=f"C{index}", label=printable(variant.name))
                axes.fill_between(steps, low, high, color=f"C{index}", alpha=0.15, linewidth=0)
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="Step")
        axes.locator_params(axis="x", integer=True)
    return _image(figure, max(figure.axes, key=lambda axes: len(axes.lines)))


def reuse_trade_off(variants: Sequence[Variant]) -> str | None:
    """A point for each run that served a stream."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    calls, trade = figure.subplots(1, 2)
    for index, variant in enumerate(variants):
        trials = [r.summary["reuse"] for r in variant.runs if r.summary and "reuse" in r.summary]
        for nth, trial in enumerate(trials):
            color, label = f"C{index}", None if nth else printable(variant.name)
            calls.plot(
                list(itertools.accumulate(trial["calls_with"], initial=0)), color=color, label=label
            )
            calls.plot(
                list(itertools.accumulate(trial["calls_without"], initial=0)), ":", color=color
            )
            saved = trial["model_calls_saved"]
            trade.plot([saved, saved], trial["success_difference_interval"], color=color)
            trade.plot(saved, trial["success_with"] - trial["success_without"], "o", color=color)
    if not calls.lines:
        return None
    calls.set(title="Model calls (dotted: without reuse)", xlabel="Queries served")
    trade.axhline(0, color="grey", linewidth=0.8)
    trade.set(title="Change in success", xlabel="Share of model calls saved", xlim=(-0.05, 1))
    return _image(figure, calls)


def _image(figure: Figure, with_legend: Axes) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    for text in with_legend.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    figure.savefig(drawn := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()


# MERGED: The report's page. It has no script, and loads nothing.

_MAX_CHARACTERS = 2000  # Of one message.


def render(
    variants: Sequence[Variant], baseline: Variant, rows: Sequence[Row], gaps: Sequence[str]
) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cut"] = _cut
    source = (importlib.resources.files(__package__) / "report.html").read_text(encoding="utf-8")
    page = environment.from_string(source).render(
        variants=variants,
        baseline=baseline,
        gaps=gaps,
        headings=comparison.HEADINGS,
        rows=[(comparison.cells(row), _is_clear(row)) for row in rows],
        settings=differing_settings(variants),
        curves=learning_curves(variants),
        trade_off=reuse_trade_off(variants),
        attempts=_attempts,
    )
    return page.encode(errors="replace").decode()  # A model can write half a character.


def _is_clear(row: Row) -> bool:
    return row.difference is not None and not row.difference.low <= 0 <= row.difference.high


def _attempts(group: Group) -> list[tuple[Task, list[Trajectory]]]:
    """For each task, best first."""
    by_task = zip(group.tasks, zip(*group.chains, strict=True), strict=True)
    return [(task, sorted(found, key=lambda t: -(t.reward or 0))) for task, found in by_task]


def _cut(text: str) -> str:
    rest = len(text) - _MAX_CHARACTERS
    return f"{text[:_MAX_CHARACTERS]} [and {rest} more characters]" if rest > 0 else text
