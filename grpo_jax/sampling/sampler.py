"""Advances a set of requests together, pass by pass.

Each call of `Sampler.advance` does three things:

  1. It admits the waiting requests that fit.
  2. It prefills the prompt tokens that the cache lacks, each distinct one once.
  3. It decodes, until half of the requests have finished or 32 steps have gone by.

A pass of decoding runs each row's last token and, where that is likely to pay, a draft of what
follows. With no drafts, an accelerator gets a burst of passes, each of which feeds the next without
waiting for the host. Either way, a request keeps its draws for as long as the row's next input is
the token that it drew.
"""

import collections
import ctypes
import functools
import platform as host
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from grpo_jax.models import sharding
from grpo_jax.models.activations import ActivationStore, Outputs
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.models.weights import for_sampling
from grpo_jax.sampling import layout, steps
from grpo_jax.sampling.cache import abstract_cache, by_shard, copy_pages
from grpo_jax.sampling.drafts import Drafter, Guess
from grpo_jax.sampling.layout import Run, Sizes
from grpo_jax.sampling.pages import PagePool
from grpo_jax.sampling.reads import Tiling
from grpo_jax.sampling.scheduler import Row, SamplingRequest, Shard, admit

_MAX_STEPS = 32  # The most steps of decoding before waiting requests get their turn.
_BURST = 16
_COPIES = 8  # The pages that one call copies.
# About how many tokens' arithmetic takes as long as reading the weights once.
_CPU_OVERHEAD, _ACCELERATOR_OVERHEAD = 12, 150
_BURST_GAIN = 1.3  # About how much faster a pass goes when it need not wait for the host.

_copy_pages = jax.jit(copy_pages, static_argnums=0, donate_argnums=1)


