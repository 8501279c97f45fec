"""Keeps ids, tallies, verdicts on keys and the rollout beside the store, but no one's text."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from grpo_jax.memory.database import Database, Format
from grpo_jax.memory.location import locate
from grpo_jax.reuse import Mode, Rollout, read_rollout

_Result = TypeVar("_Result")

_MAX_ROWS = 1_000_000  # Of receipts, and of verdicts.
_MAX_ROUNDS = 1000  # That one rating covers.
_VERDICTS = """CREATE TABLE verdicts (
    position INTEGER PRIMARY KEY, mark TEXT NOT NULL UNIQUE, time REAL NOT NULL
)"""
_SINCE_FORMAT_1 = (
    *("forgets INTEGER NOT NULL DEFAULT 0", "asked TEXT NOT NULL DEFAULT ''", "previous TEXT"),
    *("replied REAL NOT NULL DEFAULT 0", "example TEXT", "example_at INTEGER NOT NULL DEFAULT 0"),
    "is_rated INTEGER NOT NULL DEFAULT 0",
)
_BY_EPISODE = "CREATE INDEX receipts_by_episode ON receipts (episode)"
_FORMAT = Format(
    "proxy's ledger",
    version=2,
    schema=(
        f"""CREATE TABLE receipts (
            position INTEGER PRIMARY KEY, branch TEXT NOT NULL UNIQUE, episode TEXT NOT NULL,
            tenant TEXT NOT NULL, entry TEXT, mode TEXT NOT NULL, tool_choice TEXT,
            is_answered INTEGER NOT NULL, awaits_judge_since REAL, {", ".join(_SINCE_FORMAT_1)}
        )""",
        _BY_EPISODE,
        "CREATE INDEX unjudged ON receipts (awaits_judge_since) WHERE awaits_judge_since > 0",
        "CREATE TABLE aliases (alias TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID",
        "CREATE INDEX aliases_by_age ON aliases (position)",
        """CREATE TABLE tallies (
            tenant TEXT, mode TEXT, name TEXT, amount REAL NOT NULL,
            PRIMARY KEY (tenant, mode, name)
        )""",
        "CREATE TABLE state (rollout TEXT NOT NULL)",
        "INSERT INTO state VALUES ('100')",
        _VERDICTS,
    ),
    probe="SELECT rollout FROM state",
    migrations={
        1: (
            *(f"ALTER TABLE receipts ADD COLUMN {column}" for column in _SINCE_FORMAT_1),
            _BY_EPISODE,
            _VERDICTS,
        )
    },
)


class Receipt(NamedTuple):
    """Says what became of one round, so that it can be rated or continued.

    `tracking.Round` and `tracking.EpisodeState` describe the fields that have no comment.
    """

    branch: str  # The round's id.
    episode: str  # The id that the client was given.
    tenant: str
    entry: str | None  # In the store. None if there was nothing to store.
    mode: Mode
    tool_choice: str | None
    is_answered: bool
    forgets: int  # `Store.forgets` when the episode began.
    asked: str
    previous: str | None
    replied: float
    example: str | None
    example_at: int
    is_rated: bool


class Ledger:
    """Reads and writes the ledger of a store, which keeps the latest million receipts.

    It is the file `memory.ledger.sqlite` beside an SQLite store, or a schema beside PostgreSQL's.
    """

    def __init__(self, store: str | Path, create: bool = True) -> None:
        if isinstance(place := locate(store), Path):
            place = place.with_suffix(".ledger.sqlite")
        self.database = Database(place, _FORMAT, create=create)
        self._run = self.database.run

    def add(self, receipt: Receipt, aliases: Iterable[str], to_judge: bool) -> None:
        """Stores a receipt under its aliases, in place of any earlier one for its round."""
        insert = f"""INSERT INTO receipts ({", ".join(Receipt._fields)}, awaits_judge_since)
            VALUES ({"?, " * len(receipt)}?) ON CONFLICT (branch)
            DO UPDATE SET entry = coalesce(excluded.entry, receipts.entry),
            is_answered = excluded.is_answered, replied = excluded.replied,
            example = excluded.example, example_at = excluded.example_at,
            awaits_judge_since = excluded.awaits_judge_since"""
        link = """INSERT INTO aliases SELECT ?, position FROM receipts WHERE branch = ?
            ON CONFLICT (alias) DO UPDATE SET position = excluded.position"""
        old = "WHERE position <= (SELECT max(position) FROM receipts) - ?"
        self.database.batch(
            (insert, *receipt, time.time() if to_judge else None),
            *((link, alias, receipt.branch) for alias in sorted(aliases)),
            *((f"DELETE FROM {table} {old}", _MAX_ROWS) for table in ("aliases", "receipts")),
        )

    def find(self, alias: str) -> Receipt | None:
        """Returns the receipt that an alias leads to."""
        found = self._receipts("JOIN aliases USING (position) WHERE alias = ?", alias)
        return found[0] if found else None

    def find_first(self, aliases: Iterable[str]) -> tuple[str, Receipt] | None:
        """Returns the first of these aliases that leads to a receipt, with that receipt."""
        return next(((alias, found) for alias in aliases if (found := self.find(alias))), None)

    def rounds(self, tenant: str, episode: str) -> list[Receipt]:
        """Returns the receipts of an episode's latest rounds, oldest first."""
        where = "WHERE episode = ? AND tenant = ? ORDER BY position DESC LIMIT ?"
        return self._receipts(where, episode, tenant, _MAX_ROUNDS)[::-1]

    def mark_rated(self, receipt: Receipt) -> None:
        """Notes that a round has a rating of its own, which its conversation's leaves alone."""
        self._run("UPDATE receipts SET is_rated = 1 WHERE branch = ?", receipt.branch)

    def unjudged(self, before: float, n: int) -> list[Receipt]:
        """Returns the `n` receipts that have awaited the judge longest, and since `before`."""
        where = "WHERE awaits_judge_since > 0 AND awaits_judge_since < ?"
        return self._receipts(f"{where} ORDER BY awaits_judge_since LIMIT ?", before, n)

    def mark_judged(self, receipt: Receipt, try_again: bool = False) -> None:
        """Takes a receipt out of the judge's queue, or with `try_again` moves it to the back."""
        sql = "UPDATE receipts SET awaits_judge_since = ? WHERE branch = ? AND entry = ?"
        self._run(sql, time.time() if try_again else None, receipt.branch, receipt.entry)

    def add_verdicts(self, times: Mapping[str, float]) -> None:
        """Keeps the latest time of each mark. `Credential` says what the marks mean."""
        # On PostgreSQL an INSERT that conflicts uses up a position, which would age the others.
        insert = """INSERT INTO verdicts (mark, time) SELECT ?, ?
            WHERE NOT EXISTS (SELECT 1 FROM verdicts WHERE mark = ?) ON CONFLICT DO NOTHING"""
        update = "UPDATE verdicts SET time = greatest(time, ?) WHERE mark = ?"
        trim = "DELETE FROM verdicts WHERE position <= (SELECT max(position) FROM verdicts) - ?"
        each = (((insert, m, t, m), (update, t, m)) for m, t in sorted(times.items()))
        with self.database.durably():
            self.database.batch(*itertools.chain(*each), (trim, _MAX_ROWS))

    def verdicts(self, marks: Iterable[str]) -> dict[str, float]:
        """Returns the time of each of these marks that it has."""
        return dict(self._run("SELECT mark, time FROM verdicts WHERE mark IN ?", list(marks)))

    def count(self, amounts: Mapping[tuple[str, str, str], float]) -> None:
        """Adds to the tallies, by tenant, mode and name."""
        sql = """INSERT INTO tallies VALUES (?, ?, ?, ?) ON CONFLICT (tenant, mode, name)
            DO UPDATE SET amount = tallies.amount + excluded.amount"""
        # In one order, so that two replicas cannot deadlock.
        self.database.batch(*((sql, *key, float(n)) for key, n in sorted(amounts.items())))

    def tallies(self, tenant: str) -> dict[str, dict[str, float]]:
        """Returns a tenant's tallies, by mode and name."""
        found: dict[str, dict[str, float]] = defaultdict(dict)
        sql = "SELECT mode, name, amount FROM tallies WHERE tenant = ?"
        for mode, name, amount in self._run(sql, tenant):
            found[mode][name] = amount
        return found

    def tenants(self) -> list[str]:
        """Returns the tenants that have tallies."""
        return [tenant for (tenant,) in self._run("SELECT DISTINCT tenant FROM tallies")]

    def rollout(self) -> Rollout:
        """Returns the rollout, which is 100 at first."""
        return read_rollout(self._run("SELECT rollout FROM state")[0][0])

    def set_rollout(self, rollout: Rollout) -> None:
        """Sets the rollout. A running proxy follows within a second."""
        with self.database.durably():
            self._run("UPDATE state SET rollout = ?", str(rollout))

    def close(self) -> None:
        """Closes the database."""
        self.database.close()

    def _receipts(self, rest: str, *values: Any) -> list[Receipt]:
        rows = self._run(f"SELECT {', '.join(Receipt._fields)} FROM receipts {rest}", *values)
        return [Receipt(*row) for row in rows]


class Workers:
    """Runs the memory's work off the event loop, so that a stuck store stalls no request."""

    def __init__(self, threads: int, timeout: float) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="memory")
        self._timeout = timeout
        self._late: set[asyncio.Future[Any]] = set()

    async def run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Returns the work's result.

        Raises `TimeoutError` if the work is late, and at once while earlier work still is.
        """
        if self._late:
            raise TimeoutError("Earlier work has not ended.")
        future = asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        future.add_done_callback(self._ended)
        if not (await asyncio.wait([future], timeout=self._timeout))[0]:
            self._late.add(future)
            raise TimeoutError(f"The work took over {self._timeout} s.")
        return future.result()

    def close(self) -> None:
        """Cancels the work that has not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _ended(self, future: asyncio.Future[Any]) -> None:
        self._late.discard(future)
        if not future.cancelled():
            future.exception()  # Nobody may be waiting any more.
