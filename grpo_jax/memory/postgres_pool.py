"""Lends connections to a PostgreSQL server that may be down, slow or hung, and bounds each wait.

A server that hangs cannot enforce its own time limits, so a watchdog thread shuts the socket of
any connection that is late. After such a failure every call fails at once, while another thread
tries to reach the server again.
"""

import contextlib
import logging
import os
import re
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
import psycopg_pool
from psycopg import errors

from grpo_jax.text import MASK
from grpo_jax.types import InputError, StoreUnavailable

Connection = psycopg.Connection[Any]

WAIT_SECONDS = 2.0  # For a connection, and for each round trip.
_MAX_CONNECTIONS = 8
_RETRY_SECONDS = 0.2
_WATCH_SECONDS = 0.1
_MISSES = 2  # Connections that time out before a long statement is given up.
_DEFAULTS = {"application_name": "grpo-jax", "connect_timeout": 2}  # The URL may change these.
_MISTAKES = (psycopg.IntegrityError, psycopg.DataError, errors.SyntaxError)  # Of the caller.
# libpq gives no code for a failure to connect. Waiting mends none of these.
_REFUSALS = re.compile(
    "authentication failed|no password supplied|does not exist|pg_hba|permission denied|invalid"
)

_log = logging.getLogger(__name__)


def read_url(url: str) -> dict[str, Any]:
    """Returns libpq's settings for a URL. An error quotes none of it, since it has a password."""
    try:
        settings: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        settings = {"host": "@"}
    # A bare @ or / in a password would move the rest of it into a part that errors show.
    is_split = any("@" in settings.get(part, "") for part in ("host", "port", "dbname"))
    if is_split or not re.fullmatch(r"[\d,]*", settings.get("port", "")):
        raise InputError(
            "The store's URL is not of the form user:password@host:port/database?option=value."
            " In a password, write @ as %40, / as %2F, % as %25 and a space as %20."
        )
    return settings


