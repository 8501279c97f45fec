"""Reads a log of conversations with a model, and gives each in the chat completions format.

Its messages may be any that `messages` reads. The file may be any that `records.parse_records`
reads, and may be gzipped. A record is one of these:

- A conversation: a list of messages, or an object with `messages` and perhaps `system`, `tools`,
  `model`, `user` and `reward`.
- A request, which may be under `request` or `body`, and may have its `response` beside it. One that
  a later request repeats and continues is part of that conversation.
- A message, which may be under `message`. Its `conversation_id` or `session_id` says whose it is.
  Without one, a system message begins a new conversation.
- A line of a memory's export. An episode is a conversation, and any other entry is passed over.

A value may be JSON inside a string, as a database exports it. A chat completion that was cut off
gets `"weight": 0`, which is OpenAI's mark of a turn not to learn.
"""

import collections
import gzip
import itertools
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo_jax.clients import openai_wire
from grpo_jax.data import records
from grpo_jax.data.messages import chat_messages, chat_tool, is_message, naming_malformed, unpacked
from grpo_jax.memory.records import digest
from grpo_jax.records import from_data, reading
from grpo_jax.types import Entry, InputError, Options, Trajectory

Fields = Mapping[str, Any]

_ALIASES = dict.fromkeys(["conversation", "history", "traj", "trajectory"], "messages")
_REQUESTS = ("request", "request_body", "body", "params", "kwargs")
_RESPONSES = ("response", "response_body", "completion", "output")
_CONVERSATION_IDS = ("conversation_id", "conversationid", "session_id", "sessionid", "thread_id")
_EXPORT_FIELDS = frozenset(["partition", "kind", "query", "payload"])
_EXPORT_VERSION = 2
_RATED_KINDS, _UNRATED_KINDS = ("success", "failure"), ("unrated", "served")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoggedConversation:
    """Holds one conversation of a log.

    Attributes:
      place: "FILE, line N", for messages to the user.
      messages: as `messages.chat_messages` gives them.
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
        with naming_malformed(place):
            if record.keys() >= _EXPORT_FIELDS:
                found += _exported(place, record)
            else:
                found.append(_conversation(place, record))
    return records.require_records(_joined(found), files)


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
        if not is_message(message):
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


def _is_system(message: Fields) -> bool:
    return message.get("role") in ("system", "developer")


def _first(record: Fields, names: Iterable[str]) -> Any:
    return next((record[name] for name in names if record.get(name) not in (None, "")), None)


def _first_as_text(record: Fields, names: Iterable[str]) -> str:
    value = _first(record, names)
    return "" if value is None else str(value)


def _conversation(place: str, record: Fields) -> LoggedConversation:
    while isinstance(request := unpacked(_first(record, _REQUESTS)), dict):
        record = {**{k: v for k, v in record.items() if k not in _REQUESTS}, **request}
    said = unpacked(record["messages"]) if "messages" in record else record.get("input")
    if "messages" not in record and isinstance(said, str):
        said = [{"role": "user", "content": said}]
    if not isinstance(said, list) or not all(map(is_message, said)):
        raise InputError(
            f"{place}: expected `messages`, a list of objects that each have a role and a content."
            f" The record has {', '.join(map(repr, record)) or 'no field'}."
        )
    system = _first(record, ("system", "system_prompt", "instructions"))
    reply = _reply(place, unpacked(_first(record, _RESPONSES)))
    messages = chat_messages(place, [*said, *reply], system)
    tools = unpacked(_first(record, ("tools", "functions"))) or ()
    metadata = unpacked(record.get("metadata"))
    about = {**metadata, **record} if isinstance(metadata, dict) else record
    return LoggedConversation(
        place,
        messages,
        [chat_tool(tool) for tool in tools],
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
            return _reply(place, unpacked(body))
        case {"choices": [{"message": message, "finish_reason": "length"}, *_]}:
            return [{"role": "assistant"} | message | {"weight": 0}]
        case {"choices": [{"message": message}, *_]}:
            return [{"role": "assistant"} | message]
        case {"output": list(items)} | list(items) if all(map(is_message, items)):
            return items
        case {"role": "assistant"}:
            return [response]
        case str(text):
            return [{"role": "assistant", "content": text}]
        case None | {"error": _}:
            return []
    raise InputError(f"{place}: the response is not a whole reply of OpenAI's or Anthropic's.")


def _reward(place: str, written: Any) -> float | None:
    try:
        if written is None or 0 <= float(written) <= 1:
            return None if written is None else float(written)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{place}: the reward is {written!r}, not a number from 0 to 1.")


def _settings(request: Fields) -> Fields:
    settings = {name: request.get(name) for name in ("temperature", "parallel_tool_calls")}
    settings["thinking"] = unpacked(request.get("thinking"))
    choice = unpacked(request.get("tool_choice"))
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
