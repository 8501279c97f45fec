"""Reads a log of conversations with a model, and gives each in the chat completions format.

Messages may be OpenAI's (chat or Responses) or Anthropic's. The file may be any that
`records.parse_records` reads, and may be gzipped. A record is one of these:

- A conversation: a list of messages, or an object with `messages` and perhaps `system`, `tools`,
  `model`, `user` and `reward`.
- A request, which may be under `request` or `body`, and may have its `response` beside it. One that
  a later request repeats and continues is part of that conversation.
- A message, which may be under `message`. Its `conversation_id` or `session_id` says whose it is.
  Without one, a system message begins a new conversation.
- A line of a memory's export. An episode is a conversation, and any other entry is passed over.

A value may be JSON inside a string, as a database exports it. Thinking is left out, neighbouring
messages of the assistant become one turn, and a call without an id is given one. A chat completion
that was cut off gets `"weight": 0`, which is OpenAI's mark of a turn not to learn.
"""

import collections
import gzip
import itertools
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo_jax.clients import anthropic_wire, openai_wire
from grpo_jax.data import records
from grpo_jax.memory.records import digest
from grpo_jax.records import from_data, parse_json, reading
from grpo_jax.types import Entry, InputError, Options, Trajectory

Fields = Mapping[str, Any]

_ALIASES = dict.fromkeys(["conversation", "history", "traj", "trajectory"], "messages")
_REQUESTS = ("request", "request_body", "body", "params", "kwargs")
_RESPONSES = ("response", "response_body", "completion", "output")
_CONVERSATION_IDS = ("conversation_id", "conversationid", "session_id", "sessionid", "thread_id")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_ITEMS = ("function_call", "function_call_output", "reasoning")  # Of Responses. They have no role.
_TEXTS = ("text", "input_text", "output_text")
_IMAGES = ("image", "image_url", "input_image")
_THOUGHTS = (*anthropic_wire.THINKING, "reasoning")
_EXPORT_FIELDS = frozenset(["partition", "kind", "query", "payload"])
_EXPORT_VERSION = 2
_RATED_KINDS, _UNRATED_KINDS = ("success", "failure"), ("unrated", "served")
_MALFORMED = (LookupError, TypeError, AttributeError)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoggedConversation:
    """Holds one conversation of a log.

    Attributes:
      place: "FILE, line N", for messages to the user.
      messages: in the chat format. `content` is text, unless it has parts such as images. Each
        call has an id and its arguments as text, and its result follows its turn if it has one.
      tools: in the chat format. It is empty if the log does not list them.
      reward: from 0 to 1, or None if it was not rated.
      id: the log's own name for it, if there is one.
      settings: the request's `temperature`, `parallel_tool_calls` and `thinking`, if it has them.
      entry: the memory's entry, if the log is an export.
    """

    place: str
    messages: Sequence[Fields]
    tools: Sequence[Fields] = ()
    model: str = ""
    user: str = ""
    reward: float | None = None
    id: str = ""
    settings: Fields = field(default_factory=dict)
    entry: Entry | None = None


def read_conversations(*files: Path) -> list[LoggedConversation]:
    """Returns a log's conversations in the order in which they begin. Raises `InputError`."""
    found = []
    for place, record in (p for file in files for p in _with_messages_gathered(_records(file))):
        try:
            if record.keys() >= _EXPORT_FIELDS:
                found += _exported(place, record)
            else:
                found.append(_conversation(place, record))
        except _MALFORMED as error:
            raise _malformed(place, error) from None
    return records.require_records(_joined(found), files)


def read_messages(place: str, said: Any) -> list[dict[str, Any]]:
    """Returns a list of messages in the form that `LoggedConversation.messages` has."""
    if not isinstance(said, list) or not all(map(_is_message, said := [*map(_unpacked, said)])):
        raise InputError(f"{place}: expected a list of messages that each have a role and content.")
    try:
        return list(map(dict, _conversation(place, {"messages": said}).messages))
    except _MALFORMED as error:
        raise _malformed(place, error) from None


def _malformed(place: str, error: Exception) -> InputError:
    lacking = f" It lacks {error}." if isinstance(error, KeyError) else ""
    return InputError(
        f"{place}: a message or tool is in neither OpenAI's nor Anthropic's form.{lacking}"
    )


