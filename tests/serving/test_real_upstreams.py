"""Real models behind the proxy: `transformers serve` for text, and a checkpoint for tool calls."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys

import httpx
import openai
import pytest

from grpo_jax import api
from grpo_jax.models.hub import model_folder
from grpo_jax.runs.warm_start import imitate, tokenized
from grpo_jax.runs.workdir import Workdir
from grpo_jax.testing import calling
from grpo_jax.training import builders, policy
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.types import Conversation, Message, Tool, Trajectory
from tests.serving import stack

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = [{"type": "function", "function": {"name": "ticket", "parameters": stack.SCHEMA}}]


def test_text_from_transformers_serve_is_relayed_and_replayed(tmp_path):
    try:
        folder = str(model_folder(SMOL))
    except api.InputError as error:
        pytest.skip(str(error))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [sys.executable, "-m", "transformers.cli.transformers", "serve", "--device=cpu"]
    line += ["--dtype=float32", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(line) as server, contextlib.ExitStack() as cleanup:
        cleanup.callback(server.kill)
        caller = cleanup.enter_context(stack.proxy(tmp_path, f"http://127.0.0.1:{port}"))

        def is_up():
            assert server.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)

        def ask(question, stream):
            messages = [{"role": "user", "content": question}]
            fields = {"model": folder, "messages": messages, "temperature": 0, "max_tokens": 40}
            raw = caller.sdk.chat.completions.with_raw_response.create(**fields, stream=stream)
            if stream:
                text = "".join(c.choices[0].delta.content or "" for c in raw.parse() if c.choices)
            else:
                text = raw.parse().choices[0].message.content
            caller.rate(raw.headers["x-trajectory-id"])
            return text, raw.headers["x-reuse-action"]

        stack.eventually(is_up, 180)
        for country, city, stream in (("France", "Paris", False), ("Italy", "Rome", True)):
            text, action = ask(f"What is the capital of {country}?", stream)
            assert city in text and action == "regenerate"
            assert ask(f"What is the capital of {country}?", not stream) == (text, "replay")


def teach(folder):
    """A tiny model that has learned to look up two tickets."""
    settings = {"model.lora_rank": 0, "model.context": 256, "system.microbatch_tokens": 256}
    settings |= {"warm_start.epochs": 120, "warm_start.learning_rate": 0.01}
    config = api.load_config("quickstart:smoke", settings)
    plan, chat, shown = policy.plan(config), policy.chat_format(config.model.name), []
    for id in "12":
        result = Message("tool", stack.run_tool("ticket", id), tool_call_id="call_0")
        said = (Message("user", f"Who has {id}?"), calling("ticket", id=id), result)
        conversation = Conversation(
            (*said, Message("assistant", f"U{id}x")), (Tool("ticket", "", stack.SCHEMA),)
        )
        shown.append(tokenized(chat, Trajectory((conversation,))))
    learner, untrained = builders.build_learner(config, plan), policy.load_untrained(config, plan)
    trained, run = imitate(config, learner, shown, untrained, "SFT"), Workdir(folder)
    run.create()
    run.write("config", {"config": config.to_dict()})
    Checkpoints(run.checkpoints).save(Progress(0), trainable=trained)


def test_a_checkpoint_makes_real_tool_calls_behind_the_same_api(tmp_path):
    teach(tmp_path / "run")
    flags = (f"--checkpoint={tmp_path}/run", f"--store={tmp_path}/own", "--replayable_tools=ticket")
    with stack.command(tmp_path / "log", *flags) as (_, caller):
        assert (
            caller.ask("Who has 1?", tools=TOOLS) == 2 * ["regenerate"] and caller.answer == "U1x"
        )
        assert caller.replies[0].json()["usage"]["completion_tokens"] > 0
        caller.rate(caller.id)
        assert caller.ask("Who has 1?", tools=TOOLS) == 2 * ["replay"]

        with stack.proxy(tmp_path / "outer", caller.url) as outer:
            asked = {"model": "m", "messages": [{"role": "user", "content": "Who has 2?"}]}
            with outer.sdk.chat.completions.stream(**asked, tools=TOOLS) as stream:
                (call,) = stream.get_final_completion().choices[0].message.tool_calls
            assert json.loads(call.function.arguments) == {"id": "2"}
            client, flat = (
                openai.AsyncOpenAI(**outer.options),
                {"type": "function"} | TOOLS[0]["function"],
            )
            response = asyncio.run(
                client.responses.create(model="m", input="Who has 2?", tools=[flat])
            )
            assert response.output[0].arguments == call.function.arguments

        assert [model.id for model in caller.sdk.models.list()] == ["random:tiny"]
        assert caller.post("a" * 999).json()["error"]["code"] == "context_length_exceeded"
        assert caller.post("Hi", n=2).status_code == caller.post([{}]).status_code == 400
