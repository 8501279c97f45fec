"""Trains, evaluates, sweeps and exports runs, each from a config.

This module finds configs and sweeps by name. It imports little, so that `--help` can list them.
"""

import importlib
import importlib.resources
import runpy
from pathlib import Path
from typing import Any, Literal

from grpo_jax.types import InputError

Kind = Literal["configs", "sweeps"]

_PACKAGES = {"configs": "grpo_jax.configs", "sweeps": "grpo_jax.configs.sweeps"}


def shipped(kind: Kind) -> list[str]:
    """Returns the names of the configs or sweeps that come with the package."""
    files = (Path(file.name) for file in importlib.resources.files(_PACKAGES[kind]).iterdir())
    return sorted({file.stem for file in files if file.suffix == ".py"} - {"__init__", "base"})


def split_variant(name: str) -> tuple[str, str]:
    """Splits `NAME:VARIANT` into its two parts. The variant may be empty."""
    source, _, variant = name.rpartition(":") if ":" in Path(name).name else (name, "", "")
    return source, variant


def definitions(source: str, kind: Kind) -> dict[str, Any]:
    """Returns the globals of a shipped config or sweep, or of a Python file."""
    if source in shipped(kind):
        return vars(importlib.import_module(f"{_PACKAGES[kind]}.{source}"))
    if source.endswith(".py") and Path(source).is_file():
        return runpy.run_path(source)
    raise InputError(
        f"The {kind.removesuffix('s')} {source!r} is neither a Python file nor one of "
        f"{', '.join(shipped(kind))}."
    )
