"""Keeps a `MemoryClient`'s latest completions, so that each can be rated and explained by id."""

import collections
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.reuse.engine import Origin, Reuse
from grpo_jax.reuse.recall import Decision
from grpo_jax.reuse.requests import Request
from grpo_jax.types import InputError, Message

_MAX_COMPLETIONS = 10_000
_MIN_UNIQUE_LENGTH = 20  # A shorter id may have been given before, even to another process.


@dataclass(eq=False)
class Completion:
    """One request that memory considered.

    Attributes:
      reply: set once it is whole.
      entry: its id in the store. An episode that may go on is stored only when it is rated.
      early_reward: a rating that came before the end of its stream.
    """

    request: Request
    decision: Decision
    origin: Origin
    reply: Message | None = None
    entry: str | None = None
    early_reward: float | None = None
    storing: threading.Lock = field(default_factory=threading.Lock)


class Completions:
    """Threads may share it."""

    def __init__(self, reuse: Reuse) -> None:
        self._reuse, self._lock, self._sweeping = reuse, threading.Lock(), threading.Lock()
        # None is for a request that went straight to the model.
        self._by_id = collections.OrderedDict[str, Completion | None]()
        self._forgotten: set[str] = set()  # Those of `_by_id` whose text has been dropped.
        self._origins = collections.OrderedDict[str, Origin]()  # By `_link`.
        self._forgets, self._ids_repeat = reuse.store.forgets, False

    def origin_of(self, request: Request) -> Origin:
        """Returns the origin of the episode that this request begins or goes on with."""
        self.drop_forgotten()
        link = _link(request)
        origin = self._origins.get(link or "") or Origin(self._reuse.store.forgets)
        origin.place(request)
        self._keep_origin(link, origin)
        return origin

    def add(self, given_id: Any, completion: Completion | None) -> str:
        """Returns the completion's id: the provider's, with a suffix if that may not be unique."""
        id = str(given_id or "chatcmpl")
        with self._lock:
            self._ids_repeat |= id in self._by_id
            if self._ids_repeat or len(id) < _MIN_UNIQUE_LENGTH:
                id += f"-{secrets.token_hex(12)}"
            self._by_id[id] = completion
            if len(self._by_id) > _MAX_COMPLETIONS:
                self._forgotten.discard(self._by_id.popitem(last=False)[0])
        return id

    def set_reply(self, completion: Completion, reply: Message | None) -> None:
        """Notes the reply so far. One that is broken, refused or empty is never stored."""
        is_whole = reply and not reply.truncated and (reply.content or reply.tool_calls)
        completion.reply = reply if is_whole else None
        if reply and not _link(completion.request):
            self._keep_origin(_link(completion.request, reply), completion.origin)

    def finish(self, id: str, completion: Completion) -> None:
        """Stores the episode if this reply answered it, or has been rated."""
        reply, reward = completion.reply, completion.early_reward
        if completion.origin.check(self._reuse.store, (completion.request, reply)):
            self._drop(id)
        elif reply and reward is not None:
            self.rate(id, reward)
        elif reply and not reply.tool_calls:
            self._store(completion, reply)

    def rate(self, id: str, reward: float) -> None:
        if isinstance(reward, str) or not 0 <= reward <= 1:
            raise InputError(f"A reward is a number from 0 to 1, not {reward!r}.")
        if (completion := self.find(id)) is None:
            return
        completion.early_reward = None if completion.reply else reward
        if completion.reply:
            if (entry := self._store(completion, completion.reply)) is None:
                raise _unknown(id)
            self._reuse.feedback(entry, reward)

    def find(self, id: str) -> Completion | None:
        """Returns None for a request that went straight to the model. Raises `InputError`."""
        self.drop_forgotten()
        with self._lock:
            if id not in self._by_id or id in self._forgotten:
                raise _unknown(id)
            return self._by_id[id]

    def drop_forgotten(self) -> None:
        """Lets go of the text that any process has forgotten."""
        store = self._reuse.store
        with self._sweeping:
            self._reuse.drop_forgotten()
            if (forgets := store.forgets) == self._forgets:
                return
            with self._lock:
                held = {id: completion for id, completion in self._by_id.items() if completion}
            gone = {
                (c.origin.partition, c.request.query)
                for c in held.values()
                if c.origin.check(store, (c.request, c.reply))
            }
            for id, c in held.items():
                # Rating an abandoned opening of the same query would store that query again.
                is_opening = c.reply and c.reply.tool_calls and not c.entry
                is_same = (c.origin.partition, c.request.query) in gone
                if c.origin.is_forgotten or (is_opening and is_same):
                    self._drop(id)
            self._forgets = forgets

    def _store(self, completion: Completion, reply: Message) -> str | None:
        with completion.storing:  # A reply that was recorded twice would count as given twice.
            if completion.entry is None:
                completion.entry = completion.origin.record(self._reuse, completion.request, reply)
            return completion.entry

    def _drop(self, id: str) -> None:
        with self._lock:
            if id in self._by_id:
                self._by_id[id] = None
                self._forgotten.add(id)

    def _keep_origin(self, link: str | None, origin: Origin) -> None:
        with self._lock:
            if link:
                self._origins[link] = origin
                self._origins.move_to_end(link)
            if len(self._origins) > _MAX_COMPLETIONS:
                self._origins.popitem(last=False)


def _link(request: Request, *later: Message) -> str | None:
    """Returns a key that all requests of an episode share, from its first calls on."""
    calls = next((m.tool_calls for m in (*request.messages, *later) if m.tool_calls), None)
    asker = [request.context.get(name) for name in ("client.tenant", "user")]
    return digest([asker, request.query, calls[0].id]) if calls else None


def _unknown(id: str) -> InputError:
    return InputError(
        f"The memory knows no completion {id!r}. It keeps the latest {_MAX_COMPLETIONS},"
        " but none that was forgotten."
    )
