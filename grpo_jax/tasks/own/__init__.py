"""The user's own prompts, tools and rewards as a suite."""

import functools
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import registry
from grpo_jax.data.records import read_records, split_name
from grpo_jax.data.splits import split_tasks
from grpo_jax.examples import stockroom
from grpo_jax.references import load_module
from grpo_jax.runs.config import require_unmasked
from grpo_jax.tasks.own import scoring
from grpo_jax.tasks.own.environment import OwnAgent, OwnEnvironment, read_module
from grpo_jax.tasks.suite import Suite, data_path, split_sizes
from grpo_jax.types import InputError, Task, Verifier

# MERGED: The user's own prompts, tools and rewards as a suite.

_log = logging.getLogger(__name__)


def own_suite(
    file: Path, environment: OwnEnvironment, sizes: Mapping[str, int], seed: int
) -> Suite:
    tasks, given = _read_tasks(file, environment.module.rewards)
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


def _read_tasks(
    file: Path, rewards: Sequence[scoring.Reward] = ()
) -> tuple[list[Task], dict[str, str]]:
    """Returns the tasks, and the split of each one whose row names it."""
    tasks, given, blank = [], {}, []
    for number, (place, row) in enumerate(read_records(file, ["prompt"]), 1):
        prompt, reference, split = (
            row.pop(name, None) for name in ("prompt", "reference", "split")
        )
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError(f"{place}: the field prompt must hold text.")
        context = {name: json.dumps(value) for name, value in row.items()}
        if _is_blank(reference):
            reference = None
            blank.append(place)
        tasks.append(Task(f"row/{number}", prompt, context, reference=reference))
        if named := split_name(place, split):
            given[tasks[-1].id] = named
    if not tasks:
        raise InputError(f"There are no prompts in {file}.")
    if 0 < len(blank) < len(tasks):
        _report_blank_references(blank, len(tasks), rewards)
    return tasks, given


def _is_blank(reference: Any) -> bool:
    if isinstance(reference, list):
        return all(map(_is_blank, reference))
    if isinstance(reference, float):
        return math.isnan(reference)  # What pandas makes of an empty cell.
    return reference is None or (isinstance(reference, str) and not reference.strip())


def _report_blank_references(
    places: Sequence[str], total: int, rewards: Sequence[scoring.Reward]
) -> None:
    """Refuses them where references are what scores. A user's reward may expect some blanks."""
    problem = f"{places[0]}: the reference is blank (in {len(places)} of {total} rows)."
    if not rewards:
        raise InputError(
            f"{problem} Fill it in or remove the row. To have a judge score every prompt instead, "
            "remove the field reference from all."
        )
    if any(scoring.asks_for(reward, "reference") for reward in rewards):
        _log.warning("%s Your rewards get None for it.", problem)


def _verifier(environment: OwnEnvironment, tasks: Sequence[Task]) -> Verifier | None:
    if rewards := environment.module.rewards:
        return functools.partial(scoring.verify, scoring.by_name(rewards))
    if all(task.reference is not None for task in tasks):
        return scoring.verify_by_reference
    _log.info("There are no references and no rewards, so a judge scores every prompt.")
    return None


# MERGED: The user's own prompts, with tools from a Python file, an MCP server or both.

_SAMPLE = "prompts.jsonl"


def build(config: ConfigDict) -> Suite:
    require_unmasked(config, "data.mcp")
    data, server = config.data, None
    source = data.task_file or (stockroom.__name__ if data.sample and not data.path else "")
    module = read_module(source, vars(load_module(source)) if source else {})
    with data_path(config, "a file of prompts", _write_sample) as path:
        if data.mcp:
            from grpo_jax.tools.mcp_client import McpServer  # The SDK takes a second to import.

            others = [config[name] for name in registry.listed("mcp_fields")]
            server = McpServer(data.mcp, others=others)
        environment = OwnEnvironment(module, server, data.tool_seconds, data.result_chars)
        file = Path(path) if data.path else Path(path) / _SAMPLE
        return own_suite(file, environment, split_sizes(config), data.seed)


def _write_sample(folder: Path, seed: int) -> None:
    (folder / _SAMPLE).write_text("\n".join(stockroom.prompts()))
