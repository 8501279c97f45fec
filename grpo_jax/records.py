"""Converts records to and from JSON data, checks a stored format's version, and hashes files."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from grpo_jax.types import InputError

Record = TypeVar("Record")


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def to_data(record: Any) -> dict[str, Any]:
    """Returns a record as JSON data.

    Fields at their defaults are left out, so each default is part of every stored format.
    """
    return _adapter(record.__class__).dump_python(record, mode="json", exclude_defaults=True)


def from_data(kind: type[Record], data: Any) -> Record:
    """Returns the record that `to_data` wrote, or raises `ValueError`."""
    return _adapter(kind).validate_python(data)  # type: ignore[arg-type]


def parse_json(text: str, default: Any = None) -> Any:
    """Returns the data that `text` spells as JSON, or `default` if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return default


@contextlib.contextmanager
def reading(name: object, stored: Any, known_version: int) -> Iterator[dict[str, Any]]:
    """Gives a stored object, or its JSON, without its `format_version`, which must be known.

    A missing or wrong field, here or in the block, is reported as damage to `name`.
    """
    try:
        fields = {**(json.loads(stored) if isinstance(stored, str | bytes) else stored)}
        if fields.pop("format_version") <= known_version:
            yield fields
            return
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{name} is damaged, or was not written by grpo-jax.") from None
    raise InputError(f"{name} is from a newer grpo-jax. Upgrade to read it.")


def file_sha256(path: Path) -> bytes:
    """Returns the SHA-256 of a file's bytes, without holding them all in memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
