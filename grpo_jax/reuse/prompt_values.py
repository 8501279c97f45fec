"""Puts placeholders where an episode used its system prompt's times and ids, and fills them again.

A turn may also rest on such a value without quoting it, as "Good morning" does. That turn gets a
seal, which only a prompt with the same values opens.
"""

import calendar
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.reuse.prompt_spans import CLOCK, DATE, EPOCH, PromptSpan, split_prompt
from grpo_jax.types import Message

# Each is one word without digits, so that tracing takes it whole, and for no date.
_VALUE, _SEAL, _NUMBER = "prompt_value_", "prompt_seal", "_number"
_PLACEHOLDER = re.compile(rf"{_VALUE}[a-j]+_[a-z]+")
_OURS = re.compile(f"{_VALUE}|{_SEAL}", re.IGNORECASE)
_AS_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")

_NAMES = "|".join([*calendar.day_name, *calendar.month_name[1:]])
_OF_THE_MOMENT = re.compile(rf"{CLOCK}|\b(?:{EPOCH}|\d+ ?[ap]m|minutes?|seconds?|o'clock)\b", re.I)
_OF_THE_DAY = re.compile(rf"{DATE}|\b(?:{_NAMES}|(?:19|20)\d\d)\b")
_OF_THE_HOUR = re.compile(
    rf"\d+|\b(?:{_NAMES}|(?i:today|tonight|tomorrow|yesterday|morning|afternoon|evening"
    r"|(?:hour|day|week|month|year)s?))\b"
)
_TIME_ARGUMENT = re.compile(r'(?:day|hour|minute|week|month|quarter|year)": "?\d', re.IGNORECASE)


class PromptValues:
    def __init__(self, messages: Sequence[Message]) -> None:
        split = [split_prompt(m.content) for m in messages if m.role == "system"]
        self.template = [template for template, _ in split]
        spans = [span for _, found in split for span in found]
        self._values = {
            f"{_VALUE}{str(i).translate(_AS_LETTERS)}_{form}": text
            for i, span in enumerate(spans)
            for form, text in _forms(span).items()
        }
        # Where the fixed text has a value too, nobody knows which of the two a turn quotes.
        fixed = " ".join(self.template)
        self._ambiguous = {text for text in self._values.values() if text in fixed}
        self._placeholders = {
            text: name
            for name, text in reversed(self._values.items())
            if text not in self._ambiguous
        }
        self._ids = [span.text.casefold() for span in spans if not span.is_time]
        self._has_time = len(self._ids) < len(spans)
        self._exact_seal = _seal([span.text for span in spans])
        hours = [_hour(span.text) for span in spans if span.is_time]
        self._hour_seal, self._hour_and_id_seal = _seal(hours), _seal([*hours, *self._ids])

    def hide(self, messages: Sequence[Message]) -> tuple[Message, ...] | None:
        """The messages after the system prompt. None if one of them spells a placeholder."""
        first = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        spoken = tuple(messages[first:])
        if any(_OURS.search(_text(message)) for message in spoken):
            return None
        if not self._values:
            return spoken
        hidden: list[Message] = []
        for message in spoken:
            message = _rewrite(message, self._hide_leaf)
            hidden.append(self._sealed(message, hidden) if message.role == "assistant" else message)
        return tuple(hidden)

    def show(self, turn: Message) -> Message | None:
        """None if the turn rests on values that this prompt does not have."""
        if not _OURS.search(_text(turn)):
            return turn
        for seal in (self._exact_seal, self._hour_seal, self._hour_and_id_seal):
            calls = (replace(c, arguments=_unsealed(c.arguments, seal)) for c in turn.tool_calls)
            turn = replace(
                turn, content=turn.content.removesuffix(f" {seal}"), tool_calls=tuple(calls)
            )
        shown = _rewrite(turn, self._show_leaf)
        return None if _OURS.search(_text(shown)) else shown

    def differs_by_values(
        self, hidden: Message, other: Message, change: Callable[[str], str]
    ) -> bool:
        """Whether `other` is the hidden message with each of its values changed, and no more."""
        text = re.sub(rf"{_SEAL}\w*|{_NUMBER}\b", "", _text(hidden))
        text = _PLACEHOLDER.sub(lambda found: change(self._values[found[0]]), text)
        return re.findall(r"\w+", text) == re.findall(r"\w+", _text(other))

    def _hide_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, str):
            name = self._placeholders.get(repr(leaf))
            return name + _NUMBER if name else leaf
        for text in sorted(filter(leaf.__contains__, self._placeholders), key=len, reverse=True):
            leaf = _replace_whole(leaf, text, self._placeholders[text])
        return leaf

    def _show_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        if leaf.endswith(_NUMBER) and (name := leaf.removesuffix(_NUMBER)) in self._values:
            is_number = re.fullmatch(r"[1-9][0-9]{0,17}(\.[0-9]+)?", self._values[name])
            return json.loads(self._values[name]) if is_number else leaf
        leaf = re.sub(f"({_PLACEHOLDER.pattern}){_NUMBER}", r"\1", leaf)
        return _PLACEHOLDER.sub(lambda found: self._values.get(found[0], found[0]), leaf)

    def _sealed(self, turn: Message, before: Sequence[Message]) -> Message:
        if (seal := self._seal_for(turn, before)) is None:
            return turn
        if not turn.tool_calls:
            return replace(turn, content=f"{turn.content} {seal}")
        first, *others = turn.tool_calls
        try:
            arguments = json.dumps(json.loads(first.arguments) | {_SEAL: seal}, ensure_ascii=False)
        except (ValueError, TypeError, RecursionError):  # Such a call is never reused.
            return turn
        return replace(turn, tool_calls=(replace(first, arguments=arguments), *others))

    def _seal_for(self, turn: Message, before: Sequence[Message]) -> str | None:
        seen = " ".join(message.content for message in before if message.role != "assistant")
        written = " ".join(call.arguments for call in turn.tool_calls) or turn.content
        said, known = _PLACEHOLDER.sub("", written), f"{seen} {self.template}"

        def is_new(pattern: re.Pattern[str]) -> bool:
            return any(found not in known for found in pattern.findall(said))

        if any(text in said for text in self._ambiguous) or self._echoes_an_id(turn, said, known):
            return self._exact_seal
        if self._has_time and is_new(_OF_THE_MOMENT):
            return self._exact_seal
        if not turn.tool_calls and len(before) == 1:  # No fresh result vouches for it.
            return self._hour_and_id_seal
        if turn.tool_calls:
            may_be_stale = is_new(_OF_THE_DAY) or _TIME_ARGUMENT.search(said)
        else:  # "Overdue" compares a result's date with the prompt's.
            may_be_stale = is_new(_OF_THE_HOUR) or re.search(DATE, seen)
        return self._hour_seal if self._has_time and may_be_stale else None

    def _echoes_an_id(self, turn: Message, said: str, known: str) -> bool:
        """Part of an id, or an id in another spelling: "Hi Ann" for ann@example.com."""
        part = r"\d{3,}|[^\W\d_]{3,}" if turn.tool_calls else r"\d{2,}|[^\W\d_]{3,}"
        parts = set(re.findall(part, said.casefold())) if self._ids else ()
        echoes = {found for id in self._ids for found in parts if found in id}
        return bool(echoes and echoes - set(re.findall(part, known.casefold())))


