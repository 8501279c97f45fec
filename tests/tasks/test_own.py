import asyncio
import socket
import subprocess
import sys

import pytest

from grpo_jax import api
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools import mcp_client
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Options
from tests.serving.stack import eventually

PROMPTS = "".join(f'{{"prompt": "Say {n}.", "reference": "{n}"}}\n' for n in range(12))
ROUGH_TOOLS = """
import sqlite3, sys, threading

def episode(row):
    database = sqlite3.connect(":memory:")
    yield database
    open(__file__ + ".ended", "a").write("x")

def query(state): return state.execute("SELECT 7").fetchone()
def hang(): threading.Event().wait()
def fail(): raise KeyError("k")
def leave(): sys.exit(3)
def flood(): return "a" * 5_000_000
TOOLS = [query, hang, fail, leave, flood]
"""
HELD_STATE = """
import sqlite3, threading

def episode(row):
    database, lock = sqlite3.connect(":memory:"), threading.Lock()
    yield database, lock
    with lock:
        database.close()

def final_state(state): return state[0].execute("SELECT 7").fetchone()
def hold(state): state[1].acquire(); threading.Event().wait()
TOOLS = [hold]
"""
ASYNC_TOOLS = """
import asyncio, sys, threading

seen = set()
async def loops(): seen.add(asyncio.get_running_loop()); return len(seen)
async def wait(): await asyncio.Event().wait()
async def block(): threading.Event().wait()
async def leave(): sys.exit(3)
async def cancel(): raise asyncio.CancelledError
TOOLS = [loops, wait, block, leave, cancel]
"""
SERVER = """
import os, sys, time, anyio
from mcp.server import MCPServer

server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def add(a: int, b: int) -> int:
    "Adds."
    return a + b

@server.tool()
async def hang() -> str:
    await anyio.sleep(600)

@server.tool()
async def block() -> str:
    time.sleep(600)

@server.tool()
def die() -> str:
    os._exit(1)

if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
server.run()
"""


def suite_of(tmp_path, code="", prompts=PROMPTS, **data):
    (tmp_path / "prompts").write_text(prompts)
    (tmp_path / "task.py").write_text(code)
    data |= {"path": tmp_path / "prompts", "task_file": tmp_path / "task.py"}
    return build_suite(api.load_config("own", {f"data.{k}": v for k, v in data.items()}))


def play(suite, *turns):
    model = ScriptedModel(lambda said: turns[sum(m.role == "assistant" for m in said)])
    rollout = Rollout(suite.agent(model, len(turns)), suite.environment, Options())
    episode = asyncio.run(rollout.episode(suite.test[0], None))
    return episode, [m.content for m in episode.messages if m.role == "tool"]


def test_a_tool_that_hangs_raises_or_floods_costs_one_turn(tmp_path):
    suite = suite_of(tmp_path, ROUGH_TOOLS, tool_seconds=1, result_chars=60)
    names = ("query", "hang", "fail", "leave", "flood", "invented")
    episode, results = play(suite, *map(calling, names), "Done")
    assert results[:3] == ["[7]", "Error: no result after 1 s", "Error: KeyError('k')"]
    assert "SystemExit" in results[3] and results[4] == "a" * 60 + " [cut from 5000000]"
    assert "no such tool" in results[5] and episode.answer == "Done"
    assert (tmp_path / "task.py.ended").read_text() == "x"


def test_a_hang_that_takes_the_state_along_costs_only_its_episode(tmp_path):
    suite = suite_of(tmp_path, HELD_STATE, tool_seconds=1)
    task = suite.test[0]
    held, _ = play(suite, calling("hold"), task.reference)
    assert suite.verify(task, held).reward == 0
    assert suite.verify(task, play(suite, task.reference)[0]).success


def test_an_async_tool_that_blocks_exits_or_is_cancelled_costs_one_turn(tmp_path):
    suite = suite_of(tmp_path, ASYNC_TOOLS, tool_seconds=1)
    names = ("loops", "wait", "leave", "cancel", "loops", "block", "loops")
    _, results = play(suite, *map(calling, names), "Done")
    assert results[1] == results[5] == "Error: no result after 1 s"
    assert "SystemExit" in results[2] and "CancelledError" in results[3]
    assert [results[i] for i in (0, 4, 6)] == ["1", "1", "2"]


