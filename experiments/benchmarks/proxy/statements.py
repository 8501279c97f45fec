"""Counts what a proxy asks of PostgreSQL, by relaying its connections and reading their bytes."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

from grpo_jax.types import InputError

# The types of a client's messages. A simple query is a statement and a round trip. Otherwise each
# statement is an Execute, and a Sync follows one statement or a pipeline of them.
_COUNTED = {b"Q": ("statements", "round_trips"), b"E": ("statements",), b"S": ("round_trips",)}


class Connection:
    """Adds what passes over one connection to `counts`. The connection must not be encrypted."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts, self._unread = counts, bytearray(b"\0")  # The first message has no type.
        self._asked: int | None = None

    def sent(self, data: bytes) -> None:
        """Counts bytes from the client, and each message that they complete."""
        self._counts["bytes_sent"] += len(data)
        self._asked = self._asked or time.perf_counter_ns()
        unread = self._unread
        unread += data
        while len(unread) >= 5 and len(unread) > (length := int.from_bytes(unread[1:5])):
            self._counts.update(_COUNTED.get(bytes(unread[:1]), ()))
            del unread[: 1 + length]

    def received(self, data: bytes) -> None:
        """Counts bytes from the server, and the time that it took to begin its answer."""
        self._counts["bytes_received"] += len(data)
        if self._asked:
            self._counts["database_ns"] += time.perf_counter_ns() - self._asked
            self._asked = None


@contextlib.asynccontextmanager
async def relay(url: str, counts: Counter[str]) -> AsyncIterator[str]:
    """Gives another URL for the database at `url`. What passes through it is added to `counts`."""
    from psycopg.conninfo import conninfo_to_dict

    settings = conninfo_to_dict(url)
    host, port = str(settings.get("host", "")), int(settings.get("port", 5432) or 5432)
    if not host or "," in host:
        raise InputError("To count statements, the store's URL must name one host.")

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if host.startswith("/"):
            answers, server = await asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
        else:
            answers, server = await asyncio.open_connection(host, port)
        connection = Connection(counts)
        await asyncio.gather(
            _copy(reader, server, connection.sent), _copy(answers, writer, connection.received)
        )

    async with await asyncio.start_server(connect, "127.0.0.1", 0) as listener:
        ours = f"host=127.0.0.1&port={listener.sockets[0].getsockname()[1]}"
        yield f"{url}{'&' if '?' in url else '?'}{ours}&sslmode=disable&gssencmode=disable"


async def _copy(
    source: asyncio.StreamReader, target: asyncio.StreamWriter, count: Callable[[bytes], None]
) -> None:
    with contextlib.closing(target), contextlib.suppress(ConnectionError):
        while data := await source.read(2**16):
            count(data)
            target.write(data)
            await target.drain()
