"""Describes tools to a model, and writes and reads its calls, in one of four syntaxes.

Qwen's, Llama's and Mistral's are dialects of JSON, and the model's own chat template lists the
tools. Granite and SmolLM3 write calls as Qwen does. The compact syntax is for models with no format
of their own, such as Gemma 3, and lists each tool with `schema_hints`. `compact_syntax.jinja`
writes the same listing for an exported model.

A message may hold several calls, and the text around them is its content. Broken arguments or an
unknown tool still make a call, which the environment answers with an error.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from grpo_jax import seeds
from grpo_jax.models.schema_hints import JSON_TYPES, json_types, list_parameters, parameter_schemas
from grpo_jax.types import Tool

_Parameters = Mapping[str, set[str]]  # Each parameter's JSON types, by name.

# A call of an unknown tool. Narrow on purpose: "Smith (sales)" and "Smith(sales)" are answers.
_INVENTED_CALL = re.compile(r"[a-z_][\w.]*\(.*\)|\w+\(\w+(: |=).*\)")


class ChatTurn(NamedTuple):
    """Holds a message as a chat template sees it: a role and plain text."""

    role: str
    content: str
    tool_call_id: str = ""  # Of a result, in a syntax whose calls have ids.


class CallText(NamedTuple):
    """Holds a call's name and arguments as text.

    A call that cannot be parsed keeps its whole text as `arguments`, which a session then rejects.
    """

    name: str
    arguments: str
    id: str = ""  # Only Mistral's syntax writes one.


class CallSyntax(Protocol):
    """Defines how a model is told about tools, and how it writes calls.

    By default the template lists the tools, calls have no ids, and every reply is padded.
    """

    def frame(
        self, turns: Sequence[ChatTurn], tools: Sequence[Tool]
    ) -> tuple[Sequence[ChatTurn], Sequence[Tool]]:
        """Returns the turns and tools to hand to the chat template."""
        return turns, tools

    def write(self, content: str, calls: Sequence[CallText], tools: Sequence[Tool]) -> str:
        """Returns the text of an assistant message."""

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[CallText]]:
        """Returns the prose and the calls in `text`. It undoes `write`, and accepts any text."""

    def write_id(self, call_id: str) -> str:
        """Returns a call's id as the call and its result show it, or "" if they show none."""
        return ""

    def is_padded(self, text: str) -> bool:
        """Returns whether the template puts its white space before a reply with this text."""
        return True


