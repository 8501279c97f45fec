"""Offers the `tables`, `schema` and `query` tools over SQLite files, which are only read."""

import contextlib
import functools
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.types import Session, Task

DONE = "done"
_INSTRUCTIONS = f"Answer with a SQLite query. Reply {DONE} when the last result is the answer."
_SCHEMA_CHARS = 600
_CELL_CHARS = 40

_HEADER = b"SQLite format 3\0"
_MAX_VALUE_BYTES = 2**24
_MAX_RESULT_BYTES = 2**26
_STEPS_BETWEEN_CLOCKS = 100
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
# SQLite asks for these itself when it opens a virtual table, such as `json_each` or FTS.
_INTERNAL = ((sqlite3.SQLITE_UPDATE, "sqlite_master"), (sqlite3.SQLITE_PRAGMA, "data_version"))


@dataclass(frozen=True)
class QueryResult:
    """Holds a query's rows, and which columns it read."""

    rows: tuple[tuple[Any, ...], ...]
    is_whole: bool  # No row was left unfetched.
    reads: frozenset[tuple[str, str]]  # (table, column). The column is empty for `count(*)`.


@dataclass(frozen=True)
class SqlDatabase:
    """Runs untrusted queries on a SQLite file, under limits of time and size.

    Each query has a connection of its own, so episodes share no state and wait for no lock.
    """

    file: Path
    seconds: float

    @functools.cached_property
    def tables(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the columns of each table and view."""
        listing = """SELECT name FROM sqlite_master
            WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"""
        tables = {}
        with self._connect() as connection:
            for (table,) in connection.execute(listing).fetchall():
                # A view of a dropped table, or a virtual one of a missing module, has no columns.
                with contextlib.suppress(sqlite3.OperationalError):
                    columns = connection.execute("SELECT name FROM pragma_table_info(?)", [table])
                    tables[table] = tuple(name for (name,) in columns)
        return tables

    def foreign_keys(self, table: str) -> dict[str, str]:
        """Returns what each column refers to: `other.column`, or `other` for its primary key."""
        query = 'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)'
        with self._connect() as connection:
            keys = connection.execute(query, [table])
            return {column: ".".join(filter(None, target)) for column, *target in keys}

    def run(self, sql: str, max_rows: int) -> QueryResult:
        """Returns a query's rows, or raises `ToolError` unless it is a SELECT that ends in time."""
        reads: set[tuple[str, str]] = set()

        def authorize(action: int, subject: str | None, column: str | None, *_: Any) -> int:
            if action == sqlite3.SQLITE_READ:
                reads.add((subject or "", column or ""))
            elif action not in _READING and (action, subject) not in _INTERNAL:
                return sqlite3.SQLITE_DENY
            return sqlite3.SQLITE_OK

        with self._connect() as connection:
            connection.set_authorizer(authorize)
            cursor = connection.execute(sql)
            if cursor.description is None:
                raise ToolError("give one SELECT")
            rows: list[tuple[Any, ...]] = []
            size = 0
            for row in cursor:
                if len(rows) == max_rows or size > _MAX_RESULT_BYTES:
                    return QueryResult(tuple(rows), False, frozenset(reads))
                rows.append(row)
                size += sum(len(cell) for cell in row if isinstance(cell, str | bytes))
            return QueryResult(tuple(rows), True, frozenset(reads))

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        uri, deadline = f"{self.file.absolute().as_uri()}?mode=ro", time.monotonic() + self.seconds
        try:
            with contextlib.closing(sqlite3.connect(uri, self.seconds, uri=True)) as connection:
                connection.text_factory = lambda text: text.decode(errors="replace")
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
                connection.set_progress_handler(
                    lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CLOCKS
                )
                yield connection
        except (sqlite3.Error, ValueError) as error:  # The second is for text that it cannot take.
            causes = {
                sqlite3.SQLITE_INTERRUPT: f"no result within {self.seconds:g} s",
                sqlite3.SQLITE_AUTH: "only SELECT is allowed",
            }
            raise ToolError(causes.get(getattr(error, "sqlite_errorcode", 0), str(error))) from None


def is_database(file: Path) -> bool:
    """Returns whether a file's header is SQLite's, since such files have no fixed ending."""
    try:
        with file.open("rb") as content:
            return content.read(len(_HEADER)) == _HEADER
    except OSError:
        return False


def quoted(name: str) -> str:
    """Returns a table's or column's name as a query would spell it."""
    return name if name.isidentifier() else '"' + name.replace('"', '""') + '"'


class SqlEnvironment:
    """Offers three tools over the database that a task's context names.

    The docstrings of `tables`, `schema` and `query` are what the model is told.
    """

    def __init__(self, databases: Mapping[str, SqlDatabase], max_rows: int) -> None:
        self._databases, self._max_rows = databases, max_rows
        self._tools = [
            FunctionTool(method, replayable=True, bound=["database"])
            for method in (self.tables, self.schema, self.query)
        ]

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session whose instructions describe the task's database."""
        overview = _overview(self._databases[task.context["database"]])
        instructions = f"{_INSTRUCTIONS}\n{overview}".strip()
        yield FunctionEnvironment(self._tools, instructions).session(task.context)

    def tables(self, database: str) -> str:
        """List the tables."""
        return _table_names(self._databases[database])

    def schema(self, database: str, table: str) -> str:
        """Show a table's columns."""
        source = self._databases[database]
        name = next((t for t in source.tables if t.lower() == table.strip('"').lower()), None)
        if name is None:
            raise ToolError("no such table")
        keys = source.foreign_keys(name)
        columns = (quoted(c) + (f" -> {keys[c]}" if c in keys else "") for c in source.tables[name])
        return f"{quoted(name)}: {', '.join(columns)}"

    def query(self, database: str, sql: str) -> str:
        """Run a SELECT."""
        result = self._databases[database].run(sql, self._max_rows)
        lines = [" | ".join(map(_show, row)) for row in result.rows] or ["No rows."]
        return "\n".join(lines if result.is_whole else [*lines, "..."])


def shows_columns(database: SqlDatabase) -> bool:
    """Returns whether the system prompt lists every column, so that `schema` is not needed."""
    return len(_columns(database)) <= _SCHEMA_CHARS


def _overview(database: SqlDatabase) -> str:
    """Returns the fullest description that is short enough: all columns, the tables, or nothing."""
    if shows_columns(database):
        return _columns(database)
    names = _table_names(database)
    return f"Tables: {names}" if len(names) <= _SCHEMA_CHARS else ""


def _columns(database: SqlDatabase) -> str:
    return "\n".join(
        f"{quoted(table)}: {', '.join(map(quoted, columns))}"
        for table, columns in database.tables.items()
    )


def _table_names(database: SqlDatabase) -> str:
    return ", ".join(map(quoted, database.tables))


def _show(cell: Any) -> str:
    """Returns a cell on one line, so that it cannot pose as another row."""
    if isinstance(cell, bytes):
        return f"<{len(cell)} bytes>"
    if isinstance(cell, float):
        return f"{cell:.10g}"
    text = "NULL" if cell is None else str(cell)
    return " ".join(text[:_CELL_CHARS].split()) + ("..." if len(text) > _CELL_CHARS else "")
