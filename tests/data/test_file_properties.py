import csv
import io
import json
import re
from datetime import datetime
from email.message import EmailMessage

from hypothesis import given
from hypothesis import strategies as st

from grpo_jax.data.dates import read_date
from grpo_jax.data.records import parse_records
from grpo_jax.tasks.enron.files import read_messages
from grpo_jax.tasks.enron.parsing import parse_mail
from grpo_jax.types import InputError
from tests.properties import made_of, seeded

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])
CELLS = made_of(*",;|\t\n\"' \\{[é€x", "note").map(lambda text: f"<{text}>")
RECORDS = st.lists(st.fixed_dictionaries({"name": CELLS, "note": CELLS}), min_size=1, max_size=4)


def parse(content):
    return list(parse_records("f", content, ["name", "note"]))


@seeded
@given(RECORDS, st.sampled_from(",;\t|"), st.booleans(), st.booleans(), ENCODINGS, NEWLINES)
def test_a_table_is_read_back_with_its_lines(records, mark, is_untidy, quote, encoding, newline):
    text, expected = io.StringIO(), []
    quoting = csv.QUOTE_ALL if quote else csv.QUOTE_MINIMAL
    rows = csv.writer(text, delimiter=mark, quoting=quoting, lineterminator="\n")
    rows.writerows([["Our staff"], [], ["NAME ", "Note"]] if is_untidy else [["name", "note"]])
    for record in records:
        expected.append(("f, line " + str(text.getvalue().count("\n") + 1), record))
        rows.writerows([[record["name"], record["note"]], *[["", ""]] * is_untidy])
    assert parse(text.getvalue().replace("\n", newline).encode(encoding)) == expected


@seeded
@given(RECORDS, st.booleans(), st.sampled_from([None, 2]), ENCODINGS, NEWLINES)
def test_json_is_read_back_with_its_lines(records, is_list, indent, encoding, newline):
    values = [records] if is_list else records
    text = "\n\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in values)
    places, found = zip(*parse(text.replace("\n", newline).encode(encoding)), strict=True)
    assert list(found) == records
    assert all("{" in text.split("\n")[int(re.search(r"\d+", p)[0]) - 1] for p in places)


@seeded
@given(
    st.sampled_from([b"", b"name,note\n", b'[{"name": 1}', b'{"name": ', b"\xff\xfe"]),
    st.binary(max_size=12) | made_of(*'{}[]",:\n\r1', '"note"').map(str.encode),
)
def test_any_bytes_give_records_or_a_placed_message(start, rest):
    try:
        places = [place for place, _ in parse(start + rest)]
    except InputError as error:
        places = [str(error)]
    assert all(re.match(r"f, line \d|f is empty", place) for place in places)


@seeded
@given(
    st.datetimes(datetime(1970, 1, 1), datetime(2025, 1, 1)),
    st.sampled_from(
        ["%d/%m/%Y", "%m/%d/%y", "%y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d %b %Y", "%B %d, %Y"]
    ),
    st.sampled_from(["%H:%M:%S", "%I:%M:%S %p"]),
)
def test_a_date_is_read_back(time, day, clock):
    readings = read_date(time.strftime(f"{day} {clock}"))
    assert readings[{"%m": 1, "%y": 2}.get(day[:2], 0)] == time.replace(microsecond=0)
    assert "/" in day or readings.day_first == readings.month_first


WORDS = made_of("é", "語", "a", " ", ",", '"', "_", "?", "word " * 9).map(
    lambda text: " ".join(text.split())
)
BODIES = made_of("\n", "From ", ">", "é", "a", "9:00", "To: b", "--", "=").map(str.strip)


@seeded
@given(
    st.lists(st.tuples(WORDS, BODIES), min_size=1, max_size=3),
    st.sampled_from(["8bit", "base64", "quoted-printable"]),
    st.sampled_from([b"\n", b"\r\n"]),
)
def test_an_mbox_is_read_back(mails, transfer, newline):
    mbox = b""
    for subject, body in mails:
        message = EmailMessage()
        message["From"], message["Subject"] = "ada@example.com", subject
        message.set_content(body, cte=transfer)
        escaped = re.sub(rb"(?m)^(?=>*From )", b">", message.as_bytes())
        mbox += b"From ada Tue May  1 23:20:00 2001\n" + escaped + b"\n"
    found = read_messages("", "ada.mbox", io.BytesIO(mbox.replace(b"\n", newline)), len(mbox))
    parsed = [parse_mail(content) for _, _, content in found]
    # The standard library's writer can lose or add a space where it folds encoded words.
    assert [(m.subject.replace(" ", ""), m.body) for m in parsed] == [
        (subject.replace(" ", ""), body) for subject, body in mails
    ]


@seeded
@given(
    made_of(
        *("\nTo: ", "\nDate: ", "\nSubject: ", "\nX-From: ", "\n\n", "\n--b\n", "<![", "a@b, c@d"),
        *("\nContent-Type: text/html; charset=", "\nContent-Type: multipart/mixed; boundary=b"),
        *("\nContent-Transfer-Encoding: base64", "=?utf-8?b?", "=?utf-7?q?+2D0-?=", "?=", "idna"),
        *("31/2/2016", "1 May 99999999999", "\udcff", "\0", *'"<(,'),
        most=12,
    )
)
def test_any_message_gives_text_that_can_be_stored(rest):
    mail = parse_mail(f"From: a{rest}".encode(errors="surrogateescape"))
    people = [person.name for person in (mail.sender, *mail.recipients)]
    assert b"\0" not in "".join([mail.subject, mail.body, *people]).encode()
    assert re.fullmatch(r"(\d{4}-\d\d-\d\d)?", mail.date)
