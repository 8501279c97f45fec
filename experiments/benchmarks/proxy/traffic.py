"""Generates episodes of one call and an answer, to fill a store and to send to the proxy."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import aiohttp

from grpo_jax.clients.openai_wire import write_message, write_request
from grpo_jax.experiments.benchmarks.reuse import near_misses
from grpo_jax.experiments.benchmarks.reuse.streams import GoldCall, tools_for
from grpo_jax.memory.records import Record
from grpo_jax.reuse.episodes import to_entry
from grpo_jax.reuse.steps import Call, write_turn
from grpo_jax.serving.tenants import Tenants
from grpo_jax.types import Conversation, Message, Options, Trajectory

HEADERS = {"authorization": "Bearer bench"}
_MODEL = "stand-in"
_UNFAMILIAR = 0.25  # The share of queries that memory has no program for.


@dataclass(frozen=True)
class Timing:
    """Holds how long one request took, and who wrote its turn."""

    turn: int
    action: str  # Empty if the request did not go through the proxy, and "error" if it failed.
    milliseconds: float


@dataclass
class Traffic:
    """Generates episodes with distinct queries, and collects the `timings` of those it sends."""

    rng: random.Random
    timings: list[Timing] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._queries = near_misses.distinct(self.rng)
        sample = itertools.islice(near_misses.distinct(random.Random(0)), 200)
        self.tools = tuple(tools_for([_for_customer(request.gold, "") for request in sample]))

    def records(self, n: int) -> Iterator[Record]:
        """Yields `n` successes, in the partition that `send` asks in."""
        context = Tenants().of(list(HEADERS.items())).scope({}, (), "")
        for request in itertools.islice(self._queries, n):
            conversation = Conversation(self._episode(request), self.tools)
            entry = to_entry(Trajectory((conversation,)), context, _MODEL, 1.0)
            yield Record(entry, time.time(), time.time())

    async def send(self, session: aiohttp.ClientSession, url: str, pace: float = 0.0) -> None:
        """Sends one new episode, with `pace` seconds from each request to the next.

        It is rated 1 if the model wrote part of it.
        """
        request = next(self._queries)
        if self.rng.random() < _UNFAMILIAR:
            odd = "".join(self.rng.choices("bcdfghklmnprstaeiou", k=7))
            request = replace(request, query=f"{request.query}, but not {odd}")
        system, query, call, result, answer = self._episode(request)
        tools = write_request(_MODEL, (), self.tools, Options())["tools"]
        messages, actions, id = [write_message(system), write_message(query)], [], None
        for turn, said in enumerate((call, answer)):
            body = {"model": _MODEL, "messages": messages, "tools": tools}
            body["metadata"] = {"say": json.dumps(write_message(said))}
            started = time.perf_counter()
            try:
                async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                    message = (await response.json())["choices"][0]["message"]
            except (aiohttp.ClientError, TimeoutError):
                self.timings.append(Timing(turn, "error", 0))
                return
            seconds, id = time.perf_counter() - started, response.headers.get("x-trajectory-id")
            actions.append(response.headers.get("x-reuse-action", ""))
            self.timings.append(Timing(turn, actions[-1], 1000 * seconds))
            calls = message.get("tool_calls", ())
            messages += [
                message,
                *(write_message(replace(result, tool_call_id=c["id"])) for c in calls),
            ]
            if turn and "regenerate" in actions:
                await self._rate(session, url, id)
            await asyncio.sleep(max(started + pace - time.perf_counter(), 0))

    async def _rate(self, session: aiohttp.ClientSession, url: str, id: str | None) -> None:
        try:
            async with session.post(f"{url}/v1/feedback", json={"trajectory_id": id, "reward": 1}):
                pass
        except (aiohttp.ClientError, TimeoutError):
            self.timings.append(Timing(2, "error", 0))

    def _episode(self, request: GoldCall) -> tuple[Message, ...]:
        """Returns an episode whose call and answer may both cross to another customer and time."""
        now, customer = time.strftime("%Y-%m-%dT%H:%M:%SZ"), f"C-{self.rng.randrange(10**5, 10**6)}"
        call = write_turn((_for_customer(request.gold, customer),))
        found = f"R{self.rng.randrange(10**6)}x"
        return (
            Message("system", f"You are an assistant. It is {now}. Customer id: {customer}."),
            Message("user", request.query),
            call,
            Message("tool", json.dumps({"record": found}), tool_call_id=call.tool_calls[0].id),
            Message("assistant", found),
        )


def _for_customer(call: Call, customer: str) -> Call:
    return Call(call.name, call.arguments | {"customer": customer})
