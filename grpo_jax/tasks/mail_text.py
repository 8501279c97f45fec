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
# Mail programs write these names, and mean a wider set, or one that Python calls otherwise.
_MEANT = {
    "iso-8859-1": "cp1252",
    "iso-8859-8-i": "iso-8859-8",
    "gb2312": "gb18030",
    "euc-kr": "cp949",
    "ks_c_5601-1987": "cp949",
    "shift_jis": "cp932",
    "windows-874": "cp874",
}
_SOFT_BREAK = re.compile(r"(?m)(?<!^--) \n(?!>) ?")
_BLOCKS = ["blockquote", "br", "div", "h1", "h2", "h3", "h4", "h5", "h6", "li", "p", "pre", "tr"]


def raw_header(message: Message, name: str) -> str:
    """With its encoded words as they are, since they can hide a comma."""
    value = next((v for key, v in message.raw_items() if key.lower() == name.lower()), "")
    charset = None if value.isascii() else message.get_content_charset()
    charset = None if charset and _PASSES_FOR_UTF8.match(charset) else charset  # Only for a body.
    return " ".join(_decode(value.encode("ascii", "surrogateescape"), charset).split())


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
        inner = [p for n, p in enumerate(inner) if not _is_attachment(p, is_first=n == 0)]
        if part.get_content_subtype() != "alternative":
            return "\n\n".join(filter(None, map(body_text, inner)))
        inner.sort(key=lambda p: p.get_content_type() != "text/plain")
        return next(filter(None, map(body_text, inner)), "")
    # A multipart without its boundaries is left as one text.
    if part.get_content_maintype() not in ("text", "multipart"):
        return ""
    payload = part.get_payload(decode=True)
    text = _decode(payload if isinstance(payload, bytes) else b"", part.get_content_charset())
    if part.get_content_subtype() == "html":
        return _tidy(_from_html(text)).strip()
    if str(part.get_param("format")).lower() == "flowed":  # RFC 3676.
        joint = "" if str(part.get_param("delsp")).lower() == "yes" else " "
        text = re.sub(r"(?m)^ ", "", _SOFT_BREAK.sub(joint, text))
    return text.strip()


def _is_attachment(part: Message, is_first: bool) -> bool:
    """Some programs mark the files that they attach as inline, and invitations not at all."""
    kind = part.get_content_type()
    is_file = not part.is_multipart() and (
        part.get_filename() is not None or kind not in ("text/plain", "text/html")
    )
    return part.get_content_disposition() == "attachment" or (is_file and not is_first)


def _decode(raw: bytes, charset: str | None = None) -> str:
    """Mail often claims to be ASCII, Latin-1 or UTF-8 and is not."""
    claimed = _MEANT.get(charset, charset) if charset else "cp1252"
    for encoding in (claimed if _PASSES_FOR_UTF8.match(claimed) else "utf-8", claimed):
        with contextlib.suppress(ValueError, LookupError):
            return _tidy(raw.decode(encoding))
    with contextlib.suppress(ValueError, LookupError):
        if not raw.decode(claimed, "ignore").isascii():  # The claim is true, and the text damaged.
            return _tidy(raw.decode(claimed, "replace"))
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