def _exported(place: str, record: Fields) -> list[LoggedConversation]:
    """Returns the conversations in a line of a memory's export, less any turn that was cut off."""
    if record["kind"] not in (*_RATED_KINDS, *_UNRATED_KINDS):
        return []
    with reading(place, {"format_version": 1, **record}, _EXPORT_VERSION) as line:
        entry = from_data(Entry, line)
        episode = from_data(Trajectory, entry.payload["trajectory"])
        caller = [entry.payload["context"], entry.payload.get("asker")]
        model = entry.payload["model"]
    found = []
    for said in episode.conversations:
        whole = list(itertools.takewhile(lambda message: not message.truncated, said.messages))
        request = openai_wire.write_request(model, whole, said.tools, Options())
        opening = next((message.content for message in whole if message.role == "user"), "")
        conversation = _conversation(place, {k: request.get(k) for k in ("messages", "tools")})
        reward = entry.reward if entry.kind in _RATED_KINDS else None
        id = digest([caller, opening])  # A later round has the earlier ones as its history.
        found.append(replace(conversation, model=model, reward=reward, id=id, entry=entry))
    return found


def _records(file: Path) -> Iterator[records.Placed]:
    content = records.read_bytes(file)
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot unpack {file}: {error}.") from None
    text = "" if records.is_parquet(content) else records.decode(str(file), content)
    if re.match(r"\s*\[\s*\[", text):
        return ((place, {"messages": v}) for place, v in records.json_values(str(file), text))
    return records.parse_records(str(file), content, ["messages"], _ALIASES)


def _with_messages_gathered(placed: Iterable[records.Placed]) -> list[records.Placed]:
    """Returns the records, with the single messages of each conversation gathered into one."""
    gathered: list[records.Placed] = []
    open_by_id: dict[str, dict[str, Any]] = {}
    events: list[records.Placed] = []
    for place, record in placed:
        message = record["message"] if isinstance(record.get("message"), dict) else record
        if not _is_message(message):
            is_event = "type" in record and not record.keys() & {"messages", "input", *_REQUESTS}
            (events if is_event else gathered).append((place, record))
            continue
        id = _first_as_text(record, _CONVERSATION_IDS)
        earlier = open_by_id.get(id, {}).get("messages")
        opens_again = earlier and _is_system(message) and not _is_system(earlier[-1])
        if not earlier or (not id and (opens_again or place.endswith(", item 1"))):
            open_by_id[id] = {"messages": [], "conversation_id": id}
            gathered.append((place, open_by_id[id]))
        open_by_id[id]["messages"].append(message)
        about = {**message, **record}
        open_by_id[id] |= {
            k: about[k] for k in ("model", "user", "user_id", "reward") if k in about
        }
    if events:
        _log.warning("Skipped %d events without a message, from %s.", len(events), events[0][0])
    return gathered


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or value.get("type") in _ITEMS)


def _is_system(message: Fields) -> bool:
    return message.get("role") in ("system", "developer")


def _first(record: Fields, names: Iterable[str]) -> Any:
    return next((record[name] for name in names if record.get(name) not in (None, "")), None)


def _first_as_text(record: Fields, names: Iterable[str]) -> str:
    value = _first(record, names)
    return "" if value is None else str(value)


