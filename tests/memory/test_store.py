"""The contract of a store, which each back end must keep."""

import contextlib
import random
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace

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
def memory(request, place):
    with contextlib.closing(Store(place, Counting())) as store:
        yield store if request.param == "store" else store.fork()


def test_search_is_nearest_first_within_a_partition_and_kind(memory):
    hostile = "x'); DROP TABLE entries; --"
    for query in ("the weather in Rome", "who owns ticket 12", hostile):
        memory.add(entry(query))
    memory.add(entry("who owns ticket 13", partition="other"))
    memory.add(entry("who owns ticket 13", kind="skill"))
    assert found(memory, "who owns ticket 13", 1) == ["who owns ticket 12"]
    assert len(found(memory, "")) == 3
    assert found(memory, hostile, 1) == [hostile]
    assert memory.search("empty", "case", "who", 3) == []


def test_an_entry_is_kept_once(memory):
    for added in (entry("q", n=1), entry("q", n=1), entry("q", n=2), entry("q", reward=0, n=1)):
        memory.add(added)
    assert len(found(memory, "q")) == 3


def test_half_a_character_is_stored_and_searched_for(memory):
    memory.add(entry("other"))
    memory.add(entry("cut \ud83d", said="\ud83d"))
    (hit,) = memory.search("p", "case", "cut \ud83d", 1)
    assert hit.entry.query.startswith("cut") and hit.entry.payload == {"said": "\ud83d"}


def test_a_query_may_be_long_and_hold_nul(place):
    store = Store(place, Counting())
    queries = ["a\0b", "a", random.Random(0).randbytes(20_000).hex()]
    for query in queries:
        store.add(entry(query, said=query))
    for query in queries:
        assert found(store, query, 1) == [query]
        assert [e.payload for e in store.last_of("p", "case", query, 5)] == [{"said": query}]
    assert store.forget(partition="p") == 3 and store._run("SELECT * FROM vectors") == []


def test_a_replacement_can_depend_on_the_stored_kind(place):
    store = Store(place, Counting())
    store.add(unrated := Entry("p", "unrated", "q", {}, 0.0, "id"))
    assert store.replace(rated := replace(unrated, kind="case", reward=1.0), if_kind="unrated")
    assert not store.replace(replace(unrated, kind="failure"), if_kind="unrated")
    assert not store.replace(replace(rated, id="gone"))
    assert store.entries() == [rated] and store.newest("p", ["unrated", "case"], 5) == [(2, "id")]


def test_a_request_reads_the_state_once(place):
    store, other = Store(place, Counting()), Store(place, Counting())
    store.add(entry("q"))
    assert found(store, "q") == ["q"]
    before = store.database.round_trips
    with store.as_of_now():
        assert not store.forgotten_since(store.forgets).notices and store.erasures == 0
        assert store.newest("p", "case", 5, after=store.position) == []
        assert len(store.nearest("p", "case", "q", 5)) == 1
    assert store.database.round_trips == before + 2
    other.forget(containing="q")
    with store.as_of_now():
        assert store.forgotten_since(0).notices and found(store, "q") == []


def test_a_reward_must_be_finite(memory):
    with pytest.raises(InputError, match="finite"):
        memory.add(entry("q", reward=float("nan")))


def test_forks_keep_their_additions_until_committed(place):
    store = Store(place, Counting())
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


def test_a_query_is_embedded_once_ever(place):
    embedder = Counting()
    for n in range(2):
        with contextlib.closing(Store(place, embedder)) as store:
            store.add(entry("q", n=n))
            store.fork().add(entry("q", forked=True))
            assert found(store, "q") == ["q"] * (n + 1)
    assert embedder.texts == ["q"]


def test_rewinding_forgets_what_came_after_the_checkpoint(place):
    store = Store(place, Counting(), for_run=True)
    store.add(entry("kept"))
    checkpoint = store.position
    store.add(entry("lost"))
    assert found(store, "lost") == ["lost", "kept"]
    store.rewind(checkpoint)
    assert Store(place, Counting()).entries() == [entry("kept")]
    store.add(entry("next"))
    store.add(entry("lost"))
    assert [e.query for e in store.entries()] == ["kept", "next", "lost"]
    assert found(store, "next", 1) == ["next"]
    with pytest.raises(InputError, match="holds 3"):
        store.rewind(4)


