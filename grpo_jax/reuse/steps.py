"""Parses a conversation into the records that reuse works with.

An `Episode` is one query, the `Step`s of tool calls and results that followed it, and a last reply.
Reuse finds out where each value in a call or an answer came from, so both possible sources have an
address: a `Place` is a field of a tool result, and a `Span` is a run of a query's tokens.
"""

import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from grpo_jax.text import has_surrogates
from grpo_jax.types import Message, ToolCall

Path = tuple[str | int, ...]  # The keys and list indices that lead to a nested value.
_MAX_DEPTH = 32

# The label in "owner: Ann; status: open". Commas and brackets are common inside values, so after
# one of those only a lower-case word counts as a label.
_LABEL = re.compile(r"(?:^|[;|] |(?:,|(?<=[\])])) (?=[a-z_]+: ))([^\W\d][\w ]{0,30}):(?: |$)")

TOKEN = re.compile(r"\d+(?:[.,]\d+)+|\w+|[^\w\s]")


def words(text: str) -> tuple[str, ...]:
    """Returns the lower-case words and operators of a text, without its punctuation."""
    return tuple(re.findall(r"\w+|[-+*/<>=]|!(?==)", text.casefold()))


def as_text(value: Any) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Call:
    """Holds a tool's name and its parsed arguments."""

    name: str
    arguments: dict[str, Any]

    @functools.cached_property
    def key(self) -> tuple[str, str]:
        """Returns a hashable value that equal calls share."""
        return self.name, json.dumps(self.arguments, sort_keys=True)

    @functools.cached_property
    def leaves(self) -> dict[Path, Any]:
        """Returns every scalar and empty container among the arguments, by its path."""
        return dict(_flatten(self.arguments, ())) if self.arguments else {}


