"""Keeps a partition's adapter and policy up to date with the store.

A partition is first trained at 20 episodes, and again each time they have grown by a fifth. Of the
processes that share a store, the one that gets the partition's lock trains, and saves the result in
the store. The others load it, as does a new process. A forget deletes it there too.
"""

import collections
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.reuse import priority
from grpo_jax.reuse.adapter import Adapter, Neighbours, Refusal, Weights
from grpo_jax.reuse.adapter.tracing import Program
from grpo_jax.reuse.corpus import Corpus, Trusted
from grpo_jax.reuse.episodes import FAILURE, SUCCESS, UNRATED, Schemas, Stored
from grpo_jax.reuse.policy import Outcome, PolicyInput, ReusePolicy, saved
from grpo_jax.reuse.policy.calibration import Drift, Thresholds
from grpo_jax.reuse.precedents import Precedents
from grpo_jax.types import StoreUnavailable

_MIN_EPISODES = 20
_GROWTH = 0.2  # Training is due again when the episodes have grown by this share.
_MIN_AFTER_DRIFT = 100
_FOLDS = 5
_MAX_TO_REFOLD = 1500  # Up to this many episodes, all are labelled again when they double.
_ENOUGH_LABELLED = 3000  # No further fold is trained once this many episodes have been labelled.
_NEIGHBOURS = 12
_QUERIES_UNDER_WAY = 256
_MAX_TRAFFIC = 2000
_MAX_FAILURES = 1000  # That one update reads.

