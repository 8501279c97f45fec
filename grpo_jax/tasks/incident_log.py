"""Reads a ServiceNow event log, and stops its clock at a moment when there is work to do."""

import collections
import functools
import itertools
import logging
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_jax.tasks.incident_export import COLUMNS, VALUES, locate, read_rows, read_times
from grpo_jax.text import printable
from grpo_jax.tools.incident_desk import MISSING, Event, Snapshot, is_open_state, normalise
from grpo_jax.types import InputError

__all__ = ["COLUMNS", "Incident", "locate", "read_incidents", "take_snapshot"]

_RANK = re.compile(r"^\d+ [-\u2013\u2014] ")  # As in "3 - Moderate".
_MAX_UNKNOWN_SHARE = 0.001  # Of the incidents.
_MAX_NAMED_STATES = 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Incident:
    number: str
    events: list[str]  # Oldest first. Each is the fields of an `Event`, joined by tabs.


def read_incidents(file: Path, states: str = "") -> Iterator[Incident]:
    """Yields the incidents of a log, whose rows may come in any order.

    `states` renames the log's own states, as in "Neu=New,7=Closed". An update that changes none of
    our fields is folded away.
    """
    renamed = _renamed_states(states)
    spellings: dict[tuple[str, str], str] = {}

    @functools.cache
    def spelled(column: str, cell: str) -> str:
        """One spelling for each value, since the tools cannot tell two of them apart."""
        value = (
            MISSING if cell in ("", "?") else " ".join(unicodedata.normalize("NFC", cell).split())
        )
        value = _RANK.sub("", value) if column == "priority" else value
        value = renamed.get(normalise(value), value) if column == "incident_state" else value
        return spellings.setdefault((column, normalise(value)), value)

    updates, written = [], []
    for place, (number, time, *cells) in read_rows(file):
        if spelled("number", number) == MISSING:
            raise InputError(f"{place}: the incident has no number.")
        updates.append((spelled("number", number), *map(spelled, VALUES, cells)))
        written.append((place, time))
    _report_unknown_states(updates, [place for place, _ in written])
    events: dict[str, list[Event]] = collections.defaultdict(list)
    for (number, *values), moment in zip(updates, read_times(written), strict=True):
        events[number].append(Event(moment.isoformat(" ", "seconds"), *values))
    step = -1 if _is_newest_first(events.values()) else 1  # It orders updates of the same moment.
    for number, history in events.items():
        in_order = sorted(history[::step], key=lambda event: event.time)
        if is_open_state(in_order[-1].state) is None:
            continue
        known = (event for event in in_order if is_open_state(event.state) is not None)
        runs = itertools.groupby(known, key=lambda event: event[1:])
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
