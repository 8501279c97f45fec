"""Requests and replies as plain data, and a response that stops its work if the client leaves."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Headers = Sequence[tuple[str, str]]  # Names are in lower case.


@dataclass(frozen=True)
class Incoming:
    method: str
    path: str  # Still escaped, and without the proxy's /v1.
    query: str
    headers: Headers
    body: bytes

    @property
    def deployment(self) -> str:
        """What stands before a completion's route, such as Azure's /deployments/NAME."""
        return re.sub(r"^(/openai\b)?(/v1\b)?|/(chat/completions|responses)$", "", self.path)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Headers
    body: bytes | AsyncIterator[bytes]

    def with_headers(self, headers: Mapping[str, str]) -> "Reply":
        others = [(name, value) for name, value in self.headers if name not in headers]
        return replace(self, headers=[*others, *headers.items()])


class Upstream(Protocol):
    checks_keys: ClassVar[bool]

    def open(self, request: Incoming) -> AbstractAsyncContextManager[Reply]:
        """Leaving the block ends the call. A failure to get a reply is itself a `Reply`."""

    async def close(self) -> None: ...


class Refused(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}

    @property
    def reply(self) -> Reply:
        return json_reply(self.body, self.status)


class BrokenStream(Exception):
    """The upstream's connection broke inside a reply."""


def json_reply(data: Any, status: int = 200) -> Reply:
    return Reply(status, [("content-type", "application/json")], json.dumps(data).encode())


class Relay(Response):
    def __init__(self, replying: AbstractAsyncContextManager[Reply]) -> None:
        super().__init__()
        self._replying, self._is_sent = replying, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._send(send))
        gone = asyncio.ensure_future(receive())  # The body has been read, so only this can come.
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
            if work.done() or self._is_sent:
                await work
        except BrokenStream:
            pass  # The server drops an unfinished response, so the client sees the break too.
        finally:
            gone.cancel()
            work.cancel()

    async def _send(self, send: Send) -> None:
        async with self._replying as reply:
            body, headers = reply.body, list(reply.headers)
            if isinstance(body, bytes):
                headers.append(("content-length", str(len(body))))
            raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
            await send({"type": "http.response.start", "status": reply.status, "headers": raw})
            if not isinstance(body, bytes):
                async for chunk in body:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._is_sent = True
            await send(
                {"type": "http.response.body", "body": body if isinstance(body, bytes) else b""}
            )
