"""The table of provider behaviours. A new quirk is one row, and `test_contract.py` runs it.

The rows were read from each provider's SDK, its docs or its issue tracker. The error texts only
have the form of the real ones.
"""

import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field


def unchanged(value):
    return value


@dataclass(frozen=True)
class Quirk:
    """How a provider differs from the plain chat completions API."""

    provider: str
    name: str
    path: str = "/v1"  # The base URL's path.
    query: str = ""  # What the base URL must end in.
    key_header: str = "authorization"
    parallel: bool = False  # The model makes both calls in one turn.
    finish: tuple = ("tool_calls", "stop")  # Of a turn with calls, and of an answer.
    call_id: Callable = lambda: f"call_{uuid.uuid4().hex[:24]}"
    completion_id: Callable = lambda: f"chatcmpl-{uuid.uuid4().hex}"
    in_message: dict = field(default_factory=dict)  # Fields that it adds to every message.
    in_call: dict = field(default_factory=dict)  # Fields that it adds to a turn's first call.
    content: Callable = unchanged  # From the text, or None, to the message's content.
    whole_calls: bool = False  # A stream has each call in one piece.
    piece: Callable = unchanged  # Changes each streamed piece of a call.
    events: Callable = unchanged  # Changes the list of streamed chunks. A string is a raw line.
    refuse: Callable = lambda request: None  # Gives a status and a body to refuse a request.
    needs_own_turns: bool = False  # It refuses calls that lack what only it can write.
    breaks: dict | None = None  # Merged into the choice of the first answer, which is cut short.
    fails: object = None  # Sent in a 200 in place of the first answer.
    is_passing: bool = True  # Whether another try mends what `breaks` or `fails` does.

    def __str__(self):
        return re.sub(r"\W+", "_", f"{self.provider} {self.name}").lower()


def error(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}


def google_error(message):
    return 400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]


def forbidden(*place):
    return 422, {"detail": [{"type": "extra_forbidden", "loc": ["body", *place], "msg": "Extra"}]}


def has(name, refusal):
    """Refuses a request that has this parameter."""
    return lambda request: refusal if name in request else None


def any_turn(is_bad, refusal):
    """Refuses a request if `is_bad` holds for one of its earlier turns with calls."""

    def refuse(request):
        turns = [message for message in request["messages"] if message.get("tool_calls")]
        return refusal if any(map(is_bad, turns)) else None

    return refuse


def any_call(is_bad, refusal):
    return any_turn(lambda turn: any(map(is_bad, turn["tool_calls"])), refusal)


def is_broken(call):
    try:
        return not isinstance(json.loads(call["function"]["arguments"]), dict)
    except ValueError:
        return True


def without(name):
    return lambda piece: {key: value for key, value in piece.items() if key != name}


