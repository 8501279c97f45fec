"""Finds what varies from one request's system prompt to the next: times and identifiers."""

import re
from typing import NamedTuple

from grpo_jax.reuse.fields import whole
from grpo_jax.reuse.times import EPOCH, TIME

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
_MAX_SPANS = 32  # More are a table of data, which belongs in the match.
_MAY_HOLD_ONE = re.compile(r"[\d@]|id\b", re.IGNORECASE)
# Ten digits may as well be a phone or policy number, so they are a time only after such a label.
# The label is a whole word, or "Candidate" would be one. "Now" must also begin its phrase.
_TIME_LABEL = re.compile(
    r"(?:(?:(?<![a-z])|(?-i:(?=[A-Z][a-z])))(?:(?:date|unix)?time(?:stamp)?|date|epoch|unix|clock)"
    r"|(?<![a-z])(?<![a-z] )now)(?:[\W_]+(?:is|in|now|s|ms|seconds|utc))*[\W_]*$",
    re.IGNORECASE,
)


class PromptSpan(NamedTuple):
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
