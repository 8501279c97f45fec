"""Gathers every process's tallies and recent decisions in the store, and shows them as a page."""

import collections
import contextlib
import functools
import importlib.resources
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2

from grpo_jax.memory.held import DECISIONS, HeldText
from grpo_jax.memory.store import Store
from grpo_jax.serving.accounts import Accounts, report
from grpo_jax.serving.ledger import Ledger
from grpo_jax.serving.workers import Workers

# Escaping keeps stored text as text. This is for the case that it should fail.
PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'",
    "x-frame-options": "deny",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}
_MAX_SHOWN = 50
_MAX_KEPT, _KEPT_SECONDS = 2000, 86_400  # Batches of decisions, each of one tenant.
_MAX_UNWRITTEN = 10_000


class RecentDecision(NamedTuple):
    """Holds one row of the status page. Its query is redacted, and cut short."""

    time: float
    episode: str
    query: str
    action: str
    reason: str


class Figures:
    """Writes a process's tallies and decisions in batches, and reads those of all processes."""

    def __init__(self, store: Store, ledger: Ledger, accounts: Accounts) -> None:
        self._store, self._ledger, self._accounts = store, ledger, accounts
        self._decisions = collections.deque[tuple[str, int, RecentDecision]](maxlen=_MAX_KEPT)
        self._unwritten, self._writing = collections.deque[Callable[[], object]](), threading.Lock()

    def use(self, store: Store, ledger: Ledger) -> None:
        """Goes on with another store and ledger."""
        self._store, self._ledger = store, ledger

    def show(self, tenant: str, forgets: int, decision: RecentDecision) -> None:
        """Adds a decision to the page, unless `Store.forgets` has risen since it was made.

        Only the start of a query is kept, in which a search could miss a name.
        """
        self._decisions.append((tenant, forgets, decision))

    async def write(self, workers: Workers) -> None:
        """Moves what has gathered to the store. If that fails, it raises and keeps it."""
        if len(self._unwritten) < _MAX_UNWRITTEN:
            if amounts := self._accounts.take():
                self._unwritten.append(lambda: self._ledger.count(amounts))
            batches = collections.defaultdict(list)
            while self._decisions:
                tenant, forgets, decision = self._decisions.popleft()
                batches[tenant, forgets].append(decision)
            for (tenant, forgets), batch in batches.items():
                text = HeldText(uuid.uuid4().hex, DECISIONS, tenant, "", (), batch[-_MAX_SHOWN:])
                self._unwritten.append(functools.partial(self._store.held.put, text, forgets))
        if self._unwritten:
            await workers.run(self._write)

    async def of(self, tenant: str, shows_queries: bool, workers: Workers) -> dict[str, Any]:
        """Returns a tenant's figures, and with `shows_queries` its recent decisions too."""
        with contextlib.suppress(Exception):  # A full disk can still be read.
            await self.write(workers)
        return await workers.run(self._read, tenant, shows_queries)

    def trim(self) -> None:
        """Deletes all but the latest decisions."""
        self._store.held.trim(DECISIONS, _MAX_KEPT, time.time() - _KEPT_SECONDS)

    def _write(self) -> None:
        with self._writing:
            while self._unwritten:
                self._unwritten[0]()
                self._unwritten.popleft()

    def _read(self, tenant: str, shows_queries: bool) -> dict[str, Any]:
        batches = self._store.held.newest(DECISIONS, tenant, _MAX_SHOWN) if shows_queries else []
        notes = sorted(
            (RecentDecision(*row) for text in batches for row in text.data), reverse=True
        )
        recent = [
            {"time": time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(note.time))}
            | {"trajectory_id": note.episode, "query": note.query}
            | {"action": note.action, "reason": note.reason}
            for note in notes[:_MAX_SHOWN]
        ]
        return report(self._ledger, tenant) | {"recent": recent, "recent_hidden": not shows_queries}


def render(status: dict[str, Any]) -> str:
    """Returns the status as a page of HTML."""
    source = importlib.resources.files(__package__).joinpath("status.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True).render(status=status)
