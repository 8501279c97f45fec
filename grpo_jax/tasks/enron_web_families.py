"""The kinds of question that a team is asked. No wording depends on where its answer lies."""

import re
from dataclasses import dataclass

_DAY = r"[A-Z][a-z]+ \d\d?, \d{4}|\d\d? [A-Z][a-z]+ \d{4}"
_NAME = r"[A-Z][\w'-]+(?: [A-Z]\.)?(?: [A-Z][\w'-]+){1,2}"
_LAST_OF_ITS_LIST = r"(?![\w'-]|,? [A-Z&]|,? and [A-Z])"
_IS_A = r"[^.]*?\b(?:is|was) an? "  # Within the first sentence, so that the title is its subject.


@dataclass(frozen=True)
class Family:
    field: str  # How answers are compared: see `mail_verifier.normalise`.
    wordings: tuple[str, ...]
    pattern: re.Pattern[str] | None = None  # Finds the answer in a paragraph. None for headers.


FAMILIES = {
    "author": Family(
        "from",
        (
            "Who wrote the memo on {topic}?",
            "Who is the author of the {topic} memo?",
            "Name the writer of the memo about {topic}.",
            "Who is the memo on {topic} by?",
        ),
    ),
    "date": Family(
        "date",
        (
            "When was the memo on {topic} written?",
            "What is the date of the {topic} memo?",
            "Find the date of the memo about {topic}.",
            "How is the memo on {topic} dated?",
        ),
    ),
    "birth": Family(
        "date",
        (
            "When was {topic} born?",
            "What is the birth date of {topic}?",
            "On what day was {topic} born?",
            "Find the date of birth of {topic}.",
        ),
        re.compile(rf"[^()]*\([^()]*\bborn ({_DAY})\)"),
    ),
    "director": Family(
        "from",
        (
            "Who directed {topic}?",
            "Who is the director of {topic}?",
            "Name the director of {topic}.",
            "Who was {topic} directed by?",
        ),
        re.compile(rf"{_IS_A}[^.]*?\bfilm\b[^.]*? directed by ({_NAME}){_LAST_OF_ITS_LIST}"),
    ),
    "year": Family(
        "date",
        (
            "In what year did {topic} come out?",
            "What is the year of {topic}?",
            "Which year is {topic} from?",
            "Find the release year of {topic}.",
        ),
        re.compile(rf"{_IS_A}((?:19|20)\d\d) [^.]*?\b(?:film|novel|album|song|game|book)\b"),
    ),
}
