"""Reads the user's prompts as tasks, and says which of them must share a split.

They come from a file (`data.records`), or from a data set of Hugging Face's or TFDS's. A row has
`prompt` or `messages`, and perhaps `reference` and `split`. Its other fields reach the user's code
as `row`, and never the model. `data.columns` renames columns to those: `reference=answers.text`
takes a nested field, and `prompt=context+question` joins several with a blank line between.
"""

import ast
import collections
import contextlib
import copy
import functools
import json
import logging
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_jax.clients.openai_wire import read_message
from grpo_jax.data import datasets
from grpo_jax.data.messages import read_messages
from grpo_jax.data.records import Placed, field_names, read_records, split_name
from grpo_jax.data.splits import text_of
from grpo_jax.memory.records import digest
from grpo_jax.types import InputError, Message, Task

# The start of a list of messages, as a CSV cell holds it.
_MESSAGES_AS_TEXT = re.compile(r"""(?s)\s*\[\s*\{\s*(?=["'](role|content)["']).*?["']role["']""")
# An opening that more rows than this have in common, such as "Hi", says nothing of their task.
_COMMON_SHARE, _MIN_COMMON_ROWS = 0.25, 8
_HOW_TO_NAME = "Say which to use, as in --config.data.columns=prompt=question,reference=answer."

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """Holds one row of the user's data.

    Attributes:
      place: "FILE, line N", for messages to the user.
      split: the one that the row names, or "".
      columns: all of its fields as they were read, beside those that `data.columns` made.
    """

    place: str
    task: Task
    split: str
    columns: Mapping[str, Any]


def read_rows(path: str, columns: str = "", splits: str = "") -> list[Row]:
    """Returns the rows at `path`. `columns` and `splits` are the settings of those names."""
    sources = {
        field: [".".join(field_names(source.split("."), {})) for source in joined.split("+")]
        for field, joined in _pairs("data.columns", columns).items()
    }
    placed = _records(path, sources, _pairs("data.splits", splits))
    mapped = [(place, _map_columns(place, row, sources), row) for place, row in placed]
    if datasets.is_dataset(path) and mapped:
        if mapped[0][1].keys().isdisjoint(["prompt", "messages"]):
            only = ", ".join(mapped[0][1])
            raise InputError(f"{path} has no column prompt, only {only}. {_HOW_TO_NAME}")
        # Published tests often come without their answers.
        answered = {row["split"] for _, row, _ in mapped if _reference(row) is not None}
        if "train" in answered and (blank := {row["split"] for _, row, _ in mapped} - answered):
            names = " and ".join(sorted(map(str, blank)))
            _log.warning("%s: left out %s, which has no references.", path, names)
            mapped = [found for found in mapped if found[1]["split"] in answered]
    if not mapped:
        raise InputError(f"There are no prompts in {path}.")
    rows = [_row(f"row/{number}", *found) for number, found in enumerate(mapped, 1)]
    unread = (row for row in rows if row.task.calls_needed is None)
    if place := next((r.place for r in unread if not _is_blank(r.columns.get("calls_needed"))), ""):
        _log.warning("%s: calls_needed is not a whole number, so it is not read.", place)
    return rows


def ties_of(tasks: Sequence[Task], has_user: bool) -> dict[str, list[Hashable]]:
    """Returns, by each task's id, what ties it to the tasks that must be in its split.

    Prompts are tied if they have the same words. Conversations are tied if they have the same
    words, whatever their system messages, or if one goes on from the other. A very common opening
    ties only those rows that have their system messages in common too, and where a `user` plays
    the rest of the conversation, their other fields.
    """
    if not (has_user or any(task.messages for task in tasks)):
        return {task.id: [tuple(task.prompt.casefold().split())] for task in tasks}
    openings = {}
    for task in tasks:
        said = task.messages or (Message("user", task.prompt),)
        spoken = [message for message in said if message.role != "system"]
        openings[task.id] = _openings(said), _openings(spoken)
    whole = {keys[-1] for both in openings.values() for keys in both}
    shared = {id: whole.intersection([*a, *b]) for id, (a, b) in openings.items()}
    counts = collections.Counter(key for keys in shared.values() for key in keys)
    limit = max(_COMMON_SHARE * len(tasks), _MIN_COMMON_ROWS)
    return {
        task.id: [
            digest([openings[task.id][0][-1], dict(task.context) if has_user else {}]),
            *sorted(key for key in shared[task.id] if counts[key] <= limit),
        ]
        for task in tasks
    }


def _openings(messages: Sequence[Message]) -> list[str]:
    """Returns a digest of each start of a conversation, from the shortest to the whole."""
    keys = [""]
    for message in messages:
        keys.append(digest([keys[-1], message.role, text_of(message).casefold().split()]))
    return keys[1:]


def _records(
    path: str, sources: Mapping[str, Sequence[str]], splits: Mapping[str, str]
) -> Iterable[Placed]:
    if asked := sources.get("prompt") or sources.get("messages"):
        header = [source.partition(".")[0] for source in asked]
        read_file = functools.partial(read_records, columns=header)
    else:  # The alias lets either name mark a table's header.
        alias = {"messages": "prompt"}
        read_file = functools.partial(read_records, columns=["prompt"], aliases=alias)
    if datasets.is_dataset(path):
        return datasets.read_dataset(path, splits, read_file)
    if not Path(path).exists() and not Path(path).suffix:
        raise InputError(f"There is no {path}. For a data set on the Hub, write hf:OWNER/NAME.")
    if splits:
        raise InputError("data.splits is for data sets. Give a file a column `split`.")
    return read_file(Path(path))


