"""Attention over a prefix tree laid out depth first.

Token i sees token j when `j <= i < ends[j]`: j is i or an ancestor of it. The mask is made one
block at a time, and blocks that it empties are skipped, forward and backward.

Axes beside the decoder's: N blocks, S tokens in a block, Q = S x (query heads for each K).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models import sharding

# MERGED: Attention one block of keys at a time, so that no whole score matrix is ever held.

# Keys, values, and which of them each query sees.
KeyBlock = tuple[Float[Array, "*B S E"], Float[Array, "*B S E"], Bool[Array, "*#B Q S"]]

_HIDDEN = -1e30  # Finite, so that a padding row that sees nothing gives no NaN.


def scores(
    q: Float[Array, "*B Q E"], k: Float[Array, "*B S E"], visible: Bool[Array, "*#B Q S"]
) -> Float[Array, "*B Q S"]:
    products = jnp.einsum("...qe,...se->...qs", q, k, preferred_element_type=jnp.float32)
    return jnp.where(visible, products * q.shape[-1] ** -0.5, _HIDDEN)


def wanted_first(wanted: Bool[Array, "*B N"]) -> tuple[Int[Array, "*B N"], Int[Array, "*B"]]:
    """All the indices, with the wanted ones in front, and how many those are."""
    count, before = wanted.sum(-1), jnp.cumsum(wanted, -1) - wanted
    index = jnp.broadcast_to(jnp.arange(wanted.shape[-1]), wanted.shape)
    place = jnp.where(wanted, before, count[..., None] + index - before)  # Faster than a sort.
    return jnp.put_along_axis(index, place, index, axis=-1, inplace=False), count


def attend_by_blocks(
    q: Float[Array, "*B Q E"], count: Int[Array, ""], block: Callable[[Array], KeyBlock]
) -> tuple[Float[Array, "*B Q E"], Float[Array, "*B Q 1"]]:
    """Attends to `block(0)` ... `block(count - 1)`. Also returns the log of the normaliser.

    `count` is a value, not a shape: the work follows the used length without recompiling.
    """

    def add_block(i: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, weighted = running
        k, v, visible = block(i)
        s = scores(q, k, visible)
        peak = jnp.maximum(old_peak, s.max(-1, keepdims=True))
        p, decay = jnp.exp(s - peak), jnp.exp(old_peak - peak)
        added = jnp.matmul(p.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return peak, total * decay + p.sum(-1, keepdims=True), weighted * decay + added

    column = jnp.ones((*q.shape[:-1], 1))
    peak, total, weighted = jax.lax.fori_loop(
        0, count, add_block, (_HIDDEN * column, column, jnp.zeros(q.shape))
    )
    return (weighted / total).astype(q.dtype), peak + jnp.log(total)


# MERGED: Attention over a prefix tree laid out depth first.
#
# Token i sees token j when `j <= i < ends[j]`: j is i or an ancestor of it. The mask is made one
# block at a time, and blocks that it empties are skipped, forward and backward.
#
# Axes beside the decoder's: N blocks, S tokens in a block, Q = S x (query heads for each K).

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
    return index, *wanted_first(reaches & (index <= index[:, None]))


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
        return attend_by_blocks(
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
            p = jnp.exp(scores(queries, k[j], visible) - log_sum)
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


# MERGED: Attention over a prefix tree in one kernel: cuDNN's on a GPU, and Splash on a TPU.
#
# Both kernels take the mask whole, so unlike `TreeAttention` this needs memory for T x T flags.

_SPLASH_BLOCK = 512

Mask = Bool[Array, "B 1 T T"]
QueriesFusedAttention = Float[Array, "B T H E"]
KeysFusedAttention = Float[Array, "B T K E"]


class FusedAttention(struct.PyTreeNode):
    mask: Mask
    mesh: Mesh = struct.field(pytree_node=False)
    platform: str = struct.field(pytree_node=False)

    @classmethod
    def over(cls, ends: Int[Array, "B T"], mesh: Mesh, platform: str) -> "FusedAttention":
        j = jnp.arange(ends.shape[1])
        i = j[:, None]
        # A padding token sees itself, since an empty row would be NaN.
        return cls(((j <= i) & (i < ends[:, None, None, :])) | (i == j), mesh, platform)

    def __call__(
        self, q: QueriesFusedAttention, k: KeysFusedAttention, v: KeysFusedAttention, cache: Any
    ) -> tuple[QueriesFusedAttention, Any]:
        heads = sharding.place(self.mesh, k.shape, (sharding.ROWS, None, "tensor", None)).spec
        rows = sharding.place(self.mesh, self.mask.shape, (sharding.ROWS, None, None, None)).spec
        on_each_device = jax.shard_map(
            _cudnn if self.platform == "gpu" else self._splash,
            mesh=self.mesh,
            in_specs=(heads, heads, heads, rows),
            out_specs=heads,
            check_vma=False,
        )
        return checkpoint_name(on_each_device(q, k, v, self.mask), "attention"), cache

    def _splash(
        self, q: QueriesFusedAttention, k: KeysFusedAttention, v: KeysFusedAttention, mask: Mask
    ) -> QueriesFusedAttention:
        """Anywhere but on a TPU the kernel is interpreted, which serves only to test it."""
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        size = math.gcd(q.shape[1], _SPLASH_BLOCK)
        names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
        blocks = splash.BlockSizes(**{f"block_{name}": size for name in names})  # type: ignore[arg-type]

        def one_row(q: Array, k: Array, v: Array, mask: Array) -> Array:
            kernel = splash.make_splash_mha_single_device(
                mask, block_sizes=blocks, interpret=self.platform != "tpu"
            )
            # This flag only names a profiler scope, but under jit it is traced and cannot be read.
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
            by_head = (x.swapaxes(0, 1) for x in (q * q.shape[-1] ** -0.5, k, v))
            return kernel(*by_head).swapaxes(0, 1)  # type: ignore[union-attr]

        return jnp.stack([one_row(*row) for row in zip(q, k, v, mask, strict=True)])


def _cudnn(
    q: QueriesFusedAttention, k: KeysFusedAttention, v: KeysFusedAttention, mask: Mask
) -> QueriesFusedAttention:
    # The mask is within the causal one; saying so lets the kernel skip half of the blocks.
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")
