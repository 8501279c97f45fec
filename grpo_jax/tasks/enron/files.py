"""Finds mail in a folder, a tar or zip archive, or one file, and streams its messages.

Each of these gives the mailbox `ada`:

    CMU's maildir       ada/inbox/1.
    A server's Maildir  ada/Maildir/cur/..., ada/.Sent/cur/...
    mbox                ada.mbox, ada/Inbox, ada.mbox/mbox, or ada.mbox in Gmail Takeout's zip
    .eml                ada/1.eml, ada/Projects/1.eml
    Kaggle's CSV        the columns `message` and `file`, which holds ada/inbox/1.

A folder around all the rest is ignored. A folder is one person's mailbox if it directly holds
`Inbox`, `Sent`, `cur` or the like, or mostly .eml files, or mostly folders of numbered files.
Outlook's .pst and .msg are not read, nor is an archive within an archive. Thunderbird's folders
hold deleted mail until they are compacted. A file in UTF-16 or with a byte-order mark, and Kaggle's
CSV, are Unicode whatever their messages declare.
"""

import codecs
import contextlib
import functools
import gzip
import io
import itertools
import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from grpo_jax.data.records import csv_records, not_unicode
from grpo_jax.tasks.suite import existing
from grpo_jax.types import InputError

_MAIL_FOLDER = re.compile(
    r"(inbox|outbox|drafts|trash|cur|new|_?sent([ _](items|mail|messages))?|deleted[ _]items)"
    r"(\.(mbox|mbx|msf|sbd))?",
    re.IGNORECASE,
)
_MAIL_ENDINGS = (".eml", ".mbox", ".mbx")

_Parts = tuple[str, ...]

Found = tuple[str, str, bytes]  # A mailbox, a place, and what may be a message.

_MAX_MESSAGE_BYTES = 500_000_000  # A message is read whole. An mbox or a table may be any size.
_PEEK_BYTES = 4096  # Enough to tell a file's format.
# Starts a message from a file of Unicode text, whose charset labels no longer hold.
_UNICODE_MARK = codecs.BOM_UTF8 + b"\n"
_TABLE_HEADER = re.compile(r"\bfile\b[^\r\n]*\bmessage\b|\bmessage\b[^\r\n]*\bfile\b", re.I)
# Not every program escapes "From " in a body, so the rest must be a time and a year, a lone
# address, or nothing, as in some of Thunderbird's files.
_SEPARATOR = re.compile(r"From (\S*\s*$|(?=.*\d{4}).*\d:\d\d)")
_HEADER = re.compile(r"[\w-]+:")
_ESCAPED = re.compile(r">+From ")

_USUAL_NAMES = ("maildir", "maildir.tar*", "maildir.tgz", "maildir.zip", "enron_mail_*gz")
_ARCHIVE_ENDINGS = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zip")
_READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,  # A link to a member that is not there.
    RuntimeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


class _File(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any]


def locate(path: str) -> Path:
    """Returns the mail at `path`. A folder with `maildir`, or its archive, stands for that."""
    forms = "a folder or an archive of maildirs, mbox or .eml files, or Kaggle's CSV"
    source = existing(path, "no mail", forms)
    if source.is_dir():
        return next((found for n in _USUAL_NAMES for found in sorted(source.glob(n))), source)
    return source


def read_files(source: Path) -> Iterator[Found]:
    """Yields (mailbox, place, content). A file outside every mailbox has the mailbox ""."""
    title = source.resolve().name if source.is_dir() else source.name.partition(".")[0]
    try:
        with _files_in(source) as found:
            files = [file for file in found if not _is_hidden(file.name)]
            mailboxes = _assign_mailboxes(title or "mail", [file.name for file in files])
            for file in files:
                with file.open() as content:
                    yield from read_messages(mailboxes[file.name], file.name, content, file.size)
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {source}: {error}") from None


def list_folder(folder: Path) -> list[str]:
    """Returns the relative paths of the files below `folder` that are not hidden, in order."""

    def fail(error: OSError) -> None:
        raise error

    names = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [f for f in folders if not _is_hidden(f) or Path(parent, f, "cur").is_dir()]
        prefix = Path(parent).relative_to(folder)
        names += [(prefix / name).as_posix() for name in files]
    return sorted(name for name in names if not _is_hidden(name))


@contextlib.contextmanager
def _files_in(source: Path) -> Iterator[list[_File]]:
    """Gives the files in `source`. Nothing is extracted: Windows refuses names ending in a dot."""
    if source.is_dir():
        yield [_on_disk(source, name) for name in list_folder(source)]
    elif tarfile.is_tarfile(source):
        with tarfile.open(source) as tar:
            members = [member for member in tar if member.isfile() or member.islnk()]
            if isinstance(tar.fileobj, gzip.GzipFile):
                tar.fileobj.read()  # The checksum is checked only at the very end.
            yield [_File(m.name, m.size, functools.partial(tar.extractfile, m)) for m in members]
    elif zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            yield [
                _File(e.filename, e.file_size, functools.partial(archive.open, e)) for e in entries
            ]
    elif source.suffix.lower() in _ARCHIVE_ENDINGS:
        raise InputError(f"{source} is neither a whole tar archive nor a whole zip archive.")
    else:
        yield [_on_disk(source.parent, source.name)]


def _on_disk(folder: Path, name: str) -> _File:
    return _File(name, (folder / name).stat().st_size, lambda: (folder / name).open("rb"))


