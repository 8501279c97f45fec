"""Defines a stored entry with its usage history, its id, and its row in the database."""

import hashlib
import json
import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.types import Entry, InputError

COLUMNS = "id, partition, kind, query, reward, created, used, uses, payload"

_as_json = json.JSONEncoder(sort_keys=True).encode


@dataclass(frozen=True)
class Record:
    """Holds an entry, when it was created and last used, and how often it was used."""

    entry: Entry
    created: float  # Seconds since 1970.
    used: float
    uses: int = 0


def identified(entry: Entry) -> Entry:
    """Returns the entry with an id, which is a digest of its content unless it has one."""
    if not math.isfinite(entry.reward):
        raise InputError(f"A stored reward must be finite, not {entry.reward}.")
    if entry.id:
        return entry
    parts = [entry.partition, entry.kind, entry.query, dict(entry.payload), float(entry.reward)]
    return replace(entry, id=digest(parts))


def digest(data: Any) -> str:
    """Returns a stable 24-digit hexadecimal hash of JSON data."""
    return hashlib.blake2b(_as_json(data).encode(), digest_size=12).hexdigest()


def to_row(record: Record) -> tuple[Any, ...]:
    """Returns a record's values for `COLUMNS`, with the payload compressed."""
    entry = record.entry
    payload = zlib.compress(json.dumps(dict(entry.payload)).encode(), 1)
    history = (record.created, record.used, record.uses)
    return (entry.id, entry.partition, entry.kind, entry.query, entry.reward, *history, payload)


def from_row(row: tuple[Any, ...]) -> Record:
    """Returns the record that `to_row` wrote."""
    id, partition, kind, query, reward, created, used, uses, payload = row
    entry = Entry(partition, kind, query, json.loads(zlib.decompress(payload)), reward, id)
    return Record(entry, created, used, uses)
