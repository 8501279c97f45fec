"""Data sets that are published as files named for their split: train, dev and test."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from grpo_jax.tasks.splits import Splits, split_tasks
from grpo_jax.types import InputError, Task


def answered_files(path: str, what: str) -> list[Path]:
    """The file that `path` is, or the JSON files that it holds. Test files have no answers."""
    source = Path(path).expanduser()
    if path and source.is_file():
        return [source]
    held = sorted(source.glob("[!.]*")) if path else []
    files = [file for file in held if file.suffix.lower() in (".json", ".jsonl")]
    if files := [file for file in files if not _is_named(file.name, "test")]:
        return files
    raise InputError(f"There is no {what} at {path!r}. Give a JSON file, or a folder of them.")


def split_by_file(
    placed: Sequence[tuple[Task, str]], sizes: Mapping[str, int], seed: int
) -> Splits:
    """Each task comes with its file's name. Beside a training file, the dev file is the test."""
    tasks = {task.id: task for task, _ in placed}
    tested = {task.id: "test" for task, file in placed if _is_named(file, "dev", "validation")}
    given = tested if len(tested) < len(tasks) else {}
    return split_tasks(list(tasks.values()), lambda task: [task.prompt], given, sizes, seed)


def _is_named(file: str, *splits: str) -> bool:
    return not set(splits).isdisjoint(re.findall("[a-z]+", file.lower()))
