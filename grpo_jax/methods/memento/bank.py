"""The bank of cases in a memory, and the choice of those that the planner sees.

A guess is an answer given without any step. A planner copies what it is shown, so a lucky guess
teaches it to stop using its tools. One success cannot tell luck from a question that needs no tool,
but the record of similar questions can.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from grpo_jax import records, seeds
from grpo_jax.memory.embedders import Embedder
from grpo_jax.methods.memento.prompts import Case, Subtask
from grpo_jax.methods.memento.q_function import CandidateFeatures, QFunction
from grpo_jax.models.decoder import Weights
from grpo_jax.text import clip
from grpo_jax.types import Entry, Hit, Memory, Options

PARTITION = "memento"
KINDS = {True: "case", False: "failed_case"}
GUESS = "guess"  # The kind of a successful guess, which is shown only where guessing works.
_FORMAT_VERSION = 1

_NEIGHBOURS = 16  # The most attempts at similar questions that decide whether guessing works.
_MIN_GUESS_SUCCESS = 0.8  # Well above what luck gives on a choice of two.
_GOOD_ENOUGH = 0.85  # Guessing that is this likely to succeed need not beat the tools.
_REMEMBERED_VECTORS = 16_384


@dataclass(frozen=True)
class Candidate:
    """A case that may be shown for a question."""

    case: Case
    similarity: float  # Of its question to the one being asked.


def add(memory: Memory, case: Case, may_be_luck: bool = False) -> None:
    """Stores a case. A success that `may_be_luck` is stored apart, as a guess."""
    payload = {"format_version": _FORMAT_VERSION, "case": records.to_data(case)}
    kind = GUESS if may_be_luck and case.succeeded else KINDS[case.succeeded]
    memory.add(Entry(PARTITION, kind, case.question, payload, float(case.succeeded)))


def nearest(memory: Memory, question: str, count: int, with_failures: bool) -> list[Candidate]:
    """Returns one case for each of the nearest other questions: a success, if there is one.

    The question's own earlier attempts are left out, since they would give its answer away.
    """
    hits = _distinct(memory, KINDS[False], question, count) if with_failures else {}
    hits |= _distinct(memory, KINDS[True], question, count)
    hits |= _reliable_guesses(memory, question)
    best = sorted(hits.values(), key=lambda hit: -hit.similarity)[:count]
    return [Candidate(_read(hit.entry), hit.similarity) for hit in best]


def shortened(case: Case, characters: int) -> Case:
    """Returns the case with each result cut, since a planner need only see what a step yields."""
    plans = (tuple(Subtask(s.text, clip(s.result, characters)) for s in p) for p in case.plans)
    return replace(case, plans=tuple(plans))


def key(question: str) -> str:
    """Returns a key that is the same for questions that differ only in case and spacing."""
    return " ".join(question.casefold().split())


def _reliable_guesses(memory: Memory, question: str) -> dict[str, Hit]:
    """Returns the successful guesses at similar questions, if guessing works there.

    It works if nearly all of those guesses succeeded, and the attempts with steps did no better.
    This is decided anew for each question, so a lucky streak is hidden again once it ends.
    """
    if not (guessed := _distinct(memory, GUESS, question, _NEIGHBOURS)):
        return {}
    hits = list(guessed.values())
    for kind in KINDS.values():
        hits += _distinct(memory, kind, question, _NEIGHBOURS).values()
    hits = sorted(hits, key=lambda hit: -hit.similarity)[:_NEIGHBOURS]
    # In a small bank, even the nearest include other sorts of question.
    hits = [hit for hit in hits if hit.similarity >= hits[0].similarity / 2]
    cases = [_read(hit.entry) for hit in hits]
    guesses = [case.succeeded for case in cases if not case.steps]
    planned = [case.succeeded for case in cases if case.steps]
    is_reliable = sum(guesses) >= _MIN_GUESS_SUCCESS * len(guesses)
    if is_reliable and _chance(guesses) >= min(_chance(planned), _GOOD_ENOUGH):
        return {key(hit.entry.query): hit for hit in hits if hit.entry.kind == GUESS}
    return {}


def _chance(outcomes: Sequence[bool]) -> float:
    """Returns the chance of one more success, by Laplace's rule."""
    return (sum(outcomes) + 1) / (len(outcomes) + 2)


def _distinct(memory: Memory, kind: str, question: str, count: int) -> dict[str, Hit]:
    wanted = count + 1
    while True:
        hits = memory.search(PARTITION, kind, question, wanted)
        distinct = {key(hit.entry.query): hit for hit in hits}
        distinct.pop(key(question), None)
        if len(distinct) >= count or len(hits) < wanted:
            return distinct
        wanted *= 4


def _read(entry: Entry) -> Case:
    with records.reading(f"The case {entry.id}", entry.payload, _FORMAT_VERSION) as stored:
        return records.from_data(Case, stored["case"])


@dataclass
class Retriever:
    """Chooses `count` of the `candidates` nearest cases, by cosine or by Q."""

    embedder: Embedder
    q: QFunction
    count: int = 4
    candidates: int = 16
    is_learned: bool = True
    with_failures: bool = True
    weights: Weights = field(default_factory=dict)  # The trainee sets them.

    def __post_init__(self) -> None:
        self._embed = functools.lru_cache(_REMEMBERED_VECTORS)(
            lambda text: self.embedder.embed([text])[0]
        )
        self._values = jax.jit(self.q.values)

    def retrieve(
        self, memory: Memory | None, question: str, options: Options
    ) -> tuple[list[Case], CandidateFeatures]:
        """Returns the cases to show, best first, and the choice as Q sees it.

        At a temperature above 0, Q's cases are drawn from softmax(Q / alpha).
        """
        found = []
        if memory is not None and self.count:
            found = nearest(memory, question, self.candidates, self.with_failures)
        choice = self.describe(question, found)
        if found and self.is_learned:
            scores = np.asarray(self._values(self.weights, choice))[: len(found)] / self.q.alpha
            if options.temperature:  # The top k under Gumbel noise are k draws without replacement.
                noise = np.random.default_rng(seeds.derive(options.seed, "cases")).gumbel
                scores = scores + noise(size=len(found))
            found = [found[i] for i in np.argsort(-scores, kind="stable")]
            choice = self.describe(question, found)
        return [candidate.case for candidate in found[: self.count]], choice

    def describe(self, question: str, found: list[Candidate]) -> CandidateFeatures:
        """Returns the question and its candidates as the Q-function's padded input."""
        task = self._embed(question)
        cases = np.zeros((self.candidates, len(task)), np.float32)
        similarity = np.zeros(self.candidates, np.float32)
        succeeded = np.zeros(self.candidates, bool)
        for i, candidate in enumerate(found):
            case = candidate.case
            cases[i] = self._embed("\n".join([case.question, *case.steps]))
            similarity[i], succeeded[i] = candidate.similarity, case.succeeded
        places = np.arange(self.candidates)
        present = places < len(found)
        return CandidateFeatures(
            task, cases, similarity, succeeded, present, present & (places < self.count)
        )
