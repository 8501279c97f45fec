"""Reads records from JSON, JSON Lines, CSV, TSV or Parquet, each with its place for messages.

Text may be UTF-8, UTF-16 or UTF-32, with any line ends. Field names are read in lower case, with
`_` for a space. Values are kept as written. A file is held in memory whole.

JSON may be an object to a line, indented objects, a list of objects, pandas' default `to_json`, or
(where the columns are known) a list inside one object. NaN is an empty value. Comments, trailing
commas, a repeated key and pandas' `split` and `index` forms are refused.

A table may use commas, semicolons, tabs or `|`, and have quoted cells over several lines, a `sep=`
line, empty rows, a trailing separator, a repeated header, and up to 20 lines of titles above the
header. Cells are text without the spaces around them, and an unnamed column is `column_N`. A row
with too many or too few cells, an unclosed quote and a repeated column are refused. In TSV too, a
cell that starts with a quote is a quoted cell.

Parquet's values become JSON data: a date or a decimal is text, and NaN is an empty value.
"""

import collections
import csv
import itertools
import json
import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pydantic

from grpo_jax.text import has_surrogates
from grpo_jax.types import InputError, os_errors_as

TEXT_ENDINGS = (".json", ".jsonl", ".csv", ".tsv")

_SPACE = re.compile(r"\s*")

_ONE_COLUMN = "\x1f"  # A delimiter that no text has: without a second column, commas are text.
_DELIMITERS = _ONE_COLUMN + ",;\t|"
_DIALECT: dict[str, Any] = {"skipinitialspace": True, "strict": True}
_MAX_TITLE_LINES = 20
_MAX_CELL_CHARS = 2**31 - 1  # The most that `csv` accepts on every platform.

Placed = tuple[str, dict[str, Any]]  # "FILE, line N", and the record there.

_JSON_START = re.compile(r"\s*(\{|\[\s*[{\]])")  # "[Draft] Prompts" is a title.
SPLIT_NAMES = {name: name for name in ("", "train", "validation", "test")}
SPLIT_NAMES |= dict.fromkeys(["dev", "val", "valid"], "validation")

_Row = TypeVar("_Row", bound=pydantic.BaseModel)
_Item = TypeVar("_Item")

_log = logging.getLogger(__name__)


def read_records(
    file: Path, columns: Collection[str] = (), aliases: Mapping[str, str] | None = None
) -> Iterator[Placed]:
    """Yields the records of a file with their places. See `parse_records`."""
    return parse_records(str(file), read_bytes(file), columns, aliases)


def parse_records(
    name: str,
    content: bytes,
    columns: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> Iterator[Placed]:
    """Yields the records in `content`, which decides the format, with their places.

    A table is read only if `columns` is given, since they identify its header. `aliases` maps other
    names of a field to the one that records get.
    """
    if is_parquet(content):
        return _parquet_records(name, content, aliases or {})
    text = decode(name, content)
    if columns and not _JSON_START.match(text):
        lines = (line[0] for line in re.finditer(r".*\n|.+", text))
        return csv_records(name, lines, columns, aliases or {})
    return _json_records(name, text, columns, aliases or {})


def is_parquet(content: bytes) -> bool:
    """Returns whether a file is Parquet, whose first page follows its mark. Text has no 0x15."""
    return content.startswith((b"PAR1\x15", b"PAR1\x00")) or content[:4] == b"PAR1" == content[-4:]


def _parquet_records(name: str, content: bytes, aliases: Mapping[str, str]) -> Iterator[Placed]:
    import pyarrow.parquet  # Few files need it.

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read()
        rows = table.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{name} is damaged or cut off, and not Parquet ({cause}).") from None
    for number, row in enumerate(rows, start=1):
        place = f"{name}, row {number}"
        yield place, as_record(place, as_json_data(row), aliases)


def as_json_data(value: Any) -> Any:
    """Returns a value of Arrow's as JSON data. Bytes are read as UTF-8."""
    match value:
        case dict():
            return {str(key): as_json_data(inner) for key, inner in value.items()}
        case [tuple(), *_]:  # The pairs of a map.
            return as_json_data(dict(value))
        case list():
            return list(map(as_json_data, value))
        case bytes():
            return value.decode(errors="replace")
        case float() if math.isnan(value):
            return None
        case None | str() | int() | float():
            return value
    return str(value)


def read_checked(file: Path, kind: type[_Row]) -> Iterator[_Row]:
    """Yields a file's records as instances of the pydantic model `kind`.

    A CSV or TSV file needs a column for each field that has no default.
    """
    is_table = file.suffix.lower() in (".csv", ".tsv")
    columns = [name for name, field in kind.model_fields.items() if field.is_required()]
    for place, record in read_records(file, columns if is_table else ()):
        yield checked(kind, place, record)


def checked(kind: type[_Row], place: str, record: Mapping[str, Any], depth: int = 1) -> _Row:
    """Returns a record as the model `kind`, or raises `InputError` for its first fault.

    The message gives the path to that field, cut to `depth` parts.
    """
    try:
        return kind.model_validate(record)
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]
        field = ".".join(map(str, first["loc"][:depth]))
        raise InputError(f"{place}: {field}: {first['msg']}.") from None


