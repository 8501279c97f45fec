"""A task file's `agent(row, endpoint)`. Scripted models test the plumbing, on loopback."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace

import jax
import numpy as np
import openai
import pytest

from grpo_jax import api
from grpo_jax.examples import parcels
from grpo_jax.experiments.benchmarks import endpoint as endpoint_benchmark
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import Objective
from grpo_jax.learning.packing import _paths
from grpo_jax.models.byte_tokenizer import byte_chat_format, byte_tokenizer
from grpo_jax.models.chat import ChatFormat
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.serving.http import Incoming
from grpo_jax.serving.local import Local
from grpo_jax.tasks.own.agent import build_agent
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.training.rollout import Rollout, require_some_ran
from grpo_jax.types import (
    ContextOverflow,
    InputError,
    Message,
    ModelError,
    Options,
    Tokens,
    ToolCall,
    Usage,
)
from tests import tiny
from tests.remote import remote_model

PROMPTS = "".join(
    json.dumps({"prompt": f"Say {n}.", "reference": f"r{n}", "n": n, "family": "f"}) + "\n"
    for n in range(12)
)
CHAT = byte_chat_format()
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"a": {}, "b": {}}}}
SCHEMAS = [{"type": "function", "function": LOOK}]
CALL = calling("look", b=1.0, a="x")


class Writer:
    """Gives scripted turns ids that no encoding of their text gives, as sampling may."""

    chat, context = CHAT, 600

    def __init__(self, reply):
        self._reply, self.asked = reply, []

    async def complete(self, messages, tools, options):
        prompt = CHAT.prompt(messages, tools)
        if len(prompt) >= self.context:
            raise ContextOverflow(f"A prompt of {len(prompt)} tokens leaves no room.")
        self.asked.append((messages, options))
        reply = self._reply(messages, options)
        reply = Message("assistant", reply) if isinstance(reply, str) else reply
        ids = CHAT.encode(f"~{reply.content}~{options.seed % 1000}") + CHAT.stop_ids[:1]
        tokens = Tokens(prompt, ids, (-1.0,) * len(ids))
        return replace(reply, tokens=tokens, usage=Usage(len(prompt), len(ids)))


def calls_then_answers(messages, options):
    return "Done." if messages[-1].role == "tool" else replace(CALL, content="I will look.")


def config_of(folder, code, prompts=PROMPTS, name="own", **settings):
    (folder / "prompts.jsonl").write_text(prompts)
    (folder / "task.py").write_text(code)
    paths = {"data.path": folder / "prompts.jsonl", "data.task_file": folder / "task.py"}
    return api.load_config(name, paths | {k.replace("__", "."): v for k, v in settings.items()})


@pytest.fixture
def play(tmp_path):
    """Returns a function that runs an agent for some episodes at once, and returns them."""

    def run(agent, model=None, count=1, seconds=30.0, max_turns=4, code="", prompts=PROMPTS):
        code += "\ndef agent(row, endpoint): pass"
        config = config_of(tmp_path, code, prompts, data__agent_seconds=seconds)
        suite, model = build_suite(config), model or Writer(calls_then_answers)
        acting = build_agent(config, replace(suite.environment.module, agent=agent))(
            model, max_turns
        )
        rollout = Rollout(acting, suite.environment, Options(32, 0.7))
        return asyncio.run(rollout.group(suite.train[:1], [None] * count, 5)).trajectories

    return run


def client_of(endpoint, kind=openai.OpenAI):
    return kind(base_url=endpoint.base_url, api_key=endpoint.api_key, max_retries=0)


def user(text):
    return {"role": "user", "content": text}


def ask(endpoint, *messages, **fields):
    with client_of(endpoint) as client:
        reply = client.chat.completions.create(model=endpoint.model, messages=messages, **fields)
    return reply.choices[0].message


def result_of(message, text="7"):
    return {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": text}


def assert_one_exact_path(episode, turns=2):
    assert episode.status == "answered", episode.notes
    assert len(episode.conversations) == 1 and len(episode.turns) == turns
    (path,) = _paths(episode)
    assert len(path.sampled) == episode.generated_tokens


AS_TOOLS = '''
SYSTEM_PROMPT = "Be brief."
def look(a: str) -> str:
    """Looks."""
    return a[::-1]
TOOLS = [look]
'''
AS_AGENT = """
import json, openai
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
LOOK = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": LOOK}]

