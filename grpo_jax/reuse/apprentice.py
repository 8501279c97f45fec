"""Keeps one partition's adapter and policy up to date with the store."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.memory.store import Store
from grpo_jax.reuse.adapter import LONGEST_QUERY, Adapter, Neighbours
from grpo_jax.reuse.calibration import Thresholds
from grpo_jax.reuse.drift import Drift
from grpo_jax.reuse.episodes import SUCCESS, Schemas, Stored, without_detours
from grpo_jax.reuse.outcomes import Case, Outcome, rehearse
from grpo_jax.reuse.policy import Policy
from grpo_jax.reuse.programs import Program

_MOST_EPISODES = 10_000  # The newest that are trained on. Older ones serve only exact repeats.
_FEWEST_EPISODES = 20
_GROWTH = 0.2  # Of the episodes since the last drift, between one training and the next.
_FOLDS = 5
_MOST_TO_REFOLD = 1500
_NEIGHBOURS = 12
_TRAFFIC = 2000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learned:
    """Replaced whole, so that a request never sees half of a training."""

    adapter: Adapter
    policy: Policy
    erasures: int  # The store's, when its episodes were read.


def query_hash(query: str) -> int:
    return seeds.derive("reuse query", query)


class Apprentice:
    """Requests read `learned`, and add to `traffic`, `drift` and `doubted`. One worker studies.

    Nothing that it learns is stored, so nothing outlives the entries that it came from.
    """

    def __init__(
        self, store: Store, partition: str, schemas: Schemas, fit: Callable[..., Policy]
    ) -> None:
        self.store, self.partition, self.schemas = store, partition, schemas
        self.learned: Learned | None = None
        self.traffic = collections.deque[Case](maxlen=_TRAFFIC)
        self.drift, self.drifts = Drift(), 0
        self.doubted: set[int] = set()  # Branches that drew a complaint, until an audit agrees.
        self._studied = (-1, -1)  # The store's erasures and position.
        self._fit = fit
        self._backed_off = False  # And not yet trained since.
        self._read_up_to = self._drifted_at = 0
        self._stored: dict[str, tuple[int, Stored, Program]] = {}  # By id, with its position.
        self._by_query: dict[str, dict[str, Program]] = collections.defaultdict(dict)
        self._outcomes: dict[str, list[Outcome]] = {}
        self._untaught = self._taught = self._folded = 0

    def neighbours(self, query: str) -> Neighbours:
        return self.store.nearest(self.partition, SUCCESS, query, _NEIGHBOURS)

    def is_live(self, id: str) -> bool:
        return self.store.holds(id, SUCCESS)

    def has_news(self) -> bool:
        return self.drift.alarm or self._studied != (self.store.erasures, self.store.position)

    def study(self) -> None:
        """Labels the new successes, and trains again if that is due."""
        erasures, _ = self._studied = self.store.erasures, self.store.position
        erased = self.learned is not None and self.learned.erasures != erasures
        if erased:
            self.learned, self._folded = None, 0
            self._outcomes.clear()
            self.traffic.clear()
            self._drop_dead()
        if self.drift.alarm:
            self._back_off()
        new = self._read_new()
        self._untaught += len(new)
        if self.learned and len(new) <= self._taught / 2:
            for id in new:
                self._label(id, self.learned.adapter)
                self._watch(self._outcomes[id], self.learned.policy)
        due = self._untaught >= max(_FEWEST_EPISODES // 2, _GROWTH * self._taught)
        if (
            self._drifted_at
        ):  # The labels since then are the only ones that count, so use them soon.
            due = self._untaught >= max(100, _GROWTH * min(self._taught, 2 * self._since_drift()))
        if (due or erased) and len(self._stored) >= _FEWEST_EPISODES:
            self._train(erasures)

    def _back_off(self) -> None:
        """Only exact repeats are served until labels from the new traffic vouch for more."""
        _log.info("The traffic of partition %s has drifted, so reuse backs off.", self.partition)
        if self.learned:
            cautious = replace(self.learned.policy, thresholds=Thresholds())
            self.learned = replace(self.learned, policy=cautious)
        self._drifted_at, self._untaught, self._backed_off = self._read_up_to, 0, True
        self.traffic.clear()
        self.drift, self.drifts = Drift(), self.drifts + 1

    def _since_drift(self) -> int:
        return sum(position > self._drifted_at for position, _, _ in self._stored.values())

    def _read_new(self) -> list[str]:
        new = []
        found = self.store.newest(self.partition, SUCCESS, _MOST_EPISODES, self._read_up_to)
        for position, id in found:
            self._read_up_to, record = position, self.store.get(id)
            stored = record and id not in self._stored and Stored(record.entry)
            program = stored and stored.program_under(self.schemas)
            if stored and program and len(program.query.tokens) <= LONGEST_QUERY:
                self._stored[id] = position, stored, program
                self._by_query[stored.query][id] = program
                new.append(id)
        return new

    def _drop_dead(self) -> None:
        live = [id for id in self._stored if self.is_live(id)][-_MOST_EPISODES:]
        for id in self._stored.keys() - set(live):
            query = self._stored.pop(id)[1].query
            self._outcomes.pop(id, None)
            del self._by_query[query][id]
            if not self._by_query[query]:
                del self._by_query[query]

    def _direct(self, query: str) -> list[str]:
        return without_detours({id: p.episode for id, p in self._by_query[query].items()})

    def _label(self, id: str, adapter: Adapter) -> None:
        """A turn that memory wrote is no evidence for memory."""
        _, stored, program = self._stored[id]
        episode, self._outcomes[id] = program.episode, []
        earlier = list(itertools.takewhile(id.__ne__, self._direct(stored.query)))
        successes = {other: p.episode for other, p in self._by_query[stored.query].items()}
        turns = [
            depth
            for depth in range(len(episode.turns))
            if depth not in stored.reused
            and all(successes[other].next_turn(episode.before(depth)) is None for other in earlier)
        ]
        if turns and id in self._direct(stored.query):
            known = (list(successes.values()), self.neighbours(stored.query), self.is_live)
            self._outcomes[id] = rehearse(adapter, query_hash(stored.query), episode, turns, *known)

    def _watch(self, outcomes: Iterable[Outcome], policy: Policy) -> None:
        for outcome in () if self._backed_off else outcomes:
            self.drift.observe_outcome(policy.chance(outcome), outcome.right)

    def _train(self, erasures: int) -> None:
        self._drop_dead()
        taught = {id for query in self._by_query for id in self._direct(query)}
        programs = {id: program for id, (_, _, program) in self._stored.items() if id in taught}
        if not programs:
            return
        embed = self.store.embedder.embed_words
        # An episode is labelled by an adapter that has not seen it: the one before, or a fold's.
        unlabelled = self._stored.keys() - self._outcomes.keys()
        if 2 * self._folded <= len(programs) <= _MOST_TO_REFOLD:
            unlabelled, self._folded = set(self._stored), len(programs)
        folds = {
            id: seeds.derive("fold", s.query) % _FOLDS for id, (_, s, _) in self._stored.items()
        }
        for fold in sorted({folds[id] for id in unlabelled}):
            others = {id: program for id, program in programs.items() if folds[id] != fold}
            adapter = others and Adapter(others, embed)
            for id in unlabelled:
                if adapter and folds[id] == fold:
                    self._label(id, adapter)

        labelled = [
            (at, o) for id, (at, _, _) in self._stored.items() for o in self._outcomes.get(id, ())
        ]
        policy = self._fit(
            [outcome for _, outcome in labelled],
            recent=sum(position > self._drifted_at for position, _ in labelled),
            traffic=self.traffic.copy(),
        )
        self.learned = Learned(Adapter(programs, embed), policy, erasures)
        self._untaught, self._taught, self._backed_off = 0, len(self._stored), False
