"""Loads the user's own Python: task files, configs and plug-ins.

A plug-in is a function that a config field names. The field holds a reference, `FILE.py:NAME` or
`module:NAME`, or an object that was passed from Python. `SIGNATURES` lists these fields.
"""

import contextlib
import contextvars
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_jax.source_digests import SourceRecord, module_digests, module_source, object_source
from grpo_jax.types import InputError

# The positional arguments of each field's plug-in. Any plug-in may also have a parameter named
# `extra` or `config`, which gets `config.extra` or the whole config.
SIGNATURES = {
    "method": ("config", "suite"),
    "data.name": ("config",),
    "grpo.advantage": ("rewards",),
    "grpo.loss": ("tokens",),
    "grpo.stages": ("group",),
    "optimizer.factory": ("learning_rate",),
}
TRAINING_FIELDS = ("grpo.advantage", "grpo.loss", "grpo.stages", "optimizer.factory")
ADVANTAGES = "advantages"  # In `grpo.stages`, this word marks where the advantages are computed.

_OBJECT = "<object "  # How the text of a passed object starts.

# The modules that the user's files imported from their own folders, each with its file and mtime.
_neighbours: dict[str, tuple[Path, int]] = {}
# The module of each plug-in file or module name, with the digests that its files had when loaded.
_modules: dict[str, tuple[ModuleType, dict[str, str]]] = {}
# The fields whose plug-ins were loaded inside `require_used`.
_used: contextvars.ContextVar[set[str]] = contextvars.ContextVar("used")


class Passed(str):
    """The text that stands for an object in a config, `<object NAME DIGEST>`, and the object.

    A stored config keeps only the text, so the object must be passed again to resume.
    """

    value: Any

    @classmethod
    def of(cls, value: Any) -> "Passed":
        """Returns the text for `value`, whose digest covers its source and its settings."""
        named = value.func if isinstance(value, functools.partial) else value
        name = getattr(named, "__name__", type(named).__name__).strip("<>")
        passed = cls(f"{_OBJECT}{name} {object_source(value).digest[:12]}>")
        passed.value = value
        return passed


def is_plugin(text: str) -> bool:
    """Returns whether a field's text is a reference or an object, and not a built-in's name."""
    return ":" in text or is_object(text)


def is_object(text: object) -> bool:
    """Returns whether `text` stands for an object that was passed from Python."""
    return isinstance(text, str) and text.startswith(_OBJECT)


def plugin(config: Any, field: str, **offered: Any) -> functools.partial[Any]:
    """Returns the plug-in in a config's field, ready to be called as `SIGNATURES` says.

    Each of `offered`, `extra` and `config` is bound to it if it has a parameter of that name.
    """
    _used.get(set()).add(field)
    return _bound(_resolve(config[field]), config[field], config, field, offered)


def plugin_stages(config: Any) -> list[tuple[str, Callable[..., Any] | None]]:
    """Returns the name and function of each of `grpo.stages`, with None for `ADVANTAGES`.

    One reference may name a list of stages.
    """
    _used.get(set()).add("grpo.stages")
    stages: list[tuple[str, Callable[..., Any] | None]] = []
    for name in config.grpo.stages:
        found = name if name == ADVANTAGES else _resolve(name)
        for stage in found if isinstance(found, list | tuple) else [found]:
            bound = None if stage == ADVANTAGES else _bound(stage, name, config, "grpo.stages", {})
            stages.append((name, bound))
    return stages


@contextlib.contextmanager
def require_used(config: Any) -> Iterator[None]:
    """Refuses a training plug-in that the block, which builds a method's trainer, never loads."""
    used: set[str] = set()
    outer, token = _used.get(set()), _used.set(used)
    try:
        yield
    finally:
        _used.reset(token)
    outer |= used
    if ignored := [field for field in TRAINING_FIELDS if config[field] and field not in used]:
        raise InputError(
            f"The method {config.method} does not use {' or '.join(ignored)}. "
            "Remove it, or choose another method."
        )


