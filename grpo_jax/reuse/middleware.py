"""Reuse, one turn at a time: messages and tools in; the next message, or a miss, out."""

import collections
import concurrent.futures
import functools
import logging
import random
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo_jax.memory.store import Store
from grpo_jax.reuse.apprentice import Apprentice
from grpo_jax.reuse.decisions import Decision, Neighbour
from grpo_jax.reuse.episodes import (
    SUCCESS,
    Stored,
    partition_key,
    rated,
    schemas_of,
    to_entry,
    trajectory_of,
)
from grpo_jax.reuse.policy import Policy, fit_policy
from grpo_jax.reuse.recall import recall
from grpo_jax.reuse.rewording import Rewording
from grpo_jax.reuse.steps import Episode, read_episode, read_turn
from grpo_jax.types import Entry, InputError, Message, Tool, Trajectory

AUDIT_RATE = 0.03
CALL_ID_PREFIX = "call_memory_"  # Marks memory's calls when a client sends them back.

_MOST_APPRENTICES = 64
_MOST_AUDITS = 10_000

_log = logging.getLogger(__name__)


class Reuse:
    """It runs no tools, so every result that it sees is fresh. Threads may share it.

    Args:
      error_budget: the share of reused episodes that may get a wrong turn.
      audit_rate: the share of episodes that go to the model even if memory could serve them.
      background: learn in a thread. Without it `feedback` waits, and a stream is reproducible.
      fit: trains the policy. Ablations replace it.
    """

    def __init__(
        self,
        store: Store,
        *,
        error_budget: float = 0.02,
        audit_rate: float = AUDIT_RATE,
        seed: int = 0,
        background: bool = True,
        fit: Callable[..., Policy] = fit_policy,
    ) -> None:
        for name, share in (("error budget", error_budget), ("audit rate", audit_rate)):
            if not 0 <= share <= 1:
                raise InputError(f"The {name} is a share from 0 to 1, not {share}.")
        self.store = store
        self._fit = functools.partial(fit, error_budget=error_budget, seed=seed)
        self._audit_rate = audit_rate
        self._random = random.Random(seed)
        self._lock = threading.RLock()
        self._worker = concurrent.futures.ThreadPoolExecutor(1) if background else None
        self._queued: set[Apprentice] = set()
        self._apprentices = collections.OrderedDict[tuple[str, ...], Apprentice]()
        # By partition and query: the episodes under audit, with what memory had for each turn.
        self._audits = collections.OrderedDict[tuple[str, str], dict[Any, Decision]]()
        self._counts = collections.Counter[str]()

    def decide(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        model: str,
        context: Mapping[str, str] | None = None,
    ) -> Decision:
        """`model` and `context` scope the memory, as do the system prompt and the tools."""
        so_far = read_episode(messages)
        if so_far is None or so_far.reply is not None:
            decision = Decision("regenerate", "this is not one query and its tool calls")
        else:
            partition = partition_key(context or {}, messages, tools, model)
            apprentice = self._apprentice(partition, tools)
            decision = self._audit(recall(apprentice, so_far, tools), partition, so_far)
        with self._lock:
            self._counts["audit" if decision.audit else decision.action] += 1
        if decision.action == "regenerate" or decision.proposed is None:
            return decision
        self.store.note_use(decision.source)
        calls = (
            replace(call, id=f"{CALL_ID_PREFIX}{uuid.uuid4().hex[:24]}")
            for call in decision.proposed.tool_calls
        )
        message = replace(decision.proposed, tool_calls=tuple(calls), action=decision.action)
        return replace(decision, message=message)

    def prepare(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        model: str,
        context: Mapping[str, str] | None = None,
    ) -> None:
        """Starts to study what is stored for requests like this, ahead of the first."""
        self._apprentice(partition_key(context or {}, messages, tools, model), tools)

    def explain(self, decision: Decision, partition: str, query: str) -> Decision:
        """Adds the neighbours, which serving has no need to read."""
        hits = self.store.search(partition, SUCCESS, query, 5)
        found = (Neighbour(hit.entry.id, hit.entry.query, hit.similarity) for hit in hits)
        return replace(decision, neighbours=tuple(found))

    def record(
        self, trajectory: Trajectory, model: str, context: Mapping[str, str] | None = None
    ) -> str:
        """Stores an episode that has ended, and returns its id. It is not reused until rated."""
        entry = to_entry(trajectory, context or {}, model, None)
        self.store.add(entry)
        with self._lock:
            audited = self._audits.pop((entry.partition, entry.query), None)
        if audited:
            self._check(entry, audited)
        return entry.id

    def feedback(self, id: str, reward: float) -> None:
        """A reward of 1 makes the episode reusable. Any other retires it. The latest one stands."""
        if isinstance(reward, str) or not 0 <= reward <= 1:
            raise InputError(f"A reward is a number from 0 to 1, not {reward!r}.")
        if (record := self.store.get(id)) is None:
            raise InputError(f"The memory has no episode with the id {id!r}.")
        entry = rated(record.entry, reward)
        if entry != record.entry:
            self.store.replace(entry)
        apprentice = self._apprentice(entry.partition, trajectory_of(entry).conversations[0].tools)
        if entry.kind != SUCCESS:
            self._complain(apprentice, Stored(entry), reward)

    def stats(self) -> dict[str, int]:
        """Counts since it was opened. See docs/memory.md."""
        names = ("replay", "adapt", "regenerate", "audit", "audits_wrong", "audited_repeats")
        with self._lock:
            counts = {name: self._counts[name] for name in (*names, "model_disagreed")}
            return counts | {"drifts": sum(a.drifts for a in self._apprentices.values())}

    def wait(self) -> None:
        """Returns once all that is stored has been studied."""
        with self._lock:
            apprentices = list(self._apprentices.values())
        for apprentice in apprentices:
            self._schedule(apprentice)
        if self._worker:
            self._worker.submit(int).result()

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(cancel_futures=True)
        self.store.close()

    def _complain(self, apprentice: Apprentice, failed: Stored, reward: float) -> None:
        """Retires the successes that were repeated. A program is not condemned by one complaint,
        but its next use is audited."""
        if not (episode := failed.episode) or not failed.reused:
            return
        first = min(failed.reused)
        for entry in self.store.entries(apprentice.partition, SUCCESS, episode.query):
            other = Stored(entry).episode
            if other and other.next_turn(episode.before(first)) == episode.turns[first]:
                self.store.replace(rated(entry, reward))
        if learned := apprentice.learned:
            branches = learned.adapter.branches(episode)
            apprentice.doubted.update(branches[depth] for depth in failed.reused)

    def _apprentice(self, partition: str, tools: Sequence[Tool]) -> Apprentice:
        schemas = schemas_of(tools)
        key = (partition, *(schemas[name] for name in sorted(schemas)))
        with self._lock:
            if key not in self._apprentices:
                self._apprentices[key] = Apprentice(self.store, partition, schemas, self._fit)
            self._apprentices.move_to_end(key)
            if len(self._apprentices) > _MOST_APPRENTICES:
                self._apprentices.popitem(last=False)
            apprentice = self._apprentices[key]
        self._schedule(apprentice)
        return apprentice

    def _schedule(self, apprentice: Apprentice) -> None:
        def study() -> None:
            with self._lock:
                self._queued.discard(apprentice)
            try:
                apprentice.study()
            except Exception:  # What was learned before goes on serving.
                _log.exception("Reuse could not learn from partition %s.", apprentice.partition)

        with self._lock:
            if apprentice in self._queued or not apprentice.has_news():
                return
            if self._worker is None:
                apprentice.study()
            else:
                self._queued.add(apprentice)
                self._worker.submit(study)

    def _audit(self, decision: Decision, partition: str, so_far: Episode) -> Decision:
        """An episode is drawn at its first turn, and then all its turns go to the model."""
        key = (partition, so_far.query)
        with self._lock:
            if not so_far.steps:
                self._audits.pop(key, None)
            if decision.audit or (not so_far.steps and self._random.random() < self._audit_rate):
                self._audits.setdefault(key, {})
                if len(self._audits) > _MOST_AUDITS:
                    self._audits.popitem(last=False)
            if decision.action == "regenerate" or key not in self._audits:
                return replace(decision, audit=False)
            self._audits[key][so_far.path] = decision
        return replace(decision, action="regenerate", reason="an audit", audit=True)

    def _check(self, entry: Entry, audited: Mapping[Any, Decision]) -> None:
        """Compares the model's turns with those that memory would have served."""
        if (episode := Stored(entry).episode) is None:
            return
        apprentice = self._apprentice(entry.partition, trajectory_of(entry).conversations[0].tools)
        learned = apprentice.learned
        rewording = learned.adapter.habits.rewording if learned else Rewording()
        branches = learned.adapter.branches(episode) if learned else None
        for depth, turn in enumerate(episode.turns):
            decision = audited.get(episode.path[:depth])
            if decision is None or decision.proposed is None:
                continue
            agrees = rewording.same(read_turn(decision.proposed) or "", turn)
            is_repeat = decision.chance is None
            with self._lock:
                self._counts["audited_repeats"] += is_repeat
                self._counts["model_disagreed" if is_repeat else "audits_wrong"] += not agrees
            if agrees and branches:
                apprentice.doubted.discard(branches[depth])
