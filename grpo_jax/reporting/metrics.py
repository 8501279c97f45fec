"""A run's metrics: computes them from a step's groups, stores them, and warns of stalls.

They are stored in `metrics.jsonl`, and as TensorBoard events in `tensorboard/`.
"""

import collections
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from grpo_jax.records import reading
from grpo_jax.text import printable
from grpo_jax.types import Group

SMOOTHING_STEPS = 5
_FILE = "metrics.jsonl"
_FORMAT_VERSION = 1
# Each share, as the two counts that it is the ratio of.
_SHARES = {
    "tied_groups": ("tied_groups", "groups"),
    "guided_groups": ("guided_groups", "guidance/groups"),
    "guidance/found": ("guided_groups", "guidance/unsolved"),
    "judge/failure_rate": ("judge/failures", "judge/judgements"),
    "judge/agreement": ("judge/pairs_agreed", "judge/pairs"),
    "judge/credit_agreement": ("judge/credit_pairs_agreed", "judge/credit_pairs"),
}

_WATCHED = ("tied_groups", "success", "judge/failure_rate", "skipped_updates")
_ADVICE_ON_JUDGES = "Check the judge's address, key and context length, or try a stronger judge."
_WINDOW = 10
_NEARLY_ALL = 0.9
_MANY = 0.5
# A metric must fall this far below its threshold to warn again, so hovering there warns once.
_RECOVERY = 0.2


class MetricsWriter:
    """Appends rows of metrics to a run's files.

    It first drops the rows after `resume_step`, since a resumed run writes them again.
    """

    def __init__(
        self,
        workdir: str | Path,
        resume_step: int,
        callback: Callable[[int, Mapping[str, float]], None] | None = None,
    ) -> None:
        from tensorboardX import SummaryWriter  # It imports PyTorch if that is installed.

        self._path = Path(workdir) / _FILE
        self._callback = callback
        self._path.parent.mkdir(parents=True, exist_ok=True)
        kept = [row for row in read_metrics(workdir) if row["step"] <= resume_step]
        draft = self._path.with_suffix(".tmp")
        draft.write_text("".join(map(_line, kept)), encoding="utf-8")
        draft.replace(self._path)
        self._tensorboard = SummaryWriter(
            str(Path(workdir) / "tensorboard"),
            purge_step=resume_step + 1,
            filename_suffix=f".{time.time_ns()}",  # Or two starts in one second share a file.
        )

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds one row. JSON has no NaN or infinity, so those are stored as null."""
        values = {name: float(value) for name, value in metrics.items()}
        stored = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(stored | {"step": int(step)}))
        for name, value in values.items():
            self._tensorboard.add_scalar(name, value, step)
        self._tensorboard.flush()
        if self._callback:
            self._callback(step, values)

    def close(self) -> None:
        """Closes the TensorBoard file."""
        self._tensorboard.close()


def read_metrics(workdir: epath.PathLike) -> list[dict[str, Any]]:
    """Returns the rows that were written, each with its "step", except one that a crash cut off."""
    path = epath.Path(workdir) / _FILE
    if not path.exists():
        return []
    *lines, _unfinished = path.read_bytes().split(b"\n")
    rows = []
    for number, line in enumerate(lines, 1):
        with reading(f"Line {number} of {path}", line, _FORMAT_VERSION) as row:
            rows.append(row | {"step": int(row["step"])})
    return rows


def curve(rows: Sequence[Mapping[str, Any]], name: str, window: int = 1) -> dict[int, float]:
    """Returns, by step, the metric's mean over the last `window` rows that have it."""
    rows = [row for row in rows if row.get(name) is not None]
    recent = (rows[max(0, end - window) : end] for end in range(1, len(rows) + 1))
    return {last[-1]["step"]: statistics.fmean(row[name] for row in last) for last in recent}


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps({"step": row["step"], **row, "format_version": _FORMAT_VERSION}) + "\n"