class Sampler:
    """Owns a cache and a copy of the trainable weights, and samples with them.

    Attributes:
      work: running totals of seconds and tokens, by metric name.
      cache_shapes: the cache's shapes and shardings. It is allocated on first use.
      platform: the kind of device that shapes and programs are chosen for. It is the mesh's own
        unless one is given, as it is to test an accelerator's path on a CPU.
      activations: if given, it is handed the projections of each token that is computed.
    """

    def __init__(
        self,
        decoder: Decoder,
        mesh: Mesh,
        sizes: Sizes,
        stop_ids: Sequence[int],
        platform: str | None = None,
        activations: ActivationStore | None = None,
    ) -> None:
        self.decoder, self.mesh, self.sizes, self.stop_ids = decoder, mesh, sizes, tuple(stop_ids)
        self.platform = platform or mesh.devices.flat[0].platform
        self.work: dict[str, float] = collections.defaultdict(float)
        self.cache_shapes = abstract_cache(
            decoder.architecture, mesh, decoder.dtype, sizes.pages, sizes.page_size, sizes.kernel
        )
        self.prefill_tilings = sizes.prefill_tilings(self.platform)
        self.decode_tilings = sizes.decode_tilings(self.platform)
        self._settings = steps.Settings(
            decoder, mesh, sizes.kernel, sizes.page_size, bool(activations)
        )
        self._forward = steps.forward if self.platform == "cpu" else steps.compiled(self.platform)
        self._drafter = Drafter(self.stop_ids)  # It outlives the weights, to use earlier steps.
        self.activations = activations
        self._outputs: list[Outputs] = []  # The last pass's.
        self._weights: Any = None
        self._cache: Any = None
        # A cancelled request's `advance` may still be running in its thread when weights change.
        self._busy = threading.RLock()
        self.forget()

    def load(self, weights: Weights) -> None:
        """Samples from these weights from now on. What was cached under the old ones is dropped."""
        started = time.perf_counter()
        with self._busy:
            self._weights = None
            self.forget()
            self._weights = jax.block_until_ready(for_sampling(self.decoder, self.mesh, weights))
        self.work["seconds/load"] += time.perf_counter() - started

    def forget(self) -> None:
        """Empties the cache."""
        count = sharding.count(self.mesh, sharding.ROWS)
        with self._busy:
            self._shards = [
                Shard(PagePool(self.sizes.pages, self.sizes.page_size)) for _ in range(count)
            ]
            self._cache = None

    def release(self) -> None:
        """Frees the cache and the copied weights, for the learner to use their memory."""
        with self._busy:
            self._weights = None
            self.forget()
        # glibc would keep these small arrays' pages, which the learner's one buffer cannot use.
        if host.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def warm_up(self) -> None:
        """Compiles every shape, and runs it on padding alone."""
        self._allocate()
        shapes = [(tiling, False) for tiling in self.prefill_tilings]
        shapes += [(tiling, True) for tiling in self.decode_tilings]
        if self.platform != "cpu":
            with ThreadPoolExecutor() as pool:
                lowered = (self._lower(self._weights, self._cache, *shape) for shape in shapes)
                list(pool.map(lambda program: program.compile(), lowered))
        nothing: list[list[Run]] = [[] for _ in self._shards]
        for tiling, decodes in shapes:
            self._copy([[] for _ in self._shards])
            self._run(nothing, tiling, passes=2 if decodes else 0)
        jax.block_until_ready(self._cache)

    def lowered(self, weights: Weights) -> dict[str, Any]:
        """Returns the largest programs of prefill and decoding, lowered for weights' shapes."""
        own = jax.eval_shape(functools.partial(for_sampling, self.decoder, self.mesh), weights)
        held = sharding.abstract(self.mesh, own), self.cache_shapes
        return {
            "prefill": self._lower(*held, self.prefill_tilings[-1], decodes=False),
            "decode": self._lower(*held, self.decode_tilings[-1], decodes=True),
        }

    def advance(self, requests: Sequence[SamplingRequest]) -> None:
        """Extends as many of `requests` as fit. Any other request that was under way is dropped."""
        with self._busy:
            started = time.perf_counter()
            self._allocate()
            for shard in self._shards:
                shard.keep(set(requests))
            admit(self._shards, requests, self.sizes.max_batch)
            self._prefill()
            prefilled = time.perf_counter()
            running, taken = self._running(), 0
            while taken < _MAX_STEPS and 2 * self._running() > running:
                taken += self._decode()
            self.work["seconds/prefill"] += prefilled - started
            self.work["seconds/decode"] += time.perf_counter() - prefilled

    def _running(self) -> int:
        return sum(shard.members for shard in self._shards)

    def _allocate(self) -> None:
        if self._weights is None:
            raise RuntimeError("The sampler has no weights: call `load` first.")
        if self._cache is None:
            self._cache = jax.tree.map(
                lambda s: jnp.zeros(s.shape, s.dtype, device=s.sharding), self.cache_shapes
            )

    def _prefill(self) -> None:
        """Computes all but the last token of each row, in the order that they were admitted."""
        self._copy_pending()
        while True:
            runs = [self._uncached(shard) for shard in self._shards]
            if not (needed := max(sum(len(run.tokens) for run in own) for own in runs)):
                break
            # The largest shape that is not mostly padding. Several small passes cost more.
            snug = [t for t in self.prefill_tilings if t.tokens <= needed + self._overhead]
            fitting = [t for t in snug if t.tokens >= needed]
            tiling = (fitting or snug[-1:] or self.prefill_tilings)[0]
            placed = [layout.place(own, tiling, self.sizes) for own in runs]
            self._run(placed, tiling, passes=0)
            self._keep(placed[0])
            for run in (run for own in placed for run in own):
                run.row.cached += len(run.tokens)
                self.work["tokens/prefill"] += len(run.tokens)
            self.work["tokens/prefill_padded"] += tiling.tokens * len(placed)
        for shard in self._shards:
            shard.pool.mark_written()
        jax.block_until_ready(self._cache)

    def _uncached(self, shard: Shard) -> list[Run]:
        """Returns the next tokens that a shard has to prefill, up to the most that a pass takes."""
        runs, room = [], self.sizes.prefill_tokens
        for row in shard.rows:
            if tokens := row.tokens(row.cached, min(row.cached + room, len(row.text) - 1)):
                runs.append(Run(row, row.cached, tokens))
                room -= len(tokens)
        return runs

    @property
    def _overhead(self) -> int:
        return _CPU_OVERHEAD if self.platform == "cpu" else _ACCELERATOR_OVERHEAD

    def _decode(self) -> int:
        """Runs one pass with drafts, or one burst. Returns the number of passes."""
        drafted, passes = self._plan()
        for shard in self._shards:
            counts = {row: min(drafted[row] + passes, row.budget) for row in shard.rows}
            self.work["preempted"] += shard.reserve(counts)
        self._copy_pending()
        runs = [
            [
                Run(row, row.cached, row.tokens(-1) + [g.token for g in row.draft[: drafted[row]]])
                for row in sorted(shard.rows, key=lambda row: row.pages)  # Groups side by side.
            ]
            for shard in self._shards
        ]
        for tiling in self.decode_tilings:
            placed = [layout.place(own, tiling, self.sizes) for own in runs]
            if all(layout.fits(*pair, tiling) for pair in zip(runs, placed, strict=True)):
                break
        drawn = jax.device_get(self._run(placed, tiling, passes))
        tokens, logprobs = (np.stack(arrays, axis=-1) for arrays in zip(*drawn, strict=True))
        for shard, *results in zip(self._shards, placed, tokens, logprobs, strict=True):
            self._read(shard, *results)
        self.work["tokens/decode_padded"] += tiling.tokens * passes * len(placed)
        self.work["passes"] += passes
        return passes

    def _plan(self) -> tuple[dict[Row, int], int]:
        """Returns how many tokens of each row's draft to try, and how many passes to run.

        It takes the shape with the most tokens expected for its cost, which is its size plus a
        fixed overhead, and fills that with the likeliest drafted tokens.
        """
        rows = [row for shard in self._shards for row in shard.rows]
        for row in rows:
            limit, first = min(self.sizes.draft_tokens, row.budget - 1), row.members[0]
            if first.forced:
                coming = first.forced[len(first.ids) :][:limit]
                row.draft = [Guess(token, 1.0, ("forced", 0, 0)) for token in coming]
            else:
                row.draft = self._drafter.propose(row.text, limit)
        offers = [
            sorted(((g.chance, r) for r in shard.rows for g in r.draft), key=lambda o: -o[0])
            for shard in self._shards
        ]

        def tried(size: int) -> list[tuple[float, Row]]:
            spare = (size - len(shard.rows) for shard in self._shards)
            return [offer for own, n in zip(offers, spare, strict=True) for offer in own[:n]]

        def rate(size: int) -> float:
            return (len(rows) + sum(chance for chance, _ in tried(size))) / (self._overhead + size)

        most = max(len(shard.rows) for shard in self._shards)
        sizes = [tiling.tokens for tiling in self.decode_tilings if tiling.tokens >= most]
        best = max(sizes, key=rate)
        # In a burst, the members that part from a row's first would wait for its end.
        bursts = self.platform != "cpu" and all(
            len(row.members) == 1 and not row.members[0].forced for row in rows
        )
        if bursts and rate(best) < _BURST_GAIN * len(rows) / (self._overhead + sizes[0]):
            return collections.Counter(), min(_BURST, max(row.budget for row in rows))
        return collections.Counter(row for _, row in tried(best)), 1

    def _read(self, shard: Shard, runs: list[Run], tokens: Any, logprobs: Any) -> None:
        """Gives each member its share of the draws, [D, passes], and splits rows that part."""
        passes = tokens.shape[1]
        tokens, logprobs, start = tokens.ravel().tolist(), logprobs.ravel().tolist(), 0
        became: dict[Row, list[Row]] = {}
        accepted = []
        for run in runs:
            inputs, written = run.tokens + tokens[start : start + passes - 1], []
            for member in run.row.members:
                kept = 0
                while member.budget and kept < len(inputs):
                    if kept and inputs[kept] != member.ids[-1]:
                        break
                    member.ids.append(tokens[start + kept])
                    member.logprobs.append(logprobs[start + kept])
                    member.stopped = not member.forced and member.ids[-1] in self.stop_ids
                    kept += 1
                written.append(tuple(member.ids[-kept:]))
                start += len(inputs)
            became[run.row] = shard.extend(run.row, inputs, written, self._drafter)
            computed = max(map(len, written))
            accepted.append(run._replace(tokens=run.tokens[:computed]))
            self.work["tokens/decode"] += computed
            self.work["tokens/drafted"] += len(run.tokens) - 1
            self.work["tokens/drafted_and_kept"] += min(computed, len(run.tokens)) - 1
        shard.rows = [branch for row in shard.rows for branch in became[row]]
        shard.pool.mark_written()
        self._keep(accepted)

    def _keep(self, runs: list[Run]) -> None:
        """Stores the last pass's activations, which is done only on one CPU device."""
        if self.activations:
            spans = [
                (r.row.tokens(0, r.position) + r.tokens, len(r.tokens), r.offset) for r in runs
            ]
            self.activations.add(self._outputs, spans)

    def _run(self, runs: list[list[Run]], tiling: Tiling, passes: int) -> list[tuple[Any, Any]]:
        """Starts a prefill if `passes` is 0, or else a burst. Returns each pass's draws."""
        inputs, draws = jax.device_put(self._arrays(runs, tiling, passes > 0), by_shard(self.mesh))
        results = []
        for _ in range(max(passes, 1)):
            drawn, self._cache, self._outputs = self._forward(
                self._settings, tiling, self._weights, self._cache, inputs, draws
            )
            if drawn is not None:
                results.append((drawn.tokens, drawn.logprobs))
                inputs = inputs._replace(tokens=drawn.next_tokens, positions=drawn.next_positions)
                draws = draws._replace(position=drawn.next_draw_positions)
        return results

    def _arrays(self, runs: list[list[Run]], tiling: Tiling, decodes: bool) -> tuple[Any, Any]:
        draws = layout.draws(runs, tiling, self.sizes) if decodes else None
        return layout.inputs(runs, tiling, self.sizes), draws

    def _lower(self, weights: Any, cache: Any, tiling: Tiling, decodes: bool) -> Any:
        arrays = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_shard(self.mesh)),
            self._arrays([[] for _ in self._shards], tiling, decodes),
        )
        program = steps.compiled(self.platform)
        return program.lower(self._settings, tiling, weights, cache, *arrays)

    def _copy_pending(self) -> None:
        pools = [shard.pool for shard in self._shards]
        for start in range(0, max(len(pool.copies) for pool in pools), _COPIES):
            self._copy([pool.copies[start : start + _COPIES] for pool in pools])
        for pool in pools:
            pool.copies.clear()

    def _copy(self, copies: list[list[tuple[int, int]]]) -> None:
        """Copies up to `_COPIES` (source, target) pages on each shard."""
        pairs = np.zeros((len(copies), _COPIES, 2), np.int32)
        for b, own in enumerate(copies):
            pairs[b, : len(own)] = np.reshape(own, (-1, 2))
        pages = jax.device_put((pairs[..., 0], pairs[..., 1]), by_shard(self.mesh))
        placed = self.cache_shapes[0][0].sharding
        if self.platform == "cpu":  # As in a pass, a program for one layer compiles far faster.
            self._cache = tuple(_copy_pages(placed, layer, *pages) for layer in self._cache)
        else:
            self._cache = _copy_pages(placed, self._cache, *pages)
