"""Records and checks what a config only names: its models, tasks, task file and plug-ins.

Each can change under one name, so a run records them in `inputs.json`. Whatever uses the run later
loads the recorded models, and compares the rest.

A run of format 1 has no such record. Its training tasks are read from its trajectories, and its
tasks and scoring are compared with those and with its checkpoint. It uses the model that its config
names today, which is recorded once the run trains again.
"""

import dataclasses
import itertools
import json
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import methods, references, registry
from grpo_jax.data.splits import NO_TASKS, TrainedTasks
from grpo_jax.memory.records import digest
from grpo_jax.models import hub, weights
from grpo_jax.records import from_data, reading, to_data
from grpo_jax.reporting.trajectories import load_groups
from grpo_jax.runs.config import CHECKPOINTS, overridden
from grpo_jax.runs.workdir import Workdir, listing
from grpo_jax.source_digests import SourceRecord, code_digests
from grpo_jax.tasks.suite import Suite, build_suite
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.training.evaluation import tasks_digest
from grpo_jax.types import Group, InputError, Task

# By a model's name: its commit on the Hub, or the digests of its folder's files.
Models = Mapping[str, str | dict[str, str]]

EXPORTED_TASKS = "trained_tasks.json"  # In an export, which may be another run's `model.name`.
_HELD_OUT = ("test_", "validation")  # How the names of held-out trajectory files start.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """Holds the content of `inputs.json`."""

    models: Models = field(default_factory=dict)
    tasks: Mapping[str, str] = field(default_factory=dict)  # A digest of each split.
    task_files: Mapping[str, str] = field(default_factory=dict)  # Digests, by file name.
    # The code of each plug-in, by its reference or its object's name.
    plugins: Mapping[str, SourceRecord] = field(default_factory=dict)
    demonstrations: Mapping[str, str] = field(default_factory=dict)  # `warm_start.path`'s digest.
    start: str = ""  # Identifies the checkpoint that a branch began with.
    inherited: TrainedTasks = NO_TASKS  # What the weights were trained on before this run.
    trained: TrainedTasks = NO_TASKS  # Those, and this run's own.

    def write(self, run: Workdir) -> None:
        """Writes the run's `inputs.json`."""
        run.write("inputs", to_data(self))

    def digests(self) -> dict[str, str]:
        """Returns what a summary says of its inputs, for telling whether two runs compare."""
        parts: dict[str, Mapping[str, Any]] = {"models": self.models, "task_file": self.task_files}
        if self.plugins:
            parts["plugins"] = {name: source.digest for name, source in self.plugins.items()}
        if self.demonstrations:
            parts["demonstrations"] = self.demonstrations
        return {name: digest(dict(part)) for name, part in parts.items()} | dict(self.tasks)

    def changes_from(self, before: "Inputs") -> list[str]:
        """Returns the differences in the task file, the tasks and any shared plug-in, in words."""
        edited = [
            x for x, source in self.plugins.items() if before.plugins.get(x, source) != source
        ]
        names = [*_changed(before.task_files, self.task_files), *(Path(x).name for x in edited)]
        # Once it has been learnt, the file of demonstrations need not be there.
        names += [
            x
            for x in _changed(before.demonstrations, self.demonstrations)
            if x in self.demonstrations
        ]
        changes = [f"{name} has changed" for name in dict.fromkeys(names)]
        if splits := _changed(before.tasks, self.tasks):
            changes.append(f"the tasks have changed ({', '.join(splits)})")
        return changes


def recorded(run: Workdir) -> Inputs | None:
    """Returns the run's record. A run of format 1 has none."""
    if (stored := run.read("inputs")) is None:
        return None
    with reading(run.path / "inputs.json", stored | {"format_version": 1}, 1) as fields:
        return from_data(Inputs, fields)


def progress_at(run: Workdir, checkpoint: str | int) -> Progress:
    """Returns the progress at a run's "best" or "latest" checkpoint, or at a step that it kept."""
    checkpoints = Checkpoints(run.checkpoints)
    at = checkpoints.latest()
    assert at, "`run.config()` refuses a folder without a checkpoint."
    if checkpoint in ("best", "latest"):
        return checkpoints.progress(at.best_step) if checkpoint == "best" else at
    if not str(checkpoint).isdecimal():
        raise InputError(f"The checkpoint is {CHECKPOINTS}, not {checkpoint!r}.")
    if int(checkpoint) not in checkpoints.steps():
        kept = ", ".join(map(str, checkpoints.steps()))
        raise InputError(f"{run.path} has no checkpoint of step {checkpoint}, only of {kept}.")
    return checkpoints.progress(int(checkpoint))


