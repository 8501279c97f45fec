"""Serves local models on a loopback port, each under a key of its own that expires.

A process has one such server. It has a thread of its own, so it outlives any event loop, and it
passes each request to the loop that opened the key's block.
"""

import asyncio
import contextlib
import contextvars
import functools
import resource
import secrets
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import uvicorn
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from grpo_jax.serving import http
from grpo_jax.serving.app import bind
from grpo_jax.serving.http import Incoming, ProxyError, Relay, Reply
from grpo_jax.serving.local import Local

HOST = "127.0.0.1"

_MAX_BODY_BYTES = 32 * 2**20
_OPEN_FILES = 2**16


@dataclass(frozen=True)
class Endpoint:
    """Holds what an OpenAI client needs to reach a model."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


class _Route:
    """Answers one key's requests, on the event loop and in the context in which it was made."""

    def __init__(self, model: Local) -> None:
        self._model, self._is_open = model, True
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._under_way: set[asyncio.Task[Reply]] = set()

    async def answer(self, request: Incoming) -> Reply:
        """Returns the reply. It is called on the server's loop."""
        submit = asyncio.run_coroutine_threadsafe
        future = self._context.copy().run(submit, self._answer(request), self._loop)
        return await asyncio.wrap_future(future)

    async def close(self) -> None:
        """Refuses the requests that are under way, and any that are about to arrive."""
        self._is_open = False
        for task in self._under_way:
            task.cancel()
        await asyncio.gather(*self._under_way, return_exceptions=True)

    async def _answer(self, request: Incoming) -> Reply:
        if self._is_open:
            self._under_way.add(task := asyncio.create_task(self._model.answer(request)))
            task.add_done_callback(self._under_way.discard)
            with contextlib.suppress(asyncio.CancelledError):  # Or else the client has left.
                return await task
        return _unknown_key().reply_to(request)


_routes: dict[str, _Route] = {}  # By key.
_starting = threading.Lock()


@contextlib.asynccontextmanager
async def serve(model: Local) -> AsyncIterator[Endpoint]:
    """Gives an endpoint for the model, whose key expires when the block ends.

    The model runs on the caller's event loop, so a client that blocks needs another thread.
    """
    with _starting:
        url = _start()
    key = f"sk-{secrets.token_hex(16)}"
    route = _routes[key] = _Route(model)
    try:
        yield Endpoint(url, key, model.name)
    finally:
        del _routes[key]
        await route.close()


@functools.cache
def _start() -> str:
    """Starts the server, and returns its URL."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # Both ends of each connection count here.
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    listener = bind(HOST, 0)
    listener.listen(2048)
    config = uvicorn.Config(
        _app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        # Frameworks keep one pool of connections, which would pass them between event loops.
        headers=[("connection", "close")],
    )
    serving = uvicorn.Server(config).serve([listener])
    threading.Thread(target=asyncio.run, args=(serving,), name="endpoint", daemon=True).start()
    return f"http://{HOST}:{listener.getsockname()[1]}/v1"


async def _app(scope: Scope, receive: Receive, send: Send) -> None:
    request = Request(scope, receive)
    path, headers = scope["path"].removeprefix("/v1"), request.headers
    key = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
    try:
        body = await http.read_body(request, _MAX_BODY_BYTES)
        if (route := _routes.get(key.strip())) is None:
            raise _unknown_key()
        incoming = Incoming(request.method, path, request.url.query, headers.items(), body)
        replying = _replying(route, incoming)
    except ProxyError as refused:
        reply = http.json_reply(refused.body_for(path, headers.items()), refused.status)
        await Relay(contextlib.nullcontext(reply))(scope, _never, send)
    else:
        await Relay(replying)(scope, receive, send)


@contextlib.asynccontextmanager
async def _replying(route: _Route, request: Incoming) -> AsyncIterator[Reply]:
    yield await route.answer(request)


async def _never() -> dict[str, str]:
    return await asyncio.Future()


def _unknown_key() -> ProxyError:
    cause = "This key is unknown, or its episode has ended. Send each episode's endpoint.api_key."
    return ProxyError(401, "invalid_api_key", cause)
