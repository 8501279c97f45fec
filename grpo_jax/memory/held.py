"""Holds the proxy's text that is not an entry, so that all its processes share it.

There are three kinds: the draft of a turn, a Response that memory wrote, and the decisions that the
status page shows. They are in the store's own database so that a forget and the age limit reach
them. Each is redacted before it comes here, and is stored as compressed JSON.
"""

import json
import time
import zlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from grpo_jax.memory.database import Database, Statement
from grpo_jax.memory.forgetting import Notice

DRAFT, RESPONSE, DECISIONS = "draft", "response", "decisions"
OLD = f"kind IN {DRAFT, RESPONSE, DECISIONS} AND created < ?"  # The kinds let it use an index.

_COLUMNS = "id, kind, owner, partition, entries, data"
_PAGE = 256


class HeldText(NamedTuple):
    """Holds JSON data, and what tells whether a forget covers it.

    Attributes:
      owner: its episode's id, or the tenant of decisions.
      entries: the ids of the entries that its episode was stored as, or served from.
    """

    id: str
    kind: str
    owner: str
    partition: str
    entries: Sequence[str]
    data: Any


class Held:
    """Reads and writes the table `held`."""

    def __init__(self, database: Database, is_server: bool) -> None:
        self._database, self._run, self._is_server = database, database.run, is_server

    def put(self, text: HeldText, forgets: int) -> bool:
        """Adds a text, unless `Store.forgets` is no longer `forgets`. Returns whether it did."""
        data = zlib.compress(json.dumps(text.data, separators=(",", ":")).encode(), 1)
        sql = f"""INSERT INTO held ({_COLUMNS}, created) SELECT ?, ?, ?, ?, ?, ?, ?
            WHERE (SELECT coalesce(max(number), 0) FROM forgets) = ?
            ON CONFLICT (id) DO UPDATE SET created = excluded.created RETURNING 1"""
        row = (*text[:4], " ".join(text.entries), data, time.time())
        return bool(self._run(sql, *row, forgets))

    def get(self, ids: Collection[str]) -> list[HeldText]:
        """Returns those of these texts that are held."""
        return self._select("id IN ?", list(ids))

    def newest(self, kind: str, owner: str, n: int) -> list[HeldText]:
        """Returns an owner's last `n` texts of a kind, newest first."""
        return self._select("owner = ? AND kind = ? ORDER BY created DESC LIMIT ?", owner, kind, n)

    def oldest(self, kind: str, before: float, n: int) -> list[str]:
        """Returns the ids of the first `n` texts of a kind that are from before a time."""
        sql = "SELECT id FROM held WHERE kind = ? AND created <= ? ORDER BY created LIMIT ?"
        return [id for (id,) in self._run(sql, kind, before, n)]

    def add_entries(self, kind: str, pairs: Sequence[tuple[str, str]]) -> None:
        """Notes an entry's id on all an owner's texts of a kind, for each (owner, entry)."""
        sql = "SELECT DISTINCT owner FROM held WHERE owner IN ? AND kind = ?"
        owners = {owner for (owner,) in self._run(sql, [owner for owner, _ in pairs], kind)}
        update = "UPDATE held SET entries = entries || ' ' || ? WHERE owner = ? AND kind = ?"
        self._database.batch(
            *((update, id, who, kind) for who, id in sorted(pairs) if who in owners)
        )

    def delete(self, ids: Collection[str]) -> None:
        """Deletes these texts."""
        self._run("DELETE FROM held WHERE id IN ?", list(ids))

    def trim(self, kind: str, n: int, cutoff: float) -> None:
        """Deletes a kind's texts from before `cutoff`, and all but its last `n`."""
        sql = "SELECT created FROM held WHERE kind = ? ORDER BY created DESC LIMIT 1 OFFSET ?"
        cutoff = max([cutoff, *(created for (created,) in self._run(sql, kind, n))])
        while ids := self.oldest(kind, cutoff, _PAGE):
            self.delete(ids)

    def forget(self, notice: Notice) -> set[str]:
        """Deletes all the text of each episode that a forget covers, and every decision.

        A decision has only the start of its query, in which a search could miss a name. Call
        this after the notice is stored, so that a text is either refused by `put` or found here.
        Returns the ids of those episodes.
        """
        if self._is_server:  # This waits for the writes that began before the notice.
            with self._database.transaction(in_turn=False):
                self._run("LOCK TABLE held IN SHARE MODE")
        self._run("DELETE FROM held WHERE kind = ?", DECISIONS)
        after, episodes = "", set[str]()
        while page := self._select("id > ? ORDER BY id LIMIT ?", after, _PAGE):
            covered = (
                text for text in page if notice.covers(text.data, text.partition, text.entries)
            )
            if owners := sorted({text.owner for text in covered}):
                self._run("DELETE FROM held WHERE owner IN ?", owners)
                episodes.update(owners)
            after = page[-1].id
        return episodes

    def expiry(self, cutoff: float) -> Statement:
        """Returns the statement that deletes all the text from before `cutoff`."""
        return (f"DELETE FROM held WHERE {OLD}", cutoff)

    def _select(self, where: str, *values: Any) -> list[HeldText]:
        rows = self._run(f"SELECT {_COLUMNS} FROM held WHERE {where}", *values)
        return [
            HeldText(id, kind, owner, partition, entries.split(), json.loads(zlib.decompress(data)))
            for id, kind, owner, partition, entries, data in rows
        ]
