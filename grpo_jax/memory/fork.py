"""Overlays a memory, so that one chain of episodes does not see what another adds."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from grpo_jax.memory.index import Index
from grpo_jax.memory.records import identified
from grpo_jax.types import Entry, Hit, Memory


class Fork:
    """Overlays a memory for one chain, and keeps its additions in RAM until `commit`.

    Args:
      parent: the memory beneath it.
      holds: says whether the parent has an id.
      vector: embeds a query.
      empty: hides the parent's entries.
    """

    def __init__(
        self,
        parent: Memory,
        holds: Callable[[str], bool],
        vector: Callable[[str], np.ndarray],
        empty: bool,
    ) -> None:
        self._sees_parent = not empty
        self._parent, self._parent_holds, self._vector = parent, holds, vector
        self._added: dict[str, Entry] = {}
        self._indexes: dict[tuple[str, str], tuple[Index, list[Entry]]] = defaultdict(
            lambda: (Index(), [])
        )

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        """Returns the `k` nearest entries among its own and its parent's, nearest first."""
        index, added = self._indexes[partition, kind]
        hits = self._parent.search(partition, kind, query, k) if self._sees_parent else []
        hits += [
            Hit(added[i], similarity) for i, similarity in index.search(self._vector(query), k)
        ]
        return sorted(hits, key=lambda hit: -hit.similarity)[:k]

    def holds(self, id: str) -> bool:
        """Returns whether it can see an entry with this id."""
        return id in self._added or (self._sees_parent and self._parent_holds(id))

    def add(self, entry: Entry) -> None:
        """Adds an entry to the overlay, unless its id is already there."""
        entry = identified(entry)
        if not self.holds(entry.id):
            index, added = self._indexes[entry.partition, entry.kind]
            index.add(self._vector(entry.query)[None])
            added.append(entry)
            self._added[entry.id] = entry

    def fork(self, empty: bool = False) -> "Fork":
        """Returns an overlay of this overlay."""
        return Fork(self, self.holds, self._vector, empty)

    def commit(self) -> None:
        """Moves the additions to the parent."""
        for entry in self._added.values():
            self._parent.add(entry)
        self._added.clear()
        self._indexes.clear()
