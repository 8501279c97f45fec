"""Keeps what reuse has learned in the store, so that every process serves from one training.

There are two tables. `learned` holds trained models, which can always be trained again, so any
forget deletes them all. `sketches` holds what look-ups learn from: one row for each conversation,
with no values in it. A forget deletes the sketches of the entries and partitions that it erases.

Both hold JSON and plain arrays. Nothing is pickled, so loading them cannot run code.
"""

import contextlib
import io
import json
import logging
import time
import zipfile
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from grpo_jax.memory.database import Database, Statement
from grpo_jax.memory.state import StateReader

_MAX_SKETCHES = 50_000  # Over all scopes. The oldest go first.
_ARRAY, _BYTES = "\0array", "\0bytes"
_TRIM_SCOPE = """DELETE FROM sketches WHERE scope = ? AND is_served = ? AND number <= (
    SELECT number FROM sketches WHERE scope = ? AND is_served = ?
    ORDER BY number DESC LIMIT 1 OFFSET ?)"""
_TRIM_ALL = "DELETE FROM sketches WHERE number <= (SELECT max(number) FROM sketches) - ?"

_log = logging.getLogger(__name__)


class LearnedModels:
    """Saves and loads trained models, by partition and name."""

    def __init__(self, database: Database, states: StateReader) -> None:
        self._database, self._run, self._states = database, database.run, states

    def training(self, partition: str, name: str) -> contextlib.AbstractContextManager[bool]:
        """Yields whether this process may train a model now. No other may until it ends or dies."""
        return self._database.try_lock(json.dumps([partition, name]))

    def save(self, partition: str, name: str, data: Any, erasures: int) -> int:
        """Saves JSON data, whose leaves may also be numeric arrays or bytes. Returns its `number`.

        `erasures` is `Store.erasures` as it was before the training data was read. If it has risen
        since, the model may rest on something forgotten, so this saves nothing and returns 0.
        """
        insert = """INSERT INTO learned SELECT ?, ?, trainings, ?, ? FROM state WHERE erasures = ?
            ON CONFLICT (partition, name) DO UPDATE
            SET number = excluded.number, created = excluded.created, data = excluded.data"""
        _, state = self._states.write(
            ("UPDATE state SET trainings = trainings + 1",),
            (insert, partition, name, time.time(), _pack(data), erasures),
        )
        return state.trainings if state.erasures == erasures else 0

    def number(self, partition: str, name: str) -> int:
        """Returns a number that changes whenever a model is saved, or 0 if there is no model."""
        sql = "SELECT coalesce(max(number), 0) FROM learned WHERE partition = ? AND name = ?"
        return self._run(sql, partition, name)[0][0]

    def load(self, partition: str, name: str) -> Any:
        """Returns what `save` was given, with lists for tuples, or None if it cannot be read."""
        sql = "SELECT data FROM learned WHERE partition = ? AND name = ?"
        if not (rows := self._run(sql, partition, name)):
            return None
        try:
            return _unpack(rows[0][0])
        except (ValueError, KeyError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error):
            _log.warning("What partition %s learned is unreadable, so it learns anew.", partition)
            return None

    def clear(self) -> None:
        """Deletes every model."""
        self._run("DELETE FROM learned")

    def expiry(self, cutoff: float) -> Statement:
        """Returns what deletes the models that are, or may rest on entries, older than `cutoff`."""
        expired = "SELECT partition FROM entries WHERE created < ?"
        sql = f"DELETE FROM learned WHERE created < ? OR partition IN ({expired})"
        return (sql, cutoff, cutoff)


class Growth(NamedTuple):
    """Counts some conversations, the model's turns in them, and those that were audited."""

    conversations: int
    turns: int
    audits: int


