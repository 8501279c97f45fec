"""Reads a chat completions request for the engine, or says why it must bypass the memory."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.clients.openai_wire import read_message, read_tool
from grpo_jax.reuse.episodes import SAMPLED
from grpo_jax.reuse.handover import is_from_memory
from grpo_jax.reuse.recall import fits
from grpo_jax.reuse.steps import read_episode
from grpo_jax.types import Conversation, Message, Tool, Trajectory

# Any other field scopes the memory, since it may change what a good reply is.
_ROUTINE = frozenset(
    [
        "messages",
        "model",
        "tools",
        "stream",
        "stream_options",
        "temperature",
        "top_p",
        "seed",
        "metadata",
        "store",
        "timeout",
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "reasoning_effort",
        "prediction",
    ]
)
_DEFAULTS = {"tool_choice": "auto", "n": 1, "logprobs": False, "parallel_tool_calls": True}
_DEFAULTS |= {"response_format": {"type": "text"}, "modalities": ["text"], "top_logprobs": 0}
_DEFAULTS |= {"frequency_penalty": 0, "presence_penalty": 0, "stop": [], "logit_bias": {}}
_BYPASSES = {"n": "several_choices", "logprobs": "logprobs", "top_logprobs": "logprobs"}
_BYPASSES |= {"audio": "not_text", "modalities": "not_text"}
_BYPASSES |= {"functions": "other_tools", "web_search_options": "other_tools"}
_MAX_MESSAGES = 512


class Bypass(Exception):
    """Says that a request goes straight to the model. Its argument is the reason.

    | Reason                    | The request                                                    |
    |---------------------------|----------------------------------------------------------------|
    | follow_up                 | has more than one user message                                 |
    | other_conversation        | has, say, a call with broken arguments or no result            |
    | not_text, other_tools     | has images, audio or files; has tools that are not functions   |
    | several_choices, logprobs | asks for them                                                  |
    | provider_state            | refers to a response, conversation or prompt that the provider |
    |                           | holds, or runs in the background                               |
    | too_long, unreadable      | has over 512 messages (or 1 MB at the proxy); is malformed     |
    | off                       | came while the rollout was off                                 |

    The proxy also counts `memory_failed` (an error, or over 5 s of waiting) and `other_route`.
    """


@dataclass(frozen=True)
class ChatRequest:
    """Holds one user message and the calls and results that have followed it."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    model: str
    context: Mapping[str, str]  # Each field that scopes the memory, as JSON.
    tool_choice: Any = "auto"
    response_format: Any = None

    @property
    def query(self) -> str:
        """Returns the user's message."""
        return next(message.content for message in self.messages if message.role == "user")

    def ended_by(self, reply: Message) -> Trajectory:
        """Returns the episode as it stands with this reply."""
        conversation = Conversation((*self.messages, reply), self.tools)
        status = "truncated" if reply.truncated else "answered"
        return Trajectory((conversation,), reply.content, status)  # type: ignore[arg-type]

    def previous_turn(self) -> "tuple[ChatRequest, Message] | None":
        """Returns the episode's request before this one and its reply, if there was one."""
        at = max((i for i, m in enumerate(self.messages) if m.role == "assistant"), default=0)
        return (replace(self, messages=self.messages[:at]), self.messages[at]) if at else None

    def allows(self, turn: Message) -> bool:
        """Returns whether the turn keeps to the request's `tool_choice` and `response_format`."""
        choice, called = self.tool_choice, {call.name for call in turn.tool_calls}
        if isinstance(choice, dict):
            return called == {choice.get("function", {}).get("name")}
        if called or choice == "required":
            return bool(called) and choice != "none"
        if (wanted := self.response_format) is None:
            return True
        try:
            return fits(json.loads(turn.content), wanted.get("json_schema", {}).get("schema", {}))
        except ValueError:
            return False


def read_request(fields: Mapping[str, Any], replayable: Collection[str]) -> ChatRequest:
    """Returns the request in a chat completion's fields. Raises `Bypass`."""
    given = {k: v for k, v in fields.items() if v is not None and v != _DEFAULTS.get(k)}
    if reason := next((_BYPASSES[name] for name in _BYPASSES if name in given), None):
        raise Bypass(reason)
    sent, model = given.get("messages"), given.get("model")
    if not isinstance(sent, list | tuple) or not isinstance(model, str):
        raise Bypass("unreadable")
    if len(sent) > _MAX_MESSAGES:
        raise Bypass("too_long")
    try:
        tools = tuple(map(read_tool, given.get("tools", ())))
    except (ValueError, TypeError):
        raise Bypass("other_tools") from None
    try:
        messages = tuple(_marked(read_message(message)) for message in sent)
    except ValueError:
        raise Bypass("not_text") from None
    if (episode := read_episode(messages)) is None or episode.reply is not None:
        asked = sum(message.role == "user" for message in messages)
        raise Bypass("follow_up" if asked > 1 else "other_conversation")
    if speakers := [m["name"] for m in sent if m["role"] == "user" and m.get("name")]:
        given["speaker"] = speakers[0]
    if given.get("temperature") != 0:
        given[SAMPLED] = True
    try:
        context = {k: json.dumps(given[k], sort_keys=True) for k in given.keys() - _ROUTINE}
    except TypeError:
        raise Bypass("unreadable") from None
    tools = tuple(replace(tool, replayable=tool.name in replayable) for tool in tools)
    constraints = (given.get("tool_choice", "auto"), given.get("response_format"))
    return ChatRequest(messages, tools, model, context, *constraints)


def _marked(message: Message) -> Message:
    """Marks memory's turns and tools' errors, for which the wire format has no field."""
    if any(is_from_memory(call.id) for call in message.tool_calls):
        return replace(message, action="adapt")
    opening = message.content[:32].lower()
    failed = opening.startswith(("error", "traceback", "an error occurred"))
    return replace(message, is_error=failed and message.role == "tool")