def of_suite(config: ConfigDict, suite: Suite) -> Inputs:
    """Returns the digests of the suite's tasks, of its task file and of the config's plug-ins."""
    splits = {"train": suite.train, "validation": suite.validation, "test": suite.test}
    source = config.data.task_file if config.data.name == "own" else ""
    task_files = code_digests(Path(source)) if source else {}
    named = [config[name] for name in references.SIGNATURES if name != "grpo.stages"]
    plugins = {
        str(text): references.source_of(text)
        for text in filter(references.is_plugin, [*named, *config.grpo.stages])
    }
    if data := plugins.get(config.data.name):  # Like a task file, it decides the scoring.
        task_files[Path(config.data.name).name] = data.digest
    return Inputs(
        tasks={name: digest(list(map(_content, tasks))) for name, tasks in splits.items()},
        task_files=task_files,
        plugins=plugins,
    )


def models_of(config: ConfigDict, kept: Models, owner: object) -> Models:
    """Returns the version of each model that `config` loads here.

    A Hub model that `kept` names keeps that revision. A folder that it names must be unchanged.
    `owner` is the run that recorded `kept`, for the error.
    """
    versions: dict[str, str | dict[str, str]] = {}
    for name in (config[setting] for setting in _model_settings(config)):
        before, is_folder = kept.get(name), Path(name).expanduser().is_dir()
        if isinstance(before, dict) and not is_folder:
            raise InputError(
                f"{owner} was made with the model in the folder {name}, which is not here. Put it "
                "back or, if that path is relative, change to the directory that holds it."
            )
        is_kept = isinstance(before, str) and not is_folder
        versions[name] = now = before if before and is_kept else hub.model_version(name)
        if before is not None and now != before:
            files = "a folder now has that name"
            if isinstance(before, dict) and isinstance(now, dict):
                files = ", ".join(_changed(before, now))
            raise InputError(
                f"The model {name} has changed since {owner} was made with it ({files}). "
                "Restore it, or train anew in another workdir."
            )
    return versions


def pinned(config: ConfigDict, models: Models) -> ConfigDict:
    """Returns the config to load models by, in which each Hub name carries its revision."""
    revisions = {
        setting: hub.at_revision(config[setting], version)
        for setting in _model_settings(config)
        if isinstance(version := models.get(config[setting]), str)
    }
    return overridden(config, revisions)


def models_for(run: Workdir, config: ConfigDict) -> Models:
    """Returns the models with which to load the run's weights. Refuses any other base."""
    trained, kept = run.config(), dict((recorded(run) or Inputs()).models)
    name, version = config.model.name, kept.get(trained.model.name)
    if isinstance(version, str) and name == hub.at_revision(trained.model.name, version):
        kept[name] = version
    elif isinstance(version, dict) and Path(name).expanduser().is_dir():
        kept[name] = version  # The folder may have been moved.
    elif registry.method_of(trained).trains_model and name != trained.model.name:
        raise InputError(f"{run.path} was trained with model.name={trained.model.name}.")
    run.require_same_shapes(config)
    judge = config.reward.judge.model
    if judge != name and isinstance(kept.get(judge), dict):
        del kept[judge]  # A new judge leaves the weights as valid as they were.
    return models_of(config, kept, run.path)


def config_for(run: Workdir | None, config: ConfigDict) -> ConfigDict:
    """Returns `config`, pinned to the base that the run's weights were trained on, if any."""
    return pinned(config, models_for(run, config)) if run else config


def trained_tasks(run: Workdir | None, config: ConfigDict, depth: int = 0) -> TrainedTasks:
    """Returns all that the run's weights were trained on, or without a run, `config`'s model."""
    if run is None:
        return _exported_tasks(config)
    if record := recorded(run):
        return record.trained
    inherited = inherited_by_unrecorded(run, config, depth)
    own = _unrecorded_tasks(run, config, knows_start=inherited is not None)
    return own | (inherited or NO_TASKS)


def inherited_by_unrecorded(
    run: Workdir, config: ConfigDict, depth: int = 0
) -> TrainedTasks | None:
    """Returns what a run of format 1 took over from its parent, or None if that is gone."""
    if not (source := run.config().warm_start.run):
        return _exported_tasks(config)
    parent = Workdir(source)
    is_loop = depth > 100  # A branch was moved to where its parent had been.
    return None if is_loop or not parent.holds_run() else trained_tasks(parent, config, depth + 1)


def export_tasks(trained: TrainedTasks, folder: Path) -> None:
    """Writes the tasks that some weights were trained on into the folder of their export."""
    (folder / EXPORTED_TASKS).write_text(json.dumps({"format_version": 1} | to_data(trained)))


def _exported_tasks(config: ConfigDict) -> TrainedTasks:
    if "model.name" not in _model_settings(config):
        return NO_TASKS
    if not (file := hub.model_folder(config.model.name, weights=False) / EXPORTED_TASKS).exists():
        return NO_TASKS
    with reading(file, file.read_bytes(), 1) as fields:
        return from_data(TrainedTasks, fields)


