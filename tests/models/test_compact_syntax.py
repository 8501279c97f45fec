import json
import random

import pytest

from grpo_jax.models.call_syntax import CallText, ChatTurn, CompactSyntax
from grpo_jax.types import Tool

TEXT = {"type": "string"}
SEARCH = {
    "words": TEXT,
    "sender": {"anyOf": [TEXT, {"type": "null"}]},
    "limit": {"type": "integer"},
    "unread": {"type": "boolean"},
    "tag-list": {"type": "array"},
    "extra": {},
}
TOOLS = [
    Tool("search", "", {"properties": SEARCH}),
    Tool("read", "", {"properties": {"id": TEXT}}),
    Tool("now", "", {"type": "object"}),
]
SYNTAX = CompactSyntax()


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("search(words: gas, oil, sender: Ada Lee)", {"words": "gas, oil", "sender": "Ada Lee"}),
        (
            "search(words: 12, limit: 12, unread: true)",
            {"words": "12", "limit": 12, "unread": True},
        ),
        ('search(words: "a, sender: b")', {"words": "a, sender: b"}),
        ("search(words: null, sender: null)", {"words": "null", "sender": None}),
        ("read(17)", {"id": "17"}),
        ("read(Re: a, b (c))", {"id": "Re: a, b (c)"}),
        ("now()", {}),
    ],
)
def test_the_usual_form_is_written_and_read(text, arguments):
    call = CallText(text.partition("(")[0], json.dumps(arguments))
    assert SYNTAX.write("", [call], TOOLS) == text
    assert SYNTAX.read(text, TOOLS) == ("", [call])


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("search(words='gas', limit=3)", {"words": "gas", "limit": 3}),
        ('search("gas, oil", ada, 3)', {"words": "gas, oil", "sender": "ada", "limit": 3}),
        ("search(http://x, limit:3)", {"words": "http://x", "limit": 3}),
        ("search(words: gas, folder: sent)", {"words": "gas", "folder": "sent"}),
        (" read(id: 17) ", {"id": "17"}),
        ("invented(x: 1)", {"x": 1}),
    ],
)
def test_other_forms_are_read(text, arguments):
    _, (call,) = SYNTAX.read(text, TOOLS)
    assert json.loads(call.arguments) == arguments


@pytest.mark.parametrize("text", ["search(words: gas", "search(words: a, words: b)", "now(3)"])
def test_a_broken_call_keeps_its_text(text):
    assert SYNTAX.read(text, TOOLS) == ("", [CallText(text.partition("(")[0], text)])


@pytest.mark.parametrize(
    "text", ["Smith (sales)", "Smith(sales)", "read (twice)", "Run this:\n\n  print(x)", ""]
)
def test_prose_is_not_a_call(text):
    assert SYNTAX.read(text, TOOLS) == (text, [])


def test_random_calls_round_trip():
    rng = random.Random(0)
    pieces = [*" ,:=()[]{}\"'\\\n\t\u2028éa1", ", ", ": ", "sender", "id", "null", "true", "NaN"]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(7)))

    def call():
        if rng.random() < 0.3:
            return CallText("read", json.dumps({"id": text()}, ensure_ascii=False))
        values = {
            "words": text(),
            "sender": rng.choice([None, text()]),
            "limit": rng.randint(-9, 99),
            "unread": rng.random() < 0.5,
            "tag-list": [text(), 1],
            "extra": rng.choice([text(), 2.5, {text(): text()}]),
        }
        chosen = rng.sample(list(values.items()), rng.randrange(len(values) + 1))
        return CallText("search", json.dumps(dict(chosen), ensure_ascii=False))

    for _ in range(2000):
        content, calls = rng.choice(["", "Let me look."]), [call(), call()]
        assert SYNTAX.read(SYNTAX.write(content, calls, TOOLS), TOOLS) == (content, calls)


def test_the_listing_shows_choices_lists_and_objects():
    parameters = {
        "town": TEXT,
        "unit": {"type": "string", "enum": ["metric", "imperial"]},
        "days": {"type": "array", "items": {"enum": [1, 7]}},
        "tags": {"type": "array"},
        "area": {"type": "object", "properties": {"width": {}, "height": {}}},
    }
    tool = Tool("weather", "Get the\nforecast.", {"properties": parameters})
    (system, _), _ = SYNTAX.frame([ChatTurn("user", "Rain?")], [tool])
    assert system.content == (
        "weather(town, unit: metric|imperial, days: [1|7], tags: [], area: {width, height}):"
        " Get the forecast."
    )
