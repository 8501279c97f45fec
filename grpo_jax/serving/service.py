"""The parts that all requests share, and the chores that keep them up to date."""

import asyncio
import collections
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from grpo_jax.reporting.prices import Prices
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.reuse.recall import Offer
from grpo_jax.serving.accounts import Accounts
from grpo_jax.serving.episodes import Episode, Episodes
from grpo_jax.serving.ledger import Ledger, Rollout
from grpo_jax.serving.metrics import Metrics
from grpo_jax.serving.workers import Workers

_THREADS = 2  # One embeds while the other runs Python. More would only contend for the GIL.
_PATIENCE_SECONDS = 5.0
_CHORE_SECONDS = 1.0
_RECENT = 2000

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
        self._erasures = reuse.store.erasures
        self.metrics.trainings.set_function(reuse.trainings)
        self.has_judge = False
        self.reuse_unrated = reuse_unrated
        self._roll_out(ledger.rollout())

    async def do_chores(self) -> None:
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

    async def drop_forgotten(self) -> None:
        if (erasures := await self.workers.run(self.reuse.drop_forgotten)) != self._erasures:
            self._erasures = erasures
            self.recent.clear()

    async def close(self) -> None:
        await self.episodes.save_quiet(0)
        await self.write_tallies()
        self.workers.close()
        self.ledger.close()
        self.reuse.close(wait=False)

    def may_serve(self, episode: Episode, offer: Offer) -> bool:
        """An offer that was made in shadow stays there, even if the rollout has since begun."""
        is_presumed = offer.apprentice and offer.apprentice.trusted.unrated
        percent = 0 if (rollout := self.rollout) == "off" else rollout
        return 100 * episode.draw("rollout") < percent and (self.reuse_unrated or not is_presumed)

    async def _read_rollout(self) -> None:
        self._roll_out(await asyncio.to_thread(self.ledger.rollout))  # The workers may be stuck.

    def _roll_out(self, rollout: Rollout) -> None:
        self.rollout = rollout
        # In shadow nothing is served, and there must be something to report without ratings.
        self.reuse.trusts_unrated = self.reuse_unrated or rollout == 0
        self.metrics.rollout.set(-1 if rollout == "off" else rollout)
