"""Finds a query's values: a linear-chain CRF, trained on the spans that tracing found."""

import functools
import re
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pycrfsuite

from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.queries import Query, Span

_LONGEST_VALUE = 8  # Tokens.
_TRAINING = {"c1": 0.0, "c2": 0.05, "max_iterations": 40, "feature.possible_transitions": True}
_WORDING = "O"


def _role(label: str) -> str:
    """The argument's own name: what one tool has learned about a `city` helps another."""
    return label.partition(".")[2]


class Vocabulary:
    """Which values and words have stood in which roles, counted by query."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self.values: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self.words: dict[str, Counter[str]] = defaultdict(Counter)
        self._counted = {program.query.text: program for program in programs}
        for program in self._counted.values():
            values, words = _roles(program)
            for value, role in values:
                self.values[value][role] += 1
            for word, role in words:
                self.words[word][role] += 1

    def features(self, query: Query, leave_out: bool = False) -> list[list[str]]:
        """In training a query is left out of the counts, as a new one will be."""
        own_values, own_words = _roles(self._counted[query.text]) if leave_out else ((), ())
        tokens, size = query.folded, len(query.folded)
        roles = [
            [r for r, n in self.words.get(token, {}).items() if n > ((token, r) in own_words)]
            for token in tokens
        ]
        word = ["^", "^", *(t if r else "?" for t, r in zip(tokens, roles, strict=True)), "$", "$"]
        look = ["^", *map(_look, query.tokens), "$"]
        listed: list[list[str]] = [[] for _ in tokens]
        for start in range(size):
            for end in range(start + 1, min(start + _LONGEST_VALUE, size) + 1):
                value = tokens[start:end]
                for role, count in self.values.get(value, {}).items():
                    if count > ((value, role) in own_values):
                        long = "+" * (len(value) > 1)
                        listed[start].append(f"begins{long} {role}")
                        for inside in range(start + 1, end):
                            listed[inside].append(f"continues {role}")
        rows, quotes, last_wording = [], 0, "^"
        for i, token in enumerate(tokens):
            a, b, here, d, e = word[i : i + 5]
            quotes += token in '"\u201c\u201d'
            row = ["bias", f"w {here}", f"-1 {b}", f"+1 {d}", f"-2 {a}", f"+2 {e}"]
            row += [f"-1w {b} {here}", f"w+1 {here} {d}", f"-2-1 {a} {b}", f"+1+2 {d} {e}"]
            row += [f"look {look[i + 1]}", f"looks {' '.join(look[i : i + 3])}"]
            row += [f"-1look {b} {look[i + 1]}", f"-look {look[i]}", f"+look {look[i + 2]}"]
            row += [f"end {token[-3:]}", f"start {token[:3]}", f"quoted {quotes % 2}"]
            row += [f"after {last_wording}", *listed[i]]
            row += [f"role {role}" for role in roles[i]] if len(roles[i]) <= 4 else []
            row += [f"next {mark}" for mark in listed[i + 1]] if i + 1 < size else []
            if _WORDING in roles[i] and 2 * self.words[token][_WORDING] > self.words[token].total():
                last_wording = token
                row.append("usually wording")
            rows.append(row)
        return rows

    def wording_share(self, word: str) -> float:
        counts = self.words.get(word)
        return counts[_WORDING] / (1 + counts.total()) if counts else 0.0


def _roles(program: Program) -> tuple[set[tuple[tuple[str, ...], str]], set[tuple[str, str]]]:
    query = program.query
    roles = [_WORDING] * len(query.folded)
    for span in program.spans:
        roles[span.start : span.end] = [_role(span.label)] * (span.end - span.start)
    values = {(query.value(span), _role(span.label)) for span in program.spans}
    return values, set(zip(query.folded, roles, strict=True))


@functools.lru_cache(65_536)
def _look(token: str) -> str:
    """ "McKay" -> "AaAa", "2024" -> "0000"."""
    signs = "".join("A" if c.isupper() else "a" if c.isalpha() else c for c in token)
    return re.sub(r"\d", "0", re.sub(r"(a)a+|(AA)A+", r"\1\2", signs))[:6]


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
        trainer = pycrfsuite.Trainer("lbfgs", _TRAINING, verbose=False)
        # Of a query's episodes, the one that used most of it.
        fullest = {p.query.text: p for p in sorted(programs, key=lambda p: len(p.spans))}
        for program in fullest.values():
            tags = [_WORDING] * len(program.query.tokens)
            for start, end, label in program.spans:
                number = self._labels.index(label)
                tags[start:end] = [f"B{number}", *[f"I{number}"] * (end - start - 1)]
            trainer.append(vocabulary.features(program.query, leave_out=True), tags)
        with tempfile.TemporaryDirectory() as folder:
            trainer.train(str(Path(folder) / "model"))
            self._model = (Path(folder) / "model").read_bytes()  # CRFsuite does not copy it.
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
            elif tag != _WORDING:
                spans.append(Span(i, i + 1, self._labels[int(tag[1:])]))
        return Tagging(spans, probability, least)
