"""Reads a ServiceNow event log, and stops its clock at a moment when there is work to do.

The log is a CSV, TSV or JSON file, a zip archive of one, or a folder that holds either. It has a
row for each update, in any order, with `COLUMNS` or their aliases as display values. Updates of the
same moment follow the file's order, or its reverse if the file runs from newest to oldest. `?` and
empty cells become "none", and `3 - Moderate` becomes `Moderate`. Times with an offset are converted
to UTC.

A log with a state that `desk.is_open_state` does not know is refused, until `data.states` renames
it. If at most one incident in 1,000 has one, those updates are left out with a warning.
"""

import collections
import csv
import functools
import itertools
import logging
import random
import re
import shlex
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path, PurePath
from typing import Any, TypeVar

from grpo_jax.data.dates import Readings, read_date
from grpo_jax.data.records import Placed, parse_records, read_bytes, require_records
from grpo_jax.tasks.incidents.desk import MISSING, Event, Snapshot, is_open_state, normalise
from grpo_jax.tasks.suite import existing
from grpo_jax.text import printable
from grpo_jax.types import InputError

_TIME = "sys_updated_at"
_VALUES = ("incident_state", "priority", "assignment_group", "assigned_to", "caller_id", "category")
COLUMNS = ("number", _TIME, *_VALUES)  # After the number, in the order of `Event`'s fields.

# ServiceNow's own names, and the labels in a list's export.
_ALIASES = {
    "sys_updated_on": _TIME,
    "updated": _TIME,
    "state": "incident_state",
    "caller": "caller_id",
}
_ENDINGS = ((".csv", ".tsv"), (".zip",), (".jsonl", ".json"))  # In order of preference.
_ORDERS = [name.replace("_", " ") for name in Readings._fields]
_FIX_DATES = "Write dates as YYYY-MM-DD."

_File = TypeVar("_File", bound=PurePath)

_RANK = re.compile(r"^\d+ [-\u2013\u2014] ")  # As in "3 - Moderate".
_MAX_UNKNOWN_SHARE = 0.001  # Of the incidents.
_MAX_NAMED_STATES = 20

# The values of the sample log.
_INCIDENTS = 240
_STATES = ("New", "Active", "Awaiting User Info", "Active", "Resolved", "Closed")
_PRIORITIES = ("1 - Critical", "2 - High", "3 - Moderate", "4 - Low")
_TEAMS = ("Network", "Desktop", "Payroll", "Storage")
_PEOPLE = ("?", "Ada Moss", "Ben Reed", "Cy Hart", "Di Lowe")
_CATEGORIES = ("Printing", "Access", "Mail")

_log = logging.getLogger(__name__)


def load_snapshot(path: str, states: str = "") -> Snapshot:
    """Returns the desk's starting state from the log at `path`. See `read_incidents`."""
    histories = read_incidents(locate(path), states)
    snapshot = _take_snapshot(histories)
    _log.info(
        "The desk stands at %s, with %d of the log's %d incidents, %d of them open.",
        snapshot.now,
        len(snapshot.histories),
        len(histories),
        sum(history[-1].is_open for history in snapshot.histories.values()),
    )
    return snapshot


def locate(path: str) -> Path:
    """Returns the file or zip archive at `path`, or the only one in that folder."""
    given = existing(path, "no event log", "a CSV file or a zip of one")
    return given if given.is_file() else _only_log(given, given.iterdir())


def read_incidents(file: Path, states: str = "") -> dict[str, list[Event]]:
    """Returns each incident's events, oldest first, by its number. Rows may come in any order.

    `states` renames the log's own states, as in "Neu=New,7=Closed". An update that changes none of
    our fields is folded away.
    """
    renamed = _renamed_states(states)
    spellings: dict[tuple[str, str], str] = {}

    @functools.cache
    def spelled(column: str, cell: str) -> str:
        """Returns one spelling for each value, since the tools cannot tell two of them apart."""
        value = (
            MISSING if cell in ("", "?") else " ".join(unicodedata.normalize("NFC", cell).split())
        )
        value = _RANK.sub("", value) if column == "priority" else value
        value = renamed.get(normalise(value), value) if column == "incident_state" else value
        return spellings.setdefault((column, normalise(value)), value)

    updates, written = [], []
    for place, record in _records(file):
        number, time, *cells = (_text(place, record, column) for column in COLUMNS)
        if spelled("number", number) == MISSING:
            raise InputError(f"{place}: the incident has no number.")
        updates.append((spelled("number", number), *map(spelled, _VALUES, cells)))
        written.append((place, time))
    _report_unknown_states(updates, [place for place, _ in written])
    events: dict[str, list[Event]] = collections.defaultdict(list)
    for (number, *values), moment in zip(updates, read_times(written), strict=True):
        events[number].append(Event(moment.isoformat(" ", "seconds"), *values))
    step = -1 if _is_newest_first(events.values()) else 1  # It orders updates of the same moment.
    histories = {}
    for number, history in events.items():
        in_order = sorted(history[::step], key=lambda event: event.time)
        if is_open_state(in_order[-1].state) is None:
            continue
        known = (event for event in in_order if is_open_state(event.state) is not None)
        runs = itertools.groupby(known, key=lambda event: event[1:])
        histories[number] = [next(run) for _, run in runs]
    require_records(histories, [file])
    return histories


