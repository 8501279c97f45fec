"""Reads records from JSON, JSON Lines, CSV or TSV, each with its place for error messages."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from grpo_jax.tasks import text_files
from grpo_jax.tasks.csv_records import csv_records, field_names
from grpo_jax.tasks.json_values import json_values
from grpo_jax.types import InputError

Placed = tuple[str, dict[str, Any]]  # "FILE, line N", and the record there.

_JSON_START = re.compile(r"\s*(\{|\[\s*[{\]])")  # "[Draft] Prompts" is a title.
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_SPLITS = {name: name for name in ("", "train", "validation", "test")}
_SPLITS |= dict.fromkeys(["dev", "val", "valid"], "validation")


def read_records(file: Path, columns: Collection[str] = ()) -> Iterator[Placed]:
    return parse_records(str(file), text_files.read_bytes(file), columns)


def parse_records(
    name: str,
    content: bytes,
    columns: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> Iterator[Placed]:
    """The content decides the format. CSV is read only if `columns` says how to know its header.

    `aliases` maps other names of a field to the one that records get.
    """
    text = text_files.decode(name, content)
    if columns and not _JSON_START.match(text):
        lines = (line[0] for line in re.finditer(r".*\n|.+", text))
        return csv_records(name, lines, columns, aliases or {})
    return _json_records(name, text, columns, aliases or {})


def split_name(place: str, written: object) -> str:
    """The split that a record's field names, or "" if it is empty."""
    name = "" if written is None else str(written).strip().lower()
    if name not in _SPLITS:
        raise InputError(f"{place}: the split is {written!r}, not train, validation or test.")
    return _SPLITS[name]


def _json_records(
    name: str, text: str, columns: Collection[str], aliases: Mapping[str, str]
) -> Iterator[Placed]:
    for place, value in json_values(name, text):
        record = _record(place, value, aliases)
        if columns and _HALF_CHARACTER.search(json.dumps(record, ensure_ascii=False)):
            raise InputError(f"{place}: a \\u escape is half of a character. Was the text cut?")
        if items := _rows_of_columns(record) or _wrapped_rows(record, columns, aliases):
            for number, item in enumerate(items, start=1):
                yield f"{place}, item {number}", _record(f"{place}, item {number}", item, aliases)
        else:
            yield place, record


def _rows_of_columns(record: dict[str, Any]) -> list[dict[str, Any]]:
    """By default pandas writes {"prompt": {"0": ..., "1": ...}, ...}."""
    if not all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in record.values()):
        return []
    rows = dict.fromkeys(row for column in record.values() for row in column)
    return [{name: column.get(row) for name, column in record.items()} for row in rows]


def _wrapped_rows(
    record: dict[str, Any], columns: Collection[str], aliases: Mapping[str, str]
) -> list[Any]:
    """Exports often wrap their records, as in {"records": [...]}."""
    match [value for value in record.values() if isinstance(value, list)]:
        case [[dict(first), *_] as rows] if record.keys().isdisjoint(columns):
            return list(rows) if set(columns) & set(field_names(first, aliases)) else []
    return []


def _record(place: str, value: Any, aliases: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected a JSON object.")
    names = field_names(value, aliases)
    if len(record := dict(zip(names, value.values(), strict=True))) < len(names):
        raise InputError(f"{place}: the field {max(names, key=names.count)} appears twice.")
    return record
