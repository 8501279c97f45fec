import contextlib
import sqlite3

import pytest

from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.types import Entry, InputError


class Counting:
    def __init__(self, name="hashing"):
        self.name, self.texts = name, []

    def embed(self, texts):
        self.texts += texts
        return load_embedder("hashing").embed(texts)


def entry(query, partition="p", kind="case", reward=1.0, **payload):
    return Entry(partition, kind, query, payload, reward)


def found(memory, query, k=10):
    return [hit.entry.query for hit in memory.search("p", "case", query, k)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "memory.sqlite"


@pytest.fixture(params=["store", "fork"])
def memory(request, path):
    with contextlib.closing(Store(path, Counting())) as store:
        yield store if request.param == "store" else store.fork()


def test_search_is_nearest_first_within_a_partition_and_kind(memory):
    hostile = "x'); DROP TABLE entries; --"
    for query in ("the weather in Rome", "who owns ticket 12", hostile):
        memory.add(entry(query))
    memory.add(entry("who owns ticket 13", partition="other"))
    memory.add(entry("who owns ticket 13", kind="skill"))
    assert found(memory, "who owns ticket 13", 1) == ["who owns ticket 12"]
    assert len(found(memory, "")) == 3
    assert memory.entries(query=hostile) == [entry(hostile)]
    assert memory.search("empty", "case", "who", 3) == []


def test_an_entry_is_kept_once(memory):
    for added in (entry("q", n=1), entry("q", n=1), entry("q", n=2), entry("q", reward=0, n=1)):
        memory.add(added)
    assert len(memory.entries()) == len(found(memory, "q")) == 3


def test_a_reward_must_be_finite(memory):
    with pytest.raises(InputError, match="finite"):
        memory.add(entry("q", reward=float("nan")))


def test_forks_keep_their_additions_until_committed(path):
    store = Store(path, Counting())
    store.add(entry("old"))
    first, second = store.fork(), store.fork()
    first.add(entry("first"))
    first.add(entry("old"))
    second.add(entry("second"))
    assert found(first, "first") == ["first", "old"]
    assert found(first.fork(), "old") == ["old", "first"]
    assert store.position == 1
    second.commit()
    first.commit()
    assert [e.query for e in store.entries()] == ["old", "second", "first"]
    assert first.entries() == store.entries()


def test_a_query_is_embedded_once_ever(path):
    embedder = Counting()
    for n in range(2):
        with contextlib.closing(Store(path, embedder)) as store:
            store.add(entry("q", n=n))
            store.fork().add(entry("q", forked=True))
            assert found(store, "q") == ["q"] * (n + 1)
    assert embedder.texts == ["q"]


def test_rewinding_forgets_what_came_after_the_checkpoint(path):
    store = Store(path, Counting())
    store.add(entry("kept"))
    checkpoint = store.position
    store.add(entry("lost"))
    assert found(store, "lost") == ["lost", "kept"]
    store.rewind(checkpoint)
    assert Store(path, Counting()).entries() == [entry("kept")]
    store.add(entry("next"))
    store.add(entry("lost"))
    assert [e.query for e in store.entries()] == ["kept", "next", "lost"]
    assert found(store, "next", 1) == ["next"]
    with pytest.raises(InputError, match="holds 3"):
        store.rewind(4)


def test_a_large_store_finds_its_entries(path):
    store = Store(path, Counting(), exact_below=256)
    for n in range(300):
        store.add(entry(f"question {n} of {n * n}"))
    assert found(store, "question 17 of 289", 1) == ["question 17 of 289"]


def test_a_file_that_cannot_be_used_is_refused(path):
    Store(path, Counting()).close()
    with pytest.raises(InputError, match="embedded with hashing"):
        Store(path, Counting("another"))
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format 99"):
        Store(path, Counting())
    path.write_text("not a database, but long enough to be taken for one " * 9)
    with pytest.raises(InputError, match="Cannot open"):
        Store(path, Counting())
