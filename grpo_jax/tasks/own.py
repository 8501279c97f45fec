"""The user's own prompts, tools and rewards as a suite."""

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from grpo_jax.tasks import own_verifier
from grpo_jax.tasks.own_environment import OwnAgent, OwnEnvironment
from grpo_jax.tasks.record_files import read_records, split_name
from grpo_jax.tasks.splits import split_tasks
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import InputError, Task, Verifier

_log = logging.getLogger(__name__)


def own_suite(
    file: Path, environment: OwnEnvironment, sizes: Mapping[str, int], seed: int
) -> Suite:
    tasks, given = _read_tasks(file)
    splits = split_tasks(
        tasks, lambda task: [tuple(task.prompt.casefold().split())], given, sizes, seed
    )
    return Suite(
        environment,
        splits.train,
        splits.validation,
        splits.test,
        verify=_verifier(environment, tasks),
        demonstrate=None,
        stream=splits.stream,
        agent=OwnAgent,
        rubric=environment.module.rubric,
    )


def _read_tasks(file: Path) -> tuple[list[Task], dict[str, str]]:
    """And the split of each task whose row names one."""
    tasks, given = [], {}
    for number, (place, row) in enumerate(read_records(file, ["prompt"]), 1):
        prompt, reference, split = (
            row.pop(name, None) for name in ("prompt", "reference", "split")
        )
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError(f"{place}: the field prompt must hold text.")
        context = {name: json.dumps(value) for name, value in row.items()}
        reference = None if reference in ("", []) else reference
        tasks.append(Task(f"row/{number}", prompt, context, reference=reference))
        if named := split_name(place, split):
            given[tasks[-1].id] = named
    if not tasks:
        raise InputError(f"There are no prompts in {file}.")
    return tasks, given


def _verifier(environment: OwnEnvironment, tasks: Sequence[Task]) -> Verifier | None:
    lacking = sum(task.reference is None for task in tasks)
    if rewards := environment.module.rewards or [own_verifier.matches_reference] * (not lacking):
        return functools.partial(own_verifier.verify, rewards)
    _log.info("%d of %d prompts have no reference, so a judge scores all.", lacking, len(tasks))
    return None
