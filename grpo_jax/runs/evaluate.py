"""Evaluates a run's checkpoint, a model before any training, or a remote one."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ml_collections import ConfigDict

from grpo_jax import methods
from grpo_jax.data.splits import NO_TASKS
from grpo_jax.reporting.trajectories import keep_evaluation
from grpo_jax.runs import inputs, memory
from grpo_jax.runs.config import require_servers, without_judge, without_training_plugins
from grpo_jax.runs.export import restore
from grpo_jax.runs.workdir import Workdir
from grpo_jax.tasks.suite import Suite, build_suite
from grpo_jax.text import require_unmasked
from grpo_jax.training import evaluation, hosts, policy
from grpo_jax.training.checkpoint import Checkpoints
from grpo_jax.training.judges import Judges, for_suite
from grpo_jax.training.remote import remote_rollout
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Group, InputError

_log = logging.getLogger(__name__)


async def evaluate(
    config: ConfigDict,
    workdir: str | Path | None = None,
    *,
    checkpoint: str | int = "best",
    split: Literal["test", "validation"] = "test",
    reuse: bool = False,
    remote: bool = False,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Tests the run in `workdir`, or without one the untrained model.

    No task that the weights were trained on is tested, whatever data `config` names.
    With `reuse`, the run's memory also serves a stream of `config.reuse.queries` queries.
    With `remote`, the model in `config.remote` is tested instead.

    It changes none of the run's results. The trajectories are kept in a new folder,
    `trajectories/evaluation_N`, of the run or of `out`. With neither, none are kept.
    """
    config = without_training_plugins(config)
    run = None if workdir is None else Workdir(workdir)
    folder, kept_in = None if remote else run, run if out is None else Workdir(out)
    if remote:
        require_unmasked(config, "remote.base_url")
    if reuse and not (folder and folder.memory.exists() and config.reuse.queries):
        raise InputError("Reuse needs a run with a memory, and reuse.queries above 0.")
    policy.start_jax(config.system)
    suite = held_out_suite(config, run, remote)
    config = without_judge(config) if suite.verify else for_suite(config, suite)
    require_servers(config)
    loading = inputs.config_for(folder, config)
    given = inputs.of_suite(config, suite)
    summary: dict[str, Any] = {"inputs": given.digests()}
    record = inputs.recorded(folder) if folder else None
    if record and record.tasks and (changes := given.changes_from(record)):
        warning = f"These figures do not compare with the run's own: {' and '.join(changes)}."
        warning += " They include no task that the weights were trained on."
        _log.warning("%s", warning)
        summary["warnings"] = [warning]
    tasks = suite.test if split == "test" else suite.validation
    if not tasks:
        raise InputError(f"The {config.data.name} tasks have no {split} split.")

    async def attempt(name: str, rollout: Rollout, judges: Judges) -> list[Group]:
        memory.check(config, rollout)
        with contextlib.ExitStack() as cleanup:
            store = None
            if rollout.memory_use != "unused":
                copy = memory.scratch_store(config, folder.memory if folder else None)
                store = cleanup.enter_context(copy)
                if folder and (position := _earlier_memory(folder, checkpoint)) is not None:
                    store.rewind(position)
            assess, chains = judges.assessor(suite), rollout.evaluation_chains(tasks)
            return await evaluation.attempt(
                name, rollout, assess, chains, store, config.eval.temperature
            )

    def keep(agent: str, groups: list[Group]) -> None:
        if kept_in and hosts.is_leader():
            keep_evaluation(kept_in.path, split, agent, groups)

    if remote:
        rollout = replace(
            remote_rollout(config, suite),
            memory_use=methods.configured_parts(config, suite).get("memory_use", "unused"),
            evaluation_chains=methods.configured_chains(config, suite),
        )
        groups = await attempt(split, rollout, Judges(loading))
        keep(config.remote.model, groups)
        rollout.refusals.report()
        return summary | {"eval": {config.remote.model: evaluation.summarise(groups)}}

    trainer = await methods.build_trainer(loading, suite)
    trainee, judges = trainer.trainee, trainer.judges or Judges(loading)
    if folder:
        at, trainable = restore(folder, trainee.shapes, checkpoint)
        name, used = f"step_{at.step}", at.demonstrations()
    else:
        trainable = trainee.untrained()
        name, used = "untrained", {"demonstrations": 0, "correct_demonstrations": 0}
    trainee.act_with(trainable)
    groups = await attempt(split, trainer.rollout, judges)
    keep(name, groups)
    summary["eval"] = {name: evaluation.summarise(groups) | used}
    if reuse and folder:
        summary["reuse"] = await memory.serve(config, trainer, suite, folder.memory)
    if folder and suite.verify is None:
        trainee.act_with(trainee.untrained())
        before = await attempt("untrained", trainer.rollout, judges)
        summary["win_rate"] = await evaluation.win_rate(judges.relative, groups, before)
    return summary


def held_out_suite(config: ConfigDict, run: Workdir | None, remote: bool = False) -> Suite:
    """Returns the suite for testing the run's weights. A remote model gets the run's test too."""
    if remote:
        is_run = run is not None and run.holds_run()
        return build_suite(config, inputs.trained_tasks(run, config) if is_run else NO_TASKS)
    return build_suite(config, inputs.trained_tasks(run, inputs.config_for(run, config)))


def _earlier_memory(run: Workdir, checkpoint: str | int) -> int | None:
    """Returns where the memory stood, if `checkpoint` is a step of an earlier finished result."""
    if checkpoint not in ("best", "latest"):
        step, checkpoints = int(checkpoint), Checkpoints(run.checkpoints)
        for last, best in run.earlier_results():
            if step in (last, best) and last in checkpoints.steps():
                return checkpoints.progress(last).memory_position
    return None
