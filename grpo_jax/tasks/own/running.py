"""Runs the user's agent where it cannot block the run, and notices when it hangs.

A plain agent has its episode's thread. Async ones share an event loop apart from the run's, since
they may share a client or a semaphore. Once one has blocked that loop, each gets a loop of its own.
"""

import asyncio
import concurrent.futures.thread
import contextlib
import contextvars
import ctypes
import functools
import inspect
import logging
import sys
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

_TICK_SECONDS = 0.25
_MAX_THREADS = 4096  # For `asyncio.to_thread`. Its usual few would leave most episodes waiting.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    """Holds the traceback of an agent that raised, or the place at which one hung."""

    text: str
    has_hung: bool = False


class Stalled(Exception):
    """Another episode's agent blocks the event loop, so this one must start again on its own."""


class _Call:
    """One call of the agent, with the thread and perhaps the loop and the coroutine that run it."""

    thread: int | None = None
    loop: "_Loop | None" = None
    coroutine: Any = None
    has_begun = has_ended = False

    def start(self, function: Callable[[], Any]) -> Any:
        self.thread = threading.get_ident()
        try:
            return function()
        except BaseException as error:  # An exit, too, ends only the episode.
            return _failure(error)
        finally:
            self.thread = None

    async def finish(self) -> Any:
        self.has_begun = True
        try:
            return None if self.has_ended else await self.coroutine
        except BaseException as error:
            return _failure(error)

    def stuck_thread(self) -> int | None:
        """Returns the thread that is running this call's code just now, if any is."""
        return self.loop.thread.ident if self.loop and self.loop.holder() is self else self.thread

    def stack(self) -> str:
        """Returns where its code is, from the agent's own frame down."""
        if top := sys._current_frames().get(self.stuck_thread() or 0):
            frames = list(traceback.walk_stack(top))[::-1]
            ours = [i for i, (frame, _) in enumerate(frames) if frame.f_globals is globals()]
            frames = frames[max(ours, default=-1) + 1 :]
        else:
            frames, waiting = [], self.coroutine
            while frame := getattr(waiting, "cr_frame", None):
                frames.append((frame, frame.f_lineno))
                waiting = waiting.cr_await
        return "".join(traceback.StackSummary.extract(iter(frames)).format())


_OWNER = contextvars.ContextVar[_Call | None]("owner", default=None)


class _Loop:
    """An event loop in a daemon thread, which knows the call that each of its tasks belongs to."""

    def __init__(self) -> None:
        self.loop, self.is_lost, self._is_closed = asyncio.new_event_loop(), False, False
        self._owners = weakref.WeakKeyDictionary[asyncio.Task[Any], _Call | None]()
        self.loop.set_task_factory(self._task)
        self.loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(_MAX_THREADS))
        self.thread = threading.Thread(target=self._run, name="agents", daemon=True)
        self.thread.start()

    async def run(self, call: _Call) -> Any:
        context = contextvars.Context()
        context.run(_OWNER.set, call)
        future = context.run(asyncio.run_coroutine_threadsafe, call.finish(), self.loop)
        return await asyncio.wrap_future(future)

    def holder(self) -> _Call | None:
        """Returns the call whose task is running just now."""
        task = asyncio.current_task(self.loop)
        return self._owners.get(task) if task else None

    def close(self) -> None:
        if not self._is_closed:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._is_closed = True

    def _task(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = _OWNER.get()
        return task

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):  # It cancels what is left at the end.
            while True:
                with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From an agent's task.
                    return self.loop.run_forever()


_shared_loop = functools.cache(_Loop)  # The user's clients may outlast a run.


