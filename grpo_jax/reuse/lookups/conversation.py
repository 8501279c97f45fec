"""Chooses the reads for one turn of a conversation, and guards against loops.

The policy says which reads are likely to be useful. The guards here hold whatever it says: memory
makes a limited number of reads between two turns of the model, and repeats no call but for one
retry after an error.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from grpo_jax.memory.records import digest
from grpo_jax.records import parse_json
from grpo_jax.reuse.lookups.calibration import MIN_SCORE, Scored
from grpo_jax.reuse.lookups.candidates import State
from grpo_jax.reuse.lookups.policy import NEVER, LookupPolicy, score
from grpo_jax.reuse.lookups.sketch import Sketch, arguments_of, sketch_of
from grpo_jax.reuse.recall import fits
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.types import Message, ToolCall

MAX_READS_IN_A_ROW = 10  # Then the model writes a turn.
_MAX_RETRIES = 2  # How often the same request gets the same look-up again.
_MAX_HISTORY = 512
_MAX_CARRIED = 1024  # Digests of each kind, since a caller may use one conversation id for ever.
_SETS = ("served", "made", "repeated", "planned", "withheld")
_PLAIN = ("scope", "in_a_row", "retries", "is_audited", "has_ignored", "is_sketched")

Code = Literal["look_up", "audit", "too_little_learned", "no_useful_read", "waste_budget"]


@dataclass(frozen=True)
class Lookup:
    """Holds the reads that memory would make at one turn, or why it makes none.

    Attributes:
      code: the reason, as `x-reuse-reason` gives it.
      reason: the same in words, with no values.
      calls: the reads, without ids. If there are none, the model writes the turn.
      chance: the lowest predicted chance that one of them is useful.
      deferred: the reads that follow in the next turns, if parallel calls are forbidden.
    """

    code: Code
    reason: str
    calls: tuple[ToolCall, ...] = ()
    chance: float | None = None
    deferred: tuple[ToolCall, ...] = ()


_NONE_USEFUL = Lookup("no_useful_read", "no read is likely to be useful now")
_MODELS_TURN = Lookup("no_useful_read", "enough reads were made in a row")
_SINGLE_REQUEST = Lookup("no_useful_read", "the first turn of a single request is the adapter's")


@dataclass(eq=False)
class OpenConversation:
    """Holds what a conversation's requests may no longer show, as after a trim of its history.

    Attributes:
      scope: the partition that it shares with other users, as at its first request.
      history: its messages, joined up across trims. A forget empties it.
      served, made: digests of the calls that memory and the model have made.
      repeated: digests of those that have been made twice.
      planned: digests of the calls that memory's last turn deferred.
      in_a_row: memory's reads since the model's last turn.
      last: a digest of the request that memory last served, and of the calls that it got.
      retries: how often that request has been served again.
      withheld: digests of the calls that an audit has withheld.
      has_ignored: whether the model has made none of those, or None until it has had a turn.
      is_sketched: whether look-ups learn from it, or None until the model has had a turn.
      entries: the ids of the entries that it is stored as.
    """

    scope: str
    history: tuple[Message, ...] = ()
    served: frozenset[str] = frozenset()
    made: frozenset[str] = frozenset()
    repeated: frozenset[str] = frozenset()
    planned: frozenset[str] = frozenset()
    in_a_row: int = 0
    last: tuple[str, frozenset[str]] = ("", frozenset())
    retries: int = 0
    is_audited: bool | None = None
    withheld: frozenset[str] = frozenset()
    has_ignored: bool | None = None
    is_sketched: bool | None = None
    entries: frozenset[str] = frozenset()

    def to_json(self) -> dict[str, Any]:
        """Returns the guards and the audit, for another process. It leaves out all text."""
        sets = {name: sorted(getattr(self, name))[:_MAX_CARRIED] for name in _SETS}
        plain = {name: getattr(self, name) for name in _PLAIN}
        return sets | plain | {"last": [self.last[0], sorted(self.last[1])]}

    def resume(self, data: Mapping[str, Any]) -> None:
        """Takes up what `to_json` gave. The history stays as this process has seen it."""
        for name in _SETS:
            setattr(self, name, frozenset(data[name]))
        for name in _PLAIN:
            setattr(self, name, data.get(name))
        self.last = (data["last"][0], frozenset(data["last"][1]))

    def choose(
        self, request: ChatRequest, policy: LookupPolicy, has_adapter: Callable[[], bool]
    ) -> Lookup:
        """Returns the reads that reach the policy's threshold, and that no guard stops.

        If it `has_adapter`, the first turn of single requests is left to its stricter budget.
        """
        roles = [message.role for message in request.messages if message.role != "system"]
        if roles == ["user"] and not policy.has_dialogue and has_adapter():
            return _SINGLE_REQUEST
        sketch, texts = sketch_of(self.marked(request.messages), request.tools)
        is_retry = self.last[0] == _request_key(request)
        again = self.last[1] if is_retry and self.retries < _MAX_RETRIES else frozenset()
        in_a_row, has_failed = _since_the_model(sketch)
        room = MAX_READS_IN_A_ROW - max(in_a_row, self.in_a_row - len(again))
        if room <= 0 or (is_retry and not again):
            return _MODELS_TURN

        def is_allowed(call: ToolCall, is_second_try: bool) -> bool:
            if is_second_try:
                return _key(call) not in self.repeated - again
            return not has_failed and _key(call) not in (self.served - again) | self.made

        reads = _reads(request, sketch, texts, policy, is_allowed)
        planned = [(call, p) for call, p, is_new in reads if is_new or _key(call) in self.planned]
        if not planned:
            return _NONE_USEFUL
        calls, chances = zip(*planned[:room], strict=True)
        now = 1 if request.context.get("parallel_tool_calls") == "false" else len(calls)
        names = ", ".join(dict.fromkeys(call.name for call in calls[:now]))
        return Lookup("look_up", f"a look-up with {names}", calls[:now], min(chances), calls[now:])

    def note_served(self, request: ChatRequest, lookup: Lookup) -> None:
        """Notes the reads that memory has answered a request with."""
        keys = frozenset(map(_key, lookup.calls))
        is_retry = self.last[0] == _request_key(request)
        self.retries = self.retries + 1 if is_retry else 0
        new = keys - self.last[1] if is_retry else keys
        self.in_a_row += len(new)
        self.repeated |= new & (self.served | self.made)
        self.planned = frozenset(map(_key, lookup.deferred))
        self.last, self.served = (_request_key(request), keys), self.served | keys

    def note_withheld(self, lookup: Lookup) -> None:
        """Notes the reads that memory would have made but for an audit."""
        self.withheld |= set(map(_key, lookup.calls))

    def note_reply(self, request: ChatRequest, reply: Message) -> None:
        """Notes a turn that the model wrote."""
        keys = frozenset(map(_key, reply.tool_calls))
        self.repeated |= keys & (self.served | self.made)
        self.made |= keys
        self.in_a_row, self.planned = 0, frozenset()
        self.has_ignored = self.withheld.isdisjoint(self.made) if self.withheld else None
        self.history = _joined(self.history, (*request.messages, reply))

    def marked(self, messages: Sequence[Message]) -> list[Message]:
        """Marks memory's turns, even where a framework has replaced the ids that they had."""
        ours = self.served - self.made
        return [
            replace(message, action="adapt")
            if ours and message.tool_calls and ours.issuperset(map(_key, message.tool_calls))
            else message
            for message in messages
        ]


