"""Saves and restores the learner's state, with everything else that a resume needs."""

import fnmatch
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath
from etils.epath import gpath

from grpo_jax.records import reading
from grpo_jax.reporting.scores import demonstrations_of

_FORMAT_VERSION = 2


@dataclass(frozen=True)
class Progress:
    """Holds where a run stands. Every random key derives from `seed`, `step` and `tasks_drawn`."""

    seed: int
    step: int = 0
    tasks_drawn: int = 0
    memory_position: int = 0
    skipped_updates: int = 0
    steps_without_gradient: int = 0
    cut_results: int = 0  # Tool results in training of which the model saw only the start.
    always_solved: list[int] = field(default_factory=list)  # Chains that the curriculum dropped.
    # For `grpo.draw_by_family`: each family's recent rate of mixed groups.
    mixed_rates: dict[str, float] = field(default_factory=dict)
    # For `grpo.guidance`: the tasks whose demonstrations it has used and the warm start did not,
    # and the successes that memory has stored, as programs without their values.
    demonstrated: list[str] = field(default_factory=list, repr=False)
    solutions: list[dict[str, Any]] = field(default_factory=list, repr=False)
    best_step: int = 0
    best_success: float = -1.0
    best_reward: float = -sys.float_info.max  # It breaks ties in success. Format 1 lacks it.
    evaluations: dict[str, Any] = field(default_factory=dict)  # Those made before training.
    warnings: list[str] = field(default_factory=list)
    # Under `grpo.staleness=1`: the progress at which this step's rollouts were started, one step
    # ago, and the position of their first group.
    previous: "Progress | None" = None
    next_position: int = 0

    def is_beaten_by(self, success: float, reward: float, assumes_unit_scale: bool) -> bool:
        """Returns whether a checkpoint with these validation means replaces the best one.

        The highest success wins. Reward breaks a tie, and then the later wins. A reward above 1
        shows that a success which assumes the unit scale means little, so reward alone decides.
        """
        if assumes_unit_scale and max(reward, self.best_reward) > 1:
            return reward >= self.best_reward
        return (success, reward) >= (self.best_success, self.best_reward)

    def demonstrations(self) -> dict[str, int]:
        """Returns how many demonstrations the weights have had, or nothing for an older run."""
        used = demonstrations_of(self.evaluations.get("warm_start", {}))
        for name in used.keys() & {"demonstrations", "correct_demonstrations"}:
            used[name] += len(self.demonstrated)
        return used


class _LiteralPath(gpath.PosixGPath):
    """A path whose own name is never read as a pattern.

    Orbax finds a checkpoint's parts by `glob`, and epath's finds nothing under `lr[1]`.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]


class Checkpoints:
    """Keeps the latest checkpoint, the best one, and those whose steps are in `kept`.

    One that a crash left half written is never seen.
    """

    def __init__(self, folder: epath.PathLike, kept: Collection[int] = ()) -> None:
        options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
        absolute = folder if "://" in str(folder) else epath.Path(folder).resolve()
        self._manager = ocp.CheckpointManager(_LiteralPath(str(absolute)), options=options)
        self._kept = kept

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in order."""
        return sorted(self._manager.all_steps())

    def latest(self) -> Progress | None:
        """Returns the progress at the latest checkpoint, if there is one."""
        step = self._manager.latest_step()
        return None if step is None else self.progress(step)

    def progress(self, step: int) -> Progress:
        """Returns the progress at a step, without reading its weights."""
        only_progress = ocp.args.Composite(progress=ocp.args.JsonRestore())
        stored = self._manager.restore(step, args=only_progress).progress
        with reading(self._manager.directory, stored, _FORMAT_VERSION) as fields:
            if fields.get("previous"):
                fields["previous"] = Progress(**fields["previous"])
            return Progress(**fields)

    def save(self, progress: Progress, **trees: Any) -> None:
        """Saves the named trees at `progress.step`, and deletes the checkpoints not kept."""
        items = {name: ocp.args.StandardSave(tree) for name, tree in _with_arrays(trees)}
        stored = ocp.args.JsonSave(asdict(progress) | {"format_version": _FORMAT_VERSION})
        self._manager.save(progress.step, args=ocp.args.Composite(progress=stored, **items))
        for step in set(self.steps()) - {progress.step, progress.best_step, *self._kept}:
            self._manager.delete(step)

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        """Returns the named trees with the shardings of `like`, whatever mesh saved them."""
        items = {name: ocp.args.StandardRestore(tree) for name, tree in _with_arrays(like)}
        return like | dict(self._manager.restore(step, args=ocp.args.Composite(**items)))


def _with_arrays(trees: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the trees that Orbax can store. The state of plain SGD, for one, has no arrays."""
    return [(name, tree) for name, tree in trees.items() if jax.tree.leaves(tree)]
