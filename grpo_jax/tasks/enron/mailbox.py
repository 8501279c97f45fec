"""Full-text search over mail, and the `search` and `read` tools on top of it.

Each mailbox is one SQLite FTS5 file, so no query can reach another. `words` match the subject and
the body, stemmed, and the subject weighs ten times as much. `sender` and `recipient` match a name,
a part of one, or an address; only the To header counts as a recipient. Punctuation and words such
as OR are plain text. Results are terse, since a small policy pays for each token.
"""

import calendar
import contextlib
import functools
import json
import re
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from grpo_jax import records
from grpo_jax.tasks.enron.passages import from_best_passage
from grpo_jax.text import clip, split_words
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.types import InputError

FORMAT_VERSION = 1
_MANIFEST = "index.json"
_OPEN_MAILBOXES = 4
_SCHEMA = """
CREATE TABLE mail (id INTEGER PRIMARY KEY, date TEXT NOT NULL, record TEXT NOT NULL);
CREATE VIRTUAL TABLE terms USING fts5(
    subject, body, sender, recipients, content='', tokenize='porter unicode61');
"""
_RELEVANCE = "bm25(terms, 10.0, 1.0, 0.0, 0.0)"  # Names filter the hits; they do not rank them.

UNKNOWN = "I don't know"
_INSTRUCTIONS = f"Search the mail. Reply: answer [id], or {UNKNOWN}"
_NAME_CHARS = 40
_DATE_FORMATS = ("%Y %m %d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%Y %m", "%B %Y", "%b %Y", "%Y")
_HIT = re.compile(
    r"\[(?P<id>\d+)] from: (?P<from>.*?), date: (?P<date>.*?), subject: (?P<subject>.*)"
)
_OPENED = re.compile(r"\[(?P<id>\d+)] to: (?P<to>.*?), text: (?P<text>.*)")


@dataclass(frozen=True)
class Person:
    """A sender or a recipient."""

    name: str  # The address again, where the mail gives no name.
    address: str


@dataclass(frozen=True)
class Mail:
    """One parsed message."""

    sender: Person
    recipients: tuple[Person, ...]
    date: str  # YYYY-MM-DD on the sender's clock, or empty.
    subject: str
    body: str
    id: int = 0  # From 1, within its mailbox.


@dataclass(frozen=True)
class MailQuery:
    """The filters of a search. A mail must meet every field that is set."""

    words: str = ""  # In the subject or the body.
    subject: str = ""
    sender: str = ""
    recipient: str = ""
    period: tuple[str, str] | None = None  # First and last day.


@dataclass(frozen=True)
class Mailbox:
    """A mailbox's entry in the index: its SQLite file, its number of mails and its owner."""

    file: str
    size: int
    owner: str  # The name that the most senders write to.


def write_index(folder: Path, mailboxes: Iterable[tuple[str, Iterable[Mail]]]) -> None:
    """Writes a new folder for `MailIndex` from (name, mails) pairs, one mailbox at a time."""
    folder.mkdir(parents=True)
    written = {
        name: records.to_data(_write_mailbox(folder / f"{number}.sqlite", mails))
        for number, (name, mails) in enumerate(mailboxes)
    }
    (folder / _MANIFEST).write_text(json.dumps({"version": FORMAT_VERSION, "mailboxes": written}))


def _write_mailbox(file: Path, mails: Iterable[Mail]) -> Mailbox:
    size, links = 0, set[tuple[str, str]]()
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.executescript(_SCHEMA)
        for mail in mails:
            record = json.dumps(records.to_data(mail))
            database.execute("INSERT INTO mail VALUES (?, ?, ?)", (mail.id, mail.date, record))
            people = _listed([mail.sender]), _listed(mail.recipients)
            database.execute(
                "INSERT INTO terms (rowid, subject, body, sender, recipients) VALUES (?,?,?,?,?)",
                (mail.id, mail.subject, mail.body, *people),
            )
            size += 1
            links.update((person.name, mail.sender.address) for person in mail.recipients)
    senders = Counter(name for name, _ in sorted(links) if "@" not in name)
    return Mailbox(file.name, size, owner=max(senders, key=senders.__getitem__, default=""))


def _listed(people: Sequence[Person]) -> str:
    return " ".join(f"{person.name} {person.address}" for person in people)


