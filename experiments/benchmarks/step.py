"""Times GRPO steps, and says where the time goes."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import psutil
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks import machine, peers, workloads
from grpo_jax.models import weights
from grpo_jax.training import policy
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.trainer import Trainer
from grpo_jax.types import Group

_PARTS = ("load", "prefill", "decode", "tools_and_stages", "update")


async def measure(
    workload: str, config: ConfigDict, steps: int, beside: Sequence[str]
) -> dict[str, Any]:
    """Returns the mean of `steps` steps after a warm-up, and the peers' times for the same work."""
    peers.check(beside, config)
    policy.start_jax(config.system)
    trainer, start = await workloads.build(workload, config, 1 + steps)
    state, at = trainer.trainee.init(start), Progress(config.seed)
    started = time.perf_counter()
    trainer.trainee.warm_up(state)
    compile_seconds = time.perf_counter() - started
    start_seconds = time.time() - psutil.Process().create_time()

    rows = []
    for _ in range(1 + steps):
        state, at, groups, metrics = await trainer.step(state, at)
        rows.append(metrics | _token_counts(groups))
    del rows[0]

    def mean(*names: str) -> float:
        return statistics.fmean(sum(row.get(name, 0) for name in names) for row in rows)

    flop = statistics.fmean(_flop(trainer, row) for row in rows)
    result = {
        "workload": workload,
        "machine": machine.describe(),
        "seconds_per_step": mean("seconds/step"),
        "step_seconds": [row["seconds/step"] for row in rows],
        "peak_gb": machine.peak_gb(),
        "seconds": {part: mean(f"seconds/{part}") for part in _PARTS},
        "compile_seconds": compile_seconds,
        "seconds_to_first_step": start_seconds,
        "tokens": {
            "in_trajectories": mean("tokens/all"),
            "distinct": mean("tokens/distinct"),
            "sampler": mean("tokens/prefill", "tokens/decode"),
            "sampler_with_padding": mean("tokens/prefill_padded", "tokens/decode_padded"),
            "learner": mean("tokens/update"),
            "learner_with_padding": mean("tokens/update_padded"),
        },
        "machine_gflops": (rate := machine.flops(config.model.dtype)) / 1e9,
        "share_of_machine_flops": flop / mean("seconds/step") / rate,
    }
    del state
    if beside:
        result["peers"] = peers.time_steps(beside, workload, config, trainer, start, steps)
        if times := [r["seconds_per_step"] for r in result["peers"].values() if "error" not in r]:
            result["times_faster_than_best_peer"] = min(times) / mean("seconds/step")
    return result


def _token_counts(groups: Sequence[Group]) -> dict[str, float]:
    prefixes: dict[tuple[int, int], int] = {}
    total = 0
    for trajectory in (trajectory for group in groups for trajectory in group.trajectories):
        if tokens := trajectory.turns[-1].tokens:
            total += len(tokens.prompt + tokens.ids)
            node = -1
            for token in tokens.prompt + tokens.ids:
                node = prefixes.setdefault((node, token), len(prefixes))
    return {"tokens/all": total, "tokens/distinct": len(prefixes)}


def _flop(trainer: Trainer, metrics: dict[str, float]) -> float:
    """Returns a step's FLOPs in the weights' products, without attention, padding or remat."""
    learner = workloads.trainee(trainer).learner
    params = weights.abstract_params(learner.decoder.architecture, learner.mesh, "float32")
    blocks = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params["layers"]))
    head = math.prod(params["embedding"].shape)
    passes = (2 if learner.frozen else 3) * learner.updates_per_batch
    passes += bool(learner.objective.kl) + (learner.updates_per_batch > 1)
    return 2 * (
        blocks * (metrics["tokens/prefill"] + metrics["tokens/decode"])
        + head * metrics["tokens/decode"]
        + passes * (blocks * metrics["tokens/update"] + head * metrics["tokens/update_scored"])
    )
