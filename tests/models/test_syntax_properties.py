import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from grpo_jax.models.call_syntax import CallText, CompactSyntax, LlamaSyntax, QwenSyntax, to_json
from grpo_jax.types import Tool
from tests.properties import made_of, seeded

TEXT = {"type": "string"}
TOOLS = [
    Tool("search", "", {"properties": {"words": TEXT, "limit": {"type": "integer"}, "extra": {}}}),
    Tool("read", "", {"properties": {"id": TEXT}}),
    Tool("put", "", {"properties": {"value": {}}}),
    Tool("now", "", {"type": "object"}),
]
MARKS = made_of(
    *" ,:=()[]{}\"'\\\n\u2028éa1",
    *(", limit: ", "id: ", "null", "read(", "<tool_call>", "</tool_call>", "<|python_tag|>"),
    '{"name": "now", "parameters": ',
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | MARKS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(MARKS, inner, max_size=2),
    max_leaves=3,
)
ARGUMENTS = {
    "search": {"words": MARKS, "limit": st.integers(), "extra": VALUES},
    "read": {"id": MARKS},
    "put": {"value": VALUES},
    "now": {},
}
every_syntax = pytest.mark.parametrize(
    "syntax", [CompactSyntax(), QwenSyntax(), LlamaSyntax()], ids=["compact", "qwen", "llama"]
)


@st.composite
def calls(draw):
    name = draw(st.sampled_from(list(ARGUMENTS)))
    return CallText(name, to_json(draw(st.fixed_dictionaries({}, optional=ARGUMENTS[name]))))


@every_syntax
@seeded
@given(st.sampled_from(["", "Let me look."]), st.lists(calls(), max_size=3))
@example("", [CallText("read", '{"id": "<tool_call></tool_call>"}')])
def test_what_is_written_is_read_back(syntax, content, written):
    prose, found = syntax.read(syntax.write(content, written, TOOLS), TOOLS)
    assert (prose.strip(), found) == (content, written)


@every_syntax
@seeded
@given(st.lists(MARKS, max_size=3).map("".join))
def test_any_text_is_calls_or_stays_whole(syntax, text):
    prose, found = syntax.read(text, TOOLS)
    assert all(isinstance(field, str) for call in found for field in call)
    assert found or prose == text or "<|python_tag|>" in text


@every_syntax
@seeded
@given(calls(), st.integers(0, 60))
def test_a_cut_call_never_runs_with_other_arguments(syntax, call, kept):
    cut = syntax.write("", [call], TOOLS)[:kept]
    for found in syntax.read(cut, TOOLS)[1]:
        try:
            json.loads(found.arguments)
        except ValueError:
            continue
        # In the compact form, a value's own bracket can pass for the call's.
        assert found == call or cut.rstrip().endswith(")")
