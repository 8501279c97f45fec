"""Measures the sandbox's rate on short calls, beside a fresh isolated interpreter for each call."""

import asyncio
import contextlib
import functools
import importlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.tools.python import build_sandbox
from grpo_jax.tools.sandbox import Sandbox, cores, worker

_Run = Callable[[str], Awaitable[str]]
_FRESH_SHARE = 45  # Each fresh way is timed on 1 / 45 as many calls.
_MIN_FRESH_CALLS = 20


async def measure(config: ConfigDict, calls: int) -> dict[str, Any]:
    """Returns the calls a second of a warm worker, and of two ways to start afresh.

    Each call is an episode of its own, which is the sandbox's worst case. Run it on an idle
    machine: under load, each fresh interpreter gets a share of the cores, and a worker only one.
    """
    sandbox = build_sandbox(config)
    wrapper = worker.wrapper() if sandbox.isolated else []
    places = asyncio.Semaphore(sandbox.concurrency)
    importlib.import_module("grpo_jax.tools.sandbox.inside.server")  # Caches its bytecode.

    def cold(code: str) -> str:
        with contextlib.closing(Sandbox(sandbox.limits, isolated=sandbox.isolated)) as fresh:
            return asyncio.run(_episode(fresh, code))

    async def bare(code: str) -> str:
        """Runs code with Python's quickest start: no packages, limits or inner isolation."""
        command = [*wrapper, worker.PYTHON, "-IS", "-c", code]
        async with places:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE, env={}
            )
            return (await process.communicate())[0].decode().strip()

    warm = await _time(functools.partial(_episode, sandbox), calls)
    sandbox.close()
    result = {"cores": cores(), "isolated": sandbox.isolated, "warm": warm}
    fresh: dict[str, _Run] = {
        "fresh_same_limits": lambda code: asyncio.to_thread(cold, code),
        "fresh_bare": bare,
    }
    for name, run in fresh.items():
        timed = await _time(run, max(calls // _FRESH_SHARE, _MIN_FRESH_CALLS))
        result[name] = timed | {"speedup": warm["calls_per_second"] / timed["calls_per_second"]}
    return result


async def _episode(sandbox: Sandbox, code: str) -> str:
    async with sandbox.interpreter() as python:
        return (await python.run(code)).text


async def _time(run: _Run, calls: int) -> dict[str, float]:
    """Submits all calls at once, and checks that each has its own answer and no other's state."""
    code = "seen = 'x' in globals()\nx = {}\nprint(seen, x, sum(range(x % 100)))"
    started = time.perf_counter()
    answers = await asyncio.gather(*(run(code.format(i)) for i in range(calls)))
    seconds = time.perf_counter() - started
    right = sum(got == f"False {i} {sum(range(i % 100))}" for i, got in enumerate(answers))
    return {"calls": calls, "right": right, "seconds": seconds, "calls_per_second": calls / seconds}
