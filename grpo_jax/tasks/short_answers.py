"""Questions whose answer is a few words, which a `search` tool may help to find."""

import functools
import random
from collections.abc import Mapping
from dataclasses import dataclass

from grpo_jax.agents.advised import ASK
from grpo_jax.tasks.answer_match import exact_match, f1, words
from grpo_jax.tasks.scripted import play
from grpo_jax.tasks.splits import Splits
from grpo_jax.tasks.suite import DemonstrationKind, Suite
from grpo_jax.testing import calling
from grpo_jax.types import Environment, Message, Task, Trajectory, Verdict

SEARCH = "search"


@dataclass(frozen=True)
class Gold:
    """A task's reference."""

    answers: tuple[str, ...]  # Any of them is right.
    explanation: str = ""
    searches: tuple[Mapping[str, str], ...] = ()  # The arguments of calls that lead to an answer.
    is_choice: bool = False  # The question itself offers the answer, as one of a few.
    lesson: str = ""  # The general rule behind the answer, where the data gives one.
    searches_names: bool = False  # So a search can be made only once its name has been read.

    def __str__(self) -> str:
        return " | ".join(self.answers)


def short_answer_suite(environment: Environment, splits: Splits) -> Suite:
    shown = functools.partial(demonstrate, environment)
    return Suite(
        environment, splits.train, splits.validation, splits.test, verify, shown, splits.stream
    )


def verify(task: Task, episode: Trajectory) -> Verdict:
    """Success is an exact match, and the reward is F1."""
    gold: Gold = task.reference
    given = episode.answer if episode.status == "answered" else ""
    exact = any(exact_match(given, answer) for answer in gold.answers)
    overlap = max(f1(given, answer) for answer in gold.answers)
    called = {call.name for call in episode.tool_calls} - {ASK.name}  # Advice has its own measure.
    measures = {"f1": overlap, "exact_match": float(exact)}
    return Verdict(exact, overlap, called == ({SEARCH} if gold.searches else set()), measures)


async def demonstrate(
    environment: Environment, task: Task, kind: DemonstrationKind, seed: int
) -> Trajectory:
    """A "format" one makes some of the searches, and answers with a word of what it last read."""
    gold: Gold = task.reference
    rng = random.Random(seed)
    searches = gold.searches
    if kind == "format":
        searches = searches[: rng.randint(1, max(len(searches), 1))]

    def turn(number: int, last: str) -> Message | str:
        if number < len(searches):
            return calling(SEARCH, **searches[number])
        return gold.answers[0] if kind == "correct" else rng.choice(words(last) or ["none"])

    return await play(environment, task, turn)
