"""A versioned SQLite file that threads share, and the store's own format and place."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from grpo_jax.types import InputError

FILE_IN_FOLDER = "memory.sqlite"
_SCHEMA = (
    "CREATE TABLE state (embedder TEXT NOT NULL, erasures INTEGER NOT NULL)",
    "CREATE TABLE vectors (query TEXT PRIMARY KEY, vector BLOB NOT NULL)",
    """CREATE TABLE entries (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        partition TEXT NOT NULL,
        kind TEXT NOT NULL,
        query TEXT NOT NULL,
        reward REAL NOT NULL,
        created REAL NOT NULL,
        used REAL NOT NULL,
        uses INTEGER NOT NULL,
        payload BLOB NOT NULL -- JSON, compressed by zlib.
    )""",
    "CREATE INDEX entries_by_kind ON entries (partition, kind)",
    "CREATE INDEX entries_by_query ON entries (query, partition, kind)",
    "CREATE INDEX entries_by_age ON entries (created)",
)


class Format(NamedTuple):
    name: str
    version: int
    schema: tuple[str, ...]
    probe: str  # A query that fails on any other kind of file.


_STORE = Format("memory", 1, _SCHEMA, "SELECT erasures FROM state")


def store_file(path: str | Path) -> Path:
    """A store is named by its file, or by the folder that holds it, such as a run's."""
    path = Path(path).expanduser()
    is_file = path.is_file() or (path.suffix == ".sqlite" and not path.is_dir())
    return path if is_file else path / FILE_IN_FOLDER


def existing_store_file(path: str | Path) -> Path:
    if not (file := store_file(path)).is_file():
        raise InputError(f"There is no memory at {path}.")
    return file


def whole_characters(text: str) -> str:
    """A client may cut a surrogate pair in two. Neither SQLite nor a tokenizer takes the half."""
    return text.encode(errors="replace").decode()


class Database:
    """Every statement commits, unless it is in a `transaction`.

    `first_rows` are statements with their values, which are run if the file is new.
    """

    def __init__(self, file: Path, format: Format, *first_rows: tuple[Any, ...]) -> None:
        self.lock = threading.RLock()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(
                file, 60, isolation_level=None, check_same_thread=False
            )
            with self.transaction():
                if not self.run("SELECT 1 FROM sqlite_master"):
                    for statement in (*format.schema, f"PRAGMA user_version = {format.version}"):
                        self.run(statement)
                    for row in first_rows:
                        self.run(*row)
            ((version,),) = self.run("PRAGMA user_version")
            if version > format.version:
                raise InputError(
                    f"The {format.name} {file} has format {version}, but this version of grpo-jax"
                    f" reads up to {format.version}. Upgrade grpo-jax."
                )
            self.run(format.probe)  # Before another program's file is changed.
            self.run("PRAGMA journal_mode = WAL")
            self.run("PRAGMA synchronous = NORMAL")  # Only a power cut can lose a commit.
        except (OSError, sqlite3.DatabaseError) as error:
            raise InputError(f"Cannot open {file} as a {format.name}: {error}.") from None

    def run(self, sql: str, *values: Any) -> list[Any]:
        storable = [whole_characters(v) if isinstance(v, str) else v for v in values]
        with self.lock:
            return self._connection.execute(sql, storable).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self.lock:
            self.run("BEGIN IMMEDIATE")
            with self._connection:
                yield

    def close(self) -> None:
        with self.lock:
            self._connection.close()


def connect(file: Path, embedder: str) -> Database:
    """Opens a store's file. `embedder` is for a new one."""
    return Database(file, _STORE, ("INSERT INTO state VALUES (?, 0)", embedder))


def copy_store(source: Path, target: Path) -> None:
    """A consistent copy, even while another process writes."""
    with (
        contextlib.closing(sqlite3.connect(source)) as original,
        contextlib.closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)
