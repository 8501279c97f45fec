"""Evaluating a run's checkpoint, a model before any training, or a remote one."""

import contextlib
from pathlib import Path
from typing import Any, Literal

from ml_collections import ConfigDict

from grpo_jax import evaluation
from grpo_jax.recipes import methods, policy, reuse_stage
from grpo_jax.recipes.config import overridden
from grpo_jax.recipes.judges import Judges, for_suite
from grpo_jax.recipes.remote import remote_rollout
from grpo_jax.recipes.suites import build_suite
from grpo_jax.recipes.trained import restore
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.rollout import Rollout
from grpo_jax.types import Group, InputError

_NO_JUDGE = {"reward.weights.ruler": 0.0, "reward.weights.verifier": 1.0}


async def evaluate(
    config: ConfigDict,
    workdir: str | Path | None = None,
    *,
    checkpoint: Literal["best", "latest"] = "best",
    split: Literal["test", "validation"] = "test",
    reuse: bool = False,
    remote: bool = False,
) -> dict[str, Any]:
    """Tests the run in `workdir`, or without one the untrained model. It changes no run.

    With `reuse`, the run's memory also serves a stream of `config.reuse.queries` queries.
    With `remote`, the model in `config.remote` is tested instead.
    """
    config = overridden(config, {})
    folder = None if workdir is None or remote else Workdir(workdir)
    if folder:
        folder.require_same_weights(config)
    if reuse and not (folder and folder.memory.exists() and config.reuse.queries):
        raise InputError("Reuse needs a run with a memory, and reuse.queries above 0.")
    policy.start_jax(config.system)
    suite = build_suite(config)
    config = overridden(config, _NO_JUDGE) if suite.verify else for_suite(config, suite)
    judges, tasks = Judges(config), suite.test if split == "test" else suite.validation
    if not tasks:
        raise InputError(f"The {config.data.name} tasks have no {split} split.")

    async def attempt(name: str, rollout: Rollout) -> list[Group]:
        reuse_stage.check(config, rollout)
        with contextlib.ExitStack() as cleanup:
            memory = None
            if rollout.memory_use != "unused":
                copy = reuse_stage.scratch_store(config, folder.memory if folder else None)
                memory = cleanup.enter_context(copy)
            assess, chains = judges.assessor(suite), suite.chains(tasks, False)
            return await evaluation.attempt(
                name, rollout, assess, chains, memory, config.eval.temperature
            )

    if remote:
        groups = await attempt(split, remote_rollout(config, suite))
        return {"eval": {config.remote.model: evaluation.summarise(groups)}}

    trainer = await methods.build_trainer(config, suite, judges)
    trainee = trainer.trainee
    if folder:
        step, trainable = restore(folder, trainee.shapes, checkpoint)
        name = f"step_{step}"
        trainee.act_with(trainable)
    else:
        name = "untrained"
        trainee.act_with(trainee.untrained())
    groups = await attempt(split, trainer.rollout)
    summary: dict[str, Any] = {"eval": {name: evaluation.summarise(groups)}}
    if reuse and folder:
        summary["reuse"] = await reuse_stage.serve(config, trainer, suite, folder.memory)
    if folder and suite.verify is None:
        trainee.act_with(trainee.untrained())
        before = await attempt("untrained", trainer.rollout)
        summary["win_rate"] = await evaluation.win_rate(judges.relative, groups, before)
    return summary