def _unpacked(value: Any) -> Any:
    """Returns the list or object in a string of JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return parse_json(value, value)
    return value


def _conversation(place: str, record: Fields) -> LoggedConversation:
    while isinstance(request := _unpacked(_first(record, _REQUESTS)), dict):
        record = {**{k: v for k, v in record.items() if k not in _REQUESTS}, **request}
    said = _unpacked(record["messages"]) if "messages" in record else record.get("input")
    if "messages" not in record and isinstance(said, str):
        said = [{"role": "user", "content": said}]
    if not isinstance(said, list) or not all(map(_is_message, said)):
        raise InputError(
            f"{place}: expected `messages`, a list of objects that each have a role and a content."
            f" The record has {', '.join(map(repr, record)) or 'no field'}."
        )
    system = _first(record, ("system", "system_prompt", "instructions"))
    messages = anthropic_wire.chat_messages(system, [])
    for message in (*said, *_reply(place, _unpacked(_first(record, _RESPONSES)))):
        messages += _as_chat(place, message)
    tools = _unpacked(_first(record, ("tools", "functions"))) or ()
    metadata = _unpacked(record.get("metadata"))
    about = {**metadata, **record} if isinstance(metadata, dict) else record
    return LoggedConversation(
        place,
        _with_call_ids(place, _with_turns_joined(messages)),
        [_chat_tool(tool) for tool in tools],
        str(record.get("model") or ""),
        _first_as_text(about, ("user", "user_id")),
        _reward(place, _first(about, ["reward"])),
        _first_as_text(about, _CONVERSATION_IDS),
        _settings(record),
    )


def _reply(place: str, response: Any) -> list[Fields]:
    """Returns the messages in a request's response. A request that failed has none."""
    match response:
        case {"body": body}:
            return _reply(place, _unpacked(body))
        case {"choices": [{"message": message, "finish_reason": "length"}, *_]}:
            return [{"role": "assistant"} | message | {"weight": 0}]
        case {"choices": [{"message": message}, *_]}:
            return [{"role": "assistant"} | message]
        case {"output": list(items)} | list(items) if all(map(_is_message, items)):
            return items
        case {"role": "assistant"}:
            return [response]
        case str(text):
            return [{"role": "assistant", "content": text}]
        case None | {"error": _}:
            return []
    raise InputError(f"{place}: the response is not a whole reply of OpenAI's or Anthropic's.")


