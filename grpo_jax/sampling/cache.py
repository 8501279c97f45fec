"""The KV cache: one pool of slots for all episodes, with one slot for each distinct token.

A token sees the slots of its ancestors, wherever they lie. So nothing is copied when episodes
share a prefix or part ways, and a shared prefix is read once for all the rows that follow it.

Axes beside the decoder's: N blocks, S slots in a block, P = N x S slots in the pool.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models import sharding, softmax
from grpo_jax.models.architecture import Architecture

LayerCache = tuple[Float[Array, "N K S E"], Float[Array, "N K S E"]]
Cache = tuple[LayerCache, ...]


def abstract_cache(arch: Architecture, mesh: Mesh, dtype: Any, slots: int, block: int) -> Any:
    """Each block is split over the devices, so that any block can be read without moving it."""
    shape = (slots // block, arch.kv_heads, block, arch.head_size)
    placed = sharding.place(mesh, shape, ("tensor", sharding.ROWS, None))
    return ((jax.ShapeDtypeStruct(shape, dtype, sharding=placed),) * 2,) * arch.layers


class CacheAttention(struct.PyTreeNode):
    slots: Int[Array, " T"]  # Where each token goes. P, past the end, discards a padding token.
    visible: Bool[Array, "N T S"]
    order: Int[Array, " N"]  # Only the first `count` of these blocks are seen by any token.
    count: Int[Array, ""]

    @classmethod
    def over(cls, cache: Cache, slots: Array, visible: Bool[Array, "T P"]) -> "CacheAttention":
        blocks = visible.reshape(len(slots), len(cache[0][0]), -1).swapaxes(0, 1)
        return cls(slots, blocks, *softmax.wanted_first(blocks.any((1, 2))))

    def __call__(self, q: Array, k: Array, v: Array, cache: LayerCache) -> tuple[Array, LayerCache]:
        _, tokens, kv_heads, head_size = k.shape
        block, offset = jnp.divmod(self.slots, self.visible.shape[-1])
        keys = cache[0].at[block, :, offset].set(k[0], mode="drop")
        values = cache[1].at[block, :, offset].set(v[0], mode="drop")

        def key_block(n: Array) -> softmax.KeyBlock:
            j = self.order[n]
            return keys[j], values[j], jnp.tile(self.visible[j], (q.shape[2] // kv_heads, 1))

        queries = q[0].swapaxes(0, 1).reshape(kv_heads, -1, head_size)
        out, _ = softmax.attend_by_blocks(queries, self.count, key_block)
        return out.reshape(-1, tokens, head_size).swapaxes(0, 1)[None], (keys, values)
