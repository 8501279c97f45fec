"""Raw messages to `Mail`: who, when and what, in the many spellings of a name."""

import email.utils
import re
from email.message import Message

from grpo_jax.tasks.dates import read_date
from grpo_jax.tasks.mail_text import body_text, decode_words, raw_header, read_message
from grpo_jax.tools.email_index import Mail, Person

_ADDRESS = re.compile(r"(?<![\w.+'&=-])[\w.+'&=-]+@[\w.-]*\w")
_QUOTED_NAME = re.compile(r'"[^"<>]*"(?=\s*<)')
_NAME_AS_COMMENT = re.compile(r"([^\s,<>]+@[^\s,<>]+) \(([^()]+)\)")
_AFTER_NAME = re.compile(
    r',\s*(jr|sr|ii|iii|ph\.?d|m\.?d|mba|cpa|esq|inc|llc|ltd)\.?(?="\s*<)', re.I
)
_FIRST_DOT_LAST = re.compile(r"([a-z]{2,})[._](?:[a-z]?\.)?([a-z]{2,})@.*")


def parse_mail(raw: bytes) -> Mail | None:
    """Returns None for a file that is not a mail."""
    message = read_message(raw)
    if "From" not in message and "X-From" not in message:
        return None
    # CMU keeps addresses in From and To, and the names beside them in X-From and X-To.
    sender = decode_words(_people(message, "From"))
    address = next(iter(_addresses(sender)), "")
    return Mail(
        sender=_person(_header(message, "X-From") or sender, address),
        recipients=_recipients(_people(message, "To"), _header(message, "X-To")),
        date=_date(_header(message, "Date")),
        subject=_header(message, "Subject"),
        body=body_text(message),
    )


def identity_of(mail: Mail) -> tuple[str, ...]:
    """Copies in different folders differ in Message-ID, in line wrapping and in time zone."""
    recipients = " ".join(sorted(person.address for person in mail.recipients))
    return mail.date, mail.sender.address, mail.subject, recipients, "".join(mail.body.split())


def _header(message: Message, name: str) -> str:
    return decode_words(raw_header(message, name))


def _people(message: Message, name: str) -> str:
    """Both `am@x (Ada Moss)` and `"Ada Moss, PhD" <am@x>` give `"Ada Moss" <am@x>`."""
    return _AFTER_NAME.sub("", _NAME_AS_COMMENT.sub(r'"\2" <\1>', raw_header(message, name)))


def _date(header: str) -> str:
    try:
        return email.utils.parsedate_to_datetime(header).date().isoformat()
    except (ValueError, OverflowError):
        days = {time.date().isoformat() for time in read_date(header) if time}
        return days.pop() if len(days) == 1 else ""


def _addresses(header: str) -> list[str]:
    """Not those that are part of a name."""
    return list(dict.fromkeys(_ADDRESS.findall(_QUOTED_NAME.sub("", header.lower()))))


def _recipients(raw_to: str, x_to: str) -> tuple[Person, ...]:
    to = decode_words(raw_to)
    addresses = _addresses(to)
    if len(addresses) > 1:  # X-To cannot be split: commas part people, and names too.
        listed = [] if x_to else email.utils.getaddresses([raw_to.replace(";", ",")])
        names = {address.lower(): decode_words(name) for name, address in listed}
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
