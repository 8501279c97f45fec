"""Measures speed and memory, through the code that `train` uses.

grpo-jax bench step --workload=shared_prompt [--beside=trl,tunix]   seconds for one GRPO step
grpo-jax bench gradient                                             our gradient beside TRL's
grpo-jax bench length [--tokens=1000,10000]                         the update's memory, by length
grpo-jax bench fit --config=qwen3_gpu --device_gb=80 [--devices=1]  memory, by compiling only

Each takes --json=FILE and --config.FIELD=VALUE. --config.model.name=random:SHAPE needs no network.
"""

import asyncio
import json
from typing import Any

from absl import flags

from grpo_jax.experiments.launch import launch, write_json
from grpo_jax.recipes.config import from_fields, load_config
from grpo_jax.types import InputError

_WORKLOAD: Any = flags.DEFINE_enum(
    "workload", "shared_prompt", ["shared_prompt", "long_completion", "agent"], "For step."
)
_STEPS = flags.DEFINE_integer("steps", 3, "For step: how many to time, after one more.", 1)
_BESIDE = flags.DEFINE_list("beside", [], "For step: trl or tunix, each with optional :MICROBATCH.")
_TOKENS = flags.DEFINE_list("tokens", ["1000", "10000"], "For length: the tokens in a group.")
_CONFIG = flags.DEFINE_string("config", None, "For fit: a file or a shipped name.")
_DEVICE_GB = flags.DEFINE_float("device_gb", 80, "For fit: one device's memory.", 0)
_DEVICES = flags.DEFINE_integer("devices", 1, "For fit: how many devices to simulate.", 1)
_JSON = flags.DEFINE_string("json", None, "A file for the results.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    if words not in (["step"], ["gradient"], ["length"], ["fit"]):
        raise InputError("Choose a benchmark: step, gradient, length or fit.")
    if (words == ["fit"]) != bool(_CONFIG.value):
        raise InputError("fit needs --config, and the other benchmarks take none.")
    # Imported late, so that --help need not wait for JAX.
    from grpo_jax.experiments.benchmarks import fit, gradient, length, step, workloads

    match words[0]:
        case "step":
            config = workloads.workload_config(_WORKLOAD.value, overrides)
            result = asyncio.run(step.measure(_WORKLOAD.value, config, _STEPS.value, _BESIDE.value))
        case "gradient":
            result = gradient.compare(from_fields(overrides))
        case "length":
            result = length.measure(from_fields(overrides), _TOKENS.value)
        case "fit":
            config = load_config(str(_CONFIG.value), overrides)
            result = fit.check(config, _DEVICES.value, _DEVICE_GB.value)
    print(json.dumps(result, indent=1))
    write_json(_JSON.value, result)
    if result.get("fits") is False:
        raise InputError(f"It needs {result['peak_gb']:.1f} GB on each device.")


def run() -> None:
    launch(main, __doc__, words=1)


if __name__ == "__main__":
    run()
