"""Parses a raw message into a `Mail`: its people, date, subject and text.

Text is read in the character set that it declares, with WHATWG's labels plus UTF-7, ISO-2022-KR, HZ
and numbered code pages. Text that declares none is UTF-8. Encoded headers, base64, quoted-printable
and `format=flowed` are decoded. `Moss, Ada Q.` becomes `Ada Moss`, and the address stands in for a
missing name. A mail whose date is absent or ambiguous has none.
"""

import codecs
import contextlib
import email.errors
import email.header
import email.utils
import re
import unicodedata
import warnings
from email.message import Message
from typing import Any

import bs4
import bs4.dammit
import webencodings

from grpo_jax.data.dates import read_date
from grpo_jax.tasks.enron.mailbox import Mail, Person
from grpo_jax.text import replace_surrogates

MESSAGE_ID = re.compile(rb"^Message-ID:\s*<?([^\s>]+)", re.I | re.M)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENCODED_WORDS = re.compile(r"{0}(\s*{0})*".format(r"=\?[^?\s]+\?[BbQq]\?[^?]*\?="))
_SEVEN_BIT = re.compile(r"2022|utf-7|hz")
# A body in one of these says nothing about the bytes above 127 in a header.
_NOT_FOR_HEADERS = re.compile(rf"{_SEVEN_BIT.pattern}|ascii|ansi_x3|utf|unicode|ucs")
# Mail has these labels, which WHATWG leaves out or disables for the web. Python knows them.
_MAIL_LABELS = re.compile(r"(unicode-1-1-)?utf-7|iso-2022-(kr|jp-.*)|hz.*|(cp|ibm)\d+|latin-\d+")
_SOFT_BREAK = re.compile(r"(?m)(?<!^--) \n(?!>) ?")
_BLOCKS = ["blockquote", "br", "div", "h1", "h2", "h3", "h4", "h5", "h6", "li", "p", "pre", "tr"]

_ADDRESS = re.compile(r"(?<![\w.+'&=-])[\w.+'&=-]+@[\w.-]*\w")
_QUOTED_NAME = re.compile(r'"[^"<>]*"(?=\s*<)')
_NAME_AS_COMMENT = re.compile(r"([^\s,<>]+@[^\s,<>]+) \(([^()]+)\)")
_AFTER_NAME = re.compile(
    r',\s*(jr|sr|ii|iii|ph\.?d|m\.?d|mba|cpa|esq|inc|llc|ltd)\.?(?="\s*<)', re.I
)
_FIRST_DOT_LAST = re.compile(r"([a-z]{2,})[._](?:[a-z]?\.)?([a-z]{2,})@.*")


class _SavedAsUtf8(Message):
    """A message that was saved again as Unicode text, so its 8-bit parts' labels are wrong."""

    def get_content_charset(self, failobj: Any = None) -> Any:
        declared = super().get_content_charset(failobj)
        transfer = str(self.get("Content-Transfer-Encoding")).strip().lower()
        is_7_bit = transfer in ("base64", "quoted-printable") or _SEVEN_BIT.search(declared or "")
        return declared if is_7_bit else "utf-8"


def parse_mail(raw: bytes) -> Mail | None:
    """Returns the mail in `raw`, or None if it has no From header."""
    message = _read_message(raw)
    if "From" not in message and "X-From" not in message:
        return None
    # CMU keeps addresses in From and To, and the names beside them in X-From and X-To.
    sender = _decode_words(_people(message, "From"))
    address = next(iter(_addresses(sender)), "")
    return Mail(
        sender=_person(_header(message, "X-From") or sender, address),
        recipients=_recipients(_people(message, "To"), _header(message, "X-To")),
        date=_date(_header(message, "Date")),
        subject=_header(message, "Subject"),
        body=_body_text(message),
    )


