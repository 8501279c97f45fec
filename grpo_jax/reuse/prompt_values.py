"""Finds the ids and times in a system prompt, and swaps them for placeholders in an episode.

Prompts that differ only in ids (`customer id: 1042`, `cus_8f3a2b`, a UUID), mail addresses and
times share a partition. An episode is stored with a placeholder wherever it quotes such a value:
whole, in another case, or as its date or its digits. A reused turn gets the present prompt's values
back. `crossing.py` decides when that is allowed.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grpo_jax.memory.records import digest
from grpo_jax.reuse import times
from grpo_jax.reuse.steps import whole
from grpo_jax.reuse.times import EPOCH, TIME
from grpo_jax.types import Message

_TOKEN = r"[\w-]{0,63}\w"
_OWNER = "customer|client|user|account|member|patient|session|tenant|request|conversation"
# Each branch has one group. A number with no label is more often a rule, such as a refund's limit.
_SPAN = re.compile(
    whole(
        rf"(?P<time>{TIME})"
        r"|(?P<address>[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+)"
        r"|(?P<uuid>(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}))"
        rf"|(?i:(?:{_OWNER})[ _]?id|id(?=\W{{0,4}}(?:is )?\S*\d)"
        rf"|(?:{_OWNER})[ _](?:number|no\.?))[\"']?"
        rf"(?: ?[:=>#] ?| (?:is )?(?=\S*[\d_]))[\"'#]?(?P<labelled>\w[\w-]{_TOKEN}(?![@.]\w))"
        rf"|(?i:{_OWNER}):? #?(?P<owned>(?=[\w-]*\d)\w[\w-]{{2}}{_TOKEN})"
        rf"|(?P<epoch>{EPOCH})"
        rf"|(?P<prefixed>[A-Za-z]{{1,16}}[-_](?=(?:[A-Za-z]*\d){{3}}){_TOKEN})"
    )
)
_MAX_SPANS = 32  # A prompt with more holds a table of data, and must match exactly.
_MAY_HOLD_ONE = re.compile(r"[\d@]|id\b", re.IGNORECASE)
# Ten digits may as well be a phone or policy number, so they are a time only after such a label.
# The label is a whole word, or "Candidate" would be one. "Now" must also begin its phrase.
_TIME_LABEL = re.compile(
    r"(?:(?:(?<![a-z])|(?-i:(?=[A-Z][a-z])))(?:(?:date|unix)?time(?:stamp)?|date|epoch|unix|clock)"
    r"|(?<![a-z])(?<![a-z] )now)(?:[\W_]+(?:is|in|now|s|ms|seconds|utc))*[\W_]*$",
    re.IGNORECASE,
)

# A placeholder is one word without digits, so tracing neither splits it nor takes it for a date.
_VALUE, _NUMBER = "prompt_value_", "_number"
_PLACEHOLDER = re.compile(rf"{_VALUE}([a-j]+)_([a-z]+)")
_ANY_PLACEHOLDER = re.compile(_VALUE, re.IGNORECASE)
_AS_LETTERS = str.maketrans("0123456789", "abcdefghij")
_AS_DIGITS = str.maketrans("abcdefghij", "0123456789")


class PromptSpan(NamedTuple):
    """Holds one id, address or time from a system prompt."""

    text: str
    is_time: bool


def split_prompt(prompt: str) -> tuple[str, list[PromptSpan]]:
    """Returns the prompt with a mark in place of each span, and the spans.

    The marked prompt goes into the key of a stored partition, so the marks are part of the format.
    """
    spans = []

    def mark(match: re.Match[str]) -> str:
        kind = str(match.lastgroup)
        before = match.string[max(match.start() - 40, 0) : match.start()]
        is_unix_time = kind == "epoch" and ("." in match[kind] or _TIME_LABEL.search(before))
        spans.append(PromptSpan(match[kind], kind == "time" or bool(is_unix_time)))
        # Without a label, the prefix says what the value is: PLAN-100 is no ORDER-100.
        prefix = re.split("[-_]", match[kind])[0] if kind == "prefixed" else ""
        label = match[0].removesuffix(match[kind])
        return f"{label}{prefix}\0{'time' if kind in ('time', 'epoch') else 'id'}\0"

    lines = prompt.split("\n")
    marked = (_SPAN.sub(mark, line) if _MAY_HOLD_ONE.search(line) else line for line in lines)
    template = "\n".join(marked)
    return (template, spans) if len(spans) <= _MAX_SPANS else (prompt, [])


@dataclass(frozen=True)
class Fingerprint:
    """Holds the digests by which two system prompts are compared, even after redaction.

    Attributes:
      values: a digest of each id, address and time, in order.
      setting: a digest of the addresses' domains, of which values are equal, and of which time has
        passed which. Nothing crosses between prompts in which it differs.
    """

    values: tuple[str, ...] = ()
    setting: str = ""


class PromptValues:
    """Holds the ids, addresses and times of a conversation's system prompt.

    Attributes:
      template: each system message, with a mark in place of each value.
      spans: the values, in order.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        split = [split_prompt(m.content) for m in messages if m.role == "system"]
        self.template = [template for template, _ in split]
        self.spans = [span for _, found in split for span in found]
        self._values = {
            f"{_VALUE}{str(i).translate(_AS_LETTERS)}_{form}": text
            for i, span in enumerate(self.spans)
            for form, text in _forms(span).items()
        }
        # A value that is also in the fixed text gets no placeholder, since a turn may quote either.
        self._fixed = " ".join(self.template)
        self._placeholders = {
            text: name
            for name, text in reversed(self._values.items())
            if _replace_whole(self._fixed, text, "") == self._fixed
        }

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Returns the digests of this prompt's values and setting."""
        if not self.spans:
            return Fingerprint()
        texts = [span.text for span in self.spans]
        setting = [
            [(span.is_time, span.text.partition("@")[2].casefold()) for span in self.spans],
            [texts.index(span.text) for span in self.spans if not span.is_time],
            [name for name, text in self._values.items() if text not in self._placeholders],
            times.order([span.text for span in self.spans if span.is_time], self._fixed),
        ]
        salt = digest(self.template)
        return Fingerprint(tuple(digest([salt, text]) for text in texts), digest(setting))

    def hide(self, messages: Sequence[Message]) -> tuple[Message, ...] | None:
        """Returns the messages after the system prompt, with placeholders for its values.

        Returns None if a message already holds text that looks like a placeholder.
        """
        first = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        spoken = tuple(messages[first:])
        if any(_ANY_PLACEHOLDER.search(_text(message)) for message in spoken):
            return None
        return tuple(_rewrite(m, self._hide_leaf) for m in spoken) if self._values else spoken

    def show(self, turn: Message) -> Message | None:
        """Returns a turn with this prompt's values in its placeholders, or None if one has none."""
        if not _ANY_PLACEHOLDER.search(_text(turn)):
            return turn
        shown = _rewrite(turn, self._show_leaf)
        return None if _ANY_PLACEHOLDER.search(_text(shown)) else shown

    def differs_by_values(
        self, hidden: Message, other: Message, change: Callable[[str], str]
    ) -> bool:
        """Returns whether `other` is `hidden` with `change` applied to its values, and no more."""
        text = re.sub(rf"{_NUMBER}\b", "", _text(hidden))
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


