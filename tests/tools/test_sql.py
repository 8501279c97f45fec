import asyncio
import contextlib
import sqlite3

import pytest

from grpo_jax.testing import calling
from grpo_jax.tools.sql import SqlDatabase, SqlEnvironment
from grpo_jax.types import Task

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "odd name?#.db"
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.executescript("""
            PRAGMA synchronous = OFF;
            CREATE TABLE town (name PRIMARY KEY);
            CREATE TABLE "shop list" (name, town REFERENCES town (name), "sq. m");
            CREATE VIEW broken AS SELECT * FROM gone;
            INSERT INTO town VALUES ('Ashby'), ('Brook'), ('Corve');
            INSERT INTO "shop list" VALUES (CAST(x'41ff0a42' AS TEXT), NULL, x'0001');
        """)
    return file


def call(file, name, **arguments):
    async def run():
        environment = SqlEnvironment({"db": SqlDatabase(file, seconds=0.2)}, max_rows=2)
        async with environment.open(Task("t", "?", {"database": "db"})) as session:
            return await session.call(*calling(name, **arguments).tool_calls)

    return asyncio.run(run()).content


def test_the_schema_tools_take_names_as_text(file):
    assert call(file, "tables") == 'town, "shop list"'
    assert (
        call(file, "schema", table="Shop List") == '"shop list": name, town -> town.name, "sq. m"'
    )
    assert call(file, "schema", table="town'); DROP TABLE town") == "Error: no such table"


@pytest.mark.parametrize(
    ("sql", "shown"),
    [
        ("SELECT * FROM town", "Ashby\nBrook\n..."),
        ("SELECT * FROM town LIMIT 2;", "Ashby\nBrook"),
        ("SELECT * FROM town WHERE 0", "No rows."),
        ('SELECT * FROM "shop list"', "A\ufffd B | NULL | <2 bytes>"),
        ("SELECT hex(zeroblob(999))", "0" * 40 + "..."),
        ("SELECT value FROM json_each('[7]')", "7"),
        (ENDLESS.format("i"), "1\n2\n..."),
        (ENDLESS.format("max(i)"), "Error: no result within 0.2 s"),
        ("SELECT zeroblob(999999999)", "Error: string or blob too big"),
        ("SELECT size FROM town", "Error: no such column: size"),
        ("-- nothing", "Error: give one SELECT"),
    ],
)
def test_a_result_is_short_and_bounded(file, sql, shown):
    assert call(file, "query", sql=sql) == shown


def test_a_full_text_table_can_be_searched(file):
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.executescript(
            "CREATE VIRTUAL TABLE note USING fts5(body); INSERT INTO note VALUES ('red fox')"
        )
    assert call(file, "query", sql="SELECT body FROM note WHERE note MATCH 'fox'") == "red fox"


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM town",
        "SELECT 1; DROP TABLE town",
        "WITH t AS (SELECT 1) UPDATE town SET name = 'x' RETURNING name",
        "UPDATE sqlite_master SET sql = ''",
        "CREATE TEMP TABLE t (x)",
        "PRAGMA journal_mode = WAL",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/copy.db'",
    ],
)
def test_nothing_is_written(file, sql):
    before = file.read_bytes()
    assert call(file, "query", sql=sql.format(folder=file.parent)).startswith("Error: ")
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]
