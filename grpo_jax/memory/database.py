"""Opens versioned SQLite files that only their owner can read, and defines the store's schema."""

import contextlib
import logging
import os
import sqlite3
import stat
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from grpo_jax.text import replace_surrogates
from grpo_jax.types import InputError

FILE_IN_FOLDER = "memory.sqlite"
_FORGETS = """CREATE TABLE forgets (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    created REAL NOT NULL,
    notice TEXT NOT NULL -- A `Notice` as JSON.
)"""
_VERDICTS = """CREATE TABLE verdicts (
    mark TEXT PRIMARY KEY, -- A digest of a `MemoryClient`'s key, and of what the provider said.
    time REAL NOT NULL
)"""
_LEARNED = (
    """CREATE TABLE learned (
        partition TEXT NOT NULL,
        name TEXT NOT NULL,
        created REAL NOT NULL,
        data BLOB NOT NULL, -- An .npz archive of JSON and arrays.
        PRIMARY KEY (partition, name)
    )""",
    """CREATE TABLE sketches (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        scope TEXT NOT NULL,
        conversation TEXT NOT NULL,
        partition TEXT NOT NULL, -- That of the conversation's entries.
        created REAL NOT NULL,
        is_served INTEGER NOT NULL,
        entries TEXT NOT NULL, -- Their ids, as a JSON list.
        data BLOB NOT NULL, -- JSON, compressed by zlib.
        UNIQUE (conversation, scope)
    )""",
    "CREATE INDEX sketches_by_scope ON sketches (scope, is_served)",
    "CREATE INDEX sketches_by_age ON sketches (created)",
)
_FIRST_CALLER = "first_caller TEXT NOT NULL DEFAULT ''"
_SCHEMA = (
    f"CREATE TABLE state (embedder TEXT NOT NULL, erasures INTEGER NOT NULL, {_FIRST_CALLER})",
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
        payload BLOB NOT NULL, -- JSON, compressed by zlib.
        by_run INTEGER -- Whether only a training run wrote it. NULL if it is from format 1.
    )""",
    "CREATE INDEX entries_by_kind ON entries (partition, kind)",
    "CREATE INDEX entries_by_query ON entries (query, partition, kind)",
    "CREATE INDEX entries_by_age ON entries (created)",
    _FORGETS,
    _VERDICTS,
    *_LEARNED,
)
_MIGRATIONS = {
    1: (
        f"ALTER TABLE state ADD COLUMN {_FIRST_CALLER}",
        "ALTER TABLE entries ADD COLUMN by_run INTEGER",
        _FORGETS,
        _VERDICTS,
        *_LEARNED,
    )
}

_log = logging.getLogger(__name__)
# Closing any descriptor of a file drops the process's SQLite locks on it. So no thread may
# connect to a file while another is creating it.
_creating = threading.Lock()


class Format(NamedTuple):
    """Describes one kind of SQLite file: its name in errors, its schema, and its migrations."""

    name: str
    version: int
    schema: tuple[str, ...]
    probe: str  # A query that fails on any other kind of file.
    migrations: Mapping[int, tuple[str, ...]] = {}  # The statements from each version to the next.


_STORE = Format("memory", 2, _SCHEMA, "SELECT erasures FROM state", _MIGRATIONS)


def store_file(path: str | Path) -> Path:
    """Returns a store's file, given that file or the folder that holds it, such as a run's."""
    path = Path(path).expanduser()
    is_file = path.is_file() or (path.suffix == ".sqlite" and not path.is_dir())
    return path if is_file else path / FILE_IN_FOLDER


def existing_store_file(path: str | Path) -> Path:
    """Returns `store_file(path)`, or raises `InputError` if it does not exist."""
    if not (file := store_file(path)).is_file():
        raise InputError(f"There is no memory at {path}.")
    return file


def create_private(file: Path) -> None:
    """Creates an empty file that only its owner can read, whatever the umask.

    Raises `FileExistsError` if the file exists.
    """
    os.close(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    _set_mode(file, 0o600)  # A umask may also take the owner's own rights.


def _create_private_folder(folder: Path) -> None:
    """Creates the folder and its parents for their owner alone. Those that exist are left as is."""
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        with contextlib.suppress(FileExistsError):
            missing.mkdir(0o700)
            _set_mode(missing, 0o700)


def _make_private(database: Path) -> None:
    """Takes away others' access to a database and to the files that SQLite keeps beside it."""
    for suffix in ("", "-wal", "-shm", "-journal"):
        file = Path(f"{database}{suffix}")
        with contextlib.suppress(FileNotFoundError):
            _set_mode(file, stat.S_IMODE(file.stat().st_mode) & 0o700)


