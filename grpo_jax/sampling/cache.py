"""Holds the paged KV cache on the devices, and attends over it.

Each shard of rows has its own pool of pages. A pass first writes its tokens' keys and values, and
then each token attends to its row's pages, up to its own position:

    keys[table[position // S], position % S] = k
    out = sum_p softmax_p(q . key(p) / sqrt(E), over p <= position) value(p)

Neighbouring tokens form a tile, which reads each page that any of them lists once. A mask, made on
the device, hides the other rows' pages. So a group's prefix is read once for all its rows, at the
price of arithmetic on their tails, which decoding has to spare. For three rows:

    tables   1 2 3      the tile reads   1 2 3 4 5 6
             1 2 4 5
             1 2 4 6

A layer with a sliding window keeps and reads the same pages, and its mask hides the older slots.

The kernels are "cudnn", which reads the pages where they lie, "xla", which gathers them, and "tpu",
JAX's ragged paged attention. That one takes no mask, so it reads a shared page for each row.

Axes beside the decoder's: B shards, R rows, W pages in a row's table, P pages in a pool, S slots in
a page, G tiles, Q tokens in a tile, J pages that a tile may read.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models import attention, sharding
from grpo_jax.models.architecture import Architecture
from grpo_jax.sampling.pages import PADDING_PAGE

# Keys and values, each [B x P, K, S, E]. The TPU's kernel has one array, [B x P, S, 2K, E].
LayerCache = tuple[Array, ...]
Cache = tuple[LayerCache, ...]

MAX_GATHERED = 32768  # The most slots that "xla" gathers at once, unless one tile reads more.
_HIDDEN = -(2.0**41)  # A power of two, since cuDNN must subtract it from itself exactly.
_TPU_BLOCK = 32


class Inputs(NamedTuple):
    """Holds the tokens of one pass. Those of a row are adjacent, and rows are numbered in order."""

    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    rows: Int[Array, "B T"]  # -1 marks padding.
    tables: Int[Array, "B R W"]  # Each row's pages, and then `PADDING_PAGE`.


@dataclass(frozen=True)
class Tiling:
    """Holds the sizes from which the shapes of one pass follow.

    Attributes:
      tokens: T.
      tile: Q, which divides T.
      reads: J. The host lays the rows out so that no tile lists more pages.
      pieces: the parts into which J is cut. "cudnn" reads them side by side, to fill the GPU, and
        "xla" in a loop that ends after the last page in use. With one piece there is no loop.
    """

    tokens: int
    tile: int
    reads: int
    pieces: int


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


class _Sequences(NamedTuple):
    """Holds the rows as the TPU's kernel takes them."""

    lengths: Int[Array, " R"]
    tables: Int[Array, "R W"]
    starts: Int[Array, " R+1"]  # Each row's first token in the pass.
    rows_in_use: Int[Array, " 1"]


class PagedAttention(struct.PyTreeNode):
    """Writes a pass's keys and values into a layer's cache, and attends over it.

    Attributes:
      slots: [B, T], where each token goes, as page x S + its place in the page.
      reads: each shard's `_Tiles` or `_Sequences`, which all layers of a kind share.
      window: how many positions a token sees, its own included. None is all.
    """

    slots: Int[Array, "B T"]
    reads: _Tiles | _Sequences
    mesh: Mesh = struct.field(pytree_node=False)
    kernel: str = struct.field(pytree_node=False)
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

        def plan(inputs: Inputs) -> tuple[Array, _Tiles | _Sequences]:
            depth, place = jnp.divmod(inputs.positions, page_size)
            # A row may run on past its budget in a burst, and so past the end of its table.
            page = inputs.tables.at[inputs.rows, depth].get(mode="fill", fill_value=PADDING_PAGE)
            slots = jnp.where(inputs.rows >= 0, page, PADDING_PAGE) * page_size + place
            if kernel == "tpu":
                return slots, _sequences(inputs, page_size)
            tiles = _tiles(inputs, tiling, page_size, window, interleaved=kernel == "cudnn")
            if kernel == "cudnn":
                tiles = tiles._replace(mask=jnp.where(tiles.mask, 0, _HIDDEN).astype(dtype))
            return slots, tiles

        rows = by_shard(mesh).spec
        on_each_shard = jax.shard_map(
            jax.vmap(plan), mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
        )
        return cls(*on_each_shard(inputs), mesh, kernel, window)

    def __call__(self, q: Array, k: Array, v: Array, cache: LayerCache) -> tuple[Array, LayerCache]:
        """Returns the output [B, T, H, E] and the layer's new cache, for k, v [B, T, K, E]."""
        ragged = functools.partial(_ragged, window=self.window)  # The others have it in the mask.
        attend = {"xla": _xla, "cudnn": _cudnn, "tpu": ragged}[self.kernel]

        def local(qkv: Any, plan: Any, cache: LayerCache) -> tuple[Array, LayerCache]:
            (q, k, v), (slots, reads) = jax.tree.map(lambda x: x[0], (qkv, plan))
            cache = _write(cache, slots, k, v)
            return attend(q, reads, *cache)[None], cache  # type: ignore[operator]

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


