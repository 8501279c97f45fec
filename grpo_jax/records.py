"""The records of `types` as JSON data, and back."""

import functools
from typing import Any, TypeVar

import pydantic

Record = TypeVar("Record")


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def to_data(record: Any) -> dict[str, Any]:
    """Leaves out fields at their defaults, so a default is part of every stored format."""
    return _adapter(record.__class__).dump_python(record, mode="json", exclude_defaults=True)


def from_data(kind: type[Record], data: Any) -> Record:
    return _adapter(kind).validate_python(data)  # type: ignore[arg-type]
