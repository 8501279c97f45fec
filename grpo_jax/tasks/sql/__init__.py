"""Questions about SQLite databases, answered by a query and scored by running it.

`files` reads the data, and `tools.sql` has the tools.

A query is right if it reads a table and returns the same distinct rows as the reference. The
columns' order counts, and fractions are compared to 10 digits. One database cannot tell a right
query from one with the same result by chance, and a right query can fail by breaking ties in ORDER
BY another way.

Questions with the same text or the same query stay in one split. Spider is split by database.
GeoQuery keeps its published split, in which about 40% of the test questions reword a training
query; the measure `success_on_new_queries` leaves those out. A question is left out, with a
warning, if its database is missing, or its query fails, times out, or returns no rows or over
100,000. So scores are not comparable with published ones.
"""

import atexit
import collections
import contextlib
import functools
import json
import random
import re
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.data.records import require_records
from grpo_jax.data.splits import split_tasks, warn_left_out
from grpo_jax.tasks.sql import files
from grpo_jax.tasks.sql.files import SqlQuestion, write_sample_database
from grpo_jax.tasks.suite import DemonstrationKind, Script, Suite, data_path, scripted, split_sizes
from grpo_jax.testing import calling
from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.sql import DONE, QueryResult, SqlDatabase, SqlEnvironment, quoted, shows_columns
from grpo_jax.types import InputError, Message, Task, ToolCall, Trajectory, Verdict

MAX_ROWS = 100_000  # That are compared.

