"""Guesses a rare word's role from its embedding: "Gabon" is like the countries that were seen."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

EmbedWords = Callable[[Sequence[str]], Float[np.ndarray, "n d"]]

_RIDGE = 0.5
_LEVELS = (0.15, 0.3, 0.5)


class Likeness:
    """Ridge regression from a word's vector to its shares of the roles."""

    def __init__(self, words: Mapping[str, Counter[str]], embed: EmbedWords) -> None:
        self._embed = embed
        self._roles = sorted({role for counts in words.values() for role in counts})
        self._known: dict[str, list[str]] = {}
        if not words:
            return
        columns = {role: column for column, role in enumerate(self._roles)}
        shares = np.zeros((len(words), len(self._roles)), np.float32)
        for row, counts in zip(shares, words.values(), strict=True):
            for role, count in counts.items():
                row[columns[role]] = count / counts.total()
        vectors = embed(list(words))
        solved = vectors @ np.linalg.inv(
            vectors.T @ vectors + _RIDGE * np.eye(vectors.shape[1], dtype=np.float32)
        )
        self._weights = solved.T @ shares
        # What each word would get if it had been left out, as a new word will have been.
        leverage = (solved * vectors).sum(1, keepdims=True)
        guesses = (vectors @ self._weights - leverage * shares) / (1 - leverage)
        self._known = dict(zip(words, map(self._describe, guesses), strict=True))

    def features(self, words: Sequence[str]) -> list[list[str]]:
        new = [word for word in words if word not in self._known] if self._known else []
        guesses = self._embed(new) @ self._weights if new else ()
        found = dict(zip(new, map(self._describe, guesses), strict=True))
        return [self._known.get(word) or found.get(word, []) for word in words]

    def _describe(self, shares: Float[np.ndarray, " roles"]) -> list[str]:
        likely = np.flatnonzero(shares > _LEVELS[0])
        return [
            f"like {self._roles[i]} {level}"
            for i in likely
            for level in _LEVELS
            if shares[i] > level
        ]
