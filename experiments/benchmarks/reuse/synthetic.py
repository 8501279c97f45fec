"""Provides an embedder that fills a large store quickly."""

from collections.abc import Sequence

import numpy as np

from grpo_jax.memory.embedders import Embedder

_EMBEDDED = 20_000
_NOISE = 0.3  # The length of what is added to a real vector to make a synthetic one.


class Synthetic:
    """Returns real vectors at first, then noisy copies of them, which cluster as real ones do."""

    def __init__(self, real: Embedder) -> None:
        self.name, self._real = real.name, real
        self._rng, self._made = np.random.default_rng(0), list[np.ndarray]()

    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        """Returns the real embedder's vectors."""
        return self._real.embed_words(words)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Returns real vectors for the first 20,000 texts, and noisy copies after that."""
        if sum(map(len, self._made)) < _EMBEDDED:
            self._made.append(self._real.embed(texts))
            return self._made[-1]
        page = self._made[self._rng.integers(len(self._made))]
        vectors = page[self._rng.integers(len(page), size=len(texts))]
        vectors += (
            self._rng.standard_normal(vectors.shape, np.float32) * _NOISE / page.shape[1] ** 0.5
        )
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
