"""Follows a conversation from one request to the next.

A conversation is one episode, and each of its user messages opens a `Round`. A request names its
conversation in `x-conversation-id`, or else is known by the latest reply in its history, which
went through here. Nothing older than that reply has to match, so the history may be trimmed or
summarised, and the system prompt may change. They only decide between conversations that were
given the same reply.

Everything here is ids and digests, and none of it is anyone's text.
"""

import re
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from grpo_jax.memory.records import digest
from grpo_jax.reuse.handover import Recent
from grpo_jax.reuse.tracking import EpisodeState, Round
from grpo_jax.types import Message, ToolCall

CONVERSATION_HEADER = "x-conversation-id"

_MAX_KEYS, _MAX_EPISODES = 60_000, 20_000
_MAX_ALIKE = 256  # Replies under one key, as when many users are told "Hello".
_REPLIES_TRIED = 3  # The agent may have edited the last ones, or taken them from elsewhere.
# In characters: a reply that is matched without the user's message before it, and one that is
# unlikely to stand in a history by chance. A call's id is that unlikely from nine.
_MIN_ALONE, _MIN_TELLING, _MIN_TELLING_ID = 6, 40, 9
_CLOCK = re.compile(r"\d?\d:\d\d(?::\d\d)?(?:\.\d+)?")


class _Likeness(NamedTuple):
    """Holds digests of a reply and what led up to it, in the order in which they break a tie."""

    calls: str  # Their tools and arguments, since some providers give every call the same id.
    history: str  # All the user's messages.
    last_said: str
    prompt_but_clock: str
    prompt: str


class _Reply(NamedTuple):
    """Describes a reply, alike when it is given and when a later history holds it."""

    keys: tuple[str, ...]  # The most specific comes first.
    likeness: _Likeness
    is_telling: bool
    next: str = ""  # A digest of the message that follows it in the history.


class Thread:
    """Holds the digests by which one request is placed in its conversation.

    Args:
      tenant: whose request it is. No key matches across tenants, or across `user`s.
      user: `requests.user_of` the request.
      messages: the history, as the messages of a chat completions request.
      conversation_id: the caller's own name for the conversation, if it gave one.

    Attributes:
      episode: the id of the episode, if the caller has named the conversation.
      asked: a digest of the latest user message, and of the message before it.
      opens_round: whether the user has spoken since the latest reply.
      replies: the latest replies in the history, newest first.
    """

    def __init__(
        self,
        tenant: str,
        user: Sequence[str] = (),
        messages: Sequence[Mapping[str, Any]] = (),
        conversation_id: str = "",
    ) -> None:
        self._caller = digest([tenant, user])
        self.episode = f"traj_{digest([self._caller, conversation_id])}" if conversation_id else ""
        is_prompt = [message["role"] in ("system", "developer") for message in messages]
        prompt = "".join(_text(m) for m, found in zip(messages, is_prompt, strict=True) if found)
        self._prompts = digest(_CLOCK.sub("", prompt)), digest(prompt)
        spoken = [m for m, found in zip(messages, is_prompt, strict=True) if not found]
        users = [i for i, message in enumerate(spoken) if message["role"] == "user"]
        turns = [i for i, message in enumerate(spoken) if message["role"] == "assistant"]
        self._said = [digest(_text(spoken[i])) for i in users]
        last = users[-1] if users else 0
        self.asked = digest([_text(message) for message in spoken[max(last - 1, 0) : last + 1]])
        self.opens_round = not turns or last > turns[-1]
        self.replies: list[_Reply] = []
        for at in turns[: -_REPLIES_TRIED - 1 : -1]:
            calls = list(map(_read_call, spoken[at].get("tool_calls") or ()))
            reply = self._describe(_text(spoken[at]), calls, sum(i < at for i in users))
            # A tool may give another result when a turn is tried again.
            after = [] if calls else [_text(message) for message in spoken[at + 1 : at + 2]]
            self.replies.append(reply._replace(next=digest(after)))

    def answered_by(self, reply: Message) -> _Reply:
        """Returns a reply to this request, as the conversation's next request will describe it."""
        return self._describe(_unspaced(reply.content), reply.tool_calls, len(self._said))

    def _describe(self, text: str, calls: Sequence[ToolCall], user_messages: int) -> _Reply:
        """Returns the digests of a reply that came after so many user messages.

        Calls are known by their ids, since frameworks rewrite arguments and drop remarks.
        """
        mark, said = "".join(sorted(call.id for call in calls)) or text, self._said[:user_messages]
        made = digest([[call.name, _unspaced(call.arguments)] for call in calls])
        likeness = _Likeness(made, digest(said), "".join(said[-1:]), *self._prompts)
        alone = digest([self._caller, mark])
        keys = [digest([alone, likeness]), digest([alone, likeness.last_said])]
        keys += [alone] * (len(mark) >= _MIN_ALONE)
        is_telling = len(mark) >= (_MIN_TELLING_ID if calls else _MIN_TELLING)
        return _Reply(tuple(keys), likeness, is_telling)


@dataclass(eq=False, slots=True)
class _Link:
    """Ties a reply to its round. `next` is None until a request has gone on from that reply."""

    round: Round
    likeness: _Likeness
    next: str | None = None


