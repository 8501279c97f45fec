import shutil
import sqlite3

import pytest

from grpo_jax.memory.store import Store
from tests.reuse.test_engine import ADAPTED, MODEL, Desk


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    desk = Desk(folder := tmp_path_factory.mktemp("trained"))
    ids = desk.warm(50)
    (said,) = desk.ask("Who owns 500?").conversations
    chance = desk.reuse.decide(said.messages[:2], said.tools, "m").chance
    desk.reuse.close()
    return folder, ids, said, chance


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def saved(folder):
    with sqlite3.connect(folder / "memory.sqlite") as file:
        return file.execute("SELECT count(*) FROM learned").fetchone()[0]


def test_the_first_request_after_a_restart_is_adapted_with_no_training(trained, folder):
    desk, (_, _, said, chance) = Desk(folder, background=True), trained
    assert desk.actions("Who owns 500?") == ADAPTED
    desk.reuse.wait()
    assert desk.reuse.decide(said.messages[:2], said.tools, "m").chance == pytest.approx(chance)
    assert desk.reuse.trainings() == 0
    desk.reuse.close()


def test_learning_goes_on_after_a_restart(folder):
    desk = Desk(folder)
    for i in range(10):
        desk.learn(f"Who owns {100 + i}?")
    assert desk.reuse.trainings() == 1 and desk.actions("Who owns 500?") == ADAPTED


def test_a_restart_keeps_to_a_tighter_budget_and_to_changed_tools(folder):
    assert Desk(folder, error_budget=0.01).actions("Who owns 500?") == MODEL
    assert Desk(folder).actions("Who owns 500?", ticket_doc="Now by archive number.") == MODEL


def test_forgetting_reaches_what_was_saved(trained, folder):
    assert saved(folder) == 1
    Store(folder).forget(trained[1][1:])
    assert saved(folder) == 0
    assert Desk(folder).actions("Who owns 500?") == MODEL


def test_a_damaged_training_is_done_again(trained, folder):
    store = Store(folder)
    partition = store.get(trained[1][0]).entry.partition
    data = store.learned.load(partition, "adapter")
    store.learned.save(partition, "adapter", data | {"crfs": [1]}, store.erasures)
    desk = Desk(folder)
    assert desk.actions("Who owns 500?") == ADAPTED and desk.reuse.trainings() == 1


def test_an_added_constraint_goes_to_the_model_though_every_label_was_right(folder):
    desk = Desk(folder)
    assert desk.actions("Who formerly owns 500?") == desk.actions("Who owns 500 jointly?") == MODEL


def test_queries_of_a_new_kind_do_not_stop_the_known_ones_being_served(folder):
    desk = Desk(folder)
    for i in range(12):
        desk.learn(f"Say {i}.", reply=lambda _: "No.")
    assert desk.reuse.stats()["drifts"] == 0
    assert desk.actions("Who owns 500?") == ADAPTED
