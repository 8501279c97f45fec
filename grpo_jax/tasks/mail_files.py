"""Finds a CMU-style maildir (`mailbox/folder/message`) and streams its files."""

import gzip
import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from grpo_jax.types import InputError

_USUAL_NAMES = ("maildir", "maildir.tar*", "maildir.tgz", "maildir.zip", "enron_mail_*gz")
_DAMAGE = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def locate(path: str) -> Path:
    """The maildir folder or archive that `path` is, or holds."""
    source = Path(path).expanduser()
    if not path or not source.exists():
        raise InputError(f"There is no mail at {path!r}. Give a maildir folder or its archive.")
    if source.is_dir():
        return next((found for n in _USUAL_NAMES for found in sorted(source.glob(n))), source)
    return source


def fingerprint(source: Path) -> str:
    """Hashes an archive's bytes, or the names, sizes and times of a folder's files."""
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


def read_files(source: Path) -> Iterator[tuple[str, str, bytes]]:
    """Yields (mailbox, file name, content). A file outside every mailbox has the mailbox ""."""
    try:
        for name, content in _read_folder(source) if source.is_dir() else _read_archive(source):
            parts = PurePosixPath(name).parts
            if any(map(_is_hidden, parts)):
                continue
            if "maildir" in parts[:-1]:
                parts = parts[parts.index("maildir") + 1 :]
            yield parts[0] if len(parts) > 1 else "", name, content
    except _DAMAGE as error:
        raise InputError(f"Cannot read {source}: {error}") from None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _list_folder(folder: Path) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    names = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        prefix = Path(parent).relative_to(folder)
        names += [(prefix / name).as_posix() for name in files if not _is_hidden(name)]
    return sorted(names)


def _read_folder(folder: Path) -> Iterator[tuple[str, bytes]]:
    names = _list_folder(folder)
    # A lone mailbox holds `folder/message`; its folders must not pass for different people.
    is_mailbox = 2 * sum(name.count("/") < 2 for name in names) > len(names)
    prefix = f"{folder.resolve().name}/" if is_mailbox else ""
    for name in names:
        yield prefix + name, (folder / name).read_bytes()


def _read_archive(file: Path) -> Iterator[tuple[str, bytes]]:
    """Extracts nothing: Windows cannot hold CMU's names, which end in a dot."""
    if tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, content.read()
            if isinstance(tar.fileobj, gzip.GzipFile):
                tar.fileobj.read()  # The checksum is checked only at the very end.
    elif zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if not entry.is_dir():
                    yield entry.filename, archive.read(entry)
    else:
        raise InputError(f"{file} is neither a maildir folder nor a tar or zip archive of one.")
