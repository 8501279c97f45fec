"""Keeps each partition's adapter and policy up to date with the store, in a background thread.

A partition is first trained at 20 episodes, and again each time they have grown by a fifth. Each
training is saved in the store, and a new process starts from it. A forget deletes it there too.
"""

import collections
import concurrent.futures
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.memory.store import Store
from grpo_jax.reuse.adapter import Adapter, Neighbours, Weights
from grpo_jax.reuse.adapter.tracing import Program
from grpo_jax.reuse.adapter.vocabulary import word_shape
from grpo_jax.reuse.corpus import Corpus, Trusted
from grpo_jax.reuse.episodes import Schemas
from grpo_jax.reuse.policy import (
    Drift,
    Outcome,
    PolicyInput,
    ReusePolicy,
    Thresholds,
    label_episode,
    saved,
)
from grpo_jax.reuse.precedents import Precedents
from grpo_jax.reuse.steps import read_fields, read_query

_MIN_EPISODES = 20
_GROWTH = 0.2  # Training is due again when the episodes have grown by this share.
_MIN_AFTER_DRIFT = 100
_FOLDS = 5
_MAX_TO_REFOLD = 1500  # Up to this many episodes, all are labelled again when they double.
_ENOUGH_LABELLED = 3000  # No further fold is trained once this many episodes have been labelled.
_NEIGHBOURS = 12
_QUERIES_UNDER_WAY = 256
_MAX_TRAFFIC = 2000

_log = logging.getLogger(__name__)

_MAX_WAIT_SECONDS = 0.02  # So that learning goes on under any load.

_MAX_RESTORE_SECONDS = 3  # How long a request waits while another restores its partition.

_MAX_LEARNERS = 4096
_MAX_EXAMPLES = 200_000  # Summed over all learners.


@dataclass(frozen=True)
class Learned:
    """Holds the result of one training. It is replaced whole, so no request sees half of one.

    Attributes:
      adapter: proposes turns.
      policy: decides whether they are served.
      erasures: `Store.erasures` when the training's episodes were read.
      neighbours: searches the store, with a cache for an episode's later turns.
    """

    adapter: Adapter
    policy: ReusePolicy
    erasures: int
    neighbours: Callable[[str], Neighbours]


def query_hash(query: str) -> int:
    """Returns a number that identifies a query without keeping its text."""
    return seeds.derive("reuse query", query)


