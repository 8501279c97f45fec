"""The proxy never makes things worse."""

import asyncio
import gzip
import json
import socket
import threading

import httpx
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.serving import stack
from tests.serving.stack import MODEL, REPLAYED, chunk, eventually, sse

QUERY = {"role": "user", "content": "Who has 1?"}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
BROKEN = {"id": "c", "type": "function", "function": {"name": "ticket", "arguments": "{id"}}
BYPASSES = [
    ("several_choices", {"n": 2}),
    ("logprobs", {"logprobs": True}),
    ("not_text", {"messages": [IMAGE]}),
    ("other_tools", {"tools": [{"type": "custom", "custom": {"name": "x"}}]}),
    ("too_long", {"messages": [{"role": "user", "content": "a " * 2**20}]}),
    ("unreadable", {"messages": 7}),
    (
        "other_conversation",
        {
            "messages": [
                QUERY,
                {"role": "assistant", "content": None, "tool_calls": [BROKEN]},
                {"role": "tool", "tool_call_id": "c", "content": "Error"},
            ]
        },
    ),
]


def test_what_is_not_understood_passes_unchanged_and_is_counted(caller, provider):
    caller.learn("Who has 1?")
    provider.fault = lambda _: Response(b'{"id":  "odd"}', media_type="application/json")
    for reason, fields in BYPASSES:
        body = json.dumps(
            {"model": "m", "messages": [QUERY], "tools": stack.TOOLS} | fields, indent=1
        )
        reply = caller.http.post("/v1/chat/completions", content=body)
        assert (provider.requests[-1].raw, reply.text) == (body.encode(), '{"id":  "odd"}')
        assert reply.headers["x-reuse-action"] == "bypass"
        assert reply.headers["x-reuse-reason"] == reason
        assert caller.rate(reply.headers["x-trajectory-id"]).json()["stored"] is False
        assert f'bypasses_total{{reason="{reason}"}} 1.0' in caller.http.get("/metrics").text
    caller.http.post("/v1/responses", json={"model": "m", "input": "Hi", "conversation": "conv_1"})
    caller.http.post("/v1/responses", content=b"\xff not JSON")
    assert provider.requests[-1].raw == b"\xff not JSON"
    counted = dict.fromkeys(dict(BYPASSES), 1) | {"provider_state": 1, "unreadable": 2}
    assert caller.status()["bypasses"] == counted


def test_other_routes_pass_with_their_query_and_key_and_no_one_elses_cookie(caller, provider):
    headers = {"content-encoding": "gzip", "set-cookie": "a=b", "x-request-id": "r1"}
    provider.fault = lambda _: Response(gzip.compress(b"listed"), 201, headers)
    reply = caller.http.get("/v1/files/a%2Fb?limit=2")
    assert (reply.status_code, reply.text, reply.headers["x-request-id"]) == (201, "listed", "r1")
    stack.Caller(caller.url, "sk-other").http.get("/v1/models")
    first, second = provider.requests
    assert (first.scope["raw_path"], first.url.query) == (b"/v1/files/a%2Fb", "limit=2")
    assert second.headers["authorization"] == "Bearer sk-other" and "cookie" not in second.headers
    assert caller.http.get("/v1/%2e%2e/admin").status_code == 404 and len(provider.requests) == 2


def test_routine_fields_and_parts_of_text_are_matched(caller):
    caller.learn("Who has 1?", user="ann")
    routine = {"metadata": {"a": "b"}, "reasoning_effort": "low", "n": 1, "tool_choice": "auto"}
    assert caller.ask("Who has 1?", user="ann", temperature=0.2, **routine) == REPLAYED
    assert caller.ask([{"type": "text", "text": "Who has 1?"}], user="ann") == REPLAYED


def test_errors_reach_the_client_and_a_retry_is_the_same_episode(caller, provider):
    first = caller.post("Who has 1?")
    call = first.json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": '{"desk": 1}'}
    for status in (400, 408, 409, 429, 503):
        provider.fault = lambda _, s=status: JSONResponse({"error": s}, s, {"retry-after": "7"})
        reply = caller.post([QUERY, call, result])
        assert (reply.status_code, reply.json()) == (status, {"error": status})
        assert reply.headers["retry-after"] == "7"
    provider.fault = None
    retried = caller.post([QUERY, call, result])
    assert retried.headers["x-trajectory-id"] == first.headers["x-trajectory-id"]


