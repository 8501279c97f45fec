"""Decides, on the host, which requests run on which device and which pages they use.

A row is one distinct sequence, and its members are the requests that have sampled it so far. They
share its forward pass until they draw different tokens, and then the row splits.

A request is admitted when its prompt fits, and takes more pages as it writes. When they run out,
the youngest row is pre-empted: its members wait again, and later go on from what they had written.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from grpo_jax.sampling.drafts import Drafter, Guess, as_text
from grpo_jax.sampling.pages import PagePool


@dataclass(eq=False)
class SamplingRequest:
    """Holds a prompt to continue, and the `ids` and `logprobs` that the sampler has added."""

    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float = 1.0
    seed: int = 0
    forced: tuple[int, ...] = ()  # Tokens to score rather than draw.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    priority: int | None = None  # How much of the prompt was cached when it first had to wait.

    @property
    def budget(self) -> int:
        """Returns how many more tokens may be sampled."""
        return 0 if self.stopped else self.max_tokens - len(self.ids)


@dataclass(eq=False)
class Row:
    """Holds one distinct sequence, and the requests that share it."""

    members: list[SamplingRequest]
    text: str  # Its tokens, as `as_text` gives them.
    pages: list[int]
    cached: int  # How many of its tokens have been computed. After prefill, all but the last.
    draft: list[Guess] = field(default_factory=list)

    @property
    def budget(self) -> int:
        """Returns the most tokens that any member may still sample."""
        return max(member.budget for member in self.members)

    def tokens(self, start: int, end: int | None = None) -> list[int]:
        """Returns the tokens from `start` up to `end`."""
        return list(map(ord, self.text[start:end]))


@dataclass
class Shard:
    """Holds the pages and the rows, oldest first, of one data-parallel shard."""

    pool: PagePool
    rows: list[Row] = field(default_factory=list)

    @property
    def members(self) -> int:
        """Returns the number of requests under way here."""
        return sum(len(row.members) for row in self.rows)

    def keep(self, requests: set[SamplingRequest]) -> None:
        """Drops every member that is not among `requests`, and the rows that this leaves empty."""
        for row in self.rows:
            row.members = [member for member in row.members if member in requests]
            if not row.members:
                self.pool.release(row.pages)
        self.rows = [row for row in self.rows if row.members]

    def reserve(self, counts: dict[Row, int]) -> int:
        """Makes room for each row's count of tokens. Returns how many requests it pre-empted."""
        preempted = done = 0
        while done < len(self.rows):
            row = self.rows[done]
            if self.pool.reserve(row.pages, row.cached, counts[row]):
                done += 1
            else:
                youngest = self.rows.pop()
                self.pool.release(youngest.pages)
                preempted += len(youngest.members)
        return preempted

    def extend(
        self, row: Row, inputs: Sequence[int], written: Sequence[tuple[int, ...]], drafter: Drafter
    ) -> list[Row]:
        """Returns the rows that `row` becomes once each member has `written` its new tokens.

        `inputs` are the tokens that were computed. Those past the longest reply are dropped.
        """
        self.pool.record(row.pages, row.cached, inputs[: max(map(len, written))])
        branches: dict[tuple[int, ...], list[SamplingRequest]] = {}
        for member, tokens in zip(row.members, written, strict=True):
            branches.setdefault(tokens, []).append(member)
        rows = []
        for tokens, members in branches.items():
            text, cached = drafter.learn(row.text, row.draft, tokens), row.cached + len(tokens)
            if members := [member for member in members if member.budget]:
                pages = row.pages[: math.ceil(cached / self.pool.size)]
                rows.append(Row(members, text, pages, cached))
        if len(rows) != 1 or len(rows[0].pages) != len(row.pages):
            for branch in rows:
                self.pool.hold(branch.pages)
            self.pool.release(row.pages)
        return rows


def admit(shards: Sequence[Shard], requests: Sequence[SamplingRequest], max_batch: int) -> None:
    """Gives rows to the waiting requests that fit, with at most `max_batch` on each shard."""
    running = {member for shard in shards for row in shard.rows for member in row.members}
    if len(running) == len(shards) * max_batch:
        return
    alike: dict[tuple[tuple[int, ...], float], list[SamplingRequest]] = {}
    for request in requests:
        if request not in running and request.budget:
            key = request.prompt + tuple(request.ids), request.temperature
            alike.setdefault(key, []).append(request)
    for (tokens, _), (first, *_) in alike.items():
        if first.priority is None:
            first.priority = max(shard.pool.match(tokens)[1] for shard in shards)
    # Episodes under way go first, so that their cache is not evicted for a new one.
    for (tokens, _), members in sorted(alike.items(), key=lambda kv: -(kv[1][0].priority or 0)):
        while members:
            if not (taken := _start_row(shards, tokens, members, max_batch)):
                return
            members = members[taken:]


def _start_row(
    shards: Sequence[Shard], tokens: tuple[int, ...], members: list[SamplingRequest], max_batch: int
) -> int:
    """Starts a row on the shard that will have it done soonest. Returns how many members it took.

    A shard's cost is the prompt that it would have to compute, and half of it again for each row
    that is running there. So an episode stays with its cache, and new groups spread out.
    """
    offers = []
    for shard in shards:
        if (seats := max_batch - shard.members) > 0:
            pages, cached = shard.pool.match(tokens[:-1])
            cost = (len(tokens) - cached) + len(tokens) * (1 - seats / max_batch) / 2
            offers.append(((cost, -seats), shard, seats, pages, cached))
    for _, shard, seats, pages, cached in sorted(offers, key=lambda offer: offer[0]):
        pool, row = shard.pool, Row(members[:seats], as_text(tokens), pages, cached)
        # With a page to spare for each request, the next pass does not pre-empt this one at once.
        spare = shard.members + len(row.members) if shard.rows else 0
        missing = tokens[cached:-1]
        pool.hold(pages)
        if pool.reserve(pages, cached, len(missing), spare) if missing else spare <= pool.available:
            if missing:
                pool.record(pages, cached, missing)
            shard.rows.append(row)
            return len(row.members)
        pool.release(pages)
    return 0