_CREDIT_FOR_RUNNING = 0.05
_CREDIT_FOR_ANY_ROW = 0.05
_CREDIT_FOR_COLUMNS = 0.2
_CREDIT_FOR_ROWS = 0.2
_COST_OF_ERROR = 0.05
_MAX_ERRORS_CHARGED = 4  # So that a clumsy success still beats every failure.
_QUOTED_OR_COMMENT = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`|\[[^]]*]|--.*|(?s:/\*.*?\*/)")

# For "format" demonstrations.
_WRONG_TABLE_SHARE = 0.25
_STRING_OR_NAME = re.compile(r"'[^']*'|\"[^\"]*\"|\w+\b(?!\s*[.(])")


class SqlReference(TypedDict):
    """The `Task.reference` of a question about a database, as plain JSON."""

    sql: str
    shown: str  # A spelling with the same result, for demonstrations.


class _Unusable(Exception):
    """A question that cannot be scored. Its arguments are the reason and the details."""


def build(config: ConfigDict) -> Suite:
    """Returns the questions at `data.path`: a user's own beside a SQLite file, GeoQuery or Spider.

    Databases are read in place, and must not change during a run.
    """
    lasting = contextlib.ExitStack()  # A sample database has to outlast this call.
    atexit.register(lasting.close)
    data = config.data
    what = "a folder with a SQLite file and its questions, or to GeoQuery or Spider"
    source = files.locate(lasting.enter_context(data_path(config, what, write_sample_database)))
    databases = {name: _open(file, data.tool_seconds) for name, file in source.databases.items()}
    questions = require_records(source.questions(), source.question_files)
    tasks, left_out = [], collections.defaultdict(list)
    for question in questions:
        try:
            tasks.append(_task(question, databases))
        except _Unusable as unusable:
            reason, detail = unusable.args
            left_out[reason].append(f"{question.id} ({detail})")
    warn_left_out(left_out)

    def ties(task: Task) -> list[Hashable]:
        database = task.context["database"]
        if source.is_spider:  # It tests on databases that training never saw.
            return [database]
        return [(database, *task.prompt.casefold().split()), _query_of(task)]

    given = {question.id: question.split for question in questions if question.split}
    splits = split_tasks(tasks, ties, given, split_sizes(config), data.seed)
    trained = set(map(_query_of, splits.train))

    def verify_by_novelty(task: Task, episode: Trajectory) -> Verdict:
        """Verifies an episode, and also measures success on queries that training never had."""
        verdict = verify(databases, task, episode)
        if _query_of(task) in trained:
            return verdict
        return replace(verdict, measures={"success_on_new_queries": verdict.success})

    environment = SqlEnvironment(databases, data.max_rows)
    return Suite(
        environment=environment,
        verify=verify_by_novelty,
        demonstrate=scripted(environment, functools.partial(_script, databases)),
        **vars(splits),
    )


def _query_of(task: Task) -> Hashable:
    return task.context["database"], *task.reference["sql"].rstrip(";").casefold().split()


def _open(file: Path, seconds: float) -> SqlDatabase:
    database = SqlDatabase(file, seconds)
    try:
        if database.tables:
            return database
    except ToolError as error:
        raise InputError(f"Cannot read the database {file}: {error}.") from None
    raise InputError(f"The database {file} has no tables.")


def _task(question: SqlQuestion, databases: Mapping[str, SqlDatabase]) -> Task:
    if not question.database and len(databases) > 1:
        raise InputError(f"{question.id}: give its 'database', one of {', '.join(databases)}.")
    name = question.database or next(iter(databases))
    if name not in databases:
        raise _Unusable("the database is missing", name)
    reference = _reference(question, databases[name])
    return Task(question.id, question.text, {"database": name}, name, reference, calls_needed=1)


def _reference(question: SqlQuestion, database: SqlDatabase) -> SqlReference:
    try:
        gold = database.run(question.sql, MAX_ROWS)
    except ToolError as error:
        raise _Unusable("the reference query fails", error) from None
    if not gold.rows:
        raise _Unusable("the answer is empty, so many a wrong query would pass", question.text)
    if not gold.is_whole:
        raise _Unusable("the answer is too large to compare", f"{len(gold.rows)} rows or more")
    for spelling in question.shorter:
        with contextlib.suppress(ToolError):
            if same_answer(database.run(spelling, MAX_ROWS), gold, question.sql):
                return {"sql": question.sql, "shown": spelling}
    return {"sql": question.sql, "shown": question.sql}


def verify(databases: Mapping[str, SqlDatabase], task: Task, trajectory: Trajectory) -> Verdict:
    """Scores the last query of an episode that ends in a reply.

    The right rows earn 1, less 0.05 for each of up to four errors on the way. Other rows earn 0.05,
    plus 0.05 for any row, and up to 0.2 each for the overlap of columns read and of rows. A query
    that fails or reads no table earns 0.
    """
    queries = [
        (call, result)
        for call, result in zip(trajectory.tool_calls, trajectory.results, strict=False)
        if call.name == "query"
    ]
    called = [call.name for call in trajectory.tool_calls]
    right_tools = called[-1:] == ["query"] and set(called[:-1]) <= {"tables", "schema"}
    failure = Verdict(False, 0.0, right_tools)
    if trajectory.status != "answered" or not queries or queries[-1][1].is_error:
        return failure

    database, sql = databases[task.context["database"]], task.reference["sql"]
    try:
        found = database.run(str(json.loads(queries[-1][0].arguments)["sql"]), MAX_ROWS)
    except ToolError:  # Its first rows came in time, and the rest did not.
        return failure
    gold = _gold_result(database, sql)
    # A query that reads no table has only guessed the answer.
    if same_answer(found, gold, sql) and (found.reads or not gold.reads):
        errors = min(sum(result.is_error for result in trajectory.results), _MAX_ERRORS_CHARGED)
        return Verdict(True, 1.0 - _COST_OF_ERROR * errors, right_tools)
    if not found.reads:
        return failure
    reward = (
        _CREDIT_FOR_RUNNING
        + _CREDIT_FOR_ANY_ROW * bool(found.rows)
        + _CREDIT_FOR_COLUMNS * _overlap(found.reads, gold.reads)
        + _CREDIT_FOR_ROWS * _overlap(set(_distinct_rows(found)), set(_distinct_rows(gold)))
    )
    return Verdict(False, round(reward, 2), right_tools)


def same_answer(found: QueryResult, gold: QueryResult, gold_sql: str) -> bool:
    """Returns whether the distinct rows are the same, in order too if the reference sorts them."""
    kind = list if _is_sorted(gold_sql) else set
    return found.is_whole and kind(_distinct_rows(found)) == kind(_distinct_rows(gold))


@functools.lru_cache(maxsize=64)
def _gold_result(database: SqlDatabase, sql: str) -> QueryResult:
    """Runs the reference query with ample time, so that a busy machine cannot make it fail."""
    return SqlDatabase(database.file, 100 * database.seconds).run(sql, MAX_ROWS)


def _distinct_rows(result: QueryResult) -> list[tuple[Any, ...]]:
    return list(dict.fromkeys(tuple(map(_rounded, row)) for row in result.rows))


def _rounded(cell: Any) -> Any:
    """Rounds a fraction to 10 digits, since sums taken in another order differ in the last ones."""
    return float(f"{cell:.10g}") if isinstance(cell, float) and not cell.is_integer() else cell


def _is_sorted(sql: str) -> bool:
    outermost, nested = _QUOTED_OR_COMMENT.sub(" ", sql), 1
    while nested:
        outermost, nested = re.subn(r"\([^()]*\)", " ", outermost)
    return bool(re.search(r"\border\s+by\b", outermost, re.IGNORECASE))


def _overlap(one: Set[Any], other: Set[Any]) -> float:
    return len(one & other) / len(one | other)


def _script(
    databases: Mapping[str, SqlDatabase], task: Task, kind: DemonstrationKind, seed: int
) -> Script:
    """Writes an episode that runs one query.

    A "correct" one runs the reference query, after looking up its tables if the prompt does not
    show their columns. A "format" one puts a random column first, and a quarter use a wrong table.
    """
    rng = random.Random(seeds.derive(seed, task.id, kind))
    database, sql = databases[task.context["database"]], task.reference["shown"]
    reads = sorted(read for read in database.run(sql, 1).reads if read[0] in database.tables)
    tables = list(dict.fromkeys(table for table, _ in reads))
    if kind == "format" and rng.random() < _WRONG_TABLE_SHARE:
        tables = [rng.choice([t for t in database.tables if t not in tables] or tables)]
        sql = f"SELECT {quoted(rng.choice(database.tables[tables[0]]))} FROM {quoted(tables[0])}"
    elif kind == "format":
        sql = _with_random_column(sql, reads, database, rng)

    if tables and not shows_columns(database):
        calls = (
            ToolCall(f"call_{i}", "schema", json.dumps({"table": table}))
            for i, table in enumerate(tables)
        )
        yield Message("assistant", tool_calls=tuple(calls))
    yield calling("query", sql=sql)
    return DONE


def _with_random_column(
    sql: str, reads: Iterable[tuple[str, str]], database: SqlDatabase, rng: random.Random
) -> str:
    """Replaces the first column that the query names by any column of its table."""
    table_of = {column.lower(): table for table, column in reads}
    for name in _STRING_OR_NAME.finditer(sql):
        if table := table_of.get(name[0].strip('"').lower()):
            column = quoted(rng.choice(database.tables[table]))
            return sql[: name.start()] + column + sql[name.end() :]
    return sql
