"""Measures speed, memory and reuse, through the code that `train` and the memory use.

grpo-jax bench step --workload=shared_prompt [--beside=trl,tunix]   seconds for one GRPO step
grpo-jax bench endpoint [--steps=3]                                 a step, as TOOLS and as `agent`
grpo-jax bench gradient                                             our gradient beside TRL's
grpo-jax bench length [--tokens=1000,10000]                         the update's memory, by length
grpo-jax bench fit --config=qwen3_gpu --device=l4 [--devices=1]     memory, by compiling only
grpo-jax bench reuse --stream=snips --data=DIR [--beside=cosine]    share served, and share wrong
grpo-jax bench recall --entries=100000                              a decision's time, when large
grpo-jax bench serve --entries=100000 --seconds=300                 the proxy's delay, and its load
grpo-jax bench fleet [--kills=100] [--restarts=5]                   what crashes lose or leak
grpo-jax bench replicas --data=LOG --replayable_tools=A,B           three proxies beside one
grpo-jax bench shift --data=LOG --config.data.path=MAIL --config.data.web_path=HOTPOTQA
                                                                    GRPO and memory, under a shift
grpo-jax bench live --data=RUN [--split=test]                       memory before a live model
grpo-jax bench sandbox [--calls=45000]                              isolated Python calls a second

Each takes --json=FILE and --config.FIELD=VALUE. With --config.model.name=random:SHAPE and
--config.reuse.embedder=hashing no model is downloaded, but trl and tunix need a pretrained one.
The shapes are tiny, smollm2-135m, qwen3-0.6b, qwen3-1.7b, qwen3-4b, qwen3-14b and qwen2.5-7b.
The workloads of step are:

  shared_prompt    2 prompts of 384 tokens, 320 of them in common; 8 completions of 48 for each
  long_completion  2 prompts of 32 tokens; 8 completions of 192 for each
  agent            the helpdesk's groups of multi-turn episodes, from its warm start, with no KL

serve can keep its store, and time several workers, PostgreSQL or another version of grpo-jax:

  grpo-jax bench serve --store=postgresql://HOST/NAME --workers=2 --phases=idle,statements
  grpo-jax bench serve --store=DIR --python=OTHER_VENV/bin/python --phases=load

--arms times several settings in turn, with one warm start and one run of the peers:

  grpo-jax bench step --workload=agent --tool_seconds=5 --arms=grpo.staleness=0,1
"""

import asyncio
import json
from pathlib import Path
from typing import Any

from absl import flags

from grpo_jax.experiments.benchmarks import sandbox
from grpo_jax.experiments.launch import launch, write_json
from grpo_jax.runs.config import from_fields, load_config
from grpo_jax.types import InputError

MAX_WORDS = 1  # Positional arguments.

_BENCHMARKS = (
    "step",
    "endpoint",
    "gradient",
    "length",
    "fit",
    "reuse",
    "recall",
    "live",
    "serve",
    "fleet",
    "replicas",
    "shift",
    "sandbox",
)

