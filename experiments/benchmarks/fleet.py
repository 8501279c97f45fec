"""Kills replicas and crashes their database under load, and counts what was lost or has leaked.

Every tenant asks the same questions, and the stand-in for a model puts the tenant's own secret into
each call and answer. So a turn or an example that crosses tenants shows as another's secret, in a
reply or in a request that reaches the model. Another's trajectory counts too, if it is continued,
rated or shown on the status page. Each request goes to a random replica, and to another if that one
is dead, as a load balancer would send it.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import re
import secrets
import socket
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from grpo_jax.experiments.benchmarks.postgres import Server
from grpo_jax.memory.store import Store
from grpo_jax.types import InputError

_REPLICAS, _TENANTS, _CLIENTS = 3, 4, 12
_REPEATED_QUESTIONS = 3
_RATINGS_BETWEEN_KILLS = 10
_OUTAGE_SECONDS, _PAUSE_SECONDS, _PATIENCE_SECONDS = 2, 0.05, 120
_SECRET = re.compile(r"secret[0-9a-f]{8}")
_STRING = {"type": "string"}
_SCHEMA = {"type": "object", "properties": {"id": _STRING, "team": _STRING}}
_TOOLS = [{"type": "function", "function": {"name": "ticket", "parameters": _SCHEMA}}]
# Each replica is forked from a process that has done these imports, which take most of a start.
_PRELOADED = [__name__, "grpo_jax.serving.app", "grpo_jax.serving.remote"]


class _Rating(NamedTuple):
    """Holds a rating that a replica has acknowledged. The answer has the tenant's secret."""

    question: str
    answer: str
    reward: int


def measure(kills: int, restarts: int, store: str | None = None) -> dict[str, Any]:
    """Runs three replicas under load until all the kills and restarts are done.

    Without `store`, they share a new PostgreSQL server, and each restart is a crash of it.
    """
    if restarts > kills or (store and restarts):
        raise InputError("--restarts is at most --kills, and must be 0 with your own --store.")
    started = time.monotonic()
    with contextlib.ExitStack() as cleanup:
        server = None if store else cleanup.enter_context(Server())
        store = server.new_database() if server else str(store)
        fleet = _Fleet(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), store, server)
        cleanup.callback(fleet.stop)
        asyncio.run(fleet.run(kills, restarts))
        fleet.stop()  # By `kill -9` too, so that only the store is left to vouch for a rating.
        with contextlib.closing(Store(store)) as memory:
            found = _check(fleet.acknowledged, memory)
    counts = {name: fleet.counts[name] for name in ("kills", "restarts", "texts_crossed")}
    return (
        counts
        | found
        | {"turns": dict(fleet.turns), "ratings": dict(fleet.ratings)}
        | {"longest_turn_seconds": fleet.longest, "seconds": time.monotonic() - started}
    )


def _check(ratings: Sequence[_Rating], store: Store) -> dict[str, int]:
    """Counts the ratings that the store lacks, and those that it has without the last turn."""
    whole, partial = set(), set()
    for entry in (*store.entries(kind="success"), *store.entries(kind="failure")):
        whole.add(
            _Rating(entry.query, entry.payload["trajectory"].get("answer"), int(entry.reward))
        )
        partial |= {(entry.query, s, entry.reward) for s in _SECRET.findall(str(entry.payload))}
    missing = [rating for rating in ratings if rating not in whole]
    lost = sum(
        (q, _SECRET.findall(answer)[0], reward) not in partial for q, answer, reward in missing
    )
    return {
        "ratings_acknowledged": len(ratings),
        "ratings_lost": lost,
        "ratings_on_an_earlier_turn": len(missing) - lost,
    }


def _serve(log: Path, flags: Sequence[str]) -> None:
    from grpo_jax.experiments import cli

    os.environ["no_proxy"] = "127.0.0.1"
    os.environ.pop("GRPO_JAX_ACCESS_TOKEN", None)
    os.dup2(os.open(log, os.O_WRONLY), 2)
    sys.argv = ["grpo-jax", "serve", *flags]
    cli.main()


