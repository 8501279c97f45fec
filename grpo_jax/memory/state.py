"""Reads the few counts by which a process learns what any other has done to a store."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from grpo_jax.memory.database import Database, Statement

_READ = """SELECT erasures, position, trainings, (SELECT coalesce(max(number), 0) FROM forgets),
    embedder FROM state"""


class State(NamedTuple):
    """Holds a store's counts at one moment. Of two states, the later one compares as greater.

    Attributes:
      erasures: rises when entries are forgotten or rewound.
      position: that of the latest entry. Every entry up to it has been committed.
      trainings: rises when a trained model is saved.
      forgets: the number of the latest forget.
      embedder: the name of the one that made the vectors.
    """

    erasures: int
    position: int
    trainings: int
    forgets: int
    embedder: str


class _View(threading.local):
    is_open = False
    is_fresh = False


class StateReader:
    """Reads a store's state, and keeps the `latest` that any thread has seen."""

    def __init__(self, database: Database) -> None:
        self._database, self._view, self._lock = database, _View(), threading.Lock()
        self.latest = State(*database.run(_READ)[0])

    @property
    def is_open(self) -> bool:
        """Returns whether this thread is in a block of `read_once`."""
        return self._view.is_open

    @property
    def is_fresh(self) -> bool:
        """Returns whether this thread is in a block of `read_once`, and has read the state."""
        return self._view.is_fresh

    def read(self) -> State:
        """Returns the present state."""
        if not self._view.is_fresh:
            before = self.latest
            self._note(before, State(*self._database.run(_READ)[0]))
        return self.latest

    def write(self, *statements: Statement) -> tuple[list[list[Any]], State]:
        """Runs statements in turn, and returns their rows with the state that they left."""
        before = self.latest
        *rows, (after,) = self._database.batch(*statements, (_READ,), in_turn=True)
        self._note(before, state := State(*after))
        return rows, state

    def invalidate(self) -> None:
        """Makes this thread's next `read` ask the database."""
        self._view.is_fresh = False

    @contextlib.contextmanager
    def read_once(self) -> Iterator[None]:
        """Lets only the first of this thread's reads in the block ask the database."""
        outer, self._view.is_open = self._view.is_open, True
        try:
            yield
        finally:
            self._view.is_open = outer
            self._view.is_fresh &= outer

    def _note(self, before: State, state: State) -> None:
        with self._lock:
            # Threads' answers may come out of order. A restored backup really is older.
            if self.latest is before or state > self.latest:
                self.latest = state
        self._view.is_fresh = self._view.is_open
