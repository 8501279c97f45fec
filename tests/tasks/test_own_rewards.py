import asyncio
import functools
import json
import logging

import pytest

from grpo_jax import api
from grpo_jax.reporting import metrics as tallies
from grpo_jax.reporting.summary import print_table
from grpo_jax.reporting.trajectories import load_groups, save_groups
from grpo_jax.stages import base, rewards, verify
from grpo_jax.tasks.own.rewards import by_name
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.training import evaluation
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Group, Message, Options, Tokens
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


def scored(suite, *attempts):
    """Returns the trajectories of one group, after the stages that score it."""
    stages = verify.verifier(suite.verify), rewards.mix({"verifier": 1}), rewards.unfinished_last()
    episodes = (play(suite, *(a if isinstance(a, tuple) else (a,)))[0] for a in attempts)
    group = Group((suite.test[0],), tuple((episode,) for episode in episodes))
    return asyncio.run(base.chain(*stages)(group)).trajectories


def summary_of(suite, reply):
    rollout = Rollout(suite.agent(ScriptedModel(reply), 1), suite.environment, Options())
    assess, chains = evaluation.by_verifier(suite.verify), [(task,) for task in suite.test]
    return evaluation.summarise(asyncio.run(evaluation.attempt("", rollout, assess, chains, None)))


def test_async_rewards_of_a_group_run_side_by_side(tmp_path):
    code = """
import asyncio
both = asyncio.Barrier(2)
async def meet(answer):
    await asyncio.wait_for(both.wait(), 30)
    return float(answer)
REWARDS = [meet]
"""
    assert [t.reward for t in scored(suite_of(tmp_path, code), "-30", "250")] == [-30, 250]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_blocking_caller_may_use_async_rewards_and_a_reward_its_own_loop(tmp_path):
    code = """
import asyncio
async def late(): return 0.5
def wrapped(): return asyncio.new_event_loop().run_until_complete(asyncio.sleep(0, 1))
REWARDS = [late, wrapped]
"""
    suite = suite_of(tmp_path, code)
    episode = play(suite, "Hi")[0]

    async def in_a_loop():
        return suite.verify(suite.test[0], episode)

    assert asyncio.run(in_a_loop()).reward == 0.75


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", [(5.5, 1), (4.0, 1), (0.0, 0)]),
        ("REWARD_WEIGHTS = [0.5, -1]", [(4.0, 1), (2.0, 1), (0.0, 0)]),
        ("SUCCESS = 5", [(5.5, 1), (4.0, 0), (0.0, 0)]),
        ("SUCCESS = lambda answer: answer == '4'", [(5.5, 0), (4.0, 1), (0.0, 0)]),
        ("SUCCESS = even", [(5.5, 1), (4.0, 0), (0.0, 0)]),
    ],
)
def test_scores_make_a_reward_and_a_success(tmp_path, settings, expected):
    code = f"""
def size(answer): return int(answer)
def even(answer): return {{"10": True, "0": False}}.get(answer)
REWARDS = [size, even]
{settings}
"""
    group = scored(suite_of(tmp_path, code), "10", "4", "0")
    assert [(t.reward, t.rewards["success"]) for t in group] == expected
    assert "even" not in group[1].rewards


def test_none_is_not_scored_in_training_or_in_a_test(tmp_path):
    suite = suite_of(tmp_path, "REWARDS = [lambda answer: None if answer == '?' else -2]")
    assert [(t.reward, t.rewards) for t in scored(suite, "?")] == [(None, {})]
    replies = iter(["?", "a", Message("assistant", "b", truncated=True)])
    found = summary_of(suite, lambda _: next(replies))
    assert (found["n"], found["unscored"], found["reward"]) == (3, 1, -2)
    with pytest.raises(api.InputError, match="None for all 3 tasks"):
        summary_of(suite, lambda _: "?")


def test_rewards_see_the_whole_of_a_result_that_was_cut(tmp_path):
    code = """
def flood(): return "a" * 100
def in_calls(calls): return len(calls[0]["result"])
def in_messages(messages): return len(messages[2]["content"])
def in_trl(completions):
    return [len(c[1]["content"]) * (c[1]["name"] == "flood") for c in completions]
TOOLS, REWARDS = [flood], [in_calls, in_messages, in_trl]
"""
    suite = suite_of(tmp_path, code, result_chars=10, columns="messages=prompt")
    (episode,) = scored(suite, (calling("flood"), "Done"))
    assert episode.reward == 300 and len(episode.results[0].content) < 30


TRL = """
import numpy as np
def correct(prompts, completions, Solution, **kwargs):
    assert len(prompts) == len(kwargs["completion_ids"]) == len(kwargs["level"]) == 3
    assert kwargs["reference"] == Solution and kwargs["trainer_state"].max_steps == 7
    kwargs["log_metric"]("batch", len(prompts))
    kwargs["log_extra"]("seen", completions)
    return [2.0 * (TEXT(c) == s) for c, s in zip(completions, Solution)]
async def short(completions, **kwargs):
    return [None if TEXT(c) == "?" else np.float32(-len(TEXT(c))) for c in completions]
reward_funcs, reward_weights = [correct, short], [1.0, 0.5]
"""