def source_of(text: str) -> SourceRecord:
    """Returns the record of a plug-in's code. A reference's covers its whole module."""
    if is_object(text):
        return object_source(_resolve(text))
    module = _module(text.rpartition(":")[0])
    if not getattr(module, "__file__", None):  # A notebook's `__main__`.
        return object_source(_resolve(text))
    return module_source(module)


def load_function(reference: str) -> Any:
    """Returns the function that `FILE.py:NAME` or `module:NAME` names."""
    if not callable(function := _resolve(reference)):
        raise InputError(f"{reference!r} names no function. Give FILE.py:NAME or MODULE:NAME.")
    return function


def load_module(source: str) -> ModuleType:
    """Runs a Python file, which may import the files beside it, or imports a module by name.

    A module that is not installed may be in the current folder, as under `python -m`.
    """
    try:
        if not source.endswith(".py"):
            top = source.partition(".")[0]
            if top not in sys.modules and not importlib.util.find_spec(top):
                _search_current_folder(top)
            return importlib.import_module(source)
        file = Path(source).expanduser().absolute()
        spec = importlib.util.spec_from_file_location(f"user_{file.stem}", file)
        if not file.is_file() or spec is None:
            raise FileNotFoundError("there is no such file")
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with _current_neighbours(file.parent):
            # Cached bytecode would hide an edit that keeps the size and falls in the same second.
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"Cannot load {source}: {type(error).__name__}: {error}") from None
    return module


def _resolve(text: str) -> Any:
    """Returns what a reference names, or the object that `text` carries."""
    if isinstance(text, Passed):
        return text.value
    if is_object(text):
        raise InputError(
            f"The run was given {text} from Python, and stores only its name and source. "
            "Pass the object again, in the config or as an argument of `train` or `load_policy`."
        )
    source, _, name = text.rpartition(":")
    with contextlib.suppress(AttributeError):
        if source:
            return operator.attrgetter(name)(_module(source))
    raise InputError(f"{text!r} names no function. Give FILE.py:NAME or MODULE:NAME.")


def _bound(
    function: Any, name: str, config: Any, field: str, offered: dict[str, Any]
) -> functools.partial[Any]:
    """Binds the named arguments that `function` asks for, and checks that it takes the rest."""
    positional = SIGNATURES[field]
    wanted = f"{field} takes a function of ({', '.join(positional)})"
    if not callable(function):
        raise InputError(f"{wanted}, but {name} is a {type(function).__name__}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some functions that are written in C have none.
        return functools.partial(function)
    asked = set(list(signature.parameters)[len(positional) :])
    asked -= set(getattr(function, "keywords", ()))  # Those of a `functools.partial` stay.
    offered = {**offered, "config": config, "extra": config.extra}
    given = {key: value for key, value in offered.items() if key in asked}
    try:
        signature.bind(*positional, **given)
    except TypeError as error:
        raise InputError(
            f"{wanted}, and then `extra` or `config` if it needs them, unlike {name}: {error}."
        ) from None
    return functools.partial(function, **given)


def _module(source: str) -> ModuleType:
    """Returns a plug-in's module, which is loaded once, and again only after an edit."""
    key = str(Path(source).expanduser().absolute()) if source.endswith(".py") else source
    if key in _modules:
        module, digests = _modules[key]
        if digests == module_digests(module):
            return module
        for name in digests if key == source else ():  # Makes the import read them again.
            sys.modules.pop(".".join(Path(name).with_suffix("").parts).removesuffix(".__init__"), 0)
    module = load_module(source)
    _modules[key] = module, module_digests(module)
    return module


def _search_current_folder(module: str) -> None:
    """Lets imports find a module in the current folder, which a command's `sys.path` lacks."""
    if importlib.machinery.PathFinder.find_spec(module, [folder := str(Path.cwd())]):
        sys.path.append(folder)


@contextlib.contextmanager
def _current_neighbours(folder: Path) -> Iterator[None]:
    """Makes the block import the user's modules anew if one was edited, as in a notebook.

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
