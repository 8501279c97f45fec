"""The kinds of question that are asked about mail, and their wordings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Family:
    field: str  # What is asked for: a label in a tool's result, or one of FACTS.
    clues: Mapping[str, str]  # Search argument -> the slot of the wording that fills it.
    train: tuple[str, ...]
    validation: tuple[str, ...]  # Wordings that training never uses.
    test: tuple[str, ...]  # Wordings that neither of the others uses.

    @property
    def needs_reading(self) -> bool:
        return self.field == "to" or self.field in FACTS


def _fact_family(field: str, noun: str) -> Family:
    def worded(*wordings: str) -> tuple[str, ...]:
        return tuple(wording.replace("{fact}", noun) for wording in wordings)

    return Family(
        field,
        {"words": "topic", "sender": "sender"},
        train=worded(
            "What {fact} did {sender} give in the mail about {topic}?",
            "Find the {fact} in the {topic} email from {sender}.",
            "{sender} wrote about {topic}. Which {fact} is mentioned?",
            "I need the {fact} from the message by {sender} on {topic}.",
        ),
        validation=worded(
            "Which {fact} appears in the note from {sender} concerning {topic}?",
            "Look up the {fact} that {sender} put in the {topic} mail.",
        ),
        test=worded(
            "In the email from {sender} regarding {topic}, what is the {fact}?",
            "Tell me the {fact} {sender} quoted when writing about {topic}.",
        ),
    )


FAMILIES = {
    "sender_by_topic": Family(
        "from",
        {"words": "topic"},
        train=(
            "Who sent the mail about {topic}?",
            "Who wrote the {topic} email?",
            "Find the sender of the message on {topic}.",
            "There is a mail about {topic}. Who is it from?",
        ),
        validation=(
            "Who is the author of the note concerning {topic}?",
            "Look up who mailed about {topic}.",
        ),
        test=(
            "From whom did the email regarding {topic} come?",
            "Tell me who was behind the {topic} message.",
        ),
    ),
    "sender_by_recipient": Family(
        "from",
        {"recipient": "recipient", "date": "day"},
        train=(
            "Who wrote to {recipient} on {day}?",
            "Who sent {recipient} a mail on {day}?",
            "Find the sender of the {day} email to {recipient}.",
            "{recipient} got a message on {day}. Who is it from?",
        ),
        validation=(
            "Who is the author of the note to {recipient} dated {day}?",
            "Look up who mailed {recipient} on {day}.",
        ),
        test=(
            "On {day}, from whom did {recipient} get an email?",
            "Tell me who contacted {recipient} on {day}.",
        ),
    ),
    "date": Family(
        "date",
        {"words": "topic", "sender": "sender"},
        train=(
            "When did {sender} write about {topic}?",
            "On what date did {sender} send the {topic} email?",
            "Find the date of the message on {topic} from {sender}.",
            "{sender} sent a mail about {topic}. When?",
        ),
        validation=(
            "How is the note from {sender} concerning {topic} dated?",
            "Look up when {sender} mailed about {topic}.",
        ),
        test=(
            "Which day did the email from {sender} regarding {topic} go out?",
            "Tell me when the {topic} message by {sender} was sent.",
        ),
    ),
    "subject": Family(
        "subject",
        {"sender": "sender", "date": "day"},
        train=(
            "What was the subject of the mail from {sender} on {day}?",
            "What subject did {sender} use on {day}?",
            "Find the title of the {day} email from {sender}.",
            "{sender} sent a message on {day}. What is its subject?",
        ),
        validation=(
            "How is the note from {sender} dated {day} titled?",
            "Look up the subject that {sender} mailed on {day}.",
        ),
        test=(
            "On {day}, what subject line did the email by {sender} have?",
            "Tell me the title of what {sender} sent on {day}.",
        ),
    ),
    "recipient": Family(
        "to",
        {"words": "topic", "date": "month"},
        train=(
            "Who received the mail about {topic} in {month}?",
            "To whom was the {topic} email of {month} sent?",
            "Find the recipient of the message on {topic} in {month}.",
            "A mail about {topic} went out in {month}. Who got it?",
        ),
        validation=(
            "Who is the addressee of the {month} note concerning {topic}?",
            "Look up who was mailed about {topic} in {month}.",
        ),
        test=(
            "In {month}, who was the email regarding {topic} addressed to?",
            "Tell me who the {topic} message of {month} went to.",
        ),
    ),
    "phone": _fact_family("phone", "phone number"),
    "amount": _fact_family("amount", "dollar amount"),
    "time": _fact_family("time", "time of day"),
}
