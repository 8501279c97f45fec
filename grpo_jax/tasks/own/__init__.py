"""The user's own prompts, tools and rewards as a suite.

Prompts come from a file (`data.records`) or a prepared TFDS data set (`data.tfds`). A row has
`prompt`, and perhaps `reference` and `split`. Its other fields reach the user's code as `row`, and
never the model. `data.columns` renames columns to those: `reference=answers.text` takes a nested
field, and `prompt=context+question` joins several with a blank line between.

`environment` runs the task file's tools and an MCP server's, and `scoring` has the rewards.
"""

import functools
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import registry
from grpo_jax.data import tfds
from grpo_jax.data.records import Placed, field_names, read_records, split_name
from grpo_jax.data.splits import split_tasks
from grpo_jax.examples import stockroom
from grpo_jax.tasks.own import scoring
from grpo_jax.tasks.own.environment import OwnAgent, OwnEnvironment, OwnModule, load_task_file
from grpo_jax.tasks.suite import Suite, data_path, split_sizes
from grpo_jax.text import require_unmasked
from grpo_jax.types import Agent, InputError, LanguageModel, Task, Verifier

_SAMPLE = "prompts.jsonl"

_log = logging.getLogger(__name__)


def build(config: ConfigDict) -> Suite:
    """Returns the prompts at `data.path`, with the tools of `data.task_file` and `data.mcp`."""
    require_unmasked(config, "data.mcp")
    data, server = config.data, None
    source = data.task_file or (stockroom.__name__ if data.sample and not data.path else "")
    module = load_task_file(source)
    agent = _agent(config, module)
    with data_path(config, "a file of prompts, or a TFDS data set", _write_sample) as path:
        if data.mcp:
            from grpo_jax.tools.mcp_client import McpServer  # The SDK takes a second to import.

            others = [config[name] for name in registry.listed("mcp_fields")]
            server = McpServer(data.mcp, others=others)
        environment = OwnEnvironment(module, server, data.tool_seconds, data.result_chars)
        tasks, given = _read_tasks(path if data.path else f"{path}/{_SAMPLE}", data, module.rewards)
    splits = split_tasks(
        tasks, lambda t: [tuple(t.prompt.casefold().split())], given, split_sizes(config), data.seed
    )
    return Suite(
        environment=environment,
        verify=_verifier(module.rewards, tasks),
        demonstrate=None,
        agent=agent,
        rubric=module.rubric,
        **vars(splits),
    )


def _agent(config: ConfigDict, module: OwnModule) -> Callable[[LanguageModel, int], Agent]:
    """Returns the task file's own agent, or else the tool loop."""
    if module.agent is None:
        return OwnAgent
    if config.data.mcp:
        raise InputError(
            "Your agent brings its own tools. Unset data.mcp, and connect it yourself."
        )
    from grpo_jax.tasks.own.agent import build_agent  # The server takes a second to import.

    return build_agent(config, module.agent, module.user is not None)


def _read_tasks(
    path: str, data: ConfigDict, rewards: Sequence[scoring.Reward]
) -> tuple[list[Task], dict[str, str]]:
    """Returns the tasks, and the split of each one whose row names it."""
    tasks, given, blank = [], {}, []
    for number, (place, row) in enumerate(_read_rows(path, data), 1):
        prompt, reference, split = (
            row.pop(name, None) for name in ("prompt", "reference", "split")
        )
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError(f"{place}: the field prompt must hold text.")
        context = {name: json.dumps(value) for name, value in row.items()}
        if _is_blank(reference):
            reference = None
            blank.append(place)
        family = _as_text(row.get("family")).strip()
        tasks.append(Task(f"row/{number}", prompt, context, family, reference))
        if named := split_name(place, split):
            given[tasks[-1].id] = named
    if not tasks:
        raise InputError(f"There are no prompts in {path}.")
    if 0 < len(blank) < len(tasks):
        _report_blank_references(blank, len(tasks), rewards)
    return tasks, given


