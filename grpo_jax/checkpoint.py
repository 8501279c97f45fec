"""Checkpoints: the learner's state, and beside it everything else that a resume needs."""

from dataclasses import asdict, dataclass, field
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from grpo_jax.records import reading

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Progress:
    """Where a run stands. Every random key derives from `seed`, `step` and `tasks_drawn`."""

    seed: int
    step: int = 0
    tasks_drawn: int = 0
    memory_position: int = 0
    skipped_updates: int = 0
    always_solved: list[int] = field(default_factory=list)  # Chains that the curriculum dropped.
    best_step: int = 0
    best_success: float = -1.0
    evaluations: dict[str, Any] = field(default_factory=dict)  # Those made before training.
    warnings: list[str] = field(default_factory=list)


class Checkpoints:
    """Keeps the latest and the best. One that a crash left half written is never seen."""

    def __init__(self, folder: epath.PathLike) -> None:
        options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
        absolute = folder if "://" in str(folder) else epath.Path(folder).resolve()
        self._manager = ocp.CheckpointManager(absolute, options=options)

    def latest(self) -> Progress | None:
        step = self._manager.latest_step()
        if step is None:
            return None
        only_progress = ocp.args.Composite(progress=ocp.args.JsonRestore())
        stored = self._manager.restore(step, args=only_progress).progress
        with reading(self._manager.directory, stored, _FORMAT_VERSION) as fields:
            return Progress(**fields)

    def save(self, progress: Progress, **trees: Any) -> None:
        items: dict[str, Any] = {
            name: ocp.args.StandardSave(tree) for name, tree in trees.items() if tree is not None
        }
        stored = ocp.args.JsonSave(asdict(progress) | {"format_version": _FORMAT_VERSION})
        self._manager.save(progress.step, args=ocp.args.Composite(progress=stored, **items))
        for step in set(self._manager.all_steps()) - {progress.step, progress.best_step}:
            self._manager.delete(step)

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        """Returns the named trees with the shardings of `like`, whatever mesh saved them."""
        items = {
            name: ocp.args.StandardRestore(tree) for name, tree in like.items() if tree is not None
        }
        return like | dict(self._manager.restore(step, args=ocp.args.Composite(**items)))