def agent(row, endpoint):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = [{"role": "system", "content": "Be brief."}]
    messages.append({"role": "user", "content": row["prompt"]})
    while True:
        message = client.chat.completions.create(
            model=endpoint.model, messages=messages, tools=TOOLS, temperature=0, seed=1
        ).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = json.loads(call.function.arguments)["a"][::-1]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
"""


class EagerChat(ChatFormat):
    """Reads most of a random model's replies as calls, which it would never write by itself."""

    def parse(self, ids, tools, thinking=False):
        message = super().parse(ids, (), thinking)
        if message.truncated or ids[0] % 3 == 0:
            return message
        return replace(message, tool_calls=calling("look", a=str(sum(ids))).tool_calls)


def test_tools_and_an_agent_give_the_same_tokens_and_the_same_gradient(tmp_path):
    chat = EagerChat(byte_tokenizer(), "compact", range(0, 256, 5))
    model = LocalModel(tiny.tiny_sampler(chat.stop_ids), chat, 256)
    params, lora = ({name: tiny.tiny_weights()[name]} for name in ("params", "lora"))
    learner = Learner(tiny.DECODER, tiny.one_device(), params, None, Objective(), [256])

    def step(code, seed=3):
        suite = build_suite(config_of(tmp_path, code))
        rollout = Rollout(suite.agent(model, 3), suite.environment, Options(8))
        episodes = asyncio.run(rollout.group(suite.train[:1], [None] * 16, seed)).trajectories
        scored = [replace(e, advantage=len(e.answer) - len(e.results) + 0.5) for e in episodes]
        batches = [learner.place(batch) for batch in learner.pack(scored)]
        gradient = jax.tree.leaves(learner.gradient(lora, batches)[0])
        said = [
            (e.status, e.answer, [(t.tokens.prompt, t.tokens.ids) for t in e.turns])
            for e in episodes
        ]
        return said, np.concatenate([np.ravel(leaf) for leaf in gradient])

    (said, gradient), (through, its_gradient) = step(AS_TOOLS), step(AS_AGENT)
    assert {status for status, *_ in said} == {"answered", "truncated", "out_of_turns"}
    assert through == said and np.abs(gradient).max() > 0
    np.testing.assert_array_equal(its_gradient, gradient)
    assert step(AS_AGENT, seed=4)[0] != said


def respelt(message):
    """Returns a reply and its result with another id, other JSON, parts, and no text."""
    function = {"name": "look", "arguments": '{ "a":"\\u0078",\n"b":1 }'}
    turn = {"role": "assistant", "tool_calls": [{"id": "mine", "function": function}]}
    parts = [{"type": "text", "text": "7"}]
    return turn, {"role": "tool", "tool_call_id": "mine", "content": parts}


@pytest.mark.parametrize("echo", [lambda message: (message, result_of(message)), respelt])
def test_a_reply_that_comes_back_in_any_spelling_keeps_its_ids(play, echo):
    def agent(row, endpoint):
        opening = {"role": "developer", "content": "Be brief."}, user(row["prompt"])
        message = ask(endpoint, *opening, tools=SCHEMAS)
        return ask(endpoint, *opening, *echo(message), tools=SCHEMAS).content

    (episode,) = play(agent)
    assert_one_exact_path(episode)
    assert episode.answer == "Done." and episode.conversations[0].tools[0].name == "look"
    assert [m.tool_call_id for m in episode.results] == [c.id for c in episode.tool_calls]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_responses_go_on_by_items_or_by_id(play, stream, by_id):
    async def agent(row, endpoint):
        async def create(**fields):
            fields |= {"model": endpoint.model, "tools": [{"type": "function", **LOOK}]}
            if not stream:
                return await client.responses.create(instructions="Be brief.", **fields)
            async with client.responses.stream(instructions="Be brief.", **fields) as events:
                return await events.get_final_response()

        async with client_of(endpoint, openai.AsyncOpenAI) as client:
            first = await create(input=row["prompt"])
            call = first.output[-1]
            result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
            if by_id:
                return (await create(input=[result], previous_response_id=first.id)).output_text
            return (await create(input=[user(row["prompt"]), *first.output, result])).output_text

    (episode,) = play(agent)
    assert_one_exact_path(episode)
    assert episode.answer == "Done."


