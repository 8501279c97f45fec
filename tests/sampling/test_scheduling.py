"""The sampler's host side under random load, on a device whose cache holds hashes of prefixes."""

import random

import jax
import numpy as np
import pytest

from grpo_jax.models import sharding
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.sampling.scheduler import SamplingRequest
from tests import tiny

STOP = 0


def next_token(prefix, seed):
    """Mostly a function of the last token, so that rows stay together and drafts come true."""
    chance = hash((tuple(prefix), seed)) % 100
    return STOP if chance < 3 else 1 + (prefix[-1] + (chance < 15)) % 5


class CheckedSampler(Sampler):
    """Each slot holds the whole prefix that ends there, and every read of one is checked."""

    def _allocate(self):
        if self._cache is None:
            self._cache = [{} for _ in self._shards]

    def _copy(self, copies):
        for slots, own in zip(self._cache, copies, strict=True):
            places = range(self.sizes.page_size)
            slots.update({(to, i): slots.get((source, i)) for source, to in own for i in places})

    def _run(self, runs, tiling, passes):
        inputs, draws = self._arrays(runs, tiling, passes > 0)
        results = []
        for _ in range(max(passes, 1)):
            prefixes = [
                self._one_shard(slots, tiling, *(x[b] for x in inputs))
                for b, slots in enumerate(self._cache)
            ]
            if draws is not None:
                tokens = np.array(
                    [
                        [
                            next_token(own.get(t) or [1], int(key[1]))
                            for t, key in zip(*wanted, strict=True)
                        ]
                        for own, *wanted in zip(prefixes, draws.source, draws.key, strict=True)
                    ]
                )
                results.append((tokens, np.zeros(tokens.shape)))
                fed = np.take_along_axis(tokens, draws.follow, axis=1)
                inputs = inputs._replace(tokens=fed, positions=inputs.positions + 1)
        return results

    def _one_shard(self, slots, tiling, tokens, positions, rows, tables):
        size, prefixes, reads = self.sizes.page_size, {}, {}
        for t in np.flatnonzero(rows >= 0):
            table, position = [*tables[rows[t]].tolist(), *[0] * 16], int(positions[t])
            if not table[position // size]:
                continue  # A burst has run past this row's budget.
            before = [slots[table[p // size], p % size] for p in range(position)]
            prefix = (*before[-1], int(tokens[t])) if before else (int(tokens[t]),)
            assert before == [prefix[: p + 1] for p in range(position)]
            prefixes[t] = slots[table[position // size], position % size] = prefix
            reads.setdefault(t // tiling.tile, set()).update(table[: position // size + 1])
        assert all(len(pages) <= tiling.reads for pages in reads.values())
        return prefixes


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(6))
def test_every_token_sees_its_own_prefix_and_no_page_is_lost(platform, seed):
    rng = random.Random(seed)
    sizes = Sizes(
        cache_slots=rng.choice([64, 100, 400]),
        context=64,
        max_batch=rng.choice([1, 3, 16]),
        prefill_tokens=rng.choice([8, 32]),
        page_size=rng.choice([1, 4, 16]),
        draft_tokens=rng.choice([0, 3, 7]),
    )
    mesh = sharding.make_mesh(data=1 + seed % 2, devices=jax.devices()[: 1 + seed % 2])
    sampler = CheckedSampler(tiny.DECODER, mesh, sizes, [STOP], platform)
    known, pending, finished = [(1,)], [], 0
    while finished < 60:
        while len(pending) < 20 and rng.random() < 0.7:
            prompt = rng.choice(known)[: rng.randint(1, 50)]
            prompt += tuple(rng.choices(range(1, 6), k=rng.choice([0, 1, 10])))
            pending += [
                SamplingRequest(prompt, rng.randint(1, 64 - len(prompt)), seed=rng.randrange(999))
                for _ in range(rng.choice([1, 4]))
            ]
        if pending and rng.random() < 0.2:
            pending.pop(rng.randrange(len(pending)))  # Cancelled.
        written = sum(len(request.ids) for request in pending)
        sampler.advance(pending)
        assert not pending or sum(len(request.ids) for request in pending) > written
        for request in [request for request in pending if not request.budget]:
            tokens = list(request.prompt)
            for token in request.ids:
                assert token == next_token(tokens, request.seed)
                tokens.append(token)
            assert STOP not in request.ids[:-1]
            pending.remove(request)
            known.append(tuple(tokens))
            finished += 1
    sampler.advance([])
    assert all(shard.pool.available == sizes.pages for shard in sampler._shards)
