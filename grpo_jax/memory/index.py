"""Nearest neighbours by inner product: exact while few, ScaNN when many."""

import importlib.util
import math
from typing import Any

import numpy as np
from jaxtyping import Float

EXACT_BELOW = 20_000
_FEWEST_FOR_SCANN = 256  # Its quantiser and tree need more points than centres.
_REBUILD_GROWTH = 1.25


class Index:
    """Vectors, numbered in the order of their arrival.

    ScaNN covers the vectors that were there when it was last built. Later ones are searched
    exactly, so a vector can be found as soon as it is added.
    """

    def __init__(self, exact_below: int = EXACT_BELOW) -> None:
        has_scann = importlib.util.find_spec("scann") is not None
        self._next_build = max(exact_below, _FEWEST_FOR_SCANN) if has_scann else math.inf
        self._vectors = np.empty((0, 0), np.float32)
        self._size = 0
        self._scann: Any = None
        self.approximated = 0  # How many of the vectors ScaNN covers.

    def add(self, vector: Float[np.ndarray, " d"]) -> None:
        _require_finite(vector)
        if self._size == len(self._vectors):
            self._vectors = np.resize(self._vectors, (max(16, 2 * self._size), len(vector)))
        self._vectors[self._size] = vector
        self._size += 1

    def search(self, vector: Float[np.ndarray, " d"], k: int) -> list[tuple[int, float]]:
        """Returns up to k (number, similarity), nearest first; among equals, oldest first."""
        _require_finite(vector)
        if self._size == 0 or k <= 0:
            return []
        if self._size >= self._next_build:
            self._build()
        numbers = np.arange(self.approximated, self._size)
        similarities = self._vectors[self.approximated : self._size] @ vector
        if self._scann is not None:
            found, scores = self._scann.search(vector, k, pre_reorder_num_neighbors=max(200, 4 * k))
            found = np.unique(found[np.isfinite(scores)])  # A short result may be padded.
            numbers = np.concatenate([found, numbers])
            similarities = np.concatenate([self._vectors[found] @ vector, similarities])
        nearest = np.argsort(-similarities, kind="stable")[:k]
        return [(int(numbers[i]), float(similarities[i])) for i in nearest]

    def _build(self) -> None:
        import scann

        leaves = math.isqrt(self._size)
        self._scann = (
            scann.scann_ops_pybind.builder(self._vectors[: self._size], 10, "dot_product")
            .tree(leaves, max(8, leaves // 5), training_sample_size=min(self._size, 100_000))
            .score_ah(2, anisotropic_quantization_threshold=0.2)
            .reorder(200)
            .build()
        )
        self.approximated = self._size
        self._next_build = self._size * _REBUILD_GROWTH


def _require_finite(vector: Float[np.ndarray, " d"]) -> None:
    if not np.isfinite(vector).all():  # ScaNN would abort the process.
        raise ValueError("An embedding is not finite.")
