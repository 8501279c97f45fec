"""Bytes as text, a part at a time."""

import asyncio
import math
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE
from dataclasses import dataclass

from grpo_jax.toolbox import formats
from grpo_jax.tools.calls import ToolError

TEXT = "text"
_UNREADABLE = "[\ufffd marks unreadable characters. The file may need saving as UTF-8.]\n"


@dataclass(frozen=True)
class Limits:
    seconds: float = 20.0  # For a download, and again for a conversion.
    most_bytes: int = 20_000_000
    part_chars: int = 4000

    def require_fits(self, size: int) -> None:
        if size > self.most_bytes:
            raise ToolError(f"it is larger than {self.most_bytes:,} bytes")


async def read_part(data: bytes, kind: str, part: int, limits: Limits, charset: str = "") -> str:
    """`kind` is `TEXT` or one of `formats.READERS`. Parts count from 1."""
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
    """In a process of its own, since a small file can cost a parser any time and memory."""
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
