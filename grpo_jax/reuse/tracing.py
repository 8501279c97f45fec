"""Finds where each value of a turn came from: the query, an earlier result, or nowhere."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpo_jax.reuse.fields import Place, all_fields, place_within, whole
from grpo_jax.reuse.queries import Query, Span, fold
from grpo_jax.reuse.rewording import Rewording, argument_name
from grpo_jax.reuse.steps import Path, Result, Turn, as_text, tool_names, words
from grpo_jax.reuse.templates import ANSWER, LITERAL, Lookup, is_code

LONGEST_CUE = 3  # Tokens.

_VALUE_IN_CODE = re.compile(rf"{LITERAL.pattern}|{whole(r'[0-9]+(?:[.][0-9]+)?')}")

_Piece = str | Span | Lookup


class Draft(NamedTuple):
    """A template with spans for slots, which are numbered once all the spans are known."""

    target: str
    pieces: Sequence[_Piece]
    is_text: bool


@dataclass(frozen=True)
class Habits:
    """What many episodes show about tracing, and one cannot."""

    rewording: Rewording = field(default_factory=Rewording)
    # (target, value) -> the phrases that call for it: ("month", "05") -> ("may",).
    cues: Mapping[tuple[str, str], frozenset[tuple[str, ...]]] = field(default_factory=dict)
    # (tools called so far, target, a place or a constant) -> how often it explained the value.
    sources: Mapping[tuple[Any, ...], int] = field(default_factory=dict)


class Tracer:
    """Follows one episode, turn by turn."""

    def __init__(self, query: Query, habits: Habits) -> None:
        self.query, self._habits = query, habits
        self.spans: list[Span] = []
        self.called: tuple[str, ...] = ()
        # Evidence for `Habits`.
        self.spellings: list[tuple[str, str, str]] = []  # Target, the query's words, as written.
        self.sources: list[tuple[Any, ...]] = []  # Every key of `Habits.sources` that fits.
        self.untraced: list[tuple[str, str]] = []  # Target and value, of short constants.

    def trace(self, turn: Turn, results: Sequence[Result]) -> dict[Path, Draft]:
        """The next turn, given the results so far."""
        self._earlier, self._results = list(self.spans), results
        self._fields = _places_by_value(results)
        if isinstance(turn, str):
            return {(): Draft(ANSWER, self._trace_answer(turn), True)}
        leaves = {(i, *path): v for i, call in enumerate(turn) for path, v in call.leaves.items()}
        traced = {}
        # The longest first: a short value may also be a word of a long one.
        for path in sorted(leaves, key=lambda path: -len(fold(as_text(leaves[path])))):
            index, value = int(path[0]), leaves[path]
            tool = turn[index].name
            target = argument_name(tool, path[1:])
            repeats = (*self.called, *tool_names(turn)[:index]).count(tool)
            pieces = self._trace_argument(value, target, "+" * repeats + target)
            traced[path] = Draft(target, pieces, isinstance(value, str))
        self.called += tool_names(turn)
        return {path: traced[path] for path in leaves}

    def _trace_argument(self, value: Any, target: str, label: str) -> Sequence[_Piece]:
        text = as_text(value)
        is_plain = isinstance(value, str | int | float) and not isinstance(value, bool)
        fillers = self._habits.rewording.fillers.get(target, frozenset())
        if words(text) and fillers.issuperset(words(text)):
            return [text]
        in_query = is_plain and fillers.isdisjoint(words(text))
        if in_query and (span := self._claim(text, target, label)):
            return [span]
        self.sources.append((self.called, target, text))
        places = self._fields.get(text, [])
        if is_plain and not places and not isinstance(value, str):
            places = list(filter(None, [place_within(text, self._results)]))
        if places and (lookup := self._look_up(places, target, constant=text)):
            return [lookup]
        if span := self._cued(text, target, label):
            return [span]
        pieces: Sequence[_Piece] = [text]
        if isinstance(value, str) and text not in self._fields:
            inside = self._trace_code if is_code(text) else self._trace_text
            pieces = inside(text, target, label)
        if all(isinstance(p, str) for p in pieces) and len(words(text)) <= 2 * LONGEST_CUE:
            self.untraced += [] if is_code(text) else [(target, text)]
        return pieces

    def _trace_code(self, text: str, target: str, label: str) -> list[_Piece]:
        pieces: list[_Piece] = []
        for i, part in enumerate(re.split(f"({_VALUE_IN_CODE.pattern})", text)):
            if i % 2 == 0:
                pieces.append(part)
            elif LITERAL.fullmatch(part):
                pieces += [part[0], *self._trace_argument(part[1:-1], target, label), part[-1]]
            else:
                pieces.append(self._claim(part, target, f"{label}#") or part)
        return pieces

    def _trace_text(self, text: str, target: str, label: str) -> list[_Piece]:
        pieces: list[_Piece] = []
        for part in self._cut(text, target, {}):
            pieces += self._trace_runs(part, target, label) if isinstance(part, str) else [part]
        return pieces

    def _trace_answer(self, text: str) -> list[_Piece]:
        return self._cut(text, ANSWER, {self.query.spell(s).casefold(): s for s in self.spans})

    def _cut(self, text: str, target: str, spans: Mapping[str, Span]) -> list[_Piece]:
        """Cuts out fields and spans, the longest first, and seeks the rest inside fields."""
        known = [re.escape(value) for value in self._fields if value in text]
        known += [f"(?i:{re.escape(value)})" for value in spans if value in text.casefold()]
        known.sort(key=lambda pattern: -len(pattern.removeprefix("(?i:")))
        parts = re.split(f"({whole('|'.join(known))})", text) if known else [text]
        pieces: list[_Piece] = []
        for i, part in enumerate(parts):
            core = part.strip(" \n.,;:()[]\"'`")
            # Ordinary words stand in any long field by chance; names and numbers do not.
            stands_out = len(parts) == 1 or bool(re.search(r"\d|.[A-Z]", core))
            if i % 2 and (span := spans.get(part.casefold())):
                self.spellings.append((target, self.query.spell(span), part))
                pieces.append(span)
            elif i % 2 and part in self._fields:
                pieces.append(self._look_up(self._fields[part], target) or part)
            elif words(core) and stands_out and (place := place_within(core, self._results)):
                before, _, after = part.partition(core)
                pieces += [before, Lookup((place,)), after]
            else:
                pieces.append(part)
        return pieces

    def _trace_runs(self, text: str, target: str, label: str) -> list[_Piece]:
        """Cuts out the longest runs of words that stand in the query."""
        fillers = self._habits.rewording.fillers.get(target, frozenset())
        tokens = list(re.finditer(r"\d+(?:[.,]\d+)+|\w+", text))
        pieces: list[_Piece] = []
        done = 0
        for first, token in enumerate(tokens):
            if token.start() < done:
                continue
            ends = []
            for last in itertools.islice(tokens, first, None):
                run = fold(text[token.start() : last.end()])
                if last[0].casefold() in fillers or not any(self.query.find(run, label)):
                    break
                ends.append(last.end())
            for end in reversed(ends):
                if span := self._claim(text[token.start() : end], target, label):
                    pieces, done = [*pieces, text[done : token.start()], span], end
                    break
        return [*pieces, text[done:]]

    def _claim(self, text: str, target: str, label: str) -> Span | None:
        """The span that an earlier turn used, or else a free one, or else one of this turn's."""
        value = fold(text) if words(text) else ()
        taken = [span for span in self.spans if self.query.value(span) == value]
        earlier = [span for span in taken if span in self._earlier]
        span = next(
            iter([*earlier, *filter(self._is_free, self.query.find(value, label)), *taken]), None
        )
        return span and self._use(span, target, text)

    def _cued(self, text: str, target: str, label: str) -> Span | None:
        """Where the query calls for this value in other words, if it is one short phrase."""
        cues = self._habits.cues.get((target, text), ())
        found = [
            span for cue in cues for span in self.query.find(cue, label) if self._is_free(span)
        ]
        if not found:
            return None
        span = Span(min(s.start for s in found), max(s.end for s in found), label)
        fits = span.end - span.start <= LONGEST_CUE and self._is_free(span)
        return self._use(span, target, text) if fits else None

    def _use(self, span: Span, target: str, written: str) -> Span:
        self.spans += [] if span in self.spans else [span]
        self.spellings.append((target, self.query.spell(span), written))
        return span

    def _is_free(self, span: Span) -> bool:
        return not any(map(span.overlaps, self.spans))

    def _look_up(self, places: Sequence[Place], target: str, constant: str = "") -> Lookup | None:
        """The places that explain this target most often, unless the constant does better."""
        keys = {place: (self.called, target, place) for place in places}
        self.sources += keys.values()
        counts = {place: self._habits.sources.get(key, 0) for place, key in keys.items()}
        most = max(counts.values())
        if constant and self._habits.sources.get((self.called, target, constant), 0) > most:
            return None
        return Lookup(tuple(sorted(place for place, count in counts.items() if count == most)))


def _places_by_value(results: Sequence[Result]) -> dict[str, list[Place]]:
    places: dict[str, list[Place]] = defaultdict(list)
    rows = Counter[tuple[str, int, str]]()
    for place, value in all_fields(results):
        rows[value, place.result, place.label] += 1
        # Of the rows that repeat a value, the first stands for all.
        if rows[value, place.result, place.label] == 1 and words(value):
            places[value].append(place)
    return dict(places)
