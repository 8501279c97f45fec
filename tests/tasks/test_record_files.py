import re

import pytest

from grpo_jax.tasks.record_files import parse_records
from grpo_jax.types import InputError

RECORDS = [{"first_name": "Zoë", "note": "a, b\nc"}, {"first_name": "Ben", "note": "d"}]


def parse(content):
    return list(parse_records("f", content, ["first_name", "note"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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
            "f, item 2",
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
        (b"first_name,note\nZo\xeb,a", "f, line 2: the text is not UTF-8"),
        (b"first_name,remark\nBen,a", "it lacks note"),
        (b"first_name,note,note\nBen,a,b", "f, line 1: the column note appears twice"),
        (b"first_name,note\nBen,a\nCy,a,b", "f, line 3: 3 cells under 2 columns"),
        (b"first_name,note\nBen", "f, line 2: 1 cells under 2 columns"),
        (b'first_name,note\nBen,"a\nCy,b', "f, line 2: not CSV"),
        (b'{"note": 1}\n{"note": ', "f, line 2: not JSON"),
        (b'[{"note": 1}, 2]', "f, item 2: expected a JSON object"),
    ],
)
def test_damage_is_placed(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse(content)
