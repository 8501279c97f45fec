"""Keeps a traced success as a `Solution`: its program, with none of the values that it used.

A run's checkpoints hold these, so that a resumed run guides as the original did. A solution says
where each value came from and what it looked like. Only the query is text, and a checkpoint names
the task in its place.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from grpo_jax.reuse.adapter.templates import Lookup, Template
from grpo_jax.reuse.adapter.tracing import Program, is_traceable
from grpo_jax.reuse.binding.spans import Look, look_of
from grpo_jax.reuse.steps import (
    CallResult,
    Episode,
    Path,
    Place,
    Query,
    Slot,
    Span,
    fold,
    read_episode,
    read_query,
)
from grpo_jax.types import Message

CASES: tuple[Callable[[str], str], ...] = (str, str.lower, str.title, str.upper)

_FROM_RESULT = ""  # The label of a slot that a `ResultHole` fills. No argument has this name.
_MAX_KEPT, _MAX_WORDINGS = 256, 8


class Field(NamedTuple):
    """Says which field of which tool result, counted over the episode, held a value."""

    result: int
    label: str
    row: int


@dataclass(frozen=True)
class ResultHole:
    """Stands for a value that came from a tool result.

    Attributes:
      slot: stands for it in the templates.
      fields: those that held it.
      look: describes it if it was only a part of its field. None means the whole field.
    """

    slot: Slot
    fields: tuple[Field, ...]
    look: Look | None


@dataclass(frozen=True)
class SolutionTurn:
    """Holds a `Move`'s tools and templates, in which every hole is a `Slot`."""

    tools: tuple[str, ...]
    parts: tuple[tuple[Path, Template], ...]
    holes: tuple[ResultHole, ...]


@dataclass(frozen=True)
class Solution:
    """Holds how one query was solved.

    Attributes:
      query: the query.
      spans: the parts of the query that the turns used.
      turns: the calls of each turn, and then the answer.
      cases: for each target that changed the case of the query's words, the index in `CASES`.
      task: the id of the training task that has the query, if one does.
    """

    query: str
    spans: tuple[Span, ...]
    turns: tuple[SolutionTurn, ...]
    cases: tuple[tuple[str, int], ...] = ()
    task: str = ""

    @property
    def outline(self) -> Hashable:
        """Returns what solutions of one kind share: their arguments, and the fields they read."""
        return tuple(
            (
                tuple(sorted(part.target for _, part in turn.parts)) or turn.tools,
                tuple((h.fields[0].label, h.look and h.look.shape) for h in turn.holes),
            )
            for turn in self.turns
        )

    @property
    def wording(self) -> tuple[str, ...]:
        """Returns the query's tokens, with a hole in place of each value."""
        return read_query(self.query).pattern(self.spans)


def own_episode(query: str, messages: Sequence[Message]) -> Episode | None:
    """Returns what the agent did after the opening of a conversation, as an episode of `query`."""
    own = (i for i, m in enumerate(messages) if m.role == "assistant" and not m.given)
    return read_episode([Message("user", query), *messages[next(own, len(messages)) :]])


def solution_of(query: str, messages: Sequence[Message], task: str = "") -> Solution | None:
    """Traces a success. Returns None unless it is one request, its calls and an answer.

    A turn whose calls all failed is left out, since it was no part of the solution.
    """
    episode = own_episode(query, messages)
    if episode is None or not isinstance(episode.reply, str) or not is_traceable(episode):
        return None
    useful = tuple(s for s in episode.steps if not all(result.is_error for result in s.results))
    program = Program(replace(episode, steps=useful))
    turns = []
    for move in program.moves:
        lookups = (h for part in move.parts.values() for h in part.holes if isinstance(h, Lookup))
        slots = {x: Slot(_FROM_RESULT, n) for n, x in enumerate(dict.fromkeys(lookups))}
        parts = tuple(
            (path, replace(part, pieces=tuple(slots.get(p, p) for p in part.pieces)))  # type: ignore[arg-type]
            for path, part in move.parts.items()
        )
        holes = tuple(_hole(slot, x.places, program.episode.results) for x, slot in slots.items())
        turns.append(SolutionTurn(move.tools, parts, holes))
    cases = {
        target: next((i for i, case in enumerate(CASES) if case(said) == written), 0)
        for target, said, written in program.spellings
    }
    changed = tuple((target, case) for target, case in cases.items() if case)
    return Solution(query, tuple(sorted(program.spans)), tuple(turns), changed, task)


def _hole(slot: Slot, places: Sequence[Place], results: Sequence[CallResult]) -> ResultHole:
    fields = tuple(Field(place.result, place.label, place.row) for place in places)
    place, look = places[0], None
    if place.pattern:
        text = Query(replace(place, pattern="").read(results) or "")
        if span := next(text.find(fold(place.read(results) or ""), ""), None):
            look = look_of(text, span.start, span.end)
    return ResultHole(slot, fields, look)


def worth_keeping(solutions: Sequence[Solution]) -> list[Solution]:
    """Returns a bounded number of the solutions, which are oldest first, in that order.

    It keeps the latest wordings of each outline. Every outline keeps one before any keeps a second,
    so that common successes never push out a rare one.
    """
    first = {(x.outline, x.wording): i for i, x in reversed(list(enumerate(solutions)))}
    newer, ranks = collections.Counter[Hashable](), {}
    for (outline, _), index in sorted(first.items(), key=lambda item: -item[1]):
        if newer[outline] < _MAX_WORDINGS:
            ranks[index] = newer[outline]
        newer[outline] += 1
    return [solutions[i] for i in sorted(sorted(ranks, key=ranks.__getitem__)[:_MAX_KEPT])]
