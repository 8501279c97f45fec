"""Ranks the spans of a text as values for a hole, from as little as one example of such a value.

The adapter's tagger needs dozens of queries, since it must be right at once. Here a verifier checks
each guess, so a rough order is enough. Every cost is in the same unit, in which 1 is one small
surprise, and a cost below 0 is evidence for the span.
"""

import difflib
import functools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from grpo_jax import seeds
from grpo_jax.reuse.steps import Query, Span, fold

_SHAPE_COST = 3.0  # For a shape that has nothing in common with the example's.
_EDGE_COST = 1.0  # For each end at which the span has punctuation and the example has none.
_NEIGHBOUR_GAIN = 0.5  # For each neighbouring token that is the example's.
_SPARE_TOKENS = 5  # How much longer than the longest example a value may be.

_NEIGHBOURS = 12
_MAX_PROMPTS, _MAX_PROMPT_CHARS = 4000, 2000
_RARITY_WEIGHT = 3.0


@dataclass(frozen=True)
class Look:
    """Describes a value without holding it.

    Attributes:
      shape: one character for each token, as in "0-0-0" for a date or "AA" for a name.
      before: a short hash of the token before the value.
      after: the same for the token after it.
    """

    shape: str
    before: int
    after: int


def look_of(text: Query, start: int, end: int) -> Look:
    """Returns the look of the tokens from `start` up to `end`."""
    before = text.folded[start - 1] if start else ""
    after = text.folded[end] if end < len(text.folded) else ""
    return Look("".join(map(_shape_of, text.tokens[start:end])), _hashed(before), _hashed(after))


def spans_like(text: Query, examples: Sequence[Look]) -> Iterator[tuple[float, int, int]]:
    """Yields each span's cost, start and end. Without examples, any short span will do."""
    longest = max((len(example.shape) for example in examples), default=0) + _SPARE_TOKENS
    shapes = tuple(sorted({example.shape for example in examples})) or ("a", "A", "0")
    befores, afters = {x.before for x in examples}, {x.after for x in examples}
    whole = "".join(map(_shape_of, text.tokens))
    hashes = [*map(_hashed, text.folded), _hashed("")]  # The last also stands before the first.
    for start in range(len(whole)):
        for end in range(start + 1, min(start + longest, len(whole)) + 1):
            if not any(map(str.isalnum, whole[start:end])):
                continue
            matches = (hashes[start - 1] in befores) + (hashes[end] in afters)
            yield _shape_cost(whole[start:end], shapes) - _NEIGHBOUR_GAIN * matches, start, end


@functools.lru_cache(65_536)
def _shape_of(token: str) -> str:
    """Returns "0" for a number, "X" for a code, "A" or "a" for a word, or else the sign itself."""
    if not re.match(r"\w", token):
        return token
    if any(map(str.isdigit, token)):
        return "X" if any(map(str.isalpha, token)) else "0"
    return "A" if token[0].isupper() else "a"


@functools.lru_cache(65_536)
def _hashed(token: str) -> int:
    return seeds.derive("neighbour", token) % 1024  # So few values that none names a word.


@functools.lru_cache(65_536)
def _shape_cost(shape: str, examples: tuple[str, ...]) -> float:
    """Returns how unlike the nearest example a shape is."""

    def cost(example: str) -> float:
        edges = sum(not shape[i].isalnum() and shape[i] != example[i] for i in (0, -1))
        alike = difflib.SequenceMatcher(None, shape, example, autojunk=False).ratio()
        return _SHAPE_COST * (1 - alike) + _EDGE_COST * edges

    return min(map(cost, examples))


class Prompts:
    """Tells a query's values from its wording by other prompts, which need no solution.

    Similar prompts share their wording and differ in their values. So a word that few of a query's
    nearest prompts have is probably part of a value.
    """

    def __init__(self, prompts: Sequence[str]) -> None:
        distinct = list(dict.fromkeys(prompts))[:_MAX_PROMPTS]
        self._columns: dict[object, int] = {}
        rows = [
            [self._columns.setdefault(term, len(self._columns)) for term in _terms(prompt)]
            for prompt in distinct
        ]
        self._sizes = np.array([len(row) for row in rows], int)
        columns = np.array([column for row in rows for column in row], int)
        places = np.repeat(np.arange(len(rows)), self._sizes), columns
        shape = len(rows), len(self._columns)
        self._has = sparse.csc_array((np.ones(len(columns)), places), shape)
        self._counts = np.bincount(columns, minlength=shape[1])
        self.rarities = functools.lru_cache(2048)(self._rarities)

    def weight(self, word: str) -> float:
        """Returns a word's inverse document frequency."""
        count = self._counts[self._columns[word]] if word in self._columns else 0
        return float(np.log((len(self._sizes) + 2) / (count + 1)))

    def _rarities(self, query: Query) -> list[float]:
        """Returns, for each token, the share of the query's nearest prompts that lack it."""
        terms = _terms(query.text)
        known = [term for term in terms if term in self._columns]
        has = self._has[:, [self._columns[term] for term in known]].tocsr()
        shared = has.sum(axis=1)
        overlaps = shared / np.maximum(self._sizes + len(terms) - shared, 1)
        overlaps[overlaps == 1] = 0  # The query itself.
        nearest = np.argsort(-overlaps, kind="stable")[:_NEIGHBOURS]
        votes = overlaps[nearest] ** 2
        shares = dict(zip(known, votes @ has[nearest].toarray() / (votes.sum() or 1), strict=True))
        return [1 - float(shares.get(token, 0)) for token in query.folded]


class ValueEvidence:
    """Turns `Prompts.rarities` into costs, as far as they held for some solved queries.

    Where prompts are freely worded, every word is rare, and this says nothing.
    """

    def __init__(self, prompts: Prompts, solved: Sequence[tuple[Query, Sequence[Span]]]) -> None:
        self._prompts = prompts
        inside: list[float] = []
        outside: list[float] = []
        for query, spans in solved:
            for i, rarity in enumerate(prompts.rarities(query)):
                if query.tokens[i][0].isalnum():
                    (inside if any(s.start <= i < s.end for s in spans) else outside).append(rarity)
        of_values, of_wording = statistics.fmean(inside or [1]), statistics.fmean(outside or [0])
        self._middle, self._gap = (of_values + of_wording) / 2, max(of_values - of_wording, 0)

    def costs(self, query: Query) -> list[float]:
        """Returns each token's cost of being inside a value."""
        return [
            _RARITY_WEIGHT * self._gap * (self._middle - rarity) if token[0].isalnum() else 0.0
            for token, rarity in zip(query.tokens, self._prompts.rarities(query), strict=True)
        ]


def _terms(prompt: str) -> list[object]:
    """Returns a prompt's distinct tokens, and its distinct pairs of neighbouring tokens."""
    tokens = fold(prompt[:_MAX_PROMPT_CHARS])
    return list(dict.fromkeys([*tokens, *zip(("", *tokens), (*tokens, ""), strict=True)]))
