"""Other people's text, made safe to show."""

import textwrap


def printable(text: str) -> str:
    """One line, with control characters spelled out, so that none can steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, limit: int) -> str:
    """One line, so that no text can pose as another result."""
    line = " ".join(text.split(maxsplit=limit)[:limit])
    if len(line) > limit:
        line = textwrap.wrap(line[: limit + 1], limit, break_on_hyphens=False)[0] + "..."
    return line or "none"
