"""Serves tools for any agent over MCP: search, pages, documents, SQL, maths and Python.

The docstring of each tool's function is what the model is told.
"""

import logging
import socket

import mcp
import uvicorn

from grpo_jax.tools.mcp_client import as_server
from grpo_jax.types import Environment, Task, os_errors_as

_LOOPBACK = "127.0.0.1"  # There is no login, so no other address is offered.
_GRACE_SECONDS = 5

_log = logging.getLogger(__name__)


async def serve(environment: Environment, port: int | None = None) -> None:
    """Serves the tools on standard input and output until the input ends, or else at `port`.

    All clients share one session. HTTP has no login, so every user of the machine can call it.
    """
    async with environment.open(Task("toolbox", "")) as session:
        server = as_server(session, "grpo-jax toolbox")
        if port is None:
            async with mcp.stdio_server() as (reading, writing):
                await server.run(reading, writing, server.create_initialization_options())
            return
        # For a loopback host the SDK checks Host and Origin, so that no web page can call a tool.
        app = server.streamable_http_app(host=_LOOPBACK)
        settings = uvicorn.Config(
            app, log_config=None, ws="none", timeout_graceful_shutdown=_GRACE_SECONDS
        )
        with os_errors_as(f"Cannot listen on port {port}"):
            listener = socket.create_server((_LOOPBACK, port))
        with listener:
            _log.info("Serving at http://%s:%d/mcp", *listener.getsockname())
            await uvicorn.Server(settings).serve([listener])
