import contextlib
import json
import re
import shutil
import sqlite3
from dataclasses import replace

import pytest

from grpo_jax.runs.config import load_config
from grpo_jax.tasks.sql.files import write_sample_database
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import calling
from grpo_jax.types import InputError
from tests.tasks.episodes import act, demonstrated, every_task, results, suite_at

TOWN_OF = "SELECT town FROM shop WHERE name = 'Red Fox'"
SORTED = "SELECT name FROM town ORDER BY name"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    write_sample_database(tmp_path / "data", seed=0)
    return tmp_path / "data"


@pytest.fixture
def build():
    return lambda path: suite_at("sql", path)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    changes = {"system.cache_dir": tmp_path_factory.mktemp("cache"), "data.num_train": 99}
    return build_suite(load_config("sql:smoke", changes))


def asking(suite, sql):
    return replace(suite.train[0], reference={"sql": sql, "shown": sql})


def test_correct_demonstrations_succeed_and_format_ones_sometimes(suite):
    for _, verdict in demonstrated(suite, every_task(suite), "correct"):
        assert verdict.success and verdict.right_tools and verdict.reward == 1
    shown = demonstrated(suite, suite.train, "format")
    assert 0.1 < sum(verdict.success for _, verdict in shown) / len(shown) < 0.6


@pytest.mark.parametrize(
    ("gold", "sql", "success"),
    [
        (TOWN_OF, "select s.town from shop s where s.name like 'red f%'", True),
        (TOWN_OF, "SELECT 'Ashby'", False),
        (TOWN_OF, "SELECT town FROM shop", False),
        (TOWN_OF, "SELECT town, name FROM shop WHERE name = 'Red Fox'", False),
        ("SELECT town FROM shop", f"{SORTED} DESC", True),
        (SORTED, f"{SORTED} DESC", False),
        (f"SELECT * FROM ({SORTED}) WHERE name != 'order by'", f"{SORTED} DESC", True),
        ("SELECT count(*) * 0.1 * 3 / 20 FROM shop", "SELECT 0.1 + 0.2 FROM shop", True),
        ("SELECT count(*) FROM shop", "SELECT total(1) FROM shop", True),
    ],
)
def test_a_query_is_scored_by_its_rows(suite, gold, sql, success):
    _, verdict = act(suite, asking(suite, gold), calling("query", sql=sql), "done")
    assert verdict.success == success


def test_reward_rises_with_nearness_and_only_the_last_query_counts(suite):
    def reward(*queries):
        turns = [calling("query", sql=sql) for sql in queries]
        return act(suite, asking(suite, TOWN_OF), *turns, "done")[1].reward

    assert reward() == reward(TOWN_OF, "SELEC") == 0
    ladder = [
        reward("SELECT county FROM town WHERE 0"),
        reward("SELECT county FROM town"),
        reward(TOWN_OF, TOWN_OF.replace("town", "staff")),
        reward("SELECT town FROM shop WHERE name LIKE 'Red%'"),
        reward("SELEC", TOWN_OF),
        reward(TOWN_OF),
    ]
    assert ladder == sorted(set(ladder)) and ladder[0] > 0 and ladder[3] <= 0.5
    assert act(suite, asking(suite, TOWN_OF), calling("query", sql=TOWN_OF))[1].reward == 0


def test_any_part_of_the_data_names_it_and_the_cache_follows_changes(build, folder):
    tasks = every_task(build(folder))
    assert len(tasks) == 70
    assert every_task(build(folder / "shops.sqlite")) == tasks
    assert every_task(build(folder / "shops.jsonl")) == tasks
    (folder / "more.csv").write_text(f"Question;SQL;Split\nAll towns?;{SORTED};train\n")
    assert "All towns?" in [task.prompt for task in build(folder).train]


def test_questions_that_cannot_be_scored_are_counted_every_time(build, folder, caplog):
    (folder / "more.csv").write_text(
        "question,sql,database\na,SELEC,\nb,SELECT 1 WHERE 0,\nc,SELECT 1,other\n"
    )
    assert len(every_task(build(folder))) == len(every_task(build(folder))) == 70
    for line, reason in enumerate(["query fails", "answer is empty", "database is missing"], 2):
        assert len(re.findall(f"more.csv, line {line} .*{reason}", caplog.text)) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("more.jsonl", '\n{"question": "a"}', "more.jsonl, line 2: there is no text under 'sql'"),
        ("more.csv", "question,sql,split\na,b,later", "line 2: the split is 'later'"),
        ("more.json", '[{"sentences": 3}]', "item 1: not a family in GeoQuery's format"),
        ("shops.sqlite", "text", "holds no SQLite file"),
        ("shops.sqlite", "SQLite format 3\0" + "x" * 200, "Cannot read the database"),
    ],
)
def test_bad_input_is_named(build, folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        build(folder)


def test_a_file_called_test_is_the_test(build, folder):
    (folder / "Test.csv").write_text(f"question,sql\nWhere?,{TOWN_OF}\nWhich towns?,{SORTED}\n")
    assert {task.prompt for task in build(folder).test} == {"Where?", "Which towns?"}


def test_geoquerys_format_keeps_its_splits_and_is_shown_without_aliases(build, folder):
    sql = 'SELECT SHOPalias0.TOWN FROM SHOP AS SHOPalias0 WHERE SHOPalias0.NAME != "shop0" ;'
    names = {"train": ["O'Hare"], "dev": ["a", "b"], "test": ["c", "d"]}
    sentences = [
        {"text": "not shop0", "variables": {"shop0": name}, "question-split": split}
        for split in names
        for name in names[split]
    ]
    family = {"sql": [sql], "variables": [{"name": "shop0", "example": ""}], "sentences": sentences}
    (folder / "shops.jsonl").write_text(json.dumps([family]))
    (task,) = build(folder).train
    assert task.prompt == "not O'Hare"
    assert task.reference["shown"] == "SELECT town FROM shop WHERE name != 'O''Hare'"


def test_spiders_layout_is_split_by_database_and_long_schemas_are_looked_up(build, folder):
    with contextlib.closing(sqlite3.connect(folder / "shops.sqlite")) as database:
        database.execute(f"CREATE TABLE wide ({', '.join(f'column_{i}' for i in range(99))})")
    questions = []
    for name in "abcd":
        (folder / "database" / name).mkdir(parents=True)
        shutil.copy(folder / "shops.sqlite", folder / "database" / name / f"{name}.sqlite")
        questions += [{"db_id": name, "question": q, "query": SORTED, "sql": {}} for q in "xy"]
    (folder / "tables.json").write_text("[]")
    (folder / "dev.json").write_text(json.dumps(questions))
    suite = build(folder)
    parts = (suite.train, suite.validation, suite.test)
    assert [len({task.family for task in part}) for part in parts] == [2, 1, 1]
    ((episode, verdict),) = demonstrated(suite, suite.test[:1], "correct")
    assert verdict.success and results(episode)[0] == "town: name, county"
    assert "column_1" not in episode.messages[0].content

    (folder / "train_spider.json").write_text(json.dumps(questions[2:]))
    (folder / "dev.json").write_text(json.dumps(questions[:2]))
    assert {task.family for task in build(folder).test} == {"a"}


@pytest.mark.parametrize(("name", "usable"), [("geoquery", 877 - 33), ("spider", 1034 - 62 - 49)])
def test_public_data(build, public_data, name, usable):
    suite = build(public_data / name)
    assert len(every_task(suite)) == usable and len(suite.test) >= 200
    assert all(verdict.success for _, verdict in demonstrated(suite, suite.test[:60], "correct"))
