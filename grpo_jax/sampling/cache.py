"""Holds the KV cache: one pool of slots for all episodes, with one slot for each distinct token.

Each layer has keys and values of shape [K, P, E], so the pool takes 2 x layers x K x P x E numbers.
A token sees its own slot and its ancestors', wherever they lie, so nothing is copied when episodes
share a prefix or diverge:

    keys[slots[t]], values[slots[t]] = k[t], v[t]
    out[t] = sum_p softmax_p(q[t] . keys[p] / sqrt(E), over p with visible[t, p]) values[p]

`CacheAttention` computes this on the device. `PrefixIndex` records on the host what each slot
holds.

Axes beside the decoder's: P slots in the pool, G tiles, Q tokens in a tile, N blocks of S slots.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models import attention, sharding
from grpo_jax.models.decoder import Architecture

LayerCache = tuple[Float[Array, "K P E"], Float[Array, "K P E"]]
Cache = tuple[LayerCache, ...]
SlotPath = list[int]  # The slots of a sequence's tokens, in order.

_ROOT = -1


def abstract_cache(arch: Architecture, mesh: Mesh, dtype: Any, slots: int) -> Any:
    """Returns the shapes and shardings of each layer's keys and values, both [K, P, E]."""
    shape = (arch.kv_heads, slots, arch.head_size)
    placed = sharding.place(mesh, shape, ("tensor", sharding.ROWS, None))
    return ((jax.ShapeDtypeStruct(shape, dtype, sharding=placed),) * 2,) * arch.layers


class CacheAttention(struct.PyTreeNode):
    """Writes T = G x Q new tokens into the pool, and attends from them to the slots that they see.

    Neighbouring tokens form a tile, which reads the slots that any of them sees. So a shared prefix
    is read once for the tile, and other tiles' slots are not read at all. Tokens that share nothing
    still score and mask each other's slots, which is up to Q times the arithmetic.

    Attributes:
      slots: [T], where each token goes. P, which is past the end, discards a padding token.
      read: [N, G, S], each tile's slots, with those that it sees first.
      visible: [N, G, Q, S], which of those slots each token of the tile sees.
      count: how many of the N blocks hold a slot that some tile sees.
    """

    slots: Int[Array, " T"]
    read: Int[Array, "N G S"]
    visible: Bool[Array, "N G Q S"]
    count: Int[Array, ""]

    @classmethod
    def over(
        cls, slots: Array, visible: Bool[Array, "T P"], tile: int, block: int
    ) -> "CacheAttention":
        """Returns the attention for a mask, with Q = gcd(T, `tile`) and S = `block`."""
        tiles = visible.reshape(-1, math.gcd(len(slots), tile), visible.shape[1])
        read, counts = attention.wanted_first(tiles.any(1))
        seen = jnp.take_along_axis(tiles, read[:, None], axis=-1)

        def in_blocks(x: Array) -> Array:
            return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, block), -2, 0)

        return cls(slots, in_blocks(read), in_blocks(seen), -(-counts.max() // block))

    def __call__(self, q: Array, k: Array, v: Array, cache: LayerCache) -> tuple[Array, LayerCache]:
        """Returns the output [1, T, H, E] and the layer's new cache, for k, v [1, T, K, E]."""
        _, tiles, tile, _ = self.visible.shape
        *_, kv_heads, head_size = k.shape
        keys, values = (
            old.at[:, self.slots].set(new[0].swapaxes(0, 1), mode="drop")
            for old, new in zip(cache, (k, v), strict=True)
        )

        def key_block(n: Array) -> attention.KeyBlock:
            rows = jnp.arange(kv_heads)[:, None, None], self.read[n]
            visible = jnp.repeat(self.visible[n], q.shape[2] // kv_heads, axis=1)
            return keys.at[rows].get(mode="clip"), values.at[rows].get(mode="clip"), visible

        queries = jnp.moveaxis(q.reshape(tiles, tile, kv_heads, -1, head_size), 2, 0)
        flat = queries.reshape(kv_heads, tiles, -1, head_size)
        out, _ = attention.attend_by_blocks(flat, self.count, key_block)
        return jnp.moveaxis(out.reshape(queries.shape), 0, 2).reshape(q.shape), (keys, values)


class PrefixIndex:
    """Records which token, after which prefix, each slot holds. It is a trie over slots.

    The least recently used slots are evicted first, and held ones never.
    """

    def __init__(self, capacity: int) -> None:
        self._slot_of: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._edge_of: dict[int, tuple[int, int]] = {}
        self._last_used = np.zeros(capacity, np.int64)  # 0 marks a free slot.
        self._now = 1

    def match(self, tokens: Sequence[int]) -> SlotPath:
        """Returns the slots of the longest cached prefix of `tokens`."""
        path, slot = [], _ROOT
        for token in tokens:
            if (slot := self._slot_of.get((slot, token), _ROOT)) == _ROOT:
                break
            path.append(slot)
        return path

    def extend(self, path: SlotPath, token: int, slot: int) -> None:
        """Appends the token's slot to `path`: the one that it has already, or else `slot`."""
        edge = (path[-1] if path else _ROOT, token)
        slot = self._slot_of.setdefault(edge, slot)
        self._edge_of[slot] = edge
        self._last_used[slot] = self._now
        path.append(slot)

    def hold_only(self, paths: Iterable[SlotPath]) -> None:
        """Protects these paths from eviction, and releases all others."""
        self._now += 1
        for path in paths:
            self.hold(path)

    def hold(self, path: SlotPath) -> None:
        """Protects a path from eviction until the next `hold_only`."""
        self._last_used[path] = self._now

    def room(self, beside: SlotPath) -> int:
        """Returns how many slots would be free or evictable if `beside` were held too."""
        loose = self._last_used < self._now
        return int(loose.sum() - loose[beside].sum())

    def free_slots(self, count: int) -> np.ndarray:
        """Returns `count` free slots, evicting if it must. There has to be `room` for them."""
        if count > len(self._last_used) - len(self._edge_of):
            # No token was used later than its parent, so this leaves no orphan.
            cutoff = np.partition(self._last_used, count - 1)[count - 1]
            for slot in np.flatnonzero((self._last_used > 0) & (self._last_used <= cutoff)):
                del self._slot_of[self._edge_of.pop(int(slot))]
                self._last_used[slot] = 0
        return np.flatnonzero(self._last_used == 0)[:count]
