"""The apprentices of the partitions in use, and the one thread in which they study."""

import collections
import concurrent.futures
import logging
import threading
from collections.abc import Callable, Iterator

from grpo_jax.memory.store import Store
from grpo_jax.reuse.apprentice import Apprentice
from grpo_jax.reuse.episodes import Schemas
from grpo_jax.reuse.fields import read_fields
from grpo_jax.reuse.policy import Policy
from grpo_jax.reuse.queries import read_query
from grpo_jax.reuse.right_of_way import RightOfWay
from grpo_jax.reuse.trusted import Trusted
from grpo_jax.reuse.vocabulary import look_of

_MOST_APPRENTICES = 4096
_MOST_EXAMPLES = 200_000  # Among them all.

_log = logging.getLogger(__name__)


class Apprentices:
    """The least recently used ones are dropped, and learn again when they are next needed."""

    def __init__(self, store: Store, fit: Callable[..., Policy], background: bool) -> None:
        self._store, self._fit = store, fit
        self._worker = concurrent.futures.ThreadPoolExecutor(1) if background else None
        self._lock = threading.RLock()
        self._queued: set[Apprentice] = set()
        self._by_key = collections.OrderedDict[tuple[object, ...], Apprentice]()
        self._is_closed = False
        self.trainings, self.right_of_way = 0, RightOfWay()

    def __iter__(self) -> Iterator[Apprentice]:
        with self._lock:
            return iter(list(self._by_key.values()))

    def get(self, partition: str, schemas: Schemas, unrated: bool) -> Apprentice:
        """It is also set to study whatever is new."""
        key = (partition, unrated, *sorted(schemas.items()))
        with self._lock:
            if key not in self._by_key:
                self._make_room()
                trusted = Trusted(self._store, partition, unrated)
                self._by_key[key] = Apprentice(
                    trusted, schemas, self._fit, self.right_of_way.give_way
                )
            self._by_key.move_to_end(key)
            apprentice = self._by_key[key]
        self._schedule(apprentice)
        return apprentice

    def drop_forgotten(self) -> None:
        """In idle partitions too. They learn again only when they are next needed."""

        def drop() -> None:
            for apprentice in self:
                apprentice.drop_forgotten()
            for cache in (read_query, read_fields, look_of):
                cache.cache_clear()

        if self._worker:
            self._worker.submit(drop)  # After any training under way, which fills the caches.
        else:
            with self._lock:
                drop()

    def wait(self) -> None:
        for apprentice in self:
            self._schedule(apprentice)
        if self._worker:
            self._worker.submit(int).result()  # It runs after all that is queued.

    def close(self, wait: bool) -> None:
        self._is_closed = True
        if self._worker:
            self._worker.shutdown(wait, cancel_futures=True)

    def _make_room(self) -> None:
        examples = sum(apprentice.size for apprentice in self)
        while len(self._by_key) >= _MOST_APPRENTICES or examples > _MOST_EXAMPLES:
            examples -= self._by_key.popitem(last=False)[1].size

    def _schedule(self, apprentice: Apprentice) -> None:
        def study() -> None:
            with self._lock:
                self._queued.discard(apprentice)
            try:
                self.trainings += apprentice.study()
            except Exception:  # What was learned before goes on serving.
                if not self._is_closed:
                    _log.exception("Reuse could not learn from partition %s.", apprentice.partition)

        with self._lock:
            if apprentice in self._queued or not apprentice.has_news():
                return
            if self._worker is None:
                self.trainings += apprentice.study()
            else:
                self._queued.add(apprentice)
                self._worker.submit(study)