def _flatten(data: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if len(path) > _MAX_DEPTH:
        raise ValueError("The arguments are nested too deeply.")
    if data and isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _flatten(value, (*path, key))
    else:
        yield path, data


@dataclass(frozen=True)
class CallResult:
    """Holds what a tool returned for one call."""

    text: str
    is_error: bool = False


@dataclass(frozen=True)
class Step:
    """Holds the calls of one turn, with their results."""

    calls: tuple[Call, ...]
    results: tuple[CallResult, ...]  # One for each call.


Turn = tuple[Call, ...] | str  # What the assistant writes at once: tool calls, or the answer.


def turn_key(turn: Turn) -> tuple[Any, ...]:
    """Returns a hashable value that equal turns share. Answers ignore case and punctuation."""
    return words(turn) if isinstance(turn, str) else tuple(call.key for call in turn)


def tool_names(turn: Turn) -> tuple[str, ...]:
    """Returns the tools that a turn calls, in order. An answer calls none."""
    return () if isinstance(turn, str) else tuple(call.name for call in turn)


@dataclass(frozen=True)
class Episode:
    """Holds one query, and the turns that the assistant took for it.

    Attributes:
      query: the user's message.
      steps: the turns whose calls have their results.
      reply: the last turn, which is the answer, or calls whose results never came. It is None while
        the episode is under way.
    """

    query: str
    steps: tuple[Step, ...] = ()
    reply: Turn | None = None

    @property
    def turns(self) -> tuple[Turn, ...]:
        """Returns every turn of the assistant, the reply included."""
        calls = tuple(step.calls for step in self.steps)
        return calls if self.reply is None else (*calls, self.reply)

    @property
    def results(self) -> tuple[CallResult, ...]:
        """Returns the results of all steps, in order."""
        return tuple(result for step in self.steps for result in step.results)

    @functools.cached_property
    def path(self) -> tuple[Any, ...]:
        """Returns a key that episodes share if they made the same calls with the same results."""
        return tuple((turn_key(step.calls), step.results) for step in self.steps)

    def before(self, turn: int) -> "Episode":
        """Returns the episode as it stood before the turn with this index."""
        return Episode(self.query, self.steps[:turn])

    def next_turn(self, so_far: "Episode") -> Turn | None:
        """Returns this episode's turn after the calls and results of `so_far`, if it had them."""
        depth = len(so_far.steps)
        on_path = depth < len(self.turns) and self.path[:depth] == so_far.path
        return self.turns[depth] if on_path else None


def read_episode(messages: Sequence[Message]) -> Episode | None:
    """Returns the episode in a conversation of one query and its tool calls.

    Returns None for any other conversation, such as one with a follow-up question, a truncated
    turn, a call that cannot be parsed, or a lone surrogate in its query.
    """
    spoken = list(itertools.dropwhile(lambda message: message.role == "system", messages))
    if not spoken or spoken[0].role != "user":
        return None
    query, *rest = spoken
    if has_surrogates(query.content):  # The store would change such a query.
        return None
    steps: list[Step] = []
    while rest:
        reply, *rest = rest
        if reply.role != "assistant" or reply.truncated:
            return None
        calls = read_turn(reply)
        if calls is not None and not rest:
            return Episode(query.content, tuple(steps), calls)
        if not isinstance(calls, tuple):
            return None
        by_id = {m.tool_call_id: CallResult(m.content, m.is_error) for m in rest[: len(calls)]}
        if len(by_id) < len(calls) or by_id.keys() != {call.id for call in reply.tool_calls}:
            return None
        steps.append(Step(calls, tuple(by_id[call.id] for call in reply.tool_calls)))
        rest = rest[len(calls) :]
    return Episode(query.content, tuple(steps))


def write_turn(turn: Turn) -> Message:
    """Returns a turn as an assistant's message, with placeholder call ids."""
    if isinstance(turn, str):
        return Message("assistant", turn)
    calls = (
        ToolCall(f"call_{i}", call.name, json.dumps(call.arguments, ensure_ascii=False))
        for i, call in enumerate(turn)
    )
    return Message("assistant", tool_calls=tuple(calls))


def read_turn(reply: Message) -> Turn | None:
    """Returns a message's calls or answer, or None if a call's arguments are no JSON object."""
    if not reply.tool_calls:
        return reply.content
    try:
        calls = tuple(Call(c.name, json.loads(c.arguments or "{}")) for c in reply.tool_calls)
        sound = all(isinstance(c.arguments, dict) and c.leaves is not None for c in calls)
    except (ValueError, RecursionError):
        return None
    return calls if sound else None


@functools.lru_cache(8192)
def read_fields(text: str) -> Mapping[str, Sequence[str]]:
    """Returns the fields of a tool result, which may be JSON or text like "owner: Ann".

    Each label maps to its values in order, one for each row of a list. Text without a label has the
    label "".
    """
    try:
        pairs = list(_json_fields(json.loads(text), ""))
    except (ValueError, RecursionError):
        pairs = list(_text_fields(text))
    fields = defaultdict(list)
    for label, value in pairs:
        fields[label].append(value)
    return dict(fields)


def _json_fields(data: Any, label: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict):
        for key, value in data.items():
            yield from _json_fields(value, f"{label}.{key}")
    elif isinstance(data, list):
        for value in data:
            yield from _json_fields(value, label)
    elif data is not None:
        yield label, as_text(data)


def _text_fields(text: str) -> Iterator[tuple[str, str]]:
    for line in text.splitlines():
        unlabelled, *parts = _LABEL.split(line)
        if unlabelled.strip():
            yield "", unlabelled.strip()
        yield from zip(parts[::2], map(str.strip, parts[1::2]), strict=True)


def shape_of(results: Sequence[CallResult]) -> tuple[Any, ...]:
    """Returns, for each result, whether it is an error and which labels it has."""
    return tuple((result.is_error, frozenset(read_fields(result.text))) for result in results)


def whole(pattern: str) -> str:
    """Returns a regex that matches `pattern`, except inside a longer word or number."""
    return rf"(?<!\w)(?<!\d[.,](?=\d))(?:{pattern})(?!\w)(?!(?<=\d)[.,]\d)"


@dataclass(frozen=True, order=True)
class Place:
    """Says where a value stands in an episode's tool results.

    Attributes:
      result: the index of the result, counted over the whole episode.
      label: the field's label.
      row: the index among the values with that label.
      pattern: if the value is only part of the field, a regex of its surroundings whose one group
        is the value.
    """

    result: int
    label: str
    row: int
    pattern: str = ""

    def read(self, results: Sequence[CallResult]) -> str | None:
        """Returns the value at this place in `results`, or None if there is none."""
        rows = read_fields(results[self.result].text).get(self.label, ())
        if self.row >= len(rows):
            return None
        if not self.pattern:
            return rows[self.row] or None
        match = re.search(self.pattern, rows[self.row])
        return match[1] if match else None


def all_fields(results: Sequence[CallResult]) -> Iterator[tuple[Place, str]]:
    """Yields the place and the value of every field in `results`."""
    for index, result in enumerate(results):
        for label, rows in read_fields(result.text).items():
            for row, value in enumerate(rows):
                yield Place(index, label, row), value


def place_within(value: str, results: Sequence[CallResult]) -> Place | None:
    """Returns the place of `value` inside a longer field, or None. Later results come first.

    The place finds the value again by the two words before it and the word after it.
    """
    for place, text in sorted(all_fields(results), key=lambda field: -field[0].result):
        if value in text and (match := re.search(whole(re.escape(value)), text)):
            before = re.search(r"(\w+\W+){1,2}$|^\W*$", text[: match.start()][-40:])
            after = re.match(r"\s*(\w+|\S)", text[match.end() :])
            opening = re.escape(before[0]) if before and before[0] else "^"
            closing = re.escape(after[0]) if after else "$"
            within = Place(place.result, place.label, place.row, f"{opening}(.+?){closing}")
            if within.read(results) == value:
                return within
    return None


class Span(NamedTuple):
    """Marks the tokens of a query that became an argument's value.

    Attributes:
      start: the index of the first token.
      end: the index after the last token.
      label: the argument, as `tool.argument`.
    """

    start: int
    end: int
    label: str

    def overlaps(self, other: "Span") -> bool:
        """Returns whether the two spans share a token."""
        return self.start < other.end and other.start < self.end


class Slot(NamedTuple):
    """Names a span in any query: it is the `nth` one that has this label."""

    label: str
    nth: int = 0


def fold(text: str) -> tuple[str, ...]:
    """Returns the tokens of a text, in lower case."""
    return tuple(token.casefold() for token in TOKEN.findall(text))


def slots_of(spans: Iterable[Span]) -> dict[Span, Slot]:
    """Returns each span's slot, numbering the spans of one label from left to right."""
    slots, seen = {}, Counter[str]()
    for span in sorted(spans):
        slots[span] = Slot(span.label, seen[span.label])
        seen[span.label] += 1
    return slots


class Query:
    """Holds a query's `text`, its `tokens`, and those tokens in lower case (`folded`)."""

    def __init__(self, text: str) -> None:
        matches = list(TOKEN.finditer(text))
        self.text = text
        self.tokens = tuple(match[0] for match in matches)
        self.folded = tuple(token.casefold() for token in self.tokens)
        self._starts = tuple(match.start() for match in matches)

    def spell(self, span: Span) -> str:
        """Returns a span's text as the user wrote it."""
        last = span.end - 1
        return self.text[self._starts[span.start] : self._starts[last] + len(self.tokens[last])]

    def value(self, span: Span) -> tuple[str, ...]:
        """Returns a span's tokens in lower case."""
        return self.folded[span.start : span.end]

    def has_sign_before(self, span: Span) -> bool:
        """Returns whether a minus sign precedes the span, as in "at -7" but not in "T-7"."""
        start = self._starts[span.start]
        return bool(re.fullmatch(r"[\s(]?[-\u2212]\d", self.text[max(start - 2, 0) : start + 1]))

    def find(self, folded: tuple[str, ...], label: str) -> Iterator[Span]:
        """Yields a span with this label wherever the lower-case tokens `folded` occur."""
        for start, token in enumerate(self.folded if folded else ()):
            if token == folded[0] and self.folded[start : start + len(folded)] == folded:
                yield Span(start, start + len(folded), label)

    def pattern(self, spans: Sequence[Span]) -> tuple[str, ...]:
        """Returns the lower-case tokens, with the hole `<label>` in place of each span."""
        tokens = list(self.folded)
        for span in sorted(spans, reverse=True):
            tokens[span.start : span.end] = [f"<{span.label}>"]
        return tuple(tokens)


def is_hole(token: str) -> bool:
    """Returns whether a token of `Query.pattern` stands for a span."""
    return len(token) > 1 and token.startswith("<")


read_query = functools.lru_cache(32_768)(Query)
