"""Short-answer questions as AGILE sees them: in chains, and with a price on advice."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from grpo_jax.agents.advised import was_advised
from grpo_jax.agents.experts import Advice, GoldExpert
from grpo_jax.tasks import short_answers
from grpo_jax.tasks.answer_match import exact_match, words
from grpo_jax.types import Chain, Task, Trajectory, Verdict


def chains_of(tasks: Sequence[Task], length: int) -> list[Chain]:
    """Each family's tasks in their order, cut every `length`."""
    families = collections.defaultdict(list)
    for task in tasks:
        families[task.family].append(task)
    return [
        tuple(family[start : start + length])
        for family in families.values()
        for start in range(0, len(family), length)
    ]


def gold_expert(tasks: Iterable[Task]) -> GoldExpert:
    return GoldExpert(
        {t.id: Advice(t.reference.answers[0], t.reference.explanation) for t in tasks}
    )


def majority_answer(tasks: Iterable[Task]) -> str:
    counts = collections.Counter(" ".join(words(task.reference.answers[0])) for task in tasks)
    return counts.most_common(1)[0][0]


@dataclass(frozen=True)
class AdviceVerifier:
    """The reward is the total score: 1 for a right answer, less `cost` for advice."""

    cost: float
    majority: str  # The answer that the baseline always gives.

    def __call__(self, task: Task, episode: Trajectory) -> Verdict:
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
