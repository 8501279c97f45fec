"""One argument or one answer, with holes that the query and earlier results fill."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.reuse.steps import (
    Call,
    Episode,
    Path,
    Place,
    Result,
    Slot,
    Turn,
    as_text,
    turn_key,
    words,
)

# MERGED: One argument or one answer, with holes that the query and earlier results fill.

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


# MERGED: The ways in which a model rewords its arguments to no effect, learned from tool results.

_WITNESSES = 3  # Distinct results on which a difference must have had no effect.
_TOLERANCE = 0.15  # How much more often than a repeated call a reworded one may change its result.

_Term = tuple[str, str]  # An argument, as `tool.argument`, and a word in it.


def argument_name(tool: str, path: Path) -> str:
    return ".".join([tool, *map(str, path)])


@dataclass(frozen=True)
class Rewording:
    """For each argument that is compared loosely, the words that do not count in it.

    Nor do its case, its punctuation and the order of its words. Any other argument must be exact.
    """

    fillers: Mapping[str, frozenset[str]] = field(default_factory=dict)

    def same(self, a: Turn, b: Turn) -> bool:
        if isinstance(a, str) or isinstance(b, str):
            return turn_key(a) == turn_key(b)
        return Counter(map(self.key, a)) == Counter(map(self.key, b))

    def key(self, call: Call) -> tuple[Any, ...]:
        parts = []
        for path, value in call.leaves.items():
            name = argument_name(call.name, path)
            if name not in self.fillers:
                parts.append((name, repr(value)))
            elif kept := sorted(set(_words(value)) - self.fillers[name]):
                parts.append((name, repr(kept)))
        return call.name, *sorted(parts)


def learn_rewording(episodes: Iterable[Episode]) -> Rewording:
    """A difference is harmless if calls with and without it keep getting the same result."""
    exchanges = [
        (call, result)
        for episode in episodes
        for step in episode.steps
        for call, result in zip(step.calls, step.results, strict=True)
        if not result.is_error
    ]
    by_result: dict[tuple[str, Result], dict[Any, Call]] = defaultdict(dict)
    for call, result in exchanges:
        by_result[call.name, result][call.key] = call
    witnesses, shared = Counter[_Term](), Counter[_Term]()
    for calls in (list(group.values()) for group in by_result.values()):
        terms = list(map(_terms, calls))
        # With no word in common, it is a result like "ok", which tells no calls apart.
        if len(calls) > 1 and (common := set.intersection(*terms)) and not _holds_code(calls):
            witnesses.update(set.union(*terms) - common)
            witnesses.update((name, "") for name in _differing(calls))
            shared.update(common)
    candidates = {term for term, n in witnesses.items() if n >= _WITNESSES + shared[term] / 2}
    if not candidates:
        return Rewording()
    harmless = _without_effect(candidates, exchanges)
    loose = {name for name, word in harmless if not word}
    return Rewording({name: frozenset(w for n, w in harmless if n == name) for name in loose})


def _without_effect(candidates: set[_Term], exchanges: list[tuple[Call, Result]]) -> set[_Term]:
    """Drops those that do sometimes change a result, such as a filter that seldom bites."""
    by_rest = defaultdict(list)
    for call, result in exchanges:
        by_rest[call.name, frozenset(_terms(call) - candidates)].append((call, result))
    pairs, changed = Counter[Any](), Counter[Any]()
    for group in by_rest.values():
        for (a, first), (b, second) in itertools.pairwise(group):
            terms = _terms(a) ^ _terms(b)
            respelt = {(name, "") for name in _differing([a, b])} if not terms else set()
            for difference in terms | respelt or {(a.name, "")}:
                pairs[difference] += 1
                changed[difference] += first != second

    def is_harmless(term: _Term) -> bool:
        tool = (term[0].partition(".")[0], "")
        by_itself = changed[tool] / max(pairs[tool], 1)  # The data changes too.
        return changed[term] <= (by_itself + _TOLERANCE) * pairs[term]

    return set(filter(is_harmless, candidates))


def _words(value: Any) -> tuple[str, ...]:
    return words(as_text(value))


def _terms(call: Call) -> set[_Term]:
    named = ((argument_name(call.name, path), value) for path, value in call.leaves.items())
    return {(name, word) for name, value in named for word in _words(value)}


def _differing(calls: list[Call]) -> set[str]:
    paths = {path for call in calls for path in call.leaves}
    differing = (p for p in paths if len({repr(call.leaves.get(p)) for call in calls}) > 1)
    return {argument_name(calls[0].name, path) for path in differing}


def _holds_code(calls: list[Call]) -> bool:
    """Two programs that agree on some inputs are not thereby the same."""
    return any(isinstance(v, str) and is_code(v) for call in calls for v in call.leaves.values())


# MERGED: One turn of a program: its calls or its answer, as templates.


class Move:
    """`parts` has a template for each (index of the call, *path of the argument), or for ().

    Moves share a `key` if they differ only by harmless rewording and by `optional` arguments:
    those that are one span of the query and nothing else.
    """

    def __init__(
        self, tools: tuple[str, ...], parts: Mapping[Path, Template], rewording: Rewording
    ) -> None:
        self.tools, self.parts = tools, parts
        self.optional: dict[Path, Slot] = {}
        fixed = {}
        for path, part in parts.items():
            gist = _gist(part, rewording)
            by_name = bool(path) and all(isinstance(key, str) for key in path[1:])
            if by_name and len(gist) == 1 and isinstance(gist[0], Slot):
                self.optional[path] = gist[0]
            elif gist or part.target not in rewording.fillers:
                fixed[path] = gist
        self.key = (tools, frozenset(fixed.items()))


def _gist(part: Template, rewording: Rewording) -> tuple[Any, ...]:
    if part.target == ANSWER:
        return tuple(w for p in part.pieces for w in (words(p) if isinstance(p, str) else [p]))
    if part.target in rewording.fillers:
        kept = sorted(set(part.constants) - rewording.fillers[part.target])
        return (*sorted(part.holes, key=repr), *kept)
    return part.pieces if part.holes else (part.is_text, *part.pieces)


def fill(
    tools: Sequence[str],
    parts: Mapping[Path, Template],
    values: Mapping[Slot, str],
    results: Sequence[Result],
    write: Write,
) -> Turn | None:
    if not tools:
        return parts[()].fill(values, results, write)
    tree: dict[Any, Any] = {index: {} for index in range(len(tools))}
    for path, part in parts.items():
        if (text := part.fill(values, results, write)) is None:
            return None
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
            if not isinstance(branch, dict):  # Stored calls disagree on this argument's form.
                return None
        try:
            branch[path[-1]] = text if part.is_text else _scalar(text, bool(part.holes))
        except ValueError:
            return None
    return tuple(Call(tool, _with_lists(tree[index])) for index, tool in enumerate(tools))


def _scalar(text: str, is_filled: bool) -> Any:
    value = json.loads(text)
    if is_filled and not isinstance(value, int | float | None):
        raise ValueError("A hole for a number or a truth value takes nothing else.")
    json.dumps(value, allow_nan=False)
    return value


def _with_lists(data: Any) -> Any:
    if not data or not isinstance(data, dict):
        return data
    if all(isinstance(key, int) for key in data):
        return [_with_lists(data[index]) for index in sorted(data)]
    return {key: _with_lists(value) for key, value in data.items()}
