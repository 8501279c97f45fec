"""Runs every system on every order of a stream, and pools the orders."""

import concurrent.futures
import csv
import functools
import json
import multiprocessing
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grpo_jax.experiments.benchmarks import peers
from grpo_jax.experiments.benchmarks.reuse import near_misses, public, serve, shop, systems
from grpo_jax.experiments.benchmarks.reuse.streams import MakeStream, Stream
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.reporting import intervals
from grpo_jax.reporting.progress import progress
from grpo_jax.reuse.steps import Episode
from grpo_jax.training.policy import start_jax
from grpo_jax.types import InputError

_GENERATED = {"shop": shop.shop, "near_misses": near_misses.near_misses}
_PUBLIC: dict[str, Callable[[Path, int], Stream]] = {
    "snips": public.snips,
    "snips_lower": functools.partial(public.snips, lower=True),
    "hwu64": public.requests,
    "requests": public.requests,
    "geoquery": public.geoquery,
    "paws": public.paws,
    "drift": public.drift,
    "noisy_drift": public.noisy_drift,
}
# The baselines' thresholds are common defaults, not chosen from any result.
_DIALS = {"exact": [1.0], "cosine": [0.8, 0.9, 0.95], "gptcache": [0.8], "fixed": [0.9]}

_Run = tuple[str, float, int]  # A system, its dial, and the order's seed.


def compare(
    name: str,
    data: str | None,
    config: ConfigDict,
    budgets: Sequence[float],
    orders: int,
    beside: Sequence[str],
    beside_orders: int | None = None,
) -> dict[str, Any]:
    """Runs the learned policy and the baselines on a stream, and returns the pooled scores.

    A system's "dial" is its error budget or its threshold.

    Args:
      name: the stream.
      data: the folder with its data set, if it needs one.
      config: gives the embedder, the audit rate and the first seed.
      budgets: the error budgets to run the learned policy at.
      orders: how many seeded orders of the stream to serve.
      beside: the names of the baselines.
      beside_orders: fewer orders for the baselines.
    """
    make = _stream(name, data)
    dials = _DIALS | {"learned": list(budgets), "replay": list(budgets[:1])}
    if unknown := set(beside) - dials.keys():
        raise InputError(f"There is no baseline {min(unknown)!r}, only {', '.join(dials)}.")
    if "gptcache" in beside and name in ("shop", "noisy_drift"):
        raise InputError("GPTCache is run only on streams of single turns without feedback.")
    seeds = range(config.seed, config.seed + orders)
    runs = [
        (system, dial, seed)
        for system in dict.fromkeys(["learned", *beside])
        for dial in dials[system]
        for seed in (seeds if system == "learned" else seeds[:beside_orders])
    ]
    try:
        queries = {request.query for seed in seeds for request in make(seed).requests}
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(f"Cannot read {name} from {data}: {error}") from None
    start_jax(config.system)
    embedder = systems.Embedded.of(load_embedder(config.reuse.embedder), queries)
    if "gptcache" in beside:
        peers.install("gptcache", config)

    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # A core to a run.
    workers = min(os.cpu_count() or 1, len(runs))
    scores = defaultdict(list)
    with (
        concurrent.futures.ProcessPoolExecutor(
            workers, multiprocessing.get_context("spawn")
        ) as pool,
        progress(name, len(runs)) as advance,
    ):
        found = pool.map(functools.partial(_run, make, embedder, config), runs)
        for (system, dial, _), score in zip(runs, found, strict=True):
            scores[system, dial].append(score)
            advance()
    return {
        "stream": name,
        "upstream": "a stand-in that returns known calls, not a model",
        "orders": list(seeds),
        "systems": [{"system": s, "dial": d, **_pool(each)} for (s, d), each in scores.items()],
    }


def _stream(name: str, data: str | None) -> MakeStream:
    if name in _GENERATED:
        return _GENERATED[name]
    if name not in _PUBLIC:
        raise InputError(f"There is no stream {name!r}, only {', '.join(_PUBLIC | _GENERATED)}.")
    if not data or not Path(data).expanduser().is_dir():
        raise InputError(f"The stream {name} needs --data=FOLDER, holding the data set.")
    return functools.partial(_PUBLIC[name], Path(data).expanduser())


def _run(
    make: MakeStream, embedder: systems.Embedded, config: ConfigDict, run: _Run
) -> dict[str, Any]:
    start_jax(config.system)
    system, dial, seed = run
    stream = make(seed)
    with tempfile.TemporaryDirectory() as name:
        if system == "gptcache":
            return serve.score(stream, _gptcache(stream, embedder, dial, config, Path(name)))
        built = systems.build(system, dial, embedder, Path(name), seed, config.reuse.audit_rate)
        score = serve.score(stream, serve.serve(stream, built, seed))
        return score | {"stats": built.reuse.stats() if isinstance(built, systems.Ours) else {}}


def _gptcache(
    stream: Stream, embedder: systems.Embedded, threshold: float, config: ConfigDict, folder: Path
) -> list[serve.Scorecard]:
    """Runs GPTCache in its own environment, and scores the earlier query that it picks for each."""
    queries = [request.query for request in stream.requests]
    np.save(folder / "vectors.npy", embedder.embed(queries))
    (folder / "queries.json").write_text(json.dumps(queries))
    held_out = [serve.is_held_out(stream, request) for request in stream.requests]
    (folder / "held_out.json").write_text(json.dumps(held_out))
    peers.run("gptcache", config, "gptcache_stream.py", folder, threshold)
    rows = []
    for request, hit in zip(
        stream.requests, json.loads((folder / "hits.json").read_text()), strict=True
    ):
        start = Episode(request.query)
        turn = "" if hit is None else stream.requests[hit].upstream(start)
        wrong = hit is not None and not request.is_right(start, turn)
        rows.append(serve.Scorecard(1, int(hit is not None), wrong=wrong, first=turn))
    return rows


def _pool(scores: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sums one system's scores over the orders.

    A query that comes again, in one order or in another, tends to fare the same. So the intervals
    treat each distinct query as one cluster.
    """

    def total(tallies: Sequence[dict[str, Any]]) -> dict[str, int]:
        counts = Counter[str]()
        for tally in tallies:
            counts.update({k: v for k, v in tally.items() if isinstance(v, int)})
        return dict(counts)

    def share(name: str) -> list[float]:
        if not (pairs := [pair for score in scores for pair in score["by_query"][name]]):
            return [0, 0, 1]
        queries, values = zip(*pairs, strict=True)
        return list(intervals.share(values, queries))

    counts = total(scores)
    served, wrong = share("served"), share("wrong")
    kinds = dict.fromkeys(kind for score in scores for kind in score["probes"])
    return {
        "n": counts["n"],
        "served": served[0],
        "served_interval": served[1:],
        "wrong": wrong[0],
        "wrong_interval": wrong[1:],
        "model_calls_saved": counts["turns_saved"] / counts["turns"],
        "answers_served": counts["answers_served"] / counts["n"],
        "by_order": [{k: s[k] for k in ("served", "wrong", "first_adapted")} for s in scores],
        "over_time": [total(w) for w in zip(*(s["over_time"] for s in scores), strict=False)],
        "probes": {kind: total([s["probes"].get(kind, {}) for s in scores]) for kind in kinds},
        "stats": total([score.get("stats", {}) for score in scores]),
    }
