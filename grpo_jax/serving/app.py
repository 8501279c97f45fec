"""Builds the proxy's routes, and runs them under uvicorn with logs as JSON Lines."""

import asyncio
import contextlib
import ctypes
import gc
import ipaddress
import json
import logging
import os
import platform
import re
import signal
import socket
import sys
import threading
import time
import urllib.parse
from collections.abc import AsyncIterator
from typing import Any

import jax
import prometheus_client
import psutil
import threadpoolctl
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from grpo_jax.memory.embedders import Embedder
from grpo_jax.serving import http
from grpo_jax.serving.chat_wire import ChatWire, Wire
from grpo_jax.serving.http import Headers, Incoming, ProxyError, Relay, Upstream
from grpo_jax.serving.messages_wire import MessagesWire
from grpo_jax.serving.proxy import Proxy
from grpo_jax.serving.ratings import BackgroundJudge, take_feedback
from grpo_jax.serving.responses_wire import ResponsesWire
from grpo_jax.serving.service import Service
from grpo_jax.serving.status import PAGE_HEADERS, render
from grpo_jax.serving.tenants import Tenants
from grpo_jax.text import masked
from grpo_jax.types import os_errors_as

_WIRES: dict[str, Wire] = {"/chat/completions": ChatWire(), "/responses": ResponsesWire()}
_MAX_BODY_BYTES = 32 * 2**20

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"]
_FEEDBACK = re.compile(r"(/openai)?(/v1)?(/deployments/[^/]+)?/feedback")  # As Azure's SDK has it.
_GRACE_SECONDS = 20
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep a connection, so none is closed under one.
_SWITCH_SECONDS = 0.0005  # At Python's 5 ms, each step of a request would wait behind training.
_M_ARENA_MAX = -8  # From malloc.h.
_YOUNG_OBJECTS = 4000  # A search of so many for cycles takes about 5 ms.
_FULL_COLLECTION_SECONDS, _FULL_COLLECTION_GROWTH = 900, 1.25

_log = logging.getLogger(__name__)


def wire_of(request: Incoming) -> Wire | None:
    """Returns the API of a request for a completion, whatever deployment its path names."""
    if request.method != "POST":
        return None
    if request.path == "/messages":  # Not OpenAI's /threads/ID/messages.
        return MessagesWire()
    return next((wire for route, wire in _WIRES.items() if request.path.endswith(route)), None)


