"""Loads the user's own Python, and identifies its source so that a run can record it.

A plug-in is a function that a config field names. The field holds a reference, `FILE.py:NAME` or
`module:NAME`, or an object that was passed from Python. `SIGNATURES` lists these fields.
"""

import ast
import contextlib
import contextvars
import dataclasses
import dis
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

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
_LIBRARY_FOLDERS = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))

# The modules that the user's files imported from their own folders, each with its file and mtime.
_neighbours: dict[str, tuple[Path, int]] = {}
# The module of each plug-in file or module name, with the digests that its files had when loaded.
_modules: dict[str, tuple[ModuleType, dict[str, str]]] = {}
# The fields whose plug-ins were loaded inside `require_used`.
_used: contextvars.ContextVar[set[str]] = contextvars.ContextVar("used")


@dataclasses.dataclass(frozen=True)
class SourceRecord:
    """Identifies a plug-in's code. `text` is the source of an object, which has no file."""

    digest: str
    text: str = dataclasses.field(default="", compare=False)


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
        passed = cls(f"{_OBJECT}{name} {_object_source(value).digest[:12]}>")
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
    """Returns the record of a plug-in's code.

    A reference's digest covers its whole file and, unless that is installed, the files beside it
    that it imports.
    """
    if is_object(text):
        return _object_source(_resolve(text))
    module = _module(text.rpartition(":")[0])
    if not getattr(module, "__file__", None):  # A notebook's `__main__`.
        return _object_source(_resolve(text))
    return SourceRecord(_sha256(repr(sorted(_module_digests(module).items())).encode()))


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


def code_digests(file: Path, root: Path | None = None) -> dict[str, str]:
    """Returns the digest of `file`, and of each file under `root` that it imports at any depth.

    `root` defaults to the file's folder, and the keys are paths relative to it.
    """
    root, waiting, digests = root or file.parent, [file], dict[str, str]()
    while waiting:
        file = waiting.pop()
        if (name := file.relative_to(root).as_posix()) not in digests and file.is_file():
            digests[name] = _sha256(code := file.read_bytes())
            for module in _imports(code, file.relative_to(root).parent.parts):
                path = root.joinpath(*module)
                waiting += [path.with_suffix(".py"), path / "__init__.py"]
    return digests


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
        if digests == _module_digests(module):
            return module
        for name in digests if key == source else ():  # Makes the import read them again.
            sys.modules.pop(".".join(Path(name).with_suffix("").parts).removesuffix(".__init__"), 0)
    module = load_module(source)
    _modules[key] = module, _module_digests(module)
    return module


def _search_current_folder(module: str) -> None:
    """Lets imports find a module in the current folder, which a command's `sys.path` lacks."""
    if importlib.machinery.PathFinder.find_spec(module, [folder := str(Path.cwd())]):
        sys.path.append(folder)


def _module_digests(module: ModuleType) -> dict[str, str]:
    """Returns the digests of a module's file and, unless it is installed, of those it imports."""
    if not (name := getattr(module, "__file__", None)):
        return {}
    file = Path(name)
    if _is_installed(name):
        return {file.name: _sha256(file.read_bytes())}
    return code_digests(file, file.parents[module.__name__.count(".") + (file.stem == "__init__")])


def _is_installed(file: str) -> bool:
    path = Path(file)
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_packages) or any(map(path.is_relative_to, _LIBRARY_FOLDERS))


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


