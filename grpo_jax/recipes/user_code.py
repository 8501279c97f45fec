"""Loads a function or a value from the user's own Python."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_jax.types import InputError


def load_module(source: str) -> ModuleType:
    """`source` is a Python file, whose neighbours it may import, or an installed module."""
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        file = Path(source).expanduser().absolute()
        spec = importlib.util.spec_from_file_location(f"user_{file.stem}", file)
        if not file.is_file() or spec is None or spec.loader is None:
            raise FileNotFoundError("there is no such file")
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"Cannot load {source}: {type(error).__name__}: {error}") from None
    return module


def load_function(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source or not callable(function := getattr(load_module(source), attribute, None)):
        raise InputError(f"{name!r} names no function. Give FILE.py:NAME or MODULE:NAME.")
    return function
