"""Times GRPO steps, and says where the time goes."""

import itertools
import logging
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks import machine, peers, workloads
from grpo_jax.models import weights
from grpo_jax.models.decoder import Weights
from grpo_jax.runs.config import overridden
from grpo_jax.training import policy
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.lookahead import Lookahead
from grpo_jax.training.trainer import Trainer
from grpo_jax.types import Group, InputError

_PARTS = ("load", "prefill", "decode", "tools_and_stages", "waiting", "update")

_log = logging.getLogger(__name__)


async def measure(
    workload: str,
    config: ConfigDict,
    steps: int,
    beside: Sequence[str],
    arms: Sequence[str] = (),
    tool_seconds: float = 0.0,
) -> dict[str, Any]:
    """Returns the mean of `steps` steps after a warm-up, and the peers' times for the same work.

    Args:
      arms: each is `FIELD=A,B`. Every combination is then timed in turn, from the same weights and
        on the same tasks, and the results are under "arms". The peers run once.
      tool_seconds: each tool call waits a seeded time, from 0 to this.
    """
    configs = _arms(config, arms)
    peers.check(beside, config)
    if tool_seconds and (beside or workload in workloads.FIXED_LENGTHS):
        raise InputError("--tool_seconds needs --workload=agent, and no peer: theirs do not wait.")
    if any(arm.grpo.staleness for arm in configs.values()):
        steps += steps % 2  # Two steps' rollouts end together, so long and short steps alternate.
    policy.start_jax(config.system)
    start, timed = None, {}
    for name, arm in configs.items():
        trainer = None  # Frees the last arm's model before the next is loaded.
        trainer, start = await workloads.build(workload, arm, 1 + steps, start)
        if tool_seconds:
            slow = workloads.SlowTools(trainer.rollout.environment, tool_seconds, config.seed)
            trainer = replace(trainer, rollout=replace(trainer.rollout, environment=slow))
        timed[name] = await _time(trainer, start, arm, steps)
        _log.info("%s: %.2f s a step.", name or workload, timed[name]["seconds_per_step"])
    assert trainer and start

    result: dict[str, Any] = {"workload": workload, "machine": machine.describe()}
    if tool_seconds:
        result["tool_seconds"] = tool_seconds
    bases = {"first_arm": next(iter(timed.values()))["seconds_per_step"]} if arms else {}
    if beside:
        result["peers"] = peers.time_steps(beside, workload, config, trainer, start, steps)
        if times := [r["seconds_per_step"] for r in result["peers"].values() if "error" not in r]:
            bases["best_peer"] = min(times)
    for found in timed.values():
        found |= {f"times_faster_than_{k}": x / found["seconds_per_step"] for k, x in bases.items()}
    return result | ({"arms": timed} if arms else timed[""])


def _arms(config: ConfigDict, arms: Sequence[str]) -> dict[str, ConfigDict]:
    """Returns the config of each combination of values, by a name that spells them."""
    choices = {}
    for arm in arms:
        name, _, values = arm.partition("=")
        if not values or not (name == "grpo.staleness" or name.startswith("system.")):
            raise InputError(
                "--arms takes FIELD=A,B for grpo.staleness or a field of system, which leave the "
                f"work as it is, not {arm!r}."
            )
        choices[name] = values.split(",")
    grid = (dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values()))
    return {" ".join(map("=".join, cell.items())): overridden(config, cell) for cell in grid}


async def _time(trainer: Trainer, start: Weights, config: ConfigDict, steps: int) -> dict[str, Any]:
    """Returns the times and token counts of `steps` steps, after one that is not counted."""
    state, at = trainer.trainee.init(start), Progress(config.seed)
    started = time.perf_counter()
    trainer.trainee.warm_up(state)
    compile_seconds = time.perf_counter() - started
    start_seconds = time.time() - psutil.Process().create_time()

    # The last step also starts the next one's rollouts, so that every step does a whole one's work.
    ahead = Lookahead(trainer, 2 + steps) if config.grpo.staleness else None
    rows = []
    try:
        for _ in range(1 + steps):
            cpu_started = time.process_time()
            state, at, groups, metrics = await trainer.step(state, at, ahead)
            rows.append((metrics | {"cpu_seconds": time.process_time() - cpu_started}, groups))
    finally:
        if ahead:
            await ahead.close()
    summary = _summary(trainer, [row | _token_counts(groups) for row, groups in rows[1:]])
    return summary | {"compile_seconds": compile_seconds, "seconds_to_first_step": start_seconds}


def _summary(trainer: Trainer, rows: Sequence[dict[str, float]]) -> dict[str, Any]:
    """Returns the means of the steps' metrics, and how much of the machine they used."""

    def mean(*names: str) -> float:
        return statistics.fmean(sum(row.get(name, 0) for name in names) for row in rows)

    dtype = jnp.dtype(workloads.trainee(trainer).learner.decoder.dtype).name
    flop = statistics.fmean(_flop(trainer, row) for row in rows)
    return {
        "seconds_per_step": mean("seconds/step"),
        "step_seconds": [row["seconds/step"] for row in rows],
        "cpu_seconds_per_step": mean("cpu_seconds"),
        "peak_gb": machine.peak_gb(),  # Of the process so far, so of the earlier arms too.
        "seconds": {
            part: mean(f"seconds/{part}") for part in _PARTS if f"seconds/{part}" in rows[0]
        },
        "tokens": {
            "in_trajectories": mean("tokens/all"),
            "distinct": mean("tokens/distinct"),
            "sampler": mean("tokens/prefill", "tokens/decode"),
            "sampler_with_padding": mean("tokens/prefill_padded", "tokens/decode_padded"),
            "learner": mean("tokens/update"),
            "learner_with_padding": mean("tokens/update_padded"),
        },
        "machine_gflops": (rate := machine.flops(dtype)) / 1e9,
        "share_of_machine_flops": flop / mean("seconds/step") / rate,
    }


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