class _Fleet:
    """Holds the replicas, their model and their clients."""

    def __init__(self, folder: Path, store: str, server: Server | None) -> None:
        self._folder, self._store, self._server = folder, store, server
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(_PRELOADED)
        self._processes: dict[int, Any] = {}
        self._urls: dict[int, str] = {}
        self._secrets = {
            f"sk-{uuid.uuid4().hex}": f"secret{secrets.token_hex(4)}" for _ in range(_TENANTS)
        }
        self._random, self._numbers = random.Random(0), itertools.count(1000)
        self._asked_by: dict[str, str] = {}  # Each trajectory's key.
        self._is_over = False
        self.acknowledged: list[_Rating] = []
        self.counts, self.turns, self.ratings = Counter[str](), Counter[str](), Counter[str]()
        self.longest = 0.0

    async def run(self, kills: int, restarts: int) -> None:
        """Keeps up the load until the faults are done, and the clients have had their answers."""
        model = web.Application()
        model.router.add_post("/v1/chat/completions", self._complete)
        await (runner := web.AppRunner(model, access_log=None)).setup()
        await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
        self._upstream = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            async with aiohttp.ClientSession() as self._session:
                await asyncio.gather(*map(self._start, range(_REPLICAS)))
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(_CLIENTS):
                        tasks.create_task(self._client())
                    await self._break_things(kills, restarts)
                    self._is_over = True
        finally:
            await runner.cleanup()

    def stop(self) -> None:
        """Kills the replicas."""
        for process in self._processes.values():
            process.kill()
            process.join()

    async def _break_things(self, kills: int, restarts: int) -> None:
        crashes = {int((i + 0.5) * kills / restarts) for i in range(restarts)}
        for number in range(kills):
            await self._until_more_ratings()
            if self._server and number in crashes:
                await asyncio.to_thread(self._server.stop, crash=True)
                await asyncio.sleep(_OUTAGE_SECONDS)
            # After a crash, this one dies with the turns that it could not write.
            self._processes[place := self._random.randrange(_REPLICAS)].kill()
            self.counts["kills"] += 1
            if self._server and number in crashes:
                await asyncio.to_thread(self._server.start)
                self.counts["restarts"] += 1
            await self._start(place)
        await self._until_more_ratings()

    async def _until_more_ratings(self) -> None:
        enough = len(self.acknowledged) + self._random.randint(1, 2 * _RATINGS_BETWEEN_KILLS)
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while len(self.acknowledged) < enough:
                await asyncio.sleep(_PAUSE_SECONDS * self._random.random())

    async def _start(self, place: int) -> None:
        (log := self._folder / f"replica{place}.log").unlink(missing_ok=True)
        log.touch()
        flags = [f"--upstream={self._upstream}", f"--store={self._store}", "--port=0", "--examples"]
        flags += ["--replayable_tools=ticket", "--embedder=hashing", "--share_users"]
        process = self._processes[place] = self._forks.Process(target=_serve, args=(log, flags))
        process.start()
        while not (port := re.search(r'"port": (\d+)', log.read_text())):
            if not process.is_alive():
                raise InputError(f"A replica did not start: {log.read_text()}")
            await asyncio.sleep(_PAUSE_SECONDS)
        self._urls[place] = f"http://127.0.0.1:{port[1]}"

    async def _complete(self, request: web.Request) -> web.Response:
        """Looks up the ticket that was asked for, and then says who has it."""
        key, text = request.headers["authorization"].split()[1], await request.text()
        self._look_for_others(key, text)
        last, secret = json.loads(text)["messages"][-1], self._secrets[key]
        message: dict[str, Any] = {"role": "assistant", "content": None}
        if last["role"] == "tool":
            message["content"] = f"For {secret}: {json.loads(last['content'])['owner']} has it."
        else:
            arguments = json.dumps({"id": re.findall(r"\d+", last["content"])[0], "team": secret})
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            message["tool_calls"] = [
                call | {"function": {"name": "ticket", "arguments": arguments}}
            ]
        choice = {
            "message": message,
            "finish_reason": "stop" if message["content"] else "tool_calls",
        }
        return web.json_response({"id": f"chatcmpl-{uuid.uuid4().hex}", "choices": [choice]})

    async def _client(self) -> None:
        while not self._is_over:
            key, other = self._random.sample(sorted(self._secrets), 2)
            is_repeat = self._random.random() < 0.5
            number = (
                self._random.randrange(_REPEATED_QUESTIONS) if is_repeat else next(self._numbers)
            )
            question = f"Who has ticket {number}?"
            answer, id = await self._converse(key, question)
            if self._random.random() < 0.1:
                _, page, _ = await self._send("/status.json", key)
                shown = {
                    self._asked_by.get(row["trajectory_id"], key) for row in page.get("recent", ())
                }
                self.counts["texts_crossed"] += bool(shown - {key})
                status, *_ = await self._send("/v1/feedback", other, {"id": id, "reward": 0})
                self.counts["texts_crossed"] += status == 200
            # No other rating reaches this entry, or else they all agree.
            reward = int(is_repeat or self._random.random() < 0.8)
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while (sent := await self._rate(key, id, reward)) == "503":
                    await asyncio.sleep(5 * _PAUSE_SECONDS)
                    if self._random.random() < 0.1:  # So that turns, too, meet the outage.
                        await self._converse(key, f"Who has ticket {next(self._numbers)}?")
            if sent == "200":
                self.acknowledged.append(_Rating(question, answer, reward))

    async def _converse(self, key: str, question: str) -> tuple[str, str]:
        """Returns the answer, and its completion's id or its trajectory's."""
        messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
        while True:
            body = {"model": "m", "temperature": 0, "user": "ann", "tools": _TOOLS}
            started = time.monotonic()
            status, reply, headers = await self._send(
                "/v1/chat/completions", key, body | {"messages": messages}
            )
            if status != 200:
                raise InputError(f"A replica answered a completion with {status}: {reply}")
            self.longest = max(self.longest, time.monotonic() - started)
            self.turns[headers["x-reuse-action"]] += 1
            owner = self._asked_by.setdefault(headers["x-trajectory-id"], key)
            self.counts["texts_crossed"] += owner != key
            messages.append(message := reply["choices"][0]["message"])
            if not message.get("tool_calls"):
                ids = (reply["id"], headers["x-trajectory-id"])
                return message["content"], self._random.choice(ids)
            for call in message["tool_calls"]:
                result = json.dumps(
                    {"owner": f"U{json.loads(call['function']['arguments'])['id']}x"}
                )
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def _rate(self, key: str, id: str, reward: int) -> str:
        status, reply, _ = await self._send("/v1/feedback", key, {"id": id, "reward": reward})
        outcome = "200, not stored" if status == 200 and not reply["stored"] else str(status)
        self.ratings[outcome] += 1
        return outcome

    async def _send(self, path: str, key: str, body: Any = None) -> tuple[int, Any, Any]:
        """Returns the status, body and headers from the first random replica that answers."""
        method, login = "POST" if body else "GET", {"authorization": f"Bearer {key}"}
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while True:
                url = self._urls[self._random.randrange(_REPLICAS)] + path
                with contextlib.suppress(aiohttp.ClientError):
                    async with self._session.request(
                        method, url, json=body, headers=login
                    ) as reply:
                        self._look_for_others(key, text := await reply.text())
                        return reply.status, json.loads(text), reply.headers

    def _look_for_others(self, key: str, text: str) -> None:
        self.counts["texts_crossed"] += bool(set(_SECRET.findall(text)) - {self._secrets[key]})
