"""Runs the app under uvicorn, with logs as JSON Lines."""

import gc
import ipaddress
import json
import logging
import signal
import socket
import sys
import threading
import time

import jax
import threadpoolctl
import uvicorn
from fastapi import FastAPI

from grpo_jax.text import masked
from grpo_jax.types import InputError

_GRACE_SECONDS = 20
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep a connection, so none is closed under one.
_SWITCH_SECONDS = 0.0005  # At Python's 5 ms, each step of a request would wait behind training.
_FULL_COLLECTION_SECONDS = 900

_log = logging.getLogger(__name__)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": round(record.created, 3), "level": record.levelname.lower()}
        line |= {"event": masked(record.getMessage()), **getattr(record, "facts", {})}
        if record.exc_info:
            line["traceback"] = masked(self.formatException(record.exc_info))
        return json.dumps(line)


def prepare_process() -> None:
    """For many small computations in several threads. Call it before JAX is first used."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    threadpoolctl.threadpool_limits(1, "blas")  # Its idle threads spin.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def bind(host: str, port: int) -> socket.socket:
    """Before anything slow is loaded, so that a taken port is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener


def run(app: FastAPI, listener: socket.socket, has_token: bool) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have ended."""
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonLines())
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
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )
    for number in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises it again after a clean stop.
        signal.signal(number, server.handle_exit)
    server.run([listener])
    _log.info("stopped")


def _collect_rarely() -> None:
    """A full collection stops every request, for half a second once much has been learned.

    Python would start one whenever the heap has grown by a quarter, as it does in each training.
    """

    def collect() -> None:
        while True:
            time.sleep(_FULL_COLLECTION_SECONDS)
            gc.collect()

    gc.freeze()  # What was imported need never be looked at.
    gc.set_threshold(*gc.get_threshold()[:2], 2**30)
    threading.Thread(target=collect, daemon=True).start()
