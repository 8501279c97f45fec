import asyncio
import re
import zipfile
from dataclasses import replace

import pytest

from grpo_jax.runs.config import load_config
from grpo_jax.tasks.incidents import log
from grpo_jax.tasks.incidents.desk import IncidentEnvironment
from grpo_jax.tasks.incidents.requests import WORDINGS
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import calling
from grpo_jax.types import InputError, Task
from tests.tasks.episodes import act, demonstrated, every_task, results

HEADER = ",".join(log.COLUMNS)
LOG = f"""{HEADER}
A1,13/3/2016 09:00,Active,2 - High,Storage,Ada,Cy,Mail
A1,2/3/2016 09:00,New,2 - High,Network,?,Cy,Mail
A1,14/3/2016 09:00,Active,2 - High,storage,Ada,Cy,Mail
A2,1/3/2016 09:00,New,4 - Low,Network,?,Di,Mail
A2,3/3/2016 09:00,Closed,4 - Low,Network,Ben,Di,Mail
A1,2016-04-01T09:00,Closed,2 - High,Storage,Ada,Cy,Mail
"""


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    sizes = {"data.num_train": 108, "data.num_validation": 18, "data.num_test": 36}
    fields = sizes | {"system.cache_dir": tmp_path_factory.mktemp("cache")}
    return lambda changes={}: build_suite(load_config("incidents:smoke", fields | changes))


@pytest.fixture(scope="module")
def suite(build):
    return build()


def snapshot_of(path):
    return log.load_snapshot(path)


@pytest.fixture
def environment(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        archive.writestr("log.csv", LOG)
    return IncidentEnvironment(snapshot_of(str(tmp_path)), max_rows=1)


async def ask(session, name, **arguments):
    return (await session.call(*calling(name, **arguments).tool_calls)).content


def of_family(suite, family):
    task = next(task for task in suite.train if task.family == family)
    return task, [calling(name, **arguments) for name, arguments in task.reference["calls"]]


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        (
            "get",
            {"id": "a1"},
            "state: Active, priority: High, group: Storage, assignee: Ada, caller: Cy, "
            "category: Mail",
        ),
        ("history", {"id": "A1", "field": "assignee"}, "2016-03-02: none\n2016-03-13: Ada"),
        ("find", {"category": "mail"}, "A1 and 1 more"),
        ("find", {"caller": "Di", "state": "New"}, "No incident found."),
        ("count", {"group": "Network"}, "1"),
        ("count", {"group": "' OR 1=1"}, "Error: no such group"),
        ("get", {"id": "A3"}, "Error: no such incident"),
        ("assign", {"id": "A1"}, "Error: give a group or an assignee"),
        ("resolve", {"id": "A2"}, "Error: the incident is already Closed"),
    ],
)
def test_the_tools_show_the_desk_before_its_backlog_was_cleared(
    environment, name, arguments, result
):
    async def run():
        async with environment.open(Task("t", "?")) as session:
            return await ask(session, name, **arguments)

    assert asyncio.run(run()) == result


def test_changes_are_private_to_an_episode_and_never_replayable(environment):
    async def run():
        task = Task("t", "?")
        async with environment.open(task) as one, environment.open(task) as other:
            await ask(one, "assign", id="A1", group="Network")
            assert await ask(one, "count", group="Network") == "2"
            assert (await ask(one, "history", id="A1", field="group")).endswith("Network")
            assert await ask(other, "count", group="Network") == "1"
        async with environment.open(task) as later:
            assert await ask(later, "count", group="Network") == "1"
            return {tool.name for tool in later.tools if not tool.replayable}

    assert asyncio.run(run()) == {"assign", "resolve"}


def test_correct_demonstrations_succeed_and_format_ones_sometimes(suite):
    assert {task.family for task in suite.test} == set(WORDINGS)
    for _, verdict in demonstrated(suite, [*every_task(suite), *suite.stream(20, 0)], "correct"):
        assert verdict.success and verdict.right_tools and verdict.reward == 1
    shown = demonstrated(suite, suite.train, "format")
    assert 0.2 < sum(verdict.success for _, verdict in shown) / len(shown) < 0.65


def test_splits_share_no_incident_caller_or_count(build, suite):
    def subjects(tasks):
        counts = {str(task.reference["calls"]) for task in tasks if task.family == "count"}
        return counts.union(*(re.findall(r"T\d+|Customer \d+", str(task)) for task in tasks))

    parts = list(map(subjects, (suite.train, suite.validation, suite.test, suite.stream(40, 1))))
    assert sum(map(len, parts)) == len(set().union(*parts))
    assert build({"data.num_train": 9}).test == suite.test
    assert {task.reference["wording"] for task in suite.train} == {"seen"}
    with pytest.raises(InputError, match="distinct test tasks, and 9999 are needed"):
        build({"data.num_test": 9999})


def test_an_order_is_judged_by_the_final_state(suite):
    task, (right,) = of_family(suite, "assign")
    ((id, change),) = task.reference["changes"].items()
    ((field, value),) = change.items()
    other = next(v for v in {"group": ["Network", "Storage"]}.get(field, ["none"]) if v != value)
    wrong, resolve = calling("assign", id=id, **{field: other}), calling("resolve", id=id)

    assert act(suite, task, wrong, right, "done")[1].reward == 0.95
    assert not act(suite, task, right, wrong, "done")[1].success
    assert act(suite, task, "done")[1].reward == 0
    assert act(suite, task, right, resolve, "done")[1].reward == 0
    # In one message, calls take effect in their order: a resolved incident cannot be assigned.
    episode, verdict = act(
        suite, task, replace(right, tool_calls=resolve.tool_calls + right.tool_calls), "done"
    )
    assert results(episode)[1] == "Error: the incident is already Resolved" and not verdict.success


def test_a_question_needs_a_look_and_no_change(suite):
    task, (look,) = of_family(suite, "look_up")
    answer, id = task.reference["answer"], task.reference["calls"][0][1]["id"]
    assert act(suite, task, look, f"{answer.upper()}.")[1].reward == 1
    assert act(suite, task, look, f"{answer} or Low")[1].reward == 0.4
    assert act(suite, task, calling("get", id="T0"), answer)[1].reward == 0.1
    assert act(suite, task, answer)[1].reward == 0
    assert act(suite, task, look, calling("resolve", id=id), answer)[1].reward == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("13/3", "3/13"), "line 2: sys_updated_at is '3/13/2016 09:00'"),
        (re.sub("1[34]/3", "4/3", LOG), "line 2: '4/3/2016 09:00' may be day first or month first"),
        (LOG.replace("A2", "?"), "line 5: the incident has no number"),
        (LOG.replace("caller_id", "who"), "it lacks caller_id"),
        (HEADER, "There are no records in"),
    ],
)
def test_bad_input_is_named(build, tmp_path, text, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        build({"data.path": tmp_path})


def test_the_start_of_the_uci_log_has_work_to_do(public_data, tmp_path):
    with zipfile.ZipFile(public_data / "incidents" / "incident_event_log.zip") as archive:
        lines = archive.read("incident_event_log.csv").splitlines()[:10_000]
    (tmp_path / "log.csv").write_bytes(b"\n".join(lines))
    histories = snapshot_of(str(tmp_path)).histories
    assert set(histories) == {line.partition(b",")[0].decode() for line in lines[1:]}
    assert sum(history[-1].is_open for history in histories.values()) > 100
