"""One thread for an episode's blocking code, since a connection often belongs to its thread."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_Job = tuple[Future[Any], Callable[[], Any]]


class EpisodeThread:
    """Python cannot stop a thread. One that hangs is left behind, and does not delay the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        self.has_hung = False

    async def run(self, function: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()
        self._jobs.put((future := Future[Any](), function))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.has_hung = True
            self.close()
            raise

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None


def _work(jobs: queue.SimpleQueue[_Job | None]) -> None:
    for future, function in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except (SystemExit, StopIteration) as error:  # Neither can pass through asyncio.
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)
