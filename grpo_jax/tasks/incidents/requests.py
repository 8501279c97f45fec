"""Questions and orders about a snapshot of incidents, each with the calls that settle it."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, TypedDict

from grpo_jax import seeds
from grpo_jax.tasks.incidents.desk import (
    DONE,
    FIELDS,
    MISSING,
    RESOLVED,
    Changes,
    Desk,
    Snapshot,
    changes_of,
)
from grpo_jax.types import Task

# MERGED: How each kind of request is worded. The last wording of each is never used in training.

WORDINGS = {
    "look_up": (
        "What is the {field} of {id}?",
        "Tell me the current {field} of {id}.",
        "Which {field} does {id} have?",
        "For {id}, I need the {field}.",
    ),
    "filter": (
        "Which incident has {filters}?",
        "Find the incident with {filters}.",
        "Name the incident that has {filters}.",
        "I am looking for the incident with {filters}.",
    ),
    "count": (
        "How many incidents have {filters}?",
        "Count the incidents with {filters}.",
        "What is the number of incidents with {filters}?",
        "Give me the total of incidents with {filters}.",
    ),
    "first": (
        "What was the first {field} of {id}?",
        "Which {field} did {id} start with?",
        "Tell me the original {field} of {id}.",
        "Which {field} did {id} have at first?",
    ),
    "previous": (
        "What was the previous {field} of {id}?",
        "Which {field} did {id} have before this one?",
        "Tell me the last {field} but one of {id}.",
        "Before its current {field}, which did {id} have?",
    ),
    "assign": (
        "Assign {id} to {value}.",
        "Hand {id} over to {value}.",
        "Let {value} take {id}.",
        "{id} should go to {value}.",
    ),
    "resolve": (
        "Resolve {id}.",
        "{id} is fixed. Record that.",
        "Mark {id} as resolved.",
        "Please set {id} to resolved.",
    ),
    "assign_alike": (
        "Assign {id} to the {field} of {other}.",
        "Give {id} the same {field} as {other}.",
        "The {field} of {other} should take {id}.",
        "Hand {id} to the {field} that has {other}.",
    ),
    "resolve_found": (
        "Resolve the incident with {filters}.",
        "The incident with {filters} is fixed. Record that.",
        "Mark the incident that has {filters} as resolved.",
        "Please set the incident with {filters} to resolved.",
    ),
}


# MERGED: Questions and orders about a snapshot of incidents, each with the calls that settle it.

Split = Literal["train", "validation", "test", "stream"]
Call = tuple[str, dict[str, str]]

_LOTS = ("train",) * 6 + ("validation",) + ("test",) * 3 + ("stream",) * 2
_UNSEEN_SHARE = 0.25
_OWNERS = ("group", "assignee")
_COUNTED = [
    (owner, *others)
    for owner in ("group", "assignee", "category")
    for others in ((), ("state",), ("priority",))
]


class Reference(TypedDict):
    """`Task.reference` of a request to the desk. Plain JSON."""

    calls: list[Call]
    answer: str
    changes: Changes  # The final state, as its difference from the snapshot.
    wording: Literal["seen", "unseen"]  # In training.


@dataclasses.dataclass(frozen=True)
class _Request:
    slots: Mapping[str, str]  # Of its wordings.
    calls: list[Call]
    answer: str = DONE
    changes: Changes = dataclasses.field(default_factory=dict)


def generate_tasks(snapshot: Snapshot, split: Split, seed: int, order: int = 0) -> Iterator[Task]:
    """The families take turns until they run out, so that any prefix is balanced.

    `seed` deals the callers and counts to the splits, and `order` draws another sample of a split.
    """
    rng = random.Random(seeds.derive(seed, split, order))

    def is_ours(key: str) -> bool:
        return _LOTS[seeds.derive(seed, key) % len(_LOTS)] == split

    families = _Families(snapshot, is_ours, rng)
    streams = [zip(itertools.repeat(name), getattr(families, name)()) for name in WORDINGS]
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*streams)))
    for index, (family, request) in enumerate(turns):
        *seen, unseen = WORDINGS[family]
        is_unseen = split != "train" and rng.random() < _UNSEEN_SHARE
        prompt = (unseen if is_unseen else rng.choice(seen)).format(**request.slots)
        reference: Reference = {
            "calls": request.calls,
            "answer": request.answer,
            "changes": request.changes,
            "wording": "unseen" if is_unseen else "seen",
        }
        yield Task(f"{split}/{index}", prompt, {"now": snapshot.now}, family, reference)


class _Families:
    """A method for each key of `WORDINGS`. None asks twice about one incident."""

    def __init__(
        self, snapshot: Snapshot, is_ours: Callable[[str], bool], rng: random.Random
    ) -> None:
        self._histories, self._desk = snapshot.histories, Desk(snapshot)
        self._is_ours, self._rng = is_ours, rng
        self._now = now = {number: history[-1] for number, history in self._histories.items()}
        self._ours = [n for n in now if is_ours(n if now[n].caller == MISSING else now[n].caller)]
        self._open = [number for number in self._ours if now[number].is_open]
        self._alike = collections.Counter((event.caller, event.state) for event in now.values())

    def look_up(self) -> Iterator[_Request]:
        """Of open incidents: the state of the others could be guessed."""
        for id in self._shuffled(self._open):
            field = self._rng.choice([f for f in FIELDS if self._value(id, f) != MISSING] or FIELDS)
            calls = [("get", {"id": id})]
            yield _Request({"id": id, "field": field}, calls, self._value(id, field))

    def filter(self) -> Iterator[_Request]:
        for id, filters in self._singled_out():
            yield _Request({"filters": _spelled(filters)}, [("find", filters)], id)

    def count(self) -> Iterator[_Request]:
        """A count spans all callers, so it is dealt to a split by its filters."""
        asked = set()
        for id in self._shuffled(list(self._now)):
            filters = {field: self._value(id, field) for field in self._rng.choice(_COUNTED)}
            text = _spelled(filters)
            if text not in asked and MISSING not in filters.values() and self._is_ours(text):
                asked.add(text)
                answer = str(len(self._desk.find(filters)))
                yield _Request({"filters": text}, [("count", filters)], answer)

    def first(self) -> Iterator[_Request]:
        return self._from_history(0)

    def previous(self) -> Iterator[_Request]:
        return self._from_history(-2)

    def assign(self) -> Iterator[_Request]:
        for id, field, _, value in self._handovers():
            calls = [("assign", {"id": id, field: value})]
            slots = {"id": id, "value": _named(field, value)}
            yield _Request(slots, calls, changes={id: {field: value}})

    def resolve(self) -> Iterator[_Request]:
        for id in self._shuffled(self._open):
            yield _Request({"id": id}, [("resolve", {"id": id})], changes=self._resolved(id))

    def assign_alike(self) -> Iterator[_Request]:
        for id, field, other, value in self._handovers():
            calls = [("get", {"id": other}), ("assign", {"id": id, field: value})]
            slots = {"id": id, "field": field, "other": other}
            yield _Request(slots, calls, changes={id: {field: value}})

    def resolve_found(self) -> Iterator[_Request]:
        for id, filters in self._singled_out():
            calls = [("find", filters), ("resolve", {"id": id})]
            yield _Request({"filters": _spelled(filters)}, calls, changes=self._resolved(id))

    def _from_history(self, position: int) -> Iterator[_Request]:
        """The answer is never the present value, so `get` cannot give it."""
        for id in self._shuffled(self._ours):
            field = self._rng.choice(_OWNERS)
            values = [getattr(event, field) for event in changes_of(self._histories[id], field)]
            if len(values) > 1 and values[position] not in (MISSING, values[-1]):
                slots = {"id": id, "field": field}
                yield _Request(slots, [("history", slots)], values[position])

    def _singled_out(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Open incidents that their caller and state tell from all others."""
        for id in self._shuffled(self._open):
            event = self._now[id]
            filters = {"caller": event.caller, "state": event.state}
            if self._alike[event.caller, event.state] == 1 and MISSING not in filters.values():
                yield id, filters

    def _handovers(self) -> Iterator[tuple[str, str, str, str]]:
        """An open incident, a field, another incident, and that one's different value."""
        for id in self._shuffled(self._open):
            field, other = self._rng.choice(_OWNERS), self._rng.choice(self._ours)
            if (value := self._value(other, field)) not in (MISSING, self._value(id, field)):
                yield id, field, other, value

    def _resolved(self, id: str) -> Changes:
        return {id: {"state": self._desk.snapshot.value("state", RESOLVED)}}

    def _value(self, id: str, field: str) -> str:
        return getattr(self._now[id], field)

    def _shuffled(self, numbers: Sequence[str]) -> list[str]:
        return self._rng.sample(numbers, len(numbers))


def _spelled(filters: Mapping[str, str]) -> str:
    return " and ".join(_named(field, value) for field, value in filters.items())


def _named(field: str, value: str) -> str:
    """A value such as `Group 7` says what it is, and `Active` does not."""
    return value if value.lower().startswith(field) else f"{field} {value}"
