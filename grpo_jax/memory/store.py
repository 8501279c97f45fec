"""Stores entries in SQLite or PostgreSQL, and searches them by the embedding of their query.

`Store` implements `types.Memory`. Each partition and kind has its own vector index, which every
process builds in RAM from the database. Every write survives a killed process.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpo_jax.memory import ledger
from grpo_jax.memory.database import PAGE, Database, Statement, pages_of
from grpo_jax.memory.embedders import DEFAULT_EMBEDDER, Embedder, load_embedder
from grpo_jax.memory.forgetting import Forgotten, Notice, Phrase, WasForgotten
from grpo_jax.memory.fork import Fork
from grpo_jax.memory.held import Held
from grpo_jax.memory.index import EXACT_BELOW, Indexes
from grpo_jax.memory.learned import LearnedModels, Sketches
from grpo_jax.memory.location import locate
from grpo_jax.memory.recent import Recent
from grpo_jax.memory.records import COLUMNS, Record, from_row, identified, to_row
from grpo_jax.memory.retention import DAY, Retention
from grpo_jax.memory.schema import STORE
from grpo_jax.memory.state import State, StateReader
from grpo_jax.text import replace_surrogates
from grpo_jax.types import Entry, Hit, InputError

_REQUEST_SECONDS = 2.0  # How long the statements of one request may wait for a server, in all.
_MAX_RECENT = 1024
_NOTICE_DAYS = 30  # A digest can confirm a guessed name, so it is not kept for ever.
_LAST = "greatest((SELECT position FROM state), (SELECT coalesce(max(position), 0) FROM entries))"
_ADVANCE = (f"UPDATE state SET position = {_LAST}",)
_OF_QUERY = "key(query) = key(?) AND key(partition) = key(?) AND key(kind) = key(?)"


class Store:
    """Holds a set of entries by id. Threads and processes may share it, and each write commits.

    Each entry has a position, which rises with every addition. `learned` and `sketches` hold what
    reuse has learned, in the same database. Any method may raise `StoreUnavailable`.

    Args:
      path: an SQLite file, a folder for one, or a `postgresql://` URL.
      embedder: defaults to the store's own, or to `default_embedder` for a new store. Any other
        re-embeds the store.
      max_entries: above this size, the least useful entries are deleted until a tenth is free.
      max_age_days: entries older than this are deleted, however much they are used.
      exact_below: an index with fewer vectors is searched exactly, and a larger one by ScaNN.
      for_run: marks what is written through this object as a training run's, for `rewind`.
      create: allows the store to be new.

    Attributes:
      file: the SQLite file, or None on PostgreSQL.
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
        create: bool = True,
        default_embedder: str = DEFAULT_EMBEDDER,
    ) -> None:
        for name, limit in (("max_entries", max_entries), ("max_age_days", max_age_days)):
            if limit is not None and not limit > 0:
                raise InputError(f"{name} must be above 0, not {limit}.")
        place = self._place = locate(path)
        self.file = place if isinstance(place, Path) else None
        self._embedder = load_embedder(embedder) if isinstance(embedder, str) else embedder
        wanted = self._embedder and self._embedder.name
        first = ("INSERT INTO state (embedder, erasures) VALUES (?, 0)", wanted or default_embedder)
        self.database = Database(place, STORE, first, create=create)
        self._run, self._states = self.database.run, StateReader(self.database)
        self.learned = LearnedModels(self.database, self._states)
        self.sketches = Sketches(self.database)
        self.held = Held(self.database, is_server=not self.file)
        expiries = [part.expiry for part in (self.learned, self.sketches, self.held)]
        self._retention = Retention(self.database, max_entries, max_age_days, expiries)
        self._for_run, self._indexes = for_run, Indexes(self.database, exact_below)
        self._recent = Recent[np.ndarray](_MAX_RECENT)  # Vectors, by their queries.
        self._cached_at = self._states.latest
        self.embedder_name = self._cached_at.embedder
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
    def state(self) -> State:
        """Returns the counts that rise with any process's writes."""
        self._expire()
        state = self._states.read()
        self._drop_stale_caches()
        return state

    @property
    def position(self) -> int:
        """Returns the position of the latest entry ever added. A checkpoint records this."""
        return self.state.position

    @property
    def erasures(self) -> int:
        """Returns a count that rises when any process forgets or rewinds entries.

        Whatever was derived from the entries must then be dropped too.
        """
        return self.state.erasures

    @property
    def forgets(self) -> int:
        """Returns the number of any process's latest `forget`. Read it as an episode begins."""
        return self.state.forgets

    @contextlib.contextmanager
    def as_of_now(self) -> Iterator[None]:
        """Marks a block as this thread's work for one request, to make it cheap and bounded.

        `state` is read once, and spares the statements whose answer it implies. Other processes'
        writes during the block may go unseen. A server gets 2 seconds for all the statements.
        """
        with self._states.read_once(), self.database.waiting(_REQUEST_SECONDS):
            yield

    def durably(self) -> contextlib.AbstractContextManager[None]:
        """Has this thread's writes in a block on disk by its end."""
        return self.database.durably()

    def forgotten_since(self, since: int) -> Forgotten:
        """Returns the forgets that came after `forgets` had the value `since`."""
        if self._states.is_open and since >= self.forgets:
            return Forgotten(since, [])
        sql = "SELECT number, notice FROM forgets WHERE number > ? ORDER BY number"
        rows = self._run(sql, since)
        return Forgotten(rows[-1][0] if rows else since, [Notice.from_json(n) for _, n in rows])

    def claim(self, caller: str) -> bool:
        """Records `caller`, a digest, if it is the store's first. Returns whether it is."""
        update = ("UPDATE state SET first_caller = ? WHERE first_caller = ''", caller)
        _, first = self.database.batch(update, ("SELECT first_caller FROM state",), in_turn=True)
        return first == [(caller,)]

    def verdict_time(self, mark: str) -> float:
        """Returns when `note_verdict` last recorded this mark, or 0 if it never did."""
        return self._run("SELECT coalesce(max(time), 0) FROM verdicts WHERE mark = ?", mark)[0][0]

    def note_verdict(self, mark: str, when: float) -> None:
        """Records when a provider accepted or refused a key. `mark` is a digest of both facts."""
        sql = "INSERT INTO verdicts VALUES (?, ?) ON CONFLICT (mark) DO UPDATE"
        with self.durably():
            self._run(f"{sql} SET time = greatest(verdicts.time, excluded.time)", mark, when)

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        """Returns the `k` entries of a partition and kind nearest to a query, nearest first."""
        nearest = dict(self.nearest(partition, kind, query, k))
        return [Hit(record.entry, nearest[record.entry.id]) for record in self.get_many(nearest)]

    def nearest(self, partition: str, kind: str, query: str, k: int) -> list[tuple[str, float]]:
        """Returns the ids and similarities of `search`'s hits, without reading the entries."""
        state = self.state
        return self._indexes.nearest((partition, kind), self.vector(query), k, state)

    def vector(self, query: str) -> np.ndarray:
        """Returns a query's vector, which is embedded only if it is neither recent nor stored."""
        recent = self._recent  # If a forget replaces it meanwhile, the query is not kept.
        vector = recent.get(query)
        return recent.keep(query, self._vectors([query])[0] if vector is None else vector)

    def vectors(self, queries: Sequence[str]) -> np.ndarray:
        """Returns the queries' vectors as rows, and embeds only those that are not stored."""
        return np.stack([self.vector(queries[0])] if len(queries) == 1 else self._vectors(queries))

    def embed_ahead(self, queries: Iterable[str]) -> None:
        """Finds the vectors of queries that are about to be searched for, as one batch."""
        recent = self._recent
        new = [query for query in queries if query not in recent]
        for query, vector in zip(new, self._vectors(new), strict=True):
            recent.keep(query, vector)

    def wait_for_index(self, partition: str, kind: str) -> None:
        """Returns once ScaNN has been built for a partition and kind, if a build is due."""
        self._indexes.wait((partition, kind), self.state)

    def get(self, id: str) -> Record | None:
        """Returns the record with this id, or None."""
        self._expire()
        rows = self._run(f"SELECT {COLUMNS} FROM entries WHERE id = ?", id)
        return from_row(rows[0]) if rows else None

    def get_many(self, ids: Iterable[str]) -> Iterator[Record]:
        """Yields the records of those ids that are stored, in order. It reads a page at a time."""
        self._expire()
        for page in pages_of(map(replace_surrogates, ids)):
            rows = self._run(f"SELECT {COLUMNS} FROM entries WHERE id IN ?", page)
            by_id = {row[0]: row for row in rows}
            yield from (from_row(by_id[id]) for id in page if id in by_id)

    def holds(self, id: str) -> bool:
        """Returns whether an entry with this id is stored."""
        return bool(self.kinds_of([id]))

    def kinds_of(self, ids: Iterable[str]) -> dict[str, str]:
        """Returns the kind of each of these ids that is stored."""
        self._expire()
        sql = "SELECT id, kind FROM entries WHERE id IN ?"
        return {id: kind for page in pages_of(ids) for id, kind in self._run(sql, page)}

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
        match = "{} = ? AND " if query is None else "key({}) = key(?) AND "
        where = "".join(map(match.format, given))
        index = "" if query is None else " INDEXED BY entries_by_query"
        if kind is None and query is None and partition is not None:  # No index has that order.
            with self.database.patiently():
                sql = "SELECT id FROM entries WHERE partition = ? ORDER BY position"
                ids = [id for (id,) in self._run(sql, partition)]
            yield from self.get_many(ids)
        else:
            yield from self._records(f"{index} WHERE {where}", *given.values())

    def last_of(
        self, partition: str, kinds: str | Sequence[str], query: str, n: int
    ) -> list[Entry]:
        """Returns the last `n` entries of exactly this query: kind by kind, and newest first."""
        self._expire()
        kinds = [kinds] if isinstance(kinds, str) else list(kinds)
        sql = f"SELECT position, {COLUMNS} FROM entries INDEXED BY entries_by_query"
        sql += f" WHERE {_OF_QUERY} ORDER BY position DESC LIMIT ?"
        rows = self._union(sql, [(query, partition, kind, n) for kind in kinds])
        found = (from_row(row[1:]).entry for row in sorted(rows, reverse=True))
        return sorted(found, key=lambda entry: kinds.index(entry.kind))

    def newest(
        self, partition: str, kinds: str | Sequence[str], n: int, after: int = 0
    ) -> list[tuple[int, str]]:
        """Returns (position, id) of each kind's last `n` entries after a position, oldest first."""
        self._expire()
        if self._states.is_fresh and after >= self._states.latest.position:
            return []
        sql = "SELECT position, id FROM entries WHERE partition = ? AND kind = ? AND position > ?"
        kinds = [kinds] if isinstance(kinds, str) else kinds
        each = [(partition, kind, after, n) for kind in kinds]
        return sorted(self._union(f"{sql} ORDER BY position DESC LIMIT ?", each))

    def counts(self) -> dict[tuple[str, str], int]:
        """Returns the number of entries of each partition and kind."""
        self._expire()
        sql = "SELECT partition, kind, count(*) FROM entries GROUP BY partition, kind"
        with self.database.patiently():
            return {(partition, kind): count for partition, kind, count in sorted(self._run(sql))}

    def add(self, entry: Entry, since: int | None = None) -> None:
        """Adds an entry, unless its id is already there.

        `since` is `forgets` as it was when the entry's episode began. If a later forget covers the
        entry, nothing is written and `WasForgotten` is raised.
        """
        entry, now = identified(entry), time.time()
        self._expire()
        if self._run("SELECT 1 FROM entries WHERE id = ? AND by_run = 0", entry.id):
            return
        new = ([Record(entry, now, now)], [self.vector(entry.query)])
        # The write takes place only if no forget has come that the entry was not checked against.
        while self._insert(*new, since).forgets > (math.inf if since is None else since):
            forgotten = self.forgotten_since(since or 0)
            if _covers(forgotten, entry):
                self._recent = Recent(_MAX_RECENT)
                raise WasForgotten("The episode was forgotten while it was under way.")
            since = forgotten.number

    def replace(self, entry: Entry, if_kind: str | None = None) -> bool:
        """Replaces the entry that has this id, gives it the newest position, and returns True.

        It returns False if there is none, so a late rating cannot bring back a forgotten entry. So
        it does if the stored kind is not `if_kind`, as when another process has just rated it.
        """
        entry, now = identified(entry), time.time()
        columns = ", ".join(f"{column} = ?" for column in COLUMNS.split(", "))
        update = f"""UPDATE entries SET position = {_LAST} + 1, {columns}, by_run = ?
            WHERE id = ? AND kind = coalesce(?, kind) AND (SELECT embedder FROM state) = ?
            RETURNING 1"""
        values = (*to_row(Record(entry, now, now)), self._for_run, entry.id, if_kind)
        vectors = _adding_vectors({entry.query: self.vector(entry.query)})
        rows, _ = self._write((update, *values, self.embedder_name), vectors, _ADVANCE)
        return bool(rows[0])

    def add_records(self, records: Iterable[Record]) -> None:
        """Adds records in bulk, keeping their times and use counts. Their entries need ids."""
        for page in pages_of(records):
            self._insert(page, self._vectors([record.entry.query for record in page]))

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

        They leave the tables' files, with their vectors, their sketches and all trained models.
        The proxy's ledger loses its digests of their conversations' messages.
        Other processes learn of it through `forgotten_since`, even if no entry matched.
        """
        notice = _notice(ids, containing, partition)
        # The notice comes before the search, so a write is either refused or found.
        with self.database.transaction():
            first = self._add_notice(notice)
        with self.database.patiently():
            episodes = self.held.forget(notice)
        chosen = [entry.id for entry in self._covered(notice)]
        has_left_ledger = ledger.forget(self._place, episodes, chosen, self.kinds_of)
        with self.database.patiently(), self.database.transaction():
            count = self._retention.delete("id", chosen)
            is_whole = ids is None and containing is None
            self.sketches.forget(chosen, partition if is_whole else None)
            # A new number also covers what was served from these entries during the search.
            self._add_notice(notice)
            self._run("DELETE FROM forgets WHERE number = ?", first)
        self._blank_old_notices()
        if not (self.database.erase() and has_left_ledger):
            raise InputError(
                f"The entries are gone, but their text stays in {self.database.name} while another"
                " program reads it. Close that program, and forget again."
            )
        return count

    def fork(self, empty: bool = False) -> Fork:
        """Returns a private overlay of this store. An `empty` one does not see its entries."""
        return Fork(self, empty)

    def commit(self) -> None:
        """Syncs the store to disk, so that the entries so far also survive a power cut."""
        self.database.sync()

    def rewind(self, position: int, also: Iterable[str] = ()) -> None:
        """Deletes what a run added after `position`, and the ids in `also`.

        An entry that anyone else has added, imported or rated stays.
        """
        if not 0 <= position <= self.position:
            raise InputError(
                f"The memory holds {self.position} entries, so it cannot go back to {position}."
            )
        with self.database.patiently(), self.database.transaction():
            late = self._run("SELECT id FROM entries WHERE position > ? AND by_run = 1", position)
            self._retention.delete("id", [*(id for (id,) in late), *also])
            self.database.batch(("UPDATE state SET position = ?", position), _ADVANCE)
            self._note_erasure()

    def unmarked(self, after: int) -> Iterator[Record]:
        """Yields the records after a position that format 1 wrote, whose writer is unknown."""
        return self._records(" WHERE by_run IS NULL AND ", after=after)

    def created_up_to(self, position: int) -> float:
        """Returns when the newest entry up to a position was created, or 0 if there is none."""
        sql = "SELECT coalesce(max(created), 0) FROM entries WHERE position <= ?"
        return self._run(sql, position)[0][0]

    def close(self) -> None:
        """Closes the database and frees the indexes."""
        self._indexes.clear()
        self.database.close()

    def _drop_stale_caches(self) -> None:
        """Drops cached state after any process has deleted entries. Refuses a changed embedder."""
        old, new = self._cached_at, self._states.latest
        if new.embedder != self.embedder_name:
            raise InputError(
                f"{self.database.name} has been re-embedded with {new.embedder}. Open it again."
            )
        if new.erasures != old.erasures or new.position < old.position:
            self._indexes.clear()
            self._recent = Recent(_MAX_RECENT)
        self._cached_at = new

    def _records(self, where: str, *values: Any, after: int = 0) -> Iterator[Record]:
        """Yields the records that a selection finds, in pages. Other threads run in between."""
        sql = f"SELECT position, {COLUMNS} FROM entries{where}position > ?"
        while True:
            rows = self._run(f"{sql} ORDER BY position LIMIT {PAGE}", *values, after)
            yield from (from_row(row[1:]) for row in rows)
            if len(rows) < PAGE:
                return
            after = rows[-1][0]

    def _union(self, sql: str, each: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Runs a query once for each tuple of values, all in one statement."""
        union = " UNION ALL ".join([f"SELECT * FROM ({sql}) AS part"] * len(each))
        return self._run(union, *itertools.chain(*each))

    def _write(self, *statements: Statement) -> tuple[list[list[Any]], State]:
        written = self._states.write(*statements)
        self._drop_stale_caches()
        return written

    def _insert(
        self, records: Sequence[Record], vectors: Sequence[Any], since: int | None = None
    ) -> State:
        """Adds the records whose ids are new, unless `forgets` is above `since`."""
        unique: dict[str, Record] = {}
        for record in records:
            unique.setdefault(replace_surrogates(record.entry.id), record)
        rows = [(n, *to_row(record)) for n, record in enumerate(unique.values(), 1)]
        columns = ", ".join(f"column{n}" for n in range(2, len(rows[0]) + 1))
        insert = f"""INSERT INTO entries (position, {COLUMNS}, by_run)
            SELECT {_LAST} + column1, {columns}, ? FROM {_values(rows)}
            WHERE (SELECT embedder FROM state) = ?
            AND NOT EXISTS (SELECT 1 FROM forgets WHERE number > ?)
            ON CONFLICT (id) DO UPDATE SET by_run = 0 -- It is no longer a run's alone.
            WHERE excluded.by_run = 0 AND coalesce(entries.by_run, 1) = 1"""
        values = (self._for_run, *itertools.chain(*rows), self.embedder_name, since)
        by_query = {r.entry.query: vector for r, vector in zip(records, vectors, strict=True)}
        _, state = self._write((insert, *values), _adding_vectors(by_query), _ADVANCE)
        self._retention.note_added(state.position)
        return state

    def _covered(self, notice: Notice) -> Iterator[Entry]:
        records: Iterable[Record] = self.records(notice.partition)
        if notice.ids is not None:
            records = self.get_many(sorted(notice.ids))
        return (record.entry for record in records if _covers(notice, record.entry))

    def _add_notice(self, notice: Notice) -> int:
        """Records a forget, and returns its number. The caller holds a transaction."""
        self._note_erasure()
        sql = "INSERT INTO forgets (created, notice) VALUES (?, ?) RETURNING number"
        return self._run(sql, time.time(), notice.to_json())[0][0]

    def _note_erasure(self) -> None:
        """Deletes the trained models, and tells every process to drop its own copies of them."""
        self._run("UPDATE state SET erasures = erasures + 1")
        self.learned.clear()
        self._states.invalidate()

    def _blank_old_notices(self) -> None:
        """Empties old notices. An empty one covers every episode that began before it."""
        where, cutoff = "notice != '{}' AND created < ?", time.time() - _NOTICE_DAYS * DAY
        if self._run(f"SELECT 1 FROM forgets WHERE {where} LIMIT 1", cutoff):
            self._run(f"UPDATE forgets SET notice = '{{}}' WHERE {where}", cutoff)

    def _expire(self) -> None:
        if not self._states.is_fresh:  # In a block of `as_of_now`, reading the state has done it.
            self._retention.expire()

    def _vectors(self, queries: Sequence[str]) -> list[np.ndarray]:
        """Returns each query's vector, and embeds only those that are not stored."""
        queries = list(map(replace_surrogates, queries))
        sql = "SELECT query, vector FROM vectors WHERE key(query) IN ?"
        known: dict[str, np.ndarray] = {}
        for page in pages_of(dict.fromkeys(queries)):
            known |= {query: np.frombuffer(v, np.float32) for query, v in self._run(sql, page)}
        if new := [query for query in dict.fromkeys(queries) if query not in known]:
            known |= zip(new, self._embed(new), strict=True)
        return [known[query] for query in queries]

    def _embed(self, queries: Sequence[str]) -> np.ndarray:
        vectors = self.embedder.embed(list(queries)).astype(np.float32)
        if not np.isfinite(vectors).all():
            raise InputError(f"The embedder {self.embedder.name} gave a non-finite vector.")
        return vectors

    def _embed_again(self, embedder: str) -> None:
        """Re-embeds every query in one transaction, so an interruption leaves the old vectors."""
        update = "UPDATE vectors SET vector = ? WHERE key(query) = key(?)"
        with self.database.patiently(), self.database.transaction():
            # Another process may have done it while this one waited for its turn.
            if self._states.read().embedder != embedder:
                for page in pages_of(query for (query,) in self._run("SELECT query FROM vectors")):
                    vectors = zip(self._embed(page), page, strict=True)
                    self.database.batch(*((update, v.tobytes(), query) for v, query in vectors))
                self._run("UPDATE state SET embedder = ?", embedder)
                self.learned.clear()
        self.embedder_name = self._states.read().embedder


