import pytest

from grpo_jax.tasks.mail_parsing import parse_mail
from grpo_jax.tools.email_index import Mail, Person

TEXT = """Date: Tue, 1 May 2001 23:20:00 -0700 (PDT)
From: zoe.moss@example.com
To: ben.reed@example.com,
\tdesk@example.com
Subject: Café
 menu
X-From: Moss, Zoë Q. </O=EXAMPLE/CN=ZMOSS>

Two lines,
naïvely.
"""
MAIL = Mail(
    Person("Zoë Moss", "zoe.moss@example.com"),
    (Person("Ben Reed", "ben.reed@example.com"), Person("desk@example.com", "desk@example.com")),
    "2001-05-01",
    "Café menu",
    "Two lines,\nnaïvely.",
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_line_ends_and_encodings(newline, encoding):
    assert parse_mail(TEXT.replace("\n", newline).encode(encoding)) == MAIL


@pytest.mark.parametrize(
    ("display", "name"),
    [
        ("Ada Q Moss", "Ada Moss"),
        ('"Moss, Ada" <am@example.com>@ENRON', "Ada Moss"),
        ("Ada Moss@ENRON <NOTES-Ada@example.com>", "Ada Moss"),
        ('"Ada Moss \\(home\\)" <am@example.com>', "Ada Moss"),
        ("<am@example.com> @ ENRON", "am@example.com"),
        ("", "am@example.com"),
    ],
)
def test_names(display, name):
    assert parse_mail(f"From: am@example.com\nX-From: {display}\n\n".encode()).sender.name == name


def test_mime_is_decoded():
    mail = parse_mail(
        b"From: Ada Moss <am@example.com>\nSubject: =?utf-8?q?Caf=C3=A9?=\n"
        b"Content-Type: multipart/alternative; boundary=b\n\n"
        b"--b\nContent-Type: text/html\n\n<p>No</p>\n"
        b"--b\nContent-Type: text/plain; charset=unheard-of\n"
        b"Content-Transfer-Encoding: quoted-printable\n\nOne wo=\nrd=21\n--b--\n"
    )
    assert (mail.sender.name, mail.subject, mail.body) == ("Ada Moss", "Café", "One word!")


def test_missing_headers_are_empty():
    mail = parse_mail(b"From: am@example.com\nDate: soon\n\nHi")
    assert (mail.recipients, mail.date, mail.subject, mail.body) == ((), "", "", "Hi")


@pytest.mark.parametrize("raw", [b"", b"Just some notes.", bytes(range(256))])
def test_other_files_are_not_mail(raw):
    assert parse_mail(raw) is None
