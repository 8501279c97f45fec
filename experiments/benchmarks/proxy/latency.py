"""Measures the delay that `grpo-jax serve` adds: when idle, while it retrains, and under load."""

import asyncio
import contextlib
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks import machine
from grpo_jax.experiments.benchmarks.proxy.traffic import HEADERS, Timing, Traffic
from grpo_jax.experiments.benchmarks.reuse.synthetic import Synthetic
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.training.policy import start_jax
from grpo_jax.types import InputError

_IDLE_EPISODES = 500
_CLIENTS, _RATE = 64, 100  # Requests a second, besides feedback.
_CLIENTS_IN_RETRAINING, _RATE_IN_RETRAINING = 8, 20
_SUCCESSES_TO_RETRAIN = 2500
_TIMEOUT_SECONDS = 1800


def measure(config: ConfigDict, entries: int, seconds: float) -> dict[str, Any]:
    """Runs a proxy over a store of `entries` episodes, with `seconds` of load at the end."""
    start_jax(config.system)
    traffic, embedder = Traffic(random.Random(0)), Synthetic(load_embedder(config.reuse.embedder))
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        store = cleanup.enter_context(contextlib.closing(Store(folder, embedder)))
        store.add_records(traffic.records(entries))
        bench = _Bench(traffic, store, *cleanup.enter_context(_servers(folder, traffic)))
        found = asyncio.run(bench.run(min(entries, _SUCCESSES_TO_RETRAIN), seconds))
    return {"entries": entries, "machine": machine.describe()} | found


@contextlib.contextmanager
def _servers(folder: Path, traffic: Traffic) -> Iterator[tuple[str, str, psutil.Process]]:
    with contextlib.ExitStack() as cleanup:

        def start(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", f"grpo_jax.experiments.{module}", *arguments]
            process = cleanup.enter_context(subprocess.Popen(command, **options))
            cleanup.callback(process.terminate)
            return process

        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        direct, log = f"http://127.0.0.1:{listener.getsockname()[1]}", folder / "log"
        start("benchmarks.proxy.provider", str(listener.fileno()), pass_fds=[listener.fileno()])
        flags = [f"--upstream={direct}/v1", f"--store={folder}", "--port=0"]
        flags.append(f"--replayable_tools={','.join(tool.name for tool in traffic.tools)}")
        proxy = start("serve", *flags, stderr=cleanup.enter_context(log.open("w")))
        while not (port := re.search(r'"port": (\d+)', log.read_text())):
            if proxy.poll() is not None:
                raise InputError(f"The proxy did not start: {log.read_text()}")
            time.sleep(0.1)
        yield direct, f"http://127.0.0.1:{port[1]}", psutil.Process(proxy.pid)


class _Bench:
    def __init__(
        self, traffic: Traffic, store: Store, direct: str, proxy: str, process: psutil.Process
    ) -> None:
        self._traffic, self._store = traffic, store
        self._direct, self._proxy, self._process = direct, proxy, process

    async def run(self, more: int, seconds: float) -> dict[str, Any]:
        async with aiohttp.ClientSession(headers=HEADERS, raise_for_status=True) as self._session:
            await self._traffic.send(self._session, self._proxy)
            await self._until_trained(after=0)
            while self._process.children():  # ScaNN's build.
                await asyncio.sleep(0.5)
            return {
                "idle": await self._idle(min(more, _IDLE_EPISODES)),
                "retraining": await self._retraining(more),
                "load": await self._load(seconds),
            }

    async def _idle(self, episodes: int) -> dict[str, Any]:
        """Returns the time that the proxy adds for one client, over a request sent directly."""
        found: dict[str, list[Timing]] = {}
        for url in (self._direct, self._proxy):
            self._traffic.timings = found[url] = []
            for _ in range(episodes):
                await self._traffic.send(self._session, url, pace=0.002)
        direct = np.median([timing.milliseconds for timing in found[self._direct]])
        added: dict[str, Any] = {"direct_ms": direct}
        for turn, place in enumerate(("first_turn", "later_turn")):
            for kind, actions in (("miss", ("regenerate",)), ("hit", ("replay", "adapt"))):
                ours = [t for t in found[self._proxy] if t.turn == turn and t.action in actions]
                median = np.median([t.milliseconds for t in ours]) - direct if ours else None
                added[f"{place}_{kind}"] = {"n": len(ours), "added_ms": median}
        return added

    async def _retraining(self, more: int) -> dict[str, Any]:
        """Adds enough successes to cause a training, and times requests until it has ended."""
        before = await self._trainings()
        self._store.add_records(self._traffic.records(more))
        started = time.monotonic()
        with self._clients(_CLIENTS_IN_RETRAINING, _RATE_IN_RETRAINING):
            await self._until_trained(after=before)
        return _summary(self._traffic.timings, time.monotonic() - started)

    async def _load(self, seconds: float) -> dict[str, Any]:
        resident, before, started = [], await self._trainings(), time.monotonic()
        with self._clients(_CLIENTS, _RATE):
            for tenth in range(1, 11):
                await asyncio.sleep(started + seconds * tenth / 10 - time.monotonic())
                resident.append(round(self._process.memory_info().rss / 1e9, 3))
        summary = _summary(self._traffic.timings, time.monotonic() - started)
        return summary | {"resident_gb": resident, "trainings": await self._trainings() - before}

    @contextlib.contextmanager
    def _clients(self, count: int, rate: float) -> Iterator[None]:
        async def client(number: int) -> None:
            """Sends on a schedule, and catches up so that slow replies do not lighten the load."""
            due = time.monotonic() + number / rate
            while True:
                await asyncio.sleep(due - time.monotonic())
                await self._traffic.send(self._session, self._proxy, pace=count / rate / 2)
                due += 2 * count / rate

        self._traffic.timings = []
        tasks = [asyncio.create_task(client(number)) for number in range(count)]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def _trainings(self) -> float:
        async with self._session.get(f"{self._proxy}/metrics") as response:
            return float((await response.text()).split("\ngrpo_jax_trainings ")[1].split()[0])

    async def _until_trained(self, after: float) -> None:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await asyncio.sleep(1)
            while await self._trainings() <= after:
                await asyncio.sleep(1)


def _summary(timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    times = [timing.milliseconds for timing in timings if timing.action != "error"]
    median, p99, longest = np.quantile(times, [0.5, 0.99, 1])
    return {
        "seconds": seconds,
        "requests_a_second": len(times) / seconds,
        "errors": len(timings) - len(times),
        "actions": dict(Counter(timing.action for timing in timings)),
        "median_ms": median,
        "p99_ms": p99,
        "longest_ms": longest,
    }
