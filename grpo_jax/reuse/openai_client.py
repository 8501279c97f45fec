"""A memory in front of the `openai` SDK's client, for an agent that is already written."""

import asyncio
import collections
import logging
import threading
import types
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import openai
import pydantic
from openai.types.chat import ChatCompletion

from grpo_jax.clients.openai_wire import read_reply, write_completion
from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse.decisions import Decision
from grpo_jax.reuse.defaults import AUDIT_RATE, ERROR_BUDGET
from grpo_jax.reuse.episodes import partition_key
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.requests import Bypass, Request, read_request
from grpo_jax.types import InputError, Trajectory

_MOST_COMPLETIONS = 10_000  # The latest, which can be rated and explained.

_log = logging.getLogger(__name__)


class _Turn(NamedTuple):
    request: Request
    decision: Decision


@dataclass
class _Completed:
    turn: _Turn
    trajectory: Trajectory
    id: str | None  # In the store. An episode that may go on is stored only when it is rated.


class MemoryClient:
    """Wraps an `openai.OpenAI` or `AsyncOpenAI`. Only `chat.completions.create` is changed.

    Args:
      store: a folder, which is made if need be.
      replayable_tools: those that may be called on memory's word: the ones that only read.
      error_budget: the share of reused episodes that may get a wrong turn.
      audit_rate: the share of episodes that go to the model even if memory could serve them.
      embedder: a BERT's Hugging Face name or folder, or "hashing". Changing it re-embeds.
      max_entries: above it, the least useful episodes go.
      max_age_days: older episodes go.
    """

    def __init__(
        self,
        client: Any,
        store: str | Path,
        *,
        replayable_tools: Collection[str] = (),
        error_budget: float = ERROR_BUDGET,
        audit_rate: float = AUDIT_RATE,
        embedder: str | None = None,
        max_entries: int | None = None,
        max_age_days: float | None = None,
    ) -> None:
        if isinstance(replayable_tools, str):
            raise InputError("replayable_tools is a list of names, not one string.")
        opened = Store(store, embedder, max_entries=max_entries, max_age_days=max_age_days)
        self._reuse = Reuse(opened, error_budget=error_budget, audit_rate=audit_rate)
        self._client, self._replayable = client, frozenset(replayable_tools)
        self._completed, self._lock = collections.OrderedDict[str, _Completed](), threading.Lock()
        self._passed = collections.deque[str](maxlen=_MOST_COMPLETIONS)  # Ids of those not kept.
        self._erasures = opened.erasures
        create = self._create_async if isinstance(client, openai.AsyncOpenAI) else self._create
        completions = _Overlay(client.chat.completions, create=create)
        self.chat = _Overlay(client.chat, completions=completions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def feedback(self, completion_id: str, reward: float) -> None:
        """Rates the episode that this completion ended, from 0 to 1. Only a 1 is reused."""
        if (done := self._find(completion_id)) is None:
            return
        request = done.turn.request
        done.id = done.id or self._reuse.record(done.trajectory, request.model, request.context)
        self._reuse.feedback(done.id, reward)

    def explain(self, completion_id: str) -> Decision:
        if (done := self._find(completion_id)) is None:
            return Decision("regenerate", "the request went straight to the model")
        request, decision = done.turn
        prompt = PromptValues(request.messages)
        partition = partition_key(request.context, prompt, request.tools, request.model)
        return self._reuse.explain(decision, partition, request.query)

    def stats(self) -> dict[str, int]:
        return self._reuse.stats()

    def wait(self) -> None:
        """Returns once learning has caught up with the feedback."""
        self._reuse.wait()

    def close(self) -> None:
        """Closes the memory. The client stays open."""
        self._reuse.close()

    def _create(self, **fields: Any) -> Any:
        fields = _listed(fields)
        turn = self._decide(fields)
        completion = _from_memory(turn) or self._client.chat.completions.create(**fields)
        self._note(turn, completion)
        return completion

    async def _create_async(self, **fields: Any) -> Any:
        fields = _listed(fields)
        turn = await asyncio.to_thread(self._decide, fields)
        completion = _from_memory(turn) or await self._client.chat.completions.create(**fields)
        await asyncio.to_thread(self._note, turn, completion)
        return completion

    def _decide(self, fields: Mapping[str, Any]) -> _Turn | None:
        """None for a request that memory does not understand."""
        given = {name: value for name, value in fields.items() if _is_given(value)}
        given["messages"] = list(map(_plain, given.get("messages", ())))
        for name in given.keys() & {"extra_headers", "extra_query"}:  # They may hold a key.
            given[name] = digest({k: str(v) for k, v in given[name].items() if _is_given(v)})
        if given.get("stream"):
            return None
        try:
            request = read_request(given, self._replayable)
        except Bypass:
            return None
        try:
            self._drop_forgotten()
            decision = self._reuse.decide(
                request.messages, request.tools, request.model, request.context, request.allows
            )
        except Exception:  # The agent must not fail for want of its memory.
            _log.exception("The memory failed, so the model was asked.")
            decision = Decision("regenerate", "the memory failed")
        return _Turn(request, decision)

    def _note(self, turn: _Turn | None, completion: Any) -> None:
        done = self._remember(turn, completion) if turn else None
        with self._lock:
            if done:
                self._completed[completion.id] = done
            elif id := getattr(completion, "id", None):  # A stream has none.
                self._passed.append(id)
            if len(self._completed) > _MOST_COMPLETIONS:
                self._completed.popitem(last=False)

    def _remember(self, turn: _Turn, completion: Any) -> _Completed | None:
        request, decision = turn
        try:
            reply = decision.message or read_reply(completion.to_json(warnings=False), "call")
            trajectory, scope = request.ended_by(reply), (request.model, request.context)
            id = None if reply.tool_calls else self._reuse.record(trajectory, *scope)
        except Exception:
            _log.exception("An episode could not be remembered.")
            return None
        return _Completed(turn, trajectory, id)

    def _drop_forgotten(self) -> None:
        """With their earlier turns, since rating one of those would store the query again."""
        if (erasures := self._reuse.drop_forgotten()) == self._erasures:
            return
        with self._lock:
            stored = {done.id: done.turn.request.query for done in self._completed.values()}
            held = self._reuse.store.kinds_of(filter(None, stored))
            gone = {query for id, query in stored.items() if id and id not in held}
            for key, done in list(self._completed.items()):
                if done.id not in held and done.turn.request.query in gone:
                    del self._completed[key]
            self._erasures = erasures

    def _find(self, completion_id: str) -> _Completed | None:
        """None for one that went straight to the model."""
        self._drop_forgotten()
        done = self._completed.get(completion_id)
        if done is None and completion_id not in self._passed:
            raise InputError(
                f"The memory knows no completion {completion_id!r}. It keeps the latest"
                f" {_MOST_COMPLETIONS}, but none that was streamed or forgotten."
            )
        return done


class _Overlay(types.SimpleNamespace):
    def __init__(self, original: Any, **changed: Any) -> None:
        super().__init__(_original=original, **changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _is_given(value: Any) -> bool:
    return value is not None and not isinstance(value, openai.NotGiven | openai.Omit)


def _listed(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The SDK takes any iterable, and ours is not the only reading of it."""
    once = {k: list(v) for k in ("messages", "tools") if isinstance(v := fields.get(k), Iterator)}
    return {**fields, **once}


def _plain(message: Any) -> Any:
    return message.model_dump() if isinstance(message, pydantic.BaseModel) else message


def _from_memory(turn: _Turn | None) -> ChatCompletion | None:
    if turn is None or (message := turn.decision.message) is None:
        return None
    id = f"chatcmpl-memory-{uuid.uuid4().hex}"
    return ChatCompletion.model_validate(write_completion(id, turn.request.model, message))
