"""The families of questions about mail, their reward, and their demonstrations.

An answer is the value alone, then its source in brackets. Case, punctuation and the spelling of a
date, time or amount do not matter. A sentence, a list of candidates or a wrong source fails.

    No answer, or giving up before any call             0
    "I don't know"                                      0.05
    Wrong                                               credits for finding and reading
    The asked field of another shown mail, with an id   0.2 + credits
    Right, with no source or a wrong one                0.5 + credits
    Right and sourced (success)                         1 with exactly the needed tools, else 0.9

A credit is 0.1 each for finding a source, reading it where needed, and citing it, so with the right
mail in sight any attempt beats giving up. The credits follow OpenPipe's ART-E; the numbers are
ours.
"""

import random
import re
from typing import Literal, TypedDict

from grpo_jax import seeds
from grpo_jax.tasks.enron.mailbox import UNKNOWN, parse_period, parse_result
from grpo_jax.tasks.suite import DemonstrationKind, Script
from grpo_jax.testing import calling
from grpo_jax.text import split_words
from grpo_jax.types import Message, Task, Trajectory, Verdict

FACTS = {
    "phone": re.compile(r"(?<![\w-])(?:1-)?(?:\(\d{3}\) ?|\d{3}[-./ ])?\d{3}[-.]\d{4}(?![\w-])"),
    "amount": re.compile(r"\$\d+(?:,\d{3})*(?:\.\d+)?(?: ?(?:[mb]illion|mm|k|m)\b)?", re.I),
    "time": re.compile(
        r"(?<![\w:.])\d{1,2}(?:(?::\d\d)? ?[ap]\.?m\b|:\d\d\b(?!:)"
        r"|(?= ?(?:-|to) ?[\d:]+ ?[ap]\.?m\b))",  # "9-11 am" is two times.
        re.I,
    ),
}
SUBJECT_PREFIX = re.compile(r"^(?:\s*(?:re|fwd?)\s*:)+\s*", re.I)

_GAVE_UP = 0.05  # Less than the credit for finding: with the right mail in sight, trying pays.
_WRONG_MAIL = 0.2
_UNSOURCED = 0.5
_CREDIT = 0.1  # Each for finding, reading (where needed) and citing the right mail.
CITATION = re.compile(r"\[\s*(\d+)\s*]")

# For "format" demonstrations.
_WRONG_CALL_SHARE = 0.25
_READ_SHARE = 0.5


# Which of a family's wordings belong to each split. Held-out questions also use training's.
OWN_WORDINGS = {"train": slice(0, 4), "validation": slice(4, 6), "test": slice(6, 8)}
_FACT_WORDINGS = (
    "What {fact} did {sender} give in the mail about {topic}?",
    "Find the {fact} in the {topic} email from {sender}.",
    "{sender} wrote about {topic}. Which {fact} is mentioned?",
    "I need the {fact} from the message by {sender} on {topic}.",
    "Which {fact} appears in the note from {sender} concerning {topic}?",
    "Look up the {fact} that {sender} put in the {topic} mail.",
    "In the email from {sender} regarding {topic}, what is the {fact}?",
    "Tell me the {fact} {sender} quoted when writing about {topic}.",
)
# A wording's slots are the question's clues, and are the same throughout a family.
WORDINGS = {
    "sender_by_topic": (
        "Who sent the mail about {topic}?",
        "Who wrote the {topic} email?",
        "Find the sender of the message on {topic}.",
        "There is a mail about {topic}. Who is it from?",
        "Who is the author of the note concerning {topic}?",
        "Look up who mailed about {topic}.",
        "From whom did the email regarding {topic} come?",
        "Tell me who was behind the {topic} message.",
    ),
    "sender_by_recipient": (
        "Who wrote to {recipient} on {day}?",
        "Who sent {recipient} a mail on {day}?",
        "Find the sender of the {day} email to {recipient}.",
        "{recipient} got a message on {day}. Who is it from?",
        "Who is the author of the note to {recipient} dated {day}?",
        "Look up who mailed {recipient} on {day}.",
        "On {day}, from whom did {recipient} get an email?",
        "Tell me who contacted {recipient} on {day}.",
    ),
    "date": (
        "When did {sender} write about {topic}?",
        "On what date did {sender} send the {topic} email?",
        "Find the date of the message on {topic} from {sender}.",
        "{sender} sent a mail about {topic}. When?",
        "How is the note from {sender} concerning {topic} dated?",
        "Look up when {sender} mailed about {topic}.",
        "Which day did the email from {sender} regarding {topic} go out?",
        "Tell me when the {topic} message by {sender} was sent.",
    ),
    "subject": (
        "What was the subject of the mail from {sender} on {day}?",
        "What subject did {sender} use on {day}?",
        "Find the title of the {day} email from {sender}.",
        "{sender} sent a message on {day}. What is its subject?",
        "How is the note from {sender} dated {day} titled?",
        "Look up the subject that {sender} mailed on {day}.",
        "On {day}, what subject line did the email by {sender} have?",
        "Tell me the title of what {sender} sent on {day}.",
    ),
    "recipient": (
        "Who received the mail about {topic} in {month}?",
        "To whom was the {topic} email of {month} sent?",
        "Find the recipient of the message on {topic} in {month}.",
        "A mail about {topic} went out in {month}. Who got it?",
        "Who is the addressee of the {month} note concerning {topic}?",
        "Look up who was mailed about {topic} in {month}.",
        "In {month}, who was the email regarding {topic} addressed to?",
        "Tell me who the {topic} message of {month} went to.",
    ),
    "phone": tuple(wording.replace("{fact}", "phone number") for wording in _FACT_WORDINGS),
    "amount": tuple(wording.replace("{fact}", "dollar amount") for wording in _FACT_WORDINGS),
    "time": tuple(wording.replace("{fact}", "time of day") for wording in _FACT_WORDINGS),
}
# What each family asks for: a label in a tool's result, or one of `FACTS`.
ASKED_FIELDS = {name: name for name in WORDINGS}
ASKED_FIELDS |= {"sender_by_topic": "from", "sender_by_recipient": "from", "recipient": "to"}


