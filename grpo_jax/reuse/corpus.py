"""Reads the episodes of one partition that reuse may draw on, and keeps them traced."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from grpo_jax.memory.recent import Recent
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
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import Episode
from grpo_jax.types import Entry

_MAX_EPISODES = 10_000  # The adapter learns from the latest. Older ones serve only exact repeats.
_MAX_TRACED = 64


class Trusted:
    """Reads a partition's trusted entries from the store.

    Those are its successes, and with `unrated` also the model's episodes that nobody has rated.
    """

    def __init__(self, store: Store, partition: str, unrated: bool) -> None:
        self.store, self.partition, self.unrated = store, partition, unrated
        self.kinds = (SUCCESS, UNRATED) if unrated else (SUCCESS,)

    def holds(self, id: str) -> bool:
        """Returns whether the entry with this id is stored and trusted."""
        return bool(self.held_of([id]))

    def held_of(self, ids: Collection[str]) -> list[str]:
        """Returns those of `ids` that are stored and trusted, in the same order."""
        kinds = self.store.kinds_of(ids)
        return [id for id in ids if kinds.get(id) in self.kinds]

    def newest(self, n: int, after: int) -> list[tuple[int, str]]:
        """Returns (position, id) of the last `n` entries after a position, oldest first."""
        return self.store.newest(self.partition, self.kinds, n, after)[-n:]

    def nearest(self, query: str, k: int) -> list[tuple[str, float]]:
        """Returns (id, similarity) of the `k` entries nearest to a query, nearest first."""
        found = (self.store.nearest(self.partition, kind, query, k) for kind in self.kinds)
        return sorted(itertools.chain(*found), key=lambda hit: -hit[1])[:k]

    def of_query(self, query: str) -> tuple[list[Stored], list[Entry]]:
        """Returns the latest trusted entries of exactly this query, and its latest failures.

        Rated entries come first, and within a kind the newest.
        """
        found = self.store.last_of(self.partition, (*self.kinds, FAILURE), query, MAX_PER_QUERY)
        trusted = [Stored(entry) for entry in found if entry.kind != FAILURE]
        return trusted, [entry for entry in found if entry.kind == FAILURE]


@dataclass(frozen=True)
class Example:
    """Holds a traced episode, with its position in the store and how it came about."""

    position: int
    program: Program
    source: Source


class Corpus:
    """Holds the adapter's training data: a partition's latest trusted episodes, traced.

    It leaves out episodes that are too long to trace, or used a tool whose schema differs from
    `schemas`. Dated episodes are no programs, but they show the policy where proposals go wrong.
    """

    def __init__(self, trusted: Trusted, schemas: Schemas) -> None:
        self._trusted, self._schemas = trusted, schemas
        self.examples: dict[str, Example] = {}  # By id, oldest first.
        self.position = 0  # The store has been read up to this position.
        self._by_query: dict[str, dict[str, Episode]] = defaultdict(dict)
        self._direct: dict[str, list[str]] = {}
        self._new: list[str] = []  # Kept for the next call, if the store fails during `read_new`.
        self._traced = Recent[Program](_MAX_TRACED)

    def trace(self, id: str, episode: Episode) -> Program:
        """Returns an entry's episode as a program. Any thread may call it.

        The latest are kept, since an entry is read when it is stored and again when it is rated.
        """
        program = self._traced.get(id)
        if program is None or program.episode != episode:
            program = self._traced.keep(id, Program(episode))
        return program

    def read_new(self) -> list[str]:
        """Reads the store's new entries, and returns the ids of those that became examples."""
        positions = {id: at for at, id in self._trusted.newest(_MAX_EPISODES, self.position)}
        unread = [id for id in positions if id not in self.examples]
        for record in paced(self._trusted.store.get_many(unread)):
            id, stored = record.entry.id, Stored(record.entry)
            episode = stored.episode_under(self._schemas)
            if episode and is_traceable(episode):
                self.examples[id] = Example(positions[id], self.trace(id, episode), stored.source)
                self._by_query[episode.query][id] = episode
                self._direct.pop(episode.query, None)
                self._drop(list(self._by_query[episode.query])[:-MAX_PER_QUERY])
                self._new.append(id)
        self.position = max(positions.values(), default=self.position)
        new, self._new = self._new, []
        return [id for id in new if id in self.examples]

    def prune(self) -> None:
        """Drops what the store has since retired, evicted or forgotten."""
        self._traced = Recent[Program](_MAX_TRACED)
        live = self._trusted.held_of(self.examples)
        self._drop(self.examples.keys() - set(live[-_MAX_EPISODES:]))

    def sources(self, ids: Iterable[str]) -> Iterator[Source]:
        """Yields the sources of those ids that are still examples. Any thread may call it."""
        return (example.source for id in ids if (example := self.examples.get(id)))

    def episodes(self, query: str) -> dict[str, Episode]:
        """Returns the episodes of one query by id, oldest first."""
        return self._by_query[query]

    def direct(self, query: str) -> list[str]:
        """Returns the ids of a query's episodes that made no needless call, oldest first."""
        if query not in self._direct:
            self._direct[query] = without_detours(self._by_query[query])
        return self._direct[query]

    def programs(self) -> dict[str, Program]:
        """Returns the programs to train on, by id: the undated ones with no needless call."""
        found = ((id, example.program) for id, example in paced(self.examples.items()))
        return {id: p for id, p in found if not p.is_dated and id in self.direct(p.query.text)}

    def _drop(self, ids: Iterable[str]) -> None:
        for id in ids:
            query = self.examples.pop(id).program.query.text
            self._direct.pop(query, None)
            del self._by_query[query][id]
            if not self._by_query[query]:
                del self._by_query[query]