def test_a_chat_stream_is_the_same_conversation(play):
    def agent(row, endpoint):
        messages, client = [user(row["prompt"])], client_of(endpoint)
        for _ in range(2):
            with client.chat.completions.stream(model="any", messages=messages) as events:
                message = events.get_final_completion().choices[0].message
            messages += [message, result_of(message)] if message.tool_calls else []
        return message.content

    assert_one_exact_path(*play(agent))


def test_retries_branches_and_summaries_are_conversations_that_learn_each_turn_once(play):
    def agent(row, endpoint):
        question = user(row["prompt"])
        first, _ = (ask(endpoint, question, tools=SCHEMAS) for _ in range(2))
        for text in ("7", "8"):
            ask(endpoint, question, first, result_of(first, text), tools=SCHEMAS)
        return ask(endpoint, user("In short."), first, result_of(first), tools=SCHEMAS).content

    model = Writer(calls_then_answers)
    (episode,) = play(agent, model)
    assert [len(said.messages) for said in episode.conversations] == [4, 2, 4, 4]
    seeds = [options.seed for _, options in model.asked]
    assert len(episode.turns) == 5 and len(set(seeds)) == 4
    assert seeds[0] == seeds[2]  # The main conversation keeps the episode's, as the tool loop does.
    assert sum(len(path.sampled) for path in _paths(episode)) == episode.generated_tokens
    assert len(episode.tool_calls) == 2 and len(episode.results) == 1
    first, answer, _, branch, summary = (turn.tokens for turn in episode.turns)
    for later in (answer, branch):
        assert later.prompt[: len(first.prompt + first.ids)] == first.prompt + first.ids
    assert CHAT.decode(first.ids) in CHAT.decode(summary.prompt)


def test_a_result_that_comes_back_under_another_prompt_stays_with_its_call(play):
    def agent(row, endpoint):
        message = ask(endpoint, user("Go."), tools=SCHEMAS, tool_choice="required")
        return ask(endpoint, user("Go."), *respelt(message), tools=SCHEMAS).content

    (episode,) = play(agent, code="REPLAYABLE_TOOLS = ['look']")
    first, second = episode.conversations
    assert episode.results == first.messages[-1:] and first.tools[0].replayable
    assert episode.results[0].tool_call_id == episode.tool_calls[0].id
    assert [m.given for m in second.messages] == [False, True, True, False]


def test_the_runs_seeds_rule_in_whatever_order_sub_agents_ask(play):
    def run(*order):
        def agent(row, endpoint):
            for text in order:
                ask(endpoint, user(text), temperature=0, seed=9, max_tokens=1000)

        model = Writer(lambda messages, options: "Yes.")
        play(agent, model, count=2)
        assert {(o.temperature, o.max_tokens) for _, o in model.asked} == {(0.7, 32)}
        return {(messages[0].content, options.seed) for messages, options in model.asked}

    seeds = run("a", "b", "a")
    assert seeds == run("b", "a", "a") and len({seed for _, seed in seeds}) == 6


def test_a_stop_text_ends_the_sampled_ids_too(play):
    def agent(row, endpoint):
        thought = ask(endpoint, user("Go."), stop=["Seen:"])
        return thought.content + ask(endpoint, user("Go."), thought, user("Seen: 7")).content

    (episode,) = play(agent, Writer(lambda m, _: "Done." if m[1:] else "Look. Seen: invented"))
    assert_one_exact_path(episode)
    assert (
        episode.answer == "Look. Done." and CHAT.decode(episode.turns[0].tokens.ids)[-5:] == "Seen:"
    )


