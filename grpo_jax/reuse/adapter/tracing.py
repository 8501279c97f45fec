"""Traces each value of a turn to its source, which turns an episode into a program.

The possible sources, for each argument and each part of an answer:

- A span of the query: a whole value, a number, a value in another case, or a run of words in free
  text. In code such as SQL, only quoted literals and numbers are traced.
- A learned cue, such as "May" for `05`: a short phrase that the value has followed at least 3
  times, nearly always, and not by chance.
- An earlier tool result: a field of JSON or of labelled text, or part of a field. Lists are read by
  position.
- Nothing, which makes the value a constant.

A "target" is where a value goes: an argument as `tool.argument`, or `ANSWER`.
"""

import calendar
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpo_jax.reuse.adapter.templates import (
    ANSWER,
    LITERAL,
    Lookup,
    Move,
    Rewording,
    Template,
    argument_name,
    is_code,
)
from grpo_jax.reuse.steps import (
    TOKEN,
    CallResult,
    Episode,
    Path,
    Place,
    Query,
    Span,
    Turn,
    all_fields,
    as_text,
    fold,
    place_within,
    read_query,
    slots_of,
    tool_names,
    whole,
    words,
)

MAX_CUE_TOKENS = 3

_VALUE_IN_CODE = re.compile(rf"{LITERAL.pattern}|{whole(r'[0-9]+(?:[.][0-9]+)?')}")

_Piece = str | Span | Lookup

_MAX_QUERY_TOKENS = 512
_WEEKDAY = r"(mon|tues|wednes|thurs|fri|satur|sun)day"
_PERIOD = r"(minute|hour|morning|afternoon|evening|night|day|week|weekend|month|quarter|year)s?"
_RELATIVE_TIME = re.compile(
    rf"\b(today|tonight|tomorrow|yesterday|now|ago|{_WEEKDAY}|"
    rf"(this|last|next|past|current|previous|coming|in) (\w+ )?{_PERIOD})\b"
)
_TIME_VALUE = re.compile(rf"\d|\b({_WEEKDAY}|{'|'.join(calendar.month_name[1:])})\b", re.IGNORECASE)
_YEAR_OF_DATE = re.compile(r"(\d{4})[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4})")


class _Draft(NamedTuple):
    """Holds a template whose spans are not yet numbered as slots, which needs all the spans."""

    target: str
    pieces: Sequence[_Piece]
    is_text: bool


@dataclass(frozen=True)
class ValueRules:
    """Holds the rules for tracing that can only be learned from many episodes."""

    rewording: Rewording = field(default_factory=Rewording)
    # (target, value) -> the phrases that stand for it in queries: ("month", "05") -> ("may",).
    cues: Mapping[tuple[str, str], frozenset[tuple[str, ...]]] = field(default_factory=dict)
    # (tools called so far, target, a place or a constant) -> how often it explained the value.
    sources: Mapping[tuple[Any, ...], int] = field(default_factory=dict)


