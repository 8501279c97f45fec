import asyncio

import pytest

from grpo_jax import api
from grpo_jax.stages.rewards import unfinished_last
from grpo_jax.stages.ruler import Judgement, ruler, score_together
from grpo_jax.stages.verify import verifier
from grpo_jax.tasks.suite import build_suite
from grpo_jax.training import evaluation
from grpo_jax.types import Verdict
from tests.methods.checks import UNFINISHED, assert_unfinished_is_unpaid
from tests.stages.groups import TASK, attempt, run

CONFIGS = ["quickstart", "enron", "enron_web", "incidents", "sql", "function_calling"]


@pytest.mark.parametrize("config", CONFIGS)
def test_no_shipped_verifier_pays_an_unfinished_episode(config, tmp_path):
    suite = build_suite(api.load_config(f"{config}:smoke", {"system.cache_dir": tmp_path}))
    assert_unfinished_is_unpaid(suite)


@pytest.mark.parametrize("status", UNFINISHED)
def test_no_verifier_or_judge_can_call_it_a_success(status):
    def lenient(task, episode):
        return Verdict(True, 1.0, True)

    cut = attempt(status=status)
    assert run(verifier(lenient), [cut]).trajectories[0].rewards["success"] == 0
    assert not asyncio.run(evaluation.by_verifier(lenient)(TASK, cut)).success
    assert asyncio.run(evaluation.by_judge(None)(TASK, cut)) == Verdict(False, 0.0, None)


def test_ruler_ranks_unfinished_episodes_only_among_themselves():
    async def likes_brevity(task, transcripts, seed):
        return [Judgement(1 / len(steps[-1].text), "") for steps in transcripts]

    def scores(*attempts):
        return [t.rewards["ruler"] for t in run(ruler(likes_brevity), attempts).trajectories]

    cut = [attempt(status=status) for status in UNFINISHED[:2]]
    assert scores(attempt("x" * 20), *cut) == [1 / 20, 0, 0]
    assert scores(*cut) == [1 / len("truncated"), 1 / len("out of turns")]
    assert asyncio.run(score_together(likes_brevity, TASK, cut)) == [0, 0]


def test_a_penalty_never_puts_it_ahead_unless_a_reward_paid_it():
    finished = [attempt(reward=reward) for reward in (1.0, -0.5, None)]
    cut = [attempt(reward=reward, status="out_of_turns") for reward in (0.0, -1.0, 0.3, None)]
    rewards = [episode.reward for episode in run(unfinished_last(), finished + cut).trajectories]
    assert rewards == [1, -0.5, None, -0.5, -1, 0.3, None]
    assert run(unfinished_last(), [finished[0], cut[0]]).trajectories[1].reward == 0
