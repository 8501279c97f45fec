"""A step without a gradient names its cause, and a run in which no step has one stops."""

import asyncio
import math
import re
from dataclasses import replace

import pytest

from grpo_jax import api
from grpo_jax.models.byte_tokenizer import byte_chat_format
from grpo_jax.reporting.metrics import describe
from grpo_jax.reporting.summary import print_table
from grpo_jax.reporting.trajectories import load_groups, save_groups
from grpo_jax.tasks.suite import build_suite, check_prompts
from grpo_jax.training import evaluation
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.diagnosis import CannotLearn, Diagnosis, note_cut_results
from grpo_jax.types import Conversation, Group, Message, Task, Tool, ToolCall, Trajectory, Usage

CONFIG = api.load_config("own", {"agent.max_tokens": 96})
TOOLS = (Tool("find", "", {}),)
CALL = Message("assistant", tool_calls=(ToolCall("a", "find", "{}"),))
FOUND, FAILED = Message("tool", "7"), Message("tool", "Error: KeyError('k')", is_error=True)
SETTINGS = """agent.max_tokens agent.max_turns model.context model.name agent.temperature
    data.tool_seconds grpo.group_size data.path REWARDS reward.judge endpoint.base_url"""


def attempt(*messages, tools=TOOLS, reward=0.0, **fields):
    return Trajectory((Conversation(messages, tools),), reward=reward, **fields)


def says(n, tokens=None):
    return Message("assistant", f"It is {n}.", truncated=bool(tokens), usage=Usage(9, tokens or 4))


def group_of(make):
    return Group((Task("t", "?"),), tuple((make(n),) for n in range(8)))


def told(make, config=CONFIG, **metrics):
    (warning,) = Diagnosis(config).review(Progress(0, 1), [group_of(make)], metrics).warnings
    return warning


@pytest.mark.parametrize(
    ("make", "cause", "settings"),
    [
        (lambda n: attempt(says(n)), "never calls a tool: 8 of 8", "model.name"),
        (lambda n: attempt(says(n, 96), status="truncated"), "cut off", "agent.max_tokens"),
        # A user's agent may return a turn that was cut off as its answer.
        (lambda n: attempt(says(n, 96)), "cut off", "agent.max_tokens"),
        (lambda n: attempt(says(n, 5), status="truncated"), "out of context", "model.context"),
        (lambda n: attempt(CALL, FOUND, status="out_of_context"), "context", "model.context"),
        (lambda n: attempt(CALL, FOUND, status="out_of_turns"), "of turns", "agent.max_turns"),
        (
            lambda n: attempt(CALL, FAILED, status="out_of_turns"),
            "KeyError",
            "data.tool_seconds agent.max_turns",
        ),
        (lambda n: attempt(CALL, FAILED, says(n)), "KeyError", "data.tool_seconds"),
        (lambda n: attempt(CALL, FOUND, says(n), reward=0.5), "reward, 0.5", "grpo.group_size"),
        (lambda n: attempt(says(n), tools=()), "same reward, 0.", "grpo.group_size"),
        (lambda n: attempt(CALL, FOUND, says(0)), "identical", "agent.temperature"),
        (lambda n: attempt(says(n), reward=1, rewards={"success": 1}), "succeeded", "data.path"),
        (lambda n: attempt(says(n), reward=None), "8 of 8 attempts were not scored", "REWARDS"),
        (lambda n: attempt(says(n), reward=None if n else 1), "7 of 8", "REWARDS"),
        (lambda n: attempt(), "never asked the model", "endpoint.base_url"),
        (lambda n: attempt(status="failed", notes={"error": "..\nKeyError"}), '"KeyError"', ""),
        (lambda n: attempt(says(n), status="gave_up"), "never calls a tool", "model.name"),
        (lambda n: attempt(says(n), Message("user", "No.")), "same reward", "grpo.group_size"),
        (
            lambda n: attempt(says(n, 96), status="truncated") if n < 3 else attempt(says(n)),
            "5 of 8 attempts answered without",
            "model.name agent.max_tokens",
        ),
        (
            lambda n: attempt(says(n)) if n else attempt(says(n, 96), status="truncated"),
            "7 of 8 attempts answered without",
            "model.name",
        ),
        (
            lambda n: attempt(says(n, 96), status="truncated", reward=0.5),
            "same reward, 0.5",
            "agent.max_tokens grpo.group_size",
        ),
    ],
)
def test_the_cause_is_named_with_its_settings_and_no_others(make, cause, settings):
    warning = told(make)
    assert warning.startswith("Step 1: No gradient.") and cause in warning
    assert {name for name in SETTINGS.split() if name in warning} == set(settings.split())


def test_a_failed_judge_is_quoted_without_secrets_or_control_characters():
    config = api.load_config("own", {"reward.judge.base_url": "http://127.0.0.1:9/v1"})
    notes = {"ruler": "401 from http://me:hunter2@127.0.0.1:9/v1\x1b[2J"}
    failures = {"judge/failures": 8}
    warning = told(lambda n: attempt(says(n), reward=None, notes=notes), config, **failures)
    assert "the judge failed" in warning and "401" in warning and "judge.base_url" in warning
    assert "hunter2" not in warning and "\x1b" not in warning


def test_rewards_that_differ_point_at_the_plug_in_or_the_update():
    def differing(n):
        return attempt(says(n), reward=n)

    config = api.load_config("own", {"grpo.advantage": lambda rewards: 0 * rewards})
    assert "Check grpo.advantage." in told(differing, config)
    assert "not finite" in told(differing, gradient_norm=math.nan, skipped_updates=1)


