"""Runs Python that a model wrote, away from the network, the user's files and other episodes.

There are two layers of isolation:

  - Bubblewrap separates a worker from the machine. It has no network, an empty environment, and
    read-only views of Python, its packages and the system's libraries. See `worker`.
  - The worker forks each episode into process, mount and user namespaces of its own, with no
    capabilities, no /proc and a seccomp filter. See `inside.walls`.

A worker never sees code, so no episode inherits anything from an earlier one. A worker that dies is
replaced, and only its open episodes lose their variables. Everything shares the machine's kernel
and cores, so code from an adversary needs a virtual machine.
"""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator

from grpo_jax.tools.sandbox.interpreter import EpisodeProcess, Interpreter, Queue, Result
from grpo_jax.tools.sandbox.worker import IsolationUnavailable, Limits, Worker
from grpo_jax.types import InputError, Session

__all__ = ["Interpreter", "IsolationUnavailable", "Limits", "Result", "Sandbox"]

_CALLS_PER_CORE = 3  # A short call spends much of its time waiting for its turn on a socket.
_CORES_PER_WORKER = 4


class Sandbox:
    """Hands out interpreters from a pool of workers. It needs no closing, and serves any loop.

    Args:
      concurrency: calls that run at once. 0 is three for each core.
      max_open: episodes that hold a process at once. A later one waits for an earlier to end.
      isolated: False gives the code this user's files and network.
    """

    def __init__(
        self,
        limits: Limits | None = None,
        *,
        concurrency: int = 0,
        max_open: int = 256,
        isolated: bool = True,
    ) -> None:
        if concurrency < 0 or max_open < 1:
            raise InputError("The sandbox needs a concurrency of 0 or more, and max_open above 0.")
        self.limits, self.isolated = limits or Limits(), isolated
        self.concurrency, self._max_open = concurrency or _CALLS_PER_CORE * cores(), max_open
        self._workers = [
            Worker(self.limits, isolated) for _ in range(0, cores(), _CORES_PER_WORKER)
        ]
        self._turns = itertools.cycle(self._workers)
        self._queues: dict[asyncio.AbstractEventLoop, Queue] = {}

    @contextlib.asynccontextmanager
    async def interpreter(self, tools: Session | None = None) -> AsyncIterator[Interpreter]:
        """Opens one episode's interpreter, whose process starts with its first call.

        The code can call `tools` as functions. A result that is JSON is decoded, and a failure
        raises `ToolError`. The tools run outside the sandbox, so the code can do whatever they can.
        """
        interpreter = Interpreter(self._fork, self._queue(), self.limits, tools)
        try:
            yield interpreter
        finally:
            await interpreter.close()

    def check(self) -> None:
        """Raises `IsolationUnavailable` now if the first call would."""
        worker = Worker(self.limits, self.isolated)
        worker.start()
        worker.stop()

    def close(self) -> None:
        """Ends every process now. A later call starts new ones."""
        for worker in self._workers:
            worker.stop()

    def _fork(self) -> EpisodeProcess:
        return EpisodeProcess(*next(self._turns).fork(), self.limits.output_chars)

    def _queue(self) -> Queue:
        """Returns the running event loop's queue, since a semaphore belongs to one loop."""
        loop = asyncio.get_running_loop()
        if loop not in self._queues:
            for ended in [other for other in list(self._queues) if other.is_closed()]:
                self._queues.pop(ended, None)
            self._queues[loop] = Queue(*map(asyncio.Semaphore, (self._max_open, self.concurrency)))
        return self._queues[loop]


def cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
