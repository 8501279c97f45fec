"""Holds the proxy's open rounds, and stores each when it is answered, falls quiet or is rated."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.reuse.conversations import Conversations, Thread
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.ratings import covered
from grpo_jax.reuse.tracking import EpisodeState, Exchange, Round, may_repeat
from grpo_jax.serving.ledger import Ledger, Receipt, Workers
from grpo_jax.types import Message

_QUIET_SECONDS = 30
_MAX_IN_MEMORY = 5000
_FORGOTTEN = "forgotten"  # In a receipt, in place of an entry's id. No store has such an entry.

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class OpenRound:
    """Holds a round that has changed since it was last stored.

    Attributes:
      last_turn: the latest exchange with a whole reply, which is what gets stored.
      to_judge: whether the judge should rate it if the caller does not.
      awaits_reply: whether its latest request has had no reply yet.
      requests: how many are under way.
      version: rises at each change.
    """

    round: Round
    tenant: str
    last_turn: Exchange | None = None
    to_judge: bool = False
    aliases: list[str] = field(default_factory=list)
    awaits_reply: bool = False
    requests: int = 0
    version: int = 0
    touched: float = 0.0
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)


class OpenEpisodes:
    """Finds a round by an alias: an id of its conversation or completions, or a key of a reply.

    An alias is a digest that includes the tenant, so no other tenant finds it.
    """

    def __init__(self, reuse: Reuse, ledger: Ledger, workers: Workers) -> None:
        self._reuse, self._ledger, self._workers = reuse, ledger, workers
        self._conversations = Conversations()
        self._open: dict[str, OpenRound] = {}  # By the round's id.
        self._by_alias: dict[str, list[OpenRound]] = collections.defaultdict(list)
        self._claiming: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def begin_turn(self, tenant: str, thread: Thread, conversation_id: str) -> OpenRound:
        """Returns the round that a request belongs to. `end_turn` must follow."""
        await self._restore(tenant, thread)
        is_shared = conversation_id and await self._names_another(tenant, conversation_id, thread)
        round = self._conversations.follow(thread)
        if (busy := self._open.get(round.id)) and busy.requests and busy.awaits_reply:
            round = round.again()
        opened = self._open.setdefault(round.id, OpenRound(round, tenant))
        self.add_alias(opened, round.episode.id)
        if conversation_id:
            self.add_alias(opened, ["conversation", conversation_id])
        if is_shared:
            self.note_repeated(opened, conversation_id)
        opened.awaits_reply = True
        opened.requests += 1
        return opened

    def note_reply(self, opened: OpenRound, thread: Thread, reply: Message) -> None:
        """Notes a reply, by which the conversation's next request will be known."""
        opened.awaits_reply = False
        for key in self._conversations.note_reply(thread, opened.round, reply):
            self.add_alias(opened, key)

    def end_turn(self, opened: OpenRound, exchange: Exchange | None) -> None:
        """Starts to learn from a request that has ended, and to store its round if answered."""
        opened.requests -= 1
        opened.touched = time.monotonic()
        if exchange and exchange.reply:
            self._start(self._try_to_learn(exchange))
        if opened.round.is_answered:
            self._start(self._try_to_save(opened))

    def add_alias(self, opened: OpenRound, name: Any) -> None:
        """Makes `name` lead to the round."""
        alias = digest([opened.tenant, name])
        opened.version += 1
        if alias not in opened.aliases:
            opened.aliases.append(alias)
            self._by_alias[alias].append(opened)

    async def claim(self, opened: OpenRound, id: str) -> bool:
        """Returns whether a completion's id is new to the tenant. If so, it names the round."""
        alias = digest([opened.tenant, id])
        if alias in self._claiming:
            return False
        self._claiming.add(alias)
        try:
            is_taken = await self._is_known(alias)
        except Exception:
            is_taken = may_repeat(id)
        finally:
            self._claiming.discard(alias)
        if not is_taken:
            self.add_alias(opened, id)
        return not is_taken

    def note_repeated(self, opened: OpenRound, id: str) -> None:
        """Notes an id that now names more than one reply or conversation."""
        self.add_alias(opened, ["repeated", id])

    async def is_repeated(self, tenant: str, id: str) -> bool:
        """Returns whether this id names more than one of the tenant's replies or conversations."""
        return await self._is_known(digest([tenant, ["repeated", id]]))

    async def receipts(self, tenant: str, id: str) -> list[Receipt]:
        """Returns the receipts that a rating of this id goes to, with its own round's last.

        The id is a completion's, a trajectory's or the caller's own for a conversation. Its rounds
        are stored first if they are still open.
        """
        aliases = [digest([tenant, name]) for name in (id, ["conversation", id])]
        for opened in [opened for alias in aliases for opened in self._by_alias.get(alias, ())]:
            await self._save(opened)
        if (found := await self._workers.run(self._ledger.find_first, aliases)) is None:
            return []
        alias, receipt = found
        if alias == aliases[0] and id != receipt.episode:
            return [receipt]
        stored = await self._workers.run(self._ledger.rounds, tenant, receipt.episode)
        by_round = {_round_of(receipt): receipt for receipt in stored}
        return [by_round[round] for round in covered(by_round)]

    async def save_quiet(self, seconds: float = _QUIET_SECONDS) -> None:
        """Stores the rounds that have been idle, since one may end at a tool call."""
        since = time.monotonic() - seconds
        for opened in [opened for opened in self._open.values() if not opened.requests]:
            is_crowded = len(self._open) > _MAX_IN_MEMORY
            if opened.touched <= since or is_crowded:
                await self._try_to_save(opened)
            if is_crowded:
                self._drop(opened)

    async def close(self) -> None:
        """Stores every round, once the work that has been started is done."""
        await asyncio.gather(*self._tasks)
        await self.save_quiet(0)

    def held(self) -> list[tuple[EpisodeState, Any]]:
        """Returns all the text that is kept, with the episode that each part came from."""
        return [(o.round.episode, o.last_turn.text) for o in self._open.values() if o.last_turn]

    def drop_forgotten(self) -> None:
        """Drops the text of the episodes that are marked as forgotten."""
        for opened in self._open.values():
            if opened.round.episode.is_forgotten:
                opened.last_turn = None

    async def _is_known(self, alias: str) -> bool:
        return alias in self._by_alias or bool(await self._workers.run(self._ledger.find, alias))

    async def _names_another(self, tenant: str, conversation_id: str, thread: Thread) -> bool:
        """Returns whether a new conversation has a name that another `user`'s already has."""
        if self._conversations.latest(thread.episode):
            return False
        alias, stored = digest([tenant, ["conversation", conversation_id]]), None
        with contextlib.suppress(Exception):  # The agent must not fail for want of its memory.
            stored = await self._workers.run(self._ledger.find, alias)
        episodes = {opened.round.episode.id for opened in self._by_alias.get(alias, ())}
        return bool((episodes | {stored.episode} if stored else episodes) - {thread.episode})

    async def _restore(self, tenant: str, thread: Thread) -> None:
        """Reads a request's conversation back from the ledger, if it is no longer in RAM."""
        names = {digest([tenant, name]): name for name in self._conversations.missing(thread)}
        try:
            if names and (found := await self._workers.run(self._ledger.find_first, names)):
                self._conversations.restore(thread, names[found[0]], _round_of(found[1]))
        except Exception as error:
            _log.warning("An episode could not be looked up: %r", error)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _try_to_learn(self, exchange: Exchange) -> None:
        try:
            await self._workers.run(self._reuse.learn, exchange)
        except Exception as error:
            _log.warning("A turn could not be learned from: %r", error)

    async def _try_to_save(self, opened: OpenRound) -> None:
        try:
            await self._save(opened)
        except Exception as error:
            opened.touched = time.monotonic()
            _log.warning("An episode could not be stored yet: %r", error)

    async def _save(self, opened: OpenRound) -> None:
        def write(turn: Exchange | None, aliases: list[str]) -> None:
            entry = self._reuse.record_exchange(turn) if turn else None
            receipt = _receipt_of(opened, entry, self._reuse.store.forgets)
            self._ledger.add(receipt, aliases, opened.to_judge and bool(entry))

        async with opened.saving:
            if self._open.get(opened.round.id) is opened:
                version = opened.version
                await self._workers.run(write, opened.last_turn, list(opened.aliases))
                if opened.version == version:
                    self._drop(opened)

    def _drop(self, opened: OpenRound) -> None:
        if self._open.get(opened.round.id) is opened and not opened.requests:
            del self._open[opened.round.id]
            for alias in opened.aliases:
                self._by_alias[alias].remove(opened)
                if not self._by_alias[alias]:
                    del self._by_alias[alias]