def _take_snapshot(histories: Mapping[str, Sequence[Event]]) -> Snapshot:
    """Returns the log at the last moment with half as many open incidents as it ever had.

    A finished log ends with everything closed, which would leave nothing to assign or resolve.
    """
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


def read_times(written: Iterable[tuple[str, str]]) -> list[datetime]:
    """Returns the time of each (place, text), in the one order of day, month and year that fits.

    One row can settle the order for all, as a day past 12 does. If several orders fit every row
    and give different times, the file is refused.
    """
    rows: list[tuple[str, str, Readings]] = []
    orders, evidence = list(range(len(_ORDERS))), ""
    for place, text in written:
        rows.append((place, text, readings := read_date(text)))
        said = f"{place}: {_TIME} is {text!r}"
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
        return parse_records(str(file), read_bytes(file), COLUMNS, _ALIASES)
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {PurePath(entry.filename): entry for entry in archive.infolist()}
            if PurePath("[Content_Types].xml") in entries:
                raise InputError(f"{file} is a workbook. Save it as CSV.")
            entry = entries[_only_log(file, entries)]
            name = f"{file}/{entry.filename}"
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


def _renamed_states(states: str) -> dict[str, str]:
    """Returns the new name of each state in "OLD=NEW,...". An old name may hold a comma."""
    pairs = re.findall(r"([^=]*)=([^,=]*)(?:,|$)", states)
    renamed = {normalise(old) or MISSING: new.strip() for old, new in pairs}
    is_whole = ",".join(map("=".join, pairs)) == states.removesuffix(",")
    if not is_whole or any(is_open_state(new) is None for new in renamed.values()):
        raise InputError(
            f"data.states is {states!r}. Write OLD=NEW with commas between, where each NEW is a "
            "state such as New, In Progress, On Hold, Resolved, Closed or Cancelled."
        )
    return renamed


def _report_unknown_states(updates: Sequence[Sequence[str]], places: Sequence[str]) -> None:
    """Warns of a stray state that is neither open nor ended, and raises if they are common."""
    numbers, first_places = set[str](), dict[str, str]()
    for (number, state, *_), place in zip(updates, places, strict=True):
        if is_open_state(state) is None:
            numbers.add(number)
            first_places.setdefault(state, place)
    if not numbers:
        return
    state, place = next(iter(first_places.items()))
    problem = (
        f"{place}: it is not known whether an incident is open in the state "
        f"{' or '.join(map(repr, list(first_places)[:_MAX_NAMED_STATES]))}. Export display values "
        "in English, or say what each stands for, as in "
        f"--config.data.states={shlex.quote(printable(state) + '=Open')} (or Closed), with commas "
        "between."
    )
    if len(numbers) > _MAX_UNKNOWN_SHARE * len({number for number, *_ in updates}):
        raise InputError(problem)
    _log.warning("%s Those updates are left out, and so is an incident that ends in one.", problem)


def _is_newest_first(histories: Iterable[list[Event]]) -> bool:
    pairs = (pair for history in histories for pair in itertools.pairwise(history))
    return sum((a.time > b.time) - (a.time < b.time) for a, b in pairs) > 0


def write_sample_log(folder: Path, seed: int) -> None:
    """Writes `events.csv`. Incidents stop at any state, so that many stay open."""
    rng = random.Random(seed)
    with (folder / "events.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(COLUMNS)
        for index in range(_INCIDENTS):
            time = datetime(2024, 3, 1) + timedelta(hours=3 * index)
            priority, category = rng.choice(_PRIORITIES), rng.choice(_CATEGORIES)
            caller = f"Customer {rng.randrange(150)}"
            for state in _STATES[: rng.randint(1, len(_STATES))]:
                time += timedelta(minutes=rng.randint(5, 2000))
                written = f"{time.day}/{time.month}/{time:%Y %H:%M}"
                owners = rng.choice(_TEAMS), rng.choice(_PEOPLE)
                rows.writerow(
                    [f"T{100 + index}", written, state, priority, *owners, caller, category]
                )
