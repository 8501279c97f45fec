"""The labelled fields of a tool result, and the places where a value stands among them."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_jax.reuse.steps import Result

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
