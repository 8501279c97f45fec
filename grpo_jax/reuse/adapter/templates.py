"""Represents turns as templates, fills them in, and learns which rewordings are harmless.

A `Template` is one argument or one answer, with holes for values from the query (`Slot`) and from
earlier tool results (`Lookup`). A `Move` is all the templates of one turn. Models word the same
call in several ways, so turns and moves are compared under a `Rewording`.
"""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import (
    Call,
    CallResult,
    Episode,
    Path,
    Place,
    Slot,
    Turn,
    as_text,
    turn_key,
    words,
)

ANSWER = "answer"
NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")
LITERAL = re.compile(r""""[^"]*"|'[^']*'""")

_CODE = re.compile(r"[=<>;(){}*|]")
# In a longer string these could end a literal, or start a command, a path or an option.
_ESCAPES_A_LITERAL = re.compile(r"""["'`\\$%\n\r\0]""")
_ESCAPES_FREE_TEXT = re.compile(r"""["'`\\$%\n\r\0=<>;(){}*|&/#?]|(?:^|\s)-\D|\.\.""")

Write = Callable[[str, str], str | None]  # (target, the query's words) -> the value as written.

_MIN_WITNESSES = 3  # A difference must have had no effect on this many distinct results.
_TOLERANCE = 0.15  # How much more often than a repeated call a reworded one may change its result.

_Term = tuple[str, str]  # An argument, as `tool.argument`, and a word in it.


def is_code(text: str) -> bool:
    """Returns whether text looks like SQL or a formula, whose only values are its literals."""
    return bool(_CODE.search(text))


@dataclass(frozen=True, order=True)
class Lookup:
    """Stands for a value that was found in these places of the tool results."""

    places: tuple[Place, ...]

    def read(self, results: Sequence[CallResult]) -> str | None:
        """Returns the value, or None if the places now disagree and so leave it ambiguous."""
        value, *others = {place.read(results) for place in self.places}
        return None if others else value


Piece = str | Slot | Lookup


@dataclass(frozen=True)
class Template:
    """Holds one argument or one answer, as fixed text and holes.

    Attributes:
      target: the argument as `tool.argument`, or `ANSWER`.
      pieces: the fixed texts and the holes, in order.
      is_text: False if the filled text is JSON for a number, a boolean, null or an empty container.
    """

    target: str
    pieces: tuple[Piece, ...]
    is_text: bool = True

    @property
    def holes(self) -> tuple[Slot | Lookup, ...]:
        """Returns the pieces that are filled from the query or the results."""
        return tuple(piece for piece in self.pieces if not isinstance(piece, str))

    @property
    def fixed(self) -> str:
        """Returns the text outside the holes, which was traced to no source."""
        return " ".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def constants(self) -> tuple[str, ...]:
        """Returns the words of the fixed text."""
        return words(self.fixed)

    @property
    def places(self) -> tuple[Place, ...]:
        """Returns the places in tool results that the template reads."""
        return tuple(p for hole in self.holes if isinstance(hole, Lookup) for p in hole.places)

    def fill(
        self, values: Mapping[Slot, str], results: Sequence[CallResult], write: Write
    ) -> str | None:
        """Returns the filled text, or None if a value is missing or would need escaping."""
        text = ""
        for piece in self.pieces:
            if isinstance(piece, str):
                text += piece
                continue
            if isinstance(piece, Lookup):
                value = piece.read(results)
            else:
                value = write(self.target, values[piece]) if piece in values else None
            if value is None or not self._is_safe_to_insert(value, text):
                return None
            text += value
        return text

    def _is_safe_to_insert(self, value: str, before: str) -> bool:
        """Returns whether `value` can follow the text `before` without any escaping.

        The tool's rules for escaping are unknown, so the model must write any other value.
        """
        if len(self.pieces) == 1 or self.target == ANSWER:
            return True
        if re.search("[\"']", LITERAL.sub("", before)):
            return not _ESCAPES_A_LITERAL.search(value)
        if is_code(self.fixed):  # A minus after a minus would start a comment in SQL.
            return bool(NUMBER.fullmatch(value)) and "--" not in before[-1:] + value
        return not _ESCAPES_FREE_TEXT.search(value)


def argument_name(tool: str, path: Path) -> str:
    """Returns the dotted name of a nested argument, such as `search.filter.city`."""
    return ".".join([tool, *map(str, path)])


@dataclass(frozen=True)
class Rewording:
    """Says which differences between two calls have no effect on the result.

    Attributes:
      fillers: for each argument that is compared loosely, the words that are ignored in it. Its
        case, punctuation and word order are ignored too. Any other argument must be equal.
    """

    fillers: Mapping[str, frozenset[str]] = field(default_factory=dict)

    def same(self, a: Turn, b: Turn) -> bool:
        """Returns whether two turns are equal, apart from harmless rewording and call order."""
        if isinstance(a, str) or isinstance(b, str):
            return turn_key(a) == turn_key(b)
        return Counter(map(self.key, a)) == Counter(map(self.key, b))

    def key(self, call: Call) -> tuple[Any, ...]:
        """Returns a hashable value that calls share if they differ only harmlessly."""
        parts = []
        for path, value in call.leaves.items():
            name = argument_name(call.name, path)
            if name not in self.fillers:
                parts.append((name, repr(value)))
            elif kept := sorted(set(_words(value)) - self.fillers[name]):
                parts.append((name, repr(kept)))
        return call.name, *sorted(parts)


