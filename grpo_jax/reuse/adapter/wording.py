"""Models the wording of queries: the words around their values.

`Router` predicts from a query which tools are called first. `Patterns` finds the stored wordings
that a query's is most like, and weighs their votes.
"""

import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy.sparse
import scipy.special
from jaxtyping import Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from grpo_jax.reuse.steps import Query, is_hole

Pattern = tuple[str, ...]  # A query's tokens, with holes for its values. See `Query.pattern`.

_RIDGE = 0.05
_PAIR_WEIGHT = 0.4
_PUNCTUATION = frozenset(".,;:!?'\"`()[]\u2018\u2019\u201c\u201d")
_NEGATION = re.compile(
    r"no|not|non|never|none|neither|nor|without|except|excluding|cannot|"
    r"(?:do|does|did|is|are|was|were|ca|wo|would|should|could|has|have)nt"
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


def harmless_words(groups: Sequence[Sequence[Pattern]]) -> frozenset[str]:
    """Returns the words that some patterns of a group have and others lack.

    The patterns of a group all led to the same move, so such words make no difference. Negations,
    numbers and operators never count as harmless.
    """
    varying: set[str] = set()
    for patterns in groups:
        found = [set(plain_words(pattern)) for pattern in patterns]
        varying |= set.union(*found) - set.intersection(*found)
    return frozenset(
        word for word in varying if word != "not" and not re.search(r"[\d+*/<>=]", word)
    )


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
        terms = list(map(_pattern_terms, patterns))
        self._counts = Counter(itertools.chain.from_iterable(terms))
        self._size = len(patterns)
        self._vectors = list(map(self._unit, terms))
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


def _router_terms(query: Query) -> list[str]:
    pairs = map(" ".join, itertools.pairwise(("^", *query.folded, "$")))
    return list(dict.fromkeys([*query.folded, *(f"{t[:4]}~" for t in query.folded), *pairs]))


class Router:
    """Predicts the first turn's tools, by logistic regression on a query's words and word pairs."""

    def __init__(self, queries: Sequence[Query], families: Sequence[Family]) -> None:
        self._families = list(dict.fromkeys(families))
        terms = list(map(_router_terms, queries)) if len(self._families) > 1 else []
        counts = Counter(itertools.chain.from_iterable(terms))
        self._columns = {t: i for i, t in enumerate(t for t, n in counts.items() if n > 1)}
        self._weights = np.zeros((len(self._columns), len(self._families)))
        self._bias = np.zeros(len(self._families))
        if not self._columns:
            return
        rows = [[self._columns[t] for t in found if t in self._columns] for found in terms]
        starts = np.cumsum([0, *map(len, rows)])
        present = (np.ones(starts[-1]), list(itertools.chain.from_iterable(rows)), starts)
        matrix = scipy.sparse.csr_matrix(present, (len(rows), len(self._columns)))
        numbers = {family: number for number, family in enumerate(self._families)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            fitted = LogisticRegression(C=3.0, max_iter=60).fit(
                matrix, [numbers[f] for f in families]
            )
        # Of two classes, only the second has weights.
        self._weights[:, -len(fitted.coef_) :] = fitted.coef_.T
        self._bias[-len(fitted.coef_) :] = fitted.intercept_

    def chances(self, query: Query) -> dict[Family, float]:
        """Returns the probability of each family of tools for this query."""
        columns = [self._columns[term] for term in _router_terms(query) if term in self._columns]
        chances = scipy.special.softmax(self._weights[columns].sum(0) + self._bias)
        return dict(zip(self._families, chances.tolist(), strict=True))
