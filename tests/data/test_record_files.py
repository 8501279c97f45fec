import re

import pydantic
import pytest

from grpo_jax.data.records import parse_records, read_checked, split_name
from grpo_jax.types import InputError

RECORDS = [{"first_name": "Zoë", "note": "a, b\nc"}, {"first_name": "Ben", "note": "d"}]


def parse(content):
    return list(parse_records("f", content, ["first_name", "note"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("text", "last_place"),
    [
        ('first_name,note\nZoë,"a, b\nc"\nBen,d', "f, line 4"),
        ('Staff\r\n\r\nFirst Name; Note\r\nZoë;"a, b\r\nc"\r\n;\r\nBen ;d;\r\n', "f, line 7"),
        ('note\tfirst_name\n"a, b\nc"\tZoë\nd\tBen\n', "f, line 4"),
        (
            '{"first_name": "Zoë", "note": "a, b\\nc"}\n\n{"First name": "Ben", "note": "d"}\n',
            "f, line 3",
        ),
        (
            '[{"first_name": "Zoë", "note": "a, b\\nc"}, {"first_name": "Ben", "note": "d"}]',
            "f, line 1, item 2",
        ),
        (
            '{"records": [{"first_name": "Zoë", "note": "a, b\\nc"},'
            '{"first_name": "Ben", "note": "d"}]}',
            "f, line 1, item 2",
        ),
        (
            '{"first_name": {"0": "Zoë", "7": "Ben"}, "note": {"0": "a, b\\nc", "7": "d"}}',
            "f, line 1, item 2",
        ),
        ('"First\nname",note\nZoë,"a, b\nc"\nBen,d', "f, line 5"),
        (
            '[Draft] Staff\nsep=;\nfirst_name;note;\nZoë;"a, b\nc";\nfirst_name;note;\nBen;d;',
            "f, line 7",
        ),
    ],
)
def test_every_form_gives_the_same_records(text, last_place, encoding):
    places, records = zip(*parse(text.encode(encoding)), strict=True)
    assert list(records) == RECORDS and places[-1] == last_place


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "f is empty"),
        (b"first_name,note\nZo\xc3\xab,a\nZo\xeb,a", "f, line 3: the text is not Unicode"),
        ("first_name,note\nBen,a".encode("utf-16")[:-1], "f, line 2: the text is not Unicode"),
        (b"PK\x03\x04\x14\0\xff", "f, line 1: this is not text"),
        (b"first_name,note,age\nBen,a", "f, line 2: 2 cells under 3 columns"),
        (b"first_name,note,\nBen,a,b,", "f, line 2: 4 cells under 2 columns"),
        (b'{"note": 1}\n{"note": 1, "note": 2}', "f, line 2: the key 'note' appears twice"),
        (b'{"note": 1, "Note": 2}', "f, line 1: the field note appears twice"),
        (b'[{"note": 1}\n{"note": 2}]', "f, line 2: not JSON"),
        (b'[{"note": 1},\n{"note": 2}', "f, line 2: not JSON"),
        (b'{"note": "\\ud83d"}', "f, line 1: a \\u escape is half of a character"),
        (b'{"note": ' + b"[" * 5000, "f, line 1: maximum recursion"),
        (b"first_name,remark\nBen,a", "it lacks note"),
        (b"first_name,note,note\nBen,a,b", "f, line 1: the column note appears twice"),
        (b"first_name,note\nBen,a\nCy,a,b", "f, line 3: 3 cells under 2 columns"),
        (b"first_name,note\nBen", "f, line 2: 1 cells under 2 columns"),
        (b'first_name,note\nBen,"a\nCy,b', "f, line 2: not CSV"),
        (b'{"note": 1}\n{"note": ', "f, line 2: not JSON"),
        (b'[{"note": 1}, 2]', "f, line 1, item 2: expected a JSON object"),
    ],
)
def test_damage_is_placed(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse(content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zoë", "cp1252"),
        ("Иван", "cp1251"),
        ("Michał", "cp1250"),
        ("Ayşe", "cp1254"),
        ("李明", "gbk"),
    ],
)
def test_a_code_page_is_refused_with_the_fix(text, encoding):
    with pytest.raises(InputError, match=r"f, line 3: the text is not Unicode.*Save it as UTF-8"):
        parse(f"first_name,note\nBen,a\n{text},b".encode(encoding))


def test_skipped_lines_are_announced(caplog):
    assert len(parse(b"Al,z\nfirst_name,note\nZoe,a")) == 1
    assert "f: skipped 1 lines above the header, from 'Al,z'" in caplog.text


@pytest.mark.parametrize(
    ("text", "record"),
    [
        ("prompt\nWho, me; or you?", {"prompt": "Who, me; or you?"}),
        ("Prompt\n\nprompt,n\nHi,1", {"prompt": "Hi", "n": "1"}),
        (',"a, b",prompt\n0,prompt,Hi', {"column_1": "0", "a,_b": "prompt", "prompt": "Hi"}),
        ("prompt\n" + "x" * 200_000, {"prompt": "x" * 200_000}),
    ],
    ids=["one column", "a title like the header", "an unnamed column", "a long cell"],
)
def test_one_known_column_is_enough(text, record):
    assert [found for _, found in parse_records("f", text.encode(), ["prompt"])] == [record]


def test_joined_files_keep_their_marks():
    assert len(parse('{"note": 1}\n'.encode("utf-8-sig") * 2)) == 2


def test_a_table_is_checked_like_json(tmp_path):
    class Row(pydantic.BaseModel):
        age: int
        note: str = ""

    (tmp_path / "rows.csv").write_text("Name;Age\nAl;7\nBo;old")
    rows = read_checked(tmp_path / "rows.csv", Row)
    assert next(rows) == Row(age=7)
    with pytest.raises(InputError, match=r"rows\.csv, line 3: age"):
        next(rows)


def test_nan_is_an_empty_cell():
    assert parse(b'{"note": NaN}') == [("f, line 1", {"note": None})]


def test_rows_that_stray_quotes_may_have_joined_are_announced(caplog):
    assert len(parse(b'first_name\tnote\n"Al\nBo"\ta\n"Cy\tb\nDi"\tc\n')) == 2
    assert [message[:22] for message in caplog.messages] == ["f, line 4: quotes join"]


def test_a_split_has_several_names():
    names = [split_name("f", written) for written in (None, " ", "Test ", "dev", "val")]
    assert names == ["", "", "test", "validation", "validation"]