def _tiles(
    inputs: Inputs, tiling: Tiling, page_size: int, window: int | None, interleaved: bool
) -> _Tiles:
    """Returns the pages that each tile of one shard reads, and which slots each token sees."""
    width = inputs.tables.shape[-1]
    # An interleaved piece takes every C-th page, so that all pieces have equally much to read.
    order = jnp.arange(tiling.reads)
    order = order.reshape(-1, tiling.pieces).T if interleaved else order.reshape(tiling.pieces, -1)

    def one_tile(rows: Int[Array, " Q"], positions: Int[Array, " Q"]) -> _Tiles:
        reached = (rows >= 0)[:, None] & (jnp.arange(width) <= positions[:, None] // page_size)
        tables = jnp.where(reached, inputs.tables[rows], PADDING_PAGE)
        # Down a column of the tables, a run of tokens that list the same page reads it once.
        starts_run = jnp.diff(tables, axis=0, prepend=-1) != 0
        runs = jnp.cumsum(starts_run, axis=0)
        wanted = (starts_run & (tables != PADDING_PAGE)).ravel()
        nth = jnp.where(wanted, jnp.cumsum(wanted) - 1, tiling.reads)
        found = jnp.zeros(tiling.reads, int).at[nth].set(jnp.arange(len(wanted)), mode="drop")
        token, depth = jnp.divmod(found[order], width)
        in_use = order < wanted.sum()
        listed: Bool[Array, "Q C N"] = in_use & (runs[:, depth] == runs[token, depth])
        seen = jnp.where(listed, positions[:, None, None] + 1 - depth * page_size, 0)
        distance = seen.swapaxes(0, 1)[..., None] - 1 - jnp.arange(page_size)
        mask = (distance >= 0) & (distance < window) if window else distance >= 0
        return _Tiles(tables[token, depth], in_use.sum(1), mask.reshape(*mask.shape[:2], -1))

    in_tiles = (x.reshape(-1, tiling.tile) for x in (inputs.rows, inputs.positions))
    return jax.vmap(one_tile)(*in_tiles)


def _sequences(inputs: Inputs, page_size: int) -> _Sequences:
    """Returns one shard's rows for the TPU's kernel, which needs at least one, with a token."""
    count, width = inputs.tables.shape
    owns = inputs.rows.at[0].max(0) == jnp.arange(count)[:, None]
    lengths = jnp.where(owns, inputs.positions + 1, 0).max(1)
    starts = jnp.pad(jnp.cumsum(owns.sum(1)), (1, 0))
    return _Sequences(
        jnp.minimum(lengths, width * page_size), inputs.tables, starts, owns.any(1).sum()[None]
    )


def _by_kv_head(q: Float[Array, "T H E"], tiles: int, kv_heads: int) -> Float[Array, "G K Q*H/K E"]:
    """Returns each tile's queries, with those of the heads that share a key-value head together."""
    split = q.reshape(tiles, len(q) // tiles, kv_heads, -1, q.shape[-1])
    return split.swapaxes(1, 2).reshape(tiles, kv_heads, -1, q.shape[-1])


def _by_token(out: Float[Array, "G K Q*H/K E"], like: Array) -> Float[Array, "T H E"]:
    """Undoes `_by_kv_head`."""
    tiles, kv_heads, _, head_size = out.shape
    split = out.reshape(tiles, kv_heads, len(like) // tiles, -1, head_size)
    return split.swapaxes(1, 2).reshape(like.shape).astype(like.dtype)


def _xla(q: Float[Array, "T H E"], reads: _Tiles, keys: Array, values: Array) -> Array:
    """Gathers each piece's pages and attends to them, for as many tiles at once as it may."""
    tiles, pieces, pages = reads.pages.shape
    _, kv_heads, page_size, head_size = keys.shape
    count: Any = 1 if pieces == 1 else (reads.counts > 0).any(0).sum()

    def some_tiles(inputs: tuple[Array, _Tiles]) -> Array:
        queries, reads = inputs

        def piece(c: Array) -> attention.KeyBlock:
            index = reads.pages[:, c, None] * kv_heads + jnp.arange(kv_heads)[:, None]
            k, v = (
                pool.reshape(-1, page_size, head_size)
                .at[index]
                .get(mode="promise_in_bounds")
                .reshape(*index.shape[:2], -1, head_size)
                for pool in (keys, values)
            )
            return k, v, jnp.repeat(reads.mask[:, c, None], q.shape[1] // kv_heads, axis=2)

        return attention.attend_by_blocks(queries, count, piece)[0]

    inputs = _by_kv_head(q, tiles, kv_heads), reads
    most = max(MAX_GATHERED // (pages * page_size), 1)
    if tiles <= most:
        return _by_token(some_tiles(inputs), q)
    together = max(n for n in range(1, most + 1) if tiles % n == 0)
    batches = jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), inputs)
    return _by_token(jax.lax.map(some_tiles, batches).reshape(inputs[0].shape), q)


def _cudnn(q: Float[Array, "T H E"], reads: _Tiles, keys: Array, values: Array) -> Array:
    """Attends to each piece apart, and weighs the pieces by their shares of the softmax."""
    tiles, pieces, _ = reads.pages.shape
    # Pieces mean few queries. Those of one key-value head then go together, to read it only once.
    heads = keys.shape[1] if pieces > 1 else q.shape[1]
    out, log_totals = _cudnn_paged(
        jnp.repeat(_by_kv_head(q, tiles, heads), pieces, axis=0),
        keys,
        values,
        jnp.repeat(reads.mask.reshape(-1, 1, *reads.mask.shape[2:]), q.shape[1] // heads, axis=2),
        reads.pages.reshape(tiles * pieces, -1),
        jnp.maximum(reads.counts, 1).ravel() * keys.shape[2],
    )
    if pieces > 1:
        shares = jax.nn.softmax(log_totals.reshape(tiles, pieces, heads, -1, 1), axis=1)
        out = jnp.where(shares > 0, out.reshape(tiles, pieces, *out.shape[1:]) * shares, 0).sum(1)
    return _by_token(out, q)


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


def _ragged(q: Float[Array, "T H E"], reads: _Sequences, pool: Array, window: int | None) -> Array:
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
