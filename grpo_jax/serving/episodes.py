"""Follows episodes across requests, and stores each when it ends, falls quiet or is rated."""

import asyncio
import collections
import logging
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.reuse.requests import Request
from grpo_jax.serving.ledger import Ledger, Mode, Receipt
from grpo_jax.serving.workers import Workers
from grpo_jax.types import Message

_QUIET_SECONDS = 30
_MOST_IN_MEMORY = 5000

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Episode:
    id: str
    tenant: str
    mode: Mode = "live"
    last_turn: tuple[Request, Message] | None = None  # None if it is not one to store.
    to_judge: bool = False
    tool_choice: dict[str, str] | None = None  # As the first request had it.
    flags: set[str] = field(default_factory=set)  # The tallies that it has been counted in.
    aliases: list[str] = field(default_factory=list)
    awaited: str | None = None  # The alias that its next request will have.
    requests: int = 0  # Under way.
    version: int = 0  # Rises at each change.
    touched: float = 0.0
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)

    def draw(self, purpose: str) -> float:
        """From 0 to 1, and the same at every turn."""
        return int(digest([purpose, self.id]), 16) / 16**24


class Episodes:
    """An episode is found by an alias: its id, a completion's id, or the calls that it awaits.

    An alias is a digest that includes the tenant, so no other tenant finds it.
    """

    def __init__(self, reuse: Reuse, ledger: Ledger, workers: Workers) -> None:
        self._reuse, self._ledger, self._workers = reuse, ledger, workers
        self._open: dict[Episode, None] = {}
        self._by_alias: dict[str, list[Episode]] = collections.defaultdict(list)
        self._saves: set[asyncio.Task[None]] = set()

    async def begin_turn(self, tenant: str, link: Any | None) -> Episode:
        """The episode that awaited this request, or a new one. `end_turn` must follow."""
        episode, id = None, None
        if link is not None:
            alias = digest([tenant, link])
            if found := self._by_alias.get(alias):
                # Some servers give all calls one id. A retry finds none that still waits.
                episode = next((e for e in found[::-1] if e.awaited == alias), found[-1])
            else:
                id = await self._stored_id(alias)
        if episode is None:
            episode = Episode(id or f"traj_{uuid.uuid4().hex}", tenant)
            self._open[episode] = None
            self.name(episode, episode.id)
        episode.awaited = episode.last_turn = None
        episode.requests += 1
        episode.version += 1
        return episode

    def name(self, episode: Episode, name: Any) -> str:
        alias = digest([episode.tenant, name])
        episode.version += 1
        if alias not in episode.aliases:
            episode.aliases.append(alias)
            self._by_alias[alias].append(episode)
        return alias

    def end_turn(self, episode: Episode, is_last: bool) -> None:
        episode.requests -= 1
        episode.touched = time.monotonic()
        if is_last:
            task = asyncio.create_task(self._try_to_save(episode))
            self._saves.add(task)
            task.add_done_callback(self._saves.discard)

    async def receipt(self, tenant: str, name: str) -> Receipt | None:
        """The episode is stored by the time that this returns."""
        alias = digest([tenant, name])
        if found := self._by_alias.get(alias):
            await self._save(found[-1])
        return await self._workers.run(self._ledger.find, alias)

    async def save_quiet(self, seconds: float = _QUIET_SECONDS) -> None:
        """An episode may end at a tool call, and nothing but silence says so."""
        since = time.monotonic() - seconds
        for episode in [episode for episode in self._open if not episode.requests]:
            is_crowded = len(self._open) > _MOST_IN_MEMORY
            if episode.touched <= since or is_crowded:
                await self._try_to_save(episode)
            if is_crowded:
                self._drop(episode)

    async def _stored_id(self, alias: str) -> str | None:
        try:
            receipt = await self._workers.run(self._ledger.find, alias)
        except Exception as error:
            _log.warning("An episode could not be looked up: %r", error)
            return None
        return receipt.episode if receipt else None

    async def _try_to_save(self, episode: Episode) -> None:
        try:
            await self._save(episode)
        except Exception as error:
            episode.touched = time.monotonic()
            _log.warning("An episode could not be stored yet: %r", error)

    async def _save(self, episode: Episode) -> None:
        def write(turn: tuple[Request, Message] | None, aliases: list[str]) -> None:
            entry = None
            if turn:
                request, reply = turn
                entry = self._reuse.record(request.ended_by(reply), request.model, request.context)
            receipt = Receipt(episode.id, episode.tenant, entry, episode.mode)
            self._ledger.add(receipt, aliases, episode.to_judge and bool(entry))

        async with episode.saving:
            if episode in self._open:
                version = episode.version
                await self._workers.run(write, episode.last_turn, list(episode.aliases))
                if episode.version == version:
                    self._drop(episode)

    def _drop(self, episode: Episode) -> None:
        if episode in self._open and not episode.requests:
            del self._open[episode]
            for alias in episode.aliases:
                self._by_alias[alias].remove(episode)
                if not self._by_alias[alias]:
                    del self._by_alias[alias]
