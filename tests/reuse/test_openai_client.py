"""The real SDK, against a server on loopback that plays the provider."""

import asyncio
import http.server
import itertools
import json
import threading

import openai
import pytest

from grpo_jax import api
from grpo_jax.memory.store import Store

TOOLS = [{"type": "function", "function": {"name": "owner", "parameters": {"type": "object"}}}]


class Provider(http.server.BaseHTTPRequestHandler):
    ids = itertools.count()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        last = body["messages"][-1]
        if last["role"] == "tool":
            message = {"content": f"It is {json.loads(last['content'])['owner']}."}
        else:
            function = {"name": "owner", "arguments": json.dumps({"id": str(last["content"])[-3:]})}
            message = {"tool_calls": [{"id": "c", "type": "function", "function": function}]}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"id": f"r{next(self.ids)}", "choices": [choice]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Provider) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def wrapped(path, provider, kind=openai.OpenAI, **options):
    client = kind(api_key="k", base_url=f"http://127.0.0.1:{provider.server_port}/v1")
    options = {"replayable_tools": ["owner"], "error_budget": 0.1, "audit_rate": 0} | options
    return api.MemoryClient(client, path, embedder="hashing", **options)


def agent(client, question, **fields):
    messages = [{"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS, **fields)
        message = reply.choices[0].message
        if not message.tool_calls:
            return reply
        id = json.loads(message.tool_calls[0].function.arguments)["id"]
        result = {"tool_call_id": message.tool_calls[0].id, "content": f'{{"owner": "P{id}"}}'}
        messages += [message, {"role": "tool", **result}]


def test_an_unchanged_agent_comes_to_need_no_model(tmp_path, provider):
    client = wrapped(tmp_path, provider)
    for n in range(100, 145):
        client.feedback(agent(client, f"Who owns {n}").id, 1)
    client.wait()
    provider.requests.clear()
    reply = agent(client, "Who owns 145", temperature=0.3)
    assert reply.choices[0].message.content == "It is P145." and reply.usage.total_tokens == 0
    assert provider.requests == []
    why = client.explain(reply.id)
    assert why.action == "adapt" and why.values == {"owner.id": "145"} and why.neighbours
    assert client.models is not None and client.stats()["adapt"] >= 2
    client.close()


@pytest.mark.parametrize(
    "fields",
    [
        {"user": "b"},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"n": 2},
    ],
)
def test_what_may_change_the_reply_is_not_served_from_another_scope(tmp_path, provider, fields):
    client = wrapped(tmp_path, provider)
    client.feedback(agent(client, "Who owns 100").id, 1)
    agent(client, "Who owns 100")
    assert len(provider.requests) == 2
    agent(client, "Who owns 100", **fields)
    assert len(provider.requests) == 4 and fields.items() <= provider.requests[-1].items()


def test_a_turn_that_the_request_forbids_is_not_counted_as_served(tmp_path, provider):
    client = wrapped(tmp_path, provider)
    client.feedback(agent(client, "Who owns 100", tool_choice="required").id, 1)
    reply = agent(client, "Who owns 100", tool_choice="required")
    assert "constraints" in client.explain(reply.id).reason
    assert len(provider.requests) == 3 and client.stats()["replay"] == 1


def test_no_tool_is_replayable_by_default_and_an_image_passes_through(tmp_path, provider):
    client = wrapped(tmp_path, provider, replayable_tools=())
    client.feedback(agent(client, "Who owns 100").id, 1)
    agent(client, "Who owns 100")
    assert len(provider.requests) == 4
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    reply = client.chat.completions.create(model="m", messages=image)
    client.feedback(reply.id, 1)
    assert "straight to the model" in client.explain(reply.id).reason
    with pytest.raises(api.InputError, match="knows no completion"):
        client.feedback("another", 1)


def test_no_turn_of_a_forgotten_episode_can_be_explained_or_stored_again(tmp_path, provider):
    client, store = wrapped(tmp_path, provider), Store(tmp_path)
    asked = [{"role": "user", "content": "Who owns 100"}]
    opening = client.chat.completions.create(model="m", messages=asked, tools=TOOLS)
    forgotten, kept = agent(client, "Who owns 100"), agent(client, "Who owns 101")
    store.forget(entry.id for entry in store.entries(query="Who owns 100"))
    with pytest.raises(api.InputError, match="forgotten"):
        client.explain(forgotten.id)
    with pytest.raises(api.InputError, match="forgotten"):
        client.feedback(opening.id, 1)
    client.feedback(kept.id, 1)
    assert [(entry.query, entry.kind) for entry in store.entries()] == [("Who owns 101", "success")]


def test_extra_headers_scope_the_memory_and_are_not_stored(tmp_path, provider):
    client = wrapped(tmp_path, provider)
    client.feedback(agent(client, "Who owns 100", extra_headers={"api-key": "sk-a"}).id, 1)
    for key, requests in (("sk-a", 2), ("sk-b", 4)):
        agent(client, "Who owns 100", extra_headers={"api-key": key})
        assert len(provider.requests) == requests
    assert "sk-" not in str(Store(tmp_path).entries())


def test_a_broken_memory_leaves_the_agent_working(tmp_path, provider):
    client = wrapped(tmp_path, provider)
    client.close()
    assert agent(client, "Who owns 100").choices[0].message.content == "It is P100."


def test_the_async_client_and_an_episode_that_ends_at_its_call(tmp_path, provider):
    client = wrapped(tmp_path, provider, openai.AsyncOpenAI)
    request = {
        "model": "m",
        "messages": [{"role": "user", "content": "Who owns 100"}],
        "tools": TOOLS,
    }
    client.feedback(asyncio.run(client.chat.completions.create(**request)).id, 1)
    (choice,) = asyncio.run(client.chat.completions.create(**request)).choices
    assert len(provider.requests) == 1 and choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"id": "100"}
