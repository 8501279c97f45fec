import asyncio
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from grpo_jax.models import sharding, weights
from grpo_jax.sampling import cache, layout, steps
from grpo_jax.sampling.drafts import Drafter, as_text
from grpo_jax.sampling.local_model import SamplingEngine
from grpo_jax.sampling.scheduler import SamplingRequest
from grpo_jax.training.devices import cudnn_is_right
from grpo_jax.types import ContextOverflow
from tests import tiny
from tests.sampling.kernels import paged_in_xla, ragged_in_xla

PROMPT = tuple(range(10, 45))
STOPS = tuple(range(0, 320, 12))
# "gpu" takes an accelerator's path here: one program for a pass, fixed shapes, and bursts.
PLATFORMS = pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)]
)


def run(sampler, requests):
    async def together():
        engine = SamplingEngine(sampler)
        return await asyncio.gather(*map(engine.run, requests))

    return asyncio.run(together())


def plain_logprobs(tree, prompt, ids, temperature):
    """Indexes on the host, since JAX would compile that again for each length."""
    tokens = np.array([*prompt, *ids])
    padded = np.pad(tokens, (0, -len(tokens) % 128))
    table = np.asarray(tiny.plain_logits(tiny.DECODER, tree, padded[None]))[0] / temperature
    positions = np.arange(len(prompt), len(tokens))
    return special.log_softmax(table, -1)[positions - 1, tokens[positions]]


def assert_exact(request, tree=None, atol=1e-4):
    expected = plain_logprobs(
        tree or tiny.tiny_weights(), request.prompt, request.ids, request.temperature or 1.0
    )
    np.testing.assert_allclose(request.logprobs, expected, atol=atol)


def test_cached_multi_turn_decoding_equals_a_full_pass():
    sampler = tiny.tiny_sampler()
    prompts = [PROMPT] * 4
    for turn in range(3):
        requests = [SamplingRequest(p, 5 + i, 0.7 + 0.3 * i, seed=i) for i, p in enumerate(prompts)]
        for request in run(sampler, requests):
            assert len(request.ids) == request.max_tokens
            assert_exact(request)
        prompts = [(*r.prompt, *r.ids, 7, 8, turn) for r in requests]
    # The shared prompt once, then for each later turn only what was appended.
    assert sampler.work["tokens/prefill"] == len(PROMPT) - 1 + 2 * 4 * 3


def test_members_that_sample_alike_share_their_computation():
    sampler = tiny.tiny_sampler()
    requests = run(sampler, [SamplingRequest(PROMPT, 12, 0.1, seed=i) for i in range(8)])
    prefixes = {tuple(r.ids[:n]) for r in requests for n in range(12)}
    assert 12 < sampler.work["tokens/decode"] == len(prefixes) < 8 * 12


@PLATFORMS
def test_tokens_depend_on_the_seed_and_not_on_the_company(platform):
    def requests(seeds):
        return [SamplingRequest(PROMPT[: 20 + seed % 3], 40, seed=seed) for seed in seeds]

    crowd = run(tiny.tiny_sampler(STOPS, platform=platform), requests(range(30)))  # Some wait.
    assert len({tuple(request.ids) for request in crowd}) > 25
    for seed in (0, 13, 29):
        assert run(tiny.tiny_sampler(STOPS), requests([seed]))[0].ids == crowd[seed].ids
    for request in crowd:
        assert_exact(request)
        assert not set(request.ids[:-1]) & set(STOPS)
        assert request.stopped == (request.ids[-1] in STOPS)
        assert request.stopped or len(request.ids) == 40


def test_episodes_wait_their_turn_and_survive_eviction():
    rng = np.random.default_rng(0)
    sampler = tiny.tiny_sampler(STOPS)
    prompts = [
        (*PROMPT[: rng.integers(30)], *rng.integers(320, size=40).tolist()) for _ in range(12)
    ]
    for _ in range(3):
        requests = run(sampler, [SamplingRequest(p, 12, seed=i) for i, p in enumerate(prompts)])
        for request in requests:
            assert_exact(request)
        prompts = [(*r.prompt, *r.ids, 5) for r in requests]
    assert sampler.work["tokens/prefill"] > 3 * sampler.sizes.cache_slots


@PLATFORMS
def test_requests_are_admitted_by_use_and_pre_empted_when_pages_run_out(platform):
    def requests():
        return [SamplingRequest(PROMPT, 150 + 10 * i, seed=i) for i in range(6)]

    sampler = tiny.tiny_sampler(platform=platform)
    crowd = requests()  # Their budgets are four times the cache.
    sampler.advance(crowd)
    assert all(request.ids for request in crowd)
    run(sampler, crowd)
    assert sampler.work["preempted"] > 0
    for request in crowd:
        assert len(request.ids) == request.max_tokens
        assert_exact(request)
    assert run(tiny.tiny_sampler(), requests()[-1:])[0].ids == crowd[-1].ids


