"""Defines the sampler's pure functions: prefill, and a decode loop that stays on the device.

A member is one request, and a row is one distinct prefix. Members share a row, and its forward
pass, for as long as they have sampled the same tokens. Each still draws with a key of its own:

    token[m] ~ softmax(logits[row[m]] / temperature), with fold_in(key[m], position)

So a request's random numbers depend on its seed and position alone, and not on the batch.

Axes: M members, R rows, T tokens in a prefill, P cache slots, L steps, V vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, UInt32

from grpo_jax.models.decoder import Decoder, Weights, logits, unembedding
from grpo_jax.models.weights import for_sampling
from grpo_jax.sampling.cache import Cache, CacheAttention

# Tokens that read the cache together. Those of a prefill mostly share their prefix; rows may not.
_PREFILL_TILE, _DECODE_TILE = 128, 8
_BAND = 256  # Tokens in one band of the vocabulary; see `draw`.


class Rows(NamedTuple):
    """Holds the state of each distinct prefix."""

    token: Int[Array, " R"]  # The next input, not yet in the cache.
    position: Int[Array, " R"]
    temperature: Float[Array, " R"]
    visible: Bool[Array, "R P"]  # The slots of the tokens before it.


class Members(NamedTuple):
    """Holds the state of each request."""

    row: Int[Array, " M"]
    key: UInt32[Array, "M 2"]
    budget: Int[Array, " M"]  # Tokens that it may still write; 0 once it is done.
    forced: Int[Array, "L M"]  # A token to score instead of drawing one, or -1.


class Decoded(NamedTuple):
    """Holds what each member wrote at each step."""

    tokens: Int[Array, "L M"]  # -1 where the member wrote nothing.
    logprobs: Float[Array, "L M"]
    slots: Int[Array, "L M"]  # Where that step's input went.


def sampling_weights(decoder: Decoder, mesh: Mesh, weights: Weights) -> Weights:
    """Returns the weights with one subtree for each layer; they outlive the learner's donation."""
    outer, layers = for_sampling(decoder, mesh, weights)
    return outer | {"each": layers}


def _forward(
    decoder: Decoder, weights: Weights, tokens: Array, positions: Array, attend: Any, cache: Any
) -> tuple[Array, Any]:
    x, rotation = decoder.embed(weights, tokens, positions)
    layer, cache = jax.jit(decoder.layer), list(cache)
    for i, own in enumerate(weights["each"]):
        x, cache[i] = layer(own, x, rotation, attend, cache[i])
    return decoder.final(weights, x), tuple(cache)


def prefill(
    decoder: Decoder,
    block: int,
    weights: Weights,
    cache: Cache,
    tokens: Int[Array, " T"],
    positions: Int[Array, " T"],
    slots: Int[Array, " T"],
    visible: Bool[Array, "T P"],
) -> Cache:
    """Returns the cache with the keys and values of `tokens` written to `slots`.

    `visible[t]` marks the slots of token t and of its ancestors, which may be in the same call.
    """
    attend = CacheAttention.over(slots, visible, _PREFILL_TILE, block)
    return _forward(decoder, weights, tokens[None], positions[None], attend, cache)[1]


