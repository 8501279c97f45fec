"""Stores entries in one SQLite file, and searches them by the embedding of their query.

`Store` implements `types.Memory`. Each partition and kind has its own vector index, which is built
in RAM from the file. Every write survives a killed process.
"""

import functools
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from grpo_jax.memory.database import connect, store_file
from grpo_jax.memory.embedders import DEFAULT_EMBEDDER, Embedder, load_embedder
from grpo_jax.memory.forgetting import Forgotten, Notice, Phrase, WasForgotten
from grpo_jax.memory.fork import Fork
from grpo_jax.memory.index import EXACT_BELOW, Index
from grpo_jax.memory.learned import LearnedModels, Sketches
from grpo_jax.memory.records import COLUMNS, Record, from_row, identified, to_row
from grpo_jax.text import replace_surrogates
from grpo_jax.types import Entry, Hit, InputError

_PAGE = 4096
_DAY = 86_400
_PROTECTED_SHARE = 0.1  # The latest entries, up to this share of the cap, are evicted last.
_LEFT_BY_EVICTION = 0.9  # Eviction goes down to this share of the cap, so that it is rare.
_NOTICE_DAYS = 30  # A digest can confirm a guessed name, so it is not kept for ever.
_IDS_AT = "SELECT position, id FROM entries WHERE position IN (SELECT value FROM json_each(?))"


@dataclass
class _KindIndex:
    """Holds the vector index of one partition and kind. Searches skip its deleted entries."""

    index: Index
    positions: list[int] = field(default_factory=list)
    removed: set[int] = field(default_factory=set)  # Deleted positions that a search has found.


