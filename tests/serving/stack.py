"""A scripted provider, the proxy in front of it, and a plain agent, all on loopback."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import re
import socket
import sys
import threading
import time
import unittest.mock
import uuid
from pathlib import Path

import httpx
import openai
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from grpo_jax.experiments import cli
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.serving.app import build_app
from grpo_jax.serving.ledger import Ledger
from grpo_jax.serving.remote import Remote
from grpo_jax.serving.responses_wire import ResponsesWire
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenants
from grpo_jax.types import Message, ToolCall, Usage

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("ticket", "person")
]
MODEL, REPLAYED, ADAPTED = (3 * [action] for action in ("regenerate", "replay", "adapt"))


def run_tool(name, id):
    return json.dumps({"owner": f"U{id}x"} if name == "ticket" else {"desk": f"D{id[1:]}"})


def next_turn(messages):
    """Looks up a ticket and then its owner. Returns the answer, or a tool and its arguments."""
    last = messages[-1]
    if last["role"] != "tool":
        number = re.search(r"\d+", str(last["content"]))
        return ("ticket", {"id": number[0]}) if number else "Hello."
    result = json.loads(last["content"])
    return ("person", {"id": result["owner"]}) if "owner" in result else f"At {result['desk']}."


class _Server(uvicorn.Server):
    """Stops at once. uvicorn looks every 0.1 s for the order to stop, and then sleeps as long."""

    async def main_loop(self):
        while not await self.on_tick(0):
            await asyncio.sleep(0.01)

    async def shutdown(self, sockets=None):
        for listening in (*self.servers, *sockets):
            listening.close()
        while self.server_state.connections or self.server_state.tasks:
            for connection in list(self.server_state.connections):
                connection.shutdown()  # One with a request under way first answers it.
            await asyncio.sleep(0.002)
        await self.lifespan.shutdown()


@contextlib.contextmanager
def serving(app):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _Server(uvicorn.Config(app, log_config=None, ws="none", access_log=False))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def eventually(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := holds()):
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.02)
    return found


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\r\n\r\n" for e in events)


def chunk(delta, finish=None):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


class Provider:
    """`fault`, if it is set, answers in place of the script."""

    def __init__(self):
        self.app = Starlette(routes=[Route("/{_:path}", self._answer, methods=["GET", "POST"])])
        self.reset()

    def reset(self):
        self.requests, self.fault, self.script = [], None, next_turn
        self.call_id = lambda: f"call_{uuid.uuid4().hex[:8]}"

    async def _answer(self, request):
        request.raw = await request.body()
        self.requests.append(request)
        if self.fault:
            reply = self.fault(request)
            return await reply if asyncio.iscoroutine(reply) else reply
        body = json.loads(request.raw)
        return (self._respond if request.url.path.endswith("responses") else self._chat)(body)

    def _chat(self, body):
        turn, id = self.script(body["messages"]), f"chatcmpl-{uuid.uuid4().hex}"
        if isinstance(turn, str):
            message, finish = {"content": turn}, "stop"
            deltas = [{"content": turn[:3]}, {"content": turn[3:]}]
        else:
            name, arguments = turn[0], json.dumps(turn[1])
            call = {"id": self.call_id(), "type": "function"}
            message = {"tool_calls": [call | {"function": {"name": name, "arguments": arguments}}]}
            finish = "tool_calls"
            pieces = [call | {"function": {"name": name, "arguments": arguments[:4]}}]
            pieces.append({"function": {"arguments": arguments[4:]}})
            deltas = [{"tool_calls": [{"index": 0} | piece]} for piece in pieces]
        head = {"id": id, "created": 0, "model": "m", "object": "chat.completion.chunk"}
        usage = {"usage": {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}}
        if not body.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant"} | message}
            return JSONResponse(head | usage | {"choices": [choice | {"finish_reason": finish}]})
        chunks = [*map(chunk, [{"role": "assistant"}, *deltas]), chunk({}, finish)]
        text = sse(*(c | head for c in [*chunks, usage | {"choices": []}]), "[DONE]")
        return _stream([text[i : i + 97] for i in range(0, len(text), 97)])

    def _respond(self, body):
        """Written by our own wire, which the SDKs' reading of hits checks."""
        wire = ResponsesWire()
        if body.get("previous_response_id") or "_memory_" in json.dumps(body):
            return JSONResponse({"error": {"message": "No such id."}}, 404)
        turn = self.script(wire.as_chat(body)["messages"])
        calls = (
            ()
            if isinstance(turn, str)
            else (ToolCall(self.call_id(), turn[0], json.dumps(turn[1])),)
        )
        message = Message("assistant", "" if calls else turn, calls, usage=Usage(90, 10))
        response = json.loads(json.dumps(wire.write(body, message)).replace("_memory_", "_"))
        response["output"] += [{"type": "reasoning", "id": "rs_1", "summary": []}] * (
            not body.get("stream")
        )
        if not body.get("stream"):
            return JSONResponse(response)
        return _stream([f"{event}\n\n" for event in wire.events(body, response)])