def identity_of(mail: Mail) -> tuple[str, ...]:
    """Returns what copies of one mail share: its day, sender, subject, recipients and text.

    Copies in different folders differ in Message-ID, in line wrapping and in time zone.
    """
    recipients = " ".join(sorted(person.address for person in mail.recipients))
    return mail.date, mail.sender.address, mail.subject, recipients, "".join(mail.body.split())


def _read_message(raw: bytes) -> Message:
    """Parses a message with any line ends. A byte-order mark says that it was saved as UTF-8."""
    kind = _SavedAsUtf8 if raw.startswith(codecs.BOM_UTF8) else Message
    lines = re.sub(rb"\r+\n|\r", b"\n", raw.removeprefix(codecs.BOM_UTF8))
    return email.message_from_bytes(lines.lstrip(), kind)


def _raw_header(message: Message, name: str) -> str:
    """Returns a header with its encoded words as they are, since they can hide a comma.

    Bytes above 127 are in the body's character set, or in UTF-8 if the body declares none.
    """
    value = next((v for key, v in message.raw_items() if key.lower() == name.lower()), "")
    charset = None if value.isascii() else message.get_content_charset()
    charset = None if charset and _NOT_FOR_HEADERS.search(charset) else charset
    return " ".join(_decode(value.encode("ascii", "surrogateescape"), charset).split())


def _decode_words(header: str) -> str:
    """Returns a header with its RFC 2047 encoded words decoded."""

    def decode(run: re.Match[str]) -> str:
        with contextlib.suppress(ValueError, email.errors.MessageError):
            words = email.header.decode_header(run[0])
            return "".join(w if isinstance(w, str) else _decode(w, charset) for w, charset in words)
        return run[0]

    return " ".join(_ENCODED_WORDS.sub(decode, header).split())


def _body_text(part: Message) -> str:
    """Returns the text of the inline parts, without attachments, inline files or invitations.

    Of alternatives it takes the plain one. HTML alone is turned into text.
    """
    if part.is_multipart():
        inner = [p for p in part.get_payload() if isinstance(p, Message)]
        inner = [p for n, p in enumerate(inner) if not _is_attachment(p, is_first=n == 0)]
        if part.get_content_subtype() != "alternative":
            return "\n\n".join(filter(None, map(_body_text, inner)))
        inner.sort(key=lambda p: p.get_content_type() != "text/plain")
        return next(filter(None, map(_body_text, inner)), "")
    # A multipart without its boundaries is left as one text.
    if part.get_content_maintype() not in ("text", "multipart"):
        return ""
    payload = part.get_payload(decode=True)
    raw, charset = payload if isinstance(payload, bytes) else b"", part.get_content_charset()
    if part.get_content_subtype() == "html":
        charset = charset or bs4.dammit.EncodingDetector.find_declared_encoding(raw, is_html=True)
        return _tidy(_from_html(_decode(raw, charset))).strip()
    text = _decode(raw, charset)
    if str(part.get_param("format")).lower() == "flowed":  # RFC 3676.
        joint = "" if str(part.get_param("delsp")).lower() == "yes" else " "
        text = re.sub(r"(?m)^ ", "", _SOFT_BREAK.sub(joint, text))
    return text.strip()


def _is_attachment(part: Message, is_first: bool) -> bool:
    """Returns whether a part is a file. Some programs mark files as inline, or not at all."""
    kind = part.get_content_type()
    is_file = not part.is_multipart() and (
        part.get_filename() is not None or kind not in ("text/plain", "text/html")
    )
    return part.get_content_disposition() == "attachment" or (is_file and not is_first)


def _decode(raw: bytes, charset: str | None) -> str:
    """Decodes text in its declared character set. Bytes that do not fit it become U+FFFD."""
    text, _ = webencodings.decode(raw, _encoding(charset or ""))
    return _tidy(text)


