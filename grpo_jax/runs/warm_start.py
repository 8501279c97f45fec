"""What a run starts from: its tasks, its first weights, and how those do on the test.

The first weights are the base model's, another run's, or the result of supervised fine-tuning (SFT)
on demonstrations, which uses the same learner as GRPO.
"""

import contextlib
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import optax
from ml_collections import ConfigDict

from grpo_jax import references, registry, seeds
from grpo_jax.data.splits import NO_TASKS, TrainedTasks
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import SFT
from grpo_jax.memory.records import digest
from grpo_jax.models.chat import ChatFormat
from grpo_jax.models.decoder import Weights
from grpo_jax.reporting.progress import progress
from grpo_jax.runs import demonstrations, guidance, inputs
from grpo_jax.runs.config import changed_fields, fields, overridden, require_servers
from grpo_jax.runs.export import restore
from grpo_jax.runs.inputs import Inputs
from grpo_jax.runs.workdir import Busy, Workdir, listing
from grpo_jax.tasks.suite import DemonstrationKind, Suite, build_suite
from grpo_jax.text import require_unmasked
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.training.evaluation import Assess
from grpo_jax.training.judges import for_suite
from grpo_jax.training.remote import remote_demonstrations
from grpo_jax.training.trainer import LanguageTrainee, Trainee, learn
from grpo_jax.types import InputError, Trajectory

Start = tuple[Weights, dict[str, Any]]  # The first weights, and each test's summary by name.
Test = Callable[[str, Weights], Awaitable[dict[str, Any]]]

# Prefixes of the fields that act only after the warm start and its tests.
_AFTER_WARM_START = (
    *("grpo.", "ppo.", "optimizer.", "reward.weights.", "system.", "eval.every"),
    *("agent.temperature", "reuse.queries", "reuse.error_budget"),
    *registry.listed("training_fields"),
)
_MEMORY_FIELDS = ("grpo.guidance_tries", "grpo.guidance_may_write")  # A start by memory reads them.
_EPOCHS_ON_A_FEW = 5
# Runs in which these fields are equal should have the same tasks.
_TASK_FIELDS = (
    *("data.", "extra.", "method", "warm_start.run", "model.name"),
    *registry.listed("task_fields"),
)

_log = logging.getLogger(__name__)


def begin(config: ConfigDict, sweep: Workdir | None) -> tuple[Suite, Inputs]:
    """Returns a new run's suite and inputs, which must agree with its parent's and its sweep's."""
    settings, cells = config.warm_start, _cells(sweep) if sweep else []
    parent = Workdir(settings.run) if settings.run else None
    if settings.kind == "remote" and settings.demonstrations and not parent:
        require_unmasked(config, "remote.base_url")
    inherited = inputs.trained_tasks(parent, inputs.config_for(parent, config))
    suite = build_suite(config, inherited)
    if not suite.train:
        raise InputError(f"The {config.data.name} tasks are for evaluation only.")
    scored = for_suite(config, suite)
    require_servers(scored)
    kept = {name: version for _, cell in cells for name, version in cell.models.items()}
    start = ""
    if parent:
        kept |= inputs.models_for(parent, scored)
        made = asdict(inputs.progress_at(parent, settings.checkpoint))
        start = digest([made, (inputs.recorded(parent) or Inputs()).digests()])
    shown = demonstrations.load(config, suite).tasks(suite) if settings.path else NO_TASKS
    found = replace(
        inputs.of_suite(config, suite),
        demonstrations=demonstrations.digests(config),
        models=inputs.models_of(scored, kept, sweep.path if sweep else settings.run),
        start=start,
        inherited=inherited,
        trained=inherited | TrainedTasks.of(suite.train) | shown,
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
        changes = replace(found, demonstrations=demonstrations.digests(config)).changes_from(record)
    else:
        is_retested = is_untrained(config) and not is_finished
        changes = inputs.changes(run, suite, bool(found.task_files) and not is_retested)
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
    settings = config.warm_start
    return not (settings.run or settings.demonstrations or settings.path)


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
        differing = changed_fields(fields(cell.stored_config()), ours)
        expected = replace(found, plugins=record.plugins)
        if record.tasks and not differing & {"data.name", "data.task_file"}:
            expected = replace(expected, task_files=record.task_files)
        differing -= {"data.mcp", "data.search_url", "data.task_file"}
        if record.tasks and not any(name.startswith(_TASK_FIELDS) for name in differing):
            expected = replace(expected, tasks=record.tasks)
        if "warm_start.path" not in differing:
            expected = replace(expected, demonstrations=record.demonstrations)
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
    config: ConfigDict, trainee: Trainee, suite: Suite, assess: Assess, test: Test | None
) -> Start:
    """Returns the first weights, with their `test` and those of the baselines, if any.

    Each test also says how many demonstrations its weights have had.
    """
    settings, tested, used = config.warm_start, {}, _counts(0, 0)
    if settings.run:
        at, start = restore(Workdir(settings.run), trainee.shapes, settings.checkpoint)
        used = at.demonstrations()
    else:
        start = trainee.untrained()
    if settings.path or (settings.demonstrations and not settings.run):
        has_baseline = suite.demonstrate and guidance.shown_tasks(config, suite, "correct")
        if test and config.eval.baselines and not settings.run:
            tested["untrained"] = await test("untrained", start) | used
        if test and config.eval.baselines and settings.kind != "correct" and has_baseline:
            baseline, more = await fine_tune(
                _for_baseline(config), trainee, suite, assess, "correct", start
            )
            tested["sft_correct"] = await test("sft_correct", baseline) | _added(used, more)
            del baseline
        is_from_file = settings.path and settings.kind != "memory"
        kind = "file" if is_from_file else settings.kind
        start, more = await fine_tune(config, trainee, suite, assess, kind, start)
        used = _added(used, more)
    if test:
        tested["warm_start"] = await test("warm_start", start) | used
    return start, tested


