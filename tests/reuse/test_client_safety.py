"""`MemoryClient`'s streams, ids and tenants, with the real SDK and a scripted provider."""

import asyncio
import contextlib
import functools
import json
import time

import openai
import pytest
from starlette.responses import JSONResponse, Response

from grpo_jax import api
from grpo_jax.memory.store import Store
from tests.serving import conftest
from tests.serving.stack import TOOLS, chunk, sse

direct, provider, running_provider = conftest.direct, conftest.provider, conftest.running_provider


@functools.cache
def connections():
    return openai.DefaultHttpxClient()


@pytest.fixture
def wrap(tmp_path, provider):
    def wrap(kind=openai.OpenAI, memory=(), **settings):
        usual = {"api_key": "k", "base_url": f"{provider.url}/v1", "max_retries": 0}
        usual |= {"http_client": connections()} if kind is openai.OpenAI else {}
        options = {"replayable_tools": ["ticket", "person"], "audit_rate": 0} | dict(memory)
        client = api.MemoryClient(kind(**usual | settings), tmp_path, embedder="hashing", **options)
        return opened.enter_context(contextlib.closing(client))

    with contextlib.ExitStack() as opened:
        yield wrap


def request(question, *later, **fields):
    messages = [{"role": "user", "content": question}, *later]
    return {"model": "m", "temperature": 0, "messages": messages, "tools": TOOLS} | fields


def ask(client, question="Hi", *later, **fields):
    return client.chat.completions.create(**request(question, *later, **fields))


def is_served(client, **fields):
    return ask(client, **fields).id.startswith("chatcmpl-memory-")


def test_a_stream_is_the_sdks_and_is_rated_and_served(wrap, provider):
    client = wrap()
    with ask(client, stream=True) as stream:
        assert isinstance(stream, openai.Stream) and stream.response.status_code == 200
        client.feedback(next(stream).id, 1)  # Before its end.
        assert "".join(c.choices[0].delta.content or "" for c in stream if c.choices) == "Hello."
    assert stream.response.is_closed
    with client.chat.completions.stream(**request("Hi")) as helper:
        served = helper.get_final_completion()
    assert served.choices[0].message.content == "Hello." and len(provider.requests) == 1
    client.feedback(served.id, 0)
    assert not is_served(client)


def test_an_async_stream_is_rated_though_the_agent_stops_at_its_finish_reason(wrap, provider):
    async def run(client):
        async with await ask(client, stream=True) as stream:
            assert isinstance(stream, openai.AsyncStream)
            async for last in stream:
                if last.choices[0].finish_reason:
                    break
        assert stream.response.is_closed
        client.feedback(last.id, 1)
        async with client.chat.completions.stream(**request("Hi")) as helper:
            return (await helper.get_final_completion()).choices[0].message.content

    assert asyncio.run(run(wrap(openai.AsyncOpenAI))) == "Hello." and len(provider.requests) == 1


@pytest.mark.parametrize(
    "rest", [[], [chunk({}, "abort")], [chunk({}, "stop"), {"error": {"message": "Gone."}}]]
)
def test_feedback_on_a_broken_stream_stores_nothing(wrap, provider, tmp_path, rest):
    text = sse(chunk({"content": "Hel"}), *rest)
    provider.fault = lambda _: Response(text, media_type="text/event-stream")
    client, chunks = wrap(), []
    with contextlib.suppress(openai.APIError):
        chunks.extend(ask(client, stream=True))
    client.feedback(chunks[0].id, 1)
    assert not Store(tmp_path).counts()


@pytest.mark.parametrize("id", ["chatcmpl-7", "chatcmpl-" + 30 * "7", None])
def test_a_rating_reaches_its_own_episode_though_ids_repeat(wrap, provider, tmp_path, id):
    provider.fault = lambda _: JSONResponse({"id": id, "choices": [{"message": {"content": "A"}}]})
    client = wrap()
    good, bad = ask(client, "One"), ask(client, "Two")
    client.feedback(bad.id, 0)
    client.feedback(good.id, 1)
    kinds = {entry.query: entry.kind for entry in Store(tmp_path).entries()}
    assert kinds == {"One": "success", "Two": "failure"}


