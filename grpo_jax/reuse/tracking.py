"""Holds the engine's records of work under way.

An episode is a whole conversation. A round is one user message and the turns that answer it, and an
exchange is one request and its reply. Only an exchange holds anyone's text.
"""

import secrets
import threading
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse import Mode
from grpo_jax.reuse.handover import Provider
from grpo_jax.reuse.reasons import LOOK_UP
from grpo_jax.reuse.recall import Decision, Offer, declined
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.reuse.steps import read_turn, turn_key
from grpo_jax.types import Message

_MIN_UNIQUE_LENGTH = 20
_MAX_ENTRIES = 1024  # Of one episode, since a caller may use one conversation id for ever.
_MAX_ANSWERS = 256


@dataclass(eq=False)
class EpisodeState:
    """Holds what all turns of one episode share. It holds none of the conversation's text.

    Attributes:
      id: names the episode, and fixes its random draws.
      since: `Store.forgets` at its first request. An agent resends the whole history at each
        turn, so every later forget applies to every turn.
      partition: that of its first request.
      entries: the ids of the entries that it was stored as, or served from.
      example: the id of the entry that the model is shown, if one has been chosen.
      example_at: the index of the user message that carries it.
      is_audited: whether its turns go to the model as a check. None until that has been drawn.
      mode: whether the rollout lets memory serve it.
      findings: which of "checked", "wrong" and "wrong_calls" it has been counted as.
      answers: the `Provider.answers` that memory has served in it, for another process.
      lookups: `Lookups.state_of` it, for another process.
    """

    id: str = field(default_factory=lambda: f"traj_{uuid.uuid4().hex}")
    since: int | None = None
    partition: str = ""
    entries: tuple[str, ...] = ()
    is_forgotten: bool = False
    example: str | None = None
    example_at: int = 0
    is_audited: bool | None = None
    mode: Mode = "live"
    findings: frozenset[str] = frozenset()
    answers: tuple[str, ...] = ()
    lookups: Mapping[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the state as JSON data, without its id."""
        data = vars(self) | {"findings": sorted(self.findings)}
        del data["id"]
        return data

    @classmethod
    def from_json(cls, id: str, data: Mapping[str, Any]) -> "EpisodeState":
        """Returns the state that `to_json` gave."""
        state = cls(id, **data)
        state.entries, state.answers = tuple(state.entries), tuple(state.answers)
        state.findings = frozenset(state.findings)
        return state

    def draw(self, purpose: str) -> float:
        """Returns a number from 0 to 1 that is the same at every turn, even after a restart."""
        return int(digest([purpose, self.id]), 16) / 16**24

    def add_entry(self, id: str | None) -> None:
        """Notes an entry whose erasure also erases this episode."""
        if id and id not in self.entries:
            self.entries = (*self.entries[1 - _MAX_ENTRIES :], id)

    def add_answer(self, mark: str) -> None:
        """Notes an answer that memory has served."""
        self.answers = (*self.answers[1 - _MAX_ANSWERS :], mark)

    def check_forgotten(self, store: Store, text: Any) -> bool:
        """Returns whether a forget covers the episode, given data that holds some of its text."""
        if not self.is_forgotten and self.since is not None:
            forgotten = store.forgotten_since(self.since)
            if forgotten.covers(text, self.partition, self.entries):
                self.is_forgotten = True
        return self.is_forgotten


@dataclass(eq=False)
class Round:
    """Holds one attempt at answering one user message. It is stored and rated as one entry.

    Attributes:
      asked: a digest of the user's message. Attempts at one message share it and `previous`.
      previous: the id of the round that this one follows, or None for the first.
      tool_choice: its first request's, as JSON, or empty if that had none.
      is_answered: whether its latest reply made no call.
      replied: when it got its latest reply, or 0 if it has had none.
      is_rated: whether it has a rating of its own.
      entry: the id of the entry that its latest whole reply makes, in the proxy.
    """

    episode: EpisodeState
    asked: str = ""
    previous: str | None = None
    tool_choice: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_answered: bool = False
    replied: float = 0.0
    is_rated: bool = False
    entry: str | None = None

    def again(self) -> "Round":
        """Returns another attempt at the same message, since each reply has its own rating."""
        return Round(self.episode, self.asked, self.previous, self.tool_choice)


class ShownExample(NamedTuple):
    """Holds an example's text, and which of the request's user messages it is appended to."""

    user_message: int
    text: str


@dataclass(eq=False)
class Exchange:
    """Holds one request, memory's decision on it, and the reply.

    Attributes:
      provider: what is known of the model's provider, if it is a remote one.
      withheld: what memory would have served but for an audit or shadow mode, until it has been
        compared with the model's reply.
      example: what the model is to be shown, until the request has been sent.
      reply: set only while the reply is whole.
      is_learned: whether look-ups have learned from the reply.
      stored: the reply that was last stored, and its entry's id or None if it is forgotten.
      storing: held while it is stored.
    """

    request: ChatRequest
    episode: EpisodeState
    provider: Provider | None = None
    decision: Decision = field(default_factory=lambda: declined("memory_failed"))
    withheld: Offer | None = None
    example: ShownExample | None = None
    reply: Message | None = None
    is_learned: bool = False
    stored: tuple[Message, str | None] | None = None
    storing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def text(self) -> tuple[ChatRequest, Message | None]:
        """Returns the data in which a forget looks for its phrase."""
        return self.request, self.reply

    @property
    def is_shadowed(self) -> bool:
        """Returns whether only the rollout has kept memory from serving it, until `compare`.

        Reads that were withheld count only if the model's turn consisted of some of them.
        """
        if self.withheld is None or self.decision.audit:
            return False
        if self.withheld.decision.code != LOOK_UP:
            return True
        ours, theirs = (turn and read_turn(turn) for turn in (self.decision.proposed, self.reply))
        return isinstance(theirs, tuple) and {*turn_key(theirs)} <= {*turn_key(ours or ())}

    def on_reply(self, reply: Message | None) -> None:
        """Takes the reply so far, which later events of a stream may replace or withdraw.

        A reply that is cut short, refused or empty counts as none, so it is never stored or
        compared.
        """
        is_whole = reply and not reply.truncated and (reply.content or reply.tool_calls)
        self.reply = reply if is_whole else None


def may_repeat(completion_id: str) -> bool:
    """Returns whether a provider's id is too short to be trusted as unique without a look-up."""
    return len(completion_id) < _MIN_UNIQUE_LENGTH


def with_suffix(completion_id: str) -> str:
    """Returns a unique form of a repeated id, so that a rating reaches the right episode."""
    return f"{completion_id}-{secrets.token_hex(12)}"
