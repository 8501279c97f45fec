"""A successful episode as a program with holes, which can be run again one turn at a time."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_jax.reuse.fields import all_fields, same_shape
from grpo_jax.reuse.steps import Call, Episode, Result, Turn, turn_key
from grpo_jax.reuse.templates import (
    Template,
    Wording,
    field_holes,
    shared_spans,
    slot_holes,
    trace,
)

_RELATIVE_TIME = re.compile(
    r"\b(today|tonight|tomorrow|yesterday|now|ago|"
    r"(this|last|next|past) (\d+ )?(hour|day|week|month|quarter|year)s?)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Argument:
    template: Template
    is_number: bool

    def fill(self, slots: Sequence[str], results: Sequence[Result]) -> Any:
        text = self.template.fill(slots, results)
        if text is None or (self.is_number and not re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text)):
            raise _Unfillable
        return json.loads(text) if self.is_number else text


class _Unfillable(Exception):
    pass


class Program:
    """Each argument and each part of the answer is traced to the query, a result or a constant."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.slots = _find_slots(episode)
        self.wording = Wording(episode.query, self.slots)
        self._calls: list[list[Call]] = []  # With an `_Argument` for each text and number.
        results: tuple[Result, ...] = ()
        for step in episode.steps:
            traced = functools.partial(self._trace_argument, results)
            self._calls.append([Call(c.name, _map(traced, c.arguments)) for c in step.calls])
            results += step.results
        holes = slot_holes(self.slots) | field_holes(results)
        self.answer = trace(episode.answer or "", holes, results)
        self.plan = repr((self._calls, self.answer))  # Equal for programs that do the same.

    def _trace_argument(self, results: Sequence[Result], value: Any) -> Any:
        if not _is_traceable(value):
            return value
        holes = field_holes(results) | slot_holes(self.slots)
        return _Argument(trace(str(value), holes, results), not isinstance(value, str))

    def templates(self, turn: int) -> list[Template]:
        if turn == len(self._calls):
            return [self.answer]
        leaves = _leaves([call.arguments for call in self._calls[turn]])
        return [leaf.template for leaf in leaves if isinstance(leaf, _Argument)]

    @functools.cached_property
    def is_dated(self) -> bool:
        """The query says "today" or the like, and the model, not a tool, supplied the date."""
        if not _RELATIVE_TIME.search(self.episode.query):
            return False
        constants = [t.constants for turn in range(len(self._calls)) for t in self.templates(turn)]
        return not self._calls or bool(re.search(r"\d", repr(constants)))

    def replay(self, so_far: Episode) -> Turn | None:
        """The stored turn, provided that every call and result so far is the stored one."""
        steps, turn = self.episode.steps, len(so_far.steps)
        if so_far.path != self.episode.path[:turn]:
            return None
        return steps[turn].calls if turn < len(steps) else self.episode.answer

    def adapt(self, slots: Sequence[str], so_far: Episode) -> Turn | None:
        """The next turn with its holes filled, provided that the episode is on the stored path."""
        turn, results = len(so_far.steps), so_far.results
        if turn > len(self._calls):
            return None
        try:
            for index, step in enumerate(so_far.steps):
                if turn_key(step.calls) != turn_key(self._fill_calls(index, slots, results)):
                    return None
                if not all(map(same_shape, self.episode.steps[index].results, step.results)):
                    return None
            if turn < len(self._calls):
                return self._fill_calls(turn, slots, results)
        except _Unfillable:
            return None
        return self.answer.fill(slots, results) if self._answer_holds(slots, results) else None

    def _fill_calls(
        self, turn: int, slots: Sequence[str], results: Sequence[Result]
    ) -> tuple[Call, ...]:
        def fill(leaf: Any) -> Any:
            return leaf.fill(slots, results) if isinstance(leaf, _Argument) else leaf

        return tuple(Call(call.name, _map(fill, call.arguments)) for call in self._calls[turn])

    def _answer_holds(self, slots: Sequence[str], results: Sequence[Result]) -> bool:
        """The answer's own words ("on time") may rest on any field that it does not quote."""
        if not self.answer.places:
            return tuple(slots) == self.slots and tuple(results) == self.episode.results
        if not self.answer.constants:
            return True
        quoted = {(place.result, place.label) for place in self.answer.places}

        def unquoted(results: Sequence[Result], slots: Sequence[str]) -> list[str]:
            return [
                value
                for place, value in all_fields(results)
                if (place.result, place.label) not in quoted and value not in slots
            ]

        return unquoted(results, slots) == unquoted(self.episode.results, self.slots)


def _find_slots(episode: Episode) -> tuple[str, ...]:
    """The spans of the query that went into arguments, other than by way of a result."""
    slots: list[str] = []
    results: tuple[Result, ...] = ()
    for step in episode.steps:
        fields = field_holes(results)
        for value in filter(_is_traceable, _leaves([call.arguments for call in step.calls])):
            spans = shared_spans(str(value), episode.query)
            if str(value) not in fields or spans == [str(value)]:
                slots += spans
        results += step.results
    return tuple(dict.fromkeys(slots))


def _is_traceable(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _map(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _map(function, value) for key, value in data.items()}
    if isinstance(data, list):
        return [_map(function, value) for value in data]
    return function(data)


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for value in data.values() if isinstance(data, dict) else data:
            yield from _leaves(value)
    else:
        yield data
