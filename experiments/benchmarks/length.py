"""Measures how the update's memory grows with the tokens in a group."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks import machine
from grpo_jax.experiments.benchmarks.workloads import one_turn
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import Objective
from grpo_jax.training import policy
from grpo_jax.types import InputError


def measure(config: ConfigDict, lengths: Sequence[str]) -> dict[str, Any]:
    """Returns the time and memory of one update for a group of each length.

    Each group is one microbatch: a fifth of it is the prompt, and the rest is 8 completions.
    """
    if not all(length.isdecimal() and int(length) >= 10 for length in lengths):
        raise InputError("--tokens takes whole numbers from 10 up.")
    policy.start_jax(config.system)
    plan, rng = policy.plan(config), np.random.default_rng(config.seed)
    frozen, trainable = policy.load_frozen(config, plan), policy.load_untrained(config, plan)
    groups = []
    for length in sorted(map(int, lengths)):  # Rising, because a peak cannot be reset.
        sizes = policy.buckets(length, 1)
        learner = Learner(plan.decoder, plan.mesh, frozen, optax.identity(), Objective(), sizes)
        state = learner.init(trainable)
        tokens = rng.integers(plan.decoder.architecture.vocab_size, size=(10, length // 10))
        group = [one_turn(tokens[:2].ravel(), ids, 1.0) for ids in tokens[2:]]
        batches = [learner.prepare(state, batch) for batch in learner.pack(group)]
        learner.warm_up(state)
        compiled: Any = learner.lowered(state.trainable)["gradient"].compile()
        started = time.perf_counter()
        jax.block_until_ready(learner.update(state, batches))
        groups.append(
            {
                "tokens": length,
                "seconds": time.perf_counter() - started,
                "working_gb": compiled.memory_analysis().temp_size_in_bytes / 1e9,
                "peak_gb": machine.peak_gb(),
            }
        )
    return {"machine": machine.describe(), "remat": plan.decoder.remat, "groups": groups}
