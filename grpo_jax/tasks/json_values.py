"""The values in JSON or JSON Lines, each with its line."""

import collections
import json
import re
from collections.abc import Iterator
from typing import Any

from grpo_jax.types import InputError

_SPACE = re.compile(r"\s*")


def json_values(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yields ("FILE, line N", value). A list at the top gives its items, which are numbered too."""
    cursor = _Cursor(name, text)
    while not cursor.is_at_end():
        if not cursor.take("["):
            yield cursor.place(), cursor.value()
            continue
        number = 0
        while not cursor.take("]"):
            if number and not cursor.take(","):
                raise InputError(f"{cursor.place()}: not JSON (Expecting ',' or ']').")
            number += 1
            yield f"{cursor.place()}, item {number}", cursor.value()


class _Cursor:
    """It always stands after any white space."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text, self._at, self._line = name, text, 0, 1
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_without_repeats, parse_constant=_constant
        )
        self._move(0)

    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def is_at_end(self) -> bool:
        return self._at == len(self._text)

    def take(self, mark: str) -> bool:
        if is_there := self._text.startswith(mark, self._at):
            self._move(self._at + 1)
        return is_there

    def value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            begun = f", in the value from line {self._line}" * (error.lineno > self._line)
            raise InputError(
                f"{self._name}, line {error.lineno}: not JSON ({error.msg}{begun})."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.place()}: {error}.") from None
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        space = _SPACE.match(self._text, to)
        assert space is not None  # It matches nothing, too.
        self._line += self._text.count("\n", self._at, space.end())
        self._at = space.end()


def _constant(word: str) -> float | None:
    """NaN is an empty cell of pandas."""
    return None if word == "NaN" else float(word)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of them, in silence."""
    if len(record := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in the value that starts here")
    return record
