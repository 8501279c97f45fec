import asyncio
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from grpo_jax.clients import openai_chat
from grpo_jax.clients.endpoint import Refused
from grpo_jax.clients.openai_chat import OpenAIChat
from grpo_jax.clients.openai_wire import read_reply
from grpo_jax.records import to_data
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
    quoted = {"name": "search", "arguments": '{"invalid_arguments": "{broken"}'}
    assert sent["messages"][1]["tool_calls"][0] == calls[0] | {
        "type": "function",
        "function": quoted,
    }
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
        (400, {"error": {"message": "no"}}, Refused, 2),  # The second try has no seed.
        (400, {"error": {"code": "content_filter"}}, Refused, 1),
        (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 4096"}, ContextOverflow, 1),
        (400, [{"error": {"message": "API key not valid."}}], InputError, 1),
        (400, {"message": "Invalid model: m"}, InputError, 1),
        (402, {"error": {"message": "No credit."}}, ModelError, 1),
        (403, {}, InputError, 2),  # The second request is a greeting.
        (200, {"error": {"code": 401}}, InputError, 1),
        (200, {"error": {"code": "429"}}, ModelError, 3),
        (200, {"type": "error", "error": {"type": "overloaded_error"}}, ModelError, 3),
        (200, [{"error": {"status": "UNAVAILABLE"}}], ModelError, 3),
        (200, {"object": "error", "message": "Busy.", "code": 503}, ModelError, 3),
        (200, {"error": "The maximum context length is 8."}, ContextOverflow, 1),
        (*completion("error", content="Say: invalid API key"), ModelError, 3),
        (401, {}, InputError, 1),
        (404, {}, InputError, 1),
        (429, {}, ModelError, 3),
        (500, "oops", ModelError, 3),
        (200, "<html>", ModelError, 1),
        (200, {"choices": []}, ModelError, 3),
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


@pytest.mark.parametrize(
    ("status", "refusal"),
    [
        (400, {"error": {"message": "Request contains an invalid argument."}}),
        (400, "Unknown field: Seed"),
        (
            422,
            {"detail": [{"loc": ["body", "seed"], "input": {"max_tokens": 1, "temperature": 1}}]},
        ),
        (500, {"error": "unexpected keyword argument 'seed'"}),
        (200, {"error": {"message": "seed is not supported"}}),
        (404, {"error": {"message": "No endpoint can handle the requested parameters."}}),
        (501, {"error": {"message": "An option is not implemented."}}),
    ],
)
def test_a_seed_is_dropped_whatever_form_the_refusal_has(server, status, refusal):
    server.reply = lambda r: (status, refusal) if "seed" in r else completion(content="Hi")
    model = OpenAIChat("m", server.url)
    assert ask(model).content == "Hi"
    server.requests.clear()
    ask(model)
    assert [set(r) for r in server.requests] == [{"model", "messages", "max_tokens", "temperature"}]


@pytest.mark.parametrize(
    "body",
    ["\n \n", {"choices": []}, {"choices": None, "base_resp": {}}, {"error": "Model is loading"}],
)
def test_a_200_without_a_completion_is_retried(server, body):
    server.reply = lambda r: completion(content="Hi") if server.requests[1:] else (200, body)
    assert ask(OpenAIChat("m", server.url)).content == "Hi"
    assert server.requests[0] == server.requests[1]


@pytest.mark.parametrize(
    "words",
    [
        "Prompt exceeds max length",
        "Prompt tokens + max_tokens exceed the limit of 4096 tokens.",
        "The input is longer than n_ctx.",
        "This model's context is 4096 tokens.",
    ],
)
def test_an_overflow_is_known_in_other_words(server, words):
    server.reply = lambda request: (400, {"error": {"message": words}})
    with pytest.raises(ContextOverflow):
        ask(OpenAIChat("m", server.url))


def test_a_refusal_that_nothing_mends_changes_no_later_request(server):
    model = OpenAIChat("m", server.url)
    server.reply = lambda request: (400, {"error": "Do not ask about seed or temperature."})
    with pytest.raises(Refused):
        ask(model)
    server.reply = lambda request: completion(content="Hi")
    ask(model)
    assert server.requests[-1] == server.requests[0]


def test_a_403_for_one_request_is_no_wrong_key(server):
    server.reply = lambda r: (403, {}) if "Hello" in str(r) else completion(content="Hi")
    with pytest.raises(Refused):
        ask(OpenAIChat("m", server.url))


def test_a_turn_goes_back_as_it_came_but_is_not_stored(server):
    function = {"name": "search", "arguments": '{"a":1}', "mark": 1}
    call = {"id": "x", "type": "function", "function": function, "seal": {"by": "us"}}
    content = [{"type": "thinking", "signature": "s"}, {"type": "text", "text": "Wait."}]
    turn = {"role": "assistant", "content": content, "tool_calls": [call], "trace": [1], "aside": 2}
    server.reply = lambda request: completion(**turn)
    reply = ask(model := OpenAIChat("m", server.url))
    said = [*HELLO, reply, Message("tool", "none", tool_call_id="x")]
    ask(model, said)
    assert server.requests[-1]["messages"][1] == turn
    assert "seal" not in str(to_data(reply))

    refusal = 400, {"message": "property 'messages.1.assistant.aside' is unsupported"}
    server.reply = lambda request: refusal if "aside" in str(request) else completion(content="Hi")
    ask(model, said)
    assert server.requests[-1]["messages"][1] | {"aside": 2} == turn


@pytest.mark.parametrize("arguments", ["[1]", "null", '{"a": NaN}', "{}{}", '{"a": "\\ud83d"}'])
def test_arguments_that_a_server_cannot_parse_are_quoted(server, arguments):
    turn = Message("assistant", tool_calls=(ToolCall("x", "search", arguments),))
    ask(OpenAIChat("m", server.url), [*HELLO, turn, Message("tool", "no", tool_call_id="x")])
    (call,) = server.requests[0]["messages"][1]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"invalid_arguments": arguments}


