"""Exports and imports a store as JSON Lines, with one record on each line and no vectors."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TextIO

import pydantic

from grpo_jax.memory.records import Record, identified
from grpo_jax.memory.sqlite import create_private
from grpo_jax.memory.store import Store
from grpo_jax.types import Entry, InputError, os_errors_as


class _Line(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    format_version: Literal[1, 2] = 2  # Format 2 only adds optional keys to the payload.
    id: str = ""
    partition: str
    kind: str
    query: str
    reward: float
    created: float | None = None
    used: float | None = None
    uses: int = pydantic.Field(0, ge=0, lt=2**63)
    payload: dict[str, Any]


def describe(record: Record) -> dict[str, Any]:
    """Returns a record as the JSON object of its line."""
    history = {"created": record.created, "used": record.used, "uses": record.uses}
    return _Line.model_validate(vars(record.entry) | history).model_dump()


def export_records(store: Store, path: Path, partition: str | None = None) -> int:
    """Writes a new file that only its owner can read, and returns the number of records."""
    count = 0
    with new_private_file(path) as file:
        for record in store.records(partition):
            print(json.dumps(describe(record)), file=file)
            count += 1
    return count


@contextlib.contextmanager
def new_private_file(path: Path) -> Iterator[TextIO]:
    """Opens a new file for its owner alone. If the block fails, no half of a file is left."""
    with os_errors_as(f"Cannot write {path}"):
        create_private(path)
        try:
            with path.open("w", encoding="utf-8") as file:
                yield file
        except BaseException:
            path.unlink()
            raise


def import_records(
    store: Store,
    path: Path,
    check: Callable[[Entry], None],
    first: Callable[[], None] = lambda: None,
) -> tuple[int, int]:
    """Imports a file, and returns how many records it had and how many of those were new.

    Nothing is added unless every line is valid. `check` raises `ValueError` for an entry whose
    payload does not suit its kind. `first` is called once the file is known to be valid.
    """
    count, before = sum(1 for _ in _read(path, check)), sum(store.counts().values())
    first()
    store.add_records(_read(path, check))
    return count, sum(store.counts().values()) - before


def _read(path: Path, check: Callable[[Entry], None]) -> Iterator[Record]:
    number, now = 0, time.time()
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding) as file:
            for number, text in enumerate(file, 1):  # noqa: B007 (the handlers name the line)
                if text.strip():
                    line = _Line.model_validate(json.loads(text))
                    fields = (line.partition, line.kind, line.query, line.payload, line.reward)
                    entry = identified(Entry(*fields, line.id))
                    check(entry)
                    created = now if line.created is None else line.created
                    yield Record(entry, created, line.used or created, line.uses)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from None
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{path}, line {number}: {cause}.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg}. Each line must be one JSON object"
        raise InputError(f"{path}, line {number}, column {error.pos + 1}: {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {number}: {error}.") from None
