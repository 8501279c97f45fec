import asyncio
import collections
from dataclasses import replace

import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.tasks.helpdesk import helpdesk_suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.types import InputError, Options

SIZES = {"train": 900, "validation": 360, "test": 360}
PARAMETER = {"mail": "subject", "ticket": "id", "web": "product"}


@pytest.fixture(scope="module")
def suite():
    return helpdesk_suite(seed=0, sizes=SIZES)


def entities(tasks):
    return {key for task in tasks for _, key in task.reference["calls"]}


def wording(task):
    return task.prompt.replace(task.reference["calls"][0][1], "{}")


def demonstrations(suite, kind):
    async def write():
        return [await suite.demonstrate(task, kind, 0) for task in suite.train]

    return asyncio.run(write())


def play(suite, task, calls, answer):
    replies = iter([*(calling(tool, **{PARAMETER[tool]: key}) for tool, key in calls), answer])

    async def episode():
        async with suite.environment.open(task) as session:
            agent = ToolLoop(ScriptedModel(lambda _: next(replies)))
            return await agent(task.blind(), session, None, Options())

    return asyncio.run(episode())


def test_tasks_depend_on_the_seed_and_not_on_the_other_splits(suite):
    assert helpdesk_suite(seed=0, sizes=SIZES | {"train": 5}).test == suite.test
    assert helpdesk_suite(seed=1, sizes=SIZES).test != suite.test


def test_splits_are_balanced_and_share_no_entity(suite):
    splits = [suite.train, suite.validation, suite.test]
    for tasks in splits:
        counts = collections.Counter(task.family for task in tasks)
        assert set(counts.values()) == {len(tasks) // 9}
        assert len({task.prompt for task in tasks}) == len(tasks)
    pools = [entities(tasks) for tasks in [*splits, suite.stream(500, 0)]]
    assert len(set.union(*pools)) == sum(map(len, pools))


def test_a_quarter_of_held_out_wordings_are_unseen(suite):
    seen = set(map(wording, suite.train))
    validation, test, stream = (
        [wording(task) for task in tasks if wording(task) not in seen]
        for tasks in (suite.validation, suite.test, suite.stream(1000, 0))
    )
    assert len(validation) == len(test) == 90
    assert not set(validation) & set(test)
    assert set(stream) == set(test)


def test_no_answer_can_be_guessed(suite):
    counts = collections.Counter((task.family, task.reference["answer"]) for task in suite.train)
    assert max(counts.values()) < 0.2 * len(suite.train) / 9


@pytest.mark.parametrize("n", [0, 1, 200, 1000])
def test_a_fifth_of_the_stream_repeats(suite, n):
    stream = suite.stream(n, 3)
    assert stream == suite.stream(n, 3)
    assert len({task.id for task in stream}) == n
    assert len({task.prompt for task in stream}) == n - n // 5


def test_some_queries_are_far_more_popular(suite):
    counts = collections.Counter(task.prompt for task in suite.stream(1000, 0))
    assert max(counts.values()) > 15


def test_correct_demonstrations_earn_the_full_reward(suite):
    for task, trajectory in zip(suite.train, demonstrations(suite, "correct"), strict=True):
        verdict = suite.verify(task, trajectory)
        assert (verdict.success, verdict.reward, verdict.right_tools) == (True, 1, True)


def test_a_misspelt_kind_of_demonstration_is_refused(suite):
    with pytest.raises(InputError, match="'format' or 'correct'"):
        demonstrations(suite, "fromat")


def test_format_demonstrations_are_right_only_by_chance(suite):
    written = demonstrations(suite, "format")
    wrong_tool = sum(any(m.is_error for m in trajectory.messages) for trajectory in written)
    assert wrong_tool / len(written) == pytest.approx(0.25, abs=0.05)
    solved = collections.Counter(
        task.family
        for task, trajectory in zip(suite.train, written, strict=True)
        if suite.verify(task, trajectory).success
    )
    assert len(solved) == 9
    assert max(solved.values()) < 0.4 * len(written) / 9


def test_rewards_rank_progress(suite):
    task = next(task for task in suite.train if task.family == "mail_ticket_status")
    calls, answer = task.reference["calls"], task.reference["answer"]
    best_first = [
        play(suite, task, calls, f" {answer.upper()}."),
        play(suite, task, [("web", "nothing"), *calls], answer),
        play(suite, task, calls * 4, answer),
        play(suite, task, calls, f"Ann, {answer}"),
        play(suite, task, calls[:1], answer),
        play(suite, task, [], answer),
    ]
    verdicts = [suite.verify(task, trajectory) for trajectory in best_first]
    assert [v.reward for v in verdicts] == pytest.approx([1, 0.95, 0.8, 0.2, 0.1, 0])
    assert [v.success for v in verdicts] == [True, True, True, False, False, False]
    assert [v.right_tools for v in verdicts] == [True, False, False, True, False, False]
    assert not suite.verify(task, replace(best_first[0], status="truncated")).success


@pytest.mark.parametrize("n", [-1, 10**6])
def test_an_impossible_size_is_refused(n):
    with pytest.raises(InputError, match="distinct test questions"):
        helpdesk_suite(seed=0, sizes=SIZES | {"test": n})
