"""AGILE's chains, its verifier, which charges for advice, and its demonstrations."""

import collections
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from grpo_jax import seeds
from grpo_jax.methods.agile.agent import ASK, REFLECT, Advice, Advised, GoldExpert, was_advised
from grpo_jax.tasks import short_answers
from grpo_jax.tasks.short_answers import SEARCH, Gold, exact_match, mentions, words
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.text import clip
from grpo_jax.types import (
    Chain,
    Environment,
    LanguageModel,
    Memory,
    Message,
    Options,
    Task,
    Trajectory,
    Verdict,
)

_CUT_SHARE = 0.2  # The share of demonstrated searches that are cut short, so that they fail.


def chains_of(tasks: Sequence[Task], length: int) -> list[Chain]:
    """Returns each family's tasks in their order, cut into chains of `length`."""
    families = collections.defaultdict(list)
    for task in tasks:
        families[task.family].append(task)
    return [
        tuple(family[start : start + length])
        for family in families.values()
        for start in range(0, len(family), length)
    ]


def gold_expert(tasks: Iterable[Task]) -> GoldExpert:
    """Returns an expert who knows the reference of each of the tasks."""
    return GoldExpert(
        {t.id: Advice(t.reference.answers[0], t.reference.explanation) for t in tasks}
    )


def majority_answer(tasks: Iterable[Task]) -> str:
    """Returns the commonest answer, which is the baseline that accuracy is compared with."""
    counts = collections.Counter(" ".join(words(task.reference.answers[0])) for task in tasks)
    return counts.most_common(1)[0][0]


@dataclass(frozen=True)
class AdviceVerifier:
    """A verifier whose reward is the total score: 1 for a right answer, less `cost` for advice."""

    cost: float
    majority: str  # The answer that the baseline always gives.

    def __call__(self, task: Task, episode: Trajectory) -> Verdict:
        """Returns the verdict, with the paper's measures."""
        plain, advised = short_answers.verify(task, episode), was_advised(episode)
        total = plain.success - self.cost * advised
        baseline = any(exact_match(self.majority, answer) for answer in task.reference.answers)
        measures = {
            "accuracy": float(plain.success),
            "advice_rate": float(advised),
            "total_score": total,
            "majority_baseline": float(baseline),
            "f1": plain.reward,
        }
        if not advised:
            measures["unaided_accuracy"] = float(plain.success)
        return Verdict(plain.success, total, plain.right_tools, measures)


@dataclass(frozen=True)
class Demonstrator:
    """Writes episodes of the advised agent by rule.

    A demonstration asks at random with the chance p (`share`), and otherwise answers rightly. A
    model that imitates this, and gives its best answer the chance q, asks under greedy decoding
    when p > (1 - p) q. So it starts out asking where it is unsure, though no rule knew where that
    is. That is all that a "format" one does. A "correct" one also asks when it could not know the
    answer. Where memory shows an earlier answer, it repeats that if it is right, and otherwise
    asks.
    """

    environment: Environment
    agent: Callable[[LanguageModel], Advised]
    chain_of: Mapping[str, Chain]  # By a task's id.
    empty_memory: Callable[[], Memory]
    share: float
    lesson_chars: int

    async def __call__(self, task: Task, kind: DemonstrationKind, seed: int) -> Trajectory:
        """Returns one demonstration."""
        gold: Gold = task.reference
        rng = random.Random(seeds.derive(seed, task.id, "searches"))

        def reply(messages: Sequence[Message]) -> Message | str:
            results = [message.content for message in messages if message.role == "tool"]
            if messages[-1].content.endswith(f"\n{REFLECT}"):
                return self._lesson(gold)
            if is_informed and recalled:
                holds = any(exact_match(recalled, answer) for answer in gold.answers)
                return recalled if holds else calling(ASK.name)
            found = [a for a in gold.answers if any(mentions(result, a) for result in results)]
            if agent.may_ask and self._asks_anyway(task, seed):
                return calling(ASK.name)
            if session.tools and len(results) < min(len(gold.searches), agent.max_turns - 1):
                search = gold.searches[len(results)]
                return (
                    _informed(gold, search, messages, rng)
                    if is_informed
                    else calling(SEARCH, **search)
                )
            if is_informed and not (found or gold.is_choice):
                return calling(ASK.name)
            return (found or gold.answers)[0]

        agent = self.agent(ScriptedModel(reply))
        is_informed = agent.may_ask and kind == "correct"
        memory, recalled = self._memory(agent, task), ""
        if agent.notebook and memory is not None:
            recalled = agent.notebook.recall(memory, task.blind())
        async with self.environment.open(task.blind()) as session:
            return await agent(task.blind(), session, memory, Options())

    def _memory(self, agent: Advised, task: Task) -> Memory | None:
        """Returns the memory as it would be after advice on each earlier question of the chain."""
        if agent.notebook is None:
            return None
        memory, chain = self.empty_memory(), self.chain_of[task.id]
        for earlier in chain[: chain.index(task)]:
            if agent.may_ask or earlier.id in agent.forced:
                lesson = self._lesson(earlier.reference) if agent.reflects else ""
                agent.notebook.write(memory, earlier.blind(), earlier.reference.answers[0], lesson)
        return memory

    def _asks_anyway(self, task: Task, seed: int) -> bool:
        return random.Random(seeds.derive(seed, task.id)).random() < self.share

    def _lesson(self, gold: Gold) -> str:
        """Returns the data's own rule if it fits whole, or else the start of the explanation."""
        if 0 < len(gold.lesson) <= self.lesson_chars:
            return gold.lesson
        return clip(gold.explanation or gold.answers[0], self.lesson_chars)


def _informed(
    gold: Gold, search: Mapping[str, str], messages: Sequence[Message], rng: random.Random
) -> Message:
    """Returns a search, or a request for advice if the search needs a name not yet read.

    It cuts some queries short. No gold query fails, so nothing else shows advice after a failure.
    """
    if gold.searches_names:
        read = " ".join(message.content for message in messages)
        if not all(mentions(read, name) for name in search.values()):
            return calling(ASK.name)
    elif rng.random() < _CUT_SHARE:
        search = {
            key: text[: round(len(text) * rng.uniform(0.3, 0.9))] for key, text in search.items()
        }
    return calling(SEARCH, **search)
