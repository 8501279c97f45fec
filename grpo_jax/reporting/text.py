"""Other people's text, made safe to show."""


def printable(text: str) -> str:
    """One line, with control characters spelled out, so that none can steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
