"""Reads each request's conversation from the ledger, and writes its turn back before the reply.

Nothing in RAM is needed for the next request, so any process that shares the store may take it.
RAM stands in only while the database fails: the process then follows the conversations that it has
seen itself, and keeps their turns in a backlog until they can be written.
"""

import asyncio
import functools
import json
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from grpo_jax.memory.ledger import FORGOTTEN
from grpo_jax.memory.recent import Recent
from grpo_jax.memory.records import digest
from grpo_jax.reuse.conversations import Conversations, next_round
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import to_entry
from grpo_jax.reuse.links import ReplyDigests, Thread, find_link
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.reuse.tracking import EpisodeState, Exchange, Round, may_repeat
from grpo_jax.serving import drafts
from grpo_jax.serving.backlog import Backlog, Job
from grpo_jax.serving.ledger import Ledger, Receipt
from grpo_jax.serving.workers import Workers
from grpo_jax.types import Entry, Message

_MAX_IN_RAM = 5000  # Replies, to follow conversations by while the database fails.
_MAX_CLAIMS = 8  # Tries at a link, which requests that are alike may take at the same moment.
_TICK = 1e-6
_FAILED = "memory_failed"

_log = logging.getLogger(__name__)


def alias_of(tenant: str, name: Any) -> str:
    """Returns the digest by which a name leads to a round. No other tenant finds it."""
    return digest([tenant, name])


def round_of(receipt: Receipt, episode: EpisodeState) -> Round:
    """Returns the round that a receipt describes."""
    return Round(
        episode,
        asked=receipt.asked,
        previous=receipt.previous,
        tool_choice=receipt.tool_choice,
        id=receipt.branch,
        is_answered=bool(receipt.is_answered),
        replied=receipt.replied,
        is_rated=bool(receipt.is_rated),
        entry=receipt.entry,
    )


@dataclass(eq=False)
class OpenTurn:
    """Holds one request's place in its conversation, until the request has ended.

    Attributes:
      began: orders the episode's requests. The state that the latest one leaves is kept.
      is_stored: whether the ledger had the round when the request came.
      is_lost: whether the ledger could not be read, so that the episode's state may be stale.
      aliases: those that should lead to the round.
      seen: `Round.replied` as this request last read or wrote it.
      earlier: `Round.entry` before its first write, which stands if its reply is not whole.
      reply: the digests of its reply, once they have been written.
      entry: what its latest whole reply has made of the round.
    """

    tenant: str
    thread: Thread
    round: Round
    began: float = field(default_factory=time.time)
    is_stored: bool = False
    is_lost: bool = False
    aliases: list[str] = field(default_factory=list)
    seen: float = field(init=False)
    earlier: str | None = None
    has_written: bool = False
    reply: ReplyDigests | None = None
    entry: Entry | None = None

    def __post_init__(self) -> None:
        self.seen = self.round.replied


