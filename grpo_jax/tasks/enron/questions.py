"""Draws seeded questions about mail, and checks each against the real tools.

A question is asked only if every mail that fits its clues gives the same answer, the tools show
that answer, the question does not, and it is not the mailbox's owner. Each of those mails is an
accepted source. A search with exactly the clues nearly always ranks a source first, so the task
tests the choice of call and field more than ranking. About half of the held-out questions use
wordings that training never does.
"""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

from grpo_jax import seeds
from grpo_jax.tasks.enron.mailbox import Mail, MailQuery, MailTools, parse_period, parse_result
from grpo_jax.tasks.enron.scoring import (
    ASKED_FIELDS,
    FACTS,
    OWN_WORDINGS,
    SUBJECT_PREFIX,
    WORDINGS,
    MailReference,
    normalise,
)
from grpo_jax.tasks.suite import in_turns
from grpo_jax.text import split_words
from grpo_jax.types import Task

Split = Literal["train", "validation", "test", "stream"]

_MAX_CANDIDATES = 10  # Clues that fit more mail than this do not describe one mail.
_RESERVED_EVERY = 4  # One in so many training mails is kept for the stream.
_TOPIC_WORDS = 3
# The argument of `search` that takes each clue, where their names differ.
_SEARCH_ARGUMENTS = {"topic": "words", "day": "date", "month": "date"}
_FILLERS = re.compile(r"an?|and|are|as|at|by|for|from|in|is|my|of|on|or|our|re|the|to|with|your?")
_NAME = re.compile(r"[^\W\d_][\w'-]+( [^\W\d_][\w'-]+){1,2}")
QUOTED = re.compile(r"Forwarded by|Original Message|\b(?:From|To|Sent):|\d\d/\d\d/\d+ \d\d:\d\d")


@dataclass(frozen=True)
class MailQuestion:
    """A task, and the mails that it is about."""

    task: Task
    mails: frozenset[int]  # Hashes of its sources, equal for copies in other mailboxes.


def generate_questions(
    tools: MailTools,
    mailboxes: Sequence[str],
    split: Split,
    seed: int,
    is_allowed: Callable[[MailQuestion], bool],
) -> Iterator[MailQuestion]:
    """Yields distinct questions about `mailboxes` that `is_allowed` accepts.

    The families take turns until each runs out of mail, so large sets hold fewer facts from bodies.
    """

    def of_family(name: str) -> Iterator[MailQuestion]:
        rng = random.Random(seeds.derive(seed, split, name))
        drawn = (_ask(tools, *place, name, split, rng) for place in rng.sample(places, len(places)))
        return distinct(drawn, is_allowed)

    places = (training_places if split == "train" else _places)(tools, mailboxes)
    return in_turns(map(of_family, WORDINGS))


def distinct(
    drawn: Iterable[MailQuestion | None], is_allowed: Callable[[MailQuestion], bool]
) -> Iterator[MailQuestion]:
    """Yields the allowed questions that share no prompt or mail with an earlier one."""
    asked: set[str | int] = set()
    for question in filter(is_allowed, filter(None, drawn)):
        keys: set[str | int] = {question.task.prompt, *question.mails}
        if asked.isdisjoint(keys):
            asked |= keys
            yield question


def _places(tools: MailTools, mailboxes: Sequence[str]) -> list[tuple[str, int]]:
    sizes = {mailbox: tools.index.mailboxes[mailbox].size for mailbox in mailboxes}
    return [(mailbox, id + 1) for mailbox, size in sizes.items() for id in range(size)]


def training_places(tools: MailTools, mailboxes: Sequence[str]) -> list[tuple[str, int]]:
    """Returns the mailbox and id of each mail that training may use. The stream keeps a share."""
    return [(mailbox, id) for mailbox, id in _places(tools, mailboxes) if id % _RESERVED_EVERY]


def _ask(
    tools: MailTools, mailbox: str, id: int, name: str, split: Split, rng: random.Random
) -> MailQuestion | None:
    """Returns a question about one mail, or None unless it has one answer that the tools find."""
    field, mail = ASKED_FIELDS[name], tools.index.get(mailbox, id)
    answer = _answer(tools, field, mail)
    if not answer or answer == tools.index.mailboxes[mailbox].owner:  # The owner is a free guess.
        return None
    slots, wordings = _slots(tools, mail), WORDINGS[name]
    clues = (slot for slot in slots if f"{{{slot}}}" in wordings[0])
    search = {_SEARCH_ARGUMENTS.get(slot, slot): slots[slot] for slot in clues}
    if not all(search.values()):
        return None
    wording = rng.choice(_usable(wordings, split, rng))
    prompt = wording.format(**slots)
    if _gives_away(prompt, field, answer):
        return None

    sources = _sources(tools, mailbox, search, field, answer)
    if mail not in sources:
        return None
    result = tools.search(mailbox, **search)
    if str(id) not in (hit["id"] for hit in parse_result(result)):
        return None
    needs_reading = field == "to" or field in FACTS
    last = tools.read(mailbox, id) if needs_reading else result
    assert answer in last, f"The tools do not show the answer to {prompt!r}."

    reference = MailReference(
        field=field,
        answer=answer,
        sources=[str(id), *(str(source.id) for source in sources if source != mail)],
        search=search,
        tools=["search", "read"] if needs_reading else ["search"],
        wording="seen" if wording in wordings[OWN_WORDINGS["train"]] else "unseen",
    )
    context, calls = {"mailbox": mailbox}, len(reference["tools"])
    task = Task(f"{mailbox}/{id}/{name}", prompt, context, name, reference, calls_needed=calls)
    return MailQuestion(task, frozenset(map(content_hash, sources)))


