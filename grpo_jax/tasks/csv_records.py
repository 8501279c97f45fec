"""The rows of a CSV or TSV file as a spreadsheet saves it, each with its line."""

import csv
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from grpo_jax.tasks.text_files import MOST_BYTES
from grpo_jax.types import InputError

_ONE_COLUMN = "\x1f"  # A delimiter that no text has: without a second column, commas are text.
_DELIMITERS = _ONE_COLUMN + ",;\t|"
_DIALECT: dict[str, Any] = {"skipinitialspace": True, "strict": True}
_MOST_TITLE_LINES = 20
_log = logging.getLogger(__name__)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def field_names(written: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
    """`Assigned to` gives `assigned_to`. An alias counts only if the name itself is absent."""
    names = ["_".join(text.lower().split()) for text in written]
    return [aliases[n] if n in aliases and aliases[n] not in names else n for n in names]


def csv_records(
    name: str, lines: Iterator[str], columns: Collection[str], aliases: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """The header is the first line that has all of `columns`. `lines` are read as needed."""
    csv.field_size_limit(MOST_BYTES)
    top = list(itertools.islice(lines, _MOST_TITLE_LINES + 1))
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
    """Many programs write TSV without quoting, and then a quote is just text."""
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
    """A name that wraps in its cell goes on in the next line."""
    try:
        cells = next(csv.reader(lines[number - 1 :], delimiter=delimiter, **_DIALECT))
    except csv.Error:
        cells = []
    names = field_names(cells, aliases)
    while names and not names[-1]:
        names.pop()
    return _Header(number, delimiter, names)


def _report_titles(name: str, lines: list[str]) -> None:
    """They could be rows, if the sheet was sorted with its header."""
    texts = (line.strip(_DELIMITERS + '" \r\n') for line in lines)
    if titles := [text for text in texts if text not in ("", "sep=")]:
        _log.warning(
            "%s: skipped %d lines above the header, from %r.", name, len(titles), titles[0][:60]
        )
