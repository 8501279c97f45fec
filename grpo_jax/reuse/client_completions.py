"""Follows each of a `MemoryClient`'s completions from its request to its rating."""

import collections
import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from grpo_jax.clients.openai_wire import error_status, read_reply, write_completion
from grpo_jax.clients.streams import StreamedCompletion, chunks_of
from grpo_jax.memory.records import digest
from grpo_jax.reuse.credentials import Credential, Verdict, verdict_of
from grpo_jax.reuse.engine import Reuse, check_reward
from grpo_jax.reuse.handover import Attempts, Provider, Recent, new_completion_id
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.reuse.tracking import EpisodeState, Exchange, may_repeat, with_suffix
from grpo_jax.types import InputError, Message, ModelError

_MAX_COMPLETIONS = 10_000
_RENEWAL_SECONDS = 10  # A key's acceptance is written at most this often.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def never_raising(message: str = "An episode could not be remembered.") -> Iterator[None]:
    """Logs any error in place of raising it, since the agent must go on without its memory."""
    try:
        yield
    except Exception:
        _log.exception(message)


class Completions:
    """Keeps the latest completions, so that each can be rated and explained by its id.

    Threads may share it.
    """

    def __init__(self, reuse: Reuse) -> None:
        self.reuse, self._lock, self._sweeping = reuse, threading.Lock(), threading.Lock()
        # None is for a request that went straight to the model.
        self._by_id = collections.OrderedDict[str, Exchange | None]()
        self._forgotten: set[str] = set()  # Those of `_by_id` whose text has been dropped.
        # The completions that have not ended, each with any rating that it has been given.
        self._under_way: dict[str, float | None] = {}
        self._episodes = Recent[EpisodeState](_MAX_COMPLETIONS)  # By `_link`.
        self._forgets, self._ids_repeat = reuse.store.forgets, False

    def begin(self, request: ChatRequest, provider: Provider) -> Exchange:
        """Returns the exchange for a request, in the episode that it begins or goes on with."""
        self.drop_forgotten()
        episode = EpisodeState()
        if link := _link(request):
            episode = self._episodes.keep(link, episode, replace=False)
        return self.reuse.begin(request, episode, provider)

    def add(self, given_id: Any, exchange: Exchange | None) -> str:
        """Returns the completion's id: the provider's, with a suffix if that may not be unique."""
        id = str(given_id or "chatcmpl")
        with self._lock:
            self._ids_repeat |= id in self._by_id
            if self._ids_repeat or may_repeat(id):  # Another process may have been given it.
                id = with_suffix(id)
            self._by_id[id], self._under_way[id] = exchange, None
            if len(self._by_id) > _MAX_COMPLETIONS:
                oldest, _ = self._by_id.popitem(last=False)
                self._forgotten.discard(oldest)
                self._under_way.pop(oldest, None)
        return id

    def on_reply(self, exchange: Exchange, reply: Message | None) -> None:
        """Takes the reply so far, whose calls link the episode to its next request."""
        exchange.on_reply(reply)
        if reply and reply.tool_calls and not _link(exchange.request):
            self._episodes.keep(_link(exchange.request, reply), exchange.episode)

    def finish(self, id: str) -> None:
        """Ends a completion, and stores its episode if it was answered or has been rated."""
        with self._lock:
            exchange = self._by_id.get(id) if id in self._under_way else None
            reward = self._under_way.pop(id, None)
        if exchange is None:
            return
        self.reuse.compare(exchange)
        if exchange.episode.check_forgotten(self.reuse.store, exchange.text):
            self._drop(id)
        elif reward is not None:
            self.rate(id, reward)
        elif exchange.reply and not exchange.reply.tool_calls:
            self.reuse.record_exchange(exchange)

    def rate(self, id: str, reward: float) -> None:
        """Stores and rates the episode up to this completion.

        If the reply broke off, the rating goes to the episode's last whole turn.
        """
        check_reward(reward)
        if (exchange := self.find(id)) is None:
            return
        with self._lock:
            if id in self._under_way:
                self._under_way[id] = None if exchange.reply else reward
                if not exchange.reply:
                    return
        if not exchange.reply and (previous := exchange.request.previous_turn()):
            exchange = Exchange(previous[0], exchange.episode, reply=previous[1])
        if exchange.reply:
            self.reuse.compare(exchange)  # The agent may have left a stream at its finish reason.
            if (entry := self.reuse.record_exchange(exchange)) is None:
                raise _unknown(id)
            self.reuse.feedback(entry, reward)

    def find(self, id: str) -> Exchange | None:
        """Returns None for a request that went straight to the model. Raises `InputError`."""
        self.drop_forgotten()
        with self._lock:
            if id not in self._by_id or id in self._forgotten:
                raise _unknown(id)
            return self._by_id[id]

    def drop_forgotten(self) -> None:
        """Drops the completions whose text any process has forgotten."""
        store = self.reuse.store
        with self._sweeping:
            self.reuse.drop_forgotten()
            if (forgets := store.forgets) == self._forgets:
                return
            with self._lock:
                held = {id: exchange for id, exchange in self._by_id.items() if exchange}
            gone = {
                (e.episode.partition, e.request.query)
                for e in held.values()
                if e.episode.check_forgotten(store, e.text)
            }
            for id, e in held.items():
                # Rating an abandoned opening of the same query would store that query again.
                is_opening = not e.stored and (not e.reply or e.reply.tool_calls)
                is_same = (e.episode.partition, e.request.query) in gone
                if e.episode.is_forgotten or (is_opening and is_same):
                    self._drop(id)
            self._forgets = forgets

    def _drop(self, id: str) -> None:
        with self._lock:
            if id in self._by_id:
                self._by_id[id] = None
                self._forgotten.add(id)


