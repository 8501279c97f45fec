"""Every guard is tried against files and a server that the test itself sets up."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import grpo_jax
from grpo_jax.experiments.benchmarks import sandbox as benchmark
from grpo_jax.runs.config import from_fields
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.tools.python import PythonEnvironment, build_sandbox
from grpo_jax.tools.sandbox import Limits, Sandbox
from grpo_jax.types import InputError, Task, ToolCall
from tests.isolation import needs_isolation

pytestmark = needs_isolation

LIMITS = Limits(seconds=30, memory_mb=256, processes=4, disk_mb=1, output_chars=100, tool_calls=5)
COUNT_CHILDREN = """
import os, time
children = 0
try:
    while children < 20:
        if os.fork() == 0:
            time.sleep(600)
        children += 1
except BlockingIOError:
    pass
children
"""


@pytest.fixture
def sandbox():
    with contextlib.closing(Sandbox(LIMITS)) as sandbox:
        yield sandbox


def run(sandbox, *cells, tools=None):
    async def episode():
        async with contextlib.AsyncExitStack() as stack:
            session = tools and await stack.enter_async_context(tools.open(Task("t", "")))
            python = await stack.enter_async_context(sandbox.interpreter(session))
            return [await python.run(cell) for cell in cells]

    return asyncio.run(episode())


def texts(sandbox, *cells, tools=None):
    return [result.text for result in run(sandbox, *cells, tools=tools)]


def descendants():
    return set(psutil.Process().children(recursive=True))


def assert_all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert processes and not any(map(is_alive, processes))


@pytest.mark.parametrize(
    ("code", "text", "is_error"),
    [
        ("print('a')\n'b'", "a\n'b'", False),
        ("x = 1", "", False),
        ("", "", False),
        ("print('é', end=''); exit()", "é", False),
        ("import os; _ = os.write(2, b'raw')", "raw", False),
        ("print('\\ud800')", "?", False),
        ("print('x' * 10**6)", "x" * 100 + "...", False),
        ("#" + "x" * 10**6 + "\n1", "1", False),
        (
            "def f():\n  [].pop()\nprint(1)\nf()",
            "1\nIndexError: pop from empty list (line 2, in f)",
            True,
        ),
        ("1\n1 +", "SyntaxError: invalid syntax (line 2)", True),
        ("input()", "EOFError: EOF when reading a line (line 1)", True),
        ("exit(3)", "SystemExit: 3 (line 1)", True),
        ("bytearray(10**9)", "MemoryError (line 1)", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_call_gives_its_output_value_or_error(sandbox, code, text, is_error):
    result, after = run(sandbox, code, "2")
    assert (result.text, result.is_error, after.text) == (text, is_error, "2")


def test_state_lasts_for_an_episode_and_no_longer(sandbox):
    change = "import json; json.mark = x = 1; print(2, file=open('/tmp/note', 'w'), flush=True)"
    look = "import json, os; 'x' in dir(), hasattr(json, 'mark'), os.listdir()"
    assert texts(sandbox, change, look) == ["", "(True, True, ['note'])"]
    assert texts(sandbox, look) == ["(False, False, [])"]  # In another event loop.


def test_installed_packages_can_be_imported():
    assert texts(Sandbox(Limits(seconds=60)), "import numpy; int(numpy.arange(4).sum())") == ["6"]


def test_so_can_packages_that_are_installed_under_tmp(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        (Path(folder) / "answers.py").write_text("BEST = 42")
        monkeypatch.setattr("grpo_jax.tools.sandbox.worker.PACKAGES", [folder])
        assert texts(Sandbox(), "import answers; answers.BEST") == ["42"]


def test_a_timeout_keeps_the_state_unless_the_code_must_be_killed():
    stubborn = "print('so far')\nwhile True:\n  try: time.sleep(9)\n  except: pass"
    cells = ("import time; x = 1", "while True: pass", "x", stubborn, "'x' in dir()")
    _, slow, kept, killed, fresh = run(Sandbox(Limits(seconds=0.5)), *cells)
    assert (slow.text, slow.is_error, kept.text) == ("Timeout after 0.5 s.", True, "1")
    assert killed.text == "so far\nTimeout after 0.5 s. Its variables are lost."
    assert killed.is_state_lost and fresh.text == "False"


@pytest.mark.parametrize("code", ["os._exit(1)", "os.write(3, b'[1]\\n')", "os.close(3)"])
def test_a_crash_costs_one_call(sandbox, code):
    crash, after = run(sandbox, f"import os; _ = {code}", "1")
    assert crash.is_error and crash.is_state_lost and after.text == "1"


def test_the_users_files_environment_and_network_are_out_of_reach(sandbox, tmp_path, monkeypatch):
    (tmp_path / "diary").write_text("private")
    monkeypatch.setenv("SANDBOX_TEST_VALUE", "private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        read, write, connect, seen = run(
            sandbox,
            f"open({str(tmp_path / 'diary')!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"import socket; socket.create_connection({server.getsockname()})",
            f"import os; os.getenv('SANDBOX_TEST_VALUE'), os.path.exists({__file__!r})",
        )
        with pytest.raises(BlockingIOError):
            server.accept()
    assert read.is_error and write.is_error and connect.is_error and seen.text == "(None, False)"
    assert [file.name for file in tmp_path.iterdir()] == ["diary"]


def test_only_a_small_tmp_can_be_written_to(sandbox):
    writable = "import os, sys; [p for p in ['/', '/dev', '/tmp', *sys.path] if os.access(p, 2)]"
    fill = "for name in 'abc': open(name, 'wb').write(bytes(500_000))"
    places, full = texts(sandbox, writable, fill)
    assert places == "['/tmp']" and "No space left" in full


def test_open_episodes_neither_see_nor_harm_each_other(sandbox):
    before = descendants()

    async def both():
        async with sandbox.interpreter() as quiet, sandbox.interpreter() as rowdy:
            await quiet.run("x = open('/tmp/mine', 'w').write('abc')")
            alone = descendants()
            look = await rowdy.run("import os; os.listdir('/tmp'), os.listdir('/proc')")
            assert look.text == "([], [])"
            assert (await rowdy.run(COUNT_CHILDREN)).text == "3"
            rowdys = descendants() - alone
            assert (await quiet.run(COUNT_CHILDREN)).text == "3"  # Each has its own allowance.
            assert (await rowdy.run("os.getpid(), os.getppid(), os.getpgrp()")).text == "(1, 0, 1)"
            await rowdy.run("os.killpg(0, 9)")
            assert (await quiet.run("x, os.waitpid(-1, os.WNOHANG)")).text == "(3, (0, 0))"
            return rowdys, descendants() - before

    rowdys, everything = asyncio.run(both())
    assert_all_end(rowdys)
    sandbox.close()
    assert_all_end(everything)


def test_a_worker_that_dies_is_replaced_and_leaves_no_process(sandbox):
    before = descendants()

    async def episode():
        async with sandbox.interpreter() as python:
            await python.run("x = 1")
            (worker,) = (p.parent() for p in descendants() - before if not p.children())
            await python.run(COUNT_CHILDREN)
            old = descendants() - before
            worker.kill()
            assert_all_end(old)
            return await python.run("x"), await python.run("2")

    lost, after = asyncio.run(episode())
    assert lost.is_state_lost and after.text == "2"


def test_idle_episodes_hold_up_no_other():
    sandbox, count = Sandbox(concurrency=2), 80

    async def episode(i, all_open):
        async with sandbox.interpreter() as python:
            await python.run(f"x = {i}")
            await all_open.wait()
            return (await python.run("x")).text

    async def together():
        all_open = asyncio.Barrier(count)
        return await asyncio.gather(*(episode(i, all_open) for i in range(count)))

    assert asyncio.run(asyncio.wait_for(together(), 120)) == list(map(str, range(count)))


def test_episodes_past_max_open_wait_their_turn():
    sandbox, now_open, most = Sandbox(max_open=3), set(), []

    async def episode(i):
        async with sandbox.interpreter() as python:
            await python.run("1")
            now_open.add(i)
            await asyncio.sleep(0.01)
            most.append(len(now_open))
            now_open.remove(i)

    async def together():
        await asyncio.gather(*map(episode, range(20)))

    for _ in range(2):
        asyncio.run(together())
    assert len(most) == 40 and max(most) <= 3


def test_a_cancelled_calls_reply_reaches_no_other(sandbox):
    async def episode():
        async with sandbox.interpreter() as python:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(python.run("import time; time.sleep(20); 'old'"), 0.2)
            return await python.run("'new'")

    assert asyncio.run(episode()).text == "'new'"


def shop():
    def price(item: str, count: int = 1) -> dict:
        """Look a price up."""
        if item != "tea":
            raise ToolError("no such item")
        return {"total": 3 * count}

    async def stall() -> str:
        time.sleep(1.8)  # The whole event loop stands still.
        return "at last"

    return FunctionEnvironment([FunctionTool(price), FunctionTool(stall)])


def test_code_calls_the_environments_tools(sandbox):
    cells = ["price('tea', count=2)['total']", "price('gin')", "price(1, 2, 3)"]
    assert texts(sandbox, *cells, "while True: price('tea')", tools=shop()) == [
        "6",
        "ToolError: no such item (line 1)",
        "TypeError: the call is price(item, count) (line 1)",
        "ToolError: too many tool calls (line 1)",
    ]


def test_a_slow_tool_is_not_the_codes_time():
    assert texts(Sandbox(Limits(seconds=0.7)), "stall()", tools=shop()) == ["'at last'"]


def test_the_functions_that_ran_are_known_by_origin(sandbox):
    async def episode():
        async with sandbox.interpreter() as python:
            await python.run("def f(): g()\ndef g(): pass\ndef h(): pass", origin="old")
            return await python.run("def g(): pass\nf()\nif False: h()", origin="new")

    assert asyncio.run(episode()).called == {("old", "f"), ("new", "g")}


def test_the_python_environment_runs_a_messages_calls_in_order(sandbox):
    arguments = [json.dumps({"code": code}) for code in ("x = price('tea')", "x", "y")]
    calls = [ToolCall(str(i), "python", text) for i, text in enumerate([*arguments, "{"])]

    async def episode():
        async with PythonEnvironment(sandbox, "Shop.", shop()).open(Task("t", "")) as session:
            assert session.instructions == "Shop.\nprice(item, count): Look a price up.\nstall()"
            assert [tool.name for tool in session.tools] == ["python"]
            return await asyncio.gather(*map(session.call, [*calls, ToolCall("4", "sh", "{}")]))

    results = asyncio.run(episode())
    assert [result.content for result in results[:2]] == ["No output.", "{'total': 3}"]
    assert [result.is_error for result in results] == [False, False, True, True, True]
    assert [result.tool_call_id for result in results] == list("01234")


def test_without_isolation_it_refuses_unless_that_is_accepted(tmp_path, monkeypatch):
    accepting = from_fields({"sandbox.allow_unisolated": True})
    assert build_sandbox(accepting).isolated
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"bwrap is not installed.*allow_unisolated"):
        build_sandbox(from_fields({}))
    with pytest.raises(InputError, match="cannot be isolated"):
        run(Sandbox(), "1")
    with contextlib.closing(build_sandbox(accepting)) as open_box:
        seen, folder = texts(
            open_box, f"import os; os.path.exists({str(tmp_path)!r})", "print(os.getcwd())"
        )
    assert seen == "True" and not Path(folder).exists()


@pytest.mark.parametrize("field", ["seconds", "processes", "memory_mb", "max_open"])
def test_a_limit_of_nothing_is_refused(field):
    with pytest.raises(InputError, match=field):
        build_sandbox(from_fields({f"sandbox.{field}": 0}))


HOST = f"""
import asyncio
from grpo_jax.tools.sandbox import Limits, Sandbox

async def main():
    async with Sandbox(Limits(seconds=30, processes=4)).interpreter() as python:
        print((await python.run({COUNT_CHILDREN!r})).text, flush=True)
        input()

asyncio.run(main())
"""


@pytest.mark.parametrize("user", [None, 65534], ids=["this user", "an ordinary user"])
@pytest.mark.slow
def test_the_process_limit_holds_and_everything_dies_with_its_host(user):
    python = "/usr/bin/python3" if user else sys.executable
    if user and (os.getuid() or not Path(python).exists()):
        pytest.skip("only root can be another user, with the system's Python")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(grpo_jax.__file__).parent, Path(folder) / "grpo_jax")
        Path(folder).chmod(0o755)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, "-c", HOST], cwd=folder, user=user, **pipes) as host:
            assert host.stdout.readline() == "3\n"
            started = psutil.Process(host.pid).children(recursive=True)
            host.kill()
    assert_all_end(started)


@pytest.mark.slow
def test_the_benchmark_loses_and_mixes_up_nothing():
    result = asyncio.run(benchmark.measure(from_fields({}), 300))
    ways = ("warm", "fresh_same_limits", "fresh_bare")
    assert [result[way]["right"] for way in ways] == [300, 20, 20]
