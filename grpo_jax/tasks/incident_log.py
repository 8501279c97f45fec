"""Reads a ServiceNow event log, and stops its clock at a moment when there is work to do."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_jax.tasks.incident_export import COLUMNS, VALUES, locate, read_rows, read_times
from grpo_jax.tools.incident_desk import MISSING, Event, Snapshot, normalise
from grpo_jax.types import InputError

__all__ = ["COLUMNS", "Incident", "locate", "read_incidents", "take_snapshot"]

_RANK = re.compile(r"^\d+ [-\u2013\u2014] ")  # As in "3 - Moderate".


@dataclass(frozen=True)
class Incident:
    number: str
    events: list[str]  # Oldest first. Each is the fields of an `Event`, joined by tabs.


def read_incidents(file: Path) -> Iterator[Incident]:
    """Rows may come in any order. An update that changes none of our fields is folded away."""
    spellings: dict[tuple[str, str], str] = {}

    @functools.cache
    def spelled(column: str, cell: str) -> str:
        """One spelling for each value, since the tools cannot tell two of them apart."""
        value = (
            MISSING if cell in ("", "?") else " ".join(unicodedata.normalize("NFC", cell).split())
        )
        value = _RANK.sub("", value) if column == "priority" else value
        return spellings.setdefault((column, normalise(value)), value)

    updates, written = [], []
    for place, (number, time, *cells) in read_rows(file):
        if spelled("number", number) == MISSING:
            raise InputError(f"{place}: the incident has no number.")
        updates.append((spelled("number", number), *map(spelled, VALUES, cells)))
        written.append((place, time))
    if updates and all(state.lstrip("-").isdigit() for _, state, *_ in updates):
        # Each site has its own codes, so no incident could be known to be closed.
        raise InputError(f"{written[0][0]}: the states are codes. Export display values.")
    events: dict[str, list[Event]] = collections.defaultdict(list)
    for (number, *values), moment in zip(updates, read_times(written), strict=True):
        events[number].append(Event(moment.isoformat(" ", "seconds"), *values))
    step = -1 if _is_newest_first(events.values()) else 1  # It orders updates of the same moment.
    for number, history in events.items():
        in_order = sorted(history[::step], key=lambda event: event.time)
        runs = itertools.groupby(in_order, key=lambda event: event[1:])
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


def _is_newest_first(histories: Iterable[list[Event]]) -> bool:
    pairs = (pair for history in histories for pair in itertools.pairwise(history))
    return sum((a.time > b.time) - (a.time < b.time) for a, b in pairs) > 0
