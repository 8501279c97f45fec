"""Deletes a store's entries: on request, when they are too old, and when they are too many."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from grpo_jax.memory.database import PAGE, Database, Statement, pages_of
from grpo_jax.memory.held import OLD
from grpo_jax.types import StoreUnavailable

DAY = 86_400
_PROTECTED_SHARE = 0.1  # The latest entries, up to this share of the cap, are evicted last.
_LEFT_BY_EVICTION = 0.9  # Eviction goes down to this share of the cap, so that it is rare.


class Retention:
    """Keeps a store within its limits, each of which may be None.

    `expiries` each return the statement that deletes another table's rows from before a time.
    """

    def __init__(
        self,
        database: Database,
        max_entries: int | None,
        max_age_days: float | None,
        expiries: Sequence[Callable[[float], Statement]],
    ) -> None:
        self.database, self._run, self._expiries = database, database.run, expiries
        self._max_entries, self._max_age = max_entries or math.inf, max_age_days or math.inf
        self._count_after = 0.0 if max_entries else math.inf  # Up to this position, it has room.

    def note_added(self, position: int) -> None:
        """Evicts entries if the additions of all processes may have filled the store."""
        if position > self._count_after:
            with contextlib.suppress(StoreUnavailable):  # The next addition tries again.
                self._evict(position)

    def delete(self, column: str, values: Iterable[Any], *also: Statement) -> int:
        """Deletes the entries with these values in a column, and the vectors only they used."""
        vectors = f"""DELETE FROM vectors
            WHERE key(query) IN (SELECT key(query) FROM entries WHERE {column} IN ?)
            AND NOT EXISTS (SELECT 1 FROM entries
                WHERE key(entries.query) = key(vectors.query) AND {column} NOT IN ?)"""
        entries = f"DELETE FROM entries WHERE {column} IN ? RETURNING 1"
        batches = ((*also, (vectors, page, page), (entries, page)) for page in pages_of(values))
        return sum(len(self.database.batch(*batch, in_turn=True)[-1]) for batch in batches)

    def expire(self) -> None:
        """Deletes what is too old."""
        if (cutoff := time.time() - self._max_age * DAY) < 0:
            return
        entries = f"SELECT position FROM entries WHERE created < ? LIMIT {PAGE}"
        sketches = "SELECT 0 FROM sketches WHERE created < ? LIMIT 1"
        held = f"SELECT 0 FROM held WHERE {OLD} LIMIT 1"
        also = [expiry(cutoff) for expiry in self._expiries]
        while any(
            old := self.database.batch(*((sql, cutoff) for sql in (entries, sketches, held)))
        ):
            self.delete("position", [position for (position,) in itertools.chain(*old)], *also)

    def _evict(self, position: int) -> None:
        """Deletes entries if the store is over its cap.

        Those that did not succeed go first, then those with the fewest uses for their idle time.
        """
        with self.database.patiently(), self.database.try_lock("eviction") as is_mine:
            if not is_mine:
                return
            size = self._run("SELECT count(*) FROM entries")[0][0]
            if size > self._max_entries:
                excess = size - math.ceil(self._max_entries * _LEFT_BY_EVICTION)
                # The latest entries are spared, since their ratings may be on the way.
                recent = position - math.ceil(self._max_entries * _PROTECTED_SHARE)
                order = f"position > ?, reward >= 1, (1.0 + uses) / ({DAY} + ? - used), position"
                sql = f"SELECT position FROM entries ORDER BY {order} LIMIT ?"
                least = self._run(sql, recent, time.time(), excess)
                size -= self.delete("position", [at for (at,) in least])
        self._count_after = position + self._max_entries - size
