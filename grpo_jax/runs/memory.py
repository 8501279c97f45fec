"""A run's memory: filled while it trains, and afterwards tried on a fresh stream of queries."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from ml_collections import ConfigDict
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.trainer import Trainer
from grpo_jax.memory.database import FILE_IN_FOLDER
from grpo_jax.memory.database import copy_store
from grpo_jax.memory.embedders import Embedder
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.reporting.intervals import paired_difference
from grpo_jax.reporting.progress import progress
from grpo_jax.reuse.episodes import KINDS
from grpo_jax.reuse.episodes import remember
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.trial import run_trial
from grpo_jax.training.rollout import Rollout
from grpo_jax.tasks.suite import Suite
from grpo_jax.training.trainer import LanguageTrainee
from grpo_jax.types import InputError
from grpo_jax.types import Memory
from grpo_jax.types import Task
from grpo_jax.types import Trajectory
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from grpo_jax.memory.forgetting import Phrase
from grpo_jax.memory.store import Store
from grpo_jax.reporting import trajectories
from grpo_jax.reporting import trajectories
from grpo_jax.reuse.episodes import KINDS
from grpo_jax.reuse.episodes import trajectory_of
from grpo_jax.types import Entry
from grpo_jax.types import InputError


# MERGED: A run's memory: filled while it trains, and afterwards tried on a fresh stream of queries.

def check(config: ConfigDict, rollout: Rollout) -> None:
    if rollout.memory_use == "unused":
        return
    if not config.reuse.embedder:
        raise InputError("This agent needs a memory. Set reuse.embedder.")
    if config.system.distributed or config.reuse.queries:
        raise InputError("An agent that reads its memory needs one host, and reuse.queries=0.")


@contextlib.contextmanager
def scratch_store(config: ConfigDict, memory: Path | None) -> Iterator[Store]:
    """A copy of a run's memory, or an empty one, that lasts for the block."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / FILE_IN_FOLDER
        if memory and memory.exists():
            copy_store(memory, copy)
        with contextlib.closing(Store(copy, config.reuse.embedder)) as store:
            yield store


def embedder_for(config: ConfigDict) -> Embedder | None:
    return load_embedder(config.reuse.embedder) if config.reuse.embedder else None


def open_store(
    path: Path,
    embedder: Embedder,
    at: Progress | None,
    rollout: Rollout,
    was_finished: bool,
) -> Store:
    """Opens a run's store, without what the run wrote after its checkpoint.

    Those steps are about to be run again. What anyone else wrote stays.
    """
    store = Store(path, embedder, for_run=True)
    if at is not None:
        is_read = rollout.memory_use == "shared"
        unmarked = _left_by_format_1(store, at) if is_read and not was_finished else []
        store.rewind(at.memory_position, unmarked)
    elif store.position:
        store.close()
        raise InputError(
            f"{path} is another memory, or is from a run whose checkpoints are gone."
            " Use another workdir."
        )
    return store


def _left_by_format_1(store: Store, at: Progress) -> list[str]:
    """Returns the ids of the cases and skills that a format 1 run wrote after its checkpoint.

    The agent reads those, so they would change the steps that are run again. They come right
    after the checkpoint, in order of creation, whereas an import keeps its own dates. Episodes
    always stay: a client may have written them, and training does not read them.
    """
    ids, latest = [], store.created_up_to(at.memory_position)
    for record in store.unmarked(at.memory_position):
        if record.entry.kind in KINDS or record.created < latest:
            break
        ids.append(record.entry.id)
        latest = record.created
    return ids


def remembering(trainer: Trainer, store: Store, model: str) -> Trainer:
    def add(memory: Memory, task: Task, trajectory: Trajectory) -> None:
        # RULER's scores are relative to a group, so only the verifier can say what is worth reuse.
        remember(memory, task, trajectory, trajectory.rewards.get("success"), model)

    if trainer.rollout.memory_use != "unused":  # It fills the store itself, and `check` bars reuse.
        return replace(trainer, memory=store)
    return replace(trainer, memory=store, remember=add)


async def serve(config: ConfigDict, trainer: Trainer, suite: Suite, memory: Path) -> dict[str, Any]:
    """Serves the same stream with and without reuse, by the weights that the model now has.

    Reuse learns from the stream, in a copy of the memory.
    """
    settings = config.reuse
    assert suite.verify and isinstance(trainer.trainee, LanguageTrainee)
    tasks = suite.stream(settings.queries, config.data.seed)
    with contextlib.ExitStack() as cleanup:
        reuse = Reuse(
            cleanup.enter_context(scratch_store(config, memory)),
            error_budget=settings.error_budget,
            audit_rate=settings.audit_rate,
            seed=config.seed,
            background=False,
        )
        trial = await run_trial(
            make_agent=lambda model: suite.agent(model, config.agent.max_turns),
            model=trainer.trainee.model,
            model_name=config.model.name,
            environment=suite.environment,
            verify=suite.verify,
            tasks=tasks,
            reuse=reuse,
            options=trainer.rollout.at_temperature(0.0).options,
            concurrency=settings.concurrency,
            on_progress=cleanup.enter_context(
                progress("Without and with reuse", 2 * settings.queries)
            ),
        )
    reusing, plain = ([served.success for served in arm] for arm in (trial.reusing, trial.plain))
    repeats = [(task.prompt, *task.context.items()) for task in tasks]  # They fail together.
    _, *interval = paired_difference(reusing, plain, clusters=repeats)
    return trial.summary() | {
        "success_difference_interval": interval,
        "calls_with": [served.calls for served in trial.reusing],
        "calls_without": [served.calls for served in trial.plain],
    }


# MERGED: Forgetting in a memory, and in the trajectory logs of the run that it belongs to.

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
                left = trajectories.without_tasks_transcripts(text, phrase, asked)
            else:
                left, ids = trajectories.without_tasks(text, phrase, queries)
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
