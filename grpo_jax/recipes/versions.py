"""A folder of a model's versions, each a run's folder, with a link to the one in use."""

from contextlib import AbstractContextManager
from pathlib import Path

from grpo_jax.recipes.locks import locked
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.types import InputError


class Versions:
    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise InputError(f"Versions need a folder that can hold a link, unlike {path}.")
        self.path = Path(Workdir(path).path)
        self._link = self.path / "current"
        if self._link.exists() and not self._link.is_symlink():
            raise InputError(f"{self._link} is not a link to a version. Use another workdir.")

    def locked(self) -> AbstractContextManager[None]:
        folder = Workdir(self.path)
        folder.create()
        return locked(folder.path)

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
