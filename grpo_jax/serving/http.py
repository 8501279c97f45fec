"""Requests and replies as plain data, and a response that stops its work if the client leaves."""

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

# MERGED: Requests and replies as plain data, and a response that stops its work if the client leaves.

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


# MERGED: Reads a request's body, and refuses one that is too large or too deep.

MAX_DEPTH = 64


async def read_body(request: Request, most_bytes: int) -> bytes:
    too_large = Refused(413, "body_too_large", f"The body is larger than {most_bytes} bytes.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most_bytes:
                raise too_large
    except ClientDisconnect:
        raise Refused(400, "body_cut_short", "The body was cut short.") from None
    return bytes(body)


def read_object(body: bytes) -> dict[str, Any] | None:
    """None for anything but a JSON object."""
    too_deep = Refused(400, "body_too_deep", f"The body is nested more than {MAX_DEPTH} deep.")
    try:
        data = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        return None
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return data if isinstance(data, dict) else None
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise too_deep


# MERGED: The access token, and the login by which a browser gives a tenant's key.

TOKEN_HEADER = "x-access-token"


def admitted(headers: Headers, token: str) -> Headers:
    """The headers without the token, which is ours and not the provider's. Raises `Refused`."""
    if not token:
        return headers
    forms = {TOKEN_HEADER: token, "authorization": f"Bearer {token}"}
    others = [
        (name, value)
        for name, value in headers
        if name not in forms or not hmac.compare_digest(value.encode(), forms[name].encode())
    ]
    if len(others) == len(headers):
        raise Refused(401, "access_token", f"Send the proxy's access token as {TOKEN_HEADER}.")
    return others


def logged_in(headers: Headers, access_token: str) -> Headers:
    """Admits a request for the status, which may come with a browser's login. Raises `Refused`.

    The name is the access token, if there is one, and the password is the key. The browser's
    cookies and other headers are left out, since the agent did not send them.
    """
    scheme, _, login = dict(headers).get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return admitted(headers, access_token)
    try:
        token, _, key = base64.b64decode(login).decode().partition(":")
    except ValueError:
        raise Refused(401, "login", "The login cannot be read.") from None
    named = [(TOKEN_HEADER, token)] if access_token else []
    return admitted([*named, ("authorization", f"Bearer {key}")], access_token)
