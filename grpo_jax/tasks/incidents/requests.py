"""Draws questions and orders about a snapshot of incidents, each with the calls that settle it.

Callers, with all their incidents, are divided among the splits: half for training, a twelfth for
validation, a quarter for testing and a sixth for the stream. Counts are divided by their filters.
So no incident, caller or count is asked about in two splits, though the tools see the whole desk.
The last of each family's wordings is used in a quarter of the held-out tasks, and never in
training.
"""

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
from grpo_jax.tasks.suite import in_turns
from grpo_jax.types import Task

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

Split = Literal["train", "validation", "test", "stream"]
Call = tuple[str, dict[str, str]]

_SPLIT_BUCKETS = ("train",) * 6 + ("validation",) + ("test",) * 3 + ("stream",) * 2
_UNSEEN_SHARE = 0.25
_OWNERS = ("group", "assignee")
_COUNTED = [
    (owner, *others)
    for owner in ("group", "assignee", "category")
    for others in ((), ("state",), ("priority",))
]


class DeskReference(TypedDict):
    """The `Task.reference` of a request to the desk, as plain JSON."""

    calls: list[Call]
    answer: str
    changes: Changes  # The final state, as its difference from the snapshot.
    wording: Literal["seen", "unseen"]  # In training.


@dataclasses.dataclass(frozen=True)
class _TaskDraft:
    slots: Mapping[str, str]  # Of its wordings.
    calls: list[Call]
    answer: str = DONE
    changes: Changes = dataclasses.field(default_factory=dict)


def generate_tasks(snapshot: Snapshot, split: Split, seed: int, order: int = 0) -> Iterator[Task]:
    """Yields a split's tasks. The families take turns, so that any prefix is balanced.

    `seed` divides the callers and counts among the splits, and `order` draws another sample of one.
    """
    rng = random.Random(seeds.derive(seed, split, order))

    def is_ours(key: str) -> bool:
        return _SPLIT_BUCKETS[seeds.derive(seed, key) % len(_SPLIT_BUCKETS)] == split

    families = _Families(snapshot, is_ours, rng)
    streams = [zip(itertools.repeat(name), getattr(families, name)()) for name in WORDINGS]
    for index, (family, request) in enumerate(in_turns(streams)):
        *seen, unseen = WORDINGS[family]
        is_unseen = split != "train" and rng.random() < _UNSEEN_SHARE
        prompt = (unseen if is_unseen else rng.choice(seen)).format(**request.slots)
        reference: DeskReference = {
            "calls": request.calls,
            "answer": request.answer,
            "changes": request.changes,
            "wording": "unseen" if is_unseen else "seen",
        }
        context, calls = {"now": snapshot.now}, len(request.calls)
        yield Task(f"{split}/{index}", prompt, context, family, reference, calls_needed=calls)


class _Families:
    """The generators of tasks: a method for each key of `WORDINGS`. None repeats an incident."""

    def __init__(
        self, snapshot: Snapshot, is_ours: Callable[[str], bool], rng: random.Random
    ) -> None:
        self._histories, self._desk = snapshot.histories, Desk(snapshot)
        self._is_ours, self._rng = is_ours, rng
        self._now = now = {number: history[-1] for number, history in self._histories.items()}
        self._ours = [n for n in now if is_ours(n if now[n].caller == MISSING else now[n].caller)]
        self._open = [number for number in self._ours if now[number].is_open]
        self._alike = collections.Counter((event.caller, event.state) for event in now.values())

    def look_up(self) -> Iterator[_TaskDraft]:
        """Asks for a field of an open incident. The state of the others could be guessed."""
        for id in self._shuffled(self._open):
            field = self._rng.choice([f for f in FIELDS if self._value(id, f) != MISSING] or FIELDS)
            calls = [("get", {"id": id})]
            yield _TaskDraft({"id": id, "field": field}, calls, self._value(id, field))

    def filter(self) -> Iterator[_TaskDraft]:
        for id, filters in self._singled_out():
            yield _TaskDraft({"filters": _spelled(filters)}, [("find", filters)], id)

    def count(self) -> Iterator[_TaskDraft]:
        """Asks for a count. It spans all callers, so its filters decide its split."""
        asked = set()
        for id in self._shuffled(list(self._now)):
            filters = {field: self._value(id, field) for field in self._rng.choice(_COUNTED)}
            text = _spelled(filters)
            if text not in asked and MISSING not in filters.values() and self._is_ours(text):
                asked.add(text)
                answer = str(len(self._desk.find(filters)))
                yield _TaskDraft({"filters": text}, [("count", filters)], answer)

    def first(self) -> Iterator[_TaskDraft]:
        return self._from_history(0)

    def previous(self) -> Iterator[_TaskDraft]:
        return self._from_history(-2)

    def assign(self) -> Iterator[_TaskDraft]:
        for id, field, _, value in self._handovers():
            calls = [("assign", {"id": id, field: value})]
            slots = {"id": id, "value": _named(field, value)}
            yield _TaskDraft(slots, calls, changes={id: {field: value}})

    def resolve(self) -> Iterator[_TaskDraft]:
        for id in self._shuffled(self._open):
            yield _TaskDraft({"id": id}, [("resolve", {"id": id})], changes=self._resolved(id))

    def assign_alike(self) -> Iterator[_TaskDraft]:
        for id, field, other, value in self._handovers():
            calls = [("get", {"id": other}), ("assign", {"id": id, field: value})]
            slots = {"id": id, "field": field, "other": other}
            yield _TaskDraft(slots, calls, changes={id: {field: value}})

    def resolve_found(self) -> Iterator[_TaskDraft]:
        for id, filters in self._singled_out():
            calls = [("find", filters), ("resolve", {"id": id})]
            yield _TaskDraft({"filters": _spelled(filters)}, calls, changes=self._resolved(id))

    def _from_history(self, position: int) -> Iterator[_TaskDraft]:
        """Asks for an earlier value that differs from the present one, so `get` cannot give it."""
        for id in self._shuffled(self._ours):
            field = self._rng.choice(_OWNERS)
            values = [getattr(event, field) for event in changes_of(self._histories[id], field)]
            if len(values) > 1 and values[position] not in (MISSING, values[-1]):
                slots = {"id": id, "field": field}
                yield _TaskDraft(slots, [("history", slots)], values[position])

    def _singled_out(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yields the open incidents that their caller and state identify, with those filters."""
        for id in self._shuffled(self._open):
            event = self._now[id]
            filters = {"caller": event.caller, "state": event.state}
            if self._alike[event.caller, event.state] == 1 and MISSING not in filters.values():
                yield id, filters

    def _handovers(self) -> Iterator[tuple[str, str, str, str]]:
        """Yields an open incident, a field, another incident, and that one's different value."""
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
    """Puts the field's name before a value such as `Active`, but not before `Group 7`."""
    return value if value.lower().startswith(field) else f"{field} {value}"
