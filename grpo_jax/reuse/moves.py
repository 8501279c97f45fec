"""One turn of a program: its calls or its answer, as templates."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_jax.reuse.queries import Slot
from grpo_jax.reuse.rewording import Rewording
from grpo_jax.reuse.steps import Call, Path, Result, Turn, words
from grpo_jax.reuse.templates import ANSWER, Template, Write


class Move:
    """`parts` has a template for each (index of the call, *path of the argument), or for ().

    Moves share a `key` if they differ only by harmless rewording and by `optional` arguments:
    those that are one span of the query and nothing else.
    """

    def __init__(
        self, tools: tuple[str, ...], parts: Mapping[Path, Template], rewording: Rewording
    ) -> None:
        self.tools, self.parts = tools, parts
        self.optional: dict[Path, Slot] = {}
        fixed = {}
        for path, part in parts.items():
            gist = _gist(part, rewording)
            by_name = bool(path) and all(isinstance(key, str) for key in path[1:])
            if by_name and len(gist) == 1 and isinstance(gist[0], Slot):
                self.optional[path] = gist[0]
            elif gist or part.target not in rewording.fillers:
                fixed[path] = gist
        self.key = (tools, frozenset(fixed.items()))


def _gist(part: Template, rewording: Rewording) -> tuple[Any, ...]:
    if part.target == ANSWER:
        return tuple(w for p in part.pieces for w in (words(p) if isinstance(p, str) else [p]))
    if part.target in rewording.fillers:
        kept = sorted(set(part.constants) - rewording.fillers[part.target])
        return (*sorted(part.holes, key=repr), *kept)
    return part.pieces if part.holes else (part.is_text, *part.pieces)


def fill(
    tools: Sequence[str],
    parts: Mapping[Path, Template],
    values: Mapping[Slot, str],
    results: Sequence[Result],
    write: Write,
) -> Turn | None:
    if not tools:
        return parts[()].fill(values, results, write)
    tree: dict[Any, Any] = {index: {} for index in range(len(tools))}
    for path, part in parts.items():
        if (text := part.fill(values, results, write)) is None:
            return None
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
            if not isinstance(branch, dict):  # Stored calls disagree on this argument's form.
                return None
        try:
            branch[path[-1]] = text if part.is_text else _scalar(text, bool(part.holes))
        except ValueError:
            return None
    return tuple(Call(tool, _with_lists(tree[index])) for index, tool in enumerate(tools))


def _scalar(text: str, is_filled: bool) -> Any:
    value = json.loads(text)
    if is_filled and not isinstance(value, int | float | None):
        raise ValueError("A hole for a number or a truth value takes nothing else.")
    json.dumps(value, allow_nan=False)
    return value


def _with_lists(data: Any) -> Any:
    if not data or not isinstance(data, dict):
        return data
    if all(isinstance(key, int) for key in data):
        return [_with_lists(data[index]) for index in sorted(data)]
    return {key: _with_lists(value) for key, value in data.items()}
