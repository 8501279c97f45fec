"""The `anthropic` SDK works through the proxy, and the provider's rules on thinking are kept."""

import asyncio
import json

import anthropic
import pytest
from starlette.responses import JSONResponse

from grpo_jax.reuse.handover import Providers
from grpo_jax.reuse.requests import Bypass, read_request
from grpo_jax.serving.http import Incoming
from grpo_jax.serving.local import Local
from grpo_jax.serving.messages_wire import MessagesAttempts, MessagesWire
from grpo_jax.types import Message, Options, ToolCall, Usage
from tests.serving import claude, stack
from tests.serving.claude import ADAPTIVE, BUDGET, CACHED, TOOLS, Agent
from tests.serving.stack import MODEL, REPLAYED

QUESTION = "Who has ticket 17?"
TEXT = {"type": "text", "text": "Hello."}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "ticket", "input": {"id": "17"}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Gone."}


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def read(*messages, **fields):
    fields = {"model": "m", "max_tokens": 99, "tools": TOOLS} | fields
    fields["messages"] = list(messages) or [user(TEXT)]
    return read_request(MessagesWire().as_chat(fields), ["ticket"])


def parsed(events):
    parse = MessagesWire().stream_parser()
    return [reply for reply in map(parse, events) if reply]


def test_markers_thinking_and_attribution_do_not_set_requests_apart():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    system = [{"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.a; cch=0f;"}]
    dressed = read(
        user(TEXT | CACHED),
        assistant(thought),
        assistant(CALL),
        user(RESULT | CACHED | {"content": [{"type": "text", "text": "Gone."}]}),
        system=[*system, TEXT | CACHED],
        tools=[tool | CACHED for tool in TOOLS],
        thinking=BUDGET,
        output_config={"effort": "low"},
        tool_choice={"type": "auto"},
        diagnostics={"previous_message_id": "msg_1"},
        **CACHED,
    )
    plain = {"role": "user", "content": "Hello."}
    assert dressed == read(plain, assistant(CALL), user(RESULT), system="Hello.")


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"user_id": "ann"}},
        {"stop_sequences": ["END"]},
        {"max_tokens": 50},
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        {"output_config": {"task_budget": {"total": 5}}},
        {"a_future_field": 1},
    ],
    ids=str,
)
def test_what_may_change_a_reply_scopes_the_memory(fields):
    assert read(**fields).context != read().context


def test_a_turn_from_memory_keeps_to_the_requests_constraints():
    call = Message("assistant", tool_calls=(ToolCall("c", "ticket", "{}"),))
    answer = Message("assistant", "[]")
    for choice, allowed in (
        ({"type": "any"}, [True, False]),
        ({"type": "none"}, [False, True]),
        ({"type": "tool", "name": "ticket"}, [True, False]),
        ({"type": "tool", "name": "person"}, [False, False]),
    ):
        assert list(map(read(tool_choice=choice).allows, (call, answer))) == allowed
    for kind in ("array", "object"):
        form = {"format": {"type": "json_schema", "schema": {"type": kind}}}
        assert read(output_config=form).allows(answer) == (kind == "array")


@pytest.mark.parametrize("flag", [{"is_error": True}, {"status": "failed"}], ids=str)
def test_a_flagged_result_is_an_error(flag):
    assert read(user(TEXT), assistant(CALL), user(RESULT | flag)).messages[-1].is_error


