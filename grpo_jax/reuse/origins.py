"""Lets `forget` reach the text of an episode that is held in RAM, and keeps it out of the store."""

from dataclasses import dataclass
from typing import Any

from grpo_jax.memory.forgetting import WasForgotten
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import partition_key
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.requests import Request
from grpo_jax.types import Message


@dataclass(eq=False)
class Origin:
    """Says which forgets apply to an episode. All its turns share one, so they go together.

    Attributes:
      since: `Store.forgets` when the episode began. An agent resends the whole history at each
        turn, so every later forget applies to every turn.
      partition: that of its requests.
      entries: the ids of the entries that it was stored as, or served from.
    """

    since: int
    partition: str = ""
    entries: tuple[str, ...] = ()
    is_forgotten: bool = False

    def place(self, request: Request) -> None:
        """Sets the partition from the episode's first request."""
        if not self.partition:
            prompt = PromptValues(request.messages)
            self.partition = partition_key(request.context, prompt, request.tools, request.model)

    def add_entry(self, id: str | None) -> None:
        if id and id not in self.entries:
            self.entries += (id,)

    def check(self, store: Store, data: Any) -> bool:
        """Returns whether the episode is forgotten, given `data` that holds some of its text."""
        if not self.is_forgotten:
            gone = store.forgotten_since(self.since)
            if gone.covers(data, self.partition, self.entries):
                self.is_forgotten = True
        return self.is_forgotten

    def record(self, reuse: Reuse, request: Request, reply: Message) -> str | None:
        """Stores the episode as this reply ends it. Returns its id, or None if it is forgotten."""
        if self.check(reuse.store, (request, reply)):
            return None
        try:
            trajectory = request.ended_by(reply)
            id = reuse.record(trajectory, request.model, request.context, since=self.since)
        except WasForgotten:
            self.is_forgotten = True
            return None
        self.add_entry(id)
        return id