def test_a_request_may_fill_the_whole_cache():
    sampler = tiny.tiny_sampler()
    for request in run(sampler, [SamplingRequest(PROMPT, 221, seed=i) for i in range(2)]):
        assert len(request.ids) == 221
        assert_exact(request)


@PLATFORMS
def test_drafts_save_passes_and_change_no_token(platform):
    def two_steps(sampler):
        for step in range(2):  # The second step can draft from the first.
            sampler.load(tiny.tiny_weights())
            sampler.work.clear()
            requests = [SamplingRequest(PROMPT, 20, 0.2, seed=4 * step + i) for i in range(4)]
            run(sampler, requests)
        work = sampler.work.copy()
        requests += run(sampler, [SamplingRequest(PROMPT, 20, 0.0)])
        return requests, work, sampler.work["passes"] - work["passes"]

    drafted, work, greedy_passes = two_steps(tiny.tiny_sampler(platform=platform))
    plain, plain_work, plain_greedy_passes = two_steps(tiny.tiny_sampler(draft_tokens=0))
    assert [r.ids for r in drafted] == [r.ids for r in plain]
    assert len({tuple(r.ids) for r in plain}) > 1
    assert work["tokens/drafted"] > work["tokens/drafted_and_kept"] > 5
    assert greedy_passes < 10 < plain_greedy_passes and plain_work["tokens/drafted"] == 0
    for request in drafted:
        assert_exact(request)


def test_a_draft_copies_from_the_context_and_from_other_replies():
    drafter, context = Drafter(stop_ids=[9]), as_text([1, 2, 3, 4, 5, 0, 1, 2])
    assert drafter.propose(context, 7)[0].token == 3
    for _ in range(10):
        drafter.learn(context, drafter.propose(context, 7), [6, 7, 8, 9])
    draft = drafter.propose(context, 7)
    assert [guess.token for guess in draft] == [6, 7, 8]  # Nothing follows a stop.
    assert 1 > draft[0].chance > draft[-1].chance > 0.3


def without_its_mask(q, keys, values, bias, pages, lengths):
    return paged_in_xla(q, keys, values, 0, pages, lengths)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [paged_in_xla, without_its_mask, cache._cudnn_paged])
def test_cudnn_is_used_only_if_it_runs_and_is_right(kernel, monkeypatch, caplog):
    monkeypatch.setattr(cache, "_cudnn_paged", kernel)
    right = cudnn_is_right.__wrapped__(tiny.DECODER.architecture, jax.devices()[0])
    assert right == (kernel is paged_in_xla) == ("without cuDNN" not in caplog.text)
    assert ("is off by" in caplog.text) == (kernel is without_its_mask)


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "platform"), [("xla", "gpu"), ("cudnn", "gpu"), ("tpu", "tpu")])
def test_the_accelerators_kernels_are_given_the_right_pages(kernel, platform, monkeypatch):
    monkeypatch.setattr(cache, "MAX_GATHERED", 200)  # So that tiles take turns.
    monkeypatch.setattr(layout, "_MAX_SCORES", 1000)  # So that a fixed loop has several turns.
    monkeypatch.setattr(layout, "_CUDNN_QUERIES", 8)  # So that tiles nest.
    monkeypatch.setattr(cache, "_cudnn_paged", paged_in_xla)
    module = "jax.experimental.pallas.ops.tpu.ragged_paged_attention"
    monkeypatch.setattr(f"{module}.ragged_paged_attention", ragged_in_xla)
    sizes = {"kernel": kernel, "draft_tokens": 2, "prefill_tokens": 24}
    sampler = tiny.tiny_sampler(STOPS, platform=platform, **sizes)
    prompts = [(*PROMPT[: 25 + 10 * (i % 2)], i % 3, 1) for i in range(8)]
    for request in run(sampler, [SamplingRequest(p, 12, 0.2, i) for i, p in enumerate(prompts)]):
        assert_exact(request)


@pytest.mark.slow
def test_the_distribution_is_exact_while_rows_merge_and_split():
    n, temperature = 3000, 0.3
    sampler = tiny.tiny_sampler(max_batch=64)
    requests = run(sampler, [SamplingRequest(PROMPT, 2, temperature, seed=i) for i in range(n)])
    pairs, counts = np.unique([r.ids for r in requests], axis=0, return_counts=True)
    common = counts >= 15
    chances = [plain_logprobs(tiny.tiny_weights(), PROMPT, p, temperature) for p in pairs[common]]
    expected = n * np.exp(np.sum(chances, axis=1, dtype=float))
    observed = counts[common]
    assert len(observed) > 8
    fit = stats.chisquare([*observed, n - observed.sum()], [*expected, n - expected.sum()])
    assert fit.pvalue > 0.001


