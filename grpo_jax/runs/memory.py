"""Opens a run's memory, fills it during training, and measures reuse on a fresh query stream."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.memory.embedders import Embedder, load_embedder
from grpo_jax.memory.location import FILE_IN_FOLDER
from grpo_jax.memory.sqlite import copy_store
from grpo_jax.memory.store import Store
from grpo_jax.reporting.intervals import paired_difference
from grpo_jax.reporting.progress import progress
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import KINDS, remember
from grpo_jax.reuse.trial import run_trial
from grpo_jax.runs import guidance
from grpo_jax.tasks.suite import Suite
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.evaluation import by_verifier
from grpo_jax.training.rollout import Rollout
from grpo_jax.training.trainer import LanguageTrainee, Trainer
from grpo_jax.types import InputError, Memory, Task, Trajectory


def check(config: ConfigDict, rollout: Rollout) -> None:
    """Raises `InputError` if the agent reads a memory and the config cannot give it one."""
    if rollout.memory_use == "unused":
        return
    if not config.reuse.embedder:
        raise InputError("This agent needs a memory. Set reuse.embedder.")
    if config.system.distributed or config.reuse.queries:
        raise InputError("An agent that reads its memory needs one host, and reuse.queries=0.")


@contextlib.contextmanager
def scratch_store(config: ConfigDict, memory: Path | None) -> Iterator[Store]:
    """Yields a temporary copy of the store in the file `memory`, or an empty store."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / FILE_IN_FOLDER
        if memory and memory.exists():
            copy_store(memory, copy)
        with contextlib.closing(Store(copy, config.reuse.embedder)) as store:
            yield store


def embedder_for(config: ConfigDict) -> Embedder | None:
    """Returns the config's embedder, or None if the run has no memory."""
    return load_embedder(config.reuse.embedder) if config.reuse.embedder else None


def open_store(
    path: Path, embedder: Embedder, at: Progress | None, rollout: Rollout, was_finished: bool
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
    """Returns the trainer with this store as its memory, set to store each episode in it."""

    def add(memory: Memory, task: Task, trajectory: Trajectory) -> None:
        # RULER's scores are relative to a group, so only the verifier can say what is worth reuse.
        remember(memory, task, trajectory, trajectory.rewards.get("success"), model)

    if trainer.rollout.memory_use != "unused":  # Such an agent fills the store itself.
        return replace(trainer, memory=store)
    return replace(trainer, memory=store, remember=add)


def _as_given(written: Trajectory) -> Trajectory:
    """Returns a verified guess without its marks, since reuse learns nothing from marked turns."""
    conversations = tuple(
        replace(said, messages=tuple(replace(m, action="regenerate") for m in said.messages))
        for said in written.conversations
    )
    return replace(written, conversations=conversations)


async def serve(config: ConfigDict, trainer: Trainer, suite: Suite, memory: Path) -> dict[str, Any]:
    """Serves one stream with and without reuse, and returns a summary of both.

    The model keeps its present weights. Reuse learns from the stream, in a copy of the memory.
    After a warm start from memory, that copy also gets the verified episodes of the warm start.
    The run stores none of them, so memory writes them again.
    """
    settings, start = config.reuse, config.warm_start
    assert suite.verify and isinstance(trainer.trainee, LanguageTrainee)
    tasks = suite.stream(settings.queries, config.data.seed)
    with contextlib.ExitStack() as cleanup:
        store = cleanup.enter_context(scratch_store(config, memory))
        if start.kind == "memory" and not start.run and (start.demonstrations or start.path):
            written, _ = await guidance.written_by_memory(config, suite, by_verifier(suite.verify))
            for task, trajectory in written:
                remember(store, task.blind(), _as_given(trajectory), 1.0, config.model.name)
        reuse = Reuse(
            store,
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
    repeats = [(task.prompt, *task.context.items()) for task in tasks]  # Repeats are a cluster.
    _, *interval = paired_difference(reusing, plain, clusters=repeats)
    return trial.summary() | {
        "success_difference_interval": interval,
        "calls_with": [served.calls for served in trial.reusing],
        "calls_without": [served.calls for served in trial.plain],
    }
