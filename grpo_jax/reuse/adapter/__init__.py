"""Proposes an episode's next turn by adapting stored episodes to a new query.

The adapter learns only from stored queries, calls and results. Each episode is first traced into a
program: a sequence of moves, which are turns with holes for the values that came from the query or
from a tool result (`tracing`, `rules`, `templates`). A proposal then takes four steps:

1. A logistic regression picks the first turn's tools (`wording.Router`).
2. A CRF for those tools and a small LSTM tag the values in the query (`tagger`).
3. A regression over the nearest wordings picks one of the moves that stored programs made at this
   point. The fresh tool results decide between moves with the same wording (`plans`).
4. The move's holes are filled (`templates.fill`).

The policy then decides whether the proposal is served, by `Features` that say, among other things,
how new the query's wording is. Whatever it would say, the adapter raises `Refusal`, and the model
writes the turn, if:

- the query has a value that the program has no place for, or lacks one that it needs;
- the words outside the values have a negation, a number or an operator, or lack one that the move
  always had, unless a stored query was worded just so;
- a new value holds a negation, or adds words to a value from a closed set ("camera upstairs");
- a value would need escaping inside a longer string;
- a result is an error, or has other fields or another number of rows than the move has seen;
- the answer has fixed words ("on time"), and a result has a value that never led to them.
"""

import enum
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from grpo_jax.reuse.adapter.plans import Branch, Choice, Node
from grpo_jax.reuse.adapter.rules import Spelling, retrace
from grpo_jax.reuse.adapter.tagger import Tagger, TaggerWeights, Tagging, fit_taggers
from grpo_jax.reuse.adapter.templates import Template, fill, is_code
from grpo_jax.reuse.adapter.tracing import Program, is_traceable
from grpo_jax.reuse.adapter.vocabulary import Vocabulary
from grpo_jax.reuse.adapter.wording import Embed, Family, Pattern, Router, fit_router, plain_words
from grpo_jax.reuse.priority import paced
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

Action = Literal["replay", "adapt"]
ACTIONS: tuple[Action, ...] = ("replay", "adapt")

Neighbours = Sequence[tuple[str, float]]  # Entries' ids and similarities, nearest first.


class Novelty(enum.IntEnum):
    """Says how far the words outside a query's values are from those that led to a move before."""

    SEEN = 0  # A stored query had them, apart from words that have made no difference.
    REARRANGED = 1  # Each of them has led to the move.
    KNOWN_WORDS = 2  # Each has stood outside a value in some stored query.
    NEW_WORDS = 3


class Weights(NamedTuple):
    """Holds what an adapter gets by training. The rest of it is counted from its programs."""

    router: Router
    taggers: TaggerWeights


class Features(NamedTuple):
    """Holds the evidence by which the policy judges a proposal.

    Counts and probabilities are put on a log scale, so every feature is of the order of 1. None
    names a tool, a word or a domain.
    """

    is_answer: float
    depth: float  # The number of steps so far.
    # From the router and the tagger.
    route: float  # The router's probability for the first turn's tools.
    tagging: float  # The probability of the whole tagging. `Tagging` explains the next three.
    least_marginal: float
    by_crf: float
    by_network: float  # It is 0 if there is no network.
    has_network: float
    spans: float  # The number of values in the query.
    unseen_values: float  # How many of them no stored query has.
    unseen_words: float  # How many of their words no stored query has.
    wording_in_values: float  # High if a word in a value usually stands outside values.
    values_in_wording: float  # High if a word outside the values usually stands in one.
    role_share: float  # The minimum of `Vocabulary.role_share` over the values.
    combination: float  # How often the branch was taken with exactly these slots.
    # From the choice of branch. `Choice` explains the six after `support`.
    support: float  # The number of episodes that took the branch.
    score: float
    rival_score: float
    distance: float
    rival_distance: float
    similarity: float
    rival_similarity: float
    novelty: float  # How new the wording is to the branch, as a `Novelty`.
    same_pattern: float  # How many of the branch's episodes have this query's pattern.
    new_words: float  # The summed rarity of the words that none of the branch's queries has.
    strange_words: float  # How many of those no stored query at all has outside a value.
    missing_words: float  # The same for words that most of them have, and this one lacks.
    nearest: float  # The embedding similarity of the nearest query that took the branch.
    nearest_rival: float  # The same for the nearest query that took another.
    neighbours_agree: float  # The share of the nearest stored queries that took the branch.
    # From the tool results. `Choice` explains the first two.
    surprises: float
    agreement: float
    constants: float  # The number of words in the turn that were traced to no source.
    inside_field: float  # Whether a value is cut out of a longer field.
    other_rows: float  # How many other values there are in a list that the turn quotes.


