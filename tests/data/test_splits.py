import pytest

from grpo_jax.data.splits import split_tasks
from grpo_jax.types import InputError, Task

TASKS = [Task(f"t{i}", f"question {i}", family=str(i // 4)) for i in range(200)]


def split(tasks=TASKS, given=None, **sizes):
    sizes = {"train": 999, "validation": 999, "test": 999} | sizes
    return split_tasks(tasks, lambda task: [task.family], given or {}, sizes, seed=0)


def test_tied_tasks_stay_together_and_none_is_lost():
    dealt = split()
    parts = [dealt.train, dealt.validation, dealt.test]
    assert [len(part) for part in parts] == [132, 16, 52]
    assert sum(len({task.family for task in part}) for part in parts) == 50


def test_sizes_move_no_task_between_splits():
    assert split(train=10, validation=2).test == split().test
    assert split(test=5).train == split().train


def test_given_splits_are_kept_but_for_a_question_that_the_test_asks(caplog):
    tasks = [*TASKS, Task("again", "Question  0", family="x")]
    dealt = split(tasks, {"t0": "test", "t1": "test", "t2": "validation", "t3": "validation"})
    assert {task.id for task in dealt.test} == {"t0", "t1"} and len(dealt.train) == 196
    assert "Left out 1 task(s), such as again" in caplog.text


def test_the_stream_repeats_itself_and_never_training():
    dealt = split(train=100)
    prompts = [task.prompt for task in dealt.stream(100, 1)]
    assert 60 < len(set(prompts)) < 90
    assert set(prompts).isdisjoint(task.prompt for task in dealt.train)
    with pytest.raises(InputError, match="there are 100"):
        dealt.stream(500, 1)


def test_too_few_unrelated_tasks_are_refused():
    with pytest.raises(InputError, match="leave 0 for the validation split"):
        split(TASKS[:4])