def require_records(records: Iterable[_Item], files: Iterable[Path]) -> list[_Item]:
    """Returns the records that were read from `files` as a list, and refuses an empty one."""
    if found := list(records):
        return found
    raise InputError(f"There are no records in {', '.join(map(str, files))}.")


def split_name(place: str, written: object) -> str:
    """Returns the split that a record's field names, or "" if the field is empty."""
    name = "" if written is None else str(written).strip().lower()
    if name not in SPLIT_NAMES:
        raise InputError(f"{place}: the split is {written!r}, not train, validation or test.")
    return SPLIT_NAMES[name]


def read_bytes(file: Path) -> bytes:
    """Returns a file's content, or raises `InputError` with the cause."""
    with os_errors_as(f"Cannot read {file}"):
        return file.read_bytes()


def write_json_lines(file: Path, rows: Iterable[object]) -> None:
    """Writes rows, such as a suite's made-up sample, and makes the file's folder if need be."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def decode(name: str, content: bytes) -> str:
    """Returns the text of a UTF-8, UTF-16 or UTF-32 file, with LF at the end of each line.

    Other encodings are refused, because the bytes do not say which code page they are in.
    """
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        if error.encoding == "utf-8" and b"\0" in content:
            raise InputError(
                f"{name}, line {line}: this is not text. Save a workbook as CSV; unpack an archive."
            ) from None
        raise not_unicode(f"{name}, line {line}") from None
    if not text.strip():
        raise InputError(f"{name} is empty.")
    # Joined files can have a byte-order mark at the start of any line.
    return re.sub(r"\r\r?\n|\r", "\n", text).replace("\n\ufeff", "\n")


def not_unicode(place: str) -> InputError:
    """Returns the error for a file whose bytes at `place` are not Unicode."""
    return InputError(
        f"{place}: the text is not Unicode. The file is in another encoding, such as a Windows "
        'code page, or it is cut off. Save it as UTF-8 (in Excel, as "CSV UTF-8").'
    )


def json_values(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yields ("FILE, line N", value) for each value in JSON or JSON Lines.

    A list at the top level yields its items, and their places have their numbers too.
    """
    cursor = _Cursor(name, text)
    while not cursor.is_at_end():
        if not cursor.take("["):
            yield cursor.place(), cursor.value()
            continue
        number = 0
        while not cursor.take("]"):
            if number and not cursor.take(","):
                raise InputError(f"{cursor.place()}: not JSON (Expecting ',' or ']').")
            number += 1
            yield f"{cursor.place()}, item {number}", cursor.value()