def test_guidance_is_a_gradient_and_the_kl_alone_is_not():
    tied, moved = [group_of(lambda n: attempt(says(n), advantage=0.0))], {"gradient_norm": 1e-9}
    with_kl = Diagnosis(api.load_config("own", {"grpo.kl": 0.1}))
    assert Diagnosis(CONFIG).has_gradient(tied, moved)
    assert not with_kl.has_gradient(tied, moved)
    assert with_kl.has_gradient(tied, moved | {"guided_groups": 1})
    assert with_kl.has_gradient([group_of(lambda n: attempt(says(n), advantage=n))], moved)


def test_each_cause_is_told_once_and_one_gradient_prevents_the_stop():
    silent = [group_of(lambda n: attempt(says(n)))]
    looping = [group_of(lambda n: attempt(CALL, FOUND, status="out_of_turns"))]
    diagnosis, at = Diagnosis(CONFIG), Progress(0)
    for step, groups in enumerate([silent, silent, looping, *[silent] * 9], 1):
        at = diagnosis.review(replace(at, step=step), groups, {"gradient_norm": step == 5})
        diagnosis.stop_if_hopeless(at, "run")
    assert [said[:7] for said in at.warnings] == ["Step 1:", "Step 3:"]
    assert at.steps_without_gradient == 11


def test_cut_results_are_counted_and_stored_whole_only_on_request(tmp_path, capsys):
    cut = Message("tool", "a [cut from 900]", whole="a" * 900)
    groups = [group_of(lambda n: attempt(CALL, cut if n < 3 else FOUND, rewards={"success": 0}))]
    at = note_cut_results(CONFIG, note_cut_results(CONFIG, Progress(0, 1), groups), groups)
    (warning,) = at.warnings
    assert at.cut_results == 6 and "data.result_chars=600 cut 3" in warning and "900" in warning
    assert describe(groups)["cut_results"] == 3

    tests = [replace(groups[0], chains=(chain,)) for chain in groups[0].chains]
    print_table({"eval": {"final": evaluation.summarise(tests)}, "cut_results": 6})
    printed = capsys.readouterr().out
    assert "Final: data.result_chars cut 3" in printed and "chars cut 6" in printed

    for whole, stored in ((False, ""), (True, cut.whole)):
        save_groups(tmp_path / "log.jsonl", groups, whole_results=whole)
        assert load_groups(tmp_path / "log.jsonl")[0].trajectories[0].results[0].whole == stored


def test_tools_that_leave_no_room_for_a_call_are_refused_with_their_size():
    config, chat = api.load_config("own:smoke", {"agent.max_tokens": 64}), byte_chat_format()
    suite = build_suite(config)

    def check(context):
        config.model.context = context
        asyncio.run(check_prompts(config, suite, chat))

    with pytest.raises(api.InputError, match=r"descriptions take \d+ .* model.context to") as error:
        check(50)
    longest, enough = map(int, re.findall(r"(?:has|context to) (\d+)", str(error.value)))
    with pytest.raises(api.InputError, match="leaves no room"):
        check(longest + 1)
    check(enough)


@pytest.mark.slow
def test_an_agent_whose_prompt_does_not_fit_is_stopped_before_training(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "prompt,reference\n" + "".join(map("{0},{0}\n".format, range(20)))
    )
    (tmp_path / "task.py").write_text(
        "import openai\n"
        "def agent(row, endpoint):\n"
        "    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)\n"
        "    messages = [{'role': 'user', 'content': 'a' * 2000}]\n"
        "    client.chat.completions.create(model=endpoint.model, messages=messages)\n"
    )
    files = {"data.path": tmp_path / "rows.csv", "data.task_file": tmp_path / "task.py"}
    with pytest.raises(api.InputError, match=r"(?s)test_warm_start.*context"):
        asyncio.run(api.train(api.load_config("own:smoke", files), tmp_path / "run"))


@pytest.mark.slow
def test_a_run_without_a_gradient_stops_is_kept_and_goes_on_only_if_told(tmp_path, caplog):
    def train(limit):
        settings = {"grpo.steps": 6, "grpo.stop_without_gradient": limit, "eval.every": 0}
        settings |= {"agent.max_tokens": 2, "grpo.groups_per_step": 1, "grpo.kl": 0.1}
        return asyncio.run(api.train(api.load_config("own:smoke", settings), tmp_path))

    assert api.load_config("own:smoke").grpo.stop_without_gradient == 0
    for _ in ("stopped", "resumed"):
        with pytest.raises(CannotLearn, match=r"first 5 steps.*Raise agent\.max_tokens from 2"):
            train(CONFIG.grpo.stop_without_gradient)
        run = api.load_run(tmp_path)
        assert list(run.metrics().index) == [1, 2, 3, 4, 5] and run.summary is None
        assert len(run.trajectories(step=5)) == 4
    assert caplog.text.count("Step 1: No gradient.") == 1
    summary = train(0)
    first, *_, last = summary["warnings"]
    assert (summary["steps_without_gradient"], first[:7], last[:7]) == (6, "Step 1:", "Step 5:")


def test_a_guided_run_is_not_warned_that_every_attempt_succeeded():
    def solved(n):
        return attempt(says(n), reward=1.0, rewards={"success": 1.0})

    assert "All of them succeeded" in told(solved, success=1.0)
    guided = Diagnosis(api.load_config("own", {"grpo.guidance": "memory"}))
    at = guided.review(Progress(0, 1), [group_of(solved)], {"success": 1.0})
    assert not at.warnings and at.steps_without_gradient == 1