class MailReference(TypedDict):
    """The `Task.reference` of a question about mail, as plain JSON."""

    field: str
    answer: str
    sources: list[str]  # Every mail that gives the answer. The first is among the search's hits.
    search: dict[str, str]  # Arguments that find it.
    tools: list[str]
    wording: Literal["seen", "unseen"]  # In training.


def verify(task: Task, trajectory: Trajectory) -> Verdict:
    """Scores an answer and its source by the table in this module's docstring."""
    reference: MailReference = task.reference
    called = [call.name for call in trajectory.tool_calls]
    right_tools = called == reference["tools"]
    answer = normalise(reference["field"], CITATION.sub("", trajectory.answer))
    citations = set(CITATION.findall(trajectory.answer))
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
        # No credit for citing here, or a small policy settles on the field easiest to copy.
        reward = _CREDIT * _progress(reference, trajectory)
    return Verdict(False, round(reward, 2), right_tools)


def normalise(field: str, text: str) -> str:
    """Returns one form for all spellings of a value. It uses the whole text, so a list fails."""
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


def _progress(reference: MailReference, trajectory: Trajectory) -> int:
    """Counts one for a source among the hits, and one for opening it if the question needs that."""
    shown = [mail for mail in _shown(trajectory) if mail["id"] in reference["sources"]]
    found = any("subject" in mail for mail in shown)
    read = "read" in reference["tools"] and any("text" in mail for mail in shown)
    return found + read


def _shown(trajectory: Trajectory) -> list[dict[str, str]]:
    return [mail for result in trajectory.results for mail in parse_result(result.content)]


def _candidates(field: str, trajectory: Trajectory) -> set[str]:
    """Returns every value of `field` in the mails that the tools showed."""
    mails = _shown(trajectory)
    if field in FACTS:
        values = [fact for mail in mails for fact in FACTS[field].findall(mail.get("text", ""))]
    else:
        values = [mail[field] for mail in mails if field in mail]
    return {normalise(field, value) for value in values}


def script(task: Task, kind: DemonstrationKind, seed: int) -> Script:
    """Writes an episode that searches, perhaps reads, and cites.

    A "correct" one solves the question. Of "format" ones, a quarter start with the wrong tool or
    search field, half go on to read, and the answer is a random field of a mail in the last result.
    """
    reference: MailReference = task.reference
    if kind == "correct":
        source = reference["sources"][0]
        yield calling("search", **reference["search"])
        if "read" in reference["tools"]:
            yield calling("read", id=int(source))
        return f"{reference['answer']} [{source}]"
    rng = random.Random(seeds.derive(seed, task.id, kind))
    result = yield _first_call(reference["search"], rng)
    while mails := parse_result(result):
        mail = rng.choice(mails)
        if "text" in mail or rng.random() >= _READ_SHARE:
            return f"{rng.choice(_values(mail))} [{mail['id']}]"
        result = yield calling("read", id=int(mail["id"]))
    return UNKNOWN


def _first_call(search: dict[str, str], rng: random.Random) -> Message:
    """Returns the right search, or sometimes the wrong tool or a value in the wrong field."""
    if rng.random() >= _WRONG_CALL_SHARE:
        return calling("search", **search)
    if rng.random() < 0.5:
        return calling("read", id=rng.randint(1, 99))
    moved = next(iter(search))
    target = rng.choice([name for name in ("words", "sender", "recipient") if name not in search])
    return calling("search", **{target if k == moved else k: v for k, v in search.items()})


def _values(mail: dict[str, str]) -> list[str]:
    """Returns the values that a hit or an opened mail shows, whatever the question."""
    if "text" not in mail:
        return [mail["from"], mail["date"], mail["subject"]]
    facts = (pattern.search(mail["text"]) for pattern in FACTS.values())
    return [mail["to"], *(fact.group() for fact in facts if fact)]
