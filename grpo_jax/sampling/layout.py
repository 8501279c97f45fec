"""Lists the shapes that the sampler compiles, and lays rows out as arrays of those shapes.

The axes are those of `reads` and `steps`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grpo_jax.sampling.pages import common_length
from grpo_jax.sampling.reads import Inputs, Tiling
from grpo_jax.sampling.scheduler import Row
from grpo_jax.sampling.steps import Draws

_PREFILL_TILE = 128
_CPU_STRIDE, _ACCELERATOR_STRIDE = 4, 32
_MAX_SCORES = 2**18  # The most tokens x slots that a GPU's "xla" scores at once in decoding.
_MIN_ACCELERATOR_BLOCK = 1024  # Each turn of a loop waits for the host there.
_CUDNN_TILE, _CUDNN_WIDE_TILE = 8, 64
_CUDNN_QUERIES = 32  # With 4 heads to a key-value head, these tokens fill one block of queries.
_CUDNN_PIECES = 32  # Over all tiles. With 8 key-value heads, that is two for each core of an H100.
_CUDNN_BLOCK = 128  # The slots in each of cuDNN's pieces are a multiple of this.


@dataclass(frozen=True)
class Sizes:
    """Holds the sizes, for one shard, from which every shape that the sampler compiles follows.

    Attributes:
      cache_slots: the tokens that the cache holds.
      context: the most tokens in a sequence.
      max_batch: R, the most requests that are decoded together.
      prefill_tokens: the most tokens in one pass of prefill.
      page_size: S.
      draft_tokens: the most tokens drafted for a row in one pass. 0 drafts none.
      kernel: the attention's kernel, "xla", "cudnn" or "tpu".
      block: the slots that the "xla" kernel reads in one turn of its loop.
    """

    cache_slots: int
    context: int
    max_batch: int = 32
    prefill_tokens: int = 128
    page_size: int = 16
    draft_tokens: int = 7
    kernel: str = "xla"
    block: int = 128

    @property
    def pages(self) -> int:
        """Returns the number of pages that hold tokens."""
        return math.ceil(self.cache_slots / self.page_size)

    @property
    def longest(self) -> int:
        """Returns the most tokens in a sequence, which also has to fit in the cache."""
        return min(self.context, self.cache_slots)

    @property
    def width(self) -> int:
        """Returns W, the pages in a row's table."""
        return math.ceil(self.longest / self.page_size)

    def decode_tilings(self, platform: str) -> list[Tiling]:
        """Returns the shapes of decoding, smallest first.

        A CPU pays for each token of padding and compiles fast, so it has many. An accelerator has
        three sizes. On a GPU, "xla" has three lengths for each, since a loop that ends early
        would wait for the host.
        """
        rows, is_fixed = self.max_batch, self.kernel == "xla" and platform == "gpu"
        if platform == "cpu":
            most = 2 * rows if self.draft_tokens else rows
            counts = {2, 4, *(_round_up(most * i / 8, 8) for i in (1, 2, 3, 4, 6, 8))}
            counts = {min(count, _round_up(most, min(most, 8))) for count in counts}
        else:
            limit = 128 if is_fixed else 256  # There, each token pays for every row's pages.
            most = max(rows, min(4 * rows, limit)) if self.draft_tokens else rows
            counts = {_round_up(count, 8) for count in (rows / 4, rows, most)}
        tilings = []
        for count in sorted(counts):
            reads = min(min(count, rows) * self.width, self.pages)
            if self.kernel == "cudnn":
                tilings.append(self._nested_tiling(count))
            elif is_fixed:
                lengths = sorted({math.ceil(reads / part) for part in (16, 4, 1)})
                tilings += [self._fixed_tiling(count, length) for length in lengths]
            else:
                stride = _CPU_STRIDE if platform == "cpu" else _ACCELERATOR_STRIDE
                tiling = self._tiling(platform, count, count, reads, 1)
                tilings.append(replace(tiling, stride=stride if count > 2 * stride else 0))
        return tilings

    def prefill_tilings(self, platform: str) -> list[Tiling]:
        """Returns the shapes of prefill, smallest first. A CPU also uses those of decoding."""
        most, reads = self.prefill_tokens, min(2 * self.width, self.pages)
        if self.kernel == "tpu":  # It has no tiles to fill, and takes no padding between rows.
            reads = _PREFILL_TILE * self.width
        counts = [most] if platform == "cpu" else sorted({max(most // 4, 1), most})
        own = [self._tiling(platform, n, math.gcd(n, _PREFILL_TILE), reads, 1) for n in counts]
        shared = self.decode_tilings(platform) if platform == "cpu" else []
        return [tiling for tiling in shared if tiling.tokens < most] + own

    def _fixed_tiling(self, tokens: int, reads: int) -> Tiling:
        """Returns a single tile, whose loop has a fixed length and pieces that bound its memory."""
        pieces = min(math.ceil(tokens * reads * self.page_size / _MAX_SCORES), reads)
        return Tiling(tokens, tokens, _round_up(reads, pieces), pieces, ends_early=False)

    def _nested_tiling(self, tokens: int) -> Tiling:
        """Returns cuDNN's tiles: narrow ones for tails, wide ones for groups, and the whole pass.

        Each token of a tile pays arithmetic for all its pages, so a single tile suits only a small
        pass. A wider tile lists at most one row's pages for each border between the tiles in it.
        """
        narrow = tokens if tokens <= _CUDNN_QUERIES else math.gcd(tokens, _CUDNN_TILE)
        wide = max(n for n in range(narrow, _CUDNN_WIDE_TILE + 1, narrow) if tokens % n == 0)
        wider = None
        for tile, inner in itertools.pairwise(sorted({narrow, wide, tokens}, reverse=True)):
            reads = (tile // inner - 1) * self.width
            pieces = max(_CUDNN_PIECES * _CUDNN_QUERIES // (2 * tokens), 2)
            wider = replace(self._tiling("gpu", tokens, tile, reads, pieces), wider=wider)
        reads = min(narrow * self.width, self.pages)
        pieces = max(_CUDNN_PIECES * narrow // tokens, 2)
        return replace(self._tiling("gpu", tokens, narrow, reads, pieces), wider=wider)

    def _tiling(self, platform: str, tokens: int, tile: int, reads: int, pieces: int) -> Tiling:
        """Returns a tiling with `reads` rounded up to whole pieces. Only cuDNN takes `pieces`."""
        if self.kernel == "cudnn":
            granule = pieces * math.ceil(_CUDNN_BLOCK / self.page_size)
            return Tiling(tokens, tile, _round_up(reads, granule), pieces)
        block = self.block if platform == "cpu" else max(self.block, _MIN_ACCELERATOR_BLOCK)
        granule = min(math.ceil(block / self.page_size), reads)
        return Tiling(tokens, tile, _round_up(reads, granule), math.ceil(reads / granule))


class Run(NamedTuple):
    """Holds the tokens that one row puts in a pass."""

    row: Row
    position: int  # The first token's.
    tokens: list[int]
    offset: int = 0  # The first token's index in the pass.


def place(runs: Sequence[Run], tiling: Tiling, sizes: Sizes) -> list[Run]:
    """Returns as much of `runs` as fits in a pass, with their offsets. The last may be cut short.

    A run starts a new tile if its pages would be more than the present one may read.
    """
    placed: list[Run] = []
    offset = reads = 0
    for run in runs[: sizes.max_batch]:
        pages = run.row.pages
        if offset % tiling.tile:
            last = placed[-1]
            reached = math.ceil((last.position + len(last.tokens)) / sizes.page_size)
            reads += len(pages) - min(common_length(last.row.pages, pages), reached)
            if reads > tiling.reads:
                offset = _round_up(offset, tiling.tile)
        if offset == tiling.tokens:
            break
        tokens = run.tokens[: tiling.tokens - offset]
        if offset % tiling.tile == 0 or offset % tiling.tile + len(tokens) > tiling.tile:
            reads = len(pages)  # It is the first in the tile that it ends in.
        placed.append(Run(run.row, run.position, tokens, offset))
        offset += len(tokens)
    return placed


def fits(runs: Sequence[Run], placed: Sequence[Run], tiling: Tiling) -> bool:
    """Returns whether all of `runs` were placed, and no row has more pages than a tile may read."""
    whole = sum(len(run.tokens) for run in runs) == sum(len(run.tokens) for run in placed)
    return whole and all(len(run.row.pages) <= tiling.reads for run in runs)


def inputs(shards: Sequence[Sequence[Run]], tiling: Tiling, sizes: Sizes) -> Inputs:
    """Returns the inputs of a pass, from each shard's placed runs."""
    tokens, positions, rows = np.zeros((3, len(shards), tiling.tokens), np.int32)
    tables = np.zeros((len(shards), sizes.max_batch, sizes.width), np.int32)
    rows -= 1
    for b, runs in enumerate(shards):
        for r, run in enumerate(runs):
            span = b, slice(run.offset, run.offset + len(run.tokens))
            tokens[span], rows[span] = run.tokens, r
            positions[span] = range(run.position, run.position + len(run.tokens))
            tables[b, r, : len(run.row.pages)] = run.row.pages
    return Inputs(tokens, positions, rows, tables)  # type: ignore[arg-type]


def draws(shards: Sequence[Sequence[Run]], tiling: Tiling, sizes: Sizes) -> Draws:
    """Returns a draw for each member of each run's row after each of its tokens, in that order."""
    count = sizes.max_batch * (1 + sizes.draft_tokens)
    source, position, forced = np.zeros((3, len(shards), count), np.int32)
    key = np.zeros((len(shards), count, 2), np.uint32)
    temperature = np.ones((len(shards), tiling.tokens), np.float32)
    follow = np.zeros((len(shards), tiling.tokens), np.int32)
    forced -= 1
    for b, runs in enumerate(shards):
        sources: list[int] = []
        positions: list[int] = []
        keys: list[tuple[int, int]] = []
        for run in runs:
            length, members = len(run.tokens), run.row.members
            temperature[b, run.offset : run.offset + length] = members[0].temperature
            follow[b, run.offset] = len(sources)
            for member in members:
                if coming := member.forced[len(member.ids) :][:length]:
                    forced[b, len(sources) : len(sources) + len(coming)] = coming
                sources += range(run.offset, run.offset + length)
                positions += range(run.position, run.position + length)
                keys += [divmod(member.seed % 2**64, 2**32)] * length
        used = b, slice(len(sources))
        source[used], position[used], key[used] = sources, positions, np.reshape(keys, (-1, 2))
    arrays: Any = source, position, key, forced, temperature, follow
    return Draws(*arrays)


def _round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