def test_clients_share_a_memory_only_with_the_same_credentials(wrap, provider, tmp_path, caplog):
    first = wrap()
    first.feedback(ask(first).id, 1)
    (entry,) = Store(tmp_path).entries()
    assert entry.payload["context"] == {}  # As in format 1.
    assert is_served(wrap(default_headers={"X-Title": "App"}), extra_headers={"traceparent": "1"})
    assert is_served(wrap(api_key=lambda: "k")) and not caplog.text
    for other in (
        {"api_key": "other"},
        {"api_key": lambda: "other"},
        {"base_url": f"{provider.url}/other/v1"},
        {"default_headers": {"X-Auth-Token": "bob"}},
        {"default_query": {"token": "bob"}},
        {"organization": "bob"},
        {"http_client": openai.DefaultHttpxClient(headers={"cookie": "id=bob"}, verify=False)},
    ):
        assert not is_served(wrap(**other)), other
    assert "tenant='default'" in caplog.text and not is_served(first.with_options(api_key="other"))
    assert is_served(wrap(api_key="rotated", memory={"tenant": "default"}))
    assert is_served(wrap(default_headers={"X-Run": "1"}, memory={"harmless_headers": ["x-run"]}))
    assert not is_served(wrap(memory={"tenant": "acme"}))


def test_a_refused_key_is_not_served_until_it_is_accepted_again(wrap, provider):
    client = wrap()
    client.feedback(ask(client).id, 1)
    provider.fault = lambda _: JSONResponse({}, 401)
    for question in ("Other", "Hi"):
        with pytest.raises(openai.AuthenticationError):
            ask(client, question)
    with pytest.raises(openai.AuthenticationError):
        ask(wrap())  # As after a restart.
    provider.fault = None
    assert [is_served(client), is_served(client), is_served(wrap())] == [False, True, True]


def test_a_key_that_was_last_accepted_over_ten_minutes_ago_goes_upstream_first(wrap, monkeypatch):
    client, now = wrap(), time.time
    client.feedback(ask(client).id, 1)
    monkeypatch.setattr(time, "time", lambda: now() + 500)
    assert is_served(client)
    monkeypatch.setattr(time, "time", lambda: now() + 601)
    assert [is_served(client), is_served(client)] == [False, True]


def test_the_log_names_a_header_that_sets_requests_apart_but_not_its_value(wrap, caplog):
    for run in ("run-one", "run-two"):
        ask(wrap(default_headers={"X-Pod": run}), extra_headers={"X-Run": run, "X-Trace-Id": run})
    assert all(name in caplog.text for name in ("x-pod", "x-run", "harmless_headers"))
    assert "run-two" not in caplog.text and "x-trace-id" not in caplog.text


def test_forget_reaches_an_open_episode_and_no_other(wrap, tmp_path):
    def finish(question, opening):
        message = opening.choices[0].message
        result = {"tool_call_id": message.tool_calls[0].id, "content": json.dumps({"desk": 1})}
        return ask(client, question, message, {"role": "tool"} | result)

    client, store, questions = wrap(), Store(tmp_path), ("Is 1 with Ann Lee?", "Is 2 with Bo?")
    openings = [ask(client, question) for question in questions]
    store.forget(containing="Ann Lee")
    ann, bo = map(finish, questions, openings)
    for reply in (openings[0], ann):
        with pytest.raises(api.InputError, match="forgotten"):
            client.feedback(reply.id, 1)
    client.feedback(bo.id, 1)
    assert [entry.query for entry in store.entries()] == ["Is 2 with Bo?"]
    assert "Ann" not in str(client._completions._by_id) and client.explain(openings[1].id)