class AgentRunner:
    """Calls an agent, and gives up on one that neither returns nor asks the model for `seconds`.

    It waits longer while other episodes call the model, since they may hold a lock that it needs.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._shares = True
        self._activity = 0  # It grows whenever any episode is seen to use the model.

    async def run(
        self,
        function: Callable[[], Any],
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
        progress: Callable[[], tuple[int, int]],
    ) -> Any:
        """Returns what the agent returns, or a `Failure`. May raise `Stalled`.

        Args:
          function: calls the agent.
          in_thread: calls a function in the episode's thread.
          progress: returns how many of its requests are under way, and how many were answered.
        """
        call = _Call()
        work = asyncio.ensure_future(self._run(call, function, in_thread))
        try:
            return await self._watch(call, work, progress)
        finally:
            call.has_ended = True
            self._activity += work.done()
            if inspect.iscoroutine(call.coroutine) and not call.has_begun:
                call.coroutine.close()
            if not work.done():
                _abandon(call)
                work.cancel()
                await asyncio.wait([work])

    async def _run(
        self,
        call: _Call,
        function: Callable[[], Any],
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> Any:
        result = await in_thread(functools.partial(call.start, function))
        if not inspect.isawaitable(result):
            return result
        call.coroutine, is_shared = result, self._shares
        call.loop = loop = _shared_loop() if is_shared else _Loop()
        try:
            return await loop.run(call)
        finally:
            if not is_shared:
                loop.close()

    async def _watch(
        self, call: _Call, work: asyncio.Future[Any], progress: Callable[[], tuple[int, int]]
    ) -> Any:
        """Counts idle time in ticks, so that a pause of the whole run is not held against it."""
        tick = min(_TICK_SECONDS, self._seconds / 4)
        idle, before, held = 0.0, progress(), 0
        quiet, activity = 0.0, self._activity
        while not (await asyncio.wait([work], timeout=tick))[0]:
            holder = call.loop.holder() if call.loop else None
            is_kept_waiting = holder and not (call.has_begun or self._shares)
            if call.loop and (call.loop.is_lost or is_kept_waiting):
                raise Stalled
            under_way, _ = now = progress()
            held = held + 1 if under_way and holder is call else 0
            if held > 1:
                self._stop_sharing(call)
            if under_way or now != before:
                idle, before = 0.0, now
                self._activity += 1
            elif holder in (None, call) or holder.has_ended:  # Or another keeps it waiting.
                idle += tick
            quiet, activity = quiet + tick if activity == self._activity else 0.0, self._activity
            if idle >= self._seconds and quiet >= self._seconds / 4:
                return self._hung(call)
        return work.result()

    def _hung(self, call: _Call) -> Failure:
        stack = call.stack()
        holder = call.loop.holder() if call.loop else None
        if call.loop and holder and (holder is call or holder.has_ended):
            self._stop_sharing(holder)
            call.loop.is_lost = True
            _shared_loop.cache_clear()
            if holder is not call:
                raise Stalled
        return Failure(
            f"Traceback (most recent call last):\n{stack}TimeoutError: The agent hung here. It "
            f"neither called the model nor returned for {self._seconds:g} s (data.agent_seconds).",
            has_hung=True,
        )

    def _stop_sharing(self, call: _Call) -> None:
        if self._shares:
            self._shares = False
            _log.warning(
                "Your async agent blocks its event loop, so each episode now gets a loop of its "
                "own. Await the call below, or make `agent` a plain function.\n%s",
                "".join(call.stack().splitlines(keepends=True)[:2]).rstrip(),
            )


def _failure(error: BaseException) -> Failure:
    own = error.__traceback__ and error.__traceback__.tb_next  # The first frame is ours.
    return Failure("".join(traceback.format_exception(type(error), error, own)).rstrip())


def _abandon(call: _Call) -> None:
    """Keeps a call that is given up from using the CPU, and from delaying the process's exit.

    Python cannot kill a thread. It raises the exit there as soon as that runs Python code again.
    """
    if (thread := call.stuck_thread()) and (call.loop is None or call.loop.is_lost):
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
    _spare_pools_at_exit()


@functools.cache
def _spare_pools_at_exit() -> None:
    """Keeps Python from waiting at exit for the thread pools in which frameworks run tools.

    Their workers are daemons, as the agent's thread is, yet `concurrent.futures` joins them all.
    Only this private hook runs before it does.
    """

    def spare() -> None:
        workers: Any = concurrent.futures.thread._threads_queues
        for worker in [worker for worker in workers if worker.daemon]:
            del workers[worker]

    threading._register_atexit(spare)  # type: ignore[attr-defined]
