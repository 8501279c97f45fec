"""Holds the state that all requests share, keeps it up to date, and shows it as a status page."""

import asyncio
import collections
import importlib.resources
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from grpo_jax.clients.costs import Prices
from grpo_jax.reuse import Rollout
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.handover import Providers
from grpo_jax.reuse.tracking import EpisodeState
from grpo_jax.serving.accounts import Accounts, Metrics, report
from grpo_jax.serving.episodes import OpenEpisodes
from grpo_jax.serving.ledger import Ledger, Workers
from grpo_jax.serving.responses_wire import StoredResponses
from grpo_jax.serving.tenants import Keys

_THREADS = 2  # One embeds while the other runs Python. More would only contend for the GIL.
_TIMEOUT_SECONDS = 5.0
_TASK_SECONDS = 1.0
_MAX_RECENT = 2000
_CHECKED_AT_ONCE = 50  # After a forget. Requests get a worker between two batches.
# Escaping keeps stored text as text. This is for the case that it should fail.
PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'",
    "x-frame-options": "deny",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}
_MAX_SHOWN = 50

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecentDecision:
    """Holds one row of the status page."""

    tenant: str
    time: float
    episode: str
    query: str
    action: str
    reason: str
    forgets: int  # `Store.forgets` when it was made.


class Service:
    """Holds the engine, the ledger and the state that all requests share.

    The ledger's rollout replaces the engine's. A request that waits over `timeout` seconds for the
    memory goes upstream.
    """

    def __init__(
        self,
        reuse: Reuse,
        ledger: Ledger,
        *,
        replayable_tools: Collection[str] = (),
        prices: Prices | None = None,
        timeout: float = _TIMEOUT_SECONDS,
    ) -> None:
        self.reuse, self.ledger, self.replayable = reuse, ledger, frozenset(replayable_tools)
        self.workers, self.metrics = Workers(_THREADS, timeout), Metrics()
        self.episodes = OpenEpisodes(reuse, ledger, self.workers)
        self.accounts = Accounts(prices or {}, self.metrics)
        self.recent = collections.deque[RecentDecision](maxlen=_MAX_RECENT)
        self.keys, self.responses = Keys(ledger, self.workers), StoredResponses()
        self.providers = Providers()
        self._forgets, self._forgetting = reuse.store.forgets, asyncio.Lock()
        self._is_swept = True  # Whether all the text in RAM has been checked against those.
        self.metrics.trainings.set_function(reuse.trainings)
        self.has_judge = False
        self._roll_out(ledger.rollout())

    async def run_background_tasks(self) -> None:
        """Repeats each task until cancelled, and apart, so that none can stall the off switch."""

        async def repeat(task: Callable[[], Awaitable[None]]) -> None:
            while True:
                await asyncio.sleep(_TASK_SECONDS)
                try:
                    await task()
                except Exception as error:
                    _log.warning("%s failed: %r", task.__name__, error)

        tasks = (
            self._read_rollout,
            self.write_tallies,
            self.keys.write,
            self.episodes.save_quiet,
            self.drop_forgotten,
        )
        await asyncio.gather(*map(repeat, tasks))

    async def write_tallies(self) -> None:
        """Moves the amounts that have gathered to the ledger and the metrics."""
        if not (amounts := self.accounts.take()):
            return
        for (_, mode, name), amount in amounts.items():
            if mode in ("live", "shadow"):
                self.metrics.tallies.labels(mode, name).inc(amount)
        try:
            await self.workers.run(self.ledger.count, amounts)
        except Exception as error:
            _log.warning("The last second's tallies could not be stored: %r", error)

    def show(self, recent: RecentDecision) -> None:
        """Adds a decision to the status page, unless there has been a forget since it was made."""
        if recent.forgets >= self._forgets:
            self.recent.append(recent)

    async def drop_forgotten(self) -> None:
        """Drops the text in RAM that any process has forgotten."""
        async with self._forgetting:
            forgets = await self.workers.run(self._count_forgets)
            if forgets != self._forgets:
                self._forgets, self._is_swept = forgets, False
                # Only the start of a query is kept, so a search could miss a name.
                earlier, self.recent = self.recent, collections.deque(maxlen=_MAX_RECENT)
                self.recent += (recent for recent in earlier if recent.forgets >= forgets)
            if not self._is_swept:
                self._is_swept = True  # Before the sweep, since new text may come during it.
                try:
                    await self._sweep()
                except BaseException:
                    self._is_swept = False
                    raise

    def note_new_text(self, episode: EpisodeState) -> None:
        """Notes new text in RAM, which needs a check if its episode began before a forget."""
        if episode.since is not None and episode.since < self._forgets:
            self._is_swept = False

    async def close(self) -> None:
        """Stores the open episodes, tallies and verdicts, and closes the ledger and the engine."""
        await self.episodes.close()
        await self.write_tallies()
        await self.keys.write()
        self.workers.close()
        self.ledger.close()
        self.reuse.close(wait=False)

    def _count_forgets(self) -> int:
        self.reuse.drop_forgotten()
        return self.reuse.store.forgets

    async def _sweep(self) -> None:
        held = self.episodes.held() + self.responses.held()
        for start in range(0, len(held), _CHECKED_AT_ONCE):
            await self.workers.run(self._check, held[start : start + _CHECKED_AT_ONCE])
        self.episodes.drop_forgotten()
        self.responses.drop_forgotten()

    def _check(self, held: Sequence[tuple[EpisodeState, Any]]) -> None:
        for episode, text in held:
            episode.check_forgotten(self.reuse.store, text)

    async def _read_rollout(self) -> None:
        self._roll_out(await asyncio.to_thread(self.ledger.rollout))  # The workers may be stuck.

    def _roll_out(self, rollout: Rollout) -> None:
        self.reuse.rollout = rollout
        self.metrics.rollout.set(-1 if rollout == "off" else rollout)


async def status_of(service: Service, tenant: str, shows_queries: bool) -> dict[str, Any]:
    """Returns the tenant's figures, and with `shows_queries` its recent decisions too."""
    await service.write_tallies()
    found = await service.workers.run(report, service.ledger, tenant)
    await service.drop_forgotten()
    notes = [note for note in reversed(service.recent) if shows_queries and note.tenant == tenant]
    recent = [
        {"time": time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(note.time))}
        | {"trajectory_id": note.episode, "query": note.query}
        | {"action": note.action, "reason": note.reason}
        for note in notes[:_MAX_SHOWN]
    ]
    reuse = service.reuse
    budgets = {"error_budget": reuse.error_budget, "waste_budget": reuse.waste_budget}
    settings = {"rollout": reuse.rollout} | budgets
    shown = {"recent": recent, "recent_hidden": not shows_queries}
    return {"tenant": tenant} | settings | found | shown


def render(status: dict[str, Any]) -> str:
    """Returns the status as a page of HTML."""
    source = importlib.resources.files(__package__).joinpath("status.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True).render(status=status)
