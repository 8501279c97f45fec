"""Keeps what reuse has learned in the store's file, so that a restarted process serves at once.

There are two tables. `learned` holds trained models, which can always be trained again, so any
forget deletes them all. `sketches` holds what look-ups learn from: one row for each conversation,
with no values in it. A forget deletes the sketches of the entries and partitions that it erases.

Both hold JSON and plain arrays. Nothing is pickled, so loading them cannot run code.
"""

import io
import json
import logging
import time
import zipfile
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from grpo_jax.memory.database import Database

_MAX_SKETCHES = 50_000  # Over all scopes. The oldest go first.
_ARRAY, _BYTES = "\0array", "\0bytes"
_IN_LIST = "IN (SELECT value FROM json_each(?))"

_log = logging.getLogger(__name__)


class LearnedModels:
    """Saves and loads trained models, by partition and name."""

    def __init__(self, database: Database) -> None:
        self._database, self._run = database, database.run

    def save(self, partition: str, name: str, data: Any, erasures: int) -> bool:
        """Saves JSON data, whose leaves may also be numeric arrays or bytes.

        `erasures` is `Store.erasures` as it was before the training data was read. If it has risen
        since, the model may rest on something forgotten, so this saves nothing and returns False.
        """
        packed = _pack(data)
        with self._database.transaction():
            if self._run("SELECT erasures FROM state")[0][0] != erasures:
                return False
            row = (partition, name, time.time(), packed)
            self._run("INSERT OR REPLACE INTO learned VALUES (?, ?, ?, ?)", *row)
        return True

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

    def expire(self, cutoff: float) -> None:
        """Deletes the models that are older than `cutoff`, or may rest on an entry that is."""
        expired = "SELECT partition FROM entries WHERE created < ?"
        self._run(
            f"DELETE FROM learned WHERE created < ? OR partition IN ({expired})", *[cutoff] * 2
        )


class Sketches:
    """Holds one sketch for each conversation, by scope: the partition that all its users share."""

    def __init__(self, database: Database) -> None:
        self._database, self._run = database, database.run

    def put(
        self, scope: str, conversation: str, partition: str, is_served: bool, sketch: Any, keep: int
    ) -> None:
        """Adds or replaces a conversation's sketch, which is JSON data.

        A scope keeps its latest `keep` conversations in which memory served, and as many in which
        it did not, so that the former never crowd out the audits.
        """
        data = zlib.compress(json.dumps(sketch, separators=(",", ":")).encode(), 1)
        with self._database.transaction():
            update = "UPDATE sketches SET is_served = ?, data = ?"
            update += " WHERE conversation = ? AND scope = ? RETURNING 1"
            if self._run(update, is_served, data, conversation, scope):
                return
            insert = "INSERT INTO sketches VALUES (NULL, ?, ?, ?, ?, ?, '[]', ?)"
            self._run(insert, scope, conversation, partition, time.time(), is_served, data)
            old = "SELECT number FROM sketches WHERE scope = ? AND is_served = ?"
            old += " ORDER BY number DESC LIMIT -1 OFFSET ?"
            for kind in (False, True):
                self._run(f"DELETE FROM sketches WHERE number IN ({old})", scope, kind, keep)
            newest = "SELECT max(number) FROM sketches"
            self._run(f"DELETE FROM sketches WHERE number <= ({newest}) - ?", _MAX_SKETCHES)

    def link(self, conversation: str, entries: Collection[str]) -> None:
        """Notes entries of a conversation, so that forgetting one of them deletes its sketch."""
        both = "SELECT value FROM json_each(entries) UNION SELECT value FROM json_each(?)"
        sql = f"UPDATE sketches SET entries = (SELECT json_group_array(value) FROM ({both}))"
        self._run(f"{sql} WHERE conversation = ?", json.dumps(list(entries)), conversation)

    def read(self, scope: str) -> list[tuple[int, Any]]:
        """Returns the number and the data of each of a scope's sketches, oldest first."""
        rows = self._run("SELECT number, data FROM sketches WHERE scope = ? ORDER BY number", scope)
        return [(number, json.loads(zlib.decompress(data))) for number, data in rows]

    def count(self, scope: str, after: int = 0) -> int:
        """Returns how many of a scope's sketches have a number above `after`."""
        sql = "SELECT count(*) FROM sketches WHERE scope = ? AND number > ?"
        return self._run(sql, scope, after)[0][0]

    def newest(self, scope: str) -> int:
        """Returns the number of a scope's newest sketch, or 0 if it has none."""
        sql = "SELECT coalesce(max(number), 0) FROM sketches WHERE scope = ?"
        return self._run(sql, scope)[0][0]

    def forget(self, entries: Collection[str], partition: str | None) -> None:
        """Deletes the sketches of these entries' conversations, and all those of a partition."""
        linked = f"EXISTS (SELECT 1 FROM json_each(entries) WHERE value {_IN_LIST})"
        sql = f"DELETE FROM sketches WHERE ? IN (partition, scope) OR {linked}"
        self._run(sql, partition, json.dumps(list(entries)))

    def expire(self, cutoff: float) -> None:
        """Deletes the sketches of conversations that began before `cutoff`."""
        self._run("DELETE FROM sketches WHERE created < ?", cutoff)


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
