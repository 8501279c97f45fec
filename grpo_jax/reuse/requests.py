"""Reads a chat completions request for the engine, or says why it must bypass the memory."""

import functools
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.clients.openai_wire import read_message, read_tool
from grpo_jax.memory.records import digest
from grpo_jax.reuse.episodes import ASKER, SAMPLED
from grpo_jax.reuse.handover import is_from_memory
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.recall import fits
from grpo_jax.reuse.steps import Episode, read_episode
from grpo_jax.types import Conversation, Message, Tool, Trajectory

# A request has this field if calls would need a thinking block, which only the provider can sign.
MUST_THINK = "reuse.must_think"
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
        MUST_THINK,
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
    """Says that a request goes straight to the model. Its argument is a code from `reasons.py`."""


@dataclass(frozen=True)
class ChatRequest:
    """Holds a conversation so far, which ends in a user's message or in the results of calls."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    model: str
    context: Mapping[str, str]  # Each field that scopes the memory, as JSON.
    tool_choice: Any = "auto"
    response_format: Any = None
    must_think: bool = False

    @functools.cached_property
    def prompt(self) -> PromptValues:
        """Returns the ids and times in the system prompt."""
        return PromptValues(self.messages)

    @functools.cached_property
    def so_far(self) -> Episode | None:
        """Returns a first round as an episode, with placeholders for the system prompt's values."""
        return read_episode(self.prompt.hide(self.messages) or ())

    @functools.cached_property
    def round(self) -> tuple[Message, ...]:
        """Returns the latest user message, and the calls and results that have followed it."""
        return _last_round(self.messages)

    @property
    def query(self) -> str:
        """Returns the latest user message."""
        return self.round[0].content

    @property
    def is_first_round(self) -> bool:
        """Returns whether nothing but the system prompt stands before the latest user message."""
        spoken = itertools.dropwhile(lambda message: message.role == "system", self.messages)
        return len(list(spoken)) == len(self.round)

    def ended_by(self, reply: Message) -> Trajectory:
        """Returns the episode as it stands with this reply."""
        conversation = Conversation((*self.messages, reply), self.tools)
        status = "truncated" if reply.truncated else "answered"
        return Trajectory((conversation,), reply.content, status)  # type: ignore[arg-type]

    def previous_turn(self) -> "tuple[ChatRequest, Message] | None":
        """Returns the round's request before this one and its reply, if there was one."""
        if len(self.round) == 1:
            return None
        at = max(i for i, message in enumerate(self.messages) if message.role == "assistant")
        return replace(self, messages=self.messages[:at]), self.messages[at]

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
    if (so_far := read_episode(_last_round(messages))) is None or so_far.reply is not None:
        raise Bypass("other_conversation")
    if speakers := sorted({str(m["name"]) for m in sent if m["role"] == "user" and m.get("name")}):
        given["speaker"] = speakers if len(speakers) > 1 else speakers[0]
    if given.get("temperature") != 0:
        given[SAMPLED] = True
    try:
        context = {k: json.dumps(given[k], sort_keys=True) for k in given.keys() - _ROUTINE}
    except TypeError:
        raise Bypass("unreadable") from None
    if asker := user_of(given):
        context[ASKER] = digest(asker)
    tools = tuple(replace(tool, replayable=tool.name in replayable) for tool in tools)
    constraints = (given.get("tool_choice", "auto"), given.get("response_format"))
    return ChatRequest(messages, tools, model, context, *constraints, MUST_THINK in given)


def user_of(fields: Mapping[str, Any]) -> list[str]:
    """Returns what a request of any API says of its end user, which may be nothing."""
    metadata = fields.get("metadata")
    noted = metadata.get("user_id") if isinstance(metadata, Mapping) else None
    names = (fields.get("user"), fields.get("safety_identifier"), noted)
    return [str(name) for name in names if name]


def _last_round(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Returns the messages from the latest user message on, without any system messages."""
    users = [i for i, message in enumerate(messages) if message.role == "user"]
    return tuple(m for m in messages[users[-1] :] if m.role != "system") if users else ()


def _marked(message: Message) -> Message:
    """Marks memory's turns and tools' errors, for which the wire format has no field."""
    if any(is_from_memory(call.id) for call in message.tool_calls):
        return replace(message, action="adapt")
    opening = message.content[:32].lower()
    failed = opening.startswith(("error", "traceback", "an error occurred"))
    return replace(message, is_error=failed and message.role == "tool")