class _Tracer:
    """Traces one episode, turn by turn, and remembers which spans of the query are used."""

    def __init__(self, query: Query, value_rules: ValueRules) -> None:
        self.query, self._value_rules = query, value_rules
        self.spans: list[Span] = []
        self.called: tuple[str, ...] = ()
        # What `rules` learns from.
        self.spellings: list[tuple[str, str, str]] = []  # (target, in the query, in the turn).
        self.sources: list[tuple[Any, ...]] = []  # Every key of `ValueRules.sources` that fits.
        self.untraced: list[tuple[str, str]] = []  # (target, value) of each short constant.

    def trace(self, turn: Turn, results: Sequence[CallResult]) -> dict[Path, _Draft]:
        """Returns a draft for each argument of the next turn, or for its answer."""
        self._earlier, self._results = list(self.spans), results
        self._fields = _places_by_value(results)
        if isinstance(turn, str):
            spans = {self.query.spell(span).casefold(): span for span in self.spans}
            return {(): _Draft(ANSWER, self._cut(turn, ANSWER, spans), True)}
        leaves = {(i, *path): v for i, call in enumerate(turn) for path, v in call.leaves.items()}
        traced = {}
        # The longest first: a short value may also be a word of a long one.
        for path in sorted(leaves, key=lambda path: -len(fold(as_text(leaves[path])))):
            index, value = int(path[0]), leaves[path]
            tool = turn[index].name
            target = argument_name(tool, path[1:])
            repeats = (*self.called, *tool_names(turn)[:index]).count(tool)
            pieces = self._trace_argument(value, target, "+" * repeats + target)
            traced[path] = _Draft(target, pieces, isinstance(value, str))
        self.called += tool_names(turn)
        return {path: traced[path] for path in leaves}

    def _trace_argument(self, value: Any, target: str, label: str) -> Sequence[_Piece]:
        text = as_text(value)
        is_plain = isinstance(value, str | int | float) and not isinstance(value, bool)
        fillers = self._value_rules.rewording.fillers.get(target, frozenset())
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
        if all(isinstance(p, str) for p in pieces) and len(words(text)) <= 2 * MAX_CUE_TOKENS:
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

    def _cut(self, text: str, target: str, spans: Mapping[str, Span]) -> list[_Piece]:
        """Splits text at the result fields and the spans that it quotes, the longest first.

        Each remaining part is then looked for inside longer fields.
        """
        exact = [value for value in self._fields if value in text]
        parts = _split(text, exact, [value for value in spans if value in text.casefold()])
        pieces: list[_Piece] = []
        for i, part in enumerate(parts):
            core = part.strip(" \n.,;:()[]\"'`")
            # An ordinary word may occur in a long field by chance, unlike a name or a number.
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
        """Splits text at the longest runs of words that also occur in the query."""
        fillers = self._value_rules.rewording.fillers.get(target, frozenset())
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
        """Returns the span of the query that `text` was copied from, if any.

        It prefers a span that an earlier turn used, then an unused one, then one that this turn
        used.
        """
        value = fold(text) if words(text) else ()
        taken = [span for span in self.spans if self.query.value(span) == value]
        earlier = [span for span in taken if span in self._earlier]
        found = [*earlier, *filter(self._is_free, self.query.find(value, label)), *taken]
        return self._use(found[0], target, text) if found else None

    def _cued(self, text: str, target: str, label: str) -> Span | None:
        """Returns the short phrase of the query that is a learned cue for `text`, if any."""
        cues = self._value_rules.cues.get((target, text), ())
        found = [
            span for cue in cues for span in self.query.find(cue, label) if self._is_free(span)
        ]
        if not found:
            return None
        span = Span(min(s.start for s in found), max(s.end for s in found), label)
        fits = span.end - span.start <= MAX_CUE_TOKENS and self._is_free(span)
        return self._use(span, target, text) if fits else None

    def _use(self, span: Span, target: str, written: str) -> Span:
        self.spans += [] if span in self.spans else [span]
        self.spellings.append((target, self.query.spell(span), written))
        return span

    def _is_free(self, span: Span) -> bool:
        return not any(map(span.overlaps, self.spans))

    def _look_up(self, places: Sequence[Place], target: str, constant: str = "") -> Lookup | None:
        """Returns a lookup of those `places` that have explained this target most often.

        Returns None if the target has been `constant` more often still.
        """
        keys = {place: (self.called, target, place) for place in places}
        self.sources += keys.values()
        counts = {place: self._value_rules.sources.get(key, 0) for place, key in keys.items()}
        most = max(counts.values())
        if constant and self._value_rules.sources.get((self.called, target, constant), 0) > most:
            return None
        return Lookup(tuple(sorted(place for place, count in counts.items() if count == most)))


