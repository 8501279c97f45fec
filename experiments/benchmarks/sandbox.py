"""The sandbox's rate on short calls, beside a fresh isolated interpreter for each call."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.recipes.sandbox import build_sandbox
from grpo_jax.tools.sandbox import bubblewrap
from grpo_jax.tools.sandbox.pool import cores

_FRESH_SHARE = 45  # The slower way gets one call in so many.
_FRESH_AT_LEAST = 20


async def measure(config: ConfigDict, calls: int) -> dict[str, Any]:
    """Each call is an episode of its own, which is the sandbox's worst case."""
    sandbox = build_sandbox(config)
    wrapper = bubblewrap.wrapper() if sandbox.isolated else []
    places = asyncio.Semaphore(sandbox.concurrency)

    async def warm(code: str) -> str:
        async with sandbox.interpreter() as python:
            return (await python.run(code)).text

    async def fresh(code: str) -> str:
        """The quickest start that Python has: no site packages, and no limits to set."""
        command = [*wrapper, bubblewrap.PYTHON, "-IS", "-c", code]
        async with places:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE, env={}
            )
            return (await process.communicate())[0].decode().strip()

    ours = await _time(warm, calls)
    sandbox.close()
    theirs = await _time(fresh, max(calls // _FRESH_SHARE, _FRESH_AT_LEAST))
    return {
        "cores": cores(),
        "isolated": sandbox.isolated,
        "sandbox": ours,
        "fresh_interpreter": theirs,
        "speedup": ours["calls_per_second"] / theirs["calls_per_second"],
    }


async def _time(run: Callable[[str], Awaitable[str]], calls: int) -> dict[str, float]:
    """All are submitted at once. Each has its own answer, and would show another's leftovers."""
    code = "seen = 'x' in globals()\nx = {}\nprint(seen, x, sum(range(x % 100)))"
    started = time.perf_counter()
    answers = await asyncio.gather(*(run(code.format(i)) for i in range(calls)))
    seconds = time.perf_counter() - started
    right = sum(got == f"False {i} {sum(range(i % 100))}" for i, got in enumerate(answers))
    return {"calls": calls, "right": right, "seconds": seconds, "calls_per_second": calls / seconds}
