import asyncio
import re

import pytest

from grpo_jax.experiments.benchmarks.shift import arms, report
from grpo_jax.experiments.benchmarks.shift.traffic import AFTER, BEFORE, Mixture
from grpo_jax.runs.config import load_config
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import InputError, Task


def test_the_stream_shifts_after_a_quarter():
    def stream(n, seed):
        return [Task(str(i), "?") for i in range(n)]

    suites = dict.fromkeys((BEFORE, AFTER), Suite(None, (), (), (), None, None, stream))
    is_new = [task.id.startswith(AFTER) for task in Mixture(suites).stream(400, 0)]
    assert not any(is_new[:100]) and 220 < sum(is_new) < 260


def test_repeats_of_a_query_do_not_narrow_the_intervals():
    def widths(queries):
        success = {"frozen": [0] * 40 + [1, 0] * 20, "both": [1, 0] * 20 + [1] * 40}
        found = {arm: {"success": values, "calls": values} for arm, values in success.items()}
        result = {"shift_at": 20, "queries": queries, "arms": found, "training_calls": 0}
        bounds = re.findall(r"\[(\S+), (\S+)\]", report.table(result))
        return [float(high) - float(low) for low, high in bounds]

    repeated, distinct = widths([0, 1, 2, 3] * 20), widths(list(range(80)))
    assert len(repeated) == 5 and all(a > 1.5 * b for a, b in zip(repeated, distinct, strict=True))


@pytest.mark.slow
def test_four_arms_serve_the_same_stream(tmp_path):
    brief = {"grpo.steps": 1, "reuse.queries": 8, "reuse.concurrency": 4}
    result = asyncio.run(arms.measure(load_config("enron_web:smoke", brief), None))
    assert result["arms"].keys() == {"frozen", "memory only", "GRPO only", "both"}
    assert all(len(arm["success"]) == len(arm["calls"]) == 8 for arm in result["arms"].values())
    assert result["training_calls"] >= 8 and len(result["queries"]) == 8
    assert "| both | Second half | 4 |" in report.table(result)
    report.plot(result, tmp_path / "shift.png")
    assert (tmp_path / "shift.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    result = {"shift_at": 1, "arms": {"frozen": {"success": [0, 1], "calls": [2, 2]}}}
    with pytest.raises(InputError, match="Cannot write"):
        report.plot(result, str(tmp_path / "file" / "shift.png"))
