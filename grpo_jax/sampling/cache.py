"""Holds the paged KV cache on the devices, and attends over it.

Each shard of rows has its own pool of pages. A pass first writes its tokens' keys and values, and
then each token attends to its row's pages, up to its own position:

    keys[table[position // S], position % S] = k
    out = sum_p softmax_p(q . key(p) / sqrt(E), over p <= position) value(p)

`reads` lists the pages, so that a pass of decoding reads a group's prefix once for all its rows.
The kernel "cudnn" reads them where they lie, and "xla" gathers them.

The kernel "tpu", JAX's ragged paged attention, reads a shared page for each row. Its only mask is
causal, so rows cannot share a table. And it does not return the softmax's normaliser, without which
attention over a tail cannot be joined with attention over a prefix.

The axes are those of `reads`, and P, the pages in a pool.
"""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from grpo_jax.models import attention, sharding
from grpo_jax.models.architecture import Architecture
from grpo_jax.sampling.pages import PADDING_PAGE
from grpo_jax.sampling.reads import Inputs, Listing, Sequences, Tiling, listings, sequences

# Keys and values, each [B x P, K, S, E]. The TPU's kernel has one array, [B x P, S, 2K, E].
LayerCache = tuple[Array, ...]
Cache = tuple[LayerCache, ...]

MAX_GATHERED = 32768  # The most slots that "xla" gathers at once, unless one tile reads more.
_HIDDEN = -(2.0**41)  # A power of two, since cuDNN must subtract it from itself exactly.
_TPU_BLOCK = 32


