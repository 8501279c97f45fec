"""Replays a log of conversations through the reuse engine, and counts what memory would have saved.

Memory starts empty and meets the conversations in the log's order, as a proxy would have. The
recording stands in for the model. A read from memory is useful if the recording makes it later,
before any write: that call and its result then move up, and a model call is saved once all the
calls of its turn have moved. Any other read is wasted. It gets the result that it has elsewhere in
the log, or an error, and lengthens every later request.
"""

import collections
import contextlib
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from grpo_jax.clients.costs import Price, Prices
from grpo_jax.clients.openai_wire import write_message
from grpo_jax.data.conversations import Fields, LoggedConversation
from grpo_jax.memory.store import Store
from grpo_jax.records import parse_json
from grpo_jax.reuse import reasons
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.requests import MUST_THINK, Bypass, read_request
from grpo_jax.reuse.tracking import EpisodeState, Exchange
from grpo_jax.tools.read_only import looks_read_only
from grpo_jax.types import InputError, Message, ToolCall

CHARACTERS_PER_TOKEN = 4
CACHED_SHARE = 0.1  # Of the price of input, for a token that the provider has cached.
ASSUMED_PRICE = Price(3, 15)
LAST_SHARE = 0.3  # Of the conversations.

_MAX_WASTED_IN_A_ROW = 10  # Then the recording goes on, whatever memory does.
_NOT_FOUND = "Error: not found"
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}

Tally = collections.defaultdict[str, float]
CallKey = tuple[str, str]  # A tool's name, and its arguments in one spelling.


def estimate(
    conversations: Sequence[LoggedConversation],
    replayable_tools: Collection[str] | None = None,
    prices: Prices | None = None,
    other_price: Price = ASSUMED_PRICE,
    reuse_unrated: bool | None = None,
    on_progress: Callable[[], None] = lambda: None,
    **settings: Any,
) -> dict[str, Any]:
    """Returns the figures for `all` the conversations and for the `last`, and what they assume.

    Args:
      replayable_tools: the tools that memory may call, or None for those that look read-only.
      prices: by model. Any other model costs `other_price`.
      reuse_unrated: as for `Reuse`. None turns it on only if the log has no reward at all.
      on_progress: is called after each conversation.
      settings: more arguments of `Reuse`, such as `waste_budget`.
    """
    if not any(message["role"] == "assistant" for c in conversations for message in c.messages):
        raise InputError("The log has no message from the assistant, so it records no model call.")
    untooled = sum(not c.tools and bool(_calls(c)) for c in conversations)
    conversations = _with_tools_inferred(conversations)
    tools = _tools_of(conversations)
    if replayable_tools is None:
        replayable_tools = [name for name, tool in tools.items() if tool["looks_read_only"]]
    elif unknown := sorted(set(replayable_tools) - tools.keys()):
        raise InputError(
            f"The log has no tool {unknown[0]!r}. It has {', '.join(tools) or 'none'}."
        )
    rated = sum(c.reward is not None for c in conversations)
    reuse_unrated = not rated if reuse_unrated is None else reuse_unrated
    price_of = {c.model: (prices or {}).get(c.model, other_price) for c in conversations}

    tallies = []
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, "hashing")
        reuse = Reuse(store, background=False, reuse_unrated=reuse_unrated, **settings)
        with contextlib.closing(reuse):
            engine = Engine(reuse, replayable_tools)
            replay = Replay(engine, replayable_tools, conversations)
            for conversation in conversations:
                tallies.append(replay.run(conversation, price_of[conversation.model]))
                on_progress()
    return {
        "all": figures_of(tallies),
        "last": figures_of(last_of(tallies)),
        "not_served": reasons.commonest(engine.codes),
        "tools": {name: t | {"replayable": name in replayable_tools} for name, t in tools.items()},
        "assumed": {
            "prices": {model: price._asdict() for model, price in price_of.items()},
            "characters_per_token": CHARACTERS_PER_TOKEN,
            "cached_share": CACHED_SHARE,
            "rated_conversations": rated,
            "reuse_unrated": reuse_unrated,
            "conversations_with_inferred_tools": untooled,
            "users": len({c.user for c in conversations} - {""}),
        }
        | {name: getattr(reuse, name) for name in ("waste_budget", "error_budget", "audit_rate")},
    }


