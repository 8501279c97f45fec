"""Reads a model's code without running it, to cut each function out with what it needs."""

import ast
import warnings
from dataclasses import dataclass


@dataclass(frozen=True)
class _Definition:
    origin: str
    text: str
    mentions: frozenset[str]


class Definitions:
    """The latest top-level function or import of each name."""

    def __init__(self) -> None:
        self._latest: dict[str, _Definition] = {}

    def read(self, code: str, origin: str) -> bool:
        """Returns whether it defines or calls a function. A lone word is valid Python too."""
        statements = _parse(code)
        for node in statements:
            if isinstance(node, ast.FunctionDef):
                names = [node.name]
                decorators = [f"@{ast.get_source_segment(code, d)}\n" for d in node.decorator_list]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
                decorators = []
            else:
                continue
            text = "".join(decorators) + str(ast.get_source_segment(code, node))
            mentions = frozenset(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
            self._latest |= dict.fromkeys(names, _Definition(origin, text, mentions))
        nodes = (node for statement in statements for node in ast.walk(statement))
        return any(isinstance(node, ast.FunctionDef | ast.Call) for node in nodes)

    def source(self, origin: str, name: str) -> str:
        """Code that defines the function in a clean interpreter. Empty if it has been replaced."""
        if name not in self._latest or self._latest[name].origin != origin:
            return ""
        needed, unread = {name}, [name]
        while unread:
            new = (self._latest[unread.pop()].mentions & self._latest.keys()) - needed
            needed |= new
            unread += new
        texts = [found.text for key, found in self._latest.items() if key in needed]
        return "\n".join(dict.fromkeys(texts))


def _parse(code: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
