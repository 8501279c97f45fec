import pytest

from grpo_jax import api
from grpo_jax.data.splits import NO_TASKS, TrainedTasks, already_trained, split_tasks
from grpo_jax.tasks.suite import build_suite
from grpo_jax.types import Task

SIZES = {"train": 999, "validation": 999, "test": 999}


def numbered(numbers):
    return [Task(f"row/{line}", f"Say {n}.", family=str(n // 2)) for line, n in enumerate(numbers)]


def deal(tasks, trained=NO_TASKS, seed=0, given=None):
    with already_trained(trained):
        return split_tasks(tasks, lambda task: [task.family], given or {}, SIZES, seed)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("numbers", [range(40), range(99, -1, -1), range(10, 50), range(0, 60, 2)])
def test_no_trained_task_nor_one_tied_to_it_is_held_out(numbers, seed):
    first = deal(numbered(range(40)))
    trained = TrainedTasks.of(first.train)
    branch = deal(numbered(numbers), trained, seed)
    held_out = [*branch.validation, *branch.test]
    assert not {task.family for task in held_out} & {task.family for task in first.train}
    assert len(branch.train) + len(held_out) == len(numbers)

    evaluated = deal(numbered(numbers), trained | TrainedTasks.of(branch.train), seed)
    assert (evaluated.validation, evaluated.test) == (branch.validation, branch.test)


def test_a_trained_task_that_the_file_calls_a_test_is_left_out():
    tasks = numbered(range(20))
    given = {task.id: "test" for task in tasks[:6]}
    assert {*map(repr, deal(tasks, TrainedTasks.of(tasks[:2]), 0, given).test)} == {
        *map(repr, deal(tasks[2:], NO_TASKS, 0, given).test)
    }


def test_data_that_was_all_trained_on_is_refused():
    tasks = numbered(range(20))
    with pytest.raises(api.InputError, match="trained on 20 of them, so add some new tasks"):
        deal(tasks, TrainedTasks.of(tasks))


def test_a_task_is_known_by_its_content():
    red, blue = (Task(name, "Is it  waterproof?", {"product": name}) for name in ("red", "blue"))
    trained = TrainedTasks.of([red])
    assert trained.among([red, blue]) == [True, False]
    edited = Task("row/9", "is it waterproof?", {"product": "red", "line": "9"}, reference="No")
    assert trained.among([edited, Task("red", "Is it new?", red.context)]) == [True, False]


def test_without_a_full_list_only_what_a_run_held_out_is_safe():
    tasks = numbered(range(4))
    trained = TrainedTasks.all_but(tasks[:1])
    assert trained.among(tasks) == [False, True, True, True]
    assert trained.among(numbered([7, 8])) == [False, False]  # Other data.


def test_generated_tasks_that_were_trained_on_are_dropped():
    config = api.load_config("quickstart:smoke")
    test = build_suite(config).test
    assert build_suite(config, TrainedTasks.of(test[:1])).test == test[1:]
    with pytest.raises(api.InputError, match="trained on 3 of the 4 test tasks"):
        build_suite(config, TrainedTasks.of(test[:3]))
