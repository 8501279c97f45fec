"""Measures the delay that `grpo-jax serve` adds: when idle, while it retrains, and under load."""

import asyncio
import contextlib
import functools
import os
import shlex
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks.proxy import processes, statements
from grpo_jax.experiments.benchmarks.proxy.traffic import HEADERS, Timing, Traffic
from grpo_jax.types import InputError

PHASES = ("idle", "retraining", "load", "statements")

_IDLE_EPISODES, _COUNTED_EPISODES = 500, 200
_CLIENTS = 64
_CLIENTS_IN_RETRAINING, _RATE_IN_RETRAINING = 8, 20  # Requests a second, besides ratings.
_SUCCESSES_TO_RETRAIN = 2500
_RESTING_CPU = 0.15  # A proxy that uses less than this share of a core has nothing left to learn.
_TIMEOUT_SECONDS = 1800


def measure(
    config: ConfigDict,
    entries: int,
    seconds: float,
    *,
    store: str | None = None,
    workers: int = 1,
    python: str | None = None,
    phases: Collection[str] = PHASES,
) -> dict[str, Any]:
    """Runs a proxy over a store of at least `entries` episodes, and returns each phase's figures.

    Args:
      config: names the embedder.
      entries: the size up to which the store is filled.
      seconds: how long the load lasts.
      store: a folder or a PostgreSQL URL, which is kept. The default is a temporary folder.
      workers: the proxy's processes.
      python: a command that runs the Python of another version of grpo-jax, to time that version.
      phases: those of `PHASES` to run. Statements are counted only on PostgreSQL.
    """
    if unknown := sorted(set(phases) - set(PHASES)):
        raise InputError(f"There is no phase {unknown[0]!r}. Choose from {', '.join(PHASES)}.")
    with tempfile.TemporaryDirectory() as folder, processes.provider() as direct:
        command = shlex.split(python) if python else [sys.executable]
        if os.sep in command[0]:
            command[0] = str(Path(command[0]).expanduser().absolute())
        store = store or folder
        store = store if "://" in store else str(Path(store).expanduser().absolute())
        version = processes.Version(command, Path(folder))
        bench = _Bench(version, store, config.reuse.embedder, entries, direct, workers)
        found = asyncio.run(bench.run(phases, seconds))
    return {"entries": bench.entries, "workers": workers, "cores": os.cpu_count()} | found


