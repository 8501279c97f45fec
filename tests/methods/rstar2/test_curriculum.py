import asyncio
from dataclasses import replace

import jax
import pytest

from grpo_jax import api, methods
from grpo_jax.methods import rstar2
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.runs.config import from_fields, with_plugins
from grpo_jax.stages.base import with_rewards
from grpo_jax.tasks.suite import Suite, build_suite
from grpo_jax.training.checkpoint import Progress
from grpo_jax.types import InputError, Verdict
from tests import tiny
from tests.isolation import needs_isolation
from tests.methods.checks import assert_unfinished_is_unpaid
from tests.training.test_loop import ENVIRONMENT, TASKS, stages, warm_started

STAGES = {"curriculum.until": "2,5", "curriculum.max_tokens": "8,16", "curriculum.max_turns": "1,3"}


def suite_where(succeeds):
    def verify(task, episode):
        return Verdict(succeeds(task), 0, True)

    return Suite(ENVIRONMENT, TASKS, verify=verify)


def scheduled(config, trainer, suite, state, at):
    return asyncio.run(rstar2.parts(config, suite)["schedule"](trainer, state, at))


def test_limits_rise_by_step_to_the_agents_own():
    trainer, config, suite = warm_started()[0], from_fields(STAGES), suite_where(bool)
    staged = [scheduled(config, trainer, suite, None, Progress(0, step))[0] for step in range(6)]
    limits = [(t.rollout.options.max_tokens, t.rollout.agent.max_turns) for t in staged[:5]]
    assert limits == [(8, 1)] * 2 + [(16, 3)] * 3 and staged[5] is trainer


@pytest.mark.slow
def test_the_last_stage_drops_what_is_always_solved_and_resets_the_optimiser():
    (trainer, start), config = warm_started(), from_fields({"curriculum.hard_from": 1})
    state, at, *_ = asyncio.run(trainer.step(trainer.trainee.init(start), Progress(0)))
    assert any(leaf.any() for leaf in jax.tree.leaves(state.optimizer))
    outcomes = iter([True] * 7 + [False])  # The second task fails at the last of 8 probes.
    suite = suite_where(lambda task: task is TASKS[0] or next(outcomes))
    assert scheduled(config, trainer, suite, state, replace(at, step=2))[1] is state
    hard, fresh, at = scheduled(config, trainer, suite, state, at)
    resumed = scheduled(config, trainer, suite, fresh, replace(at, step=2))[0]
    assert hard.chains == resumed.chains == [(TASKS[1],)]
    assert not any(leaf.any() for leaf in jax.tree.leaves(fresh.optimizer))

    *_, at = scheduled(config, trainer, suite_where(bool), fresh, Progress(0, 1))
    assert not at.always_solved and "none was dropped" in at.warnings[0]


def test_a_steps_metrics_describe_what_a_selection_dropped_too():
    async def by_place(group):
        placed = (with_rewards(t, place=g) for g, t in enumerate(group.trajectories))
        return replace(
            group, chains=tuple((replace(t, reward=t.rewards["place"]),) for t in placed)
        )

    trainer, start = warm_started()
    stage = stages(by_place, rstar2.resample_on_correct(threshold=1))
    halving = replace(trainer, stage=stage, group_size=2)
    _, _, groups, metrics = asyncio.run(halving.step(trainer.trainee.init(start), Progress(0)))
    assert {t.rewards["place"] for group in groups for t in group.trajectories} == {1}
    assert metrics["reward/place"] == 0.5


def test_any_config_can_turn_both_parts_on():
    config = api.load_config(
        "quickstart:smoke", {"grpo.selection": "lowest", "curriculum.hard_from": 1}
    )
    trainer = asyncio.run(methods.build_trainer(config, build_suite(config)))
    assert trainer.group_size == 2 * config.grpo.group_size and trainer.schedule


def test_a_trainer_built_by_hand_is_said_to_lack_them(caplog):
    config = from_fields({"grpo.selection": "sample"})
    trainer = warm_started()[0]
    config = with_plugins(config, method=lambda config, suite: warm_started()[0])
    assert asyncio.run(methods.build_trainer(config, suite_where(bool))) is trainer
    assert "without the parts of rstar2" in caplog.text


@needs_isolation
def test_an_unfinished_episode_is_not_paid():
    assert_unfinished_is_unpaid(build_suite(api.load_config("rstar2:smoke")))


@needs_isolation
@pytest.mark.slow
def test_a_smoke_run_trains_and_is_tested(tmp_path):
    summary = asyncio.run(api.train(api.load_config("rstar2:smoke", tiny.BRIEF_RUN), tmp_path))
    assert summary["eval"]["warm_start"]["n"] == summary["eval"]["final"]["n"] == 4
    (step,) = read_metrics(tmp_path)
    assert step["groups"] == 2 and "reward/verifier" in step


@pytest.mark.parametrize(
    "change",
    [
        {"curriculum.until": "5,2"},
        {"curriculum.max_tokens": "8"},
        {"curriculum.max_turns": "1,99"},
        {"curriculum.until": "a,b"},
        {"grpo.selection": "sample", "reward.weights.ruler": 1},
    ],
)
def test_stages_that_make_no_sense_are_refused(change):
    with pytest.raises(InputError, match="The config field"):
        from_fields(STAGES | change)
