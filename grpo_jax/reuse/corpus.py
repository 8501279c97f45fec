"""The latest successes of one partition, parsed and traced."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from grpo_jax.memory.store import Store
from grpo_jax.reuse.adapter.tracing import Program, is_traceable
from grpo_jax.reuse.episodes import (
    FAILURE,
    MAX_PER_QUERY,
    SUCCESS,
    UNRATED,
    Schemas,
    Source,
    Stored,
    without_detours,
)
from grpo_jax.reuse.steps import Episode

# MERGED: The episodes of one partition that reuse may draw on.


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
        return list(map(Stored, self.store.last_of(self.partition, kind, query, MAX_PER_QUERY)))


# MERGED: The latest successes of one partition, parsed and traced.

_MAX_EPISODES = 10_000  # Older ones serve only exact repeats.


@dataclass(frozen=True)
class Example:
    position: int  # In the store.
    program: Program
    source: Source


class Corpus:
    def __init__(self, trusted: Trusted, schemas: Schemas) -> None:
        self._trusted, self._schemas = trusted, schemas
        self.examples: dict[str, Example] = {}  # By id, oldest first.
        self.position = 0  # Up to which the store has been read.
        self._by_query: dict[str, dict[str, Episode]] = defaultdict(dict)
        self._direct: dict[str, list[str]] = {}

    def read_new(self, give_way: Callable[[], None]) -> list[str]:
        """Returns the ids of the examples that were added."""
        new = []
        for position, id in self._trusted.newest(_MAX_EPISODES, self.position):
            give_way()
            self.position = position
            if id in self.examples or (record := self._trusted.store.get(id)) is None:
                continue
            stored = Stored(record.entry)
            episode = stored.episode_under(self._schemas)
            if episode and is_traceable(episode) and not (program := Program(episode)).is_dated:
                self.examples[id] = Example(position, program, stored.source)
                self._by_query[episode.query][id] = episode
                self._direct.pop(episode.query, None)
                self._drop(list(self._by_query[episode.query])[:-MAX_PER_QUERY])
                new.append(id)
        return [id for id in new if id in self.examples]

    def prune(self) -> None:
        """Drops what the store has since retired, evicted or forgotten."""
        live = self._trusted.held_of(self.examples)
        self._drop(self.examples.keys() - set(live[-_MAX_EPISODES:]))

    def sources(self, ids: Iterable[str]) -> list[Source]:
        """Returns the sources of those ids that are still examples. Any thread may call it."""
        return [example.source for id in ids if (example := self.examples.get(id))]

    def episodes(self, query: str) -> dict[str, Episode]:
        return self._by_query[query]

    def direct(self, query: str) -> list[str]:
        """The ids of those without detours, oldest first."""
        if query not in self._direct:
            self._direct[query] = without_detours(self._by_query[query])
        return self._direct[query]

    def programs(self) -> dict[str, Program]:
        found = ((id, example.program) for id, example in self.examples.items())
        return {id: program for id, program in found if id in self.direct(program.query.text)}

    def _drop(self, ids: Iterable[str]) -> None:
        for id in ids:
            query = self.examples.pop(id).program.query.text
            self._direct.pop(query, None)
            del self._by_query[query][id]
            if not self._by_query[query]:
                del self._by_query[query]