def _is_hidden(name: str) -> bool:
    """Returns whether a file is hidden. A Maildir's folders, such as `.Sent`, are not."""
    parts = PurePosixPath(name).parts
    if len(parts) > 2 and parts[-2] in ("cur", "new"):
        parts = (*parts[:-3], parts[-3].removeprefix("."), *parts[-2:])
    if name.lower().endswith(".eml") and not parts[-1].startswith("._"):
        parts = parts[:-1]  # It is named after its subject, which can start with a dot.
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def _assign_mailboxes(source: str, names: Sequence[str]) -> dict[str, str]:
    """Returns the mailbox of each file, or "" for a file outside every mailbox's folder.

    `source` is the name of the folder or archive, which is used if it is one mailbox itself.
    """
    paths = {name: _without_maildir(PurePosixPath(name).parts) for name in names}
    if any("maildir" in name.split("/") for name in names):
        source = "maildir"
    while not _is_one_mailbox(source, list(paths.values())):
        folders = {parts[0] for parts in paths.values() if len(parts) > 1}
        files = (parts[0].lower() for parts in paths.values() if len(parts) == 1)
        if len(folders) != 1 or any(file.endswith(_MAIL_ENDINGS) for file in files):
            return {name: _owner(parts) for name, parts in paths.items()}
        (source,) = folders  # It wraps the rest, as in most archives.
        paths = {name: parts[1:] for name, parts in paths.items()}
    return {name: source if parts else "" for name, parts in paths.items()}


def _without_maildir(parts: _Parts) -> _Parts:
    """Drops a path's `maildir`: CMU's holds the mailboxes, and a mail server's lies within one."""
    for at, part in enumerate(parts[:-1]):
        if part.lower() == "maildir":
            inside = parts[at + 1 :]
            is_servers = len(inside) == 1 or re.fullmatch(r"cur|new|tmp|\..*", inside[0])
            return parts[:at] + inside if is_servers else inside
    return parts


def _is_one_mailbox(name: str, paths: list[_Parts]) -> bool:
    """Returns whether the folders in `paths` are one person's, and not different people."""
    for depth, is_one in enumerate([True, False]):
        if any(len(parts) > depth and _MAIL_FOLDER.fullmatch(parts[depth]) for parts in paths):
            return is_one
    loose = sum(len(parts) == 1 and parts[0].lower().endswith(".eml") for parts in paths)
    numbered = sum(len(parts) <= 2 and parts[-1].strip("._").isdigit() for parts in paths if parts)
    return name != "maildir" and 2 * (loose + numbered) > len(paths)


def _owner(parts: _Parts) -> str:
    """Returns the mailbox that a path's first folder names. Apple Mail calls it `NAME.mbox`."""
    return re.sub(r"(?i)\.mbox$", "", parts[0]) if len(parts) > 1 else ""


def read_messages(mailbox: str, name: str, file: IO[bytes], size: int) -> Iterator[Found]:
    """Yields the messages in an mbox, Kaggle's CSV or a file of one message.

    An mbox outside every mailbox is a mailbox of its own name.
    """
    path, buffered = PurePosixPath(name), io.BufferedReader(file)  # type: ignore[type-var]
    start = buffered.peek(_PEEK_BYTES)[:_PEEK_BYTES]
    encoding = json.detect_encoding(start)
    top = start.decode(encoding, "replace").lstrip()
    # Each message has its own character set, so bytes that are not UTF-8 are passed on.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    text = io.TextIOWrapper(buffered, encoding, errors, newline="")
    mark = b"" if encoding == "utf-8" else _UNICODE_MARK
    ending = path.suffix.lower()
    if ending in (".csv", ".tsv") and _TABLE_HEADER.search(top):
        yield from _table_messages(name, text)
    elif ending in (".mbox", ".mbx") or (top.startswith("From ") and ending != ".eml"):
        for line, message in _mbox_messages(text):
            yield mailbox or path.stem, f"{name}, line {line}", mark + _to_bytes(message)
    else:
        if size > _MAX_MESSAGE_BYTES:
            raise InputError(f"{name} has {size:,} bytes, too many for one message. Move it away.")
        yield mailbox, name, mark + _to_bytes(text.read())


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _table_messages(name: str, lines: Iterator[str]) -> Iterator[Found]:
    for place, row in csv_records(name, lines, ("file", "message"), {}):
        parts = [part for part in re.split(r"[/\\]", row["file"]) if part not in ("", ".")]
        parts = parts[parts.index("maildir") + 1 :] if "maildir" in parts else parts
        if len(parts) < 2:
            raise InputError(f"{place}: file is {row['file'][:60]!r}, not mailbox/folder/message.")
        try:
            content = row["message"].encode()
        except UnicodeEncodeError:
            raise not_unicode(place) from None
        yield parts[0], place, _UNICODE_MARK + content


def _mbox_messages(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Yields each message with its line number. `mailbox.mbox` cannot read from an archive."""
    start, message = 0, list[str]()
    pairs = itertools.pairwise(itertools.chain(lines, [""]))
    for number, (line, following) in enumerate(pairs, start=1):
        if not start and (not line.strip() or line.startswith("From ")):
            start = number if line.strip() else 0
        elif _SEPARATOR.match(line) and _HEADER.match(following):
            yield start, "".join(message)
            start, message = number, []
        else:
            start = start or number  # The first separator may be missing.
            message.append(line[1:] if _ESCAPED.match(line) else line)
    if start:
        yield start, "".join(message)