def last_of(tallies: Sequence[Tally]) -> Sequence[Tally]:
    """Returns the tallies of the last conversations, by when a memory has learned."""
    return tallies[-max(round(LAST_SHARE * len(tallies)), 1) :]


def figures_of(tallies: Sequence[Tally]) -> dict[str, Any]:
    """Returns what some conversations cost as recorded, and what memory would have saved of each.

    A turn for which memory had another answer than the recording's counts as not saved.
    """
    total = Tally(float)
    for tally in tallies:
        for name, amount in tally.items():
            total[name] += amount
    figures: dict[str, Any] = {"conversations": len(tallies)}
    for name in ("calls", "input_tokens", "output_tokens", "money", "money_cached"):
        recorded, spent = total[f"recorded_{name}"], total[f"spent_{name}"]
        digits = 6 if name.startswith("money") else None
        figures[name] = round(recorded, digits)
        figures[f"{name}_saved"] = round(recorded - spent, digits) + 0  # Never -0.0.
    return figures | {name: int(total[name]) for name in ("reads", "reads_wasted", "wrong_answers")}


@dataclass
class _RecordedTurn:
    """Holds a recorded message, and those of its calls that memory has not made, with results."""

    message: Fields
    calls: list[tuple[Fields, Fields | None]]

    def as_sent(self) -> list[Fields]:
        """Returns the message and then its results."""
        if not self.calls:
            return [self.message]
        results = [result for _, result in self.calls if result]
        return [{**self.message, "tool_calls": [call for call, _ in self.calls]}, *results]


class Front(Protocol):
    """Stands between a replay and a memory, which meets one conversation after another."""

    def turn(self, request: Fields, recorded: Fields) -> Message | None:
        """Returns memory's turn. If it has none, memory sees the model write `recorded`."""

    def end_round(self) -> None:
        """Notes that the user speaks next."""

    def end(self, reward: float | None) -> None:
        """Ends the conversation, and rates it unless `reward` is None."""


class Engine:
    """Implements `Front` with an engine in this process.

    Attributes:
      codes: counts the turns by the reason that `x-reuse-reason` would have given.
    """

    def __init__(self, reuse: Reuse, replayable: Collection[str]) -> None:
        self._reuse, self._replayable = reuse, frozenset(replayable)
        self._numbers, self.codes = itertools.count(1), collections.Counter[str]()
        self._latest: Exchange | None
        self._begin()

    def turn(self, request: Fields, recorded: Fields) -> Message | None:
        """Returns memory's turn, or None, and lets the engine learn from the reply."""
        fields, reuse, self._latest = dict(request), self._reuse, None
        thinking = fields.pop("thinking", None)
        has_budget = isinstance(thinking, dict) and thinking.get("type") == "enabled"
        fields[MUST_THINK] = (has_budget and fields["messages"][-1]["role"] == "user") or None
        try:
            exchange = reuse.begin(read_request(fields, self._replayable), self._episode)
        except Bypass as bypass:
            self.codes[str(bypass)] += 1
            return None
        decision, self._latest = reuse.resolve(exchange), exchange
        self.codes[decision.code] += 1
        exchange.on_reply(decision.message or _as_reply(recorded))
        reuse.compare(exchange)
        reuse.learn(exchange)
        return decision.message

    def end_round(self) -> None:
        """Stores the round that the latest turn has ended."""
        if self._latest and (entry := self._reuse.record_exchange(self._latest)):
            self._entries.append(entry)

    def end(self, reward: float | None) -> None:
        """Stores the last round, and rates all of the conversation's."""
        self.end_round()
        if reward is not None:
            for entry in dict.fromkeys(self._entries):
                self._reuse.feedback(entry, reward)
        self._begin()

    def _begin(self) -> None:
        self._episode = EpisodeState(f"traj_{next(self._numbers)}")  # Its id fixes its audit.
        self._entries: list[str] = []
        self._latest = None


