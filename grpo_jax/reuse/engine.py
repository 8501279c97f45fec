"""Reuse, one turn at a time: messages and tools in; the next message, or a miss, out."""

import collections
import functools
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.memory.forgetting import WasForgotten
from grpo_jax.memory.store import Store
from grpo_jax.reuse import AUDIT_RATE, ERROR_BUDGET
from grpo_jax.reuse.crossing import may_be_invented
from grpo_jax.reuse.episodes import (
    FAILURE,
    SAMPLED,
    SUCCESS,
    UNRATED,
    Redact,
    Stored,
    guarded,
    partition_key,
    rated,
    schemas_of,
    to_entry,
    trajectory_of,
)
from grpo_jax.reuse.handover import new_call_id
from grpo_jax.reuse.policy import Policy, fit_policy
from grpo_jax.reuse.policy.learners import LearnerPool, PartitionLearner
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.recall import NOT_ALLOWED, STAYS_OUT, Decision, Neighbour, Offer, recall
from grpo_jax.reuse.requests import Request
from grpo_jax.reuse.steps import read_episode
from grpo_jax.types import Entry, InputError, Message, Tool, Trajectory

# MERGED: Reuse, one turn at a time: messages and tools in; the next message, or a miss, out.

_MAX_AUDITS = 10_000