def learn_rewording(episodes: Iterable[Episode]) -> Rewording:
    """Returns the differences between calls that have repeatedly left the result unchanged."""
    exchanges = [
        (call, result)
        for episode in paced(episodes)
        for step in episode.steps
        for call, result in zip(step.calls, step.results, strict=True)
        if not result.is_error
    ]
    by_result: dict[tuple[str, CallResult], dict[Any, Call]] = defaultdict(dict)
    for call, result in paced(exchanges):
        by_result[call.name, result][call.key] = call
    witnesses, shared = Counter[_Term](), Counter[_Term]()
    for calls in (list(group.values()) for group in paced(by_result.values())):
        terms = list(map(_terms, calls))
        # Calls with no word in common share only a result like "ok", which proves nothing.
        if len(calls) > 1 and (common := set.intersection(*terms)) and not _holds_code(calls):
            witnesses.update(set.union(*terms) - common)
            witnesses.update((name, "") for name in _differing(calls))
            shared.update(common)
    candidates = {term for term, n in witnesses.items() if n >= _MIN_WITNESSES + shared[term] / 2}
    if not candidates:
        return Rewording()
    harmless = _without_effect(candidates, exchanges)
    loose = {name for name, word in harmless if not word}
    return Rewording({name: frozenset(w for n, w in harmless if n == name) for name in loose})


def _without_effect(candidates: set[_Term], exchanges: list[tuple[Call, CallResult]]) -> set[_Term]:
    """Returns the candidates that change a result hardly more often than repeating a call does.

    This drops, for example, a filter that seldom excludes anything.
    """
    by_rest = defaultdict(list)
    for call, result in paced(exchanges):
        by_rest[call.name, frozenset(_terms(call) - candidates)].append((call, result))
    pairs, changed = Counter[Any](), Counter[Any]()
    for group in paced(by_rest.values()):
        for (a, first), (b, second) in itertools.pairwise(group):
            terms = _terms(a) ^ _terms(b)
            respelt = {(name, "") for name in _differing([a, b])} if not terms else set()
            for difference in terms | respelt or {(a.name, "")}:
                pairs[difference] += 1
                changed[difference] += first != second

    def is_harmless(term: _Term) -> bool:
        tool = (term[0].partition(".")[0], "")
        by_itself = changed[tool] / max(pairs[tool], 1)  # Even a repeated call's result may.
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
    """Returns whether any argument is code. Equal results do not show that two programs agree."""
    return any(isinstance(v, str) and is_code(v) for call in calls for v in call.leaves.values())


class Move:
    """Holds one turn of a program: its calls or its answer, as templates.

    Attributes:
      tools: the tools that it calls. An answer calls none.
      parts: a template for each `(index of the call, *path of the argument)`. An answer has one, at
        `()`.
      optional: the slot of each named argument that is one span of the query and nothing else.
      key: is shared by moves that differ only in harmless rewording and in optional arguments.
    """

    def __init__(
        self, tools: tuple[str, ...], parts: Mapping[Path, Template], rewording: Rewording
    ) -> None:
        self.tools, self.parts = tools, parts
        self.optional: dict[Path, Slot] = {}
        fixed = {}
        for path, part in parts.items():
            key_part = _comparison_key(part, rewording)
            by_name = bool(path) and all(isinstance(key, str) for key in path[1:])
            if by_name and len(key_part) == 1 and isinstance(key_part[0], Slot):
                self.optional[path] = key_part[0]
            elif key_part or part.target not in rewording.fillers:
                fixed[path] = key_part
        self.key = (tools, frozenset(fixed.items()))


def _comparison_key(part: Template, rewording: Rewording) -> tuple[Any, ...]:
    """Returns what is left of a template when harmless rewording is ignored."""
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
    results: Sequence[CallResult],
    write: Write,
) -> Turn | None:
    """Returns the turn that a move's templates give, or None if one cannot be filled.

    Args:
      tools: the tools to call, or none for an answer.
      parts: the templates, as in `Move.parts`.
      values: the query's text for each slot.
      results: the tool results so far.
      write: spells a value from the query as its argument needs it.
    """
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
    """Returns nested dicts with a list in place of each dict whose keys are indices."""
    if not data or not isinstance(data, dict):
        return data
    if all(isinstance(key, int) for key in data):
        return [_with_lists(data[index]) for index in sorted(data)]
    return {key: _with_lists(value) for key, value in data.items()}
