"""Loads a function or a value from the user's own Python."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_jax.types import InputError

# The neighbours that the user's files have imported, each with its file and when that was written.
_neighbours: dict[str, tuple[Path, int]] = {}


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
        with _current_neighbours(file.parent):
            spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"Cannot load {source}: {type(error).__name__}: {error}") from None
    return module


@contextlib.contextmanager
def _current_neighbours(folder: Path) -> Iterator[None]:
    """Makes the block import neighbours anew if one was edited, as it may be in a notebook.

    A run records the files as they are on disk, so that must be the code that it runs.
    """
    if any(not f.exists() or f.stat().st_mtime_ns != time for f, time in _neighbours.values()):
        for name in _neighbours:
            sys.modules.pop(name, None)
        _neighbours.clear()
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        path = folder.joinpath(*name.split("."))
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            if getattr(sys.modules[name], "__dict__", {}).get("__file__") == str(file):
                _neighbours[name] = (file, file.stat().st_mtime_ns)


def load_function(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source or not callable(function := getattr(load_module(source), attribute, None)):
        raise InputError(f"{name!r} names no function. Give FILE.py:NAME or MODULE:NAME.")
    return function
