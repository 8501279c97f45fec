"""Shows a comparison of systems on one stream as a table and a figure."""

import itertools
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from grpo_jax.experiments.benchmarks import save_figure

_NAMES = {
    "learned": "Learned policy, budget",
    "replay": "Replay only, budget",
    "fixed": "Adapter, fixed threshold",
    "exact": "Exact match",
    "cosine": "Cosine",
    "gptcache": "GPTCache",
}


def _label(row: Mapping[str, Any]) -> str:
    return _NAMES[row["system"]] + ("" if row["system"] == "exact" else f" {row['dial']:g}")


def table(result: Mapping[str, Any]) -> str:
    """Returns a text table of the share that each system served, and served wrongly."""

    def estimate(row: Mapping[str, Any], name: str) -> str:
        low, high = row[f"{name}_interval"]
        return f"{row[name]:6.1%} [{low:.1%}, {high:.1%}]"

    lines = [f"{'':30}{'n':>6}  {'Served':24}{'Wrong, of those':24}Calls saved"]
    for row in result["systems"]:
        shares = f"{estimate(row, 'served'):24}{estimate(row, 'wrong'):24}"
        lines.append(f"{_label(row):30}{row['n']:6}  {shares}{row['model_calls_saved']:.1%}")
        lines += [
            f"  {kind}: of {counts['n']}, {counts['served']} served, {counts['wrong']} wrongly,"
            f" {counts['got_the_others_call']} with the other query's call"
            for kind, counts in row["probes"].items()
        ]
    lines.append("Brackets hold 95% intervals, with the repeats of a query as one cluster.")
    return "\n".join([*lines, f"The upstream is {result['upstream']}."])


def plot(result: Mapping[str, Any], path: str) -> None:
    """Saves a figure of the share served against the share wrong, and of both over time."""
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    trade_off, served, wrong = figure.subplots(1, 3)
    for system, group in itertools.groupby(result["systems"], lambda row: row["system"]):
        rows = list(group)
        points = [row["wrong"] for row in rows], [row["served"] for row in rows]
        trade_off.plot(*points, "o-", label=_NAMES[system].removesuffix(", budget"), clip_on=False)
    trade_off.set_xscale("symlog", linthresh=0.05, linscale=1.5)
    trade_off.set(title=result["stream"], xlabel="Wrong, of those served", ylabel="Served")
    trade_off.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.01, 0.02, 0.05, 0.1, 0.3, 1])
    trade_off.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for row in (row for row in result["systems"] if row["system"] == "learned"):
        windows = row["over_time"]
        asked = list(itertools.accumulate(w["n"] / len(result["orders"]) for w in windows))
        served.plot(asked, [w["served"] / w["n"] for w in windows], label=_label(row))
        (line,) = wrong.plot(
            asked, [w["wrong"] / max(w["served"], 1) for w in windows], label=_label(row)
        )
        wrong.axhline(row["dial"], color=line.get_color(), linestyle=":")
    served.set(title="Served, over time", xlabel="Queries", ylim=(0, 1))
    wrong.set(title="Wrong, over time, and the budget", xlabel="Queries", ylim=(0, None))
    for axes in figure.axes:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small")
    save_figure(figure, path)
