"""A folder of a model's versions, each a run's folder, with a link to the one in use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from grpo_jax.recipes.workdir import Workdir
from grpo_jax.types import InputError


class Versions:
    def __init__(self, path: str | Path) -> None:
        self.path = Workdir(path).path
        self._link = self.path / "current"
        if self._link.exists() and not self._link.is_symlink():
            raise InputError(f"{self._link} is not a link to a version. Use another workdir.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is working in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot make the workdir {self.path}: {error.strerror}.") from None
        with lock:
            yield

    @property
    def current(self) -> int | None:
        return int(self._link.readlink().name) if self._link.is_symlink() else None

    def folder(self, version: int) -> Workdir:
        return Workdir(self.path / "versions" / str(version))

    def unused(self) -> int:
        names = (folder.name for folder in self.path.glob("versions/*"))
        return max(map(int, filter(str.isdigit, names)), default=-1) + 1

    def promote(self, version: int) -> None:
        """In one rename, so a reader finds the old version or the new."""
        draft = self.path / "current.tmp"
        draft.unlink(missing_ok=True)
        draft.symlink_to(Path("versions") / str(version))
        draft.replace(self._link)

    def roll_back(self) -> int:
        if self.current is None:
            raise InputError(f"{self.path} holds no versions.")
        with self.locked():
            parent = (self.folder(self.current).read("promotion") or {}).get("parent")
            if parent is None:
                raise InputError(f"Version {self.current} is the first.")
            self.promote(parent)
        return parent
