"""Finds what varies from one request's system prompt to the next: times and identifiers."""

import calendar
import re
from typing import NamedTuple

from grpo_jax.reuse.fields import whole

_MONTH = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:]])
_WEEKDAY = "|".join([*calendar.day_name, *calendar.day_abbr])
_DAY = r"\d\d?(?:st|nd|rd|th)?"
DATE = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|(?:{_MONTH})\.? +{_DAY},? +\d{{4}}|{_DAY} (?:{_MONTH}),? \d{{4}}"
)
CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
EPOCH = r"[12]\d{9}(?:\d{3}|\.\d+)?"
_ZONED = rf"{CLOCK}(?: ?[AaPp][Mm])?(?:Z|[+-]\d\d:?\d\d)?"
_TIME = (
    rf"(?:(?:{_WEEKDAY}),? )?(?:(?:{DATE})(?:(?:T|,? (?:at )?){_ZONED})?"
    rf"|(?:{_MONTH}) +\d\d? {CLOCK} (?:[A-Z]+ )?\d{{4}})|{_ZONED}"
)
_TOKEN = r"[\w-]{0,63}\w"
_OWNER = "customer|client|user|account|member|patient|session|tenant|request|conversation"
# Each branch has one group. A number with no label is more often a rule, such as a refund's limit.
_SPAN = re.compile(
    whole(
        rf"(?P<time>{_TIME})"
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
_MOST_SPANS = 32  # More are a table of data, which belongs in the match.
_MAY_HOLD_ONE = re.compile(r"[\d@]|id\b", re.IGNORECASE)


class PromptSpan(NamedTuple):
    text: str
    is_time: bool


def split_prompt(prompt: str) -> tuple[str, list[PromptSpan]]:
    """The prompt with a mark in place of each span, and the spans."""
    spans = []

    def mark(match: re.Match[str]) -> str:
        kind = str(match.lastgroup)
        spans.append(PromptSpan(match[kind], kind in ("time", "epoch")))
        # Without a label, the prefix says what the value is: PLAN-100 is no ORDER-100.
        prefix = re.split("[-_]", match[kind])[0] if kind == "prefixed" else ""
        label = match[0].removesuffix(match[kind])
        return f"{label}{prefix}\0{'time' if spans[-1].is_time else 'id'}\0"

    lines = prompt.split("\n")
    marked = (_SPAN.sub(mark, line) if _MAY_HOLD_ONE.search(line) else line for line in lines)
    template = "\n".join(marked)
    return (template, spans) if len(spans) <= _MOST_SPANS else (prompt, [])
