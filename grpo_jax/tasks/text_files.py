"""Reads a user's file as text."""

import json
import re
from pathlib import Path

from grpo_jax.types import InputError

MOST_BYTES = 500_000_000  # TFDS needs TensorFlow for a split of over 1 GB.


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
    """Returns the text of a UTF-8, UTF-16 or UTF-32 file, with LF at the end of each line.

    Other encodings are refused, because the bytes do not say which code page they are in.
    """
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        if error.encoding == "utf-8" and b"\0" in content:
            raise InputError(
                f"{name}, line {line}: this is not text. Save a workbook as CSV; unpack an archive."
            ) from None
        raise not_unicode(f"{name}, line {line}") from None
    if not text.strip():
        raise InputError(f"{name} is empty.")
    # Joined files can have a byte-order mark at the start of any line.
    return re.sub(r"\r\r?\n|\r", "\n", text).replace("\n\ufeff", "\n")


def not_unicode(place: str) -> InputError:
    """Returns the error for a file whose bytes at `place` are not Unicode."""
    return InputError(
        f"{place}: the text is not Unicode. The file is in another encoding, such as a Windows "
        'code page, or it is cut off. Save it as UTF-8 (in Excel, as "CSV UTF-8").'
    )