def _stream(pieces):
    async def each():
        for piece in pieces:
            yield piece

    return StreamingResponse(each(), media_type="text/event-stream")


class Caller:
    def __init__(self, url, key="sk-first", **headers):
        self.url, headers = url, {"authorization": f"Bearer {key}"} | headers
        self.http = httpx.Client(
            base_url=url, headers=headers, trust_env=False, timeout=60, verify=False
        )
        self.options = {"api_key": key, "base_url": f"{url}/v1", "max_retries": 0}

    @property
    def sdk(self):
        return openai.OpenAI(**self.options)

    def post(self, messages, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = {"model": "m", "messages": messages, "tools": TOOLS} | fields
        return self.http.post("/v1/chat/completions", json=body)

    def ask(self, question, system=None, tool=run_tool, **fields):
        """Runs a whole episode, and returns each turn's action. `system` makes each prompt."""
        self.messages, self.replies = [{"role": "user", "content": question}], []
        while True:
            opening = [{"role": "system", "content": system()}] if system else []
            self.replies.append(reply := self.post([*opening, *self.messages], **fields))
            message = reply.raise_for_status().json()["choices"][0]["message"]
            self.messages.append(message)
            for call in message.get("tool_calls") or ():
                arguments = json.loads(call["function"]["arguments"])
                result = tool(call["function"]["name"], **arguments)
                self.messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": result}
                )
            if not message.get("tool_calls"):
                (self.id,) = {reply.headers["x-trajectory-id"] for reply in self.replies}
                self.answer = message["content"]
                return [reply.headers["x-reuse-action"] for reply in self.replies]

    def rate(self, id, reward=1):
        return self.http.post("/v1/feedback", json={"trajectory_id": id, "reward": reward})

    def learn(self, question, **options):
        self.ask(question, **options)
        assert self.rate(self.id).json()["stored"]

    def status(self):
        return self.http.get("/status.json").json()


@contextlib.contextmanager
def proxy(folder, upstream, *, tenants=None, reuse=(), service=(), rollout=None, **options):
    settings = {"error_budget": 0.1, "audit_rate": 0} | dict(reuse)
    ledger = Ledger(folder)
    if rollout is not None:
        ledger.set_rollout(rollout)
    parts = Service(
        Reuse(Store(folder, "hashing"), **settings),
        ledger,
        **{"replayable_tools": ["ticket", "person"], "timeout": 60} | dict(service),
    )
    with serving(
        build_app(parts, Remote(f"{upstream}/v1"), tenants or Tenants(), **options)
    ) as url:
        caller = Caller(url)
        caller.service = parts
        yield caller


def _serve(log, flags):
    os.environ["no_proxy"] = "127.0.0.1"
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    sys.argv = ["grpo-jax", "serve", "--port=0", "--embedder=hashing", "--audit_rate=0", *flags]
    cli.main()


@contextlib.contextmanager
def command(log, *flags):
    """`grpo-jax serve` in a process of its own, forked from one that has done the imports."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    process = processes.Process(target=_serve, args=(log, flags))

    def port():
        assert process.is_alive(), log.read_text()
        return re.search(r'"port": (\d+)', log.read_text())

    log.write_text("")
    with unittest.mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2])):
        process.start()
    try:
        yield process, Caller(f"http://127.0.0.1:{eventually(port, 180)[1]}")
    finally:
        process.kill()
        process.join()