def test_a_format_or_a_forced_call_is_asked_for_in_the_prompt(play):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"required": ["city"]}}}
    forced = {"type": "function", "function": {"name": "look"}}

    def agent(row, endpoint):
        ask(endpoint, user("Go."), response_format=form)
        message = ask(endpoint, user("Go."), tools=SCHEMAS, tool_choice=forced)
        single = ask(endpoint, user("Go."), tools=SCHEMAS, parallel_tool_calls=False)
        return [len(message.tool_calls), len(single.tool_calls)]

    (episode,) = play(agent, Writer(lambda *_: replace(CALL, tool_calls=CALL.tool_calls * 2)))
    assert episode.answer == "[2, 1]"
    formed, called, plain = (said.messages[0] for said in episode.conversations)
    assert '["city"]' in formed.content and "look" in called.content and plain.role == "user"


def test_results_reach_the_model_in_the_order_of_the_calls(play):
    def agent(row, endpoint):
        message = ask(endpoint, user("Go."), tools=SCHEMAS)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": call.function.arguments}
            for call in message.tool_calls
        ]
        ask(endpoint, user("Go."), message, *reversed(results), tools=SCHEMAS)
        return "Done."

    both = replace(CALL, tool_calls=(ToolCall("", "look", "1"), ToolCall("", "look", "2")))
    (episode,) = play(agent, Writer(lambda *_: both))
    assert [result.content for result in episode.results] == ["1", "2"]


def test_past_the_context_comes_openais_error_from_which_an_agent_may_recover(play):
    def agent(row, endpoint):
        with pytest.raises(openai.BadRequestError) as refused:
            ask(endpoint, user("long " * 200))
        error = refused.value
        assert (error.code, error.param) == ("context_length_exceeded", "messages")
        assert "This model's maximum context length is 600 tokens" in error.message
        assert error.code in str(error)
        return ask(endpoint, user("Short.")).content

    def grows(row, endpoint):
        message = ask(endpoint, user("Go."))
        ask(endpoint, user("Go."), message, result_of(message, "long " * 200))

    assert_one_exact_path(*play(agent), turns=1)
    (episode,) = play(grows)
    assert episode.status == "out_of_context" and len(episode.results) == 1
    require_some_ran([episode], "step 1")
    with pytest.raises(InputError, match="maximum context length"):
        require_some_ran(play(lambda row, endpoint: ask(endpoint, user("long " * 200))), "step 1")


def test_an_agent_that_retries_for_ever_runs_out_of_turns(play):
    def agent(row, endpoint):
        with client_of(endpoint) as client:
            while True:
                client.chat.completions.create(model="any", messages=[user("Go.")])

    (episode,) = play(agent, max_turns=1)
    assert (episode.status, len(episode.turns)) == ("out_of_turns", 8)
    assert "agent.max_turns=1" in episode.notes["error"]


def test_an_agent_that_retries_past_the_context_for_ever_is_ended(play):
    def agent(row, endpoint):
        with client_of(endpoint) as client:
            while True:
                try:
                    client.chat.completions.create(model="any", messages=[user("long " * 200)])
                except openai.BadRequestError as error:
                    codes.append(error.code)

    codes = []
    (episode,) = play(agent, max_turns=1, seconds=3)
    assert episode.status == "failed" and "hung" in episode.notes["error"]
    assert codes[:9] == ["context_length_exceeded"] * 8 + ["too_many_failures"]


def test_a_conversation_may_begin_with_the_assistants_greeting(play):
    greeting = {"role": "assistant", "content": "How can I help?"}
    (episode,) = play(
        lambda row, endpoint: ask(endpoint, greeting, user("Go.")).content, Writer(lambda *_: "Ok.")
    )
    assert_one_exact_path(episode, turns=1)
    assert greeting["content"] in CHAT.decode(episode.turns[0].tokens.prompt)