class PartitionLearner:
    """Trains one partition's adapter and policy. Only one thread may call `update`.

    Attributes:
      learned: the latest training, or None before the first. Requests read it.
      traffic: the latest proposals, for calibration. Requests add to it.
      drift: the drift tests, which requests and new labels feed.
      drifts: how often those have raised an alarm.
      branches_to_audit: the ids of branches that got a bad rating, until an audit agrees with them.
      precedents: the evidence for the crossing rule.
      corpus: the traced episodes.
      restored: is set once `restore` has ended. No `update` may run before that.
    """

    def __init__(
        self,
        trusted: Trusted,
        schemas: Schemas,
        fit: Callable[..., ReusePolicy],
        error_budget: float,
        yield_to_requests: Callable[[], None],
    ) -> None:
        self.trusted, self.schemas = trusted, schemas
        self.store, self.partition = trusted.store, trusted.partition
        self.learned: Learned | None = None
        self.traffic = collections.deque[PolicyInput](maxlen=_MAX_TRAFFIC)
        self.drift, self.drifts = Drift(), 0
        self.branches_to_audit: set[int] = set()
        self.precedents = Precedents(trusted, schemas)
        self._search = functools.partial(trusted.nearest, k=_NEIGHBOURS)
        self._yield_to_requests = yield_to_requests
        self._fit, self.corpus = fit, Corpus(trusted, schemas)
        self.restored, self._error_budget = threading.Event(), error_budget
        self._trained_on: list[str] = []  # The ids of the examples at the last training.
        self._unlabelled: list[str] = []  # Those that `restore` has read, and left to `update`.
        self._outcomes: dict[str, list[Outcome]] = {}
        self._erasures, self._position = self.store.erasures, -1  # As at the last update.
        self._drifted_at = 0  # The store's position at the last drift.
        self._backed_off = False  # True from a drift until the next training.
        self._num_new = self._size_at_refold = 0

    @property
    def size(self) -> int:
        """Returns the number of traced episodes that it holds."""
        return len(self.corpus.examples)

    def is_stale(self) -> bool:
        """Returns whether the store has changed since the last `update`, or drift was found."""
        last_read = (self._erasures, self._position)
        return self.drift.alarm or last_read != (self.store.erasures, self.store.position)

    def drop_forgotten(self) -> None:
        """Discards all that was learned, if any entry has been forgotten since the last call.

        Any label may depend on a forgotten episode, so all are computed again.
        """
        if (erasures := self.store.erasures) == self._erasures:
            return
        self._erasures, self._position = erasures, -1
        self.learned, self._size_at_refold = None, 0
        self._outcomes.clear()
        self.traffic.clear()
        self.precedents.drop_forgotten()
        self.corpus.prune()
        self._num_new = len(self.corpus.examples)

    def restore(self) -> None:
        """Takes up the training that the store holds, if there is one."""
        if (training := saved.load(self.trusted, self.schemas)) is None:
            return
        self.precedents.read_all(lambda: None)
        self.corpus.read_new(lambda: None)
        known = set(training.examples)
        self._num_new = len(self.corpus.examples)  # All of them, if the rest should fail.
        if not (programs := {id: p for id, p in self.corpus.programs().items() if id in known}):
            return
        adapter = self._adapter(programs, weights=training.weights)
        self._outcomes = {id: list(found) for id, found in training.outcomes.items()}
        self._trained_on, self._size_at_refold = list(training.examples), training.size_at_refold
        self._drifted_at, self._backed_off = training.drifted_at, training.backed_off
        self.traffic.extend(training.traffic)
        is_same = training.error_budget == self._error_budget or self._backed_off
        self._publish(adapter, training.policy if is_same else self._fit_policy())
        self._unlabelled = [id for id in self.corpus.examples if id not in known]
        self._num_new = 0

    def update(self) -> bool:
        """Labels the new successes, and trains if that is due. Returns whether it trained."""
        self.drop_forgotten()
        self._position = self.store.position
        if self.drift.alarm:
            self._back_off()
        self.precedents.read_all(self._yield_to_requests)
        new = [*self._unlabelled, *self.corpus.read_new(self._yield_to_requests)]
        new, self._unlabelled = [id for id in new if id in self.corpus.examples], []
        self._num_new += len(new)
        if self.learned and len(new) <= len(self._trained_on) / 2:
            for id in new:
                self._label(id, self.learned.adapter)
                policy = self.learned.policy
                for outcome in () if self._backed_off else self._outcomes[id]:
                    if policy.can_judge(outcome):
                        self.drift.observe_outcome(policy.chance(outcome), outcome.right)
        if is_due := self._is_due():
            self._train()
        return is_due

    def _is_due(self) -> bool:
        if self.learned is None:
            return self._num_new > 0 and len(self.corpus.examples) >= _MIN_EPISODES
        minimum, known = _MIN_EPISODES // 2, len(self._trained_on)
        if self._drifted_at:  # Only the labels since then count, so they are used sooner.
            since = sum(e.position > self._drifted_at for e in self.corpus.examples.values())
            minimum, known = _MIN_AFTER_DRIFT, min(known, 2 * since)
        return self._num_new >= max(minimum, _GROWTH * known)

    def _back_off(self) -> None:
        """Stops serving all but exact repeats, until labels from the new traffic support more."""
        _log.info("The traffic of partition %s has drifted, so reuse backs off.", self.partition)
        if self.learned:
            cautious = replace(self.learned.policy, thresholds=Thresholds())
            self.learned = replace(self.learned, policy=cautious)
        self._drifted_at, self._num_new, self._backed_off = self.corpus.position, 0, True
        self.traffic.clear()
        self.drift, self.drifts = Drift(), self.drifts + 1
        self._save()

    def _label(self, id: str, adapter: Adapter) -> None:
        """Labels an episode's turns, except those that memory wrote or could have replayed."""
        self._yield_to_requests()
        example, self._outcomes[id] = self.corpus.examples[id], []
        episode = example.program.episode
        successes, direct = self.corpus.episodes(episode.query), self.corpus.direct(episode.query)
        if id not in direct:
            return
        earlier = [successes[other] for other in direct[: direct.index(id)]]
        turns = [
            depth
            for depth in range(len(episode.turns))
            if depth not in example.source.reused
            and all(other.next_turn(episode.before(depth)) is None for other in earlier)
        ]
        if turns:
            known = (list(successes.values()), self._search(episode.query), self.trusted.holds)
            self._outcomes[id] = label_episode(
                adapter, query_hash(episode.query), episode, turns, *known
            )

    def _train(self) -> None:
        self.corpus.prune()
        examples, programs = self.corpus.examples, self.corpus.programs()
        self._num_new = 0
        if not programs:
            return
        # An episode is labelled by an adapter that has not seen it: the previous one, or else one
        # that is trained here on the other folds.
        self._outcomes = {id: found for id, found in self._outcomes.items() if id in examples}
        if 2 * self._size_at_refold <= len(programs) <= _MAX_TO_REFOLD:
            self._outcomes, self._size_at_refold = {}, len(programs)
        folds = {
            id: seeds.derive("fold", e.program.query.text) % _FOLDS for id, e in examples.items()
        }
        previous, labelled = self.learned.adapter.weights if self.learned else None, 0
        for fold in range(_FOLDS):
            unlabelled = [id for id in examples if folds[id] == fold and id not in self._outcomes]
            others = {id: program for id, program in programs.items() if folds[id] != fold}
            if unlabelled and others and labelled < _ENOUGH_LABELLED:
                adapter = self._adapter(others)
                previous, labelled = previous or adapter.weights, labelled + len(unlabelled)
                for id in unlabelled:
                    self._label(id, adapter)
            else:
                self._outcomes |= {id: [] for id in unlabelled}

        policy = self._fit_policy()
        self._publish(self._adapter(programs, previous=previous), policy)
        self._trained_on, self._backed_off = list(examples), False
        self._save()

    def _adapter(self, programs: Mapping[str, Program], **weights: Weights | None) -> Adapter:
        return Adapter(programs, self.store.vectors, self.store.embedder.embed_words, **weights)

    def _fit_policy(self) -> ReusePolicy:
        examples = self.corpus.examples.items()
        labelled = [(e.position, o) for id, e in examples for o in self._outcomes.get(id, ())]
        return self._fit(
            [outcome for _, outcome in labelled],
            recent=sum(position > self._drifted_at for position, _ in labelled),
            traffic=self.traffic.copy(),
        )

    def _publish(self, adapter: Adapter, policy: ReusePolicy) -> None:
        neighbours = functools.lru_cache(_QUERIES_UNDER_WAY)(self._search)
        self.learned = Learned(adapter, policy, self._erasures, neighbours)

    def _save(self) -> None:
        if self.learned is None:
            return
        training = saved.Training(
            self.learned.adapter.weights,
            self.learned.policy,
            self._error_budget,
            self._trained_on,
            self._outcomes,
            list(self.traffic.copy()),
            self._drifted_at,
            self._backed_off,
            self._size_at_refold,
        )
        saved.save(training, self.trusted, self.schemas, self.learned.erasures)


