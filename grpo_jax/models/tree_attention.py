"""Attention over a prefix tree laid out depth first.

Token i sees token j when `j <= i < ends[j]`: j is i or an ancestor of it. The mask is made one
block at a time, and blocks that it empties are skipped, forward and backward.

Axes beside the decoder's: N blocks, S tokens in a block, Q = S x (query heads for each K).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models import softmax

Queries = Float[Array, "N B K Q E"]
Keys = Float[Array, "N B K S E"]
Ends = Int[Array, "N B S"]


class TreeAttention(struct.PyTreeNode):
    ends: Int[Array, "B T"]  # One past the last descendant of each token.
    block: int = struct.field(pytree_node=False, default=64)

    def __call__(self, q: Array, k: Array, v: Array, cache: Any) -> tuple[Array, Any]:
        rows, length, kv_heads, head_size = k.shape
        size = min(self.block, length)

        def split(x: Array) -> Array:
            x = x.reshape(rows, length // size, size, kv_heads, -1, head_size)
            return x.transpose(1, 0, 3, 4, 2, 5).reshape(len(x[0]), rows, kv_heads, -1, head_size)

        ends = self.ends.reshape(rows, -1, size).swapaxes(0, 1)
        out = _attention(split(q), split(k), split(v), ends)
        out = out.reshape(*out.shape[:3], -1, size, head_size).transpose(1, 0, 4, 2, 3, 5)
        return out.reshape(q.shape), cache


def _schedule(ends: Ends) -> tuple[Int[Array, " N"], Int[Array, "N N"], Int[Array, " N"]]:
    """For each block of queries: its index, the blocks of keys that it sees, and their number."""
    index = jnp.arange(len(ends))
    reaches = ends.max((1, 2)) > index[:, None] * ends.shape[-1]
    return index, *softmax.wanted_first(reaches & (index <= index[:, None]))


def _visible(ends: Ends, queries: int, query_block: Array, key_block: Array) -> Bool[Array, "..."]:
    size = ends.shape[-1]
    i = (query_block * size + jnp.arange(queries) % size)[:, None]
    j = key_block * size + jnp.arange(size)
    return (j <= i) & (i < ends[key_block][:, None, None, :])


@jax.custom_vjp
def _attention(q: Queries, k: Keys, v: Keys, ends: Ends) -> Queries:
    return _forward(q, k, v, ends)[0]


def _forward(q: Queries, k: Keys, v: Keys, ends: Ends) -> tuple[Queries, tuple[Array, ...]]:
    def one_block(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        queries, index, order, count = inputs
        visible = functools.partial(_visible, ends, q.shape[-2], index)
        return softmax.attend_by_blocks(
            queries, count, lambda n: (k[order[n]], v[order[n]], visible(order[n]))
        )

    results = jax.lax.map(one_block, (q, *_schedule(ends)))
    out, log_total = (checkpoint_name(result, "attention") for result in results)
    return out, (q, k, v, ends, out, log_total)


def _backward(saved: tuple[Array, ...], d_out: Queries) -> tuple[Queries, Keys, Keys, None]:
    """With P = softmax(S): dV = P' dO and dS = P (dO V' - sum(dO O)), P being computed again."""
    q, k, v, ends, out, log_total = saved
    dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def one_block(d_kv: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[Any, Array]:
        queries, d_o, offset, log_sum, index, order, count = inputs
        queries_t, d_o_t = queries.mT, d_o.mT  # Once here, rather than the scores each time.

        def add_keys(n: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = sums
            j = order[n]
            visible = _visible(ends, q.shape[-2], index, j)
            p = jnp.exp(softmax.scores(queries, k[j], visible) - log_sum)
            d_s = p * (dot("bkqe,bkse->bkqs", d_o, v[j]) - offset) * q.shape[-1] ** -0.5
            p, d_s = p.astype(q.dtype), d_s.astype(q.dtype)
            d_k_j = d_k[j] + dot("bkeq,bkqs->bkes", queries_t, d_s)
            d_v_j = d_v[j] + dot("bkeq,bkqs->bkes", d_o_t, p)
            return (
                d_q + dot("bkqs,bkse->bkqe", d_s, k[j]),
                jax.lax.dynamic_update_index_in_dim(d_k, d_k_j, j, 0),
                jax.lax.dynamic_update_index_in_dim(d_v, d_v_j, j, 0),
            )

        d_q, d_k, d_v = jax.lax.fori_loop(0, count, add_keys, (jnp.zeros(queries.shape), *d_kv))
        return (d_k, d_v), d_q

    offsets = dot("nbkqe,nbkqe->nbkq", d_out, out)[..., None]
    zeros = jnp.zeros(k.mT.shape)
    (d_k, d_v), d_q = jax.lax.scan(
        one_block, (zeros, zeros), (q, d_out, offsets, log_total, *_schedule(ends))
    )
    return d_q.astype(q.dtype), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


_attention.defvjp(_forward, _backward)
