"""Proposes look-ups, audits them, and keeps each partition's policy trained and stored.

    lookup = lookups.propose(request, conversation)
    if lookup.calls:
        lookups.note_served(request, conversation, lookup)
    else:
        lookups.observe(request, ask_the_model(), conversation)

A request only reads a policy. Sketches are written, and policies trained, in a background thread.
Of the processes that share a store, the one that gets a partition's lock trains it, and the others
load the result.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_jax import seeds
from grpo_jax.memory.recent import Recent
from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse import AUDIT_RATE, WASTE_BUDGET, priority
from grpo_jax.reuse.episodes import partition_key
from grpo_jax.reuse.lookups import values
from grpo_jax.reuse.lookups.conversation import Lookup, OpenConversation
from grpo_jax.reuse.lookups.policy import LookupPolicy, fit_lookups
from grpo_jax.reuse.lookups.sketch import Sketch, sketch_of
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.types import Message, StoreUnavailable

_VERSION = 1  # Of sketches and features. A new version learns anew.
# The context's keys that tell a tenant's users, or a conversation's turns, apart.
_PERSONAL = frozenset(["user", "safety_identifier", "speaker", "tool_choice"])

# Until this many conversations have tested the policy, a larger share is audited.
_ENOUGH_EVIDENCE, _EARLY_AUDIT_RATE = 45, 0.4
# So is it after an audit whose reads were all wasted. This many in a row bring a training forward.
_FAILED_AUDITS, _MAX_WATCHED = 4, 16
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

_MIN_CONVERSATIONS = 12
_GROWTH = 0.4  # Training is due again when the conversations or their turns grow by this share.
_MIN_NEW_TURNS = 20
_KEPT = 150  # A partition's latest conversations with look-ups, and as many without.
# After this many policies from at least that many conversations, growth leads to one training in
# this time at most, and after fewer in their share of it. Heavy traffic would otherwise keep a core
# training without pause.
_SETTLED_AFTER, _REST_SECONDS = 5, 60
_MAX_OPEN, _MAX_PARTITIONS = 1024, 512
_MAX_WAITING = 256  # Each job holds a conversation, so more than these do not wait for requests.

_log = logging.getLogger(__name__)

_TOO_LITTLE = Lookup("too_little_learned", "too few conversations with look-ups have been seen")
_OVER_BUDGET = Lookup("waste_budget", "look-ups here would waste more reads than the budget allows")
_AUDIT = Lookup("audit", "an audit; it could look something up")


@dataclass(eq=False)
class _Partition:
    """Holds a partition's policy, and what tells when to train it again.

    Attributes:
      newest, conversations, turns: the number of the last sketch at the last training, and how many
        sketches and model turns it had.
      new_conversations, new_turns, new_audits: how many there have been since then. Only the
        model's turns count.
      number, trainings: the saved policy's number, and the store's count, when last read.
      draws: how many conversations have been considered for an audit.
      audits: the latest of those that were audited.
      full_policies, updated: how many policies from a full set of conversations this process has
        had, and when it got the latest, by `time.monotonic`.
    """

    policy: LookupPolicy | None = None
    newest: int = 0
    conversations: int = 0
    turns: int = 0
    new_conversations: int = 0
    new_turns: int = 0
    new_audits: int = 0
    number: int = 0
    trainings: int = -1
    draws: int = 0
    audits: list[OpenConversation] = field(default_factory=list)
    full_policies: int = 0
    updated: float = 0.0

    def note_policy(self) -> None:
        """Starts the counts afresh for a policy that has just been trained or loaded."""
        self.new_conversations, self.new_audits, self.audits = 0, 0, self.audits[-1:]
        self.full_policies += self.conversations >= _KEPT
        self.updated = time.monotonic()

    @property
    def failed_audits(self) -> int:
        """Returns in how many audits in a row the model has made none of the withheld reads."""
        tested = [audit for audit in reversed(self.audits) if audit.has_ignored is not None]
        return next((i for i, audit in enumerate(tested) if not audit.has_ignored), len(tested))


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
        self._store, self._waste_budget, self._audit_rate = store, waste_budget, audit_rate
        self._seed, self._name = seed, f"look-ups {_VERSION}, budget {float(waste_budget)}"
        self._worker = priority.background_thread() if background else None
        self._lock = threading.RLock()
        self._partitions = Recent[_Partition](_MAX_PARTITIONS)
        self._conversations = Recent[OpenConversation](_MAX_OPEN)
        # Work for the background thread. A later job replaces a waiting one with the same key.
        self._jobs: dict[tuple[str, str], Callable[[], None]] = {}
        self._erasures, self._is_closed, self.trainings = store.erasures, False, 0

    def propose(
        self,
        request: ChatRequest,
        conversation: str,
        has_adapter: Callable[[], bool] = lambda: True,
    ) -> Lookup:
        """Returns the reads to make at this turn of a conversation, which is given by its id."""
        self.drop_forgotten()
        state = self._conversation(request, conversation)
        partition = self._partition(state.scope)
        if partition.trainings != self._store.state.trainings:
            self._submit(("load", state.scope), lambda: self._load(state.scope, partition))
        if (policy := partition.policy) is None:
            return _TOO_LITTLE
        if math.isinf(policy.thresholds.usual):
            return _OVER_BUDGET
        lookup = state.choose(request, policy, has_adapter)
        if lookup.calls and state.is_audited is None:
            state.is_audited = self._draw_audit(partition, policy)
            if state.is_audited:
                partition.audits = [*partition.audits[-_MAX_WATCHED:], state]
        if not (lookup.calls and state.is_audited):
            return lookup
        state.note_withheld(lookup)
        return _AUDIT

    def note_served(self, request: ChatRequest, conversation: str, lookup: Lookup) -> None:
        """Notes that a proposal was served, so that its reads are never made again."""
        with self._lock:
            self._conversation(request, conversation).note_served(request, lookup)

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
            state.note_reply(request, reply)
            state.entries |= set(entries)
            history, shared.new_turns = state.history, shared.new_turns + 1
            if state.is_sketched is None:
                shared.new_conversations += 1
                # While a sound policy rests, further sketches would only push out others unread.
                has_enough = shared.new_conversations > 2 * _KEPT and self._rests(shared)
                state.is_sketched = not has_enough or shared.failed_audits > 0
        if not (state.is_sketched or state.is_audited):
            return
        replied = time.time()

        def write() -> None:
            sketch, _ = sketch_of(state.marked(history), request.tools)
            if self._store.erasures == erasures:
                row = (state.scope, conversation, partition, sketch.is_served, sketch.to_json())
                self._store.sketches.put(
                    *row,
                    keep=_KEPT,
                    entries=(linked := set(state.entries)),
                    replied=replied,
                    turns=_model_turns(sketch),
                    is_audited=bool(state.is_audited),
                )
                self._store.sketches.link(conversation, state.entries - linked)
                self._schedule_training(state.scope, shared)

        self._submit(("write", conversation), write)

    def link(self, conversation: str, entry: str) -> None:
        """Notes an entry that a conversation is stored as. Forgetting it deletes the sketch."""
        with self._lock:
            if state := self._conversations.get(conversation):
                state.entries |= {entry}
        self._store.sketches.link(conversation, [entry])

    def state_of(self, conversation: str) -> dict[str, Any] | None:
        """Returns what another process needs to go on with a conversation. It holds no text."""
        with self._lock:
            state = self._conversations.get(conversation)
            return state.to_json() if state else None

    def resume(self, conversation: str, data: Mapping[str, Any]) -> None:
        """Takes up a conversation from `state_of`, since another process may have had its turns."""
        with self._lock:
            state = OpenConversation(data["scope"])
            self._conversations.keep(conversation, state, replace=False).resume(data)

    def drop_forgotten(self) -> None:
        """Drops the policies and all text in RAM, after any process has deleted entries.

        A policy is trained again, on the sketches that are left, when it is next needed.
        """
        if (erasures := self._store.erasures) == self._erasures:
            return
        with self._lock:
            self._erasures = erasures
            self._partitions.clear()  # With their audits, which may hold text.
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
                with contextlib.suppress(StoreUnavailable):
                    job()
        if self._worker:
            self._worker.shutdown(wait, cancel_futures=True)

    def _conversation(self, request: ChatRequest, id: str) -> OpenConversation:
        state = self._conversations.get(id) or OpenConversation(_scope(request))
        with self._lock:
            return self._conversations.keep(id, state, replace=False)

    def _partition(self, scope: str) -> _Partition:
        """Returns a partition's state. At first use, that is loaded from the store."""
        with self._lock:
            if partition := self._partitions.get(scope):
                return self._partitions.keep(scope, partition)
            partition = _Partition(draws=self._store.sketches.newest(scope))
            self._load(scope, partition)
            self._partitions.keep(scope, partition)
        self._schedule_training(scope, partition)
        return partition

    def _load(self, scope: str, partition: _Partition) -> None:
        """Takes up the policy that the store holds, if any process has saved a new one."""
        trainings, learned = self._store.state.trainings, self._store.learned
        if (number := learned.number(scope, self._name)) != partition.number:
            if saved := learned.load(scope, self._name):
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    policy = saved["policy"]
                    partition.policy = None if policy is None else LookupPolicy.from_json(policy)
                    partition.newest, partition.conversations, partition.turns = saved["trained_on"]
                    partition.new_turns = 0
                    partition.note_policy()
            partition.number = number
        partition.trainings = trainings

    def _draw_audit(self, partition: _Partition, policy: LookupPolicy) -> bool:
        """Returns whether to audit the next conversation.

        Multiples of the golden ratio spread the audits evenly, and follow no period of the traffic.
        """
        rate = self._audit_rate
        is_thin = policy.evidence + partition.new_audits < _ENOUGH_EVIDENCE
        if rate and (is_thin or partition.failed_audits):
            rate = max(rate, _EARLY_AUDIT_RATE)
        with self._lock:
            partition.draws += 1
            start = seeds.derive("look-up audits", self._seed) / 2**63
            is_audited = (start + partition.draws * _GOLDEN_RATIO) % 1 < rate
            partition.new_audits += is_audited
        return is_audited

    def _schedule_training(self, scope: str, partition: _Partition) -> None:
        def train_if_due() -> None:
            if self._partitions.get(scope) is not partition or not self._is_due(scope, partition):
                return
            with self._store.learned.training(scope, self._name) as is_mine:
                if is_mine:
                    self._load(scope, partition)  # Another process may have just trained it.
                    if self._is_due(scope, partition):
                        self._train(scope, partition)

        self._submit(("train", scope), train_if_due)

    def _is_due(self, scope: str, partition: _Partition) -> bool:
        # The new sketches also show the turns and audits that other processes have had.
        new = self._store.sketches.growth(scope, after=partition.newest)
        if not partition.conversations:
            return new.conversations >= _MIN_CONVERSATIONS
        partition.new_audits = max(partition.new_audits, new.audits)
        turns = max(partition.new_turns, new.turns)
        has_grown = turns >= max(_GROWTH * partition.turns, _MIN_NEW_TURNS)
        has_grown |= new.conversations > _GROWTH * partition.conversations
        has_failed = partition.failed_audits >= _FAILED_AUDITS
        return has_failed or (has_grown and not self._rests(partition))

    def _rests(self, partition: _Partition) -> bool:
        """Returns whether the policy is too new for growth to replace it.

        Without a background thread it never is, so that a stream stays reproducible.
        """
        seconds = min(partition.full_policies / _SETTLED_AFTER, 1) * _REST_SECONDS
        return self._worker is not None and time.monotonic() - partition.updated < seconds

    def _train(self, scope: str, partition: _Partition) -> None:
        erasures, partition.new_turns = self._store.erasures, 0
        if not (rows := self._store.sketches.read(scope)):
            return
        sketches = [Sketch.from_json(data) for _, data in priority.paced(rows)]
        turns = sum(map(_model_turns, sketches))
        trained_on = (rows[-1][0], len(rows), turns)
        partition.newest, partition.conversations, partition.turns = trained_on
        partition.policy = policy = fit_lookups(sketches, self._waste_budget, self._seed)
        partition.note_policy()
        self.trainings += 1
        saved = {"policy": policy and policy.to_json(), "trained_on": trained_on}
        partition.number = self._store.learned.save(scope, self._name, saved, erasures)

    def _submit(self, key: tuple[str, str], job: Callable[[], None]) -> None:
        def run() -> None:
            if len(self._jobs) < _MAX_WAITING:
                priority.give_way()
            with self._lock:
                latest = self._jobs.pop(key, None)
            try:
                if latest:
                    latest()
            except StoreUnavailable as error:  # The conversation's next turn writes it all again.
                _log.debug("Look-ups could not learn from a conversation: %s", error)
            except Exception:  # What was learned before goes on serving.
                if not self._is_closed:
                    _log.exception("Look-ups could not learn from a conversation.")

        with self._lock:
            if self._is_closed:
                return
            if self._worker is None:
                with self._store.database.waiting(None):
                    job()
                return
            is_waiting, self._jobs[key] = key in self._jobs, job
            if not is_waiting:
                self._worker.submit(run)


def _model_turns(sketch: Sketch) -> int:
    return sum(step.speaker == "model" for step in sketch.steps)


def _scope(request: ChatRequest) -> str:
    """Returns the request's partition without its end user, for its present replayable tools."""
    context = {key: value for key, value in request.context.items() if key not in _PERSONAL}
    partition = partition_key(context, request.prompt, request.tools, request.model)
    return digest([_VERSION, partition, sorted(t.name for t in request.tools if t.replayable)])
