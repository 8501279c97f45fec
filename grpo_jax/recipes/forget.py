"""Forgetting in a memory, and in the trajectory logs of the run that it belongs to."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_jax.memory.forgetting import Phrase
from grpo_jax.memory.store import Store
from grpo_jax.reporting import group_files, transcripts
from grpo_jax.reuse.episodes import KINDS, trajectory_of
from grpo_jax.types import Entry, InputError


@dataclass(frozen=True)
class Erased:
    entries: int
    logs: Sequence[Path]  # The trajectory logs that lost something.


def forget(
    store: Store,
    ids: Sequence[str] | None = None,
    *,
    containing: str | None = None,
    partition: str | None = None,
    dry_run: bool = False,
) -> Erased:
    """Erases the entries that meet every condition given, and the same from a run's logs.

    Logs know neither ids nor partitions. With those, they lose the erased entries' queries.
    """
    logs = trajectory_logs(store.file.parent)
    is_text_alone = ids is None and partition is None
    entries = []
    if dry_run or (logs and not is_text_alone):
        entries = list(store.matching(ids, containing=containing, partition=partition))
    # The logs go first: if that fails, the entries are still there for another try.
    if is_text_alone and containing is not None:
        changed = forget_in_logs(logs, Phrase.of(containing), dry_run=dry_run)
    else:
        changed = forget_in_logs(logs, queries=set(map(_query, entries)), dry_run=dry_run)
    if dry_run:
        return Erased(len(entries), changed)
    return Erased(store.forget(ids, containing=containing, partition=partition), changed)


def trajectory_logs(folder: Path) -> list[Path]:
    """Returns a run's logs, with those of its earlier results. Any other folder has none."""
    config = folder / "config.json"
    if not (config.is_file() and b'"format_version"' in config.read_bytes()):
        return []
    files = folder.glob("**/trajectories/**/*")
    # A .tmp is the draft of a .jsonl, which a killed run may have left.
    return sorted({f for f in files if f.suffix in (".txt", ".jsonl", ".tmp") and f.is_file()})


def forget_in_logs(
    logs: Sequence[Path],
    phrase: Phrase | None = None,
    queries: Collection[str] = (),
    dry_run: bool = False,
) -> list[Path]:
    """Removes each task that holds the phrase or asks one of the queries, with its attempts.

    Returns the files that changed.
    """
    changed, asked = [], set[str]()
    # A .txt does not show every prompt, so the .jsonl files first say which tasks were asked.
    for file in sorted(logs, key=lambda file: file.suffix == ".txt"):
        try:
            text = file.read_bytes().decode(errors="surrogateescape")
            if file.suffix == ".txt":
                left = transcripts.without_tasks(text, phrase, asked)
            else:
                left, ids = group_files.without_tasks(text, phrase, queries)
                asked |= ids
            if left != text:
                changed.append(file)
                if not dry_run:
                    _rewrite(file.resolve(), left)
        except OSError as error:
            raise InputError(
                f"Cannot erase from {file}: {error.strerror}. Fix that, and forget again."
            ) from None
    return changed


def _query(entry: Entry) -> str:
    """Returns the query as it was asked. An episode's `entry.query` may have placeholders."""
    messages = trajectory_of(entry).messages if entry.kind in KINDS else ()
    return next((message.content for message in messages if message.role == "user"), entry.query)


def _rewrite(file: Path, text: str) -> None:
    """Replaces a file in one rename, and keeps its mode."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder) / file.name
        draft.write_bytes(text.encode(errors="surrogateescape"))
        shutil.copymode(file, draft)
        draft.replace(file)