def _receipt_of(opened: OpenRound, entry: str | None, forgets: int) -> Receipt:
    round, episode = opened.round, opened.round.episode
    return Receipt(
        branch=round.id,
        episode=episode.id,
        tenant=opened.tenant,
        entry=_FORGOTTEN if episode.is_forgotten else entry,
        mode=episode.mode,
        tool_choice=round.tool_choice,
        is_answered=round.is_answered,
        forgets=forgets if episode.since is None else episode.since,
        asked=round.asked,
        previous=round.previous,
        replied=round.replied,
        example=episode.example,
        example_at=episode.example_at,
        is_rated=round.is_rated,
    )


def _round_of(receipt: Receipt) -> Round:
    episode = EpisodeState(
        receipt.episode,
        since=receipt.forgets,
        is_forgotten=receipt.entry == _FORGOTTEN,
        example=receipt.example,
        example_at=receipt.example_at,
        mode=receipt.mode,
    )
    episode.add_entry(receipt.entry)
    episode.add_entry(receipt.example)
    return Round(
        episode,
        asked=receipt.asked,
        previous=receipt.previous,
        tool_choice=receipt.tool_choice,
        id=receipt.branch,
        is_answered=receipt.is_answered,
        replied=receipt.replied,
        is_rated=receipt.is_rated,
    )
