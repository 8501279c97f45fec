"""Runs a stand-in for a provider, which at once replies with the message in `metadata.say`."""

import json
import socket
import sys
import uuid

from aiohttp import web


async def _complete(request: web.Request) -> web.Response:
    message = json.loads((await request.json())["metadata"]["say"])
    for call in message.get("tool_calls", ()):
        call.setdefault("id", f"call_{uuid.uuid4().hex[:24]}")
    finish = "tool_calls" if "tool_calls" in message else "stop"
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return web.json_response({"id": f"chatcmpl-{uuid.uuid4().hex}", "choices": choices})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _complete)
    web.run_app(app, sock=socket.socket(fileno=int(sys.argv[1])), print=None, access_log=None)
