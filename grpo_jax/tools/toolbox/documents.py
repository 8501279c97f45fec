"""Defines the `list_files`, `read_document` and `look_at_image` tools, within given folders."""

import asyncio
import base64
import math
import os
import stat
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_jax.clients.openai_chat import OpenAIChat
from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.toolbox import formats
from grpo_jax.types import InputError, ModelError

TEXT = "text"
_UNREADABLE = "[\ufffd marks unreadable characters. The file may need saving as UTF-8.]\n"
_OTHER_ENDINGS = {"htm": "html", "xhtml": "html", "tsv": "csv", "xlsm": "xlsx"}
_IMAGES = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "gif": "gif", "webp": "webp"}


@dataclass(frozen=True)
class ReadLimits:
    """Holds the limits on reading a page or a file."""

    seconds: float = 20.0  # For a download, and again for a conversion.
    max_bytes: int = 20_000_000
    part_chars: int = 4000

    def require_fits(self, size: int) -> None:
        """Raises `ToolError` if `size` bytes are too many."""
        if size > self.max_bytes:
            raise ToolError(f"it is larger than {self.max_bytes:,} bytes")


async def read_part(
    data: bytes, kind: str, part: int, limits: ReadLimits, charset: str = ""
) -> str:
    """Returns one part of a file's text, counting from 1. `kind` is `TEXT` or a reader's name."""
    if kind != TEXT:
        text = await _convert(data, kind, charset, limits.seconds)
    elif "\0" in (text := formats.decode(data, charset)):
        raise ToolError(f"it is not text, nor {', '.join(formats.READERS)}")
    text, size = text.strip() or "It holds no text.", limits.part_chars
    parts = math.ceil(len(text) / size)
    if not 1 <= part <= parts:
        raise ToolError(f"part must be from 1 to {parts}")
    shown = text[(part - 1) * size :][:size]
    notes = f"[Part {part} of {parts}]\n" * (parts > 1) + _UNREADABLE * ("\ufffd" in shown)
    return notes + shown


async def _convert(data: bytes, kind: str, charset: str, seconds: float) -> str:
    """Returns a file's text, parsed in another process, since a parser can cost any resources."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", formats.__file__, kind, charset),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread would reserve memory.
    )
    try:
        text, _ = await asyncio.wait_for(process.communicate(data), seconds)
    except TimeoutError:
        raise ToolError(f"it could not be read within {seconds:g} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise ToolError(f"it cannot be read as {kind}: it is damaged, locked or too large")
    return text.decode(errors="replace")


class Documents:
    """Lists and reads the files in `folders`, and nothing outside them.

    Do not serve a folder that an untrusted program writes to, since it could swap a link in between
    the check and the read.
    """

    def __init__(self, folders: Sequence[str | Path], limits: ReadLimits) -> None:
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
        ending = _ending(path)
        if ending in _IMAGES:
            raise ToolError("that is an image")
        kind = ending if ending in formats.READERS else _OTHER_ENDINGS.get(ending, TEXT)
        return await read_part(await self.load(path), kind, part, self._limits)

    async def load(self, path: str) -> bytes:
        """Returns the bytes of an allowed file, or raises `ToolError`."""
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
            return opened.read(self._limits.max_bytes + 1)

    def _find(self, path: str) -> Path:
        for folder in self._folders:
            if self._allows(folder / path):
                return (folder / path).resolve()
        raise ToolError("no such file")  # Also for a file outside, so as not to reveal it.

    def _allows(self, path: Path) -> bool:
        """Returns whether `path`, with its links followed, is in a folder and is not hidden."""
        try:
            real = path.resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            return False
        within = (real.relative_to(f) for f in self._folders if real.is_relative_to(f))
        return any(not any(name.startswith(".") for name in way.parts) for way in within)


def _ending(path: str) -> str:
    return Path(path).suffix.lower().removeprefix(".")


class Vision:
    """Answers questions about the images among `documents`, with an OpenAI-compatible model."""

    def __init__(
        self, documents: Documents, model: str, base_url: str, api_key_env: str, seconds: float
    ) -> None:
        if not (model and base_url):
            raise InputError("Images need a vision model, and the http or https URL of its API.")
        self._documents = documents
        self._model = OpenAIChat(model, base_url, api_key_env, timeout=seconds)

    async def look_at_image(self, path: str, question: str = "Describe this image.") -> str:
        """Ask about an image file."""
        if (ending := _ending(path)) not in _IMAGES:
            raise ToolError(f"give a file that ends in {', '.join(_IMAGES)}")
        encoded = base64.b64encode(await self._documents.load(path)).decode()
        image = {"url": f"data:image/{_IMAGES[ending]};base64,{encoded}"}
        parts: list[Mapping[str, Any]] = [{"type": "text", "text": question}]
        parts.append({"type": "image_url", "image_url": image})
        try:
            return (await self._model.ask(parts)).content
        except (InputError, ModelError) as error:
            raise ToolError(f"the vision model failed: {error}") from None
