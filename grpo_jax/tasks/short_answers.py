"""Questions whose answer is a few words, scored by the rules of SQuAD and HotpotQA."""

import random
import string
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from grpo_jax.data.splits import Splits
from grpo_jax.tasks.suite import DemonstrationKind, Script, Suite, scripted
from grpo_jax.testing import calling
from grpo_jax.types import Environment, Task, Tool, Trajectory, Verdict

_ARTICLES = ("a", "an", "the")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])

SEARCH = "search"
ASK = Tool("ask", "Ask an expert, at a cost.", {"type": "object", "properties": {}})
ABOUT = "about"  # The key in a task's context of what it asks about, such as a product.
TOPIC = "topic"  # The key in a task's context of its field, such as a category of products.


def words(text: str) -> list[str]:
    """Returns the words in lower case, without punctuation or articles.

    A lone "A" stays, since it may name a choice.
    """
    found = text.lower().translate(_NO_PUNCTUATION).split()
    return [word for word in found if word not in _ARTICLES] or found


def exact_match(answer: str, gold: str) -> bool:
    """Returns whether a non-empty answer has the same `words` as `gold`."""
    return bool(answer.strip()) and words(answer) == words(gold)


def f1(answer: str, gold: str) -> float:
    """Returns the F1 of the answer's words against `gold`'s. Yes and no earn no part credit."""
    given, wanted = words(answer), words(gold)
    if given == wanted or given in _ALL_OR_NOTHING or wanted in _ALL_OR_NOTHING:
        return float(exact_match(answer, gold))
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted))


def mentions(text: str, answer: str) -> bool:
    """Returns whether the words of `answer` stand together in `text`."""
    return f" {' '.join(words(answer))} " in f" {' '.join(words(text))} "


@dataclass(frozen=True)
class Gold:
    """The `Task.reference` of a question with a short answer."""

    answers: tuple[str, ...]  # Any of them is right.
    explanation: str = ""
    searches: tuple[Mapping[str, str], ...] = ()  # The arguments of calls that lead to an answer.
    is_choice: bool = False  # The question itself offers the answer, as one of a few.
    lesson: str = ""  # The general rule behind the answer, where the data gives one.
    searches_names: bool = False  # So a search can be made only once its name has been read.

    def __str__(self) -> str:
        return " | ".join(self.answers)


def short_answer_suite(environment: Environment, splits: Splits) -> Suite:
    """Returns a suite over `splits` with this module's verifier and demonstrations."""
    shown = scripted(environment, _script)
    return Suite(environment, verify=verify, demonstrate=shown, **vars(splits))


def verify(task: Task, episode: Trajectory) -> Verdict:
    """Scores an answer. Success is an exact match, and the reward is F1."""
    gold: Gold = task.reference
    given = episode.answer if episode.status == "answered" else ""
    exact = any(exact_match(given, answer) for answer in gold.answers)
    overlap = max(f1(given, answer) for answer in gold.answers)
    called = {call.name for call in episode.tool_calls} - {ASK.name}  # Advice has its own measure.
    measures = {"f1": overlap, "exact_match": float(exact)}
    return Verdict(exact, overlap, called == ({SEARCH} if gold.searches else set()), measures)


def _script(task: Task, kind: DemonstrationKind, seed: int) -> Script:
    """Writes an episode that makes the reference's searches, and answers.

    A "format" one makes some of the searches, and answers with a word of what it last read.
    """
    gold: Gold = task.reference
    rng = random.Random(seed)
    searches = gold.searches
    if kind == "format":
        searches = searches[: rng.randint(1, max(len(searches), 1))]
    last = task.prompt
    for arguments in searches:
        last = yield calling(SEARCH, **arguments)
    return gold.answers[0] if kind == "correct" else rng.choice(words(last) or ["none"])
