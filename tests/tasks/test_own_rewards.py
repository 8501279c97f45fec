import asyncio
import functools
import json
import logging

import pytest

from grpo_jax import api
from grpo_jax.reporting import metrics as tallies
from grpo_jax.reporting.summary import print_table
from grpo_jax.stages import base, rewards, verify
from grpo_jax.tasks.own.rewards import by_name
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.training import evaluation
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Group, Message, Options
from tests.tasks.test_own import PROMPTS, play, suite_of

BRIEF = """
def ping(): return "pong"
def concise(answer): return len(answer) < 50
def effort(status, calls): return 1 if status == "answered" else len(calls) / 4
TOOLS, REWARDS = [ping], [concise, effort]
"""
CLASHING = """
def success(answer): return 0.25
def length(answer): return 0.5
def letters(answer): return 0.75
REWARDS = [success, length, letters, lambda: 0.5]
"""


def test_every_reward_gets_a_name_of_its_own():
    def named(name):
        return type(name, (), {})()

    def close(answer, limit): ...

    given = [close, lambda: 1, functools.partial(close, limit=3), lambda: 0]
    given += map(named, ["tokens", "reward_2", "close_interval", "success_interval"])
    names = "close reward_2 close_2 reward_4 own_tokens reward_2_2 close_interval_2"
    assert list(by_name(given)) == [*names.split(), "own_success_interval"]
    assert list(by_name(given).values()) == given


def test_rewards_are_reported_by_name_in_training_and_in_a_test(tmp_path, capsys):
    suite = suite_of(tmp_path, CLASHING)
    means = {"own_success": 0.25, "own_length": 0.5, "letters": 0.75, "reward_4": 0.5}
    stage = base.chain(verify.verifier(suite.verify), rewards.mix({"verifier": 1}))
    group = asyncio.run(stage(Group((suite.test[0],), ((play(suite, "Hi")[0],),))))
    metrics = tallies.describe([group])
    assert {name: metrics[f"reward/{name}"] for name in means} == means
    assert tallies.headline(metrics).startswith("success 0.00, reward 0.50, own_success 0.25")

    rollout = Rollout(suite.agent(ScriptedModel(lambda _: "Hi"), 1), suite.environment, Options())
    assess, chains = evaluation.by_verifier(suite.verify), [(task,) for task in suite.test]
    found = evaluation.summarise(asyncio.run(evaluation.attempt("", rollout, assess, chains, None)))
    assert found.items() >= {**means, "reward": 0.5, "success": 0, "used_tools": 0}.items()
    assert "tool_accuracy" not in found
    print_table({"eval": {"final": found}})
    shown = capsys.readouterr().out
    assert "Right tools" not in shown and all(name in shown for name in means)


def test_an_unfinished_episode_is_paid_only_by_a_reward_that_asks_for_its_status(tmp_path):
    suite = suite_of(tmp_path, BRIEF)
    ends = ["Hi", calling("ping"), Message("assistant", "Hi", truncated=True)]
    verdicts = [suite.verify(suite.test[0], play(suite, calling("ping"), end)[0]) for end in ends]
    assert [tuple(v.measures.values()) for v in verdicts] == [(1, 1), (0, 0.5), (0, 0.25)]
    assert [v.success for v in verdicts] == [True, False, False]
    suite = suite_of(tmp_path, "REWARDS = [lambda status: 1]")
    verdict = suite.verify(suite.test[0], play(suite, ends[2])[0])
    assert (verdict.success, verdict.reward) == (False, 1)


@pytest.mark.parametrize("blank", [None, "", " \t", [], [""], float("nan")])
def test_a_blank_reference_among_others_is_named(tmp_path, caplog, blank):
    prompts = PROMPTS + json.dumps({"prompt": "Hi", "reference": blank})
    with pytest.raises(api.InputError, match="line 13: the reference is blank"):
        suite_of(tmp_path, prompts=prompts)
    with caplog.at_level(logging.WARNING):
        assert suite_of(tmp_path, "REWARDS = [lambda reference: 1]", prompts).verify
    assert "line 13: the reference is blank" in caplog.text


@pytest.mark.parametrize("reference", [0, False])
def test_zero_and_false_are_references(tmp_path, reference):
    prompts = PROMPTS + json.dumps({"prompt": "Hi", "reference": reference})
    assert suite_of(tmp_path, prompts=prompts).verify