@pytest.mark.parametrize(
    ("reason", "messages", "fields"),
    [
        ("not_text", [user(IMAGE, TEXT)], {}),
        ("not_text", [user(TEXT), assistant(CALL), user(RESULT | {"content": [IMAGE]})], {}),
        ("not_text", [user(TEXT), assistant(CALL), user(RESULT | {"status": "running"})], {}),
        ("other_conversation", [user(TEXT), assistant(TEXT)], {}),
        ("other_conversation", [], {"max_tokens": 0}),
        ("other_tools", [], {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("other_tools", [], {"tools": [TOOLS[0] | {"defer_loading": True}]}),
        ("other_tools", [], {"mcp_servers": [{"authorization_token": "secret"}]}),
        ("provider_state", [], {"container": "container_1"}),
        ("provider_state", [], {"thread": {"type": "create"}}),
    ],
)
def test_what_memory_cannot_stand_in_for_is_a_bypass(reason, messages, fields):
    with pytest.raises(Bypass, match=reason):
        read(*messages, **fields)


def test_a_stream_gives_the_same_reply_with_cached_tokens_counted():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    reply = claude.reply_of([thought, TEXT, CALL, CALL | {"id": "toolu_2"}], "tool_use")
    calls = tuple(ToolCall(f"toolu_{n}", "ticket", '{"id": "17"}') for n in (1, 2))
    assert parsed(claude.events_of(reply)) == [whole := MessagesWire().read(reply)]
    assert whole.message == Message("assistant", "Hello.", calls, usage=Usage(90, 10))


def test_only_a_plain_finished_reply_is_whole():
    reasons = ["max_tokens", "pause_turn", "refusal", "stop_sequence", "server_timeout", None]
    replies = [claude.reply_of([TEXT], reason) for reason in reasons]
    replies.append(claude.reply_of([CALL | {"type": "server_tool_use"}, TEXT]))
    assert all(MessagesWire().read(reply).message.truncated for reply in replies)
    events = claude.events_of(claude.reply_of([CALL], "tool_use"))
    assert not parsed(events[:-1])
    for broken in ([*events, {"type": "error"}], [*events[:5], *events[6:]]):
        assert parsed(broken)[-1].message.truncated


def test_a_note_follows_the_users_own_message_and_leaves_the_marker():
    fields = {"messages": [user(TEXT), assistant(CALL), user(RESULT), user(TEXT | CACHED)]}
    noted = MessagesWire().with_note(fields, 1, "Note.")["messages"]
    assert noted == [*fields["messages"][:3], user(TEXT | CACHED, TEXT | {"text": "Note."})]


def test_thinking_is_dropped_only_where_the_proxy_may_have_broken_its_binding():
    thought = {"type": "redacted_thinking", "data": "d"}
    fields = {"messages": [user(TEXT), assistant(thought, CALL), user(RESULT)]}
    error, provider = "The block is bound to a different conversation.", Providers().of("t", "m")
    assert not MessagesAttempts(provider, fields).try_again(400, error)
    attempts = MessagesAttempts(provider, fields, may_have_changed=True)
    assert attempts.changed is None and attempts.try_again(400, error)
    assert attempts.changed == {"messages": [user(TEXT), assistant(CALL), user(RESULT)]}
    assert not attempts.try_again(400, error)


@pytest.fixture
def model(provider):
    provider.fault = claude.Claude()
    return provider.fault


@pytest.fixture
def agent(caller, model):
    return Agent(caller.url)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_is_relayed_unaltered_and_then_served(agent, caller, provider, stream):
    fields = {"stream": stream, "thinking": ADAPTIVE, "system": [TEXT | CACHED], "betas": ["b-1"]}
    fields["extra_query"] = {"beta": "true"}
    assert agent.ask(QUESTION, **fields) == MODEL
    assert agent.reply.usage.cache_read_input_tokens == 70
    for response, heard in zip(agent.responses, provider.requests, strict=True):
        assert (heard.url.path, heard.url.query) == ("/v1/messages", "beta=true")
        assert heard.raw == response.request.content
        for name in ("x-api-key", "anthropic-version", "anthropic-beta"):
            assert heard.headers[name] == response.request.headers[name]
    assert agent.rate(agent.reply.id)["stored"]

    assert agent.ask(QUESTION, **fields) == REPLAYED
    assert (agent.answer, agent.reply.stop_reason) == ("At D17x.", "end_turn")
    assert agent.reply.usage.input_tokens == agent.reply.usage.output_tokens == 0
    assert len(provider.requests) == 3
    saved = caller.status()["live"]
    assert saved["calls_saved"] == 3 and saved["tokens_saved"] > 200  # Mostly cached ones.
    stored = str(list(caller.service.reuse.store.records()))
    assert "At D17x." in stored and "private thought" not in stored and "sk-first" not in stored


@pytest.mark.slow
def test_the_sdks_tool_runner_gets_look_ups_in_later_rounds(agent, caller, provider):
    @anthropic.beta_tool
    def ticket(id: str) -> str:
        """Gets a ticket."""
        return stack.run_tool("ticket", id)

    @anthropic.beta_tool
    def person(id: str) -> str:
        """Gets a person."""
        return stack.run_tool("person", id)

    def model_calls(number, thread=False):
        caller.service.reuse.wait()
        provider.requests.clear()
        history = [user(TEXT), assistant(TEXT), user(TEXT | {"text": f"Who has {number} now?"})]
        fields = {"model": "m", "max_tokens": 99, "thinking": ADAPTIVE, "stream": True}
        fields |= {"messages": history, "metadata": {"user_id": f"user-{number}"}}
        fields["thread"] = thread
        runner = agent.sdk.beta.messages.tool_runner(tools=[ticket, person], **fields)
        assert runner.until_done().content[-1].text == f"At D{number}x."
        return len(provider.requests)

    assert model_calls(1000) == 3
    assert any(model_calls(number) == 1 for number in range(1007, 1300, 7))
    assert model_calls(2000, anthropic.omit) == 3  # The provider then holds the history.
    assert caller.status()["bypasses"] == {"provider_state": 3}


def test_a_checkpoint_answers_in_this_format_too():
    class Model:
        async def complete(self, messages, tools, options):
            assert ([m.content for m in messages], options.max_tokens) == (["Hi.", "Hello."], 9)
            return Message("assistant", tool_calls=(ToolCall("", tools[0].name, '{"id": '),))

    async def post(**fields):
        body = json.dumps({"max_tokens": 9, "system": "Hi.", "tools": TOOLS} | fields).encode()
        async with Local(Model(), "m", Options()).open(
            Incoming("POST", "/messages", "", [], body)
        ) as reply:
            return json.loads(reply.body)

    reply = anthropic.types.Message.model_validate(asyncio.run(post(messages=[user(TEXT)])))
    assert (reply.stop_reason, reply.content[0].input) == ("tool_use", {"invalid_json": '{"id": '})
    assert asyncio.run(post(messages=[user(IMAGE)]))["type"] == "error"


def moved(name, id):
    return (
        json.dumps({"desk": "D9", "moved": True}) if name == "person" else stack.run_tool(name, id)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("thinking", "first"), [(ADAPTIVE, "replay"), (BUDGET, "regenerate")])
def test_the_model_takes_over_from_memory_with_thinking_on(agent, model, provider, thinking, first):
    agent.learn(QUESTION, thinking=thinking)
    assert agent.ask(QUESTION, tool=moved, thinking=thinking) == [first, "replay", "regenerate"]
    assert agent.answer == "At D9."
    assert provider.requests[-1].raw == agent.response.request.content
    if thinking == BUDGET:
        assert agent.responses[0].headers["x-reuse-reason"] == "thinking"
    id = agent.id
    agent.ask("And ticket 18?", agent.messages, thinking=thinking, stream=True)
    assert (agent.answer, agent.id, model.refusals) == ("At D18x.", id, [])


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_calls_that_a_provider_refuses_are_told_as_text(agent, model, provider, stream):
    model.is_strict, fields = True, {"thinking": BUDGET, "stream": stream}
    agent.learn(QUESTION, **fields)
    assert agent.ask(QUESTION, tool=moved, **fields) == ["regenerate", "replay", "regenerate"]
    told = json.loads(provider.requests[-1].raw)["messages"][-1]
    assert claude.kinds(told) == ["tool_result", "text", "text"]
    assert told["content"][-1] == TEXT | CACHED | {"text": moved("person", "")}
    assert (agent.answer, len(model.refusals)) == ("At D9.", 1)
    assert agent.ask(QUESTION, tool=moved, **fields) == MODEL


@pytest.mark.slow
def test_an_example_keeps_thinking_valid_and_may_be_forgotten(start, model, provider):
    caller = start(reuse={"examples": True})
    agent, ann = Agent(caller.url), {"thinking": ADAPTIVE, "metadata": {"user_id": "ann"}}
    agent.learn(QUESTION, **ann)
    agent.ask("Who has ticket 18?", **ann)
    assert b"D17x" in provider.requests[-1].raw and not model.refusals
    caller.service.reuse.store.forget(containing="D17x")
    agent.ask("And ticket 19?", agent.messages, **ann)
    assert agent.answer == "At D19x." and model.refusals
    assert b"D17x" not in provider.requests[-1].raw


@pytest.mark.slow
def test_keys_workspaces_and_users_stay_apart(agent, caller, model):
    ann = {"metadata": {"user_id": "ann"}}
    agent.learn(QUESTION, **ann)
    session = {"x-claude-code-session-id": "1", "x-app": "cli"}
    assert agent.ask(QUESTION, extra_headers=session, **ann) == REPLAYED
    assert Agent(caller.url, as_bearer=True).ask(QUESTION, **ann) == REPLAYED
    assert agent.ask(QUESTION, metadata={"user_id": "bob"}) == MODEL
    for other in ({"workspace_id": "wrkspc_2"}, {"user_profile_id": "uprof_2"}):
        assert agent.ask(QUESTION, **ann, **other) == MODEL
    stranger = Agent(caller.url, "sk-second")
    for _ in range(2):
        assert stranger.ask(QUESTION, **ann) == MODEL
    agent.ask(QUESTION, **ann)
    with pytest.raises(anthropic.NotFoundError):
        stranger.rate(agent.id)

    model.revoked.add("sk-first")
    with pytest.raises(anthropic.AuthenticationError, match="invalid x-api-key"):
        agent.create("Hello?")
    with pytest.raises(anthropic.AuthenticationError, match="invalid x-api-key"):
        agent.create(QUESTION, **ann)


@pytest.mark.slow
def test_other_requests_and_the_providers_errors_pass_through(agent, caller, provider):
    assert agent.sdk.messages.count_tokens(model="m", messages=[user(TEXT)]).input_tokens == 42
    assert agent.create([user(TEXT, IMAGE)]).content[0].text == "Hello."
    assert agent.response.headers["x-reuse-action"] == "bypass"
    assert provider.requests[-1].raw == agent.response.request.content

    provider.fault = lambda _: claude.error(529, "overloaded_error", "Overloaded")
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error") as refused:
        agent.create(QUESTION)
    assert refused.value.status_code == 529

    events = claude.events_of(claude.reply_of([TEXT]))[:-1]
    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    provider.fault = lambda _: claude.streamed([*events, failure])
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        agent.create(QUESTION, stream=True)
    assert not agent.rate(agent.response.headers["x-trajectory-id"])["stored"]

    provider.fault = lambda _: JSONResponse({"object": "thread.message"})
    added = caller.http.post("/v1/threads/t/messages", json={"role": "user", "content": "Hi"})
    assert added.is_success and "x-trajectory-id" not in added.headers


@pytest.mark.slow
def test_the_proxys_own_errors_have_anthropics_shape(start, model, provider):
    url = start(access_token="door", max_body_bytes=2000).url
    with pytest.raises(anthropic.AuthenticationError) as refused:
        Agent(url).create(QUESTION)
    body = refused.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "authentication_error")
    for agent in (Agent(url, **{"x-access-token": "door"}), Agent(url, "door")):
        agent.create(QUESTION)
        assert "door" not in provider.requests[-1].headers.values()
    with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
        agent.create("word " * 500)
