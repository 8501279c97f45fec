"""Keeps one partition's adapter and policy up to date with the store."""

import collections
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.reuse.adapter import Adapter, Neighbours
from grpo_jax.reuse.calibration import Thresholds
from grpo_jax.reuse.corpus import Corpus
from grpo_jax.reuse.drift import Drift
from grpo_jax.reuse.episodes import Schemas
from grpo_jax.reuse.outcomes import Case, Outcome, rehearse
from grpo_jax.reuse.policy import Policy
from grpo_jax.reuse.precedents import Precedents
from grpo_jax.reuse.trusted import Trusted

_FEWEST_EPISODES = 20
_GROWTH = 0.2  # Of the episodes, between one training and the next.
_FEWEST_AFTER_DRIFT = 100
_FOLDS = 5
_MOST_TO_REFOLD = 1500
_NEIGHBOURS = 12
_QUERIES_UNDER_WAY = 256
_TRAFFIC = 2000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learned:
    """Replaced whole, so that a request never sees half of a training."""

    adapter: Adapter
    policy: Policy
    erasures: int  # The store's, when its episodes were read.
    neighbours: Callable[[str], Neighbours]  # Kept for an episode's later turns.


def query_hash(query: str) -> int:
    return seeds.derive("reuse query", query)


class Apprentice:
    """Requests read `learned`, and add to `traffic`, `drift` and `doubted`. One worker studies.

    Nothing that it learns is stored, so nothing outlives the entries that it came from.
    """

    def __init__(
        self,
        trusted: Trusted,
        schemas: Schemas,
        fit: Callable[..., Policy],
        give_way: Callable[[], None],
    ) -> None:
        self.trusted, self.schemas = trusted, schemas
        self.store, self.partition = trusted.store, trusted.partition
        self.learned: Learned | None = None
        self.traffic = collections.deque[Case](maxlen=_TRAFFIC)
        self.drift, self.drifts = Drift(), 0
        self.doubted: set[int] = set()  # Branches that drew a complaint, until an audit agrees.
        self.precedents = Precedents(trusted, schemas)
        self._search = functools.partial(trusted.nearest, k=_NEIGHBOURS)
        self._give_way = give_way
        self._fit, self.corpus = fit, Corpus(trusted, schemas)
        self._outcomes: dict[str, list[Outcome]] = {}
        self._erasures, self._position = self.store.erasures, -1  # The store's, as last studied.
        self._drifted_at, self._backed_off = 0, False  # A position; and not trained since.
        self._untaught = self._taught = self._folded = 0

    @property
    def size(self) -> int:
        return len(self.corpus.examples)

    def has_news(self) -> bool:
        studied = (self._erasures, self._position)
        return self.drift.alarm or studied != (self.store.erasures, self.store.position)

    def drop_forgotten(self) -> None:
        """Every label may owe something to a forgotten episode, so all are made again."""
        if (erasures := self.store.erasures) == self._erasures:
            return
        self._erasures, self._position = erasures, -1
        self.learned, self._folded = None, 0
        self._outcomes.clear()
        self.traffic.clear()
        self.precedents.drop_forgotten()
        self.corpus.prune()
        self._untaught = len(self.corpus.examples)

    def study(self) -> bool:
        """Labels the new successes, and trains again if that is due. Returns whether it was."""
        self.drop_forgotten()
        self._position = self.store.position
        if self.drift.alarm:
            self._back_off()
        self.precedents.read_all(self._give_way)
        new = self.corpus.read_new(self._give_way)
        self._untaught += len(new)
        if self.learned and len(new) <= self._taught / 2:
            for id in new:
                self._label(id, self.learned.adapter)
                for outcome in () if self._backed_off else self._outcomes[id]:
                    self.drift.observe_outcome(self.learned.policy.chance(outcome), outcome.right)
        if is_due := self._is_due():
            self._train()
        return is_due

    def _is_due(self) -> bool:
        if self.learned is None:
            return self._untaught > 0 and len(self.corpus.examples) >= _FEWEST_EPISODES
        fewest, known = _FEWEST_EPISODES // 2, self._taught
        if self._drifted_at:  # Only the labels since then count, so they are used sooner.
            since = sum(e.position > self._drifted_at for e in self.corpus.examples.values())
            fewest, known = _FEWEST_AFTER_DRIFT, min(known, 2 * since)
        return self._untaught >= max(fewest, _GROWTH * known)

    def _back_off(self) -> None:
        """Only exact repeats are served until labels from the new traffic vouch for more."""
        _log.info("The traffic of partition %s has drifted, so reuse backs off.", self.partition)
        if self.learned:
            cautious = replace(self.learned.policy, thresholds=Thresholds())
            self.learned = replace(self.learned, policy=cautious)
        self._drifted_at, self._untaught, self._backed_off = self.corpus.position, 0, True
        self.traffic.clear()
        self.drift, self.drifts = Drift(), self.drifts + 1

    def _label(self, id: str, adapter: Adapter) -> None:
        """Not the turns that memory wrote, nor those that an exact repeat would have served."""
        self._give_way()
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
            self._outcomes[id] = rehearse(
                adapter, query_hash(episode.query), episode, turns, *known
            )

    def _train(self) -> None:
        self.corpus.prune()
        examples, programs = self.corpus.examples, self.corpus.programs()
        self._untaught = 0
        if not programs:
            return
        embed = self.store.embedder.embed_words
        # An episode is labelled by an adapter that has not seen it: the one before, or a fold's.
        self._outcomes = {id: found for id, found in self._outcomes.items() if id in examples}
        if 2 * self._folded <= len(programs) <= _MOST_TO_REFOLD:
            self._outcomes, self._folded = {}, len(programs)
        folds = {id: seeds.derive("fold", p.query.text) % _FOLDS for id, p in programs.items()}
        for fold in range(_FOLDS):
            unlabelled = [id for id in programs if folds[id] == fold and id not in self._outcomes]
            others = {id: program for id, program in programs.items() if folds[id] != fold}
            if unlabelled and others:
                adapter = Adapter(others, embed)
                for id in unlabelled:
                    self._label(id, adapter)

        labelled = [
            (e.position, o) for id, e in examples.items() for o in self._outcomes.get(id, ())
        ]
        policy = self._fit(
            [outcome for _, outcome in labelled],
            recent=sum(position > self._drifted_at for position, _ in labelled),
            traffic=self.traffic.copy(),
        )
        neighbours = functools.lru_cache(_QUERIES_UNDER_WAY)(self._search)
        self.learned = Learned(Adapter(programs, embed), policy, self._erasures, neighbours)
        self._taught, self._backed_off = len(examples), False
