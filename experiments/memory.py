"""Inspects or changes a memory. --store is its folder or file, a run's folder, or a URL.

grpo-jax memory stats --store=DIR
grpo-jax memory search "who owns ticket 12" --store=DIR [--k=10] [--partition=P]
grpo-jax memory show ID --store=DIR
grpo-jax memory forget [ID ...] [--containing=TEXT] [--partition=P] --store=DIR [--dry_run]
grpo-jax memory export FILE.jsonl --store=DIR [--partition=P]
grpo-jax memory import FILE.jsonl --store=DIR [--embedder=NAME]

An export of the whole memory also writes FILE.jsonl.state, with the proxy's ledger and the store's
settings. An import into a new store reads that too, so the two commands move a store.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.memory.location import locate
from grpo_jax.text import printable
from grpo_jax.types import Entry, InputError

if TYPE_CHECKING:
    from grpo_jax.memory.records import Record
    from grpo_jax.memory.store import Store

MAX_WORDS = None  # Any number of positional arguments.

_STORE = flags.DEFINE_string("store", None, "The memory's folder, file or PostgreSQL URL.")
_PARTITION = flags.DEFINE_string("partition", None, "Use only this partition, as stats names it.")
_K = flags.DEFINE_integer("k", 10, "For search: how many entries to list.", 1)
_CONTAINING = flags.DEFINE_string(
    "containing",
    None,
    "For forget: erase what holds this text, in any case, spacing or escaping. It also matches"
    " inside longer words, so try a short text with --dry_run first.",
)
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "For forget: only list what would be erased.")
_EMBEDDER = flags.DEFINE_string("embedder", None, "Re-embed the memory with this, if it differs.")

_OPERANDS = {"stats": 0, "search": 1, "show": 1, "forget": None, "export": 1, "import": 1}


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Runs the action that the first word names."""
    action, *operands = words or [""]
    if action not in _OPERANDS:
        raise InputError(f"Choose one of {', '.join(_OPERANDS)}.")
    if _OPERANDS[action] not in (None, len(operands)) or overrides:
        raise InputError(f"Wrong arguments for {action}. See --help.")
    if not _STORE.value:
        raise InputError("Give --store.")
    # Imported late, so that --help need not wait for them.
    from grpo_jax.memory import exchange
    from grpo_jax.memory.store import Store

    if action == "forget" and not operands and _forget_without_memory(locate(_STORE.value)):
        return
    if action == "import":
        if not Path(operands[0]).exists():  # Before a store is made with the wrong embedder.
            raise InputError(f"Cannot read {operands[0]}: No such file or directory.")
        embedder = exchange.embedder_in(exchange.state_file(Path(operands[0])))
        opened = Store(_STORE.value, _EMBEDDER.value, default_embedder=embedder)
    else:
        opened = Store(_STORE.value, _EMBEDDER.value, create=False)
    with contextlib.closing(opened) as store:
        partition = _PARTITION.value
        if partition is not None and all(partition != p for p, _ in store.counts()):
            raise InputError(f"The memory has no partition {partition!r}.")
        match action:
            case "stats":
                print(json.dumps(_stats(store), indent=1))
            case "search":
                _search(store, operands[0])
            case "show":
                print(json.dumps(exchange.describe(_record(store, operands[0])), indent=1))
            case "forget":
                _forget(store, operands)
            case "export":
                _export(store, Path(operands[0]))
            case "import":
                _import(store, Path(operands[0]))


def _export(store: Store, path: Path) -> None:
    from grpo_jax.memory import exchange
    from grpo_jax.memory.database import Missing
    from grpo_jax.serving.ledger import Ledger

    count = exchange.export_records(store, path, _PARTITION.value)
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as cleanup:
        on_failure.callback(path.unlink)
        exchange.remove_state(exchange.state_file(path))  # Its entries are no longer beside it.
        if _PARTITION.value is None:
            ledger = None
            with contextlib.suppress(Missing):
                ledger = Ledger(str(_STORE.value), create=False).database
                cleanup.callback(ledger.close)
            exchange.export_state(store, ledger, exchange.state_file(path))
        on_failure.pop_all()
    print(f"Exported {count} entries.")
    if _PARTITION.value is None:
        print(f"To move the store, keep {exchange.state_file(path)} beside them.", file=sys.stderr)


