"""Exports and imports a store as two files of JSON Lines.

The first has one record on each line, and no vectors.

The state file beside it has what the store holds besides its entries: the embedder's name, the
first caller, the verdicts on keys, the notices of forgets, what look-ups learn from, and the
proxy's whole ledger. Vectors and trained models are made again. Its first line describes the store.
Then each table has a line with its name and columns, and a line for each row: a list, in which
bytes are {"base64": ...}.
"""

import base64
import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TextIO

import pydantic

from grpo_jax.memory.database import Database, Statement
from grpo_jax.memory.embedders import DEFAULT_EMBEDDER
from grpo_jax.memory.records import Record, identified
from grpo_jax.memory.sqlite import create_private
from grpo_jax.memory.store import Store
from grpo_jax.types import Entry, InputError, StoreUnavailable, os_errors_as

_LEFT_OUT = frozenset(["entries", "vectors", "learned", "state"])  # Of the store's own tables.
_ROWS_AT_ONCE = 500


class _Line(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    format_version: Literal[1, 2] = 2  # Format 2 only adds optional keys to the payload.
    id: str = ""
    partition: str
    kind: str
    query: str
    reward: float
    created: float | None = None
    used: float | None = None
    uses: int = pydantic.Field(0, ge=0, lt=2**63)
    payload: dict[str, Any]


def describe(record: Record) -> dict[str, Any]:
    """Returns a record as the JSON object of its line."""
    history = {"created": record.created, "used": record.used, "uses": record.uses}
    return _Line.model_validate(vars(record.entry) | history).model_dump()


def export_records(store: Store, path: Path, partition: str | None = None) -> int:
    """Writes a new file that only its owner can read, and returns the number of records."""
    count = 0
    with _new_private_file(path) as file:
        for record in store.records(partition):
            print(json.dumps(describe(record)), file=file)
            count += 1
    return count


@contextlib.contextmanager
def _new_private_file(path: Path) -> Iterator[TextIO]:
    """Opens a new file for its owner alone. If the block fails, no half of a file is left."""
    with os_errors_as(f"Cannot write {path}"):
        create_private(path)
        try:
            with path.open("w", encoding="utf-8") as file:
                yield file
        except BaseException:
            path.unlink()
            raise


def import_records(
    store: Store,
    path: Path,
    check: Callable[[Entry], None],
    first: Callable[[], None] = lambda: None,
) -> tuple[int, int]:
    """Imports a file, and returns how many records it had and how many of those were new.

    Nothing is added unless every line is valid. `check` raises `ValueError` for an entry whose
    payload does not suit its kind. `first` is called once the file is known to be valid.
    """
    count, before = sum(1 for _ in _read(path, check)), sum(store.counts().values())
    first()
    store.add_records(_read(path, check))
    return count, sum(store.counts().values()) - before


def _open_text(path: Path) -> TextIO:
    """Opens a file in UTF-8 or UTF-16, as an editor or PowerShell may have saved it."""
    with path.open("rb") as raw:
        return path.open(encoding=json.detect_encoding(raw.read(4)))


def _read(path: Path, check: Callable[[Entry], None]) -> Iterator[Record]:
    number, now = 0, time.time()
    try:
        with _open_text(path) as file:
            for number, text in enumerate(file, 1):  # noqa: B007 (the handlers name the line)
                if text.strip():
                    line = _Line.model_validate(json.loads(text))
                    fields = (line.partition, line.kind, line.query, line.payload, line.reward)
                    entry = identified(Entry(*fields, line.id))
                    check(entry)
                    created = now if line.created is None else line.created
                    yield Record(entry, created, line.used or created, line.uses)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from None
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{path}, line {number}: {cause}.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg}. Each line must be one JSON object"
        raise InputError(f"{path}, line {number}, column {error.pos + 1}: {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {number}: {error}.") from None


class _Header(pydantic.BaseModel, extra="forbid"):
    format_version: Literal[2] = 2
    embedder: str
    first_caller: str
    has_ledger: bool


def state_file(export: Path) -> Path:
    """Returns the file that goes with an export."""
    return Path(f"{export}.state")


