"""Holds requests and replies as plain data, reads and admits requests, and sends replies."""

import asyncio
import base64
import hmac
import json
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Headers = Sequence[tuple[str, str]]  # Names are in lower case.

_MAX_DEPTH = 64
_TOKEN_HEADER = "x-access-token"
_ANTHROPIC_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ANTHROPIC_ERRORS |= {413: "request_too_large"}


@dataclass(frozen=True)
class Incoming:
    """Holds an HTTP request."""

    method: str
    path: str  # Still escaped, and without the proxy's /v1.
    query: str
    headers: Headers
    body: bytes

    @property
    def deployment(self) -> str:
        """Returns what stands before a completion's route, such as Azure's /deployments/NAME."""
        around = r"^/messages$|^(/openai\b)?(/v1\b)?|/(chat/completions|responses)$"
        return re.sub(around, "", self.path)


@dataclass(frozen=True)
class Reply:
    """Holds an HTTP reply, whose body may still be coming."""

    status: int
    headers: Headers
    body: bytes | AsyncIterator[bytes]

    @property
    def is_stream(self) -> bool:
        """Returns whether the body is server-sent events."""
        return "text/event-stream" in dict(self.headers).get("content-type", "")

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields the body as it comes. Raises `BrokenStream`."""
        if isinstance(self.body, bytes):
            yield self.body
        else:
            async for chunk in self.body:
                yield chunk

    def with_headers(self, headers: Mapping[str, str]) -> "Reply":
        """Returns the reply with these headers added or replaced."""
        others = [(name, value) for name, value in self.headers if name not in headers]
        return replace(self, headers=[*others, *headers.items()])


class Upstream(Protocol):
    """Answers the requests that memory does not: a provider, or a model of our own."""

    checks_keys: ClassVar[bool]

    def open(self, request: Incoming) -> AbstractAsyncContextManager[Reply]:
        """Sends a request, until the block is left. A failure to get a reply is a `Reply` too."""

    async def close(self) -> None:
        """Closes its connections."""


class ProxyError(Exception):
    """An error that the proxy itself answers with."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body_for(self, path: str, headers: Headers) -> dict[str, Any]:
        """Returns the error in Anthropic's form if the request is of that API, or in OpenAI's."""
        error, is_ours = {"message": str(self), "code": self.code}, self.status >= 500
        if path.removeprefix("/v1") == "/messages" or "anthropic-version" in dict(headers):
            kind = "api_error" if is_ours else "invalid_request_error"
            kind = _ANTHROPIC_ERRORS.get(self.status, kind)
            return {"type": "error", "error": error | {"type": kind}}
        kind = "server_error" if is_ours else "invalid_request_error"
        return {"error": error | {"type": kind, "param": None}}

    def reply_to(self, request: Incoming) -> Reply:
        """Returns the error as a reply."""
        return json_reply(self.body_for(request.path, request.headers), self.status)


class BrokenStream(Exception):
    """The upstream's connection broke inside a reply."""


def memory_failed(message: str = "The memory cannot be read just now.") -> ProxyError:
    """Returns the error for a route that cannot do without the memory."""
    return ProxyError(503, "memory_failed", message)


def json_reply(data: Any, status: int = 200) -> Reply:
    """Returns a reply with this data as its body."""
    return Reply(status, [("content-type", "application/json")], json.dumps(data).encode())


class Relay(Response):
    """A response that stops its work if the client leaves."""

    def __init__(self, replying: AbstractAsyncContextManager[Reply]) -> None:
        super().__init__()
        self._replying, self._is_sent = replying, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the reply, or cancels the work if the client leaves first."""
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


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Returns a request's body. Raises `ProxyError` if it is too large or cut short."""
    too_large = ProxyError(413, "body_too_large", f"The body is larger than {max_bytes} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise ProxyError(400, "body_cut_short", "The body was cut short.") from None
    return bytes(body)


def read_object(body: bytes) -> dict[str, Any] | None:
    """Returns the JSON object in a body, or None. Raises `ProxyError` if it is nested too deep."""
    too_deep = ProxyError(400, "body_too_deep", f"The body is nested more than {_MAX_DEPTH} deep.")
    try:
        data = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        return None
    level = [data]
    for _ in range(_MAX_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return data if isinstance(data, dict) else None
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise too_deep


def admitted(headers: Headers, token: str) -> Headers:
    """Returns the headers without the access token, which is ours alone. Raises `ProxyError`."""
    if not token:
        return headers
    forms = {_TOKEN_HEADER: token, "x-api-key": token, "authorization": f"Bearer {token}"}
    others = [
        (name, value)
        for name, value in headers
        if name not in forms or not hmac.compare_digest(value.encode(), forms[name].encode())
    ]
    if len(others) == len(headers):
        raise ProxyError(401, "access_token", f"Send the proxy's access token as {_TOKEN_HEADER}.")
    return others


def logged_in(headers: Headers, access_token: str) -> Headers:
    """Admits a request for the status, which may come with a browser's login. Raises `ProxyError`.

    The name is the access token, if there is one, and the password is the key. The browser's
    cookies and other headers are left out, since the agent did not send them.
    """
    scheme, _, login = dict(headers).get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return admitted(headers, access_token)
    try:
        token, _, key = base64.b64decode(login).decode().partition(":")
    except ValueError:
        raise ProxyError(401, "login", "The login cannot be read.") from None
    named = [(_TOKEN_HEADER, token)] if access_token else []
    return admitted([*named, ("authorization", f"Bearer {key}")], access_token)
