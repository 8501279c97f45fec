"""Runs one episode's Python, which starts clean and keeps its state from call to call."""

import asyncio
import contextlib
import itertools
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpo_jax.models.schema_hints import parameter_schemas
from grpo_jax.text import replace_surrogates
from grpo_jax.tools.sandbox.worker import Limits
from grpo_jax.types import Session, ToolCall

_CHUNK = 1 << 16
_MAX_MESSAGE = 1 << 22
_TICK, _SHORT_TICK = 0.05, 0.001
_GRACE_SECONDS = 1.0  # For the code's own alarm, which ends the call and keeps the state.
_FORK_SECONDS = 60.0
_FORK_ATTEMPTS = 4
_ERROR_CHARS = 200


class _ProcessDied(Exception):
    """Reports that the process is gone, or no longer follows the protocol."""


class EpisodeProcess:
    """Talks to one episode's process over its sockets, and trusts nothing that it sends."""

    def __init__(self, messages: socket.socket, output: socket.socket, output_chars: int) -> None:
        self._messages, self._output = messages, output
        self._received, self._printed = bytearray(), bytearray()
        self._room = 4 * (output_chars + 1)  # In bytes: enough to tell that there was too much.
        self._seconds_left, self._is_printing = 0.0, False
        messages.setblocking(False)
        output.setblocking(False)

    def allow(self, seconds: float) -> None:
        """Sets how long `send` and `receive` may wait in all before they raise `TimeoutError`."""
        self._seconds_left = seconds

    async def send(self, message: Any) -> None:
        """Sends a message as a line of JSON."""
        unsent = memoryview(json.dumps(message).encode() + b"\n")
        while unsent:
            try:
                unsent = unsent[self._messages.send(unsent) :]
            except BlockingIOError:
                await self._wait(writing=True)
            except OSError:
                raise _ProcessDied from None

    async def receive(self) -> Any:
        """Returns the process's next message."""
        while (end := self._received.find(b"\n")) < 0:
            await self._wait(writing=False)
            try:
                chunk = self._messages.recv(_CHUNK)
            except BlockingIOError:
                continue
            except OSError:
                raise _ProcessDied from None
            if not chunk or len(self._received) > _MAX_MESSAGE:
                raise _ProcessDied
            self._received += chunk
        line, self._received = self._received[:end], self._received[end + 1 :]
        try:
            return json.loads(line)
        except (ValueError, RecursionError):
            raise _ProcessDied from None

    def take_output(self) -> str:
        """Returns the start of what was printed since the last call of this method."""
        self._read_output()
        printed, self._printed = self._printed, bytearray()
        return printed.decode(errors="replace")

    def kill(self) -> None:
        """Closes the sockets, upon which the worker kills the process."""
        self._output.close()
        self._messages.close()

    async def _wait(self, writing: bool) -> None:
        """Waits for the socket for at most a tick, and charges the code no more than that.

        So a stall of our event loop does not count against the code. Output does not end a wait,
        since that would cost every short call another turn of the loop.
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
        """Reads what has been printed, and returns whether there was anything."""
        chunk = b""
        with contextlib.suppress(OSError):
            for _ in range(8):  # More than a socket holds, but no endless writer keeps us here.
                chunk = self._output.recv(_CHUNK)
                self._printed += chunk[: self._room - len(self._printed)]
                if len(chunk) < _CHUNK:
                    break
        return bool(chunk)


@dataclass(frozen=True)
class Result:
    """Holds what one piece of code printed and raised. An error or a timeout keeps the state."""

    output: str = ""  # What it printed, and the value of its last expression.
    error: str = ""
    called: frozenset[tuple[str, str]] = frozenset()  # The (origin, name) of each function run.
    is_state_lost: bool = False  # The process was killed or crashed. The next call starts clean.

    @property
    def text(self) -> str:
        """Returns what a model is shown: the output, and then the error."""
        return "\n".join(filter(None, [self.output, self.error]))

    @property
    def is_error(self) -> bool:
        """Returns whether the code raised, timed out or crashed."""
        return bool(self.error)


@dataclass(frozen=True)
class Queue:
    """Holds the semaphores at which calls wait, in the order in which they came."""

    open: asyncio.Semaphore  # Held from an episode's first call to its end.
    running: asyncio.Semaphore  # Held during a call.


class Interpreter:
    """Runs an episode's pieces of code one at a time, in one namespace."""

    def __init__(
        self,
        fork: Callable[[], EpisodeProcess],
        queue: Queue,
        limits: Limits,
        tools: Session | None,
    ) -> None:
        self._fork, self._queue, self._limits, self._tools = fork, queue, limits, tools
        self._episode: EpisodeProcess | None = None
        self._one_at_a_time = asyncio.Lock()
        self._call_ids = itertools.count()
        self._has_place = self._is_closed = False

    async def run(self, code: str, *, origin: str = "") -> Result:
        """Runs `code` and returns its result, even if it raises, hangs or crashes.

        With an `origin`, the functions that this code defines are marked with it, and
        `Result.called` lists the marked functions that ran. That makes the code slower.
        """
        async with self._one_at_a_time:
            if self._is_closed:
                raise RuntimeError("This interpreter's block has ended.")
            if not self._has_place:
                await self._queue.open.acquire()
                self._has_place = True
            async with self._queue.running:
                try:
                    return await self._run(code, origin)
                except BaseException:  # Cancelled: its reply must not reach the next call.
                    self._kill()
                    raise

    async def close(self) -> None:
        """Ends the episode's process, and frees its place for another episode."""
        self._is_closed = True
        async with self._one_at_a_time:
            self._kill()
            if self._has_place:
                self._has_place = False
                self._queue.open.release()

    async def _run(self, code: str, origin: str) -> Result:
        request: dict[str, Any] = {"code": code, "origin": origin}
        if self._episode is None and self._tools:
            tools = self._tools.tools
            request["tools"] = {t.name: list(parameter_schemas(t.parameters)) for t in tools}
        is_new = self._episode is None
        episode = self._episode or await self._start(request)
        episode.allow(self._limits.seconds + _GRACE_SECONDS)
        try:
            if not is_new:
                await episode.send(request)
            return await self._serve(episode)
        except TimeoutError:
            error = f"Timeout after {self._limits.seconds:g} s."
        except _ProcessDied:
            error = "Python crashed."
        output = _clip(episode.take_output(), self._limits.output_chars)
        self._kill()
        return Result(output, f"{error} Its variables are lost.", is_state_lost=True)

    async def _start(self, request: dict[str, Any]) -> EpisodeProcess:
        """Forks a process and sends it the first request.

        A process says that it is ready before it runs anything, so until then a retry is safe.
        """
        for _ in range(_FORK_ATTEMPTS):
            self._episode = self._fork()
            self._episode.allow(_FORK_SECONDS)
            try:
                await self._episode.send(request)
                await self._episode.receive()
                return self._episode
            except (_ProcessDied, TimeoutError):
                reason = self._episode.take_output().strip() or "its worker died"
                self._kill()
        raise RuntimeError(f"The sandbox cannot start an interpreter: {reason}")

    async def _serve(self, episode: EpisodeProcess) -> Result:
        """Answers the code's tool calls until it ends."""
        for count in itertools.count(1):
            match await episode.receive():
                case {"tool": str(name), "arguments": str(arguments)} if self._tools:
                    if count > self._limits.tool_calls:
                        await episode.send({"content": "too many tool calls", "is_error": True})
                        continue
                    call = ToolCall(f"python_{next(self._call_ids)}", name, arguments)
                    result = await self._tools.call(call)
                    await episode.send({"content": result.content, "is_error": result.is_error})
                case {"error": str(error), "called": list(called)}:
                    output = _clip(episode.take_output(), self._limits.output_chars)
                    return Result(output, _clip(error, _ERROR_CHARS), _pairs(called))
                case _:
                    break
        raise _ProcessDied

    def _kill(self) -> None:
        if self._episode is not None:
            self._episode.kill()
            self._episode = None


def _pairs(called: list[Any]) -> frozenset[tuple[str, str]]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in called):
        raise _ProcessDied
    return frozenset((str(origin), str(name)) for origin, name in called)


def _clip(text: str, limit: int) -> str:
    text = replace_surrogates(text)
    return text.rstrip() if len(text.removesuffix("\n")) <= limit else text[:limit] + "..."
