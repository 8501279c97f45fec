"""The `list_files` and `read_document` tools, within the operator's folders."""

import asyncio
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from grpo_jax.toolbox import formats
from grpo_jax.toolbox.conversion import TEXT, Limits, read_part
from grpo_jax.tools.calls import ToolError
from grpo_jax.types import InputError

_OTHER_ENDINGS = {"htm": "html", "xhtml": "html", "tsv": "csv", "xlsm": "xlsx"}
IMAGES = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "gif": "gif", "webp": "webp"}


class Documents:
    def __init__(self, folders: Sequence[str | Path], limits: Limits) -> None:
        self._folders = [Path(folder).expanduser().resolve() for folder in folders]
        self._limits = limits
        for given, folder in zip(folders, self._folders, strict=True):
            if not (given and folder.is_dir()):
                raise InputError(f"{str(given)!r} is not a folder.")

    async def list_files(self, folder: str = "", part: int = 1) -> str:
        """List the documents in a folder, or at the top."""
        try:
            places = [self._find(folder)] if folder else self._folders
            inside = (path for place in places for path in place.iterdir() if self._allows(path))
            names = sorted(
                " ".join(path.name.splitlines()) + "/" * path.is_dir() for path in inside
            )
        except OSError as error:
            raise ToolError(error.strerror) from None
        listing = "\n".join(names or ["No files."]).encode(errors="replace")
        return await read_part(listing, TEXT, part, self._limits)

    async def read_document(self, path: str, part: int = 1) -> str:
        """Read a text, HTML, PDF, CSV, Word, Excel or PowerPoint file."""
        ending = ending_of(path)
        if ending in IMAGES:
            raise ToolError("that is an image")
        kind = ending if ending in formats.READERS else _OTHER_ENDINGS.get(ending, TEXT)
        return await read_part(await self.load(path), kind, part, self._limits)

    async def load(self, path: str) -> bytes:
        try:
            data = await asyncio.to_thread(self._read, self._find(path))
        except OSError as error:
            raise ToolError(error.strerror) from None
        self._limits.require_fits(len(data))
        return data

    def _read(self, file: Path) -> bytes:
        if not stat.S_ISREG(file.lstat().st_mode):  # A pipe would never end.
            raise ToolError("that is not a file")
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as opened:
            return opened.read(self._limits.most_bytes + 1)

    def _find(self, path: str) -> Path:
        for folder in self._folders:
            if self._allows(folder / path):
                return (folder / path).resolve()
        raise ToolError("no such file")  # The same outside, so that nothing is told of it.

    def _allows(self, path: Path) -> bool:
        """Links are followed first. Hidden files, such as `.env`, are not documents."""
        try:
            real = path.resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            return False
        within = (real.relative_to(f) for f in self._folders if real.is_relative_to(f))
        return any(not any(name.startswith(".") for name in way.parts) for way in within)


def ending_of(path: str) -> str:
    return Path(path).suffix.lower().removeprefix(".")