def _json_at(text: str, start: int = 0) -> tuple[Any, int] | None:
    """Returns the JSON value that begins at `start` and where it ends, or None."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None


def json_object(text: str) -> dict[str, Any] | None:
    """Returns the JSON object that makes up all of `text`, or None."""
    text = text.strip()
    value, end = _json_at(text) or (None, 0)
    return value if isinstance(value, dict) and end == len(text) else None


def to_json(value: Any) -> str:
    """Returns `value` as JSON, with non-ASCII characters left as they are."""
    return json.dumps(value, ensure_ascii=False)


def last_json(text: str, opening: str) -> Any:
    """Returns the last JSON value in `text` whose start matches the pattern `opening`, or None."""
    found, position = None, 0
    for start in re.finditer(opening, text):
        if start.start() >= position and (decoded := _json_at(text, start.start())):
            found, position = decoded
    return found


def _write_json_call(call: CallText, arguments_key: str) -> str:
    return f'{{"name": {to_json(call.name)}, "{arguments_key}": {call.arguments or "{}"}}}'


def _read_json_call(text: str) -> CallText:
    call = json_object(text)
    if call is None or not isinstance(call.get("name"), str):
        name = re.search(r'"name"\s*:\s*"([^"]*)"', text)
        return CallText(name[1] if name else "", text.strip())
    arguments = call.get("arguments", call.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return CallText(call["name"], text, str(call.get("id", "")))


class QwenSyntax(CallSyntax):
    """Writes calls as Qwen2.5 and Qwen3 do: a JSON object in each pair of `<tool_call>` tags."""

    _WHOLE = r'(?:"(?:[^"\\\n]|\\.)*+"|[^"<])*+(?=</tool_call>|\Z)'  # A tag in a string is text.
    _BLOCK = re.compile(rf"<tool_call>({_WHOLE}|.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)

    def write(self, content: str, calls: Sequence[CallText], tools: Sequence[Tool]) -> str:
        """Returns the content, followed by a tagged block for each call."""
        blocks = [
            f"<tool_call>\n{_write_json_call(call, 'arguments')}\n</tool_call>" for call in calls
        ]
        return "\n".join(filter(None, [content, *blocks]))

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[CallText]]:
        """Returns the text outside the tags, and the call in each block, closed or not."""
        return self._BLOCK.sub("", text), [
            _read_json_call(body) for body in self._BLOCK.findall(text)
        ]


class LlamaSyntax(CallSyntax):
    """Writes calls as Llama 3 does: bare JSON objects, perhaps after `<|python_tag|>`."""

    # A call needs both keys, so that an answer such as {"name": "Ada"} is not taken for one.
    _FIRST_CALL = re.compile(
        r"<\|python_tag\|>"
        r'|^[ \[]*\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(parameters|arguments)"',
        re.MULTILINE,
    )
    _SEPARATOR = re.compile(r"(<\|python_tag\|>|[\s;,\[\]])*")
    _AFTER_CALLS = re.compile(r"\A[\s;,\]}]*")

    def write(self, content: str, calls: Sequence[CallText], tools: Sequence[Tool]) -> str:
        """Returns the content, followed by a line of JSON for each call."""
        objects = [_write_json_call(call, "parameters") for call in calls]
        return "\n".join(filter(None, [content, *objects]))

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[CallText]]:
        """Returns the prose, and the calls of every run of JSON objects in it."""
        prose, calls = [], []
        while first := self._FIRST_CALL.search(text):
            prose.append(text[: first.start()].removesuffix("\n"))
            text = text[first.start() :]
            while True:
                text = self._SEPARATOR.sub("", text, count=1)
                _, end = _json_at(text) or (None, len(text))
                calls += [_read_json_call(text[:end])] if text else []
                text = text[end:]
                if not self._is_another_call(text, tools):
                    break
            text = self._AFTER_CALLS.sub("", text)
        return "\n".join(filter(None, [*prose, text])), calls

    def _is_another_call(self, text: str, tools: Sequence[Tool]) -> bool:
        """Returns whether the text after a call starts with a call, and not with prose or data."""
        rest = self._SEPARATOR.sub("", text, count=1)
        match _json_at(rest):
            case {"name": str(name)} as value, _:
                has_arguments = "parameters" in value or "arguments" in value
                return has_arguments or any(tool.name == name for tool in tools)
            case None:
                return re.match(r'\{\s*"(name|type)"', rest) is not None  # A broken one.
        return False


class MistralSyntax(CallSyntax):
    """Writes calls as Mistral does, after `[TOOL_CALLS]`, and reads each version's form.

        [TOOL_CALLS][{"name": "read", "arguments": {"id": 17}, "id": "a1b2c3d4e"}, ...]
        [TOOL_CALLS]read[CALL_ID]a1b2c3d4e[ARGS]{"id": 17}[TOOL_CALLS]...
        [TOOL_CALLS]read[ARGS]{"id": 17}[TOOL_CALLS]...

    Args:
      before_arguments: the text between a call's name and its arguments, or "" for the list.
      space: what stands between `[TOOL_CALLS]` and the list.
    """

    _OPENING = "[TOOL_CALLS]"
    _NAMED = re.compile(r"(.*?)(?:\[CALL_ID\](.*?))?\[ARGS\](.*)", re.DOTALL)

    def __init__(self, before_arguments: str = "", space: str = "") -> None:
        self._before_arguments, self._space = before_arguments, space

    def frame(
        self, turns: Sequence[ChatTurn], tools: Sequence[Tool]
    ) -> tuple[Sequence[ChatTurn], Sequence[Tool]]:
        """Gives the tools to the opening alone, or each later question would list them again."""
        return turns, () if any(turn.role == "assistant" for turn in turns) else tools

    def write(self, content: str, calls: Sequence[CallText], tools: Sequence[Tool]) -> str:
        """Returns the content, followed by the calls."""
        if self._before_arguments or not calls:
            return content + "".join(
                self._OPENING + c.name + self._before_arguments.format(c.id) + (c.arguments or "{}")
                for c in calls
            )
        objects = (f'{_write_json_call(c, "arguments")[:-1]}, "id": "{c.id}"}}' for c in calls)
        return f"{content}{self._OPENING}{self._space}[{', '.join(objects)}]"

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[CallText]]:
        """Returns the text before the first call and after a list, and the calls."""
        prose, *blocks = text.split(self._OPENING)
        calls = []
        for block in map(str.strip, blocks):
            listed, end = _json_at(block) or (None, 0)
            if isinstance(listed, list):
                calls += [_read_json_call(to_json(call)) for call in listed]
                prose += block[end:]
            elif named := self._NAMED.fullmatch(block):
                calls.append(CallText(named[1].strip(), named[3].strip(), named[2] or ""))
            else:
                calls.append(_read_json_call(block))
        return prose, calls

    def write_id(self, call_id: str) -> str:
        """Returns the id in the only form that Mistral's templates take: nine letters or digits."""
        is_valid = re.fullmatch("[A-Za-z0-9]{9}", call_id)
        return call_id if is_valid else f"{seeds.derive(call_id) % 16**9:09x}"

    def is_padded(self, text: str) -> bool:
        """Returns whether the reply starts with prose, since a call follows the cue directly."""
        return not text.startswith(self._OPENING)


