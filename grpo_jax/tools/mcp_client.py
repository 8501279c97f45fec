"""The tools of an MCP server, over standard input and output or over streamable HTTP."""

import asyncio
import contextlib
import json
import os
import shlex
import sys
import threading
import weakref
from typing import Any

import anyio.from_thread
import mcp
import mcp.types

from grpo_jax.models.call_syntax import json_object
from grpo_jax.tools.calls import ToolError
from grpo_jax.types import InputError, Tool

_START_SECONDS = 120
_STUCK_SECONDS = 10.0


class McpServer:
    """`address` is a URL or a command line. All episodes share one connection.

    It lives in a thread with an event loop of its own, so it outlasts any caller's.
    """

    def __init__(self, address: str) -> None:
        self._address, self._lock = address, threading.Lock()
        self._connection = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._connection.close)  # At exit too.
        self._client: mcp.Client | None = None
        try:
            client = self._connected()
            self.tools = self._portal.call(list_tools, client)
        except Exception as error:
            self.close()
            raise InputError(f"Cannot use the MCP server {address!r}: {_cause(error)}") from None

    async def call(self, name: str, arguments: str) -> str:
        """If the server has died or is stuck, this call fails and a later one starts it again."""
        given = read_arguments(arguments)
        client = self._client or await asyncio.to_thread(self._connected)
        try:
            calling = self._portal.start_task_soon(client.call_tool, name, given)
            result = await asyncio.wrap_future(calling)
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeError):  # Another call has just closed the portal.
                self._portal.start_task_soon(self._drop_if_stuck, client)
            raise
        except Exception as error:
            is_alive = isinstance(error, mcp.MCPError) and error.code != mcp.types.CONNECTION_CLOSED
            if not is_alive and self._client is client:
                self._client = None
            raise ToolError(_cause(error)) from None
        return read_result(result)

    async def _drop_if_stuck(self, client: mcp.Client) -> None:
        with anyio.move_on_after(_STUCK_SECONDS) as waiting, contextlib.suppress(Exception):
            await client.list_tools(cache_mode="bypass")
        if waiting.cancelled_caught and self._client is client:
            self._client = None

    def _connected(self) -> mcp.Client:
        with self._lock:
            if self._client is None:
                with contextlib.suppress(Exception):
                    self._connection.close()
                enter = self._connection.enter_context
                self._portal = enter(anyio.from_thread.start_blocking_portal())
                client = mcp.Client(_transport(self._address), read_timeout_seconds=_START_SECONDS)
                self._client = enter(self._portal.wrap_async_context_manager(client))
            return self._client


def _transport(address: str) -> Any:
    if address.startswith(("http://", "https://")):
        return address
    command, *arguments = shlex.split(address)
    server = mcp.StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
    return mcp.stdio_client(server, sys.__stderr__ or sys.stderr)  # A notebook's is not a file.


async def list_tools(client: mcp.Client) -> tuple[Tool, ...]:
    pages = [await client.list_tools()]
    while pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    listed = (tool for page in pages for tool in page.tools)
    return tuple(Tool(tool.name, tool.description or "", tool.input_schema) for tool in listed)


def read_arguments(arguments: str) -> dict[str, Any]:
    given = json_object(arguments or "{}")
    if given is None:
        raise ToolError("the arguments are not a JSON object")
    return given


def read_result(result: mcp.types.CallToolResult) -> str:
    text = "\n".join(map(_as_text, result.content))
    if result.is_error:
        raise ToolError(text.removeprefix("Error: "))  # The session says so once.
    if text or result.structured_content is None:
        return text
    return json.dumps(result.structured_content, ensure_ascii=False)


def _as_text(block: Any) -> str:
    return getattr(getattr(block, "resource", block), "text", f"[{block.type}]")


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
