"""Lists, on the device, the pages that one pass reads, and which slots each token sees.

Neighbouring tokens form a tile, which lists each page of theirs once. A mask hides the other rows'
pages. For three rows:

    tables   1 2 3      the tile reads   1 2 3 4 5 6
             1 2 4 5
             1 2 4 6

In decoding, rows that share pages are neighbours, and a pass reads each page once. Either the whole
pass is one tile, or tiles nest, and a page goes to the narrowest that holds all of its readers.

A layer with a sliding window keeps and reads the same pages, and its mask hides the older slots.

Axes beside the decoder's: B shards, R rows, W pages in a row's table, S slots in a page, G tiles,
Q tokens in a tile, J pages that a tile may read, which are C pieces of N pages.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from grpo_jax.sampling.pages import PADDING_PAGE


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
      pieces: C. "cudnn" reads them side by side, to fill the GPU, and "xla" in a loop.
      ends_early: whether that loop ends after the last page in use, or has a fixed length.
      stride: if not 0, "xla" multiplies each piece only with the tokens that read it, this many at
        a time. It needs a single tile.
      wider: for "cudnn", the tiling that takes the pages which several of these tiles list.
    """

    tokens: int
    tile: int
    reads: int
    pieces: int
    ends_early: bool = True
    stride: int = 0
    wider: "Tiling | None" = None

    @property
    def nested(self) -> list["Tiling"]:
        """Returns this tiling and all wider ones, narrowest first."""
        return [self, *(self.wider.nested if self.wider else [])]


class Listing(NamedTuple):
    """Holds the pages that each tile reads, and the span of its tokens that reads each page."""

    pages: Int[Array, "G C N"]  # Those in use come first, and then `PADDING_PAGE`.
    starts: Int[Array, "G C N"]  # The position of the page's first slot.
    first: Int[Array, "G C N"]  # The first reader's index in the tile, or Q if there is none.
    last: Int[Array, "G C N"]  # The last reader's, or -1.
    positions: Int[Array, "G Q"]

    def piece(self, c: Array) -> "Listing":
        """Returns the listing of each tile's piece `c` alone."""
        return Listing(*(x[:, c, None] for x in self[:-1]), self.positions)  # type: ignore[call-arg]

    def visible(self, page_size: int, window: int | None) -> Bool[Array, "G C Q N*S"]:
        """Returns which slots each token sees: those of its own pages, up to its position."""
        starts, first, last = (x[:, :, None] for x in (self.starts, self.first, self.last))
        token = jnp.arange(self.positions.shape[1])[:, None]
        is_reader = (first <= token) & (token <= last)
        to_start = jnp.where(is_reader, self.positions[:, None, :, None] - starts, -1)
        distance = to_start[..., None] - jnp.arange(page_size)
        mask = (distance >= 0) & (distance < window) if window else distance >= 0
        return mask.reshape(*mask.shape[:3], -1)


class Sequences(NamedTuple):
    """Holds the rows as the TPU's kernel takes them."""

    lengths: Int[Array, " R"]
    tables: Int[Array, "R W"]
    starts: Int[Array, " R+1"]  # Each row's first token in the pass.
    rows_in_use: Int[Array, " 1"]


def listings(inputs: Inputs, tiling: Tiling, page_size: int, interleaved: bool) -> list[Listing]:
    """Returns what one shard's tiles read, for each of `tiling.nested`.

    An interleaved piece takes every C-th page, so that all pieces have equally much to read.
    Otherwise pages come in the order of their first readers, so few tokens read any one piece.
    """
    depths = jnp.arange(inputs.tables.shape[-1])
    reached = (inputs.rows >= 0)[:, None] & (depths <= inputs.positions[:, None] // page_size)
    tables = jnp.where(reached, inputs.tables[inputs.rows], PADDING_PAGE)
    found = []
    for level in tiling.nested:
        own = tables
        if level.wider:
            first, last = _runs(tables)
            inside = first // level.tile == last // level.tile
            own, tables = (jnp.where(x, tables, PADDING_PAGE) for x in (inside, ~inside))
        found.append(_listing(own, inputs.positions, level, page_size, interleaved))
    return found


def sequences(inputs: Inputs, page_size: int) -> Sequences:
    """Returns one shard's rows for the TPU's kernel, which needs at least one, with a token."""
    count, width = inputs.tables.shape
    owns = inputs.rows.at[0].max(0) == jnp.arange(count)[:, None]
    lengths = jnp.where(owns, inputs.positions + 1, 0).max(1)
    starts = jnp.pad(jnp.cumsum(owns.sum(1)), (1, 0))
    return Sequences(
        jnp.minimum(lengths, width * page_size), inputs.tables, starts, owns.any(1).sum()[None]
    )


def _runs(tables: Int[Array, "Q W"]) -> tuple[Int[Array, "Q W"], Int[Array, "Q W"]]:
    """Returns the first and the last token of each entry's run of equal pages down a column."""
    token = jnp.arange(len(tables))[:, None]
    begins = jnp.diff(tables, axis=0, prepend=-1) != 0
    ends = jnp.diff(tables, axis=0, append=-1) != 0
    return (
        jax.lax.cummax(jnp.where(begins, token, 0), axis=0),
        jax.lax.cummin(jnp.where(ends, token, len(tables)), axis=0, reverse=True),
    )


def _listing(
    tables: Int[Array, "T W"], positions: Array, tiling: Tiling, page_size: int, interleaved: bool
) -> Listing:
    """Returns each tile's listing, in which a run of tokens with the same page reads it once."""
    width = tables.shape[1]
    order = jnp.arange(tiling.reads)
    order = order.reshape(-1, tiling.pieces).T if interleaved else order.reshape(tiling.pieces, -1)

    def one_tile(tables: Int[Array, "Q W"], positions: Int[Array, " Q"]) -> Listing:
        wanted = ((jnp.diff(tables, axis=0, prepend=-1) != 0) & (tables != PADDING_PAGE)).ravel()
        nth = jnp.where(wanted, jnp.cumsum(wanted) - 1, tiling.reads)
        found = jnp.full(tiling.reads, -1).at[nth].set(jnp.arange(len(wanted)), mode="drop")[order]
        token, depth = jnp.divmod(found, width)
        return Listing(
            jnp.where(found >= 0, tables[token, depth], PADDING_PAGE),
            depth * page_size,
            jnp.where(found >= 0, token, tiling.tile),
            jnp.where(found >= 0, _runs(tables)[1][token, depth], -1),
            positions,
        )

    tiles = tables.reshape(-1, tiling.tile, width), positions.reshape(-1, tiling.tile)
    return jax.vmap(one_tile)(*tiles)
