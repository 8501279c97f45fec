"""Trains each variant of a config at each seed, or resumes the sweep in the workdir.

grpo-jax sweep --sweep=objectives --workdir=runs/objectives --seeds=0,1,2 [--config.a.b=v ...]
grpo-jax sweep --config=helpdesk --vary=grpo.kl=0,0.1 --workdir=runs/kl
Add --list to number the cells, and --cell=N to run one of them, as in an array job.
"""

import asyncio
import signal
import subprocess
import sys

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.runs import shipped
from grpo_jax.runs.config import load_config
from grpo_jax.runs.sweep import Cell, cells_of, grid, load_sweep, run_cell
from grpo_jax.runs.workdir import Workdir
from grpo_jax.types import InputError, Stopped

_SWEEP = flags.DEFINE_string(
    "sweep", None, f"A Python file or one of {', '.join(shipped('sweeps'))}; add :smoke to try it."
)
_CONFIG = flags.DEFINE_string("config", None, "Instead of --sweep: a file or a shipped name.")
_VARY = flags.DEFINE_multi_string("vary", [], "With --config: FIELD=A,B. Several make a grid.")
_SEEDS = flags.DEFINE_list("seeds", [], "The seeds, as 0,1,2. The default is the config's seed.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The folder for the runs, each in VARIANT/seed_N.")
_LIST = flags.DEFINE_bool("list", False, "Print the cells, and run none.")
_CELL = flags.DEFINE_integer("cell", None, "Run only this cell, counting from 0.", 0)


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Lists the cells, runs one of them, or runs them all."""
    cells = _cells(overrides)
    if _LIST.value:
        print("\n".join(f"{index} {cell.folder}" for index, cell in enumerate(cells)))
    elif not _WORKDIR.value:
        raise InputError("Give --workdir.")
    elif _CELL.value is None:
        _run_each(cells, _WORKDIR.value)
        print(f"To compare the runs: grpo-jax report {_WORKDIR.value}")
    elif _CELL.value >= len(cells):
        raise InputError(f"The cells are numbered from 0 to {len(cells) - 1}.")
    else:
        from grpo_jax.reporting.summary import print_table  # Late, so that --list is quick.

        print_table(asyncio.run(run_cell(cells[_CELL.value], cells, _WORKDIR.value)))


def _cells(overrides: dict[str, str]) -> list[Cell]:
    if bool(_SWEEP.value) == bool(_CONFIG.value) or (_SWEEP.value and _VARY.value):
        raise InputError("Give either --sweep, or --config with --vary.")
    if not all(seed.isdecimal() for seed in _SEEDS.value):
        raise InputError("--seeds takes whole numbers, as in 0,1,2.")
    seeds = list(map(int, _SEEDS.value))
    if _SWEEP.value:
        return load_sweep(_SWEEP.value, overrides, seeds)
    config = load_config(str(_CONFIG.value), overrides)
    return cells_of(config, grid(_VARY.value), seeds or [config.seed])


def _run_each(cells: list[Cell], workdir: str) -> None:
    """Runs each cell in a process of its own, so that a crash costs only that cell."""
    root, failed, received = Workdir(workdir), [], list[int]()
    root.create()
    child: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        if child:
            child.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Unless under nohup.
        signal.signal(signal.SIGHUP, lambda *_: pass_on(signal.SIGTERM, None))
    for index, cell in enumerate(cells):
        print(f"Cell {index} of 0 to {len(cells) - 1}: {cell.folder}", flush=True)
        command = [sys.executable, "-m", "grpo_jax.experiments.sweep", f"--cell={index}"]
        # In a session of its own, or Ctrl-C would reach it twice, and stop it unsaved.
        child = subprocess.Popen([*command, *sys.argv[1:]], start_new_session=True)
        failed += [cell.folder] if child.wait() else []
        if received:
            raise Stopped("The same command resumes the sweep.", received[0])
        if child.returncode < 0:  # It had no chance to say so itself.
            told = f"It was ended by signal {-child.returncode}, perhaps for want of memory."
            print(told, file=sys.stderr)
            Workdir(root.path / cell.folder).create()
            (root.path / cell.folder / "error.txt").write_text(told + "\n")
    if failed:
        raise InputError(f"These failed, and the same command tries them again: {' '.join(failed)}")


if __name__ == "__main__":
    launch(main)
