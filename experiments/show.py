"""Prints a run's trajectories as conversations.

grpo-jax show runs/quickstart [--failed] [--family=NAME] [--limit=20]
grpo-jax show runs/quickstart --step=last
grpo-jax show runs/quickstart --split=test --agent=warm_start
grpo-jax show runs/quickstart --evaluation=last

By default it shows the final test, or the latest steps of a run that has not ended. In place of a
run, it takes one .jsonl file from a run's trajectories folder. Attempts that read the same are
shown once, with their count. Control characters are spelled out.
"""

import contextlib
import sys
from typing import TYPE_CHECKING, Any

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.types import InputError

if TYPE_CHECKING:
    from grpo_jax.reporting.trajectories import Log

MAX_WORDS = 1  # Positional arguments.

_STEP = flags.DEFINE_string("step", None, "Show this training step: a number, or last.")
_SPLIT: Any = flags.DEFINE_enum(
    "split", None, ["train", "validation", "test"], "Show this split. Training is newest first."
)
_AGENT = flags.DEFINE_string("agent", None, "Show the test of final, warm_start or a baseline.")
_EVALUATION = flags.DEFINE_string(
    "evaluation", None, "Show what `grpo-jax evaluate` kept: its number, or last."
)
_FAMILY = flags.DEFINE_string("family", None, "Show only the tasks of this family.")
_TASK = flags.DEFINE_string("task", None, "Show only the task with this id.")
_FAILED = flags.DEFINE_bool("failed", False, "Show only attempts that were wrong or unfinished.")
_LIMIT = flags.DEFINE_integer("limit", 5, "Show at most this many tasks. 0 shows all.", 0)


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Prints the trajectories that the flags choose."""
    if not words or overrides:
        raise InputError("Give the folder of a run, and no config.")
    from grpo_jax.reporting.trajectories import show  # Late, so that --help need not wait for it.

    sections = show(
        _chosen_logs(words[0]),
        family=_FAMILY.value,
        task_id=_TASK.value,
        failed=_FAILED.value,
        limit=_LIMIT.value or None,
    )
    with contextlib.suppress(BrokenPipeError):  # As when piped to `head`.
        for section in sections:
            sys.stdout.buffer.write(f"{section}\n".encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()


def _chosen_logs(name: str) -> list["Log"]:
    """Returns the logs that the flags choose, in the order to show them."""
    from etils import epath

    from grpo_jax.reporting.trajectories import Log, find_logs, select_logs
    from grpo_jax.runs.workdir import Workdir

    wanted = {flag.name: flag.value for flag in (_STEP, _SPLIT, _AGENT, _EVALUATION)}
    if name.endswith(".jsonl") and epath.Path(name).is_file():
        if any(wanted.values()):
            raise InputError("--step, --split, --agent and --evaluation need a run, not a file.")
        return [Log(epath.Path(name), split="")]
    folder = Workdir(name).path
    if not (logs := find_logs(folder)):
        raise InputError(f"{folder} holds no trajectories. Give a run, or one cell of a sweep.")
    logs = select_logs(logs, **wanted)
    # Where the flags leave a choice, prefer the final test, then training, then an evaluation.
    own = [log for log in logs if log.evaluation is None]
    final = [log for log in own if log.agent == "final"]
    steps = [log for log in reversed(own) if log.step is not None]
    if _TASK.value:  # It may be in any log.
        return logs[::-1]
    has_ended = (folder / "summary.json").exists()
    return (final if has_ended else steps) or steps or final or own[::-1] or logs[-1:]


if __name__ == "__main__":
    launch(main)
