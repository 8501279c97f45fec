"""Real clients run their tool loops unchanged, through regenerate, replay and adapt."""

import asyncio
import json

import agents
import openai
import pytest
from starlette.responses import JSONResponse

from tests.serving import stack
from tests.serving.stack import TOOLS, run_tool

pytestmark = pytest.mark.slow

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def chat_loop(create):
    def run(caller, question):
        messages = [{"role": "user", "content": question}]
        while True:
            completion = create(caller, model="m", messages=messages, tools=TOOLS)
            message = completion.choices[0].message
            if not message.tool_calls:
                return message.content, completion.id, completion.usage.total_tokens
            messages.append(message)
            for call in message.tool_calls:
                result = run_tool(call.function.name, **json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return run


def plain(caller, **fields):
    return caller.client.chat.completions.create(**fields)


def awaited(caller, **fields):
    async def create():
        async with openai.AsyncOpenAI(**caller.options) as client:
            return await client.chat.completions.create(**fields)

    return asyncio.run(create())


def accumulated(caller, **fields):
    with caller.client.chat.completions.stream(
        **fields, stream_options={"include_usage": True}
    ) as stream:
        return stream.get_final_completion()


def responses_stream(caller, question):
    items = [{"role": "user", "content": question}]
    while True:
        with caller.client.responses.stream(model="m", input=items, tools=FLAT_TOOLS) as stream:
            response = stream.get_final_response()
        if response.output_text:
            return response.output_text, response.id, response.usage.total_tokens
        (call,) = response.output
        result = run_tool(call.name, **json.loads(call.arguments))
        items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]


def agents_sdk(model_class, streamed):
    @agents.function_tool
    def ticket(id: str) -> str:
        return run_tool("ticket", id)

    @agents.function_tool
    def person(id: str) -> str:
        return run_tool("person", id)

    async def run(caller, question):
        async with openai.AsyncOpenAI(**caller.options) as client:
            model = model_class("m", client)
            agent = agents.Agent("desk", instructions="Help.", model=model, tools=[ticket, person])
            config = agents.RunConfig(tracing_disabled=True)
            if streamed:
                result = agents.Runner.run_streamed(agent, question, run_config=config)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, question, run_config=config)
        # Its chat model keeps no id, so the latest decision's is used.
        id = result.last_response_id or caller.status()["recent"][0]["trajectory_id"]
        return result.final_output, id, result.context_wrapper.usage.total_tokens

    agents.set_tracing_disabled(True)
    return lambda caller, question: asyncio.run(run(caller, question))


CLIENTS = {
    "sync": chat_loop(plain),
    "async": chat_loop(awaited),
    "accumulator": chat_loop(accumulated),
    "responses stream": responses_stream,
    "agents": agents_sdk(agents.OpenAIResponsesModel, False),
    "agents streamed": agents_sdk(agents.OpenAIResponsesModel, True),
    "agents over chat": agents_sdk(agents.OpenAIChatCompletionsModel, True),
}


@pytest.fixture(scope="module")
def warm(tmp_path_factory, running_provider):
    """One memory for both APIs, which has seen the plain tools and the Agents SDK's."""
    running_provider.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        with stack.proxy(tmp_path_factory.mktemp("store"), running_provider.url) as caller:
            caller.client = caller.sdk
            for n in range(100, 145):
                for name in ("sync", "agents"):
                    caller.rate(CLIENTS[name](caller, f"Where is the owner of {n}?")[1])
                caller.service.reuse.wait()
            yield caller


@pytest.mark.parametrize("name", CLIENTS)
def test_a_tool_loop_is_regenerated_then_replayed_and_adapted(warm, provider, name):
    def ask(question):
        provider.requests.clear()
        answer, id, tokens = CLIENTS[name](warm, question)
        notes = warm.status()["recent"][:3]
        assert len({note["trajectory_id"] for note in notes}) == 1
        assert (tokens == 0) == (not provider.requests)
        return answer, [note["action"] for note in notes], len(provider.requests), id

    n = 200 + list(CLIENTS).index(name)
    unusual = f"Do not say why, but find who has {n} by {name}"
    answer, actions, calls, id = ask(unusual)
    assert (answer, actions[-1]) == (f"At D{n}x.", "regenerate") and calls
    assert warm.rate(id).json()["stored"]
    assert ask(unusual)[:3] == (f"At D{n}x.", stack.REPLAYED, 0)
    assert ask(f"Where is the owner of {n + 50}?")[:3] == (f"At D{n + 50}x.", stack.ADAPTED, 0)


def test_the_model_takes_over_where_the_episode_leaves_the_path(warm, provider):
    provider.script = lambda _: "Nobody has it."
    actions = warm.ask("Where is the owner of 777?", tool=lambda name, id: "Error: no such ticket")
    assert actions == ["adapt", "regenerate"] and warm.answer == "Nobody has it."


def test_a_response_from_memory_can_be_referred_to_by_its_id(warm, provider):
    create = lambda **fields: warm.client.responses.create(model="m", tools=FLAT_TOOLS, **fields)  # noqa: E731
    first = create(input="Where is the owner of 300?")
    result = {"type": "function_call_output", "call_id": first.output[0].call_id}
    result["output"] = '{"desk": "home"}'
    assert not provider.requests
    assert create(input=[result], previous_response_id=first.id).output_text == "At home."
    reference = {"type": "item_reference", "id": first.output[0].id}
    query = {"role": "user", "content": "Where is the owner of 300?"}
    assert create(input=[query, reference, result]).output_text == "At home."
    with pytest.raises(openai.NotFoundError):
        other = stack.Caller(warm.url, "sk-other").sdk
        other.responses.create(model="m", input=[result], previous_response_id=first.id)


def test_a_response_from_memory_is_retrieved_and_deleted_only_by_its_tenant(warm, provider):
    responses = warm.client.responses
    made = responses.create(model="m", tools=FLAT_TOOLS, input="Where is the owner of 301?")
    assert responses.retrieve(made.id) == made
    *_, last = responses.retrieve(made.id, stream=True)
    assert last.response == made and not provider.requests
    provider.fault = lambda _: JSONResponse({}, 404)
    with pytest.raises(openai.NotFoundError):
        stack.Caller(warm.url, "sk-other").sdk.responses.retrieve(made.id)
    responses.delete(made.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(made.id)


def test_a_streamed_hit_is_well_formed(warm):
    lines = warm.post("Where is the owner of 100?", stream=True).text.split("\n\n")
    *chunks, done, rest = (line.removeprefix("data: ") for line in lines)
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    assert (done, rest) == ("[DONE]", "") and sum("role" in delta for delta in deltas) == 1
    ((call,),) = [delta["tool_calls"] for delta in deltas if "tool_calls" in delta]
    again = warm.post("Where is the owner of 100?").json()["choices"][0]["message"]
    assert call["index"] == 0 and call["id"] != again["tool_calls"][0]["id"]
