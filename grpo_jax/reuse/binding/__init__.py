"""Searches for a solution to a task among the bindings of stored successes.

The adapter serves one turn that must be right, so it needs many examples and refuses when in doubt.
In training a verifier checks each whole episode, so memory can guess, and one or two examples of a
kind of task are enough. Both trace episodes and fill in templates by the same code (`adapter`).

1. A success is traced, and kept without its values (`programs`).
2. The nearest ones are fitted to the new query, each in several ways (`queries`, `spans`).
3. A `Search` plays these as the agent's model. Where a turn needs a value from a tool result, it
   tries the stored field first, and in later episodes other rows, fields and parts of fields.

Every choice has a cost, and the cheapest untried episode comes next. The search sees a query, the
tools and their results. It learns nothing from the verifier, which only says when to stop.
"""

import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from grpo_jax.reuse.adapter.templates import Template, fill
from grpo_jax.reuse.binding.programs import CASES, Field, ResultHole, SolutionTurn, own_episode
from grpo_jax.reuse.binding.queries import Binder, Binding
from grpo_jax.reuse.binding.spans import spans_like
from grpo_jax.reuse.steps import (
    CallResult,
    Path,
    Span,
    Turn,
    all_fields,
    read_query,
    turn_key,
    words,
    write_turn,
)
from grpo_jax.types import Message, Options, Tool

# The costs of reading a value from elsewhere than the stored solution did.
_OTHER_RESULT, _OTHER_LABEL, _OTHER_ROW = 1.5, 2.0, 0.6
_ASKED_FOR = -0.3  # In place of `_OTHER_LABEL`, if the query names that label and not the stored.
_NO_ECHO = 3.0  # For each result that repeated the stored value, and does not repeat this one.
_SPLIT_ROW = 1.5  # For two values that stood in one row, and now do not.
# For each failed episode that made the same first calls, for each that called the same tools, and
# for each that also read the same kind of answer. Without these, one wrong guess and all its
# variations would use up the tries.
_FATIGUE = (0.15, 0.05, 0.3)
_NEARER = 0.05  # It breaks ties in favour of later results and earlier rows.

_MAX_VALUES, _MAX_TURNS = 12, 16  # The alternatives for one hole, and for one turn.
_MAX_FIELDS, _MAX_FIELD_CHARS = 12, 2000  # How much text is searched for a part of a field.

_GIVE_UP = Message("assistant", truncated=True)  # It ends the episode as one that did not finish.


class _Value(NamedTuple):
    cost: float
    text: str
    field: Field


@dataclass(frozen=True, order=True)
class _Node:
    """Holds an episode so far, whose last turn has not been played under this binding."""

    cost: float
    number: int
    binding: Binding = field(compare=False)
    turns: tuple[Turn, ...] = field(compare=False)

    @functools.cached_property
    def kinds(self) -> tuple[Any, Any, Any]:
        """Returns what it shares with the episodes that count against it under `_FATIGUE`."""
        turns = self.binding.solution.turns
        tools = tuple(turn.tools for turn in turns)
        read = tuple(
            (hole.fields[0].label, hole.look and hole.look.shape) for hole in turns[-1].holes
        )
        return self.key[0], tools, (tools, read)

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """Returns what nodes with the same turns share."""
        return tuple((isinstance(turn, str), turn_key(turn)) for turn in self.turns)