def _import(store: Store, path: Path) -> None:
    from grpo_jax.memory import exchange
    from grpo_jax.reuse.episodes import check_entry
    from grpo_jax.serving.ledger import Ledger

    state = exchange.state_file(path)

    def take_state() -> None:
        if state.exists() and store.position:
            print(f"The memory is not new, so {state} is left out.", file=sys.stderr)
        elif state.exists():
            exchange.import_state(store, lambda: Ledger(str(_STORE.value)).database, state)
            print(f"Took the settings and the ledger in {state}.", file=sys.stderr)

    count, new = exchange.import_records(store, path, check_entry, take_state)
    print(f"Read {count} entries, of which {new} were new.")


def _record(store: Store, id: str) -> Record:
    if (record := store.get(id)) is None:
        raise InputError(f"The memory has no entry {id!r}.")
    return record


def _stats(store: Store) -> dict[str, Any]:
    from grpo_jax.reuse.episodes import KINDS
    from grpo_jax.runs.distill_data import tenant_of

    partitions: dict[str, dict[str, Any]] = {}
    for (partition, kind), count in store.counts().items():
        if partition not in partitions:
            entry = next(store.records(partition, kind)).entry
            shown = {k: entry.payload[k] for k in ("model", "context") if k in entry.payload}
            partitions[partition] = shown | ({"tenant": tenant_of(entry)} if kind in KINDS else {})
        partitions[partition][kind] = count
    return {
        "entries": sum(store.counts().values()),
        "bytes": store.database.size(),
        "embedder": store.embedder_name,
        "partitions": partitions,
    }


def _line(entry: Entry) -> str:
    return printable(f"{entry.id}  {entry.kind:8}  {entry.query}")


def _search(store: Store, query: str) -> None:
    indexes = [key for key in store.counts() if _PARTITION.value in (None, key[0])]
    hits = [hit for key in indexes for hit in store.search(*key, query, _K.value)]
    for hit in sorted(hits, key=lambda hit: -hit.similarity)[: _K.value]:
        print(f"{hit.similarity:.3f}  {_line(hit.entry)}")


def _forget(store: Store, ids: list[str]) -> None:
    from grpo_jax.reuse.episodes import with_later_rounds
    from grpo_jax.runs.forget import forget

    text, partition, dry_run = _CONTAINING.value, _PARTITION.value, _DRY_RUN.value
    if text == "" or not (ids or text or partition):
        raise InputError("Say what to forget: ids, --containing or --partition.")
    known = with_later_rounds(store, [_record(store, id).entry for id in ids]) or None
    if dry_run:
        for entry in store.matching(known, containing=text, partition=partition):
            print(_line(entry))
    erased = forget(store, known, containing=text, partition=partition, dry_run=dry_run)
    print(f"{'Would forget' if dry_run else 'Forgot'} {erased.entries} entries.")
    _list_logs(erased.logs)


def _forget_without_memory(file: str | Path) -> bool:
    """Erases a text from the logs of a run that has no memory. Returns whether it is such a run."""
    if isinstance(file, str) or file.exists() or not _CONTAINING.value or _PARTITION.value:
        return False
    from grpo_jax.memory.forgetting import Phrase
    from grpo_jax.runs.forget import forget_in_logs, trajectory_logs

    if logs := trajectory_logs(file.parent):
        print("The run has no memory, so only its trajectory logs are searched.")
        _list_logs(forget_in_logs(logs, Phrase.of(_CONTAINING.value), dry_run=_DRY_RUN.value))
    return bool(logs)


def _list_logs(logs: Sequence[Path]) -> None:
    for log in logs:
        print(printable(f"{'Would erase' if _DRY_RUN.value else 'Erased'} episodes from {log}."))


if __name__ == "__main__":
    launch(main)
