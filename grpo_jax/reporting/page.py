"""HTML for the report, and for a trajectory or a group in a notebook.

All text is escaped. The HTML has no script and loads nothing: its figures are inline images.
"""

import base64
import collections
import functools
import importlib.resources
import io
import math
import statistics
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grpo_jax.reporting import comparison
from grpo_jax.reporting.comparison import Row, Variant, differing_settings
from grpo_jax.reporting.metrics import SMOOTHING_STEPS, curve
from grpo_jax.reporting.trajectories import attempts_by_task, best_first
from grpo_jax.text import printable, replace_surrogates
from grpo_jax.types import Group, Trajectory

_MAX_CHARACTERS = 2000  # Of one message.
_COLUMNS = 3  # Of learning curves.
_CURVE_TITLES = {
    "validation/success": "Validation success",
    "validation/reward": "Validation reward",
    "success": "Training success",
    "reward/mixed": "Training reward",
    "loss": "Loss",
    "kl": "KL from the start",
    "entropy": "Entropy",
    "generated_tokens": "Length (tokens per episode)",
    "tied_groups": "Share of tied groups",
    "guided_groups": "Share of guided groups",
}


def render(
    variants: Sequence[Variant],
    baseline: Variant,
    rows: Sequence[Row],
    parts: Sequence[Row],
    gaps: Sequence[str],
) -> str:
    """Returns the report's page.

    `rows` compare the measures, and `parts` the success by family and by number of calls. `gaps`
    are notices of what the comparison leaves out.
    """
    page = _macros().page(
        variants=variants,
        baseline=baseline,
        gaps=gaps,
        headings=comparison.HEADINGS,
        rows=[(comparison.cells(row), _is_significant(row)) for row in rows],
        parts=[(comparison.cells(row)[:-1], _is_significant(row)) for row in parts],
        settings=differing_settings(variants),
        curves=_learning_curves(variants),
        trade_off=_reuse_trade_off(variants),
    )
    return replace_surrogates(str(page))


def as_html(shown: Trajectory | Group) -> str:
    """Returns a trajectory, or a group's attempts side by side, for a notebook."""
    return replace_surrogates(str(_macros().notebook(shown, isinstance(shown, Group))))


@functools.cache
def _macros() -> Any:
    """Returns the macros of `report.html`."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(cut=_cut, by_task=attempts_by_task, best_first=best_first)
    source = (importlib.resources.files(__package__) / "report.html").read_text(encoding="utf-8")
    return environment.from_string(source, {"smoothing_steps": SMOOTHING_STEPS}).module


def _learning_curves(variants: Sequence[Variant]) -> str | None:
    """Returns an image with a panel for each metric: the mean over seeds, and their range."""
    logged = {name for v in variants for run in v.runs for row in run.metrics for name in row}
    titles = _CURVE_TITLES | {
        name: printable(name)
        for name in sorted(logged - {"reward/mixed", "reward/verifier"})
        if name.startswith("reward/")
    }
    panels = {name: [_by_step(variant, name) for variant in variants] for name in titles}
    if not (panels := {name: lines for name, lines in panels.items() if any(lines)}):
        return None
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(12, 2.9 * rows), layout="constrained")
    for place, (name, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        for index, (variant, by_step) in enumerate(zip(variants, lines, strict=True)):
            if steps := sorted(by_step):
                mean, low, high = (
                    [f(by_step[s]) for s in steps] for f in (statistics.fmean, min, max)
                )
                axes.plot(steps, mean, ".-", ms=3, color=f"C{index}", label=printable(variant.name))
                axes.fill_between(steps, low, high, color=f"C{index}", alpha=0.15, linewidth=0)
        axes.set_title(titles[name], parse_math=False)
        axes.set(xlabel="Step")
        axes.locator_params(axis="x", integer=True)
    return _image(figure, max(figure.axes, key=lambda axes: len(axes.lines)))


def _by_step(variant: Variant, name: str) -> dict[int, list[float]]:
    """Returns a metric's value in each of the variant's runs, by step. Training is smoothed."""
    window = 1 if name.startswith("validation/") else SMOOTHING_STEPS
    by_step = collections.defaultdict(list)
    for run in variant.runs:
        # Without a KL penalty there is no reference policy, and the logged 0 measures nothing.
        if name != "kl" or run.settings.get("grpo.kl"):
            for step, value in curve(run.metrics, name, window).items():
                by_step[step].append(value)
    return by_step


def _reuse_trade_off(variants: Sequence[Variant]) -> str | None:
    """Returns an image of the calls saved and the change in success, for each run's stream."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    calls, trade = figure.subplots(1, 2)
    for index, variant in enumerate(variants):
        trials = [r.summary["reuse"] for r in variant.runs if r.summary and "reuse" in r.summary]
        for nth, trial in enumerate(trials):
            color, label = f"C{index}", None if nth else printable(variant.name)
            calls.plot(np.cumsum([0, *trial["calls_with"]]), color=color, label=label)
            calls.plot(np.cumsum([0, *trial["calls_without"]]), ":", color=color)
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


def _is_significant(row: Row) -> bool:
    return row.difference is not None and not row.difference.low <= 0 <= row.difference.high


def _cut(text: object) -> str:
    rest = len(whole := str(text)) - _MAX_CHARACTERS
    return f"{whole[:_MAX_CHARACTERS]} [and {rest} more characters]" if rest > 0 else whole
