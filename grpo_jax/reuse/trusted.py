"""The episodes of one partition that reuse may draw on."""

import itertools
from collections.abc import Collection

from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import FAILURE, MOST_OF_ONE_QUERY, SUCCESS, UNRATED, Stored


class Trusted:
    """Its successes, and with `unrated` also what the model wrote and nobody has rated."""

    def __init__(self, store: Store, partition: str, unrated: bool) -> None:
        self.store, self.partition, self.unrated = store, partition, unrated
        self.kinds = (SUCCESS, UNRATED) if unrated else (SUCCESS,)

    def holds(self, id: str) -> bool:
        return bool(self.held_of([id]))

    def held_of(self, ids: Collection[str]) -> list[str]:
        kinds = self.store.kinds_of(ids)
        return [id for id in ids if kinds.get(id) in self.kinds]

    def newest(self, n: int, after: int) -> list[tuple[int, str]]:
        """The positions and ids of the last n past a position, oldest first."""
        found = (self.store.newest(self.partition, kind, n, after) for kind in self.kinds)
        return sorted(itertools.chain(*found))[-n:]

    def nearest(self, query: str, k: int) -> list[tuple[str, float]]:
        found = (self.store.nearest(self.partition, kind, query, k) for kind in self.kinds)
        return sorted(itertools.chain(*found), key=lambda hit: -hit[1])[:k]

    def of_query(self, query: str) -> list[Stored]:
        """Newest first, and the rated before the unrated."""
        return [stored for kind in self.kinds for stored in self._last(kind, query)]

    def failures_of(self, query: str) -> list[Stored]:
        return self._last(FAILURE, query)

    def _last(self, kind: str, query: str) -> list[Stored]:
        return list(map(Stored, self.store.last_of(self.partition, kind, query, MOST_OF_ONE_QUERY)))