def test_drawing_is_exact_across_bands_of_the_vocabulary():
    n, row_logits = 60_000, jax.random.normal(jax.random.key(1), (1, 600))
    keys, zeros = jax.random.key_data(jax.random.split(jax.random.key(0), n)), jnp.zeros(n, int)
    (noise,) = steps.gumbel_noise(600, keys[None], zeros[None])
    tokens, _ = jax.jit(steps.draw)(row_logits, jnp.array([1.3]), zeros, noise, zeros - 1)
    chances = np.exp(np.array(row_logits[0], float) / 1.3)
    fit = stats.chisquare(np.bincount(tokens, minlength=600), n * chances / chances.sum())
    assert fit.pvalue > 0.001


def test_greedy_takes_the_likeliest_and_forced_tokens_are_scored():
    forced = (STOPS[1], *range(40))  # A stop id does not end it, and it outlasts a burst.
    greedy, scored = run(
        tiny.tiny_sampler(STOPS),
        [SamplingRequest(PROMPT, 6, 0.0), SamplingRequest(PROMPT, 41, forced=forced)],
    )
    tokens = np.array([[*PROMPT, *greedy.ids]])
    likeliest = tiny.plain_logits(tiny.DECODER, tiny.tiny_weights(), tokens)[0].argmax(-1)
    assert greedy.ids == likeliest[len(PROMPT) - 1 : -1].tolist()
    assert tuple(scored.ids) == forced
    assert_exact(scored)


@pytest.mark.parametrize("trained", ["lora", "params"])
def test_no_cached_prefix_outlives_its_weights_and_donation_is_harmless(trained):
    sampler = tiny.tiny_sampler()
    run(sampler, [SamplingRequest(PROMPT, 4)])
    new = tiny.tiny_weights(seed=1)
    if trained == "params":
        new = weights.merge_lora(new, tiny.DECODER.lora_scale)
    sampler.load(new)
    jax.tree.map(lambda array: array.delete(), new[trained])
    assert_exact(run(sampler, [SamplingRequest(PROMPT, 4)])[0], tiny.tiny_weights(seed=1))


@pytest.mark.slow
def test_eight_devices_sample_what_one_does():
    def sample(sampler):
        return run(sampler, [SamplingRequest((i // 2, *PROMPT), 6, seed=i) for i in range(8)])

    sampler = tiny.tiny_sampler(mesh=sharding.make_mesh(2, 2, 2))
    split = sample(sampler)
    assert sampler.work["tokens/prefill_padded"] <= 4 * 48  # Each shard took one group, at once.
    assert [r.ids for r in split] == [r.ids for r in sample(tiny.tiny_sampler())]
    assert_exact(split[0])


def test_bfloat16_keeps_the_adapter():
    (request,) = run(tiny.tiny_sampler(dtype=jnp.bfloat16), [SamplingRequest(PROMPT, 6)])
    assert_exact(request, atol=0.1)


def test_new_weights_wait_for_the_pass_of_a_cancelled_request(monkeypatch):
    sampler, new = tiny.tiny_sampler(), tiny.tiny_weights(seed=1)
    decoding, loaded, decode = threading.Event(), threading.Event(), sampler._run

    def held_up(runs, tiling, passes):
        if passes and not decoding.is_set():
            decoding.set()
            loaded.wait(0.5)  # It is set in time only if `release` does not wait.
        return decode(runs, tiling, passes)

    async def cancel_and_load():
        engine = SamplingEngine(sampler)
        abandoned = asyncio.create_task(engine.run(SamplingRequest(PROMPT, 4)))
        await asyncio.to_thread(decoding.wait)
        abandoned.cancel()
        sampler.release()
        loaded.set()
        sampler.load(new)
        return await engine.run(SamplingRequest(PROMPT, 4))

    monkeypatch.setattr(sampler, "_run", held_up)
    assert_exact(asyncio.run(cancel_and_load()), new)


def test_failures_reach_the_caller():
    sampler = tiny.tiny_sampler()
    with pytest.raises(ContextOverflow, match="cache of 256"):
        run(sampler, [SamplingRequest(PROMPT, 250)])
    sampler.release()
    with pytest.raises(RuntimeError, match="no weights"):
        run(sampler, [SamplingRequest(PROMPT, 2)])
