"""Writes each episode's turns in order, and keeps in RAM those that cannot be written yet."""

import collections
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from grpo_jax.serving.workers import Workers

Job = Callable[[], object]  # It waits for the database, and may be run more than once.

_MAX_EPISODES, _MAX_SECONDS = 10_000, 3600
_MAX_BYTES = 64 * 2**20  # Of the requests whose text waits in it.
# A database that crashes loses its latest commits, since only ratings wait for the disk.
_REPEATED_SECONDS = 3


@dataclass(eq=False)
class Unwritten:
    """Holds the writes that one episode is waiting for.

    Attributes:
      repeated, jobs: those that a crash may have undone, and then the new ones.
      aliases: those that they will store, by which a rating finds them.
      is_lost: whether the episode was followed in RAM, since the ledger could not be read.
    """

    repeated: collections.deque[Job] = field(default_factory=collections.deque)
    jobs: collections.deque[Job] = field(default_factory=collections.deque)
    aliases: set[str] = field(default_factory=set)
    is_lost: bool = False
    has_failed: bool = False
    since: float = field(default_factory=time.monotonic)
    _writing: threading.Lock = field(default_factory=threading.Lock)

    def write(self) -> None:
        """Runs the jobs in order. One that raises stays first."""
        with self._writing:
            while queue := self.repeated or self.jobs:
                (job := queue[0])()
                queue.remove(job)


class Backlog:
    """Holds the unwritten turns of each episode. Only the event loop may call it.

    Args:
      workers: run the writes that a request waits for.
      later: run the writes that are tried again.
    """

    def __init__(self, workers: Workers, later: Workers) -> None:
        self._workers, self._later, self._bytes = workers, later, 0
        self._by_episode: dict[str, Unwritten] = {}
        self._written = collections.deque[tuple[float, str, Sequence[Job], Collection[str]]]()

    @property
    def is_behind(self) -> bool:
        """Returns whether any write is waiting for another try."""
        return any(unwritten.has_failed for unwritten in self._by_episode.values())

    def of(self, episode: str) -> Unwritten | None:
        """Returns what an episode is waiting for, if anything."""
        return self._by_episode.get(episode)

    def make_room(self, size: int) -> bool:
        """Counts `size` bytes of text that will have to wait, and returns whether they fit."""
        if fits := self._bytes + size <= _MAX_BYTES:
            self._bytes += size
        return fits

    async def write(
        self, episode: str, jobs: Sequence[Job], aliases: Collection[str], is_lost: bool
    ) -> None:
        """Runs jobs after all that the episode is waiting for. If that raises, they are kept."""
        unwritten = self._by_episode.setdefault(episode, Unwritten())
        unwritten.jobs += jobs
        unwritten.aliases.update(aliases)
        unwritten.is_lost |= is_lost
        if len(self._by_episode) > _MAX_EPISODES:
            del self._by_episode[next(iter(self._by_episode))]
        await self._drain(episode, unwritten, self._workers)
        self._written.append((time.monotonic(), episode, jobs, aliases))

    def repeat_latest(self) -> None:
        """Takes back the latest writes, since the database may have crashed."""
        while self._written:
            _, episode, jobs, aliases = self._written.pop()
            unwritten = self._by_episode.setdefault(episode, Unwritten())
            unwritten.repeated.extendleft(reversed(jobs))
            unwritten.aliases.update(aliases)
            unwritten.has_failed = True

    async def catch_up(self, id: str, aliases: Collection[str]) -> None:
        """Writes what the episode with this id or one of these aliases is waiting for."""
        for episode, unwritten in list(self._by_episode.items()):
            if episode == id or not unwritten.aliases.isdisjoint(aliases):
                await self._drain(episode, unwritten, self._workers)

    async def retry(self) -> None:
        """Tries again all that has failed. Raises at the first write that fails again."""
        while self._written and self._written[0][0] < time.monotonic() - _REPEATED_SECONDS:
            self._written.popleft()
        for episode, unwritten in list(self._by_episode.items()):
            if time.monotonic() - unwritten.since > _MAX_SECONDS:
                self._by_episode.pop(episode, None)
            elif unwritten.has_failed:
                try:
                    await self._drain(episode, unwritten, self._later)
                finally:  # It goes to the back, so that it cannot keep the others waiting.
                    if left := self._by_episode.pop(episode, None):
                        self._by_episode[episode] = left
        self._bytes = 0

    async def _drain(self, episode: str, unwritten: Unwritten, workers: Workers) -> None:
        try:
            await workers.run(unwritten.write)
        except BaseException:
            unwritten.has_failed = True
            raise
        if not (unwritten.repeated or unwritten.jobs) and self.of(episode) is unwritten:
            del self._by_episode[episode]