class Pool:
    """Lends connections, and turns their failures into `StoreUnavailable`. Threads may share it.

    Args:
      settings: from `read_url`.
      configure: prepares each new connection.

    Attributes:
      interrupted_at: when a connection was last found dropped or had failed, or 0.
    """

    def __init__(self, settings: dict[str, Any], configure: Callable[[Connection], None]) -> None:
        where = ":".join(filter(None, [settings.get("host"), settings.get("port")]))
        self.name = f"postgresql://{where}/{settings.get('dbname', '')}"
        self._options: dict[str, Any] = _DEFAULTS | settings
        self._options |= {"client_encoding": "utf8", "autocommit": True}
        self._options |= {"cursor_factory": psycopg.RawCursor, "prepare_threshold": 1}
        self._configure, self._lock = configure, threading.Lock()
        self._deadlines: dict[Connection, float] = {}
        self._closed, self._failure, self.interrupted_at = threading.Event(), "", 0.0
        watched = (self._deadlines, self._lock, self._closed)
        threading.Thread(target=_watch, args=watched, name="store watchdog", daemon=True).start()
        weakref.finalize(self, self._closed.set)
        try:
            self._connect().close()  # The pool would hide why it cannot connect.
        except psycopg.Error as error:
            self._closed.set()
            kind = InputError if _REFUSALS.search(str(error)) else StoreUnavailable
            raise kind(f"Cannot connect to {self.name}: {self._describe(error)}.") from None
        self._pool: psycopg_pool.ConnectionPool[Any] | None = self._new_pool()

    @contextlib.contextmanager
    def borrowed(self, seconds: float) -> Iterator[Connection]:
        """Lends one of the pool's connections, after waiting at most `seconds` for it."""
        pool, deadline = self._usable(), time.monotonic() + seconds
        try:
            while _was_dropped(connection := pool.getconn(deadline - time.monotonic())):
                self.interrupted_at = time.time()
                connection.close()
                pool.putconn(connection)
        except psycopg.Error as error:
            raise self._fail(pool, self._describe(error)) from None
        try:
            yield connection
        finally:
            pool.putconn(connection)

    @contextlib.contextmanager
    def own(self) -> Iterator[Connection]:
        """Opens a connection for the block alone. Its locks and settings end with it."""
        pool = self._usable()
        try:
            connection = self._connect()
        except psycopg.Error as error:
            raise self._fail(pool, self._describe(error)) from None
        with contextlib.closing(connection):
            yield connection

    @contextlib.contextmanager
    def attended(self, connection: Connection) -> Iterator[None]:
        """Ends a connection's long statement if the server stops answering new connections."""

        def attend() -> None:
            misses = 0
            while not ended.wait(WAIT_SECONDS):
                try:
                    self._connect().close()
                    misses = 0
                except psycopg.Error as error:
                    misses += isinstance(error, errors.ConnectionTimeout)
                with self._lock:
                    if misses >= _MISSES and connection in self._deadlines:
                        self._deadlines[connection] = 0

        ended = threading.Event()
        threading.Thread(target=attend, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @contextlib.contextmanager
    def bounded(self, connection: Connection, seconds: float) -> Iterator[None]:
        """Raises `StoreUnavailable` if the block's use of a connection fails or takes too long."""
        pool, deadline = self._pool, time.monotonic() + seconds
        try:
            with self._watched(connection, deadline):
                yield
        except _MISTAKES:
            raise
        except errors.ProgramLimitExceeded as error:
            raise InputError(f"A name is too long to store: {self._describe(error)}.") from None
        except psycopg.Error as error:
            why = "it did not answer in time" if time.monotonic() > deadline else None
            why = why or self._describe(error)
            # After a failover, the old server may live on as a standby.
            if connection.closed or isinstance(error, errors.ReadOnlySqlTransaction):
                raise self._fail(pool, why) from None
            raise self._unavailable(why) from None

    def close(self) -> None:
        """Closes the connections, and ends the threads."""
        with self._lock:
            self._closed.set()
            pool, self._pool, self._failure = self._pool, None, "it has been closed"
        if pool:
            pool.close(_WATCH_SECONDS)

    def _usable(self) -> psycopg_pool.ConnectionPool[Any]:
        if (pool := self._pool) is None:
            raise self._unavailable(self._failure)
        return pool

    def _new_pool(self) -> psycopg_pool.ConnectionPool[Any]:
        return psycopg_pool.ConnectionPool(
            kwargs=self._options,
            configure=self._prepare,
            min_size=1,
            max_size=_MAX_CONNECTIONS,
            num_workers=1,
            reconnect_timeout=_RETRY_SECONDS,  # `_recover` goes on trying, with no back-off.
            open=True,
        )

    def _connect(self) -> Connection:
        connection = psycopg.connect(**self._options)
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: Connection) -> None:
        with self._watched(connection, time.monotonic() + WAIT_SECONDS):
            self._configure(connection)

    @contextlib.contextmanager
    def _watched(self, connection: Connection, deadline: float) -> Iterator[None]:
        self._deadlines[connection] = deadline
        try:
            yield
        finally:
            with self._lock:
                del self._deadlines[connection]

    def _fail(self, pool: psycopg_pool.ConnectionPool[Any] | None, why: str) -> StoreUnavailable:
        """Gives up a pool, unless that has been done, and returns the error to raise."""
        with self._lock:
            if is_news := pool is not None and pool is self._pool:
                self._failure, self._pool, self.interrupted_at = why, None, time.time()
        if is_news:
            _log.warning("%s", self._unavailable(why))
            threading.Thread(target=self._recover, args=(pool,), daemon=True).start()
        return self._unavailable(why)

    def _recover(self, failed: psycopg_pool.ConnectionPool[Any]) -> None:
        failed.close(0)  # Those who wait for one of its connections fail now.
        while not self._closed.is_set():
            try:
                self._connect().close()
            except (psycopg.Error, InputError) as error:
                self._failure = self._describe(error)
                self._closed.wait(_RETRY_SECONDS)
                continue
            with self._lock:
                if not self._closed.is_set():
                    self._pool = self._new_pool()
            _log.info("%s is available again.", self.name)
            return

    def _unavailable(self, why: str) -> StoreUnavailable:
        return StoreUnavailable(f"{self.name} is unavailable: {why}.")

    def _describe(self, error: Exception) -> str:
        """Returns an error's first line. Later ones may quote a row."""
        text = str(error)
        for secret in filter(None, map(self._options.get, ("password", "sslpassword"))):
            text = text.replace(secret, MASK)
        return text.partition("\n")[0].rstrip(".")


def _was_dropped(connection: Connection) -> bool:
    """Returns whether the server has ended an idle connection. This costs no round trip."""
    events = select.poll()
    events.register(connection.fileno(), select.POLLIN)
    return bool(events.poll(0))


def _watch(
    deadlines: dict[Connection, float], lock: threading.Lock, closed: threading.Event
) -> None:
    """Shuts the socket of each connection that is late, which makes its statement fail."""
    while deadlines or not closed.is_set():
        time.sleep(_WATCH_SECONDS)
        with lock:
            for connection, deadline in deadlines.copy().items():
                if time.monotonic() > deadline:
                    with (
                        contextlib.suppress(OSError, psycopg.Error),
                        socket.socket(fileno=os.dup(connection.fileno())) as late,
                    ):
                        late.shutdown(socket.SHUT_RDWR)
