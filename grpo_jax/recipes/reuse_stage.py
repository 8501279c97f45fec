"""A run's memory: filled while it trains, and afterwards tried on a fresh stream of queries."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.checkpoint import Progress
from grpo_jax.loop import Trainer
from grpo_jax.memory.database import copy_store
from grpo_jax.memory.embedders import Embedder, load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.reporting.intervals import paired_difference
from grpo_jax.reporting.progress import progress
from grpo_jax.reuse.episodes import remember
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.reuse.trial import run_trial
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import InputError, Task, Trajectory


def embedder_for(config: ConfigDict) -> Embedder | None:
    return load_embedder(config.reuse.embedder) if config.reuse.embedder else None


def open_store(path: Path, embedder: Embedder, at: Progress | None) -> Store:
    """The store as it was at the checkpoint: the steps since then are about to be run again."""
    store = Store(path, embedder)
    if at is not None:
        store.rewind(at.memory_position)
    elif store.position:
        store.close()
        raise InputError(f"{path} is from a run whose checkpoints are gone. Use another workdir.")
    return store


def remembering(trainer: Trainer, store: Store, model: str) -> Trainer:
    def add(task: Task, trajectory: Trajectory) -> None:
        # RULER's scores are relative to a group, so only the verifier can say what is worth reuse.
        remember(store, task, trajectory, trajectory.rewards.get("success"), model)

    return replace(trainer, memory=store, remember=add)


async def serve(config: ConfigDict, trainer: Trainer, suite: Suite, memory: Path) -> dict[str, Any]:
    """Serves the same stream with and without reuse, by the weights that the model now has.

    Reuse learns from the stream, in a copy of the memory.
    """
    settings = config.reuse
    assert suite.verify
    with contextlib.ExitStack() as cleanup:
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / memory.name
        copy_store(memory, copy)
        reuse = Reuse(
            cleanup.enter_context(contextlib.closing(Store(copy, settings.embedder))),
            error_budget=settings.error_budget,
            audit_rate=settings.audit_rate,
            seed=config.seed,
            background=False,
        )
        trial = await run_trial(
            make_agent=lambda model: suite.agent(model, config.agent.max_turns),
            model=trainer.model,
            model_name=config.model.name,
            environment=suite.environment,
            verify=suite.verify,
            tasks=suite.stream(settings.queries, config.data.seed),
            reuse=reuse,
            options=trainer.rollout.greedy().options,
            concurrency=settings.concurrency,
            on_progress=cleanup.enter_context(
                progress("Without and with reuse", 2 * settings.queries)
            ),
        )
    successes = ([served.success for served in arm] for arm in (trial.reusing, trial.plain))
    _, *interval = paired_difference(*successes)
    return trial.summary() | {
        "success_difference_interval": interval,
        "calls_with": [served.calls for served in trial.reusing],
        "calls_without": [served.calls for served in trial.plain],
    }
