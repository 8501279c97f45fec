"""`types.Memory` over SQLite, and its forks."""

import functools
import hashlib
import json
import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from grpo_jax.memory.embedders import Embedder
from grpo_jax.memory.index import EXACT_BELOW, Index
from grpo_jax.types import Entry, Hit, InputError

_FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE embedder (name TEXT NOT NULL);
CREATE TABLE vectors (query TEXT PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE entries (
    position INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    partition TEXT NOT NULL,
    kind TEXT NOT NULL,
    query TEXT NOT NULL,
    payload TEXT NOT NULL,
    reward REAL NOT NULL
);
CREATE INDEX entries_by_query ON entries (partition, kind, query);
PRAGMA user_version = {_FORMAT_VERSION};
"""
_CACHED = 8192


class Store:
    """An append-only set of entries: adding one that is already there changes nothing.

    The file holds the vectors too. An index is only ever rebuilt from them, on first use.
    """

    def __init__(
        self, path: str | Path, embedder: Embedder, *, exact_below: int = EXACT_BELOW
    ) -> None:
        self._database = _connect(Path(path), embedder.name)
        self._embedder = embedder
        self._exact_below = exact_below
        self._indexes: dict[tuple[str, str], tuple[Index, list[int]]] = {}
        self._vector = functools.lru_cache(_CACHED)(self._read_or_embed)
        self._entry = functools.lru_cache(_CACHED)(self._read_entry)

    @property
    def position(self) -> int:
        """The number of entries. A checkpoint records it, after `commit`."""
        return self._database.execute("SELECT max(position) FROM entries").fetchone()[0] or 0

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        index, positions = self._index(partition, kind)
        found = index.search(self._vector(query), k)
        return [Hit(self._entry(positions[number]), similarity) for number, similarity in found]

    def entries(
        self, partition: str | None = None, kind: str | None = None, query: str | None = None
    ) -> list[Entry]:
        """The entries that equal every given argument, oldest first."""
        wanted = _given(partition, kind, query)
        where = " AND ".join(f"{column} = :{column}" for column in wanted) or "TRUE"
        rows = self._database.execute(f"SELECT position FROM entries WHERE {where}", wanted)
        return [self._entry(position) for (position,) in sorted(rows)]

    def add(self, entry: Entry) -> None:
        digest = _digest(entry)
        if self._holds(digest):
            return
        vector = self._vector(entry.query)
        self._database.execute(
            "INSERT OR IGNORE INTO vectors VALUES (?, ?)", (entry.query, vector.tobytes())
        )
        payload = json.dumps(dict(entry.payload))
        self._database.execute(
            "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (digest, entry.partition, entry.kind, entry.query, payload, entry.reward),
        )
        if (entry.partition, entry.kind) in self._indexes:
            index, positions = self._indexes[entry.partition, entry.kind]
            index.add(vector)
            positions.append(self.position)

    def fork(self) -> "Fork":
        return Fork(self, self._vector)

    def commit(self) -> None:
        self._database.commit()

    def rewind(self, position: int) -> None:
        """Drops, durably, whatever was added after `position`."""
        if not 0 <= position <= self.position:
            raise InputError(
                f"The memory holds {self.position} entries, so it cannot go back to {position}."
            )
        self._database.execute("DELETE FROM entries WHERE position > ?", (position,))
        self._database.execute("DELETE FROM vectors WHERE query NOT IN (SELECT query FROM entries)")
        self.commit()
        self._indexes.clear()
        self._entry.cache_clear()

    def close(self) -> None:
        """Commits first."""
        self.commit()
        self._database.close()

    def _holds(self, digest: bytes) -> bool:
        found = self._database.execute("SELECT 1 FROM entries WHERE digest = ?", (digest,))
        return found.fetchone() is not None

    def _index(self, partition: str, kind: str) -> tuple[Index, list[int]]:
        if (partition, kind) not in self._indexes:
            index, positions = Index(self._exact_below), []
            for position, vector in self._database.execute(
                "SELECT position, vector FROM entries JOIN vectors USING (query)"
                " WHERE partition = ? AND kind = ? ORDER BY position",
                (partition, kind),
            ):
                index.add(np.frombuffer(vector, np.float32))
                positions.append(position)
            self._indexes[partition, kind] = index, positions
        return self._indexes[partition, kind]

    def _read_entry(self, position: int) -> Entry:
        partition, kind, query, payload, reward = self._database.execute(
            "SELECT partition, kind, query, payload, reward FROM entries WHERE position = ?",
            (position,),
        ).fetchone()
        return Entry(partition, kind, query, json.loads(payload), reward)

    def _read_or_embed(self, query: str) -> np.ndarray:
        stored = self._database.execute("SELECT vector FROM vectors WHERE query = ?", (query,))
        if row := stored.fetchone():
            return np.frombuffer(row[0], np.float32)
        vector = self._embedder.embed([query])[0].astype(np.float32)
        if not np.isfinite(vector).all():
            raise InputError(f"The embedder {self._embedder.name} gave a non-finite vector.")
        return vector


class Fork:
    """An overlay: it sees its parent, and keeps its own additions until `commit`."""

    def __init__(self, parent: "Store | Fork", vector: Callable[[str], np.ndarray]) -> None:
        self._parent = parent
        self._vector = vector
        self._added: dict[bytes, Entry] = {}
        self._indexes: dict[tuple[str, str], tuple[Index, list[Entry]]] = defaultdict(
            lambda: (Index(), [])
        )

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        index, added = self._indexes[partition, kind]
        hits = self._parent.search(partition, kind, query, k)
        hits += [
            Hit(added[i], similarity) for i, similarity in index.search(self._vector(query), k)
        ]
        return sorted(hits, key=lambda hit: -hit.similarity)[:k]

    def entries(
        self, partition: str | None = None, kind: str | None = None, query: str | None = None
    ) -> list[Entry]:
        """The entries that equal every given argument, the parent's first."""
        added: Iterable[Entry] = self._added.values()
        for column, value in _given(partition, kind, query).items():
            added = [entry for entry in added if getattr(entry, column) == value]
        return [*self._parent.entries(partition, kind, query), *added]

    def add(self, entry: Entry) -> None:
        digest = _digest(entry)
        if not self._holds(digest):
            index, added = self._indexes[entry.partition, entry.kind]
            index.add(self._vector(entry.query))
            added.append(entry)
            self._added[digest] = entry

    def fork(self) -> "Fork":
        return Fork(self, self._vector)

    def commit(self) -> None:
        for entry in self._added.values():
            self._parent.add(entry)
        self._added.clear()
        self._indexes.clear()

    def _holds(self, digest: bytes) -> bool:
        return digest in self._added or self._parent._holds(digest)


def _given(partition: str | None, kind: str | None, query: str | None) -> dict[str, str]:
    columns = {"partition": partition, "kind": kind, "query": query}
    return {column: value for column, value in columns.items() if value is not None}


def _digest(entry: Entry) -> bytes:
    if not math.isfinite(entry.reward):
        raise InputError(f"A stored reward must be finite, not {entry.reward}.")
    parts = [entry.partition, entry.kind, entry.query, dict(entry.payload), float(entry.reward)]
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).digest()


def _connect(path: Path, embedder: str) -> sqlite3.Connection:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(path, check_same_thread=False)
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(_SCHEMA)
            database.execute("INSERT INTO embedder VALUES (?)", (embedder,))
            database.commit()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > _FORMAT_VERSION:
            raise InputError(
                f"The memory {path} has format {version}, but this version of grpo-jax reads up to"
                f" {_FORMAT_VERSION}. Upgrade grpo-jax."
            )
        (recorded,) = database.execute("SELECT name FROM embedder").fetchone()
    except (OSError, sqlite3.DatabaseError) as error:
        raise InputError(f"Cannot open {path} as a memory: {error}.") from None
    if recorded != embedder:
        raise InputError(f"The memory {path} was embedded with {recorded}, not with {embedder}.")
    return database