def test_the_old_field_functions_is_refused_and_not_dropped(play):
    (episode,) = play(lambda row, endpoint: ask(endpoint, user("Go."), functions=[LOOK]))
    assert episode.status == "failed" and "Send tools" in episode.notes["error"]


def test_forty_plain_agents_run_at_once_each_with_a_key_that_expires(play):
    everyone, endpoints = threading.Barrier(40), []

    def agent(row, endpoint):
        endpoints.append(endpoint)
        everyone.wait(30)
        return ask(endpoint, user(endpoint.api_key)).content

    episodes = play(agent, Writer(lambda messages, _: messages[0].content), count=40)
    assert {e.answer for e in episodes} == {e.api_key for e in endpoints} and len(episodes) == 40
    assert all(e.messages[0].content == e.answer and len(e.turns) == 1 for e in episodes)
    with pytest.raises(openai.AuthenticationError, match="episode has ended"):
        ask(endpoints[0], user("Go."))


def raises(row, endpoint):
    ask(endpoint, user("Go."))
    raise KeyError("lost")


async def leaves(row, endpoint):
    sys.exit(3)


def waits(row, endpoint):
    threading.Event().wait()


async def awaits(row, endpoint):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("agent", "cause"),
    [(raises, "KeyError: 'lost'"), (leaves, "SystemExit"), (waits, "hung"), (awaits, "hung")],
)
def test_an_agent_that_raises_or_hangs_fails_with_its_traceback(play, caplog, agent, cause):
    episodes = play(agent, count=2, seconds=0.2 if cause == "hung" else 30)
    for episode in episodes:
        assert episode.status == "failed" and len(episode.turns) == (agent is raises)
        assert f"in {agent.__name__}" in episode.notes["error"] and cause in episode.notes["error"]
    assert caplog.text.count(cause) == 1
    with pytest.raises(InputError, match=f"(?s)all 2 episodes of step 1.*in {agent.__name__}"):
        require_some_ran(episodes, "step 1")
    require_some_ran([episodes[0], replace(episodes[1], status="answered", notes={})], "step 1")


def test_an_async_agent_that_blocks_its_loop_fails_alone(play):
    loops = []

    async def agent(row, endpoint):
        loops.append(asyncio.get_running_loop())
        if len(loops) == 2:
            threading.Event().wait()
        await asyncio.sleep(0.05)
        return "Done."

    episodes = play(agent, count=4, seconds=1)
    assert sorted(e.status for e in episodes) == ["answered"] * 3 + ["failed"]
    assert loops[0] is loops[1] is not loops[-1]


def test_async_agents_with_a_blocking_client_still_ask_at_once(play):
    class Together(ScriptedModel):
        async def complete(self, *asked):
            await asyncio.wait_for(everyone.wait(), 30)
            return await super().complete(*asked)

    async def agent(row, endpoint):
        return ask(endpoint, user("Go.")).content

    everyone = asyncio.Barrier(3)
    assert [e.answer for e in play(agent, Together(lambda _: "Yes."), 3)] == ["Yes."] * 3


def test_time_with_the_model_is_no_hang_nor_is_waiting_for_an_episode_that_has_it(play):
    class Slow(ScriptedModel):
        async def complete(self, *asked):
            await asyncio.sleep(2.5 * (not self.requests))
            return await super().complete(*asked)

    def agent(row, endpoint):
        with lock:
            return ask(endpoint, user("Go.")).content

    lock = threading.Lock()
    assert [e.answer for e in play(agent, Slow(lambda _: "Yes."), 2, seconds=2)] == ["Yes."] * 2


def test_a_key_in_the_environment_is_refused(play, monkeypatch):
    with pytest.raises(InputError, match="would be mixed up"):
        play(lambda row, endpoint: monkeypatch.setenv("OPENAI_API_KEY", endpoint.api_key))


def test_a_key_in_a_frameworks_global_is_refused(play, monkeypatch):
    import agents

    def agent(row, endpoint):
        client = client_of(endpoint, openai.AsyncOpenAI)
        agents.set_default_openai_client(client, use_for_tracing=False)

    monkeypatch.setattr("agents.models._openai_shared._default_openai_client", None)
    with pytest.raises(InputError, match="set_default_openai_client"):
        play(agent)


