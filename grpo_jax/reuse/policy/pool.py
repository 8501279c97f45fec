"""Holds the learners of the partitions in use, and updates them in a background thread."""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from grpo_jax.memory.store import Store
from grpo_jax.reuse import priority
from grpo_jax.reuse.adapter.vocabulary import word_shape
from grpo_jax.reuse.corpus import Trusted
from grpo_jax.reuse.episodes import Schemas
from grpo_jax.reuse.policy import ReusePolicy
from grpo_jax.reuse.policy.learners import PartitionLearner
from grpo_jax.reuse.steps import read_fields, read_query
from grpo_jax.types import StoreUnavailable

_REST_SECONDS = 0.5  # Between a learner's updates, so that each reads many entries at once.
_MAX_RESTORE_SECONDS = 3  # How long a request waits while another restores its partition.
_POLL_SECONDS = 0.1
_MAX_LEARNERS = 4096
_MAX_EXAMPLES = 200_000  # Summed over all learners.

_log = logging.getLogger(__name__)


class LearnerPool:
    """Holds the learners of the partitions in use, and the one thread that updates them.

    The least recently used learners are dropped, and restored when they are next needed. Without
    `background`, updates run in the caller's thread.
    """

    def __init__(
        self, store: Store, fit: Callable[..., ReusePolicy], error_budget: float, background: bool
    ) -> None:
        self._store, self._fit, self._error_budget = store, fit, error_budget
        self._worker = priority.background_thread() if background else None
        self._lock = threading.RLock()
        self._queued: set[PartitionLearner] = set()
        self._by_key = collections.OrderedDict[tuple[object, ...], PartitionLearner]()
        self._is_closed = False
        self._is_awaited = threading.Event()  # While it is set, no learner rests.
        self.trainings = 0

    def __iter__(self) -> Iterator[PartitionLearner]:
        with self._lock:
            return iter(list(self._by_key.values()))

    def get(self, partition: str, schemas: Schemas, unrated: bool) -> PartitionLearner:
        """Returns a partition's learner, and schedules its update if it is stale.

        A new learner is restored in the caller's thread, so that even this request can be served.
        """
        key = (partition, unrated, *sorted(schemas.items()))
        with self._lock:
            if is_new := key not in self._by_key:
                self._make_room()
                trusted = Trusted(self._store, partition, unrated)
                self._by_key[key] = PartitionLearner(
                    trusted, schemas, self._fit, self._error_budget
                )
            self._by_key.move_to_end(key)
            learner = self._by_key[key]
        if is_new:
            self._restore(learner)
        learner.restored.wait(_MAX_RESTORE_SECONDS)
        self._schedule(learner)
        return learner

    def drop_forgotten(self) -> None:
        """Drops forgotten text from every learner and cache.

        Idle partitions train again only when they are next needed.
        """

        def drop() -> None:
            for learner in self:
                learner.restored.wait()
                try:
                    learner.drop_forgotten()
                except StoreUnavailable:  # It cannot tell what to keep.
                    with self._lock:
                        kept = ((k, v) for k, v in self._by_key.items() if v is not learner)
                        self._by_key = collections.OrderedDict(kept)
            for cache in (read_query, read_fields, word_shape):
                cache.cache_clear()

        if self._worker:
            self._worker.submit(drop)  # After any training under way, which fills the caches.
        else:
            with self._lock:
                drop()

    def wait(self) -> None:
        """Returns once every learner is up to date with the store, whichever process trains it."""
        while True:
            self._is_awaited.set()
            for learner in self:
                learner.restored.wait()
                self._schedule(learner)
            if self._worker:
                self._worker.submit(int).result()  # It runs after all that is queued.
            self._is_awaited.clear()
            if not any(learner.awaits_other for learner in self):
                return
            time.sleep(_POLL_SECONDS)

    def close(self, wait: bool) -> None:
        """Cancels the queued updates. With `wait`, it waits for the one under way."""
        self._is_closed = True
        self._is_awaited.set()
        if self._worker:
            self._worker.shutdown(wait, cancel_futures=True)

    def _make_room(self) -> None:
        examples = sum(learner.size for learner in self)
        while len(self._by_key) >= _MAX_LEARNERS or examples > _MAX_EXAMPLES:
            examples -= self._by_key.popitem(last=False)[1].size

    def _restore(self, learner: PartitionLearner) -> None:
        try:
            # After a failure, the learner's first update tries again.
            with contextlib.suppress(StoreUnavailable), self._store.database.waiting(None):
                learner.restore()
        finally:
            learner.restored.set()

    def _schedule(self, learner: PartitionLearner) -> None:
        def update() -> None:
            self._is_awaited.wait(learner.updated + _REST_SECONDS - time.monotonic())
            learner.updated = time.monotonic()
            with self._lock:
                self._queued.discard(learner)
            try:
                self.trainings += learner.update()
            except StoreUnavailable as error:  # The learner is still stale, and tries again.
                _log.debug("Reuse could not learn from partition %s: %s", learner.partition, error)
            except Exception:  # What was learned before goes on serving.
                if not self._is_closed:
                    _log.exception("Reuse could not learn from partition %s.", learner.partition)

        if learner in self._queued or not (learner.restored.is_set() and learner.is_stale()):
            return
        with self._lock:
            if self._worker is None:
                with self._store.database.waiting(None):
                    self.trainings += learner.update()
            elif learner not in self._queued:
                self._queued.add(learner)
                self._worker.submit(update)
