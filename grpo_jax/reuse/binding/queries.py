"""Fits stored solutions to a new query: picks the nearest, and gives their slots its values."""

import collections
import heapq
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from grpo_jax.reuse.adapter.templates import Template, argument_name
from grpo_jax.reuse.binding.programs import Solution, SolutionTurn
from grpo_jax.reuse.binding.spans import Look, Prompts, ValueEvidence, look_of, spans_like
from grpo_jax.reuse.steps import Path, Query, Slot, Span, fold, is_hole, read_query, slots_of
from grpo_jax.types import Tool

_WORDING_COST = 5.0  # For a solution whose wording has nothing in common with the query's.
_CHANGE_COST = 1.5  # For leaving out an optional argument that the solution gave, or adding one.
_KNOWN_GAIN = 2.0  # For a value that the argument has had.
_NAMED_GAIN = 3.0  # For a value that follows the argument's name, or starts with it.

_MAX_SOLUTIONS, _MAX_PER_OUTLINE = 16, 2
_MAX_SPANS, _MAX_BINDINGS = 10, 16  # For one slot, and for one solution.
_SAME_SLOTS_COST = 0.5

_Partial = tuple[float, tuple[tuple[Slot, Span], ...]]  # A cost, and the slots filled so far.


@dataclass(frozen=True)
class Binding:
    """Holds a solution, with the query's text for each slot that its turns now have."""

    cost: float
    solution: Solution
    values: Mapping[Slot, str]


class _Need(NamedTuple):
    """Holds a slot to fill, with the cost of filling it and that of leaving it empty."""

    slot: Slot
    to_fill: float
    to_skip: float


class Binder:
    """Binds a fixed set of solutions to queries.

    Args:
      solutions: the stored successes, oldest first.
      prompts: the prompts of the training tasks.
    """

    def __init__(self, solutions: Sequence[Solution], prompts: Prompts) -> None:
        self._solutions, self._prompts = solutions, prompts
        solved = [(read_query(solution.query), solution.spans) for solution in solutions]
        self._evidence = ValueEvidence(prompts, solved)
        # By the argument's own name, so that tools which have one in common share their examples.
        self._looks: dict[str, list[Look]] = collections.defaultdict(list)
        self._known: dict[str, set[tuple[str, ...]]] = collections.defaultdict(set)
        for query, spans in solved:
            for span in spans:
                self._looks[_name(span.label)].append(look_of(query, span.start, span.end))
                self._known[_name(span.label)].add(query.value(span))
        self._wordings = [
            self._vector({word: 1 for word in solution.wording if not is_hole(word)})
            for solution in solutions
        ]

    def bindings(self, text: str, tools: Mapping[str, Tool]) -> Iterator[Binding]:
        """Yields the likeliest bindings of the nearest solutions that call only these tools."""
        query, ranked = read_query(text), dict[str, list[tuple[float, Span]]]()
        for distance, solution in self._nearest(query, tools):
            widened, needs = _with_all_arguments(solution, tools)
            beam: list[_Partial] = [(distance, ())]
            for slot, to_fill, to_skip in needs:
                if (name := _name(slot.label)) not in ranked:
                    ranked[name] = self._ranked_spans(query, name)
                skipped = [(cost + to_skip, taken) for cost, taken in beam if to_skip < math.inf]
                filled = [
                    (cost + to_fill + own, (*taken, (slot, span)))
                    for cost, taken in beam
                    for own, span in ranked[name]
                    if not any(span.overlaps(other) for _, other in taken)
                ]
                beam = _varied([*skipped, *filled])
            for cost, taken in beam:
                values = {slot: query.spell(span) for slot, span in taken}
                absent = {need.slot for need in needs} - values.keys()
                yield Binding(cost, _without(widened, absent), values)

    def _nearest(self, query: Query, tools: Collection[str]) -> list[tuple[float, Solution]]:
        """Returns the solutions whose wording is nearest to the query's, with their costs."""
        rarities = self._prompts.rarities(query)
        ours = self._vector({w: 1.2 - r for w, r in zip(query.folded, rarities, strict=True)})
        costs = [
            _WORDING_COST * (1 - sum(weight * ours.get(word, 0) for word, weight in theirs.items()))
            for theirs in self._wordings
        ]
        nearest, taken = [], collections.Counter[Hashable]()
        for index in sorted(range(len(costs)), key=costs.__getitem__):
            solution = self._solutions[index]
            if all(name in tools for turn in solution.turns for name in turn.tools):
                taken[solution.outline] += 1
                if taken[solution.outline] <= _MAX_PER_OUTLINE:
                    nearest.append((costs[index], solution))
        return nearest[:_MAX_SOLUTIONS]

    def _vector(self, words: Mapping[str, float]) -> dict[str, float]:
        """Returns weighted words as a TF-IDF vector of length 1."""
        weights = {word: x * self._prompts.weight(word) for word, x in words.items()}
        length = math.hypot(*weights.values()) or 1
        return {word: weight / length for word, weight in weights.items()}

    def _ranked_spans(self, query: Query, name: str) -> list[tuple[float, Span]]:
        """Returns the query's likeliest values for the argument `name`, with their costs."""
        sums = list(itertools.accumulate(self._evidence.costs(query), initial=0.0))
        mentions = list(query.find(fold(name.replace("_", " ")), name))
        named = {position for span in mentions for position in (span.start, span.end)}
        found = []
        for cost, start, end in spans_like(query, self._looks.get(name, ())):
            span = Span(start, end, name)
            is_named = start in named and span not in mentions
            if is_named or name in self._looks:
                cost += sums[end] - sums[start] - _NAMED_GAIN * is_named
                found.append((cost - _KNOWN_GAIN * (query.value(span) in self._known[name]), span))
        return heapq.nsmallest(_MAX_SPANS, found)