def _encoding(label: str) -> webencodings.Encoding:
    """Returns the encoding that a label names, or UTF-8 if it names none."""
    label = label.partition("*")[0]  # An encoded word may add a language, as in `utf-8*de`.
    if _MAIL_LABELS.fullmatch(label):
        with contextlib.suppress(LookupError, ValueError):
            return webencodings.Encoding(label, codecs.lookup(label))
    encoding = webencodings.lookup(label) or webencodings.UTF8
    # WHATWG decodes GBK as its superset, which the library does not.
    return webencodings.lookup("gb18030") if encoding.name == "gbk" else encoding


def _tidy(text: str) -> str:
    whole = replace_surrogates(text.replace("\r\n", "\n"))
    return _CONTROLS.sub(" ", unicodedata.normalize("NFC", whole))


def _from_html(html: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # About text that looks like a URL or XML.
            page = bs4.BeautifulSoup(" ".join(html.split()), "html.parser")
    except bs4.ParserRejectedMarkup:
        return html
    # Not the head itself: where its end tag is left out, this parser puts the body inside it.
    for unseen in page(["script", "style", "title", "template", "xml"]):
        unseen.extract()
    for block in page(_BLOCKS):
        block.insert(0, "\n")
        block.append("\n")
    for cell in page(["td", "th"]):
        cell.append(" ")
    return "\n".join(filter(None, (" ".join(line.split()) for line in page.get_text().split("\n"))))


def _header(message: Message, name: str) -> str:
    return _decode_words(_raw_header(message, name))


def _people(message: Message, name: str) -> str:
    """Returns a header of people in one spelling.

    Both `am@x (Ada Moss)` and `"Ada Moss, PhD" <am@x>` give `"Ada Moss" <am@x>`.
    """
    return _AFTER_NAME.sub("", _NAME_AS_COMMENT.sub(r'"\2" <\1>', _raw_header(message, name)))


def _date(header: str) -> str:
    try:
        return email.utils.parsedate_to_datetime(header).date().isoformat()
    except (ValueError, OverflowError):
        days = {time.date().isoformat() for time in read_date(header) if time}
        return days.pop() if len(days) == 1 else ""


def _addresses(header: str) -> list[str]:
    """Returns a header's distinct addresses, without any that are part of a quoted name."""
    return list(dict.fromkeys(_ADDRESS.findall(_QUOTED_NAME.sub("", header.lower()))))


def _recipients(raw_to: str, x_to: str) -> tuple[Person, ...]:
    to = _decode_words(raw_to)
    addresses = _addresses(to)
    if len(addresses) > 1:  # X-To cannot be split: commas part people, and names too.
        listed = [] if x_to else email.utils.getaddresses([raw_to.replace(";", ",")])
        names = {address.lower(): _decode_words(name) for name, address in listed}
        return tuple(_person(names.get(address, ""), address) for address in addresses)
    display = x_to or to
    if addresses:
        return (_person(display, addresses[0]),)
    return (_person(display, ""),) if _name(display) else ()


def _person(display: str, address: str) -> Person:
    name = _name(display)
    if not name and (parts := _FIRST_DOT_LAST.fullmatch(address)):
        name = " ".join(parts.groups()).title()
    return Person(name or address, address)


def _name(display: str) -> str:
    """Returns a display name as "First Last", or "" if it is an address or several people.

    `"Doe, Jane Q." <...>@ENRON` and `Jane Q Doe` both give `Jane Doe`.
    """
    text = re.sub(r"<.*|\\?\(.*?\)|\s*@\s*ENRON(?![\w.]).*", "", display).strip(" \"'")
    last, _, first = text.partition(",")
    if re.search("[@:]", text) or "," in first:
        return ""
    if len(last.split()) > 1 and len(first.split()) > 1:  # Two people, not "Last, First".
        return ""
    words = f"{first} {last}".replace('"', "").split()
    middle = [word for word in words[1:-1] if not re.fullmatch(r"[A-Z]\.?", word)]
    return " ".join([words[0], *middle, words[-1]] if len(words) > 2 else words)