class Conversations:
    """Finds the round that a request belongs to. Threads may share it.

    It keeps the latest replies in RAM. A front end that stores rounds looks up `missing` and calls
    `restore`, so that a conversation also outlasts a restart.
    """

    def __init__(self) -> None:
        self._links, self._lock = Recent[list[_Link]](_MAX_KEYS), threading.Lock()
        self._latest = Recent[Round](_MAX_EPISODES)  # By the episode's id.

    def follow(self, thread: Thread) -> Round:
        """Returns the round that a request goes on with, tries again or opens."""
        with self._lock:
            link, reply = self._find(thread)
            if link and reply and link.next is None:
                link.next = reply.next
            if link and reply is thread.replies[0]:
                last, goes_on = link.round, not thread.opens_round
            else:
                episode = link.round.episode.id if link else thread.episode
                if (latest := self._latest.get(episode, link.round if link else None)) is None:
                    state = EpisodeState(episode) if episode else EpisodeState()
                    return self._latest.keep(state.id, Round(state, thread.asked))
                last, goes_on = latest, latest.asked == thread.asked
            if not goes_on:
                last = Round(last.episode, thread.asked, last.id)
            elif last.is_answered:
                last = last.again()
            return self._latest.keep(last.episode.id, last)

    def note_reply(self, thread: Thread, round: Round, message: Message) -> tuple[str, ...]:
        """Notes a reply before the agent has it, and returns the keys that lead to its round."""
        reply = thread.answered_by(message)
        with self._lock:
            round.is_answered, round.replied = not message.tool_calls, time.time()
            self._latest.keep(round.episode.id, round)
            self._add(reply, round)
        return reply.keys

    def latest(self, episode: str) -> Round | None:
        """Returns the round of an episode's latest request or reply, if it is still in RAM."""
        return self._latest.get(episode)

    def missing(self, thread: Thread) -> list[str]:
        """Returns the names to look up in storage, best first, if RAM cannot place the request."""
        with self._lock:
            if thread.episode:
                return [] if thread.episode in self._latest else [thread.episode]
            if self._find(thread)[0]:
                return []
            return [key for r in thread.replies for key in r.keys if key not in self._links]

    def restore(self, thread: Thread, name: str, round: Round) -> None:
        """Takes back the stored round that one of the `missing` names has led to."""
        with self._lock:
            round.episode = self._latest.keep(round.episode.id, round, replace=False).episode
            if reply := next((reply for reply in thread.replies if name in reply.keys), None):
                self._add(reply, round)

    def _add(self, reply: _Reply, round: Round) -> None:
        known = self._links.get(reply.keys[0], ())
        if any(link.round is round and link.next is None for link in known):
            return  # A stream reports its reply more than once.
        link = _Link(round, reply.likeness)
        for key in reply.keys:
            self._links.keep(key, [*self._links.get(key, ())[1 - _MAX_ALIKE :], link])

    def _find(self, thread: Thread) -> tuple[_Link | None, _Reply | None]:
        by_reply = [self._links_of(reply, thread.episode) for reply in thread.replies]
        matches = Counter(id for links in by_reply for id in {x.round.episode.id for x in links})
        for reply, links in zip(thread.replies, by_reply, strict=True):
            # A conversation that was given more of these replies comes before any other.
            most = max((matches[link.round.episode.id] for link in links), default=0)
            links = [link for link in links if matches[link.round.episode.id] == most]
            if link := _choose(links, reply, reply is thread.replies[0]):
                return link, reply
        return None, None

    def _links_of(self, reply: _Reply, episode: str) -> list[_Link]:
        """Returns a reply's links, newest first, and only those of `episode` if that is given."""
        links = (link for key in reply.keys for link in reversed(self._links.get(key, ())))
        return [link for link in links if episode in ("", link.round.episode.id)]


def _choose(links: Sequence[_Link], reply: _Reply, is_latest: bool) -> _Link | None:
    """Returns the link of the conversation that a reply in a history came from, or None.

    Of those that are most alike, the newest that still awaits a request is taken, and then one
    whose request this repeats. A second, different request goes on from the same reply only if
    the match is no coincidence: a few-shot prompt may hold "positive" as the model once said it,
    and an agent may open every conversation with a greeting that the model once wrote.
    Failing all that, a less alike link that awaits a request is taken.
    """

    def score(link: _Link) -> list[bool]:
        return [ours == theirs for ours, theirs in zip(link.likeness, reply.likeness, strict=True)]

    best = max(map(score, links), default=None)
    alike = [link for link in links if score(link) == best]
    for wanted in (None, reply.next) if is_latest else (reply.next,):
        if found := next((link for link in alike if link.next == wanted), None):
            return found
    if len({link.round.episode.id for link in alike}) == 1:
        theirs, ours = alike[0].likeness, reply.likeness
        has_same_question = ours.last_said and theirs.last_said == ours.last_said
        is_later = theirs.history == ours.history and alike[0].round.previous
        if (reply.is_telling and has_same_question) or is_later:
            return alike[0]
    return max((link for link in links if link.next is None), key=score, default=None)


def _text(message: Mapping[str, Any]) -> str:
    """Returns a message's text without its spacing, which agents trim and frameworks rejoin."""
    content = message.get("content") or ""
    if isinstance(content, list | tuple):
        content = "".join(str(part.get("text") or "") for part in content)
    return _unspaced(str(content))


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    function = call.get("function") or {}
    return ToolCall(str(call.get("id")), str(function.get("name")), str(function.get("arguments")))
