"""What a run starts from: its tasks, its first weights, and how those do on the test."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.checkpoint import Checkpoints, Progress
from grpo_jax.evaluation import Assess
from grpo_jax.memory.records import digest
from grpo_jax.models.decoder import Weights
from grpo_jax.recipes import inputs, unrecorded
from grpo_jax.recipes.config import fields, require_servers, require_unmasked
from grpo_jax.recipes.inputs import Inputs
from grpo_jax.recipes.judges import for_suite
from grpo_jax.recipes.locks import Busy, locked
from grpo_jax.recipes.suites import build_suite
from grpo_jax.recipes.trained import restore, step_of
from grpo_jax.recipes.warm_start import fine_tune
from grpo_jax.recipes.workdir import Workdir, listing
from grpo_jax.tasks.suite import Suite
from grpo_jax.tasks.trained_tasks import NO_TASKS, TrainedTasks
from grpo_jax.trainee import Trainee
from grpo_jax.types import InputError

Start = tuple[Weights, dict[str, Any]]  # And each evaluation's summary, by name.
Test = Callable[[str, Weights], Awaitable[dict[str, Any]]]

# These act only after the warm start and its tests.
_LATER: tuple[str, ...] = (
    "grpo.",
    "ppo.",
    "optimizer.",
    "curriculum.",
    "reward.weights.",
    "system.",
)
_LATER += ("eval.every", "agent.temperature", "reuse.queries", "reuse.error_budget")
# Runs in which these are equal should have the same tasks.
_CHOOSE_TASKS = ("data.", "sage.", "agile.", "warm_start.run", "model.name")


def begin(config: ConfigDict, sweep: Workdir | None) -> tuple[Suite, Inputs]:
    """Returns a new run's suite and inputs, which must agree with its parent's and its sweep's."""
    settings, cells = config.warm_start, _cells(sweep) if sweep else []
    parent = Workdir(settings.run) if settings.run else None
    if settings.kind == "remote" and settings.demonstrations and not parent:
        require_unmasked(config, "remote.base_url")
    inherited = inputs.trained_tasks(
        parent, inputs.config_for(parent, config) if parent else config
    )
    suite = build_suite(config, inherited)
    if not suite.train:
        raise InputError(f"The {config.data.name} tasks are for evaluation only.")
    scored = for_suite(config, suite)
    require_servers(scored)
    kept = {name: version for _, cell in cells for name, version in cell.models.items()}
    start = ""
    if parent:
        kept |= inputs.models_for(parent, scored)
        step = step_of(parent, settings.checkpoint)
        made = asdict(Checkpoints(parent.checkpoints).progress(step))
        start = digest([made, (inputs.recorded(parent) or Inputs()).digests()])
    found = replace(
        inputs.of_suite(config, suite),
        models=inputs.models_of(scored, kept, sweep.path if sweep else settings.run),
        start=start,
        inherited=inherited,
        trained=inherited | TrainedTasks.of(suite.train),
    )
    _require_comparable(config, found, cells)
    return suite, found


def go_on(config: ConfigDict, run: Workdir, is_finished: bool) -> tuple[Suite, Inputs]:
    """Returns the suite and the inputs of an existing run. Refuses any that have changed."""
    record = inputs.recorded(run)
    inherited = record.inherited if record else inputs.inherited_by_unrecorded(run, config)
    suite = build_suite(config, inherited or NO_TASKS)
    found, scored = inputs.of_suite(config, suite), for_suite(config, suite)
    if record:
        changes = found.changes_from(record)
    else:
        is_retested = is_untrained(config) and not is_finished
        changes = unrecorded.changes(run, suite, bool(found.task_files) and not is_retested)
    if changes:
        raise InputError(
            f"Since the run in {run.path} began, {' and '.join(changes)}. Restore what it had, "
            f"or branch from it in another workdir with --config.warm_start.run={run.path}."
        )
    if not is_finished:
        require_servers(scored)
    if record:
        inputs.models_of(scored, record.models, run.path)
        return suite, record
    if is_finished:
        return suite, found
    return suite, replace(
        found,
        models=inputs.models_of(scored, {}, run.path),
        inherited=inherited or NO_TASKS,
        trained=inputs.trained_tasks(run, config) | TrainedTasks.of(suite.train),
    )


