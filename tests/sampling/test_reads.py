"""Counts the pages that the attention fetches in a pass of decoding, and checks its output."""

import collections
import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special

from grpo_jax.sampling import cache, layout
from grpo_jax.sampling.pages import PADDING_PAGE
from grpo_jax.sampling.reads import Tiling
from grpo_jax.sampling.scheduler import Row
from tests import tiny
from tests.sampling.kernels import paged_in_xla

SIZES = layout.Sizes(cache_slots=512, context=48, max_batch=48, page_size=4, block=16)
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 8
SYSTEM_PAGE = 1


def groups():
    """Returns 95 tokens under one first page: groups of 3 and 16, then 8, 8 and 1 with drafts."""
    fresh, runs = itertools.count(SYSTEM_PAGE + 1), []
    for rows, tokens, prefix_pages in [(3, 1, 2), (16, 1, 7), (8, 3, 5), (8, 6, 3), (1, 4, 0)]:
        prefix = [SYSTEM_PAGE, *itertools.islice(fresh, prefix_pages)]
        for i in range(rows):
            position = len(prefix) * SIZES.page_size + i % 5
            own = (position + tokens - 1) // SIZES.page_size + 1 - len(prefix)
            row = Row([], "", [*prefix, *itertools.islice(fresh, own)], position)
            runs.append(layout.Run(row, position, [0] * tokens))
    return runs


@pytest.fixture
def fetched(monkeypatch):
    """Counts each page that either kernel is asked for, as the program runs."""
    counts, gather = collections.Counter(), cache._gather

    def count(pages):
        counts.update(page for page in np.ravel(pages).tolist() if page != PADDING_PAGE)

    def counted_gather(pools, pages):
        jax.debug.callback(count, pages)
        return gather(pools, pages)

    def counted_cudnn(q, keys, values, bias, pages, lengths):
        jax.debug.callback(count, pages)
        return paged_in_xla(q, keys, values, bias, pages, lengths)

    monkeypatch.setattr(cache, "_gather", counted_gather)
    monkeypatch.setattr(cache, "_cudnn_paged", counted_cudnn)
    return counts


def check_a_pass(runs, tiling, kernel, window=None):
    """Runs one layer's attention, and compares each token's output with plain attention."""
    rng, size = np.random.default_rng(0), SIZES.page_size
    q, k, v = (
        rng.standard_normal((1, tiling.tokens, heads, HEAD_SIZE), np.float32)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    pools = tuple(rng.standard_normal((2, SIZES.pages + 1, KV_HEADS, size, HEAD_SIZE), np.float32))
    placed = layout.place(runs, tiling, SIZES)

    def attend(inputs, *arrays):
        mesh = tiny.one_device()
        return cache.PagedAttention.over(inputs, mesh, kernel, tiling, size, q.dtype, window)(
            *arrays
        )

    inputs = layout.inputs([placed], tiling, SIZES)
    (out,), pools = jax.device_get(jax.jit(attend)(inputs, q, k, v, pools))
    jax.effects_barrier()
    assert np.isfinite(out).all()
    for run in placed:
        keys, values = (
            np.concatenate(pool[run.row.pages], axis=1).repeat(HEADS // KV_HEADS, axis=0)
            for pool in pools
        )
        for i in range(len(run.tokens)):
            end, token = run.position + i + 1, run.offset + i
            seen = slice(max(end - (window or end), 0), end)
            scores = np.einsum("he,hse->hs", q[0, token], keys[:, seen]) * HEAD_SIZE**-0.5
            expected = np.einsum("hs,hse->he", special.softmax(scores, -1), values[:, seen])
            np.testing.assert_allclose(out[token], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "platform", "window"),
    [
        ("xla", "cpu", None),
        ("xla", "cpu", 6),
        ("xla", "gpu", None),
        ("xla", "tpu", None),
        ("cudnn", "gpu", None),
        ("cudnn", "gpu", 6),
    ],
)
def test_a_pass_reads_each_page_once(kernel, platform, window, fetched, monkeypatch):
    monkeypatch.setattr(layout, "_MAX_SCORES", 20_000)  # So that a fixed loop has several turns.
    runs, tilings = groups(), replace(SIZES, kernel=kernel).decode_tilings(platform)
    tiling = next(t for t in tilings if layout.fits(runs, layout.place(runs, t, SIZES), t))
    check_a_pass(runs, tiling, kernel, window)
    assert fetched == dict.fromkeys((page for run in runs for page in run.row.pages), 1)


def test_the_count_sees_a_prefix_that_each_tile_reads_again(fetched):
    check_a_pass(groups(), Tiling(tokens=96, tile=8, reads=96, pieces=1), "xla")
    assert fetched[SYSTEM_PAGE] == 12
