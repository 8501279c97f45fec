import asyncio
import collections
import itertools
from dataclasses import replace

import pytest

from grpo_jax.methods.rstar2 import penalty, resample_on_correct
from grpo_jax.stages.advantages import advantages
from grpo_jax.stages.base import chain
from grpo_jax.types import Conversation, Group, Message, Task, Trajectory


def attempt(name, reward, errors=(False,), answer=r"\boxed{1}", status="answered"):
    steps = [(Message("assistant"), Message("tool", is_error=failed)) for failed in errors]
    messages = (*itertools.chain(*steps), Message("assistant", answer))
    scores = {"rewards": {"success": float(reward == 1)}, "reward": reward}
    return Trajectory((Conversation(messages),), answer, status, notes={"name": name}, **scores)


def through(stage, attempts, seeds):
    async def run():
        chains = tuple((one,) for one in attempts)
        return [await stage(Group((Task("t", "?"),), chains, seed)) for seed in range(seeds)]

    return [group.trajectories for group in asyncio.run(run())]


def frequencies(stage, attempts, seeds=4000):
    kept = itertools.chain(*through(stage, attempts, seeds))
    counts = collections.Counter(one.notes["name"] for one in kept)
    return [counts[one.notes["name"]] / seeds for one in attempts]


@pytest.mark.parametrize(
    ("episode", "expected"),
    [
        (attempt("", 1), 0),
        (attempt("", 1, errors=()), 0.5),
        (attempt("", 1, errors=(True, False, False, False)), 0.25),
        (attempt("", 1, answer="1"), 0),
        (attempt("", 1, answer=r"\boxed{1} \boxed{1}"), 0.5),
        (attempt("", 1, answer="<answer>1</answer>" * 9), 1),
        (attempt("", 0, errors=(True,), answer="", status="truncated"), 2),
    ],
)
def test_the_penalty(episode, expected):
    assert penalty(episode) == expected


@pytest.mark.parametrize("failures", range(9))
def test_half_of_the_failures_are_kept_and_successes_fill_the_rest(failures):
    attempts = [attempt(str(i), float(i >= failures)) for i in range(8)]
    for kept in through(resample_on_correct(), attempts, 5):
        assert len({one.notes["name"] for one in kept}) == 4
        assert sum(not one.reward for one in kept) == failures // 2


def test_keep_frequencies_follow_the_formula():
    successes = [attempt("clean", 1), attempt("half", 1, (True, False)), attempt("all", 1, (True,))]
    failures = [attempt("a", 0), attempt("b", 0, (True,)), attempt("c", 0, ())]
    weights = [1 / (cost + 0.1) for cost in (0, 0.5, 1)]
    total, expected = sum(weights), [0.0] * 3
    for first, second in itertools.permutations(range(3), 2):  # Two draws, without replacement.
        for drawn in (first, second):
            expected[drawn] += weights[first] / total * weights[second] / (total - weights[first])
    found = frequencies(resample_on_correct(), successes + failures)
    assert found == pytest.approx([*expected, 1 / 3, 1 / 3, 1 / 3], abs=0.025)


def test_the_released_rule_keeps_the_lowest_and_breaks_ties_evenly():
    attempts = [attempt("clean", 1), *(attempt(n, 1, ()) for n in "ab"), attempt("bad", 1, (True,))]
    found = frequencies(resample_on_correct("lowest"), attempts, 1000)
    assert found == pytest.approx([1, 0.5, 0.5, 0], abs=0.05)


def test_a_threshold_makes_successes_of_a_judges_scores():
    attempts = [attempt("a", 0.9, (True,)), attempt("b", 0.7), attempt("c", 0.6), attempt("d", 0.1)]
    found = frequencies(resample_on_correct("lowest", threshold=0.7), attempts, 1000)
    assert found == pytest.approx([0, 1, 0.5, 0.5], abs=0.05)


def test_a_threshold_takes_an_unfinished_episode_for_a_failure():
    attempts = [attempt("cut", 1.0, status="truncated")] * 4 + [attempt("whole", 1.0)] * 4
    for kept in through(resample_on_correct("lowest", 0.5), attempts, 5):
        assert sum(episode.status == "truncated" for episode in kept) == 2


def test_what_has_no_reward_is_dropped_first():
    scored = [attempt("a", 0), attempt("b", 0)]
    unscored = [replace(attempt(name, 1), reward=None) for name in "cd"]
    assert frequencies(resample_on_correct(), scored + unscored, 20) == [1, 1, 0, 0]


def test_advantages_are_among_those_kept():
    attempts = [attempt(str(i), float(i >= 3)) for i in range(8)]
    (kept,) = through(chain(resample_on_correct(), advantages(divide_by_std=False)), attempts, 1)
    assert sorted(one.advantage for one in kept) == [-0.75, 0.25, 0.25, 0.25]
