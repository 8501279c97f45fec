"""Serves the policy to one episode of an agent that we do not control, and records its calls.

The calls form a forest. A request that repeats an earlier call and its reply is that call's child,
and its prompt is the parent's exact ids with the template's text for what is new. Any other request
(a retry, a sub-agent, a summarised history) is a root. Each path is one conversation of the
trajectory, and each sampled turn is the policy's own in just one of them.

The main conversation, which the built-in tool loop could have held, samples with the episode's seed
as that loop does. Every other call has a seed that follows from its request.
"""

import asyncio
import collections
import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from grpo_jax import seeds
from grpo_jax.serving.chat_wire import Fields, Wire
from grpo_jax.serving.http import Incoming, ProxyError, Reply
from grpo_jax.serving.local import Asked, Local
from grpo_jax.serving.responses_wire import KeptResponse, ResponsesWire, response_named, spell_out
from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    InputError,
    LanguageModel,
    Message,
    Options,
    Status,
    Tokens,
    Tool,
)

MAX_CONVERSATIONS = 8  # An episode has at most this many times a conversation's turns.

_QUIET_SECONDS = 0.1  # Requests wait for others until none has come for this long.


class Gathering:
    """Holds requests for a moment, so that episodes which left the sampler together rejoin it so.

    Agents come back over HTTP some milliseconds apart. The sampler would start on the first alone,
    and the others would wait for its whole pass, and share no row with it.
    """

    def __init__(self) -> None:
        self._away: set[object] = set()
        self._gate: asyncio.Event | None = None
        self._timer: asyncio.TimerHandle | None = None

    def expect(self, episode: object) -> None:
        """Notes that an episode's agent has been given the turn."""
        self._away.add(episode)

    def forget(self, episode: object) -> None:
        """Stops waiting for an episode."""
        self._away.discard(episode)
        if not self._away:
            self._open()

    async def arrive(self, episode: object) -> None:
        """Waits for the other episodes that are expected, while they keep coming."""
        if self._timer:
            self._timer.cancel()
        if self._gate is None:
            self._gate = asyncio.Event()
        gate = self._gate
        self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._open)
        self.forget(episode)
        await gate.wait()

    def _open(self) -> None:
        if self._gate:
            self._gate.set()
        self._gate = None


class Meaning(NamedTuple):
    """Holds what a message says, without its ids and the details of its spelling.

    Frameworks send a reply back in their own spelling: with the arguments serialised again, the
    call ids renamed, or the text cut into parts. None of that changes its meaning.
    """

    role: str
    text: str
    calls: tuple[tuple[str, str], ...]  # Each has a name, and arguments in canonical JSON.

    def repeats(self, said: "Meaning") -> bool:
        """Returns whether this is `said`, perhaps without the text that stood beside its calls."""
        return self == said or (bool(self.calls) and self == said._replace(text=""))


def meaning(message: Message) -> Meaning:
    """Returns what a message says. In the model's own text, all white space counts alike."""
    is_reply = message.role == "assistant"
    text = " ".join(message.content.split()) if is_reply else message.content.strip()
    calls = tuple((call.name, _canonical(call.arguments)) for call in message.tool_calls)
    return Meaning(message.role, text, calls)


