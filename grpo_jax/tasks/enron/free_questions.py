"""Turns sentences of mail into questions about what the mail says, which only training uses.

A rule takes a part out of a sentence, and asks for it in the sentence's other words:

    The audit is planned for Friday in room 12.   ->   When is the audit planned in room 12?
    I will send you the signed lease.             ->   What did Ada say about the lease?

So the wording is the mail's own, and follows no template. The question may also name the sender or
the topic. The agent must choose words to search for, read the right passage, and quote from it.

The reward is the keywords' F1 against the part that was taken out, halved unless the mail is
cited. Success needs an F1 of 0.5 and the citation.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

from grpo_jax import seeds
from grpo_jax.tasks.enron.mailbox import UNKNOWN, Mail, MailTools, parse_result
from grpo_jax.tasks.enron.passages import keyword_f1, keywords, sentences
from grpo_jax.tasks.enron.questions import (
    QUOTED,
    MailQuestion,
    content_hash,
    distinct,
    plain_name,
    topic_of,
    training_places,
)
from grpo_jax.tasks.enron.scoring import CITATION, FACTS
from grpo_jax.tasks.suite import DemonstrationKind, Script
from grpo_jax.testing import calling
from grpo_jax.text import split_words
from grpo_jax.types import Task, Trajectory, Verdict

FAMILY = "free"
MIN_F1 = 0.5

_SENTENCE = re.compile(r"(?:[A-Z][a-z]+ ?[,:-]+ )?([A-Z][^<>@|=?\[\]]*?)[.!]*")  # After "Ben,".
_CLAUSE_END = re.compile(r"[,;] (?:and |but |so )?(?=[A-Za-z]+ [a-z])| (?:but|which|--?) ")
_THING = re.compile(r"(?i:\b(?:the|a|an|our|your|this)) (\w{3,}(?: \w{3,})?)")
_SENTENCE_WORDS = range(6, 41)
_MAX_SENTENCE_CHARS = 2000  # The patterns take quadratic time on a run of dots or digits.
_MAX_QUESTION_WORDS = 16
_MAX_ANSWER_WORDS = 18
_MAX_SEARCH_WORDS = 12

_DAY = (
    r"(?:(?:this|next|last) )?(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day,? ?"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.? \d\d?(?:st|nd|rd|th)?\b"
    r"(?:, \d{4})?|\d\d?/\d\d?(?:/\d+)?|tomorrow|next (?:week|month))+"
)
_NAME = r"[A-Z][a-z]+ [A-Z][a-z]+(?: (?:and|or) [A-Z][a-z]+ [A-Z][a-z]+)?"
_CLAUSE = r"[^,;:()]+"
# A question's opening, and what it takes out of a sentence. The answer is the group "answer".
_GAPS = {
    opening: re.compile(pattern)
    for opening, pattern in {
        "When": rf"(?:\b(?:on|by|for|until) )?\b(?P<answer>{_DAY}(?: ?at [\d:]+ ?[apAP.mM]*)?)",
        "What time": rf"(?:\bat )?(?P<answer>(?i:{FACTS['time'].pattern}))",
        "How much": rf"(?P<answer>(?i:{FACTS['amount'].pattern})|\b[\d.]+(?:%| percent))",
        "What number": rf"(?:\bat )?(?P<answer>{FACTS['phone'].pattern})",
        "How many": r"(?<= )(?P<answer>\d[\d,]*|two|three|four|five|six|ten) (?=[a-z]{3,}s\b)",
        "Who": rf"(?:^(?=\w+ \w+ (?:will|has) )|(?<=with |call ))(?P<answer>{_NAME})(?! [A-Z])",
        "Where": r"\b(?:in|at) (?P<answer>(?:the |room )?[A-Z]\w+(?: [A-Z\d]\w*){0,3})$",
        "Why": rf"\b(?P<answer>(?:because|due to|since|so that|in order to) {_CLAUSE})",
        "What": rf"(?<=[a-z]{{3}} )(?P<answer>(?:the|an?|that|all|some) {_CLAUSE})$",
    }.items()
}
_AUXILIARY = re.compile(r"(?:is|are|was|were|will|would|has|have|had|can|could|should|must|am)")
_PERSONS = {"you": "me", "your": "my", "am": "is"}
_REPORTS = (
    "What did {sender} say about the {words}?",
    "What did {sender} tell me about the {words}?",
    "What is the update on the {words}?",
    "What was said about the {words}?",
    "What do I need to know about the {words}?",
)
_SETTINGS = (
    *("{question}?",) * 3,
    "{question}, according to {sender}?",
    "{question} in {sender}'s email?",
    "{question} for the {topic}?",
    "{question} in the email about {topic}?",
    "{question} that {sender} mentioned regarding {topic}?",
    "Regarding the {topic}: {question}?",
)


class FreeReference(TypedDict):
    """The `Task.reference` of such a question."""

    answer: str
    sources: list[str]
    words: str  # They find the mail, and its passage.


def generate_free_questions(
    tools: MailTools,
    mailboxes: Sequence[str],
    seed: int,
    is_allowed: Callable[[MailQuestion], bool],
) -> Iterator[MailQuestion]:
    """Yields at most one question about each training mail, if the tools can answer it."""
    rng, places = random.Random(seeds.derive(seed, FAMILY)), training_places(tools, mailboxes)
    drawn = (_ask(tools, *place, rng) for place in rng.sample(places, len(places)))
    return distinct(drawn, is_allowed)


def _ask(tools: MailTools, mailbox: str, id: int, rng: random.Random) -> MailQuestion | None:
    mail = tools.index.get(mailbox, id)
    if not (sender := plain_name(mail.sender.name).partition(" ")[0]):
        return None  # Mail that no person sent is mostly newsletters.
    if not (drawn := _draw(mail, sender, rng)):
        return None
    prompt, answer = drawn
    words = " ".join(keywords(prompt)[:_MAX_SEARCH_WORDS])
    if not words or set(keywords(answer)) <= set(keywords(prompt)):
        return None
    hits = [hit["id"] for hit in parse_result(tools.search(mailbox, words))]
    if str(id) not in hits or answer not in tools.read_passage(mailbox, id, words):
        return None
    reference = FreeReference(answer=answer, sources=[str(id)], words=words)
    task = Task(
        f"{mailbox}/{id}/{FAMILY}", prompt, {"mailbox": mailbox}, FAMILY, reference, calls_needed=2
    )
    return MailQuestion(task, frozenset([content_hash(mail)]))


def _draw(mail: Mail, sender: str, rng: random.Random) -> tuple[str, str] | None:
    """Returns a question about one of the sender's own sentences, and its answer."""
    own_text = QUOTED.split(" ".join(mail.body.split()), maxsplit=1)[0]
    short = (each for each in sentences(own_text) if len(each) <= _MAX_SENTENCE_CHARS)
    whole = filter(None, map(_SENTENCE.fullmatch, short))
    prose = [match[1] for match in whole if _is_prose(match[1])]
    topic, by_opening = topic_of(mail.subject), {}
    for sentence in rng.sample(prose, len(prose)):
        for opening, words, answer in _gaps(sentence, sender):
            setting = rng.choice([each for each in _SETTINGS if topic or "{topic}" not in each])
            question = setting.format(question=f"{opening} {words}", sender=sender, topic=topic)
            by_opening[opening] = question, answer
        things = [
            thing for thing in _THING.findall(sentence) if keywords(thing) == split_words(thing)
        ]
        if things and len(sentence.split()) <= _MAX_ANSWER_WORDS:
            about = rng.choice(things) + f" for the {topic}" * (bool(topic) and rng.random() < 0.5)
            by_opening[""] = rng.choice(_REPORTS).format(sender=sender, words=about), sentence
    # Nearly every mail allows these two, which would crowd out the others.
    rare = [found for opening, found in by_opening.items() if opening not in ("", "What")]
    return rng.choice(rare or [*by_opening.values()]) if by_opening else None