class MailIndex:
    """The mail that `write_index` wrote. Threads may share it: each has its own connections."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._local = threading.local()
        try:
            manifest = json.loads((folder / _MANIFEST).read_text())
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} is not a whole mail index ({error}). Delete it.") from None
        if manifest["version"] != FORMAT_VERSION:
            raise InputError(
                f"The mail index {folder} has format {manifest['version']}, but this release "
                f"reads format {FORMAT_VERSION}. Upgrade grpo-jax, or delete the folder."
            )
        self.mailboxes = {name: Mailbox(**box) for name, box in manifest["mailboxes"].items()}

    def get(self, mailbox: str, id: int) -> Mail:
        """Returns the mail with this id, or raises `ToolError`."""
        if not 1 <= id <= self._mailbox(mailbox).size:
            raise ToolError("no such mail")
        return self._select(mailbox, "SELECT record FROM mail WHERE id = ?", [id])[0]

    def search(
        self, mailbox: str, query: MailQuery, limit: int, *, any_word: bool = False
    ) -> list[Mail]:
        """Returns up to `limit` mails, most relevant first and then newest first.

        With `any_word`, one of the query's words is enough.
        """
        tables, conditions, order = "mail", ["1"], "date DESC, id DESC"
        values: list[str | int] = []
        if expression := _match_expression(query, any_word):
            tables = "terms JOIN mail ON id = terms.rowid"
            order = f"{_RELEVANCE}, {order}"
            conditions.append("terms MATCH ?")
            values.append(expression)
        if query.period:
            conditions.append("date BETWEEN ? AND ?")
            values += query.period
        sql = f"SELECT record FROM {tables} WHERE {' AND '.join(conditions)} ORDER BY {order}"
        return self._select(mailbox, f"{sql} LIMIT ?", [*values, limit])

    def _mailbox(self, name: str) -> Mailbox:
        if name not in self.mailboxes:
            raise InputError(f"There is no mailbox called {name!r}.")
        return self.mailboxes[name]

    def _select(self, mailbox: str, sql: str, values: Sequence[str | int]) -> list[Mail]:
        rows = self._connect(mailbox).execute(sql, values).fetchall()
        return [records.from_data(Mail, json.loads(record)) for (record,) in rows]

    def _connect(self, mailbox: str) -> sqlite3.Connection:
        """Returns a connection. Only a few stay open, or 150 mailboxes would use up descriptors."""
        if not hasattr(self._local, "open"):
            self._local.open = functools.lru_cache(_OPEN_MAILBOXES)(_open_read_only)
        return self._local.open(self._folder, self._mailbox(mailbox).file)


def _open_read_only(folder: Path, file: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{(folder / file).as_uri()}?mode=ro&immutable=1", uri=True)


def _match_expression(query: MailQuery, any_word: bool) -> str:
    fields = [
        ("subject body", query.words, " OR " if any_word else " AND "),
        ("subject", query.subject, " AND "),
        ("sender", query.sender, " + "),  # "+" makes a phrase, which keeps a name together.
        ("recipients", query.recipient, " + "),
    ]
    clauses = []
    for columns, text, operator in fields:
        if quoted := [f'"{word}"' for word in split_words(text)]:
            clauses.append(f"{{{columns}}} : ({operator.join(quoted)})")
    return " AND ".join(clauses)


@dataclass(frozen=True)
class MailTools:
    """The `search` and `read` tools, whose docstrings are what the model is told."""

    index: MailIndex
    max_hits: int = 3
    read_chars: int = 240
    subject_chars: int = 44
    is_lenient: bool = True  # If no mail has all the words, any of them will do.
    finds_passages: bool = False  # Whether `read` also takes words, as `read_passage` does.

    def __post_init__(self) -> None:
        if min(self.max_hits, self.read_chars) < 1:
            raise InputError("max_hits and read_chars must be at least 1.")

    def environment(self, instructions: str = _INSTRUCTIONS) -> FunctionEnvironment:
        """Returns an environment in which both tools see only the task's own mailbox."""
        tool = functools.partial(FunctionTool, replayable=True, bound=["mailbox"])
        read = tool(self.read_passage, name="read") if self.finds_passages else tool(self.read)
        return FunctionEnvironment([tool(self.search), read], instructions)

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
        query = MailQuery(words=words, sender=sender, recipient=recipient, period=period)
        hits = self.index.search(mailbox, query, self.max_hits)
        if not hits and self.is_lenient:
            hits = self.index.search(mailbox, query, self.max_hits, any_word=True)
        return "\n".join(map(self.show_hit, hits)) or "No mail found."

    def read(self, mailbox: str, id: int) -> str:
        """Open a mail."""
        return self.read_passage(mailbox, id)

    def read_passage(self, mailbox: str, id: int, words: str = "") -> str:
        """Open a mail, at the words."""
        return self.show_opened(self.index.get(mailbox, id), words)

    def show_hit(self, mail: Mail) -> str:
        """Returns a mail's line in the result of `search`."""
        sender = clip(mail.sender.name, _NAME_CHARS)
        subject = clip(mail.subject, self.subject_chars)
        return f"[{mail.id}] from: {sender}, date: {mail.date or 'none'}, subject: {subject}"

    def show_opened(self, mail: Mail, words: str = "") -> str:
        """Returns the result of `read`: the first recipient, and the text, from any `words`."""
        to = clip(mail.recipients[0].name if mail.recipients else "", _NAME_CHARS)
        if len(mail.recipients) > 1:
            to += f" and {len(mail.recipients) - 1} more"
        text = re.sub(r"[-_=*~#]{3,}", " ", mail.body)
        text = from_best_passage(text, words, self.read_chars) if words else text
        return f"[{mail.id}] to: {to}, text: {clip(text, self.read_chars)}"


def parse_result(result: str) -> list[dict[str, str]]:
    """Returns the id and labelled fields of each mail in a result of `search` or `read`."""
    matches = (_HIT.fullmatch(line) or _OPENED.fullmatch(line) for line in result.split("\n"))
    return [match.groupdict() for match in matches if match]


def parse_period(text: str) -> tuple[str, str] | None:
    """Returns the first and last day of a day, a month, a year or a range, or None.

    A range is `A..B`, and either end may be left open.
    """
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
