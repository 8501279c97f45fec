import os
import sqlite3
import stat

import pytest

from grpo_jax.memory import exchange
from grpo_jax.memory.sqlite import copy_store
from grpo_jax.memory.store import Store
from grpo_jax.serving.ledger import Ledger
from grpo_jax.types import Entry, InputError


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=[0o000, 0o022, 0o277])
def umask(request, tmp_path):
    usual = os.umask(request.param)
    yield
    os.umask(usual)


def test_all_that_is_created_is_its_owners_alone(tmp_path, umask):
    tmp_path.chmod(0o755)
    store, ledger = Store(tmp_path / "a/b", "hashing"), Ledger(tmp_path / "a/b")
    store.add(Entry("p", "case", "q", {}, 1.0))
    ledger.set_rollout(50)
    store.forget(containing="other")
    exchange.export_records(store, tmp_path / "all.jsonl")
    copy_store(store.file, tmp_path / "copy.sqlite")
    made = {path.name: mode(path) for path in tmp_path.rglob("*")}
    assert {"memory.sqlite-wal", "memory.ledger.sqlite-shm", "copy.sqlite"} < made.keys()
    assert made == dict.fromkeys(made, 0o600) | {"a": 0o700, "b": 0o700}
    assert mode(tmp_path) == 0o755


def test_a_store_in_use_is_made_private_through_a_link(tmp_path):
    store = Store(tmp_path / "real", "hashing")
    store.add(Entry("p", "case", "q", {}, 1.0))
    files = list(store.file.parent.iterdir())
    for file in files:
        file.chmod(0o664)
    (tmp_path / "link.sqlite").symlink_to(store.file)
    assert len(Store(tmp_path / "link.sqlite").entries()) == 1
    assert [mode(file) for file in files] == [0o600] * 3


def test_another_programs_file_is_left_as_it_is(tmp_path):
    sqlite3.connect(file := tmp_path / "other.sqlite").execute("CREATE TABLE other (x)")
    file.chmod(0o644)
    with pytest.raises(InputError, match="Cannot open"):
        Store(file, "hashing")
    assert mode(file) == 0o644
