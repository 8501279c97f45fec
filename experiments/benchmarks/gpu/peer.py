"""Times TRL on the step that `timings.step` takes, through the driver in third_party/peers."""

import importlib
import importlib.util
import os
import sys
from typing import Any

import numpy as np

from grpo_jax.experiments.benchmarks import peers
from grpo_jax.experiments.benchmarks.gpu import workloads
from grpo_jax.experiments.benchmarks.gpu.turns import Turn
from grpo_jax.models.architecture import SHAPES, Architecture

_STEPS = 2
_KEPT_BYTES = 80  # What transformers keeps for the backward pass, for each unit of width and layer.


def step(turn: Turn) -> None:
    """Times TRL's steps, once every earlier part has left the card."""
    packages = ("torch", "trl", "peft", "datasets")
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        turn.report(skipped=f"Not installed: {', '.join(missing)}.")
        return
    if turn.name == "trl_continuous" and turn.card.index is None:
        turn.report(skipped="Continuous batching is for a GPU.")
        return
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    sys.path.insert(0, str(peers.DRIVERS))
    driver = importlib.import_module("trl_step")

    config, arch = workloads.step_config(turn), SHAPES[turn.model]
    _, length, shared, completion = workloads.step_sizes(turn)
    groups, rng = config.grpo.groups_per_step, np.random.default_rng(config.seed)
    prompts = rng.integers(2, arch.vocab_size, ((1 + _STEPS) * groups, length))
    prompts[:, :shared] = prompts[0, :shared]
    # The largest microbatch that needs no activation checkpointing, which would slow it.
    sequence_gb = (length + completion) * arch.layers * arch.width * _KEPT_BYTES / 1e9
    fitting = 0.8 * (turn.card.free_gb - workloads.model_gb(config)[0]) / sequence_gb
    spec = {
        "workload": "fixed",
        "model": _described(arch),
        "dtype": config.model.dtype,
        "device": "cpu" if turn.card.index is None else "cuda",
        "continuous_batching": turn.name == "trl_continuous",
        "lora_rank": config.model.lora_rank,
        "lora_alpha": config.model.lora_alpha,
        "learning_rate": config.optimizer.learning_rate,
        "group_size": config.grpo.group_size,
        "prompts_per_step": groups,
        "microbatch": 2 ** int(np.log2(max(fitting, 1))),
        "warmup_steps": 1,
        "steps": _STEPS,
        "prompts": prompts.tolist(),
        "completion_tokens": config.agent.max_tokens,
    }
    turn.claim(turn.card.total_gb)
    with turn.alone():
        turn.report(**driver.harness.measure("trl", driver.run, spec))


def _described(arch: Architecture) -> dict[str, Any]:
    """Returns the transformers config of a shape."""
    return {
        "model_type": "qwen3" if arch.qk_norm else "llama",
        "vocab_size": arch.vocab_size,
        "hidden_size": arch.width,
        "intermediate_size": arch.mlp_width,
        "num_hidden_layers": arch.layers,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_size,
        "max_position_embeddings": arch.context,
        "tie_word_embeddings": arch.tied_embeddings,
    }