class _Bench:
    def __init__(
        self,
        version: processes.Version,
        store: str,
        embedder: str,
        entries: int,
        direct: str,
        workers: int,
    ) -> None:
        self._version, self._store, self._direct, self._workers = version, store, direct, workers
        self._fill = functools.partial(version.fill, store, embedder)
        self.entries = self._fill()
        self._traffic = Traffic(skip=self.entries)
        if self.entries < entries:
            self.entries = self._fill(self._traffic.successes(entries - self.entries))

    async def run(self, phases: Collection[str], seconds: float) -> dict[str, Any]:
        found = {}
        async with aiohttp.ClientSession(headers=HEADERS, raise_for_status=True) as self._session:
            if set(phases) != {"statements"}:
                async with self._serving(self._store):
                    if "idle" in phases:
                        found["idle"] = await self._idle()
                    if "retraining" in phases:
                        found["retraining"] = await self._retraining()
                    if "load" in phases:
                        found["load"] = await self._load(seconds)
            if "statements" in phases and "://" in self._store:
                found["statements"] = await self._statements()
        return found

    @contextlib.asynccontextmanager
    async def _serving(self, store: str) -> AsyncIterator[None]:
        """Runs a proxy for the length of the block, which begins when it has learned its store."""
        flags = [f"--upstream={self._direct}/v1", f"--store={store}"]
        flags.append(f"--replayable_tools={','.join(tool.name for tool in self._traffic.tools)}")
        flags += [f"--workers={self._workers}"] if self._workers > 1 else []
        with contextlib.ExitStack() as running:
            # In a thread, since the proxy may need the relay in this loop to start and to stop.
            serving = self._version.serve(*flags)
            self._proxy = await asyncio.to_thread(running.enter_context, serving)
            try:
                await self._warm_up()
                yield
            finally:
                await asyncio.to_thread(running.close)

    async def _warm_up(self) -> None:
        """Sends a few episodes at a time, until they no longer start a training or an index."""
        anew = aiohttp.TCPConnector(force_close=True)  # So that every worker gets some.
        session = aiohttp.ClientSession(connector=anew, headers=HEADERS, raise_for_status=True)
        async with session, asyncio.timeout(_TIMEOUT_SECONDS):
            url, clients, waits = self._proxy.url, range(4 * self._workers), list[int]()
            while waits[-2:] != [1, 1] and len(waits) < 10:
                await asyncio.gather(*(self._traffic.send(session, url) for _ in clients))
                waits.append(await self._until_resting())

    async def _until_resting(self) -> int:
        """Waits for a second in which the proxy rests, and returns how many seconds that took."""
        waited, before = 0, -1.0
        while (now := self._proxy.cpu_seconds()) - before > _RESTING_CPU * self._workers:
            waited, before = waited + 1, now
            await asyncio.sleep(1)
        return waited

    async def _idle(self) -> dict[str, Any]:
        """Returns the time that the proxy adds for one client, over a request sent directly."""
        episodes, aside = min(self.entries, _IDLE_EPISODES), Traffic()
        for _ in range(episodes):
            await aside.send(self._session, self._direct, pace=0.001)
        direct = np.median([timing.milliseconds for timing in aside.timings])
        self._traffic.timings, cpu = [], self._proxy.cpu_seconds()
        for _ in range(episodes):
            await self._traffic.send(self._session, self._proxy.url, pace=0.002)
        timings = self._traffic.timings
        cpu_ms = 1000 * (self._proxy.cpu_seconds() - cpu) / len(timings)
        added: dict[str, Any] = {"direct_ms": direct, "cpu_ms_a_request": cpu_ms}
        for turn, place in enumerate(("first_turn", "later_turn")):
            for kind, actions in (("miss", ("regenerate",)), ("hit", ("replay", "adapt"))):
                ours = [t for t in timings if t.turn == turn and t.action in actions]
                median = np.median([t.milliseconds for t in ours]) - direct if ours else None
                added[f"{place}_{kind}"] = {"n": len(ours), "added_ms": median}
        return added

    async def _retraining(self) -> dict[str, Any]:
        """Adds enough successes to cause a training, and times requests until it has ended."""
        await self._until_resting()
        before = await self._trainings()
        self._fill(self._traffic.successes(min(self.entries, _SUCCESSES_TO_RETRAIN)))
        started = time.monotonic()
        with self._clients(_CLIENTS_IN_RETRAINING, _RATE_IN_RETRAINING):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await asyncio.sleep(1)
                while await self._trainings() <= before:
                    await asyncio.sleep(1)
        return _summary(self._traffic.timings, time.monotonic() - started)

    async def _load(self, seconds: float) -> dict[str, Any]:
        """Returns the rate that the proxy keeps up when every client asks again at once."""
        await self._until_resting()
        resident, before = [], await self._trainings()
        cpu, own_cpu, started = self._proxy.cpu_seconds(), time.process_time(), time.monotonic()
        with self._clients(_CLIENTS):
            for tenth in range(1, 11):
                await asyncio.sleep(started + seconds * tenth / 10 - time.monotonic())
                resident.append(round(self._proxy.resident_gb(), 3))
        timings = self._traffic.timings
        return _summary(timings, time.monotonic() - started) | {
            "cpu_ms_a_request": 1000 * (self._proxy.cpu_seconds() - cpu) / len(timings),
            "clients_cpu_ms_a_request": 1000 * (time.process_time() - own_cpu) / len(timings),
            "resident_gb": resident,
            "trainings": await self._trainings() - before,
        }

    async def _statements(self) -> dict[str, float]:
        """Returns what the database gets for a request, with ratings and background work.

        It needs a proxy of its own, since the relay would add to the other phases' delays.
        """
        counts = Counter[str]()
        async with statements.relay(self._store, counts) as url, self._serving(url):
            self._traffic.timings = []
            counts.clear()
            for _ in range(min(self.entries, _COUNTED_EPISODES)):
                await self._traffic.send(self._session, self._proxy.url)
            await self._until_resting()
            each = {name: n / len(self._traffic.timings) for name, n in sorted(counts.items())}
        return {"database_ms": each.pop("database_ns") / 1e6} | each

    @contextlib.contextmanager
    def _clients(self, count: int, rate: float = float("inf")) -> Iterator[None]:
        async def client(number: int) -> None:
            """Sends on a schedule, and catches up so that slow replies do not lighten the load."""
            due = time.monotonic() + number / rate
            while True:
                await asyncio.sleep(due - time.monotonic())
                await self._traffic.send(self._session, self._proxy.url, pace=count / rate / 2)
                due += 2 * count / rate

        self._traffic.timings = []
        tasks = [asyncio.create_task(client(number)) for number in range(count)]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def _trainings(self) -> float:
        """Returns the most trainings of the adapter that any worker reports."""

        async def ask() -> float:
            url, anew = f"{self._proxy.url}/metrics", {"connection": "close"}
            async with aiohttp.request("GET", url, headers=anew) as response:
                return float((await response.text()).split("\ngrpo_jax_trainings ")[1].split()[0])

        return max([await ask() for _ in range(4 * self._workers - 3)])


def _summary(timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    """Returns a phase's figures. A request that bypassed an overloaded memory is an error too."""
    times = [timing.milliseconds for timing in timings if timing.action != "error"]
    served = sum(timing.action not in ("error", "bypass") for timing in timings)
    median, p99, longest = np.quantile(times, [0.5, 0.99, 1])
    return {
        "seconds": seconds,
        "requests_a_second": served / seconds,
        "errors": len(timings) - served,
        "actions": dict(Counter(timing.action for timing in timings)),
        "median_ms": median,
        "p99_ms": p99,
        "longest_ms": longest,
    }