class _Cursor:
    """A position in JSON text that counts lines, and always skips white space."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text, self._at, self._line = name, text, 0, 1
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_without_repeats, parse_constant=_constant
        )
        self._move(0)

    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def is_at_end(self) -> bool:
        return self._at == len(self._text)

    def take(self, mark: str) -> bool:
        if is_there := self._text.startswith(mark, self._at):
            self._move(self._at + 1)
        return is_there

    def value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            begun = f", in the value from line {self._line}" * (error.lineno > self._line)
            raise InputError(
                f"{self._name}, line {error.lineno}: not JSON ({error.msg}{begun})."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.place()}: {error}.") from None
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        space = _SPACE.match(self._text, to)
        assert space is not None  # It matches nothing, too.
        self._line += self._text.count("\n", self._at, space.end())
        self._at = space.end()


def _constant(word: str) -> float | None:
    """Parses NaN, which pandas writes for an empty cell, as None."""
    return None if word == "NaN" else float(word)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object and refuses a repeated key, which `json` would silently overwrite."""
    if len(record := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in the value that starts here")
    return record


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class Respelled(str):
    """Holds a field's name as it is read, with the other spelling that the file has."""

    written: str


def field_names(written: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
    """Returns names in lower case with `_` for spaces: `Assigned to` gives `assigned_to`.

    A name in `aliases` is replaced, unless its replacement is there too.
    """
    names = list(map(_field_name, written))
    return [aliases[n] if n in aliases and aliases[n] not in names else n for n in names]


def _field_name(written: str) -> str:
    if (name := "_".join(written.lower().split())) == written:
        return written
    respelled = Respelled(name)
    respelled.written = written
    return respelled


def csv_records(
    name: str, lines: Iterator[str], columns: Collection[str], aliases: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields a table's rows with their places, reading `lines` only as needed.

    The header is the first line that has all of `columns`.
    """
    csv.field_size_limit(_MAX_CELL_CHARS)
    top = list(itertools.islice(lines, _MAX_TITLE_LINES + 1))
    header = _find_header(name, top, columns, aliases)
    _report_titles(name, top[: header.line - 1])
    names = [found or f"column_{n}" for n, found in enumerate(header.names, start=1)]
    if len(set(names)) < len(names):
        twice = next(found for found in names if names.count(found) > 1)
        raise InputError(f"{name}, line {header.line}: the column {twice} appears twice.")
    rest = itertools.chain(top[header.line - 1 :], lines)
    rows = csv.reader(rest, delimiter=header.delimiter, **_DIALECT)
    place, written = f"{name}, line {header.line}", None
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if written is None:
                written = cells
            elif any(cells) and cells != written:  # Joined exports repeat their header.
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise InputError(
                        f"{place}: {len(cells)} cells under {len(names)} columns. Give each column "
                        f"a cell, and quote any that holds {header.delimiter!r} or a line break."
                    )
                if header.delimiter == "\t" and _may_be_several(row):
                    _log.warning("%s: quotes join several full rows, which are read as one.", place)
                yield place, dict(zip(names, cells, strict=False))
            place = f"{name}, line {header.line + rows.line_num}"
    except csv.Error as error:
        raise InputError(
            f"{place}: not CSV ({error}). A cell that starts with a quote must end with one, "
            "and double those within."
        ) from None


def _may_be_several(row: list[str]) -> bool:
    """Returns whether a row looks like several full rows that stray quotes have joined.

    Many programs write TSV without quoting, and then a quote is just text.
    """
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)


def _find_header(
    name: str, lines: list[str], columns: Collection[str], aliases: Mapping[str, str]
) -> _Header:
    def lacking(header: _Header) -> list[str]:
        return [column for column in columns if column not in header.names]

    def fullest(headers: Iterable[_Header]) -> _Header:
        return min(headers, key=lambda header: len(lacking(header)), default=_Header(1, ",", []))

    readings = [
        fullest(_as_header(number, lines, delimiter, aliases) for delimiter in _DELIMITERS)
        for number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    best = fullest(readings)
    if lacking(best):
        raise InputError(
            f"{name}, line {best.line}: neither JSON nor a full CSV header: it lacks "
            f"{', '.join(lacking(best))}."
        )
    below = next((header for header in readings if header.line > best.line), best)
    is_title = len(best.names) == 1 and not lacking(below)  # "Prompt", above "prompt,reference".
    return below if is_title else best


def _as_header(
    number: int, lines: list[str], delimiter: str, aliases: Mapping[str, str]
) -> _Header:
    """Parses line `number` as a header. A quoted name may continue on the next line."""
    try:
        cells = next(csv.reader(lines[number - 1 :], delimiter=delimiter, **_DIALECT))
    except csv.Error:
        cells = []
    names = field_names(cells, aliases)
    while names and not names[-1]:
        names.pop()
    return _Header(number, delimiter, names)


def _report_titles(name: str, lines: list[str]) -> None:
    """Warns of lines above the header, which are rows if the sheet was sorted with its header."""
    texts = (line.strip(_DELIMITERS + '" \r\n') for line in lines)
    if titles := [text for text in texts if text not in ("", "sep=")]:
        _log.warning(
            "%s: skipped %d lines above the header, from %r.", name, len(titles), titles[0][:60]
        )


def _json_records(
    name: str, text: str, columns: Collection[str], aliases: Mapping[str, str]
) -> Iterator[Placed]:
    for place, value in json_values(name, text):
        record = as_record(place, value, aliases)
        if columns and has_surrogates(json.dumps(record, ensure_ascii=False)):
            raise InputError(f"{place}: a \\u escape is half of a character. Was the text cut?")
        if items := _rows_of_columns(record) or _wrapped_rows(record, columns, aliases):
            for number, item in enumerate(items, start=1):
                yield f"{place}, item {number}", as_record(f"{place}, item {number}", item, aliases)
        else:
            yield place, record


def _rows_of_columns(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the rows of pandas' default form, {"prompt": {"0": ..., "1": ...}, ...}, or []."""
    if not all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in record.values()):
        return []
    rows = dict.fromkeys(row for column in record.values() for row in column)
    return [{name: column.get(row) for name, column in record.items()} for row in rows]


def _wrapped_rows(
    record: dict[str, Any], columns: Collection[str], aliases: Mapping[str, str]
) -> list[Any]:
    """Returns the rows that an export wrapped, as in {"records": [...]}, or []."""
    match [value for value in record.values() if isinstance(value, list)]:
        case [[dict(first), *_] as rows] if record.keys().isdisjoint(columns):
            return list(rows) if set(columns) & set(field_names(first, aliases)) else []
    return []


def as_record(place: str, value: Any, aliases: Mapping[str, str]) -> dict[str, Any]:
    """Returns a JSON object with its keys read as `field_names`, and refuses any other value."""
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected a JSON object.")
    names = field_names(value, aliases)
    if len(record := dict(zip(names, value.values(), strict=True))) < len(names):
        raise InputError(f"{place}: the field {max(names, key=names.count)} appears twice.")
    return record
