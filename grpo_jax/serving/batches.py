"""Embeds the queries of first turns in batches, on another core, while requests queue anyway.

It only fills the store's cache. If a batch fails or is late, each query is embedded in its turn.
"""

import asyncio
import contextlib
import itertools

from grpo_jax.memory.store import Store
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.serving.workers import Workers

_MIN_WAITING = 4  # With fewer jobs queueing for the workers, a query is embedded in its turn.
_MAX_BATCH = 24
_MAX_CHARACTERS = 200  # A longer query gains little from a batch, and would delay the others.
_MAX_SECONDS = 1.0


class Batches:
    """Embeds one batch at a time. The queries that arrive meanwhile make up the next."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._running = workers, asyncio.Lock()
        self._waiting: dict[object, str] = {}

    async def embed(self, store: Store, request: ChatRequest) -> None:
        """Returns once the request's query is embedded, or at once if a batch would not help."""
        is_busy = self._running.locked() or self._workers.waiting >= _MIN_WAITING
        is_first_turn = request.is_first_round and len(request.round) == 1
        if self._workers.is_paused or not (is_busy and is_first_turn):
            return
        if len(request.query) > _MAX_CHARACTERS or request.so_far is None:
            return
        self._waiting[token := object()] = request.so_far.query
        with contextlib.suppress(Exception):
            try:
                async with asyncio.timeout(_MAX_SECONDS), self._running:
                    if token in self._waiting:
                        tokens = list(itertools.islice(self._waiting, _MAX_BATCH))
                        batch = list(map(self._waiting.pop, tokens))
                        await asyncio.to_thread(store.embed_ahead, batch)
            finally:
                self._waiting.pop(token, None)
