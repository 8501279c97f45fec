"""A session's tools as an MCP server, and MCP servers as a session."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mcp
import mcp.server
from mcp import types as wire

from grpo_jax.tools import mcp_client
from grpo_jax.tools.functions import ToolError, tool_result
from grpo_jax.types import InputError, Message, Session, Tool, ToolCall


def as_server(session: Session, name: str = "grpo-jax") -> mcp.server.Server:
    async def list_tools(*_: Any) -> wire.ListToolsResult:
        return wire.ListToolsResult(tools=list(map(_listed, session.tools)))

    async def call_tool(_: Any, request: wire.CallToolRequestParams) -> wire.CallToolResult:
        result = await session.call(ToolCall("", request.name, json.dumps(request.arguments or {})))
        content = wire.TextContent(type="text", text=result.content)
        return wire.CallToolResult(content=[content], is_error=result.is_error)

    return mcp.server.Server(name, on_list_tools=list_tools, on_call_tool=call_tool)


def _listed(tool: Tool) -> wire.Tool:
    schema = {**tool.parameters, "type": "object"}
    return wire.Tool(name=tool.name, description=tool.description, input_schema=schema)


@dataclass(frozen=True)
class McpTools:
    """Servers that all episodes share. A call to one has `seconds`, and `characters` of result."""

    servers: Sequence[mcp_client.McpServer] = ()
    seconds: float = 10.0
    characters: int = 600

    @contextlib.asynccontextmanager
    async def beside(self, session: Session) -> AsyncIterator[Session]:
        """The servers' tools and the session's, which a server in this process serves meanwhile."""
        raised: list[Exception] = []  # The SDK would wrap it in a group, or make it a result.

        async def guarded(call: ToolCall) -> Message:
            try:
                return await session.call(call)
            except Exception as error:
                raised.append(error)
                return Message("tool", is_error=True)

        server = as_server(_Session(session.instructions, session.tools, guarded))
        # In any other mode the SDK skips JSON-RPC for a server in the same process.
        async with mcp.Client(server, mode="legacy") as client:
            try:
                yield self._join(session.instructions, await mcp_client.list_tools(client), client)
            except Exception as error:
                raised.append(error)
        if raised:
            raise raised[0]

    def _join(self, instructions: str, own: Sequence[Tool], client: mcp.Client) -> Session:
        tools = (*own, *(tool for server in self.servers for tool in server.tools))
        names = [tool.name for tool in tools]
        if len(set(names)) < len(names):
            raise InputError(f"Tools need distinct names, but they are called {names}.")
        owners = {tool.name: server for server in self.servers for tool in server.tools}

        async def run(call: ToolCall) -> str:
            if call.name in owners:
                return await self._bounded(owners[call.name].call(call.name, call.arguments))
            if call.name not in names:
                raise ToolError(f"no such tool; use {', '.join(names)}")
            arguments = mcp_client.read_arguments(call.arguments)
            return mcp_client.read_result(await client.call_tool(call.name, arguments))

        async def answer(call: ToolCall) -> Message:
            result = await tool_result(call, run(call))
            if call.name not in owners or len(result.content) <= self.characters:
                return result
            cut = f"{result.content[: self.characters]} [cut from {len(result.content)}]"
            return replace(result, content=cut)

        return _Session(instructions, tools, answer)

    async def _bounded(self, calling: Awaitable[str]) -> str:
        try:
            return await asyncio.wait_for(calling, self.seconds)
        except TimeoutError:
            raise ToolError(f"no result after {self.seconds:g} s") from None


@dataclass(frozen=True)
class _Session:
    instructions: str
    tools: tuple[Tool, ...]
    answer: Callable[[ToolCall], Awaitable[Message]]

    async def call(self, call: ToolCall) -> Message:
        return await self.answer(call)