def without_placeholders(text: str) -> str:
    """Returns a text with a space in place of each placeholder."""
    return re.sub(rf"{_VALUE}\w+", " ", text)


def quoted_whole(text: str) -> set[int]:
    """Returns the indices of the prompt's values whose placeholders stand for them in full."""
    found = _PLACEHOLDER.findall(text)
    return {int(i.translate(_AS_DIGITS)) for i, form in found if form not in ("digits", "date")}


def without_seal(message: Message) -> Message:
    """Returns a message of format 1 without the mark that tied it to its system prompt."""

    def unsealed(arguments: str) -> str:
        return re.sub(r'(?:, )?"prompt_seal": "prompt_seal_[a-p]+"', "", arguments)

    calls = tuple(replace(c, arguments=unsealed(c.arguments)) for c in message.tool_calls)
    content = re.sub(r" prompt_seal_[a-p]+$", "", message.content)
    return replace(message, content=content, tool_calls=calls)


def _forms(span: PromptSpan) -> dict[str, str]:
    """Returns the ways in which a turn may quote a value, by name."""
    if span.is_time:
        date = re.search(times.DATE, span.text)
        return {"whole": span.text} | ({"date": date[0]} if date else {})
    forms = {"whole": span.text, "lower": span.text.lower(), "upper": span.text.upper()}
    numbered = re.fullmatch(r"\D*(\d{3,})", span.text)
    return forms | ({"digits": numbered[1]} if numbered else {})


def _replace_whole(text: str, old: str, new: str) -> str:
    """Replaces `old`, except inside a longer word or number, without compiling a regex for it."""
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
    try:
        new = _in_data(data := json.loads(text), change)
    except (ValueError, RecursionError):
        return change(text)
    return text if new == data else json.dumps(new, ensure_ascii=False)


def _in_data(data: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(data, dict):
        return {change(key): _in_data(value, change) for key, value in data.items()}
    return [_in_data(item, change) for item in data] if isinstance(data, list) else change(data)
