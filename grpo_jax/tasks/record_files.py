"""Reads records from JSON, JSON Lines or CSV, each with its place for error messages."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from grpo_jax.types import InputError

Placed = tuple[str, dict[str, Any]]  # "FILE, line N", and the record there.

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_NOT_SPACE = re.compile(r"\S")


def read_records(file: Path, columns: Collection[str] = ()) -> Iterator[Placed]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    return parse_records(str(file), content, columns)


def parse_records(name: str, content: bytes, columns: Collection[str] = ()) -> Iterator[Placed]:
    """The content decides the format. CSV is read only if `columns` says how to know its header."""
    text = re.sub(r"\r\n?", "\n", _decode(name, content))
    if not text.strip():
        raise InputError(f"{name} is empty.")
    if not columns or text.lstrip().startswith(("[", "{")):
        return _json_records(name, text)
    return _csv_records(name, text, columns)


def _decode(name: str, content: bytes) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: the text is not UTF-8. Save it as such.") from None


def _json_records(name: str, text: str) -> Iterator[Placed]:
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{name}, line {error.lineno}: not JSON ({error.msg}).") from None
        is_list = isinstance(value, list)
        for number, record in enumerate(value if is_list else [value], start=1):
            place = f"{name}, item {number}" if is_list else f"{name}, line {line}"
            if not isinstance(record, dict):
                raise InputError(f"{place}: expected a JSON object.")
            yield place, {_field_name(key): item for key, item in record.items()}


def _csv_records(name: str, text: str, columns: Collection[str]) -> Iterator[Placed]:
    lines = io.StringIO(text)
    header_line, delimiter, header = _find_header(name, lines, columns)
    if twice := [column for column in columns if header.count(column) > 1]:
        raise InputError(f"{name}, line {header_line}: the column {twice[0]} appears twice.")
    needed = 1 + max(map(header.index, columns))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{name}, line {header_line + 1}"
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells):
                if len(cells) < needed or any(cells[len(header) :]):
                    raise InputError(f"{place}: {len(cells)} cells under {len(header)} columns.")
                yield place, dict(zip(header, cells, strict=False))
            place = f"{name}, line {header_line + rows.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{place}: not CSV ({error}).") from None


def _find_header(
    name: str, lines: Iterator[str], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """Its line number, delimiter and column names. Titles may stand above it."""
    missing = list(columns)
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), start=1):
        for delimiter in _DELIMITERS:
            header = [_field_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            missing = min(missing, [c for c in columns if c not in header], key=len)
            if (
                not missing
                and (len(header) > 1 or line.strip('"\n ').lower() in columns)
                and set(columns) <= set(header)
            ):
                return number, delimiter, header
    lacking = ", ".join(missing) or "the other columns"
    raise InputError(f"{name} is neither JSON nor CSV with a full header: it lacks {lacking}.")


def _field_name(text: str) -> str:
    return "_".join(text.lower().split())
