"""Replays recorded conversations through one proxy, and through three replicas on PostgreSQL.

Each request and each rating goes to a random replica. Both sides start empty, meet the log in the
same order, and are scored on its last 30%, by the rules of `grpo-jax estimate`. A log that repeats
its tasks overstates both savings, so read only their difference.
"""

import contextlib
import json
import logging
import random
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import httpx

from grpo_jax.clients.openai_wire import read_message
from grpo_jax.data.conversations import Fields, LoggedConversation
from grpo_jax.experiments.benchmarks.postgres import Server
from grpo_jax.experiments.benchmarks.proxy import processes
from grpo_jax.experiments.benchmarks.proxy.traffic import HEADERS, MODEL
from grpo_jax.runs import estimate
from grpo_jax.types import InputError, Message

_REPLICAS = 3
_QUIET_SECONDS, _QUIET_CPU_SECONDS = 0.15, 0.025  # For each proxy, which polls its store.

_log = logging.getLogger(__name__)


def measure(
    log: Sequence[LoggedConversation],
    replayable: Collection[str],
    seeds: Iterable[int],
    embedder: str,
) -> dict[str, Any]:
    """Returns what "one" proxy and the "replicas" saved, in each seed's order and in all."""
    if not replayable:
        raise InputError("replicas needs --replayable_tools, the tools that memory may call.")
    found: dict[str, list[dict[str, int]]] = {"one": [], "replicas": []}
    with Server() as server, processes.provider() as upstream:
        flags = [f"--upstream={upstream}/v1", f"--embedder={embedder}"]
        flags.append(f"--replayable_tools={','.join(replayable)}")
        for seed in seeds:
            order = random.Random(seed).sample(log, len(log))
            with tempfile.TemporaryDirectory() as folder:
                sides = {"one": (folder, 1), "replicas": (server.new_database(), _REPLICAS)}
                for side, (store, count) in sides.items():
                    found[side].append(
                        _play(order, replayable, [*flags, f"--store={store}"], count)
                    )
                    _log.info("Order %d, %s: %s", seed, side, found[side][-1])
    return {
        side: {
            "share_saved": sum(x["calls_saved"] for x in runs) / sum(x["calls"] for x in runs),
            "orders": runs,
        }
        for side, runs in found.items()
    }


def _play(
    log: Sequence[LoggedConversation], replayable: Collection[str], flags: Sequence[str], count: int
) -> dict[str, int]:
    with contextlib.ExitStack() as cleanup:
        proxies = []
        for _ in range(count):
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            version = processes.Version([sys.executable], folder)
            proxies.append(cleanup.enter_context(version.serve(*flags)))
        client = cleanup.enter_context(httpx.Client(headers=HEADERS, timeout=60, trust_env=False))
        balancer = _Balancer(proxies, client)
        replay = estimate.Replay(balancer, replayable, log)
        tallies = [replay.run(conversation, estimate.ASSUMED_PRICE) for conversation in log]
    last = estimate.figures_of(estimate.last_of(tallies))
    counts = {name: last[name] for name in ("calls", "calls_saved", "reads", "reads_wasted")}
    return counts | {"ratings": balancer.ratings, "ratings_refused": balancer.refused}


class _Balancer:
    """Implements `estimate.Front` over HTTP, with a random proxy for each request."""

    def __init__(self, proxies: Sequence[processes.Running], client: httpx.Client) -> None:
        self._proxies, self._client, self._random = proxies, client, random.Random(0)
        self._trajectory = ""
        self.ratings = self.refused = 0

    def turn(self, request: Fields, recorded: Fields) -> Message | None:
        told = {"model": MODEL, "metadata": {"say": json.dumps(recorded)}}
        reply = self._post("/v1/chat/completions", {**request, **told}).raise_for_status()
        self._trajectory = reply.headers["x-trajectory-id"]
        if reply.headers["x-reuse-action"] not in ("replay", "adapt"):
            return None
        return read_message(reply.json()["choices"][0]["message"])

    def end_round(self) -> None:
        """Does nothing, since a proxy sees that by itself."""

    def end(self, reward: float | None) -> None:
        if reward is not None and self._trajectory:
            rating = {"trajectory_id": self._trajectory, "reward": reward}
            self.ratings += 1
            self.refused += not self._post("/v1/feedback", rating).json().get("stored")
        self._trajectory = ""
        self._wait_for_learning()

    def _post(self, path: str, body: Fields) -> httpx.Response:
        return self._client.post(self._random.choice(self._proxies).url + path, json=body)

    def _wait_for_learning(self) -> None:
        """Waits until the proxies are idle, since a replay is far faster than real traffic."""
        while True:
            before = [proxy.cpu_seconds() for proxy in self._proxies]
            time.sleep(_QUIET_SECONDS)
            used = (p.cpu_seconds() - x for p, x in zip(self._proxies, before, strict=True))
            if max(used) < _QUIET_CPU_SECONDS:
                return
