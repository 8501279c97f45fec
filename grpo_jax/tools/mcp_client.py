"""Calls the tools of MCP servers, and joins them with a session's own, which it serves over MCP.

A server is reached over standard input and output, or over streamable HTTP.
"""

import asyncio
import contextlib
import json
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import anyio.from_thread
import mcp
import mcp.server
from mcp import types as wire

from grpo_jax.models.call_syntax import json_object, to_json
from grpo_jax.records import parse_json
from grpo_jax.text import masked
from grpo_jax.tools import functions, mcp_connection
from grpo_jax.tools.functions import ToolError
from grpo_jax.types import InputError, Message, Session, Tool, ToolCall

_STUCK_SECONDS = 10.0
_MIN_TOKEN_LENGTH = 16  # A shorter header, such as a team's name, may rightly occur in a result.


class McpServer:
    """Gives all episodes one connection to an MCP server.

    The connection has a thread and an event loop of its own, so it outlasts any caller's loop.

    Args:
      address: a command line, or a URL and its credentials, as `mcp_connection` describes.
      others: the run's other addresses, whose credentials a command must not inherit.
    """

    def __init__(self, address: str, others: Iterable[str] = ()) -> None:
        self._address = mcp_connection.read_address(address, others)
        self._connection = mcp_connection.Connection(self._address)
        cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, cleanup.close)  # At exit too.
        self._portal = cleanup.enter_context(anyio.from_thread.start_blocking_portal())
        cleanup.callback(self._portal.call, self._connection.close)
        try:
            self.tools = self._portal.call(self._connection.tools)
        except ToolError as error:
            self.close()
            where, cause = masked(self._address.target), self._address.without_secrets(str(error))
            raise InputError(f"Cannot use the MCP server {where!r}: {cause}") from None

    async def call(self, name: str, arguments: str) -> str:
        """Returns a tool's result as text, or raises `ToolError`.

        If the server has died or is stuck, this call fails and a later one starts it again.
        """
        calling = self._portal.start_task_soon(
            self._connection.call, name, read_arguments(arguments)
        )
        try:
            result, schema_miss = await asyncio.wrap_future(calling)
            text = read_result(result)
            if schema_miss:
                raise ToolError(f"{schema_miss}. The result was: {text}")
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeError):  # The server has just been closed.
                self._portal.start_task_soon(self._connection.give_up_if_stuck, _STUCK_SECONDS)
            raise
        except ToolError as error:
            raise ToolError(self._address.without_secrets(str(error))) from None
        return self._address.without_secrets(text, _MIN_TOKEN_LENGTH)


def read_arguments(arguments: str) -> dict[str, Any]:
    """Returns a call's arguments, or raises `ToolError` if they are not a JSON object."""
    given = json_object(arguments or "{}")
    if given is None:
        raise ToolError("the arguments are not a JSON object")
    return given


def read_result(result: wire.CallToolResult) -> str:
    """Returns all that a result carries as text, with a note for each part that is not text."""
    texts = [_as_text(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _repeats(texts, structured):
        texts = [*filter(None, texts), to_json(structured)]
    text = "\n".join(texts)
    if result.is_error:
        raise ToolError(text.removeprefix("Error: "))  # The session adds this prefix.
    return text


def _as_text(block: wire.ContentBlock) -> str:
    match block:
        case wire.TextContent():
            return block.text
        case wire.ResourceLink():
            details = (block.title or block.name, block.mime_type, block.description)
            return f"[link to {', '.join([str(block.uri), *filter(None, details)])}]"
        case wire.EmbeddedResource(resource=wire.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case wire.EmbeddedResource(resource=resource):
            return f"[left out: the {resource.mime_type or 'binary'} file {resource.uri}]"
    return f"[left out: {block.type} of type {block.mime_type}]"


def _repeats(texts: list[str], structured: Any) -> bool:
    """Returns whether the text blocks repeat the structured content, as servers are advised to.

    The Python SDKs wrap a value that is no object in {"result": ...}, and give a list one block
    for each item.
    """
    values = [parse_json(text, text) for text in texts]
    if isinstance(structured, dict) and structured.keys() == {"result"} and texts:
        inner = structured["result"]
        if inner in (texts, values, *texts, *values):
            return True
    return structured in values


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

    servers: Sequence[McpServer] = ()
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
            arguments = read_arguments(call.arguments)
            return read_result(await client.call_tool(call.name, arguments))

        async def answer(call: ToolCall) -> Message:
            if server := owners.get(call.name):
                calling = server.call(call.name, call.arguments)
                return await functions.bounded_result(call, calling, self.seconds, self.characters)
            return await functions.tool_result(call, run_own(call))

        return functions.SimpleSession(instructions, tools, answer)
