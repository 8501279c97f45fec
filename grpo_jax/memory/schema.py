"""Defines the store's tables, and how those of an earlier format become them."""

from grpo_jax.memory.database import Format

_STATE_SINCE_FORMAT_1 = (
    "first_caller TEXT NOT NULL DEFAULT ''",
    "position INTEGER NOT NULL DEFAULT 0",
    "trainings INTEGER NOT NULL DEFAULT 0",
)
_TABLES_SINCE_FORMAT_1 = (
    """CREATE TABLE forgets (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        created REAL NOT NULL,
        notice TEXT NOT NULL -- A `Notice` as JSON.
    )""",
    """CREATE TABLE verdicts (
        mark TEXT PRIMARY KEY, -- A digest of a `MemoryClient`'s key, and of what the provider said.
        time REAL NOT NULL
    )""",
    """CREATE TABLE learned (
        partition TEXT NOT NULL,
        name TEXT NOT NULL,
        number INTEGER NOT NULL, -- The store's count of trainings, once this one was saved.
        created REAL NOT NULL,
        data BLOB NOT NULL, -- An .npz archive of JSON and arrays.
        PRIMARY KEY (partition, name)
    )""",
    """CREATE TABLE sketches (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        scope TEXT NOT NULL,
        conversation TEXT NOT NULL,
        partition TEXT NOT NULL, -- That of the conversation's entries.
        created REAL NOT NULL,
        entries TEXT NOT NULL, -- Their ids, as JSON Lines.
        replied REAL NOT NULL, -- When the sketch's last turn came.
        turns INTEGER NOT NULL, -- Those that the model wrote.
        is_served INTEGER NOT NULL,
        is_audited INTEGER NOT NULL,
        data BLOB NOT NULL, -- JSON, compressed by zlib.
        UNIQUE (conversation, scope)
    )""",
    "CREATE INDEX sketches_by_scope ON sketches (scope, is_served)",
    "CREATE INDEX sketches_by_age ON sketches (created)",
    """CREATE TABLE held (
        id TEXT PRIMARY KEY,
        kind TEXT NOT NULL,
        owner TEXT NOT NULL,
        partition TEXT NOT NULL,
        entries TEXT NOT NULL, -- Their ids, with spaces between.
        created REAL NOT NULL,
        data BLOB NOT NULL -- JSON, compressed by zlib.
    )""",
    "CREATE INDEX held_by_age ON held (kind, created)",
    "CREATE INDEX held_by_owner ON held (owner, kind, created)",
)
_SCHEMA = (
    f"""CREATE TABLE state (
        embedder TEXT NOT NULL, erasures INTEGER NOT NULL, {", ".join(_STATE_SINCE_FORMAT_1)}
    )""",
    "CREATE TABLE vectors (query TEXT NOT NULL, vector BLOB NOT NULL)",
    "CREATE UNIQUE INDEX vectors_by_query ON vectors (key(query))",
    """CREATE TABLE entries (
        position INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        partition TEXT NOT NULL,
        kind TEXT NOT NULL,
        query TEXT NOT NULL,
        reward REAL NOT NULL,
        created REAL NOT NULL,
        used REAL NOT NULL,
        uses INTEGER NOT NULL,
        payload BLOB NOT NULL, -- JSON, compressed by zlib.
        by_run INTEGER -- Whether only a training run wrote it. NULL if it is from format 1.
    )""",
    "CREATE INDEX entries_by_kind ON entries (partition, kind, position)",
    # With three keys, PostgreSQL cannot take the index above for a search by query.
    "CREATE INDEX entries_by_query ON entries (key(query), key(partition), key(kind), position)",
    "CREATE INDEX entries_by_age ON entries (created)",
    *_TABLES_SINCE_FORMAT_1,
)
_FROM_FORMAT_1 = (  # Which only SQLite had.
    *(f"ALTER TABLE state ADD COLUMN {column}" for column in _STATE_SINCE_FORMAT_1),
    """UPDATE state SET position =
        (SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'entries')""",
    "ALTER TABLE entries ADD COLUMN by_run INTEGER",
    *_TABLES_SINCE_FORMAT_1,
)

STORE = Format("memory", 2, _SCHEMA, "SELECT erasures FROM state", {1: _FROM_FORMAT_1})
