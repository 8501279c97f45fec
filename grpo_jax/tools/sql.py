"""The `tables`, `schema` and `query` tools, over the database that a task's context names."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from grpo_jax.tools.calls import ToolError
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.tools.sql_database import Database, quoted
from grpo_jax.types import Session, Task

DONE = "done"
_INSTRUCTIONS = f"Answer with a SQLite query. Reply {DONE} when the last result is the answer."
_SCHEMA_CHARS = 600
_CELL_CHARS = 40


class SqlEnvironment:
    """The docstrings of the three tools are what the model is told."""

    def __init__(self, databases: Mapping[str, Database], max_rows: int) -> None:
        self._databases, self._max_rows = databases, max_rows
        self._tools = [
            FunctionTool(method, replayable=True, bound=["database"])
            for method in (self.tables, self.schema, self.query)
        ]

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        overview = _overview(self._databases[task.context["database"]])
        environment = FunctionEnvironment(self._tools, f"{_INSTRUCTIONS}\n{overview}".strip())
        async with environment.open(task) as session:
            yield session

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


def shows_columns(database: Database) -> bool:
    """Whether the system prompt has every column, so that `schema` need not be called."""
    return len(_columns(database)) <= _SCHEMA_CHARS


def _overview(database: Database) -> str:
    """The fullest description that is short. Tasks of one database share it, so it costs little."""
    if shows_columns(database):
        return _columns(database)
    names = _table_names(database)
    return f"Tables: {names}" if len(names) <= _SCHEMA_CHARS else ""


def _columns(database: Database) -> str:
    return "\n".join(
        f"{quoted(table)}: {', '.join(map(quoted, columns))}"
        for table, columns in database.tables.items()
    )


def _table_names(database: Database) -> str:
    return ", ".join(map(quoted, database.tables))


def _show(cell: Any) -> str:
    """On one line, so that a cell cannot pose as another row."""
    if isinstance(cell, bytes):
        return f"<{len(cell)} bytes>"
    if isinstance(cell, float):
        return f"{cell:.10g}"
    text = "NULL" if cell is None else str(cell)
    return " ".join(text[:_CELL_CHARS].split()) + ("..." if len(text) > _CELL_CHARS else "")
