"""One argument or one answer, with holes that the query and earlier results fill."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from grpo_jax.reuse.fields import Place
from grpo_jax.reuse.queries import Slot
from grpo_jax.reuse.steps import Result, words

ANSWER = "answer"
NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")
LITERAL = re.compile(r""""[^"]*"|'[^']*'""")

_CODE = re.compile(r"[=<>;(){}*|]")
# In a longer string these could end a literal, or start a command, a path or an option.
_ESCAPES_A_LITERAL = re.compile(r"""["'`\\$%\n\r\0]""")
_ESCAPES_FREE_TEXT = re.compile(r"""["'`\\$%\n\r\0=<>;(){}*|&/#?]|(?:^|\s)-\D|\.\.""")


def is_code(text: str) -> bool:
    """SQL, a formula or the like, in which only quoted literals and numbers are values."""
    return bool(_CODE.search(text))


@dataclass(frozen=True, order=True)
class Lookup:
    """A value that stood in these places. If they come to differ, nobody knows which was meant."""

    places: tuple[Place, ...]

    def read(self, results: Sequence[Result]) -> str | None:
        value, *others = {place.read(results) for place in self.places}
        return None if others else value


Piece = str | Slot | Lookup
Write = Callable[[str, str], str | None]  # (target, the query's words) -> the value as written.


@dataclass(frozen=True)
class Template:
    target: str  # `tool.argument`, or ANSWER.
    pieces: tuple[Piece, ...]
    is_text: bool = True  # If not, it is JSON: a number, a truth value, null, an empty container.

    @property
    def holes(self) -> tuple[Slot | Lookup, ...]:
        return tuple(piece for piece in self.pieces if not isinstance(piece, str))

    @property
    def fixed(self) -> str:
        """The text that was traced to nothing."""
        return " ".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def constants(self) -> tuple[str, ...]:
        return words(self.fixed)

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(p for hole in self.holes if isinstance(hole, Lookup) for p in hole.places)

    def fill(
        self, values: Mapping[Slot, str], results: Sequence[Result], write: Write
    ) -> str | None:
        text = ""
        for piece in self.pieces:
            if isinstance(piece, str):
                text += piece
                continue
            if isinstance(piece, Lookup):
                value = piece.read(results)
            else:
                value = write(self.target, values[piece]) if piece in values else None
            if value is None or not self._stays_a_value(value, text):
                return None
            text += value
        return text

    def _stays_a_value(self, value: str, before: str) -> bool:
        """We do not know the tool's rules for escaping, so the model writes what needs them."""
        if len(self.pieces) == 1 or self.target == ANSWER:
            return True
        if re.search("[\"']", LITERAL.sub("", before)):
            return not _ESCAPES_A_LITERAL.search(value)
        if is_code(self.fixed):  # A minus after a minus would start a comment in SQL.
            return bool(NUMBER.fullmatch(value)) and "--" not in before[-1:] + value
        return not _ESCAPES_FREE_TEXT.search(value)
