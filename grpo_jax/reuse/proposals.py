"""What the neighbours of a query would do next, and the evidence for it."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from grpo_jax.reuse.episodes import SUCCESS, program_of
from grpo_jax.reuse.fields import read_fields, whole
from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.steps import Episode, Turn, turn_key, words
from grpo_jax.types import Memory

Action = Literal["replay", "adapt"]
ACTIONS: tuple[Action, ...] = ("replay", "adapt")  # Cheapest first.

# The nearest queries are often about the same thing in other words. The useful ones have the same
# words about another thing, and lie further away.
_NEIGHBOURS = 128


class Features(NamedTuple):
    """All are about 0 to 1, and none names a tool, a word or a domain."""

    is_answer: float
    depth: float
    similarity: float  # Of the nearest supporter.
    support: float  # How many stored queries propose this turn,
    agreement: float  # and their share of those that fit the query.
    wording_share: float  # How much of the query lies outside the slots.
    reworded_share: float  # How much of it the nearest supporter has no word for.
    slot_likeness: float  # Supporters whose values are spelled like the new ones.
    slot_wording: float  # Words in the slots that are, for other neighbours, wording.
    constants: float  # Words of the turn that were traced to nothing.
    inside_field: float  # Whether a value is cut out of a longer field.
    row: float  # How far down a list a value is read,
    rivals: float  # and how many other values the list offers.


@dataclass(frozen=True)
class Proposal:
    action: Action
    turn: Turn
    features: Features
    program: Program  # That of the nearest supporter.


@dataclass(frozen=True)
class _Candidate:
    program: Program
    similarity: float
    slots: tuple[str, ...]  # The new query's values.


class Neighbours:
    """The stored programs near one query. `leave_out` hides the query's own."""

    def __init__(
        self, memory: Memory, partition: str, query: str, *, leave_out: bool = False
    ) -> None:
        self._query = query
        near = [
            _Candidate(program, hit.similarity, program.slots)
            for hit in memory.search(partition, SUCCESS, query, _NEIGHBOURS)
            if not (leave_out and hit.entry.query == query) and (program := program_of(hit.entry))
        ]
        self._wording = {word for c in near for word in c.program.wording.words}
        self._candidates: dict[Action, list[_Candidate]] = {
            "replay": [c for c in near if self._is_paraphrase(c.program, near)],
            "adapt": [
                _Candidate(c.program, c.similarity, slots)
                for c in near
                if (slots := c.program.wording.match(query)) is not None
            ],
        }

    def _is_paraphrase(self, program: Program, near: Sequence[_Candidate]) -> bool:
        """The same value, in words that other queries with this plan have shown to be harmless."""
        if len(program.slots) > 1:  # Other words might swap their roles.
            return False
        rest = self._query
        for slot in program.slots:
            if slot not in rest:
                return False
            rest, count = re.subn(whole(re.escape(slot)), " ", rest)
            if count != 1:
                return False
        wordings = [set(c.program.wording.words) for c in near if c.program.plan == program.plan]
        return set.intersection(*wordings) <= set(words(rest)) <= set.union(*wordings)

    def propose(self, so_far: Episode) -> list[Proposal]:
        """At most one proposal for each action, the cheapest first."""
        proposals = []
        for action in ACTIONS:
            supporters: dict[Any, list[_Candidate]] = defaultdict(list)
            turns: dict[Any, Turn] = {}
            for candidate in self._candidates[action]:
                program = candidate.program
                replays = action == "replay"
                turn = program.replay(so_far) if replays else program.adapt(candidate.slots, so_far)
                if turn is not None:
                    key = turn_key(turn)
                    turns.setdefault(key, turn)
                    supporters[key].append(candidate)
            if supporters:
                best = max(supporters, key=lambda key: _rank(supporters[key]))
                features = self._features(action, supporters[best], so_far)
                proposals.append(
                    Proposal(action, turns[best], features, supporters[best][0].program)
                )
        return proposals

    def _features(
        self, action: Action, supporters: Sequence[_Candidate], so_far: Episode
    ) -> Features:
        nearest, turn = supporters[0], len(so_far.steps)
        templates = nearest.program.templates(turn)
        places = [place for template in templates for place in template.places]
        rows = [read_fields(so_far.results[p.result].text)[p.label] for p in places]
        asked, filled = words(self._query), words(" ".join(nearest.slots))
        known = {*nearest.program.wording.words, *filled}
        return Features(
            is_answer=turn == len(nearest.program.episode.steps),
            depth=_scale(turn),
            similarity=nearest.similarity,
            support=_scale(_count_queries(supporters)),
            agreement=_count_queries(supporters) / _count_queries(self._candidates[action]),
            wording_share=1 - len(filled) / max(1, len(asked)),
            reworded_share=_share([word not in known for word in asked]),
            slot_likeness=_share([_look(c.slots) == _look(c.program.slots) for c in supporters]),
            slot_wording=_share([word in self._wording for word in filled]),
            constants=_scale(sum(len(template.constants) for template in templates)),
            inside_field=any(place.pattern for place in places),
            row=_scale(max((place.row for place in places), default=0)),
            rivals=_scale(max((len(set(values)) - 1 for values in rows), default=0)),
        )


def _rank(supporters: Sequence[_Candidate]) -> tuple[int, int, int]:
    """The wording that explains most of the query wins, then votes, then the shorter way."""
    return (
        max(len(c.program.wording.words) for c in supporters),
        _count_queries(supporters),
        -min(len(c.program.episode.steps) for c in supporters),
    )


def _count_queries(candidates: Sequence[_Candidate]) -> int:
    return len({candidate.program.episode.query for candidate in candidates})


@functools.lru_cache(8192)
def _look(slots: tuple[str, ...]) -> str:
    """("Ann Lee", "T-42") -> "Aa Aa,A-0"."""
    text = ",".join(slots)
    for characters, sign in (("[a-z]+", "a"), ("[A-Z]+", "A"), (r"\d+", "0")):
        text = re.sub(characters, sign, text)
    return text


def _scale(count: int) -> float:
    return math.log1p(count) / 3


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(1, len(flags))
