"""The moves that stored programs made at one point of an episode, and the choice among them."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo_jax.reuse.moves import Move
from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.queries import Slot
from grpo_jax.reuse.situations import Situations
from grpo_jax.reuse.steps import Path, Result, turn_key
from grpo_jax.reuse.templates import Template
from grpo_jax.reuse.wording import Pattern, Patterns, harmless_words, plain_words

_NEIGHBOURS = 56
_DISTANCE_WEIGHT = 2
_RARE = 0.1


class Branch:
    """One move, with what the episodes that made it had in common."""

    def __init__(self, history: tuple[Any, ...], move: Move) -> None:
        self.id = hash((history, move.key))  # The same after the adapter is trained again.
        self.move, self._depth = move, len(history)
        self.entries: list[str] = []
        self.patterns: dict[Pattern, list[str]] = {}  # The entries with each wording.
        self.combinations = Counter[frozenset[Slot]]()
        self.situations = Situations()
        self.stored_turns: dict[Any, str] = {}  # (path, turn) -> the entry that holds it.
        self._optional: dict[Path, dict[Slot, Template]] = defaultdict(dict)
        self._uses = Counter[tuple[Path, Slot]]()
        self._required = set(move.optional)

    def add(self, entry: str, program: Program, pattern: Pattern) -> None:
        episode, self.move = program.episode, program.moves[self._depth]
        self.entries.append(entry)
        self.patterns.setdefault(pattern, []).append(entry)
        self.combinations[frozenset(program.slots.values())] += 1
        self.situations.add(episode.before(self._depth).results)
        self.stored_turns[episode.path[: self._depth], turn_key(episode.turns[self._depth])] = entry
        self._required &= self.move.optional.keys()
        for path, slot in self.move.optional.items():
            self._optional[path][slot] = self.move.parts[path]
            self._uses[path, slot] += 1

    @functools.cached_property
    def slots(self) -> frozenset[Slot]:
        """Those that this move, or another of the same episodes, has a place for."""
        return frozenset().union(*self.combinations)

    @functools.cached_property
    def words(self) -> Counter[str]:
        return Counter(word for pattern in self.patterns for word in set(plain_words(pattern)))

    @functools.cached_property
    def usual_words(self) -> set[str]:
        return {word for word, count in self.words.items() if 2 * count > len(self.patterns)}

    @functools.cached_property
    def terms(self) -> frozenset[Any]:
        """What the move is made of. Moves share terms, so one teaches about another."""
        found: list[Any] = list(self.move.tools)
        for path, part in self.move.parts.items():
            if path not in self.move.optional:
                found += [(part.target, term) for term in (*part.constants, *part.holes)]
        return frozenset(
            (term, n) for term, count in Counter(found).items() for n in range(min(count, 2))
        )

    def parts(self, slots: Collection[Slot]) -> dict[Path, Template] | None:
        """With the optional arguments that the query has. None if it lacks one always given."""
        parts = {p: part for p, part in self.move.parts.items() if p not in self.move.optional}
        for path, templates in self._optional.items():
            # A rare source is a coincidence, as when the day equals the month.
            least = _RARE * max(self._uses[path, slot] for slot in templates)
            given = [t for s, t in templates.items() if s in slots and self._uses[path, s] > least]
            if len(given) > 1 or (not given and path in self._required):
                return None
            if given:
                parts[path] = given[0]
        return parts


@dataclass(frozen=True)
class Choice:
    branch: Branch
    score: float  # Of the regression: about the share of like queries that took this branch.
    rival_score: float
    distance: float  # From the terms that the regression predicts for the move.
    rival_distance: float
    similarity: float  # Of the branch's nearest pattern,
    rival_similarity: float  # and of any other's.
    surprises: int
    agreement: float  # Its share among branches that neither wording nor results tell from it.


class Node:
    def __init__(self, branches: Sequence[Branch]) -> None:
        self._taken: dict[Pattern, dict[Branch, int]] = defaultdict(dict)
        for branch in branches:
            for pattern, entries in branch.patterns.items():
                self._taken[pattern][branch] = len(entries)
        self._rows = list(self._taken.values())
        self._rows_of: dict[Branch, list[int]] = defaultdict(list)
        for row, taken in enumerate(self._rows):
            for branch in taken:
                self._rows_of[branch].append(row)
        self.patterns = Patterns(list(self._taken))
        self._harmless = harmless_words([list(branch.patterns) for branch in branches])
        self._cores: dict[tuple[Pattern, Branch], list[str]] = defaultdict(list)
        for branch in branches:
            for pattern, entries in branch.patterns.items():
                self._cores[self._core(pattern), branch] += entries

    def worded_alike(self, pattern: Pattern, branch: Branch) -> Sequence[str]:
        """Returns the branch's entries whose wording is the pattern's, harmless words aside."""
        return self._cores.get((self._core(pattern), branch), ())

    def choose(
        self, pattern: Pattern, results: Sequence[Result], asked: Collection[str]
    ) -> Choice | None:
        """The wording picks a branch. The results pick among those with the same wording."""
        similarities = self.patterns.similarities(pattern)
        scores: dict[Branch, float] = defaultdict(float)
        near = np.argsort(-similarities, kind="stable")[:_NEIGHBOURS].tolist()
        unanimous = len({branch for row in near for branch in self._rows[row]}) == 1
        votes = {near[0]: 1.0} if unanimous else self.patterns.votes(near, similarities)
        for row, weight in votes.items():
            for branch, count in self._rows[row].items():
                scores[branch] += weight * count / sum(self._rows[row].values())
        distances = _distances(scores)
        best = max(scores, key=lambda b: scores[b] - _DISTANCE_WEIGHT * distances[b])
        alike = dict.fromkeys(b for row in self._rows_of[best] for b in self._rows[row])
        surprises = _surprises(alike, results, asked)
        if not surprises:
            return None
        chosen = min(surprises, key=lambda b: (surprises[b], -scores[b], -len(b.entries)))
        tied = [branch for branch, count in surprises.items() if count == surprises[chosen]]
        ruled_out = alike.keys() - tied
        own = similarities[self._rows_of[chosen]].max()
        similarities[self._rows_of[chosen]] = 0
        return Choice(
            chosen,
            score=scores[chosen] + sum(scores[branch] for branch in alike if branch in ruled_out),
            rival_score=max(
                (s for b, s in scores.items() if b is not chosen and b not in ruled_out), default=0
            ),
            distance=distances.get(chosen, 1.0),
            rival_distance=min((d for b, d in distances.items() if b not in alike), default=1.0),
            similarity=own,
            rival_similarity=similarities.max(),
            surprises=surprises[chosen],
            agreement=len(chosen.entries) / sum(len(branch.entries) for branch in tied),
        )

    def _core(self, pattern: Pattern) -> tuple[str, ...]:
        return tuple(word for word in plain_words(pattern) if word not in self._harmless)


def _distances(scores: Mapping[Branch, float]) -> dict[Branch, float]:
    """From each branch's terms to the mean of all their terms, weighted by score."""
    predicted: dict[Any, float] = defaultdict(float)
    for branch, score in scores.items():
        for term in branch.terms:
            predicted[term] += score
    predicted = {term: min(max(share, 0), 1) for term, share in predicted.items()}
    if_none = sum(share**2 for share in predicted.values())
    return {
        branch: max(if_none + sum(1 - 2 * predicted[term] for term in branch.terms), 0) ** 0.5 / 3
        for branch in scores
    }


def _surprises(
    branches: Mapping[Branch, None], results: Sequence[Result], asked: Collection[str]
) -> dict[Branch, int]:
    found = {}
    for branch in branches:
        quoted = [place for part in branch.move.parts.values() for place in part.places]
        if (count := branch.situations.surprises(results, quoted, asked)) is not None:
            found[branch] = count
    return found
