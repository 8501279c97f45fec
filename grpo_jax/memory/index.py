"""Finds nearest neighbours by inner product: exactly among few vectors, by ScaNN among many.

Search stays exact wherever ScaNN is not installed. ScaNN holds the GIL while it builds, so the
build runs in a subprocess, which executes this module.

`Indexes` keeps a process's indexes in step with a store that many processes write. Entries take
their positions in turn, so they commit in order, and an index only has to read what lies past the
last position that it has seen. Deleted entries are found out by each search.
"""

import contextlib
import importlib.util
import logging
import math
import subprocess
import sys
import tempfile
import threading
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from grpo_jax.memory.database import Database
from grpo_jax.memory.state import State
from grpo_jax.text import replace_surrogates

EXACT_BELOW = 20_000
_MIN_FOR_SCANN = 256  # ScaNN's quantiser and tree need more points than centres.
_SHARD_SIZE = 250_000  # A build needs three times the memory of its vectors.
_RESCORED = 200  # ScaNN's scores are rough, so this many of its best are scored exactly.
_PAGE = 2048
_NEW_VECTORS = f"""SELECT position,
    (SELECT vector FROM vectors WHERE key(vectors.query) = key(entries.query)) FROM entries
    WHERE partition = ? AND kind = ? AND position > ? ORDER BY position LIMIT {_PAGE}"""
_ENTRIES_AT = "SELECT position, id, partition, kind FROM entries WHERE position IN ?"

_log = logging.getLogger(__name__)


class Index:
    """Holds vectors, numbered in the order in which they were added.

    ScaNN is built in the background, one shard at a time, and the last shard again after every
    `exact_below` new vectors. Vectors that it does not cover yet are searched exactly, so a vector
    can be found as soon as it is added.
    """

    def __init__(self, exact_below: int = EXACT_BELOW, shard_size: int = _SHARD_SIZE) -> None:
        has_scann = importlib.util.find_spec("scann") is not None
        self._exact_below = max(exact_below, _MIN_FOR_SCANN)
        self._next_build = self._exact_below if has_scann else math.inf
        self._vectors = np.empty((0, 0), np.float32)
        self._size = 0
        self._build: _Build | None = None
        self._shards: dict[int, Any] = {}  # By the number of the first vector.
        self._shard_size = shard_size
        self.approximated = 0  # How many of the vectors ScaNN covers.

    def add(self, vectors: Float[np.ndarray, "n d"]) -> None:
        """Appends vectors. Raises `ValueError` if one is not finite."""
        _require_finite(vectors)
        size = self._size + len(vectors)
        if size > len(self._vectors):
            grown = np.empty((2 * size, vectors.shape[1]), np.float32)  # Unused pages cost nothing.
            grown[: self._size] = self._vectors[: self._size].reshape(-1, vectors.shape[1])
            self._vectors = grown
        self._vectors[self._size : size] = vectors
        self._size = size

    def search(self, vector: Float[np.ndarray, " d"], k: int) -> list[tuple[int, float]]:
        """Returns up to k (number, similarity), nearest first; among equals, oldest first."""
        _require_finite(vector)
        if self._size == 0 or k <= 0:
            return []
        self.refresh()
        numbers = np.arange(self.approximated, self._size)
        similarities = self._vectors[self.approximated : self._size] @ vector
        for start, shard in reversed(self._shards.items()):
            found, scores = shard.search(vector, max(_RESCORED, 4 * k))
            found = start + np.sort(found[np.isfinite(scores)])  # A short result may be padded.
            numbers = np.concatenate([found, numbers])
            similarities = np.concatenate([self._vectors[found] @ vector, similarities])
        cut = max(len(numbers) - k, 0)
        best = np.flatnonzero(similarities >= np.partition(similarities, cut)[cut])
        best = best[np.argsort(-similarities[best], kind="stable")[:k]]
        return [(int(numbers[i]), float(similarities[i])) for i in best]

    def refresh(self, wait: bool = False) -> None:
        """Starts a build that is due, and adopts one that has ended. `wait` blocks until then."""
        while True:
            if self._build is None and self._size >= self._next_build:
                start = self.approximated - self.approximated % self._shard_size
                end = min(self._size, start + self._shard_size)
                self._build = _Build(start, self._vectors[start:end])
                weakref.finalize(self, self._build.cancel)  # At exit too.
            if self._build is None or not self._build.ended.wait(None if wait else 0):
                return
            build, self._build = self._build, None
            if build.scann is not None:
                self._shards[build.start], self.approximated = build.scann, build.end
            # After a failure, the next try waits as long as a rebuild would.
            self._next_build = (
                self.approximated if build.scann else self._size
            ) + self._exact_below
            build.scann = None  # The finaliser keeps `build` alive, and must not keep this too.