def describe(groups: Sequence[Group]) -> dict[str, float]:
    """Returns a step's metrics: the stages' counts, their shares, and means over the episodes."""
    counts: collections.Counter[str] = collections.Counter()
    for group in groups:
        counts.update(group.counts)
    samples = collections.defaultdict(list)
    for episode in (episode for group in groups for episode in group.trajectories):
        for name, value in episode.rewards.items():
            samples[name if name == "success" else f"reward/{name}"].append(value)
        if episode.reward is not None:
            samples["reward/mixed"].append(episode.reward)
        counts["cut_results"] += sum(bool(message.whole) for message in episode.messages)
        samples["turns"].append(len(episode.turns))
        samples["generated_tokens"].append(episode.generated_tokens)
        samples["answered"].append(episode.status == "answered")
        samples["tool_errors"].append(sum(message.is_error for message in episode.messages))
        for tokens in (turn.tokens for turn in episode.turns if turn.tokens):
            # The mean surprisal of the policy's own samples is an unbiased estimate of its entropy.
            samples["entropy"] += [
                -p for i, p in enumerate(tokens.logprobs) if i not in tokens.forced
            ]
    means = {name: statistics.fmean(values) for name, values in samples.items() if values}
    shares = {name: counts[some] / counts[of] for name, (some, of) in _SHARES.items() if counts[of]}
    return {**counts, **means, **shares}


def headline(metrics: Mapping[str, float]) -> str:
    """Returns a step's success, rewards and shares of tied and of guided groups on one line."""
    shown = {"success": "success", "reward/mixed": "reward", "tied_groups": "tied_groups"}
    shown["guided_groups"] = "guided_groups"
    for name in metrics:
        if name.startswith("reward/") and name not in ("reward/mixed", "reward/verifier"):
            shown[name] = printable(name.removeprefix("reward/"))
    found = (f"{label} {metrics[name]:.2f}" for name, label in shown.items() if name in metrics)
    return ", ".join(found)


class Health:
    """Notices when a run has stopped learning, and says what to try.

    It judges each metric by its mean over the last `_WINDOW` steps that reported it.
    """

    def __init__(self) -> None:
        self._recent = {name: collections.deque[float](maxlen=_WINDOW) for name in _WATCHED}
        self._ongoing: set[str] = set()

    def observe(self, metrics: Mapping[str, float]) -> list[str]:
        """Takes one step's metrics, and returns a warning for each problem that has just begun."""
        for name, recent in self._recent.items():
            if math.isfinite(metrics.get(name, math.nan)):
                recent.append(metrics[name])
        lately = f"In the last {_WINDOW} steps"
        warnings = []
        if self._begins("tied_groups", _NEARLY_ALL):
            warnings.append(
                f"{lately}, {self._level('tied_groups'):.0%} of groups had tied rewards, which "
                f"give no gradient. {self._advice_on_ties()}"
            )
        if self._begins("judge/failure_rate", _MANY):
            warnings.append(
                f"{lately}, {self._level('judge/failure_rate'):.0%} of judgements failed. "
                + _ADVICE_ON_JUDGES
            )
        elif list(self._recent["judge/failure_rate"]) == [1]:  # No need to wait for a full window.
            self._ongoing.add("judge/failure_rate")
            warnings.append(f"Every judgement of the first step failed. {_ADVICE_ON_JUDGES}")
        if self._begins("skipped_updates", _MANY):
            warnings.append(
                f"{lately}, {sum(self._recent['skipped_updates']):.0f} updates were skipped "
                "because they were not finite. Try a lower learning rate, or float32."
            )
        return warnings

    def _level(self, name: str) -> float:
        recent = self._recent[name]
        return statistics.fmean(recent) if len(recent) == _WINDOW else 0.0

    def _begins(self, name: str, alarm: float) -> bool:
        if len(self._recent[name]) == _WINDOW and self._level(name) < alarm - _RECOVERY:
            self._ongoing.discard(name)
        begins = self._level(name) >= alarm and name not in self._ongoing
        if begins:
            self._ongoing.add(name)
        return begins

    def _advice_on_ties(self) -> str:
        explore = "Try a higher temperature, larger groups or a lower learning rate."
        if not self._recent["success"]:
            return f"Read the trajectories to see whether the tasks are solved. {explore}"
        success = statistics.fmean(self._recent["success"])
        if success >= _NEARLY_ALL:
            return f"The tasks are solved ({success:.0%} success): stop, or add harder ones."
        return (
            f"Success is only {success:.0%}, so learning has stalled. {explore} A longer warm "
            "start, easier tasks or part credit may help too."
        )
