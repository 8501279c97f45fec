"""Questions about SQLite databases, answered by a query and scored by running it.

`files` reads the data, `scoring` has the reward and the demonstrations, and `tools.sql` the tools.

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
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.data.records import require_records
from grpo_jax.data.splits import split_tasks, warn_left_out
from grpo_jax.tasks.sql import files
from grpo_jax.tasks.sql.files import SqlQuestion, write_sample_database
from grpo_jax.tasks.sql.scoring import MAX_ROWS, SqlReference, demonstrate, same_answer, verify
from grpo_jax.tasks.suite import Suite, data_path, split_sizes
from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.sql import SqlDatabase, SqlEnvironment
from grpo_jax.types import InputError, Task, Trajectory, Verdict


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
        is_new = _query_of(task) not in trained
        return replace(
            verdict, measures={"success_on_new_queries": verdict.success} if is_new else {}
        )

    environment = SqlEnvironment(databases, data.max_rows)
    return Suite(
        environment=environment,
        verify=verify_by_novelty,
        demonstrate=functools.partial(demonstrate, environment, databases),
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
