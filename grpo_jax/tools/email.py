"""The `search` and `read` tools. Results are terse, since a small policy pays for each token."""

import calendar
import contextlib
import re
from dataclasses import dataclass
from datetime import datetime

from grpo_jax.text import clip
from grpo_jax.tools.calls import ToolError
from grpo_jax.tools.email_index import Mail, MailIndex, Query, split_words
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.types import InputError

UNKNOWN = "I don't know"
_INSTRUCTIONS = f"Search the mail. Reply: answer [id], or {UNKNOWN}"
_NAME_CHARS = 40
_DATE_FORMATS = ("%Y %m %d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%Y %m", "%B %Y", "%b %Y", "%Y")
_HIT = re.compile(
    r"\[(?P<id>\d+)] from: (?P<from>.*?), date: (?P<date>.*?), subject: (?P<subject>.*)"
)
_OPENED = re.compile(r"\[(?P<id>\d+)] to: (?P<to>.*?), text: (?P<text>.*)")


@dataclass(frozen=True)
class MailTools:
    """The docstrings of `search` and `read` are what the model is told."""

    index: MailIndex
    max_hits: int = 3
    read_chars: int = 240
    subject_chars: int = 44
    is_lenient: bool = True  # If no mail has all the words, any of them will do.

    def __post_init__(self) -> None:
        if min(self.max_hits, self.read_chars) < 1:
            raise InputError("max_hits and read_chars must be at least 1.")

    def environment(self, instructions: str = _INSTRUCTIONS) -> FunctionEnvironment:
        tools = [
            FunctionTool(method, replayable=True, bound=["mailbox"])
            for method in (self.search, self.read)
        ]
        return FunctionEnvironment(tools, instructions)

    def search(
        self, mailbox: str, words: str = "", sender: str = "", recipient: str = "", date: str = ""
    ) -> str:
        """Find mail."""
        given = [text for text in (words, sender, recipient, date) if text.strip()]
        if not given or not all(map(split_words, given)):
            raise ToolError("give words, a sender, a recipient or a date")
        period = parse_period(date)
        if date.strip() and not period:
            raise ToolError("write a date as 2001-05-31, 2001-05 or 2001-05-01..2001-05-09")
        query = Query(words=words, sender=sender, recipient=recipient, period=period)
        hits = self.index.search(mailbox, query, self.max_hits)
        if not hits and self.is_lenient:
            hits = self.index.search(mailbox, query, self.max_hits, any_word=True)
        return "\n".join(map(self.show_hit, hits)) or "No mail found."

    def read(self, mailbox: str, id: int) -> str:
        """Open a mail."""
        mail = self.index.get(mailbox, id)
        if mail is None:
            raise ToolError("no such mail")
        return self.show_opened(mail)

    def show_hit(self, mail: Mail) -> str:
        sender = clip(mail.sender.name, _NAME_CHARS)
        subject = clip(mail.subject, self.subject_chars)
        return f"[{mail.id}] from: {sender}, date: {mail.date or 'none'}, subject: {subject}"

    def show_opened(self, mail: Mail) -> str:
        to = clip(mail.recipients[0].name if mail.recipients else "", _NAME_CHARS)
        if len(mail.recipients) > 1:
            to += f" and {len(mail.recipients) - 1} more"
        unruled = re.sub(r"[-_=*~#]{3,}", " ", mail.body)
        return f"[{mail.id}] to: {to}, text: {clip(unruled, self.read_chars)}"


def parse_result(result: str) -> list[dict[str, str]]:
    """The id and the labelled fields of each mail in a result of `search` or `read`."""
    matches = (_HIT.fullmatch(line) or _OPENED.fullmatch(line) for line in result.split("\n"))
    return [match.groupdict() for match in matches if match]


def parse_period(text: str) -> tuple[str, str] | None:
    """The first and last day of a day, a month, a year, or a range `A..B` with optional ends."""
    start, dots, end = (part.strip() for part in text.partition(".."))
    if not dots:
        return _days_of(start)
    first = _days_of(start) if start else ("0001-01-01", "")
    last = _days_of(end) if end else ("", "9999-12-31")
    return (first[0], last[1]) if first and last else None


def _days_of(text: str) -> tuple[str, str] | None:
    for pattern in _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            first = last = datetime.strptime(" ".join(split_words(text)), pattern).date()
            if pattern == "%Y":
                last = first.replace(month=12, day=31)
            elif "%d" not in pattern:
                last = first.replace(day=calendar.monthrange(first.year, first.month)[1])
            return first.isoformat(), last.isoformat()
    return None