def test_a_name_in_lower_case_is_pointed_out(tmp_path, caplog):
    suite_of(tmp_path, "tools = [len]")
    assert "Did you mean TOOLS?" in caplog.text


def test_rewards_see_the_final_state_of_their_own_episode():
    suite = build_suite(api.load_config("own:smoke"))
    task = suite.test[0]
    _, _, count, item = task.prompt.rstrip(".").split()
    right, _ = play(suite, calling("take", item=item, count=int(count)), task.reference)
    guessed, _ = play(suite, task.reference)
    assert suite.verify(task, right).success and suite.verify(task, guessed).reward == 0.5
    assert "state" not in right.conversations[0].tools[0].parameters["properties"]


def test_references_score_if_there_are_any(tmp_path):
    suite = suite_of(
        tmp_path, prompts="Prompt;Reference\n" + "".join(f"Say {n};{n}\n" for n in range(12))
    )
    task = suite.test[0]
    verdicts = [
        suite.verify(task, play(suite, f.format(task.reference))[0])
        for f in ("{}.", "-{}", "{} or 99")
    ]
    assert [verdict.reward for verdict in verdicts] == [1, 0, 0.25]
    assert suite_of(tmp_path, prompts="prompt\n" + "\n".join("abcdefghijkl")).verify is None


@pytest.mark.parametrize(
    ("code", "prompts", "message"),
    [
        ("", '{"question": "Hi"}', "line 1: the field prompt"),
        ("", '{"prompt": "Hi", "split": 0}', "line 1: the split is 0, not train"),
        ("def (", PROMPTS, "SyntaxError"),
        ("TOOLS = [len, 3]", PROMPTS, "TOOLS"),
        ("def f(*words): pass\nTOOLS = [f]", PROMPTS, "f cannot be a tool"),
        ("REWARDS = [lambda completion: 1]", PROMPTS, "any of prompt, answer"),
        ("REWARDS = [lambda answer: '7']", PROMPTS, "gave '7', not a finite number or None"),
        ("def episode(row): yield row['x']", PROMPTS, "Your episode raised KeyError"),
    ],
)
def test_mistakes_are_named(tmp_path, code, prompts, message):
    with pytest.raises(api.InputError, match=message):
        suite = suite_of(tmp_path, code, prompts)
        suite.verify(suite.test[0], play(suite, "Hi")[0])


@pytest.mark.slow
def test_an_mcp_server_over_stdio_may_hang_block_or_die(tmp_path, monkeypatch):
    (script := tmp_path / "server.py").write_text(SERVER)
    suite = suite_of(tmp_path, mcp=f"{sys.executable} {script}", tool_seconds=60)
    add = calling("add", a=1, b=2)
    episode, results = play(suite, add, calling("add", a="x"), calling("die"), add, "Done")
    assert [r if r == "3" else r[:5] for r in results] == ["3", "Error", "Error", "3"]
    assert episode.conversations[0].tools[0].description == "Adds."
    suite.environment.seconds = 1
    assert play(suite, calling("hang"), "Done")[1] == ["Error: no result after 1 s"]
    monkeypatch.setattr(mcp_client, "_STUCK_SECONDS", 0.1)
    play(suite, calling("block"), "Done")
    suite.environment.seconds = 10
    eventually(lambda: play(suite, add, "Done")[1] == ["3"], 60)
    suite.environment.server.close()
    with pytest.raises(api.InputError, match="Cannot use the MCP server"):
        suite_of(tmp_path, mcp="/no/such/program")


@pytest.mark.slow
def test_an_mcp_server_over_http(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (script := tmp_path / "server.py").write_text(SERVER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with subprocess.Popen([sys.executable, script, str(address[1])]) as server:
        try:
            eventually(is_up, 60)
            suite = suite_of(tmp_path, mcp=f"http://127.0.0.1:{address[1]}/mcp")
            assert play(suite, calling("add", a=1, b=2), "Done")[1] == ["3"]
            suite.environment.server.close()
        finally:
            server.kill()
