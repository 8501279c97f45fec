"""`memory export` and `import` move a store of commit 178e130 into PostgreSQL, and out again."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_jax.memory import exchange
from grpo_jax.memory.store import Store
from grpo_jax.serving.ledger import Ledger
from grpo_jax.types import InputError
from tests import postgres

pytestmark = pytest.mark.usefixtures("released")


def command(name, *arguments):
    module = f"grpo_jax.experiments.{name}"
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def contents(place):
    with contextlib.closing(Store(place)) as store, contextlib.closing(Ledger(place)) as ledger:
        tables = {
            table: set(ledger.database.run(f"SELECT {', '.join(sorted(columns))} FROM {table}"))
            for table, columns in ledger.database.tables().items()
        }
        return list(store.records()), store.embedder_name, store.claim("another"), tables


@pytest.mark.slow
def test_the_entries_the_settings_and_the_ledger_arrive():
    url = postgres.shared().new_database()
    with contextlib.closing(Store("memory")) as store, contextlib.closing(Ledger("memory")) as old:
        store.claim("first")
        old.set_rollout(25)
    command("memory", "export", "all.jsonl", "--store=memory")
    assert "14 were new" in command("memory", "import", "all.jsonl", f"--store={url}")
    assert contents(url) == contents("memory") and contents(url)[3]["receipts"]
    assert '"rollout": "off"' in command("rollout", "off", f"--store={url}")

    assert "0 were new" in command("memory", "import", "all.jsonl", f"--store={url}")
    with contextlib.closing(Ledger(url)) as ledger:
        assert ledger.rollout() == "off"  # A store in use keeps its own settings.
    command("memory", "export", "back.jsonl", f"--store={url}")
    command("memory", "import", "back.jsonl", "--store=back")
    assert contents("back") == contents(url)


@pytest.mark.parametrize(
    "line", ["[1", "[1, 2, 3, 4, 5]", '{"table": "ledger.state", "columns": ["1); --"]}']
)
def test_a_damaged_state_file_changes_nothing(line):
    with contextlib.closing(Store("memory")) as store, contextlib.closing(Ledger("memory")) as old:
        exchange.export_state(store, old.database, file := Path("all.state"))
    file.write_text(f"{file.read_text()}{line}\n")
    with contextlib.closing(Store("new")) as new, pytest.raises(InputError, match="Export again"):
        exchange.import_state(new, lambda: Ledger("new").database, file)
    assert Ledger("new").tenants() == []
