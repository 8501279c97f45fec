"""Proposes look-ups, audits them, and keeps each partition's policy trained and stored.

    lookup = lookups.propose(request, conversation)
    if lookup.calls:
        lookups.note_served(request, conversation, lookup)
    else:
        lookups.observe(request, ask_the_model(), conversation)

A request only reads a policy. Sketches are written, and policies trained, in a background thread.
"""

import concurrent.futures
import contextlib
import json
import logging
import math
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from grpo_jax import seeds
from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse import AUDIT_RATE, WASTE_BUDGET
from grpo_jax.reuse.episodes import partition_key
from grpo_jax.reuse.handover import Recent
from grpo_jax.reuse.lookups import values
from grpo_jax.reuse.lookups.calibration import MIN_SCORE, Scored
from grpo_jax.reuse.lookups.candidates import State
from grpo_jax.reuse.lookups.policy import NEVER, LookupPolicy, fit_lookups, score
from grpo_jax.reuse.lookups.sketch import Sketch, arguments_of, sketch_of
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.recall import fits
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.types import InputError, Message, ToolCall

_VERSION = 1  # Of sketches and features. A new version learns anew.
# The context's keys that tell a tenant's users, or a conversation's turns, apart.
_PERSONAL = frozenset(["user", "safety_identifier", "speaker", "reuse.asker", "tool_choice"])

MAX_READS_IN_A_ROW = 10  # Then the model writes a turn.
_MAX_RETRIES = 2  # How often the same request gets the same look-up again.

# Until this many conversations have tested the policy, a larger share is audited.
_ENOUGH_EVIDENCE, _EARLY_AUDIT_RATE = 45, 0.4
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

_MIN_CONVERSATIONS = 12
_GROWTH = 0.4  # Training is due again when the conversations or their turns grow by this share.
_MIN_NEW_TURNS = 20
_KEPT = 150  # A partition's latest conversations with look-ups, and as many without.
_MAX_OPEN, _MAX_PARTITIONS, _MAX_HISTORY = 1024, 512, 512

_log = logging.getLogger(__name__)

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


_TOO_LITTLE = Lookup("too_little_learned", "too few conversations with look-ups have been seen")
_OVER_BUDGET = Lookup("waste_budget", "look-ups here would waste more reads than the budget allows")
_NONE_USEFUL = Lookup("no_useful_read", "no read is likely to be useful now")
_MODELS_TURN = Lookup("no_useful_read", "enough reads were made in a row")
_SINGLE_REQUEST = Lookup("no_useful_read", "the first turn of a single request is the adapter's")
_AUDIT = Lookup("audit", "an audit; it could look something up")


@dataclass(eq=False)
class _Partition:
    """Holds a partition's policy, and what tells when to train it again.

    Attributes:
      newest, conversations, turns: the number of the last sketch at the last training, and how many
        sketches and model turns it had.
      new_turns, new_audits: the model's turns, and the audits, since then.
      draws: how many conversations have been considered for an audit.
    """

    policy: LookupPolicy | None = None
    newest: int = 0
    conversations: int = 0
    turns: int = 0
    new_turns: int = 0
    new_audits: int = 0
    draws: int = 0


@dataclass(eq=False)
class _Conversation:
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
    entries: frozenset[str] = frozenset()


