"""What a run's config only names: its models, its tasks and its task file.

Each can change under one name, so a run records them in `inputs.json`. Whatever uses the run later
loads the recorded models, and compares the rest.
"""

import ast
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.memory.records import digest
from grpo_jax.models import hub, weights
from grpo_jax.recipes import unrecorded
from grpo_jax.recipes.config import overridden
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.records import from_data, reading, to_data
from grpo_jax.tasks.suite import Suite
from grpo_jax.tasks.trained_tasks import NO_TASKS, TrainedTasks
from grpo_jax.types import InputError, Task

# By a model's name: its commit on the Hub, or the digests of its folder's files.
Models = Mapping[str, str | dict[str, str]]

EXPORTED_TASKS = "trained_tasks.json"  # In an export, which may be another run's `model.name`.


@dataclass(frozen=True)
class Inputs:
    """The content of `inputs.json`."""

    models: Models = field(default_factory=dict)
    tasks: Mapping[str, str] = field(default_factory=dict)  # A digest of each split.
    task_files: Mapping[str, str] = field(default_factory=dict)  # Digests, by file name.
    start: str = ""  # Identifies the checkpoint that a branch began with.
    inherited: TrainedTasks = NO_TASKS  # What the weights were trained on before this run.
    trained: TrainedTasks = NO_TASKS  # Those, and this run's own.

    def write(self, run: Workdir) -> None:
        run.write("inputs", to_data(self))

    def digests(self) -> dict[str, str]:
        """Returns what a summary says of its inputs, for telling whether two runs compare."""
        parts = {"models": self.models, "task_file": self.task_files}
        return {name: digest(dict(part)) for name, part in parts.items()} | dict(self.tasks)

    def changes_from(self, before: "Inputs") -> list[str]:
        """Returns the differences in the task file and the tasks, in words."""
        changes = [f"{name} has changed" for name in _changed(before.task_files, self.task_files)]
        if splits := _changed(before.tasks, self.tasks):
            changes.append(f"the tasks have changed ({', '.join(splits)})")
        return changes


def recorded(run: Workdir) -> Inputs | None:
    """Returns the run's record. A run of format 1 has none."""
    if (stored := run.read("inputs")) is None:
        return None
    with reading(run.path / "inputs.json", stored | {"format_version": 1}, 1) as fields:
        return from_data(Inputs, fields)


def of_suite(config: ConfigDict, suite: Suite) -> Inputs:
    """Returns the digests of the suite's tasks and of its task file."""
    splits = {"train": suite.train, "validation": suite.validation, "test": suite.test}
    source = config.data.task_file if config.data.name == "own" else ""
    return Inputs(
        tasks={name: digest(list(map(_content, tasks))) for name, tasks in splits.items()},
        task_files=_code_digests(Path(source)) if source else {},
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
    elif trained.method == "grpo" and name != trained.model.name:
        raise InputError(f"{run.path} was trained with model.name={trained.model.name}.")
    run.require_same_shapes(config)
    judge = config.reward.judge.model
    if judge != name and isinstance(kept.get(judge), dict):
        del kept[judge]  # A new judge leaves the weights as valid as they were.
    return models_of(config, kept, run.path)


def config_for(run: Workdir, config: ConfigDict) -> ConfigDict:
    """Returns `config`, pinned to the base that the run's weights were trained on."""
    return pinned(config, models_for(run, config))


def trained_tasks(run: Workdir | None, config: ConfigDict, depth: int = 0) -> TrainedTasks:
    """Returns all that the run's weights were trained on, or without a run, `config`'s model."""
    if run is None:
        return _exported_tasks(config)
    if record := recorded(run):
        return record.trained
    inherited = inherited_by_unrecorded(run, config, depth)
    own = unrecorded.trained_tasks(run, config, knows_start=inherited is not None)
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
    if config.method == "memento":
        roles = {role: config.memento[role] for role in ("planner", "executor")}
        settings = [f"memento.{r}.model" for r, x in roles.items() if x.model and not x.base_url]
        settings += [] if roles["planner"].model else ["model.name"]
    else:
        settings = ["model.name"]
    if config.reward.weights.ruler and not config.reward.judge.base_url:
        settings.append("reward.judge.model")
    return [setting for setting in settings if not config[setting].startswith(weights.RANDOM)]


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def _content(task: Task) -> str:
    return json.dumps([task.prompt, dict(task.context), _plain(task.reference)], sort_keys=True)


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


def _code_digests(task_file: Path) -> dict[str, str]:
    """Returns a digest of the task file, and of each neighbour that it imports at any depth."""
    root, waiting, digests = task_file.parent, [task_file], dict[str, str]()
    while waiting:
        file = waiting.pop()
        if (name := file.relative_to(root).as_posix()) not in digests and file.is_file():
            code = file.read_bytes()
            digests[name] = hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()
            for module in _imports(code, file.relative_to(root).parent.parts):
                path = root.joinpath(*module)
                waiting += [path.with_suffix(".py"), path / "__init__.py"]
    return digests


def _imports(code: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yields each module that `code` may import, with the packages above it, as a path's parts."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:  # Python will say so, if the file is ever imported.
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            above: list[str] = []
            if isinstance(node, ast.ImportFrom):
                above += package[: len(package) - node.level + 1] if node.level else ()
                above += node.module.split(".") if node.module else ()
            for alias in node.names:
                parts = (*above, *alias.name.split("."))
                yield from (parts[:length] for length in range(1, len(parts) + 1))
