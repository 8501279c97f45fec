"""OpenPipe's ART-E questions, tied to the mail that their Message-IDs name."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, TypedDict

import pydantic

from grpo_jax.tasks import mail_files
from grpo_jax.tasks.checked_records import read_checked
from grpo_jax.tasks.enron import load_index
from grpo_jax.tasks.mail_parsing import identity_of, parse_mail
from grpo_jax.tools.email_index import Mail, MailIndex, Query
from grpo_jax.types import InputError, Task

_FILE = "art_e_questions.jsonl"
_MAIL_BESIDE = ("maildir", "*.tar*", "*.tgz", "*.zip", "*.mbox", "emails.csv")
_ENDINGS = (".json", ".jsonl", ".csv", ".tsv")
MESSAGE_ID = re.compile(rb"^Message-ID:\s*<?([^\s>]+)", re.I | re.M)
_log = logging.getLogger(__name__)

_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class Reference(TypedDict):
    answer: str
    sources: list[str]


class _Row(pydantic.BaseModel, coerce_numbers_to_str=True):
    question: _Text
    answer: _Text
    message_ids: list[_Text] = pydantic.Field(min_length=1)

    @pydantic.field_validator("message_ids", mode="before")
    @classmethod
    def _split_cell(cls, ids: object) -> object:
        """A table's cell holds one id, several, or a list as Python or JSON prints it."""
        if isinstance(ids, str):
            return re.findall(r"<[^\s>]+>", ids) or re.findall(r"[^\s,;'\"\[\]]+", ids)
        return ids

    @property
    def keys(self) -> list[bytes]:
        return [id.strip("<>").encode(errors="replace") for id in self.message_ids]


def load_questions(path: str, cache_dir: str) -> tuple[MailIndex, list[Task]]:
    """`path` is the questions' file or its folder. The mail lies beside that file."""
    file = Path(path).expanduser()
    file = file / _FILE if file.is_dir() else file
    if not (path and file.is_file() and file.suffix.lower() in _ENDINGS):
        raise InputError(
            f"There are no ART-E questions at {path!r}. Give a folder that holds {_FILE} and "
            "the mail, or a file of questions with the mail beside it."
        )
    rows = list(read_checked(file, _Row))
    source, mails = _find_mail(file, {key for row in rows for key in row.keys})
    index = load_index(str(source), cache_dir)
    tasks, missing = [], []
    for number, row in enumerate(rows, start=1):
        if found := [mails[key] for key in row.keys if key in mails]:
            mailbox = found[0][0]
            ids = {_id_of(index, mailbox, mail) for box, mail in found if box == mailbox}
            reference = Reference(answer=row.answer, sources=sorted(map(str, ids)))
            task = Task(f"art_e/{number}", row.question, {"mailbox": mailbox}, "art_e", reference)
            tasks.append(task)
        else:
            missing.append(row.question)
    if missing:
        message = "Left out %d of %d questions, such as %r: %s lacks their mail."
        _log.warning(message, len(missing), len(rows), missing[0], source)
    return index, tasks


def warn_unless_beside(file: Path, mail: str) -> None:
    places = {Path(mail).expanduser().resolve(), mail_files.locate(mail).resolve()}
    if places.isdisjoint(map(Path.resolve, _mail_beside(file))):
        message = "To use %s, keep the mail beside it under one of these names: %s."
        _log.warning(message, file, ", ".join(_MAIL_BESIDE))


def _mail_beside(file: Path) -> list[Path]:
    return sorted({found for name in _MAIL_BESIDE for found in file.parent.glob(name)})


def _find_mail(file: Path, keys: Collection[bytes]) -> tuple[Path, dict[bytes, tuple[str, Mail]]]:
    """The first maildir or archive that holds any of the mail, and that mail with its mailbox."""
    for source in _mail_beside(file):
        mails = {}
        for mailbox, _, content in mail_files.read_files(source):
            header = MESSAGE_ID.search(content)
            if mailbox and header and header[1] in keys and (mail := parse_mail(content)):
                mails[header[1]] = mailbox, mail
        if mails:
            return source, mails
    raise InputError(f"No maildir or archive beside {file} holds any of the mail that it names.")


def _id_of(index: MailIndex, mailbox: str, mail: Mail) -> int:
    """The index merges copies, and so keeps no Message-ID."""
    that_day = Query(period=(mail.date, mail.date))
    mails = index.search(mailbox, that_day, index.mailboxes[mailbox].size)
    return next(other.id for other in mails if identity_of(other) == identity_of(mail))
