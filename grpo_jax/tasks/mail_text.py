"""The text in a message's headers and MIME parts, whatever their encodings."""

import contextlib
import email.errors
import email.header
import re
import unicodedata
import warnings
from email.message import Message

import bs4

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENCODED_WORDS = re.compile(r"{0}(\s*{0})*".format(r"=\?[^?\s]+\?[BbQq]\?[^?]*\?="))
_PASSES_FOR_UTF8 = re.compile(r"iso-2022|utf-?(7|16|32)|hz")
_BLOCKS = ["blockquote", "br", "div", "h1", "h2", "h3", "h4", "h5", "h6", "li", "p", "pre", "tr"]


def raw_header(message: Message, name: str) -> str:
    """With its encoded words as they are, since they can hide a comma."""
    value = next((v for key, v in message.raw_items() if key.lower() == name.lower()), "")
    return " ".join(_decode(value.encode("ascii", "surrogateescape")).split())


def decode_words(header: str) -> str:
    def decode(run: re.Match[str]) -> str:
        with contextlib.suppress(ValueError, email.errors.MessageError):
            words = email.header.decode_header(run[0])
            return "".join(w if isinstance(w, str) else _decode(w, charset) for w, charset in words)
        return run[0]

    return " ".join(_ENCODED_WORDS.sub(decode, header).split())


def body_text(part: Message) -> str:
    """Of alternatives, the plain one. Attachments are left out."""
    if part.is_multipart():
        inner = [p for p in part.get_payload() if isinstance(p, Message)]
        inner = [p for p in inner if p.get_content_disposition() != "attachment"]
        if part.get_content_subtype() != "alternative":
            return "\n\n".join(filter(None, map(body_text, inner)))
        inner.sort(key=lambda p: p.get_content_type() != "text/plain")
        return next(filter(None, map(body_text, inner)), "")
    # A multipart without its boundaries is left as one text.
    if part.get_content_maintype() not in ("text", "multipart"):
        return ""
    payload = part.get_payload(decode=True)
    text = _decode(payload if isinstance(payload, bytes) else b"", part.get_content_charset())
    return (_tidy(_from_html(text)) if part.get_content_subtype() == "html" else text).strip()


def _decode(raw: bytes, charset: str | None = None) -> str:
    """Mail often claims to be ASCII or Latin-1 and is not."""
    claimed = charset if charset and charset != "iso-8859-1" else "cp1252"
    for encoding in (claimed if _PASSES_FOR_UTF8.match(claimed) else "utf-8", claimed):
        with contextlib.suppress(ValueError, LookupError):
            return _tidy(raw.decode(encoding))
    return _tidy(raw.decode("cp1252", "replace"))


def _tidy(text: str) -> str:
    whole = text.replace("\r\n", "\n").encode(errors="replace").decode()  # No lone surrogate.
    return _CONTROLS.sub(" ", unicodedata.normalize("NFC", whole))


def _from_html(html: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # About text that looks like a URL or XML.
            page = bs4.BeautifulSoup(" ".join(html.split()), "html.parser")
    except bs4.ParserRejectedMarkup:
        return html
    for unseen in page(["head", "script", "style"]):
        unseen.extract()
    for block in page(_BLOCKS):
        block.insert(0, "\n")
        block.append("\n")
    for cell in page(["td", "th"]):
        cell.append(" ")
    return "\n".join(filter(None, (" ".join(line.split()) for line in page.get_text().split("\n"))))