def _as_chat(place: str, message: Fields) -> list[dict[str, Any]]:
    """Returns a message of any of the formats as chat messages, whose ids may yet be None."""
    match message.get("type"):
        case "reasoning":
            return []
        case "function_call":
            call = {"id": message["call_id"], "function": message}
            message = {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            result = {"tool_call_id": message["call_id"], "content": message["output"]}
            message = {"role": "tool"} | result
    if not (role := _ROLES.get(str(message["role"]).strip().lower())):
        raise InputError(
            f"{place}: the role {message['role']!r} is not one of {', '.join(_ROLES)}."
        )
    content = message.get("content")
    if content is not None and not isinstance(content, str) and not _are_parts(content, role):
        content = json.dumps(content, ensure_ascii=False)  # A result that was logged as data.
    parts = [
        {**part, "type": "text"} if part["type"] in _TEXTS else part
        for part in anthropic_wire.blocks_of(content)
        if part["type"] not in _THOUGHTS
    ]
    chat = anthropic_wire.chat_messages(None, [{"role": role, "content": parts}])
    if role == "tool":
        chat[-1]["tool_call_id"] = message.get("tool_call_id")
    old_style = [{"function": old}] if (old := message.get("function_call")) else []
    if calls := _unpacked(message.get("tool_calls")) or old_style:
        chat[-1]["tool_calls"] = list(map(_chat_call, calls))
    if role == "assistant" and message.get("weight") == 0:
        chat[-1]["weight"] = 0
    return chat


def _are_parts(content: Any, role: str) -> bool:
    """Returns whether content is a list of parts. A tool's rows may have a `type` of their own."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    kinds = [part.get("type") for part in content]
    return all(kinds) and (role != "tool" or any(kind in (*_TEXTS, *_IMAGES) for kind in kinds))


def _chat_call(call: Fields) -> dict[str, Any]:
    function = call.get("function") or call
    arguments = function.get("arguments") or function.get("args") or "{}"
    if isinstance(arguments, dict):  # Arrow gives each call the arguments of all, as None.
        arguments = {name: value for name, value in arguments.items() if value is not None}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": str(function["name"]), "arguments": text}
    return {"id": call.get("id"), "type": "function", "function": function}


def _chat_tool(tool: Fields) -> dict[str, Any]:
    if "input_schema" in tool:
        return anthropic_wire.chat_tool(tool)
    if (kind := tool.get("type") or "function") != "function":
        return {"type": kind}
    function = tool.get("function") or tool
    named = {"name": str(function["name"]), "description": str(function.get("description") or "")}
    parameters = _unpacked(function.get("parameters")) or {}
    return {"type": "function", "function": named | {"parameters": {**parameters}}}


def _with_turns_joined(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    for message in messages:
        if not (joined and joined[-1]["role"] == message["role"] == "assistant"):
            joined.append(message)
            continue
        turn = joined[-1]
        both = [content for content in (turn["content"], message["content"]) if content]
        if all(isinstance(content, str) for content in both):
            turn["content"] = "\n\n".join(both)
        else:
            turn["content"] = [p for content in both for p in anthropic_wire.blocks_of(content)]
        if "tool_calls" in message:
            turn["tool_calls"] = turn.get("tool_calls", []) + message["tool_calls"]
        if "weight" in message:
            turn["weight"] = message["weight"]
    return joined


def _with_call_ids(place: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Gives ids to the calls that lack them, and their results in order.

    A result whose call is not there is left out, as at the start of a history that was trimmed.
    """
    kept, waiting = [], list[str]()
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            for i, call in enumerate(calls := message.get("tool_calls", ())):
                call["id"] = str(call["id"] or f"call_{number}_{i}")
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool":
            message["tool_call_id"] = id = str(message["tool_call_id"] or next(iter(waiting), ""))
            if id not in waiting:
                _log.warning("%s: skipped a tool's result that answers no call.", place)
                continue
            waiting.remove(id)
        kept.append(message)
    return kept


def _reward(place: str, written: Any) -> float | None:
    try:
        if written is None or 0 <= float(written) <= 1:
            return None if written is None else float(written)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{place}: the reward is {written!r}, not a number from 0 to 1.")


def _settings(request: Fields) -> Fields:
    settings = {name: request.get(name) for name in ("temperature", "parallel_tool_calls")}
    settings["thinking"] = _unpacked(request.get("thinking"))
    choice = _unpacked(request.get("tool_choice"))
    if isinstance(choice, dict) and choice.get("disable_parallel_tool_use"):
        settings["parallel_tool_calls"] = False
    return {name: value for name, value in settings.items() if value not in (None, "")}


def _joined(found: Sequence[LoggedConversation]) -> list[LoggedConversation]:
    """Returns the conversations without those that another repeats and continues.

    A record continues only one other, since many conversations may open alike. One that was rated
    has ended, unless the log names its conversation.
    """
    kept: dict[int, LoggedConversation] = {}  # By the number of its first record.
    open_by_end = collections.defaultdict[str, list[int]](list)
    ends, continued = {}, set[str]()
    for number in sorted(range(len(found)), key=lambda n: len(found[n].messages)):
        conversation = found[number]
        *starts, end = _prefix_digests(conversation)
        continued.update(starts)
        if start := next((s for s in reversed(starts) if open_by_end.get(s)), None):
            earlier = kept.pop(first := open_by_end[start].pop(0))
            number = min(number, first)
            if conversation.reward is None:
                conversation = replace(conversation, reward=earlier.reward)
            conversation = _with_weights_of(earlier, conversation)
        kept[number], ends[number] = conversation, end
        if conversation.reward is None or conversation.id:
            open_by_end[end].append(number)
    return [
        conversation
        for number, conversation in sorted(kept.items())
        if conversation.messages
        # Otherwise it is a request that failed, and was sent again.
        and (conversation.messages[-1]["role"] == "assistant" or ends[number] not in continued)
    ]


def _with_weights_of(earlier: LoggedConversation, later: LoggedConversation) -> LoggedConversation:
    """Returns `later` with the weight 0 on those turns of `earlier` that are not to be learnt.

    A memory rates each round on its own, so a later success does not redeem a round that failed.
    """
    rated = earlier.reward if earlier.entry else None
    was_worse = rated is not None and rated < (later.reward or 0)
    turns = (message for message in earlier.messages if message["role"] == "assistant")
    skipped = (was_worse or turn.get("weight") == 0 for turn in turns)
    messages = [
        {**m, "weight": 0} if m["role"] == "assistant" and next(skipped, False) else m
        for m in later.messages
    ]
    return replace(later, messages=messages)


def _prefix_digests(conversation: LoggedConversation) -> list[str]:
    """Returns a digest of each start of a conversation.

    It leaves out the system prompt, which may change at every turn, and what agents often do not
    send back: the text beside a call, and the spaces around an answer.
    """
    digests = [digest([conversation.id, conversation.user])]
    for message in conversation.messages:
        if message["role"] != "system":
            calls = [(c["function"]["name"], c["id"]) for c in message.get("tool_calls", ())]
            said = calls or str(message["content"]).strip()
            digests.append(digest([digests[-1], message["role"], said]))
    return digests[1:] or digests
