"""Links HTTP requests into episodes, and stores each when it ends, falls quiet or is rated."""

import asyncio
import collections
import logging
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.tracking import EpisodeState, Exchange, may_repeat
from grpo_jax.serving.ledger import Ledger, Receipt, Workers

_QUIET_SECONDS = 30
_MAX_IN_MEMORY = 5000
_FORGOTTEN = "forgotten"  # In a receipt, in place of an entry's id. No store has such an entry.

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class EpisodeBranch:
    """One line of an episode's turns. A turn that is asked for twice begins another.

    Attributes:
      episode: what all the episode's branches share.
      opening: a digest of its system prompt, which tells apart episodes whose calls share an id.
      last_turn: the latest exchange with a whole reply, which is what gets stored.
      to_judge: whether the judge should rate it if the caller does not.
      awaited: the alias that its next request will have.
      requests: how many are under way.
      version: rises at each change.
    """

    episode: EpisodeState
    tenant: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_answered: bool = False
    opening: str | None = None
    last_turn: Exchange | None = None
    to_judge: bool = False
    aliases: list[str] = field(default_factory=list)
    awaited: str | None = None
    requests: int = 0
    version: int = 0
    touched: float = 0.0
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)


class OpenEpisodes:
    """Finds a branch by an alias: its episode's id, a completion's id, or the calls that it awaits.

    An alias is a digest that includes the tenant, so no other tenant finds it.
    """

    def __init__(self, reuse: Reuse, ledger: Ledger, workers: Workers) -> None:
        self._reuse, self._ledger, self._workers = reuse, ledger, workers
        self._open: dict[EpisodeBranch, None] = {}
        self._by_alias: dict[str, list[EpisodeBranch]] = collections.defaultdict(list)
        self._claiming: set[str] = set()
        self._saves: set[asyncio.Task[None]] = set()

    async def begin_turn(self, tenant: str, link: Any | None, opening: str | None) -> EpisodeBranch:
        """Returns the branch that awaited this request, or a new one. `end_turn` must follow."""
        branch = None if link is None else await self._find(digest([tenant, link]), opening)
        if branch and (branch.is_answered or (branch.requests and not branch.awaited)):
            branch = EpisodeBranch(branch.episode, tenant)  # Each reply has a rating of its own.
        elif branch is None:
            branch = EpisodeBranch(EpisodeState(), tenant)
            self.add_alias(branch, branch.episode.id)
        self._open[branch] = None
        branch.awaited, branch.opening = None, opening
        branch.requests += 1
        branch.version += 1
        return branch

    def end_turn(self, branch: EpisodeBranch) -> None:
        """Notes that a request has ended, and starts to store the branch if it is answered."""
        branch.requests -= 1
        branch.touched = time.monotonic()
        if branch.is_answered:
            task = asyncio.create_task(self._try_to_save(branch))
            self._saves.add(task)
            task.add_done_callback(self._saves.discard)

    def add_alias(self, branch: EpisodeBranch, name: Any) -> str:
        """Makes `name` lead to the branch, and returns the alias that stands for it."""
        alias = digest([branch.tenant, name])
        branch.version += 1
        if alias not in branch.aliases:
            branch.aliases.append(alias)
            self._by_alias[alias].append(branch)
        return alias

    async def claim(self, branch: EpisodeBranch, id: str) -> bool:
        """Returns whether a completion's id is new to the tenant. If so, it names the branch."""
        alias = digest([branch.tenant, id])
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
            self.add_alias(branch, id)
        return not is_taken

    def note_repeated(self, branch: EpisodeBranch, id: str) -> None:
        """Notes an id that a client now holds for more than one reply."""
        self.add_alias(branch, ["repeated", id])

    async def is_repeated(self, tenant: str, id: str) -> bool:
        """Returns whether the tenant holds this id for more than one reply."""
        return await self._is_known(digest([tenant, ["repeated", id]]))

    async def receipt(self, tenant: str, name: str) -> Receipt | None:
        """Stores the branch that an id names if it is still open, and returns its receipt."""
        alias = digest([tenant, name])
        if found := self._by_alias.get(alias):
            await self._save(found[-1])
        return await self._workers.run(self._ledger.find, alias)

    async def save_quiet(self, seconds: float = _QUIET_SECONDS) -> None:
        """Stores the branches that have been idle, since an episode may end at a tool call."""
        since = time.monotonic() - seconds
        for branch in [branch for branch in self._open if not branch.requests]:
            is_crowded = len(self._open) > _MAX_IN_MEMORY
            if branch.touched <= since or is_crowded:
                await self._try_to_save(branch)
            if is_crowded:
                self._drop(branch)

    def held(self) -> list[tuple[EpisodeState, Any]]:
        """Returns all the text that is kept, with the episode that each part came from."""
        return [(b.episode, b.last_turn.text) for b in self._open if b.last_turn]

    def drop_forgotten(self) -> None:
        """Drops the text of the episodes that are marked as forgotten."""
        for branch in self._open:
            if branch.episode.is_forgotten:
                branch.last_turn = None

    async def _is_known(self, alias: str) -> bool:
        return alias in self._by_alias or bool(await self._workers.run(self._ledger.find, alias))

    async def _find(self, alias: str, opening: str | None) -> EpisodeBranch | None:
        if found := self._by_alias.get(alias):
            return max(found[::-1], key=lambda b: (b.awaited == alias, b.opening == opening))
        try:
            receipt = await self._workers.run(self._ledger.find, alias)
        except Exception as error:
            _log.warning("An episode could not be looked up: %r", error)
            return None
        if receipt is None:
            return None
        episode = EpisodeState(
            receipt.episode,
            since=receipt.forgets,
            is_forgotten=receipt.entry == _FORGOTTEN,
            tool_choice=receipt.tool_choice,
            mode=receipt.mode,
        )
        episode.add_entry(receipt.entry)
        return EpisodeBranch(episode, receipt.tenant, receipt.branch, receipt.is_answered)

    async def _try_to_save(self, branch: EpisodeBranch) -> None:
        try:
            await self._save(branch)
        except Exception as error:
            branch.touched = time.monotonic()
            _log.warning("An episode could not be stored yet: %r", error)

    async def _save(self, branch: EpisodeBranch) -> None:
        def write(turn: Exchange | None, aliases: list[str]) -> None:
            episode, entry = branch.episode, self._reuse.record_exchange(turn) if turn else None
            receipt = Receipt(
                branch.id,
                episode.id,
                branch.tenant,
                _FORGOTTEN if episode.is_forgotten else entry,
                episode.mode,
                episode.tool_choice,
                branch.is_answered,
                self._reuse.store.forgets if episode.since is None else episode.since,
            )
            self._ledger.add(receipt, aliases, branch.to_judge and bool(entry))

        async with branch.saving:
            if branch in self._open:
                version = branch.version
                await self._workers.run(write, branch.last_turn, list(branch.aliases))
                if branch.version == version:
                    self._drop(branch)

    def _drop(self, branch: EpisodeBranch) -> None:
        if branch in self._open and not branch.requests:
            del self._open[branch]
            for alias in branch.aliases:
                self._by_alias[alias].remove(branch)
                if not self._by_alias[alias]:
                    del self._by_alias[alias]