class Store:
    """Holds a set of entries by id. Threads and processes may share it, and each write commits.

    Each entry has a position, which rises with every addition. `learned` and `sketches` hold what
    reuse has learned, in the same file.

    Args:
      path: an SQLite file, or a folder for one.
      embedder: defaults to the store's own, or to MiniLM for a new store. Any other re-embeds the
        store.
      max_entries: above this size, the least useful entries are deleted until a tenth is free.
      max_age_days: entries older than this are deleted, however much they are used.
      exact_below: an index with fewer vectors is searched exactly, and a larger one by ScaNN.
      for_run: marks what is written through this object as a training run's, for `rewind`.
    """

    def __init__(
        self,
        path: str | Path,
        embedder: Embedder | str | None = None,
        *,
        max_entries: int | None = None,
        max_age_days: float | None = None,
        exact_below: int = EXACT_BELOW,
        for_run: bool = False,
    ) -> None:
        for name, limit in (("max_entries", max_entries), ("max_age_days", max_age_days)):
            if limit is not None and not limit > 0:
                raise InputError(f"{name} must be above 0, not {limit}.")
        self.file = store_file(path)
        self._embedder = load_embedder(embedder) if isinstance(embedder, str) else embedder
        wanted = self._embedder and self._embedder.name
        self._database = connect(self.file, wanted or DEFAULT_EMBEDDER)
        self._run, self._lock = self._database.run, self._database.lock
        self.learned, self.sketches = LearnedModels(self._database), Sketches(self._database)
        self._max_entries, self._max_age = max_entries or math.inf, max_age_days or math.inf
        self._exact_below, self._for_run = exact_below, for_run
        self._indexes: dict[tuple[str, str], _KindIndex] = {}
        self._vector = functools.lru_cache(1024)(lambda query: self._vectors([query])[0])
        self._additions_left = 0.0  # Additions until the size must be counted again.
        self.embedder_name, self._erasures = self._run("SELECT embedder, erasures FROM state")[0]
        if wanted and wanted != self.embedder_name:
            self._embed_again(wanted)
        self._blank_old_notices()
        self._expire()

    @property
    def embedder(self) -> Embedder:
        """Returns the embedder. It loads on first use, so counting or exporting needs no model."""
        self._embedder = self._embedder or load_embedder(self.embedder_name)
        return self._embedder

    @property
    def position(self) -> int:
        """Returns how many entries have ever been added. A checkpoint records this."""
        sql = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'entries'"
        return self._run(sql)[0][0]

    @property
    def erasures(self) -> int:
        """Returns a count that rises when any process forgets or rewinds entries.

        Whatever was derived from the entries must then be dropped too.
        """
        self._drop_stale_caches()
        return self._erasures

    @property
    def forgets(self) -> int:
        """Returns the number of any process's latest `forget`. Read it as an episode begins."""
        return self._run("SELECT coalesce(max(number), 0) FROM forgets")[0][0]

    def forgotten_since(self, since: int) -> Forgotten:
        """Returns the forgets that came after `forgets` had the value `since`."""
        sql = "SELECT number, notice FROM forgets WHERE number > ? ORDER BY number"
        rows = self._run(sql, since)
        return Forgotten(rows[-1][0] if rows else since, [Notice.from_json(n) for _, n in rows])

    def claim(self, caller: str) -> bool:
        """Records `caller`, a digest, if it is the store's first. Returns whether it is."""
        self._run("UPDATE state SET first_caller = ? WHERE first_caller = ''", caller)
        return self._run("SELECT first_caller FROM state")[0][0] == caller

    def verdict_time(self, mark: str) -> float:
        """Returns when `note_verdict` last recorded this mark, or 0 if it never did."""
        return self._run("SELECT coalesce(max(time), 0) FROM verdicts WHERE mark = ?", mark)[0][0]

    def note_verdict(self, mark: str, when: float) -> None:
        """Records when a provider accepted or refused a key. `mark` is a digest of both facts."""
        self._run("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", mark, when)

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        """Returns the `k` entries of a partition and kind nearest to a query, nearest first."""
        found = ((self.get(id), near) for id, near in self.nearest(partition, kind, query, k))
        return [Hit(record.entry, similarity) for record, similarity in found if record]

    def nearest(self, partition: str, kind: str, query: str, k: int) -> list[tuple[str, float]]:
        """Returns the ids and similarities of `search`'s hits, without reading the entries."""
        self._expire()
        vector = self._vector(query)
        with self._lock:
            indexed = self._index_of(partition, kind)
            hits: list[tuple[str, float]] = []
            for wanted in (k, 8 * k):
                found = {
                    indexed.positions[i]: near for i, near in indexed.index.search(vector, wanted)
                }
                ids = dict(self._run(_IDS_AT, json.dumps(list(found))))
                indexed.removed |= found.keys() - ids.keys()
                hits = [(ids[at], near) for at, near in found.items() if at in ids]
                if len(hits) >= min(k, len(indexed.positions) - len(indexed.removed)):
                    return hits[:k]
            if indexed.removed:
                del self._indexes[partition, kind]
                return self.nearest(partition, kind, query, k)
            return hits

    def vectors(self, queries: Sequence[str]) -> np.ndarray:
        """Returns the queries' vectors as rows, and embeds only those that the file lacks."""
        return np.stack([self._vector(queries[0])] if len(queries) == 1 else self._vectors(queries))

    def wait_for_index(self, partition: str, kind: str) -> None:
        """Returns once ScaNN has been built for a partition and kind, if a build is due."""
        with self._lock:
            self._index_of(partition, kind).index.refresh(wait=True)

    def get(self, id: str) -> Record | None:
        """Returns the record with this id, or None."""
        self._expire()
        rows = self._run(f"SELECT {COLUMNS} FROM entries WHERE id = ?", id)
        return from_row(rows[0]) if rows else None

    def holds(self, id: str) -> bool:
        """Returns whether an entry with this id is stored."""
        return bool(self.kinds_of([id]))

    def kinds_of(self, ids: Iterable[str]) -> dict[str, str]:
        """Returns the kind of each of these ids that is stored."""
        self._expire()
        sql = "SELECT json_group_object(id, kind) FROM entries WHERE id IN"
        ((found,),) = self._run(f"{sql} (SELECT value FROM json_each(?))", json.dumps(list(ids)))
        return json.loads(found)

    def entries(
        self, partition: str | None = None, kind: str | None = None, query: str | None = None
    ) -> list[Entry]:
        """Returns the entries that match every argument given, oldest first."""
        return [record.entry for record in self.records(partition, kind, query)]

    def records(
        self, partition: str | None = None, kind: str | None = None, query: str | None = None
    ) -> Iterator[Record]:
        """Yields the records that match every argument given, oldest first."""
        self._expire()
        columns = {"partition": partition, "kind": kind, "query": query}
        given = {column: value for column, value in columns.items() if value is not None}
        where = "".join(f"{column} = ? AND " for column in given)
        index = "" if query is None else "INDEXED BY entries_by_query"
        for rows in self._pages(f"{COLUMNS} FROM entries {index} WHERE {where}", *given.values()):
            yield from (from_row(row[1:]) for row in rows)

    def last_of(self, partition: str, kind: str, query: str, n: int) -> list[Entry]:
        """Returns the last `n` entries of exactly this query, newest first."""
        self._expire()
        where = "query = ? AND partition = ? AND kind = ? ORDER BY position DESC LIMIT ?"
        sql = f"SELECT {COLUMNS} FROM entries INDEXED BY entries_by_query WHERE {where}"
        return [from_row(row).entry for row in self._run(sql, query, partition, kind, n)]

    def newest(self, partition: str, kind: str, n: int, after: int = 0) -> list[tuple[int, str]]:
        """Returns (position, id) of the last `n` entries after a position, oldest first."""
        self._expire()
        where = "partition = ? AND kind = ? AND position > ? ORDER BY position DESC LIMIT ?"
        sql = f"SELECT position, id FROM entries WHERE {where}"
        return self._run(sql, partition, kind, after, n)[::-1]

    def counts(self) -> dict[tuple[str, str], int]:
        """Returns the number of entries of each partition and kind."""
        self._expire()
        rows = self._run("SELECT partition, kind, count(*) FROM entries GROUP BY partition, kind")
        return {(partition, kind): count for partition, kind, count in rows}

    def add(self, entry: Entry, since: int | None = None) -> None:
        """Adds an entry, unless its id is already there.

        `since` is `forgets` as it was when the entry's episode began. If a later forget covers the
        entry, nothing is written and `WasForgotten` is raised.
        """
        entry, now = identified(entry), time.time()
        self._expire()
        if self._run("SELECT 1 FROM entries WHERE id = ? AND by_run = 0", entry.id):
            return
        vector = self._vector(entry.query)
        with self._database.transaction():
            if since is not None and _covers(self.forgotten_since(since), entry):
                self._vector.cache_clear()
                raise WasForgotten("The episode was forgotten while it was under way.")
            self._insert([Record(entry, now, now)], [vector])

    def replace(self, entry: Entry) -> None:
        """Replaces the entry that has this id, and gives it the newest position.

        It does nothing if there is none, so a late rating cannot bring back a forgotten entry.
        """
        entry, now = identified(entry), time.time()
        vector = self._vector(entry.query)
        with self._database.transaction():
            if self._run("DELETE FROM entries WHERE id = ? RETURNING 1", entry.id):
                self._insert([Record(entry, now, now)], [vector])

    def add_records(self, records: Iterable[Record]) -> None:
        """Adds records in bulk, keeping their times and use counts. Their entries need ids."""
        remaining = iter(records)
        while page := list(itertools.islice(remaining, _PAGE)):
            vectors = self._vectors([record.entry.query for record in page])
            with self._database.transaction():
                self._insert(page, vectors)

    def note_use(self, id: str) -> None:
        """Counts one use of an entry, which protects it from eviction."""
        self._run("UPDATE entries SET uses = uses + 1, used = ? WHERE id = ?", time.time(), id)

    def matching(
        self,
        ids: Iterable[str] | None = None,
        *,
        containing: str | None = None,
        partition: str | None = None,
    ) -> Iterator[Entry]:
        """Yields the entries that `forget` would erase."""
        return self._covered(_notice(ids, containing, partition))

    def forget(
        self,
        ids: Iterable[str] | None = None,
        *,
        containing: str | None = None,
        partition: str | None = None,
    ) -> int:
        """Erases the entries that meet every condition given, and returns how many there were.

        They leave the file's bytes, with their vectors, their sketches and all trained models.
        Other processes learn of it through `forgotten_since`, even if no entry matched.
        """
        notice = _notice(ids, containing, partition)
        # The notice comes before the search, so a write is either refused or found.
        with self._database.transaction():
            first = self._add_notice(notice)
        chosen = [entry.id for entry in self._covered(notice)]
        with self._lock:
            with self._database.transaction():
                count = sum(self._delete("id = ?", id) for id in chosen)
                is_whole = ids is None and containing is None
                self.sketches.forget(chosen, partition if is_whole else None)
                # A new number also covers what was served from these entries during the search.
                self._add_notice(notice)
                self._run("DELETE FROM forgets WHERE number = ?", first)
            self._blank_old_notices()
            self._run("VACUUM")
            if self._run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                raise InputError(
                    f"The entries are gone, but their text stays in {self.file} while another"
                    " program reads it. Close that program, and forget again."
                )
        return count

    def fork(self, empty: bool = False) -> Fork:
        """Returns a private overlay of this store. An `empty` one does not see its entries."""
        return Fork(self, self.holds, self._vector, empty)

    def commit(self) -> None:
        """Syncs the file to disk, so that the writes so far also survive a power cut."""
        self._run("PRAGMA wal_checkpoint(FULL)")

    def rewind(self, position: int, also: Iterable[str] = ()) -> None:
        """Deletes what a run added after `position`, and the ids in `also`.

        An entry that anyone else has added, imported or rated stays.
        """
        if not 0 <= position <= self.position:
            raise InputError(
                f"The memory holds {self.position} entries, so it cannot go back to {position}."
            )
        with self._database.transaction():
            self._delete("position > ? AND by_run", position)
            self._delete("id IN (SELECT value FROM json_each(?))", json.dumps(list(also)))
            last = "max(?, (SELECT coalesce(max(position), 0) FROM entries))"
            self._run(f"UPDATE sqlite_sequence SET seq = {last} WHERE name = 'entries'", position)
            self._note_erasure()

    def unmarked(self, after: int) -> Iterator[Record]:
        """Yields the records after a position that format 1 wrote, whose writer is unknown."""
        for rows in self._pages(f"{COLUMNS} FROM entries WHERE by_run IS NULL AND", after=after):
            yield from (from_row(row[1:]) for row in rows)

    def created_up_to(self, position: int) -> float:
        """Returns when the newest entry up to a position was created, or 0 if there is none."""
        sql = "SELECT coalesce(max(created), 0) FROM entries WHERE position <= ?"
        return self._run(sql, position)[0][0]

    def close(self) -> None:
        """Closes the file and frees the indexes."""
        with self._lock:
            self._indexes.clear()
            self._database.close()

    def _drop_stale_caches(self) -> None:
        """Drops cached state after any process has deleted entries. Refuses a changed embedder."""
        ((embedder, erasures),) = self._run("SELECT embedder, erasures FROM state")
        if embedder != self.embedder_name:
            raise InputError(f"{self.file} has been re-embedded with {embedder}. Open it again.")
        if erasures != self._erasures:
            self._indexes, self._erasures = {}, erasures
            self._vector.cache_clear()

    def _pages(self, selection: str, *values: Any, after: int = 0) -> Iterator[list[Any]]:
        """Yields pages of rows, each row with its position first. Other threads run in between."""
        sql = f"SELECT position, {selection} position > ? ORDER BY position LIMIT {_PAGE}"
        while rows := self._run(sql, *values, after):
            yield rows
            after = rows[-1][0]

    def _insert(self, records: Sequence[Record], vectors: Sequence[Any]) -> None:
        """Adds the records whose ids are new. The caller holds a transaction."""
        self._drop_stale_caches()
        insert = f"INSERT INTO entries ({COLUMNS}, by_run) VALUES ({', '.join('?' * 10)})"
        for record, vector in zip(records, vectors, strict=True):
            entry = record.entry
            if not self._run("SELECT 1 FROM entries WHERE id = ?", entry.id):
                self._run(insert, *to_row(record), self._for_run)
                values = (entry.query, vector.tobytes())
                self._run("INSERT OR IGNORE INTO vectors VALUES (?, ?)", *values)
            elif not self._for_run:  # It is no longer the run's alone.
                self._run("UPDATE entries SET by_run = 0 WHERE id = ?", entry.id)
        self._additions_left -= len(records)
        if self._additions_left < 0:
            self._evict()

    def _covered(self, notice: Notice) -> Iterator[Entry]:
        records: Iterable[Record] = self.records(notice.partition)
        if notice.ids is not None:
            records = filter(None, map(self.get, sorted(notice.ids)))
        return (record.entry for record in records if _covers(notice, record.entry))

    def _add_notice(self, notice: Notice) -> int:
        """Records a forget, and returns its number. The caller holds a transaction."""
        self._note_erasure()
        sql = "INSERT INTO forgets VALUES (NULL, ?, ?) RETURNING number"
        return self._run(sql, time.time(), notice.to_json())[0][0]

    def _note_erasure(self) -> None:
        """Deletes the trained models, and tells every process to drop its own copies of them."""
        self._run("UPDATE state SET erasures = erasures + 1")
        self.learned.clear()

    def _blank_old_notices(self) -> None:
        """Empties old notices. An empty one covers every episode that began before it."""
        where, cutoff = "notice != '{}' AND created < ?", time.time() - _NOTICE_DAYS * _DAY
        if self._run(f"SELECT 1 FROM forgets WHERE {where} LIMIT 1", cutoff):
            self._run("PRAGMA secure_delete = ON")
            self._run(f"UPDATE forgets SET notice = '{{}}' WHERE {where}", cutoff)

    def _delete(self, where: str, *values: Any) -> int:
        queries = self._run(f"DELETE FROM entries WHERE {where} RETURNING query", *values)
        unused = "query = ? AND NOT EXISTS (SELECT 1 FROM entries WHERE query = ?)"
        for (query,) in queries:
            self._run(f"DELETE FROM vectors WHERE {unused}", query, query)
        return len(queries)

    def _expire(self) -> None:
        cutoff = time.time() - self._max_age * _DAY
        old = "SELECT 1 FROM entries WHERE created < ? UNION ALL"
        old += " SELECT 1 FROM sketches WHERE created < ? LIMIT 1"
        if cutoff > 0 and self._run(old, cutoff, cutoff):
            with self._database.transaction():
                self.learned.expire(cutoff)
                self.sketches.expire(cutoff)
                self._delete("created < ?", cutoff)

    def _evict(self) -> None:
        """Deletes entries if the store is over its cap.

        Those that did not succeed go first, then those with the fewest uses for their idle time.
        """
        size = self._run("SELECT count(*) FROM entries")[0][0]
        if size > self._max_entries:
            excess = size - math.ceil(self._max_entries * _LEFT_BY_EVICTION)
            # The latest entries are spared, since their ratings may be on the way.
            protected = math.ceil(self._max_entries * _PROTECTED_SHARE)
            is_recent = f"position > {self.position - protected}"
            usefulness = f"{is_recent}, reward >= 1, (1.0 + uses) / ({_DAY} + ? - used), position"
            least = f"SELECT position FROM entries ORDER BY {usefulness} LIMIT ?"
            size -= self._delete(f"position IN ({least})", time.time(), excess)
        self._additions_left = self._max_entries - size

    def _index_of(self, partition: str, kind: str) -> _KindIndex:
        """Returns the index of a partition and kind, with what any process has added since."""
        self._drop_stale_caches()
        indexed = self._indexes.get((partition, kind))
        if indexed is None or len(indexed.removed) > len(indexed.positions) / 4:
            indexed = self._indexes[partition, kind] = _KindIndex(Index(self._exact_below))
        selection = "vector FROM entries JOIN vectors USING (query)"
        selection += " WHERE partition = ? AND kind = ? AND"
        last = indexed.positions[-1] if indexed.positions else 0
        for rows in self._pages(selection, partition, kind, after=last):
            indexed.index.add(np.stack([np.frombuffer(vector, np.float32) for _, vector in rows]))
            indexed.positions += [position for position, _ in rows]
        return indexed

    def _vectors(self, queries: Sequence[str]) -> list[np.ndarray]:
        """Returns each query's vector, and embeds only those that the file does not have."""
        known = {
            query: np.frombuffer(rows[0][0], np.float32)
            for query in queries
            if (rows := self._run("SELECT vector FROM vectors WHERE query = ?", query))
        }
        if new := [query for query in dict.fromkeys(queries) if query not in known]:
            known |= zip(new, self._embed(new), strict=True)
        return [known[query] for query in queries]

    def _embed(self, queries: Sequence[str]) -> np.ndarray:
        vectors = self.embedder.embed(list(map(replace_surrogates, queries))).astype(np.float32)
        if not np.isfinite(vectors).all():
            raise InputError(f"The embedder {self.embedder.name} gave a non-finite vector.")
        return vectors

    def _embed_again(self, embedder: str) -> None:
        """Re-embeds every query in one transaction, so an interruption leaves the old vectors."""
        update = "UPDATE vectors SET vector = ? WHERE query = ?"
        with self._database.transaction():
            queries = [query for (query,) in self._run("SELECT query FROM vectors")]
            for start in range(0, len(queries), _PAGE):
                page = queries[start : start + _PAGE]
                for query, vector in zip(page, self._embed(page), strict=True):
                    self._run(update, vector.tobytes(), query)
            self._run("UPDATE state SET embedder = ?", embedder)
            self.learned.clear()
        self.embedder_name = embedder


def _notice(ids: Iterable[str] | None, containing: str | None, partition: str | None) -> Notice:
    if ids is None and containing is None and partition is None:
        raise InputError("Say what to forget: ids, a text or a partition.")
    phrase = None if containing is None else Phrase.of(containing)
    return Notice(phrase, partition, None if ids is None else frozenset(ids))


def _covers(forget: Notice | Forgotten, entry: Entry) -> bool:
    return forget.covers([entry.query, entry.payload], entry.partition, [entry.id])
