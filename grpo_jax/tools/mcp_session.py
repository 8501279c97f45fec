"""Serves a session's tools over MCP, and adds the tools of MCP servers to a session."""

import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import mcp
import mcp.server
from mcp import types as wire

from grpo_jax.tools import functions, mcp_client, mcp_connection
from grpo_jax.types import Message, Session, Tool, ToolCall


def as_server(session: Session, name: str = "grpo-jax") -> mcp.server.Server:
    """Returns an MCP server that lists and calls the session's tools."""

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
    """Holds the servers that all episodes share, and a call's limits of time and length."""

    servers: Sequence[mcp_client.McpServer] = ()
    seconds: float = 10.0
    characters: int = 600

    @contextlib.asynccontextmanager
    async def beside(self, session: Session) -> AsyncIterator[Session]:
        """Opens a session with the servers' tools, and with those of `session` served over MCP."""
        raised: list[Exception] = []  # The SDK would wrap it in a group, or make it a result.

        async def guarded(call: ToolCall) -> Message:
            try:
                return await session.call(call)
            except Exception as error:
                raised.append(error)
                return Message("tool", is_error=True)

        server = as_server(functions.SimpleSession(session.instructions, session.tools, guarded))
        # In any other mode the SDK skips JSON-RPC for a server in the same process.
        async with mcp.Client(server, mode="legacy") as client:
            try:
                yield self._join(
                    session.instructions, await mcp_connection.list_tools(client), client
                )
            except Exception as error:
                raised.append(error)
        if raised:
            raise raised[0]

    def _join(self, instructions: str, own: Sequence[Tool], client: mcp.Client) -> Session:
        tools = (*own, *(tool for server in self.servers for tool in server.tools))
        names = functions.distinct_names(tools)
        owners = {tool.name: server for server in self.servers for tool in server.tools}

        async def run_own(call: ToolCall) -> str:
            if call.name not in names:
                raise functions.no_such_tool(names)
            arguments = mcp_client.read_arguments(call.arguments)
            return mcp_client.read_result(await client.call_tool(call.name, arguments))

        async def answer(call: ToolCall) -> Message:
            if server := owners.get(call.name):
                calling = server.call(call.name, call.arguments)
                return await functions.bounded_result(call, calling, self.seconds, self.characters)
            return await functions.tool_result(call, run_own(call))

        return functions.SimpleSession(instructions, tools, answer)
