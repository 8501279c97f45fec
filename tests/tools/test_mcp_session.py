import asyncio
import types

import pytest

from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.tools.mcp_client import McpTools
from grpo_jax.types import InputError, Task, Tool, ToolCall


def echo(text: str, owner: str) -> str:
    """Says it again."""
    if text == "fail":
        raise ToolError("as asked")
    return text and f"{owner}: {text}"


ENVIRONMENT = FunctionEnvironment([FunctionTool(echo, bound=["owner"])], "Be brief.")


def server(name, answer):
    return types.SimpleNamespace(tools=(Tool(name, "", {}),), call=lambda *_: answer())


def within(tools, body):
    async def run():
        task = Task("t", "", {"owner": "ann"})
        async with ENVIRONMENT.open(task) as session, tools.beside(session) as joined:
            return await body(session, joined)

    return asyncio.run(run())


def test_a_sessions_tools_answer_over_mcp_as_they_do_directly():
    async def compare(direct, joined):
        assert (joined.instructions, joined.tools) == (direct.instructions, direct.tools)
        for arguments in ('{"text": "é\\n"}', '{"text": ""}', '{"text": "fail"}', "{}"):
            call = ToolCall("id", "echo", arguments)
            assert await joined.call(call) == await direct.call(call)
        assert await joined.call(call := ToolCall("id", "other", "{}")) == await direct.call(call)
        assert (await joined.call(ToolCall("id", "echo", "{broken"))).is_error

    within(McpTools(), compare)


def test_a_server_that_hangs_or_floods_costs_one_turn():
    async def flood():
        return "a" * 100

    async def ask(_, joined):
        return [(await joined.call(ToolCall("", name, ""))).content for name in ("hang", "flood")]

    servers = [server("hang", lambda: asyncio.Event().wait()), server("flood", flood)]
    assert within(McpTools(servers, seconds=0.05, characters=40), ask) == [
        "Error: no result after 0.05 s",
        "a" * 40 + " [cut from 100]",
    ]


def test_errors_reach_the_caller_unwrapped():
    async def fail(*_):
        raise InputError("the key is wrong")

    with pytest.raises(InputError, match="the key is wrong"):
        within(McpTools(), fail)
    with pytest.raises(InputError, match="distinct names"):
        within(McpTools([server("echo", None)]), fail)