def _usable(wordings: Sequence[str], split: Split, rng: random.Random) -> Sequence[str]:
    if split == "stream":  # Real users may use any wording.
        return wordings
    return wordings[OWN_WORDINGS["train" if rng.random() < 0.5 else split]]


def _sources(
    tools: MailTools, mailbox: str, search: dict[str, str], field: str, answer: str
) -> list[Mail]:
    """Returns the mails that the clues describe if all give this answer, or else [].

    A mail is about a topic if its subject holds the words. Mail that has them only in its body is
    not a source, but still turns up among the hits.
    """
    query = MailQuery(
        subject=search.get("words", ""),
        sender=search.get("sender", ""),
        recipient=search.get("recipient", ""),
        period=parse_period(search.get("date", "")),
    )
    candidates = tools.index.search(mailbox, query, _MAX_CANDIDATES + 1)
    answers = {normalise(field, _answer(tools, field, mail)) for mail in candidates}
    agreed = len(candidates) <= _MAX_CANDIDATES and answers == {normalise(field, answer)}
    return candidates if agreed else []


def _answer(tools: MailTools, field: str, mail: Mail) -> str:
    """Returns the mail's one value of `field`, or "" if the tools show none or several."""
    if field == "from":
        return plain_name(mail.sender.name)
    if field == "to":
        return _only_recipient(mail)
    if field == "date":
        return mail.date
    if field == "subject":
        is_whole = parse_result(tools.show_hit(mail))[0]["subject"] == mail.subject
        return (
            mail.subject if is_whole and topic_of(mail.subject) and "[" not in mail.subject else ""
        )
    shown = parse_result(tools.show_opened(mail))[0]["text"]
    own_text = QUOTED.split(shown, maxsplit=1)[0]  # What follows was written by someone else.
    facts = set(FACTS[field].findall(shown))
    if len(facts) != 1 or not FACTS[field].search(own_text):
        return ""
    fact = facts.pop()
    return "" if shown.endswith(f"{fact}...") else fact  # "$5..." may be "$5 million".


def _slots(tools: MailTools, mail: Mail) -> dict[str, str]:
    """Returns the values for a wording's slots, with "" where the mail has no usable one."""
    return {
        "topic": topic_of(parse_result(tools.show_hit(mail))[0]["subject"]) if mail.subject else "",
        "sender": plain_name(mail.sender.name),
        "recipient": _only_recipient(mail),
        "day": mail.date,
        "month": f"{date.fromisoformat(mail.date):%B %Y}" if mail.date else "",
    }


def plain_name(name: str) -> str:
    """Returns `name` if it is two or three short words, or else ""."""
    return name if len(name) <= 30 and _NAME.fullmatch(name) else ""


def _only_recipient(mail: Mail) -> str:
    return plain_name(mail.recipients[0].name) if len(mail.recipients) == 1 else ""


def topic_of(subject: str) -> str:
    """Returns up to three neighbouring words of a subject, or "" if they are too short."""
    text = SUBJECT_PREFIX.sub("", subject).lower()
    phrases = re.findall(r"(?<![\w'&/-])[^\W\d_]{2,}(?: [^\W\d_]{2,})*(?![\w'&/-])", text)
    words = max(phrases, key=len, default="").split()
    while words and _FILLERS.fullmatch(words[0]):
        del words[0]
    del words[_TOPIC_WORDS:]
    while words and _FILLERS.fullmatch(words[-1]):
        del words[-1]
    topic = " ".join(words)
    return topic if len(topic) >= 7 else ""


def _gives_away(prompt: str, field: str, answer: str) -> bool:
    if field in ("from", "to"):  # Half of a name is too much of a hint.
        return not set(split_words(answer)).isdisjoint(split_words(prompt))
    return "".join(split_words(SUBJECT_PREFIX.sub("", answer))) in "".join(split_words(prompt))


def content_hash(mail: Mail) -> int:
    """Hashes a mail without its date and addresses, which differ between exports of it."""
    return seeds.derive(*split_words(mail.subject), "".join(split_words(mail.body[:1000]))[:100])
