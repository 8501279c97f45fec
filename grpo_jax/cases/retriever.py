"""Choosing the cases that the planner sees."""

import functools
from dataclasses import dataclass, field

import jax
import numpy as np

from grpo_jax import seeds
from grpo_jax.agents.planner_prompts import Case
from grpo_jax.cases import bank
from grpo_jax.cases.q_function import Choice, QFunction
from grpo_jax.memory.embedders import Embedder
from grpo_jax.models.decoder import Weights
from grpo_jax.types import Memory, Options

_REMEMBERED_VECTORS = 16_384


@dataclass
class Retriever:
    """Takes the `candidates` nearest cases, and of those `count` by cosine or by Q."""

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
    ) -> tuple[list[Case], Choice]:
        """Best first. At a temperature above 0, Q's cases are drawn from softmax(Q / alpha)."""
        found = []
        if memory is not None and self.count:
            found = bank.nearest(memory, question, self.candidates, self.with_failures)
        choice = self.describe(question, found)
        if found and self.is_learned:
            scores = np.asarray(self._values(self.weights, choice))[: len(found)] / self.q.alpha
            if options.temperature:  # The top k under Gumbel noise are k draws without replacement.
                noise = np.random.default_rng(seeds.derive(options.seed, "cases")).gumbel
                scores = scores + noise(size=len(found))
            found = [found[i] for i in np.argsort(-scores, kind="stable")]
            choice = self.describe(question, found)
        return [candidate.case for candidate in found[: self.count]], choice

    def describe(self, question: str, found: list[bank.Candidate]) -> Choice:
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
        return Choice(task, cases, similarity, succeeded, present, present & (places < self.count))
