"""Runs work side by side, or off the event loop, so that none outlives the call that began it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


async def gather(*awaitables: Awaitable[Result]) -> list[Result]:
    """Returns the results in order. On an error it cancels the others, and waits for them."""

    async def result_of(awaitable: Awaitable[Result]) -> Result:
        return await awaitable

    try:
        async with asyncio.TaskGroup() as group:
            coroutines = (x if asyncio.iscoroutine(x) else result_of(x) for x in awaitables)
            tasks = list(map(group.create_task, coroutines))
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels the tasks, waits until they have ended, and discards their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def in_thread(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Calls a function in a thread, while the event loop goes on. A cancel waits for its end.

    The thread is a new one, since slow tools can fill asyncio's own pool.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    with ThreadPoolExecutor(1) as thread:
        return await loop.run_in_executor(thread, lambda: context.run(function, *args, **kwargs))


async def inline(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Calls a function on the event loop. It replaces `in_thread` where nothing else is running."""
    return function(*args, **kwargs)