class Reuse:
    """It runs no tools, so every result that it sees is fresh. Threads may share it.

    Args:
      error_budget: the share of reused episodes that may get a wrong turn.
      audit_rate: the share of episodes that go to the model even if memory could serve them.
      redact: what every text passes through before it is stored.
      background: learn in a thread. Without it `feedback` waits, and a stream is reproducible.
      fit: trains the policy. Ablations replace it.
    """

    def __init__(
        self,
        store: Store,
        *,
        error_budget: float = ERROR_BUDGET,
        audit_rate: float = AUDIT_RATE,
        redact: Redact | None = None,
        seed: int = 0,
        background: bool = True,
        fit: Callable[..., Policy] = fit_policy,
    ) -> None:
        for name, share in (("error budget", error_budget), ("audit rate", audit_rate)):
            if not 0 <= share <= 1:
                raise InputError(f"The {name} is a share from 0 to 1, not {share}.")
        self.store, self.error_budget, self.audit_rate = store, error_budget, audit_rate
        self.trusts_unrated = False  # Whether the model's unrated episodes count as successes.
        fit = functools.partial(fit, error_budget=error_budget, seed=seed)
        self._learners = LearnerPool(store, fit, background)
        self.redact, self._random = redact and guarded(redact), random.Random(seed)
        self._lock, self._rating = threading.Lock(), threading.Lock()
        # By partition and query: the episodes under audit, with what memory had for their turns.
        self._audits = collections.OrderedDict[tuple[str, str], list[Offer]]()
        self._counts, self._erasures = collections.Counter[str](), store.erasures

    def decide(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        model: str,
        context: Mapping[str, str] | None = None,
        allows: Callable[[Message], bool] = lambda turn: True,
        takes_calls: bool = True,
    ) -> Decision:
        """Decides who writes the next turn.

        `model` and `context` scope the memory, as do the system prompt and the tools. Without
        `takes_calls`, the provider refuses our calls in a history, so only answers are served.
        """
        offer = self.offer(messages, tools, model, context)
        proposed = offer.decision.action != "regenerate" and offer.decision.proposed
        if proposed and not allows(proposed):
            return self.serve(NOT_ALLOWED)
        if proposed and proposed.tool_calls and not takes_calls:
            return self.serve(STAYS_OUT)
        return self.serve(self._audit(offer))

    def offer(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        model: str,
        context: Mapping[str, str] | None = None,
    ) -> Offer:
        """The first step of `decide`."""
        self.drop_forgotten()
        prompt = PromptValues(messages)
        so_far = read_episode(prompt.hide(messages) or ())
        if so_far is None or so_far.reply is not None:
            return Offer(Decision("regenerate", "this is not one query and its tool calls"))
        partition = partition_key(context or {}, prompt, tools, model)
        learner = self._learners.get(partition, schemas_of(tools), self.trusts_unrated)
        with self._learners.gate.taken():
            return recall(learner, so_far, tools, prompt, SAMPLED not in (context or {}))

    def serve(self, decision: Decision) -> Decision:
        """Counts the decision, and unless it is to regenerate, gives it its message."""
        with self._lock:
            self._counts["audit" if decision.audit else decision.action] += 1
        if decision.action == "regenerate" or decision.proposed is None:
            return decision
        self.store.note_use(decision.source)
        calls = (replace(call, id=new_call_id()) for call in decision.proposed.tool_calls)
        message = replace(decision.proposed, tool_calls=tuple(calls), action=decision.action)
        return replace(decision, message=message)

    def source_of(self, decision: Decision) -> tuple[Message, ...]:
        """Returns the stored conversation that a turn was served from, if it is still there."""
        record = self.store.get(decision.source)
        return trajectory_of(record.entry).conversations[0].messages if record else ()

    def prepare(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        model: str,
        context: Mapping[str, str] | None = None,
    ) -> None:
        """Starts to study what is stored for requests like this, ahead of the first."""
        partition = partition_key(context or {}, PromptValues(messages), tools, model)
        self._learners.get(partition, schemas_of(tools), self.trusts_unrated)

    def explain(self, decision: Decision, partition: str, query: str) -> Decision:
        """Adds the neighbours, which serving has no need to read."""
        hits = self.store.search(partition, SUCCESS, query, 5)
        found = (Neighbour(hit.entry.id, hit.entry.query, hit.similarity) for hit in hits)
        return replace(decision, neighbours=tuple(found))

    def record(
        self,
        trajectory: Trajectory,
        model: str,
        context: Mapping[str, str] | None = None,
        since: int | None = None,
    ) -> str:
        """Stores an episode that has ended, and returns its id.

        Call it once for each reply, since a second call counts as the model giving it again.
        `since` is `Store.forgets` as it was when the episode began. If a later forget covers the
        episode, this raises `WasForgotten`.
        """
        entry = to_entry(trajectory, context or {}, model, None, self.redact)
        self._note_second_giving(entry)
        self.store.add(entry, since=since)
        with self._lock:
            audited = self._audits.pop((entry.partition, entry.query), ())
        for offer in audited:
            self._check(offer, entry, trajectory.turns)
        return entry.id

    def feedback(self, id: str, reward: float, only_unrated: bool = False) -> None:
        """A reward of 1 makes the episode reusable. Any other retires it. The latest one stands."""
        if isinstance(reward, str) or not 0 <= reward <= 1:
            raise InputError(f"A reward is a number from 0 to 1, not {reward!r}.")
        with self._rating:
            if (record := self.store.get(id)) is None:
                raise InputError(f"The memory has no episode with the id {id!r}.")
            if only_unrated and record.entry.kind in (SUCCESS, FAILURE):
                return
            entry = rated(record.entry, reward)
            if entry != record.entry:
                self.store.replace(entry)
        stored = Stored(entry)
        learner = self._learners.get(entry.partition, stored.schemas, self.trusts_unrated)
        if entry.kind != SUCCESS:
            self._retire_on_failure(learner, stored, reward)

    def drop_forgotten(self) -> int:
        """Lets go of the text that any process has forgotten. Returns `Store.erasures`."""
        erasures = self.store.erasures
        with self._lock:
            if erasures == self._erasures:
                return erasures
            self._erasures = erasures
            self._audits.clear()
        self._learners.drop_forgotten()
        return erasures

    def stats(self) -> dict[str, int]:
        """Counts since it was opened. See docs/remember.md."""
        names = ("replay", "adapt", "regenerate", "audit", "audits_wrong", "audited_repeats")
        counts = {name: self._counts[name] for name in (*names, "model_disagreed")}
        return counts | {"drifts": sum(learner.drifts for learner in self._learners)}

    def trainings(self) -> int:
        return self._learners.trainings

    def wait(self) -> None:
        """Returns once all that is stored has been studied."""
        self._learners.wait()

    def close(self, wait: bool = True) -> None:
        """`wait` is for a training under way, which stores nothing."""
        self._learners.close(wait)
        self.store.close()

    def _note_second_giving(self, entry: Entry) -> None:
        """Marks a stored answer that may have been invented, if the model has given it again."""
        if entry.kind != UNRATED or not self.store.holds(entry.id):
            return
        stored = Stored(entry)
        if not (stored.episode and may_be_invented(stored.episode, stored.prompt)):
            return
        with self._rating:
            first = self.store.get(entry.id)
            if first and not first.entry.payload.get("given_twice"):
                payload = {**first.entry.payload, "given_twice": True}
                self.store.replace(replace(first.entry, payload=payload))

    def _retire_on_failure(self, learner: PartitionLearner, failed: Stored, reward: float) -> None:
        """Retires the episodes that were repeated, and the same episode under other prompts.

        A program is not condemned by one complaint, but its next use is audited.
        """
        if not (episode := failed.episode):
            return
        reused = failed.reused & set(range(len(episode.turns)))
        if not (reused or failed.source.prompt.values):
            return
        first = min(reused, default=None)
        for kind in (SUCCESS, UNRATED):
            for entry in self.store.entries(learner.partition, kind, episode.query):
                other = Stored(entry).episode
                was_repeated = (
                    other
                    and first is not None
                    and other.next_turn(episode.before(first)) == episode.turns[first]
                )
                if was_repeated or other == episode:
                    self.store.replace(rated(entry, reward))
        if reused and (learned := learner.learned):
            branches = learned.adapter.branches(episode)
            learner.branches_to_audit.update(branches[depth] for depth in reused)

    def _audit(self, offer: Offer) -> Decision:
        """An episode is drawn at its first turn, and then all its turns go to the model."""
        decision, so_far = offer.decision, offer.so_far
        if offer.learner is None or so_far is None:
            return decision
        key = (offer.learner.partition, so_far.query)
        with self._lock:
            if not so_far.steps:
                self._audits.pop(key, None)
            if decision.audit or (not so_far.steps and self._random.random() < self.audit_rate):
                self._audits.setdefault(key, [])
                if len(self._audits) > _MAX_AUDITS:
                    self._audits.popitem(last=False)
            if decision.action == "regenerate" or key not in self._audits:
                return replace(decision, audit=False)
            self._audits[key].append(offer)
        return replace(decision, action="regenerate", reason="an audit", audit=True)

    def _check(self, offer: Offer, entry: Entry, turns: Sequence[Message]) -> None:
        """Compares the model's turn with the one that memory would have served."""
        episode, so_far = Stored(entry).episode, offer.so_far
        if episode and so_far and episode.next_turn(so_far) is not None:
            agrees, is_repeat = offer.check(turns[len(so_far.steps)]), offer.decision.chance is None
            with self._lock:
                self._counts["audited_repeats"] += is_repeat
                self._counts["model_disagreed" if is_repeat else "audits_wrong"] += not agrees


