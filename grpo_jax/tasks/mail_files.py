"""Finds mail in a folder, an archive or one file, and streams its messages."""

import contextlib
import functools
import gzip
import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from grpo_jax.tasks.mail_containers import Found, read_messages
from grpo_jax.tasks.mail_layout import assign_mailboxes, is_hidden
from grpo_jax.types import InputError

_USUAL_NAMES = ("maildir", "maildir.tar*", "maildir.tgz", "maildir.zip", "enron_mail_*gz")
_ARCHIVE_ENDINGS = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zip")
_DAMAGE = (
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
    """The folder, archive or file of mail that `path` is, or holds."""
    source = Path(path).expanduser()
    if not path or not source.exists():
        raise InputError(
            f"There is no mail at {path!r}. Give a folder or an archive of maildirs, mbox or .eml "
            "files, or Kaggle's CSV."
        )
    if source.is_dir():
        return next((found for n in _USUAL_NAMES for found in sorted(source.glob(n))), source)
    return source


def fingerprint(source: Path) -> str:
    """Hashes a file's bytes, or the names, sizes and times of a folder's files."""
    try:
        if source.is_file():
            with source.open("rb") as archive:
                return hashlib.file_digest(archive, "sha256").hexdigest()[:16]
        digest = hashlib.sha256()
        for name in _list_folder(source):
            status = (source / name).stat()
            digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()[:16]
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error}") from None


def read_files(source: Path) -> Iterator[Found]:
    """Yields (mailbox, place, content). A file outside every mailbox has the mailbox ""."""
    title = source.resolve().name if source.is_dir() else source.name.partition(".")[0]
    try:
        with _files_in(source) as found:
            files = [file for file in found if not is_hidden(file.name)]
            mailboxes = assign_mailboxes(title or "mail", [file.name for file in files])
            for file in files:
                with file.open() as content:
                    yield from read_messages(mailboxes[file.name], file.name, content, file.size)
    except _DAMAGE as error:
        raise InputError(f"Cannot read {source}: {error}") from None


def _list_folder(folder: Path) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    names = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [f for f in folders if not is_hidden(f) or Path(parent, f, "cur").is_dir()]
        prefix = Path(parent).relative_to(folder)
        names += [(prefix / name).as_posix() for name in files]
    return sorted(name for name in names if not is_hidden(name))


@contextlib.contextmanager
def _files_in(source: Path) -> Iterator[list[_File]]:
    """Extracts nothing: Windows cannot hold CMU's names, which end in a dot."""
    if source.is_dir():
        yield [_on_disk(source, name) for name in _list_folder(source)]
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
