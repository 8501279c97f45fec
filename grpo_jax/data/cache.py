"""Folders of prepared data, which appear whole or not at all."""

import tempfile
from collections.abc import Callable
from pathlib import Path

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
