"""Reduces a request to the digests that link it to an earlier reply, and finds that link.

A conversation is one episode, and each of its user messages opens a `Round`. A request names its
conversation in `x-conversation-id`, or else is known by the latest reply in its history, which
went through here. Nothing older than that reply has to match, so the history may be trimmed or
summarised, and the system prompt may change. They only decide between conversations that were
given the same reply.

Everything here is ids and digests, and none of it is anyone's text.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from grpo_jax.memory.records import digest
from grpo_jax.types import Message, ToolCall

CONVERSATION_HEADER = "x-conversation-id"

_Place = TypeVar("_Place")

MAX_ALIKE = 256  # Replies under one key, as when many users are told "Hello".
_REPLIES_TRIED = 3  # The agent may have edited the last ones, or taken them from elsewhere.
# In characters: a reply that is matched without the user's message before it, and one that is
# unlikely to stand in a history by chance. A call's id is that unlikely from nine.
_MIN_ALONE, _MIN_TELLING, _MIN_TELLING_ID = 6, 40, 9
_CLOCK = re.compile(r"\d?\d:\d\d(?::\d\d)?(?:\.\d+)?")


class Likeness(NamedTuple):
    """Holds digests of a reply and what led up to it, in the order in which they break a tie."""

    calls: str  # Their tools and arguments, since some providers give every call the same id.
    history: str  # All the user's messages.
    last_said: str
    prompt_but_clock: str
    prompt: str


class ReplyDigests(NamedTuple):
    """Describes a reply, alike when it is given and when a later history holds it."""

    keys: tuple[str, ...]  # The most specific comes first.
    likeness: Likeness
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
        self.replies: list[ReplyDigests] = []
        for at in turns[: -_REPLIES_TRIED - 1 : -1]:
            calls = list(map(_read_call, spoken[at].get("tool_calls") or ()))
            reply = self._describe(_text(spoken[at]), calls, sum(i < at for i in users))
            # A tool may give another result when a turn is tried again.
            after = [] if calls else [_text(message) for message in spoken[at + 1 : at + 2]]
            self.replies.append(reply._replace(next=digest(after)))

    def answered_by(self, reply: Message) -> ReplyDigests:
        """Returns a reply to this request, as the conversation's next request will describe it."""
        return self._describe(_unspaced(reply.content), reply.tool_calls, len(self._said))

    def _describe(self, text: str, calls: Sequence[ToolCall], user_messages: int) -> ReplyDigests:
        """Returns the digests of a reply that came after so many user messages.

        Calls are known by their ids, since frameworks rewrite arguments and drop remarks.
        """
        mark, said = "".join(sorted(call.id for call in calls)) or text, self._said[:user_messages]
        made = digest([[call.name, _unspaced(call.arguments)] for call in calls])
        likeness = Likeness(made, digest(said), "".join(said[-1:]), *self._prompts)
        alone = digest([self._caller, mark])
        keys = [digest([alone, likeness]), digest([alone, likeness.last_said])]
        keys += [alone] * (len(mark) >= _MIN_ALONE)
        is_telling = len(mark) >= (_MIN_TELLING_ID if calls else _MIN_TELLING)
        return ReplyDigests(tuple(keys), likeness, is_telling)


@dataclass(eq=False, slots=True)
class Link(Generic[_Place]):
    """Ties a reply to its round.

    Attributes:
      round: the round, or where it is stored.
      episode: the id of the round's episode.
      is_later: whether the round follows another.
      next: `ReplyDigests.next` of the first request that went on from the reply, or None.
    """

    round: _Place
    episode: str
    is_later: bool
    likeness: Likeness
    next: str | None = None


def find_link(
    thread: Thread, by_key: Mapping[str, Sequence[Link[_Place]]]
) -> tuple[Link[_Place], ReplyDigests] | None:
    """Returns the link that a request goes on from, and the reply in its history that has it.

    `by_key` has the links under the keys of the thread's replies, oldest first.
    """
    by_reply = [
        [
            link
            for key in reply.keys
            for link in reversed(by_key.get(key, ()))
            if thread.episode in ("", link.episode)
        ]
        for reply in thread.replies
    ]
    matches = Counter(id for links in by_reply for id in {link.episode for link in links})
    for reply, links in zip(thread.replies, by_reply, strict=True):
        # A conversation that was given more of these replies comes before any other.
        most = max((matches[link.episode] for link in links), default=0)
        links = [link for link in links if matches[link.episode] == most]
        if link := _choose(links, reply, reply is thread.replies[0]):
            return link, reply
    return None


def _choose(
    links: Sequence[Link[_Place]], reply: ReplyDigests, is_latest: bool
) -> Link[_Place] | None:
    """Returns the link of the conversation that a reply in a history came from, or None.

    Of those that are most alike, the newest that still awaits a request is taken, and then one
    whose request this repeats. A second, different request goes on from the same reply only if
    the match is no coincidence: a few-shot prompt may hold "positive" as the model once said it,
    and an agent may open every conversation with a greeting that the model once wrote.
    Failing all that, a less alike link that awaits a request is taken.
    """

    def score(link: Link[_Place]) -> list[bool]:
        return list(map(_agrees, reply.likeness, link.likeness))

    best = max(map(score, links), default=None)
    alike = [link for link in links if score(link) == best]
    for wanted in (None, reply.next) if is_latest else (reply.next,):
        if found := next((link for link in alike if _agrees(wanted, link.next)), None):
            return found
    if len({link.episode for link in alike}) == 1:
        theirs, ours = alike[0].likeness, reply.likeness
        has_same_question = ours.last_said and _agrees(ours.last_said, theirs.last_said)
        is_later = _agrees(ours.history, theirs.history) and alike[0].is_later
        if (reply.is_telling and has_same_question) or is_later:
            return alike[0]
    return max((link for link in links if link.next is None), key=score, default=None)


def _agrees(ours: str | None, stored: str | None) -> bool:
    """Returns whether two digests are equal, as far as a forget has left the stored one."""
    return stored in (ours, ours and ours[:1])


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