class Replay:
    """Plays recorded conversations to a memory, one after another.

    Args:
      log: the conversations in which a wasted read's result is looked for.
    """

    def __init__(
        self, front: Front, replayable: Collection[str], log: Sequence[LoggedConversation]
    ) -> None:
        self._front, self._replayable = front, frozenset(replayable)
        pairs = (pair for c in log for turn in _turns_of(c) for pair in turn.calls)
        self._results = {_key(call): result for call, result in pairs if result}

    def run(self, conversation: LoggedConversation, price: Price) -> Tally:
        """Plays a conversation, rates it as the log does, and returns its `figures_of` tally."""
        tally, pending, sent = Tally(float), _turns_of(conversation), list[Fields]()
        while pending and not any(message["role"] == "user" for message in sent):
            sent += pending.pop(0).as_sent()
        recorded, spent = (_Bill(tally, n, conversation, price) for n in ("recorded", "spent"))
        for at, message in enumerate(conversation.messages):
            if message["role"] == "assistant" and at >= len(sent):
                recorded.add_call(conversation.messages[:at], message)

        request = {**conversation.settings, "model": conversation.model, "messages": sent}
        request |= {"tools": conversation.tools, "user": conversation.user or None}
        wasted_in_a_row = 0
        while pending:
            due = pending[0].as_sent()[0]
            if due["role"] != "assistant":
                self._front.end_round()
                sent += pending.pop(0).as_sent()
                continue
            ours = self._front.turn(request, due)
            if ours and ours.tool_calls and wasted_in_a_row < _MAX_WASTED_IN_A_ROW:
                sent.append(turn := write_message(ours))
                for call in turn["tool_calls"]:
                    moved = self._move_up(_key(call), pending)
                    result = moved or self._results.get(_key(call), {"content": _NOT_FOUND})
                    sent.append({**result, "role": "tool", "tool_call_id": call["id"]})
                    wasted_in_a_row = 0 if moved else wasted_in_a_row + 1
                    tally["reads"] += 1
                    tally["reads_wasted"] += not moved
                continue
            if not ours or not _is_same_answer(ours, due):
                spent.add_call(sent, due)
                tally["wrong_answers"] += bool(ours and not ours.tool_calls)
            sent += pending.pop(0).as_sent()
            wasted_in_a_row = 0
        self._front.end(conversation.reward)
        return tally

    def _move_up(self, key: CallKey, pending: list[_RecordedTurn]) -> Fields | None:
        """Takes a call from the turns to come and returns its result, unless a write is first."""
        for index, turn in enumerate(pending):
            for call, result in turn.calls:
                if _key(call) == key:
                    turn.calls.remove((call, result))
                    if not turn.calls:
                        del pending[index]
                    return result or {"content": ""}
            if any(call["function"]["name"] not in self._replayable for call, _ in turn.calls):
                break
        return None


class _Bill:
    """Adds one conversation's model calls to a tally, under names that start with `name`.

    With a prompt cache, the tools, the system prompt and all that the call before read are cached.
    """

    def __init__(
        self, tally: Tally, name: str, conversation: LoggedConversation, price: Price
    ) -> None:
        self._tally, self._name, self._price = tally, name, price
        tools = json.dumps(conversation.tools, ensure_ascii=False) if conversation.tools else ""
        self._tools = len(tools) / CHARACTERS_PER_TOKEN
        opening = conversation.messages[:1]
        self._cached = self._tools + _tokens([m for m in opening if m["role"] == "system"])

    def add_call(self, history: Sequence[Fields], reply: Fields) -> None:
        """Counts a call that reads `history` and writes `reply`."""
        read, written = self._tools + _tokens(history), _tokens([reply])
        money = (self._price.read * read + self._price.written * written) / 1e6
        discount = (1 - CACHED_SHARE) * self._price.read * self._cached / 1e6
        amounts = {"calls": 1, "input_tokens": read, "output_tokens": written, "money": money}
        for name, amount in (amounts | {"money_cached": money - discount}).items():
            self._tally[f"{self._name}_{name}"] += amount
        self._cached = read


