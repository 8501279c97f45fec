"""Makes text safe to show: without control characters, at a bounded length, and without secrets."""

import re
import textwrap

MASK = "***"

_URL = re.compile(
    r"""
    ://[^\s"<>]+
    # One that lacks its scheme, as in a mistyped setting: me:secret@host, or host/v1?key=secret.
    | \A[^\s/:@]+:(?!//)\S+@[\w.-]+(?:[:/?]\S*)?\Z
    | \A[\w.:-]+(?:/[\w./-]*)?\?[\w.-]+=\S+\Z
    """,
    re.VERBOSE,
)
# Up to the last @ before the path. A password that was not escaped may itself hold / ? or #.
_USER_INFO = re.compile(r"(\A|://)(?:[^/?#@:\[]*:(?!//|\d+(?:[/?#;,']|\Z)).*@|[^/?#]+@)")
_PARAMETER = re.compile(r"(?<=[?&#;])([\w.%\[\]-]+)=((?:[^&#;']|;(?![\w-]+[=:]|\Z))*[^&#;',.:)])")
_HARMLESS_PARAMETERS = re.compile(
    r"(api[-_])?version|format|lang(uage)?|engines|categories|safesearch|transport(type)?|sslmode",
    re.IGNORECASE,
)
# A part of a path that looks generated, such as a UUID or 20 letters and digits in a row.
_PATH_TOKEN = re.compile(
    r"(?<=[^/][/?])[\w=%:.~+-]*?"
    r"(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}|(?<=/)sk-[\w-]{8})"
    r"[\w=%~+-]*",
    re.IGNORECASE,
)


def masked(text: str) -> str:
    """Returns `text` with the secrets of every URL in it replaced by `MASK`.

    Those are the user and password, every parameter's value unless its name is known to be
    harmless (`api-version`), and the parts of an HTTP path that look like a generated token.
    """

    def parameter(found: re.Match[str]) -> str:
        return found[0] if _HARMLESS_PARAMETERS.fullmatch(found[1]) else f"{found[1]}={MASK}"

    def url(found: re.Match[str]) -> str:
        safe = _PARAMETER.sub(parameter, _USER_INFO.sub(rf"\1{MASK}@", found[0]))
        is_http = text[: found.start()].lower().endswith(("http", "https", "ws", "wss"))
        return _PATH_TOKEN.sub(MASK, safe) if is_http else safe

    return _URL.sub(url, text)


def printable(text: str) -> str:
    """One line, with control characters spelled out, so that none can steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, limit: int) -> str:
    """One line, so that no text can pose as another result."""
    line = " ".join(text.split(maxsplit=limit)[:limit])
    if len(line) > limit:
        line = textwrap.wrap(line[: limit + 1], limit, break_on_hyphens=False)[0] + "..."
    return line or "none"
