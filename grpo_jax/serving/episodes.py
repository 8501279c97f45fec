"""Follows episodes across requests, and stores each when it ends, falls quiet or is rated."""

import asyncio
import collections
import logging
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.reuse.engine import Origin, Reuse
from grpo_jax.reuse.requests import Request
from grpo_jax.serving.ledger import Ledger, Mode, Receipt, Workers
from grpo_jax.types import Message

_QUIET_SECONDS = 30
_MAX_IN_MEMORY = 5000
_MIN_UNIQUE_LENGTH = 20  # A longer id is taken to be new if the ledger cannot be read.
_FORGOTTEN = "forgotten"  # In a receipt, in place of an entry's id. No store has such an entry.

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Episode:
    id: str
    tenant: str
    branch: str = field(default_factory=lambda: uuid.uuid4().hex)
    mode: Mode = "live"
    is_answered: bool = False
    opening: Any = None  # Its system prompt, which tells apart episodes whose calls share an id.
    last_turn: tuple[Request, Message] | None = None  # The last that can be stored.
    origin: Origin | None = None  # Set once memory has considered one of its requests.
    stored: tuple[Message, str] | None = None  # The reply that was last stored, and its entry.
    to_judge: bool = False
    tool_choice: str | None = None  # As the first request had it; empty if it had none.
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
        self._claiming: set[str] = set()
        self._saves: set[asyncio.Task[None]] = set()

    async def begin_turn(self, tenant: str, link: Any | None, opening: Any) -> Episode:
        """The episode that awaited this request, or a new one. `end_turn` must follow."""
        episode = None if link is None else await self._find(digest([tenant, link]), opening)
        if episode and (episode.is_answered or (episode.requests and not episode.awaited)):
            # A turn that is asked for twice has two replies, each with a rating of its own.
            episode = Episode(
                episode.id,
                tenant,
                origin=episode.origin,
                tool_choice=episode.tool_choice,
                flags=episode.flags,
            )
        elif episode is None:
            episode = Episode(f"traj_{uuid.uuid4().hex}", tenant)
            self.name(episode, episode.id)
        self._open[episode] = None
        episode.awaited, episode.opening = None, opening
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

    async def claim(self, episode: Episode, id: str) -> bool:
        """Names an episode by a completion's id, unless the tenant has had that id before."""
        alias = digest([episode.tenant, id])
        if alias in self._claiming:
            return False
        self._claiming.add(alias)
        try:
            is_taken = await self._is_known(alias)
        except Exception:
            is_taken = len(id) < _MIN_UNIQUE_LENGTH
        finally:
            self._claiming.discard(alias)
        if not is_taken:
            self.name(episode, id)
        return not is_taken

    def note_repeated(self, episode: Episode, id: str) -> None:
        """Notes an id that a client now holds for more than one reply."""
        self.name(episode, ["repeated", id])

    async def is_repeated(self, tenant: str, id: str) -> bool:
        return await self._is_known(digest([tenant, ["repeated", id]]))

    def end_turn(self, episode: Episode) -> None:
        episode.requests -= 1
        episode.touched = time.monotonic()
        if episode.is_answered:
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
            is_crowded = len(self._open) > _MAX_IN_MEMORY
            if episode.touched <= since or is_crowded:
                await self._try_to_save(episode)
            if is_crowded:
                self._drop(episode)

    def holding_text(self) -> list[Episode]:
        return [episode for episode in self._open if episode.last_turn]

    async def _is_known(self, alias: str) -> bool:
        return alias in self._by_alias or bool(await self._workers.run(self._ledger.find, alias))

    async def _find(self, alias: str, opening: Any) -> Episode | None:
        if found := self._by_alias.get(alias):
            return max(found[::-1], key=lambda e: (e.awaited == alias, e.opening == opening))
        try:
            receipt = await self._workers.run(self._ledger.find, alias)
        except Exception as error:
            _log.warning("An episode could not be looked up: %r", error)
            return None
        if receipt is None:
            return None
        state = (receipt.branch, receipt.mode, receipt.is_answered)
        episode = Episode(receipt.episode, receipt.tenant, *state, tool_choice=receipt.tool_choice)
        episode.origin = Origin(receipt.forgets, is_forgotten=receipt.entry == _FORGOTTEN)
        episode.origin.add_entry(receipt.entry)
        return episode

    async def _try_to_save(self, episode: Episode) -> None:
        try:
            await self._save(episode)
        except Exception as error:
            episode.touched = time.monotonic()
            _log.warning("An episode could not be stored yet: %r", error)

    async def _save(self, episode: Episode) -> None:
        def write(turn: tuple[Request, Message] | None, aliases: list[str]) -> None:
            entry, origin = None, episode.origin
            if turn and origin:
                # A reply that was recorded twice would count as given twice.
                if not episode.stored or episode.stored[0] is not turn[1]:
                    episode.stored = (turn[1], origin.record(self._reuse, *turn) or _FORGOTTEN)
                entry = episode.stored[1]
            if origin and origin.is_forgotten:
                entry = _FORGOTTEN
            receipt = Receipt(
                episode.branch,
                episode.id,
                episode.tenant,
                entry,
                episode.mode,
                episode.tool_choice,
                episode.is_answered,
                origin.since if origin else self._reuse.store.forgets,
            )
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