class Episodes:
    """Places requests in their conversations, and stores their turns. No request's method raises.

    Args:
      workers: run the reads and writes that a request waits for.
      later: run the work that follows a reply.

    Attributes:
      backlog: writes the turns.
      forgets: `Store.forgets` as it was last read.
    """

    def __init__(self, reuse: Reuse, ledger: Ledger, workers: Workers, later: Workers) -> None:
        self._reuse, self._ledger, self._workers, self._later = reuse, ledger, workers, later
        self._in_ram = Conversations(_MAX_IN_RAM)
        self.backlog, self.forgets = Backlog(workers, later), reuse.store.forgets
        self._unanswered = Recent[None](_MAX_IN_RAM)  # The ids of rounds that it has left open.
        self._tasks: set[asyncio.Task[None]] = set()

    def use(self, reuse: Reuse, ledger: Ledger) -> None:
        """Goes on with another engine and ledger, to which the backlog is then written too."""
        self._reuse, self._ledger = reuse, ledger

    async def begin(self, tenant: str, thread: Thread, conversation_id: str) -> OpenTurn:
        """Returns a request's place in its conversation."""
        backlog = self.backlog
        if backlog.is_behind and (unwritten := backlog.of(self._in_ram.episode_of(thread))):
            turn = OpenTurn(tenant, thread, self._in_ram.follow(thread), is_lost=unwritten.is_lost)
        else:
            try:
                turn = await self._read(tenant, thread, conversation_id)
            except Exception as error:
                self._warn("A conversation could not be looked up", error)
                turn = OpenTurn(tenant, thread, self._in_ram.follow(thread), is_lost=True)
        if conversation_id:
            turn.aliases.append(alias_of(tenant, ["conversation", conversation_id]))
        return turn

    def without_memory(self, turn: OpenTurn, request: ChatRequest, size: int) -> Exchange | None:
        """Returns the exchange of a request that memory has failed on, so that it is still stored.

        Returns None once the backlog holds too much text. `size` is the request's, in bytes.
        """
        if not self.backlog.make_room(size):
            return None
        if (episode := turn.round.episode).since is None:
            # If its beginning cannot be looked up, any forget may have come after it.
            episode.since = 0 if turn.is_lost and turn.thread.replies else self.forgets
        return self._reuse.begin(request, episode, None, turn.round)

    async def save(
        self,
        turn: OpenTurn,
        exchange: Exchange | None = None,
        reply: Message | None = None,
        *,
        to_judge: bool = False,
        claim: str = "",
    ) -> bool:
        """Stores a turn as it stands. Call it before the agent has the reply, as it may go on.

        Args:
          exchange: the engine's record of the turn, unless the request bypassed the memory.
          reply: the reply so far, whole or not, by which the next request will be known.
          to_judge: whether the judge should rate the round if the caller does not.
          claim: a completion's id, for which the result is that of `claim`.
        """
        digests = self._in_ram.note_reply(turn.thread, turn.round, reply) if reply else None
        whole = exchange.reply if exchange else None
        alias = claim and alias_of(turn.tenant, claim)
        write = functools.partial(
            self._write, turn, replace(turn.round), digests, exchange, whole, to_judge, alias
        )
        if claim:
            return await self.claim(turn, claim, write)
        await self._run(turn, write)
        return True

    async def claim(self, turn: OpenTurn, id: str, *first: Job) -> bool:
        """Returns whether a completion's id is new to the tenant. If so, it names the round."""
        alias, is_new = alias_of(turn.tenant, id), []

        def claim() -> None:
            if alias not in turn.aliases and self._ledger.claim(alias, turn.round.id):
                turn.aliases.append(alias)
            is_new.append(alias in turn.aliases)

        await self._run(turn, *first, claim, alias=alias)
        return is_new[0] if is_new else not may_repeat(id)

    async def note_repeated(self, turn: OpenTurn, id: str) -> None:
        """Notes an id that now names more than one reply."""
        alias = alias_of(turn.tenant, ["repeated", id])
        await self._run(turn, lambda: self._ledger.claim(alias, turn.round.id))

    def end(self, turn: OpenTurn, saving: Coroutine[Any, Any, Any] | None = None) -> None:
        """Starts what follows a request: `saving`, and making an entry of a round that is over."""
        if saving or (turn.entry and turn.round.is_answered):
            task = asyncio.create_task(self._finish(turn, saving))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if turn.round.is_answered:
            self._unanswered.pop(turn.round.id, None)
        else:
            self._unanswered.keep(turn.round.id, None)

    async def close(self) -> None:
        """Writes what is left, and makes entries of the rounds that this process has left open."""

        def promote(rounds: list[str]) -> None:
            for receipt in self._ledger.receipts(rounds):
                drafts.promote(self._reuse.store, receipt)

        await asyncio.gather(*self._tasks)
        try:
            await self.backlog.retry()
            await self._later.run(promote, list(self._unanswered))
        except Exception as error:
            _log.warning("The last turns could not be stored: %r", error)

    async def _read(self, tenant: str, thread: Thread, conversation_id: str) -> OpenTurn:
        if thread.replies or thread.episode:
            return await self._workers.run(self._place, tenant, thread, conversation_id)
        return OpenTurn(tenant, thread, next_round(thread, None, None, None))

    def _place(self, tenant: str, thread: Thread, conversation_id: str) -> OpenTurn:
        ledger = self._ledger
        by_key, stored = ledger.links(thread.replies), None
        for _ in range(_MAX_CLAIMS):
            link, reply = find_link(thread, by_key) or (None, None)
            if not (link and reply) or link.next is not None:
                break
            is_ours, found = ledger.go_on_from(tenant, link, reply.next)
            if is_ours:
                stored = found
                break
        id, branch = (link.episode, link.round.branch) if link else (thread.episode, "")
        if not (id and (stored := stored or ledger.episode(tenant, id, branch))):
            turn = OpenTurn(tenant, thread, next_round(thread, None, None, None))
            if conversation_id and ledger.find(
                [alias_of(tenant, ["conversation", conversation_id])]
            ):
                turn.aliases.append(alias_of(tenant, ["repeated", conversation_id]))  # Another's.
            return turn
        episode = EpisodeState.from_json(id, json.loads(stored.state))
        rounds = {receipt.branch: round_of(receipt, episode) for receipt in stored.receipts}
        round = next_round(thread, reply, rounds.get(branch), rounds[stored.receipts[0].branch])
        began = max(time.time(), stored.touched + _TICK)  # Hosts' clocks may differ.
        return OpenTurn(tenant, thread, round, began, is_stored=round.id in rounds)

    async def _run(self, turn: OpenTurn, *jobs: Job, alias: str = "") -> None:
        """Writes after all that the episode is waiting for, or else joins the backlog."""
        try:
            aliases = [*turn.aliases, alias]
            await self.backlog.write(turn.round.episode.id, jobs, aliases, turn.is_lost)
        except Exception as error:
            self._warn("A turn could not be stored yet", error)

    def _write(
        self,
        turn: OpenTurn,
        round: Round,
        reply: ReplyDigests | None,
        exchange: Exchange | None,
        whole: Message | None,
        to_judge: bool,
        claim: str,
    ) -> None:
        """Writes a turn's draft, and then its round as it was at that moment."""
        episode, store = round.episode, self._reuse.store
        if not turn.has_written:
            turn.earlier, turn.has_written = turn.round.entry, True
        entry = self._entry(turn, exchange, whole) if exchange and whole else None
        if episode.entries and not (entry or episode.is_forgotten):
            # No draft will be refused, so only the ledger can tell of a forget during the request.
            stored = self._ledger.episode(turn.tenant, episode.id, "")
            episode.is_forgotten |= bool(stored and json.loads(stored.state).get("is_forgotten"))
        if exchange and exchange.decision.code != _FAILED:
            episode.lookups = self._reuse.lookups.state_of(episode.id) or episode.lookups
        due = time.time() + (0 if round.is_answered else drafts.QUIET_SECONDS)
        is_new = reply is not None and reply != turn.reply  # A stream may report it again.
        while True:
            if exchange and entry:
                drafts.write(store, turn.round.id, entry, episode, (exchange.request, whole))
            id = FORGOTTEN if episode.is_forgotten else entry.id if entry else turn.earlier
            receipt = _receipt_of(round, turn, id)
            state = (0.0 if turn.is_lost else turn.began, json.dumps(episode.to_json()))
            awaits = due if to_judge and entry and not episode.is_forgotten else None
            is_added, is_claimed = self._ledger.add(
                receipt, turn.seen, state, turn.aliases, awaits, reply, is_new, claim
            )
            if is_added:
                turn.aliases += [claim] * is_claimed
                break
            if not is_new:  # The conversation has gone on, and this would add nothing to it.
                return
            # The same request was sent twice at once, and each reply has its own rating.
            turn.round.id, turn.earlier = turn.round.again().id, None
        turn.round.entry, turn.seen, turn.reply = id, round.replied, reply or turn.reply
        # A write that is repeated may have no reply yet, and must not make the next one seem new.
        turn.entry = None if episode.is_forgotten else entry or turn.entry

    def _entry(self, turn: OpenTurn, exchange: Exchange, reply: Message) -> Entry | None:
        """Returns the entry that a whole reply makes, and learns from the reply."""
        reuse, request = self._reuse, exchange.request
        if exchange.episode.is_forgotten:
            return None
        if exchange.decision.code == _FAILED and reuse.rollout == "off":  # It may have been then.
            return None
        try:
            ended = request.ended_by(reply)
            entry = to_entry(
                ended, request.context, request.model, None, reuse.redact, request.prompt
            )
        except Exception as error:  # The redaction has failed, and would again.
            _log.warning("A turn could not be stored: %r", error)
            return None
        exchange.episode.add_entry(entry.id)
        if reply.action == "regenerate" and exchange.decision.code != _FAILED:
            try:
                reuse.learn(exchange)
            except Exception as error:
                _log.warning("A turn could not be learned from: %r", error)
        if not reply.tool_calls and not (turn.entry and turn.entry.id == entry.id):
            reuse.note_given_twice(entry)
            turn.entry = entry
        return entry

    async def _finish(self, turn: OpenTurn, saving: Coroutine[Any, Any, Any] | None) -> None:
        if saving:
            await saving
        episode = turn.round.episode
        if turn.entry and turn.round.is_answered and turn.entry.id == turn.round.entry:
            draft = drafts.Draft(turn.entry, episode.id, episode.since)
            try:
                await self._later.run(draft.promote, self._reuse.store)
            except Exception as error:  # The sweep will do it.
                self._warn("A round could not be made an entry yet", error)

    def _warn(self, what: str, error: Exception) -> None:
        if not self._workers.is_paused:  # The breaker has said so once.
            _log.warning("%s: %r", what, error)


def _receipt_of(round: Round, turn: OpenTurn, entry: str | None) -> Receipt:
    return Receipt(
        branch=turn.round.id,
        episode=round.episode.id,
        tenant=turn.tenant,
        entry=entry,
        mode=round.episode.mode,
        tool_choice=round.tool_choice,
        is_answered=round.is_answered,
        asked=round.asked,
        previous=round.previous,
        replied=round.replied,
        is_rated=round.is_rated,
    )
