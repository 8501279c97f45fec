"""Holds what all of a process's requests share, and keeps it in step with the store."""

import asyncio
import logging
import tempfile
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Self

from grpo_jax.clients.costs import Prices
from grpo_jax.memory.held import RESPONSE
from grpo_jax.memory.store import Store
from grpo_jax.reuse import Rollout
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.handover import Providers
from grpo_jax.serving import drafts, stored_responses
from grpo_jax.serving.accounts import Accounts, Metrics
from grpo_jax.serving.batches import Batches
from grpo_jax.serving.episodes import Episodes
from grpo_jax.serving.lane import Lane
from grpo_jax.serving.ledger import Ledger
from grpo_jax.serving.status import Figures
from grpo_jax.serving.tenants import Keys
from grpo_jax.serving.workers import Breaker, Workers
from grpo_jax.types import StoreUnavailable

Open = Callable[[], tuple[Reuse, Ledger]]

_THREADS = 2  # The second runs only while the first has a long job.
_THREADS_FOR_A_SERVER = 4  # These also wait for the network.
_TIMEOUT_SECONDS = 5.0
# For a turn's read or write, a probe, and work that nobody waits for. A longer timeout scales them.
_LEDGER_TIMEOUT, _PROBE_TIMEOUT, _LATER_TIMEOUT = 2.0, 1.0, 30.0
_PROBE_SECONDS, _TASK_SECONDS, _TRIM_SECONDS = 0.4, 0.5, 60
_OPEN_SECONDS = 1.0
_DAY = 86_400

_log = logging.getLogger(__name__)


