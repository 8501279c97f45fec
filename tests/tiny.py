"""A tiny random decoder, and the plain computations that the fast ones must equal."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from grpo_jax.models import sharding, weights
from grpo_jax.models.architecture import SHAPES
from grpo_jax.models.decoder import Decoder, logits, unembedding
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.types import Conversation, Message, Tokens, Trajectory

DECODER = Decoder(SHAPES["tiny"], lora_scale=2.0)
SIZES = Sizes(cache_slots=256, context=256, max_batch=8, prefill_tokens=16, page_size=8, block=32)
# For a `:smoke` config, where only the run's course matters.
BRIEF_RUN = {"grpo.steps": 1, "eval.every": 0, "eval.baselines": False, "reuse.queries": 0}


def one_device():
    return sharding.make_mesh(devices=jax.devices()[:1])


def tiny_weights(mesh=None, seed=0):
    """With an adapter that has an effect."""
    params, lora = _host_weights(seed)
    tree = {"params": params, "lora": lora}
    return jax.device_put(tree, sharding.shardings(mesh or one_device(), tree))


@functools.cache
def _host_weights(seed):
    params = jax.device_get(weights.load_params("random:tiny", one_device()))
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: weights.init_lora(DECODER.architecture, 4, jax.random.key(0)))
    return params, jax.tree.map(lambda s: rng.normal(0, 0.1, s.shape).astype(s.dtype), shapes)


def tiny_sampler(stop_ids=(), mesh=None, dtype=jnp.float32, platform=None, **sizes):
    decoder, sizes = replace(DECODER, dtype=dtype), replace(SIZES, **sizes)
    sampler = Sampler(decoder, mesh or one_device(), sizes, stop_ids, platform)
    sampler.load(tiny_weights(mesh))
    return sampler


class Causal(struct.PyTreeNode):
    def __call__(self, q, k, v, cache):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True), cache


@functools.partial(jax.jit, static_argnums=0)
def plain_logits(decoder, tree, tokens):
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return logits(unembedding(tree), decoder.apply(tree, tokens, positions, Causal()))


def plain_logprobs(tree, prompt, ids, temperature=1.0):
    """The log-probs of `ids` after `prompt`, from one full forward pass."""
    tokens = np.array([*prompt, *ids])
    padded = np.pad(tokens, (0, -len(tokens) % 128))
    table = jax.nn.log_softmax(plain_logits(DECODER, tree, padded[None])[0] / temperature)
    positions = np.arange(len(prompt), len(tokens))
    return table[positions - 1, tokens[positions]]


def trajectory(*turns, advantage=1.0):
    """From `Tokens`, or (prompt, ids) pairs."""
    turns = [
        t if isinstance(t, Tokens) else Tokens(tuple(t[0]), tuple(t[1]), (0.0,) * len(t[1]))
        for t in turns
    ]
    messages = tuple(Message("assistant", tokens=tokens) for tokens in turns)
    return Trajectory((Conversation(messages),), advantage=advantage)
