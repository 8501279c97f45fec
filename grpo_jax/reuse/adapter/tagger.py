"""Finds the values in a query, with taggers that are trained on the spans that tracing found.

Each family of tools has a linear-chain CRF. A partition with enough queries also has one network
for all its tools, whose scores are averaged with the CRF's. Tag 0 is for wording. The first token
of a value with a family's label `n` has the tag `2n + 1`, and its other tokens `2n + 2`.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from grpo_jax.reuse.adapter import network
from grpo_jax.reuse.adapter.linear import Chain, Linear, fit_crf, hashed
from grpo_jax.reuse.adapter.tracing import Program
from grpo_jax.reuse.adapter.vocabulary import TokenFeatures, Vocabulary
from grpo_jax.reuse.adapter.wording import Embed, Family
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import Query, Span

_PENALTY = 0.2
_MAX_TOKENS = 300_000  # Beyond this many, only each family's latest queries are trained on.
_MIN_FOR_NETWORK = 800  # Queries. With fewer, the network adds nothing to the CRF.
_CRF_WEIGHT, _NETWORK_WEIGHT = 0.6, 0.6
_MAX_CACHED_WORDS = 2048


@dataclass(frozen=True)
class Tagging:
    """Holds the spans that were found, and how sure the taggers are of them.

    Attributes:
      spans: the most probable spans.
      probability: of the whole tagging, by the CRF and the network together.
      least_marginal: the lowest such probability of any one token's tag.
      by_crf: the probability of the tagging by the CRF alone.
      by_network: the same by the network alone, or None if there is none.
    """

    spans: list[Span]
    probability: float = 1.0
    least_marginal: float = 1.0
    by_crf: float = 1.0
    by_network: float | None = None


class FamilyCrf(NamedTuple):
    """Holds the CRF of one family of tools, and the labels that its tags stand for."""

    labels: Sequence[str]
    model: Linear


class TaggerWeights(NamedTuple):
    """Holds all that training the taggers gives.

    Attributes:
      crfs: for each family whose queries have values.
      roles: the arguments that the network has tags for, in the order of those tags.
      params: the network's parameters, or None if there is none.
    """

    crfs: Mapping[Family, FamilyCrf]
    roles: Sequence[str] = ()
    params: network.Params | None = None


class Tagger:
    """Tags the values in queries. Threads may share it."""

    def __init__(self, weights: TaggerWeights, vocabulary: Vocabulary, embed: Embed) -> None:
        self._weights, self._vocabulary = weights, vocabulary
        self._vector = functools.lru_cache(_MAX_CACHED_WORDS)(lambda word: embed([word])[0])
        self._columns = _network_tags(weights.crfs, weights.roles)

    def tag(self, family: Family, query: Query) -> Tagging:
        """Returns the most probable spans of a query whose first turn calls `family`."""
        if family not in self._weights.crfs or not query.tokens:
            return Tagging([])
        vectors = np.stack([*map(self._vector, query.folded)]) if family in self._columns else None
        labels, model = self._weights.crfs[family]
        features = self._vocabulary.features(query, vectors=vectors)
        scores = model.scores(features.crf)
        together = alone = Chain(scores, model.extra)
        second = None
        if vectors is not None:
            tokens = network.Tokens(range(len(scores)), _with_family(features, family))
            logits = network.logits(self._weights.params, tokens, vectors)[:, self._columns[family]]
            second = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
            together = Chain(_CRF_WEIGHT * scores + _NETWORK_WEIGHT * second, model.extra)
        tags = together.best()
        return Tagging(
            _spans(tags, labels),
            together.probability(tags),
            together.least_marginal(tags),
            alone.probability(tags),
            None if second is None else math.exp(second[range(len(tags)), tags].sum()),
        )


def fit_taggers(
    programs: Sequence[Program],
    vocabulary: Vocabulary,
    embed: Embed,
    previous: TaggerWeights | None = None,
) -> TaggerWeights:
    """Trains the taggers. The network goes on from `previous`, if that has one."""
    crfs, examples = {}, {}
    for family, found in _training_sets(programs).items():
        labels = sorted({span.label for program in found for span in program.spans})
        if labels:
            features = [vocabulary.features(p.query, leave_out=True) for p in paced(found)]
            tags = [_tags(program, labels) for program in paced(found)]
            model = fit_crf([f.crf for f in features], tags, 2 * len(labels) + 1, _PENALTY)
            crfs[family] = FamilyCrf(labels, model)
            inputs = (_with_family(f, family) for f in features)
            examples[family] = list(paced(zip(found, inputs, tags, strict=True)))

    earlier = previous or TaggerWeights({})
    uses = Counter[str]()
    for family, rows in examples.items():
        uses.update(_role(family, span.label) for row in rows for span in row[0].spans)
    roles = list(dict.fromkeys([*earlier.roles, *(role for role, _ in uses.most_common())]))
    roles = roles[: (network.MAX_TAGS - 1) // 2]
    columns = _network_tags(crfs, roles)
    if sum(len(examples[family]) for family in columns) < _MIN_FOR_NETWORK:
        return TaggerWeights(crfs)
    words: dict[str, int] = {}
    tokens, allowed = [], np.zeros((len(columns), network.MAX_TAGS), bool)
    for number, (family, own) in enumerate(columns.items()):
        allowed[number, own] = True
        for program, marks, right in paced(examples[family]):
            ids = [words.setdefault(word, len(words)) for word in program.query.folded]
            tokens.append(network.Tokens(ids, marks, [own[tag] for tag in right], number))
    params = network.fit_network(tokens, embed(list(words)), allowed, earlier.params)
    return TaggerWeights(crfs, roles, params)


def _training_sets(programs: Sequence[Program]) -> dict[Family, list[Program]]:
    """Returns each family's queries, oldest first, each by its episode that used the most spans."""
    fullest: dict[Family, dict[str, Program]] = defaultdict(dict)
    for program in (program for program in programs if program.query.tokens):
        found = fullest[program.moves[0].tools]
        if len(program.spans) >= len(found.get(program.query.text, program).spans):
            found[program.query.text] = program
    size = sum(len(p.query.tokens) for found in fullest.values() for p in found.values())
    return {
        family: list(found.values())[-math.ceil(len(found) * _MAX_TOKENS / size) :]
        for family, found in fullest.items()
    }


