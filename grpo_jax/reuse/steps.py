"""An episode as reuse sees it: a query, steps of calls with their results, and a last reply."""

import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from grpo_jax.types import Message, ToolCall

# MERGED: An episode as reuse sees it: a query, steps of calls with their results, and a last reply.

Path = tuple[str | int, ...]  # Keys and list indices.
_MAX_DEPTH = 32


def words(text: str) -> tuple[str, ...]:
    """What is left when case and punctuation are ignored. Operators are not punctuation."""
    return tuple(re.findall(r"\w+|[-+*/<>=]|!(?==)", text.casefold()))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]

    @functools.cached_property
    def key(self) -> tuple[str, str]:
        return self.name, json.dumps(self.arguments, sort_keys=True)

    @functools.cached_property
    def leaves(self) -> dict[Path, Any]:
        """Every scalar and empty container among the arguments."""
        return dict(_leaves(self.arguments, ())) if self.arguments else {}


def _leaves(data: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if len(path) > _MAX_DEPTH:
        raise ValueError("The arguments are nested too deeply.")
    if data and isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _leaves(value, (*path, key))
    else:
        yield path, data


@dataclass(frozen=True)
class Result:
    text: str
    is_error: bool = False


@dataclass(frozen=True)
class Step:
    calls: tuple[Call, ...]
    results: tuple[Result, ...]  # One for each call.


Turn = tuple[Call, ...] | str  # Calls, or the answer.


def turn_key(turn: Turn) -> tuple[Any, ...]:
    return words(turn) if isinstance(turn, str) else tuple(call.key for call in turn)


def tool_names(turn: Turn) -> tuple[str, ...]:
    return () if isinstance(turn, str) else tuple(call.name for call in turn)


@dataclass(frozen=True)
class Episode:
    query: str
    steps: tuple[Step, ...] = ()
    reply: Turn | None = None  # The answer, or calls whose results never came. None if under way.

    @property
    def turns(self) -> tuple[Turn, ...]:
        calls = tuple(step.calls for step in self.steps)
        return calls if self.reply is None else (*calls, self.reply)

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(result for step in self.steps for result in step.results)

    @functools.cached_property
    def path(self) -> tuple[Any, ...]:
        """Equal for episodes that made the same calls and got the same results."""
        return tuple((turn_key(step.calls), step.results) for step in self.steps)

    def before(self, turn: int) -> "Episode":
        return Episode(self.query, self.steps[:turn])

    def next_turn(self, so_far: "Episode") -> Turn | None:
        """What this episode did after the very calls and results of `so_far`."""
        depth = len(so_far.steps)
        on_path = depth < len(self.turns) and self.path[:depth] == so_far.path
        return self.turns[depth] if on_path else None


def read_episode(messages: Sequence[Message]) -> Episode | None:
    """None for any other conversation, such as one with follow-up questions or broken calls."""
    spoken = list(itertools.dropwhile(lambda message: message.role == "system", messages))
    if not spoken or spoken[0].role != "user":
        return None
    query, *rest = spoken
    if re.search(r"[\ud800-\udfff]", query.content):  # The store keeps no half of a character.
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
        by_id = {m.tool_call_id: Result(m.content, m.is_error) for m in rest[: len(calls)]}
        if len(by_id) < len(calls) or by_id.keys() != {call.id for call in reply.tool_calls}:
            return None
        steps.append(Step(calls, tuple(by_id[call.id] for call in reply.tool_calls)))
        rest = rest[len(calls) :]
    return Episode(query.content, tuple(steps))


def write_turn(turn: Turn) -> Message:
    if isinstance(turn, str):
        return Message("assistant", turn)
    calls = (
        ToolCall(f"call_{i}", call.name, json.dumps(call.arguments, ensure_ascii=False))
        for i, call in enumerate(turn)
    )
    return Message("assistant", tool_calls=tuple(calls))


def read_turn(reply: Message) -> Turn | None:
    """None if a call's arguments are not a JSON object."""
    if not reply.tool_calls:
        return reply.content
    try:
        calls = tuple(Call(c.name, json.loads(c.arguments or "{}")) for c in reply.tool_calls)
        sound = all(isinstance(c.arguments, dict) and c.leaves is not None for c in calls)
    except (ValueError, RecursionError):
        return None
    return calls if sound else None


# MERGED: The labelled fields of a tool result, and the places where a value stands among them.

# Commas and brackets are common inside values, so after one only a lower-case word is a label.
_LABEL = re.compile(r"(?:^|[;|] |(?:,|(?<=[\])])) (?=[a-z_]+: ))([^\W\d][\w ]{0,30}):(?: |$)")


@functools.lru_cache(8192)
def read_fields(text: str) -> Mapping[str, Sequence[str]]:
    """Label -> its values in order, one for each row of a list. Unlabelled text has label ""."""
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
        yield label, data if isinstance(data, str) else json.dumps(data)


def _text_fields(text: str) -> Iterator[tuple[str, str]]:
    for line in text.splitlines():
        unlabelled, *parts = _LABEL.split(line)
        if unlabelled.strip():
            yield "", unlabelled.strip()
        yield from zip(parts[::2], map(str.strip, parts[1::2]), strict=True)


def shape_of(results: Sequence[Result]) -> tuple[Any, ...]:
    """Differs once a result has left the stored path: an error, no rows, other fields."""
    return tuple((result.is_error, frozenset(read_fields(result.text))) for result in results)


def whole(pattern: str) -> str:
    """`pattern`, but not as part of a longer word or number."""
    return rf"(?<!\w)(?<!\d[.,](?=\d))(?:{pattern})(?!\w)(?!(?<=\d)[.,]\d)"


@dataclass(frozen=True, order=True)
class Place:
    result: int  # Counted over the whole episode.
    label: str
    row: int
    pattern: str = ""  # For part of a field: its surroundings, with the value as the one group.

    def read(self, results: Sequence[Result]) -> str | None:
        rows = read_fields(results[self.result].text).get(self.label, ())
        if self.row >= len(rows):
            return None
        if not self.pattern:
            return rows[self.row] or None
        match = re.search(self.pattern, rows[self.row])
        return match[1] if match else None


def all_fields(results: Sequence[Result]) -> Iterator[tuple[Place, str]]:
    for index, result in enumerate(results):
        for label, rows in read_fields(result.text).items():
            for row, value in enumerate(rows):
                yield Place(index, label, row), value


def place_within(value: str, results: Sequence[Result]) -> Place | None:
    """Finds `value` inside a field, the latest first, by the two words before and one after."""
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


# MERGED: A query as tokens, and the labelled spans among them that hold its values.

TOKEN = re.compile(r"\d+(?:[.,]\d+)+|\w+|[^\w\s]")


class Span(NamedTuple):
    start: int  # In tokens.
    end: int
    label: str  # The argument that it went into, as `tool.argument`.

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


class Slot(NamedTuple):
    """The n-th span of the query with a label."""

    label: str
    nth: int = 0


def fold(text: str) -> tuple[str, ...]:
    return tuple(token.casefold() for token in TOKEN.findall(text))


def slots_of(spans: Iterable[Span]) -> dict[Span, Slot]:
    slots, seen = {}, Counter[str]()
    for span in sorted(spans):
        slots[span] = Slot(span.label, seen[span.label])
        seen[span.label] += 1
    return slots


class Query:
    def __init__(self, text: str) -> None:
        matches = list(TOKEN.finditer(text))
        self.text = text
        self.tokens = tuple(match[0] for match in matches)
        self.folded = tuple(token.casefold() for token in self.tokens)
        self._starts = tuple(match.start() for match in matches)

    def spell(self, span: Span) -> str:
        last = span.end - 1
        return self.text[self._starts[span.start] : self._starts[last] + len(self.tokens[last])]

    def value(self, span: Span) -> tuple[str, ...]:
        return self.folded[span.start : span.end]

    def has_sign_before(self, span: Span) -> bool:
        """As in "at -7", but not in "T-7"."""
        start = self._starts[span.start]
        return bool(re.fullmatch(r"[\s(]?[-\u2212]\d", self.text[max(start - 2, 0) : start + 1]))

    def find(self, folded: tuple[str, ...], label: str) -> Iterator[Span]:
        for start, token in enumerate(self.folded if folded else ()):
            if token == folded[0] and self.folded[start : start + len(folded)] == folded:
                yield Span(start, start + len(folded), label)

    def pattern(self, spans: Sequence[Span]) -> tuple[str, ...]:
        """The tokens, with `<label>` in place of each span."""
        tokens = list(self.folded)
        for span in sorted(spans, reverse=True):
            tokens[span.start : span.end] = [f"<{span.label}>"]
        return tuple(tokens)


def is_hole(token: str) -> bool:
    return len(token) > 1 and token.startswith("<")


read_query = functools.lru_cache(32_768)(Query)
