"""Checks the fused kernels against the plain ones, and the sampler against the learner."""

import functools
import os
import timeit
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grpo_jax.experiments.benchmarks.gpu import workloads
from grpo_jax.experiments.benchmarks.gpu.turns import Turn
from grpo_jax.experiments.benchmarks.gpu.workloads import GROUP_SIZE
from grpo_jax.experiments.benchmarks.workloads import one_turn
from grpo_jax.learning import packing
from grpo_jax.learning.logprobs import target_logprobs
from grpo_jax.learning.losses import Objective
from grpo_jax.models import sharding
from grpo_jax.models.architecture import SHAPES
from grpo_jax.models.attention import FusedAttention, TreeAttention
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.models.weights import RANDOM
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.sampling.scheduler import SamplingRequest
from grpo_jax.training import devices, policy

_MAX_ATTENTION_ERROR = 0.015  # |found - exact| / |exact|. Rounding to bfloat16 gives about 0.004.
# The limits on the mean gap between two log-probs, in logits.
_MAX_GAP = {"bfloat16": 0.02, "float32": 0.003}
_WORST_OVER_MEAN = 8  # The limit on any one token's gap is this many times the mean's.
# A low temperature over a small vocabulary makes groups fork gradually, and drafts often right.
_TEMPERATURE, _VOCABULARY = 0.25, 512


