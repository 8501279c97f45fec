"""The bank of cases in a memory, and the choice of those that the planner sees.

A guess is an answer given without any step. A planner copies what it is shown, so a lucky guess
teaches it to stop using its tools. One success cannot tell luck from a question that needs no tool,
but the record of similar questions can.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from ml_collections import ConfigDict

from grpo_jax import records, seeds
from grpo_jax.memory.embedders import Embedder
from grpo_jax.methods.memento.prompts import Case, Plan, Subtask
from grpo_jax.methods.memento.q_function import CandidateFeatures, QFunction
from grpo_jax.models.decoder import Weights
from grpo_jax.text import clip
from grpo_jax.types import Entry, Memory, Options

PARTITION = "memento"
KINDS = {True: "case", False: "failed_case"}
GUESS = "guess"  # The kind of a successful guess, which is shown only where guessing works.
_FORMAT_VERSION = 1

_NEIGHBOURS = 16  # The most attempts at similar questions that decide whether guessing works.
_MIN_GUESS_SUCCESS = 0.8  # Well above what luck gives on a choice of two.
_GOOD_ENOUGH = 0.85  # Guessing that is this likely to succeed need not beat the tools.
_MIN_FINDING_CHARS = 40  # A shorter result, such as "Done", may follow several useful steps.
# A run of capitalised words after the first word, such as "Bank of England" or "Apollo 11".
_NAME = re.compile(r"""(?<=[\s"(])[A-Z][^\s,?]*(?:\s+(?:(?:of|the|de)\s+)*[A-Z\d][^\s,?]*)*""")
_REMEMBERED_VECTORS = 16_384


@dataclass(frozen=True)
class Candidate:
    """A case that may be shown for a question."""

    case: Case
    similarity: float  # Of its question to the one being asked.


def add(memory: Memory, case: Case, may_be_luck: bool = False, mask_names: bool = False) -> None:
    """Stores a case. A success that `may_be_luck` is stored apart, as a guess."""
    payload = {"format_version": _FORMAT_VERSION, "case": records.to_data(case)}
    kind = GUESS if may_be_luck and case.succeeded else KINDS[case.succeeded]
    if (query := _query(case.question, mask_names)) != case.question:
        payload["asked"] = case.question  # By this, `forget` finds the task in a run's logs.
    memory.add(Entry(PARTITION, kind, query, payload, float(case.succeeded)))


def nearest(
    memory: Memory, question: str, count: int, with_failures: bool, mask_names: bool = False
) -> list[Candidate]:
    """Returns one case for each of the nearest other questions: a success, if there is one.

    Half of the places are kept for successes, which a weak agent's failures would crowd out. The
    question's own earlier attempts are left out, since they would give its answer away.
    """
    search = functools.partial(_distinct, memory, question, _query(question, mask_names))
    found = search(KINDS[False], count) if with_failures else {}
    found |= search(KINDS[True], count) | _reliable_guesses(search)
    ranked = _nearest_first(found.values())
    kept = [candidate for candidate in ranked if candidate.case.succeeded][: count // 2]
    return _nearest_first([*kept, *(other for other in ranked if other not in kept)][:count])


def _query(question: str, mask_names: bool) -> str:
    """Returns the text to embed. Without its names, a question is near those of the same form."""
    return _NAME.sub("X", question.strip()) if mask_names else question


def _nearest_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.similarity)


def shortened(case: Case, characters: int) -> Case:
    """Returns the case with each result cut, and without the steps that brought nothing new.

    An attempt can succeed in spite of a wasted step, and a planner would copy that step too.
    """
    plans, seen = list[Plan](), set[Subtask]()
    for plan in case.plans:
        kept = []
        for subtask in plan:
            is_brief = len(subtask.result) < _MIN_FINDING_CHARS
            if (finding := subtask if is_brief else replace(subtask, text="")) not in seen:
                kept.append(Subtask(subtask.text, clip(subtask.result, characters)))
            seen.add(finding)
        plans += [tuple(kept)] if kept else []
    return replace(case, plans=tuple(plans))


def key(question: str) -> str:
    """Returns a key that is the same for questions that differ only in case and spacing."""
    return " ".join(question.casefold().split())


def _reliable_guesses(search: Callable[[str, int], dict[str, Candidate]]) -> dict[str, Candidate]:
    """Returns the successful guesses at similar questions, if guessing works there.

    It works if nearly all of those guesses succeeded, and the attempts with steps did no better.
    This is decided anew for each question, so a lucky streak is hidden again once it ends.
    """
    if not (guessed := search(GUESS, _NEIGHBOURS)):
        return {}
    others = (found for kind in KINDS.values() for found in search(kind, _NEIGHBOURS).values())
    near = _nearest_first([*guessed.values(), *others])[:_NEIGHBOURS]
    # In a small bank, even the nearest include other sorts of question.
    cases = [found.case for found in near if found.similarity >= near[0].similarity / 2]
    guesses = [case.succeeded for case in cases if not case.steps]
    planned = [case.succeeded for case in cases if case.steps]
    is_reliable = sum(guesses) >= _MIN_GUESS_SUCCESS * len(guesses)
    if is_reliable and _chance(guesses) >= min(_chance(planned), _GOOD_ENOUGH):
        return {asked: found for asked, found in guessed.items() if found.case in cases}
    return {}


def _chance(outcomes: Sequence[bool]) -> float:
    """Returns the chance of one more success, by Laplace's rule."""
    return (sum(outcomes) + 1) / (len(outcomes) + 2)


def _distinct(
    memory: Memory, question: str, query: str, kind: str, count: int
) -> dict[str, Candidate]:
    """Returns the cases of a kind nearest to `query`, by key, for `count` other questions."""
    wanted = count + 1
    while True:
        hits = memory.search(PARTITION, kind, query, wanted)
        distinct = {key(hit.entry.payload.get("asked", hit.entry.query)): hit for hit in hits}
        distinct.pop(key(question), None)
        if len(distinct) >= count or len(hits) < wanted:
            return {k: Candidate(_read(hit.entry), hit.similarity) for k, hit in distinct.items()}
        wanted *= 4


def _read(entry: Entry) -> Case:
    with records.reading(f"The case {entry.id}", entry.payload, _FORMAT_VERSION) as stored:
        return records.from_data(Case, stored["case"])


class Retriever:
    """Chooses `memento.cases` of the `memento.candidates` nearest cases, by cosine or by Q."""

    def __init__(self, embedder: Embedder, settings: ConfigDict) -> None:
        self.settings = settings
        self.q = QFunction(settings.objective, settings.alpha, settings.gamma)
        self.weights: Weights = {}  # The trainee sets them.
        self._embed = functools.lru_cache(_REMEMBERED_VECTORS)(lambda x: embedder.embed([x])[0])
        self._values = jax.jit(self.q.values)

    def retrieve(
        self, memory: Memory | None, question: str, options: Options
    ) -> tuple[list[Case], CandidateFeatures]:
        """Returns the cases to show, best first, and the choice as Q sees it.

        At a temperature above 0, Q's cases are drawn from softmax(Q / alpha).
        """
        settings, found = self.settings, []
        if memory is not None and settings.cases:
            count, with_failures = settings.candidates, settings.show_failures
            found = nearest(memory, question, count, with_failures, settings.mask_names)
        choice = self.describe(question, found)
        if found and settings.retrieval == "learned":
            scores = np.asarray(self._values(self.weights, choice))[: len(found)] / self.q.alpha
            if options.temperature:  # The top k under Gumbel noise are k draws without replacement.
                noise = np.random.default_rng(seeds.derive(options.seed, "cases")).gumbel
                scores = scores + noise(size=len(found))
            found = [found[i] for i in np.argsort(-scores, kind="stable")]
            choice = self.describe(question, found)
        return [candidate.case for candidate in found[: settings.cases]], choice

    def describe(self, question: str, found: list[Candidate]) -> CandidateFeatures:
        """Returns the question and its candidates as the Q-function's padded input."""
        task, size = self._embed(question), self.settings.candidates
        cases = np.zeros((size, len(task)), np.float32)
        similarity = np.zeros(size, np.float32)
        succeeded = np.zeros(size, bool)
        for i, candidate in enumerate(found):
            case = candidate.case
            cases[i] = self._embed("\n".join([case.question, *case.steps]))
            similarity[i], succeeded[i] = candidate.similarity, case.succeeded
        present = np.arange(size) < len(found)
        shown = present & (np.arange(size) < self.settings.cases)
        return CandidateFeatures(task, cases, similarity, succeeded, present, shown)
