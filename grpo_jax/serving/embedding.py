"""Embeds the queries of waiting requests together, which halves the cost of each."""

import asyncio
import contextlib

from grpo_jax.memory.store import Store

_BATCH = 4
_PATIENCE_SECONDS = 2.0


class EmbedAhead:
    def __init__(self, store: Store) -> None:
        self._store, self._waiting = store, list[tuple[str, asyncio.Event]]()
        self._draining: asyncio.Task[None] | None = None

    async def __call__(self, query: str) -> None:
        """It never fails: whoever needs the vector makes it if it is not there."""
        self._waiting.append(waiting := (query, asyncio.Event()))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(waiting[1].wait(), _PATIENCE_SECONDS)
        finally:
            with contextlib.suppress(ValueError):
                self._waiting.remove(waiting)

    async def _drain(self) -> None:
        while batch := self._waiting[:_BATCH]:
            del self._waiting[:_BATCH]
            with contextlib.suppress(Exception):
                await asyncio.to_thread(self._store.embed_ahead, [query for query, _ in batch])
            for _, done in batch:
                done.set()
