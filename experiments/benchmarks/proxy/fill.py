"""Stores the episodes on standard input as successes, and prints the size of the store.

    python fill.py STORE EMBEDDER MODEL KEY < trajectories.jsonl

It runs under the Python of the proxy that is timed, so each version of grpo-jax writes its own
format. The episodes go to the partition of requests for MODEL with the API key KEY.
"""

import contextlib
import itertools
import json
import sys
import time

from grpo_jax.experiments.benchmarks.reuse.synthetic import Synthetic
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.records import Record
from grpo_jax.memory.store import Store
from grpo_jax.records import from_data
from grpo_jax.reuse.episodes import to_entry
from grpo_jax.serving.tenants import Tenants
from grpo_jax.types import InputError, Trajectory


def _fill(path: str, embedder: str, model: str, key: str) -> int:
    with contextlib.closing(Store(path)) as store:
        oldest = next(store.records(), None)
        if oldest and oldest.entry.payload.get("model") != model:
            raise InputError("It holds other episodes than the benchmark's. Name an empty one.")
        if not (first := sys.stdin.readline()):
            return sum(store.counts().values())
    context = Tenants().of([("authorization", f"Bearer {key}")]).scope({}, (), "")
    episodes = (from_data(Trajectory, json.loads(s)) for s in itertools.chain([first], sys.stdin))
    entries = (to_entry(episode, context, model, 1.0) for episode in episodes)
    with contextlib.closing(Store(path, Synthetic(load_embedder(embedder)))) as store:
        store.add_records(Record(entry, time.time(), time.time()) for entry in entries)
        return sum(store.counts().values())


if __name__ == "__main__":
    try:
        print(_fill(*sys.argv[1:]))
    except InputError as error:
        sys.exit(str(error))