class CompactSyntax(CallSyntax):
    """Writes calls in few tokens, one to a line.

        search(words: budget review, sender: ada)
        read(17)

    A bare value follows a space, so it splits into the same tokens as it did in the question.

    A tool with one parameter takes its value without the key. Values are typed by the tool's
    schema, and are JSON only where bare text would be ambiguous. `key=value`, and values in the
    parameters' order, are read too. The listing of tools leaves out the parameters' descriptions
    and plain types, so what the model must know belongs in the tool's description.
    """

    def frame(
        self, turns: Sequence[ChatTurn], tools: Sequence[Tool]
    ) -> tuple[Sequence[ChatTurn], Sequence[Tool]]:
        """Returns turns with the tools listed in the system prompt and results as user turns."""
        framed: list[ChatTurn] = []
        for role, run in itertools.groupby(turns, lambda turn: turn.role):
            if role == "tool":
                framed.append(ChatTurn("user", "\n".join(turn.content for turn in run)))
            else:
                framed += run
        if tools:
            instructions = [framed.pop(0).content] if framed[0].role == "system" else []
            framed.insert(0, ChatTurn("system", "\n".join([*instructions, *map(_describe, tools)])))
        return framed, ()

    def write(self, content: str, calls: Sequence[CallText], tools: Sequence[Tool]) -> str:
        """Returns the content, followed by a line for each call."""
        known = {tool.name: _parameters(tool) for tool in tools}
        lines = [f"{c.name}({_write_arguments(c.arguments, known.get(c.name, {}))})" for c in calls]
        return "\n".join(filter(None, [content, *lines]))

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[CallText]]:
        """Returns the lines that are prose, and the calls on the other lines."""
        known = {tool.name: _parameters(tool) for tool in tools}
        lines = [line.strip() for line in text.split("\n")]
        openings = tuple(f"{name}(" for name in known)
        # Amid prose or code, `print(x)` is not an attempt at a call.
        only_calls = all(x.startswith(openings) or _INVENTED_CALL.fullmatch(x) for x in lines if x)
        prose, calls = [], []
        for raw, line in zip(text.split("\n"), lines, strict=True):
            if line.startswith(openings) or (line and only_calls):
                calls.append(_read_compact_call(line, known))
            else:
                prose.append(raw)
        return "\n".join(prose), calls


def _parameters(tool: Tool) -> _Parameters:
    properties = parameter_schemas(tool.parameters)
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


def _read_compact_call(line: str, known: Mapping[str, _Parameters]) -> CallText:
    name, _, rest = line.partition("(")
    values = _read_arguments(rest[:-1], known.get(name, {})) if rest.endswith(")") else None
    return CallText(name, line if values is None else to_json(values))


def _read_arguments(text: str, parameters: _Parameters) -> dict[str, Any] | None:
    """Parses a call's arguments. Returns None for a repeated parameter or too many values."""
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
    if decoded := _json_at(text):
        value, end = decoded
        fits = isinstance(value, str) or "string" not in types or types & JSON_TYPES[type(value)]
        rest = text[end:].lstrip()
        if fits and (after := ending.match(rest)):
            return value, rest[after.end() :]
    after = ending.search(text)
    assert after is not None  # Every ending matches at the end of the text.
    bare = text[: after.start()].strip()
    return bare[1:-1] if re.fullmatch("'[^']*'", bare) else bare, text[after.end() :]
