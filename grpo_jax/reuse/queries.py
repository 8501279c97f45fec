"""A query as tokens, and the labelled spans among them that hold its values."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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
