"""Gives views of a store that do not see what other episodes add.

A `Fork` keeps one chain's additions to itself. A `Snapshot` shows a store as it was at an earlier
position, while others go on adding to it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from grpo_jax.memory.index import Index
from grpo_jax.memory.records import identified
from grpo_jax.types import Entry, Hit

if TYPE_CHECKING:
    from grpo_jax.memory.store import Store

_ALL = 2**62


class Fork:
    """Overlays a memory for one chain, and keeps its additions in RAM until `commit`.

    An `empty` one does not see its parent's entries.
    """

    def __init__(self, parent: "Store | Snapshot | Fork", empty: bool) -> None:
        self._parent, self._sees_parent = parent, not empty
        self.vector: Callable[[str], np.ndarray] = parent.vector
        self._added: dict[str, Entry] = {}
        self._indexes: dict[tuple[str, str], tuple[Index, list[Entry]]] = defaultdict(
            lambda: (Index(), [])
        )

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        """Returns the `k` nearest entries among its own and its parent's, nearest first."""
        index, added = self._indexes[partition, kind]
        hits = self._parent.search(partition, kind, query, k) if self._sees_parent else []
        hits += [Hit(added[i], near) for i, near in index.search(self.vector(query), k)]
        return sorted(hits, key=lambda hit: -hit.similarity)[:k]

    def holds(self, id: str) -> bool:
        """Returns whether it can see an entry with this id."""
        return id in self._added or (self._sees_parent and self._parent.holds(id))

    def add(self, entry: Entry) -> None:
        """Adds an entry to the overlay, unless its id is already there."""
        entry = identified(entry)
        if not self.holds(entry.id):
            index, added = self._indexes[entry.partition, entry.kind]
            index.add(self.vector(entry.query)[None])
            added.append(entry)
            self._added[entry.id] = entry

    def fork(self, empty: bool = False) -> "Fork":
        """Returns an overlay of this overlay."""
        return Fork(self, empty)

    def commit(self) -> None:
        """Moves the additions to the parent."""
        for entry in self._added.values():
            self._parent.add(entry)
        self._added.clear()
        self._indexes.clear()


class Snapshot:
    """Hides the entries that a store got after `position`. Additions go through to the store."""

    def __init__(self, store: "Store", position: int) -> None:
        self._store, self._position, self.vector = store, position, store.vector

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        """Returns the `k` nearest of the entries that the store had, nearest first."""
        hidden = self._later(partition, kind)
        while True:
            spare = len(hidden)
            hits = self._store.search(partition, kind, query, k + spare)
            if len(hidden := self._later(partition, kind)) <= spare:  # No thread added meanwhile.
                return [hit for hit in hits if hit.entry.id not in hidden][:k]

    def holds(self, id: str) -> bool:
        """Returns whether the store had an entry with this id."""
        record = self._store.get(id)
        return bool(record and id not in self._later(record.entry.partition, record.entry.kind))

    def add(self, entry: Entry) -> None:
        """Adds an entry to the store. The snapshot does not see it."""
        self._store.add(entry)

    def fork(self, empty: bool = False) -> Fork:
        """Returns a private overlay of this snapshot."""
        return Fork(self, empty)

    def commit(self) -> None:
        """Makes the store's additions durable."""
        self._store.commit()

    def _later(self, partition: str, kind: str) -> set[str]:
        return {id for _, id in self._store.newest(partition, kind, _ALL, after=self._position)}
