"""Computes attention over a prefix tree, which holds each shared prefix of a batch only once.

The tree is laid out depth first, so the descendants of token j are the tokens from j up to ends[j].
Token i sees itself and its ancestors, exactly as it would in its own sequence:

    visible[i, j] = j <= i < ends[j]
    out[i] = sum_j softmax_j(q[i] . k[j] / sqrt(E), over the visible j) v[j]

For example, the sequences "a b c" and "a b d e" become:

    tokens     a b c d e
    positions  0 1 2 2 3
    ends       5 5 3 5 5

A layer with a sliding window also hides each j with positions[i] - positions[j] >= window.

`TreeAttention` runs anywhere, and `FusedAttention` calls a GPU's or a TPU's kernel. The sampler's
cache shares `attend_by_blocks` with the first.

Axes beside the decoder's: N blocks, S tokens in a block, Q = S x H / K queries in a block.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models import sharding
from grpo_jax.models.projections import dot

_HIDDEN = -1e30  # Finite, so that a padding row that sees nothing gives no NaN.
_SPLASH_BLOCK = 512
_RESIDUAL = "attention"

_Queries = Float[Array, "B T H E"]
_Keys = Float[Array, "B T K E"]
_Mask = Bool[Array, "B 1 T T"]
_QueryBlocks = Float[Array, "N B K Q E"]
_KeyBlocks = Float[Array, "N B K S E"]
# Keys, values, and which of them each query sees.
KeyBlock = tuple[Float[Array, "*B S E"], Float[Array, "*B S E"], Bool[Array, "*#B Q S"]]


class _TreeBlocks(NamedTuple):
    """Holds the tree in blocks. The last two are None in a model that has no window."""

    ends: Int[Array, "N B S"]
    positions: Int[Array, "N B S"] | None
    window: Int[Array, ""] | None


def is_residual(primitive: Any, *_: Any, **params: Any) -> bool:
    """Returns whether remat must keep this operation's results, or run attention forward again.

    They are the output and the softmax's normaliser. cuDNN's cannot be named, since JAX makes them
    inside its own gradient rule, so its primitive is recognised.
    """
    is_named = primitive.name == "name" and params["name"] == _RESIDUAL
    return is_named or primitive.name.startswith("dot_product_attention_fwd")


def _scores(
    q: Float[Array, "*B Q E"], k: Float[Array, "*B S E"], visible: Bool[Array, "*#B Q S"]
) -> Float[Array, "*B Q S"]:
    """Returns q . k / sqrt(E) in float32, with a large negative number where a key is hidden."""
    products = dot("...qe,...se->...qs", q, k)
    return jnp.where(visible, products * q.shape[-1] ** -0.5, _HIDDEN)


def attend_by_blocks(
    q: Float[Array, "*B Q E"], count: Int[Array, ""], block: Callable[[Array], KeyBlock]
) -> tuple[Float[Array, "*B Q E"], Float[Array, "*B Q 1"]]:
    """Attends to the keys in `block(0)` ... `block(count - 1)`, with an online softmax.

    The whole score matrix is never held. Each block's scores s [Q, S] update a running maximum m,
    normaliser z and weighted sum o:

        m' = max(m, max_j s[j])
        z' = z exp(m - m') + sum_j exp(s[j] - m')
        o' = o exp(m - m') + sum_j exp(s[j] - m') v[j]

    Args:
      q: [..., Q, E], the queries.
      count: the number of blocks. It is a value and not a shape, so the work follows the used
        length without recompiling.
      block: returns a block's keys [..., S, E], values [..., S, E] and mask [..., Q, S].

    Returns:
      The output o / z, [..., Q, E], and the log of the normaliser, m + log z, [..., Q, 1].
    """

    def add_block(i: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, weighted = running
        k, v, visible = block(i)
        s = _scores(q, k, visible)
        peak = jnp.maximum(old_peak, s.max(-1, keepdims=True))
        p, decay = jnp.exp(s - peak), jnp.exp(old_peak - peak)
        added = dot("...qs,...se->...qe", p.astype(v.dtype), v)
        return peak, total * decay + p.sum(-1, keepdims=True), weighted * decay + added

    column = jnp.ones((*q.shape[:-1], 1))
    peak, total, weighted = jax.lax.fori_loop(
        0, count, add_block, (_HIDDEN * column, column, jnp.zeros(q.shape))
    )
    return (weighted / total).astype(q.dtype), peak + jnp.log(total)


class TreeAttention(struct.PyTreeNode):
    """Attends over a prefix tree one block at a time, in memory that is linear in T.

    The mask is made for each pair of blocks as it is needed. Pairs that it hides entirely are
    skipped, in the forward and the backward pass.

    Attributes:
      ends: [B, T], one past the last descendant of each token.
      block: S. Small blocks skip more pairs, but on a GPU each pair waits for the host.
      positions: [B, T], which only a `window` needs.
      window: how many positions a token sees, its own included.
    """

    ends: Int[Array, "B T"]
    block: int = struct.field(pytree_node=False, default=64)
    positions: Int[Array, "B T"] | None = None
    window: Int[Array, ""] | None = None

    def within(self, positions: Int[Array, "B T"], window: Int[Array, ""]) -> "TreeAttention":
        """Returns the attention in which a token sees only the last `window` positions."""
        return self.replace(positions=positions, window=jnp.asarray(window))

    def __call__(self, q: Array, k: Array, v: Array, cache: Any) -> tuple[Array, Any]:
        """Returns the output [B, T, H, E] for q [B, T, H, E] and k, v [B, T, K, E], and `cache`."""
        rows, length, kv_heads, head_size = k.shape
        size = min(self.block, length)
        padding = (0, 0), (0, -length % size)

        def split(x: Array) -> Array:
            x = jnp.pad(x, (*padding, (0, 0), (0, 0)))
            x = x.reshape(rows, x.shape[1] // size, size, kv_heads, -1, head_size)
            return x.transpose(1, 0, 3, 4, 2, 5).reshape(len(x[0]), rows, kv_heads, -1, head_size)

        ends, positions = jax.tree.map(
            lambda x: jnp.pad(x, padding).reshape(rows, -1, size).swapaxes(0, 1),
            (self.ends, self.positions),
        )
        out = _attention(split(q), split(k), split(v), _TreeBlocks(ends, positions, self.window))
        out = out.reshape(*out.shape[:3], -1, size, head_size).transpose(1, 0, 4, 2, 3, 5)
        return out.reshape(rows, -1, *q.shape[2:])[:, :length], cache


def _schedule(
    ends: Int[Array, "N B S"],
) -> tuple[Int[Array, " N"], Int[Array, "N N"], Int[Array, " N"]]:
    """Returns each query block's index, the key blocks that it sees, and their number."""
    index = jnp.arange(len(ends))
    reaches = ends.max((1, 2)) > index[:, None] * ends.shape[-1]
    sees = reaches & (index <= index[:, None])
    return index, jnp.argsort(~sees, stable=True), sees.sum(-1)


def _visible(
    tree: _TreeBlocks, queries: int, query_block: Array, key_block: Array
) -> Bool[Array, "..."]:
    """Returns the mask [B, 1, Q, S] between one block of queries and one of keys."""
    size = tree.ends.shape[-1]
    places = jnp.arange(queries) % size
    i = (query_block * size + places)[:, None]
    j = key_block * size + jnp.arange(size)
    visible = (j <= i) & (i < tree.ends[key_block][:, None, None, :])
    if tree.positions is None or tree.window is None:
        return visible
    own, others = tree.positions[query_block][:, places], tree.positions[key_block]
    return visible & (own[:, None, :, None] - others[:, None, None, :] < tree.window)


@jax.custom_vjp
def _attention(q: _QueryBlocks, k: _KeyBlocks, v: _KeyBlocks, tree: _TreeBlocks) -> _QueryBlocks:
    return _forward(q, k, v, tree)[0]


def _forward(
    q: _QueryBlocks, k: _KeyBlocks, v: _KeyBlocks, tree: _TreeBlocks
) -> tuple[_QueryBlocks, tuple[Any, ...]]:
    def one_block(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        queries, index, order, count = inputs
        visible = functools.partial(_visible, tree, q.shape[-2], index)
        return attend_by_blocks(
            queries, count, lambda n: (k[order[n]], v[order[n]], visible(order[n]))
        )

    results = jax.lax.map(one_block, (q, *_schedule(tree.ends)))
    out, log_total = (checkpoint_name(result, _RESIDUAL) for result in results)
    return out, (q, k, v, tree, out, log_total)


def _backward(
    saved: tuple[Any, ...], d_out: _QueryBlocks
) -> tuple[_QueryBlocks, _KeyBlocks, _KeyBlocks, None]:
    """Returns dQ, dK and dV, computing the probabilities P again from the saved normaliser.

    dV = P^T dO
    dS = P * (dO V^T - sum_e(dO * O)) / sqrt(E)
    dQ = dS K
    dK = dS^T Q
    """
    q, k, v, tree, out, log_total = saved

    def one_block(d_kv: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[Any, Array]:
        queries, d_o, offset, log_sum, index, order, count = inputs
        queries_t, d_o_t = queries.mT, d_o.mT  # Once here, rather than the scores each time.

        def add_keys(n: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = sums
            j = order[n]
            visible = _visible(tree, q.shape[-2], index, j)
            p = jnp.exp(_scores(queries, k[j], visible) - log_sum)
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
        one_block, (zeros, zeros), (q, d_out, offsets, log_total, *_schedule(tree.ends))
    )
    return d_q.astype(q.dtype), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


_attention.defvjp(_forward, _backward)


class FusedAttention(struct.PyTreeNode):
    """Attends over a prefix tree in one kernel: cuDNN's on a GPU, and Splash on a TPU.

    Both kernels take the whole mask, so unlike `TreeAttention` this needs memory for T x T flags.
    So the learner uses it only up to 16,384 tokens, and on a GPU only in bfloat16. The sampler
    never uses it.
    """

    mask: _Mask
    mesh: Mesh = struct.field(pytree_node=False)
    platform: str = struct.field(pytree_node=False)

    @classmethod
    def over(cls, ends: Int[Array, "B T"], mesh: Mesh, platform: str) -> "FusedAttention":
        """Returns the attention over the tree that `ends` describes."""
        j = jnp.arange(ends.shape[1])
        i = j[:, None]
        # A padding token sees itself, since an empty row would be NaN.
        return cls(((j <= i) & (i < ends[:, None, None, :])) | (i == j), mesh, platform)

    def within(self, positions: Int[Array, "B T"], window: Int[Array, ""]) -> "FusedAttention":
        """Returns the attention in which a token sees only the last `window` positions."""
        distances = positions[:, None, :, None] - positions[:, None, None, :]
        return self.replace(mask=self.mask & (distances < window))

    def __call__(self, q: _Queries, k: _Keys, v: _Keys, cache: Any) -> tuple[_Queries, Any]:
        """Returns the output and `cache`. Each device computes its own rows and heads."""
        heads = sharding.place(self.mesh, k.shape, (sharding.ROWS, None, "tensor", None)).spec
        rows = sharding.place(self.mesh, self.mask.shape, (sharding.ROWS, None, None, None)).spec
        on_each_device = jax.shard_map(
            _cudnn if self.platform == "gpu" else self._splash,
            mesh=self.mesh,
            in_specs=(heads, heads, heads, rows),
            out_specs=heads,
            check_vma=False,
        )
        return on_each_device(q, k, v, self.mask), cache

    def _splash(self, q: _Queries, k: _Keys, v: _Keys, mask: _Mask) -> _Queries:
        """Runs the Splash kernel. Off a TPU it is interpreted, which serves only to test it."""
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        size = math.gcd(q.shape[1], _SPLASH_BLOCK)
        names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
        blocks = splash.BlockSizes(**{f"block_{name}": size for name in names})  # type: ignore[arg-type]

        def one_row(q: Array, k: Array, v: Array, mask: Array) -> Array:
            kernel = splash.make_splash_mha_single_device(
                mask,
                block_sizes=blocks,
                residual_checkpoint_name=_RESIDUAL,
                interpret=self.platform != "tpu",
            )
            # This flag only names a profiler scope, but under jit it is traced and cannot be read.
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
            by_head = (x.swapaxes(0, 1) for x in (q * q.shape[-1] ** -0.5, k, v))
            return kernel(*by_head).swapaxes(0, 1)  # type: ignore[union-attr]

        return jnp.stack([one_row(*row) for row in zip(q, k, v, mask, strict=True)])


def _cudnn(q: _Queries, k: _Keys, v: _Keys, mask: _Mask) -> _Queries:
    # The mask is within the causal one; saying so lets the kernel skip half of the blocks.
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")
