import asyncio
import json
from typing import Annotated

import pydantic
import pytest

from grpo_jax.tools.functions import FunctionTool, ToolError

NAMES = "keys _id __v model_config model_dump schema copy json self cls title größe parameter_1_"


def run(tool, /, **arguments):
    return asyncio.run(tool.run(json.dumps(arguments), {"owner": "ann"}))


@pytest.mark.parametrize("name", NAMES.split())
def test_a_parameter_may_have_any_name(name):
    code = {}
    exec(f"def add({name}: int, other: int = 1): return {name} + other", code)
    tool = FunctionTool(code["add"])
    assert list(tool.spec.parameters["properties"]) == [name, "other"]
    assert tool.spec.parameters["required"] == [name]
    assert run(tool, **{name: 2}) == "3"
    with pytest.raises(ToolError, match=f"^{name}: Field required"):
        run(tool)


def test_positional_only_parameters_and_pydantics_fields_work():
    def take(
        owner, count: Annotated[int, pydantic.Field(gt=0)], /, *, _unit: str = pydantic.Field("kg")
    ):
        return f"{owner}: {count} {_unit}"

    tool = FunctionTool(take, bound=["owner"])
    assert run(tool, count=2) == "ann: 2 kg"
    with pytest.raises(ToolError, match="count: Input should be greater than 0"):
        run(tool, count=0)


def test_only_the_first_exception_of_each_tool_is_logged_with_its_traceback(caplog):
    def price(item: str):
        return {"tea": 3}[item]

    async def stock(item: str):
        raise ValueError(f"no {item} at http://me:hunter2@127.0.0.1/")

    def refuse(item: str):
        raise ToolError("not for sale")

    for tool in map(FunctionTool, (price, stock, refuse)):
        for arguments in ({}, {"item": "\x1b[2J"}, {"item": "jam"}):
            with pytest.raises((KeyError, ValueError, ToolError)):
                run(tool, **arguments)
    first, second = caplog.messages
    assert "tool price" in first and 'return {"tea": 3}[item]' in first and "KeyError" in first
    assert first.count('File "') == 1  # The tool's own frame, and none of ours.
    assert "Traceback" in second and "hunter2" not in second.splitlines()[-1]
    assert "\x1b" not in first + second and "jam" not in first + second
