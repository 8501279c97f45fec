"""A memory's overlay, for a chain of episodes that must not see another's."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from grpo_jax.memory.index import Index
from grpo_jax.memory.records import identified
from grpo_jax.types import Entry, Hit, Memory


class Fork:
    """It sees its parent unless it starts `empty`, and keeps its own additions until `commit`."""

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
        index, added = self._indexes[partition, kind]
        hits = self._parent.search(partition, kind, query, k) if self._sees_parent else []
        hits += [
            Hit(added[i], similarity) for i, similarity in index.search(self._vector(query), k)
        ]
        return sorted(hits, key=lambda hit: -hit.similarity)[:k]

    def holds(self, id: str) -> bool:
        return id in self._added or (self._sees_parent and self._parent_holds(id))

    def add(self, entry: Entry) -> None:
        entry = identified(entry)
        if not self.holds(entry.id):
            index, added = self._indexes[entry.partition, entry.kind]
            index.add(self._vector(entry.query)[None])
            added.append(entry)
            self._added[entry.id] = entry

    def fork(self, empty: bool = False) -> "Fork":
        return Fork(self, self.holds, self._vector, empty)

    def commit(self) -> None:
        for entry in self._added.values():
            self._parent.add(entry)
        self._added.clear()
        self._indexes.clear()
