"""Shows the results of the shifting stream as a table and a figure."""

import statistics
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from grpo_jax.experiments.benchmarks import save_figure
from grpo_jax.reporting import intervals
from grpo_jax.reporting.comparison import with_interval

_WINDOW = 64


def table(result: Mapping[str, Any]) -> str:
    """Returns a Markdown table of each arm. Its intervals cluster the repeats of a query."""
    at, n = result["shift_at"], len(result["arms"]["frozen"]["success"])
    queries = result["queries"]
    parts = {"Before the shift": slice(at), "Second half": slice(n // 2, n)}
    lines = ["| Arm | Queries | n | Success | Model calls a query |", "|---|---|---|---|---|"]
    for arm, found in result["arms"].items():
        for name, part in parts.items():
            success = with_interval(intervals.share(found["success"][part], queries[part]), ".3f")
            calls = found["calls"][part]
            lines.append(
                f"| {arm} | {name} | {len(calls)} | {success} | {statistics.fmean(calls):.2f} |"
            )
    late = (result["arms"][arm]["success"][n // 2 :] for arm in ("both", "frozen"))
    gain = with_interval(intervals.paired_difference(*late, clusters=queries[n // 2 :]), "+.3f")
    lines.append(f"In the second half, both gain {gain} on the frozen model.")
    lines.append(f"Training on the stream made {result['training_calls']} more calls.")
    return "\n".join(lines)


def plot(result: Mapping[str, Any], path: str) -> None:
    """Saves a figure of each arm's moving averages of success and model calls."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    labels = {"success": "Success", "calls": "Model calls a query"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for arm, found in result["arms"].items():
            ends = range(min(_WINDOW // 2, len(found[key])), len(found[key]) + 1)
            means = [statistics.fmean(found[key][max(0, end - _WINDOW) : end]) for end in ends]
            # Memory may change no outcome, and a solid line would hide the one beneath it.
            axes.plot(ends, means, "--" if arm in ("memory only", "both") else "-", label=arm)
        axes.axvline(result["shift_at"], color="grey", linestyle=":", label="the shift")
        axes.set(
            xlabel="Queries served", ylabel=f"{label}, over the last {_WINDOW}", ylim=(0, None)
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    save_figure(figure, path)
