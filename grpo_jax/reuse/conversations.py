"""Follows a conversation from one request to the next, by the links that `links.py` describes.

`Conversations` keeps those links in RAM. The proxy keeps them in its ledger, and both use
`find_link` and `next_round` to place a request.
"""

import threading
import time

from grpo_jax.memory.recent import Recent
from grpo_jax.reuse.links import MAX_ALIKE, Link, ReplyDigests, Thread, find_link
from grpo_jax.reuse.tracking import EpisodeState, Round
from grpo_jax.types import Message

_KEYS_PER_REPLY = 3


def next_round(
    thread: Thread, reply: ReplyDigests | None, linked: Round | None, latest: Round | None
) -> Round:
    """Returns the round that a request goes on with, tries again or opens.

    Args:
      reply, linked: the reply that `find_link` found and its round, if any.
      latest: the round of the episode's latest request, if that is known.
    """
    if linked and reply is thread.replies[0]:
        last, goes_on = linked, not thread.opens_round
    elif known := latest or linked:
        last, goes_on = known, known.asked == thread.asked
    else:
        episode = EpisodeState(thread.episode) if thread.episode else EpisodeState()
        return Round(episode, thread.asked)
    if not goes_on:
        return Round(last.episode, thread.asked, last.id)
    return last.again() if last.is_answered else last


class Conversations:
    """Places requests by the latest `size` replies, which it keeps in RAM. Threads may share it."""

    def __init__(self, size: int = 20_000) -> None:
        self._lock = threading.Lock()
        self._links = Recent[list[Link[Round]]](_KEYS_PER_REPLY * size)
        self._latest = Recent[Round](size)  # By the episode's id.

    def follow(self, thread: Thread) -> Round:
        """Returns the round that a request goes on with, tries again or opens."""
        with self._lock:
            link, reply = find_link(thread, self._links) or (None, None)
            if link and reply and link.next is None:
                link.next = reply.next
            latest = self._latest.get(link.episode if link else thread.episode)
            round = next_round(thread, reply, link.round if link else None, latest)
            return self._latest.keep(round.episode.id, round)

    def note_reply(self, thread: Thread, round: Round, message: Message) -> ReplyDigests:
        """Notes a reply before the agent has it, and returns the digests that lead to its round."""
        reply = thread.answered_by(message)
        with self._lock:
            round.is_answered = not message.tool_calls
            round.replied = max(time.time(), round.replied + 1e-6)  # Hosts' clocks may differ.
            self._latest.keep(round.episode.id, round)
            known = self._links.get(reply.keys[0], ())
            # A stream reports its reply more than once.
            if not any(link.round is round and link.next is None for link in known):
                link = Link(round, round.episode.id, bool(round.previous), reply.likeness)
                for key in reply.keys:
                    self._links.keep(key, [*self._links.get(key, ())[1 - MAX_ALIKE :], link])
        return reply

    def latest(self, episode: str) -> Round | None:
        """Returns the round of an episode's latest request or reply, if it is still in RAM."""
        return self._latest.get(episode)

    def episode_of(self, thread: Thread) -> str:
        """Returns the id of the episode that `follow` would go on with, or "" for a new one."""
        with self._lock:
            found = find_link(thread, self._links)
            return found[0].episode if found else thread.episode
