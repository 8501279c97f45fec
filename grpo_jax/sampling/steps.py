"""Defines the sampler's pure functions: one pass through the decoder, and the draws after it.

Each request draws the token after each position with a key of its own:

    token ~ softmax(logits / temperature), with fold_in(key, position)

So its random numbers depend on its seed and the position alone: not on the batch, on pre-emption
or on drafts. A drafted token is kept only if it is the one drawn, so drafts change no result.

Axes: B shards, T tokens in a pass, D draws, V vocabulary.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from grpo_jax.models import sharding
from grpo_jax.models.activations import Outputs
from grpo_jax.models.decoder import Decoder, Rotation, Weights, logits, unembedding
from grpo_jax.sampling.cache import Cache, LayerCache, PagedAttention, by_shard
from grpo_jax.sampling.reads import Inputs, Tiling

SamplingWeights = tuple[Weights, list[Weights]]  # As `weights.for_sampling` returns them.

_BAND = 256  # Tokens in one band of the vocabulary; see `draw`.


@dataclass(frozen=True)
class Settings:
    """Holds all that a pass is compiled for, apart from its shapes."""

    decoder: Decoder
    mesh: Mesh
    kernel: str
    page_size: int
    keeps_outputs: bool = False  # Whether a pass returns its projections' outputs.


class Draws(NamedTuple):
    """Holds the draws to make from a pass's logits."""

    source: Int[Array, "B D"]  # The token in the pass whose logits it draws from.
    position: Int[Array, "B D"]  # That token's position.
    key: UInt32[Array, "B D 2"]
    forced: Int[Array, "B D"]  # A token to score instead of drawing one, or -1.
    temperature: Float[Array, "B T"]
    follow: Int[Array, "B T"]  # The draw that takes each token's place in the next pass of a burst.


class Drawn(NamedTuple):
    """Holds the result of each draw, and the inputs with which a burst goes on."""

    tokens: Int[Array, "B D"]
    logprobs: Float[Array, "B D"]
    next_tokens: Int[Array, "B T"]
    next_positions: Int[Array, "B T"]
    next_draw_positions: Int[Array, "B D"]


def forward(
    settings: Settings,
    tiling: Tiling,
    weights: SamplingWeights,
    cache: Cache,
    inputs: Inputs,
    draws: Draws | None,
) -> tuple[Drawn | None, Cache, list[Outputs]]:
    """Runs one pass, and returns the draws, the new cache and any outputs. Prefill has no `draws`.

    An accelerator runs this as one program, `compiled`. A CPU calls it as it is: it has time to
    dispatch each layer, and so compiles only one.
    """
    outer, layers = weights
    x, by_kind = _begin(settings, tiling, outer, inputs)
    _, kinds = settings.decoder.architecture.kinds()
    written, outputs = [], []
    for own, kind, layer_cache in zip(layers, kinds, cache, strict=True):
        x, layer_cache, projected = _layer(settings, own, x, *by_kind[kind], layer_cache)
        written.append(layer_cache)
        outputs.append(projected)
    if draws is None:
        return None, tuple(written), outputs
    noise = gumbel_noise(settings.decoder.architecture.vocab_size, draws.key, draws.position)
    return _finish(settings, outer, x, inputs.positions, draws, noise), tuple(written), outputs


@functools.cache
def compiled(platform: str) -> Any:
    """Returns `forward` as one program, which donates the cache."""
    # XLA would join the weights that share an input, and so copy them for each token.
    options = {"xla_gpu_dot_merger_threshold_mb": 0} if platform == "gpu" else None
    return jax.jit(forward, static_argnums=(0, 1), donate_argnums=3, compiler_options=options)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _begin(
    settings: Settings, tiling: Tiling, outer: Weights, inputs: Inputs
) -> tuple[Array, list[tuple[Rotation, PagedAttention]]]:
    """Returns the first residual stream, and the rotation and attention of each kind of layer."""
    decoder, mesh = settings.decoder, settings.mesh
    shared = inputs, mesh, settings.kernel, tiling, settings.page_size, decoder.dtype
    attends = [
        PagedAttention.over(*shared, kind.window) for kind in decoder.architecture.kinds()[0]
    ]
    x, rotations = decoder.embed(outer, inputs.tokens, inputs.positions)
    return _by_replica(mesh, x), list(zip(rotations, attends, strict=True))


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def _layer(
    settings: Settings,
    weights: Weights,
    x: Array,
    rotation: Rotation,
    paged: PagedAttention,
    cache: LayerCache,
) -> tuple[Array, LayerCache, Outputs]:
    def attend(q: Array, k: Array, v: Array, cache: LayerCache) -> tuple[Array, LayerCache]:
        q, k, v = (_by_replica(settings.mesh, y, "tensor") for y in (q, k, v))
        out, cache = paged(q, k, v, cache)
        return _by_replica(settings.mesh, out, "tensor"), cache

    outputs: Outputs = {}
    x, cache = settings.decoder.layer(weights, x, rotation, attend, cache, outputs.setdefault)
    return _by_replica(settings.mesh, x), cache, outputs if settings.keeps_outputs else {}


