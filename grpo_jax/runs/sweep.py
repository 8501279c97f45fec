"""Runs a sweep's cells, each in a run's folder of its own.

Cells with the same warm start make it once. In an array job, cells that begin at the same moment
each make it, and a retest waits for its run, or trains it if no other process does. On several
hosts the warm start is not shared, and a retest must begin after its run has ended.
"""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.reporting import scores
from grpo_jax.runs import inputs
from grpo_jax.runs.config import changed_fields, fields, without_training_plugins
from grpo_jax.runs.evaluate import evaluate, held_out_suite
from grpo_jax.runs.sweep_cells import Cell, Variants, cells_of
from grpo_jax.runs.train import train_in
from grpo_jax.runs.workdir import Busy, Workdir, all_masked, listing
from grpo_jax.text import masked
from grpo_jax.training import hosts
from grpo_jax.types import InputError, Stopped

_POLLING_SECONDS = 30.0

_log = logging.getLogger(__name__)


async def sweep(
    config: ConfigDict, variants: Variants, workdir: str | Path, seeds: Sequence[int] = (0,)
) -> dict[str, dict[str, Any] | Exception]:
    """Runs or resumes each variant at each seed. Returns, by folder, its summary or its error.

    `variants` maps a name to overrides of dotted fields. The first is a report's baseline.
    """
    cells, results = cells_of(config, variants, seeds), dict[str, dict[str, Any] | Exception]()
    for cell in cells:
        try:
            results[cell.folder] = await run_cell(cell, cells, workdir)
        except Stopped:
            raise
        except Exception as error:
            _log.error("%s failed: %s", cell.folder, masked(str(error)))
            traceback.clear_frames(error.__traceback__)  # They hold the device's memory.
            results[cell.folder] = error
    return results


async def run_cell(cell: Cell, cells: Sequence[Cell], workdir: str | Path) -> dict[str, Any]:
    """Runs one cell and returns its summary. A failure stays in `error.txt` until it succeeds."""
    root = Workdir(workdir)
    root.read("sweep")  # Refuses a file that grpo-jax did not write.
    if root.holds_run():
        raise InputError(f"{root.path} holds a run, not a sweep. Use another workdir.")
    _mask_folder_names(root, cells)
    folder = Workdir(root.path / cell.folder)
    folder.create()
    root.write("sweep", {"variants": list(dict.fromkeys(other.variant for other in cells))})
    try:
        if cell.retests:
            await run_cell(cell.retests, cells, workdir)
            summary = await _retest(cell, folder, Workdir(root.path / cell.retests.folder))
        else:
            summary = await _train(cell, cells, folder, root)
    except (Stopped, Busy):
        raise
    except Exception as error:
        told = str(error) if isinstance(error, InputError) else traceback.format_exc()
        (folder.path / "error.txt").write_text(masked(told) + "\n")
        raise
    (folder.path / "error.txt").unlink(missing_ok=True)
    return summary


def _mask_folder_names(root: Workdir, cells: Sequence[Cell]) -> None:
    """Renames the folders that format 1 named after a URL with its secret, so that they resume."""
    wanted = {cell.variant for cell in cells}
    for old in listing(root.path):
        seeds = [path for path in listing(old) if (path / "config.json").exists()]
        if old.name not in wanted and not old.name.startswith(".") and seeds:
            new = root.path / Workdir(seeds[0]).without_secrets(old.name)
            if new.name in wanted and not new.exists():
                with contextlib.suppress(FileNotFoundError):  # Another cell was quicker.
                    old.rename(new)


async def _train(
    cell: Cell, cells: Sequence[Cell], folder: Workdir, root: Workdir
) -> dict[str, Any]:
    """Trains a cell. In an array job its retests begin with it, so all but one must wait."""
    waits = any(other.retests is cell for other in cells) and not cell.config.system.distributed
    while True:
        try:
            return await train_in(folder, cell.config, None, root)
        except Busy as busy:
            if not waits:
                raise
            _log.info("%s Waiting.", busy)
        await asyncio.sleep(_POLLING_SECONDS)


async def _retest(cell: Cell, folder: Workdir, run: Workdir) -> dict[str, Any]:
    """Evaluates the weights of `run` under the cell's config, unless that is already done."""
    if folder.holds_run():
        raise InputError(f"{folder.path} holds a run, which a retest would overwrite.")
    summary, config = folder.read("summary"), folder.carried_over(cell.config)
    if summary and not changed_fields(fields(folder.stored_config()), all_masked(fields(config))):
        testing, suite = without_training_plugins(config), held_out_suite(config, run)
        given = inputs.of_suite(testing, suite).digests()
        if summary.get("inputs", given) == given:
            return scores.upgraded(summary, config.data.name)
    found = await evaluate(config, str(run.path))
    (final,) = found["eval"].values()
    if hosts.is_leader() and summary:
        folder.reopen()
    summary = {"eval": {"final": final}, "inputs": found["inputs"]}
    if hosts.is_leader():
        folder.write("config", {"config": config.to_dict()})
        folder.write("summary", summary)
    return summary