class Sketches:
    """Holds one sketch for each conversation, by scope: the partition that all its users share."""

    def __init__(self, database: Database) -> None:
        self._database, self._run = database, database.run

    def put(
        self,
        scope: str,
        conversation: str,
        partition: str,
        is_served: bool,
        sketch: Any,
        keep: int,
        *,
        entries: Collection[str] = (),
        replied: float = 0.0,
        turns: int = 0,
        is_audited: bool = False,
    ) -> None:
        """Adds or replaces a conversation's sketch, which is JSON data, and links its `entries`.

        A scope keeps its latest `keep` conversations in which memory served, and as many in which
        it did not, so that the former never crowd out the audits. `replied` is when the last turn
        came, so that one process's late write does not replace what another wrote of a later turn.
        """
        data = zlib.compress(json.dumps(sketch, separators=(",", ":")).encode(), 1)
        new, key = (replied, turns, is_served, is_audited, data), (conversation, scope)
        columns = "replied, turns, is_served, is_audited, data"
        update = f"""UPDATE sketches SET ({columns}) = (?, ?, ?, ?, ?)
            WHERE conversation = ? AND scope = ? AND replied <= ? RETURNING entries"""
        if not (rows := self._run(update, *new, *key, replied)):
            insert = f"""INSERT INTO sketches (conversation, scope, partition, created, entries,
                {columns}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
            _, rows, *_ = self._database.batch(
                (insert, *key, partition, time.time(), "".join(map(_line, entries)), *new),
                (update, *new, *key, replied),  # Another process may have just added it.
                *((_TRIM_SCOPE, *[scope, kind] * 2, keep) for kind in (False, True)),
                (_TRIM_ALL, _MAX_SKETCHES),
                in_turn=True,
            )
        linked = rows[0][0] if rows else ""
        self.link(conversation, [entry for entry in entries if _line(entry) not in linked])

    def link(self, conversation: str, entries: Collection[str]) -> None:
        """Notes entries of a conversation, so that forgetting one of them deletes its sketch."""
        sql = "UPDATE sketches SET entries = replace(entries, ?, '') || ? WHERE conversation = ?"
        self._database.batch(*((sql, line, line, conversation) for line in map(_line, entries)))

    def read(self, scope: str) -> list[tuple[int, Any]]:
        """Returns the number and the data of each of a scope's sketches, oldest first."""
        rows = self._run("SELECT number, data FROM sketches WHERE scope = ? ORDER BY number", scope)
        return [(number, json.loads(zlib.decompress(data))) for number, data in rows]

    def growth(self, scope: str, after: int = 0) -> Growth:
        """Counts a scope's sketches that have a number above `after`."""
        sums = ", ".join(f"CAST(coalesce(sum({c}), 0) AS INTEGER)" for c in ("turns", "is_audited"))
        sql = f"SELECT count(*), {sums} FROM sketches WHERE scope = ? AND number > ?"
        return Growth(*self._run(sql, scope, after)[0])

    def newest(self, scope: str) -> int:
        """Returns the number of a scope's newest sketch, or 0 if it has none."""
        sql = "SELECT coalesce(max(number), 0) FROM sketches WHERE scope = ?"
        return self._run(sql, scope)[0][0]

    def forget(self, entries: Collection[str], partition: str | None) -> None:
        """Deletes the sketches of these entries' conversations, and all those of a partition."""
        lines, rows = set(map(_line, entries)), self._run("SELECT number, entries FROM sketches")
        linked = [n for n, found in rows if not lines.isdisjoint(found.splitlines(keepends=True))]
        sql = "DELETE FROM sketches WHERE partition = ? OR scope = ? OR number IN ?"
        self._run(sql, partition, partition, linked)

    def expiry(self, cutoff: float) -> Statement:
        """Returns what deletes the sketches of conversations that began before `cutoff`."""
        return ("DELETE FROM sketches WHERE created < ?", cutoff)


def _line(entry: str) -> str:
    return f"{json.dumps(entry)}\n"


def _pack(data: Any) -> bytes:
    """Returns an .npz archive whose first array is the data's JSON, which refers to the others."""
    arrays: list[np.ndarray] = []

    def set_aside(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        is_bytes = isinstance(leaf, bytes)
        arrays.append(np.frombuffer(leaf, np.uint8) if is_bytes else np.asarray(leaf))
        if arrays[-1].dtype.hasobject:
            raise TypeError(f"A {type(leaf).__name__} is not JSON data, a numeric array or bytes.")
        return {_BYTES if is_bytes else _ARRAY: len(arrays)}

    text, file = json.dumps(data, default=set_aside).encode(), io.BytesIO()
    np.savez_compressed(file, np.frombuffer(text, np.uint8), *arrays)
    return file.getvalue()


def _unpack(packed: bytes) -> Any:
    with np.load(io.BytesIO(packed), allow_pickle=False) as archive:

        def put_back(item: dict[str, Any]) -> Any:
            if _BYTES in item:
                return archive[f"arr_{item[_BYTES]}"].tobytes()
            return archive[f"arr_{item[_ARRAY]}"] if _ARRAY in item else item

        return json.loads(archive["arr_0"].tobytes(), object_hook=put_back)
