"""Whole runs at smoke size, by command and from Python."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from grpo_jax import api
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.models import sharding
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.runs.workdir import Workdir
from grpo_jax.training import policy
from grpo_jax.training.checkpoint import Checkpoints
from tests.preludes import BEFORE_TRAINING

pytestmark = pytest.mark.slow

# A random model never succeeds, but a random judge tells its attempts apart, so it is updated.
OVERRIDES = {"reward.weights.ruler": 1, "grpo.kl": 0.1, "grpo.steps": 4, "eval.baselines": False}
JUDGED = ["--config=quickstart:smoke", *(f"--config.{k}={v}" for k, v in OVERRIDES.items())]
CLI = "from grpo_jax.experiments import cli; cli.main()"
KILLED_IN_STEP_4 = f"""
import itertools, os, signal
from grpo_jax.training import trainer as loop
describe, steps = loop.describe, itertools.count(1)
def die(groups):  # After the step's update and its additions to the memory, before it is saved.
    return os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 4 else describe(groups)
loop.describe = die
{CLI}
"""


def start(*arguments, program=CLI, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", BEFORE_TRAINING + program, *map(str, arguments)],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    # In a process like those it is compared with, since the number of devices changes last bits.
    finish(start("train", *JUDGED, f"--workdir={workdir}"))
    return workdir


def stored(workdir, mesh=None):
    """The last weights, on `mesh` rather than on the one that saved them; the memory; the logs."""
    like = policy.plan(Workdir(workdir).config(), mesh).trainable
    weights = Checkpoints(workdir / "checkpoints").restore(4, trainable=like)["trainable"]
    with contextlib.closing(Store(workdir / "memory.sqlite", load_embedder("hashing"))) as store:
        entries = list(store.entries())
    steps = sorted(workdir.glob("trajectories/step_*"))
    # Judges' scores may differ in their last digit; what was sampled may not.
    said = [line for s in steps for line in s.read_text().splitlines() if "assistant" in line]
    return weights, entries, said


def assert_same_run(found, expected, atol):
    assert found[1] and found[2] and found[1:] == expected[1:]
    for a, b in zip(jax.tree.leaves(found[0]), jax.tree.leaves(expected[0]), strict=True):
        np.testing.assert_allclose(a, b, atol=atol)


def test_a_run_leaves_its_summary_metrics_and_plot(whole):
    summary = json.loads((whole / "summary.json").read_text())
    assert summary["eval"]["warm_start"]["n"] == summary["eval"]["final"]["n"] == 4
    assert {"n", "model_calls_saved", "success_with", "success_without"} <= set(summary["reuse"])
    steps = [row for row in read_metrics(whole) if "loss" in row]
    assert [row["step"] for row in steps] == [1, 2, 3, 4]
    for row in steps:
        assert row["gradient_norm"] > 0 and row["logprob_gap"] < 1e-4 and row["entropy"] > 0
        assert row["tied_groups"] == row["judge/failure_rate"] == 0
    with contextlib.closing(Store(whole)) as store:  # The stream was served from a copy.
        assert store.position == Checkpoints(whole / "checkpoints").latest().memory_position
    assert (whole / "summary.png").stat().st_size and list(whole.rglob("events.out.tfevents.*"))


def test_a_run_killed_mid_step_resumes_to_the_same_end(whole, tmp_path):
    command = ["train", *JUDGED, f"--workdir={tmp_path}"]
    finish(start(*command, program=KILLED_IN_STEP_4), status=-signal.SIGKILL)
    assert "Resuming from step 2" in finish(start(*command))
    assert_same_run(stored(tmp_path), stored(whole), atol=1e-7)
    assert [r["step"] for r in read_metrics(tmp_path)] == [r["step"] for r in read_metrics(whole)]


def test_a_run_resumes_on_another_mesh(whole, tmp_path):
    workdir = shutil.copytree(whole, tmp_path / "run")
    (workdir / "summary.json").unlink()
    config = Workdir(workdir).config({"system.mesh.fsdp": 2, "system.mesh.tensor": 2})
    checkpoints = Checkpoints(workdir / "checkpoints")
    at = checkpoints.latest()
    config.grpo.steps = at.step + 1  # As if it had been stopped with a step to go.
    Workdir(workdir).write("config", {"config": config.to_dict()})
    asyncio.run(api.train(config, workdir))
    last = [row for row in read_metrics(workdir) if "loss" in row][-1]
    assert last["step"] == at.step + 1 and last["kl"] > 0 and last["logprob_gap"] < 1e-4


def on_two_hosts(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    system = ["distributed=true", f"coordinator={address}", "num_hosts=2"]
    system += ["mesh.data=1", "mesh.fsdp=2"]
    command = [*arguments, *(f"--config.system.{s}" for s in system)]
    with contextlib.ExitStack() as running:
        hosts = [
            start(*command, f"--config.system.host_id={i}", JAX_COORDINATOR_BIND_ADDRESS=address)
            for i in range(2)
        ]
        for host in hosts:
            running.callback(host.kill)
        for host in hosts:
            finish(host)


def test_two_hosts_equal_one_and_their_checkpoint_opens_on_another_mesh(whole, tmp_path):
    on_two_hosts("train", *JUDGED, f"--workdir={tmp_path}")
    found = stored(tmp_path, sharding.make_mesh(2, 2, 2))
    assert not any(x.is_fully_replicated for x in jax.tree.leaves(found[0]))
    assert_same_run(found, stored(whole), atol=2e-5)
    norms = [[row.get("gradient_norm", 0) for row in read_metrics(w)] for w in (tmp_path, whole)]
    np.testing.assert_allclose(*norms, rtol=1e-2)


def test_a_finished_run_is_left_alone_and_another_config_is_refused(whole):
    before = (whole / "summary.json").stat().st_mtime_ns
    assert "Final" in finish(start("train", *JUDGED, f"--workdir={whole}"))
    with pytest.raises(api.InputError, match="seed was 0, and is now 1"):
        asyncio.run(api.train(Workdir(whole).config({"seed": 1}), whole))
    assert (whole / "summary.json").stat().st_mtime_ns == before


def test_evaluate_repeats_the_runs_final_test(whole, tmp_path):
    finish(start("evaluate", f"--workdir={whole}", "--reuse", f"--json={tmp_path}/found.json"))
    found = json.loads((tmp_path / "found.json").read_text())
    summary = Workdir(whole).read("summary")
    assert found["eval"] == {f"step_{summary['best_step']}": summary["eval"]["final"]}
    untimed = dict.fromkeys(["seconds_with", "seconds_without"])
    assert found["reuse"] | untimed == summary["reuse"] | untimed


def test_a_mistake_is_one_line_without_a_traceback(tmp_path):
    command = ["train", "--config=quickstart", "--config.grpo.stps=3", f"--workdir={tmp_path}"]
    output = finish(start(*command), status=1)
    assert output == "Error: The config has no field grpo.stps. Did you mean grpo.steps?\n"


def test_mail_trains_with_every_weight_on_eight_devices_and_reports_to_a_callback(tmp_path):
    overrides = {"model.lora_rank": 0, "warm_start.demonstrations": 0, "grpo.variant": "dapo"}
    overrides |= {"system.mesh.fsdp": 2, "system.mesh.tensor": 2, "grpo.steps": 1}
    overrides |= {"reuse.queries": 8}
    rows = []
    config = api.load_config("enron:smoke", overrides)
    summary = asyncio.run(api.train(config, tmp_path, lambda *row: rows.append(row)))
    assert set(summary["eval"]) == {"warm_start", "final"} and summary["reuse"]["n"] == 8
    assert [step for step, metrics in rows if "entropy" in metrics] == [1]
