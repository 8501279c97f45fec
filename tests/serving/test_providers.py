"""What the proxy does for providers' own routes, ids and items, beyond tests/providers."""

import json

import openai
import pytest
from starlette.responses import JSONResponse, Response

from grpo_jax.serving.responses_wire import ResponsesWire, with_stored_items
from grpo_jax.types import Message
from tests.serving import stack
from tests.serving.stack import MODEL, chunk, sse

ASKED = {"model": "m", "temperature": 0, "input": "Who has 1?"}


def said(phase, text):
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "role": "assistant", "phase": phase, "content": [part]}


def phases(output):
    return [(item.get("phase"), item["content"][0]["text"]) for item in output if "role" in item]


def kinds(caller):
    return {entry.query: entry.kind for entry in caller.service.reuse.store.entries()}


def test_azures_prefix_is_not_doubled(tmp_path, provider):
    with stack.proxy(tmp_path, f"{provider.url}/openai") as caller:
        reply = caller.http.post("/openai/v1/responses", json=ASKED)
    assert reply.headers["x-reuse-action"] == "regenerate"
    assert provider.requests[0].url.path == "/openai/v1/responses"


def test_each_azure_deployment_has_its_own_memory(caller, provider):
    options = {"azure_endpoint": caller.url, "api_key": "k", "api_version": "2024-10-21"}
    client = openai.AzureOpenAI(**options)

    def ask(deployment):
        asked = {"temperature": 0, "messages": [{"role": "user", "content": "Hi"}]}
        path = f"/openai/deployments/{deployment}/chat/completions?api-version=2024-10-21"
        reply = caller.http.post(path, json=asked, headers={"authorization": "Bearer k"})
        return reply.headers["x-reuse-action"], reply.json()["id"]

    client.post("/feedback", body={"trajectory_id": ask("a")[1], "reward": 1}, cast_to=object)
    assert provider.requests[0].url.path == "/v1/openai/deployments/a/chat/completions"
    assert [ask(deployment)[0] for deployment in "ab"] == ["replay", "regenerate"]
    messages = [{"role": "user", "content": "Hi"}]
    assert (
        "memory" in client.chat.completions.create(model="a", messages=messages, temperature=0).id
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_repeated_completion_id_gets_a_suffix_even_after_a_restart(tmp_path, provider, stream):
    events = sse(chunk({"content": "A"}), chunk({}, "stop"), "[DONE]")
    whole = {"id": "c", "choices": [{"message": {"content": "A"}}]}
    provider.fault = lambda _: (
        stack._stream([events[:20], events[20:]]) if stream else JSONResponse(whole)
    )

    def id_of(caller, question):
        lines = caller.post(question, stream=stream).text.splitlines()
        (id,) = {json.loads(x.removeprefix("data: "))["id"] for x in lines if "{" in x}
        return id

    with stack.proxy(tmp_path, provider.url) as caller:
        ids = [id_of(caller, "One"), id_of(caller, "Two")]
    with stack.proxy(tmp_path, provider.url) as caller:
        ids.append(id_of(caller, "Three"))
        for id, reward in zip(ids, (0, 1, 0), strict=True):
            caller.rate(id, reward)
        assert ids[0] == "c"
        assert kinds(caller) == {"One": "failure", "Two": "success", "Three": "failure"}


def test_a_repeated_responses_id_rates_nothing(caller, provider):
    provider.fault = lambda _: JSONResponse({"id": "resp_1", "output": [said(None, "A")]})
    replies = [caller.http.post("/v1/responses", json=ASKED | {"input": text}) for text in "ab"]
    assert caller.rate("resp_1").status_code == 409 and "success" not in kinds(caller).values()
    caller.rate(replies[0].headers["x-trajectory-id"])
    assert kinds(caller)["a"] == "success"


def test_a_responses_reply_keeps_its_messages_and_their_phases(caller, provider):
    call = {"type": "function_call", "call_id": "c1", "name": "ticket", "arguments": '{"id": "1"}'}
    first = [said("commentary", "I will look up 1."), call]
    last = [said("commentary", "Found.\n\nSo:\n"), said("final_answer", "Ann has it.")]

    def answer(request):
        output = last if b"function_call_output" in request.raw else first
        done = [{"type": "response.output_item.done", "item": item} for item in output]
        end = {"type": "response.completed", "response": {"output": []}}
        return Response(sse(*done, end), media_type="text/event-stream")

    def turn(*later):
        tools = [{"type": "function", "name": "ticket", "parameters": stack.SCHEMA}]
        items = [{"role": "user", "content": ASKED["input"]}, *later]
        if later:
            items.append(
                {"type": "function_call_output", "call_id": later[-1]["call_id"], "output": "Ann"}
            )
        return caller.http.post("/v1/responses", json=ASKED | {"input": items, "tools": tools})

    provider.fault = answer
    turn()
    caller.rate(turn(*first).headers["x-trajectory-id"])
    served = turn().json()["output"]
    assert phases(served) == phases(first) and phases(turn(*served).json()["output"]) == phases(
        last
    )
    assert len(provider.requests) == 2


def test_an_adapted_answer_is_divided_as_the_stored_one_and_commentary_does_not_cross():
    wire = ResponsesWire()
    stored = wire.read({"output": [said("commentary", "On 1."), said("final_answer", "Ann.")]})
    adapted = with_stored_items(Message("assistant", "On 1234.\n\nBo."), [], [stored.message])
    output = wire.write(ASKED, adapted)["output"]
    assert phases(output) == [("commentary", "On 1234."), ("final_answer", "Bo.")]

    calls = (stack.ToolCall("c", "ticket", "{}"),)
    turn = Message("assistant", tool_calls=calls, action="replay")
    ann = [Message("system", "For ann@a.example"), Message("assistant", "Hello Ann.", calls)]
    assert with_stored_items(turn, [Message("system", "For bo@a.example")], ann) == turn


@pytest.mark.parametrize("form", ["a 400", "inside a 200", "inside a stream"])
def test_the_agent_gets_an_answer_when_our_turn_is_refused(caller, provider, form):
    def refuse_calls(request):
        error = {"error": {"code": 400, "message": "Provider returned error"}}
        if b"tool_calls" not in request.raw:
            return JSONResponse({"choices": [{"message": {"content": "Nobody."}}]})
        if form == "inside a stream":
            return Response(sse(error), media_type="text/event-stream")
        return JSONResponse(error, 400 if form == "a 400" else 200)

    caller.learn("Who has 1?")
    provider.fault = refuse_calls
    assert caller.ask("Who has 1?", tool=lambda name, id: "Gone") == ["replay", "regenerate"]
    assert caller.answer == "Nobody." and b"Gone" in provider.requests[-1].raw
    provider.fault = None
    assert caller.ask("Who has 1?") == [*MODEL[:2], "replay"]  # Memory stays out of its calls.
