"""Runs the memory's work off the event loop, and stops waiting for a database that has failed."""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from grpo_jax.reuse import priority
from grpo_jax.serving.lane import Lane

_Result = TypeVar("_Result")

_IN_A_ROW = 3  # Slow probes that open the breaker, and good ones that close it.
_SLOW_SHARE = 0.3  # Of the probe's timeout. A host that is merely busy can take 0.2 s.

_log = logging.getLogger(__name__)


class Workers:
    """Runs work in threads, so that a stuck store stalls no request for over `timeout` seconds.

    Background learning gives way to work that `is_urgent`. Workers that share a `lane` take turns.
    """

    def __init__(
        self, threads: int, timeout: float, is_urgent: bool = False, lane: Lane | None = None
    ) -> None:
        self._threads = (
            lane.executor(threads)
            if lane
            else concurrent.futures.ThreadPoolExecutor(threads, thread_name_prefix="memory")
        )
        self._timeout, self._is_urgent = timeout, is_urgent
        self._waiting: dict[asyncio.Future[Any], concurrent.futures.Future[Any]] = {}
        self._late: set[concurrent.futures.Future[Any]] = set()
        self.is_paused = False

    @property
    def waiting(self) -> int:
        """Returns how many callers are waiting for their work."""
        return len(self._waiting)

    async def run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Returns the work's result.

        Raises `TimeoutError` if the work is late, and at once while earlier work still is, or
        while the workers are paused. Late work that has not begun never will.
        """
        if self.is_paused:
            raise TimeoutError("The database is down or slow.")
        if self._late:
            raise TimeoutError("Earlier work has not ended.")
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[_Result] = loop.create_future()
        job = self._waiting[waiter] = self._threads.submit(work, *arguments)
        # Naming `job` here would make a cycle, which holds the result until a full collection.
        job.add_done_callback(
            lambda ended: loop.is_closed() or loop.call_soon_threadsafe(self._on_end, waiter, ended)
        )
        cause = f"The work took over {self._timeout:g} s."
        timer = loop.call_later(self._timeout, self._give_up, waiter, cause)
        try:
            with priority.urgent() if self._is_urgent else contextlib.nullcontext():
                return await waiter
        finally:
            timer.cancel()
            del self._waiting[waiter]

    def pause(self) -> None:
        """Ends every wait, and takes no work until `is_paused` is cleared."""
        self.is_paused = True
        for waiter in self._waiting:
            self._give_up(waiter, "The database is down or slow.")

    def close(self) -> None:
        """Cancels the work that has not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _give_up(self, waiter: asyncio.Future[Any], cause: str) -> None:
        if waiter.done() or (job := self._waiting[waiter]).done():
            return
        waiter.set_exception(TimeoutError(cause))
        if not job.cancel():
            self._late.add(job)

    def _on_end(self, waiter: asyncio.Future[Any], job: concurrent.futures.Future[Any]) -> None:
        self._late.discard(job)
        if waiter.done():
            return
        if error := TimeoutError("The proxy is stopping.") if job.cancelled() else job.exception():
            waiter.set_exception(error)
        else:
            waiter.set_result(job.result())


class Breaker:
    """Pauses workers while the database is down or slow, so that no request waits for it.

    It opens when a probe fails or takes `timeout` seconds, or when three in a row take 30% of that.
    It closes after three good ones in a row. By then every replica has had time to write the
    refusals of keys that it saw meanwhile.

    Attributes:
      is_open: whether the workers are paused.
      is_reachable: whether the latest probe had an answer.
      closed_at: when it last closed, or 0 if it never opened.
    """

    def __init__(self, timeout: float, *guarded: Workers) -> None:
        self._prober, self._guarded = Workers(1, timeout), guarded
        self._slow_seconds = _SLOW_SHARE * timeout
        self._slow = self._good = 0
        self.is_open, self.is_reachable, self.closed_at = False, True, 0.0

    async def probe(self, read: Callable[[], _Result]) -> _Result | None:
        """Returns what one statement reads, or None if it fails, and judges the database by it."""

        def timed() -> tuple[_Result, float]:
            started = time.monotonic()
            return read(), time.monotonic() - started

        try:
            found, seconds = await self._prober.run(timed)
        except Exception as error:
            self.note_failure(error)
            return None
        self.is_reachable, is_slow = True, seconds > self._slow_seconds
        self._slow, self._good = (self._slow + 1, 0) if is_slow else (0, self._good + 1)
        if self._slow >= _IN_A_ROW:
            self._open(f"a statement took {seconds:.2f} s.")
        elif self._good >= _IN_A_ROW and self.is_open:
            _log.info("The database is back.")
            self.is_open, self.closed_at = False, time.time()
            for workers in self._guarded:
                workers.is_paused = False
        return found

    def note_failure(self, error: Exception) -> None:
        """Opens the breaker, as a failed probe does."""
        self._good, self.is_reachable = 0, False
        self._open(repr(error))

    def close(self) -> None:
        """Frees its thread."""
        self._prober.close()

    def _open(self, cause: str) -> None:
        if not self.is_open:
            _log.warning("The database is down or slow, so requests go to the model: %s", cause)
            self.is_open = True
            for workers in self._guarded:
                workers.pause()
