"""Models the wording of queries: the words around their values.

`Router` predicts from a query which tools are called first. `Patterns` finds the stored wordings
that a query's is most like, and weighs their votes.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
from jaxtyping import Float

from grpo_jax.reuse.adapter.linear import Linear, fit_classifier, hashed
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import Query, is_hole

Pattern = tuple[str, ...]  # A query's tokens, with holes for its values. See `Query.pattern`.

Embed = Callable[[Sequence[str]], Float[np.ndarray, "n d"]]

_ROUTER_PENALTY = 0.3
_EMBEDDING_WEIGHT = 4  # The length of a query's vector, where each of its words counts 1.
_RIDGE = 0.05
_PAIR_WEIGHT = 0.4
_PUNCTUATION = frozenset(".,;:!?'\"`()[]\u2018\u2019\u201c\u201d")
_NEGATION = re.compile(
    r"no|not|non|never|none|neither|nor|without|except|excluding|cannot|"
    r"nothing|nobody|nowhere|exclude|"
    r"(?:do|does|did|is|are|was|were|ca|wo|would|should|could|has|have|had|must|need|ai)nt"
)
# Words for numbers, and for times that the model would turn into a date.
_AMOUNT = re.compile(
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|"
    r"(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|dozen|half|twice|"
    r"billion|first|second|third|(?:four|fif|six|seven|eigh|nin|ten)th|"
    r"today|tonight|tomorrow|yesterday|ago|(?:mon|tues|wednes|thurs|fri|satur|sun)day"
)

Family = tuple[str, ...]  # The tools of an episode's first turn.


def is_negation(word: str, before: str) -> bool:
    """Returns whether a token negates. `before` is the previous one, as "don't" is three tokens."""
    return bool(_NEGATION.fullmatch(word)) or (word == "t" and before in ("'", "\u2019"))


def plain_words(pattern: Pattern) -> list[str]:
    """Returns a pattern's words without holes and punctuation, and each negation as "not"."""
    return [
        "not" if is_negation(word, before) else word
        for before, word in itertools.pairwise(("", *pattern))
        if not is_hole(word) and word not in _PUNCTUATION
    ]


def is_decisive(word: str) -> bool:
    """Returns whether one of `plain_words` is a negation, a number or an operator."""
    return word == "not" or bool(re.search(r"[\d+*/<>=%^]", word))


def subtracts(pattern: Pattern) -> bool:
    """Returns whether a minus sign stands between two values. Elsewhere it is only a hyphen."""
    triples = zip(pattern, pattern[1:], pattern[2:], strict=False)
    return any(is_hole(a) and b in ("-", "\u2212") and is_hole(c) for a, b, c in triples)


def names_an_amount(word: str) -> bool:
    """Returns whether a word spells out a number or a day."""
    return bool(_AMOUNT.fullmatch(word))


def harmless_words(groups: Sequence[Sequence[Pattern]]) -> frozenset[str]:
    """Returns the words that some patterns of a group have and others lack.

    The patterns of a group all led to the same move, so such words make no difference. Negations,
    numbers and operators never count as harmless.
    """
    varying: set[str] = set()
    for patterns in groups:
        found = [set(plain_words(pattern)) for pattern in paced(patterns)]
        varying |= set.union(*found) - set.intersection(*found)
    return frozenset(word for word in varying if not is_decisive(word))


def _pattern_terms(pattern: Pattern) -> dict[str, float]:
    """Returns the weight of each stem, and of each pair of neighbouring stems, in a pattern."""
    stems = [t if is_hole(t) else t[:5].removesuffix("s") for t in pattern if t not in _PUNCTUATION]
    pairs = map(" ".join, itertools.pairwise(("^", *stems, "$")))
    weights = {stem: math.sqrt(count) for stem, count in Counter(stems).items()}
    return weights | dict.fromkeys(pairs, _PAIR_WEIGHT)