def _tokens(messages: Sequence[Fields]) -> float:
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    characters = sum(len(_text(message)) for message in messages)
    return (characters + sum(len(c["name"] + c["arguments"]) for c in calls)) / CHARACTERS_PER_TOKEN


def _text(message: Fields) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _as_reply(message: Fields) -> Message:
    calls = (ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls", ()))
    is_text = isinstance(message["content"], str)
    return Message("assistant", _text(message), tuple(calls), truncated=not is_text)


def _is_same_answer(ours: Message, recorded: Fields) -> bool:
    """Returns whether both are answers, and differ at most in case and punctuation."""
    first, second = (re.findall(r"\w+", t.casefold()) for t in (ours.content, _text(recorded)))
    return first == second and not ours.tool_calls and "tool_calls" not in recorded


def _arguments(call: Fields) -> Any:
    text = call["function"]["arguments"]
    return parse_json(text, text)


def _key(call: Fields) -> CallKey:
    return call["function"]["name"], json.dumps(_arguments(call), sort_keys=True)


def _calls(conversation: LoggedConversation) -> list[Fields]:
    return [call for message in conversation.messages for call in message.get("tool_calls", ())]


def _turns_of(conversation: LoggedConversation) -> list[_RecordedTurn]:
    turns, calls = list[_RecordedTurn](), list[tuple[Fields, Fields | None]]()
    for message in conversation.messages:
        if message["role"] == "tool":
            id = message["tool_call_id"]
            at = next(
                i for i, (call, result) in enumerate(calls) if call["id"] == id and not result
            )
            calls[at] = (calls[at][0], message)
        elif message["role"] == "assistant":
            calls = [(call, None) for call in message.get("tool_calls", ())]
            turns.append(_RecordedTurn(message, calls))
        else:
            turns.append(_RecordedTurn(message, []))
    return turns


def _tools_of(conversations: Sequence[LoggedConversation]) -> dict[str, dict[str, Any]]:
    """Returns how often each tool was called and whether it looks read-only, the busiest first."""
    called = collections.Counter(
        c["function"]["name"] for one in conversations for c in _calls(one)
    )
    offered = (tool["function"] for c in conversations for tool in c.tools if "function" in tool)
    described = {function["name"]: function["description"] for function in offered}
    return {
        name: {"calls": called[name], "looks_read_only": looks_read_only(name, described[name])}
        for name in sorted(described, key=lambda name: (-called[name], name))
    }


def _with_tools_inferred(conversations: Sequence[LoggedConversation]) -> list[LoggedConversation]:
    """Gives the conversations that list no tools every tool that any of them calls."""
    arguments = collections.defaultdict[str, list[Mapping[str, Any]]](list)
    for call in (call for c in conversations if not c.tools for call in _calls(c)):
        given = _arguments(call)
        arguments[call["function"]["name"]] += [given] if isinstance(given, dict) else []
    tools = [
        {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
        for name in sorted(arguments)
        if (schema := _schema_of(arguments[name]))
    ]
    return [c if c.tools else replace(c, tools=tools) for c in conversations]


def _schema_of(calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns a JSON Schema that all these arguments fit."""
    properties = {}
    for name in sorted({name for call in calls for name in call}):
        kind, *others = {_JSON_TYPES.get(type(call[name])) for call in calls if name in call}
        properties[name] = {"type": kind} if kind and not others else {}
    required = [name for name in properties if all(name in call for call in calls)]
    return {"type": "object", "properties": properties, "required": required}
