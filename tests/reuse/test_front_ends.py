"""The same scenarios through the engine's three front ends: proxy, `MemoryClient` and trial."""

import asyncio
import contextlib
import json
from dataclasses import replace

import openai
import pytest
from starlette.responses import JSONResponse, StreamingResponse

from grpo_jax.api import InputError, MemoryClient
from grpo_jax.clients.openai_wire import read_message, read_tool, write_message
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.trial import ReusingModel
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.types import Conversation, Message, Options, Trajectory
from tests.providers.test_contract import connections, joined
from tests.serving import conftest, stack
from tests.serving.stack import TOOLS, eventually, run_tool

direct, provider, running_provider = conftest.direct, conftest.provider, conftest.running_provider

MODEL, MEMORY = 3 * ["model"], 3 * ["memory"]
NAMES, QUERY, CUT = ["ticket", "person"], "Who has 1?", "It was cut sh"
OVER_HTTP = ["proxy", "proxy streamed", "client", "client streamed"]


class Front:
    """An agent behind one front end. `ask` returns who wrote each turn."""

    def ask(self, query=QUERY, tool=run_tool, **first_fields):
        self.messages, writers = [{"role": "user", "content": query}], []
        while True:
            message, is_memorys = self.turn({} if writers else first_fields)
            writers.append("memory" if is_memorys else "model")
            self.messages.append(message)
            if not message.get("tool_calls"):
                self.answer = message["content"]
                self.end()
                return writers
            for call in message["tool_calls"]:
                result = tool(call["function"]["name"], **json.loads(call["function"]["arguments"]))
                self.messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": result}
                )

    def learn(self, *query, **fields):
        self.ask(*query, **fields)
        self.rate(1)


class SdkFront(Front):
    def __init__(self, client, reuse, rate, stream):
        self.client, self.reuse, self._rate, self.stream = client, reuse, rate, stream

    def turn(self, fields):
        reply = self.client.chat.completions.create(
            model="m", messages=self.messages, tools=TOOLS, stream=self.stream, **fields
        )
        self.id, message = (
            joined(reply) if self.stream else (reply.id, reply.choices[0].message.to_dict())
        )
        return message, self.id.startswith("chatcmpl-memory-")

    def end(self):
        pass

    def rate(self, reward):
        self._rate(self.id, reward)


class TrialFront(Front):
    def __init__(self, reuse, provider):
        self.reuse, self.provider, self.turns = reuse, provider, []
        self.tools = tuple(replace(read_tool(tool), replayable=True) for tool in TOOLS)
        self.model = ReusingModel(ScriptedModel(self._script), reuse, "m")

    def _script(self, _):
        if isinstance(turn := self.provider.script(self.messages), str):
            return Message("assistant", turn, truncated=turn == CUT)
        return calling(turn[0], **turn[1])

    def _history(self):
        turns = iter(self.turns)
        return [next(turns) if m["role"] == "assistant" else read_message(m) for m in self.messages]

    def turn(self, _):
        turn = asyncio.run(self.model.complete(self._history(), self.tools, Options()))
        self.turns.append(turn)
        return write_message(turn), turn.action != "regenerate"

    def end(self):
        said, self.turns = Conversation(tuple(self._history()), self.tools), []
        status = "truncated" if self.answer == CUT else "answered"
        self.id = self.reuse.record(Trajectory((said,), self.answer, status), "m")

    def rate(self, reward):
        self.reuse.feedback(self.id, reward)


@pytest.fixture(params=[*OVER_HTTP, "trial"])
def open_front(request, tmp_path, provider, monkeypatch):
    kind, stream = request.param.split()[0], request.param.endswith("streamed")

    def sdk(url):
        options = {"api_key": "sk-first", "max_retries": 0, "http_client": connections()}
        return openai.OpenAI(base_url=f"{url}/v1", **options)

    def open_front(rollout=100, **settings):
        settings = {"audit_rate": 0} | settings
        if kind == "trial":
            reuse = Reuse(Store(tmp_path, "hashing"), rollout=rollout, background=False, **settings)
            return TrialFront(opened.enter_context(contextlib.closing(reuse)), provider)
        if kind == "proxy":
            proxy = stack.proxy(tmp_path, provider.url, reuse=settings, rollout=rollout)
            caller = opened.enter_context(proxy)
            return SdkFront(sdk(caller.url), caller.service.reuse, caller.rate, stream)
        settings |= {"replayable_tools": NAMES, "embedder": "hashing", "rollout": rollout}
        client = MemoryClient(sdk(provider.url), tmp_path, **settings)
        opened.callback(client.close)
        return SdkFront(client, client._reuse, client.feedback, stream)

    with contextlib.ExitStack() as opened:
        yield open_front


def has_counts(front, **counts):
    """The proxy counts a stream that was broken off after the client has gone on."""
    return eventually(lambda: front.reuse.stats().items() >= counts.items(), 10)


def answers_with(text):
    def script(messages):
        return text if isinstance(turn := stack.next_turn(messages), str) else turn

    return script


def test_only_a_rated_episode_is_served_until_a_complaint(open_front):
    front = open_front()
    assert front.ask() == front.ask() == MODEL
    front.rate(1)
    assert front.ask() == MEMORY and front.answer == "At D1x."
    front.rate(0)
    assert front.ask() == MODEL
    assert has_counts(front, replay=3, regenerate=9, audit=0, shadow=0, checked=0)


def test_unrated_episodes_are_served_by_choice(open_front):
    front = open_front(reuse_unrated=True)
    front.ask()
    eventually(front.reuse.store.counts)
    assert front.ask() == MEMORY


