"""Which tools a query calls for first: logistic regression over its words and pairs of words."""

import itertools
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from grpo_jax.reuse.queries import Query

Family = tuple[str, ...]  # The tools of an episode's first turn.


def _terms(query: Query) -> list[str]:
    pairs = map(" ".join, itertools.pairwise(("^", *query.folded, "$")))
    return list(dict.fromkeys([*query.folded, *(f"{t[:4]}~" for t in query.folded), *pairs]))


class Router:
    def __init__(self, queries: Sequence[Query], families: Sequence[Family]) -> None:
        self._families = list(dict.fromkeys(families))
        terms = list(map(_terms, queries)) if len(self._families) > 1 else []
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
        columns = [self._columns[term] for term in _terms(query) if term in self._columns]
        chances = scipy.special.softmax(self._weights[columns].sum(0) + self._bias)
        return dict(zip(self._families, chances.tolist(), strict=True))