_WORKLOAD: Any = flags.DEFINE_enum(
    "workload",
    "shared_prompt",
    ["shared_prompt", "long_completion", "agent"],
    "For step: the work to time.",
)
_STEPS = flags.DEFINE_integer("steps", 3, "For step and endpoint: how many steps to time.", 1)
_ARMS = flags.DEFINE_multi_string("arms", [], "For step: FIELD=A,B. Several make a grid.")
_TOOL_SECONDS = flags.DEFINE_float(
    "tool_seconds", 0, "For step: each tool call waits a seeded time, from 0 to this.", 0
)
_BESIDE = flags.DEFINE_list(
    "beside",
    [],
    "For step: trl or tunix, each with optional :MICROBATCH. "
    "For reuse: exact, cosine, gptcache, replay or fixed. For live: look_ups or examples.",
)
_TOKENS = flags.DEFINE_list("tokens", ["1000", "10000"], "For length: the tokens in a group.")
_CONFIG = flags.DEFINE_string("config", None, "For fit: a file or a shipped name.")
_DEVICE: Any = flags.DEFINE_enum(
    "device",
    None,
    ["t4", "l4", "a100", "h100"],
    "For fit: the GPU to compile for, which need not be here. The default is this machine's.",
)
_DEVICE_GB = flags.DEFINE_float(
    "device_gb",
    None,
    "For fit: what JAX may use of one device. The default is --device's, or 80.",
    0,
)
_DEVICES = flags.DEFINE_integer("devices", 1, "For fit: how many devices to simulate.", 1)
_STREAM = flags.DEFINE_string("stream", "shop", "For reuse: see docs/results.md.")
_DATA = flags.DEFINE_string(
    "data", None, "For reuse: the stream's data set. For shift: incidents. For replicas: a log."
)
_REPLAYABLE = flags.DEFINE_list("replayable_tools", [], "For replicas: what memory may call.")
_BUDGETS = flags.DEFINE_list("budgets", ["0.02"], "For reuse: error budgets.")
_ORDERS = flags.DEFINE_integer(
    "orders", 1, "For reuse and replicas: how many orders, seeded from --config.seed on.", 1
)
_BESIDE_ORDERS = flags.DEFINE_integer(
    "beside_orders", None, "For reuse: how many of those orders the baselines get.", 1
)
_PLOT = flags.DEFINE_string("plot", None, "For reuse and shift: the figure's file, or NAME.png.")
_ENTRIES = flags.DEFINE_integer("entries", 100_000, "For recall and serve: the store's size.", 100)
_SECONDS = flags.DEFINE_float("seconds", 300, "For serve: how long the load lasts.", 1)
_STORE = flags.DEFINE_string(
    "store", None, "For serve and fleet: a folder or a PostgreSQL URL to fill, and to keep."
)
_WORKERS = flags.DEFINE_integer("workers", 1, "For serve: the proxy's processes.", 1)
_PYTHON = flags.DEFINE_string(
    "python", None, "For serve: the Python of another version of grpo-jax, to time that version."
)
_PHASES = flags.DEFINE_list(
    "phases", None, "For serve: some of idle, retraining, load and statements. The default is all."
)
_SPLIT: Any = flags.DEFINE_enum("split", "test", ["validation", "test"], "For live: the tasks.")
_KILLS = flags.DEFINE_integer("kills", 100, "For fleet: how often a replica gets kill -9.", 1)
_RESTARTS = flags.DEFINE_integer("restarts", 5, "For fleet: how often PostgreSQL crashes.", 0)
_CALLS = flags.DEFINE_integer("calls", 45_000, "For sandbox: how many to submit at once.", 1)
_JSON = flags.DEFINE_string("json", None, "Also write the results to this file.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Runs the benchmark that the first word names, and prints its results."""
    if not words or words[0] not in _BENCHMARKS:
        raise InputError(f"Choose a benchmark: {', '.join(_BENCHMARKS)}.")
    if (words == ["fit"]) != bool(_CONFIG.value):
        raise InputError("fit needs --config, and the other benchmarks take none.")
    if words == ["sandbox"]:
        result = asyncio.run(sandbox.measure(from_fields(overrides), _CALLS.value))
        print(json.dumps(result, indent=1))
        write_json(_JSON.value, result)
        return
    if words == ["fleet"]:
        from grpo_jax.experiments.benchmarks import fleet

        result = fleet.measure(_KILLS.value, _RESTARTS.value, _STORE.value)
        print(json.dumps(result, indent=1))
        write_json(_JSON.value, result)
        if result["ratings_lost"] or result["texts_crossed"]:
            raise InputError("A rating was lost, or a text crossed tenants.")
        return
    # Imported late, so that --help need not wait for JAX.
    from grpo_jax.data.conversations import read_conversations
    from grpo_jax.experiments.benchmarks import fit, gradient, length, live, step, workloads
    from grpo_jax.experiments.benchmarks.proxy import latency, replicas
    from grpo_jax.experiments.benchmarks.reuse import compare, report, scale
    from grpo_jax.experiments.benchmarks.shift import arms
    from grpo_jax.experiments.benchmarks.shift import report as shift_report

    match words[0]:
        case "step":
            config = workloads.workload_config(_WORKLOAD.value, overrides)
            timing = (_STEPS.value, _BESIDE.value, _ARMS.value, _TOOL_SECONDS.value)
            result = asyncio.run(step.measure(_WORKLOAD.value, config, *timing))
        case "endpoint":
            from grpo_jax.experiments.benchmarks import endpoint

            result = asyncio.run(endpoint.measure("own", overrides, _STEPS.value))
        case "gradient":
            result = gradient.compare(from_fields(overrides))
        case "length":
            result = length.measure(from_fields(overrides), _TOKENS.value)
        case "fit":
            config = load_config(str(_CONFIG.value), overrides)
            result = fit.check(config, _DEVICES.value, _DEVICE_GB.value, _DEVICE.value)
        case "reuse":
            settings = (from_fields(overrides), _budgets(), _ORDERS.value, _BESIDE.value)
            result = compare.compare(_STREAM.value, _DATA.value, *settings, _BESIDE_ORDERS.value)
        case "recall":
            result = scale.measure(from_fields(overrides), _ENTRIES.value)
        case "serve":
            result = latency.measure(
                from_fields(overrides),
                _ENTRIES.value,
                _SECONDS.value,
                store=_STORE.value,
                workers=_WORKERS.value,
                python=_PYTHON.value,
                phases=_PHASES.value or latency.PHASES,
            )
        case "replicas":
            if not _DATA.value:
                raise InputError("replicas needs --data, a log of conversations.")
            config, log = from_fields(overrides), read_conversations(Path(_DATA.value))
            seeds = range(config.seed, config.seed + _ORDERS.value)
            result = replicas.measure(log, _REPLAYABLE.value, seeds, config.reuse.embedder)
        case "live":
            if not _DATA.value:
                raise InputError("live needs --data, the run whose model is to be served.")
            result = live.measure(
                _DATA.value,
                ["off", *_BESIDE.value] if _BESIDE.value else list(live.ARMS),
                _SPLIT.value,
            )
        case "shift":
            config = load_config("enron_web", arms.SETTINGS | overrides)
            result = asyncio.run(arms.measure(config, _DATA.value))
    drawn = {"reuse": report, "shift": shift_report}.get(words[0])
    print(drawn.table(result) if drawn else json.dumps(result, indent=1))
    write_json(_JSON.value, result)
    if drawn:
        drawn.plot(result, _PLOT.value or f"{words[0]}.png")
    if result.get("fits") is False:
        raise InputError(f"It needs {result['peak_gb']:.1f} GB on each device.")


def _budgets() -> list[float]:
    checked = (from_fields({"reuse.error_budget": budget}) for budget in _BUDGETS.value or [""])
    return [config.reuse.error_budget for config in checked]


if __name__ == "__main__":
    launch(main)
