"""Of the processes that share a store, one trains a partition and the others load the result."""

import pytest

from grpo_jax.memory.store import Store
from grpo_jax.reuse.lookups.pool import Lookups
from grpo_jax.types import StoreUnavailable
from tests import postgres
from tests.reuse.test_engine import ADAPTED, MODEL, Desk
from tests.reuse.test_lookups import Customer


@pytest.fixture
def place():
    return postgres.shared().new_database()


@pytest.mark.slow
def test_replicas_train_as_often_as_one_and_all_serve(place):
    desks = [Desk(place) for _ in range(3)]
    ids = [desks[i % 3].learn(f"Who owns {i}?") for i in range(50)]
    assert [desk.actions("Who owns 500?") for desk in desks] == 3 * [ADAPTED]
    assert sum(desk.reuse.trainings() for desk in desks) == 4  # At 20, 30, 40 and 50 episodes.

    # A served episode that fails on one replica has its branch audited on another.
    desks[0].learn("Who owns 501?", reward=0)
    assert desks[1].actions("Who owns 502?") == MODEL and desks[1].reuse.stats()["audit"]

    desks[0].store.forget(ids[1:])
    assert [desk.actions("Who owns 500?") for desk in desks] == 3 * [MODEL]


def test_training_waits_for_the_lock_and_outlasts_an_outage(tmp_path, monkeypatch):
    def unavailable(*_):
        raise StoreUnavailable("It is down.")

    desk = Desk(tmp_path)
    partition = desk.store.get(desk.learn("Who owns 0?")).entry.partition
    with Store(tmp_path).learned.training(partition, "adapter"):  # Its holder saves nothing.
        for i in range(1, 25):
            desk.learn(f"Who owns {i}?")
    assert desk.reuse.trainings() == 0
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(desk.store, "nearest", unavailable)
        desk.reuse.wait()
    desk.reuse.wait()
    assert desk.reuse.trainings() == 1


@pytest.mark.slow
def test_a_drift_outlasts_a_training_that_began_before_it(tmp_path, monkeypatch):
    finder, trainer = desks = [Desk(tmp_path), Desk(tmp_path)]
    for i in range(49):
        trainer.learn(f"Who owns {i}?")
    assert [desk.actions("Who owns 500?") for desk in desks] == 2 * [ADAPTED]
    (finding,), (training,) = finder.reuse._learners, trainer.reuse._learners
    fit = training._fit_policy
    monkeypatch.setattr(training, "_fit_policy", lambda: finding._back_off() or fit())
    training._train()
    finder.reuse.wait()
    assert [desk.actions("Who owns 501?") for desk in (*desks, Desk(tmp_path))] == 3 * [MODEL]


@pytest.mark.slow
def test_look_ups_are_trained_once_too(tmp_path):
    replicas = [Lookups(Store(tmp_path), background=False, audit_rate=0) for _ in range(3)]
    for n in range(14):
        Customer(n).teach(replicas[n % 3])
    assert sum(lookups.trainings for lookups in replicas) == 1
    request = Customer(50).request()
    proposals = {lookups.propose(request, "new").code for lookups in replicas}
    assert len(proposals) == 1 and "too_little_learned" not in proposals
