"""Tool calls in few tokens, for models with no format of their own.

    search(words: budget review, sender: ada)
    read(17)

A bare value follows a space, so it splits into the same tokens as it did in the question.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_jax.models.call_syntax import Call, Turn, json_at, json_object, to_json
from grpo_jax.models.schema_hints import JSON_TYPES, json_types, list_parameters
from grpo_jax.types import Tool

_Parameters = Mapping[str, set[str]]  # Each parameter's JSON types, by name.

# Narrow on purpose: "Smith (sales)" and "Smith(sales)" are answers.
_INVENTED_CALL = re.compile(r"[a-z_][\w.]*\(.*\)|\w+\(\w+(: |=).*\)")


class CompactSyntax:
    def frame(
        self, turns: Sequence[Turn], tools: Sequence[Tool]
    ) -> tuple[Sequence[Turn], Sequence[Tool]]:
        framed: list[Turn] = []
        for role, run in itertools.groupby(turns, lambda turn: turn.role):
            if role == "tool":
                framed.append(Turn("user", "\n".join(turn.content for turn in run)))
            else:
                framed += run
        if tools:
            instructions = [framed.pop(0).content] if framed[0].role == "system" else []
            framed.insert(0, Turn("system", "\n".join([*instructions, *map(_describe, tools)])))
        return framed, ()

    def write(self, content: str, calls: Sequence[Call], tools: Sequence[Tool]) -> str:
        known = {tool.name: _parameters(tool) for tool in tools}
        lines = [f"{c.name}({_write_arguments(c.arguments, known.get(c.name, {}))})" for c in calls]
        return "\n".join(filter(None, [content, *lines]))

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        known = {tool.name: _parameters(tool) for tool in tools}
        lines = [line.strip() for line in text.split("\n")]
        openings = tuple(f"{name}(" for name in known)
        # Amid prose or code, `print(x)` is not an attempt at a call.
        only_calls = all(x.startswith(openings) or _INVENTED_CALL.fullmatch(x) for x in lines if x)
        prose, calls = [], []
        for raw, line in zip(text.split("\n"), lines, strict=True):
            if line.startswith(openings) or (line and only_calls):
                calls.append(_read_call(line, known))
            else:
                prose.append(raw)
        return "\n".join(prose), calls


def _parameters(tool: Tool) -> _Parameters:
    properties = tool.parameters.get("properties", {})
    return {name: json_types(schema, tool.parameters) for name, schema in properties.items()}


def _describe(tool: Tool) -> str:
    signature = f"{tool.name}({list_parameters(tool.parameters)})"
    return " ".join(": ".join(filter(None, [signature, tool.description.strip()])).split())


def _write_arguments(arguments: str, parameters: _Parameters) -> str:
    values = json_object(arguments)
    if values is None:
        return arguments
    positional = len(parameters) == 1 and values.keys() == parameters.keys()
    written = []
    for key, value in values.items():
        label = "" if positional else f"{key}: "
        bare = (
            isinstance(value, str)
            and value.isprintable()
            and not value.startswith(('"', "[", "{"))  # It could pair up with a later value.
            and _read_arguments(label + value, parameters) == {key: value}
        )
        written.append(label + (value if bare else to_json(value)))
    return ", ".join(written)


def _read_call(line: str, known: Mapping[str, _Parameters]) -> Call:
    name, _, rest = line.partition("(")
    values = _read_arguments(rest[:-1], known.get(name, {})) if rest.endswith(")") else None
    return Call(name, line if values is None else to_json(values))


def _read_arguments(text: str, parameters: _Parameters) -> dict[str, Any] | None:
    """Returns None if a parameter is given twice, or there are too many values."""
    names = "|".join(map(re.escape, parameters)) or "(?!)"
    known_key = rf"({names})\s*[:=]"
    any_key = rf"{known_key}|([A-Za-z_]\w*)(?:: |:$|=)"
    values: dict[str, Any] = {}
    while text := text.strip():
        # All that stands in the brackets of a one-parameter tool is its value, as in `Re: a, b`.
        is_whole = len(parameters) == 1 and not values
        if labelled := re.match(known_key if is_whole else any_key, text):
            key, text = labelled[1] or labelled[2], text[labelled.end() :].lstrip()
            ending = rf",\s*(?={any_key})|\Z"
        elif len(values) < len(parameters):
            key, ending = list(parameters)[len(values)], r"\Z" if is_whole else r",|\Z"
        else:
            return None
        if key in values:
            return None
        values[key], text = _read_value(text, re.compile(ending), parameters.get(key, set()))
    return values


def _read_value(text: str, ending: re.Pattern[str], types: set[str]) -> tuple[Any, str]:
    """Returns the value at the start of `text`, and what follows its ending."""
    if decoded := json_at(text):
        value, end = decoded
        fits = isinstance(value, str) or "string" not in types or types & JSON_TYPES[type(value)]
        rest = text[end:].lstrip()
        if fits and (after := ending.match(rest)):
            return value, rest[after.end() :]
    after = ending.search(text)
    assert after is not None  # Every ending matches at the end of the text.
    bare = text[: after.start()].strip()
    return bare[1:-1] if re.fullmatch("'[^']*'", bare) else bare, text[after.end() :]
