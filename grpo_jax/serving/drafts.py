"""Holds each turn in the store as a draft, and makes an entry of a round's last one.

A draft is the redacted entry that a round would be if it ended with this reply. It is written
before the agent has the reply, needs no embedding, and serves nothing. Any process can then make it
an entry: when the round is answered or rated, or has been quiet for 30 s, since a round may end at
a tool call. Every function here waits for the database.
"""

import contextlib
import time
from typing import Any, NamedTuple

from grpo_jax.memory.forgetting import WasForgotten
from grpo_jax.memory.held import DRAFT, RESPONSE, HeldText
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import SERVED, UNRATED
from grpo_jax.reuse.tracking import EpisodeState
from grpo_jax.serving.ledger import Ledger, Receipt
from grpo_jax.types import Entry

QUIET_SECONDS = 30
_SWEPT_AT_ONCE = 500


class Draft(NamedTuple):
    """Holds an entry that is not yet stored, its episode's id, and `EpisodeState.since`."""

    entry: Entry
    episode: str
    since: int | None

    def promote(self, store: Store) -> None:
        """Stores the entry, unless a forget covers it. A second time changes nothing."""
        with contextlib.suppress(WasForgotten):
            store.add(self.entry, since=self.since)
            store.sketches.link(self.episode, [self.entry.id])


def hold(store: Store, text: HeldText, episode: EpisodeState, unredacted: Any) -> None:
    """Holds some of an episode's text in the store, or marks the episode as forgotten."""
    forgets = episode.since or 0
    while not episode.is_forgotten and not store.held.put(text, forgets):
        forgets = store.forgets
        episode.check_forgotten(store, unredacted)


def write(store: Store, round: str, entry: Entry, episode: EpisodeState, unredacted: Any) -> None:
    """Holds an entry as a draft of the round with this id."""
    data = [entry.query, entry.payload, entry.kind == SERVED, episode.since]
    text = HeldText(
        f"{round} {entry.id}", DRAFT, episode.id, entry.partition, episode.entries, data
    )
    hold(store, text, episode, unredacted)


def promote(store: Store, receipt: Receipt) -> None:
    """Makes an entry of a round's latest draft, if that is still to be done."""
    if receipt.entry and not store.holds(receipt.entry):
        for text in store.held.get([f"{receipt.branch} {receipt.entry}"]):
            query, payload, is_served, since = text.data
            kind = SERVED if is_served else UNRATED
            entry = Entry(text.partition, kind, query, payload, 0.0, receipt.entry)
            Draft(entry, text.owner, since).promote(store)


def sweep(store: Store, ledger: Ledger, seconds: float = QUIET_SECONDS) -> None:
    """Deletes the drafts that are this old, after it has promoted each that is its round's last."""
    while keys := store.held.oldest(DRAFT, time.time() - seconds, _SWEPT_AT_ONCE):
        drafts = {tuple(key.split()) for key in keys}
        receipts = ledger.receipts({branch for branch, _ in drafts})
        last = [receipt for receipt in receipts if (receipt.branch, receipt.entry) in drafts]
        stored = store.kinds_of(str(receipt.entry) for receipt in last)
        for receipt in last:
            if receipt.entry not in stored:
                promote(store, receipt)
        # Until now a forget of the entry has found its episode's Responses through the draft.
        store.held.add_entries(RESPONSE, [(r.episode, str(r.entry)) for r in last])
        store.held.delete(keys)
        if len(keys) < _SWEPT_AT_ONCE:
            return