def _imports(code: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yields each module that `code` may import, with the packages above it, as a path's parts."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:  # Python will say so, if the file is ever imported.
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            above: list[str] = []
            if isinstance(node, ast.ImportFrom):
                above += package[: len(package) - node.level + 1] if node.level else ()
                above += node.module.split(".") if node.module else ()
            for alias in node.names:
                parts = (*above, *alias.name.split("."))
                yield from (parts[:length] for length in range(1, len(parts) + 1))


def _object_source(root: Any) -> SourceRecord:
    """Returns the source of an object and of the user's functions that it refers to.

    The digest also covers the numbers and texts that it holds: its defaults, closure, attributes
    and globals. It leaves out lists, dicts and whatever the code assigns to, which are state.
    """
    texts: list[str] = []
    settings: list[str] = []
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is used again.

    def visit(name: str, value: Any, is_setting: bool = False) -> None:
        if isinstance(value, str | bytes | int | float | None):
            settings.append(f"{name} = {value!r}")
            return
        if id(value) in seen:
            return
        seen[id(value)] = value
        if isinstance(value, tuple) or (is_setting and isinstance(value, list)):
            for index, item in enumerate(value):
                visit(f"{name}[{index}]", item, is_setting)
        elif is_setting and isinstance(value, dict):
            for key, item in value.items():
                visit(f"{name}[{key!r}]", item, is_setting)
        elif isinstance(value, functools.partial):
            visit(name, (value.func, value.args, value.keywords), is_setting=True)
        elif isinstance(value, MethodType):
            visit(name, (value.__func__, value.__self__))
        elif isinstance(value, FunctionType):
            visit_function(value)
        elif isinstance(value, ModuleType):
            if not _is_installed(getattr(value, "__file__", None) or __file__):
                settings.append(f"{name} = {_module_digests(value)}")
        elif callable(value) and hasattr(value, "__wrapped__"):  # As under `jax.jit`.
            visit(name, value.__wrapped__)
        elif methods := _own_methods(value if isinstance(value, type) else type(value)):
            visit(name, (*methods, type(value)))
            state = _assigned(*(m.__code__ for m in methods if m.__name__ != "__init__"))
            for key, item in getattr(value, "__dict__", {}).items():
                if key not in state and not key.startswith("__"):
                    visit(f"{name}.{key}", item)
        elif callable(value):
            settings.append(f"{name} = {getattr(value, '__name__', type(value).__name__)}")

    def visit_function(function: FunctionType) -> None:
        code = function.__code__
        reached = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                reached[name] = cell.cell_contents
        if _is_installed(code.co_filename):
            texts.append(f"# {function.__module__}.{function.__qualname__}")
        else:
            texts.append(text := _source_text(code))
            if not text or code.co_name == "<lambda>":  # A lambda's source is its whole line.
                settings.append(repr([(i.opname, _argument(i)) for i in _instructions(code)]))
                texts[-1] = f"# {text.strip() or code.co_name}"
            else:
                settings.append(text)
            loaded = (i.argval for i in _instructions(code) if i.opname == "LOAD_GLOBAL")
            reached |= {x: function.__globals__[x] for x in loaded if x in function.__globals__}
        settings.append(function.__name__)
        visit("defaults", (function.__defaults__, tuple((function.__kwdefaults__ or {}).items())))
        state = _assigned(code)
        for name, value in reached.items():
            if name not in state:
                visit(name, value)

    visit("object", root)
    return SourceRecord(_sha256("\n".join(settings).encode()), "\n".join(texts))


def _own_methods(kind: type) -> list[FunctionType]:
    """Returns the methods of a class that no installed package defines."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (member for member in members if isinstance(member, FunctionType))
    return [function for function in functions if not _is_installed(function.__code__.co_filename)]


@functools.cache
def _source_text(code: CodeType) -> str:
    """Returns a function's source, or "". It is cached, since the file may be edited later."""
    try:
        return inspect.getsource(code)
    except (OSError, SyntaxError):
        return ""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the bytecode of a function, and of the functions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _argument(instruction: dis.Instruction) -> Any:
    """Returns an instruction's argument, in a form that is the same in every process."""
    value = instruction.argval
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else value


def _assigned(*codes: CodeType) -> set[str]:
    """Returns the globals, closure variables and attributes that the code assigns to."""
    stores = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    return {i.argval for code in codes for i in _instructions(code) if i.opname in stores}


def _sha256(code: bytes) -> str:
    return hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()
