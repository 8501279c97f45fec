"""Keeps the sampler's projections, so that an on-policy update need not compute them again.

The update's forward pass would repeat what the sampler did with the same weights, and nearly all of
its arithmetic is in the projections. With their outputs looked up, what is left is attention, the
elementwise work and the backward pass. The gradient is the ordinary one, up to rounding.

The store is host memory that JAX reads in place, so it is for a CPU.

Axes: L layers, P places in the store, B rows, T tokens, O a projection's outputs.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from grpo_jax.models import sharding

_ALIGNMENT = 64  # JAX copies a host array unless it starts at a multiple of this.
_ROOT = -1

Outputs = dict[str, Array]  # One layer's projections by name, each [B, T, O].


class Kept(NamedTuple):
    """Holds the stored outputs, and the place among them of each token in a batch."""

    outputs: dict[str, Float[Array, "L P O"]]
    places: Int[Array, "B T"]

    def substitute(self, layer: Array, name: str, computed: Array) -> Array:
        """Returns the stored output of a projection, with the gradient of the `computed` one."""
        stored = self.outputs[name].at[layer, self.places].get(mode="promise_in_bounds")
        return _with_gradient_of(stored, computed)


@jax.custom_jvp
def _with_gradient_of(value: Array, other: Array) -> Array:
    """Returns `value`. Nothing reads the value of `other`, so it is never computed."""
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


class ActivationStore:
    """Holds the outputs for each distinct prefix that was computed under one version of weights.

    Args:
      widths: each projection's O, by name.
      size: the most bytes to hold. Memory is taken only as it is filled.
    """

    def __init__(
        self, widths: dict[str, int], layers: int, dtype: Any, mesh: Mesh, size: int
    ) -> None:
        self._capacity = max(size // (layers * sum(widths.values()) * np.dtype(dtype).itemsize), 1)
        self._outputs = {n: _zeros((layers, self._capacity, o), dtype) for n, o in widths.items()}
        self._mesh = mesh
        self.start(None)

    def start(self, weights: Any) -> None:
        """Forgets everything, and keeps what is computed with `weights`, unless that is None."""
        self._weights = jax.tree.leaves(weights)
        self._places: dict[tuple[int, int], int] = {}  # By the parent's place and the token.

    def add(self, layers: Sequence[Outputs], runs: Sequence[tuple[list[int], int, int]]) -> None:
        """Stores the outputs of one pass, as far as there is room.

        Each run is a token sequence, how many of its last tokens were in the pass, and the index
        there of the first of those.
        """
        if not self._weights:
            return
        first, indices = len(self._places), []
        for tokens, count, index in runs:
            place, start = _ROOT, len(tokens) - count
            for position, token in enumerate(tokens):
                if (place, token) not in self._places:
                    if position < start or len(self._places) == self._capacity:
                        break
                    self._places[place, token] = len(self._places)
                    indices.append(index + position - start)
                place = self._places[place, token]
        rows = np.array(indices, int)
        for i, outputs in enumerate(layers):
            for name, output in outputs.items():
                self._outputs[name][i, first : first + len(rows)] = np.asarray(output)[0, rows]

    def find(self, weights: Any, tokens: Array, positions: Array, ends: Array) -> Kept | None:
        """Returns what is kept for a prefix tree, [1, T], or None unless all of it is.

        `weights` must be the very arrays that `start` was given.
        """
        if not self._weights or not all(map(operator.is_, jax.tree.leaves(weights), self._weights)):
            return None
        places, path = np.zeros(tokens.shape, np.int32), [_ROOT]
        nodes = zip(np.ravel(tokens).tolist(), np.ravel(positions).tolist(), strict=True)
        for i, (token, position) in zip(range(np.count_nonzero(ends)), nodes, strict=False):
            if (place := self._places.get((path[position], token))) is None:
                return None
            path[position + 1 :], places[0, i] = [place], place
        return self.at(places)

    def at(self, places: np.ndarray) -> Kept:
        """Returns the store on the device, without copying it, for tokens at these places."""
        kept: Any = self._outputs, places
        return jax.device_put(Kept(*kept), sharding.place(self._mesh), may_alias=True)


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an aligned array, whose pages the system supplies when they are first written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