def test_a_prompt_that_the_server_cut_is_an_overflow(server):
    cut = completion(content="Hi")[1] | {"usage": {"prompt_tokens": 4096}}
    server.reply = lambda request: (200, cut)
    model = OpenAIChat("m", server.url)
    assert ask(model, [Message("user", "word " * 4000)]).content == "Hi"
    with pytest.raises(ContextOverflow):
        ask(model, [Message("user", "word " * 5000)])


@pytest.mark.parametrize(
    ("choice", "is_whole"),
    [
        *(({"finish_reason": r}, True) for r in (None, "eos", "eos_token", "STOP", "end_turn")),
        *(({"finish_reason": r}, False) for r in ("abort", "MAX_TOKENS", "SAFETY", "pause_turn")),
        *(({"finish_reason": r}, True) for r in ("end_of_generation", "matched", {"type": "stop"})),
        *(({"finish_reason": r}, False) for r in ("OTHER", "disconnected", {"type": "abort"})),
        ({"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}, False),
        ({"finish_reason": "stop", "native_finish_reason": "its own word"}, True),
        ({"finish_reason": "stop", "error": {"code": 502}}, False),
        ({"message": {"refusal": "No."}}, False),
    ],
)
def test_only_a_reply_that_ended_by_itself_is_whole(choice, is_whole):
    body = {"choices": [{"message": {"content": "Hi"}} | choice]}
    assert read_reply(json.dumps(body), "call").truncated != is_whole


@pytest.fixture
def unsent(monkeypatch):
    """The requests that would be sent. None leaves the process."""
    requests = []

    def handle(transport, request):
        requests.append(request)
        if request.url.host == "moved.example":
            return httpx.Response(307, headers={"location": "https://other.example/v1"})
        return httpx.Response(200, json=completion(content="Hi")[1])

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"private-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private-team")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/openai/v1/")
    return requests


def private(request):
    return [value for value in request.headers.values() if "private" in value]


@pytest.mark.parametrize(
    ("url", "gets_them"),
    [
        ("https://api.openai.com/v1", True),
        ("HTTPS://EU.API.OPENAI.COM:443/v1/", True),
        ("https://gateway.example/openai/v1", True),
        ("https://gateway.example/groq/v1", False),
        ("https://gateway.example:8443/openai/v1", False),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.other.example/v1", False),
        ("https://other.example/api.openai.com/v1", False),
        ("https://other.example/openai/deployments/m?api-version=1", False),
    ],
)
def test_the_settings_for_openai_go_nowhere_else(unsent, url, gets_them):
    ask(OpenAIChat("m", url))
    expected = {"Bearer private-API_KEY", "private-ORG_ID", "private-PROJECT_ID", "private-team"}
    assert set(private(unsent[0])) == (expected if gets_them else set())


def test_a_named_key_goes_alone_and_follows_no_redirect(unsent):
    ask(OpenAIChat("m", "https://moved.example/v1?api-version=1", "OPENAI_API_KEY"))
    assert [private(r) for r in unsent] == [["Bearer private-API_KEY", "private-API_KEY"], []]


@pytest.mark.parametrize(
    ("url", "route"),
    [
        ("http://h.example", "http://h.example/chat/completions"),
        ("http://h.example/v1//", "http://h.example/v1/chat/completions"),
        ("http://h.example/a%2Fb/?k=c%26d&e", "http://h.example/a%2Fb/chat/completions?k=c%26d&e"),
        ("http://[::1]:8/v1/chat/completions", "http://[::1]:8/v1/chat/completions"),
    ],
)
def test_every_form_of_base_url_is_taken(unsent, url, route):
    ask(OpenAIChat("m", url))
    assert str(unsent[0].url) == route


@pytest.mark.parametrize("status", [200, 400, 401, 404, 500])
def test_no_secret_is_in_an_error_or_a_log(server, monkeypatch, caplog, status):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("JUDGE_KEY", "SECRET-key")
    server.reply = lambda request: (status, "Not with SECRET-key, SECRET-word or SECRET-token.")
    url = server.url.replace("//", "//me:SECRET-word@") + "?token=SECRET-token"
    with pytest.raises((InputError, ModelError)) as raised:
        ask(OpenAIChat("m", url, "JUDGE_KEY"))
    assert server.keys[0].startswith("Basic ") and "HTTP Request" in caplog.text
    assert "SECRET" not in str(raised.value) + caplog.text


@pytest.mark.parametrize(
    ("url", "named"),
    [("me:SECRET@h.example/v1", ""), ("http://h.example", "sk-SECRET"), ("http://h.example", "K")],
)
def test_a_mistaken_setting_is_refused_without_its_secret(monkeypatch, url, named):
    monkeypatch.setenv("K", "SECRET\nSECRET")
    with pytest.raises(InputError) as raised:
        OpenAIChat("m", url, named)
    assert "SECRET" not in str(raised.value)


def test_concurrency_is_bounded_in_one_event_loop_after_another(server, monkeypatch):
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
    monkeypatch.setattr(openai_chat, "_MAX_IN_FLIGHT", 2)
    model = OpenAIChat("m", server.url)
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