def test_a_failure_of_the_model_is_not_the_agents(play):
    def broken(messages, options):
        raise ModelError("down")

    with pytest.raises(ModelError, match="down"):
        play(lambda row, endpoint: ask(endpoint, user("Go.")), Writer(broken))


def test_the_row_has_no_reference_and_an_agent_without_the_model_is_told_so(play, caplog):
    code = "def episode(row): yield 'set up'"
    (episode,) = play(lambda row, endpoint, state: [sorted(row), state], code=code)
    assert json.loads(episode.answer) == [["n", "prompt"], "set up"] and not episode.turns
    assert "endpoint.base_url" in caplog.text


def test_a_user_makes_the_agent_go_on_from_a_rows_messages(play):
    history = [user("Hi."), {"role": "assistant", "content": "Hello."}]
    rows = ({"messages": [*history, user(f"Say {n}.")], "reference": "x"} for n in range(12))
    code = "def user(row, messages): return 'Again.' if len(messages) < 5 else None"
    (episode,) = play(
        lambda row, endpoint: ask(endpoint, *row["messages"]).content,
        Writer(lambda messages, _: f"After {len(messages)}."),
        code=code,
        prompts="\n".join(map(json.dumps, rows)),
    )
    assert_one_exact_path(episode)
    assert episode.answer == "After 5." and episode.messages[1].given


def test_a_tool_or_a_helper_that_is_named_agent_stays_one(tmp_path):
    for code in ("TOOLS = [agent]", "def look(): pass\nTOOLS = [look]"):
        suite = build_suite(config_of(tmp_path, f"def agent(name, desk): return 1\n{code}"))
        assert len(suite.environment.tools) == 1 and suite.agent.__name__ == "OwnAgent"


def test_a_helper_named_agent_beside_tools_that_are_methods_stays_one(tmp_path):
    code = "class Desk:\n def look(self): pass\nTOOLS = [Desk().look]\ndef agent(name, desk): pass"
    assert build_suite(config_of(tmp_path, code)).agent.__name__ == "OwnAgent"


def test_no_proxy_gets_the_agents_requests(tmp_path, monkeypatch):
    code = AS_AGENT.replace("client = openai.OpenAI(", "client = EARLY.with_options(")
    code += "EARLY = openai.OpenAI(api_key='unused')"
    with remote_model(lambda messages: "From the proxy.") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "example.org")
        build_suite(config_of(tmp_path, AS_TOOLS))
        assert os.environ["no_proxy"] == "example.org"
        suite = build_suite(config_of(tmp_path, code))
        agent = suite.agent(ScriptedModel(lambda _: "Yes."), 2)
        episode = Rollout(agent, suite.environment, Options()).episode(suite.test[0], None)
        assert asyncio.run(episode).answer == "Yes." and not proxy.requests


def follows_the_ids(messages, options):
    found = json.loads(messages[-1].content) if messages[-1].role == "tool" else {}
    if "city" in found:
        return f"It is in {found['city']}."
    if found:
        name, key = (
            ("get_order", "order_id") if "order_id" in found else ("track_parcel", "parcel_id")
        )
        return calling(name, **{key: found[key]})
    return calling("find_customer", name=" ".join(messages[-1].content.split("'")[0].split()[-2:]))


@pytest.mark.parametrize("example", ["parcels", "parcels_agents_sdk", "parcels_langgraph"])
def test_each_framework_follows_three_calls_in_one_conversation(tmp_path, example):
    rows = [row for row in parcels.rows() if "s order in now" in row["prompt"]]
    code = f"from grpo_jax.examples.{example} import *"
    suite = build_suite(config_of(tmp_path, code, "\n".join(map(json.dumps, rows))))
    model = Writer(follows_the_ids)
    model.context = 2000
    rollout, task = Rollout(suite.agent(model, 4), suite.environment, Options()), suite.test[0]
    for episode in asyncio.run(rollout.group([task], [None] * 3, 0)).trajectories:
        assert_one_exact_path(episode, turns=4)
        assert episode.answer == f"It is in {task.reference}."


