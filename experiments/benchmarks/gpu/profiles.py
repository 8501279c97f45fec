"""Profiles a piece of work, and sums the time of each kernel that the device ran."""

import collections
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from grpo_jax.experiments.benchmarks.gpu.turns import Turn

_MAX_TRACE_BYTES = 16_000_000
_KEPT = 40


def profile(turn: Turn, title: str, work: Callable[[], Any], keep_trace: bool = True) -> Any:
    """Returns the device's busy share and its top kernels, and saves a trace for Perfetto.

    Tracing slows the host, so an untraced run is busier than the share says.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        jax.profiler.start_trace(folder, profiler_options=options)
        try:
            started = time.perf_counter()
            jax.block_until_ready(work())
            seconds = time.perf_counter() - started
        finally:
            jax.profiler.stop_trace()
        for trace in Path(folder).rglob("*.trace.json.gz"):
            if keep_trace and trace.stat().st_size <= _MAX_TRACE_BYTES:
                shutil.copyfile(trace, turn.folder / f"{title}.trace.json.gz")
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        events = list(_device_events(data))
    if not events:
        raise RuntimeError(f"The trace of {title} has no kernel. Is CUPTI installed?")
    busy_ms = _covered((event.start_ns, event.end_ns) for event in events) / 1e6
    kernels = _totals(events, lambda name: name)
    for row in kernels:
        turn.log(f"{title} {row['ms']:9.2f} ms {row['count']:6} x {row['name']} {row['from']}")
    return {
        "wall_ms": 1e3 * seconds,
        "busy_ms": busy_ms,
        "busy_share": busy_ms / 1e3 / seconds,
        "launches": len(events),
        "kernels": kernels,
        "kinds": _totals(events, lambda name: re.sub(r"([._]\d+)+$", "", name)),
    }


def _device_events(data: Any) -> Iterator[Any]:
    """Yields the events of a GPU's streams. On a CPU, it yields those of XLA's operations."""
    on_cpu = jax.default_backend() == "cpu"
    for plane in data.planes:
        for line in plane.lines:
            if on_cpu:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:") and "Stream" in line.name:
                yield from line.events


def _totals(events: list[Any], group: Callable[[str], str]) -> list[dict[str, Any]]:
    """Returns the groups of kernels that took longest, each with the source of its first."""
    groups = collections.defaultdict(list)
    for event in events:
        groups[group(event.name)].append(event)
    rows: list[dict[str, Any]] = []
    for name, members in groups.items():
        stats = dict(members[0].stats)
        source = " ".join(str(stats[key])[-100:] for key in ("hlo_op", "name") if key in stats)
        ms = sum(event.duration_ns for event in members) / 1e6
        rows.append({"name": name[:120], "ms": ms, "count": len(members), "from": source})
    return sorted(rows, key=lambda row: -row["ms"])[:_KEPT]


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Returns the length of the union of the spans."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
