"""What a database promises on each back end, and how PostgreSQL's failures are met."""

import concurrent.futures
import contextlib
import logging
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

from grpo_jax.memory.database import Database, Format
from grpo_jax.memory.store import Store
from grpo_jax.types import Entry, InputError, StoreUnavailable
from tests import postgres

NOTES = Format("book of notes", 1, ("CREATE TABLE notes (note TEXT)",), "SELECT note FROM notes")
ADD, READ = "INSERT INTO notes VALUES (?)", "SELECT note FROM notes ORDER BY note"


def entry(query, partition="p"):
    return Entry(partition, "case", query, {}, 1.0)


def found(store, query):
    return [hit.entry.query for hit in store.search("p", "case", query, 1000)]


def together(n, work):
    barrier = threading.Barrier(n)
    with concurrent.futures.ThreadPoolExecutor(n) as threads:
        return list(threads.map(lambda i: (barrier.wait(), work(i))[1], range(n)))


def once_available(work):
    for _ in range(600):
        with contextlib.suppress(StoreUnavailable):
            return work()
        time.sleep(0.05)
    return work()


@pytest.fixture
def notes(place):
    with contextlib.closing(Database(place, NOTES)) as database:
        yield database


@pytest.fixture(scope="module")
def server():
    with postgres.new_server() as started:
        yield started


def test_a_batch_or_a_transaction_commits_whole_or_not_at_all(notes):
    before = notes.statements, notes.round_trips
    assert notes.batch((ADD, "a"), (READ,)) == [[], [("a",)]]
    assert (notes.statements, notes.round_trips) == (before[0] + 2, before[1] + 1)
    with pytest.raises(Exception, match="syntax"):
        notes.batch((ADD, "b"), ("INSERT nonsense",))
    with pytest.raises(KeyError), notes.transaction():
        notes.run(ADD, "c")
        raise KeyError
    with notes.durably(), notes.transaction(in_turn=False):
        notes.run(ADD, "d")
    assert notes.run(READ) == [("a",), ("d",)]


@pytest.mark.parametrize("text", ["a\0b", "\x01\x02\x01\x03\0", "\\x00 \\ ? %s $1 '", '{é,"}', ""])
def test_any_text_comes_back_and_is_found(notes, text):
    notes.batch((ADD, text), (ADD, "a"))
    for where, value in [("note = ?", text), ("note IN ?", [text]), ("key(note) IN ?", [text])]:
        assert notes.run(f"SELECT note FROM notes WHERE {where}", value) == [(text,)]


def test_processes_that_start_together_create_and_migrate_once(place):
    newer = NOTES._replace(version=2, migrations={1: ("INSERT INTO notes VALUES ('migrated')",)})
    for format in (NOTES, newer):
        together(4, lambda _, format=format: Database(place, format, (ADD, "first")).close())
    with contextlib.closing(Database(place, newer)) as database:
        assert database.run(READ) == [("first",), ("migrated",)]
    with pytest.raises(InputError, match="has format 2"):
        Database(place, NOTES)


def test_a_missing_store_is_not_created_for_a_reader(place):
    for _ in range(2):
        with pytest.raises(InputError, match="There is no memory"):
            Store(place, create=False)


def test_a_lock_has_one_holder(notes, place):
    with contextlib.closing(Database(place, NOTES)) as other:
        with notes.try_lock("a") as first, other.try_lock("a") as second, other.try_lock("b") as b:
            assert (first, second, b) == (True, False, True)
        with other.try_lock("a") as later:
            assert later


HOLDER = """
import sys
from grpo_jax.memory.store import Store
with Store(input(), "hashing").learned.training("p", "adapter") as is_mine:
    print(is_mine, flush=True)
    input()
"""


@pytest.mark.slow
def test_a_training_lock_dies_with_its_process(place):
    def is_free():
        with store.learned.training("p", "adapter") as is_mine:
            return is_mine

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        contextlib.closing(Store(place, "hashing")) as store,
        subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder,
    ):
        print(place, file=holder.stdin, flush=True)
        assert holder.stdout.readline() == "True\n" and not is_free()
        holder.send_signal(signal.SIGKILL)
        assert any(is_free() or time.sleep(0.05) for _ in range(600))


def test_an_index_misses_nothing_that_others_write_meanwhile(place):
    def work(i):
        with contextlib.closing(Store(place, "hashing")) as writer:
            for n in range(25):
                writer.add(entry(f"{i} {n}"))
                assert f"{i} {n}" in found(reader, "1")

    with contextlib.closing(Store(place, "hashing")) as reader:
        together(4, work)
        assert len(found(reader, "1")) == reader.position == 100


