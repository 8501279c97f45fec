"""A scripted provider on loopback, which behaves as one row of `quirks.py` says."""

import json

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

KEY = "key-of-the-test"
ITEMS = ("bolts", "nuts")
USAGE = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}


class Provider:
    """Looks up both items, and then answers in words that no result holds."""

    def __init__(self):
        self.app = Starlette(routes=[Route("/{_:path}", self._answer, methods=["POST"])])

    def behave(self, quirk):
        self.quirk, self.requests, self._has_failed = quirk, [], False

    async def _answer(self, request):
        quirk, body = self.quirk, await request.json()
        self.requests.append(body)
        if (request.url.path, request.url.query) != (f"{quirk.path}/chat/completions", quirk.query):
            return JSONResponse({"error": {"message": "No such route."}}, 404)
        if request.headers.get(quirk.key_header, "").removeprefix("Bearer ") != KEY:
            return JSONResponse({"error": {"message": "Wrong key."}}, 401)
        if refusal := quirk.refuse(body) or _unpaired(body["messages"]):
            return JSONResponse(refusal[1], refusal[0])

        text, calls = self._next_turn(body["messages"])
        end = {"finish_reason": quirk.finish[not calls]}
        if text and not self._has_failed:
            self._has_failed = True
            if quirk.fails:
                return _stream([quirk.fails]) if body.get("stream") else JSONResponse(quirk.fails)
            if quirk.breaks:
                text, end = text[:4], quirk.breaks
        head = {"id": quirk.completion_id(), "created": 1, "model": body["model"]}
        if body.get("stream"):
            return _stream(quirk.events(self._chunks(head, text, calls, end)))
        message = {"role": "assistant", "content": quirk.content(text)} | quirk.in_message
        choice = {"index": 0, "message": message | ({"tool_calls": calls} if calls else {})} | end
        return JSONResponse(
            head | {"object": "chat.completion", "choices": [choice], "usage": USAGE}
        )

    def _next_turn(self, messages):
        """Returns a text or calls. Like a model, it reads a result in whatever message it is."""
        read = " ".join(str(m.get("content")) for m in messages if m["role"] != "assistant")
        missing = [item for item in ITEMS if f"{item}: " not in read]
        if not missing:
            return ("Plenty of both." if "bolts: 40" in read else "Some are sold out."), []
        calls = [
            {
                "id": self.quirk.call_id(),
                "type": "function",
                "function": {"name": "stock", "arguments": json.dumps({"item": item})},
            }
            for item in (missing if self.quirk.parallel else missing[:1])
        ]
        return None, [calls[0] | self.quirk.in_call, *calls[1:]]

    def _chunks(self, head, text, calls, end):
        quirk = self.quirk
        deltas = [{"role": "assistant"} | quirk.in_message]
        if isinstance(content := quirk.content(text), list):
            deltas += [{"content": part.get("text", [part])} for part in content]
        elif content is not None:
            deltas += [{"content": content[:3]}, {"content": content[3:]}]
        for index, call in enumerate(calls):
            pieces, arguments = [call], call["function"]["arguments"]
            if not quirk.whole_calls:
                pieces = [call | {"function": call["function"] | {"arguments": ""}}]
                pieces += [{"function": {"arguments": a}} for a in (arguments[:5], arguments[5:])]
            deltas += [{"tool_calls": [quirk.piece({"index": index} | p)]} for p in pieces]
        choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
        head = head | {"object": "chat.completion.chunk"}
        chunks = [head | {"choices": [{"index": 0} | c]} for c in [*choices, {"delta": {}} | end]]
        return [*chunks, head | {"choices": [], "usage": USAGE}]


def _unpaired(messages):
    """Refuses, as every provider does, a call without a result or a result without a call."""
    called = [call["id"] for m in messages for call in m.get("tool_calls") or ()]
    answered = [m["tool_call_id"] for m in messages if m["role"] == "tool"]
    return None if called == answered else (400, {"error": {"message": "Unpaired calls."}})


def _stream(events):
    lines = [e if isinstance(e, str) else f"data: {json.dumps(e)}" for e in events]
    text = "".join(f"{line}\n\n" for line in [*lines, "data: [DONE]"])
    return Response(text, media_type="text/event-stream")
