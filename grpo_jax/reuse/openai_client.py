"""A memory in front of the `openai` SDK's client, for an agent that is already written."""

import asyncio
import collections
import json
import logging
import threading
import time
import types
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import openai
import pydantic
from openai.types.chat import ChatCompletion

from grpo_jax.clients.openai_wire import read_message, read_reply, read_tool, write_message
from grpo_jax.memory.store import Store
from grpo_jax.reuse.decisions import Decision
from grpo_jax.reuse.episodes import partition_key
from grpo_jax.reuse.middleware import AUDIT_RATE, CALL_ID_PREFIX, Reuse
from grpo_jax.reuse.steps import read_episode
from grpo_jax.types import Conversation, InputError, Message, Tool, Trajectory

_MOST_COMPLETIONS = 10_000  # The latest, which can be rated and explained.
# Every other field scopes the memory, since it may change what a good reply is.
_ROUTINE = {"messages", "model", "tools", "temperature", "top_p", "seed", "metadata", "store"}
_ROUTINE |= {"timeout", "service_tier", "prompt_cache_key"}
_PASSED_THROUGH = ("stream", "logprobs", "audio", "functions", "web_search_options")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Request:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    model: str
    context: Mapping[str, str]
    decision: Decision


@dataclass(frozen=True)
class _Completed:
    request: _Request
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
        error_budget: float = 0.02,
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
        create = self._create_async if isinstance(client, openai.AsyncOpenAI) else self._create
        completions = _Overlay(client.chat.completions, create=create)
        self.chat = _Overlay(client.chat, completions=completions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def feedback(self, completion_id: str, reward: float) -> None:
        """Rates the episode that this completion ended, from 0 to 1. Only a 1 is reused."""
        done = self._find(completion_id)
        scope = (done.request.model, done.request.context)
        self._reuse.feedback(done.id or self._reuse.record(done.trajectory, *scope), reward)

    def explain(self, completion_id: str) -> Decision:
        request = self._find(completion_id).request
        partition = partition_key(request.context, request.messages, request.tools, request.model)
        query = next(message.content for message in request.messages if message.role == "user")
        return self._reuse.explain(request.decision, partition, query)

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
        request = self._decide(fields)
        completion = _from_memory(request) or self._client.chat.completions.create(**fields)
        self._note(request, completion)
        return completion

    async def _create_async(self, **fields: Any) -> Any:
        fields = _listed(fields)
        request = await asyncio.to_thread(self._decide, fields)
        completion = _from_memory(request) or await self._client.chat.completions.create(**fields)
        await asyncio.to_thread(self._note, request, completion)
        return completion

    def _decide(self, fields: Mapping[str, Any]) -> _Request | None:
        """None for a request that memory does not understand."""
        given = {name: value for name, value in fields.items() if _is_given(value)}
        if any(map(given.get, _PASSED_THROUGH)) or given.get("n", 1) != 1:
            return None
        try:
            messages = tuple(_marked(read_message(_plain(m))) for m in given["messages"])
            tools = tuple(map(read_tool, given.get("tools", ())))
            context = {k: json.dumps(given[k], sort_keys=True) for k in given.keys() - _ROUTINE}
            model = given["model"]
        except (ValueError, KeyError, TypeError):
            return None
        if read_episode(messages) is None:
            return None
        tools = tuple(replace(tool, replayable=tool.name in self._replayable) for tool in tools)
        try:
            decision = self._reuse.decide(messages, tools, model, context)
        except Exception:  # The agent must not fail for want of its memory.
            _log.exception("The memory failed, so the model was asked.")
            decision = Decision("regenerate", "the memory failed")
        return _Request(messages, tools, model, context, decision)

    def _note(self, request: _Request | None, completion: Any) -> None:
        if request is None:
            return
        try:
            reply = request.decision.message or read_reply(
                completion.to_json(warnings=False), "call"
            )
            conversation = Conversation((*request.messages, reply), request.tools)
            status = "truncated" if reply.truncated else "answered"
            trajectory = Trajectory((conversation,), reply.content, status)  # type: ignore[arg-type]
            scope = (request.model, request.context)
            id = None if reply.tool_calls else self._reuse.record(trajectory, *scope)
        except Exception:
            _log.exception("An episode could not be remembered.")
            return
        with self._lock:
            self._completed[completion.id] = _Completed(request, trajectory, id)
            if len(self._completed) > _MOST_COMPLETIONS:
                self._completed.popitem(last=False)

    def _find(self, completion_id: str) -> _Completed:
        if (done := self._completed.get(completion_id)) is None:
            raise InputError(
                f"The memory knows no completion {completion_id!r}. It keeps the latest"
                f" {_MOST_COMPLETIONS}, and not those that it passed through."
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


def _marked(message: Message) -> Message:
    """The wire has no field for who wrote a turn, or for a tool's failure."""
    if any(call.id.startswith(CALL_ID_PREFIX) for call in message.tool_calls):
        return replace(message, action="adapt")
    failed = message.role == "tool" and message.content.lower().startswith(("error", "traceback"))
    return replace(message, is_error=failed)


def _from_memory(request: _Request | None) -> ChatCompletion | None:
    if request is None or (message := request.decision.message) is None:
        return None
    finish = "tool_calls" if message.tool_calls else "stop"
    return ChatCompletion.model_validate(
        {
            "id": f"chatcmpl-memory-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": [{"index": 0, "message": write_message(message), "finish_reason": finish}],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        }
    )