def _read_rows(path: str, data: ConfigDict) -> Iterable[Placed]:
    """Returns the rows of a file or a TFDS data set, with `data.columns` applied."""
    columns = {
        field: [".".join(field_names(source.split("."), {})) for source in sources.split("+")]
        for field, sources in _pairs("data.columns", data.columns).items()
    }
    if not tfds.is_dataset(path):
        if data.splits:
            raise InputError("data.splits is for TFDS data sets. Give a file a column `split`.")
        header = [source.partition(".")[0] for source in columns.get("prompt", ["prompt"])]
        rows = read_records(Path(path), header)
        return ((place, _map_columns(place, row, columns)) for place, row in rows)
    rows = tfds.read_dataset(path, _pairs("data.splits", data.splits))
    mapped = [(place, _map_columns(place, row, columns)) for place, row in rows]
    if mapped and "prompt" not in mapped[0][1]:
        raise InputError(
            f"{path} has no column prompt, only {', '.join(mapped[0][1])}. Say which to use, as in "
            "--config.data.columns=prompt=question,reference=answer."
        )
    # Published tests often come without their answers.
    answered = {row["split"] for _, row in mapped if not _is_blank(row.get("reference"))}
    if "train" in answered and (blank := {row["split"] for _, row in mapped} - answered):
        _log.warning("%s: left out %s, which has no references.", path, " and ".join(sorted(blank)))
        return [(place, row) for place, row in mapped if row["split"] in answered]
    return mapped


def _pairs(setting: str, text: str) -> dict[str, str]:
    """Returns the names and values of a setting that is written NAME=VALUE,NAME=VALUE."""
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    parsed = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if len(parsed) < len(pairs) or not all([*parsed, *parsed.values()]):
        raise InputError(
            f"{setting} is {text!r}. Write NAME=VALUE with commas between, and each name once."
        )
    return parsed


def _map_columns(
    place: str, row: dict[str, Any], columns: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """Returns `row` with each of `columns` made from its sources, which are removed.

    A reference's source must not stay behind, since the rest of the row becomes the task's context.
    """
    found = {s: _locate(place, row, s) for sources in columns.values() for s in sources}
    values = {source: holder[key] for source, (holder, key) in found.items()}
    for holder, key in found.values():
        holder.pop(key, None)
    for field, sources in columns.items():
        parts = [values[source] for source in sources]
        row[field] = parts[0] if len(parts) == 1 else _as_text(parts, "\n\n")
    return row


def _locate(place: str, row: dict[str, Any], source: str) -> tuple[dict[str, Any], str]:
    """Returns the dict in `row` that holds a column such as `answers.text`, and its key there."""
    holder, rest = row, source
    while isinstance(holder, dict):
        keys = dict(zip(field_names(holder, {}), holder, strict=True))
        if rest in keys:
            return holder, keys[rest]
        first, _, rest = rest.partition(".")
        if first not in keys:
            raise InputError(
                f"{place}: data.columns names {source}, but there is only {', '.join(keys)}."
            )
        holder = holder[keys[first]]
    raise InputError(f"{place}: data.columns names {source}, but {first} has no fields.")


def _as_text(value: Any, separator: str = "\n") -> str:
    if isinstance(value, list):
        return separator.join(filter(None, map(_as_text, value)))
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _is_blank(reference: Any) -> bool:
    if isinstance(reference, list):
        return all(map(_is_blank, reference))
    if isinstance(reference, float):
        return math.isnan(reference)  # What pandas makes of an empty cell.
    return reference is None or (isinstance(reference, str) and not reference.strip())


def _report_blank_references(
    places: Sequence[str], total: int, rewards: Sequence[scoring.Reward]
) -> None:
    """Refuses blank references if references are the score, and warns if a reward reads them."""
    problem = f"{places[0]}: the reference is blank (in {len(places)} of {total} rows)."
    if not rewards:
        raise InputError(
            f"{problem} Fill it in or remove the row. To have a judge score every prompt instead, "
            "remove the field reference from all."
        )
    if any(scoring.asks_for(reward, "reference") for reward in rewards):
        _log.warning("%s Your rewards get None for it.", problem)


def _verifier(rewards: Sequence[scoring.Reward], tasks: Sequence[Task]) -> Verifier | None:
    if rewards:
        return functools.partial(scoring.verify, scoring.by_name(rewards))
    if all(task.reference is not None for task in tasks):
        return scoring.verify_by_reference
    _log.info("There are no references and no rewards, so a judge scores every prompt.")
    return None


def _write_sample(folder: Path, seed: int) -> None:
    (folder / _SAMPLE).write_text("\n".join(stockroom.prompts()))
