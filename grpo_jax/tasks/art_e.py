"""The ART-E questions as a suite that only evaluates, and a keyword search to compare it with."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from grpo_jax.reporting import intervals
from grpo_jax.tasks.art_e_questions import Reference, load_questions
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.email import MailTools, parse_result
from grpo_jax.tools.email_index import Query, split_words
from grpo_jax.types import Conversation, Message, Task, Trajectory, Verdict

_LEAST_F1 = 0.5
_CITATION = re.compile(r"\[\s*\d+\s*]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_FUNCTION_WORDS = frozenset(
    split_words(
        "a about an and are as at be by did do does for from had has have he her him his how i in "
        "is it me my of on or our s she that the their they to was we were what when where which "
        "who why will with would you"
    )
)
_log = logging.getLogger(__name__)


def art_e_suite(
    path: str,
    *,
    cache_dir: str,
    max_hits: int = MailTools.max_hits,
    read_chars: int = MailTools.read_chars,
) -> Suite:
    """Every question is a test task. Logs the keyword search's scores on them."""
    index, questions = load_questions(path, cache_dir)
    tasks = [replace(task, ties=tuple(map(repr, mails_of(task)))) for task in questions]
    tools = MailTools(index, max_hits, read_chars)
    scores = keyword_scores(tools, tasks)
    _log.info(
        "Keyword search (n = %d): answer %.3f [%.3f, %.3f], source found %.3f [%.3f, %.3f].\n"
        "The agent's are Success and source_found.",
        *(len(tasks), *scores["answer"], *scores["source_found"]),
    )
    return Suite(tools.environment(), (), (), tasks, verify, None, stream=lambda n, seed: ())


def mails_of(task: Task) -> list[tuple[str, str]]:
    """Returns the mailbox and id of each mail that a question is about."""
    return [(task.context["mailbox"], source) for source in task.reference["sources"]]


def verify(task: Task, trajectory: Trajectory) -> Verdict:
    """Scores the answer's keywords, and measures whether a tool showed a source."""
    reference: Reference = task.reference
    shown = {mail["id"] for result in trajectory.results for mail in parse_result(result.content)}
    # An answer earns nothing for repeating the question.
    asked = _keywords(task.prompt)
    asked = asked if _keywords(reference["answer"]) - asked else set()
    wanted = _keywords(reference["answer"]) - asked
    given = _keywords(_CITATION.sub(" ", trajectory.answer)) - asked
    f1 = 2 * len(wanted & given) / max(len(wanted) + len(given), 1)
    f1 = f1 if trajectory.status == "answered" else 0.0
    measures = {"source_found": float(not shown.isdisjoint(reference["sources"]))}
    return Verdict(f1 >= _LEAST_F1, f1, None, measures)


def keyword_scores(tools: MailTools, tasks: Sequence[Task]) -> dict[str, intervals.Estimate]:
    verdicts = [verify(task, _keyword_search(tools, task.blind())) for task in tasks]
    clusters = [tuple(mails_of(task)) for task in tasks]
    return {
        "answer": intervals.share((verdict.success for verdict in verdicts), clusters),
        "source_found": intervals.share((v.measures["source_found"] for v in verdicts), clusters),
    }


def _keyword_search(tools: MailTools, task: Task) -> Trajectory:
    """One BM25 search. The answer is the first hit's sentence with most of the question's words."""
    mailbox, keywords = task.context["mailbox"], _keywords(task.prompt)
    query = Query(words=" ".join(sorted(keywords)))
    hits = tools.index.search(mailbox, query, tools.max_hits, any_word=True) if keywords else []
    text = parse_result(tools.show_opened(hits[0]))[0]["text"] if hits else ""
    answer = max(_SENTENCE_END.split(text), key=lambda part: len(_keywords(part) & keywords))
    result = Message("tool", "\n".join(map(tools.show_hit, hits)))
    return Trajectory((Conversation((result,)),), answer)


def _keywords(text: str) -> set[str]:
    return set(split_words(text)) - _FUNCTION_WORDS
