import asyncio
from dataclasses import replace

import jax
import pytest

from grpo_jax.methods import rstar2
from grpo_jax.runs.config import from_fields
from grpo_jax.tasks.suite import Suite
from grpo_jax.training.checkpoint import Progress
from grpo_jax.types import InputError, Verdict
from tests.training.test_loop import ENVIRONMENT, TASKS, warm_started

STAGES = {"curriculum.until": "2,5", "curriculum.max_tokens": "8,16", "curriculum.max_turns": "1,3"}


def suite_where(succeeds):
    def verify(task, episode):
        return Verdict(succeeds(task), 0, True)

    return Suite(ENVIRONMENT, TASKS, (), (), verify, None, None)


def test_limits_rise_by_step_to_the_agents_own():
    trainer, config, suite = warm_started()[0], from_fields(STAGES), suite_where(bool)
    staged = [rstar2.at_step(config, trainer, suite, Progress(0, step)) for step in range(6)]
    limits = [(t.rollout.options.max_tokens, t.rollout.agent.max_turns) for t in staged[:5]]
    assert limits == [(8, 1)] * 2 + [(16, 3)] * 3 and staged[5] is trainer


def test_the_last_stage_drops_what_is_always_solved_and_resets_the_optimiser():
    (trainer, start), config = warm_started(), from_fields({"curriculum.hard_from": 1})
    state, at, *_ = asyncio.run(trainer.step(trainer.trainee.init(start), Progress(0)))
    assert any(leaf.any() for leaf in jax.tree.leaves(state.optimizer))
    outcomes = iter([True] * 7 + [False])  # The second task fails at the last of 8 probes.
    suite = suite_where(lambda task: task is TASKS[0] or next(outcomes))
    assert asyncio.run(rstar2.enter(config, trainer, suite, state, replace(at, step=2)))[0] is state
    fresh, at = asyncio.run(rstar2.enter(config, trainer, suite, state, at))
    assert rstar2.at_step(config, trainer, suite, at).chains == [(TASKS[1],)]
    assert not any(leaf.any() for leaf in jax.tree.leaves(fresh.optimizer))

    _, at = asyncio.run(rstar2.enter(config, trainer, suite_where(bool), fresh, Progress(0, 1)))
    assert not at.always_solved and "none was dropped" in at.warnings[0]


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