class Service:
    """Holds the engine, the ledger and the threads that requests share.

    The ledger's rollout replaces the engine's. A request that waits over `timeout` seconds for a
    decision goes upstream. `once_open` sets `opening`.

    Attributes:
      workers: run the engine.
      ledger_workers: run short reads and writes, which must not wait while a partition loads.
      later: run the work that no request waits for. The breaker does not pause them.
      disk_workers: wait for an SQLite file to reach the disk, while the others go on.
    """

    def __init__(
        self,
        reuse: Reuse,
        ledger: Ledger,
        *,
        replayable_tools: Collection[str] = (),
        prices: Prices | None = None,
        timeout: float = _TIMEOUT_SECONDS,
        opening: Open | None = None,
    ) -> None:
        self.reuse, self.ledger, self.replayable = reuse, ledger, frozenset(replayable_tools)
        lane = Lane() if reuse.store.file and not opening else None
        threads = _THREADS if lane else _THREADS_FOR_A_SERVER
        self._opening, scale = opening, max(timeout / _TIMEOUT_SECONDS, 1)
        self.workers = Workers(threads, timeout, is_urgent=True, lane=lane)
        self.ledger_workers = Workers(threads, scale * _LEDGER_TIMEOUT, is_urgent=True, lane=lane)
        self.later = Workers(threads, scale * _LATER_TIMEOUT, lane=lane)
        self.disk_workers = Workers(_THREADS_FOR_A_SERVER, timeout)
        self.breaker = Breaker(scale * _PROBE_TIMEOUT, self.workers, self.ledger_workers)
        self.batches = Batches(self.workers)
        self.episodes = Episodes(reuse, ledger, self.ledger_workers, self.later)
        self.keys, self.providers = Keys(ledger, self.ledger_workers), Providers()
        self.metrics = Metrics()
        self.accounts = Accounts(prices or {}, self.metrics)
        self.figures = Figures(reuse.store, ledger, self.accounts)
        self.has_judge = False
        self._roll_out(ledger.rollout())
        self.update_gauges()

    @classmethod
    def once_open(cls, opening: Open, **options: Any) -> Self:
        """Returns the service of what `opening` returns, even if the database is down.

        It then starts as in any outage, on an empty stand-in, and calls `opening` until that works.
        """
        try:
            return cls(*opening(), **options)
        except StoreUnavailable as error:
            with tempfile.TemporaryDirectory() as folder:  # The open breaker keeps it unused.
                reuse, ledger = Reuse(Store(folder, "hashing")), Ledger(folder)
                service = cls(reuse, ledger, opening=opening, **options)
            service.breaker.note_failure(error)
            service.update_gauges()
            return service

    @property
    def recovered_at(self) -> float:
        """Returns when the last outage ended, or 0. A quick restart fails no probe, but counts."""
        return max(self.breaker.closed_at, self.ledger.database.interrupted_at)

    async def run_background_tasks(self) -> None:
        """Repeats each task until cancelled, and apart, so that none can stall the off switch."""

        async def watch() -> None:
            if self._opening:
                await self._leave_stand_in(self._opening)
            database, repeated_for = self.ledger.database, 0.0
            while True:
                await asyncio.sleep(_PROBE_SECONDS)
                if (rollout := await self.breaker.probe(self.ledger.rollout)) is not None:
                    self._roll_out(rollout)
                if rollout is None or database.interrupted_at != repeated_for:
                    repeated_for = database.interrupted_at
                    self.episodes.backlog.repeat_latest()
                self.update_gauges()

        async def repeat(what: str, seconds: float, task: Callable[[], Awaitable[None]]) -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    if self.breaker.is_reachable:
                        await task()
                except Exception as error:
                    _log.warning("%s failed: %r", what, error)

        later = self.later
        await asyncio.gather(
            watch(),
            repeat("Storing the verdicts on keys", _TASK_SECONDS, lambda: self.keys.write(later)),
            repeat("Storing the backlog", _TASK_SECONDS, self.episodes.backlog.retry),
            repeat("Storing the figures", _TASK_SECONDS, lambda: self.figures.write(later)),
            repeat("Storing quiet rounds", 2 * _TASK_SECONDS, lambda: later.run(self._sweep)),
            repeat("Deleting old rows", _TRIM_SECONDS, lambda: later.run(self._trim)),
        )

    def check_databases(self) -> None:
        """Reads from the store and from the ledger, and raises if either fails."""
        _ = self.reuse.store.state, self.ledger.rollout()

    def update_gauges(self) -> None:
        """Sets the metrics that are read from the engine and the breaker."""
        self.metrics.trainings.set(self.reuse.trainings())
        self.metrics.lookup_trainings.set(self.reuse.lookups.trainings)
        self.metrics.ready.set(not self.breaker.is_open)

    async def close(self) -> None:
        """Stores what is still in RAM, and closes the ledger and the engine."""
        try:
            if not self._opening:
                if self.episodes.backlog.is_behind:  # The rollout may have been off meanwhile.
                    self._roll_out(await self.later.run(self.ledger.rollout))
                await self.episodes.close()
                await self.keys.write(self.later)
                await self.figures.write(self.later)
        except Exception as error:
            _log.warning("The last turns, verdicts or figures could not be stored: %r", error)
        for threads in (self.workers, self.ledger_workers, self.later, self.disk_workers):
            threads.close()
        self.breaker.close()
        self.ledger.close()
        self.reuse.close(wait=False)

    async def _leave_stand_in(self, opening: Open) -> None:
        reported = ""
        while self._opening:
            await asyncio.sleep(_OPEN_SECONDS)
            try:
                reuse, ledger = await asyncio.to_thread(opening)
                self._opening = None
            except Exception as error:  # A wrong password, say, shows only once the server is up.
                if reported != (reported := repr(error)):
                    _log.warning("The store cannot be opened yet: %s", reported)
        self.ledger.close()
        self.reuse.close()
        self.reuse, self.ledger, self.keys.ledger = reuse, ledger, ledger
        self.episodes.use(reuse, ledger)
        self.figures.use(reuse.store, ledger)

    def _sweep(self) -> None:
        self.reuse.drop_forgotten()
        self.episodes.forgets = self.reuse.store.forgets
        drafts.sweep(self.reuse.store, self.ledger)

    def _trim(self) -> None:
        cutoff = time.time() - stored_responses.MAX_DAYS * _DAY
        self.reuse.store.held.trim(RESPONSE, stored_responses.MAX_KEPT, cutoff)
        self.figures.trim()
        self.ledger.trim()

    def _roll_out(self, rollout: Rollout) -> None:
        self.reuse.rollout = rollout
        self.metrics.rollout.set(-1 if rollout == "off" else rollout)
