import asyncio
import json
import logging
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mcp import types as wire

from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.mcp_client import McpServer, read_result
from grpo_jax.types import InputError

TOKEN = "a-token-of-some-length"
SHAPE = {"type": "object", "properties": {"wood": {"type": "string"}}}
TOOLS = [
    {"name": "reply", "inputSchema": {"type": "object"}},
    {"name": "shaped", "inputSchema": {"type": "object"}, "outputSchema": SHAPE},
]
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "s", "version": "1"},
}
# Its tools answer with the JSON-RPC fields that they are given, or else with its process and token.
STDIO_SERVER = f"""
import json, os, sys
for message in map(json.loads, sys.stdin):
    if "id" in message:
        own = [str(os.getpid()), os.environ.get("TOOLS_TOKEN", "none")]
        reply = {{
            "initialize": {{"result": {HELLO}}},
            "tools/list": {{"result": {{"tools": {TOOLS}}}}},
            "tools/call": message.get("params", {{}}).get("arguments")
            or {{"result": {{"content": [{{"type": "text", "text": " ".join(own)}}]}}}},
        }}.get(message["method"], {{"error": {{"code": -32601, "message": "No such method"}}}})
        print(json.dumps({{"jsonrpc": "2.0", "id": message["id"], **reply}}), flush=True)
"""


def text(words):
    return {"type": "text", "text": words}


class Handler(BaseHTTPRequestHandler):
    """Serves streamable HTTP with sessions. Its tools answer with the fields they are given."""

    def do_POST(self):
        server, size = self.server, int(self.headers.get("content-length", 0))
        message = json.loads(self.rfile.read(size) or "{}")
        server.headers.append(self.headers)
        method, given = message.get("method"), self.headers.get("authorization")
        envelope = {"jsonrpc": "2.0", "id": message.get("id")}
        if server.redirect:
            return self.send(307, location=server.redirect)
        if server.token and given != f"Bearer {server.token}":
            return self.send(401, envelope | {"error": {"code": 1, "message": f"Not {given}"}})
        if self.command != "POST":
            return self.send(405)
        if method == "initialize":
            server.starts += 1
            server.session = str(server.starts)
            return self.send(
                200, envelope | {"result": HELLO}, **{"mcp-session-id": server.session}
            )
        if self.headers.get("mcp-session-id") != server.session:
            return self.send(server.unknown_session if "mcp-session-id" in self.headers else 400)
        if "id" not in message:
            return self.send(202)
        if method == "tools/list":
            return self.send(200, envelope | {"result": {"tools": TOOLS}})
        server.calls += 1
        arguments = message["params"]["arguments"]
        status = arguments.pop("status", 200)
        return self.send(status, envelope | arguments) if status else None  # 0 hangs up.

    def do_GET(self):
        self.do_POST()

    def do_DELETE(self):
        self.do_POST()

    def send(self, status, body=None, **headers):
        content = json.dumps(body).encode() if body else b""
        self.send_response(status)
        for name, value in {"content-type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.send_header("content-length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    token = redirect = session = ""
    starts = calls = 0
    unknown_session = 404


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TOOLS_TOKEN", TOKEN + "\n")
    servers = []

    def start(**settings):
        servers.append(server := Server(("127.0.0.1", 0), Handler))
        vars(server).update(settings, headers=[], url=f"http://127.0.0.1:{server.server_port}/mcp")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def connect(serve):
    clients = []
    yield lambda *arguments: clients.append(McpServer(*arguments)) or clients[-1]
    for client in clients:
        client.close()


def call(client, name="reply", **reply):
    try:
        return asyncio.run(client.call(name, json.dumps(reply)))
    except ToolError as error:
        return f"Error: {error}"


def say(client, words):
    return call(client, result={"content": [text(words)]})


def test_credentials_reach_their_own_server_alone(serve, connect, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TEAM", "blue")
    own, other = serve(token=TOKEN), serve()
    (script := tmp_path / "server.py").write_text(STDIO_SERVER)
    addresses = [f"{own.url} --token_env=TOOLS_TOKEN --header_env=X-Team:TEAM", other.url]
    addresses.append(f"{sys.executable} {script}")
    first, second, third = (connect(address, [";".join(addresses)]) for address in addresses)
    assert say(first, f"blue {TOKEN}") == "blue ***" and say(second, "oak") == "oak"
    assert call(third).endswith(" none")
    assert {headers["x-team"] for headers in own.headers} == {"blue"}
    own.redirect = other.url
    assert "not followed" in say(first, "oak")
    assert not any("authorization" in headers or "x-team" in headers for headers in other.headers)
    assert TOKEN not in "".join(r.getMessage() for r in caplog.records if r.levelno > logging.DEBUG)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "HTTP 401.*--token_env=VARIABLE"),
        (f"?key={TOKEN}", r"\?key=\*\*\*.*HTTP 401"),
        (" --token_env=TOOLS_TOKEN", r"HTTP 401: Not Bearer \*\*\*\. Check its token"),
        (" --token_env=ABSENT_TOKEN", "ABSENT_TOKEN for the MCP server .* is not set"),
        (f" --token_env={TOKEN}", "unknown text after its URL"),
        (f" --token={TOKEN}", "unknown text after its URL"),
    ],
)
def test_a_refusal_names_the_fix_and_no_secret(serve, ending, message):
    with pytest.raises(InputError, match=message) as raised:
        McpServer(serve(token="another").url + ending)
    assert TOKEN not in str(raised.value)