class Patterns:
    """Runs ridge regression on TF-IDF vectors, solved for each query over its nearest patterns.

    It needs no training, so it suits thousands of moves, most of which were seen once.
    """

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        terms = list(map(_pattern_terms, paced(patterns)))
        self._counts = Counter(itertools.chain.from_iterable(terms))
        self._size = len(patterns)
        self._vectors = list(map(self._unit, paced(terms)))
        self._numbers = {term: number for number, term in enumerate(self._counts)}
        starts = np.cumsum([0, *map(len, self._vectors)])
        weights = [weight for vector in self._vectors for weight in vector.values()]
        numbers = [self._numbers[term] for vector in self._vectors for term in vector]
        shape = (self._size, len(self._numbers))
        self._matrix = scipy.sparse.csr_array((weights, numbers, starts), shape)

    def rarity(self, word: str) -> float:
        """Returns a word's inverse document frequency, scaled so that an unseen word has 1."""
        return self._idf(word[:5].removesuffix("s")) / self._idf("")

    def similarities(self, pattern: Pattern) -> Float[np.ndarray, " rows"]:
        """Returns the cosine similarity of `pattern` to each stored pattern."""
        vector = np.zeros(len(self._numbers))
        for term, weight in self._unit(_pattern_terms(pattern)).items():
            if term in self._numbers:
                vector[self._numbers[term]] = weight
        return self._matrix @ vector

    def votes(
        self, rows: Sequence[int], similarities: Float[np.ndarray, " rows"]
    ) -> dict[int, float]:
        """Returns the weight of each of `rows` in the regression's prediction.

        With the rows' vectors as X, the weights are (X X^T + ridge I)^-1 similarities[rows].
        """
        columns: dict[str, int] = {}
        for row in rows:
            for term in self._vectors[row]:
                columns.setdefault(term, len(columns))
        near = np.zeros((len(rows), len(columns)))
        for i, row in enumerate(rows):
            near[i, [columns[t] for t in self._vectors[row]]] = list(self._vectors[row].values())
        weights = np.linalg.solve(
            near @ near.T + _RIDGE * np.eye(len(rows)), similarities[list(rows)]
        )
        return dict(zip(rows, weights.tolist(), strict=True))

    def _idf(self, term: str) -> float:
        return 1 + math.log((1 + self._size) / (1 + self._counts[term]))

    def _unit(self, terms: dict[str, float]) -> dict[str, float]:
        weighted = {term: weight * self._idf(term) for term, weight in terms.items()}
        length = math.hypot(*weighted.values())
        return {term: weight / length for term, weight in weighted.items()}


def _router_features(query: Query) -> list[int]:
    pairs = map(" ".join, itertools.pairwise(("^", *query.folded, "$")))
    return hashed(dict.fromkeys(["", *query.folded, *(f"{t[:4]}~" for t in query.folded), *pairs]))


class Router(NamedTuple):
    """Predicts the first turn's tools, by logistic regression on a query's words and embedding.

    It has no `model` if all the stored queries began with the same tools.
    """

    families: Sequence[Family]
    model: Linear | None = None

    def chances(self, query: Query, embed: Embed) -> dict[Family, float]:
        """Returns the probability of each family of tools for this query."""
        if self.model is None:
            return dict.fromkeys(self.families, 1.0)
        logits = self.model.scores([_router_features(query)])
        logits += _EMBEDDING_WEIGHT * embed([query.text]) @ self.model.extra
        return dict(zip(self.families, scipy.special.softmax(logits[0]).tolist(), strict=True))


def fit_router(queries: Sequence[Query], families: Sequence[Family], embed: Embed) -> Router:
    """Trains a router on each query and the tools that its first turn called."""
    numbers = {family: number for number, family in enumerate(dict.fromkeys(families))}
    if len(numbers) == 1:
        return Router(list(numbers))
    vectors = _EMBEDDING_WEIGHT * embed([query.text for query in queries])
    targets = np.array([numbers[family] for family in families])
    rows = list(map(_router_features, paced(queries)))
    return Router(list(numbers), fit_classifier(rows, vectors, targets, _ROUTER_PENALTY))