def is_untrained(config: ConfigDict) -> bool:
    """Says whether a run starts from the base model, so that its start can be tested again."""
    return not (config.warm_start.run or config.warm_start.demonstrations)


def _cells(sweep: Workdir) -> list[tuple[Workdir, Inputs]]:
    """Returns each cell of a sweep that has saved something, with its inputs."""
    cells = (Workdir(x) for variant in listing(sweep.path) for x in listing(variant) if x.is_dir())
    started = (cell for cell in cells if cell.path.name.startswith("seed_") and cell.holds_run())
    return [(cell, inputs.recorded(cell) or Inputs()) for cell in started]


def _require_comparable(
    config: ConfigDict, found: Inputs, cells: Sequence[tuple[Workdir, Inputs]]
) -> None:
    """Refuses a cell if a name in its config means something else than it did for another cell."""
    ours = fields(config)
    for cell, record in cells:
        theirs = fields(cell.stored_config())
        differing = {name for name in ours if ours[name] != theirs[name]}
        expected = found
        if record.tasks and not differing & {"data.name", "data.task_file"}:
            expected = replace(expected, task_files=record.task_files)
        differing -= {"data.mcp", "data.search_url", "data.task_file"}
        if record.tasks and not any(name.startswith(_CHOOSE_TASKS) for name in differing):
            expected = replace(expected, tasks=record.tasks)
        changes = found.changes_from(expected)
        is_same_start = not differing & {"warm_start.run", "warm_start.checkpoint"}
        if is_same_start and record.start not in ("", found.start):
            changes.append(f"the checkpoint of {config.warm_start.run} has changed")
        if changes:
            raise InputError(
                f"Since {cell.path} began, {' and '.join(changes)}, so the cells would not "
                "compare. Restore what it had, or run the sweep in another workdir."
            )


async def make(
    config: ConfigDict, trainee: Trainee, suite: Suite, assess: Assess, test: Test
) -> Start:
    settings, tested = config.warm_start, {}
    if settings.run:
        _, start = restore(Workdir(settings.run), trainee.shapes, settings.checkpoint)
    else:
        start = trainee.untrained()
    if settings.demonstrations and not settings.run:
        taught = functools.partial(fine_tune, config, trainee, suite, assess)
        if config.eval.baselines:
            tested["untrained"] = await test("untrained", start)
        if config.eval.baselines and settings.kind != "correct" and suite.demonstrate:
            tested["sft_correct"] = await test("sft_correct", await taught("correct", start))
        start = await taught(settings.kind, start)
    return start, tested | {"warm_start": await test("warm_start", start)}


async def shared(
    folder: Workdir,
    config: ConfigDict,
    suite: Suite,
    given: Inputs,
    shapes: Weights,
    make: Callable[[], Awaitable[Start]],
) -> Start:
    """Runs that would make the same start keep it under `folder`, and make it once."""
    deciding = {name: x for name, x in fields(config).items() if not name.startswith(_LATER)}
    judge = config.reward.judge.model if suite.verify else ""  # It then has no part in a test.
    models = {
        name: x for name, x in given.models.items() if name != judge or name == config.model.name
    }
    data = [replace(given, models=models).digests(), given.start]
    kept = Workdir(folder.path / digest([deciding, data, config.grpo.variant == "ppo"]))
    with contextlib.ExitStack() as held:
        if not kept.holds_run():
            kept.create()
            try:
                held.enter_context(locked(kept.path))
            except Busy:  # Making it too is no slower than waiting for it.
                return await make()
        checkpoints = Checkpoints(kept.checkpoints)
        if at := checkpoints.latest():
            return checkpoints.restore(0, trainable=shapes)["trainable"], at.evaluations
        start, tested = await make()
        checkpoints.save(Progress(config.seed, evaluations=tested), trainable=start)
        return start, tested
