"""Defines the tables of the proxy's ledger, and what a forget leaves of a conversation in them.

The ledger has no text, but a digest can confirm a guess of a whole message. A forgotten
conversation keeps only what lets the proxy know it again, so that its later turns are not stored
either: the digests of its replies, and one hexadecimal digit of the others.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from grpo_jax.memory.database import Database, Format, Missing, Statement, pages_of
from grpo_jax.memory.location import locate

FORGOTTEN = "forgotten"  # In a receipt, in place of an entry's id. No store has such an entry.
_DIGESTS_IN_STATE = ("partition", "entries", "answers", "lookups")
KEYS = ("exact", "same_question", "alone")  # The columns for `ReplyDigests.keys`.
_COLUMNS_SINCE_FORMAT_1 = (
    *("asked TEXT NOT NULL DEFAULT ''", "previous TEXT"),
    *("replied REAL NOT NULL DEFAULT 0", "is_rated INTEGER NOT NULL DEFAULT 0"),
)
_TABLES_SINCE_FORMAT_1 = (
    "CREATE INDEX receipts_by_episode ON receipts (episode)",
    """CREATE TABLE episodes (
        id TEXT PRIMARY KEY,
        position INTEGER NOT NULL, -- Of the receipt of its latest request.
        touched REAL NOT NULL, -- When that request began.
        state TEXT NOT NULL -- An `EpisodeState` as JSON.
    )""",
    """CREATE TABLE links (
        position INTEGER PRIMARY KEY, exact TEXT NOT NULL, same_question TEXT NOT NULL, alone TEXT,
        branch TEXT NOT NULL, episode TEXT NOT NULL, is_later INTEGER NOT NULL,
        likeness TEXT NOT NULL, next TEXT
    )""",
    *(f"CREATE INDEX links_by_{key} ON links ({key}, position)" for key in KEYS),
    """CREATE TABLE verdicts (
        position INTEGER PRIMARY KEY, mark TEXT NOT NULL UNIQUE, time REAL NOT NULL
    )""",
)
_FORMAT = Format(
    "proxy's ledger",
    version=2,
    schema=(
        f"""CREATE TABLE receipts (
            position INTEGER PRIMARY KEY, branch TEXT NOT NULL UNIQUE, episode TEXT NOT NULL,
            tenant TEXT NOT NULL, entry TEXT, mode TEXT NOT NULL, tool_choice TEXT,
            is_answered INTEGER NOT NULL, awaits_judge_since REAL,
            {", ".join(_COLUMNS_SINCE_FORMAT_1)}
        )""",
        "CREATE INDEX unjudged ON receipts (awaits_judge_since) WHERE awaits_judge_since > 0",
        "CREATE TABLE aliases (alias TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID",
        "CREATE INDEX aliases_by_age ON aliases (position)",
        """CREATE TABLE tallies (
            tenant TEXT, mode TEXT, name TEXT, amount REAL NOT NULL,
            PRIMARY KEY (tenant, mode, name)
        )""",
        "CREATE TABLE state (rollout TEXT NOT NULL)",
        "INSERT INTO state VALUES ('100')",
        *_TABLES_SINCE_FORMAT_1,
    ),
    probe="SELECT rollout FROM state",
    migrations={
        1: (
            *(f"ALTER TABLE receipts ADD COLUMN {column}" for column in _COLUMNS_SINCE_FORMAT_1),
            *_TABLES_SINCE_FORMAT_1,
        )
    },
)


def open_ledger(store: str | Path, create: bool = True) -> Database:
    """Opens `memory.ledger.sqlite` beside an SQLite store, or a schema beside PostgreSQL's."""
    if isinstance(place := locate(store), Path):
        place = place.with_suffix(".ledger.sqlite")
    return Database(place, _FORMAT, create=create)


def forgotten_link(keys: Sequence[str | None], likeness: str) -> tuple[list[str | None], str]:
    """Returns a link's `KEYS` and likeness as a forgotten conversation keeps them.

    A reply that is too short to be known alone is still known by the message before it.
    """
    _, same_question, alone = keys
    digits = " ".join(digest[:1] for digest in likeness.split(" "))
    return ["", "" if alone else same_question, alone], digits


def forgotten_state(state: str) -> str:
    """Returns an episode's state, which is JSON, without digests and marked as forgotten."""
    kept = {name: v for name, v in json.loads(state).items() if name not in _DIGESTS_IN_STATE}
    return json.dumps(kept | {"is_forgotten": True})


def forget(
    store: str | Path,
    episodes: Collection[str],
    entries: Collection[str],
    stored: Callable[[Iterable[str]], Collection[str]],
) -> bool:
    """Erases conversations' digests. Returns False if a reader keeps them in the tables' files.

    Args:
      store: the store whose ledger it is. It need not have one.
      episodes: the ids of some conversations.
      entries: the ids of the entries that are being erased, whose conversations go too.
      stored: returns those of some entries' ids that the store holds.
    """
    try:
        ledger = open_ledger(store, create=False)
    except Missing:
        return True
    with contextlib.closing(ledger):
        with ledger.patiently():
            erased, rounds = set(entries), "SELECT episode, entry, branch FROM receipts"
            gone = {*episodes, *(id for id, entry, _ in ledger.scan(rounds) if entry in erased)}
            receipts = [row for row in ledger.scan(rounds) if row[0] in gone]
            kept = set(stored(entry for _, entry, _ in receipts if entry)) - erased
            update = """UPDATE receipts SET asked = '',
                entry = CASE WHEN entry = ? THEN ? ELSE entry END WHERE branch = ?"""
            statements: list[Statement] = [
                (update, "" if entry in kept else entry, FORGOTTEN, branch)
                for _, entry, branch in receipts
            ]
            for page in pages_of(statements + _erasing(ledger, gone)):
                with ledger.durably():
                    ledger.batch(*page)
        return ledger.erase()


def _erasing(ledger: Database, episodes: Collection[str]) -> list[Statement]:
    """Returns the statements that erase these episodes' digests from their links and states."""
    statements: list[Statement] = []
    columns = ", ".join([*KEYS, "likeness"])
    update = f"UPDATE links SET ({columns}, next) = (?, ?, ?, ?, substr(next, 1, 1))"
    for position, id, *link in ledger.scan(f"SELECT position, episode, {columns} FROM links"):
        if id in episodes:
            keys, likeness = forgotten_link(link[:-1], link[-1])
            statements.append((f"{update} WHERE position = ?", *keys, likeness, position))
    for page in pages_of(episodes):
        rows = ledger.run("SELECT id, state FROM episodes WHERE id IN ?", page)
        update = "UPDATE episodes SET state = ? WHERE id = ?"
        statements += [(update, forgotten_state(state), id) for id, state in rows]
    return statements
