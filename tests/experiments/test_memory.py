import json
import subprocess
import sys

import pytest

from grpo_jax.memory import exchange
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import check_entry, remember
from grpo_jax.types import Conversation, InputError, Message, Task, Trajectory

ANSWERS = {"Who owns ticket 12?": json.dumps("Zoë"), "Weather in \x1b[2JRome": "Sun\u2028"}


def memory(*arguments, status=0):
    command = [sys.executable, "-m", "grpo_jax.experiments.memory", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "store", "hashing")
    for query, answer in ANSWERS.items():
        said = Conversation((Message("user", query), Message("assistant", answer)))
        remember(store, Task("t", query), Trajectory((said,), answer), 1, "m")
    return store


@pytest.mark.slow
def test_stats_search_show_and_forget(store):
    where, owns = f"--store={store.file.parent}", store.entries()[0].id
    assert json.loads(memory("stats", where))["entries"] == 2
    found = memory("search", "who owns 13", where)
    assert owns in found.splitlines()[0] and "\x1b" not in found
    assert json.loads(memory("show", owns, where))["query"] == "Who owns ticket 12?"
    assert "Say what" in memory("forget", where, status=1)
    assert "Would forget 1" in memory("forget", "--containing=ZOË", "--dry_run", where)
    assert "Forgot 1" in memory("forget", "--containing=ZOË", where)
    assert not store.holds(owns) and len(store.entries()) == 1


@pytest.mark.slow
def test_forget_reaches_the_logs_of_a_run_that_has_no_memory(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 1}')
    (log := tmp_path / "trajectories/test.txt").parent.mkdir()
    log.write_text("=== 1\nuser       Zoë?\n\n=== 2\nuser       Bob?\n")
    assert str(log) in memory("forget", "--containing=zoë", f"--store={tmp_path}")
    assert log.read_text() == "=== 2\nuser       Bob?\n"


@pytest.mark.slow
def test_an_export_imports_whole_and_once(store, tmp_path):
    file, other = tmp_path / "all.jsonl", tmp_path / "other"
    memory("export", file, f"--store={store.file}")
    assert "File exists" in memory("export", file, f"--store={store.file}", status=1)
    assert "2 were new" in memory("import", file, f"--store={other}", "--embedder=hashing")
    assert "0 were new" in memory("import", file, f"--store={other}")
    assert list(Store(other).records()) == list(store.records())
    assert "no memory" in memory("stats", f"--store={tmp_path}/none", status=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_another_editor_imports_the_same(store, tmp_path, encoding):
    exchange.export_records(store, file := tmp_path / "all.jsonl")
    file.write_bytes(file.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    other = Store(tmp_path / "other", "hashing")
    assert exchange.import_records(other, file, check_entry) == (2, 2)
    assert other.entries() == store.entries()


@pytest.mark.parametrize(
    "damage",
    [
        {"reward": "high"},
        {"reward": 0},
        {"format_version": 3},
        {"payload": {}},
        None,
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(store, tmp_path, damage):
    exchange.export_records(store, file := tmp_path / "all.jsonl")
    first, second = file.read_text().splitlines()
    file.write_text(
        f"{first}\n{json.dumps(json.loads(second) | damage) if damage else second[:-9]}"
    )
    other = Store(tmp_path / "other", "hashing")
    with pytest.raises(InputError, match="line 2"):
        exchange.import_records(other, file, check_entry)
    assert other.entries() == []


@pytest.mark.slow
def test_an_export_can_be_repeated_once_its_file_has_been_moved(store, tmp_path):
    file, other = tmp_path / "all.jsonl", tmp_path / "other"
    memory("export", file, f"--store={store.file}")
    file.rename(tmp_path / "monday.jsonl")
    assert "No such file" in memory("import", file, f"--store={other}", status=1)
    assert not other.exists()
    assert "Exported 2" in memory("export", file, f"--store={store.file}")