@dataclass
class _KindIndex:
    """Holds the vector index of one partition and kind. Searches skip its deleted entries."""

    index: Index
    positions: list[int] = field(default_factory=list)
    removed: set[int] = field(default_factory=set)  # Deleted positions that a search has found.
    read_up_to: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Indexes:
    """Holds an index for each partition and kind that has been searched. Threads may share it."""

    def __init__(self, database: Database, exact_below: int) -> None:
        self._database, self._exact_below = database, exact_below
        self._by_key: dict[tuple[str, str], _KindIndex] = {}

    def nearest(
        self, key: tuple[str, str], vector: Float[np.ndarray, " d"], k: int, state: State
    ) -> list[tuple[str, float]]:
        """Returns the ids and similarities of the `k` nearest entries of a partition and kind."""
        indexed = self._caught_up(key, state)
        hits: list[tuple[str, float]] = []
        for wanted in (k, 8 * k):
            with indexed.lock:
                nearest = indexed.index.search(vector, wanted)
                found = {indexed.positions[i]: near for i, near in nearest}
                size = len(indexed.positions)
            ids = self._ids_at(key, list(found))
            indexed.removed |= found.keys() - ids.keys()
            hits = [(ids[at], near) for at, near in found.items() if at in ids]
            if len(hits) >= min(k, size - len(indexed.removed)):
                return hits[:k]
        if indexed.removed:
            self._drop(key, indexed)
            return self.nearest(key, vector, k, state)
        return hits

    def wait(self, key: tuple[str, str], state: State) -> None:
        """Returns once ScaNN has been built for a partition and kind, if a build is due."""
        with (indexed := self._caught_up(key, state)).lock:
            indexed.index.refresh(wait=True)

    def clear(self) -> None:
        """Drops every index."""
        self._by_key = {}

    def _drop(self, key: tuple[str, str], indexed: _KindIndex) -> None:
        if self._by_key.get(key) is indexed:
            self._by_key.pop(key, None)

    def _ids_at(self, key: tuple[str, str], positions: list[int]) -> dict[int, str]:
        rows = self._database.run(_ENTRIES_AT, positions) if positions else []
        # After a backup is restored, a position may be given again, and to another tenant.
        wanted = tuple(map(replace_surrogates, key))
        return {at: id for at, id, *theirs in rows if tuple(theirs) == wanted}

    def _caught_up(self, key: tuple[str, str], state: State) -> _KindIndex:
        """Returns the index of a partition and kind, with what any process has added since."""
        if (old := self._by_key.get(key)) and len(old.removed) > len(old.positions) / 4:
            self._drop(key, old)
        indexed = self._by_key.get(key) or self._by_key.setdefault(
            key, _KindIndex(Index(self._exact_below))
        )
        # The first reading of a large index takes long, however quick the server is.
        is_far = state.position - indexed.read_up_to > _PAGE
        with indexed.lock, self._database.waiting(None) if is_far else contextlib.nullcontext():
            while indexed.read_up_to < state.position:
                rows = self._database.run(_NEW_VECTORS, *key, indexed.read_up_to)
                if rows:
                    indexed.index.add(np.stack([np.frombuffer(v, np.float32) for _, v in rows]))
                    indexed.positions += [position for position, _ in rows]
                    indexed.read_up_to = rows[-1][0]
                if len(rows) < _PAGE:
                    indexed.read_up_to = max(indexed.read_up_to, state.position)
        return indexed


class _Build:
    """Builds one shard in a subprocess, and loads it as `scann`."""

    def __init__(self, start: int, vectors: Float[np.ndarray, "n d"]) -> None:
        self.start, self.end, self.ended = start, start + len(vectors), threading.Event()
        self.scann: Any = None
        self._cancelled = threading.Event()
        threading.Thread(target=self._run, args=(vectors,), daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()
        self.ended.wait(10)  # So that its process and its files are gone.

    def _run(self, vectors: Float[np.ndarray, "n d"]) -> None:
        try:
            import scann

            with tempfile.TemporaryDirectory() as folder:
                np.save(Path(folder) / "vectors.npy", vectors)
                command = [sys.executable, "-m", __name__, folder]
                with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
                    while process.poll() is None:
                        if self._cancelled.wait(0.05):
                            process.kill()
                            return
                if process.returncode:
                    raise RuntimeError(f"its process ended with {process.returncode}")
                self.scann = scann.scann_ops_pybind.load_searcher(folder)
        except Exception as error:  # Exact search goes on meanwhile.
            _log.warning("ScaNN could not be built, so search is slower: %s", error)
        finally:
            self.ended.set()


def _require_finite(vectors: np.ndarray) -> None:
    if not np.isfinite(vectors).all():  # ScaNN would abort the process.
        raise ValueError("An embedding is not finite.")


def _build_scann(folder: Path) -> None:
    """Builds ScaNN over `folder/vectors.npy`, and saves it in the same folder."""
    import scann

    vectors = np.load(folder / "vectors.npy", mmap_mode="r")
    leaves = math.isqrt(len(vectors))
    builder = scann.scann_ops_pybind.builder(vectors, 10, "dot_product")
    builder.tree(leaves, max(16, leaves // 8), training_sample_size=min(len(vectors), 100_000))
    builder.score_ah(2, anisotropic_quantization_threshold=0.2).build().serialize(str(folder))


if __name__ == "__main__":
    _build_scann(Path(sys.argv[1]))