def _for_baseline(config: ConfigDict) -> ConfigDict:
    """Returns the SFT baseline's config. The few demonstrations behind memory need more passes."""
    settings = config.warm_start
    if settings.kind != "memory" or settings.per_family is None:
        return config
    return overridden(config, {"warm_start.epochs": max(settings.epochs, _EPOCHS_ON_A_FEW)})


def _counts(shown: int, correct: int) -> dict[str, int]:
    return {"demonstrations": shown, "correct_demonstrations": correct}


def _added(before: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    """Returns the sum of two counts, or nothing after an older run that kept no count."""
    return {name: before.get(name, 0) + count for name, count in more.items() if before}


async def shared(
    folder: Workdir,
    config: ConfigDict,
    suite: Suite,
    given: Inputs,
    shapes: Weights,
    make: Callable[[], Awaitable[Start]],
) -> Start:
    """Returns the start that `make` makes, which runs with the same start share under `folder`."""
    later = _AFTER_WARM_START
    if references.is_plugin(config.method):  # It may read any field.
        later = ("system.",)
    elif not references.is_plugin(config.data.name):
        later += ("extra.",)
    deciding = {name: x for name, x in fields(config).items() if not name.startswith(later)}
    if config.warm_start.kind == "memory":
        deciding |= {name: config[name] for name in _MEMORY_FIELDS}
    plugins = {name: source for name, source in given.plugins.items() if name == config.method}
    judge = config.reward.judge.model if suite.verify else ""  # It then has no part in a test.
    models = {
        name: x for name, x in given.models.items() if name != judge or name == config.model.name
    }
    data = [replace(given, models=models, plugins=plugins).digests(), given.start]
    kept = Workdir(folder.path / digest([deciding, data, config.grpo.variant == "ppo"]))
    with contextlib.ExitStack() as held:
        if not kept.holds_run():
            try:
                held.enter_context(kept.locked())
            except Busy:  # Making it too is no slower than waiting for it.
                return await make()
        checkpoints = Checkpoints(kept.checkpoints)
        if at := checkpoints.latest():
            return checkpoints.restore(0, trainable=shapes)["trainable"], at.evaluations
        start, tested = await make()
        checkpoints.save(Progress(config.seed, evaluations=tested), trainable=start)
        return start, tested


async def fine_tune(
    config: ConfigDict,
    trainee: Trainee,
    suite: Suite,
    assess: Assess,
    kind: str,
    trainable: Weights,
) -> tuple[Weights, dict[str, int]]:
    """Returns `trainable` after SFT on the demonstrations of a kind that fit the context.

    It also returns how many there were, and how many of them were correct.
    """
    if not isinstance(trainee, LanguageTrainee):
        raise InputError(f"{config.method} trains no model. Set warm_start.demonstrations=0.")
    if kind == "file":
        fitting = await demonstrations.fitted(config, suite, trainee.model.chat)
        trainee.stop_acting()
        taught = imitate(config, trainee.learner, fitting, trainable, "SFT on your conversations")
        return taught, _counts(len(fitting), len(fitting))
    if kind == "remote":
        shown = await remote_demonstrations(config, suite, assess)
        used = _counts(len(shown), len(shown))
    elif kind == "memory":
        written, given = await guidance.written_by_memory(config, suite, assess)
        shown = [trajectory for _, trajectory in written]
        used = _counts(given, given) | {"written_by_memory": len(shown)}
    else:
        by_rule: DemonstrationKind = "correct" if kind == "correct" else "format"
        shown, used = await _written_by_rule(config, suite, assess, by_rule)
    if not (shown := [episode for episode in shown if episode.turns]):
        raise InputError("The model writes in no demonstration. Set warm_start.demonstrations=0.")
    with_tokens = [tokenized(trainee.model.chat, episode) for episode in shown]
    fitting = [episode for episode in with_tokens if fits(episode, config.model.context)]
    if not fitting:
        raise InputError(f"No demonstration fits model.context={config.model.context}.")
    if len(fitting) < len(shown):
        _log.warning("%d demonstrations are longer than the context.", len(shown) - len(fitting))
    trainee.stop_acting()
    name = f"SFT on {kind} demonstrations"
    return imitate(config, trainee.learner, fitting, trainable, name), used


async def _written_by_rule(
    config: ConfigDict, suite: Suite, assess: Assess, kind: DemonstrationKind
) -> tuple[list[Trajectory], dict[str, int]]:
    """Returns the suite's demonstrations, and their counts. The verifier says which are correct."""
    if suite.demonstrate is None:
        raise InputError(
            "No rule can demonstrate these tasks. Set warm_start.kind=remote, or"
            " warm_start.demonstrations=0."
        )
    seed = seeds.derive(config.seed, "warm start")
    tasks = guidance.shown_tasks(config, suite, kind)
    shown = [await suite.demonstrate(task, kind, seed + i) for i, task in enumerate(tasks)]
    if suite.verify is None:
        return shown, _counts(len(shown), len(shown) * (kind == "correct"))
    verdicts = [await assess(*pair) for pair in zip(tasks, shown, strict=True)]
    return shown, _counts(len(shown), sum(bool(x and x.success) for x in verdicts))


def fits(shown: Trajectory, context: int) -> bool:
    """Says whether every turn of a tokenized demonstration fits the context."""
    return all(len(m.tokens.prompt + m.tokens.ids) <= context for m in shown.turns if m.tokens)


def tokenized(chat: ChatFormat, shown: Trajectory) -> Trajectory:
    """Returns a demonstration with token ids and an advantage of 1, as the learner takes it."""
    conversations = tuple(map(chat.tokenize, shown.conversations))
    return replace(shown, conversations=conversations, advantage=1.0)


def imitate(
    config: ConfigDict,
    learner: Learner,
    shown: Sequence[Trajectory],
    trainable: Weights,
    name: str,
) -> Weights:
    """Returns `trainable` after SFT on tokenized demonstrations. `name` labels the progress bar."""
    settings = config.warm_start
    rng, size = random.Random(seeds.derive(config.seed, "warm start")), settings.batch_size
    epochs = [rng.sample(shown, len(shown)) for _ in range(settings.epochs)]
    batches = [epoch[i : i + size] for epoch in epochs for i in range(0, len(epoch), size)]

    schedule = optax.linear_schedule(settings.learning_rate, 0, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    learner = replace(
        learner, optimizer=optimizer, objective=SFT, updates_per_batch=1, minibatches=1
    )
    state = learner.init(trainable)
    with progress(name, len(batches)) as advance:
        for batch in batches:
            state, metrics = learn(learner, state, batch)
            advance(note=f"loss {metrics['loss']:.3f}")
            if metrics["skipped_updates"]:
                _log.warning("An SFT update was not finite, and was skipped.")
    return state.trainable
