"""Identifies the source of the user's code by digests, so that a run can tell if it has changed."""

import ast
import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARY_FOLDERS = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))


@dataclasses.dataclass(frozen=True)
class SourceRecord:
    """Identifies a plug-in's code. `text` is the source of an object, which has no file."""

    digest: str
    text: str = dataclasses.field(default="", compare=False)


def module_source(module: ModuleType) -> SourceRecord:
    """Returns the record of a module, which covers all the files of `module_digests`."""
    return SourceRecord(_sha256(repr(sorted(module_digests(module).items())).encode()))


def module_digests(module: ModuleType) -> dict[str, str]:
    """Returns the digests of a module's file and, unless it is installed, of those it imports."""
    if not (name := getattr(module, "__file__", None)):
        return {}
    file = Path(name)
    if _is_installed(name):
        return {file.name: _sha256(file.read_bytes())}
    return code_digests(file, file.parents[module.__name__.count(".") + (file.stem == "__init__")])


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


def _is_installed(file: str) -> bool:
    path = Path(file)
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_packages) or any(map(path.is_relative_to, _LIBRARY_FOLDERS))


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


def object_source(root: Any) -> SourceRecord:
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
                settings.append(f"{name} = {module_digests(value)}")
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
