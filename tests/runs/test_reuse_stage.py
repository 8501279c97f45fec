import contextlib
import sqlite3
import time
import types
from dataclasses import replace

import pytest

from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.records import Record
from grpo_jax.memory.store import Store
from grpo_jax.runs.memory import open_store
from grpo_jax.training.checkpoint import Progress
from grpo_jax.types import Entry


def entry(id, kind="case"):
    return Entry("p", kind, id, {}, 1.0, id)


def resume(folder, position, memory_use="shared", was_finished=False):
    at = None if position is None else Progress(0, memory_position=position)
    rollout = types.SimpleNamespace(memory_use=memory_use)
    return open_store(folder, load_embedder("hashing"), at, rollout, was_finished)


def ids(store):
    return [stored.id for stored in store.entries()]


def test_a_resume_rewinds_only_what_the_run_alone_wrote(tmp_path):
    run, other = resume(tmp_path, None), Store(tmp_path)
    for id in ("saved", "rated"):
        run.add(entry(id))
    checkpoint = run.position
    run.add(entry("unsaved"))
    other.add(entry("live"))
    other.add_records([Record(entry("imported"), 1.0, 1.0)])
    other.replace(replace(entry("rated"), reward=0.0))
    for id in ("asked too", "imported too", "unsaved too"):
        run.add(entry(id))
    other.add(entry("asked too"))
    other.add_records([Record(entry("imported too"), 1.0, 1.0)])

    kept = ["saved", "live", "imported", "rated", "asked too", "imported too"]
    for _ in range(2):  # It dies again before its next checkpoint.
        run = resume(tmp_path, checkpoint)
        assert ids(run) == kept and run.get("rated").entry.reward == 0
        for id in ("unsaved", "live"):
            run.add(entry(id))
    checkpoint = run.position
    other.add(entry("later"))
    assert ids(resume(tmp_path, checkpoint)) == [*kept, "unsaved", "later"]


@pytest.mark.parametrize(
    ("after", "how", "gone"),
    [
        (["case", "skill", "success", "case"], {}, 2),
        (["case", "imported", "case"], {}, 1),
        (["case", "success"], {"was_finished": True}, 0),
        (["case"], {"memory_use": "unused"}, 0),
    ],
)
def test_format_1_rewinds_only_what_would_change_the_run(tmp_path, after, how, gone):
    store, now = Store(tmp_path, "hashing"), time.time()
    store.add_records(
        Record(entry(str(n), kind), 1.0 if kind == "imported" else now + n, now)
        for n, kind in enumerate(["case", *after])
    )
    before = ids(store)
    with contextlib.closing(sqlite3.connect(store.file)) as database, database:
        database.execute("UPDATE entries SET by_run = NULL")  # As the migration leaves them.
    assert ids(resume(tmp_path, 1, **how)) == [before[0], *before[1 + gone :]]
