"""Scores an answer and its source, with part credit for the steps towards them."""

import re
from typing import Literal, TypedDict

from grpo_jax.tasks.mail_families import FACTS, SUBJECT_PREFIX
from grpo_jax.tools.email import UNKNOWN, parse_period, parse_result
from grpo_jax.tools.email_index import split_words
from grpo_jax.types import Task, Trajectory, Verdict

_GAVE_UP = 0.05  # Less than the credit for finding: with the right mail in sight, trying pays.
_WRONG_MAIL = 0.2
_UNSOURCED = 0.5
_CREDIT = 0.1  # Each for finding, reading (where needed) and citing the right mail.
_CITATION = re.compile(r"\[\s*(\d+)\s*]")


class Reference(TypedDict):
    """`Task.reference` of a question about mail. Plain JSON."""

    field: str
    answer: str
    sources: list[str]  # Every mail that gives the answer. The first is among the search's hits.
    search: dict[str, str]  # Arguments that find it.
    tools: list[str]
    wording: Literal["seen", "unseen"]  # In training.


def verify(task: Task, trajectory: Trajectory) -> Verdict:
    reference: Reference = task.reference
    called = [call.name for call in trajectory.tool_calls]
    right_tools = called == reference["tools"]
    answer = normalise(reference["field"], _CITATION.sub("", trajectory.answer))
    citations = set(_CITATION.findall(trajectory.answer))
    cited = bool(citations) and citations <= set(reference["sources"])
    credit = _CREDIT * (_progress(reference, trajectory) + cited)

    if trajectory.status != "answered" or not answer:
        reward = 0.0
    elif answer == normalise(reference["field"], reference["answer"]):
        if cited:
            return Verdict(True, 1.0 if right_tools else 1.0 - _CREDIT, right_tools)
        reward = _UNSOURCED + credit
    elif answer == normalise(reference["field"], UNKNOWN):
        reward = _GAVE_UP if called else 0.0
    elif citations and answer in _candidates(reference["field"], trajectory):
        reward = _WRONG_MAIL + credit
    else:
        # Were another field paid for, a small policy would settle on the easiest one to copy.
        reward = _CREDIT * _progress(reference, trajectory)
    return Verdict(False, round(reward, 2), right_tools)


def normalise(field: str, text: str) -> str:
    """Equal for two spellings of one value. The whole text counts, so a list matches nothing."""
    if field == "date" and (period := parse_period(text)):
        return "..".join(period)
    if field == "subject":
        text = SUBJECT_PREFIX.sub("", text)
    if field == "amount":
        text = re.sub(r"(?<=\d)\.(?=\d)", "point", re.sub(r"\.00\b", "", text))
    if field == "phone":
        text = re.sub(r"^\s*\+?1[- ]", "", text)
    if field == "time":
        text = re.sub(r"^\s*0|:00", "", text)
    return "".join(split_words(text))


def _progress(reference: Reference, trajectory: Trajectory) -> int:
    """One for a source among the hits, and one for opening it if the question needs that."""
    shown = [mail for mail in _shown(trajectory) if mail["id"] in reference["sources"]]
    found = any("subject" in mail for mail in shown)
    read = "read" in reference["tools"] and any("text" in mail for mail in shown)
    return found + read


def _shown(trajectory: Trajectory) -> list[dict[str, str]]:
    return [mail for result in trajectory.results for mail in parse_result(result.content)]


def _candidates(field: str, trajectory: Trajectory) -> set[str]:
    """Every value of the kind that was asked for, in any mail that the tools showed."""
    mails = _shown(trajectory)
    if field in FACTS:
        values = [fact for mail in mails for fact in FACTS[field].findall(mail.get("text", ""))]
    else:
        values = [mail[field] for mail in mails if field in mail]
    return {normalise(field, value) for value in values}