class SdkCall:
    """Follows one call of `chat.completions.create`, in the SDK's own types. No method raises.

    `MemoryClient` sets as many of the attributes as it can work out for the request.
    """

    def __init__(self, fields: dict[str, Any], completions: Completions) -> None:
        self.fields, self._completions = fields, completions
        self.is_streamed = bool(fields.get("stream"))
        self.credential: Credential | None = None
        self.provider: Provider | None = None
        self.attempts: Attempts | None = None
        self.exchange: Exchange | None = None
        self._id, self._asked = "", time.time()
        self._stream: StreamedCompletion | None = StreamedCompletion()  # None once it is broken.

    @property
    def may_be_refused(self) -> bool:
        """Returns whether the provider may refuse the request for a turn that memory wrote."""
        return bool(self.attempts and self.attempts.holds_our_turn)

    def from_memory(self) -> Any:
        """Returns the completion or the chunks that memory serves, or None."""
        if not self.exchange or not (message := self.exchange.decision.message):
            return None
        body = write_completion(new_completion_id(), self.exchange.request.model, message)
        body = self.provider.with_placeholders(body) if self.provider else body
        if self.is_streamed:
            return [ChatCompletionChunk.model_validate(c) for c in chunks_of(self.fields, body)]
        return ChatCompletion.model_validate(body)

    def to_send(self) -> dict[str, Any]:
        """Returns the request in the form that is next to be tried."""
        return self.fields | ((self.attempts and self.attempts.changed) or {})

    def should_retry(self, outcome: Any) -> bool:
        """Takes the SDK's error or completion. Returns whether `to_send` is now another form."""
        if isinstance(outcome, openai.APIError):
            status: int | None = self._note_error(outcome)
            text = f"{outcome} {outcome.body}"
        else:
            body = outcome.to_dict(warnings=False) if hasattr(outcome, "to_dict") else outcome
            status, text = error_status(body), str(body)
        return bool(self.attempts and self.attempts.try_again(status, text))

    def on_reply(self, reply: Any) -> None:
        """Takes a whole completion, and gives it a unique id."""
        with never_raising():
            if hasattr(reply, "id") or hasattr(reply, "to_dict"):
                self._id = self._completions.add(getattr(reply, "id", None), self.exchange)
                reply.id = self._id
                self._read(reply.to_dict(mode="json", warnings=False))
        self.finish()

    def on_chunk(self, chunk: Any) -> None:
        """Takes a stream's next chunk. An agent may stop reading at the finish reason."""
        stream, self._stream = self._stream, None
        with never_raising():
            if not self._id and (getattr(chunk, "id", None) or getattr(chunk, "choices", None)):
                self._id = self._completions.add(getattr(chunk, "id", None), self.exchange)
            if self._id:
                chunk.id = self._id
            if stream:
                stream.add(chunk.to_dict(mode="json", warnings=False))
                if body := stream.body():
                    self._read(body)
                self._stream = stream
        if self._stream is None and self.exchange:
            self.exchange.on_reply(None)

    def finish(self, error: Exception | None = None) -> None:
        """Ends the call. `error` is what broke its stream off."""
        if isinstance(error, openai.APIError):
            self._note_error(error)
        if error and self.exchange:
            self.exchange.on_reply(None)
        with never_raising():
            self._completions.finish(self._id)

    def _read(self, body: Mapping[str, Any]) -> None:
        reply = self.exchange.decision.message if self.exchange else None
        if not reply:
            self._note_verdict(verdict_of(error_status(body), body))
            with contextlib.suppress(ModelError):
                reply = read_reply(json.dumps(body), "call")
                if self.provider:
                    self.provider.observe(body["choices"][0]["message"])
        if self.exchange:
            self._completions.on_reply(self.exchange, reply)

    def _note_error(self, error: openai.APIError) -> int:
        """Returns the status, or 0 if there was no reply. A stream's error has it in its body."""
        status = getattr(error, "status_code", None) or error_status({"error": error.body}) or 0
        self._note_verdict(verdict_of(status))
        return status

    def _note_verdict(self, verdict: Verdict | None) -> None:
        if not (verdict and self.credential):
            return
        store = self._completions.reuse.store
        with never_raising():
            if verdict == "accepted":
                standing = self.credential.standing(store.verdict_time, max_age=_RENEWAL_SECONDS)
                if standing == "accepted":
                    return
            for mark, when in self.credential.marks_of(verdict, self._asked).items():
                store.note_verdict(mark, when)


def _link(request: ChatRequest, *later: Message) -> str:
    """Returns a key that all requests of an episode share, or "" before its first calls."""
    calls = next((m.tool_calls for m in (*request.messages, *later) if m.tool_calls), None)
    asker = [request.context.get(name) for name in ("client.tenant", "user")]
    return digest([asker, request.query, calls[0].id]) if calls else ""


def _unknown(id: str) -> InputError:
    return InputError(
        f"The memory knows no completion {id!r}. It keeps the latest {_MAX_COMPLETIONS},"
        " but none that was forgotten."
    )
