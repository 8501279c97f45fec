"""Runs the memory's work off the event loop, so that a stuck store holds up no request for long."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Workers:
    def __init__(self, threads: int, patience: float) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="memory")
        self._patience = patience
        self._late: set[asyncio.Future[Any]] = set()

    async def run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Raises `TimeoutError` if the work is late, and at once while earlier work still is."""
        if self._late:
            raise TimeoutError("Earlier work has not ended.")
        future = asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        future.add_done_callback(self._ended)
        if not (await asyncio.wait([future], timeout=self._patience))[0]:
            self._late.add(future)
            raise TimeoutError(f"The work took over {self._patience} s.")
        return future.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _ended(self, future: asyncio.Future[Any]) -> None:
        self._late.discard(future)
        if not future.cancelled():
            future.exception()  # Nobody may be waiting any more.
