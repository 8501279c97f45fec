"""A local stand-in for a folder in a bucket or on a mounted drive, where SQLite cannot work."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil
from etils import epath

from grpo_jax.memory.database import copy_store, create_private

_MOUNTED = ("fuse", "nfs", "cifs", "smb", "lustre", "gpfs", "ceph")
_LOCAL_FUSE = ("fuseblk", "fuse.fuse-overlayfs")


def is_remote(path: epath.Path) -> bool:
    if "://" in str(path):
        return True
    real = Path(path).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind.startswith(_MOUNTED) and kind not in _LOCAL_FUSE


class Mirror:
    """It starts with the named files, and lasts as long as this object."""

    def __init__(self, remote: epath.Path, names: Iterable[str]) -> None:
        self._remote, self._folder = remote, tempfile.TemporaryDirectory(prefix="grpo_jax_")
        self.path = Path(self._folder.name)
        self._published: dict[Path, tuple[int, int]] = {}
        for name in names:
            if (remote / name).exists():
                _copy(remote / name, epath.Path(self.path / name))

    def publish(self) -> None:
        """Copies what has changed. Each file arrives whole, or not at all."""
        for file in filter(Path.is_file, sorted(self.path.rglob("*"))):
            target, status = self._remote / file.relative_to(self.path), file.stat()
            if file.suffix == ".sqlite":  # Its latest writes may lie in the files beside it.
                with tempfile.TemporaryDirectory() as folder:
                    copy_store(file, Path(folder) / file.name)
                    _copy(epath.Path(folder) / file.name, target)
            elif not file.suffix.startswith(".sqlite-"):
                if self._published.get(file) != (status.st_mtime_ns, status.st_size):
                    _copy(epath.Path(file), target)
                self._published[file] = (status.st_mtime_ns, status.st_size)


def _copy(source: epath.Path, target: epath.Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.parent / f"{target.name}.tmp"
    if target.suffix == ".sqlite" and "://" not in str(target):
        draft.unlink(missing_ok=True)
        create_private(Path(draft))
    with source.open("rb") as read, draft.open("wb") as written:
        shutil.copyfileobj(read, written)
    draft.replace(target)
