"""Reads an MCP server's address, keeps a session with it, and starts another when that is lost.

An address is a command line, or a URL with its credentials:

    grpo-jax toolbox --folder=reports
    https://tools.example/mcp --token_env=TOOLS_TOKEN --header_env=X-Team:TOOLS_TEAM

It names environment variables and never holds their values, so a config can store it. Each
credential is written beside the one URL that receives it. There is no OAuth login.

A connection runs on one event loop, and recovers as follows:

  - If the server has forgotten the session, a new one starts and refused calls are sent again.
  - If a call fails or misses its output schema, the session stays and the call is not repeated.
  - If the server's process ends or is stuck, that call fails and the next one starts it again.
"""

import asyncio
import contextlib
import contextvars
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from grpo_jax.text import MASK, mask_urls_in_log, masked
from grpo_jax.tools.functions import ToolError
from grpo_jax.types import InputError, Tool

_HOW_TO_SEND_CREDENTIALS = (
    "Put its token in an environment variable, and name that after the URL, as in "
    '"URL --token_env=VARIABLE". For another header, write --header_env=HEADER:VARIABLE.'
)
_CREDENTIAL = re.compile(
    r"\s--(?:token_env[= ]|header_env[= ](?P<header>[\w-]+):)(?P<variable>\w+)(?![^\s;])", re.ASCII
)
_START_SECONDS = 120.0
_CALL_SECONDS = 1e6  # The caller sets the real limit.
_MAX_EVENT_BYTES = 64_000_000
_UNAUTHORISED = (401, 403)

# The SDK's errors leave out the HTTP status, so each task notes those of its own requests.
_statuses: contextvars.ContextVar[list[int]] = contextvars.ContextVar("statuses")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    """Holds a URL with its headers, or a command line with its environment."""

    target: str
    is_url: bool
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    def without_secrets(self, text: str, min_length: int = 4) -> str:
        """Returns `text` without the headers' values, which a server may quote back."""
        secrets = (value.split()[-1] for value in self.headers.values())  # After "Bearer".
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= min_length:
                text = text.replace(secret, MASK)
        return text


def read_address(address: str, others: Iterable[str] = ()) -> Address:
    """Returns the address with its credentials read from the environment.

    A command inherits our environment, without the variables that the addresses in `others` name.
    """
    address = address.strip()
    if not re.match(r"https?://", address, re.IGNORECASE):
        withheld = {found["variable"] for other in others for found in _CREDENTIAL.finditer(other)}
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        return Address(address, is_url=False, environment=inherited)
    url, *rest = _CREDENTIAL.sub("", address).split()
    if rest:  # It may be a secret, so it is not quoted.
        raise InputError(
            f"The MCP server {masked(url)} has unknown text after its URL. "
            + _HOW_TO_SEND_CREDENTIALS
        )
    headers = {}
    for found in _CREDENTIAL.finditer(address):
        value = _variable(found["variable"], url)
        if header := found["header"]:
            headers[header.lower()] = value
        else:
            headers["authorization"] = f"Bearer {value.removeprefix('Bearer ')}"
    return Address(url, is_url=True, headers=headers)


def _variable(name: str, url: str) -> str:
    value = os.environ.get(name, "").strip()
    if value and value.isascii() and value.isprintable():
        return value
    shown = f"{name} " if re.fullmatch(r"[A-Z_]+\d?", name) else ""  # Else it may be a token.
    fault = "holds characters that a header cannot" if value else "is not set"
    raise InputError(
        f"The environment variable {shown}for the MCP server {masked(url)} {fault}. "
        + _HOW_TO_SEND_CREDENTIALS
    )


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
    """Holds a session open in a task of its own, so that no caller's timeout can end it."""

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
                self.failure += f". {advice if self._address.headers else _HOW_TO_SEND_CREDENTIALS}"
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
