"""Chooses the next move among those that stored programs made at the same point.

The programs form a tree. A `Node` is the point after one sequence of moves, and each `Branch` is a
move that was made there. The query's wording picks a branch. Result guards then check that the
fresh tool results are like those after which the move was made.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grpo_jax.reuse.adapter.templates import NUMBER, Move, Template
from grpo_jax.reuse.adapter.tracing import Program
from grpo_jax.reuse.adapter.wording import (
    Pattern,
    Patterns,
    harmless_words,
    is_decisive,
    names_an_amount,
    plain_words,
    subtracts,
)
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import CallResult, Path, Slot, read_fields, shape_of, turn_key

# A new value in a field is expected if the move has followed this many distinct values there,
# and this share of its observations were values that occurred only once.
_MIN_DISTINCT = 5
_MIN_SINGLETON_SHARE = 0.1

_Field = tuple[int, str]  # A result's index, and a label.

_NEIGHBOURS = 56
_DISTANCE_WEIGHT = 2
_RARE_SHARE = 0.1


def _fields(results: Sequence[CallResult]) -> Iterator[tuple[_Field, tuple[str, ...]]]:
    for index, result in enumerate(results):
        for label, rows in read_fields(result.text).items():
            yield (index, label), tuple(rows)


class _FieldValues:
    """Counts the values that one field of a tool result has had."""

    def __init__(self) -> None:
        self.counts = Counter[tuple[str, ...]]()
        self.lengths: set[int] = set()
        self.total = self.singles = 0
        self.numbers: tuple[float, ...] = ()  # The minimum and the maximum.

    def add(self, rows: tuple[str, ...]) -> None:
        self.counts[rows] += 1
        self.total += 1
        self.singles += {1: 1, 2: -1}.get(self.counts[rows], 0)
        self.lengths.add(len(rows))
        if numbers := [*self.numbers, *_numbers(rows)]:
            self.numbers = min(numbers), max(numbers)

    def expects(self, rows: tuple[str, ...], is_quoted: bool) -> bool:
        """Returns whether `rows` were seen before, or the field varies enough not to matter.

        `is_quoted` says that the move copies the field, so a few values are expected to differ.
        """
        if rows in self.counts or (is_quoted and self.total < _MIN_DISTINCT):
            return True
        if len(self.counts) < _MIN_DISTINCT or self.singles < _MIN_SINGLETON_SHARE * self.total:
            return False
        # "Low on stock" may rest on a threshold, so a number must lie among those seen.
        return not self.numbers or all(
            self.numbers[0] <= number <= self.numbers[1] for number in _numbers(rows)
        )


def _numbers(rows: Sequence[str]) -> list[float]:
    return [float(row) for row in rows if NUMBER.fullmatch(row)]


class Branch:
    """Holds one move at one node, with statistics of the episodes that made it.

    Args:
      history: the keys of the moves before it.
      move: the move as one of those episodes made it.
    """

    def __init__(self, history: tuple[Any, ...], move: Move) -> None:
        self.id = hash((history, move.key))  # The same after the adapter is trained again.
        self.move, self._depth = move, len(history)
        self.entries: list[str] = []
        self.patterns: dict[Pattern, list[str]] = {}  # The ids of the entries with each pattern.
        self.combinations = Counter[frozenset[Slot]]()
        self.stored_turns: dict[Any, str] = {}  # (path, turn) -> the entry that holds it.
        self._optional: dict[Path, dict[Slot, Template]] = defaultdict(dict)
        self._uses = Counter[tuple[Path, Slot]]()
        self._required = set(move.optional)
        # The result guards: the shapes and values of the tool results that preceded the move.
        self._shapes: set[Any] = set()
        self._values: dict[_Field, _FieldValues] = defaultdict(_FieldValues)

    def add(self, entry: str, program: Program, pattern: Pattern) -> None:
        """Records an episode that took this branch, with its entry id and its query's pattern."""
        episode, self.move = program.episode, program.moves[self._depth]
        self.entries.append(entry)
        self.patterns.setdefault(pattern, []).append(entry)
        self.combinations[frozenset(program.slots.values())] += 1
        results = episode.before(self._depth).results
        self._shapes.add(shape_of(results))
        for field, rows in _fields(results):
            self._values[field].add(rows)
        self.stored_turns[episode.path[: self._depth], turn_key(episode.turns[self._depth])] = entry
        self._required &= self.move.optional.keys()
        for path, slot in self.move.optional.items():
            self._optional[path][slot] = self.move.parts[path]
            self._uses[path, slot] += 1

    def surprises(self, results: Sequence[CallResult], asked: Collection[str]) -> int | None:
        """Returns the number of fields whose values are unlike those seen before this move.

        Returns None if the move does not apply at all: the results have another shape, or a list
        that it quotes has another length.

        Args:
          results: the fresh results.
          asked: the values of the query and of earlier calls. A field may echo these freely.
        """
        if shape_of(results) not in self._shapes:
            return None
        quoted = {(p.result, p.label) for part in self.move.parts.values() for p in part.places}
        count = 0
        for field, rows in _fields(results):
            seen, is_quoted = self._values[field], field in quoted
            if is_quoted and len(rows) not in seen.lengths:
                return None
            is_echo = all(row.casefold() in asked for row in rows)
            count += not (is_echo or seen.expects(rows, is_quoted))
        return count

    @functools.cached_property
    def slots(self) -> frozenset[Slot]:
        """Returns the slots that any move of this branch's episodes has used."""
        return frozenset().union(*self.combinations)

    @functools.cached_property
    def words(self) -> Counter[str]:
        """Returns how many of the branch's patterns have each word."""
        return Counter(word for pattern in self.patterns for word in set(plain_words(pattern)))

    @functools.cached_property
    def usual_words(self) -> set[str]:
        """Returns the words that more than half of the branch's patterns have."""
        return {word for word, count in self.words.items() if 2 * count > len(self.patterns)}

    def admits_new_wording(self, pattern: Pattern) -> bool:
        """Returns whether a wording that no stored query had may be left to the policy to judge.

        A negation, a number or an operator rules that out, and so does the lack of one if every
        wording of the branch had one. So does a number in words, or a day, that is new here.
        """
        if not self._has_plain_wording or subtracts(pattern):
            return False
        return not any(
            is_decisive(word) or (names_an_amount(word) and word not in self.words)
            for word in plain_words(pattern)
        )

    @functools.cached_property
    def _has_plain_wording(self) -> bool:
        return not all(
            subtracts(pattern)
            or any(is_decisive(w) or names_an_amount(w) for w in plain_words(pattern))
            for pattern in self.patterns
        )

    @functools.cached_property
    def terms(self) -> frozenset[Any]:
        """Returns the move's tools, constants and holes.

        Similar moves share terms, so the evidence for one also counts for the others.
        """
        found: list[Any] = list(self.move.tools)
        for path, part in self.move.parts.items():
            if path not in self.move.optional:
                found += [(part.target, term) for term in (*part.constants, *part.holes)]
        return frozenset(
            (term, n) for term, count in Counter(found).items() for n in range(min(count, 2))
        )

    def parts(self, slots: Collection[Slot]) -> dict[Path, Template] | None:
        """Returns the move's templates, with the optional arguments that these slots fill.

        Returns None if two slots could fill one argument, or none fills an argument that every
        stored episode gave.
        """
        parts = {p: part for p, part in self.move.parts.items() if p not in self.move.optional}
        for path, templates in self._optional.items():
            # A slot that seldom filled it did so by chance, as when the day equals the month.
            minimum = _RARE_SHARE * max(self._uses[path, slot] for slot in templates)
            given = [
                t for s, t in templates.items() if s in slots and self._uses[path, s] > minimum
            ]
            if len(given) > 1 or (not given and path in self._required):
                return None
            if given:
                parts[path] = given[0]
        return parts