class Search:
    """Acts as an agent's `LanguageModel` for one task, and plays another guess in each episode.

    Args:
      binder: holds the stored successes.
      query: the task's prompt.
      may_call: says whether a guess may call a tool.

    Attributes:
      is_exhausted: whether the last episode found nothing left to try.
    """

    def __init__(self, binder: Binder, query: str, may_call: Callable[[Tool], bool]) -> None:
        self._binder, self._query, self._may_call = binder, query, may_call
        self._asked = set(words(query))
        self._tools: dict[str, Tool] | None = None
        self._open: list[_Node] = []
        self._tried = collections.Counter[Any]()
        self._numbers = itertools.count()
        self._node: _Node | None = None
        self._played: dict[Any, Sequence[CallResult]] = {}  # All results so far, by a node's key.
        self.is_exhausted = False

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the next turn of the present guess, or gives the episode up."""
        asked = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
        is_follow_up = any(message.action == "adapt" for message in messages[:asked])
        episode = own_episode(self._query, messages[asked:])
        if is_follow_up or episode is None or episode.reply is not None:
            return _GIVE_UP
        depth = len(episode.steps)
        if not depth:
            self._node = self._next_guess(tools)
            self.is_exhausted = self._node is None
        elif self._node and depth == len(self._node.turns):
            self._played[self._node.key] = episode.results
            following = sorted(self._following(self._node, episode.results))
            self._node = following[0] if following else None
            self._open += following[1:]
        if self._node is None or depth >= len(self._node.turns):
            return _GIVE_UP
        if isinstance(turn := self._node.turns[depth], str):
            self._played[self._node.key] = ()
        return replace(write_turn(turn), action="adapt")

    def _next_guess(self, tools: Sequence[Tool]) -> _Node | None:
        """Returns the cheapest node that no episode has played, after expanding those that were."""
        if self._tools is None:
            self._tools = {tool.name: tool for tool in tools if self._may_call(tool)}
            for binding in self._binder.bindings(self._query, self._tools):
                self._open += self._following(_Node(binding.cost, 0, binding, ()), ())

        def fatigue(node: _Node) -> float:
            return sum(x * self._tried[kind] for x, kind in zip(_FATIGUE, node.kinds, strict=True))

        heap = sorted((node.cost + fatigue(node), node) for node in self._open)
        found = None
        while heap and not found:
            _, node = heapq.heappop(heap)
            if node.key not in self._played:
                found = node
                self._tried.update(node.kinds)
            else:
                for following in self._following(node, self._played[node.key]):
                    heapq.heappush(heap, (following.cost + fatigue(following), following))
        self._open = [node for _, node in heap]
        return found

    def _following(self, node: _Node, results: Sequence[CallResult]) -> Iterator[_Node]:
        """Yields the ways to write the next turn. There is none after an answer or an error."""
        solution, depth = node.binding.solution, len(node.turns)
        if depth == len(solution.turns) or any(result.is_error for result in results):
            return
        turn, cases = solution.turns[depth], dict(solution.cases)
        for cost, chosen in self._choices(turn.holes, results):
            values = {
                **node.binding.values,
                **{hole.slot: value.text for hole, value in chosen.items()},
            }

            def write(target: str, text: str) -> str:
                is_quoted = text in node.binding.values.values()
                return CASES[cases.get(target, 0)](text) if is_quoted else text

            if written := fill(turn.tools, self._parts(turn, chosen), values, results, write):
                turns = (*node.turns, written)
                yield _Node(node.cost + cost, next(self._numbers), node.binding, turns)

    def _choices(
        self, holes: Sequence[ResultHole], results: Sequence[CallResult]
    ) -> list[tuple[float, dict[ResultHole, _Value]]]:
        """Returns the cheapest ways to fill all the holes from the results, with their costs."""
        beam: list[tuple[float, dict[ResultHole, _Value]]] = [(0, {})]
        for hole in holes:
            longer = [
                (cost + value.cost + _split_cost(hole, value, chosen), chosen | {hole: value})
                for value in self._values(hole, results)
                for cost, chosen in beam
            ]
            beam = heapq.nsmallest(_MAX_TURNS, longer, key=lambda choice: choice[0])
        return beam

    def _values(self, hole: ResultHole, results: Sequence[CallResult]) -> list[_Value]:
        """Returns the likeliest distinct values for a hole."""
        found = []
        for place, text in all_fields(results):
            now = Field(place.result, place.label, place.row)
            cost = min(self._move_cost(stored, now) for stored in hole.fields)
            cost += _NEARER * (len(results) - 1 - now.result + now.row)
            if not hole.look and len(echoes := {stored.result for stored in hole.fields}) > 1:
                # Such as an id, which a search listed and the record that was then read repeats.
                cost += _NO_ECHO * sum(text not in results[i].text for i in echoes)
            found += [_Value(cost, text, now)] if text else []
        if hole.look:
            fields, found = heapq.nsmallest(_MAX_FIELDS, found), []
            for cost, text, now in fields:
                tokens = read_query(text[:_MAX_FIELD_CHARS])
                spans = heapq.nsmallest(_MAX_VALUES, spans_like(tokens, [hole.look]))
                for own, start, end in spans:
                    found.append(_Value(cost + own, tokens.spell(Span(start, end, "")), now))
        cheapest = {value.text: value for value in sorted(found, reverse=True)}
        return heapq.nsmallest(_MAX_VALUES, cheapest.values())

    def _move_cost(self, stored: Field, now: Field) -> float:
        """Returns the cost of reading the field `now` in place of the `stored` one."""
        cost = _OTHER_RESULT * (now.result != stored.result) + _OTHER_ROW * (now.row != stored.row)
        if now.label == stored.label:
            return cost
        is_asked_for = stored.label and self._is_named(now.label) > self._is_named(stored.label)
        return cost + (_ASKED_FOR if is_asked_for else _OTHER_LABEL)

    def _is_named(self, label: str) -> bool:
        named = words(_last_key(label).replace("_", " "))
        return bool(named) and self._asked.issuperset(named)

    def _parts(
        self, turn: SolutionTurn, chosen: Mapping[ResultHole, _Value]
    ) -> dict[Path, Template]:
        """Returns a turn's templates. An argument that is named after its field follows it."""
        assert self._tools is not None
        parts = dict(turn.parts)
        for hole, value in chosen.items():
            old, new = _last_key(hole.fields[0].label), _last_key(value.field.label)
            for index, tool in enumerate(turn.tools):
                takes = self._tools[tool].parameters.get("properties") or ()
                copies = (index, old) in parts and parts[index, old].pieces == (hole.slot,)
                if copies and new in takes and (index, new) not in parts:
                    parts = {(index, new) if p == (index, old) else p: x for p, x in parts.items()}
        return parts


def _split_cost(hole: ResultHole, value: _Value, chosen: Mapping[ResultHole, _Value]) -> float:
    """Returns the cost of parting a value from those that shared its row in the stored solution."""
    rows = {(stored.result, stored.row) for stored in hole.fields}
    return _SPLIT_ROW * sum(
        any((stored.result, stored.row) in rows for stored in other.fields)
        and theirs.field.result == value.field.result
        and theirs.field.row != value.field.row
        for other, theirs in chosen.items()
    )


def _last_key(label: str) -> str:
    return label.rpartition(".")[2]