def _is_prose(sentence: str) -> bool:
    words = sentence.split()
    return len(words) in _SENTENCE_WORDS and sum(map(str.islower, words)) >= 0.6 * len(words)


def _gaps(sentence: str, sender: str) -> Iterator[tuple[str, str, str]]:
    """Yields the opening, the other words and the answer of each question that a sentence allows.

    The question is a clause with its auxiliary verb moved to the front, as the reader would put it.
    """
    persons = _PERSONS | {"i": sender, "me": sender, "my": f"{sender}'s"}
    for clause in _CLAUSE_END.split(sentence):
        for opening, pattern in _GAPS.items():
            if not (gap := pattern.search(clause)):
                continue
            words = f"{clause[: gap.start()]} {clause[gap.end() :]}".replace(" ,", "").split()
            verb = next((word for word in words[:6] if _AUXILIARY.fullmatch(word)), None)
            answer = gap["answer"].strip(" ,")
            is_short = (
                len(words) <= _MAX_QUESTION_WORDS and len(answer.split()) <= _MAX_ANSWER_WORDS
            )
            if verb and is_short and len(keywords(" ".join(words))) >= 2:
                words.remove(verb)
                subject, *rest = (persons.get(word.lower(), word) for word in words)
                subject = "I" if subject == "me" else subject.replace(words[0], words[0].lower())
                yield opening, " ".join([persons.get(verb, verb), subject, *rest]), answer


def verify(task: Task, trajectory: Trajectory) -> Verdict:
    """Scores an answer and its citation, as this module's docstring says."""
    reference: FreeReference = task.reference
    right_tools = [call.name for call in trajectory.tool_calls] == ["search", "read"]
    if trajectory.status != "answered":
        return Verdict(False, 0.0, right_tools)
    f1 = keyword_f1(task.prompt, CITATION.sub(" ", trajectory.answer), reference["answer"])
    is_cited = set(CITATION.findall(trajectory.answer)) == set(reference["sources"])
    return Verdict(is_cited and f1 >= MIN_F1, f1 if is_cited else f1 / 2, right_tools)


def script(task: Task, kind: DemonstrationKind, seed: int, finds_passages: bool = True) -> Script:
    """Writes an episode that searches for the question's keywords, reads a hit, and cites it.

    If no hit is a source, as may happen with a question that a model wrote, it gives up rather than
    show a guess. A "format" one quotes any word.
    """
    reference = task.reference
    words = reference.get("words") or " ".join(keywords(task.prompt))
    hits = yield calling("search", words=words)
    sources = [hit["id"] for hit in parse_result(hits) if hit["id"] in reference["sources"]]
    if not sources:
        return UNKNOWN
    passage = {"words": words} if finds_passages else {}
    opened = yield calling("read", id=int(sources[0]), **passage)
    guess = random.Random(seed).choice(opened.split())
    return f"{reference['answer'] if kind == 'correct' else guess} [{sources[0]}]"
