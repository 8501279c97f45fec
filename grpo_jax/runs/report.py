"""Finds runs, sorts them into variants, and writes the report on them."""

import collections
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpo_jax.reporting import comparison, page
from grpo_jax.reporting.comparison import Run, Variant, are_comparable, compare
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.reporting.scores import upgraded
from grpo_jax.reporting.trajectories import find_logs, load_groups
from grpo_jax.runs.config import fields
from grpo_jax.runs.workdir import Workdir, local_path
from grpo_jax.text import printable
from grpo_jax.types import Group, InputError, os_errors_as

_MAX_DEPTH = 3  # Folders below the one given.
_MAX_STEP_GROUPS, _MAX_TEST_GROUPS = 4, 24  # Shown on the page.

_log = logging.getLogger(__name__)


def report(
    folders: str | Path | Sequence[str | Path], out: str | Path, *, baseline: str | None = None
) -> Path:
    """Writes the page `out`, with a .csv and a .md beside it. A folder is a run, or holds runs."""
    out = local_path(out)
    if out.suffix != ".html":
        raise InputError(f"The report's name must end in .html, unlike {out}.")
    runs, unsaved = _find([folders] if isinstance(folders, str | Path) else folders)
    variants = _variants(runs)
    gaps = [
        f"{variant.name}, seed {run.settings['seed']}, has not ended, and is not in the table."
        for variant in variants
        for run in variant.runs
        if not run.summary
    ]
    gaps += [
        f"{variant.name}, seed {seed}: the judge gave no verdict on {found['unjudged']} of "
        f"{found['n']} tasks, which count as no success."
        for variant in variants
        for seed, found in variant.tested().items()
        if found.get("unjudged")
    ]
    gaps += [f"{_shown(run)} has failed or only begun, and is left out." for run in unsaved]
    by_name = {variant.name: variant for variant in variants}
    if baseline is not None and baseline not in by_name:
        raise InputError(f"The baseline must be one of {', '.join(by_name)}, not {baseline!r}.")
    compared_with = by_name[baseline] if baseline else variants[0]
    gaps += [
        f"{variant.name} and {compared_with.name} differ in their test or in their task file's "
        "version, so no difference is given."
        for variant in variants
        if not are_comparable(variant, compared_with)
    ]
    for gap in gaps:
        _log.warning("%s", printable(gap))
    rows = compare(variants, compared_with) + comparison.count_demonstrations(variants)
    parts = compare(variants, compared_with, by_part=True)
    texts = {".csv": comparison.as_csv(rows + parts), ".md": comparison.as_markdown(rows + parts)}
    texts[".html"] = page.render(variants, compared_with, rows, parts, gaps)
    with os_errors_as(f"Cannot write {out}"):
        for ending in (".csv", ".md"):  # Nobody named these, so they may be someone's own.
            file, headings = out.with_suffix(ending), texts[ending].splitlines()[0].encode()
            if file.exists() and headings not in file.read_bytes()[:1000]:
                raise InputError(f"{file} is not a report's table. Give the page another name.")
        out.parent.mkdir(parents=True, exist_ok=True)
        for ending, text in texts.items():
            out.with_suffix(ending).write_text(text, encoding="utf-8", newline="")
    return out


def _find(folders: Sequence[str | Path]) -> tuple[list[Workdir], list[Workdir]]:
    """Returns the runs, and the sweep cells that have saved nothing."""
    found: dict[str, Workdir] = {}
    for given in folders:
        if not (runs := list(_runs_in(Workdir(given), _MAX_DEPTH))):
            raise InputError(f"{given} holds no run.")
        found |= {str(run.path.resolve()): run for run in runs}
    if not (saved := [run for run in found.values() if run.has_saved()]):
        raise InputError("A report needs at least one run that has saved something.")
    return saved, [run for run in found.values() if run not in saved]


def _variants(folders: Sequence[Workdir]) -> list[Variant]:
    """Groups runs into variants: those that differ only by seed and layout, on the same test."""
    alike: dict[str, list[Run]] = collections.defaultdict(list)
    names: dict[str, str] = {}
    for folder in folders:
        settings = {
            k: v for k, v in fields(folder.stored_config()).items() if not k.startswith("system.")
        }
        summary, is_cell = folder.read("summary"), folder.path.name.startswith("seed_")
        summary = summary and upgraded(summary, settings["data.name"])
        name = folder.without_secrets(
            (folder.path.parent if is_cell else folder.path).resolve().name
        )
        # A sweep's variants stay apart, even if they differ only by layout.
        keys = (repr([settings | {"seed": None}, is_cell and name, n]) for n in itertools.count())
        key = next(
            k for k in keys if not any(_clashes(x, settings["seed"], summary) for x in alike[k])
        )
        if key not in names:
            names[key] = _shown(folder) if name in names.values() else name
        groups = {} if alike[key] else _sample(folder)
        alike[key].append(Run(settings, summary, read_metrics(folder.path), groups))
    return [Variant(names[key], runs) for key, runs in alike.items()]


def _clashes(run: Run, seed: int, summary: dict | None) -> bool:
    """Returns whether two runs of one config must be separate variants.

    A seed counts only once, and tasks, code or weights can change under one path.
    """
    ended = [s for s in (run.summary, summary) if s]
    tasks = {s["eval"]["final"].get("tasks") for s in ended}
    inputs = [s["inputs"] for s in ended if "inputs" in s]
    return run.settings["seed"] == seed or len(tasks) > 1 or inputs[1:] not in ([], inputs[:1])


def _shown(folder: Workdir) -> str:
    return folder.without_secrets(str(folder.path))


def _runs_in(folder: Workdir, depth: int) -> Iterator[Workdir]:
    has_begun = any((folder.path / name).exists() for name in ("config.json", "error.txt"))
    if folder.has_saved() or (has_begun and folder.path.name.startswith("seed_")):
        yield folder
    elif depth and folder.path.exists():
        order = (folder.read("sweep") or {}).get("variants", [])
        inside = sorted(p for p in folder.path.iterdir() if p.is_dir() and p.name[0] != ".")
        for path in sorted(inside, key=lambda p: [*order, p.name].index(p.name)):
            yield from _runs_in(Workdir(path), depth - 1)


def _sample(folder: Workdir) -> dict[str, list[Group]]:
    """Returns a few groups of a run's first, middle and last steps, and of its final test."""
    logs = [log for log in find_logs(folder.path) if log.evaluation is None]
    steps = [log for log in logs if log.step is not None]
    chosen = [steps[i] for i in (0, len(steps) // 2, -1)] if steps else []
    sample = {f"Step {log.step}": load_groups(log.path, _MAX_STEP_GROUPS) for log in chosen}
    if final := [log for log in logs if log.agent == "final"]:
        sample["The final test"] = load_groups(final[0].path, _MAX_TEST_GROUPS)
    return sample
