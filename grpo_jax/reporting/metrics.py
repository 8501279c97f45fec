"""A run's metrics: `metrics.jsonl`, and TensorBoard events in `tensorboard/`."""

import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from grpo_jax.records import reading

SMOOTHING_STEPS = 5
_FILE = "metrics.jsonl"
_FORMAT_VERSION = 1


class MetricsWriter:
    """Drops the rows after `resume_step`, since a resumed run is about to write them again."""

    def __init__(
        self,
        workdir: str | Path,
        resume_step: int,
        callback: Callable[[int, Mapping[str, float]], None] | None = None,
    ) -> None:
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
        self._tensorboard.close()


def read_metrics(workdir: epath.PathLike) -> list[dict[str, Any]]:
    """One row for each write, with its "step". A last line torn by a crash is left out."""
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
    """By step, the metric's mean over the last `window` rows that have it."""
    rows = [row for row in rows if row.get(name) is not None]
    recent = (rows[max(0, end - window) : end] for end in range(1, len(rows) + 1))
    return {last[-1]["step"]: statistics.fmean(row[name] for row in last) for last in recent}


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps({"step": row["step"], **row, "format_version": _FORMAT_VERSION}) + "\n"
