from email.message import EmailMessage

import pytest

from grpo_jax.tasks.enron.mailbox import Mail, Person
from grpo_jax.tasks.enron.parsing import parse_mail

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
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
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


@pytest.mark.parametrize("charset", ["utf-8", "iso-8859-1", "utf-16", "utf-7"])
@pytest.mark.parametrize("transfer", ["base64", "quoted-printable"])
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("plain", MAIL.body),
        ("html", "<style>p {}</style><p>Two\n<b>lin</b>es,<br>na&iuml;vely.</p>"),
    ],
)
def test_a_mail_program_gives_the_plain_mail(charset, transfer, kind, text):
    message = EmailMessage()
    message["From"] = '"Moss, Zoë" <zoe.moss@example.com>'
    message["To"] = "Ben Reed <ben.reed@example.com>, desk@example.com"
    message["Date"], message["Subject"] = "1 May 2001 23:20 -0700", MAIL.subject
    message.set_content(text.encode(charset), "text", kind, transfer, params={"charset": charset})
    message.add_attachment("Not the body.", filename="notes.txt")
    assert parse_mail(message.as_bytes()) == MAIL


def test_each_recipient_keeps_a_name():
    to = b'=?utf-8?q?Moss=2C_Zo=C3=AB?= <z@example.com>; "Reed, Ben" <B@example.com>'
    mail = parse_mail(b"From: a@example.com\nTo: " + to + b"\n\n")
    assert [person.name for person in mail.recipients] == ["Zoë Moss", "Ben Reed"]


def test_text_on_both_sides_of_a_picture_is_kept():
    mail = parse_mail(
        b"From: a@example.com\nSubject: \xc3\xa9 =?unheard-of?q?caf=C3=A9?=\n"
        b"Content-Type: multipart/mixed; boundary=b\n\n--b\n\nAbove\n"
        b"--b\nContent-Type: image/png\n\nPNG\n--b\n\nBelow\n--b--\n"
    )
    assert (mail.subject, mail.body) == ("é café", "Above\n\nBelow")


@pytest.mark.parametrize(
    ("written", "date"),
    [
        ("2001-05-01T23:20:00-07:00", "2001-05-01"),
        ("Tuesday, May 01, 2001 11:20 PM", "2001-05-01"),
        ("1 May 2001", "2001-05-01"),
        ("5/13/2001 11:20 PM", "2001-05-13"),
        ("5/1/2001 11:20 PM", ""),
        ("16-03-12 14:05", ""),
    ],
)
def test_dates(written, date):
    assert parse_mail(f"From: a@example.com\nDate: {written}\n\n".encode()).date == date


@pytest.mark.parametrize(
    "person",
    [
        "am@example.com (Ada Moss)",
        '"Ada Moss (ada@example.org)" <am@example.com>',
        '"Ada Moss, PhD" <am@example.com>',
    ],
)
def test_what_stands_beside_an_address(person):
    mail = parse_mail(f"From: {person}\nTo: {person}\n\n".encode())
    assert [mail.sender, *mail.recipients] == [Person("Ada Moss", "am@example.com")] * 2


@pytest.mark.parametrize(
    ("declared", "used", "text"),
    [
        ("GB2312", "gbk", "镕基"),
        ("ks_c_5601-1987", "cp949", "똠방"),
        ("Shift_JIS", "cp932", "①会議"),
        ("windows-874", "cp874", "สวัสดี"),
        ("koi8-r", "koi8-r", "Привет"),
        ("ISO-8859-1", "cp1252", "5 €"),
        ("iso-8859-9", "cp1254", "“dağ”"),
        ("x-gbk", "gb18030", "你好😀"),
        ("x-sjis", "cp932", "こんにちは"),
        ("x-mac-roman", "mac_roman", "Größe"),
        ("x-cp1250", "cp1250", "przesyłka"),
        ("cp850", "cp850", "Größe"),
    ],
)
def test_a_character_set_is_read_as_it_is_meant(declared, used, text):
    raw = f"From: a\nSubject: {text}\nContent-Type: text/plain; charset={declared}\n\n{text}"
    mail = parse_mail(raw.encode(used))
    assert mail.subject == mail.body == text


@pytest.mark.parametrize(
    ("kind", "content", "body"),
    [
        ("text/plain; charset=utf-8", "Café Zoë".encode()[:-1], "Café Zo\ufffd"),
        ("text/plain", "Да 7".encode("cp1251"), "\ufffd\ufffd 7"),
        ("text/plain; charset=iso-2022-kr", "안녕".encode("iso-2022-kr"), "안녕"),
        ("text/html", '<meta charset="koi8-r"><p>Да'.encode("koi8-r"), "Да"),
        ("text/html", b"<html><head><title>x</title><body><p>Due<p>9 May", "Due\n9 May"),
        ("text/html", b"<head><meta name=a><style>p {}</style><div>Due</div>", "Due"),
        ("text/plain; format=flowed", b"A \nb\n From c\n-- \nAda", "A b\nFrom c\n-- \nAda"),
        ("text/plain; format=flowed; DelSp=Yes", b"555- \n0142  \nnow", "555-0142 now"),
        (
            "multipart/mixed; boundary=b",
            b"--b\n\nHi\n--b\nContent-Disposition: inline; filename=a.txt\n\nNo\n"
            b"--b\nContent-Type: text/calendar\n\nBEGIN:VCALENDAR\n--b--",
            "Hi",
        ),
    ],
    ids=[
        *("cut off", "no label", "a label of mail alone", "a label in HTML"),
        *("no end of the head", "no body tag", "flowed", "flowed within a word", "inline files"),
    ],
)
def test_the_body_is_what_the_sender_wrote(kind, content, body):
    assert parse_mail(f"From: a\nContent-Type: {kind}\n\n".encode() + content).body == body
