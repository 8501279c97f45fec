"""That the benchmarks count rightly. How fast anything is, is no business of a test."""

import asyncio

import pytest

from grpo_jax.experiments.benchmarks import fit, length, machine, peers, step, workloads
from grpo_jax.experiments.benchmarks.proxy import latency
from grpo_jax.runs.config import from_fields, load_config
from grpo_jax.types import InputError


@pytest.fixture(autouse=True)
def _time_the_machine_briefly(monkeypatch):
    monkeypatch.setattr(machine, "_QUEUED", 1)


@pytest.mark.slow
def test_a_step_computes_each_distinct_token_once():
    overrides = {"model.name": "random:tiny", "system.buckets": 1, "system.max_batch": 4}
    config = workloads.workload_config("shared_prompt", overrides)
    result = asyncio.run(step.measure("shared_prompt", config, 1, []))
    tokens = result["tokens"]
    assert tokens["in_trajectories"] == 6912 and 1200 < tokens["distinct"] <= 1216
    assert tokens["learner"] == tokens["distinct"] - 16  # A last token is never an input.
    assert tokens["sampler"] - tokens["learner"] in range(5)  # Latecomers redo a prompt's last.
    assert sum(result["seconds"].values()) <= result["seconds_per_step"] and result["peak_gb"] > 0


@pytest.mark.slow
def test_the_agent_workload_steps_from_a_warm_start():
    brief = {"grpo.groups_per_step": 1, "grpo.group_size": 2}
    config = load_config("quickstart:smoke", brief)
    result = asyncio.run(step.measure("agent", config, 1, [], ["grpo.staleness=0,1"], 0.01))
    assert list(result["arms"]) == ["grpo.staleness=0", "grpo.staleness=1"]
    for arm, wait in zip(result["arms"].values(), ("tools_and_stages", "waiting"), strict=True):
        assert 0 < arm["tokens"]["distinct"] < arm["tokens"]["in_trajectories"]
        assert len(arm["step_seconds"]) == 2 and wait in arm["seconds"]


@pytest.mark.parametrize(
    ("workload", "given", "advice"),
    [
        ("agent", {"arms": ["grpo.group_size=2,4"]}, "leave the work as it is"),
        ("agent", {"arms": ["grpo.staleness=0,2"]}, "one of 0, 1"),
        ("shared_prompt", {"tool_seconds": 5}, "needs --workload=agent"),
    ],
)
def test_arms_that_would_not_compare_are_refused(workload, given, advice):
    with pytest.raises(InputError, match=advice):
        asyncio.run(step.measure(workload, from_fields({}), 1, [], **given))


@pytest.mark.slow
def test_the_updates_memory_grows_no_faster_than_the_tokens():
    config = from_fields({"model.name": "random:tiny"})
    short, long = length.measure(config, ["1000", "4000"])["groups"]
    assert short["working_gb"] < long["working_gb"] < 4.4 * short["working_gb"]


@pytest.mark.slow
def test_fit_simulates_devices_when_no_gpu_is_named():
    config = load_config("qwen3_gpu:smoke", {"model.dtype": "auto", "system.mesh.tensor": 2})
    config.system.mesh.data = 1
    result = fit.check(config, devices=2, device_gb=80)
    assert result["fits"] and (result["compiled_for"], result["dtype"]) == ("2 x cpu", "bfloat16")
    assert result["gb_on_each_device"]["cache"] == result["gb_on_all_devices"]["cache"] / 2


def test_what_cannot_fit_or_run_is_refused():
    config = load_config("qwen3_gpu", {"model.name": "random:qwen3-4b"})
    with pytest.raises(InputError, match="does not fit"):
        fit.check(config, devices=1, device_gb=16)
    with pytest.raises(InputError, match="trl or tunix"):
        peers.check(["verl"], config)


@pytest.mark.slow
def test_the_proxys_benchmark_sends_hits_and_misses_without_error(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    result = latency.measure(from_fields({"reuse.embedder": "hashing"}), entries=200, seconds=4)
    idle = result["idle"]
    assert idle["first_turn_miss"]["n"] + idle["first_turn_hit"]["n"] == 200
    assert result["load"]["errors"] == result["retraining"]["errors"] == 0
    assert {"adapt", "regenerate"} <= result["load"]["actions"].keys()
