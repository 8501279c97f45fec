"""The `describe_sql`, `query_sql` and `run_python` tools."""

from dataclasses import dataclass
from pathlib import Path

from grpo_jax.tools.calls import ToolError
from grpo_jax.tools.sandbox import Sandbox
from grpo_jax.tools.sql import SqlEnvironment
from grpo_jax.tools.sql_database import Database, is_database
from grpo_jax.types import InputError

_MOST_ROWS = 50


class Sql:
    def __init__(self, file: str | Path, seconds: float) -> None:
        if not is_database(file := Path(file).expanduser()):
            raise InputError(f"{file} is not a SQLite database.")
        self._tools = SqlEnvironment({"": Database(file, seconds)}, _MOST_ROWS)

    def describe_sql(self, table: str = "") -> str:
        """List the database's tables, or one table's columns."""
        return self._tools.schema("", table) if table else self._tools.tables("")

    def query_sql(self, sql: str) -> str:
        """Run a SQLite SELECT."""
        return self._tools.query("", sql)


@dataclass(frozen=True)
class Python:
    """Each call has a new interpreter, since the callers may be different episodes."""

    sandbox: Sandbox

    async def run_python(self, code: str) -> str:
        """Run Python, and get what it prints. Nothing is kept between calls."""
        async with self.sandbox.interpreter() as python:
            result = await python.run(code)
        if result.is_error:
            raise ToolError(result.text)
        return result.text
