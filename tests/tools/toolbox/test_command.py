"""`grpo-jax toolbox`, in a process of its own, through a real MCP client."""

import asyncio
import contextlib
import json
import shlex
import sqlite3
import subprocess
import sys

import httpx
import pytest

from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.mcp_client import McpServer
from grpo_jax.tools.sandbox import IsolationUnavailable, Sandbox

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "grpo_jax.experiments.cli", "toolbox"]


def ask(server, name, **arguments):
    return asyncio.run(server.call(name, json.dumps(arguments)))


def test_over_stdio(tmp_path):
    (tmp_path / "a.txt").write_text("hello")
    with contextlib.closing(sqlite3.connect(tmp_path / "shop")) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (7)")
    flags = [f"--folder={tmp_path}", f"--database={tmp_path / 'shop'}", "--pages"]
    with contextlib.closing(McpServer(shlex.join([*COMMAND, *flags]))) as server:
        names = " ".join(tool.name for tool in server.tools)
        assert names == "calculate read_page list_files read_document describe_sql query_sql"
        assert ask(server, "read_document", path="a.txt") == "hello"
        assert ask(server, "describe_sql", table="t") == "t: n"
        assert ask(server, "query_sql", sql="SELECT n FROM t") == "7"
        with pytest.raises(ToolError, match=r"^only SELECT"):
            ask(server, "query_sql", sql="DELETE FROM t")


def test_python_runs_in_the_sandbox():
    try:
        Sandbox().check()
    except IsolationUnavailable as reason:
        pytest.skip(str(reason))
    with contextlib.closing(McpServer(shlex.join([*COMMAND, "--sandbox"]))) as server:
        assert ask(server, "run_python", code="x = 6\nprint(x * 7)").strip() == "42"
        with pytest.raises(ToolError, match="NameError"):
            ask(server, "run_python", code="print(x)")


def test_over_http_on_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with subprocess.Popen([*COMMAND, "--port=0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "Serving at" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with contextlib.closing(McpServer(url)) as server:
                assert ask(server, "calculate", expression="6 * 7") == "42"
            from_a_page = httpx.post(url, json={}, headers={"Origin": "http://other.test"})
            assert from_a_page.status_code == 403
        finally:
            process.kill()


def test_a_flag_that_would_do_nothing_is_refused():
    ended = subprocess.run(
        [*COMMAND, "--allow_private=10.1.0.0/16"], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (1, "Error: --allow_private is for --pages.\n")
