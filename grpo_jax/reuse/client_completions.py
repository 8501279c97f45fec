"""Follows each of a `MemoryClient`'s completions from its request to its rating."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from grpo_jax.clients.openai_wire import error_status, read_reply, write_completion
from grpo_jax.clients.streams import StreamedCompletion, chunks_of
from grpo_jax.memory.recent import Recent
from grpo_jax.reuse.conversations import Conversations
from grpo_jax.reuse.credentials import Credential, Verdict, verdict_of
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.handover import Attempts, Provider, new_completion_id
from grpo_jax.reuse.links import Thread
from grpo_jax.reuse.ratings import check_reward, covered
from grpo_jax.reuse.tracking import EpisodeState, Exchange, Round, may_repeat, with_suffix
from grpo_jax.types import InputError, ModelError, StoreUnavailable

_MAX_COMPLETIONS = 10_000
_RENEWAL_SECONDS = 10  # A key's acceptance is written at most this often.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def never_raising(message: str = "An episode could not be remembered.") -> Iterator[None]:
    """Logs any error in place of raising it, since the agent must go on without its memory."""
    try:
        yield
    except StoreUnavailable as error:
        _log.warning("%s %s", message, error)
    except Exception:
        _log.exception(message)


@dataclass(eq=False)
class Completion:
    """Holds what is known of one completion.

    Attributes:
      conversation_id: the caller's own name for its conversation, if it gave one.
      exchange: None if the request went straight to the model, or has been forgotten.
      bypass: the code of the reason for which it went straight to the model.
      early_reward: a rating that came before the reply had ended.
    """

    round: Round
    conversation_id: str = ""
    exchange: Exchange | None = None
    bypass: str = "memory_failed"
    is_under_way: bool = True
    is_forgotten: bool = False
    early_reward: float | None = None


class Completions:
    """Keeps the latest completions, so that each can be rated and explained by its id.

    Threads may share it.
    """

    def __init__(self, reuse: Reuse) -> None:
        self.reuse, self._lock, self._sweeping = reuse, threading.Lock(), threading.Lock()
        self.conversations = Conversations()
        self._by_id = Recent[Completion](_MAX_COMPLETIONS)
        self._forgets, self._ids_repeat = reuse.store.forgets, False

    def add(self, given_id: Any, completion: Completion) -> str:
        """Returns the completion's id: the provider's, with a suffix if that may not be unique."""
        id = str(given_id or "chatcmpl")
        with self._lock:
            self._ids_repeat |= id in self._by_id
            if self._ids_repeat or may_repeat(id):  # Another process may have been given it.
                id = with_suffix(id)
            self._by_id.keep(id, completion)
        return id

    def finish(self, completion: Completion) -> None:
        """Ends a completion, and stores its round if that was answered or has been rated."""
        with self._lock:
            exchange = completion.exchange if completion.is_under_way else None
            completion.is_under_way = False
        if exchange is None:
            return
        self.reuse.compare(exchange)
        if exchange.episode.check_forgotten(self.reuse.store, exchange.text):
            completion.exchange, completion.is_forgotten = None, True
        elif completion.early_reward is not None:
            self._rate(completion, completion.early_reward)
        elif exchange.reply and not exchange.reply.tool_calls:
            self.reuse.record_exchange(exchange)

    def rate(self, id: str, reward: float) -> None:
        """Rates a completion's round, or the whole conversation that `id` names."""
        check_reward(reward)
        self.drop_forgotten()
        with self._lock:
            own = self._by_id.get(id)
            *earlier, latest = [own] if own else self._covered(id)
        for completion in filter(None, earlier):
            self._rate(completion, reward)
        if latest:
            latest.round.is_rated = True
            if not self._rate(latest, reward):
                raise _unknown(id)

    def find(self, id: str) -> Completion:
        """Returns a completion by its id. Raises `InputError` if it is unknown or forgotten."""
        self.drop_forgotten()
        with self._lock:
            if id not in self._by_id or self._by_id[id].is_forgotten:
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
                held = [(c, c.exchange) for c in self._by_id.values() if c.exchange]
            gone = {
                (e.episode.partition, e.request.query)
                for _, e in held
                if e.episode.check_forgotten(store, e.text) and e.request.is_first_round
            }
            for completion, e in held:
                # Rating an abandoned opening of the same query would store that query again.
                is_opening = not e.stored and (not e.reply or e.reply.tool_calls)
                is_same = (e.episode.partition, e.request.query) in gone
                if e.episode.is_forgotten or (is_opening and is_same):
                    completion.exchange, completion.is_forgotten = None, True
            self._forgets = forgets

    def _covered(self, name: str) -> list[Completion | None]:
        """Returns the last completion of each round that a conversation's rating goes to.

        `name` is its trajectory id or the caller's own. A round that got no reply has None.
        """
        rounds = {
            c.round.episode.id: c.round
            for c in self._by_id.values()
            if name and name in (c.round.episode.id, c.conversation_id)
        }
        if not rounds:
            raise _unknown(name)
        if len(rounds) > 1:
            raise InputError(f"Several users' conversations are {name!r}. Rate by trajectory_id.")
        ((id, newest),) = rounds.items()
        last: dict[Round, Completion | None] = {self.conversations.latest(id) or newest: None}
        last |= {c.round: c for c in self._by_id.values() if c.round.episode.id == id}
        return [last[round] for round in covered(last)]

    def _rate(self, completion: Completion, reward: float) -> bool:
        """Stores and rates a round up to this completion. Returns False if it is forgotten.

        If the reply broke off, the rating goes to the round's last whole turn.
        """
        if (exchange := completion.exchange) is None:
            return not completion.is_forgotten
        with self._lock:
            if completion.is_under_way:
                completion.early_reward = None if exchange.reply else reward
                if not exchange.reply:
                    return True
        if not exchange.reply and (previous := exchange.request.previous_turn()):
            exchange = Exchange(previous[0], exchange.episode, reply=previous[1])
        if exchange.reply:
            self.reuse.compare(exchange)  # The agent may have left a stream at its finish reason.
            entry = self.reuse.record_exchange(exchange)
            if entry is None or not self.reuse.store.holds(entry):
                return False
            with self.reuse.store.durably():
                self.reuse.feedback(entry, reward)
        return True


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
        self.thread: Thread | None = None
        self.completion = Completion(Round(EpisodeState()))
        self._id, self._asked = "", time.time()
        self._stream: StreamedCompletion | None = StreamedCompletion()  # None once it is broken.

    @property
    def exchange(self) -> Exchange | None:
        """Returns the engine's record of the call, or None if it goes straight to the model."""
        return self.completion.exchange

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
                self._id = self._completions.add(getattr(reply, "id", None), self.completion)
                reply.id = self._id
                self._read(reply.to_dict(mode="json", warnings=False))
        self.finish()

    def on_chunk(self, chunk: Any) -> None:
        """Takes a stream's next chunk. An agent may stop reading at the finish reason."""
        stream, self._stream = self._stream, None
        with never_raising():
            if not self._id and (getattr(chunk, "id", None) or getattr(chunk, "choices", None)):
                self._id = self._completions.add(getattr(chunk, "id", None), self.completion)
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
            self._completions.finish(self.completion)

    def _read(self, body: Mapping[str, Any]) -> None:
        reply = self.exchange.decision.message if self.exchange else None
        if not reply:
            self._note_verdict(verdict_of(error_status(body), body))
            with contextlib.suppress(ModelError):
                reply = read_reply(json.dumps(body), "call")
                if self.provider:
                    self.provider.observe(body["choices"][0]["message"])
        if reply and self.thread:
            self._completions.conversations.note_reply(self.thread, self.completion.round, reply)
        if exchange := self.exchange:
            exchange.on_reply(reply)
            self._completions.reuse.learn(exchange)  # The agent may read no further.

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


def _unknown(id: str) -> InputError:
    return InputError(
        f"The memory knows no completion or conversation {id!r}. It keeps the latest"
        f" {_MAX_COMPLETIONS} completions, but none that was forgotten."
    )