def _forms(span: PromptSpan) -> dict[str, str]:
    if span.is_time:
        date = re.search(DATE, span.text)
        return {"whole": span.text} | ({"date": date[0]} if date else {})
    forms = {"whole": span.text, "lower": span.text.lower(), "upper": span.text.upper()}
    numbered = re.fullmatch(r"\D*(\d{3,})", span.text)
    return forms | ({"digits": numbered[1]} if numbered else {})


def _hour(time: str) -> str:
    if re.fullmatch(EPOCH, time):
        return str(int(time[:10]) // 3600)
    return re.sub(CLOCK, lambda clock: clock[0].partition(":")[0], time)


def _seal(values: Sequence[str]) -> str:
    return f"{_SEAL}_{digest(values).translate(_AS_LETTERS)}"


def _unsealed(arguments: str, seal: str) -> str:
    if seal not in arguments:
        return arguments
    rest = {name: value for name, value in json.loads(arguments).items() if name != _SEAL}
    return json.dumps(rest, ensure_ascii=False)


def _replace_whole(text: str, old: str, new: str) -> str:
    """Not inside a longer word or number. No pattern is compiled for one request's values."""
    start = 0
    while (found := text.find(old, start)) >= 0:
        end = found + len(old)
        around = f"{text[max(found - 2, 0) : found]}\0{text[end : end + 2]}"
        is_inside = re.search(r"\w\0|\0\w|\d[.,:]\0|\0[.,:]\d", around)
        text = text if is_inside else text[:found] + new + text[end:]
        start = found + 1
    return text


def _text(message: Message) -> str:
    return " ".join([message.content, *(call.arguments for call in message.tool_calls)])


def _rewrite(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = (replace(c, arguments=_in_json(c.arguments, change)) for c in message.tool_calls)
    content = message.content
    content = _in_json(content, change) if message.role == "tool" else change(content)
    return replace(message, content=str(content), tool_calls=tuple(calls))


def _in_json(text: str, change: Callable[[Any], Any]) -> str:
    """Changes each leaf if the text is JSON, so that it stays JSON."""

    def changed(data: Any) -> Any:
        if isinstance(data, dict):
            return {change(key): changed(value) for key, value in data.items()}
        return list(map(changed, data)) if isinstance(data, list) else change(data)

    try:
        new = changed(data := json.loads(text))
    except (ValueError, RecursionError):
        return change(text)
    return text if new == data else json.dumps(new, ensure_ascii=False)