_log = logging.getLogger(__name__)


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
      awaits_other: says that training is due, and that another process is at it.
      updated: when its latest update in the background began, by `time.monotonic`.
    """

    def __init__(
        self,
        trusted: Trusted,
        schemas: Schemas,
        fit: Callable[..., ReusePolicy],
        error_budget: float,
    ) -> None:
        self.trusted, self.schemas = trusted, schemas
        self.store, self.partition = trusted.store, trusted.partition
        self.learned: Learned | None = None
        self.traffic = collections.deque[PolicyInput](maxlen=_MAX_TRAFFIC)
        self.drift, self.drifts = Drift(), 0
        self.branches_to_audit: set[int] = set()
        self._fit, self.corpus = fit, Corpus(trusted, schemas)
        self.precedents = Precedents(trusted, schemas, self.corpus.trace)
        self._search = functools.partial(trusted.nearest, k=_NEIGHBOURS)
        self.restored, self._error_budget = threading.Event(), error_budget
        self._trained_on: list[str] = []  # The ids of the examples at the last training.
        self._unlabelled: list[str] = []  # Those that have been read, and await their labels.
        self._outcomes: dict[str, list[Outcome]] = {}
        state, self.awaits_other, self.updated = self.store.state, False, 0.0
        self._erasures, self._position, self._trainings = state.erasures, -1, -1  # At last update.
        self._number = 0  # That of the latest saved training that it has seen.
        self._failures_after = state.position
        self._drifted_at = 0  # The store's position at the last drift.
        self._backed_off = False  # True from a drift until the next training.
        self._num_new = self._size_at_refold = 0

    @property
    def size(self) -> int:
        """Returns the number of traced episodes that it holds."""
        return len(self.corpus.examples)

    def is_stale(self) -> bool:
        """Returns whether the store has changed since the last `update`, or drift was found."""
        state, last_read = self.store.state, (self._erasures, self._position, self._trainings)
        has_changed = last_read != (state.erasures, state.position, state.trainings)
        return has_changed or self.drift.alarm or self.awaits_other

    def drop_forgotten(self) -> None:
        """Discards all that was learned, if any entry has been forgotten since the last call.

        Any label may depend on a forgotten episode, so all are computed again.
        """
        if (erasures := self.store.erasures) == self._erasures:
            return
        self.learned, self._position, self._size_at_refold = None, -1, 0
        self._outcomes.clear()
        self.traffic.clear()
        self.precedents.drop_forgotten()
        self.corpus.prune()
        self._num_new = len(self.corpus.examples)
        self._erasures = erasures  # Last, so that all this is done again if the store has failed.

    def audit_branches_of(self, failed: Stored) -> None:
        """Has the next use audited of each branch from which a failed episode was served."""
        if (learned := self.learned) and failed.reused and failed.episode:
            branches = enumerate(learned.adapter.branches(failed.episode))
            self.branches_to_audit.update(id for depth, id in branches if depth in failed.reused)

    def restore(self) -> None:
        """Takes up the training that the store holds, if there is one that it has not seen."""
        trainings = self.store.state.trainings
        if (number := saved.number(self.trusted)) != self._number:
            if training := saved.load(self.trusted, self.schemas):
                try:
                    self._take_up(training)
                except StoreUnavailable:
                    raise
                except Exception:  # It is trained anew.
                    _log.exception(
                        "Reuse could not load what partition %s learned.", self.partition
                    )
            self._number = number
        self._trainings = trainings

    def update(self) -> bool:
        """Labels the new successes, and trains if that is due. Returns whether it trained."""
        self.awaits_other = False
        with self.store.as_of_now(), self.store.database.waiting(None):
            self.drop_forgotten()
            state = self.store.state
        try:
            if state.trainings != self._trainings:
                self.restore()
            if self.drift.alarm:
                self._back_off()
            kinds = (SUCCESS, UNRATED, FAILURE)
            if self._unlabelled or self.store.newest(self.partition, kinds, 1, self._position):
                self._read_new()
            self._position = state.position
            return self._is_due() and self._train_once()
        except StoreUnavailable:
            self._position, self._unlabelled = -1, self._without_labels()
            self._count_new()
            raise

    def _read_new(self) -> None:
        self.precedents.read_all()
        new = [*self._unlabelled, *self.corpus.read_new()]
        new, self._unlabelled = [id for id in new if id in self.corpus.examples], []
        self._num_new += len(new)
        if self.learned and len(new) <= len(self._trained_on) / 2:
            for id in new:
                self._label(id, self.learned.adapter)
                policy = self.learned.policy
                for outcome in () if self._backed_off else self._outcomes[id]:
                    if policy.can_judge(outcome):
                        self.drift.observe_outcome(policy.chance(outcome), outcome.right)
        self._read_failures()

    def _read_failures(self) -> None:
        """Has the branches audited that served a failure, whichever process got its rating."""
        new = self.store.newest(self.partition, FAILURE, _MAX_FAILURES, self._failures_after)
        for record in self.store.get_many(id for _, id in new):
            self.audit_branches_of(Stored(record.entry))
        if new:
            self._failures_after = new[-1][0]

    def _without_labels(self) -> list[str]:
        """Returns the ids of the examples that are newer than the training and have no labels."""
        known = self._outcomes.keys() | self._trained_on if self.learned else set()
        return [id for id in self.corpus.examples if id not in known]

    def _take_up(self, training: saved.Training) -> None:
        """Serves from a training that was saved, and goes on learning from where that ended."""
        self.precedents.read_all()
        self.corpus.prune()
        self._unlabelled += self.corpus.read_new()
        known = set(training.examples)
        if not (programs := {id: p for id, p in self.corpus.programs().items() if id in known}):
            return
        adapter = self._adapter(programs, weights=training.weights)
        self._outcomes |= {id: list(found) for id, found in training.outcomes.items()}
        self._trained_on, self._size_at_refold = list(training.examples), training.size_at_refold
        is_outdated = self._backed_off and self._drifted_at > training.drifted_at
        if training.drifted_at > self._drifted_at:
            self.traffic.clear()
            self.drift, self._drifted_at = Drift(), training.drifted_at
        self._backed_off = training.backed_off
        if training.drifted_at == self._drifted_at:
            self._add_traffic(training.traffic)
        is_same = training.error_budget == self._error_budget or self._backed_off
        policy = training.policy if is_same else self._fit_policy()
        if is_outdated:  # The other process trained before it heard of a drift that was found here.
            policy, self._backed_off = replace(policy, thresholds=Thresholds()), True
        self._publish(adapter, policy)
        self._unlabelled = self._without_labels()
        self._count_new()
        if is_outdated:  # Its training has overwritten the news of that drift.
            self._save()

    def _count_new(self) -> None:
        """Counts the examples since the last training or drift. `_read_new` adds the unlabelled."""
        old = {*(self._trained_on if self.learned else ()), *self._unlabelled}
        since = self._drifted_at if self._backed_off and self.learned else 0
        examples = self.corpus.examples.items()
        self._num_new = sum(id not in old and e.position > since for id, e in examples)

    def _add_traffic(self, theirs: Sequence[PolicyInput]) -> None:
        """Fills the room in `traffic` with what another process saw of other queries."""
        mine = self.traffic.copy()
        seen = {case.query for case in mine}
        others = [case for case in reversed(theirs) if case.query not in seen]
        self.traffic.extendleft(others[: _MAX_TRAFFIC - len(mine)])

    def _train_once(self) -> bool:
        """Trains, unless another process is training or just has. Returns whether it trained."""
        with saved.lock(self.trusted) as is_mine:
            self.awaits_other = not is_mine
            if not is_mine:
                return False
            if saved.number(self.trusted) != self._number:
                self.restore()
                self._read_new()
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
        """Labels an episode with an adapter that was not trained on it."""
        priority.give_way()
        self._outcomes[id] = list(self._outcomes_of(id, adapter))

    def _outcomes_of(self, id: str, adapter: Adapter) -> Iterator[Outcome]:
        """Yields the adapter's proposal for each of an episode's turns, with its label.

        A proposal is right if any success of the query made that turn at that point, harmless
        rewording aside. A turn gives no outcome if memory wrote it or could have replayed it, or
        if the adapter refuses it.
        """
        example = self.corpus.examples[id]
        episode = example.program.episode
        successes, direct = self.corpus.episodes(episode.query), self.corpus.direct(episode.query)
        if id not in direct:
            return
        earlier = [successes[other] for other in direct[: direct.index(id)]]
        search = functools.cache(self._search)  # A turn that is refused needs no neighbours.
        query, same = query_hash(episode.query), adapter.value_rules.rewording.same
        for depth in range(len(episode.turns)):
            so_far = episode.before(depth)
            is_repeat = any(other.next_turn(so_far) is not None for other in earlier)
            if is_repeat or depth in example.source.reused:
                continue
            try:
                proposal = adapter.propose(so_far, search, self.trusted.holds)
            except Refusal:
                continue
            made = (success.next_turn(so_far) for success in successes.values())
            right = any(turn is not None and same(proposal.turn, turn) for turn in made)
            yield Outcome(query, proposal.action, proposal.features, right)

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
        self._number = saved.save(training, self.trusted, self.schemas, self.learned.erasures)
