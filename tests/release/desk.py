"""A scripted provider and a small agent, shared by `make_fixtures.py` and the tests.

The fixtures hold these very prompts and tools, so a change here stops them from matching.
"""

import contextlib
import http.server
import json
import re
import threading
import uuid

KEY = "sk-made-up"
SYSTEM = "You are the help desk. The customer is CUST-48213. It is 2025-03-14 09:26."
_SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": _SCHEMA}}]


def ask(client, query, system=None, **fields):
    """Runs one episode through an OpenAI client, and returns its last completion."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": query})
    while True:
        completion = client.chat.completions.create(
            model="m", messages=messages, tools=TOOLS, temperature=0, **fields
        )
        message = completion.choices[0].message
        if not message.tool_calls:
            return completion
        messages.append(message.to_dict())
        for call in message.tool_calls:
            owner = f"Zoë {json.loads(call.function.arguments)['id'][-2:]}"
            result = json.dumps({"owner": owner})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def _reply(messages):
    last = messages[-1]
    if last["role"] == "tool":
        return {"content": f"It belongs to {json.loads(last['content'])['owner']}."}
    said = " ".join(message["content"] for message in reversed(messages))
    if "Hello" in said:
        return {"content": "Hello. How can I help?"}
    arguments = json.dumps({"id": re.search(r"[A-Z]+-\d+", said)[0]})
    function = {"name": "look_up", "arguments": arguments}
    call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.calls += 1
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        message = {"role": "assistant"} | _reply(body["messages"])
        finish = "tool_calls" if "tool_calls" in message else "stop"
        completion = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": 0,
            "model": "m",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100},
        }
        data = json.dumps(completion).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def provider():
    """Serves on loopback. The server has a `url`, and counts its `calls`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.calls = f"http://127.0.0.1:{server.server_port}/v1", 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
