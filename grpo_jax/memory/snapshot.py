"""Shows a store as it was at an earlier position, while others go on adding to it."""

import functools

import numpy as np

from grpo_jax.memory.fork import Fork
from grpo_jax.memory.store import Store
from grpo_jax.text import replace_surrogates
from grpo_jax.types import Entry, Hit

_ALL = 2**62


class Snapshot:
    """Hides the entries that a store got after `position`. Additions go through to the store."""

    def __init__(self, store: Store, position: int) -> None:
        self._store, self._position = store, position
        self._vector = functools.cache(self._embed)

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
        return Fork(self, self.holds, self._vector, empty)

    def commit(self) -> None:
        """Makes the store's additions durable."""
        self._store.commit()

    def _later(self, partition: str, kind: str) -> set[str]:
        return {id for _, id in self._store.newest(partition, kind, _ALL, after=self._position)}

    def _embed(self, query: str) -> np.ndarray:
        return self._store.embedder.embed([replace_surrogates(query)])[0].astype(np.float32)