class PriorityGate:
    """Makes background learning pause while requests are being decided.

    Neither the GIL nor the store's lock is fair. A loop of short queries takes both back before a
    waiting thread has woken, and can keep that thread waiting for a fifth of a second.
    """

    def __init__(self) -> None:
        self._changed, self._deciding = threading.Condition(), 0

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Marks a request as being decided for the length of the block."""
        with self._changed:
            self._deciding += 1
        try:
            yield
        finally:
            with self._changed:
                self._deciding -= 1
                self._changed.notify_all()

    def yield_to_requests(self) -> None:
        """Waits, for a short time at most, until no request is being decided."""
        with self._changed:
            self._changed.wait_for(lambda: not self._deciding, _MAX_WAIT_SECONDS)


class LearnerPool:
    """Holds the learners of the partitions in use, and the one thread that updates them.

    The least recently used learners are dropped, and restored when they are next needed. Without
    `background`, updates run in the caller's thread.
    """

    def __init__(
        self, store: Store, fit: Callable[..., ReusePolicy], error_budget: float, background: bool
    ) -> None:
        self._store, self._fit, self._error_budget = store, fit, error_budget
        self._worker = concurrent.futures.ThreadPoolExecutor(1) if background else None
        self._lock = threading.RLock()
        self._queued: set[PartitionLearner] = set()
        self._by_key = collections.OrderedDict[tuple[object, ...], PartitionLearner]()
        self._is_closed = False
        self.trainings, self.gate = 0, PriorityGate()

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
                    trusted, schemas, self._fit, self._error_budget, self.gate.yield_to_requests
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
                learner.drop_forgotten()
            for cache in (read_query, read_fields, word_shape):
                cache.cache_clear()

        if self._worker:
            self._worker.submit(drop)  # After any training under way, which fills the caches.
        else:
            with self._lock:
                drop()

    def wait(self) -> None:
        """Returns once every learner is up to date with the store."""
        for learner in self:
            learner.restored.wait()
            self._schedule(learner)
        if self._worker:
            self._worker.submit(int).result()  # It runs after all that is queued.

    def close(self, wait: bool) -> None:
        """Cancels the queued updates. With `wait`, it waits for the one under way."""
        self._is_closed = True
        if self._worker:
            self._worker.shutdown(wait, cancel_futures=True)

    def _make_room(self) -> None:
        examples = sum(learner.size for learner in self)
        while len(self._by_key) >= _MAX_LEARNERS or examples > _MAX_EXAMPLES:
            examples -= self._by_key.popitem(last=False)[1].size

    def _restore(self, learner: PartitionLearner) -> None:
        try:
            learner.restore()
        except Exception:  # It is trained anew.
            _log.exception("Reuse could not restore what partition %s learned.", learner.partition)
        finally:
            learner.restored.set()

    def _schedule(self, learner: PartitionLearner) -> None:
        def update() -> None:
            with self._lock:
                self._queued.discard(learner)
            try:
                self.trainings += learner.update()
            except Exception:  # What was learned before goes on serving.
                if not self._is_closed:
                    _log.exception("Reuse could not learn from partition %s.", learner.partition)

        with self._lock:
            if learner in self._queued or not (learner.restored.is_set() and learner.is_stale()):
                return
            if self._worker is None:
                self.trainings += learner.update()
            else:
                self._queued.add(learner)
                self._worker.submit(update)