def test_an_unreachable_upstream_is_a_502(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with stack.proxy(tmp_path, f"http://127.0.0.1:{closed.getsockname()[1]}") as caller:
            reply = caller.post("Hi")
    assert reply.status_code == 502 and reply.json()["error"]["code"] == "upstream_unreachable"


def whole(finish, **message):
    choice = {"message": {"role": "assistant"} | message, "finish_reason": finish}
    return json.dumps({"id": "c", "choices": [choice]})


@pytest.mark.parametrize(
    "body",
    [
        whole("length", content="Hel"),
        whole("stop", content=None, refusal="No."),
        whole("stop", content=""),
        sse(chunk({"content": "Hel"}), "[DONE]"),
        sse(chunk({"content": "Hel"}), {"error": {"message": "overloaded"}}, chunk({}, "stop")),
        sse(chunk({"content": "Hel"}), "not JSON", chunk({}, "stop")),
    ],
    ids=["truncated", "refusal", "empty", "no finish", "error in a stream", "broken event"],
)
def test_a_failed_answer_is_relayed_and_not_stored(caller, provider, body):
    kind = "text/event-stream" if body.startswith("data") else "application/json"
    provider.fault = lambda _: Response(body, media_type=kind)
    reply = caller.post("Hi", stream=body.startswith("data"))
    assert reply.text == body
    assert caller.rate(reply.headers["x-trajectory-id"]).json()["stored"] is False
    assert not caller.service.reuse.store.counts()


def test_a_stream_is_relayed_as_it_comes_and_a_client_that_leaves_ends_it(caller, provider):
    ended = threading.Event()

    async def endless():
        try:
            yield sse(chunk({"content": "first"}))
            await asyncio.sleep(60)
        finally:
            ended.set()

    provider.fault = lambda _: StreamingResponse(endless(), media_type="text/event-stream")
    with caller.sdk.chat.completions.create(model="m", messages=[QUERY], stream=True) as stream:
        assert next(stream).choices[0].delta.content == "first" and not ended.is_set()
    assert ended.wait(20)


def test_a_client_that_leaves_before_the_reply_cancels_the_call(caller, provider):
    left = threading.Event()

    async def wait(request):
        await request.receive()
        left.set()
        return Response()

    provider.fault = wait
    body = json.dumps({"model": "m", "messages": [QUERY]})
    with socket.create_connection(("127.0.0.1", httpx.URL(caller.url).port)) as client:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: provider.requests)
    assert left.wait(20)


def test_a_stream_that_breaks_breaks_for_the_client_too(caller, provider):
    async def breaking():
        yield sse(chunk({"content": "Hel"}))
        raise ConnectionError

    provider.fault = lambda _: StreamingResponse(breaking(), media_type="text/event-stream")
    with pytest.raises(httpx.RemoteProtocolError):
        caller.post("Hi", stream=True)


def test_a_broken_or_stuck_memory_sends_requests_upstream(start, monkeypatch):
    caller = start(service={"timeout": 1})
    caller.learn("Who has 1?")
    reuse, release = caller.service.reuse, threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(reuse.store, "last_of", lambda *_: 1 / 0)
        assert caller.ask("Who has 1?") == 3 * ["bypass"] and caller.answer == "At D1x."
        patch.setattr(reuse.store, "last_of", lambda *_: release.wait())
        assert caller.ask("Who has 1?") == 3 * ["bypass"]
        release.set()
    eventually(lambda: caller.ask("Who has 1?") == REPLAYED)


def test_a_full_disk_degrades_to_pass_through_and_recovers(caller):
    caller.learn("Who has 1?")
    databases = (caller.service.reuse.store.database, caller.service.ledger.database)
    for database in databases:
        database.run("PRAGMA query_only = 1")
    assert caller.ask("Who has 1?") == 3 * ["bypass"]
    assert caller.ask("Who has 2?") == MODEL and caller.rate(caller.id).status_code == 503
    for database in databases:
        database.run("PRAGMA query_only = 0")
    assert caller.rate(caller.id).status_code == 200 and caller.ask("Who has 2?") == REPLAYED


def test_large_and_deep_bodies_are_refused_without_a_call(start, provider):
    post = start(max_body_bytes=300_000).http.post
    for content, status in [
        (b" " * 300_001, 413),
        (iter([b" " * 200_000] * 2), 413),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", 400),
        (b"[" * 200_000, 400),
    ]:
        assert post("/v1/chat/completions", content=content).status_code == status
    assert not provider.requests
