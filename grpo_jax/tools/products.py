"""The `search` tool of a shop: SQL over the products of the category in a task's context."""

import contextlib
from collections.abc import AsyncIterator, Mapping

from grpo_jax.text import clip
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.tools.sql_database import Database, quoted
from grpo_jax.types import Session, Task

TABLE, KEY, NOTHING = "products", "asin", "none"
_KEY_CHARS = 40


class ProductEnvironment:
    """The docstring of `search` is what the model is told. It may leave the opening out."""

    def __init__(self, databases: Mapping[str, Database], max_rows: int) -> None:
        self._databases, self._max_rows = databases, max_rows
        self._tools = [FunctionTool(self.search, replayable=True, bound=["topic"])]

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        columns = self._databases[task.context["topic"]].tables[TABLE]
        instructions = f"Answer briefly.\n{TABLE}: {', '.join(map(quoted, columns))}"
        async with FunctionEnvironment(self._tools, instructions).open(task) as session:
            yield session

    def search(self, topic: str, clauses: str) -> str:
        """SELECT asin FROM products ..."""
        is_whole = clauses.lstrip().upper().startswith("SELECT")
        query = clauses if is_whole else f"SELECT {KEY} FROM {TABLE} {clauses}"
        rows = self._databases[topic].run(query, self._max_rows).rows
        return "\n".join(clip(str(key), _KEY_CHARS) for key, *_ in rows) or NOTHING