def _split(text: str, exact: Sequence[str], any_case: Sequence[str]) -> list[str]:
    """Splits text at whole values, the longest first, and keeps them as every second part.

    It builds no regex from the values, since compiling one would cost more than all the tracing.
    """
    upper = _in_one_case(text) if any_case else ""
    sought = [(len(re.escape(value)), value, text) for value in exact]
    sought += [(len(re.escape(value)) + 1, _in_one_case(value), upper) for value in any_case]
    found = []
    for rank, (_, value, within) in enumerate(sorted(sought, key=lambda each: -each[0])):
        start = -1
        while (start := within.find(value, start + 1)) >= 0:
            if _whole_of_length(len(value)).match(text, start):
                found.append((start, rank, start + len(value)))
    parts, done = [], 0
    for start, _, end in sorted(found):
        if start >= done:
            parts += [text[done:start], text[start:end]]
            done = end
    return [*parts, text[done:]]


def _in_one_case(text: str) -> str:
    """Returns text with the same letter for all that `re.IGNORECASE` equates, at its own length."""
    return "".join(upper if len(upper := c.lower()[0].upper()) == 1 else c for c in text)


@functools.lru_cache(1024)
def _whole_of_length(length: int) -> re.Pattern[str]:
    """Returns a regex for any text of this length, except inside a longer word or number."""
    return re.compile(whole(f".{{{length}}}"), re.DOTALL)


def _places_by_value(results: Sequence[CallResult]) -> dict[str, list[Place]]:
    places: dict[str, list[Place]] = defaultdict(list)
    rows = Counter[tuple[str, int, str]]()
    for place, value in all_fields(results):
        rows[value, place.result, place.label] += 1
        # Of the rows that repeat a value, the first stands for all.
        if rows[value, place.result, place.label] == 1 and words(value):
            places[value].append(place)
    return dict(places)


def is_traceable(episode: Episode) -> bool:
    """Returns whether the query is short enough to trace. A longer one is only ever replayed."""
    return len(TOKEN.findall(episode.query)) <= _MAX_QUERY_TOKENS


def is_dated(episode: Episode) -> bool:
    """Returns `Program.is_dated`, and skips the tracing where a quick check rules it out."""
    calls = repr([turn for turn in episode.turns if not isinstance(turn, str)])
    may_be = _RELATIVE_TIME.search(episode.query.casefold()) or _YEAR_OF_DATE.search(calls)
    return bool(may_be) and (not is_traceable(episode) or Program(episode).is_dated)


class Program:
    """Holds a traced episode, which may be finished or under way.

    Attributes:
      episode: the episode itself.
      query: its query, as tokens.
      moves: the templates of each turn.
      spans: the parts of the query that the turns used.
      slots: the slot of each span.
      called: the name of every tool that was called, in order.
    """

    def __init__(self, episode: Episode, value_rules: ValueRules | None = None) -> None:
        self.episode, self.query = episode, read_query(episode.query)
        value_rules = value_rules or ValueRules()
        tracer = _Tracer(self.query, value_rules)
        drafts = [tracer.trace(t, episode.before(i).results) for i, t in enumerate(episode.turns)]
        self.spans, self.slots, self.called = tracer.spans, slots_of(tracer.spans), tracer.called
        self.spellings, self.untraced = tracer.spellings, tracer.untraced
        self.sources = tracer.sources
        self.moves: list[Move] = []
        for turn, parts in zip(episode.turns, drafts, strict=True):
            templates = {path: self._template(draft) for path, draft in parts.items()}
            self.moves.append(Move(tool_names(turn), templates, value_rules.rewording))

    @functools.cached_property
    def is_dated(self) -> bool:
        """Returns whether the model itself supplied a date, as it does for "today".

        The right date may be another one tomorrow, so such an episode is not even replayed.
        """
        parts = (part for move in self.moves if move.tools for part in move.parts.values())
        fixed = " ".join(part.fixed for part in parts)
        if any("".join(year) not in self.query.text for year in _YEAR_OF_DATE.findall(fixed)):
            return True
        is_relative = _RELATIVE_TIME.search(" ".join(self.query.pattern(self.spans)))
        return bool(is_relative and (not self.called or _TIME_VALUE.search(fixed)))

    def _template(self, draft: _Draft) -> Template:
        pieces = (self.slots[p] if isinstance(p, Span) else p for p in draft.pieces if p != "")
        return Template(draft.target, tuple(pieces), draft.is_text)
