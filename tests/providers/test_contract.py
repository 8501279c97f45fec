"""Runs one conversation with two calls against every quirk, and through every client.

The proxy and `MemoryClient` run it plain and streamed: from the model, from memory, and handed over
midway. To add a quirk, add a row to quirks.py. It also runs against a real server that calls tools:

    llama-server -m granite-4.0-350m-Q8_0.gguf --jinja -c 4096 --port 8080 &
    GRPO_JAX_TEST_URL=http://127.0.0.1:8080/v1 pytest tests/providers -k real_server

Set GRPO_JAX_TEST_MODEL and GRPO_JAX_TEST_KEY too if the server needs a model's name or a key.
"""

import asyncio
import contextlib
import functools
import json
import os
import urllib.parse
from dataclasses import dataclass, field, replace

import openai
import pytest

from grpo_jax.api import MemoryClient
from grpo_jax.clients.openai_chat import OpenAIChat
from grpo_jax.clients.openai_wire import read_tool
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.serving.app import build_app
from grpo_jax.serving.ledger import Ledger
from grpo_jax.serving.remote import Remote
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenants
from grpo_jax.types import Message, Options, ToolCall
from tests.providers import mock
from tests.providers.quirks import QUIRKS, Quirk
from tests.serving.stack import serving

QUESTION = "Look up the stock of bolts and the stock of nuts, and tell me both numbers."
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
FUNCTION = {"name": "stock", "description": "Gives the stock of one item.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
FULL = {"bolts": "bolts: 40", "nuts": "nuts: 12"}
CHANGED = {"bolts": "bolts: none left until day 73", "nuts": "nuts: 12"}
MAX_TURNS = 4
REAL = Quirk("real", "server")


@dataclass(frozen=True)
class Server:
    quirk: Quirk
    url: str
    model: str = "m"
    key: str = mock.KEY
    answers: tuple = ("Plenty of both.", "Some are sold out.")  # What they hold, by the stock.


@dataclass
class Episode:
    answer: str = ""
    id: str = ""
    looked_up: list = field(default_factory=list)
    from_memory: list = field(default_factory=list)  # For each turn.


@pytest.fixture(scope="module")
def provider():
    provider = mock.Provider()
    with serving(provider.app) as provider.url:
        yield provider


@pytest.fixture(params=[*QUIRKS, REAL], ids=str)
def server(request, provider, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    if (quirk := request.param) is not REAL:
        provider.behave(quirk)
        return Server(quirk, f"{provider.url}{quirk.path}?{quirk.query}".rstrip("?"))
    if not (url := os.environ.get("GRPO_JAX_TEST_URL")):
        pytest.skip("GRPO_JAX_TEST_URL names no real server")
    model, key = (os.environ.get(f"GRPO_JAX_TEST_{name}", "none") for name in ("MODEL", "KEY"))
    return Server(quirk, url, model, key, ("40", "73"))


@functools.cache
def connections():
    return openai.DefaultHttpxClient()  # Each new one takes a while to load its certificates.


def sdk(server, url):
    url, _, query = url.partition("?")
    return openai.OpenAI(
        base_url=url,
        api_key=server.key,
        default_headers={"api-key": server.key} if server.quirk.key_header == "api-key" else {},
        default_query=dict(urllib.parse.parse_qsl(query)),
        max_retries=0,
        http_client=connections(),
    )


@contextlib.contextmanager
def through_the_proxy(server, folder):
    """Gives a client and a function that rates a completion as good."""
    upstream, route = server.url, ""
    if "/deployments/" in upstream:  # Azure's SDK adds the deployment and the version itself.
        upstream, *route = upstream.partition("/deployments/")
    reuse = Reuse(Store(folder, "hashing"), error_budget=0.1, audit_rate=0)
    service = Service(reuse, Ledger(folder), replayable_tools=["stock"], timeout=60)
    with serving(build_app(service, Remote(upstream), Tenants())) as url:

        def rate(id):
            rating = {"trajectory_id": id, "reward": 1}
            sdk(server, f"{url}/v1").post("/feedback", body=rating, cast_to=object)
            reuse.wait()

        yield sdk(server, f"{url}/v1{''.join(route)}"), rate


@contextlib.contextmanager
def through_memory_client(server, folder):
    settings = {"replayable_tools": ["stock"], "embedder": "hashing", "audit_rate": 0}
    client = MemoryClient(sdk(server, server.url), folder, error_budget=0.1, **settings)

    def rate(id):
        client.feedback(id, 1)
        client.wait()

    with contextlib.closing(client):
        yield client, rate


def joined(chunks):
    """Returns a stream's id and message, as an agent that knows its provider would join them."""
    id, message, calls = "", {"role": "assistant", "content": ""}, []
    for chunk in chunks:
        id = chunk.id or id
        delta = chunk.choices[0].delta if chunk.choices else None
        fields = delta.to_dict(warnings=False, exclude_none=True) if delta else {}
        for piece in fields.pop("tool_calls", ()):
            if piece.get("id"):
                calls.append({"function": {"name": "", "arguments": ""}})
            for name, text in piece.pop("function", {}).items():
                calls[-1]["function"][name] += text
            calls[-1] |= {name: value for name, value in piece.items() if name != "index"}
        for name, value in fields.items():
            if isinstance(value, str) and name != "role":
                message[name] = message.get(name, "") + value
            elif name != "content":
                message[name] = value
    return id, message | ({"tool_calls": calls} if calls else {})


def converse(client, server, stream, stock):
    """Runs an agent that sends each turn back as it came."""
    messages, episode = [{"role": "user", "content": QUESTION}], Episode()
    for _ in range(MAX_TURNS):
        reply = client.chat.completions.create(
            model=server.model, messages=messages, tools=[TOOL], temperature=0, stream=stream
        )
        if stream:
            episode.id, message = joined(reply)
        else:
            episode.id = reply.id
            message = reply.choices[0].message.to_dict(warnings=False) if reply.choices else {}
        episode.from_memory.append(str(episode.id).startswith("chatcmpl-memory-"))
        if not message.get("tool_calls"):
            text = message.get("content") or ""
            episode.answer = text if isinstance(text, str) else text[-1]["text"]
            return episode
        messages.append(message)
        for call in message["tool_calls"]:
            episode.looked_up.append(item := json.loads(call["function"]["arguments"])["item"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": stock[item]})
    pytest.fail(f"There was no answer in {MAX_TURNS} turns.")


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("through", [through_the_proxy, through_memory_client])
def test_a_conversation_works_with_memory(server, through, stream, tmp_path):
    quirk, (plenty, sold_out) = server.quirk, server.answers
    with through(server, tmp_path) as (client, rate):
        if quirk.fails:
            with contextlib.suppress(openai.APIError):  # The SDK raises it in a stream only.
                assert not converse(client, server, stream, FULL).answer
        if quirk.breaks:  # Even if it is rated as good, it must not be served below.
            broken = converse(client, server, stream, FULL)
            assert broken.answer == plenty[:4]
            rate(broken.id)

        first = converse(client, server, stream, FULL)
        assert plenty in first.answer and first.looked_up == ["bolts", "nuts"]
        assert not any(first.from_memory[-1:] if quirk.breaks else first.from_memory)
        rate(first.id)

        again = converse(client, server, stream, FULL)
        assert (again.answer, again.looked_up) == (first.answer, first.looked_up)
        assert all(again.from_memory) or quirk.needs_own_turns

        handed_over = converse(client, server, stream, CHANGED)
        assert sold_out in handed_over.answer and set(handed_over.looked_up) == {"bolts", "nuts"}
        assert handed_over.from_memory[0] or quirk.needs_own_turns
        assert not handed_over.from_memory[-1]


@pytest.mark.parametrize("opening", ["the model", "another writer", "broken arguments"])
def test_a_conversation_works_through_the_remote_client(server, opening, monkeypatch):
    monkeypatch.setenv("KEY_OF_THE_TEST", server.key)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    model, tools = OpenAIChat(server.model, server.url, "KEY_OF_THE_TEST"), [read_tool(TOOL)]
    messages = [Message("user", QUESTION)]

    def next_turn():
        return asyncio.run(model.complete(messages, tools, Options(temperature=0)))

    if opening == "another writer":  # Such as a demonstration in Memento's prompt.
        call = ToolCall("call_memory_0", "stock", '{"item": "bolts"}')
        messages += [Message("assistant", tool_calls=(call,))]
        messages += [Message("tool", FULL["bolts"], tool_call_id=call.id)]
    if opening == "broken arguments":
        turn = next_turn()
        call = replace(turn.tool_calls[0], arguments='{"item": "bolts"')
        messages += [replace(turn, tool_calls=(call,))]
        messages += [Message("tool", "That is not JSON. Call it again.", tool_call_id=call.id)]
    while (turn := next_turn()).tool_calls:
        assert len(messages) < 3 * MAX_TURNS
        messages.append(turn)
        for call in turn.tool_calls:
            result = FULL[json.loads(call.arguments)["item"]]
            messages.append(Message("tool", result, tool_call_id=call.id))
    assert turn.truncated == (not server.quirk.is_passing)
    assert turn.truncated or server.answers[0] in turn.content