def build_app(
    service: Service,
    upstream: Upstream,
    tenants: Tenants,
    *,
    judge: BackgroundJudge | None = None,
    access_token: str = "",
    max_body_bytes: int = _MAX_BODY_BYTES,
) -> FastAPI:
    """Returns the app. When it shuts down, it closes the service and the upstream."""

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        works = [service.run_background_tasks(), *([judge.work(service)] if judge else [])]
        tasks = [asyncio.create_task(work) for work in works]
        yield
        for task in tasks:
            task.cancel()
        await upstream.close()
        await service.close()

    service.keys.are_checked = upstream.checks_keys
    app, proxy = FastAPI(lifespan=lifespan, openapi_url=None), Proxy(service, upstream)

    def admitted(request: Request) -> Headers:
        return http.admitted(request.headers.items(), access_token)

    @app.exception_handler(ProxyError)
    async def refuse(request: Request, refused: ProxyError) -> Response:
        asks = refused.status == 401 and request.url.path == "/status"
        login = {"www-authenticate": 'Basic realm="The password is your API key"'} if asks else {}
        body = refused.body_for(request.url.path, request.headers.items())
        return JSONResponse(body, refused.status, login | {"x-reuse-reason": "refused"})

    async def v1(request: Request) -> Response:
        headers, scope = admitted(request), request.scope
        path, query = (scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
        climbs = ".." in scope["path"].replace("\\", "/").split("/")
        if climbs or not path.startswith(("/v1/", "/openai/")):
            raise ProxyError(
                404, "unknown_route", "Only paths within /v1 and /openai are passed on."
            )
        body = await http.read_body(request, max_body_bytes)
        incoming = Incoming(request.method, path.removeprefix("/v1"), query, headers, body)
        tenant, wire = tenants.of(headers, query), wire_of(incoming)
        if not wire and not (request.method == "POST" and _FEEDBACK.fullmatch(incoming.path)):
            return Relay(proxy.other_route(tenant, incoming))
        tenants.rules.warn_of(tenant.unknown_headers)
        fields = http.read_object(body)
        if not wire:
            rated = await take_feedback(service, tenant, fields)
            return JSONResponse(rated, headers={"x-reuse-reason": "other_route"})
        if fields and incoming.deployment and not fields.get("model"):  # The path names it.
            fields["model"] = urllib.parse.unquote(incoming.deployment.rpartition("/")[2])
        return Relay(proxy.complete(wire, tenant, incoming, fields or {}))

    for prefix in ("/v1", "/openai"):  # As plain routes, which skip FastAPI's work on arguments.
        app.add_route(f"{prefix}/{{_:path}}", v1, _METHODS)

    @app.get("/healthz")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/readyz")
    async def readiness() -> Response:
        try:
            await service.ledger_workers.run(service.check_databases)
        except Exception:
            return JSONResponse({"status": "The database is down or slow."}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        admitted(request)
        service.update_gauges()
        return Response(service.metrics.text(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def callers_status(request: Request) -> dict[str, Any]:
        headers = http.logged_in(request.headers.items(), access_token)
        tenant = tenants.of(headers, request.url.query)
        # Without a key or the access token, anyone who reaches the port is this tenant.
        is_public = tenant.is_anonymous and not access_token
        if is_public and "authorization" not in request.headers:
            raise ProxyError(401, "login", "Send your API key, as you do with a completion.")
        reuse, workers = service.reuse, service.ledger_workers
        try:
            is_accepted = await workers.run(service.keys.admit, tenant.credential) == "accepted"
            figures = await service.figures.of(tenant.name, is_accepted and not is_public, workers)
        except ProxyError:
            raise
        except Exception:
            raise http.memory_failed() from None
        budgets = {"error_budget": reuse.error_budget, "waste_budget": reuse.waste_budget}
        return {"tenant": tenant.name, "rollout": reuse.rollout} | budgets | figures

    @app.get("/status")
    async def status_page(request: Request) -> Response:
        if "authorization" not in request.headers:
            raise ProxyError(401, "login", "Log in, with your API key as the password.")
        page = render(await callers_status(request))
        return HTMLResponse(page, headers=PAGE_HEADERS)

    @app.get("/status.json")
    async def status_data(request: Request) -> Response:
        return JSONResponse(await callers_status(request), headers=PAGE_HEADERS)

    return app


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": round(record.created, 3), "level": record.levelname.lower()}
        line |= {"event": masked(record.getMessage()), **getattr(record, "facts", {})}
        if record.exc_info:
            line["traceback"] = masked(self.formatException(record.exc_info))
        return json.dumps(line)


def prepare_process(has_model: bool) -> None:
    """Tunes the process for small computations in many threads. Call it before JAX is used.

    XLA and the tokenizer keep their threads only if the process `has_model` of its own to sample
    from. One query is so little work that sharing it out costs more CPU time than it saves.
    """
    if not has_model:
        os.environ.setdefault("PJRT_NPROC", "1")
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        if platform.libc_ver()[0] == "glibc":  # It would keep each thread's freed memory apart.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    sys.setswitchinterval(_SWITCH_SECONDS)
    threadpoolctl.threadpool_limits(1, "blas")  # Its idle threads spin.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def warm_up(embedder: Embedder) -> None:
    """Has the encoder's shapes compiled now, and not in a request."""
    for length in (1, 12, 20, 24, 48, 96, 160, 240):
        embedder.embed(["word " * length])


def log_as_json() -> None:
    """Makes the process write its log as JSON Lines."""
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonLines())


def bind(host: str, port: int) -> socket.socket:
    """Returns a bound socket. Call it early, so that a taken port is reported at once."""
    with os_errors_as(f"Cannot listen on {host}, port {port}"):
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def run(app: FastAPI, listener: socket.socket, has_token: bool) -> None:
    """Serves until SIGTERM or Ctrl-C, and returns once the requests under way have ended."""
    log_as_json()
    host, port = listener.getsockname()[:2]
    if not has_token and not ipaddress.ip_address(host).is_loopback:
        _log.warning("Anyone who reaches this port may use it. Set GRPO_JAX_ACCESS_TOKEN.")
    listener.listen(2048)
    _log.info("listening", extra={"facts": {"host": host, "port": port}})
    _collect_rarely()
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # A query string may hold a key.
            ws="none",
            proxy_headers=False,  # Nothing reads the client's address.
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )
    for number in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises it again after a clean stop.
        signal.signal(number, server.handle_exit)
    server.run([listener])
    _log.info("stopped")


def _collect_rarely() -> None:
    """Puts off full garbage collections, since each stops all requests for up to 0.5 s.

    Python would start one in each training, which makes many objects and then frees them. Here one
    runs only when the process has really grown, so a proxy with flat memory has none.
    """

    def collect() -> None:
        process = psutil.Process()
        collected_at = process.memory_info().rss
        while True:
            time.sleep(_FULL_COLLECTION_SECONDS)
            if (size := process.memory_info().rss) > _FULL_COLLECTION_GROWTH * collected_at:
                gc.collect()
                collected_at = size

    gc.freeze()  # What was imported need never be looked at.
    gc.set_threshold(_YOUNG_OBJECTS, 2**30, 2**30)  # What survives one search waits for a full one.
    threading.Thread(target=collect, daemon=True).start()
