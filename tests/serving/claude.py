"""A scripted provider of the Messages API that enforces its rules, and an agent on its SDK."""

import hashlib
import json
import uuid

import anthropic
from starlette.responses import JSONResponse, Response

from tests.serving import stack

KEY_HEADERS = ("X-Api-Key", "Authorization")
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": name, "input_schema": stack.SCHEMA} for name in ("ticket", "person")]
BUDGET, ADAPTIVE = {"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}
USAGE = {"input_tokens": 5, "cache_creation_input_tokens": 15, "cache_read_input_tokens": 70}


def blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def kinds(message):
    return [block["type"] for block in blocks(message)]


def error(status, kind, message):
    return JSONResponse({"type": "error", "error": {"type": kind, "message": message}}, status)


def signature(before):
    """Binds a thinking block to all that the messages before it say."""
    said = [[b.get("text") or b.get("content") or b.get("id") for b in blocks(m)] for m in before]
    return hashlib.sha256(json.dumps(said).encode()).hexdigest()


def events_of(reply):
    """Streams a reply as the provider does: in pieces, with a ping, and its usage in two parts."""
    begun = reply | {"content": [], "stop_reason": None, "usage": USAGE | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
    for index, block in enumerate(reply["content"]):
        if block["type"] == "tool_use":
            text, empty = json.dumps(block["input"]), {"input": {}}
            deltas = [("input_json", "partial_json", p) for p in ("", text[:4], text[4:])]
        else:
            names = [name for name in ("text", "thinking", "signature") if name in block]
            empty, deltas = dict.fromkeys(names, ""), [(n, n, block[n]) for n in names]
        at = {"index": index}
        events.append(at | {"type": "content_block_start", "content_block": block | empty})
        for kind, name, piece in deltas:
            delta = {"type": f"{kind}_delta", name: piece}
            events.append(at | {"type": "content_block_delta", "delta": delta})
        events.append(at | {"type": "content_block_stop"})
    ending = {"delta": {"stop_reason": reply["stop_reason"], "stop_sequence": None}}
    usage = {"usage": {"input_tokens": None, "output_tokens": 10}}
    return [*events, {"type": "message_delta"} | ending | usage, {"type": "message_stop"}]


def streamed(events):
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return Response(text, media_type="text/event-stream")


def reply_of(content, stop_reason="end_turn"):
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": "m"}
    usage = USAGE | {"output_tokens": 10}
    return head | {"content": content, "stop_reason": stop_reason, "usage": usage}


class Claude:
    """Answers as `stack.Provider.fault`. If `is_strict`, every call needs a thinking block."""

    def __init__(self):
        self.refusals, self.revoked, self.is_strict = [], set(), False

    def __call__(self, request):
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "")
        if key.removeprefix("Bearer ") in self.revoked:
            return error(401, "authentication_error", "invalid x-api-key")
        if request.url.path == "/v1/messages/count_tokens":
            return JSONResponse({"input_tokens": 42})
        body = json.loads(request.raw)
        messages, mode = body["messages"], body.get("thinking", {}).get("type")
        if complaint := self._complaint(messages, mode):
            self.refusals.append(complaint)
            return error(400, "invalid_request_error", complaint)
        last = blocks(messages[-1])
        said = last[-1].get("content") or last[-1].get("text", "")
        role = "tool" if said.startswith("{") else "user"
        turn = stack.next_turn(
            [{"role": role, "content": said if role == "tool" else last[0].get("text")}]
        )
        if isinstance(turn, str):
            content, reason = [{"type": "text", "text": turn}], "end_turn"
        else:
            call = {"id": f"toolu_{uuid.uuid4().hex}", "name": turn[0], "input": turn[1]}
            content, reason = [{"type": "tool_use"} | call], "tool_use"
        if mode == "adaptive" or (mode and (self.is_strict or last[0]["type"] != "tool_result")):
            thought = {"thinking": "A private thought.", "signature": signature(messages)}
            content.insert(0, {"type": "thinking"} | thought)
        reply = reply_of(content, reason)
        return streamed(events_of(reply)) if body.get("stream") else JSONResponse(reply)

    def _complaint(self, messages, mode):
        turn = []
        for i, message in enumerate(messages):
            for block in blocks(message):
                if block["type"] == "thinking" and block["signature"] != signature(messages[:i]):
                    return "Invalid `signature`. The block is bound to a different conversation."
            if message["role"] == "assistant":
                turn.append(message)
                answered = {block.get("tool_use_id") for block in blocks(messages[i + 1])}
                if any(block["id"] not in answered for block in blocks(message) if "id" in block):
                    return "`tool_use` ids were found without `tool_result` blocks"
            elif "tool_result" not in kinds(message):
                turn = []
        checked = turn if self.is_strict else turn[:1]
        if mode == "enabled" and any(kinds(message)[0] != "thinking" for message in checked):
            return "Expected `thinking` or `redacted_thinking`, but found `tool_use`."
        return None


class Agent:
    """Runs a tool loop, and moves its cache marker to the last block as real agents do."""

    def __init__(self, url, key="sk-first", as_bearer=False, **headers):
        """Versions of the SDK differ in the header that has the key, so it is set here."""
        keys = (anthropic.omit, f"Bearer {key}") if as_bearer else (key, anthropic.omit)
        options = {"default_headers": dict(zip(KEY_HEADERS, keys, strict=True)) | headers}
        self.sdk = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, **options)

    def create(self, messages, stream=False, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        fields = {"model": "m", "max_tokens": 2048, "tools": TOOLS, "messages": messages} | fields
        api = self.sdk.beta.messages if "betas" in fields else self.sdk.messages
        if stream:
            with api.stream(**fields) as events:
                self.response = events.response
                return events.get_final_message()
        raw = api.with_raw_response.create(**fields)
        self.response = raw.http_response
        return raw.parse()

    def ask(self, question, history=(), tool=stack.run_tool, **fields):
        """Returns each turn's action."""
        self.messages, self.responses = list(history), []
        said = [{"type": "text", "text": question}]
        while said:
            marked = {"role": "user", "content": [*said[:-1], said[-1] | CACHED]}
            self.reply = self.create([*self.messages, marked], **fields)
            self.responses.append(self.response)
            self.messages += [
                {"role": "user", "content": said},
                {"role": "assistant", "content": self.reply.content},
            ]
            said = [
                {"type": "tool_result", "tool_use_id": b.id, "content": tool(b.name, **b.input)}
                for b in self.reply.content
                if b.type == "tool_use"
            ]
        (self.id,) = {response.headers["x-trajectory-id"] for response in self.responses}
        self.answer = self.reply.content[-1].text
        return [response.headers["x-reuse-action"] for response in self.responses]

    def rate(self, id, reward=1):
        body = {"trajectory_id": id, "reward": reward}
        return self.sdk.post("/v1/feedback", body=body, cast_to=object)

    def learn(self, question, **fields):
        self.ask(question, **fields)
        assert self.rate(self.id)["stored"]
