"""A user's file as text, however it was saved."""

import json
import logging
import re
from pathlib import Path

from grpo_jax.types import InputError

MOST_BYTES = 500_000_000  # TFDS needs TensorFlow for a split of over 1 GB.

_log = logging.getLogger(__name__)


def read_bytes(file: Path) -> bytes:
    try:
        require_small(str(file), file.stat().st_size)
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def require_small(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{name} has {size:,} bytes, and the limit is {MOST_BYTES:,}.")


def decode(name: str, content: bytes) -> str:
    """Lines end in LF. Joined files can have a byte-order mark at the start of any line."""
    encoding = json.detect_encoding(content)  # UTF-8, 16 or 32, with a mark or without.
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        text = _decode_windows(f"{name}, line {line}", content, encoding)
    if not text.strip():
        raise InputError(f"{name} is empty.")
    return re.sub(r"\r\r?\n|\r", "\n", text).replace("\n\ufeff", "\n")


def _decode_windows(place: str, content: bytes, encoding: str) -> str:
    """Nearly any bytes pass for Windows-1252, so it is ruled out where it can be, and announced."""
    if encoding.startswith("utf-8") and b"\0" in content:
        raise InputError(f"{place}: this is not text. Save a workbook as CSV; unpack an archive.")
    text = content.decode("cp1252", "replace")
    if encoding != "utf-8" or "\ufffd" in text or not content.decode(errors="ignore").isascii():
        raise InputError(f"{place}: the encoding is mixed, cut off or unknown. Save it as UTF-8.")
    _log.warning("%s is not UTF-8, so the file is read as Windows-1252.", place)
    return text
