"""The runs, the sweep and the `distill` folder that commit 178e130 stored."""

import asyncio
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy

from grpo_jax import api
from grpo_jax.memory.store import Store
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.reporting.trajectories import load_groups
from grpo_jax.runs.distill import Versions, distill
from grpo_jax.runs.workdir import Workdir
from grpo_jax.training.checkpoint import Checkpoints
from grpo_jax.types import Entry

pytestmark = pytest.mark.usefixtures("released")

CELLS = [f"{variant}/seed_{seed}" for variant in ("plain", "dr_grpo") for seed in (0, 1)]


def entries(folder):
    with contextlib.closing(Store(folder)) as store:
        return store.entries()


def trained_steps(folder):
    return [row["step"] for row in read_metrics(Path(folder)) if "groups" in row]


@pytest.mark.parametrize("folder", ["run", *(f"sweep/{cell}" for cell in CELLS)])
def test_a_run_opens_whole(folder):
    run, stored = Workdir(folder), json.loads(Path(folder, "summary.json").read_text())
    assert run.config().grpo.steps == Checkpoints(run.checkpoints).latest().step == 2
    assert run.read("summary")["eval"]["final"]["values"] == stored["eval"]["final"]["values"]
    assert trained_steps(folder) == [1, 2] and entries(folder)
    logs = list(run.path.glob("trajectories/*.jsonl"))
    assert len(logs) >= 4 and all(load_groups(log, 100) for log in logs)


def test_a_finished_run_is_extended_and_keeps_its_memory():
    first = asyncio.run(api.train(Workdir("run").config(), "run"))
    assert first["best_step"] == 2 and trained_steps("run") == [1, 2]
    with contextlib.closing(Store("run")) as store:
        store.add(Entry("live", "note", "Written since", {}, 1.0))
    before = entries("run")
    longer = asyncio.run(api.train(Workdir("run").config({"grpo.steps": 3}), "run"))
    assert longer["eval"]["final"]["n"] == 4 and trained_steps("run") == [1, 2, 3]
    assert entries("run")[: len(before)] == before and len(entries("run")) > len(before)


def test_a_crashed_run_resumes():
    summary = asyncio.run(api.train(Workdir("crashed_run").config(), "crashed_run"))
    assert summary["eval"]["final"]["n"] == 4 and trained_steps("crashed_run") == [1, 2]
    assert entries("crashed_run") == entries("run")


def test_the_command_resumes_under_the_stored_config():
    command = [sys.executable, "-m", "grpo_jax.experiments.train", "--config.grpo.steps=2"]
    done = subprocess.run([*command, "--workdir=run"], capture_output=True, text=True)
    assert done.returncode == 0 and "Final" in done.stdout, done.stderr
    refused = subprocess.run([*command, "--workdir=absent"], capture_output=True, text=True)
    assert "Only a resume can leave out --config" in refused.stderr


def test_a_run_is_evaluated_and_exported():
    found = asyncio.run(api.evaluate(Workdir("run").config(), "run"))["eval"]["step_2"]
    stored = Workdir("run").read("summary")["eval"]["final"]
    assert (found["n"], found["tokens"]) == (stored["n"], stored["tokens"])
    merged, adapter = api.export("run", "exported")
    lora = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    assert any(weight.any() for name, weight in lora.items() if "lora_B" in name)  # Trained.
    assert (merged / "model.safetensors").is_file()


def test_a_sweep_is_not_run_again_and_its_report_is_drawn():
    config, variants = Workdir("sweep/plain/seed_0").config(), {"plain": {}}
    variants["dr_grpo"] = {"grpo.variant": "dr_grpo"}
    results = asyncio.run(api.sweep(config, variants, "sweep", seeds=[0, 1]))
    assert results == {cell: Workdir(f"sweep/{cell}").read("summary") for cell in CELLS}
    page = api.report("sweep", "sweep.html")
    for text in (page.read_text(), page.with_suffix(".csv").read_text()):
        assert "plain" in text and "dr_grpo" in text
    assert "Say " in api.report("run", "run.html").read_text()


@pytest.mark.slow
def test_a_student_is_evaluated_trained_on_and_rolled_back():
    versions, config = Versions("student"), Workdir("student/current").config()
    assert versions.current == 1 and versions.folder(1).read("promotion")["trained_on"] == 16
    assert asyncio.run(api.evaluate(config, "student/current"))["eval"]["step_0"]["n"] == 4
    with pytest.raises(api.InputError, match="another tenant"):  # Format 1 does not say whose.
        asyncio.run(distill(config, "memory", "student", tenants=["default"]))
    result = asyncio.run(distill(config, "lessons", "student"))
    assert (result["parent"], result["version"]) == (1, 2)
    versions.promote(2)
    assert (versions.roll_back(), versions.roll_back()) == (1, 0)
