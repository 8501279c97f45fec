"""Lists a sweep's cells: each variant of a config, at each seed."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.runs import definitions, split_variant
from grpo_jax.runs.config import fields, from_fields, load_config
from grpo_jax.text import masked
from grpo_jax.types import InputError

Variants = Mapping[str, Mapping[str, Any]]  # Each one's overrides, by its name.

_NAME = re.compile(r"\w[\w.,=+-]*")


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


def folder_name(text: str) -> str:
    """Returns `text` with `_` in place of each character that a folder's name should not hold."""
    return re.sub(r"[^\w.,=+-]", "_", text)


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