@pytest.mark.parametrize("is_chat", [False, True])
def test_rewards_written_for_trl_work_unchanged(tmp_path, is_chat):
    asked = [[{"role": "user", "content": f"Say {n}"}] if is_chat else f"Say {n}" for n in range(9)]
    rows = [{"prompt": p, "Solution": str(n), "level": n} for n, p in enumerate(asked)]
    (tmp_path / "rows").write_text(json.dumps(rows))
    (tmp_path / "t.py").write_text(
        f"TEXT = lambda c: c{'[0][KEY]' * is_chat}\nKEY = 'content'{TRL}"
    )
    given = {"data.path": tmp_path / "rows", "data.task_file": tmp_path / "t.py", "grpo.steps": 7}
    suite = build_suite(api.load_config("own", given | {"data.columns": "reference=solution"}))
    cut = Message("assistant", "abcd", truncated=True)
    group = scored(suite, suite.test[0].reference, "?", cut)
    assert [t.reward for t in group] == [1.5, 0, -2]
    assert group[0].rewards["correct/batch"] == 3 and "short" not in group[1].rewards
    assert "solution" not in suite.test[0].context


@pytest.mark.parametrize("is_table", [False, True])
def test_a_reward_for_trl_finds_a_column_as_the_file_spells_it(tmp_path, is_table):
    rows = json.dumps([{"Prompt": f"Say {n}", "Gold Answer": "7"} for n in range(9)])
    table = "Prompt,Gold Answer\n" + "".join(f"Say {n},7\n" for n in range(9))
    code = "REWARDS = [lambda completions, **kwargs: map(int, kwargs['Gold Answer'])]"
    assert scored(suite_of(tmp_path, code, table if is_table else rows), "Hi")[0].reward == 7


def test_a_validation_without_a_score_does_not_stop_the_run(tmp_path):
    suite = suite_of(tmp_path, "REWARDS = [lambda: None]")
    rollout = Rollout(suite.agent(ScriptedModel(lambda _: "Hi"), 1), suite.environment, Options())
    assess, chains = evaluation.by_verifier(suite.verify), [(task,) for task in suite.validation]
    groups = asyncio.run(evaluation.attempt("", rollout, assess, chains, None))
    found = evaluation.summarise(groups, needs_a_score=False)
    assert found["unscored"] == found["n"] and "reward" not in found


def test_a_reward_of_token_ids_keeps_its_score_for_a_stored_episode(tmp_path):
    suite = suite_of(tmp_path, "REWARDS = [lambda completion_ids: map(sum, completion_ids)]")
    (episode,) = scored(suite, Message("assistant", "a", tokens=Tokens((1,), (2, 3), (0, 0))))
    save_groups(tmp_path / "log.jsonl", [Group((suite.test[0],), ((episode,),))])
    (stored,) = load_groups(tmp_path / "log.jsonl")[0].trajectories
    assert episode.reward == suite.verify(suite.test[0], stored).reward == 5


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("REWARDS = [lambda completions, solution: []]", "solution, which is not a column"),
        ("REWARDS = [lambda completions: 1.0]", "a list with a score for each"),
        ("REWARDS = [lambda completions: [completions[0][0]['content']]]", "messages=COLUMN"),
        ("REWARDS = [lambda: float('nan')]", "gave nan, not a finite number"),
        ("REWARDS = [lambda completions: [float('inf')]]", "gave inf, not a finite number"),
        ("REWARDS, REWARD_WEIGHTS = [lambda: 1], [1, 2]", "each of the 1 rewards"),
    ],
)
def test_a_wrong_reward_is_named(tmp_path, code, message):
    with pytest.raises(api.InputError, match=message):
        scored(suite_of(tmp_path, code), "Hi")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_rewards_exception_is_shown_with_its_traceback(tmp_path, caplog, kind):
    suite = suite_of(tmp_path, f"{kind} half(): return 1 / 0\nREWARDS = [half]")
    with pytest.raises(api.InputError, match=r"Your reward half, .* raised ZeroDivisionError"):
        scored(suite, "Hi")
    assert 'task.py", line 1, in half' in caplog.text


def test_reward_chooses_the_checkpoint_on_a_scale_without_a_declared_success():
    best = Progress(0, best_success=1.0, best_reward=2.0)
    assert best.is_beaten_by(0.95, 9.0, assumes_unit_scale=True)
    assert not best.is_beaten_by(0.95, 9.0, assumes_unit_scale=False)
    assert not Progress(0, best_success=0.5, best_reward=0.6).is_beaten_by(0.4, 0.9, True)