def _by_replica(mesh: Mesh, x: Array, third_axis: str | None = None) -> Array:
    """Splits the rows over "data" alone, so that "fsdp" exchanges activations and not weights."""
    axes = ("data", None, third_axis, None)[: x.ndim]
    return jax.lax.with_sharding_constraint(x, sharding.place(mesh, x.shape, axes))


@functools.partial(jax.jit, static_argnums=0)
def _finish(
    settings: Settings, outer: Weights, x: Array, positions: Array, draws: Draws, noise: Array
) -> Drawn:
    def one_shard(token_logits: Array, positions: Array, draws: Draws, noise: Array) -> Drawn:
        tokens, logprobs = draw(token_logits, draws.temperature, draws.source, noise, draws.forced)
        return Drawn(tokens, logprobs, tokens[draws.follow], positions + 1, draws.position + 1)

    def local(*arguments: Any) -> Drawn:
        drawn = one_shard(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], drawn)

    rows = by_shard(settings.mesh).spec
    on_each_shard = jax.shard_map(
        local, mesh=settings.mesh, in_specs=rows, out_specs=rows, check_vma=False
    )
    token_logits = logits(
        unembedding(outer), settings.decoder.final(outer, x), settings.decoder.platform
    )
    # The product stays split by vocabulary, so that the logits are gathered and not the table.
    split = _by_replica(settings.mesh, token_logits, "tensor")
    return on_each_shard(_by_replica(settings.mesh, split), positions, draws, noise)


@functools.partial(jax.jit, static_argnums=0)
def gumbel_noise(
    vocab_size: int, keys: UInt32[Array, "B D 2"], positions: Int[Array, "B D"]
) -> Float[Array, "B D N"]:
    """Returns each draw's random numbers: one for each token in a band, and one for each band."""

    def one(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (_BAND + math.ceil(vocab_size / _BAND),), mode="high")

    return jax.vmap(jax.vmap(one))(keys, positions)


def draw(
    row_logits: Float[Array, "R V"],
    temperature: Float[Array, " R"],
    row: Int[Array, " M"],
    noise: Float[Array, "M N"],
    forced: Int[Array, " M"],
) -> tuple[Int[Array, " M"], Float[Array, " M"]]:
    """Makes M draws, each exactly from softmax(z), where z = logits / temperature.

    It splits the vocabulary into bands, and uses the Gumbel-max trick twice. That takes a few
    hundred random numbers g in place of V:

        mass[b] = logsumexp(z[v] for v in band b)
        band    = argmax_b(mass[b] + g[b])
        token   = argmax_v(z[v] + g'[v] for v in that band)
        logprob = z[token] - logsumexp(mass)

    Args:
      row_logits: [R, V].
      temperature: [R]. At 0 the likeliest token is taken, and scored at temperature 1.
      row: [M], the row that each draws from.
      noise: [M, N], each draw's g' and g, from `gumbel_noise`.
      forced: [M], a token to score in place of a drawn one, or -1.

    Returns:
      The tokens [M] and their log-probabilities [M].
    """
    scaled = row_logits / jnp.where(temperature > 0, temperature, 1)[:, None]
    padded = jnp.pad(scaled, ((0, 0), (0, -scaled.shape[1] % _BAND)), constant_values=-jnp.inf)
    bands = padded.reshape(len(scaled), -1, _BAND)
    peaks = bands.max(-1)
    masses = peaks + jnp.log(jnp.exp(bands - peaks[..., None]).sum(-1))

    def one(r: Array, noise: Array) -> Array:
        greedy = temperature[r] == 0
        noise = jnp.where(greedy, 0, noise)
        band = jnp.argmax(jnp.where(greedy, peaks[r], masses[r]) + noise[_BAND:])
        return band * _BAND + jnp.argmax(bands[r, band] + noise[:_BAND])

    tokens = jnp.where(forced >= 0, forced, jax.vmap(one)(row, noise))
    return tokens, bands[row, tokens // _BAND, tokens % _BAND] - jax.nn.logsumexp(masses, -1)[row]
