"""Reduces a conversation to a sketch: its shape, with a number in place of each value.

A sketch says that value 7 stood at some path of a result, that the user mentioned it, and that the
model then passed it to a tool. It does not say what value 7 was. The numbers mean nothing outside
their conversation, so sketches can be stored, and learned from for all of a tenant's users.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from grpo_jax.records import from_data, parse_json
from grpo_jax.reuse.lookups import values
from grpo_jax.types import Message, Tool, ToolCall

_GROUPS = 64
_MAX_WORDS_IN_A_NAME = 6

# How a message mentions a value: a user gives all its words or half of them, or the model all.
BY_USER, PARTLY_BY_USER, BY_MODEL = range(3)

Speaker = Literal["system", "user", "model", "memory", "result", "error"]


class Signature(NamedTuple):
    """Names a way to call a tool: its arguments in order, each with the JSON type that it gets.

    A retry repeats a call that has just failed for the first time. It has a signature of its own,
    so that it is learned apart, and only that error offers values for it.
    """

    tool: str
    arguments: tuple[tuple[str, str], ...]
    is_retry: bool = False


class Read(NamedTuple):
    """Holds a call of a replayable tool, with the number of each argument's value."""

    signature: Signature
    values: tuple[int, ...]


class Fact(NamedTuple):
    """Holds one occurrence of a value. It is a `values.Found` without the text."""

    value: int
    sources: tuple[int, ...]
    record: tuple[int, ...]
    position: int


class SketchStep(NamedTuple):
    """Holds what is kept of one message.

    Attributes:
      speaker: who wrote it. A tool's message is a "result" or an "error".
      tool: the tool that returned it, if any.
      facts: the values in it.
      reads: its calls of replayable tools.
      writes: whether it calls any other tool.
      cues: those of its words that are also in a tool's name, such as "cancel".
    """

    speaker: Speaker
    tool: str = ""
    facts: tuple[Fact, ...] = ()
    reads: tuple[Read, ...] = ()
    writes: bool = False
    cues: tuple[str, ...] = ()


class Sketch(NamedTuple):
    """Holds a conversation without its values.

    Attributes:
      steps: one for each message.
      mentions: for each value that prose mentions, the steps that do, and how.
      group: one of 64. Conversations that first look up the same thing get the same one, since
        they are not independent evidence.
      wording: one of 64. Conversations in which the user says the same get the same one.
    """

    steps: tuple[SketchStep, ...]
    mentions: Mapping[int, Sequence[tuple[int, int]]]
    group: int
    wording: int = 0

    @property
    def is_served(self) -> bool:
        """Returns whether memory wrote any of its turns."""
        return any(step.speaker == "memory" for step in self.steps)

    def to_json(self) -> Any:
        """Returns the sketch as JSON data."""
        return [self.steps, list(self.mentions.items()), self.group, self.wording]

    @classmethod
    def from_json(cls, data: Any) -> "Sketch":
        """Returns the sketch that `to_json` wrote."""
        steps, mentions, group, wording = data
        return from_data(cls, [steps, dict(mentions), group, wording])


def sketch_of(messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Sketch, list[str]]:
    """Returns a conversation's sketch, and the text of each value, by its number."""
    by_name = {tool.name: tool for tool in tools}
    cues = frozenset(word for name in by_name for word in _name_words(name))
    numbers: dict[str, int] = {}
    words: dict[int, tuple[str, ...]] = {}
    called: dict[str, tuple[str, Read | None]] = {}  # By the call's id.
    failed: set[Read] = set()

    def facts(found: Sequence[values.Found]) -> tuple[Fact, ...]:
        numbered = [(numbers.setdefault(f.text, len(numbers)), f) for f in found]
        words.update((number, f.words) for number, f in numbered)
        return tuple(Fact(number, f.sources, f.record, f.position) for number, f in numbered)

    def step(message: Message) -> SketchStep:
        if message.role == "system":
            return SketchStep("system", facts=facts(values.in_system_prompt(message.content)))
        if message.role == "tool":
            tool, read = called.get(message.tool_call_id, ("", None))
            if message.is_error:
                offered = _to_retry(read, message.content) if read and read not in failed else ()
                failed.update([read, _as_retry(read)] if read else [])
                return SketchStep("error", tool, offered)
            return SketchStep("result", tool, facts(values.in_result(tool, message.content)))
        said = tuple(sorted(cues & values.vocabulary(message.content)))
        if message.role == "user":
            return SketchStep("user", "", facts(values.in_user_message(message.content)), cues=said)
        known = [call for call in message.tool_calls if call.name in by_name]
        safe = [call for call in known if by_name[call.name].replayable]
        firsts = {call: _read(call, by_name[call.name], numbers) for call in safe}
        made = {
            c: _as_retry(read) if read in failed else read for c, read in firsts.items() if read
        }
        called.update((call.id, (call.name, made.get(call))) for call in known)
        reads = tuple(made.values())
        speaker: Speaker = "model" if message.action == "regenerate" else "memory"
        return SketchStep(speaker, "", (), reads, len(safe) < len(message.tool_calls), said)

    steps, texts = tuple(map(step, messages)), list(numbers)
    # A value that the model made up, such as "order_123", would join unrelated tasks in one group.
    known = {fact.value for step in steps for fact in step.facts}
    first = next((r for step in steps for r in step.reads if known.issuperset(r.values)), None)
    asked = [message.content for message in messages if message.role == "user"]
    group = values.hashed(*([texts[v] for v in first.values] if first else asked[:1])) % _GROUPS
    return Sketch(steps, _mentions(messages, words), group, values.hashed(*asked) % _GROUPS), texts