def test_an_audit_compares_each_turn_and_counts_each_episode_once(open_front, provider):
    front = open_front(audit_rate=1)
    front.learn()
    assert front.ask() == MODEL
    assert has_counts(front, audit=3, audited_repeats=3, model_disagreed=0, checked=1, wrong=0)
    provider.script = answers_with("Elsewhere.")
    assert front.ask() == MODEL
    assert has_counts(front, model_disagreed=1, checked=2, wrong=1, wrong_calls=0)
    provider.script = lambda _: "I would rather not."
    front.ask()
    assert has_counts(front, model_disagreed=2, checked=3, wrong=2, wrong_calls=1)


@pytest.mark.parametrize("settings", [{"audit_rate": 0.5}, {"rollout": 50}], ids=str)
@pytest.mark.parametrize("open_front", ["proxy", "client", "trial"], indirect=True)
def test_a_share_takes_whole_episodes(open_front, settings):
    front = open_front(**settings)
    front.learn()
    found = []
    while len(found) < 8 or MODEL not in found or MEMORY not in found:
        found.append(front.ask())
        assert found[-1] in (MODEL, MEMORY) and len(found) < 40


def test_shadow_serves_nothing_and_reports_without_ratings(open_front, provider):
    front = open_front(rollout=0)
    front.ask()
    eventually(front.reuse.store.counts)
    assert front.ask() == MODEL
    provider.script = lambda _: "I would rather not."
    front.ask()
    assert has_counts(front, shadow=4, replay=0, audit=0, checked=2, wrong=1, wrong_calls=1)


@pytest.mark.parametrize("open_front", ["proxy streamed"], indirect=True)
def test_a_stream_is_compared_before_the_client_has_its_end(open_front, provider):
    front = open_front(audit_rate=1)
    front.learn()

    async def stays_open():
        yield stack.sse(stack.chunk({"content": "No."}), stack.chunk({}, "stop"), "[DONE]")
        await asyncio.sleep(5)

    provider.fault = lambda _: StreamingResponse(stays_open(), media_type="text/event-stream")
    create = front.client.chat.completions.with_streaming_response.create
    with create(model="m", messages=front.messages[:1], tools=TOOLS, stream=True) as reply:
        lines = reply.iter_lines()
        assert "data: [DONE]" in lines
        assert front.reuse.stats()["wrong"] == 1


def test_redacted_text_is_neither_stored_nor_served(open_front):
    front = open_front(redact=lambda text: text.replace("D1x", "[desk]"))
    front.learn()
    assert "D1x" not in str(front.reuse.store.entries())
    assert front.ask() == ["memory", "memory", "model"] and front.answer == "At D1x."


def test_a_truncated_answer_is_never_served_and_a_complaint_reaches_the_turns_before_it(
    open_front, provider
):
    def cut_short(request):
        if provider.script(json.loads(request.raw)["messages"]) != CUT:
            return provider._chat(json.loads(request.raw))
        if front.stream:
            return stack._stream([stack.sse(stack.chunk({"content": CUT}, "length"))])
        choice = {"message": {"role": "assistant", "content": CUT}, "finish_reason": "length"}
        return JSONResponse({"id": "c", "choices": [choice]})

    front = open_front()
    provider.script, provider.fault = answers_with(CUT), cut_short
    front.learn("Who has 2?")
    assert front.ask("Who has 2?")[-1] == "model"

    provider.script = stack.next_turn
    front.learn()
    provider.script = lambda _: CUT
    assert front.ask(tool=lambda name, id: "Error") == ["memory", "model"]
    front.rate(0)
    provider.script = stack.next_turn
    if not isinstance(front, TrialFront):  # A trial stores it as a failure, and blames no turn.
        assert front.ask() == MODEL
    assert any(e.kind == "failure" for e in front.reuse.store.entries(query=QUERY))


def test_what_another_process_forgets_is_not_served(open_front, tmp_path):
    front = open_front()
    front.learn()
    front.learn("Who has 2?")
    with contextlib.closing(Store(tmp_path)) as store:
        store.forget(containing="has 1")
    assert front.ask() == MODEL and front.ask("Who has 2?") == MEMORY


@pytest.mark.parametrize("open_front", OVER_HTTP, indirect=True)
def test_a_forced_first_call_keeps_the_episode_in_one_partition(open_front):
    front = open_front()
    front.learn(tool_choice="required")
    assert front.ask(tool_choice="required") == MEMORY and front.ask() == MODEL


@pytest.mark.parametrize("open_front", OVER_HTTP, indirect=True)
def test_a_refused_key_is_served_only_after_its_next_completion(open_front, provider):
    front = open_front()
    front.learn()
    provider.fault = lambda _: JSONResponse({}, 401)
    for query in ("Who has 2?", QUERY):
        with pytest.raises(openai.AuthenticationError):
            front.ask(query)
    provider.fault = None
    assert front.ask() == ["model", "memory", "memory"]


@pytest.mark.parametrize("open_front", ["proxy", "client"], indirect=True)
def test_off_neither_reads_nor_stores(open_front):
    front = open_front(rollout="off")
    front.learn()
    assert front.ask() == MODEL and not front.reuse.store.counts()


@pytest.mark.parametrize("open_front", ["client", "trial"], indirect=True)
def test_bad_settings_are_refused(open_front):
    with pytest.raises(InputError, match="percentage"):
        open_front(rollout="half")
    with pytest.raises(InputError, match="function from text to text"):
        open_front(redact="redact.py:clean")
