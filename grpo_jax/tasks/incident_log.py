"""Reads a ServiceNow event log, and stops its clock at a moment when there is work to do."""

import collections
import functools
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from grpo_jax.tasks.record_files import Placed, parse_records, read_records
from grpo_jax.tools.incident_desk import MISSING, Event, Snapshot, normalise
from grpo_jax.types import InputError

_TIME = "sys_updated_at"
_VALUES = ("incident_state", "priority", "assignment_group", "assigned_to", "caller_id", "category")
COLUMNS = ("number", _TIME, *_VALUES)  # After the number, in the order of `Event`'s fields.

_DAY_FIRST = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4})(?: +(\d\d?):(\d\d)(?::(\d\d))?)?")
_RANK = re.compile(r"^\d+ [-\u2013] ")  # As in "3 - Moderate".


@dataclass(frozen=True)
class Incident:
    number: str
    events: list[str]  # Oldest first. Each is the fields of an `Event`, joined by tabs.


def locate(path: str) -> Path:
    """The CSV file or zip archive that `path` is, or holds."""
    given = Path(path).expanduser()
    if not path or not given.exists():
        raise InputError(f"There is no event log at {path!r}. Give a CSV file or a zip of one.")
    if given.is_file():
        return given
    files = sorted(given.glob("[!.]*.csv")) or sorted(given.glob("[!.]*.zip"))
    if len(files) != 1:
        raise InputError(f"{given} holds {len(files)} CSV or zip files. Give the path of the log.")
    return files[0]


def read_incidents(file: Path) -> Iterator[Incident]:
    """Rows may come in any order. An update that changes none of our fields is folded away."""
    events: dict[str, list[Event]] = collections.defaultdict(list)
    spellings: dict[tuple[str, str], str] = {}

    @functools.cache
    def spelled(column: str, cell: str) -> str:
        """One spelling for each value, since the tools cannot tell two of them apart."""
        value = MISSING if cell in ("", "?") else " ".join(cell.split())
        value = _RANK.sub("", value) if column == "priority" else value
        return spellings.setdefault((column, normalise(value)), value)

    in_doubt, is_day_first = "", False
    for place, row in _rows(file):
        if lacking := [column for column in COLUMNS if column not in row]:
            raise InputError(f"{place}: there is no {lacking[0]}.")
        number, written, *cells = (str(row[column] or "") for column in COLUMNS)
        if spelled("number", number) == MISSING:
            raise InputError(f"{place}: the incident has no number.")
        time = _time(place, written)
        if _DAY_FIRST.fullmatch(written):
            is_day_first |= time.day > 12
            in_doubt = in_doubt or f"{place}: {written!r}"
        event = Event(time.isoformat(" ", "seconds"), *map(spelled, _VALUES, cells))
        events[spelled("number", number)].append(event)
    if in_doubt and not is_day_first:
        raise InputError(f"{in_doubt} may be day first or month first. Write dates as YYYY-MM-DD.")
    for number, history in events.items():
        history.sort(key=lambda event: event.time)
        runs = itertools.groupby(history, key=lambda event: event[1:])
        yield Incident(number, ["\t".join(next(run)) for _, run in runs])


def take_snapshot(incidents: Sequence[Incident]) -> Snapshot:
    """At the last moment with half as many open incidents as the log ever had.

    A finished log ends with everything closed, which would leave nothing to assign or resolve.
    """
    histories = {i.number: [Event(*event.split("\t")) for event in i.events] for i in incidents}
    growth: collections.Counter[str] = collections.Counter()
    for history in histories.values():
        for was_open, event in zip([False, *(e.is_open for e in history)], history, strict=False):
            growth[event.time] += event.is_open - was_open
    times = sorted(growth)
    backlog = list(itertools.accumulate(growth[time] for time in times))
    peak = max(backlog)
    now = max(time for time, size in zip(times, backlog, strict=True) if 2 * size >= peak)
    newest_first = sorted(histories, key=lambda n: (histories[n][0].time, n), reverse=True)
    so_far = {n: tuple(e for e in histories[n] if e.time <= now) for n in newest_first}
    return Snapshot(now, {number: history for number, history in so_far.items() if history})


def _rows(file: Path) -> Iterator[Placed]:
    if not zipfile.is_zipfile(file):
        if file.suffix.lower() == ".zip":
            raise InputError(f"{file} is not a whole zip archive.")
        return read_records(file, COLUMNS)
    try:
        with zipfile.ZipFile(file) as archive:
            names = [n for n in archive.namelist() if Path(n).match("[!.]*.csv")]
            if len(names) != 1:
                raise InputError(f"{file} holds {len(names)} CSV files, and should hold one.")
            return parse_records(f"{file}/{names[0]}", archive.read(names[0]), COLUMNS)
    except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {file}: {error}") from None


def _time(place: str, text: str) -> datetime:
    try:
        if parts := _DAY_FIRST.fullmatch(text):
            day, month, year, hour, minute, second = map(int, parts.groups("0"))
            return datetime(year, month, day, hour, minute, second)
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f"{place}: {_TIME} is {text!r}. Write it as 31/3/2016 14:05 or 2016-03-31 14:05."
        ) from None
    offset = time.utcoffset()
    return (time - offset if offset else time).replace(tzinfo=None)