def arguments_of(read: Read, texts: Sequence[str]) -> dict[str, Any] | None:
    """Returns a read's arguments with their values, or None if one does not have its type."""
    arguments = {}
    for (name, kind), number in zip(read.signature.arguments, read.values, strict=True):
        value = texts[number] if kind.strip("[]") == "str" else parse_json(texts[number])
        value = [value] if kind.startswith("[") else value
        if _unwrapped(value) != (kind, texts[number]):
            return None
        arguments[name] = value
    return arguments


def _read(call: ToolCall, tool: Tool, numbers: dict[str, int]) -> Read | None:
    """Returns a call as a read, or None if it has no arguments, or any that its tool lacks."""
    arguments, declared = parse_json(call.arguments), tool.parameters.get("properties")
    if not (isinstance(arguments, dict) and isinstance(declared, Mapping)):
        return None
    if not arguments or not arguments.keys() <= declared.keys():
        return None
    typed = {name: _unwrapped(arguments[name]) for name in declared if name in arguments}
    signature = Signature(call.name, tuple((name, kind) for name, (kind, _) in typed.items()))
    return Read(signature, tuple(numbers.setdefault(t, len(numbers)) for _, t in typed.values()))


def _as_retry(read: Read) -> Read:
    return read._replace(signature=read.signature._replace(is_retry=True))


def _to_retry(read: Read, error: str) -> tuple[Fact, ...]:
    """Returns a failed read's values, each with a source that names its argument and the error."""
    kind, numbered = values.kind_of_error(error), enumerate(read.values)
    return tuple(Fact(v, (values.hashed(*read.signature, i, kind),), (), i) for i, v in numbered)


def _unwrapped(value: Any) -> tuple[str, str]:
    """Returns an argument's type and text. A list of one item is that item, of type `[str]`."""
    if isinstance(value, list) and len(value) == 1:
        return f"[{type(value[0]).__name__}]", values.as_text(value[0])
    return type(value).__name__, values.as_text(value)


def _name_words(name: str) -> list[str]:
    """Returns the stems of a tool's name, whether it is in snake case or in camel case."""
    spaced = "".join(f" {letter}" if letter.isupper() else letter for letter in name)
    return [word for word in values.stems(name if name.isupper() else spaced) if len(word) > 3]


def _mentions(
    messages: Sequence[Message], words: Mapping[int, tuple[str, ...]]
) -> dict[int, list[tuple[int, int]]]:
    """Returns the steps whose prose mentions each value, and how they do."""
    steps_with = collections.defaultdict(list)
    for step, message in enumerate(messages):
        if message.role in ("user", "assistant"):
            for word in values.vocabulary(message.content):
                steps_with[word].append(step)
    mentions = collections.defaultdict(list)
    for value, parts in words.items():
        if len(parts) > _MAX_WORDS_IN_A_NAME or max(map(len, parts), default=0) < 3:
            continue
        steps = [step for part in parts if part in steps_with for step in steps_with[part]]
        for step in sorted(set(steps)):
            is_user, count = messages[step].role == "user", steps.count(step)
            if count == len(parts):
                mentions[value].append((step, BY_USER if is_user else BY_MODEL))
            elif is_user and 2 * count >= len(parts):
                mentions[value].append((step, PARTLY_BY_USER))
    return dict(mentions)