def _varied(partials: Sequence[_Partial]) -> list[_Partial]:
    """Returns the cheapest, but not only those that fill the same slots in ever worse ways."""
    ranked, cheaper = [], collections.Counter[Hashable]()
    for cost, taken in sorted(partials):
        slots = tuple(slot for slot, _ in taken)
        ranked.append((cost + _SAME_SLOTS_COST * cheaper[slots], (cost, taken)))
        cheaper[slots] += 1
    return [partial for _, partial in heapq.nsmallest(_MAX_BINDINGS, ranked)]


def _name(label: str) -> str:
    """Returns the argument's own name in a span's label, such as `city` in `+book.from.city`."""
    return next(key for key in reversed(label.split(".")) if not key.isdecimal())


def _with_all_arguments(
    solution: Solution, tools: Mapping[str, Tool]
) -> tuple[Solution, list[_Need]]:
    """Gives the solution's calls every optional text argument, and returns the slots to fill.

    One example of a search or a filter then stands for the other combinations of its arguments.
    """
    uses = collections.Counter(
        hole for turn in solution.turns for _, part in turn.parts for hole in part.holes
    )
    needs = {slot: _Need(slot, 0, math.inf) for slot in slots_of(solution.spans).values()}
    turns = []
    for depth, turn in enumerate(solution.turns):
        parts = dict(turn.parts)
        for index, tool in enumerate(turn.tools):
            schema = tools[tool].parameters
            given = {path[1] for path in parts if path[0] == index}
            for key, described in (schema.get("properties") or {}).items():
                if key in (schema.get("required") or ()):
                    continue
                if key not in given and _is_text(described):
                    slot = Slot(argument_name(tool, (key,)), -1 - depth * len(turn.tools) - index)
                    parts[index, key] = Template(slot.label, (slot,))
                    needs[slot] = _Need(slot, _CHANGE_COST, 0)
                elif (part := parts.get((index, key))) and len(part.pieces) == 1:
                    slot = part.pieces[0]  # type: ignore[assignment]
                    if slot in needs and uses[slot] == 1:
                        needs[slot] = _Need(slot, 0, _CHANGE_COST)
        turns.append(replace(turn, parts=_in_schema_order(parts, turn, tools)))
    return replace(solution, turns=tuple(turns)), sorted(needs.values(), key=lambda x: x.to_skip)


def _is_text(described: object) -> bool:
    """Returns whether a parameter's JSON Schema allows a string."""
    if not isinstance(described, Mapping):
        return False
    return "string" in str(described.get("type")) or any(map(_is_text, described.get("anyOf", ())))


def _in_schema_order(
    parts: Mapping[Path, Template], turn: SolutionTurn, tools: Mapping[str, Tool]
) -> tuple[tuple[Path, Template], ...]:
    """Returns the parts with each added argument before the first given one that it precedes."""
    ordered = list(turn.parts)
    for path in (path for path in parts if path not in dict(turn.parts)):
        keys = list(tools[turn.tools[int(path[0])]].parameters["properties"])
        later = {(path[0], key) for key in keys[keys.index(path[1]) :]}
        place = next((i for i, (x, _) in enumerate(ordered) if x[:2] in later), len(ordered))
        ordered.insert(place, (path, parts[path]))
    return tuple(ordered)


def _without(solution: Solution, absent: Collection[Slot]) -> Solution:
    """Returns the solution without the optional arguments that these slots would have filled."""

    def is_given(part: Template) -> bool:
        return not any(hole in absent for hole in part.holes)

    turns = (
        replace(turn, parts=tuple((path, part) for path, part in turn.parts if is_given(part)))
        for turn in solution.turns
    )
    return replace(solution, turns=tuple(turns))