def _reads(
    request: ChatRequest,
    sketch: Sketch,
    texts: Sequence[str],
    policy: LookupPolicy,
    is_allowed: Callable[[ToolCall, bool], bool],
) -> list[tuple[ToolCall, float, bool]]:
    """Returns each valid call that is allowed, its chance, and whether the policy selects it."""
    state = State(sketch, policy.sources)
    state.advance(len(sketch.steps))
    tools, calls = {tool.name: tool for tool in request.tools if tool.replayable}, {}
    candidates = state.candidates()
    chances = policy.predict(candidates)
    rows = [Scored(state.at, *pair) for pair in zip(candidates, score(chances), strict=True)]
    for row, chance in zip(rows, 1 - chances[:, NEVER], strict=True):
        read = row.candidate.read
        if row.score < MIN_SCORE and row.candidate.is_open:
            continue
        tool, arguments = tools.get(read.signature.tool), arguments_of(read, texts)
        if tool and arguments and fits(arguments, tool.parameters):
            call = ToolCall("", tool.name, json.dumps(arguments, ensure_ascii=False))
            if is_allowed(call, read.signature.is_retry):
                calls[read] = (call, float(chance))
    by_memory = {read for step in sketch.steps if step.speaker == "memory" for read in step.reads}
    rows = [row for row in rows if row.candidate.is_open and row.candidate.read in calls]
    selected = {row.candidate.read for row in policy.thresholds.select(rows, by_memory)}
    return [(*calls[read], read in selected) for read in calls]


def _key(call: ToolCall) -> str:
    """Returns a digest that equal calls share, however their arguments are laid out."""
    return digest([call.name, parse_json(call.arguments, call.arguments)])


def _request_key(request: ChatRequest) -> str:
    last = request.messages[-1]
    return digest([len(request.messages), last.content, last.tool_call_id])


def _since_the_model(sketch: Sketch) -> tuple[int, bool]:
    """Returns memory's reads since the model's last turn, and whether its latest turn failed."""
    last = max((i for i, step in enumerate(sketch.steps) if step.speaker == "model"), default=0)
    reads, has_failed = 0, False
    for step in sketch.steps[last + 1 :]:
        reads += len(step.reads)
        has_failed = reads > 0 and not step.reads and (has_failed or step.speaker == "error")
    return reads, has_failed


def _joined(history: tuple[Message, ...], messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Returns a conversation's messages, with those that a trim or a summary has removed.

    The latest message that both hold is where they join. If `messages` agree with the history up to
    there, they are whole, or a retry, and replace it.
    """

    def said(message: Message) -> tuple[object, ...]:
        return message.role, message.content, *(call.id for call in message.tool_calls)

    old, new = ([said(m) for m in some if m.role != "system"] for some in (history, messages))
    shared = min(len(old), len(new)) - 1  # A retry ends in another reply.
    if not old or (shared > 0 and old[:shared] == new[:shared]):
        return messages
    places = {said(m): i for i, m in enumerate(history) if m.role == "assistant"}
    for at in reversed(range(len(messages) - 1)):
        if (place := places.get(said(messages[at]))) is not None:
            return (*history[: place + 1], *messages[at + 1 :])[-_MAX_HISTORY:]
    return (*history, *(m for m in messages if m.role != "system"))[-_MAX_HISTORY:]