@pytest.mark.parametrize(
    ("fields", "reply", "status"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', 200),
        ({"response_format": {"type": "json_object"}}, "Sure.", 400),
        ({"tool_choice": "required"}, CALL, 200),
        ({"tool_choice": "required"}, "Sure.", 400),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, CALL, 400),
    ],
)
def test_a_served_checkpoint_gives_only_a_reply_that_complies(fields, reply, status):
    body = json.dumps({"messages": [user("Go.")], "tools": SCHEMAS} | fields).encode()
    served = Local(ScriptedModel(lambda _: reply), "m", Options())
    request = Incoming("POST", "/chat/completions", "", [], body)
    assert asyncio.run(served.answer(request)).status == status


def test_a_remote_model_is_evaluated_through_the_same_agent(tmp_path):
    def reply(messages):
        if messages[-1]["role"] == "tool":
            return messages[-1]["content"]
        function = {
            "name": "look",
            "arguments": json.dumps({"a": messages[1]["content"][-2:3:-1] + "r"}),
        }
        return {"tool_calls": [{"id": "theirs", "function": function}]}

    with remote_model(reply) as server:
        config = config_of(tmp_path, AS_AGENT, remote__model="m", remote__base_url=server.url)
        tested = asyncio.run(api.evaluate(config, remote=True))["eval"]["m"]
    assert (tested["success"], tested["turns"]) == (1, 2)


MOODY = """
def agent(row, endpoint, run=agent):
    if row["n"] % 4 == 0:
        raise KeyError("moody")
    return run(row, endpoint)

def odd(calls, status, row): return len(status) % 2
REWARDS = [odd]
"""


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_trains_resumes_and_opens_in_a_notebook(tmp_path, staleness):
    settings = {"grpo__staleness": staleness, "grpo__groups_per_step": 4, "grpo__group_size": 2}
    config = config_of(tmp_path, AS_AGENT + MOODY, name="own:smoke", **settings)
    for steps in (1, 2):
        config.grpo.steps = steps
        asyncio.run(api.train(config, tmp_path / "run"))
    table = api.load_run(tmp_path / "run").trajectories(split="train")
    assert set(table.step) == {1, 2} and table.tokens.sum() > 0
    assert all("moody" in t.notes["error"] for t in table[table.status == "failed"].trajectory)
    policy = asyncio.run(api.load_policy(tmp_path / "run"))
    task = next(task for task in policy.suite.train if int(task.context["n"]) % 4)
    assert asyncio.run(policy.ask(task)).turns[0].tokens


@pytest.mark.slow
def test_the_benchmark_times_the_same_work_both_ways():
    brief = {"grpo.groups_per_step": 1, "grpo.group_size": 2}
    result = asyncio.run(endpoint_benchmark.measure("own:smoke", brief, 1))
    assert result["episodes_with_the_same_tokens"] == result["episodes"] == 2
    assert result["endpoint"]["turns"] == result["tools"]["turns"] > 0


HANGS_IN_A_POOL = """
import concurrent.futures, threading

def agent(row, endpoint):
    concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait).result()
"""


@pytest.mark.slow
def test_a_run_whose_agent_always_hangs_stops_with_the_place_and_exits(tmp_path):
    config_of(tmp_path, HANGS_IN_A_POOL)
    flags = {"path": tmp_path / "prompts.jsonl", "task_file": tmp_path / "task.py"}
    command = [sys.executable, "-m", "grpo_jax.experiments.train", "--config=own:smoke"]
    command += [f"--config.data.{k}={v}" for k, v in (flags | {"agent_seconds": 0.3}).items()]
    done = subprocess.run(
        [*command, f"--workdir={tmp_path / 'run'}"], capture_output=True, text=True, timeout=180
    )
    assert done.returncode and "Your agent failed in all" in done.stderr
    assert 'task.py", line 5, in agent' in done.stderr.partition("failed in all")[2]
