"""Text with holes: each is filled from the query or from an earlier tool result."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grpo_jax.reuse.fields import Place, all_fields, place_within, whole
from grpo_jax.reuse.steps import Result, words

_QUOTES = "\"'`\u201c\u201d"


@dataclass(frozen=True)
class Slot:
    """A span of the query."""

    index: int
    lowered: bool = False


@dataclass(frozen=True)
class Lookup:
    """A value that stood in these places. If they come to differ, nobody knows which was meant."""

    places: tuple[Place, ...]


Piece = str | Slot | Lookup


@dataclass(frozen=True)
class Template:
    pieces: tuple[Piece, ...]

    @property
    def constants(self) -> tuple[str, ...]:
        """The words that were traced to nothing."""
        return words(" ".join(piece for piece in self.pieces if isinstance(piece, str)))

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(p for piece in self.pieces if isinstance(piece, Lookup) for p in piece.places)

    def fill(self, slots: Sequence[str], results: Sequence[Result]) -> str | None:
        text = ""
        for piece in self.pieces:
            if isinstance(piece, str):
                text += piece
            elif isinstance(piece, Slot):
                text += slots[piece.index].lower() if piece.lowered else slots[piece.index]
            else:
                value, *others = {place.read(results) for place in piece.places}
                if value is None or others:
                    return None
                text += value
        return text


def shared_spans(value: str, query: str) -> list[str]:
    """The longest runs of `value`'s words that stand in `query`, as the query spells them."""
    tokens = list(re.finditer(r"\w+", value))
    spans, start = [], 0
    while start < len(tokens):
        end, found = start, None
        while end < len(tokens):
            run = value[tokens[start].start() : tokens[end].end()]
            if run.lower() not in query.lower():
                break
            found = _find(run, query) or found
            end += 1
        if found:
            spans.append(found)
        start += len(re.findall(r"\w+", found or "")) or 1
    return spans


def _find(run: str, query: str) -> str | None:
    matches = (m[0] for m in re.finditer(whole(re.escape(run)), query, re.IGNORECASE))
    return next((spelled for spelled in matches if run in (spelled, spelled.lower())), None)


def slot_holes(slots: Sequence[str]) -> dict[str, Piece]:
    lowered: dict[str, Piece] = {text.lower(): Slot(i, True) for i, text in enumerate(slots)}
    return lowered | {text: Slot(i) for i, text in enumerate(slots)}


def field_holes(results: Sequence[Result]) -> dict[str, Piece]:
    places: dict[str, dict[tuple[int, str], Place]] = defaultdict(dict)
    for place, value in all_fields(results):
        if words(value):  # Of the rows that repeat a value, the first stands for all.
            places[value].setdefault((place.result, place.label), place)
    return {value: Lookup(tuple(found.values())) for value, found in places.items()}


def trace(text: str, holes: Mapping[str, Piece], results: Sequence[Result] = ()) -> Template:
    """Cuts `holes` out of `text`, the longest first, and seeks the rest inside fields."""
    present = sorted((value for value in holes if value in text), key=len, reverse=True)
    parts = re.split(f"({whole('|'.join(map(re.escape, present)))})", text) if present else [text]
    pieces: list[Piece] = []
    for i, part in enumerate(parts):
        core = part.strip(f" \n.,;:()[]{_QUOTES}")
        if i % 2:
            pieces.append(holes[part])
        elif words(core) and (place := place_within(core, results)):
            before, _, after = part.partition(core)
            pieces += [before, Lookup((place,)), after]
        else:
            pieces.append(part)
    return Template(tuple(piece for piece in pieces if piece != ""))


class Wording:
    """A stored query with its slots cut out. Another query matches if only its slots differ."""

    def __init__(self, query: str, slots: Sequence[str]) -> None:
        self._slots = slots
        template = trace(query.strip(), {text: Slot(i) for i, text in enumerate(slots)})
        self.words = template.constants
        self._quoted = {
            i for i, text in enumerate(slots) if any(q + text + q in query for q in _QUOTES)
        }
        pattern, seen, ambiguous, after_slot = "", set(), False, False
        for piece in template.pieces:
            if isinstance(piece, Slot):
                # Where a value stood twice, either may have been the source: they must stay equal.
                name = f"s{piece.index}"
                pattern += f"(?P={name})" if name in seen else f"(?P<{name}>{self._value(piece)})"
                seen.add(name)
                ambiguous |= after_slot  # Nothing marks where one ends and the next begins.
                after_slot = True
            elif isinstance(piece, str):
                pattern += r"\s+".join(map(re.escape, re.split(r"\s+", piece)))
                after_slot &= piece.isspace()
        usable = len(seen) == len(slots) and not ambiguous
        self._pattern = re.compile(pattern, re.IGNORECASE) if usable else None

    def _value(self, slot: Slot) -> str:
        """A hole has no room for more words than it held: they could be another constraint."""
        if slot.index in self._quoted:
            return '[^"`\u201c\u201d\n]+?'
        more = len(re.findall(r"\w+", self._slots[slot.index])) - 1
        return rf"\b\w+(?:\W+\w+){{0,{more}}}?\b"

    def match(self, query: str) -> tuple[str, ...] | None:
        """The values that `query` has in the slots."""
        match = self._pattern and self._pattern.fullmatch(query.strip())
        if not match:
            return None
        values = tuple(match[f"s{i}"] for i in range(len(self._slots)))
        for i, (old, new) in enumerate(zip(self._slots, values, strict=True)):
            if i not in self._quoted and old.isdigit() != new.isdigit():
                return None
        return values
