"""Advances a set of requests together: lays them out as arrays, and reads the results back.

Each call of `Sampler.advance` does three things:

  1. It admits waiting requests, while fewer than `max_batch` are active and
     uncached prompt tokens + the sum of all budgets <= free and evictable slots.
     So an admitted request never runs out of cache.
  2. It prefills the prompt tokens that the cache lacks, each distinct one once.
  3. It decodes up to L = 32 tokens for every active request, without leaving the device.

The axes are those of `steps`.
"""

import collections
import ctypes
import functools
import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from grpo_jax.models import sharding
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.sampling import steps
from grpo_jax.sampling.cache import PrefixIndex, SlotPath, abstract_cache

_BURST = 32  # The most tokens decoded between two visits to the host.


@dataclass(frozen=True)
class Sizes:
    """Holds the sizes from which every shape that the sampler compiles follows.

    Attributes:
      cache_slots: P, the distinct tokens that the cache holds. It is a multiple of `block`.
      max_batch: M, the most requests that are decoded together.
      prefill_tokens: the most tokens in one prefill.
      block: the slots that attention reads at a time.
    """

    cache_slots: int
    max_batch: int = 32
    prefill_tokens: int = 128
    block: int = 128

    @property
    def rows(self) -> list[int]:
        """Returns the row counts R that decoding is compiled for: M and three halvings of it."""
        return sorted({max(self.max_batch >> halvings, 2) for halvings in range(4)})

    @property
    def chunks(self) -> list[int]:
        """Returns the two token counts T that prefill is compiled for."""
        return [max(self.prefill_tokens // 4, 1), self.prefill_tokens]


@dataclass(eq=False)
class SamplingRequest:
    """Holds a prompt to continue, and the `ids` and `logprobs` that the sampler has added."""

    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float = 1.0
    seed: int = 0
    forced: tuple[int, ...] = ()  # Tokens to score rather than draw.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    path: SlotPath = field(default_factory=list)  # The slots of every token but the last.
    stopped: bool = False

    @property
    def budget(self) -> int:
        """Returns how many more tokens may be sampled."""
        return 0 if self.stopped else self.max_tokens - len(self.ids)

    @property
    def last_token(self) -> int:
        """Returns the next input to the decoder, which is not yet in the cache."""
        return (self.ids or self.prompt)[-1]


class Sampler:
    """Owns the cache, a copy of the weights, and the compiled prefill and decode functions.

    Attributes:
      work: running totals of seconds and tokens, by metric name.
      cache_shapes: the cache's shapes and shardings. It is allocated on first use.
    """

    def __init__(self, decoder: Decoder, mesh: Mesh, sizes: Sizes, stop_ids: Sequence[int]) -> None:
        self.decoder, self.mesh, self.sizes, self.stop_ids = decoder, mesh, sizes, tuple(stop_ids)
        self.work: dict[str, float] = collections.defaultdict(float)
        self.cache_shapes = abstract_cache(
            decoder.architecture, mesh, decoder.dtype, sizes.cache_slots
        )
        placed, everywhere = self.cache_shapes[0][0].sharding, sharding.place(mesh)
        self.prefill = jax.jit(
            functools.partial(steps.prefill, decoder, sizes.block),
            donate_argnums=1,
            out_shardings=placed,
        )
        self.decode = jax.jit(
            functools.partial(steps.decode, decoder, sizes.block, self.stop_ids),
            donate_argnums=1,
            out_shardings=(everywhere, placed),
        )
        self._weights: Any = None
        self._cache: Any = None
        self.forget()

    def load(self, weights: Weights) -> None:
        """Takes a copy of the weights. What was cached under the old ones is forgotten."""
        started = time.perf_counter()
        self.forget()
        self._weights = jax.block_until_ready(
            steps.sampling_weights(self.decoder, self.mesh, weights)
        )
        self.work["seconds/load"] += time.perf_counter() - started

    def forget(self) -> None:
        """Empties the cache."""
        self._index = PrefixIndex(self.sizes.cache_slots)
        self._cache = None

    def release(self) -> None:
        """Frees the weights and the cache, for the learner to use their memory."""
        self._weights = None
        self.forget()
        # glibc would keep these small arrays' pages, which the learner's one buffer cannot use.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def warm_up(self) -> None:
        """Compiles every shape, by running it on padding alone."""
        self._allocate()
        for size in self.sizes.chunks:
            self._cache = self.prefill(self._weights, self._cache, *self.prefill_inputs([], size))
        for width in self.sizes.rows:
            _, self._cache = self.decode(self._weights, self._cache, *self.decode_inputs([], width))

    def advance(self, active: list[SamplingRequest], waiting: list[SamplingRequest]) -> None:
        """Moves what fits from `waiting` to `active`, and extends every active request."""
        started = time.perf_counter()
        self._allocate()
        self._prefill(self._admit(active, waiting))
        prefilled = time.perf_counter()
        self._decode(active)
        self.work["seconds/prefill"] += prefilled - started
        self.work["seconds/decode"] += time.perf_counter() - prefilled

    def _allocate(self) -> None:
        if self._weights is None:
            raise RuntimeError("The sampler has no weights: call `load` first.")
        if self._cache is None:
            self._cache = jax.tree.map(
                lambda s: jnp.zeros(s.shape, s.dtype, device=s.sharding), self.cache_shapes
            )

    def _admit(
        self, active: list[SamplingRequest], waiting: list[SamplingRequest]
    ) -> list[tuple[SamplingRequest, int]]:
        """Admits what fits, and returns the prompt tokens to prefill, as (request, position)."""
        index, missing = self._index, []
        index.hold_only(request.path for request in active)
        # Episodes under way go first, so that their cache is not evicted for a new one.
        for request in sorted(waiting, key=lambda r: -len(index.match(r.prompt))):
            if len(active) == self.sizes.max_batch:
                break
            path = index.match(request.prompt[:-1])
            positions = range(len(path), len(request.prompt) - 1)
            promised = sum(r.budget for r in (*active, request))
            if len(positions) + promised > index.room(beside=path):
                break
            index.hold(path)
            for i, slot in zip(positions, index.free_slots(len(positions)).tolist(), strict=True):
                index.extend(path, request.prompt[i], slot)
                missing.append((request, i))
            request.path = path
            waiting.remove(request)
            active.append(request)
        return missing

    def _prefill(self, missing: list[tuple[SamplingRequest, int]]) -> None:
        small, large = self.sizes.chunks
        self.work["tokens/prefill"] += len(missing)
        while missing:
            size = large if len(missing) > 2 * small else small
            inputs = self.prefill_inputs(missing[:size], size)
            self._cache = self.prefill(self._weights, self._cache, *inputs)
            self.work["tokens/prefill_padded"] += size
            missing = missing[size:]
        jax.block_until_ready(self._cache)

    def prefill_inputs(
        self, chunk: list[tuple[SamplingRequest, int]], size: int
    ) -> tuple[Any, ...]:
        """Returns tokens [T], positions [T], slots [T] and visible [T, P], padded to T = `size`."""
        tokens, positions = np.zeros((2, size), np.int32)
        slots = np.full(size, self.sizes.cache_slots, np.int32)
        visible = np.zeros((size, self.sizes.cache_slots), bool)
        path_of = functools.cache(lambda request: np.array(request.path))
        for t, (request, i) in enumerate(chunk):
            tokens[t], positions[t], slots[t] = request.prompt[i], i, request.path[i]
            visible[t, path_of(request)[: i + 1]] = True
        return tokens, positions, slots, visible

    def _decode(self, active: list[SamplingRequest]) -> None:
        distinct = len({_row_key(request) for request in active})
        width = min(size for size in self.sizes.rows if size >= distinct)
        decoded, self._cache = self.decode(
            self._weights, self._cache, *self.decode_inputs(active, width)
        )
        tokens, logprobs, slots = jax.device_get(decoded)
        for m, request in enumerate(active):
            for step in np.flatnonzero(tokens[:, m] >= 0):
                self._index.extend(request.path, request.last_token, int(slots[step, m]))
                request.ids.append(int(tokens[step, m]))
                request.logprobs.append(float(logprobs[step, m]))
            request.stopped = not request.forced and request.last_token in self.stop_ids
        self.work["tokens/decode"] += len(np.unique(slots[tokens >= 0]))
        self.work["tokens/decode_padded"] += width * int((tokens >= 0).any(1).sum())

    def decode_inputs(self, active: list[SamplingRequest], width: int) -> tuple[Any, ...]:
        """Returns the arguments of `steps.decode` that follow the cache, for R = `width` rows."""
        count, pool = self.sizes.max_batch, self.sizes.cache_slots
        ints = functools.partial(np.zeros, dtype=np.int32)
        token, position, temperature = ints(width), ints(width), np.ones(width, np.float32)
        row, budget, forced = ints(count), ints(count), ints((_BURST, count)) - 1
        visible, key = np.zeros((width, pool), bool), np.zeros((count, 2), np.uint32)
        row_of: dict[Any, int] = {}
        for m, request in enumerate(active):
            r = row[m] = row_of.setdefault(_row_key(request), len(row_of))
            token[r], position[r] = request.last_token, len(request.path)
            temperature[r], visible[r, request.path] = request.temperature, True
            key[m], budget[m] = divmod(request.seed % 2**64, 2**32), request.budget
            coming = request.forced[len(request.ids) :][:_BURST]
            forced[: len(coming), m] = coming
        free = self._index.free_slots(min(_BURST * width, np.minimum(budget, _BURST).sum()))
        free = np.pad(free, (0, _BURST * width - len(free)), constant_values=pool)
        # Once a narrower shape would do, return: finished members leave, and others come in.
        min_rows = 1 + max((size for size in self.sizes.rows if size < width), default=0)
        return (
            steps.Rows(token, position, temperature, visible),  # type: ignore[arg-type]
            steps.Members(row, key, budget, forced),  # type: ignore[arg-type]
            free.astype(np.int32),
            np.int32(min_rows),
        )


def _row_key(request: SamplingRequest) -> tuple[Any, ...]:
    """Returns the key of a request's row: requests with equal keys have the same next logits."""
    return *request.path[-1:], request.last_token, request.temperature
