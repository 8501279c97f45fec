"""Converts our records to and from the JSON of the chat completions API.

It also holds the one rule for whether a reply is whole, which the remote client, the proxy and
`MemoryClient` share. A reply is whole unless it has an error or a refusal, or its finish reason
names a failure (`abort`), a limit (`length`), a filter (`content_filter`) or an unknown cause
(`OTHER`). Only whole replies are stored or cached.
"""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pydantic

from grpo_jax.types import Message, ModelError, Options, Role, Tool, ToolCall, Usage

# A natural end may have any name ("stop", "eos", "end_turn"), so these two patterns list the other
# finish reasons, in lower case and without separators.
# The server failed while it wrote the reply, so another try may succeed.
_FAILED = re.compile(
    r"error|abort|cancel|fail|insufficient|timed?out|deadline|expire|interrupt|overload|unload"
    r"|disconnect|network|exception|crash|kill|shutdown|preempt|evict|outofmemory|unavailable"
)
# The reply met a limit or a filter, the model's call was unusable, or the server cannot say why.
_CUT = re.compile(
    r"length|max|limit|exceed|exhaust|overflow|context|budget|quota|truncat|cutoff|partial|pause"
    r"|incomplete|unfinished|repetit|filter|safe|recitation|block|prohibit|sensitive|guardrail"
    r"|moderat|censor|flag|policy|violat|toxic|refus|reject|denied|spii|language|malformed|invalid"
    r"|missing|unexpected|toomany|other|unknown|unspecified"
)
# The status that an error stands for, by its words, when it gives no number.
_STATUS_BY_WORDS = {
    401: r"unauthenticated|unauthori[sz]ed|authentication|invalid.api.key",
    429: r"rate.?limit|too many requests|resource.exhausted|throttl",
    503: (
        r"overload|unavailable|server.error|internal|timed?.?out|deadline|temporar|try again|busy"
        r"|retry|capacity|\bloading|connect(ion|ed)|bad.gateway"
    ),
}


def write_request(
    model: str, messages: Sequence[Message], tools: Sequence[Tool], options: Options
) -> dict[str, Any]:
    """Returns the body of a chat completions request."""
    request = {
        "model": model,
        "messages": [write_message(message) for message in messages],
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        "seed": options.seed % 2**31,  # Some servers hold it in 32 bits.
    }
    return request | {"tools": [_write_tool(tool) for tool in tools]} if tools else request


def write_message(message: Message) -> dict[str, Any]:
    """Returns a message in the API's format."""
    written: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        written["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        written["content"] = message.content or None
        written["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
    return written


def write_completion(id: str, model: str, message: Message) -> dict[str, Any]:
    """Returns the body of a chat completion whose only choice is `message`."""
    finish = "length" if message.truncated else "tool_calls" if message.tool_calls else "stop"
    choice = {"index": 0, "message": write_message(message), "logprobs": None}
    usage = vars(message.usage)
    return {
        "id": id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice | {"finish_reason": finish}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def _write_tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


# The SDK does not validate replies, and its types are stricter than local servers are.
class _Function(pydantic.BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(pydantic.BaseModel):
    id: str | None = None
    function: _Function


class _Part(pydantic.BaseModel):
    type: str = "text"
    text: str = ""

    @property
    def is_thought(self) -> bool:
        return self.type in ("thinking", "reasoning")


class _Message(pydantic.BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if not part.is_thought)
        return self.content or ""


class _SentMessage(_Message):
    role: Role | Literal["developer"]
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class _Definition(pydantic.BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _SentTool(pydantic.BaseModel):
    function: _Definition


class _Choice(pydantic.BaseModel):
    message: _Message
    finish_reason: Any = None
    native_finish_reason: Any = None  # A gateway's copy of what the provider behind it said.
    error: Any = None


class _Usage(pydantic.BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Reply(pydantic.BaseModel):
    choices: list[_Choice] = pydantic.Field(min_length=1)
    usage: _Usage | None = None
    error: Any = None


def read_reply(body: str, id_stem: str) -> Message:
    """Returns the first choice of a chat completion, marked `truncated` unless it is whole.

    A call that came without an id gets one that starts with `id_stem`.
    """
    try:
        reply = _Reply.model_validate_json(body)
    except pydantic.ValidationError:
        raise ModelError(f"The server's reply is not a chat completion: {body[:200]!r}") from None
    choice, usage = reply.choices[0], reply.usage or _Usage()
    message, reasons = choice.message, (choice.finish_reason, choice.native_finish_reason)
    has_failed = bool(reply.error or choice.error or message.refusal)
    return Message(
        "assistant",
        message.text or message.refusal or "",
        tuple(_read_call(c, f"{id_stem}_{i}") for i, c in enumerate(message.tool_calls or ())),
        reasoning=message.reasoning_content or message.reasoning or "",
        truncated=has_failed or not all(map(is_whole, reasons)),
        usage=Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0),
    )


def is_whole(finish_reason: Any) -> bool:
    """Returns whether a finish reason is free of any word for a failure, a limit or a filter."""
    reason = _letters(finish_reason)
    return not (_FAILED.search(reason) or _CUT.search(reason))


def error_status(body: Any) -> int | None:
    """Returns the HTTP status that an error inside a parsed 200 stands for, or None if it has none.

    A gateway sends its status line before the model has answered, so a later failure is in the
    body: in `error`, in the choice, in the finish reason, or in place of the completion.
    """
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return None
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else None
    if not isinstance(choice, dict):
        is_error = any(body.get(key) for key in ("error", "errors", "message", "detail", "msg"))
        return _status_of(body.get("error") or body) if is_error else None
    if error := body.get("error") or choice.get("error"):
        return _status_of(error)
    return 502 if _FAILED.search(_letters(choice.get("finish_reason"))) else None


def _status_of(error: Any) -> int:
    fields = error if isinstance(error, dict) else {}
    for name in ("code", "status", "status_code", "statusCode", "http_status"):
        if re.fullmatch(r"[45]\d\d", str(fields.get(name))):
            return int(fields[name])
    text = str(error).lower()
    return next((code for code, words in _STATUS_BY_WORDS.items() if re.search(words, text)), 400)


def _letters(reason: Any) -> str:
    return re.sub(r"[\W_]", "", str(reason or "")).lower()


def read_message(data: Mapping[str, Any]) -> Message:
    """Returns one message of a request, without any thoughts that it holds.

    Raises `ValueError` for a message that holds more than text and calls.
    """
    sent = _SentMessage.model_validate(data)
    parts = sent.content if isinstance(sent.content, list) else []
    if sent.role == "assistant":
        parts = [part for part in parts if not part.is_thought]
    if sent.refusal or sent.audio or sent.function_call or any(p.type != "text" for p in parts):
        raise ValueError("A message holds more than text and tool calls.")
    return Message(
        "system" if sent.role == "developer" else sent.role,
        sent.text,
        tuple(_read_call(call, "") for call in sent.tool_calls or ()),
        tool_call_id=sent.tool_call_id or "",
    )


def read_text(data: Mapping[str, Any]) -> str:
    """Returns the text of a reply's message, whose content may be a list of parts."""
    return _Message.model_validate(data).text


def read_tool(data: Mapping[str, Any]) -> Tool:
    """Returns one tool of a request. Raises `ValueError` for anything but a function."""
    function = _SentTool.model_validate(data).function
    return Tool(function.name, function.description or "", function.parameters or {})


def _read_call(call: _Call, spare_id: str) -> ToolCall:
    arguments = call.function.arguments or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call.id or spare_id, call.function.name, text)