def remove_state(path: Path) -> None:
    """Deletes what an earlier export has left at a path. Any other file stays."""
    with contextlib.suppress(InputError), _reading(path) as lines:
        _Header.model_validate(next(lines))
        path.unlink()


def export_state(store: Store, ledger: Database | None, path: Path) -> None:
    """Writes a new file that only its owner can read."""
    ((first_caller,),) = store.database.run("SELECT first_caller FROM state")
    header = _Header(
        embedder=store.embedder_name, first_caller=first_caller, has_ledger=bool(ledger)
    )
    with _new_private_file(path) as file:
        print(header.model_dump_json(), file=file)
        for name, (database, table, columns) in _tables(store, ledger).items():
            print(json.dumps({"table": name, "columns": columns}), file=file)
            for row in database.scan(f"SELECT {', '.join(columns)} FROM {table}"):
                print(json.dumps(row, default=_encoded), file=file)


def embedder_in(path: Path) -> str:
    """Returns the embedder that a file names, or the default one if there is no such file."""
    if not path.exists():
        return DEFAULT_EMBEDDER
    with _reading(path) as lines:
        return _Header.model_validate(next(lines)).embedder


def import_state(store: Store, open_ledger: Callable[[], Database], path: Path) -> None:
    """Replaces the tables of a new store with a file's, or changes nothing if that is damaged."""
    with contextlib.ExitStack() as stack:
        with _reading(path) as lines:
            header = _Header.model_validate(next(lines))
        ledger = open_ledger() if header.has_ledger else None
        databases = [store.database]
        if ledger:
            databases.append(stack.enter_context(contextlib.closing(ledger)))
        tables = _tables(store, ledger)
        for database in databases:
            stack.enter_context(database.patiently())
            stack.enter_context(database.transaction())
        with _reading(path) as lines:
            next(lines)
            for database, statements in _batches(lines, tables):
                database.batch(*statements)
        store.database.run("UPDATE state SET first_caller = ?", header.first_caller)
        for database in databases:
            database.renumber()


_Tables = Mapping[str, tuple[Database, str, list[str]]]


def _tables(store: Store, ledger: Database | None) -> _Tables:
    """Returns the database, name and columns of each table to carry, by its name in the file."""
    found = {
        f"memory.{table}": (store.database, table, columns)
        for table, columns in store.database.tables().items()
        if table not in _LEFT_OUT
    }
    if ledger:
        found |= {f"ledger.{t}": (ledger, t, columns) for t, columns in ledger.tables().items()}
    return found


def _batches(lines: Iterator[Any], tables: _Tables) -> Iterator[tuple[Database, list[Statement]]]:
    """Yields the statements that load the lines. No name goes into them that is not a table's."""
    database, insert, pending = None, "", list[Statement]()
    for line in lines:
        if database and (isinstance(line, dict) or len(pending) >= _ROWS_AT_ONCE):
            yield database, pending
            pending = []
        if isinstance(line, dict):
            database, table, known = tables[line["table"]]
            if not set(columns := line["columns"]) <= set(known):
                raise ValueError("The table has other columns.")
            marks = ", ".join("?" * len(columns))
            insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
            pending.append((f"DELETE FROM {table}",))
        elif database and isinstance(line, list):
            pending.append((insert, *map(_decoded, line)))
        else:
            raise ValueError("A line is neither a table nor one of its rows.")
    if database:
        yield database, pending


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Iterator[Any]]:
    """Yields a file's lines as JSON, and takes any fault in the block for the file's."""
    try:
        with _open_text(path) as lines:
            yield (json.loads(line) for line in lines if line.strip())
    except StoreUnavailable:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception:  # Each back end has its own errors for a row that does not fit.
        raise InputError(
            f"{path} is not as this version of `grpo-jax memory export` writes it. Export again,"
            " or delete that file to import the entries alone."
        ) from None


def _encoded(value: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(value).decode()}


def _decoded(value: Any) -> Any:
    return base64.b64decode(value["base64"], validate=True) if isinstance(value, dict) else value
