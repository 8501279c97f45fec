"""Keeps the Responses that memory wrote in the store, as a provider keeps its own.

The provider has never seen them, so a request that refers to one is written out in full. Every
function here waits for the database.
"""

from collections.abc import Collection
from typing import Any

from grpo_jax.memory.held import RESPONSE, HeldText
from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import Redact, redacted_data
from grpo_jax.reuse.tracking import EpisodeState
from grpo_jax.serving.drafts import hold
from grpo_jax.serving.responses_wire import KeptResponse

MAX_KEPT, MAX_DAYS = 100_000, 30

_NOT_TEXT = ("id", "call_id", "type", "role", "status", "phase", "name")
_ECHOED_TEXT = ("instructions", "metadata", "text", "tools")


def keep(reuse: Reuse, tenant: str, episode: EpisodeState, kept: KeptResponse) -> bool:
    """Stores a response, unless a forget covers it. Returns False if it may not be served.

    That is so if the redaction changes an item, since a later request would then show the model
    another history than the agent has. What the response only echoes is stored redacted.
    """
    items, response = kept.input, dict(kept.response)
    if redact := reuse.redact:
        if any(_is_changed(item, redact) for item in (*items, *response["output"])):
            return False
        response |= {name: redacted_data(response[name], redact) for name in _ECHOED_TEXT}
    key = _key(tenant, response["id"])
    text = HeldText(
        key, RESPONSE, episode.id, episode.partition, episode.entries, [items, response]
    )
    hold(reuse.store, text, episode, kept)
    return True


def find(store: Store, tenant: str, ids: Collection[str]) -> dict[str, KeptResponse]:
    """Returns those of a tenant's responses that are kept, by id."""
    found = store.held.get([_key(tenant, id) for id in ids])
    return {text.data[1]["id"]: KeptResponse(*text.data) for text in found}


def delete(store: Store, tenant: str, id: str) -> None:
    """Deletes one of a tenant's responses."""
    store.held.delete([_key(tenant, id)])


def _key(tenant: str, id: str) -> str:
    return digest([tenant, id])


def _is_changed(item: Any, redact: Redact) -> bool:
    texts = {name: value for name, value in item.items() if name not in _NOT_TEXT}
    return redacted_data(texts, redact) != texts
