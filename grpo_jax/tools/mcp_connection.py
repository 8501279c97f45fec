"""Keeps a session with an MCP server, and starts another when that one is lost.

Everything here runs on one event loop.
"""

import asyncio
import contextlib
import contextvars
import json
import logging
import shlex
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from grpo_jax.text import mask_urls_in_log, masked
from grpo_jax.tools.calls import ToolError
from grpo_jax.tools.mcp_address import HOW_TO_SEND_CREDENTIALS, Address
from grpo_jax.types import Tool

_START_SECONDS = 120.0
_CALL_SECONDS = 1e6  # The caller sets the real limit.
_MAX_EVENT_BYTES = 64_000_000
_UNAUTHORISED = (401, 403)

# The SDK's errors leave out the HTTP status, so each task notes those of its own requests.
_statuses: contextvars.ContextVar[list[int]] = contextvars.ContextVar("statuses")
_log = logging.getLogger(__name__)


async def list_tools(client: mcp.Client) -> tuple[Tool, ...]:
    """Returns the tools on all pages of the server's list."""
    pages = [await client.list_tools()]
    while pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    listed = (tool for page in pages for tool in page.tools)
    return tuple(Tool(tool.name, tool.description or "", tool.input_schema) for tool in listed)


class Connection:
    """Sends every call over one session, which is replaced only if it is dead, stuck or expired."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._sessions: list[_Session] = []  # The last is the current one.
        self._was_refused = False

    async def tools(self) -> tuple[Tool, ...]:
        """Returns the server's tools, or raises `ToolError` if it cannot be reached."""
        return (await self._session()).tools

    async def call(
        self, name: str, arguments: dict[str, Any], may_repeat: bool = True
    ) -> tuple[mcp.types.CallToolResult, str]:
        """Returns a call's result, and how it misses the tool's output schema, if it does.

        A call is repeated only if the server refused its session, since then the tool has not run.
        """
        session = await self._session()
        _statuses.set(statuses := list[int]())
        with session.in_use() as client:
            try:
                result = await client.call_tool(name, arguments, _CALL_SECONDS)
            except Exception as error:
                status = statuses[-1] if statuses else 0
                # The specification says 404 for an unknown session, but many servers say 400.
                has_expired = isinstance(error, SessionNotFoundError) or (
                    status == 400 and not await _answers(client)
                )
                has_died = isinstance(error, ConnectionClosedError) and not self._address.is_url
                if has_expired or has_died:
                    session.give_up()
                if not (has_expired and may_repeat):
                    self._report_refusal(status)
                    raise ToolError(_cause(error, status)) from None
            else:
                self._was_refused = False
                return result, await _schema_miss(client, name, result)
        return await self.call(name, arguments, may_repeat=False)

    async def give_up_if_stuck(self, seconds: float) -> None:
        """Gives up the session if the server no longer even lists its tools in time."""
        for session in self._sessions[-1:]:
            if session.client and not session.is_lost:
                try:
                    await asyncio.wait_for(_answers(session.client), seconds)
                except TimeoutError:
                    session.give_up()

    async def close(self) -> None:
        """Ends every session, and the server's process if we started it."""
        for session in self._sessions:
            session.stop()
        await asyncio.gather(*(session.task for session in self._sessions), return_exceptions=True)

    async def _session(self) -> "_Session":
        if not self._sessions or self._sessions[-1].is_lost:
            ending = [session for session in self._sessions if not session.task.done()]
            # A process may hold a port or a lock, so it must end before the next one starts.
            self._sessions = [*ending, _Session(self._address, ending * (not self._address.is_url))]
        session = self._sessions[-1]
        await session.started.wait()
        if session.client is None:
            raise ToolError(session.failure)
        return session

    def _report_refusal(self, status: int) -> None:
        if status in _UNAUTHORISED and not self._was_refused:  # Once, not once an episode.
            self._was_refused = True
            where = masked(self._address.target)
            _log.warning("The MCP server %s answers %d. Has its token expired?", where, status)


class _Session:
    """A session is held open by a task of its own, so that no caller's timeout can end it."""

    def __init__(self, address: Address, after: list["_Session"]) -> None:
        self.client: mcp.Client | None = None
        self.tools: tuple[Tool, ...] = ()
        self.is_lost, self.failure = False, "the connection was closed"
        self.started, self._stopped = asyncio.Event(), asyncio.Event()
        self._address, self._calls = address, 0
        earlier = [session.task for session in after]
        self.task: asyncio.Task[None] = asyncio.create_task(self._hold(earlier))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[mcp.Client]:
        assert self.client is not None  # It has started.
        self._calls += 1
        try:
            yield self.client
        finally:
            self._calls -= 1
            if self.is_lost and not self._calls:
                self.stop()

    def give_up(self) -> None:
        """Takes no more calls. Over HTTP, those under way still get their own answers."""
        self.is_lost = True
        if not (self._calls and self._address.is_url):
            self.stop()

    def stop(self) -> None:
        self._stopped.set()
        if not self.started.is_set():
            self.task.cancel()

    async def _hold(self, earlier: list[asyncio.Task[None]]) -> None:
        _statuses.set(statuses := list[int]())
        try:
            await asyncio.gather(*earlier, return_exceptions=True)
            async with _client(self._address) as client:
                self.tools = await asyncio.wait_for(list_tools(client), _START_SECONDS)
                self.client = client
                self.started.set()
                await self._stopped.wait()
        except Exception as error:
            status = statuses[-1] if statuses else 0
            self.failure = _cause(error, status)
            if status in _UNAUTHORISED:
                advice = "Check its token and headers."
                self.failure += f". {advice if self._address.headers else HOW_TO_SEND_CREDENTIALS}"
        finally:
            self.is_lost = True
            self.started.set()


@contextlib.asynccontextmanager
async def _client(address: Address) -> AsyncIterator[mcp.Client]:
    async with contextlib.AsyncExitStack() as stack:
        if address.is_url:
            mask_urls_in_log("httpx2", streamable_http_client.__module__)
            http = httpx2.AsyncClient(
                headers=address.headers,
                timeout=httpx2.Timeout(30.0, read=None),
                event_hooks={"response": [_note_status]},
            )
            # The SDK follows no redirect to another origin, so the headers reach this one alone.
            transport = streamable_http_client(
                address.target,
                http_client=await stack.enter_async_context(http),
                max_sse_event_size=_MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            )
        else:
            command, *arguments = shlex.split(address.target)
            server = mcp.StdioServerParameters(
                command=command, args=arguments, env=address.environment
            )
            errors = sys.__stderr__ or sys.stderr  # A notebook's is not a file.
            transport = mcp.stdio_client(server, errors)
        yield await stack.enter_async_context(
            mcp.Client(transport, read_timeout_seconds=_START_SECONDS, validate_tool_results=False)
        )


async def _note_status(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        _statuses.get([]).append(response.status_code)


async def _answers(client: mcp.Client) -> bool:
    try:
        await client.list_tools(cache_mode="bypass")
    except Exception:
        return False
    return True


async def _schema_miss(client: mcp.Client, name: str, result: mcp.types.CallToolResult) -> str:
    try:
        if not result.is_error:
            await client.session.validate_tool_result(name, result)
    except Exception as error:
        return str(error).partition("\n")[0]  # The rest repeats the schema and the result.
    return ""


def _cause(error: BaseException, status: int) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    cause = masked(str(error)) or type(error).__name__
    if isinstance(error, mcp.MCPError) and error.error.data:
        cause += f" {json.dumps(error.error.data, ensure_ascii=False)}"
    return f"HTTP {status}: {cause}" if status >= 400 else cause
