"""Cached folders, which appear whole or not at all, and the fingerprints that name them."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from grpo_jax.records import file_sha256
from grpo_jax.types import InputError

# Raise it whenever a reader gives another result for the same file, so that no cache is stale.
_READERS_VERSION = 2


def built_once(cache_dir: str, name: str, build: Callable[[Path], object]) -> Path:
    """Returns the cached folder for `name`. If it is absent, `build` fills an empty one first."""
    folder = Path(cache_dir).expanduser() / f"{name}.v{_READERS_VERSION}"
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".building-", dir=folder.parent) as scratch:
                draft = Path(scratch) / name
                draft.mkdir()
                build(draft)
                draft.rename(folder)
        except OSError as error:
            if not folder.exists():  # Otherwise another process got there first.
                raise InputError(f"Cannot write the cache in {cache_dir}: {error}") from None
    return folder


def fingerprint(
    paths: Iterable[Path], list_folder: Callable[[Path], Iterable[str]] = os.listdir
) -> str:
    """Returns 16 hex digits that change whenever the data at `paths` does, to name a cache by.

    A file counts by its bytes. A folder may hold half a million files, so it counts by the name,
    size and time of each one that `list_folder` gives.
    """
    digest = hashlib.sha256()
    for path in paths:
        try:
            if path.is_dir():
                for name in sorted(list_folder(path)):
                    status = (path / name).stat()
                    digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
            else:
                digest.update(file_sha256(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error}") from None
    return digest.hexdigest()[:16]
