import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo_jax.clients.openai_chat import OpenAIChat
from grpo_jax.stages.ruler import ruler
from grpo_jax.stages.ruler_listwise import ListwiseJudge
from grpo_jax.types import (
    ContextOverflow,
    InputError,
    Message,
    ModelError,
    Options,
    Tool,
    ToolCall,
    Usage,
)
from tests.stages.groups import attempt, run

HELLO = [Message("user", "Hello")]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Connections stay open, as a real server's do.

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        self.server.keys.append(self.headers["authorization"])
        status, reply = self.server.reply(request)
        body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.keys = [], []
        server.reply = lambda request: completion(content="Hi")
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def completion(finish_reason="stop", **message):
    choice = {"message": message, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}


def ask(model, messages=HELLO, tools=()):
    return asyncio.run(model.complete(messages, tools, Options(seed=2**40 + 3)))


def test_tool_calls_go_both_ways(server):
    calls = [
        {"id": "x", "function": {"name": "search", "arguments": "{broken"}},
        {"function": {"name": "search", "arguments": {"words": "gas"}}},
    ]
    server.reply = lambda request: completion(content=None, tool_calls=calls)
    model, tools = OpenAIChat("m", server.url), [Tool("search", "Finds.", {"type": "object"})]
    reply = ask(model, tools=tools)
    assert reply.tool_calls == (
        ToolCall("x", "search", "{broken"),
        ToolCall("call_1_1", "search", '{"words": "gas"}'),
    )
    assert reply.usage == Usage(5, 2)
    ask(model, [*HELLO, reply, Message("tool", "none", tool_call_id="x")], tools)
    sent = server.requests[1]
    assert sent["messages"][1]["tool_calls"][0] == calls[0] | {"type": "function"}
    assert sent["messages"][2] == {"role": "tool", "content": "none", "tool_call_id": "x"}
    assert (sent["tools"][0]["function"]["name"], sent["seed"]) == ("search", 3)


def test_parts_reasoning_and_truncation_are_read(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    server.reply = lambda request: completion("length", content=parts, reasoning_content="hm")
    reply = ask(OpenAIChat("m", server.url))
    assert (reply.content, reply.reasoning, reply.truncated) == ("ab", "hm", True)
    assert "tools" not in server.requests[0]


def test_the_key_comes_from_the_named_variable_alone(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    ask(OpenAIChat("m", server.url, "JUDGE_KEY"))
    monkeypatch.setenv("JUDGE_KEY", "mine")
    ask(OpenAIChat("m", server.url, "JUDGE_KEY"))
    assert server.keys == ["Bearer none", "Bearer mine"]


@pytest.mark.parametrize(
    ("status", "reply", "error", "tries"),
    [
        (400, {"error": {"code": "context_length_exceeded"}}, ContextOverflow, 1),
        (400, {"message": "The maximum context length is 8 tokens"}, ContextOverflow, 1),
        (400, {"error": {"message": "no"}}, ModelError, 1),
        (401, {}, InputError, 1),
        (404, {}, InputError, 1),
        (429, {}, ModelError, 3),
        (500, "oops", ModelError, 3),
        (200, "<html>", ModelError, 1),
        (200, {"choices": []}, ModelError, 1),
    ],
)
def test_failures_are_named(server, status, reply, error, tries):
    server.reply = lambda request: (status, reply)
    with pytest.raises(error) as raised:
        ask(OpenAIChat("m", server.url))
    assert (raised.type, len(server.requests)) == (error, tries)


def test_a_refused_field_is_replaced_from_then_on(server):
    def reply(request):
        for field in {"max_tokens", "temperature"} & request.keys():
            return 400, {"error": {"param": field, "code": "unsupported_parameter"}}
        return completion(content="Hi")

    server.reply = reply
    model = OpenAIChat("m", server.url)
    assert ask(model).content == ask(model).content == "Hi"
    assert len(server.requests) == 4
    assert server.requests[-1]["max_completion_tokens"] == 256


def test_concurrency_is_bounded_in_one_event_loop_after_another(server):
    in_flight, seen, pair = [], [], threading.Barrier(2, timeout=30)

    def reply(request):
        in_flight.append(request)
        pair.wait()
        seen.append(len(in_flight))
        pair.wait()
        in_flight.pop()
        return completion(content="Hi")

    async def six():
        await asyncio.gather(*(model.complete(HELLO, (), Options()) for _ in range(6)))

    server.reply = reply
    model = OpenAIChat("m", server.url, max_concurrency=2)
    asyncio.run(six())
    asyncio.run(six())
    assert seen == [2] * 12


def test_a_base_url_needs_a_scheme():
    with pytest.raises(InputError, match="base_url"):
        OpenAIChat("m", "v1")


def test_ruler_judges_through_the_endpoint(server):
    def reply(request):
        if len(server.requests) == 1:
            return completion(content="Both are fine.")
        attempts = json.loads(request["messages"][-1]["content"])["attempts"]
        scores = [{"id": a["id"], "score": int({"answer": "Ada"} in a["steps"])} for a in attempts]
        return completion(content=json.dumps({"scores": scores}))

    server.reply = reply
    group = run(ruler(ListwiseJudge(OpenAIChat("m", server.url))), map(attempt, ["Bo", "Ada"]))
    assert [t.rewards["ruler"] for t in group.trajectories] == [0, 1]
