"""Raw messages to `Mail`: encodings, line ends and the many spellings of a name."""

import codecs
import contextlib
import email
import email.errors
import email.header
import email.utils
import re
import unicodedata
from email.message import Message

from grpo_jax.tools.email_index import Mail, Person

_ADDRESS = re.compile(r"[\w.+'&=-]+@[\w.-]*\w")
_FIRST_DOT_LAST = re.compile(r"([a-z]{2,})[._](?:[a-z]?\.)?([a-z]{2,})@.*")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def parse_mail(raw: bytes) -> Mail | None:
    """Returns None for a file that is not a mail."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raw = raw.decode("utf-16", "replace").encode()
    raw = re.sub(rb"\r+\n?", b"\n", raw.removeprefix(codecs.BOM_UTF8)).lstrip()
    message = email.message_from_bytes(raw)
    if "From" not in message and "X-From" not in message:
        return None
    # CMU keeps addresses in From and To, and the names beside them in X-From and X-To.
    sender = _header(message, "From")
    address = next(iter(_addresses(sender)), "")
    return Mail(
        sender=_person(_header(message, "X-From") or sender, address),
        recipients=_recipients(_header(message, "To"), _header(message, "X-To")),
        date=_date(_header(message, "Date")),
        subject=_header(message, "Subject"),
        body=_body(message),
    )


def identity_of(mail: Mail) -> tuple[str, ...]:
    """Copies in different folders differ in Message-ID, in line wrapping and in time zone."""
    recipients = " ".join(sorted(person.address for person in mail.recipients))
    return mail.date, mail.sender.address, mail.subject, recipients, "".join(mail.body.split())


def _decode(raw: bytes, charset: str | None = None) -> str:
    """Mail often claims to be ASCII and is not."""
    for encoding in ("utf-8", charset or "ascii"):
        with contextlib.suppress(ValueError, LookupError):
            return _tidy(raw.decode(encoding))
    return _tidy(raw.decode("cp1252", "replace"))


def _tidy(text: str) -> str:
    return _CONTROLS.sub(" ", unicodedata.normalize("NFC", text))


def _header(message: Message, name: str) -> str:
    value = next((v for key, v in message.raw_items() if key.lower() == name.lower()), "")
    text = _decode(value.encode("ascii", "surrogateescape"))
    if "=?" in text:
        with contextlib.suppress(ValueError, LookupError, email.errors.MessageError):
            text = _tidy(str(email.header.make_header(email.header.decode_header(text))))
    return " ".join(text.split())


def _body(message: Message) -> str:
    parts = [part for part in message.walk() if part.get_content_maintype() == "text"]
    if not parts:
        return ""
    part = min(parts, key=lambda part: part.get_content_subtype() != "plain")
    payload = part.get_payload(decode=True)
    assert isinstance(payload, bytes)  # Only multipart messages have another kind.
    return _decode(payload, part.get_content_charset()).strip()


def _date(header: str) -> str:
    try:
        return email.utils.parsedate_to_datetime(header).date().isoformat()
    except (ValueError, OverflowError):
        return ""


def _addresses(header: str) -> list[str]:
    return list(dict.fromkeys(_ADDRESS.findall(header.lower())))


def _recipients(to: str, x_to: str) -> tuple[Person, ...]:
    addresses = _addresses(to)
    if len(addresses) > 1:  # X-To cannot be split: commas part people, and names too.
        return tuple(_person("", address) for address in addresses)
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
    """`"Doe, Jane Q." <...>@ENRON` and `Jane Q Doe` both give `Jane Doe`; an address gives ""."""
    text = re.sub(r"<.*|\\?\(.*?\)|\s*@\s*ENRON(?![\w.]).*", "", display).strip(" \"'")
    last, _, first = text.partition(",")
    if re.search("[@:]", text) or "," in first:
        return ""
    if len(last.split()) > 1 and len(first.split()) > 1:  # Two people, not "Last, First".
        return ""
    words = f"{first} {last}".replace('"', "").split()
    middle = [word for word in words[1:-1] if not re.fullmatch(r"[A-Z]\.?", word)]
    return " ".join([words[0], *middle, words[-1]] if len(words) > 2 else words)
