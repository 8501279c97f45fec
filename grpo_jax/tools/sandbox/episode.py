"""This side's end of one episode's process. Nothing that comes from it is trusted."""

import asyncio
import contextlib
import json
import socket
from typing import Any

_CHUNK = 1 << 16
_MAX_MESSAGE = 1 << 22
_TICK, _SHORT_TICK = 0.05, 0.001


class Died(Exception):
    """The process is gone, or no longer speaks the protocol."""


class Episode:
    def __init__(self, messages: socket.socket, output: socket.socket, output_chars: int) -> None:
        self._messages, self._output = messages, output
        self._received, self._printed = bytearray(), bytearray()
        self._room = 4 * (output_chars + 1)  # In bytes: enough to tell that there was too much.
        self._seconds_left, self._is_printing = 0.0, False
        messages.setblocking(False)
        output.setblocking(False)

    def allow(self, seconds: float) -> None:
        """After this much waiting, `send` and `receive` raise TimeoutError."""
        self._seconds_left = seconds

    async def send(self, message: Any) -> None:
        unsent = memoryview(json.dumps(message).encode() + b"\n")
        while unsent:
            try:
                unsent = unsent[self._messages.send(unsent) :]
            except BlockingIOError:
                await self._wait(writing=True)
            except OSError:
                raise Died from None

    async def receive(self) -> Any:
        while (end := self._received.find(b"\n")) < 0:
            await self._wait(writing=False)
            try:
                chunk = self._messages.recv(_CHUNK)
            except BlockingIOError:
                continue
            except OSError:
                raise Died from None
            if not chunk or len(self._received) > _MAX_MESSAGE:
                raise Died
            self._received += chunk
        line, self._received = self._received[:end], self._received[end + 1 :]
        try:
            return json.loads(line)
        except (ValueError, RecursionError):
            raise Died from None

    def take_output(self) -> str:
        """The start of what was printed since the last time."""
        self._read_output()
        printed, self._printed = self._printed, bytearray()
        return printed.decode(errors="replace")

    def kill(self) -> None:
        self._output.close()
        self._messages.close()

    async def _wait(self, writing: bool) -> None:
        """For a tick at most, and no more is charged: a stall of our loop is not the code's.

        Output does not end a wait, which would cost every short call another turn of the loop.
        """
        if self._seconds_left <= 0:
            raise TimeoutError
        loop = asyncio.get_running_loop()
        started, woken = loop.time(), asyncio.Event()
        messages = self._messages.fileno()
        timer = loop.call_later(_SHORT_TICK if self._is_printing else _TICK, woken.set)
        (loop.add_writer if writing else loop.add_reader)(messages, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            (loop.remove_writer if writing else loop.remove_reader)(messages)
        self._is_printing = self._read_output()
        self._seconds_left -= min(loop.time() - started, _TICK)

    def _read_output(self) -> bool:
        """Returns whether there was any."""
        chunk = b""
        with contextlib.suppress(OSError):
            for _ in range(8):  # More than a socket holds, but no endless writer keeps us here.
                chunk = self._output.recv(_CHUNK)
                self._printed += chunk[: self._room - len(self._printed)]
                if len(chunk) < _CHUNK:
                    break
        return bool(chunk)