def attention(turn: Turn) -> None:
    """Compares both attentions' outputs and gradients with float32's, on a microbatch's tree."""
    config, arch = workloads.step_config(turn), SHAPES[turn.model]
    workloads.start(turn, config, gb=4)
    groups, length, shared, completion = workloads.step_sizes(turn)
    rng = np.random.default_rng(config.seed)
    prompts = rng.integers(arch.vocab_size, size=(groups // 2, length))
    prompts[:, :shared] = prompts[0, :shared]
    trajectories = [
        one_turn(prompt, rng.integers(arch.vocab_size, size=completion), 1.0)
        for prompt in prompts.repeat(GROUP_SIZE, axis=0)
    ]
    sizes = policy.buckets(config.system.microbatch_tokens, 1)
    ends = packing.pack(trajectories, Objective(), sizes)[0].ends
    real = (ends > 0)[..., None, None]
    q, k, v, d_out = (
        jnp.asarray(
            (rng.normal(size=(*ends.shape, heads, arch.head_size)) * real).astype("bfloat16")
        )
        for heads in (arch.heads, arch.kv_heads, arch.kv_heads, arch.heads)
    )

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run(kind: Callable[..., Any], dtype: str, ends: Any, *arrays: Any) -> tuple[Any, ...]:
        *inputs, d_out = (x.astype(dtype) for x in arrays)
        out, backward = jax.vjp(lambda *qkv: kind(ends)(*qkv, None)[0], *inputs)
        return out, *backward(d_out)

    plain = functools.partial(TreeAttention, block=min(512, ends.size // 4))
    with jax.default_matmul_precision("highest"):
        exact = jax.device_get(run(plain, "float32", ends, q, k, v, d_out))
    mesh = sharding.make_mesh(devices=jax.devices()[:1])
    fused = functools.partial(FusedAttention.over, mesh=mesh, platform=jax.default_backend())
    turn.report(tokens=ends.size)
    kinds: dict[str, Any] = {"plain": plain}
    device = jax.devices()[0]  # A GPU before Ampere has no fused kernel, and no run asks for one.
    if device.platform != "gpu" or devices.fuses_attention("auto", device, jnp.bfloat16, arch):
        kinds["fused"] = fused
    for name, kind in kinds.items():
        with turn.attempt():
            call = functools.partial(run, kind, "bfloat16", jnp.asarray(ends), q, k, v, d_out)
            for what, found, wanted in zip(("out", "dq", "dk", "dv"), call(), exact, strict=True):
                difference = (np.asarray(found, np.float32) - wanted) * real
                error = np.linalg.norm(difference) / np.linalg.norm(wanted * real)
                turn.require(f"{name}_{what}", float(error), _MAX_ATTENTION_ERROR)
            with turn.alone():
                times = timeit.repeat(lambda c=call: jax.block_until_ready(c()), number=1, repeat=3)  # type: ignore[misc]
            turn.report(**{f"{name}_ms": 1e3 * min(times)})


def logprobs(turn: Turn) -> None:
    """Compares the sampler's log-probs with the learner's, for each kernel and with drafts.

    The model has the real width and heads but only two layers, so that it compiles fast. The part
    `step` checks the same gap through all the layers.
    """
    # Tuning would disturb that of the timed parts. They must not inherit its absence, either.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    SHAPES["shallow"] = replace(SHAPES[turn.model], layers=2, vocab_size=_VOCABULARY)
    lengths, tokens = ((70, 21), 12) if turn.model == "tiny" else ((1100, 333, 21), 40)
    settings = {
        "model.name": RANDOM + "shallow",
        "model.dtype": "float32" if turn.name.endswith("float32") else "bfloat16",
        "model.context": max(lengths) + 3 * tokens,
        "system.max_batch": 16,
    }
    config = workloads.config_of(turn, settings | {"system.cache_slots": 16 * max(lengths)})
    compilations = workloads.start(turn, config, gb=4)
    plan = workloads.sampling_plan(config)
    weights, limit = workloads.trained_weights(config, plan), _MAX_GAP[config.model.dtype]
    rng = np.random.default_rng(config.seed)
    text = rng.integers(_VOCABULARY, size=max(lengths))
    prompts = [np.append(text[:n], n % _VOCABULARY) for n in lengths for _ in range(GROUP_SIZE)]
    results = rng.integers(_VOCABULARY, size=(len(prompts), tokens))
    size = max(lengths) + len(prompts) * 3 * tokens
    gaps = functools.partial(_gaps, plan.decoder, policy.buckets(size, 1))
    turn.report(sizes=asdict(plan.sampler_sizes))
    if plan.decoder.fused_attention and plan.decoder.platform == "gpu":
        # A run falls back to XLA if cuDNN's paged attention fails its trial. The log says why.
        turn.require("cudnn_passed_its_trial", plan.sampler_sizes.kernel == "cudnn", least=1)

    def play(sampler: Sampler) -> list[SamplingRequest]:
        """Samples two turns from an empty cache. The second follows a tool's result."""
        sampler.load(weights)
        first = workloads.requests_for(prompts, tokens, _TEMPERATURE)
        workloads.advance(sampler, first)
        continued = [
            np.concatenate([request.prompt, request.ids, result[: 1 + i % tokens]])
            for i, (request, result) in enumerate(zip(first, results, strict=True))
        ]
        second = workloads.requests_for(continued, tokens, _TEMPERATURE, seed=1)
        workloads.advance(sampler, second)
        return first + second

    def sample(name: str, sizes: Sizes) -> list[SamplingRequest]:
        """Plays with a new sampler, and checks its log-probs."""
        sampler = Sampler(plan.decoder, plan.mesh, sizes, stop_ids=())
        if sizes.draft_tokens:
            sampler.load(weights)
            sampler.warm_up()
            compiled = len(compilations)
            play(sampler)  # So that it has earlier replies to draft from.
            sampler.work.clear()
        requests = play(sampler)
        if sizes.draft_tokens:
            turn.require("later_compilations", len(compilations) - compiled, 0)
            turn.require("drafts_kept", sampler.work["tokens/drafted_and_kept"], least=1)
        turn.report(**{f"{name}_work": dict(sampler.work)})
        found = gaps(weights, requests)
        turn.require(f"{name}_gap", found.mean(), limit)
        turn.require(f"{name}_worst_gap", found.max(), _WORST_OVER_MEAN * limit)
        return requests

    undrafted = replace(plan.sampler_sizes, draft_tokens=0)
    variants = {"sampler": undrafted}
    if undrafted.kernel != "xla":
        variants["xla"] = replace(undrafted, kernel="xla")
    if plan.sampler_sizes.draft_tokens:
        variants["drafts"] = plan.sampler_sizes
    sampled = {}
    for name, sizes in variants.items():
        with turn.attempt():
            sampled[name] = sample(name, sizes)
            if name != "sampler" and "sampler" in sampled:
                # Rounding may tip a draw, about as often as the gap at this temperature.
                parted = _parting_rate(sampled["sampler"], sampled[name])
                turn.require(f"{name}_parting_rate", parted, limit / _TEMPERATURE)
    if sampled and "lora" in weights:  # The check must be able to see an adapter that is lost.
        without = weights | {"lora": jax.tree.map(jnp.zeros_like, weights["lora"])}
        effect = gaps(without, next(iter(sampled.values()))).mean()
        turn.require("adapter_effect", effect, least=2 * limit)


_learner_logprobs = jax.jit(target_logprobs, static_argnums=(0, 1))


def _gaps(
    decoder: Decoder, sizes: list[int], weights: Weights, requests: list[SamplingRequest]
) -> np.ndarray:
    """Returns, for each sampled token, how far the learner's log-prob is from it, in logits."""
    trajectories = [
        one_turn(np.array(r.prompt), np.array(r.ids), 1.0, np.array(r.logprobs)) for r in requests
    ]
    gaps = []
    for batch in packing.pack(trajectories, Objective(), sizes):
        found = np.asarray(_learner_logprobs(decoder, _TEMPERATURE, weights, batch))
        gaps.append(np.abs(found - batch.sampler_logprobs)[batch.weight > 0])
    return _TEMPERATURE * np.concatenate(gaps)


def _parting_rate(ours: list[SamplingRequest], theirs: list[SamplingRequest]) -> float:
    """Returns the share of draws that differ, among those with the same context and seed."""
    parted = compared = 0
    for a, b in zip(ours, theirs, strict=True):
        if a.prompt == b.prompt:
            same = int(np.cumprod(np.equal(a.ids, b.ids)).sum())
            parted, compared = parted + (same < len(a.ids)), compared + min(same + 1, len(a.ids))
    return parted / compared
