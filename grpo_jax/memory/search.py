"""Keeps this process's vector indexes in step with a store that many processes write.

Entries take their positions in turn, so they commit in order, and an index only has to read what
lies past the last position that it has seen. Deleted entries are found out by each search.
"""

import contextlib
import threading
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from grpo_jax.memory.database import Database
from grpo_jax.memory.index import Index
from grpo_jax.memory.state import State
from grpo_jax.text import replace_surrogates

_PAGE = 2048
_NEW_VECTORS = f"""SELECT position,
    (SELECT vector FROM vectors WHERE key(vectors.query) = key(entries.query)) FROM entries
    WHERE partition = ? AND kind = ? AND position > ? ORDER BY position LIMIT {_PAGE}"""
_ENTRIES_AT = "SELECT position, id, partition, kind FROM entries WHERE position IN ?"


@dataclass
class _KindIndex:
    """Holds the vector index of one partition and kind. Searches skip its deleted entries."""

    index: Index
    positions: list[int] = field(default_factory=list)
    removed: set[int] = field(default_factory=set)  # Deleted positions that a search has found.
    read_up_to: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Indexes:
    """Holds an index for each partition and kind that has been searched. Threads may share it."""

    def __init__(self, database: Database, exact_below: int) -> None:
        self._database, self._exact_below = database, exact_below
        self._by_key: dict[tuple[str, str], _KindIndex] = {}

    def nearest(
        self, key: tuple[str, str], vector: Float[np.ndarray, " d"], k: int, state: State
    ) -> list[tuple[str, float]]:
        """Returns the ids and similarities of the `k` nearest entries of a partition and kind."""
        indexed = self._caught_up(key, state)
        hits: list[tuple[str, float]] = []
        for wanted in (k, 8 * k):
            with indexed.lock:
                nearest = indexed.index.search(vector, wanted)
                found = {indexed.positions[i]: near for i, near in nearest}
                size = len(indexed.positions)
            ids = self._ids_at(key, list(found))
            indexed.removed |= found.keys() - ids.keys()
            hits = [(ids[at], near) for at, near in found.items() if at in ids]
            if len(hits) >= min(k, size - len(indexed.removed)):
                return hits[:k]
        if indexed.removed:
            self._drop(key, indexed)
            return self.nearest(key, vector, k, state)
        return hits

    def wait(self, key: tuple[str, str], state: State) -> None:
        """Returns once ScaNN has been built for a partition and kind, if a build is due."""
        with (indexed := self._caught_up(key, state)).lock:
            indexed.index.refresh(wait=True)

    def clear(self) -> None:
        """Drops every index."""
        self._by_key = {}

    def _drop(self, key: tuple[str, str], indexed: _KindIndex) -> None:
        if self._by_key.get(key) is indexed:
            self._by_key.pop(key, None)

    def _ids_at(self, key: tuple[str, str], positions: list[int]) -> dict[int, str]:
        rows = self._database.run(_ENTRIES_AT, positions) if positions else []
        # After a backup is restored, a position may be given again, and to another tenant.
        wanted = tuple(map(replace_surrogates, key))
        return {at: id for at, id, *theirs in rows if tuple(theirs) == wanted}

    def _caught_up(self, key: tuple[str, str], state: State) -> _KindIndex:
        """Returns the index of a partition and kind, with what any process has added since."""
        if (old := self._by_key.get(key)) and len(old.removed) > len(old.positions) / 4:
            self._drop(key, old)
        indexed = self._by_key.get(key) or self._by_key.setdefault(
            key, _KindIndex(Index(self._exact_below))
        )
        # The first reading of a large index takes long, however quick the server is.
        is_far = state.position - indexed.read_up_to > _PAGE
        with indexed.lock, self._database.waiting(None) if is_far else contextlib.nullcontext():
            while indexed.read_up_to < state.position:
                rows = self._database.run(_NEW_VECTORS, *key, indexed.read_up_to)
                if rows:
                    indexed.index.add(np.stack([np.frombuffer(v, np.float32) for _, v in rows]))
                    indexed.positions += [position for position, _ in rows]
                    indexed.read_up_to = rows[-1][0]
                if len(rows) < _PAGE:
                    indexed.read_up_to = max(indexed.read_up_to, state.position)
        return indexed
