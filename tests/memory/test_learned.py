import io
import time

import numpy as np
import pytest

from grpo_jax.memory.store import Store
from grpo_jax.types import Entry


@pytest.fixture
def store(place):
    yield (store := Store(place, "hashing", max_age_days=2))
    store.close()


def test_a_model_comes_back_as_it_was_saved(store, place):
    data = {"weights": [np.eye(2, dtype=np.float32)], "blob": b"\0\xff", "limit": float("inf")}
    assert store.learned.save("p", "model", data, store.erasures)
    loaded = Store(place).learned.load("p", "model")
    np.testing.assert_array_equal(loaded.pop("weights")[0], data.pop("weights")[0], strict=True)
    assert loaded == data
    assert store.learned.load("other", "model") is None


def test_nothing_is_pickled_or_unpickled(store):
    with pytest.raises(TypeError, match="not JSON data"):
        store.learned.save("p", "model", {"code": print}, store.erasures)
    store.learned.save("p", "model", 1, store.erasures)
    np.savez(pickled := io.BytesIO(), np.frombuffer(b'{"\\u0000array": 1}', np.uint8), [{}])
    for damaged in (pickled.getvalue(), pickled.getvalue()[:40], b""):
        store._run("UPDATE learned SET data = ?", damaged)
        assert store.learned.load("p", "model") is None


def test_a_forget_deletes_the_models_and_stops_a_training_that_it_overlaps(store):
    before = store.erasures
    store.learned.save("p", "model", ["Ann Lee"], before)
    store.forget(containing="Ann Lee")
    assert not store.learned.save("p", "model", ["Ann Lee"], before)
    assert store.learned.load("p", "model") is None


def test_a_forget_deletes_the_sketches_of_its_entries_alone(store):
    for name in ("Ann", "Bob"):
        store.add(Entry("p", "case", f"I am {name}", {}, 1.0, name))
        store.sketches.put("scope", f"with {name}", "p", False, [name == "Bob"], keep=5)
        store.sketches.link(f"with {name}", [name])
        store.sketches.link(f"with {name}", ["another"])
    store.forget(containing="Ann", partition="p")
    assert store.sketches.read("scope") == [(2, [True])]


def test_served_conversations_do_not_crowd_out_the_audits(store):
    for n in range(6):
        store.sketches.put("scope", str(n), "p", n > 0, n, keep=2)
    assert [data for _, data in store.sketches.read("scope")] == [0, 4, 5]


def test_what_was_learned_expires_with_its_entries(store, monkeypatch):
    now = time.time()
    store.add(Entry("p", "case", "old", {}, 1.0))
    store.sketches.put("scope", "old", "p", False, [], keep=5)
    monkeypatch.setattr(time, "time", lambda: now + 86_400)
    for partition in ("p", "other"):
        store.learned.save(partition, "model", 1, store.erasures)
    monkeypatch.setattr(time, "time", lambda: now + 2.5 * 86_400)
    assert not store.entries()
    assert [store.learned.load(partition, "model") for partition in ("p", "other")] == [None, 1]
    assert not store.sketches.read("scope")