@pytest.mark.parametrize(
    "name",
    [
        "postgresql+psycopg://me:hunter2@127.0.0.1:1/db",
        "mysql://me:hunter2@127.0.0.1:1/db",
        " postgresql://me:hunter2@127.0.0.1:1/db",
        "host=127.0.0.1 port=1 password=hunter2",
        Path("postgresql://me:hunter2@127.0.0.1:1/db"),
        "postgresql://me:x@hunter2@127.0.0.1:1/db",
        "postgresql://me:hunter2/x@127.0.0.1:1/db",
        "postgresql://me:hunter2%zz@127.0.0.1:1/db",
        "postgresql://me:hunter2@127.0.0.1:1/db?nonsense=1",
    ],
)
def test_a_mistyped_url_is_refused_without_its_password(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError) as refused:
        Store(name, "hashing")
    assert "hunter2" not in "".join(traceback.format_exception(refused.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_database_that_cannot_be_used_says_why(server):
    url = server.new_database()
    for wrong, why in [
        (url.replace(server.password, f"{server.password}x"), "authentication failed"),
        (f"{url}x", "does not exist"),
        (server.new_database("OWNER admin"), "GRANT CREATE"),
        (server.new_database("OWNER proxy ENCODING LATIN1"), "ENCODING UTF8"),
    ]:
        with pytest.raises(InputError, match=why) as refused:
            Store(wrong, "hashing")
        assert server.password not in "".join(traceback.format_exception(refused.value))


@pytest.mark.slow
def test_a_search_path_keeps_two_stores_apart(server):
    url = f"{server.new_database()}?options=-csearch_path%3D"
    one, other = (Store(f"{url}{name}", "hashing") for name in ("one", "other"))
    one.add(entry("q"))
    assert (found(one, "q"), found(other, "q")) == (["q"], [])


@pytest.mark.slow
def test_a_store_outlives_a_crash_a_stop_and_a_hang(server, caplog):
    caplog.set_level(logging.DEBUG)
    store = Store(url := server.new_database(), "hashing")
    store.add(entry("kept"))
    server.restart(crash=True)
    assert found(store, "kept") == ["kept"]

    @contextlib.contextmanager
    def stopped():
        server.stop()
        yield
        server.start()

    for n, outage in enumerate([stopped, server.frozen]):
        with outage():
            for work in (lambda: store.add(entry("x")), store.counts, lambda: Store(url)):
                with pytest.raises(StoreUnavailable) as failed:
                    work()
                assert server.password not in "".join(traceback.format_exception(failed.value))
        once_available(lambda n=n: store.add(entry(f"after {n}")))
    assert {"kept", "after 0", "after 1"} <= set(found(store, "kept"))
    assert "is unavailable" in caplog.text and server.password not in caplog.text
    store.close()


@pytest.mark.slow
def test_a_long_statement_may_be_slow_but_not_hang(server, monkeypatch):
    with contextlib.closing(Database(server.new_database(), NOTES)) as notes, notes.patiently():
        assert notes.run("SELECT 1 FROM pg_sleep(2.2)") == [(1,)]
        with server.frozen(), pytest.raises(StoreUnavailable):
            monkeypatch.setattr("grpo_jax.memory.postgres_pool.WAIT_SECONDS", 0.1)
            notes.run(READ)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process do this")
def test_the_password_leaves_the_command_line():
    program = """from grpo_jax.memory.location import hide_password_from_ps
hide_password_from_ps()
print(open("/proc/self/cmdline").read(), len(__import__("sys").argv[1].split("*")))"""
    url = "--store=postgresql://me:hunter2@db/memory?password=hunter2&port=5"
    shown = subprocess.check_output([sys.executable, "-c", program, url], text=True)
    assert shown.endswith("--store=postgresql://me:*******@db/memory?password=*******&port=5\0 1\n")


@pytest.mark.slow
def test_many_slow_statements_use_up_one_wait(server):
    with contextlib.closing(Database(server.new_database(), NOTES)) as database:
        with pytest.raises(StoreUnavailable), database.waiting(0.25):
            for _ in range(3):
                database.run("SELECT 1 FROM pg_sleep(0.15)")
        assert once_available(lambda: database.run(READ)) == []


@pytest.mark.slow
def test_what_is_forgotten_leaves_the_servers_tables(server):
    store = Store(url := server.new_database(), "hashing")
    for query in ("aardvark kept", "zebra secret"):
        store.add(entry(query))
    server.run("ANALYZE", name := url.rpartition("/")[2])
    assert store.forget(containing="zebra") == 1
    server.run("CHECKPOINT")
    ((folder,),) = server.run(f"SELECT oid FROM pg_database WHERE datname = '{name}'")
    written = b"".join(file.read_bytes() for file in (server.data / f"base/{folder}").iterdir())
    assert b"aardvark" in written and b"zebra" not in written
    store.close()


@pytest.mark.slow
def test_a_forget_says_so_if_its_user_may_not_rewrite_the_tables(server):
    with contextlib.closing(Store(url := server.new_database(), "hashing")) as store:
        store.add(entry("zebra"))
    server.run(f"CREATE USER other PASSWORD '{server.password}'")
    server.run("GRANT pg_read_all_data, pg_write_all_data TO other")
    other = Store(server.url(url.rpartition("/")[2], "other"))
    with contextlib.closing(other), pytest.raises(InputError, match="tables' owner"):
        other.forget(containing="zebra")
