"""A file's records as pydantic models."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import pydantic

from grpo_jax.tasks.record_files import read_records
from grpo_jax.types import InputError

Row = TypeVar("Row", bound=pydantic.BaseModel)


def read_checked(file: Path, kind: type[Row]) -> Iterator[Row]:
    """A CSV or TSV file needs a column for each field that has no default."""
    is_table = file.suffix.lower() in (".csv", ".tsv")
    columns = [name for name, field in kind.model_fields.items() if field.is_required()]
    for place, record in read_records(file, columns if is_table else ()):
        try:
            yield kind.model_validate(record)
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            raise InputError(
                ": ".join([place, *map(str, first["loc"][:1]), first["msg"]])
            ) from None