# MERGED: Lets `forget` reach the text of an episode that is held in RAM, and keeps it out of the store.


@dataclass(eq=False)
class Origin:
    """Says which forgets apply to an episode. All its turns share one, so they go together.

    Attributes:
      since: `Store.forgets` when the episode began. An agent resends the whole history at each
        turn, so every later forget applies to every turn.
      partition: that of its requests.
      entries: the ids of the entries that it was stored as, or served from.
    """

    since: int
    partition: str = ""
    entries: tuple[str, ...] = ()
    is_forgotten: bool = False

    def place(self, request: Request) -> None:
        """Sets the partition from the episode's first request."""
        if not self.partition:
            prompt = PromptValues(request.messages)
            self.partition = partition_key(request.context, prompt, request.tools, request.model)

    def add_entry(self, id: str | None) -> None:
        if id and id not in self.entries:
            self.entries += (id,)

    def check(self, store: Store, data: Any) -> bool:
        """Returns whether the episode is forgotten, given `data` that holds some of its text."""
        if not self.is_forgotten:
            gone = store.forgotten_since(self.since)
            if gone.covers(data, self.partition, self.entries):
                self.is_forgotten = True
        return self.is_forgotten

    def record(self, reuse: Reuse, request: Request, reply: Message) -> str | None:
        """Stores the episode as this reply ends it. Returns its id, or None if it is forgotten."""
        if self.check(reuse.store, (request, reply)):
            return None
        try:
            trajectory = request.ended_by(reply)
            id = reuse.record(trajectory, request.model, request.context, since=self.since)
        except WasForgotten:
            self.is_forgotten = True
            return None
        self.add_entry(id)
        return id