def _set_mode(path: Path, mode: int) -> None:
    if path.stat().st_mode & 0o777 != mode:
        try:
            path.chmod(mode)
        except FileNotFoundError:
            raise
        except OSError as error:  # It is another user's, or its file system has no modes.
            _log.warning("Cannot make %s readable by its owner alone: %s.", path, error.strerror)


class Database:
    """Opens an SQLite file, after creating or migrating it if need be. Threads may share it.

    Every statement commits, unless it is in a `transaction`. `first_rows` are statements with
    their values, which are run if the file is new.
    """

    def __init__(self, file: Path, format: Format, *first_rows: tuple[Any, ...]) -> None:
        self.lock = threading.RLock()
        try:
            real = Path(os.path.realpath(file))
            _create_private_folder(real.parent)
            with _creating, contextlib.suppress(FileExistsError):
                create_private(real)  # SQLite gives its -wal and -shm files the same mode.
            self._connection = sqlite3.connect(
                real, 60, isolation_level=None, check_same_thread=False
            )
            with self.transaction():
                if not self.run("SELECT 1 FROM sqlite_master"):
                    for statement in (*format.schema, f"PRAGMA user_version = {format.version}"):
                        self.run(statement)
                    for row in first_rows:
                        self.run(*row)
                self._migrate(file, format)
            _make_private(real)
            self.run("PRAGMA journal_mode = WAL")
            self.run("PRAGMA synchronous = NORMAL")  # Only a power cut can lose a commit.
        except (OSError, sqlite3.DatabaseError) as error:
            raise InputError(f"Cannot open {file} as a {format.name}: {error}.") from None

    def _migrate(self, file: Path, format: Format) -> None:
        ((version,),) = self.run("PRAGMA user_version")
        if version > format.version:
            raise InputError(
                f"The {format.name} {file} has format {version}, but this version of grpo-jax"
                f" reads up to {format.version}. Upgrade grpo-jax."
            )
        self.run(format.probe)  # Before another program's file is changed.
        if version < 1:
            raise InputError(f"Cannot open {file} as a {format.name}: it has no format number.")
        for old in range(version, format.version):
            for statement in (*format.migrations[old], f"PRAGMA user_version = {old + 1}"):
                self.run(statement)

    def run(self, sql: str, *values: Any) -> list[Any]:
        """Runs one statement and returns its rows. Lone surrogates in `values` become "?"."""
        storable = [replace_surrogates(v) if isinstance(v, str) else v for v in values]
        with self.lock:
            return self._connection.execute(sql, storable).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Runs the block as one write transaction, which is rolled back if the block raises."""
        with self.lock:
            self.run("BEGIN IMMEDIATE")
            with self._connection:
                yield

    def close(self) -> None:
        """Closes the connection."""
        with self.lock:
            self._connection.close()


def connect(file: Path, embedder: str) -> Database:
    """Opens a store's file. If the file is new, it records the name `embedder`."""
    return Database(file, _STORE, ("INSERT INTO state VALUES (?, 0, '')", embedder))


def copy_store(source: Path, target: Path) -> None:
    """Makes a consistent, private copy, even while another process writes."""
    with _creating, contextlib.suppress(FileExistsError):
        create_private(target)
    _make_private(target)
    with (
        contextlib.closing(sqlite3.connect(source)) as original,
        contextlib.closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)
