"""Runs the work on an SQLite store in one thread, which takes turns with the event loop.

Such work hardly waits, and Python runs one thread at a time. Threads that are busy together only
pass the GIL back and forth at every statement, and evict each other's code from the CPU's caches.
So jobs run one after another, those of one kind together, while the loop stands back. A job that
takes long, such as a write that another process blocks, keeps its thread, and the other jobs go on
in a new one.
"""

import asyncio
import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

_TURN_SECONDS = 0.01  # Then no further job begins before the loop has had its turn.
_JOB_SECONDS = 0.025  # For so long one job may hold up the loop and the other jobs.
_KIND_SECONDS = 0.05  # Then another executor's jobs come first.
_PASSES = 32  # The loop's passes between busy turns. In each, uvloop accepts only one connection.
_MAX_THREADS = 64  # More than its executors can use together.


class Lane:
    """Runs the jobs of several executors in turn. Only one event loop may submit them."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "memory")
        self._queues = collections.deque[_Queue]()  # The first has its turn.
        self._changed = threading.Condition()
        self._leader: object = None  # Stands for the thread that the loop is waiting for.
        self._job_began = self._kind_began = 0.0
        self._is_watched = False

    def executor(self, threads: int) -> Executor:
        """Returns an executor that has at most `threads` jobs under way."""
        self._queues.append(queue := _Queue(self, threads))
        return queue

    def watch(self, passes: int = 1) -> None:
        """Has the loop give the jobs a turn, after so many passes over its ready callbacks."""
        if not self._is_watched:
            self._is_watched = True
            self._count_down(asyncio.get_running_loop(), passes)

    def remove(self, queue: "_Queue") -> None:
        """Cancels an executor's waiting jobs. After the last executor, it frees the threads."""
        with self._changed:
            if queue in self._queues:
                self._queues.remove(queue)
        while queue.jobs:
            queue.jobs.popleft()[0].cancel()
        if not self._queues:
            self._threads.shutdown(wait=False)

    def _count_down(self, loop: asyncio.AbstractEventLoop, passes: int) -> None:
        if passes:
            loop.call_soon(self._count_down, loop, passes - 1)
        else:
            self._give_turn(loop)

    def _give_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        """Blocks the loop until the jobs' turn is over, or one of them is taking long."""
        self._is_watched = False
        with self._changed:
            if not any(queue.is_ready for queue in self._queues):
                return
            self._leader = token = object()
            self._job_began = time.monotonic()
            self._threads.submit(self._lead, token, loop)
            while self._leader and (left := self._job_began + _JOB_SECONDS - time.monotonic()) > 0:
                self._changed.wait(left)
            self._leader = None
            is_busy = any(queue.is_ready for queue in self._queues)
        self.watch(_PASSES if is_busy else 1)

    def _lead(self, token: object, loop: asyncio.AbstractEventLoop) -> None:
        """Runs jobs for one turn. It runs one even if the loop has stopped waiting for it."""
        queue, ends = None, time.monotonic() + _TURN_SECONDS
        while True:
            with self._changed:
                if queue:
                    queue.free += 1
                    if self._leader is not token:
                        break
                is_over = queue and time.monotonic() > ends
                if (queue := None if is_over else self._next_queue()) is None:
                    if self._leader is token:
                        self._leader = None
                        self._changed.notify()
                    return
                queue.free -= 1
                job = queue.jobs.popleft()
            _run(*job)
            del job
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self.watch)  # Jobs may have been waiting for this one's end.

    def _next_queue(self) -> "_Queue | None":
        now = self._job_began = time.monotonic()
        for _ in range(len(self._queues) + 1 if self._queues else 0):
            if self._queues[0].is_ready and now < self._kind_began + _KIND_SECONDS:
                return self._queues[0]
            self._queues.rotate(-1)
            self._kind_began = now
        return None


class _Queue(Executor):
    """Holds one executor's waiting jobs, and how many more it may have under way."""

    def __init__(self, lane: Lane, threads: int) -> None:
        self.jobs = collections.deque[tuple[Future[Any], Callable[[], Any]]]()
        self._lane, self.free, self._is_closed = lane, threads, False

    @property
    def is_ready(self) -> bool:
        return bool(self.jobs and self.free)

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        if self._is_closed:
            raise RuntimeError("The executor has been shut down.")
        self.jobs.append((future := Future[Any](), functools.partial(work, *arguments, **named)))
        self._lane.watch()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancels the waiting jobs, and never waits."""
        self._is_closed = True
        self._lane.remove(self)


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback holds this frame, which would make a cycle.
