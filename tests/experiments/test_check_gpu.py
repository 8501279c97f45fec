"""That `scripts/check-gpu` runs, and that its parts fail by themselves. No speed is asserted."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from grpo_jax.experiments.benchmarks.gpu.turns import Card, Part, Scheduler

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-gpu"


def check_gpu(folder, *arguments):
    environment = os.environ | {"PYTHON": sys.executable, "JAX_PLATFORMS": "cpu"}
    command = [SCRIPT, f"--output={folder}", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_it_checks_times_and_profiles_a_tiny_model_on_the_cpu(tmp_path):
    done = check_gpu(
        tmp_path, "--parts=ceilings,step,decode,attention,logprobs,trl", "--minutes=30"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert parts.pop("trl")["status"] == ("ok" if importlib.util.find_spec("trl") else "skipped")
    assert {part["status"] for part in parts.values()} == {"ok"}
    assert 0 < parts["attention"]["fused_dq"] < 0.015
    assert 0 < parts["logprobs"]["drafts_gap"] < parts["logprobs"]["adapter_effect"] / 10
    assert parts["step"]["steps"][0]["tokens/update"] > 0 and parts["decode"]["share_of_limit"] > 0
    profiles = parts["step"]["profiles"] | parts["decode"]["profiles"]
    assert profiles.keys() == {"update", "prefill", "decode"}
    for name, profile in profiles.items():
        assert profile["kernels"] and (tmp_path / f"{name}.trace.json.gz").stat().st_size


@pytest.mark.slow
def test_a_failed_part_gives_an_exit_status_and_its_reason(tmp_path):
    done = check_gpu(tmp_path, "--parts=ceilings", "--minutes=0")
    assert done.returncode == 1 and "Raise --minutes" in done.stdout
    assert "Did you mean system.buckets?" in check_gpu(tmp_path, "--config.system.bucket=1").stderr


def raises(turn):
    turn.claim(0)
    turn.report(before=1)
    raise ValueError("broken")


def crashes_while_alone(turn):
    turn.claim(0)
    with turn.alone():
        os._exit(7)


def is_wrong(turn):
    turn.claim(0)
    turn.require("gap", float("nan"), 1)
    turn.require("other", 0.5, 1)


def hangs(turn):
    turn.claim(0)
    time.sleep(600)


def waits_for_the_card(turn):
    (turn.folder / "pid").write_text(str(os.getpid()))
    turn.claim(100)
    turn.report(after_the_first=(turn.folder / "timed").exists())


def is_timed(turn):
    turn.claim(0)
    pid = turn.folder / "pid"
    while not (pid.exists() and pid.read_text()):
        time.sleep(0.01)
    with turn.alone():
        turn.report(other=psutil.Process(int(pid.read_text())).status())
    (turn.folder / "timed").touch()


def run(folder, **limits):
    parts = [Part(name, f"{__name__}:{name}", limit) for name, limit in limits.items()]
    Scheduler(parts, Card(None, "CPU", 16, 16), lambda part: None).run("tiny", {}, folder, 300)
    return {part.name: part.result for part in parts}


@pytest.mark.slow
def test_a_part_that_fails_hides_no_other(tmp_path):
    found = run(tmp_path, hangs=1, crashes_while_alone=300, raises=300, is_wrong=300)
    assert {result["status"] for result in found.values()} == {"failed"}
    assert "past its limit" in found["hangs"]["errors"][0]
    assert "ended with 7" in found["crashes_while_alone"]["errors"][0]
    assert found["raises"]["before"] == 1 and "broken" in found["raises"]["errors"][0]
    assert len(found["is_wrong"]["errors"]) == 1 and found["is_wrong"]["other"] == 0.5


@pytest.mark.slow
def test_timed_work_has_the_card_to_itself(tmp_path):
    found = run(tmp_path, is_timed=300, waits_for_the_card=300)
    assert found["is_timed"]["other"] == psutil.STATUS_STOPPED
    assert found["waits_for_the_card"]["after_the_first"]