def draw(
    row_logits: Float[Array, "R V"],
    temperature: Float[Array, " R"],
    row: Int[Array, " M"],
    keys: Array,
    forced: Int[Array, " M"],
) -> tuple[Int[Array, " M"], Float[Array, " M"]]:
    """Draws a token for each member, exactly from softmax(z), where z = logits / temperature.

    It splits the vocabulary into bands, and uses the Gumbel-max trick twice. That takes a few
    hundred random numbers g in place of V:

        mass[b] = logsumexp(z[v] for v in band b)
        band    = argmax_b(mass[b] + g[b])
        token   = argmax_v(z[v] + g'[v] for v in that band)
        logprob = z[token] - logsumexp(mass)

    Args:
      row_logits: [R, V].
      temperature: [R]. At 0 the likeliest token is taken, and scored at temperature 1.
      row: [M], each member's row.
      keys: [M], each member's random key.
      forced: [M], a token to score in place of a drawn one, or -1.

    Returns:
      The tokens [M] and their log-probabilities [M].
    """
    scaled = row_logits / jnp.where(temperature > 0, temperature, 1)[:, None]
    padded = jnp.pad(scaled, ((0, 0), (0, -scaled.shape[1] % _BAND)), constant_values=-jnp.inf)
    bands = padded.reshape(len(scaled), -1, _BAND)
    peaks = bands.max(-1)
    masses = peaks + jnp.log(jnp.exp(bands - peaks[..., None]).sum(-1))

    def one(r: Array, key: Array) -> Array:
        greedy = temperature[r] == 0
        noise = jnp.where(greedy, 0, jax.random.gumbel(key, (_BAND + bands.shape[1],), mode="high"))
        band = jnp.argmax(jnp.where(greedy, peaks[r], masses[r]) + noise[_BAND:])
        return band * _BAND + jnp.argmax(bands[r, band] + noise[:_BAND])

    tokens = jnp.where(forced >= 0, forced, jax.vmap(one)(row, keys))
    return tokens, bands[row, tokens // _BAND, tokens % _BAND] - jax.nn.logsumexp(masses, -1)[row]


class _Loop(NamedTuple):
    step: Array
    used: Array  # Free slots taken so far.
    live: Array  # Rows in use.
    rows: Rows
    members: Members
    decoded: Decoded
    cache: Cache


def decode(
    decoder: Decoder,
    block: int,
    stop_ids: tuple[int, ...],
    weights: Weights,
    cache: Cache,
    rows: Rows,
    members: Members,
    free_slots: Int[Array, " L*R"],
    min_rows: Int[Array, ""],
) -> tuple[Decoded, Cache]:
    """Decodes up to L steps, for as long as the number of live rows is from `min_rows` to R.

    Each step runs the decoder once for each row, draws a token for each member, and gives a row to
    each distinct (row, token). Rows split as members diverge, and end as members stop.

    Args:
      decoder: the network.
      block: the slots that attention reads at a time.
      stop_ids: the tokens that end a member's reply.
      weights: as `sampling_weights` returns them.
      cache: each layer's keys and values, [K, P, E].
      rows: the R prefixes, with the live ones first.
      members: the M requests.
      free_slots: [L x R], the slots to write to, in order.
      min_rows: with fewer live rows than this, it returns so that a narrower shape can go on.

    Returns:
      What was decoded, each field [L, M], and the updated cache.
    """
    steps, _ = members.forced.shape
    width, pool = rows.visible.shape

    def keep_going(loop: _Loop) -> Array:
        return (loop.step < steps) & (min_rows <= loop.live) & (loop.live <= width)

    def step(loop: _Loop) -> _Loop:
        rows, members = loop.rows, loop.members
        live = jnp.arange(width) < loop.live
        slots = jnp.where(live, free_slots[loop.used + jnp.arange(width)], pool)
        visible = live[:, None] & (rows.visible | (jnp.arange(pool) == slots[:, None]))
        attend = CacheAttention.over(slots, visible, _DECODE_TILE, block)
        cache: Any
        hidden, cache = _forward(
            decoder, weights, rows.token[None], rows.position[None], attend, loop.cache
        )
        keys = jax.vmap(_key_at)(members.key, rows.position[members.row])
        forced = members.forced[loop.step]
        tokens, logprobs = draw(
            logits(unembedding(weights), hidden[0]), rows.temperature, members.row, keys, forced
        )

        written = Decoded(jnp.where(members.budget > 0, tokens, -1), logprobs, slots[members.row])
        decoded = jax.tree.map(lambda all, new: all.at[loop.step].set(new), loop.decoded, written)
        stopped = jnp.isin(tokens, jnp.array(stop_ids, jnp.int32)) & (forced < 0)
        budget = jnp.where(stopped, 0, jnp.maximum(members.budget - 1, 0))
        row, leader, count = _regroup(members.row, tokens, budget > 0, width)
        parent = members.row[leader]
        rows = Rows(
            tokens[leader], rows.position[parent] + 1, rows.temperature[parent], visible[parent]
        )
        members = members._replace(row=row, budget=budget)
        return _Loop(loop.step + 1, loop.used + loop.live, count, rows, members, decoded, cache)

    blank = functools.partial(jnp.full, members.forced.shape)
    decoded = Decoded(blank(-1, jnp.int32), blank(0, jnp.float32), blank(pool, jnp.int32))
    live = jnp.where(members.budget > 0, members.row + 1, 0).max()
    zero = jnp.int32(0)
    end = jax.lax.while_loop(
        keep_going, step, _Loop(zero, zero, live, rows, members, decoded, cache)
    )
    return end.decoded, end.cache


def _key_at(key: UInt32[Array, " 2"], position: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)


def _regroup(
    row: Int[Array, " M"], token: Int[Array, " M"], active: Bool[Array, " M"], width: int
) -> tuple[Int[Array, " M"], Int[Array, " R"], Int[Array, ""]]:
    """Gives a row to each distinct (row, token).

    Returns each member's new row, one member of each row, and the number of rows.
    """
    same = (row[:, None] == row) & (token[:, None] == token) & active
    first = jnp.argmax(same, axis=1)
    leads = active & (first == jnp.arange(len(row)))
    new_row = jnp.where(active, jnp.cumsum(leads)[first] - 1, 0)
    return new_row, jnp.nonzero(leads, size=width, fill_value=0)[0], leads.sum()
