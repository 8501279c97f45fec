"""A run's summary, as tables for the terminal and as one figure.

The summary's `reuse` compares one stream of queries, served with and without the memory:

    calls_with, calls_without       the model calls for each query
    model_calls_saved               1 - with / without
    success_with, success_without   the shares that were verified as successes
    success_difference_interval     the paired interval of their difference
    seconds_with, seconds_without   a query's mean latency, without the time spent learning
    adapt, replay, regenerate       the share with an adapted turn; else a replayed one; else none
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.box
import rich.console
import rich.table
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grpo_jax.reporting.metrics import SMOOTHING_STEPS, curve
from grpo_jax.reporting.scores import BREAKDOWNS, UNLABELLED, in_order
from grpo_jax.text import printable

_AGENTS = {
    "untrained": "Untrained",
    "warm_start": "Warm start",
    "sft_correct": "SFT, correct demos",
    "final": "Final",
}
_COLUMNS = {
    "success": ("Success", ".3f"),
    "tool_accuracy": ("Right tools", ".2f"),
    "turns": ("Turns", ".1f"),
    "tokens": ("Tokens", ".1f"),
}
_UNSCORED = {
    "refused": "refused by the provider, and not scored",
    "unscored": "given None by every reward, and counted as no success",
    "unjudged": "left without a verdict by the judge, and counted as no success",
}
_MAX_PARTS = 20  # The rows of a breakdown in the terminal. The summary and a report have them all.

# Tables have little padding, so that they fit 80 columns.
_table = functools.partial(
    rich.table.Table,
    box=rich.box.SIMPLE_HEAD,
    padding=(0, 0, 0, 1),
    caption_justify="left",
    caption_style="none",
)

# Names and intervals hold brackets and colons, which are text.
_console = functools.partial(rich.console.Console, markup=False, emoji=False)

Summary = Mapping[str, Any]
Rows = Sequence[Mapping[str, Any]]


def print_table(summary: Summary) -> None:
    """Prints each agent's held-out scores with their intervals, the gains, and reuse's effect."""
    table = _table("", caption="Held-out tasks, with 95% intervals in brackets.")
    agents = _agents(summary)
    columns = {name: x for name, x in _COLUMNS.items() if any(name in s for _, s in agents)}
    for heading in ("n", *(heading for heading, _ in columns.values())):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, scores in agents:
        cells = [
            _estimate(scores.get(column), scores.get(f"{column}_interval"), style)
            for column, (_, style) in columns.items()
        ]
        table.add_row(printable(name), str(scores["n"]), *cells)
    if gain := summary.get("gain"):
        table.add_row("Gain on warm start", "", _estimate(gain["mean"], gain["interval"], "+.3f"))
    if wins := summary.get("win_rate"):
        rate = _estimate(wins["mean"], wins["interval"], ".3f")
        table.add_row("Wins over untrained", str(wins["n"]), rate)
        table.caption = f"{table.caption}\nThe judge decided success, and which attempt wins."
    if reuse := summary.get("reuse"):
        table.add_section()
        change = reuse["success_with"] - reuse["success_without"]
        interval = reuse["success_difference_interval"]
        table.add_row("Stream, no reuse", str(reuse["n"]), f"{reuse['success_without']:.3f}")
        table.add_row("Stream, with reuse", str(reuse["n"]), f"{reuse['success_with']:.3f}")
        table.add_row("Change from reuse", "", _estimate(change, interval, "+.3f"))
        table.caption = (
            f"{table.caption}\nReuse saved {reuse['model_calls_saved']:.1%} of model calls; "
            f"{reuse['exact_repeats']:.1%} of the stream were exact repeats."
        )
    _console().print(table)
    _print_measures(agents, summary.get("reward_gain"))
    for breakdown, heading in BREAKDOWNS.items():
        _print_breakdown([(name, x[breakdown]) for name, x in agents if breakdown in x], heading)
    if used := [_demonstrations(name, x) for name, x in agents if "demonstrations" in x]:
        print(f"Demonstrations used: {'; '.join(used)}.")
    for name, scores in agents:
        for count in (count for count in _UNSCORED if scores.get(count)):
            tasks = "1 task was" if scores[count] == 1 else f"{scores[count]} tasks were"
            print(f"{printable(name)}: {tasks} {_UNSCORED[count]}.")
    for name, scores in (*agents, ("Training", summary)):
        if cut := scores.get("cut_results"):
            print(f"{printable(name)}: data.result_chars cut {cut} of the tools' results.")


def _demonstrations(agent: str, scores: Mapping[str, Any]) -> str:
    """Returns a phrase such as "Warm start 48 (9 correct)"."""
    phrase = f"{printable(agent)} {scores['demonstrations']}"
    if scores["demonstrations"]:
        phrase += f" ({scores['correct_demonstrations']} correct)"
    if written := scores.get("written_by_memory"):
        phrase += f", from which memory wrote {written}"
    return phrase


def _print_measures(
    agents: Sequence[tuple[str, Mapping[str, Any]]], reward_gain: Mapping[str, Any] | None
) -> None:
    measured = (name for _, scores in agents for name in scores.get("values", ()))
    names = [name for name in dict.fromkeys(measured) if name not in _COLUMNS]
    if not names:
        return
    table = _table_by_agent(agents)
    for name in names:
        cells = (_estimate(x.get(name), x.get(f"{name}_interval"), ".3f") for _, x in agents)
        table.add_row(printable(name), *cells)
        if name == "reward" and reward_gain:
            gain = _estimate(reward_gain["mean"], reward_gain["interval"], "+.3f")
            cells = (gain if agent == _AGENTS["final"] else "" for agent, _ in agents)
            table.add_row("reward_gain", *cells)
    _console().print(table)


def _print_breakdown(agents: Sequence[tuple[str, Mapping[str, Any]]], heading: str) -> None:
    """Prints each agent's success in each part. Of many parts, it keeps the last agent's worst."""
    labels = in_order(label for _, parts in agents for label in parts)
    if labels in ([], [UNLABELLED]):
        return
    table = _table_by_agent(agents, heading)
    if len(labels) > _MAX_PARTS:
        table.caption = f"The {_MAX_PARTS} worst of {len(labels)}."
        last = agents[-1][1]
        worst = sorted(labels, key=lambda x: last[x]["success"] if x in last else math.inf)
        labels = in_order(worst[:_MAX_PARTS])
    for label in labels:
        found = (parts.get(label) for _, parts in agents)
        cells = (f"{x['success']:.2f} of {x['n']}" if x else "" for x in found)
        table.add_row(printable(label), *cells)
    _console().print(table)


def _table_by_agent(agents: Sequence[tuple[str, object]], heading: str = "") -> rich.table.Table:
    """Returns an empty table with a column of labels, and then a column for each agent."""
    table = _table(rich.table.Column(heading, overflow="fold"))
    for agent, _ in agents:
        table.add_column(printable(agent), justify="right")
    return table


def plot(summary: Summary, metrics_rows: Rows, path: str | Path) -> None:
    """Draws the curve of success, and beside it the calls that reuse saved, or else the reward."""
    has_reward = all("reward" in scores for _, scores in _agents(summary))
    panels = 2 if summary.get("reuse") or has_reward else 1
    figure = Figure(figsize=(6 * panels, 4.5), layout="constrained")
    learning = figure.add_subplot(1, panels, 1)
    _plot_learning(learning, summary, metrics_rows, "success", "success")
    learning.set(title="Learning", ylim=(-0.03, 1.03))
    if summary.get("reuse"):
        _plot_reuse(figure.add_subplot(1, panels, 2), summary["reuse"])
    elif has_reward:
        _plot_learning(figure.add_subplot(1, 2, 2), summary, metrics_rows, "reward", "reward/mixed")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(axis="x", integer=True)
        legend = axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _agents(summary: Summary) -> list[tuple[str, Mapping[str, Any]]]:
    """Returns display names with their scores: the usual agents in order, then any others."""
    evaluated = summary["eval"]
    names = [name for name in {**_AGENTS, **evaluated} if name in evaluated]
    return [(_AGENTS.get(name, name), evaluated[name]) for name in names]


def _estimate(mean: float | None, interval: Sequence[float] | None, style: str) -> str:
    if mean is None:
        return ""
    bounds = f"\n[{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{mean:{style}}{bounds}"


def _plot_learning(axes: Axes, summary: Summary, rows: Rows, measure: str, metric: str) -> None:
    """Draws a held-out `measure`, and the `metric` that stands for it in training."""
    if trained := curve(rows, metric):
        smoothed = curve(rows, metric, SMOOTHING_STEPS)
        label = f"Training, mean of {SMOOTHING_STEPS} steps"
        axes.plot([*trained], [*trained.values()], color="C0", alpha=0.2)
        axes.plot([*smoothed], [*smoothed.values()], color="C0", label=label)
    if validated := curve(rows, f"validation/{measure}"):
        axes.plot([*validated], [*validated.values()], "o-", color="C1", label="Validation")
    for index, (name, scores) in enumerate(_agents(summary), 2):
        label = f"{name} (held out): {scores[measure]:.2f}"
        axes.axhline(scores[measure], color=f"C{index}", linestyle="--", lw=1, label=label)
    axes.set(xlabel="Step", ylabel=measure.capitalize())


def _plot_reuse(axes: Axes, reuse: Mapping[str, Any]) -> None:
    for way, color in (("without", "C7"), ("with", "C0")):
        calls = list(itertools.accumulate(reuse[f"calls_{way}"], initial=0))
        label = f"{way.capitalize()} reuse: success {reuse[f'success_{way}']:.3f}"
        axes.plot(calls, color=color, label=label)
    title = f"Reuse saves {reuse['model_calls_saved']:.0%} of model calls"
    axes.set(title=title, xlabel="Queries served", ylabel="Model calls so far")
