"""Finds an export of incidents, and reads its rows."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any, TypeVar

from grpo_jax.tasks import text_files
from grpo_jax.tasks.dates import Readings, read_date
from grpo_jax.tasks.record_files import Placed, parse_records
from grpo_jax.types import InputError

TIME = "sys_updated_at"
VALUES = ("incident_state", "priority", "assignment_group", "assigned_to", "caller_id", "category")
COLUMNS = ("number", TIME, *VALUES)  # After the number, in the order of `Event`'s fields.

# ServiceNow's own names, and the labels in a list's export.
_ALIASES = {
    "sys_updated_on": TIME,
    "updated": TIME,
    "state": "incident_state",
    "caller": "caller_id",
}
_ENDINGS = ((".csv", ".tsv"), (".zip",), (".jsonl", ".json"))  # In order of preference.
_ORDERS = [name.replace("_", " ") for name in Readings._fields]
_FIX_DATES = "Write dates as YYYY-MM-DD."

_File = TypeVar("_File", bound=PurePath)


def locate(path: str) -> Path:
    """The file or zip archive that `path` is, or holds."""
    given = Path(path).expanduser()
    if not path or not given.exists():
        raise InputError(f"There is no event log at {path!r}. Give a CSV file or a zip of one.")
    return given if given.is_file() else _only_log(given, given.iterdir())


def read_rows(file: Path) -> Iterator[tuple[str, list[str]]]:
    """Each row's place, and its text under each of `COLUMNS`."""
    for place, record in _records(file):
        yield place, [_text(place, record, column) for column in COLUMNS]


def read_times(written: Iterable[tuple[str, str]]) -> list[datetime]:
    """Returns the time of each (place, text), in the one order of day, month and year that fits.

    One row can settle the order for all, as a day past 12 does. If several orders fit every row
    and give different times, the file is refused.
    """
    rows: list[tuple[str, str, Readings]] = []
    orders, evidence = list(range(len(_ORDERS))), ""
    for place, text in written:
        rows.append((place, text, readings := read_date(text)))
        said = f"{place}: {TIME} is {text!r}"
        if not any(readings):
            raise InputError(f"{said}. Write it as 2016-03-31 14:05.")
        fitting = [order for order in orders if readings[order]]
        if not fitting:
            own = (order for order, time in enumerate(readings) if time)
            raise InputError(f"{said}, {_either(own)}, but {evidence}. {_FIX_DATES}")
        if fitting != orders:
            orders, evidence = fitting, f"{said}, {_either(fitting)}"
    for place, text, readings in rows:
        if len({readings[order] for order in orders}) > 1:
            raise InputError(f"{place}: {text!r} may be {_either(orders)}. {_FIX_DATES}")
    return [_in_utc(readings[orders[0]]) for _, _, readings in rows]


def _either(orders: Iterable[int]) -> str:
    return " or ".join(_ORDERS[order] for order in orders)


def _in_utc(time: datetime | None) -> datetime:
    assert time is not None  # Every date has a reading in the order that was settled.
    offset = time.utcoffset()
    return (time - offset if offset else time).replace(tzinfo=None)


def _only_log(holder: Path, files: Iterable[_File]) -> _File:
    shown = sorted(file for file in files if not file.name.startswith((".", "~$")))
    kinds = ([file for file in shown if file.suffix.lower() in endings] for endings in _ENDINGS)
    logs = next(filter(None, kinds), [])
    if len(logs) != 1:
        raise InputError(
            f"{holder} holds {len(logs)} files that could be the log. Give one CSV or JSON file."
        )
    return logs[0]


def _records(file: Path) -> Iterator[Placed]:
    if not zipfile.is_zipfile(file):
        if file.suffix.lower() == ".zip":
            raise InputError(f"{file} is not a whole zip archive.")
        return parse_records(str(file), text_files.read_bytes(file), COLUMNS, _ALIASES)
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {PurePath(entry.filename): entry for entry in archive.infolist()}
            if PurePath("[Content_Types].xml") in entries:
                raise InputError(f"{file} is a workbook. Save it as CSV.")
            entry = entries[_only_log(file, entries)]
            name = f"{file}/{entry.filename}"
            text_files.require_small(name, entry.file_size)
            return parse_records(name, archive.read(entry), COLUMNS, _ALIASES)
    except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {file}: {error}") from None


def _text(place: str, record: dict[str, Any], column: str) -> str:
    if column not in record:
        raise InputError(f"{place}: there is no {column}.")
    match record[column]:
        case str(text) | {"display_value": str(text)}:
            return text.strip()
        case None:
            return ""
        case int(number) | float(number):
            return str(number)
    raise InputError(f"{place}: {column} is not text. Export display values.")
