"""Whose mail each file is, from the names of all the files in a folder or archive."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

_TRAY = re.compile(
    r"(inbox|outbox|drafts|trash|cur|new|_?sent([ _](items|mail|messages))?|deleted[ _]items)"
    r"(\.(mbox|mbx|msf|sbd))?",
    re.IGNORECASE,
)
_MAIL_ENDINGS = (".eml", ".mbox", ".mbx")

_Parts = tuple[str, ...]


def is_hidden(name: str) -> bool:
    """A Maildir keeps its folders under names such as `.Sent`, which are not to be missed."""
    parts = PurePosixPath(name).parts
    if len(parts) > 2 and parts[-2] in ("cur", "new"):
        parts = (*parts[:-3], parts[-3].removeprefix("."), *parts[-2:])
    if name.lower().endswith(".eml") and not parts[-1].startswith("._"):
        parts = parts[:-1]  # It is named after its subject, which can start with a dot.
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def assign_mailboxes(source: str, names: Sequence[str]) -> dict[str, str]:
    """`source` names the whole. A file outside every mailbox's folder gets ""."""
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
    """CMU's `maildir` holds the mailboxes; a mail server's lies within one."""
    for at, part in enumerate(parts[:-1]):
        if part.lower() == "maildir":
            inside = parts[at + 1 :]
            is_servers = len(inside) == 1 or re.fullmatch(r"cur|new|tmp|\..*", inside[0])
            return parts[:at] + inside if is_servers else inside
    return parts


def _is_one_mailbox(name: str, paths: list[_Parts]) -> bool:
    """Its folders must not pass for different people."""
    for depth, is_one in enumerate([True, False]):
        if any(len(parts) > depth and _TRAY.fullmatch(parts[depth]) for parts in paths):
            return is_one
    loose = sum(len(parts) == 1 and parts[0].lower().endswith(".eml") for parts in paths)
    numbered = sum(len(parts) <= 2 and parts[-1].strip("._").isdigit() for parts in paths if parts)
    return name != "maildir" and 2 * (loose + numbered) > len(paths)


def _owner(parts: _Parts) -> str:
    """Apple Mail exports a folder `NAME.mbox`."""
    return re.sub(r"(?i)\.mbox$", "", parts[0]) if len(parts) > 1 else ""