class Lookups:
    """Learns which reads a model makes, and proposes them ahead of it. Threads may share it.

    Args:
      store: keeps the sketches and the trained policies.
      waste_budget: the share of served reads that may be wasted.
      audit_rate: the share of conversations in which nothing is served, so that labels keep coming.
        It is higher while evidence is thin, unless it is 0.
      seed: fixes the training and the audits.
      background: learns in a thread. Without it `observe` waits, and a stream is reproducible.
    """

    def __init__(
        self,
        store: Store,
        *,
        waste_budget: float = WASTE_BUDGET,
        audit_rate: float = AUDIT_RATE,
        seed: int = 0,
        background: bool = True,
    ) -> None:
        if isinstance(waste_budget, str) or not 0 <= waste_budget <= 1:
            raise InputError(f"The waste budget is a share from 0 to 1, not {waste_budget!r}.")
        self._store, self._waste_budget, self._audit_rate = store, waste_budget, audit_rate
        self._seed, self._name = seed, f"look-ups {_VERSION}, budget {float(waste_budget)}"
        self._worker = concurrent.futures.ThreadPoolExecutor(1) if background else None
        self._lock = threading.RLock()
        self._partitions = Recent[_Partition](_MAX_PARTITIONS)
        self._conversations = Recent[_Conversation](_MAX_OPEN)
        # Work for the background thread. A later job replaces a waiting one with the same key.
        self._jobs: dict[tuple[str, str], Callable[[], None]] = {}
        self._erasures, self._is_closed, self.trainings = store.erasures, False, 0

    def propose(self, request: ChatRequest, conversation: str) -> Lookup:
        """Returns the reads to make at this turn of a conversation, which is given by its id."""
        self.drop_forgotten()
        state = self._conversation(request, conversation)
        partition = self._partition(state.scope)
        if (policy := partition.policy) is None:
            return _TOO_LITTLE
        if math.isinf(policy.thresholds.usual):
            return _OVER_BUDGET
        lookup = self._choose(request, state, policy)
        if lookup.calls and state.is_audited is None:
            state.is_audited = self._draw_audit(partition, policy)
        return _AUDIT if lookup.calls and state.is_audited else lookup

    def note_served(self, request: ChatRequest, conversation: str, lookup: Lookup) -> None:
        """Notes that a proposal was served, so that its reads are never made again."""
        state, keys = self._conversation(request, conversation), frozenset(map(_key, lookup.calls))
        with self._lock:
            is_retry = state.last[0] == _request_key(request)
            state.retries = state.retries + 1 if is_retry else 0
            new = keys - state.last[1] if is_retry else keys
            state.in_a_row += len(new)
            state.repeated |= new & (state.served | state.made)
            state.planned = frozenset(map(_key, lookup.deferred))
            state.last, state.served = (_request_key(request), keys), state.served | keys

    def observe(
        self,
        request: ChatRequest,
        reply: Message,
        conversation: str,
        *,
        partition: str = "",
        entries: Collection[str] = (),
    ) -> None:
        """Learns from a turn that the model wrote. A turn of memory's is no label, and is ignored.

        Forgetting the `partition`, or one of the `entries`, deletes the conversation's sketch.
        """
        if reply.action != "regenerate":
            return
        self.drop_forgotten()
        state, erasures = self._conversation(request, conversation), self._erasures
        shared = self._partition(state.scope)
        with self._lock:
            keys = frozenset(map(_key, reply.tool_calls))
            state.repeated |= keys & (state.served | state.made)
            state.made |= keys
            state.in_a_row, state.planned = 0, frozenset()
            state.entries |= set(entries)
            state.history = history = _joined(state.history, (*request.messages, reply))
            shared.new_turns += 1

        def write() -> None:
            sketch, _ = sketch_of(_marked(history, state), request.tools)
            if self._store.erasures == erasures:
                row = (state.scope, conversation, partition, sketch.is_served, sketch.to_json())
                self._store.sketches.put(*row, keep=_KEPT)
                self._store.sketches.link(conversation, state.entries)
                self._schedule_training(state.scope, shared)

        self._submit(("write", conversation), write)

    def link(self, conversation: str, entry: str) -> None:
        """Notes an entry that a conversation is stored as. Forgetting it deletes the sketch."""
        with self._lock:
            if state := self._conversations.get(conversation):
                state.entries |= {entry}
        self._store.sketches.link(conversation, [entry])

    def drop_forgotten(self) -> None:
        """Drops the policies and all text in RAM, after any process has deleted entries.

        A policy is trained again, on the sketches that are left, when it is next needed.
        """
        if (erasures := self._store.erasures) == self._erasures:
            return
        with self._lock:
            self._erasures = erasures
            self._partitions.clear()
            for state in list(self._conversations.values()):
                state.history = ()
        self._submit(("clear", ""), values.clear_caches)  # After the jobs that fill them.

    def wait(self) -> None:
        """Returns once every sketch is written, and every training that is due has ended."""
        while self._worker and not self._is_closed:
            self._worker.submit(int).result()  # It runs after all that is queued.
            if not self._worker.submit(lambda: len(self._jobs)).result():
                return

    def close(self, wait: bool = True) -> None:
        """Writes the waiting sketches. With `wait`, a training under way ends first."""
        with self._lock:
            self._is_closed, jobs, self._jobs = True, self._jobs, {}
        for (kind, _), job in jobs.items():
            if kind == "write":
                job()
        if self._worker:
            self._worker.shutdown(wait, cancel_futures=True)

    def _conversation(self, request: ChatRequest, id: str) -> _Conversation:
        state = self._conversations.get(id) or _Conversation(_scope(request))
        with self._lock:
            return self._conversations.keep(id, state, replace=False)

    def _partition(self, scope: str) -> _Partition:
        """Returns a partition's state. At first use, that is loaded from the store."""
        with self._lock:
            if partition := self._partitions.get(scope):
                return self._partitions.keep(scope, partition)
            partition = _Partition(draws=self._store.sketches.newest(scope))
            if saved := self._store.learned.load(scope, self._name):
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    policy = LookupPolicy.from_json(saved["policy"])
                    partition = _Partition(policy, *saved["trained_on"], draws=partition.draws)
            self._partitions.keep(scope, partition)
        self._schedule_training(scope, partition)
        return partition

    def _choose(self, request: ChatRequest, state: _Conversation, policy: LookupPolicy) -> Lookup:
        """Returns the reads that reach the policy's threshold, and that no guard stops."""
        sketch, texts = sketch_of(_marked(request.messages, state), request.tools)
        speakers = [step.speaker for step in sketch.steps if step.speaker != "system"]
        if speakers == ["user"] and not policy.has_dialogue:
            return _SINGLE_REQUEST
        is_retry = state.last[0] == _request_key(request)
        again = state.last[1] if is_retry and state.retries < _MAX_RETRIES else frozenset()
        in_a_row, has_failed = _since_the_model(sketch)
        room = MAX_READS_IN_A_ROW - max(in_a_row, state.in_a_row - len(again))
        if room <= 0 or (is_retry and not again):
            return _MODELS_TURN

        def is_allowed(call: ToolCall, is_second_try: bool) -> bool:
            if is_second_try:
                return _key(call) not in state.repeated - again
            return not has_failed and _key(call) not in (state.served - again) | state.made

        reads = _reads(request, sketch, texts, policy, is_allowed)
        if not (
            planned := [
                (call, p) for call, p, is_new in reads if is_new or _key(call) in state.planned
            ]
        ):
            return _NONE_USEFUL
        calls, chances = zip(*planned[:room], strict=True)
        now = 1 if request.context.get("parallel_tool_calls") == "false" else len(calls)
        names = ", ".join(dict.fromkeys(call.name for call in calls[:now]))
        return Lookup("look_up", f"a look-up with {names}", calls[:now], min(chances), calls[now:])

    def _draw_audit(self, partition: _Partition, policy: LookupPolicy) -> bool:
        """Returns whether to audit the next conversation.

        Multiples of the golden ratio spread the audits evenly, and follow no period of the traffic.
        """
        rate = self._audit_rate
        if rate and policy.evidence + partition.new_audits < _ENOUGH_EVIDENCE:
            rate = max(rate, _EARLY_AUDIT_RATE)
        with self._lock:
            partition.draws += 1
            start = seeds.derive("look-up audits", self._seed) / 2**63
            is_audited = (start + partition.draws * _GOLDEN_RATIO) % 1 < rate
            partition.new_audits += is_audited
        return is_audited

    def _schedule_training(self, scope: str, partition: _Partition) -> None:
        def train_if_due() -> None:
            new = self._store.sketches.count(scope, after=partition.newest)
            if not partition.conversations:
                is_due = new >= _MIN_CONVERSATIONS
            else:
                has_turns = partition.new_turns >= max(_GROWTH * partition.turns, _MIN_NEW_TURNS)
                is_due = has_turns or new > _GROWTH * partition.conversations
            if is_due and self._partitions.get(scope) is partition:
                self._train(scope, partition)

        self._submit(("train", scope), train_if_due)

    def _train(self, scope: str, partition: _Partition) -> None:
        erasures, partition.new_turns = self._store.erasures, 0
        if not (rows := self._store.sketches.read(scope)):
            return
        sketches = [Sketch.from_json(data) for _, data in rows]
        turns = sum(step.speaker == "model" for sketch in sketches for step in sketch.steps)
        trained_on = (rows[-1][0], len(rows), turns)
        partition.newest, partition.conversations, partition.turns = trained_on
        partition.policy = policy = fit_lookups(sketches, self._waste_budget, self._seed)
        partition.new_audits, self.trainings = 0, self.trainings + 1
        saved = policy and {"policy": policy.to_json(), "trained_on": trained_on}
        self._store.learned.save(scope, self._name, saved, erasures)

    def _submit(self, key: tuple[str, str], job: Callable[[], None]) -> None:
        def run() -> None:
            with self._lock:
                latest = self._jobs.pop(key, None)
            try:
                if latest:
                    latest()
            except Exception:  # What was learned before goes on serving.
                if not self._is_closed:
                    _log.exception("Look-ups could not learn from a conversation.")

        with self._lock:
            if self._is_closed:
                return
            if self._worker is None:
                job()
                return
            is_waiting, self._jobs[key] = key in self._jobs, job
            if not is_waiting:
                self._worker.submit(run)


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


def _scope(request: ChatRequest) -> str:
    """Returns the request's partition without its end user, for its present replayable tools."""
    context = {key: value for key, value in request.context.items() if key not in _PERSONAL}
    partition = partition_key(context, PromptValues(request.messages), request.tools, request.model)
    return digest([_VERSION, partition, sorted(t.name for t in request.tools if t.replayable)])


def _key(call: ToolCall) -> str:
    """Returns a digest that equal calls share, however their arguments are laid out."""
    try:
        return digest([call.name, json.loads(call.arguments)])
    except (ValueError, RecursionError):
        return digest([call.name, call.arguments])


def _request_key(request: ChatRequest) -> str:
    last = request.messages[-1]
    return digest([len(request.messages), last.content, last.tool_call_id])


def _marked(messages: Sequence[Message], state: _Conversation) -> list[Message]:
    """Marks memory's turns, even where a framework has replaced the ids by which they are known."""
    ours = state.served - state.made
    return [
        replace(message, action="adapt")
        if ours and message.tool_calls and ours.issuperset(map(_key, message.tool_calls))
        else message
        for message in messages
    ]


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
