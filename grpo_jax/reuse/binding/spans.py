"""Ranks the spans of a text as values for a hole, from as little as one example of such a value.

The adapter's tagger needs dozens of queries, since it must be right at once. Here a verifier checks
each guess, so a rough order is enough. Every cost is in the same unit, in which 1 is one small
surprise, and a cost below 0 is evidence for the span.
"""

import difflib
import functools
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from grpo_jax import seeds
from grpo_jax.reuse.steps import Query, Span, fold

_SHAPE_COST = 4.0  # For a shape that has nothing in common with the example's.
_EDGE_COST = 1.0  # For each end at which the span has punctuation and the example has none.
_DIGITS_COST = 1.5  # For a span without a digit, where the example has one.
_NEIGHBOUR_GAIN = 0.5  # For each neighbouring token that is the example's.
_SPARE_TOKENS = 5  # How much longer than the longest example a value may be.

_USUAL_SHAPES = ("a", "A", "0", "aa", "AA", "A0", "U0")
_NO_CASE = str.maketrans("AU", "aa")

_NEIGHBOURS = 12
_MAX_PROMPTS, _MAX_PROMPT_CHARS = 4000, 2000
_DOUBT = 0.2  # An undecided vote, which prevails where no prompt is near. A twin's vote is 1.
_RARITY_WEIGHT = 3.0


@dataclass(frozen=True)
class Look:
    """Describes a value without holding it.

    Attributes:
      shape: its signs, with "0" for a number and "a", "A" or "U" for a word by its case. A date is
        "0-0-0", and a name "AA".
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
    shapes = tuple(sorted({example.shape for example in examples})) or _USUAL_SHAPES
    befores, afters = {x.before for x in examples}, {x.after for x in examples}
    parts = list(map(_shape_of, text.tokens))
    hashes = [*map(_hashed, text.folded), _hashed("")]  # The last also stands before the first.
    for start in range(len(parts)):
        for end, shape in enumerate(
            itertools.accumulate(parts[start : start + longest]), start + 1
        ):
            if any(map(str.isalnum, shape)):
                matches = (hashes[start - 1] in befores) + (hashes[end] in afters)
                yield _shape_cost(shape, shapes) - _NEIGHBOUR_GAIN * matches, start, end


@functools.lru_cache(65_536)
def _shape_of(token: str) -> str:
    """Returns a token's part of a `Look.shape`. All long codes, such as hashes, share one."""

    def kind(run: re.Match[str]) -> str:
        if run[0][0].isdigit():
            return "0"
        return "U" if run[0][1:].isupper() else "A" if run[0][0].isupper() else "a"

    shape = re.sub(r"\d[\d.,]*|[^\W\d]+", kind, token)
    return shape if len(shape) <= 3 else "U0U"


@functools.lru_cache(65_536)
def _hashed(token: str) -> int:
    return seeds.derive("neighbour", token) % 1024  # So few values that none names a word.


@functools.lru_cache(65_536)
def _shape_cost(shape: str, examples: tuple[str, ...]) -> float:
    """Returns how unlike the nearest example a shape is."""

    def cost(example: str) -> float:
        edges = sum(not shape[i].isalnum() and shape[i] != example[i] for i in (0, -1))
        pairs = (shape, example), (shape.translate(_NO_CASE), example.translate(_NO_CASE))
        alike = statistics.fmean(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        lacks_digits = "0" in example and "0" not in shape
        return _SHAPE_COST * (1 - alike) + _EDGE_COST * edges + _DIGITS_COST * lacks_digits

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
        having = dict(zip(known, (votes @ has[nearest].toarray()).tolist(), strict=True))
        total = float(votes.sum()) + _DOUBT
        return [1 - (having.get(token, 0) + _DOUBT / 2) / total for token in query.folded]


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
