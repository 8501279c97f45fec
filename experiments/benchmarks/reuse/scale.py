"""Measures how long a decision takes in a large store, and how many neighbours ScaNN finds."""

import contextlib
import itertools
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks import machine
from grpo_jax.experiments.benchmarks.reuse import near_misses
from grpo_jax.experiments.benchmarks.reuse.streams import tools_for
from grpo_jax.experiments.benchmarks.reuse.synthetic import Synthetic
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.records import Record
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import SUCCESS, to_entry
from grpo_jax.reuse.steps import write_turn
from grpo_jax.training.policy import start_jax
from grpo_jax.types import Conversation, Message, Trajectory

_TIMED, _CHECKED = 1000, 100
_MODEL = "stand-in"


def measure(config: ConfigDict, entries: int) -> dict[str, Any]:
    """Fills a store with generated episodes, and returns latency, recall and peak memory."""
    start_jax(config.system)
    embedder = load_embedder(config.reuse.embedder)
    requests = near_misses.distinct(random.Random(0))
    timed = list(itertools.islice(requests, _TIMED))
    tools = tuple(tools_for([request.gold for request in timed]))

    def records() -> Iterator[Record]:
        for request in itertools.islice(requests, entries):
            messages = (Message("user", request.query), write_turn((request.gold,)))
            entry = to_entry(Trajectory((Conversation(messages, tools),)), {}, _MODEL, 1.0)
            yield Record(entry, time.time(), time.time())

    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(Store(folder, Synthetic(embedder))) as store:
            store.add_records(records())
            ((partition, _),) = store.counts()
        with _peak_gb() as peak, contextlib.closing(Reuse(Store(folder, embedder))) as reuse:
            started = time.perf_counter()
            reuse.store.wait_for_index(partition, SUCCESS)
            indexed = time.perf_counter()
            reuse.prepare([], tools, _MODEL)
            reuse.wait()
            learned, seconds, served = time.perf_counter(), [], 0
            for request in timed:
                before = time.perf_counter()
                decision = reuse.decide([Message("user", request.query)], tools, _MODEL)
                seconds.append(time.perf_counter() - before)
                served += decision.message is not None
            queries = [request.query for request in timed[:_CHECKED]]
            found = [reuse.store.nearest(partition, SUCCESS, query, 10) for query in queries]
        with contextlib.closing(Store(folder, embedder, exact_below=entries + 1)) as exact:
            truth = [exact.nearest(partition, SUCCESS, query, 10) for query in queries]
    return {
        "entries": entries,
        "machine": machine.describe(),
        "median_ms": 1000 * statistics.median(seconds),
        "p99_ms": 1000 * float(np.quantile(seconds, 0.99)),
        "served": served / len(timed),
        "recall_at_10": statistics.fmean(
            len(dict(a).keys() & dict(b).keys()) / len(b) for a, b in zip(found, truth, strict=True)
        ),
        "seconds_to_index": indexed - started,
        "seconds_to_learn": learned - indexed,
        "peak_gb": peak[0],
    }


@contextlib.contextmanager
def _peak_gb() -> Iterator[list[float]]:
    """Yields a list that holds the peak resident GB, sampled to include ScaNN's subprocess."""
    peak, done, us = [0.0], threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.25):
            with contextlib.suppress(psutil.Error):
                resident = sum(process.memory_info().rss for process in [us, *us.children()])
                peak[0] = max(peak[0], resident / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
