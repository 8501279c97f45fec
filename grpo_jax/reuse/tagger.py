"""Finds a query's values: a linear-chain CRF, trained on the spans that tracing found."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import pycrfsuite

from grpo_jax.reuse.crf_training import Example, train_crf
from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.queries import Query, Span
from grpo_jax.reuse.vocabulary import WORDING, Vocabulary


@dataclass(frozen=True)
class Tagging:
    spans: list[Span]
    probability: float = 1.0
    least_marginal: float = 1.0


class Tagger:
    def __init__(self, programs: Sequence[Program], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # CRFsuite reads names as C strings, so labels go in as numbers.
        self._labels = sorted({span.label for program in programs for span in program.spans})
        if not self._labels:
            return
        # Of a query's episodes, the one that used most of it.
        fullest = {p.query.text: p for p in sorted(programs, key=lambda p: len(p.spans))}
        examples = map(self._example, fullest.values())
        self._model = train_crf(examples, len(fullest))  # CRFsuite does not copy it.
        self._crf, self._lock = pycrfsuite.Tagger(), threading.Lock()
        self._crf.open_inmemory(self._model)

    def tag(self, query: Query) -> Tagging:
        if not self._labels or not query.tokens:
            return Tagging([])
        features = self._vocabulary.features(query)
        with self._lock:
            tags = self._crf.tag(features)
            probability = self._crf.probability(tags)
            least = min(self._crf.marginal(tag, i) for i, tag in enumerate(tags))
        spans: list[Span] = []
        for i, tag in enumerate(tags):
            if tag.startswith("I") and i and tags[i - 1][1:] == tag[1:]:
                spans[-1] = spans[-1]._replace(end=i + 1)
            elif tag != WORDING:
                spans.append(Span(i, i + 1, self._labels[int(tag[1:])]))
        return Tagging(spans, probability, least)

    def _example(self, program: Program) -> Example:
        tags = [WORDING] * len(program.query.tokens)
        for start, end, label in program.spans:
            number = self._labels.index(label)
            tags[start:end] = [f"B{number}", *[f"I{number}"] * (end - start - 1)]
        return self._vocabulary.features(program.query, leave_out=True), tags