def _role(family: Family, label: str) -> str:
    """Returns a label without the family's first tool, so that all tools share a tag for `city`."""
    return label.removeprefix(family[0]) if family else label


def _network_tags(
    crfs: Mapping[Family, FamilyCrf], roles: Iterable[str]
) -> dict[Family, list[int]]:
    """Returns the network's tag for each of a CRF's, for the families that it has every tag of."""
    numbers = {role: number for number, role in enumerate(roles)}
    return {
        family: [0, *(2 * numbers[_role(family, name)] + i for name in labels for i in (1, 2))]
        for family, (labels, _) in crfs.items()
        if all(_role(family, name) in numbers for name in labels)
    }


def _with_family(features: TokenFeatures, family: Family) -> list[list[int]]:
    mark = hashed([" ".join(family)])
    return [[*mark, *row] for row in features.network]


def _tags(program: Program, labels: Sequence[str]) -> list[int]:
    tags = [0] * len(program.query.tokens)
    for start, end, label in program.spans:
        first = 2 * labels.index(label) + 1
        tags[start:end] = [first, *[first + 1] * (end - start - 1)]
    return tags


def _spans(tags: Sequence[int], labels: Sequence[str]) -> list[Span]:
    spans: list[Span] = []
    for i, tag in enumerate(tags):
        if tag and tag % 2 == 0 and i and tags[i - 1] in (tag - 1, tag):
            spans[-1] = spans[-1]._replace(end=i + 1)
        elif tag:
            spans.append(Span(i, i + 1, labels[(tag - 1) // 2]))
    return spans
