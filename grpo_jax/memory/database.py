"""The store's file: its format, and how it is opened."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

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


def connect(file: Path, embedder: str) -> sqlite3.Connection:
    """`embedder` is for a new file."""
    first_row = ("INSERT INTO state VALUES (?, 0)", (embedder,))
    return open_database(file, _STORE, first_row)


def open_database(
    file: Path, format: Format, *first_rows: tuple[str, tuple[object, ...]]
) -> sqlite3.Connection:
    """Every statement commits, unless it is in a `transaction`."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(file, 60, isolation_level=None, check_same_thread=False)
        with transaction(database):
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in (*format.schema, f"PRAGMA user_version = {format.version}"):
                    database.execute(statement)
                for statement, values in first_rows:
                    database.execute(statement, values)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > format.version:
            raise InputError(
                f"The {format.name} {file} has format {version}, but this version of grpo-jax"
                f" reads up to {format.version}. Upgrade grpo-jax."
            )
        database.execute(format.probe)  # Before another program's file is changed.
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")  # Only a power cut can lose a commit.
    except (OSError, sqlite3.DatabaseError) as error:
        raise InputError(f"Cannot open {file} as a {format.name}: {error}.") from None
    return database


@contextlib.contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def copy_store(source: Path, target: Path) -> None:
    """A consistent copy, even while another process writes."""
    with (
        contextlib.closing(sqlite3.connect(source)) as original,
        contextlib.closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)
