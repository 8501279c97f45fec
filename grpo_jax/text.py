"""Makes text safe to encode and show: no lone surrogates, control characters or secrets."""

import logging
import re
import shlex
import textwrap
from typing import Any

from grpo_jax.types import InputError

MASK = "***"

_URL = re.compile(
    r"""
    # A password that was not escaped may hold a space or a quote. Digits there are a port.
    ://(?:[\w.%+@-]*:(?!\d+\W|\s)[^/\n@]*@)?[^\s"<>]+
    # One that lacks its scheme, as in a mistyped setting: me:secret@host, or host/v1?key=secret.
    | \A[^\s/:@]+:(?!//)\S+@[\w.-]+(?:[:/?]\S*)?\Z
    | \A[\w.:-]+(?:/[\w./-]*)?\?[\w.-]+=\S+\Z
    """,
    re.VERBOSE,
)
# Up to the last @ before the path. A password that was not escaped may itself hold / ? or #.
_USER_INFO = re.compile(r"(\A|://)(?:[^/?#:\[]*:(?!//|\d+(?:[/?#;,']|\Z)).*@|[^/?#]+@)")
_PARAMETER = re.compile(
    r"""
    (?<=[?&#;]) ([\w.%\[\]-]+) =
    # A value ends at a closing quote, or at a semicolon before another parameter or URL.
    (?: [^&#;'] | '(?=\w) | ;(?![\w-]+[=:]|\Z) )*
    [^&#;',.:)]  # Punctuation at the end belongs to the sentence.
    """,
    re.VERBOSE,
)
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


def replace_surrogates(text: str) -> str:
    """Returns `text` with "?" in place of each lone surrogate, so that it encodes as UTF-8.

    A lone surrogate is half of a character. It comes from JSON that was cut inside an emoji, or
    from badly decoded bytes, and makes tokenizers, SQLite and file writes raise.
    """
    return text.encode(errors="replace").decode()


def has_surrogates(text: str) -> bool:
    """Returns whether `replace_surrogates` would change `text`."""
    return replace_surrogates(text) != text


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


def mask_urls_in_log(*loggers: str) -> None:
    """Masks the URLs that these loggers write. HTTP libraries log the URL of each request."""
    for name in loggers:
        logging.getLogger(name).addFilter(_mask_record)  # A second call adds nothing.


def _mask_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = masked(record.getMessage()), ()
    return True


def printable(text: str) -> str:
    """Returns `text` as one line, with control characters escaped so that a terminal shows them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clip(text: str, limit: int) -> str:
    """Returns `text` as one line, cut at a word near `limit` characters, or "none" if it is empty.

    Line breaks are removed so that text in a list of results cannot pose as another result.
    """
    line = " ".join(text.split(maxsplit=limit)[:limit])
    if len(line) > limit:
        line = textwrap.wrap(line[: limit + 1], limit, break_on_hyphens=False)[0] + "..."
    return line or "none"


def split_words(text: str) -> list[str]:
    """Returns the lower-case runs of letters and digits, none of which FTS5 reads as syntax."""
    return re.findall(r"[^\W_]+", text.lower())


def require_unmasked(config: Any, *names: str) -> None:
    """Refuses addresses that came from a stored config, which keeps no password or token."""
    if lacking := [name for name in names if "://" in config[name] and MASK in config[name]]:
        flags = " ".join(f"--config.{name}={shlex.quote(masked(config[name]))}" for name in lacking)
        raise InputError(
            f"A run stores no password or token. Pass {flags} with the real text for {MASK}."
        )
