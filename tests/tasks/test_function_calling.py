import json
import re
from dataclasses import replace

import pytest

from grpo_jax.models.call_syntax import CallText, CompactSyntax
from grpo_jax.runs.config import load_config
from grpo_jax.tasks.function_calling.files import declare, tools_of
from grpo_jax.tasks.suite import build_suite
from grpo_jax.types import InputError, Message, Task, Tool, ToolCall
from tests.tasks.episodes import act, demonstrated, every_task, results, suite_at

TYPES = {"n": "integer", "x": "number", "city": "string", "on": "boolean", "box": "object"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}, "required": ["n"]}
ALLOWED = {
    "n": [1],
    "x": ["", 2.0],
    "city": ["", "New York, NY", "NYC"],
    "on": ["", True],
    "box": ["", {"sides": [[1, 2]], "unit": ["cm", ""]}],
}
TASK = Task("t", "?", declare([Tool("f", "", SCHEMA), Tool("g", "", SCHEMA)]), "", [["f", ALLOWED]])


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    changes = {"system.cache_dir": tmp_path_factory.mktemp("cache"), "data.num_train": 99}
    return build_suite(load_config("function_calling:smoke", changes))


@pytest.fixture
def build():
    return lambda path: suite_at("function_calling", path)


def calls(*made):
    written = (ToolCall(f"c{i}", name, json.dumps(values)) for i, (name, values) in enumerate(made))
    return Message("assistant", tool_calls=tuple(written))


def case(number, **changes):
    parameters = {"type": "dict", "properties": {"type": {"type": "float"}, "v": {"type": "any"}}}
    return {
        "id": number,
        "question": [[{"role": "user", "content": f"Request {number}"}]],
        "function": [{"name": f"m.f{number}", "parameters": parameters}],
        "ground_truth": [{f"m.f{number}": {"type": [1.5]}}],
    } | changes


def write(file, cases):
    file.write_text("\n".join(map(json.dumps, cases)))
    return file


def test_correct_demonstrations_succeed_and_format_ones_sometimes(suite):
    assert len({task.family for task in suite.train}) == 4
    for episode, verdict in demonstrated(suite, every_task(suite), "correct"):
        assert verdict.success and verdict.reward == 1 and set(results(episode)) <= {"ok"}
    shown = demonstrated(suite, suite.train, "format")
    assert 0.1 < sum(verdict.success for _, verdict in shown) / len(shown) < 0.6


@pytest.mark.parametrize(
    ("arguments", "success"),
    [
        ({"n": 1}, True),
        ({"n": 1, "x": 2, "city": "new york ny", "on": True, "box": {"sides": [1, 2]}}, True),
        ({}, False),
        ({"n": "1"}, False),
        ({"n": 1.0}, False),
        ({"n": True}, False),
        ({"n": 1, "on": 1}, False),
        ({"n": 1, "x": ""}, False),
        ({"n": 1, "city": "York"}, False),
        ({"n": 1, "extra": 1}, False),
        ({"n": 1, "box": {"sides": [2, 1]}}, False),
        ({"n": 1, "box": {"unit": "cm"}}, False),
        ({"n": 1, "box": {"sides": [1, 2], "extra": 1}}, False),
        ([1], False),
    ],
)
def test_arguments_are_checked(suite, arguments, success):
    _, verdict = act(suite, TASK, calls(("f", arguments)))
    assert verdict.success == success and verdict.right_tools


def test_reward_rises_with_nearness(suite):
    replies = [
        calls(("g", {"n": 1})),
        calls(("f", {"n": 2})),
        calls(("f", {"n": 1, "x": 3})),
        calls(("f", {"n": 1}), ("f", {"n": 1})),
        calls(("f", {"n": 1})),
    ]
    assert [act(suite, TASK, reply)[1].reward for reply in replies] == [0, 0.2, 0.4, 0.5, 1]
    assert act(suite, TASK, "none")[1].reward == 0


def test_parallel_calls_match_in_any_order_and_once_each(suite):
    task = replace(TASK, reference=[["f", {"n": [1, 2]}], ["f", {"n": [1]}]])
    assert act(suite, task, calls(("f", {"n": 1}), ("f", {"n": 2})))[1].success
    assert not act(suite, task, calls(("f", {"n": 2}), ("f", {"n": 2})))[1].success
    assert not act(suite, task, calls(("f", {"n": 1})))[1].right_tools


def test_where_no_tool_fits_only_a_whole_reply_without_calls_succeeds(suite):
    task = replace(TASK, reference=[])
    assert act(suite, task, "I cannot do that.")[1].success
    for reply in ("", Message("assistant", "f(n", truncated=True), calls(("made_up", {}))):
        assert act(suite, task, reply)[1].reward == 0


def test_a_users_file_becomes_standard_tools_and_flaws_are_counted(build, tmp_path, caplog):
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
    cases = [
        *map(case, range(8)),
        case(8, question=[[system, user]]),
        case(9, question=[[user], [user]]),
        case(10, ground_truth=[{"m.f10": {"absent": [1]}}]),
    ]
    file = write(tmp_path / "mine.jsonl", cases)
    suite = build(file)
    tasks = {task.id: task for task in every_task(suite)}
    assert len(tasks) == 9 and every_task(build(file)) == every_task(suite)
    assert "such as 9: the question is not" in caplog.text and "such as 10: no call" in caplog.text
    (tool,) = tools_of(tasks["8"]).values()
    assert tool.name == "m_f8"
    assert tool.parameters == {
        "type": "object",
        "properties": {"type": {"type": "number"}, "v": {}},
    }
    episode, verdict = act(suite, tasks["8"], calls(("m_f8", {"type": "high"})))
    assert episode.messages[0].content.endswith("\nBe brief.") and not verdict.success
    assert results(episode) == ["Error: 'high' is not of type 'number'"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (case(0), "has the id '0' too"),
        (case(1, function=[{}]), "function.0.name: Field required"),
        (case(1, function=[{"name": "a.b"}, {"name": "a_b"}]), "two functions have one name"),
        (case(1, function=[{"name": "f", "parameters": {"type": "thing"}}]), "parameters of f"),
        (case(1, function=[{"name": "f", "parameters": {"$ref": "#/x"}}]), "of f lack #/x"),
        ({k: v for k, v in case(1).items() if k != "ground_truth"}, "no ground_truth for '1'"),
    ],
)
def test_bad_input_is_named(build, tmp_path, second, message):
    with pytest.raises(InputError, match=f"mine.json, line 2: .*{re.escape(message)}"):
        build(write(tmp_path / "mine.json", [case(0), second]))


@pytest.mark.slow
def test_bfcl_is_split_by_function_and_the_compact_syntax_can_write_it(build, public_data):
    suite, syntax = build(public_data / "bfcl"), CompactSyntax()
    assert len(every_task(suite)) == 1298 - 2 and len(suite.test) >= 300
    trained, tested = (
        {name for task in tasks for name, _ in task.reference}
        for tasks in (suite.train, suite.test)
    )
    assert trained.isdisjoint(tested)
    for episode, verdict in demonstrated(suite, suite.test, "correct"):
        made, tools = (
            [CallText(c.name, c.arguments) for c in episode.tool_calls],
            episode.conversations,
        )
        text = syntax.write(episode.answer, made, tools[0].tools)
        assert verdict.success and syntax.read(text, tools[0].tools) == (episode.answer, made)