def _canonical(arguments: str) -> str:
    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    try:
        return json.dumps(json.loads(arguments or "{}", parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments.strip()


def request_seed(seed: int, messages: Sequence[Message], tools: Sequence[Tool]) -> int:
    """Returns the seed of one turn, from its episode's seed and what the model is asked.

    The sampler's noise depends on the seed and the position alone, so two conversations must not
    share a seed. Numbering them would make it depend on which request arrived first.
    """
    asked = [list(map(meaning, messages)), [tool.name for tool in tools]]
    return seeds.derive(seed, json.dumps(asked))


@dataclass(eq=False)
class _Call:
    """Holds one request, and its outcome."""

    sent: list[Meaning]  # The messages as the agent sent them.
    messages: list[Message]  # As the model saw them: a reply that came back is the sampled one.
    tools: list[Tool]
    parent: "_Call | None"
    wave: int  # How many calls had ended when it came. Concurrent ones have the same.
    seed: int = 0  # Its own, which also names it.
    is_main: bool = False
    reply: Message | None = None
    said: Meaning | None = None  # What the reply means.
    limit: Status | None = None  # The run's limit that refused it, or cut its reply.


class Recorder(Local):
    """Answers one episode's requests with the run's options, and keeps what the model sampled.

    Attributes:
      dialogue: the task's messages, and what the user and the agent have said to each other since.
      under_way: how many requests are waiting for the model.
      turns: how many replies it has given.
      overflow: why the latest request that did not fit the context was refused.
      fatal: is set to an error of the model's own, which says nothing of the agent.
    """

    def __init__(
        self,
        model: LanguageModel,
        name: str,
        options: Options,
        max_turns: int,
        gathering: Gathering,
        replayable: Collection[str] = (),
    ) -> None:
        super().__init__(model, name, options)
        self._max_turns, self._gathering, self._replayable = max_turns, gathering, replayable
        self._calls: list[_Call] = []  # Those that have ended.
        self._repeats: dict[int, set[int]] = collections.defaultdict(set)  # By a request's seed.
        self._responses: dict[str, KeptResponse] = {}
        # The requests that could go on with the main conversation, by the call before them.
        self._rivals: dict[_Call | None, set[int]] = collections.defaultdict(set)
        self._unanswered = 0  # Requests in a row that reached the model, and got no reply.
        self.dialogue: Sequence[Message] = ()
        self.under_way = self.turns = 0
        self.overflow = ""
        self.fatal: Exception | None = None

    def conversations(self) -> tuple[Conversation, ...]:
        """Returns the conversations so far, in the order that they began."""
        paths: list[tuple[_Call, list[Message]]] = []
        continued = {call.parent for call in self._calls if call.reply}
        for call in self._in_order():
            if not call.reply and (call.parent is None or call.parent in continued):
                continue
            place = next((i for i, (last, _) in enumerate(paths) if last is call.parent), None)
            if place is not None:
                said = paths[place][1]
                said += _as_shown(call.messages, len(said))
                paths[place] = call, said
            elif call.reply:
                paths.append((call, said := _as_shown(call.messages, 0)))
            else:
                continue
            said += [call.reply] if call.reply else []
        # A call's result may have come back only in another conversation, or been refused there.
        sent = (message for call in self._in_order() for message in call.messages)
        results = {message.tool_call_id: message for message in sent if message.role == "tool"}
        for _, said in paths:
            said += [results[call.id] for call in said[-1].tool_calls if call.id in results]
        return tuple(Conversation(tuple(said), tuple(last.tools)) for last, said in paths)

    def limit_met(self, answer: str | None) -> Status | None:
        """Returns the limit that ended the episode, if the agent raised (None) or gave no answer.

        An answer that only passes on an unfinished reply is none.
        """
        if not (calls := self._in_order()):
            return None
        last = calls[-1]
        if answer is None:
            return None if last.reply else last.limit
        latest = last.reply or (last.parent and last.parent.reply)
        if answer.strip() not in ("", latest.content.strip() if latest else ""):
            return None
        is_last_turn = last.reply and self._depth(last.messages) + 1 >= self._max_turns
        has_calls = last.reply and last.reply.tool_calls
        return last.limit or ("out_of_turns" if is_last_turn and has_calls else None)

    async def answer(self, request: Incoming) -> Reply:
        """Returns the model's reply, or one of the episode's earlier responses."""
        if (id := response_named(request)) not in self._responses:
            return await super().answer(request)
        kept = self._responses.pop(id) if request.method == "DELETE" else self._responses[id]
        return kept.answer(request)

    async def _respond(self, wire: Wire, fields: Fields) -> Fields:
        if not isinstance(wire, ResponsesWire):
            return await super()._respond(wire, fields)
        fields = spell_out(fields, self._responses)
        response = await super()._respond(wire, fields)
        if fields.get("store") is not False:
            self._responses[response["id"]] = KeptResponse.of(fields, response)
        return response

    async def _complete(self, asked: Asked) -> Message:
        messages, tools = asked.conversation()
        tools = [replace(tool, replayable=tool.name in self._replayable) for tool in tools]
        call = self._follow(messages, tools)
        try:
            self._require_a_turn(call)
            call.reply = await self._sample(call, asked)
        except ContextOverflow as overflow:
            call.limit, self.overflow = "out_of_context", str(overflow)
            raise
        finally:
            is_repeat = not call.reply and self._calls and self._calls[-1].sent == call.sent
            if call.reply or (call.limit and not (is_repeat and not self._calls[-1].reply)):
                self._calls.append(call)
        call.said = meaning(call.reply)
        self.turns, self._unanswered = self.turns + 1, 0
        return call.reply

    def _require_a_turn(self, call: _Call) -> None:
        most = MAX_CONVERSATIONS * self._max_turns
        if self._unanswered >= most:  # Or an agent that retries for ever would never seem idle.
            raise ProxyError(400, "too_many_failures", f"The last {most} requests all failed.")
        if self._depth(call.messages) >= self._max_turns or self.turns + self.under_way >= most:
            call.limit = "out_of_turns"
            raise ProxyError(
                400,
                "max_turns_exceeded",
                f"With agent.max_turns={self._max_turns}, a conversation has that many of the "
                f"model's turns, and an episode has {most}.",
            )

    async def _sample(self, call: _Call, asked: Asked) -> Message:
        """Returns the reply. A request that is repeated gets the next seed of its own sequence."""
        seed = request_seed(self.options.seed, call.messages, call.tools)
        repeat = next(n for n in itertools.count() if n not in self._repeats[seed])
        call.seed = seeds.derive(seed, repeat) if repeat else seed
        limit = min(asked.limit or self.options.max_tokens, self.options.max_tokens)
        if may_be_main := not repeat and self._fits_the_tool_loop(call):
            self._rivals[call.parent].add(seed)
        self._repeats[seed].add(repeat)
        self.under_way += 1
        try:
            if may_be_main and call.parent is None:  # Of several that begin together, none is.
                await asyncio.sleep(_QUIET_SECONDS)
            await self._gathering.arrive(self)
            call.is_main = may_be_main and len(self._rivals[call.parent]) == 1
            sampling_seed = self.options.seed if call.is_main else call.seed
            options = replace(self.options, seed=sampling_seed, max_tokens=limit)
            reply = self._cut(await self._ask_model(call, options), asked)
        except BaseException:  # A client that timed out and asks again gets what it would have.
            self._repeats[seed].remove(repeat)
            self._unanswered += 1
            raise
        finally:
            self.under_way -= 1
        self._gathering.expect(self)
        met_its_own = limit < self.options.max_tokens and reply.usage.completion_tokens >= limit
        call.limit = "truncated" if reply.truncated and not met_its_own else None
        if reply.original:  # A provider's ids are part of the turn that it must be sent back.
            return reply
        stem = f"call_{call.seed:016x}"
        calls = (replace(c, id=f"{stem}_{i}") for i, c in enumerate(reply.tool_calls))
        return replace(reply, tool_calls=tuple(calls))

    def _fits_the_tool_loop(self, call: _Call) -> bool:
        """Returns whether a call asks just the task, or adds results or the user's words to it."""
        spoken = [meaning(message) for message in self.dialogue if message.role != "system"]
        if call.parent is None:
            return [said for said in call.sent if said.role != "system"] == spoken
        new = call.sent[len(call.parent.sent) + 1 :]
        return call.parent.is_main and all(said.role == "tool" or said in spoken for said in new)

    async def _ask_model(self, call: _Call, options: Options) -> Message:
        try:
            return await self.model.complete(tuple(call.messages), tuple(call.tools), options)
        except ContextOverflow:
            raise
        except Exception as error:
            if isinstance(error, InputError) and hasattr(self.model, "chat"):
                raise  # The chat template refuses what the agent sent.
            self.fatal = self.fatal or error
            raise ProxyError(
                400, "model_failed", "The model failed, so the episode ends."
            ) from None

    def _follow(self, messages: list[Message], tools: list[Tool]) -> _Call:
        """Returns a request as a call, with the sampled turns in place of their copies."""
        sent = list(map(meaning, messages))
        parents = [
            call
            for call in self._calls
            if call.tools == tools
            and (count := len(call.sent)) < len(sent)
            and call.said
            and sent[count].repeats(call.said)
            and all(a.repeats(b) or b.repeats(a) for a, b in zip(sent, call.sent, strict=False))
        ]
        longest = max((len(call.sent) for call in parents), default=0)
        nearest = [call for call in parents if len(call.sent) == longest]
        parent = self._likeliest(nearest, messages[longest]) if nearest else None
        shown = [*parent.messages, parent.reply] if parent and parent.reply else []
        ids: dict[str, str] = {}  # From the agent's call ids to ours.
        for index, message in enumerate(messages):
            if index == len(shown):
                shown.append(self._restored(message, sent[index], shown, tools, ids))
            if message.role == "assistant":
                pairs = zip(message.tool_calls, shown[index].tool_calls, strict=True)
                ids = {theirs.id: ours.id for theirs, ours in pairs}
        return _Call(sent, shown, tools, parent, len(self._calls))

    def _restored(
        self,
        message: Message,
        sent: Meaning,
        before: Sequence[Message],
        tools: Sequence[Tool],
        ids: dict[str, str],
    ) -> Message:
        """Returns a new message of a request as the model is to see it.

        A reply that was sampled after other messages, as in a trimmed history, keeps its ids.
        """
        if message.role == "tool":
            turn = next((m for m in reversed(before) if m.role == "assistant"), None)
            calls = turn.tool_calls if turn else ()
            place = len(list(itertools.takewhile(lambda m: m.role == "tool", reversed(before))))
            spare = calls[place].id if place < len(calls) else message.tool_call_id
            known = ids.get(message.tool_call_id) if len(ids) == len(calls) else None
            return replace(message, tool_call_id=known or spare)
        if message.role != "assistant":
            return message
        sources = [call for call in self._calls if call.said and sent.repeats(call.said)]
        if not (sources and (reply := self._likeliest(sources, message).reply)):
            return replace(message, given=True)
        if reply.tokens and before and (chat := getattr(self.model, "chat", None)):
            prompt = chat.prompt(before, tools, self.options.thinking)
            return replace(reply, tokens=Tokens(prompt, reply.tokens.ids, reply.tokens.logprobs))
        return replace(reply, tokens=None)

    def _likeliest(self, calls: Sequence[_Call], copy: Message) -> _Call:
        """Returns the call that a copy came from, of several whose replies mean the same."""

        def rank(call: _Call) -> tuple[bool, bool, int, int]:
            assert call.reply
            has_ids = [c.id for c in call.reply.tool_calls] == [c.id for c in copy.tool_calls]
            return has_ids, call.reply.content == copy.content, call.wave, call.seed

        return max(calls, key=rank)

    def _depth(self, messages: Sequence[Message]) -> int:
        return sum(message.role == "assistant" and not message.given for message in messages)

    def _in_order(self) -> list[_Call]:
        return sorted(self._calls, key=lambda call: (call.wave, call.seed))


def _as_shown(messages: Sequence[Message], start: int) -> list[Message]:
    """Returns the messages from `start` on. Turns among them, and their results, are history."""
    shown, is_history = [], False
    for message in messages[start:]:
        if message.role == "assistant":
            message, is_history = replace(message, given=True, tokens=None), True
        elif message.role == "tool" and is_history:
            message = replace(message, given=True)
        shown.append(message)
    return shown
