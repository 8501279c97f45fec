import enum
import json
from typing import Literal

import pydantic
import pytest

from grpo_jax.models.byte_tokenizer import byte_chat_format, byte_tokenizer
from grpo_jax.models.call_syntax import CompactSyntax
from grpo_jax.models.chat_template import with_compact_tools
from grpo_jax.models.schema_hints import list_parameters
from grpo_jax.tools.python import signature
from grpo_jax.types import Message, Tool

Floor = enum.Enum("Floor", {"first": "1", "second": "2"}, type=str)


class Room(pydantic.BaseModel):
    floor: Floor
    inside: list["Room"] = []


def taking(hint):
    return pydantic.create_model("Arguments", x=(hint, ...)).model_json_schema()


def written(schema, **rest):
    return {"properties": {"x": schema}, **rest}


@pytest.mark.parametrize(
    ("schema", "listing"),
    [
        (taking(str | int | None), "x"),
        (taking(Floor), "x: 1|2"),
        (taking(list[Floor] | None), "x: [1|2]"),
        (taking(Literal["a"] | Literal["A", 3] | None), "x: a|A|3"),
        (taking(Literal["auto"] | int), "x: auto|<integer>"),
        (taking(Room | None), "x: {floor: 1|2, inside: [{floor, inside}]}"),
        (written({"oneOf": [{"const": "a"}, {"const": "b"}], "type": "string"}), "x: a|b"),
        (taking(tuple[Floor, Floor]), "x: [1|2]"),
        (taking(dict[str, Floor]), "x: {<key>: 1|2}"),
        (taking(dict[str, int]), "x: {}"),
        (written({"items": {"properties": {"y": {"enum": [1]}}}}), "x: [{y: 1}]"),
        (written({"allOf": [{"title": "X"}, {"$ref": "#/a"}]}, a={"enum": [1]}), "x: 1"),
        (written({"type": ["array", "null"]}), "x: []"),
        (written({"type": "object", "properties": {"items": {}, "_id": {}}}), "x: {items, _id}"),
        (
            written(
                {"allOf": [{"$ref": "#/definitions/a~1b"}]}, definitions={"a/b": {"enum": [1]}}
            ),
            "x: 1",
        ),
        (written({"$ref": "#/anyOf/1"}, anyOf=[{}, {"enum": ["a"]}]), "x: a"),
        (written({"$ref": "#/properties/x"}), "x"),
        (written({"$ref": "#/absent/a"}), "x"),
        (written({"$ref": "other.json#/a"}), "x"),
        (Room.model_json_schema(), "floor: 1|2, inside: [{floor: 1|2, inside: [{floor, inside}]}]"),
        ({"$ref": "#/a", "a": {"$ref": "#/b"}, "b": written({})}, "x"),
        ({"$ref": "#/absent"}, ""),
        ({"$ref": "#"}, ""),
    ],
)
def test_choices_and_shapes_are_listed_here_and_by_an_exported_template(schema, listing):
    assert list_parameters(schema) == listing
    tokenizer = byte_tokenizer(with_compact_tools(byte_tokenizer().chat_template))
    exported = tokenizer.apply_chat_template(
        [{"role": "user", "content": "?"}],
        tools=[{"name": "f", "description": "", "parameters": schema}],
        add_generation_prompt=True,
    )
    ours = byte_chat_format().prompt([Message("user", "?")], [Tool("f", "", schema)])
    assert tuple(exported["input_ids"]) == ours


@pytest.mark.parametrize(
    ("schema", "value"),
    [(taking(Floor | None), "1"), (written({"enum": ["1"]}), "1"), (taking(Literal[1, 2]), 1)],
)
def test_a_listed_choice_is_read_with_its_own_type(schema, value):
    _, (call,) = CompactSyntax().read("f(1)", [Tool("f", "", schema)])
    assert json.loads(call.arguments) == {"x": value}


def test_a_schema_that_is_only_a_reference_keeps_its_parameters():
    tool = Tool("f", "", {"$ref": "#/$defs/F", "$defs": {"F": written({"type": "string"})}})
    _, (call,) = CompactSyntax().read("f(1)", [tool])
    assert json.loads(call.arguments) == {"x": "1"}
    assert CompactSyntax().write("", [call], [tool]) == "f(1)"
    tokenizer = byte_tokenizer(with_compact_tools(byte_tokenizer().chat_template))
    reply = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": "1"}}]}
    listed = [{"name": "f", "parameters": tool.parameters}]
    assert "f(1)" in tokenizer.apply_chat_template([reply], tools=listed, tokenize=False)
    assert signature(tool) == "f(x)"
