"""The choice of dtype, kernels and sizes. tests/compiled checks the sizes against a compiler."""

import os
import re
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from grpo_jax.experiments.benchmarks.deviceless import GPUS
from grpo_jax.models.architecture import SHAPES
from grpo_jax.runs import shipped
from grpo_jax.runs.config import load_config
from grpo_jax.runs.workdir import Workdir
from grpo_jax.training import devices, policy, sizing
from grpo_jax.types import InputError

DEVICES = {
    name: SimpleNamespace(
        platform="gpu", device_kind=gpu.name, compute_capability="{}.{}".format(*gpu.capability)
    )
    for name, gpu in GPUS.items()
}
DEVICES["v5e"] = SimpleNamespace(platform="tpu")
DEVICES["amd"] = SimpleNamespace(platform="gpu", compute_capability="gfx942")
DEVICES["cpu"] = SimpleNamespace(platform="cpu")
V5E_BYTES = 16e9
RECIPES_AT_SCALE = [n for n in shipped("configs") if n.endswith("_gpu") and n != "qwen3_gpu"]


@pytest.fixture
def plan_on(monkeypatch):
    """Plans on a CPU's mesh, as if its device were another."""

    for variable in devices._FRACTION_VARIABLES:
        monkeypatch.delenv(variable, raising=False)

    def plan(name, memory, config, settings):
        monkeypatch.setattr(devices, "of", lambda mesh: DEVICES[name])
        monkeypatch.setattr(sizing.sharding, "platform", lambda mesh: DEVICES[name].platform)
        return policy.plan(load_config(config, settings), memory=int(memory))

    return plan


@pytest.mark.parametrize(
    ("name", "setting", "expected"),
    [
        ("cpu", "auto", ("float32", False, "xla")),
        ("t4", "auto", ("float32", False, "xla")),
        ("t4", "bfloat16", ("bfloat16", False, "xla")),
        ("l4", "auto", ("bfloat16", True, "cudnn")),
        ("a100", "auto", ("bfloat16", True, "cudnn")),
        ("h100", "float32", ("float32", False, "xla")),
        ("amd", "auto", ("bfloat16", False, "xla")),
        ("v5e", "auto", ("bfloat16", True, "tpu")),
    ],
)
def test_the_dtype_and_the_kernels_suit_the_device(name, setting, expected):
    device, architecture = DEVICES[name], SHAPES["qwen3-4b"]
    dtype = devices.dtype(setting, device)
    fused = devices.fuses_attention("auto", device, dtype, architecture)
    kernel = devices.sampler_kernel("auto", device, dtype, architecture)
    assert (dtype.name, fused, kernel) == expected
    assert devices.sampler_kernel("blocks", device, dtype, architecture) == "xla"
    assert not devices.fuses_attention("blocks", device, dtype, architecture)


def test_a_fused_kernel_that_the_gpu_lacks_is_refused():
    with pytest.raises(InputError, match=r"Tesla T4.*system\.attention=auto"):
        devices.fuses_attention("fused", DEVICES["t4"], jnp.bfloat16, SHAPES["qwen3-4b"])


@pytest.mark.parametrize("variable", [None, *devices._FRACTION_VARIABLES])
def test_jax_gets_90_percent_of_a_gpu_unless_the_user_chose_a_share(monkeypatch, variable):
    monkeypatch.setattr(os, "environ", {variable: "0.5"} if variable else {})
    devices.claim_gpu_memory()
    assert list(os.environ.values()) == ["0.5" if variable else "0.9"]
    assert devices.gpu_fraction() == (0.5 if variable else 0.9)


@pytest.mark.parametrize(
    ("config", "shape", "name"),
    [
        ("qwen3_t4", "qwen3-0.6b", "t4"),
        ("qwen3_t4", "qwen3-1.7b", "t4"),
        ("qwen3_gpu", "qwen3-4b", "l4"),
        ("qwen3_gpu", "qwen3-4b", "a100"),
        ("qwen3_gpu", "qwen3-4b", "h100"),
        ("qwen3_v5e", "qwen3-4b", "v5e"),
        *((name, "qwen3-14b", "h100") for name in RECIPES_AT_SCALE),
    ],
)
def test_the_shipped_configs_are_accepted_even_with_75_percent(plan_on, config, shape, name):
    memory = 0.75 * GPUS[name].memory if name in GPUS else V5E_BYTES
    plan = plan_on(name, memory, config, {"model.name": f"random:{shape}"})
    context = load_config(config).model.context
    assert plan.microbatch_sizes[-1] == context and plan.sampler_sizes.cache_slots >= 2 * context


def test_remat_and_the_cache_give_way_when_memory_is_short(plan_on):
    settings = {"model.name": "random:qwen3-4b", "system.cache_slots": 200_000}
    roomy, tight = (plan_on("l4", memory, "qwen3_gpu", settings) for memory in (70e9, 21e9))
    stale = plan_on("l4", 21e9, "qwen3_gpu", settings | {"grpo.staleness": 1})
    assert (roomy.decoder.remat, tight.decoder.remat) == ("elementwise", "full")
    slots = [plan.sampler_sizes.cache_slots for plan in (roomy, tight, stale)]
    assert slots[0] >= 200_000 > slots[1] > 1.5 * slots[2]


@pytest.mark.parametrize(
    ("name", "settings", "advised"),
    [
        ("l4", {"model.dtype": "float32"}, "model.dtype=bfloat16"),
        ("l4", {"system.remat": "elementwise"}, "system.remat=auto"),
        ("l4", {"model.dtype": "float32", "model.lora_rank": 0}, "bfloat16 with model.lora_rank"),
        ("t4", {"model.name": "random:qwen3-1.7b", "model.context": 32768}, "Set model.context="),
    ],
)
def test_each_piece_of_a_refusals_advice_is_accepted(plan_on, name, settings, advised):
    settings, memory = {"model.name": "random:qwen3-4b"} | settings, 0.9 * GPUS[name].memory
    with pytest.raises(InputError, match=advised) as refusal:
        plan_on(name, memory, "qwen3_gpu", settings)
    for piece in str(refusal.value).partition("Set ")[2].partition(". Or ")[0].split(", or "):
        plan_on(name, memory, "qwen3_gpu", settings | dict(re.findall(r"(\S+)=(\w+)", piece)))


def test_a_t4_is_never_advised_to_use_bfloat16_and_a_local_judge_is_named(plan_on):
    settings = {"model.name": "random:qwen3-1.7b", "model.dtype": "float32"}
    settings |= {"reward.weights.ruler": 1.0, "reward.judge.model": "random:qwen3-1.7b"}
    with pytest.raises(InputError, match=r"device\. Use a judge on a server"):
        plan_on("t4", 14e9, "qwen3_t4", settings)


def test_a_resumed_run_keeps_the_dtype_that_it_named(tmp_path):
    run = Workdir(tmp_path)
    run.write("config", {"config": load_config("own", {"model.dtype": "bfloat16"}).to_dict()})
    run.write("summary", {})
    assert run.carried_over(load_config("own")).model.dtype == "bfloat16"
    with pytest.raises(InputError, match=r"model\.dtype"):
        run.require_same(run.carried_over(load_config("own", {"model.dtype": "float32"})))
