"""An event loop apart from the run's, so that a user's `async` tool cannot block or end the run."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

_GRACE_SECONDS = 0.1


class SideLoop:
    """All calls share it, as they may share a client. If one blocks it, later ones get another."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._answered = threading.Event()

    async def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if self._loop and not self._answered.is_set():
            await asyncio.sleep(_GRACE_SECONDS)
        if self._loop is None or not self._answered.is_set():
            self._loop, self._answered = asyncio.new_event_loop(), threading.Event()
            self._answered.set()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        loop = self._loop
        try:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(_held(coroutine), loop)
            )
        except asyncio.CancelledError:
            if loop is self._loop:
                self._answered.clear()
                loop.call_soon_threadsafe(self._answered.set)
            raise


async def _held(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """An exit would stop the loop, and a cancellation of the tool's own would pass for ours."""
    try:
        return await coroutine
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(repr(error)) from None