def _values(rows: Sequence[Sequence[Any]]) -> str:
    """Returns a table with a `?` for each of the rows' values, and columns named column1 and on."""
    row = f"({', '.join('?' * len(rows[0]))})"
    return f"(VALUES {', '.join([row] * len(rows))}) AS new"


def _adding_vectors(by_query: dict[str, np.ndarray]) -> Statement:
    """Returns the statement that stores the vectors of those queries that have an entry."""
    rows = [(query, vector.tobytes()) for query, vector in by_query.items()]
    sql = f"""INSERT INTO vectors SELECT column1, column2 FROM {_values(rows)}
        WHERE EXISTS (SELECT 1 FROM entries WHERE key(query) = key(column1))
        ON CONFLICT DO NOTHING"""
    return (sql, *itertools.chain(*rows))


def _notice(ids: Iterable[str] | None, containing: str | None, partition: str | None) -> Notice:
    if ids is None and containing is None and partition is None:
        raise InputError("Say what to forget: ids, a text or a partition.")
    phrase = None if containing is None else Phrase.of(containing)
    return Notice(phrase, partition, None if ids is None else frozenset(ids))


def _covers(forget: Notice | Forgotten, entry: Entry) -> bool:
    return forget.covers([entry.query, entry.payload], entry.partition, [entry.id])
