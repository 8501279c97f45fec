"""Generates episodes of one call and an answer, to fill a store and to send to the proxy."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import aiohttp

from grpo_jax.clients.openai_wire import write_message, write_request
from grpo_jax.experiments.benchmarks.reuse import near_misses
from grpo_jax.experiments.benchmarks.reuse.streams import GoldCall, tools_for
from grpo_jax.reuse.steps import Call, write_turn
from grpo_jax.types import Conversation, Message, Options, Trajectory

MODEL, KEY = "stand-in", "bench"
HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
_UNFAMILIAR = 0.25  # The share of queries that memory has no program for.


@dataclass(frozen=True)
class Timing:
    """Holds how long one request took, and who wrote its turn."""

    turn: int
    action: str  # Empty if the request did not go through the proxy, and "error" if it failed.
    milliseconds: float


class Traffic:
    """Generates episodes with distinct queries, and collects the `timings` of those it sends.

    The queries always come in the same order. It leaves out the first `skip`, which a store that
    has been used before already holds.
    """

    def __init__(self, skip: int = 0) -> None:
        self.timings: list[Timing] = []
        self._rng = random.Random(skip)
        self._queries = itertools.islice(near_misses.distinct(random.Random(0)), skip, None)
        sample = itertools.islice(near_misses.distinct(random.Random(0)), 200)
        self.tools = tuple(tools_for([_for_customer(request.gold, "") for request in sample]))
        self._sent_tools = write_request(MODEL, (), self.tools, Options())["tools"]

    def successes(self, n: int) -> Iterator[Trajectory]:
        """Yields `n` episodes to store."""
        for request in itertools.islice(self._queries, n):
            yield Trajectory((Conversation(self._episode(request), self.tools),))

    async def send(self, session: aiohttp.ClientSession, url: str, pace: float = 0.0) -> None:
        """Sends one new episode, with `pace` seconds from each request to the next.

        It is rated 1 if the model wrote part of it.
        """
        request = next(self._queries)
        if self._rng.random() < _UNFAMILIAR:
            odd = "".join(self._rng.choices("bcdfghklmnprstaeiou", k=7))
            request = replace(request, query=f"{request.query}, but not {odd}")
        system, query, call, result, answer = map(write_message, self._episode(request))
        del call["tool_calls"][0]["id"]  # The provider gives it a new one.
        messages, actions = [system, query], []
        for turn, said in enumerate((call, answer)):
            fields = {"model": MODEL, "messages": messages, "tools": self._sent_tools}
            body = json.dumps(fields | {"metadata": {"say": json.dumps(said)}}).encode()
            started = time.perf_counter()
            try:
                async with session.post(f"{url}/v1/chat/completions", data=body) as response:
                    message = json.loads(await response.read())["choices"][0]["message"]
            except (aiohttp.ClientError, TimeoutError):
                self.timings.append(Timing(turn, "error", 0))
                return
            seconds, id = time.perf_counter() - started, response.headers.get("x-trajectory-id")
            actions.append(response.headers.get("x-reuse-action", ""))
            self.timings.append(Timing(turn, actions[-1], 1000 * seconds))
            calls = message.get("tool_calls", ())
            messages += [message, *(result | {"tool_call_id": c["id"]} for c in calls)]
            if turn and "regenerate" in actions:
                await self._rate(session, url, id)
            if (pause := started + pace - time.perf_counter()) > 0:
                await asyncio.sleep(pause)

    async def _rate(self, session: aiohttp.ClientSession, url: str, id: str | None) -> None:
        try:
            async with session.post(f"{url}/v1/feedback", json={"trajectory_id": id, "reward": 1}):
                pass
        except (aiohttp.ClientError, TimeoutError):
            self.timings.append(Timing(2, "error", 0))

    def _episode(self, request: GoldCall) -> tuple[Message, ...]:
        """Returns an episode whose call and answer may both cross to another customer and time.

        All times lie in one hour, so a store that is kept behaves the same on any day.
        """
        now = "2026-03-02T09:{:02}:{:02}Z".format(*divmod(self._rng.randrange(3600), 60))
        customer = f"C-{self._rng.randrange(10**5, 10**6)}"
        call = write_turn((_for_customer(request.gold, customer),))
        found = f"R{self._rng.randrange(10**6)}x"
        return (
            Message("system", f"You are an assistant. It is {now}. Customer id: {customer}."),
            Message("user", request.query),
            call,
            Message("tool", json.dumps({"record": found}), tool_call_id=call.tool_calls[0].id),
            Message("assistant", found),
        )


def _for_customer(call: Call, customer: str) -> Call:
    return Call(call.name, call.arguments | {"customer": customer})