@dataclass(frozen=True)
class Choice:
    """Holds the branch that a node chose, and how clearly it won.

    Attributes:
      branch: the chosen branch.
      score: the regression's estimate of the share of similar queries that took it.
      rival_score: the best score of any other branch that the results did not rule out.
      distance: from its terms to the terms that the regression predicts.
      rival_distance: the smallest such distance of a branch with another wording.
      similarity: of the query's pattern to the branch's nearest pattern.
      rival_similarity: to the nearest of the other patterns.
      surprises: the number of result fields with values that are unexpected for it.
      agreement: its share of the episodes in the branches that wording and results leave tied.
    """

    branch: Branch
    score: float
    rival_score: float
    distance: float
    rival_distance: float
    similarity: float
    rival_similarity: float
    surprises: int
    agreement: float


class Ranking(NamedTuple):
    """Holds what a query's pattern says of a node's branches.

    Attributes:
      scores, distances: as in `Choice`, for the branches of the nearest patterns.
      alike: the best branch, and those that share a pattern with it.
      similarities: to each of the node's patterns.
    """

    scores: Mapping[Branch, float]
    distances: Mapping[Branch, float]
    alike: dict[Branch, None]
    similarities: np.ndarray


class Node:
    """Holds the branches that stored programs took after one sequence of moves."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        self._harmless = harmless_words([list(branch.patterns) for branch in branches])
        self._cores: dict[tuple[Pattern, Branch], list[str]] = defaultdict(list)
        by_pattern: dict[Pattern, dict[Branch, int]] = defaultdict(dict)
        for branch in branches:
            for pattern, entries in paced(branch.patterns.items()):
                by_pattern[pattern][branch] = len(entries)
                self._cores[self._core(pattern), branch] += entries
        self._rows = list(by_pattern.values())
        rows_of: dict[Branch, list[int]] = defaultdict(list)
        for row, taken in enumerate(self._rows):
            for branch in taken:
                rows_of[branch].append(row)
        self._rows_of = {branch: np.array(rows) for branch, rows in rows_of.items()}
        self._alike: dict[Branch, dict[Branch, None]] = {}
        self.patterns = Patterns(list(by_pattern))

    def worded_alike(self, pattern: Pattern, branch: Branch) -> Sequence[str]:
        """Returns the branch's entries whose wording is the pattern's, harmless words aside."""
        return self._cores.get((self._core(pattern), branch), ())

    def rank(self, pattern: Pattern) -> Ranking:
        """Returns how well each branch suits a query's pattern, whatever the tool results are."""
        similarities = self.patterns.similarities(pattern)
        scores: dict[Branch, float] = defaultdict(float)
        near = _nearest(similarities)
        unanimous = len({branch for row in near for branch in self._rows[row]}) == 1
        votes = {near[0]: 1.0} if unanimous else self.patterns.votes(near, similarities)
        for row, weight in votes.items():
            for branch, count in self._rows[row].items():
                scores[branch] += weight * count / sum(self._rows[row].values())
        distances = _distances(scores)
        best = max(scores, key=lambda b: scores[b] - _DISTANCE_WEIGHT * distances[b])
        return Ranking(dict(scores), distances, self._sharing_a_pattern(best), similarities)

    def choose(
        self, ranking: Ranking, results: Sequence[CallResult], asked: Collection[str]
    ) -> Choice | None:
        """Returns the best branch, or None if the results fit none.

        The `results` decide among the branches that the ranking leaves. `asked` holds the values
        of the query and of earlier calls.
        """
        scores = defaultdict(float, ranking.scores)
        distances, alike = ranking.distances, ranking.alike
        surprises = {b: n for b in alike if (n := b.surprises(results, asked)) is not None}
        if not surprises:
            return None
        chosen = min(surprises, key=lambda b: (surprises[b], -scores[b], -len(b.entries)))
        tied = [branch for branch, count in surprises.items() if count == surprises[chosen]]
        ruled_out = alike.keys() - tied
        others = ranking.similarities.copy()
        others[self._rows_of[chosen]] = 0
        return Choice(
            chosen,
            score=scores[chosen] + sum(scores[branch] for branch in alike if branch in ruled_out),
            rival_score=max(
                (s for b, s in scores.items() if b is not chosen and b not in ruled_out), default=0
            ),
            distance=distances.get(chosen, 1.0),
            rival_distance=min((d for b, d in distances.items() if b not in alike), default=1.0),
            similarity=ranking.similarities[self._rows_of[chosen]].max(),
            rival_similarity=others.max(),
            surprises=surprises[chosen],
            agreement=len(chosen.entries) / sum(len(branch.entries) for branch in tied),
        )

    def _sharing_a_pattern(self, branch: Branch) -> dict[Branch, None]:
        """Returns the branches that have one of this branch's patterns, itself included."""
        if branch not in self._alike:
            rows = self._rows_of[branch].tolist()
            self._alike[branch] = dict.fromkeys(b for row in rows for b in self._rows[row])
        return self._alike[branch]

    def _core(self, pattern: Pattern) -> tuple[str, ...]:
        """Returns a pattern's words, without the harmless ones."""
        return tuple(word for word in plain_words(pattern) if word not in self._harmless)


def _nearest(similarities: np.ndarray) -> list[int]:
    """Returns the rows that are most similar, nearest first; among equals, oldest first."""
    cut = max(len(similarities) - _NEIGHBOURS, 0)
    rows = np.flatnonzero(similarities >= np.partition(similarities, cut)[cut])
    return rows[np.argsort(-similarities[rows], kind="stable")[:_NEIGHBOURS]].tolist()


def _distances(scores: Mapping[Branch, float]) -> dict[Branch, float]:
    """Returns the distance from each branch's terms to the score-weighted mean of all terms."""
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