def test_a_secret_in_the_url_is_in_no_log(serve, connect, caplog):
    caplog.set_level(logging.DEBUG)
    url = serve().url.replace("//", f"//me:{TOKEN}@") + f"?key={TOKEN}"
    assert say(connect(url), "oak") == "oak"
    assert "HTTP Request" in caplog.text and TOKEN not in caplog.text


def test_a_token_that_expires_is_reported_once(serve, connect, caplog):
    server = serve(token=TOKEN)
    client = connect(f"{server.url} --token_env=TOOLS_TOKEN")
    server.token = "another"
    assert say(client, "a") == say(client, "b") == "Error: HTTP 401: Not Bearer ***"
    assert caplog.text.count("answers 401") == 1


@pytest.mark.parametrize("status", [404, 400])
def test_calls_in_an_expired_session_run_once_in_one_new_session(serve, connect, status):
    server = serve(unknown_session=status)
    client, words = connect(server.url), list("abcdef")
    server.session = "forgotten"

    async def together():
        replies = (json.dumps({"result": {"content": [text(word)]}}) for word in words)
        return await asyncio.gather(*(client.call("reply", reply) for reply in replies))

    assert asyncio.run(together()) == words
    assert (server.starts, server.calls) == (2, len(words))


FAULTS = [
    ("shaped", {"result": {"content": [text("oak")], "structuredContent": {"wood": 1}}}, "oak"),
    ("shaped", {"result": {"content": [text("oak")]}}, "did not return structured content"),
    ("reply", {"result": {"content": [{"type": "smell"}]}}, "validation error"),
    ("reply", {"error": {"code": -32000, "message": "Busy", "data": {"wait": 3}}}, '{"wait": 3}'),
]


def test_a_bad_result_costs_its_call_and_not_the_process(connect, tmp_path):
    (script := tmp_path / "server.py").write_text(STDIO_SERVER)
    client = connect(f"{sys.executable} {script}")
    process = call(client)
    for name, reply, shown in FAULTS:
        result = call(client, name, **reply)
        assert result.startswith("Error: ") and shown in result
    assert call(client) == process


def test_a_failed_request_is_not_repeated_and_keeps_the_session(serve, connect):
    server = serve()
    client, error = connect(server.url), {"code": -32602, "message": "Bad shelf"}
    assert call(client, status=400, error=error) == "Error: HTTP 400: Bad shelf"
    assert call(client, status=503).startswith("Error: HTTP 503")
    assert call(client, status=0).startswith("Error: HTTP request failed")
    assert say(client, "oak") == "oak" and (server.starts, server.calls) == (1, 4)


@pytest.mark.parametrize(
    ("content", "structured", "shown"),
    [
        ([text("1 found")], {"wood": "oak"}, '1 found\n{"wood": "oak"}'),
        ([], {"wood": "oak"}, '{"wood": "oak"}'),
        ([text("Found"), text('{"a":1}')], {"a": 1}, 'Found\n{"a":1}'),
        ([text("3")], {"result": 3}, "3"),
        ([text("a"), text("7")], {"result": ["a", "7"]}, "a\n7"),
        ([text("Done")], {"result": 3}, 'Done\n{"result": 3}'),
        ([], {"result": []}, '{"result": []}'),
        (
            [{"type": "image", "data": "AA==", "mimeType": "image/png"}],
            None,
            "[left out: image of type image/png]",
        ),
        (
            [{"type": "resource_link", "uri": "file:///a", "name": "A", "description": "Plans"}],
            None,
            "[link to file:///a, A, Plans]",
        ),
        (
            [
                {"type": "resource", "resource": {"uri": "file:///a", "text": "oak"}},
                {"type": "resource", "resource": {"uri": "file:///b", "blob": "AA=="}},
            ],
            None,
            "[file:///a]\noak\n[left out: the binary file file:///b]",
        ),
    ],
)
def test_the_model_sees_all_of_a_result_once_or_what_was_left_out(content, structured, shown):
    result = {"content": content, "structuredContent": structured}
    assert read_result(wire.CallToolResult.model_validate(result)) == shown
    with pytest.raises(ToolError) as raised:
        read_result(wire.CallToolResult.model_validate(result | {"isError": True}))
    assert str(raised.value) == shown