def test_a_store_remembers_its_first_caller(place):
    assert [Store(place, Counting()).claim(caller) for caller in "aba"] == [True, False, True]


@pytest.mark.slow
def test_a_large_store_finds_its_entries(place):
    store = Store(place, Counting(), exact_below=256)
    for n in range(300):
        store.add(entry(f"question {n} of {n * n}"))
    store.wait_for_index("p", "case")
    assert found(store, "question 17 of 289", 1) == ["question 17 of 289"]


def test_a_file_that_cannot_be_used_is_refused(path):
    Store(path, Counting()).close()
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format 99"):
        Store(path, Counting())
    path.write_text("not a database, but long enough to be taken for one " * 9)
    with pytest.raises(InputError, match="Cannot open"):
        Store(path, Counting())


def test_another_embedder_embeds_everything_again(place):
    class Reversed(Counting):
        def embed(self, texts):
            return super().embed(texts)[:, :100:-1]

    old = Store(place, Counting())
    for query in ("the weather in Rome", "who owns ticket 12"):
        old.add(entry(query))
    new = Store(place, Reversed("another"))
    assert found(new, "who owns ticket 13") == ["who owns ticket 12", "the weather in Rome"]
    assert Store(place).embedder_name == "another"
    with pytest.raises(InputError, match="re-embedded"):
        old.add(entry("late"))


def test_what_is_forgotten_leaves_every_byte_of_the_files_and_every_index(path):
    store, other = Store(path, Counting()), Store(path, Counting())
    for query in ("kept", "zebra secret"):
        store.add(entry(query))
    assert found(other, "zebra secret") == ["zebra secret", "kept"]
    assert store.forget([store.entries()[1].id, "unknown"]) == 1
    written = b"".join(file.read_bytes() for file in path.parent.iterdir())
    assert b"kept" in written and b"zebra" not in written
    assert Counting().embed(["zebra secret"])[0].tobytes() not in written
    assert found(other, "zebra secret") == ["kept"]


def test_the_cap_evicts_failures_first_and_then_the_least_used(place):
    store = Store(place, Counting(), max_entries=10)
    store.add(entry("useful"))
    store.note_use(store.entries()[0].id)
    for n in range(200):
        store.add(entry(f"question {n}", reward=n % 2))
        assert len(found(store, "question 1", 20)) == len(store.entries()) <= 10
    assert {"useful", "question 199", "question 191"} <= set(found(store, "useful"))


def test_entries_expire(place, monkeypatch):
    store, now = Store(place, Counting(), max_age_days=2), time.time()
    for day, query in enumerate(["old", "new"]):
        monkeypatch.setattr(time, "time", lambda day=day: now + day * 86_400)
        store.add(entry(query))
    monkeypatch.setattr(time, "time", lambda: now + 2.5 * 86_400)
    assert found(store, "old") == ["new"]


WRITER = """
import itertools, sys
from grpo_jax.memory.store import Store
from grpo_jax.types import Entry
store = Store(sys.argv[1], "hashing")
for n in itertools.count():
    store.add(Entry("p", "case", f"{sys.argv[2]} {n}", {"filler": "x" * 9000}, 1.0))
    print(f"{sys.argv[2]} {n}", flush=True)
"""


@pytest.mark.slow
def test_every_acknowledged_write_survives_kill_9(place):
    acknowledged = set()
    for round in range(3):
        command = [sys.executable, "-c", WRITER, str(place)]
        writers = [
            subprocess.Popen([*command, f"{name}{round}"], stdout=subprocess.PIPE, text=True)
            for name in "ab"
        ]
        for writer in writers:
            lines = [writer.stdout.readline() for _ in range(20 + 7 * round)]
            writer.kill()
            acknowledged |= {line.strip() for line in [*lines, *writer.stdout] if line[-1] == "\n"}
            writer.wait()
        with contextlib.closing(Store(place)) as store:
            assert acknowledged <= set(found(store, "a", 10**6))
