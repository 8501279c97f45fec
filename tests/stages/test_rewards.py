import asyncio
import math

import pytest

from grpo_jax.stages.advantages import advantages
from grpo_jax.stages.base import chain
from grpo_jax.stages.rewards import agreement, mix, overlong_penalty
from grpo_jax.stages.verify import verifier
from grpo_jax.types import (
    Conversation,
    Group,
    InputError,
    Message,
    Task,
    Trajectory,
    Usage,
    Verdict,
)
from tests.stages.groups import attempt, run


def test_each_task_of_a_chain_is_scored_and_compared_on_its_own():
    def verify(task, trajectory):
        right = trajectory.answer == task.reference
        return Verdict(right, 1.0 if right else 0.5, True)

    tasks = (Task("1", "", reference="a"), Task("2", "", reference="b"))
    chains = ((attempt("a"), attempt("b")), (attempt("x"), attempt("b")))
    stage = chain(verifier(verify), mix({"verifier": 2}), advantages(divide_by_std=False))
    group = asyncio.run(stage(Group(tasks, chains, counts={"groups": 1})))
    assert [[t.advantage for t in c] for c in group.chains] == [[0.5, 0.0], [-0.5, 0.0]]
    assert group.chains[1][0].rewards == {"verifier": 0.5, "success": 0.0}
    assert group.counts == {"groups": 3, "tied_groups": 1, "missing_rewards": 0}


def test_a_missing_reward_never_becomes_zero():
    rewards = [{"a": 1.0, "b": 0.5}, {"a": 1.0}, {"a": 1.0, "b": None}, {"a": math.nan, "b": 1.0}]
    group = run(mix({"a": 1, "b": 0.5, "unused": 0}), [attempt(rewards=r) for r in rewards])
    assert [t.reward for t in group.trajectories] == [1.25, None, None, None]


def test_the_length_penalty_ramps_over_the_buffer():
    def of_length(tokens):
        turns = (Message("assistant", usage=Usage(0, n)) for n in (tokens, 70))
        return Trajectory((Conversation(tuple(turns)),))

    group = run(overlong_penalty(100, 20), map(of_length, [10, 80, 85, 100, 150]))
    assert [t.rewards["length"] for t in group.trajectories] == [0, 0, -0.25, -1, -1]


def test_agreement_counts_the_pairs_that_the_truth_separates():
    rewards = [{"success": s, "ruler": r} for s, r in [(1, 0.5), (0, 0.2), (0, 0.5), (0, 0.9)]]
    group = run(agreement(), [attempt(rewards=r) for r in [*rewards, {"success": 1}]])
    assert group.counts == {"judge/pairs": 3, "judge/pairs_agreed": 1.5}
    group = run(agreement("success", "ruler", "n"), [attempt(rewards=r) for r in rewards])
    assert group.counts == {"n": 5, "n_agreed": 2.5}


@pytest.mark.parametrize(
    ("rewards", "expected", "tied"),
    [
        ([1, 0, 0, 0], [0.75 / 0.5001, *[-0.25 / 0.5001] * 3], 0),
        ([1, None, 0, math.nan], [0.5 / 0.7072068, None, -0.5 / 0.7072068, None], 0),
        ([0.81, 0.80], [0.005 / 0.1001, -0.005 / 0.1001], 0),
        ([0.1 + 0.2, 0.3], [0.0, 0.0], 1),
        ([0.7, None], [0.0, None], 1),
        ([None, None], [None, None], 1),
    ],
)
def test_advantages(rewards, expected, tied):
    group = run(advantages(), [attempt(reward=r) for r in rewards])
    assert [t.advantage for t in group.trajectories] == (
        expected if tied else pytest.approx(expected)
    )
    missing = expected.count(None)
    assert group.counts == {"groups": 1, "tied_groups": tied, "missing_rewards": missing}


@pytest.mark.parametrize(
    "build",
    [lambda: mix({"a": 0}), lambda: overlong_penalty(10, 0), lambda: advantages(min_gap=-1)],
)
def test_senseless_settings_are_refused(build):
    with pytest.raises(InputError):
        build()
