"""Whole runs under `grpo.staleness=1`, at smoke size."""

import asyncio
import signal
from pathlib import Path

import pytest

from grpo_jax import api
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.types import Stopped
from tests.experiments.test_train import assert_same_run, on_two_hosts, stored

pytestmark = pytest.mark.slow

SETTINGS = {
    "grpo.staleness": 1,
    "grpo.steps": 4,
    "grpo.refills": 1,
    "grpo.stages": f"{Path(__file__).with_name('text_reward.py')}:by_text",
    "data.num_train": 4,
    "curriculum.hard_from": 2,
    "curriculum.until": 1,
    "curriculum.max_tokens": 4,
    "curriculum.max_turns": 1,
    "warm_start.demonstrations": 0,
    "eval.baselines": False,
    "reuse.queries": 0,
}


def train(folder, steps=4, on_metrics=None):
    async def leaving_no_task():
        try:
            config = api.load_config("quickstart:smoke", SETTINGS | {"grpo.steps": steps})
            await api.train(config, folder, on_metrics)
        except Stopped:
            assert asyncio.all_tasks() == {asyncio.current_task()}
            raise

    asyncio.run(leaving_no_task())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stale")
    train(folder)
    return folder


def test_a_run_that_is_stopped_resumed_and_extended_equals_a_whole_one(whole, tmp_path):
    rows = [row for row in read_metrics(whole) if "loss" in row]
    assert rows[0]["logprob_gap"] < 1e-4 < min(row["logprob_gap"] for row in rows[1:])
    assert max(row["groups"] for row in rows) > 2
    # The curriculum's limit ends at step 1, and reaches the rollouts a step later.
    assert [row["generated_tokens"] <= 4 for row in rows] == [True, True, False, False]

    with pytest.raises(Stopped, match="step 1"):
        train(tmp_path, 3, lambda step, _: step == 1 and signal.raise_signal(signal.SIGINT))
    train(tmp_path, 3)
    train(tmp_path, 4)
    assert_same_run(stored(tmp_path), stored(whole), atol=1e-6)


def test_two_hosts_equal_one_and_resume_on_one(whole, tmp_path):
    given = (f"--config.{name}={x}" for name, x in (SETTINGS | {"grpo.steps": 3}).items())
    on_two_hosts("train", "--config=quickstart:smoke", *given, f"--workdir={tmp_path}")
    train(tmp_path)
    assert_same_run(stored(tmp_path), stored(whole), atol=2e-5)