def by_shard(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of an array whose first axis is B."""
    return sharding.place(mesh, (mesh.size,), (sharding.ROWS,))


def abstract_cache(
    arch: Architecture, mesh: Mesh, dtype: Any, pages: int, page_size: int, kernel: str
) -> Any:
    """Returns the shapes and shardings of a cache with `pages` usable pages on each shard."""
    total, heads = sharding.count(mesh, sharding.ROWS) * (pages + 1), _heads(mesh, arch.kv_heads)
    if kernel == "tpu":
        shape = (total, page_size, 2 * arch.kv_heads, arch.head_size)
        placed = sharding.place(mesh, shape, (sharding.ROWS, None, heads, None))
    else:
        shape = (total, arch.kv_heads, page_size, arch.head_size)
        placed = sharding.place(mesh, shape, (sharding.ROWS, heads, None, None))
    array = jax.ShapeDtypeStruct(shape, dtype, sharding=placed)
    return ((array,) if kernel == "tpu" else (array, array),) * arch.layers


def copy_pages(
    placed: NamedSharding, cache: Any, sources: Int[Array, "B C"], targets: Int[Array, "B C"]
) -> Any:
    """Returns the cache, or any part of it, with each source page copied onto its target."""

    def copy(pool: Array, sources: Array, targets: Array) -> Array:
        return pool.at[targets[0]].set(pool[sources[0]])

    rows = by_shard(placed.mesh).spec  # type: ignore[arg-type]
    on_each_shard = jax.shard_map(
        copy, mesh=placed.mesh, in_specs=(placed.spec, rows, rows), out_specs=placed.spec
    )
    return jax.tree.map(lambda pool: on_each_shard(pool, sources, targets), cache)


class _Tiles(NamedTuple):
    """Holds what each tile reads, cut into C pieces of N pages."""

    pages: Int[Array, "G C N"]
    counts: Int[Array, "G C"]  # The pages in use, which come first.
    mask: Array  # [G, C, Q, N x S]. For "cudnn" it is a bias to add to the scores.


_Reads = list[_Tiles] | Listing | Sequences


class PagedAttention(struct.PyTreeNode):
    """Writes a pass's keys and values into a layer's cache, and attends over it.

    Attributes:
      slots: [B, T], where each token goes, as page x S + its place in the page.
      reads: what each shard reads, which all layers of a kind share.
      window: how many positions a token sees, its own included. None is all.
    """

    slots: Int[Array, "B T"]
    reads: _Reads
    mesh: Mesh = struct.field(pytree_node=False)
    kernel: str = struct.field(pytree_node=False)
    tiling: Tiling = struct.field(pytree_node=False)
    window: int | None = struct.field(pytree_node=False)

    @classmethod
    def over(
        cls,
        inputs: Inputs,
        mesh: Mesh,
        kernel: str,
        tiling: Tiling,
        page_size: int,
        dtype: Any,
        window: int | None = None,
    ) -> "PagedAttention":
        """Returns the attention for a pass."""

        def plan(inputs: Inputs) -> tuple[Array, _Reads]:
            depth, place = jnp.divmod(inputs.positions, page_size)
            # A row may run on past its budget in a burst, and so past the end of its table.
            page = inputs.tables.at[inputs.rows, depth].get(mode="fill", fill_value=PADDING_PAGE)
            slots = jnp.where(inputs.rows >= 0, page, PADDING_PAGE) * page_size + place
            if kernel == "tpu":
                return slots, sequences(inputs, page_size)
            listed = listings(inputs, tiling, page_size, interleaved=kernel == "cudnn")
            if tiling.stride:  # It masks only the pieces in use, as it comes to them.
                return slots, listed[0]
            return slots, [masked(listing) for listing in listed]

        def masked(listing: Listing) -> _Tiles:
            mask = listing.visible(page_size, window)
            if kernel == "cudnn":
                mask = jnp.where(mask, 0, _HIDDEN).astype(dtype)
            return _Tiles(listing.pages, (listing.pages != PADDING_PAGE).sum(-1), mask)

        rows = by_shard(mesh).spec
        on_each_shard = jax.shard_map(
            jax.vmap(plan), mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
        )
        return cls(*on_each_shard(inputs), mesh, kernel, tiling, window)

    def __call__(self, q: Array, k: Array, v: Array, cache: LayerCache) -> tuple[Array, LayerCache]:
        """Returns the output [B, T, H, E] and the layer's new cache, for k, v [B, T, K, E]."""

        def local(qkv: Any, plan: Any, cache: LayerCache) -> tuple[Array, LayerCache]:
            (q, k, v), (slots, reads) = jax.tree.map(lambda x: x[0], (qkv, plan))
            cache = _write(cache, slots, k, v)
            return self._attend(q, reads, cache)[None], cache

        rows, split = by_shard(self.mesh).spec, _heads(self.mesh, k.shape[2])
        heads = sharding.place(self.mesh, k.shape, (sharding.ROWS, None, split, None)).spec
        axes = (None, split) if self.kernel == "tpu" else (split, None)
        pools = sharding.place(self.mesh, cache[0].shape, (sharding.ROWS, *axes, None)).spec
        on_each_shard = jax.shard_map(
            local,
            mesh=self.mesh,
            in_specs=(heads, rows, pools),
            out_specs=(heads, pools),
            check_vma=False,
        )
        return on_each_shard((q, k, v), (self.slots, self.reads), cache)

    def _attend(self, q: Float[Array, "T H E"], reads: _Reads, cache: LayerCache) -> Array:
        """Returns one shard's output."""
        if isinstance(reads, Sequences):
            return _ragged(q, reads, cache[0], self.window)
        if isinstance(reads, Listing):
            return _xla_by_readers(q, reads, cache, self.tiling.stride, self.window)
        if self.kernel == "cudnn":
            return _cudnn(q, reads, cache)
        return _xla(q, reads[0], cache, self.tiling.ends_early)


def _heads(mesh: Mesh, kv_heads: int) -> str | None:
    """Returns the mesh axis that splits the key-value heads, if they divide evenly."""
    return None if kv_heads % sharding.count(mesh, "tensor") else "tensor"


def _write(cache: LayerCache, slots: Int[Array, " T"], k: Array, v: Array) -> LayerCache:
    """Returns the cache with k, v [T, K, E] in `slots`.

    It scatters along the first axis of a flat view, since XLA would transpose the pool otherwise.
    """

    def put(pool: Array, index: Array, new: Array) -> Array:
        flat = pool.reshape(-1, *new.shape[index.ndim :])
        return flat.at[index].set(new.astype(pool.dtype)).reshape(pool.shape)

    if len(cache) == 1:
        return (put(cache[0], slots, jnp.stack([k, v], 2).reshape(len(k), -1, k.shape[-1])),)
    _, heads, size, _ = cache[0].shape
    index = (slots[:, None] // size * heads + jnp.arange(heads)) * size + slots[:, None] % size
    return put(cache[0], index, k), put(cache[1], index, v)


def _by_kv_head(q: Float[Array, "T H E"], tiles: int, kv_heads: int) -> Float[Array, "G K Q*H/K E"]:
    """Returns each tile's queries, with those of the heads that share a key-value head together."""
    split = q.reshape(tiles, len(q) // tiles, kv_heads, -1, q.shape[-1])
    return split.swapaxes(1, 2).reshape(tiles, kv_heads, -1, q.shape[-1])


def _by_token(out: Float[Array, "G K Q*H/K E"], tokens: int) -> Float[Array, "T H E"]:
    """Undoes `_by_kv_head`."""
    tiles, kv_heads, _, head_size = out.shape
    split = out.reshape(tiles, kv_heads, tokens // tiles, -1, head_size)
    return split.swapaxes(1, 2).reshape(tokens, -1, head_size)


def _gather(cache: LayerCache, pages: Int[Array, "G N"]) -> list[Float[Array, "G K N*S E"]]:
    """Returns the keys and the values in each tile's pages."""
    _, kv_heads, page_size, head_size = cache[0].shape
    index = pages[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
    return [
        pool.reshape(-1, page_size, head_size)
        .at[index]
        .get(mode="promise_in_bounds")
        .reshape(*index.shape[:2], -1, head_size)
        for pool in cache
    ]


def _xla(q: Float[Array, "T H E"], reads: _Tiles, cache: LayerCache, ends_early: bool) -> Array:
    """Gathers each piece's pages and attends to them, for as many tiles at once as it may."""
    tiles, pieces, pages = reads.pages.shape
    _, kv_heads, page_size, _ = cache[0].shape
    count: Any = (reads.counts > 0).any(0).sum() if ends_early and pieces > 1 else pieces

    def some_tiles(inputs: tuple[Array, _Tiles]) -> Array:
        queries, reads = inputs

        def piece(c: Array) -> attention.KeyBlock:
            k, v = _gather(cache, reads.pages[:, c])
            return k, v, jnp.repeat(reads.mask[:, c, None], q.shape[1] // kv_heads, axis=2)

        return attention.attend_by_blocks(queries, count, piece)[0]

    inputs = _by_kv_head(q, tiles, kv_heads), reads
    most = max(MAX_GATHERED // (pages * page_size), 1)
    if tiles <= most:
        return _by_token(some_tiles(inputs), len(q))
    together = max(n for n in range(1, most + 1) if tiles % n == 0)
    batches = jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), inputs)
    return _by_token(jax.lax.map(some_tiles, batches).reshape(inputs[0].shape), len(q))


def _xla_by_readers(
    q: Float[Array, "T H E"], reads: Listing, cache: LayerCache, stride: int, window: int | None
) -> Array:
    """Gathers each piece once, and attends to it from its readers alone, `stride` at a time.

    So a prefix costs arithmetic only for its group, and a tail only for its row's neighbours. Each
    result joins the tokens' earlier ones by its share of the softmax.
    """
    _, kv_heads, page_size, _ = cache[0].shape
    heads, once = q.shape[1] // kv_heads, cast(Array, 1)
    spare = (0, 0), (0, stride * heads), (0, 0)  # The last stride may end past the pass.
    queries = jnp.pad(_by_kv_head(q, 1, kv_heads)[0], spare)
    first, last = reads.first[0].min(-1), reads.last[0].max(-1)

    def add_piece(c: Array, running: tuple[Array, Array]) -> tuple[Array, Array]:
        (k,), (v,) = _gather(cache, reads.pages[:, c])
        visible = reads.piece(c).visible(page_size, window)[0]
        visible = jnp.pad(jnp.repeat(visible, heads, axis=1), spare)

        def add_readers(i: Array, running: tuple[Array, Array]) -> tuple[Array, Array]:
            start = (first[c] + i * stride) * heads
            own, mask, old, old_total = (
                jax.lax.dynamic_slice_in_dim(x, start, stride * heads, axis=1)
                for x in (queries, visible, *running)
            )
            new, new_total = attention.attend_by_blocks(own, once, lambda _: (k, v, mask))
            share = jax.nn.sigmoid(new_total - old_total)
            joined = (1 - share) * old + share * new, jnp.logaddexp(old_total, new_total)
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
            return put(running[0], joined[0]), put(running[1], joined[1])

        return jax.lax.fori_loop(0, (last[c] - first[c]) // stride + 1, add_readers, running)

    nothing = jnp.zeros(queries.shape), jnp.full((*queries.shape[:2], 1), _HIDDEN)
    out, _ = jax.lax.fori_loop(0, (last >= 0).sum(), add_piece, nothing)
    return _by_token(out[None, :, : len(q) * heads], len(q)).astype(q.dtype)


def _cudnn(q: Float[Array, "T H E"], nested: list[_Tiles], cache: LayerCache) -> Array:
    """Attends to each piece apart, and weighs the pieces by their shares of the softmax."""
    keys, values = cache
    is_whole = len(nested) == nested[0].pages.shape[1] == 1
    # Pieces mean few queries. Those of one key-value head then go together, to read it only once.
    heads = q.shape[1] if is_whole else keys.shape[1]

    def by_piece(reads: _Tiles) -> tuple[Float[Array, "C T H E"], Float[Array, "C T H 1"]]:
        tiles, pieces, _ = reads.pages.shape
        bias = reads.mask.reshape(-1, 1, *reads.mask.shape[2:])
        out, log_totals = _cudnn_paged(
            jnp.repeat(_by_kv_head(q, tiles, heads), pieces, axis=0),
            keys,
            values,
            jnp.repeat(bias, q.shape[1] // heads, axis=2),
            reads.pages.reshape(tiles * pieces, -1),
            jnp.maximum(reads.counts, 1).ravel() * keys.shape[2],
        )
        apart = jax.vmap(functools.partial(_by_token, tokens=len(q)), in_axes=1)
        shape = tiles, pieces, *out.shape[1:-1], -1
        return apart(out.reshape(shape)), apart(log_totals.reshape(shape))

    outs, log_totals = (jnp.concatenate(x) for x in zip(*map(by_piece, nested), strict=True))
    if is_whole:
        return outs[0]
    shares = jax.nn.softmax(log_totals, axis=0)
    return jnp.where(shares > 0, outs * shares, 0).sum(0).astype(q.dtype)


def _cudnn_paged(
    q: Array, keys: Array, values: Array, bias: Array, pages: Array, lengths: Array
) -> tuple[Array, Array]:
    """Returns cuDNN's paged attention for q [batch, heads, queries, E], and its log normalisers.

    This calls what JAX's `paged_attention` calls. That function refuses tables which share pages,
    since it expects their sizes to add up to the pool's.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    unused, table = jnp.zeros(0, q.dtype), pages[:, None, :, None]
    forward = functools.partial(
        cudnn._dot_product_attention_fwd,
        scale=q.shape[-1] ** -0.5,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(True, False),  # There is a bias, and it needs no gradient.
        mask_type=cudnn.MaskType.PADDING,
        layout=cudnn.AttentionLayout.BNTH.value,
        sliding_window_length=None,
        cudnn_version=cudnn.check_cudnn_version(),
        return_residual=True,
    )
    queries = jnp.full(len(q), q.shape[2], jnp.int32)
    return forward(q, keys, values, bias, queries, lengths, unused, unused, table, table)


def _ragged(q: Float[Array, "T H E"], reads: Sequences, pool: Array, window: int | None) -> Array:
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    out = ragged_paged_attention(
        q,
        pool,
        *reads,
        sm_scale=q.shape[-1] ** -0.5,
        sliding_window=window,
        # For shapes that it has not been tuned on, its own choice would fill a v5e's VMEM.
        num_kv_pages_per_block=min(_TPU_BLOCK, reads.tables.shape[1]),
        num_queries_per_block=min(_TPU_BLOCK, len(q)),
    )
    # The kernel leaves padding unwritten, and a NaN there would reach the cache.
    return jnp.where((jnp.arange(len(q)) < reads.starts[-1])[:, None, None], out, 0)
