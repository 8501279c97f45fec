"""Proposes an episode's next turn, having learned from stored programs and from nothing else."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from grpo_jax.reuse.adapter.plans import Branch, Choice, Node
from grpo_jax.reuse.adapter.tagger import EmbedWords, Tagger, Tagging, Vocabulary
from grpo_jax.reuse.adapter.templates import Template, fill, is_code
from grpo_jax.reuse.adapter.tracing import Program, Spelling, is_traceable, retrace
from grpo_jax.reuse.adapter.wording import Family, Pattern, Router, plain_words
from grpo_jax.reuse.steps import (
    Episode,
    Path,
    Query,
    Span,
    Turn,
    read_fields,
    slots_of,
    tool_names,
    turn_key,
    words,
)

# MERGED: A turn that memory offers, and the evidence that the policy weighs it by.

Action = Literal["replay", "adapt"]
ACTIONS: tuple[Action, ...] = ("replay", "adapt")


class Features(NamedTuple):
    """All are about 0 to 1, and none names a tool, a word or a domain."""

    is_answer: float
    depth: float
    # The router and the tagger.
    route: float
    tagging: float
    least_marginal: float
    spans: float
    unseen_values: float
    unseen_words: float
    wording_in_values: float  # How much the most ordinary word inside a value is usually wording.
    values_in_wording: float  # The reverse.
    role_share: float  # Of the value that has least often had its role.
    combination: float  # How often the branch was taken with just these slots.
    # The branch.
    support: float
    score: float
    rival_score: float
    distance: float
    rival_distance: float
    similarity: float
    rival_similarity: float
    same_pattern: float
    new_words: float  # By rarity: the words that the branch was never asked with,
    missing_words: float  # and those that it usually is.
    nearest: float  # By embedding: the nearest query that took the branch,
    nearest_rival: float  # and the nearest that did not.
    # The results.
    surprises: float
    agreement: float
    constants: float  # Words of the turn that were traced to nothing.
    inside_field: float  # Whether a value is cut out of a longer field.
    other_rows: float  # How many other values a quoted list offers.


def scaled_count(count: float) -> float:
    return math.log1p(count) / 3


def scaled_odds(chance: float) -> float:
    return math.log((chance + 1e-4) / (1 - min(chance, 1) + 1e-4)) / 4


@dataclass(frozen=True)
class Proposal:
    action: Action
    turn: Turn
    features: Features
    branch: int
    source: str  # The id of an entry whose program this is.
    values: dict[str, str]  # What the query gave for each argument.
    alike: Sequence[str]  # The ids of the entries that made this move for a query so worded.


# MERGED: Proposes an episode's next turn, having learned from stored programs and from nothing else.

Neighbours = Sequence[tuple[str, float]]  # Entries' ids and similarities, nearest first.


class Refusal(Exception):
    """Why memory has nothing to offer."""


@dataclass(frozen=True)
class _Reading:
    """What the query asks for."""

    query: Query
    family: Family
    route: float
    tagging: Tagging
    spans: list[Span]
    pattern: Pattern


class Adapter:
    """`programs` is by entry id, oldest first."""

    def __init__(self, programs: Mapping[str, Program], embed: EmbedWords) -> None:
        self.habits, traced = retrace(list(programs.values()))
        self._spelling, self._vocabulary = Spelling(traced), Vocabulary(traced, embed)
        self._router = Router([p.query for p in traced], [p.moves[0].tools for p in traced])
        self._kinds = _kinds_of_values(traced)
        families = defaultdict(list)
        branches: dict[Any, dict[Any, Branch]] = defaultdict(dict)
        self._branches_of: dict[str, list[Branch]] = defaultdict(list)
        for entry, program in zip(programs, traced, strict=True):
            family, pattern = program.moves[0].tools, self._pattern(program.query, program.spans)
            families[family].append(program)
            for depth, move in enumerate(program.moves):
                history = _history(program, depth)
                here = branches[family, history]
                if move.key not in here:
                    here[move.key] = Branch(history, move)
                here[move.key].add(entry, program, pattern)
                self._branches_of[entry].append(here[move.key])
        self._nodes = {place: Node(list(found.values())) for place, found in branches.items()}
        taggers = {family: Tagger(found, self._vocabulary) for family, found in families.items()}
        self._tag = functools.lru_cache(256)(lambda family, query: taggers[family].tag(query))

    def branches(self, episode: Episode) -> list[int]:
        """The id of each turn's branch, whether or not it is a stored one."""
        if not is_traceable(episode):
            return [0] * len(episode.turns)
        program = Program(episode, self.habits)
        return [Branch(_history(program, i), move).id for i, move in enumerate(program.moves)]

    def propose(
        self, so_far: Episode, search: Callable[[str], Neighbours], is_live: Callable[[str], bool]
    ) -> Proposal:
        """Raises `Refusal`. `is_live` says whether an entry is still stored as a success."""
        if not is_traceable(so_far):
            raise Refusal("the query is too long to adapt")
        program = Program(so_far, self.habits)
        chances = self._router.chances(program.query)
        family = (
            tool_names(so_far.turns[0]) if so_far.steps else max(chances, key=chances.__getitem__)
        )
        node = self._nodes.get((family, _history(program, len(so_far.steps))))
        if node is None:
            raise Refusal("no stored program made these calls")
        reading = self._read(program, family, chances[family])
        values = {slot: reading.query.spell(span) for span, slot in slots_of(reading.spans).items()}
        asked = {value.casefold() for value in values.values()}
        asked |= {
            str(v).casefold() for s in so_far.steps for c in s.calls for v in c.leaves.values()
        }
        if (choice := node.choose(reading.pattern, so_far.results, asked)) is None:
            raise Refusal("a result has left the stored path")
        branch = choice.branch
        alike = node.worded_alike(reading.pattern, branch)
        if not values.keys() <= branch.slots or not alike:
            raise Refusal("the program has no place for part of the query")
        parts = branch.parts(values)
        tools = branch.move.tools
        turn = (
            None
            if parts is None
            else fill(tools, parts, values, so_far.results, self._spelling.write)
        )
        if parts is None or turn is None:
            raise Refusal("a value that the program needs is missing, or cannot be written safely")
        if not tools and choice.surprises and (parts[()].constants or not parts[()].places):
            raise Refusal("the answer's own words may rest on a field that has changed")

        neighbours = search(so_far.query)  # Last, since embedding costs more than all the rest.
        stored = branch.stored_turns.get((so_far.path, turn_key(turn)))
        near = [entry for entry, _ in neighbours if branch in self._branches_of.get(entry, ())]
        sources = (entry for found in ([stored], near, branch.entries[::-1]) for entry in found)
        if (source := next((entry for entry in sources if entry and is_live(entry)), None)) is None:
            raise Refusal("the program has been retired")
        return Proposal(
            "replay" if source == stored else "adapt",
            turn,
            self._features(so_far, reading, node, choice, parts, neighbours),
            branch.id,
            source,
            {f"{slot.label}[{slot.nth}]".removesuffix("[0]"): v for slot, v in values.items()},
            alike,
        )

    def _read(self, program: Program, family: Family, route: float) -> _Reading:
        """The calls made so far outrank the tagger."""
        query, tagging = program.query, self._tag(family, program.query)
        settled = {span.label for span in program.spans}
        guessed = [
            span
            for span in tagging.spans
            if span.label not in settled and not any(map(span.overlaps, program.spans))
        ]
        for span in guessed:
            if query.has_sign_before(span):
                raise Refusal("a number may be negative")
            if self._vocabulary.may_hide_a_constraint(query, span):
                raise Refusal("a new value may hide a constraint")
        spans = sorted([*program.spans, *guessed])
        return _Reading(query, family, route, tagging, spans, self._pattern(query, spans))

    def _pattern(self, query: Query, spans: Sequence[Span]) -> Pattern:
        kinds = [
            span._replace(label=self._kinds.get(query.value(span), span.label)) for span in spans
        ]
        return query.pattern(kinds)

    def _features(
        self,
        so_far: Episode,
        reading: _Reading,
        node: Node,
        choice: Choice,
        parts: Mapping[Path, Template],
        neighbours: Neighbours,
    ) -> Features:
        branch, vocabulary = choice.branch, self._vocabulary
        values = [reading.query.value(span) for span in reading.spans]
        inside = [word for value in values for word in value]
        outside = set(plain_words(reading.pattern))
        places = [place for part in parts.values() for place in part.places]
        rows = [read_fields(so_far.results[p.result].text)[p.label] for p in places]
        known = [
            (branch in self._branches_of[e], s) for e, s in neighbours if e in self._branches_of
        ]
        farthest = neighbours[-1][1] if neighbours else 0.0
        return Features(
            is_answer=not branch.move.tools,
            depth=scaled_count(len(so_far.steps)),
            route=scaled_odds(reading.route),
            tagging=scaled_odds(reading.tagging.probability),
            least_marginal=scaled_odds(reading.tagging.least_marginal),
            spans=scaled_count(len(values)),
            unseen_values=scaled_count(sum(value not in vocabulary.values for value in values)),
            unseen_words=scaled_count(sum(word not in vocabulary.words for word in inside)),
            wording_in_values=max(map(vocabulary.wording_share, inside), default=0),
            values_in_wording=1 - min(map(vocabulary.wording_share, outside), default=1),
            role_share=min(
                (vocabulary.role_share(reading.query, s) for s in reading.spans), default=1
            ),
            combination=scaled_count(
                branch.combinations[frozenset(slots_of(reading.spans).values())]
            ),
            support=scaled_count(len(branch.entries)),
            score=choice.score,
            rival_score=choice.rival_score,
            distance=choice.distance,
            rival_distance=choice.rival_distance,
            similarity=choice.similarity,
            rival_similarity=choice.rival_similarity,
            same_pattern=scaled_count(len(branch.patterns.get(reading.pattern, ()))),
            new_words=sum(map(node.patterns.rarity, sorted(outside - branch.words.keys()))),
            missing_words=sum(map(node.patterns.rarity, sorted(branch.usual_words - outside))),
            nearest=next((near for took_it, near in known if took_it), farthest),
            nearest_rival=next((near for took_it, near in known if not took_it), farthest),
            surprises=scaled_count(choice.surprises),
            agreement=choice.agreement,
            constants=scaled_count(sum(len(part.constants) for part in parts.values())),
            inside_field=any(place.pattern for place in places),
            other_rows=scaled_count(max((len(set(found)) - 1 for found in rows), default=0)),
        )


def _history(program: Program, depth: int) -> tuple[Any, ...]:
    return tuple(move.key for move in program.moves[:depth])


def _kinds_of_values(programs: Sequence[Program]) -> dict[tuple[str, ...], str]:
    """For a value inside a longer string, the word that usually precedes it, such as a column.

    "The population of X" then has one pattern for cities and another for states.
    """
    counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for program in programs:
        spans = {slot: span for span, slot in program.slots.items()}
        for part in (part for move in program.moves if move.tools for part in move.parts.values()):
            before = ""
            for piece in part.pieces:
                if isinstance(piece, str):
                    before = ([w for w in words(piece) if len(w) > 1] or [before])[-1]
                elif piece in spans and is_code(part.fixed):
                    counts[program.query.value(spans[piece])][before] += 1  # type: ignore[index]
    return {value: found.most_common(1)[0][0] for value, found in counts.items()}
