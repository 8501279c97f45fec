"""The messages in one file: an mbox, Kaggle's CSV, or a single message. All are streamed."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from grpo_jax.tasks import text_files
from grpo_jax.tasks.csv_records import csv_records
from grpo_jax.types import InputError

Found = tuple[str, str, bytes]  # A mailbox, a place, and what may be a message.

_TOP = 4096  # Characters that show what a file is.
# Starts a message from a file of Unicode text, whose charset labels no longer hold.
_UNICODE_MARK = codecs.BOM_UTF8 + b"\n"
_TABLE_HEADER = re.compile(r"\bfile\b[^\r\n]*\bmessage\b|\bmessage\b[^\r\n]*\bfile\b", re.I)
# Not every program escapes "From " in a body, so the rest must be a time and a year, a lone
# address, or nothing, as in some of Thunderbird's files.
_SEPARATOR = re.compile(r"From (\S*\s*$|(?=.*\d{4}).*\d:\d\d)")
_HEADER = re.compile(r"[\w-]+:")
_ESCAPED = re.compile(r">+From ")


def read_messages(mailbox: str, name: str, file: IO[bytes], size: int) -> Iterator[Found]:
    """An mbox outside every mailbox is one, of its own name."""
    path, buffered = PurePosixPath(name), io.BufferedReader(file)  # type: ignore[type-var]
    start = buffered.peek(_TOP)[:_TOP]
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
        text_files.require_small(name, size)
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
            raise text_files.not_unicode(place) from None
        yield parts[0], place, _UNICODE_MARK + content


def _mbox_messages(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Each with its first line's number. The standard library's mbox cannot read an archive."""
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