def _model_settings(config: ConfigDict) -> list[str]:
    """Returns the fields that name a model which is loaded here and has files."""
    settings = list(registry.method_of(config).model_fields(config))
    if config.reward.weights.ruler and not config.reward.judge.base_url:
        settings.append("reward.judge.model")
    return [setting for setting in settings if not config[setting].startswith(weights.RANDOM)]


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def _content(task: Task) -> str:
    content = [task.prompt, dict(task.context), _plain(task.reference)]
    return json.dumps([*content, *map(to_data, task.messages)], sort_keys=True)


def _plain(value: Any) -> Any:
    """Returns a reference as JSON data that is the same in every process."""
    if dataclasses.is_dataclass(value):
        return [_plain(getattr(value, part.name)) for part in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str | int | float | None):
        return value
    return None if callable(value) else str(value)


def _unrecorded_tasks(run: Workdir, config: ConfigDict, knows_start: bool) -> TrainedTasks:
    """Returns the tasks that the run trained on, erring towards too many.

    Its steps' trajectories name most. A warm start left none, so its tasks come from the run's
    data, if that is unchanged. Failing that, only the tasks that the run held out are safe. The
    same holds without `knows_start`: for a branch whose parent is gone.
    """
    at = progress_at(run, "latest")
    stored = run.config({"system.cache_dir": config.system.cache_dir})
    steps = list(_groups(run, "step_"))
    trained = TrainedTasks.of(task for group in steps for task in group.tasks)
    # A version that `distill` saved has no evaluations, and made no warm start.
    demonstrated = at.evaluations and stored.warm_start.demonstrations and not stored.warm_start.run
    was_shown = demonstrated or registry.method_of(stored).shows_examples(stored)
    if knows_start and not was_shown and len(steps) >= at.tasks_drawn:
        return trained
    if suite := _original_suite(stored, at):
        trained |= TrainedTasks.of(suite.train)
        if knows_start:
            return trained
        return trained | TrainedTasks.all_but([*suite.validation, *suite.test])
    _log.warning(
        "%s left no full list of its training tasks, and its data has changed or gone. Of that "
        "data, only the tasks in its stored tests count as held out.",
        run.path,
    )
    return trained | TrainedTasks.all_but(t for g in _groups(run, *_HELD_OUT) for t in g.tasks)


def changes(run: Workdir, suite: Suite, check_scores: bool) -> list[str]:
    """Returns, in words, how `suite` differs from what the run's checkpoint and trajectories show.

    With `check_scores`, the stored answers are scored again, and must get the scores they got.
    """
    if not _has_same_test(progress_at(run, "latest"), run.config(), suite):
        return ["the test tasks have changed, or hold some that the run's start was trained on"]
    tasks = {task.id: task for task in (*suite.train, *suite.validation, *suite.test)}
    for group in _groups(run, "step_", *_HELD_OUT):
        for index, old in enumerate(group.tasks):
            new = tasks.get(old.id)
            if not new or (new.prompt, new.context) != (old.prompt, old.context):
                return [f"the task {old.id} has changed"]
            if old.reference != (None if new.reference is None else str(new.reference)):
                return [f"the reference of {old.id} has changed"]
            episodes = [chain[index] for chain in group.chains] if check_scores else []
            # The rule for episodes that were cut off has changed, so they say nothing of the file.
            for episode in (e for e in episodes if e.status == "answered" and suite.verify):
                assert suite.verify
                now, then = suite.verify(new, episode), episode.rewards
                reward = math.nan if now.reward is None else now.reward
                if now.success != then.get("success", now.success) or not math.isclose(
                    reward, then.get("verifier", reward)
                ):
                    return [f"a stored answer to {old.id} now gets another score"]
    return []


def _original_suite(stored: ConfigDict, at: Progress) -> Suite | None:
    """Returns the run's suite, if its data is still there and still gives the run's test."""
    try:
        # The tasks do not depend on the servers, which may have gone.
        suite = build_suite(overridden(stored, {"data.mcp": "", "data.search_url": ""}))
    except InputError:
        return None
    return suite if _has_same_test(at, stored, suite) else None


def _has_same_test(at: Progress, config: ConfigDict, suite: Suite) -> bool:
    before = at.evaluations.get("warm_start", {}).get("tasks")
    chains = methods.configured_chains(config, suite)(suite.test)
    return before in (None, tasks_digest(itertools.chain(*chains)))


def _groups(run: Workdir, *prefixes: str) -> Iterator[Group]:
    for file in listing(run.path / "trajectories"):
        if file.name.startswith(prefixes) and file.suffix == ".jsonl":
            yield from load_groups(file)