SIGNATURE = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}
DETAILS = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "c2VhbGVk", "index": 0}]}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Let me see."}]}
AZURE = {"path": "/openai/deployments/m", "query": "api-version=2024-10-21"}
BLANK = {"id": "", "object": "", "created": 0, "model": ""}
FILTERED = BLANK | {"choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]}
UNSUPPORTED = {"code": "unsupported_parameter", "type": "invalid_request_error"}

QUIRKS = [
    Quirk("OpenAI", "plain", in_message={"refusal": None, "annotations": []}),
    Quirk("OpenAI", "parallel calls", parallel=True),
    Quirk(
        "OpenAI",
        "call ids of at most 40 characters",
        refuse=any_call(lambda call: len(call["id"]) > 40, error("The id is too long.")),
    ),
    Quirk(
        "OpenAI",
        "reasoning models refuse max_tokens",
        refuse=has("max_tokens", error("Not for this model.", param="max_tokens", **UNSUPPORTED)),
    ),
    Quirk("Azure", "deployment routes", key_header="api-key", **AZURE),
    Quirk(
        "Azure",
        "chunks that hold only filter results",
        events=lambda chunks: [BLANK | {"choices": []}, *chunks, FILTERED],
    ),
    Quirk("Azure", "filtered", breaks={"finish_reason": "content_filter"}, is_passing=False),
    Quirk(
        "Gemini",
        "thought signatures",
        path="/v1beta/openai",
        in_call=SIGNATURE,
        whole_calls=True,
        needs_own_turns=True,
        refuse=any_turn(
            lambda turn: not SIGNATURE.items() <= turn["tool_calls"][0].items(),
            google_error("A function call is missing a thought_signature."),
        ),
    ),
    Quirk(
        "Gemini",
        "parallel calls all at index 0",
        parallel=True,
        whole_calls=True,
        piece=lambda piece: piece | {"index": 0},
        finish=("stop", "stop"),
    ),
    Quirk("Gemini", "calls without index", parallel=True, whole_calls=True, piece=without("index")),
    Quirk("Gemini", "refuses seed", refuse=has("seed", google_error('Unknown name "seed".'))),
    Quirk(
        "Gemini",
        "malformed call",
        breaks={"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"},
        is_passing=False,
    ),
    Quirk(
        "Mistral",
        "call ids of 9 letters and digits",
        call_id=lambda: uuid.uuid4().hex[:9],
        whole_calls=True,
        refuse=any_call(
            lambda call: not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]),
            (400, {"object": "error", "message": "A call's id has 9 characters.", "code": "3280"}),
        ),
    ),
    Quirk("Mistral", "refuses seed", refuse=has("seed", forbidden("seed"))),
    Quirk(
        "Mistral",
        "thoughts among the content",
        content=lambda text: [THOUGHT, *([{"type": "text", "text": text}] if text else [])],
    ),
    Quirk("Mistral", "model_length", breaks={"finish_reason": "model_length"}, is_passing=False),
    Quirk(
        "DeepSeek",
        "wants its reasoning back",
        in_message={"reasoning_content": "Let me see."},
        needs_own_turns=True,
        refuse=any_turn(
            lambda turn: not turn.get("reasoning_content"),
            error("The reasoning_content of a turn with calls has to be sent back."),
        ),
    ),
    Quirk("DeepSeek", "no resources", breaks={"finish_reason": "insufficient_system_resource"}),
    Quirk("Together", "eos", finish=("tool_calls", "eos")),
    Quirk(
        "OpenRouter",
        "wants reasoning_details back",
        path="/api/v1",
        in_message=DETAILS,
        needs_own_turns=True,
        refuse=any_turn(
            lambda turn: not DETAILS.items() <= turn.items(), error("Provider returned error")
        ),
    ),
    Quirk("OpenRouter", "comments in a stream", events=lambda chunks: [": PROCESSING", *chunks]),
    Quirk("OpenRouter", "a 429 inside a 200", fails={"error": {"code": 429, "message": "Wait."}}),
    Quirk(
        "OpenRouter",
        "an error in the choice",
        breaks={"finish_reason": "error", "error": {"code": 502, "message": "Disconnected."}},
    ),
    Quirk(
        "Ollama",
        "repeated completion ids",
        completion_id=lambda: "chatcmpl-7",
        content=lambda text: text or "",
        whole_calls=True,
    ),
    Quirk(
        "vLLM",
        "parses earlier arguments",
        in_message={"reasoning": None, "function_call": None, "audio": None, "tool_calls": []},
        call_id=lambda: f"chatcmpl-tool-{uuid.uuid4().hex}",
        refuse=any_call(is_broken, error("Expecting ',' delimiter", type="BadRequestError")),
    ),
    Quirk("vLLM", "abort", breaks={"finish_reason": "abort"}),
    Quirk(
        "llama.cpp",
        "parses earlier arguments",
        call_id=lambda: uuid.uuid4().hex,
        content=lambda text: text or "",
        refuse=any_call(is_broken, error("Failed to parse tool call arguments", 500, code=500)),
    ),
]
