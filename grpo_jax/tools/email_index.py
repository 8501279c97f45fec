"""Full-text search over mail. A mailbox is one SQLite file, so no query can reach another."""

import contextlib
import functools
import json
import re
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_jax import records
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


@dataclass(frozen=True)
class Person:
    name: str  # The address again, where the mail gives no name.
    address: str


@dataclass(frozen=True)
class Mail:
    sender: Person
    recipients: tuple[Person, ...]
    date: str  # YYYY-MM-DD on the sender's clock, or empty.
    subject: str
    body: str
    id: int = 0  # From 1, within its mailbox.


@dataclass(frozen=True)
class Query:
    """A mail must meet every field that is set."""

    words: str = ""  # In the subject or the body.
    subject: str = ""
    sender: str = ""
    recipient: str = ""
    period: tuple[str, str] | None = None  # First and last day.


@dataclass(frozen=True)
class Mailbox:
    file: str
    size: int
    owner: str  # The name that the most senders write to.


def split_words(text: str) -> list[str]:
    """Letters and digits only, which leaves nothing that FTS5 could take for syntax."""
    return re.findall(r"[^\W_]+", text.lower())


def write_index(folder: Path, mailboxes: Iterable[tuple[str, Iterable[Mail]]]) -> None:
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
            database.execute(
                "INSERT INTO terms (rowid, subject, body, sender, recipients) VALUES (?,?,?,?,?)",
                (
                    mail.id,
                    mail.subject,
                    mail.body,
                    _listed([mail.sender]),
                    _listed(mail.recipients),
                ),
            )
            size += 1
            links.update((person.name, mail.sender.address) for person in mail.recipients)
    senders = Counter(name for name, _ in sorted(links) if "@" not in name)
    return Mailbox(file.name, size, owner=max(senders, key=senders.__getitem__, default=""))


def _listed(people: Sequence[Person]) -> str:
    return " ".join(f"{person.name} {person.address}" for person in people)


class MailIndex:
    """Reads what `write_index` wrote. Threads may share it: each has its own connections."""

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

    def get(self, mailbox: str, id: int) -> Mail | None:
        if not 1 <= id <= self._mailbox(mailbox).size:
            return None
        return self._select(mailbox, "SELECT record FROM mail WHERE id = ?", [id])[0]

    def search(
        self, mailbox: str, query: Query, limit: int, *, any_word: bool = False
    ) -> list[Mail]:
        """Most relevant first, then newest first. With `any_word`, one of the words is enough."""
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
        """Keeps a few connections open: one for each of 150 mailboxes would use up descriptors."""
        if not hasattr(self._local, "open"):
            self._local.open = functools.lru_cache(_OPEN_MAILBOXES)(_open_read_only)
        return self._local.open(self._folder, self._mailbox(mailbox).file)


def _open_read_only(folder: Path, file: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{(folder / file).as_uri()}?mode=ro&immutable=1", uri=True)


def _match_expression(query: Query, any_word: bool) -> str:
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
