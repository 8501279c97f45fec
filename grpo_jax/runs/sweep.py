"""Lists a sweep's cells, which are each variant at each seed, and runs each in its own folder.

Cells with the same warm start make it once. In an array job, cells that begin at the same moment
each make it, and a retest waits for its run, or trains it if no other process does. On several
hosts the warm start is not shared, and a retest must begin after its run has ended.

What needs JAX is imported late, so that listing the cells is quick.
"""

import asyncio
import collections
import contextlib
import itertools
import logging
import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.runs import definitions, split_variant
from grpo_jax.runs.config import changed_fields, fields, from_fields, load_config
from grpo_jax.runs.workdir import Busy, Workdir, all_masked, folder_name, listing
from grpo_jax.text import masked
from grpo_jax.types import InputError, Stopped

Variants = Mapping[str, Mapping[str, Any]]  # Each one's overrides, by its name.

_NAME = re.compile(r"\w[\w.,=+-]*")
_POLLING_SECONDS = 30.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cell:
    """Holds one run of a sweep."""

    variant: str
    config: ConfigDict
    retests: "Cell | None" = None  # It trains nothing, but tests that cell's checkpoint.

    @property
    def folder(self) -> str:
        """Returns the cell's folder, relative to the sweep's."""
        return f"{self.variant}/seed_{self.config.seed}"


def cells_of(
    config: ConfigDict, variants: Variants, seeds: Sequence[int], retests: Variants | None = None
) -> list[Cell]:
    """Returns a cell for each variant and retest at each seed.

    They are ordered by seed, so that more seeds renumber nothing, and a sweep that is cut short
    has run its variants equally often. A retest evaluates the first variant's weights.
    """
    retests = retests or {}
    names = [*variants, *retests]
    if not variants or not seeds or len(set(seeds)) < len(seeds) or len(set(names)) < len(names):
        raise InputError("A sweep needs at least one variant and one seed, and each only once.")
    for name, overrides in {**variants, **retests}.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name) and isinstance(overrides, Mapping)):
            raise InputError(
                masked(f"The variant {name!r} needs a folder's name, and a dict of fields.")
            )
        if "seed" in overrides:
            raise InputError(f"The variant {name} sets the seed. Give seeds to the sweep instead.")
    cells = []
    for seed in seeds:
        base = fields(config) | {"seed": seed}
        trained = [Cell(name, from_fields(base, variants[name])) for name in variants]
        first = fields(trained[0].config)
        cells += trained
        cells += [Cell(x, from_fields(first, retests[x]), trained[0]) for x in retests]
    return cells


def load_sweep(name: str, overrides: Mapping[str, Any], seeds: Sequence[int]) -> list[Cell]:
    """Returns the cells of a shipped sweep or a Python file, with any `:variant` of its config."""
    source, variant = split_variant(name)
    defined = definitions(source, "sweeps")
    if "VARIANTS" not in defined or not isinstance(defined.get("CONFIG"), str):
        raise InputError(f"{source} must define CONFIG, a config's name or file, and VARIANTS.")
    for key in ("VARIANTS", "SETTINGS", "RETESTS"):
        if not isinstance(defined.get(key, {}), dict):
            raise InputError(f"{key} in {source} must be a dict.")
    if variant:  # The sweep's own sizes would undo a smoke variant's.
        config = load_config(f"{defined['CONFIG']}:{variant}", overrides)
    else:
        config = load_config(defined["CONFIG"], defined.get("SETTINGS", {}) | dict(overrides))
    return cells_of(config, defined["VARIANTS"], seeds or [config.seed], defined.get("RETESTS"))


def grid(axes: Sequence[str]) -> Variants:
    """Returns every combination of axes written as `FIELD=A,B`, under names without secrets.

    A comma inside brackets or braces is part of a value, as in `extra.betas=[1,2],[3,4]`.
    """
    choices: list[list[tuple[str, str]]] = []
    for axis in axes:
        field, equals, values = axis.partition("=")
        if not equals:
            raise InputError(f"Write --vary=FIELD=A,B, not {masked(axis)!r}.")
        if any(field == earlier[0][0] for earlier in choices):
            raise InputError(f"{field} is varied twice. Write --vary={field}=A,B.")
        choices.append([(field, value) for value in _split(values)])
    labels = itertools.product(*map(_labels, choices))
    folders = [folder_name(",".join(label)) for label in labels]
    if len(set(folders)) < len(folders):
        raise InputError("Two of the values to vary would share a folder.")
    names = [folder or "default" for folder in folders]
    return dict(zip(names, map(dict, itertools.product(*choices)), strict=True))


def _split(values: str) -> list[str]:
    """Splits `values` at each comma that is outside brackets and braces."""
    parts: list[str] = []
    for part in values.split(","):
        if parts and sum(map(parts[-1].count, "[{")) > sum(map(parts[-1].count, "]}")):
            parts[-1] += f",{part}"
        else:
            parts.append(part)
    return parts


def _labels(axis: Sequence[tuple[str, str]]) -> list[str]:
    """Returns `FIELD=VALUE` for each value. URLs that differ only by a secret are numbered."""
    labels, seen = [], collections.Counter[str]()
    for field, value in axis:
        shown = masked(value)
        seen[shown] += 1
        number = f"-{seen[shown]}" if seen[shown] > 1 and shown != value else ""
        labels.append(f"{field}={shown}{number}")
    return labels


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
    from grpo_jax.runs.train import train_in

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
    from grpo_jax.reporting import scores
    from grpo_jax.runs import inputs
    from grpo_jax.runs.config import without_training_plugins
    from grpo_jax.runs.evaluate import evaluate, held_out_suite
    from grpo_jax.training import hosts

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