def _row(id: str, place: str, fields: dict[str, Any], as_read: Mapping[str, Any]) -> Row:
    columns, reference = {**as_read, **fields}, _reference(fields)
    prompt, messages = _question(place, fields)
    split = split_name(place, fields.pop("split", None))
    fields.pop("reference", None)
    context = {str(name): json.dumps(value) for name, value in fields.items()}
    family = _as_text(_named(fields.get("family"))).strip()
    calls = re.fullmatch(r"\s*([0-9]{1,9})(\.0)?\s*", str(fields.get("calls_needed")))
    needed = int(calls[1]) if calls else None
    task = Task(id, prompt, context, family, reference, calls_needed=needed, messages=messages)
    return Row(place, task, split, columns)


def _question(place: str, fields: dict[str, Any]) -> tuple[str, tuple[Message, ...]]:
    """Takes a row's question out of its fields. Returns its prompt, and its conversation if any.

    Beside a prompt, `messages` is a column like any other, since it often holds the answer too.
    """
    names = ", ".join(fields)
    if _is_blank(asked := fields.pop("prompt", None)):
        asked = fields.pop("messages", None)
        if isinstance(asked, str) and asked.strip() and not _MESSAGES_AS_TEXT.match(asked):
            asked = [{"role": "user", "content": asked}]
    if isinstance(asked, str) and _MESSAGES_AS_TEXT.match(asked):
        asked = _parsed(place, asked)
    if _is_blank(asked) or not isinstance(asked, str | list):
        raise InputError(
            f"{place}: the field prompt must hold text, or it or messages a list of messages. The "
            f"row has {names or 'no field'}. {_HOW_TO_NAME}"
        )
    if isinstance(asked, str):
        return asked, ()
    messages = _conversation(place, asked)
    return next(m.content for m in reversed(messages) if m.role == "user"), messages


def _parsed(place: str, text: str) -> Any:
    """Returns the list in a cell, which is JSON or, as pandas writes it, Python.

    A prompt that only begins with such a list, and goes on to ask about it, is returned as it is.
    """
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text.strip())
    with contextlib.suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(text.strip())
        return text
    raise InputError(f"{place}: the cell with the messages is not JSON. Save them as JSON Lines.")


def _conversation(place: str, said: list[Any]) -> tuple[Message, ...]:
    """Returns a row's messages, which must leave the assistant to speak next."""
    chat = read_messages(place, said)
    try:
        messages = [read_message(message) for message in chat]
    except ValueError:
        raise InputError(f"{place}: a message holds more than text and tool calls.") from None
    if not any(message.role == "user" and message.content.strip() for message in messages):
        raise InputError(f"{place}: the conversation has no message from the user.")
    if messages[-1].role == "assistant":
        raise InputError(
            f"{place}: the conversation ends with the assistant, so there is nothing to reply to. "
            "Move that message to `reference`. To imitate such conversations, give them as "
            "warm_start.path."
        )
    roles = collections.Counter(message.role for message in messages)
    if sum(len(message.tool_calls) for message in messages) > roles["tool"]:
        raise InputError(f"{place}: a tool call has no result. Add a message with the role tool.")
    return tuple(replace(m, given=m.role in ("assistant", "tool")) for m in messages)


def _reference(fields: Mapping[str, Any]) -> Any:
    reference = _named(fields.get("reference"))
    return None if _is_blank(reference) else reference


def _named(value: Any) -> Any:
    """Returns a class label's name, and any other value as it is."""
    return value.name if isinstance(value, datasets.Label) else value


def _map_columns(
    place: str, as_read: dict[str, Any], columns: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """Returns a copy of a row with each of `columns` made from its sources, which are removed.

    A reference's source must not stay behind, since the rest of the row becomes the task's context.
    """
    is_nested = any("." in source for sources in columns.values() for source in sources)
    row = copy.deepcopy(as_read) if is_nested else dict(as_read)
    found = {s: _locate(place, row, s) for sources in columns.values() for s in sources}
    values = {source: holder[key] for source, (holder, key) in found.items()}
    for holder, key in found.values():
        holder.pop(key, None)
    if "messages" in columns and "prompt" not in columns:
        row.pop("prompt", None)  # It would take the place of the column that was asked for.
    for field, sources in columns.items():
        parts = [values[source] for source in sources]
        row[field] = parts[0] if len(parts) == 1 else _as_text(parts, "\n\n")
    return row


def _pairs(setting: str, text: str) -> dict[str, str]:
    """Returns the names and values of a setting that is written NAME=VALUE,NAME=VALUE."""
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    parsed = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if len(parsed) < len(pairs) or not all([*parsed, *parsed.values()]):
        raise InputError(
            f"{setting} is {text!r}. Write NAME=VALUE with commas between, and each name once."
        )
    return parsed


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