def _scaled_count(count: float) -> float:
    return math.log1p(count) / 3


def _scaled_odds(chance: float) -> float:
    return math.log((chance + 1e-4) / (1 - min(chance, 1) + 1e-4)) / 4


@dataclass(frozen=True)
class Proposal:
    """Holds a turn that the adapter offers.

    Attributes:
      action: "replay" if a stored episode has this very turn at this point, else "adapt".
      turn: the calls or the answer.
      features: the evidence for it.
      branch: the id of the `Branch` that it was filled from.
      source: the id of an entry that took that branch.
      values: the text that the query gave for each argument.
      alike: the ids of the entries that took the branch for a query with the same wording, or
        all that took it if the wording is new.
    """

    action: Action
    turn: Turn
    features: Features
    branch: int
    source: str
    values: dict[str, str]
    alike: Sequence[str]


class Refusal(Exception):
    """Says why the adapter has no turn to propose."""


@dataclass(frozen=True)
class _ParsedQuery:
    """Holds a query with the router's chance of its first tools, its values and its pattern."""

    query: Query
    route: float
    tagging: Tagging
    spans: list[Span]
    pattern: Pattern


class Adapter:
    """Proposes turns from a fixed set of programs.

    Args:
      programs: the traced episodes by entry id, oldest first.
      embed: returns a vector for each query.
      embed_words: returns a vector for each word.
      weights: those of an earlier adapter for these programs. Without them, it is trained.
      previous: the weights that training may go on from.
    """

    def __init__(
        self,
        programs: Mapping[str, Program],
        embed: Embed,
        embed_words: Embed,
        *,
        weights: Weights | None = None,
        previous: Weights | None = None,
    ) -> None:
        self.value_rules, traced = retrace(list(programs.values()))
        self._spelling, self._vocabulary = Spelling(traced), Vocabulary(traced, embed_words)
        self.weights = weights or Weights(
            fit_router([p.query for p in traced], [p.moves[0].tools for p in traced], embed),
            fit_taggers(traced, self._vocabulary, embed_words, previous and previous.taggers),
        )
        self._kinds = _kinds_of_values(traced)
        branches: dict[Any, dict[Any, Branch]] = defaultdict(dict)
        self._branches_of: dict[str, list[Branch]] = defaultdict(list)
        for entry, program in paced(zip(programs, traced, strict=True)):
            family, pattern = program.moves[0].tools, self._pattern(program.query, program.spans)
            for depth, move in enumerate(program.moves):
                history = _history(program, depth)
                here = branches[family, history]
                if move.key not in here:
                    here[move.key] = Branch(history, move)
                here[move.key].add(entry, program, pattern)
                self._branches_of[entry].append(here[move.key])
        self._nodes = {place: Node(list(found.values())) for place, found in branches.items()}
        for _ in paced(range(len(traced))):
            traced.pop()  # Freeing them all at once would stop requests for 0.1 s.
        cached = functools.lru_cache(256)  # For an episode's later turns, and for its labels.
        self._route = cached(functools.partial(self.weights.router.chances, embed=embed))
        self._tag = cached(Tagger(self.weights.taggers, self._vocabulary, embed_words).tag)
        self._rank = cached(Node.rank)  # Many queries differ only in their values.

    def branches(self, episode: Episode) -> list[int]:
        """Returns the branch id of each turn, whether or not a stored program took that branch."""
        if not is_traceable(episode):
            return [0] * len(episode.turns)
        program = Program(episode, self.value_rules)
        return [Branch(_history(program, i), move).id for i, move in enumerate(program.moves)]

    def propose(
        self, so_far: Episode, search: Callable[[str], Neighbours], is_live: Callable[[str], bool]
    ) -> Proposal:
        """Returns a next turn for `so_far`, or raises `Refusal`.

        Args:
          so_far: the episode under way.
          search: returns the stored entries that are nearest to a query.
          is_live: says whether an entry is still stored and trusted.
        """
        if not is_traceable(so_far):
            raise Refusal("the query is too long to adapt")
        program = Program(so_far, self.value_rules)
        chances = self._route(program.query)
        family = (
            tool_names(so_far.turns[0]) if so_far.steps else max(chances, key=chances.__getitem__)
        )
        node = self._nodes.get((family, _history(program, len(so_far.steps))))
        if node is None:
            raise Refusal("no stored program made these calls")
        parsed = self._parse(program, family, chances.get(family, 0))
        values = {slot: parsed.query.spell(span) for span, slot in slots_of(parsed.spans).items()}
        asked = {value.casefold() for value in values.values()}
        asked |= {
            str(v).casefold() for s in so_far.steps for c in s.calls for v in c.leaves.values()
        }
        if (choice := node.choose(self._rank(node, parsed.pattern), so_far.results, asked)) is None:
            raise Refusal("a result has left the stored path")
        branch = choice.branch
        if not values.keys() <= branch.slots:
            raise Refusal("the program has no place for part of the query")
        alike = node.worded_alike(parsed.pattern, branch)
        if not (parsed.pattern in branch.patterns or branch.admits_new_wording(parsed.pattern)):
            raise Refusal("the query differs from the stored ones in a negation or a number")
        parts, tools, write = branch.parts(values), branch.move.tools, self._spelling.write
        if parts is None or (turn := fill(tools, parts, values, so_far.results, write)) is None:
            raise Refusal("a value that the program needs is missing, or cannot be written safely")
        if not tools and choice.surprises and (parts[()].constants or not parts[()].places):
            raise Refusal("the answer's own words may rest on a field that has changed")

        neighbours = search(so_far.query)
        stored = branch.stored_turns.get((so_far.path, turn_key(turn)))
        near = [entry for entry, _ in neighbours if branch in self._branches_of.get(entry, ())]
        sources = (entry for found in ([stored], near, reversed(branch.entries)) for entry in found)
        if (source := next((entry for entry in sources if entry and is_live(entry)), None)) is None:
            raise Refusal("the program has been retired")
        return Proposal(
            "replay" if source == stored else "adapt",
            turn,
            self._features(so_far, parsed, node, choice, parts, neighbours),
            branch.id,
            source,
            {f"{slot.label}[{slot.nth}]".removesuffix("[0]"): v for slot, v in values.items()},
            alike or branch.entries,
        )

    def _parse(self, program: Program, family: Family, route: float) -> _ParsedQuery:
        """Finds the query's values. Those that earlier calls used overrule the tagger's."""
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
        return _ParsedQuery(query, route, tagging, spans, self._pattern(query, spans))

    def _pattern(self, query: Query, spans: Sequence[Span]) -> Pattern:
        kinds = [
            span._replace(label=self._kinds.get(query.value(span), span.label)) for span in spans
        ]
        return query.pattern(kinds)

    def _features(
        self,
        so_far: Episode,
        parsed: _ParsedQuery,
        node: Node,
        choice: Choice,
        parts: Mapping[Path, Template],
        neighbours: Neighbours,
    ) -> Features:
        branch, vocabulary = choice.branch, self._vocabulary
        values = [parsed.query.value(span) for span in parsed.spans]
        inside = [word for value in values for word in value]
        outside = set(plain_words(parsed.pattern))
        places = [place for part in parts.values() for place in part.places]
        rows = [read_fields(so_far.results[p.result].text)[p.label] for p in places]
        known = [
            (branch in self._branches_of[e], s) for e, s in neighbours if e in self._branches_of
        ]
        new = sorted(outside - branch.words.keys())
        strange = [word for word in new if not vocabulary.wording_share(word)]
        if node.worded_alike(parsed.pattern, branch):
            novelty = Novelty.SEEN
        else:
            novelty = Novelty(1 + bool(new) + bool(strange))
        by_network = parsed.tagging.by_network
        farthest = neighbours[-1][1] if neighbours else 0.0
        return Features(
            is_answer=not branch.move.tools,
            depth=_scaled_count(len(so_far.steps)),
            route=_scaled_odds(parsed.route),
            tagging=_scaled_odds(parsed.tagging.probability),
            least_marginal=_scaled_odds(parsed.tagging.least_marginal),
            by_crf=_scaled_odds(parsed.tagging.by_crf),
            by_network=0 if by_network is None else _scaled_odds(by_network),
            has_network=by_network is not None,
            spans=_scaled_count(len(values)),
            unseen_values=_scaled_count(sum(value not in vocabulary.values for value in values)),
            unseen_words=_scaled_count(sum(word not in vocabulary.words for word in inside)),
            wording_in_values=max(map(vocabulary.wording_share, inside), default=0),
            values_in_wording=1 - min(map(vocabulary.wording_share, outside), default=1),
            role_share=min(
                (vocabulary.role_share(parsed.query, s) for s in parsed.spans), default=1
            ),
            combination=_scaled_count(
                branch.combinations[frozenset(slots_of(parsed.spans).values())]
            ),
            support=_scaled_count(len(branch.entries)),
            score=choice.score,
            rival_score=choice.rival_score,
            distance=choice.distance,
            rival_distance=choice.rival_distance,
            similarity=choice.similarity,
            rival_similarity=choice.rival_similarity,
            novelty=int(novelty),
            same_pattern=_scaled_count(len(branch.patterns.get(parsed.pattern, ()))),
            new_words=sum(map(node.patterns.rarity, new)),
            strange_words=_scaled_count(len(strange)),
            missing_words=sum(map(node.patterns.rarity, sorted(branch.usual_words - outside))),
            nearest=next((near for took_it, near in known if took_it), farthest),
            nearest_rival=next((near for took_it, near in known if not took_it), farthest),
            neighbours_agree=sum(took_it for took_it, _ in known) / max(len(known), 1),
            surprises=_scaled_count(choice.surprises),
            agreement=choice.agreement,
            constants=_scaled_count(sum(len(part.constants) for part in parts.values())),
            inside_field=any(place.pattern for place in places),
            other_rows=_scaled_count(max((len(set(found)) - 1 for found in rows), default=0)),
        )


def _history(program: Program, depth: int) -> tuple[Any, ...]:
    """Returns the keys of a program's moves before the turn at `depth`."""
    return tuple(move.key for move in program.moves[:depth])


def _kinds_of_values(programs: Sequence[Program]) -> dict[tuple[str, ...], str]:
    """Returns, for each value that stood inside code, the word that usually precedes it there.

    In SQL that word is the column. Patterns use it as the hole's label, so "the population of X"
    has one pattern for cities and another for states.
    """
    counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for program in paced(programs):
        spans = {slot: span for span, slot in program.slots.items()}
        for part in (part for move in program.moves if move.tools for part in move.parts.values()):
            before = ""
            for piece in part.pieces:
                if isinstance(piece, str):
                    before = ([w for w in words(piece) if len(w) > 1] or [before])[-1]
                elif piece in spans and is_code(part.fixed):
                    counts[program.query.value(spans[piece])][before] += 1  # type: ignore[index]
    return {value: found.most_common(1)[0][0] for value, found in counts.items()}
