"""The parts that all requests share, and the chores that keep them up to date."""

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
from grpo_jax.reuse.engine import Origin, Reuse
from grpo_jax.reuse.handover import Providers
from grpo_jax.reuse.recall import Offer
from grpo_jax.serving.accounts import Accounts, Metrics, report
from grpo_jax.serving.episodes import Episode, Episodes
from grpo_jax.serving.ledger import Ledger, Rollout, Workers
from grpo_jax.serving.responses_wire import ResponsesState
from grpo_jax.serving.tenants import Keys

# MERGED: The parts that all requests share, and the chores that keep them up to date.

_THREADS = 2  # One embeds while the other runs Python. More would only contend for the GIL.
_PATIENCE_SECONDS = 5.0
_CHORE_SECONDS = 1.0
_RECENT = 2000
_CHECKED_AT_ONCE = 50  # After a forget. Requests get a worker between two batches.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Noted:
    """A decision, for the status page."""

    tenant: str
    time: float
    episode: str
    query: str
    action: str
    reason: str
    forgets: int  # `Store.forgets` when it was made.


class Service:
    def __init__(
        self,
        reuse: Reuse,
        ledger: Ledger,
        *,
        replayable_tools: Collection[str] = (),
        reuse_unrated: bool = False,
        prices: Prices | None = None,
        patience: float = _PATIENCE_SECONDS,
    ) -> None:
        self.reuse, self.ledger, self.replayable = reuse, ledger, frozenset(replayable_tools)
        self.workers, self.metrics = Workers(_THREADS, patience), Metrics()
        self.episodes = Episodes(reuse, ledger, self.workers)
        self.accounts = Accounts(prices or {})
        self.recent = collections.deque[Noted](maxlen=_RECENT)
        self.keys, self.responses = Keys(ledger, self.workers), ResponsesState()
        self.providers = Providers()
        self._forgets, self._forgetting = reuse.store.forgets, asyncio.Lock()
        self._is_swept = True  # Whether all the text in RAM has been checked against those.
        self.metrics.trainings.set_function(reuse.trainings)
        self.has_judge = False
        self.reuse_unrated = reuse_unrated
        self._roll_out(ledger.rollout())

    async def run_background_tasks(self) -> None:
        """Until it is cancelled. Each goes on alone, so that none can stall the off switch."""

        async def repeat(chore: Callable[[], Awaitable[None]]) -> None:
            while True:
                await asyncio.sleep(_CHORE_SECONDS)
                try:
                    await chore()
                except Exception as error:
                    _log.warning("%s failed: %r", chore.__name__, error)

        chores = (
            self._read_rollout,
            self.write_tallies,
            self.keys.write,
            self.episodes.save_quiet,
            self.drop_forgotten,
        )
        await asyncio.gather(*map(repeat, chores))

    async def write_tallies(self) -> None:
        if not (amounts := self.accounts.take()):
            return
        for (_, mode, name), amount in amounts.items():
            if mode != "bypass":
                self.metrics.tallies.labels(mode, name).inc(amount)
        try:
            await self.workers.run(self.ledger.count, amounts)
        except Exception as error:
            _log.warning("The last second's tallies could not be stored: %r", error)

    def note(self, noted: Noted) -> None:
        """Adds a decision to the status page, unless there has been a forget since it was made."""
        if noted.forgets >= self._forgets:
            self.recent.append(noted)

    async def drop_forgotten(self) -> None:
        """Lets go of the text that any process has forgotten."""
        async with self._forgetting:
            forgets = await self.workers.run(self._count_forgets)
            if forgets != self._forgets:
                self._forgets, self._is_swept = forgets, False
                # A query is noted only in part, so a search of the notes could miss a name.
                earlier, self.recent = self.recent, collections.deque(maxlen=_RECENT)
                self.recent += (noted for noted in earlier if noted.forgets >= forgets)
            if not self._is_swept:
                self._is_swept = True  # Before the sweep, since `hold` may be called during it.
                try:
                    await self._sweep()
                except BaseException:
                    self._is_swept = False
                    raise

    def hold(self, origin: Origin) -> None:
        """Notes new text in RAM, which needs a check if its episode began before a forget."""
        if origin.since < self._forgets:
            self._is_swept = False

    async def close(self) -> None:
        await self.episodes.save_quiet(0)
        await self.write_tallies()
        await self.keys.write()
        self.workers.close()
        self.ledger.close()
        self.reuse.close(wait=False)

    def may_serve(self, episode: Episode, offer: Offer) -> bool:
        """An offer that was made in shadow stays there, even if the rollout has since begun."""
        is_presumed = offer.learner and offer.learner.trusted.unrated
        percent = 0 if (rollout := self.rollout) == "off" else rollout
        return 100 * episode.draw("rollout") < percent and (self.reuse_unrated or not is_presumed)

    def _count_forgets(self) -> int:
        self.reuse.drop_forgotten()
        return self.reuse.store.forgets

    async def _sweep(self) -> None:
        episodes = self.episodes.holding_text()
        held = [(e.origin, e.last_turn) for e in episodes if e.origin] + self.responses.held()
        for start in range(0, len(held), _CHECKED_AT_ONCE):
            await self.workers.run(self._check, held[start : start + _CHECKED_AT_ONCE])
        for episode in episodes:
            if episode.origin and episode.origin.is_forgotten:
                episode.last_turn = episode.stored = None
        self.responses.drop_forgotten()

    def _check(self, held: Sequence[tuple[Origin, Any]]) -> None:
        for origin, text in held:
            origin.check(self.reuse.store, text)

    async def _read_rollout(self) -> None:
        self._roll_out(await asyncio.to_thread(self.ledger.rollout))  # The workers may be stuck.

    def _roll_out(self, rollout: Rollout) -> None:
        self.rollout = rollout
        # In shadow nothing is served, and there must be something to report without ratings.
        self.reuse.trusts_unrated = self.reuse_unrated or rollout == 0
        self.metrics.rollout.set(-1 if rollout == "off" else rollout)


# MERGED: One tenant's status page.

# Escaping keeps stored text as text. This is for the case that it should fail.
PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'",
    "x-frame-options": "deny",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}
_SHOWN = 50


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
        for note in notes[:_SHOWN]
    ]
    settings = {"rollout": service.rollout, "error_budget": service.reuse.error_budget}
    return (
        {"tenant": tenant}
        | settings
        | found
        | {"recent": recent, "recent_hidden": not shows_queries}
    )


def render(status: dict[str, Any]) -> str:
    source = importlib.resources.files(__package__).joinpath("status.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True).render(status=status)
