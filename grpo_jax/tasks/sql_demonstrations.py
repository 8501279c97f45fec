"""Episodes with a database for the warm start."""

import json
import random
import re
from collections.abc import Iterable, Mapping

from grpo_jax import seeds
from grpo_jax.tasks.scripted import play
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.testing import calling
from grpo_jax.tools.sql import DONE, shows_columns
from grpo_jax.tools.sql_database import Database, quoted
from grpo_jax.types import Environment, Message, Task, ToolCall, Trajectory

_WRONG_TABLE_SHARE = 0.25
_STRING_OR_NAME = re.compile(r"'[^']*'|\"[^\"]*\"|\w+\b(?!\s*[.(])")


async def demonstrate(
    environment: Environment,
    databases: Mapping[str, Database],
    task: Task,
    kind: DemonstrationKind,
    seed: int,
) -> Trajectory:
    rng = random.Random(seeds.derive(seed, task.id, kind))
    database, sql = databases[task.context["database"]], task.reference["shown"]
    reads = sorted(read for read in database.run(sql, 1).reads if read[0] in database.tables)
    tables = list(dict.fromkeys(table for table, _ in reads))
    if kind == "format" and rng.random() < _WRONG_TABLE_SHARE:
        tables = [rng.choice([t for t in database.tables if t not in tables] or tables)]
        sql = f"SELECT {quoted(rng.choice(database.tables[tables[0]]))} FROM {quoted(tables[0])}"
    elif kind == "format":
        sql = _with_random_column(sql, reads, database, rng)

    turns: list[Message | str] = [calling("query", sql=sql), DONE]
    if tables and not shows_columns(database):
        calls = (
            ToolCall(f"call_{i}", "schema", json.dumps({"table": table}))
            for i, table in enumerate(tables)
        )
        turns.insert(0, Message("assistant", tool_calls=tuple(calls)))
    return await play(environment, task, lambda turn, _: turns[turn])


def _with_random_column(
    sql: str, reads: Iterable[tuple[str, str]], database: Database, rng: random.Random
) -> str:
    """Replaces the first column that the query names by any column of its table."""
    table_of = {column.lower(): table for table, column in reads}
    for name in _STRING_OR_NAME.finditer(sql):
        if table := table_of.get(name[0].strip('"').lower()):
            column = quoted(rng.choice(database.tables[table]))
            return sql[: name.start()] + column + sql[name.end() :]
    return sql
