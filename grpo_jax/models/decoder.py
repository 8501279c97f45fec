"""Defines one decoder for every family. `architecture` holds their differences.

A collection of weights holds its layers under "layers", in one of two layouts:

    stacked   {"q": {"kernel": [layers, in, out]}, ...}    trained, as checkpoints store it
    listed    ({"q": {"kernel_t": [out, in]}, ...}, ...)   frozen, a subtree for each layer

The sampler needs the second, since slicing a stack would copy the weights for each token. The
learner takes either, so the two share one copy of the frozen weights.

Axes: B rows, T tokens, D width, H query heads, K key-value heads, E head size, V vocabulary.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from grpo_jax.models import attention, projections, sharding
from grpo_jax.models.activations import Kept
from grpo_jax.models.architecture import Architecture

Weights = dict[str, Any]  # The collections "params" and, if there is an adapter, "lora".
Rotation = tuple[Float[Array, "B T 1 E/2"], Float[Array, "B T 1 E/2"]]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}
_policies = jax.checkpoint_policies
# What the backward pass keeps; the rest it computes again.
_REMAT_POLICIES = {
    "elementwise": _policies.save_from_both_policies(
        _policies.save_only_these_names("projection"), attention.is_residual
    ),
    "full": _policies.nothing_saveable,
}


class Attend(Protocol):
    """Decides which tokens see which. It is a pytree, over a prefix tree or over a cache."""

    def __call__(
        self,
        q: Float[Array, "B T H E"],
        k: Float[Array, "B T K E"],
        v: Float[Array, "B T K E"],
        cache: Any,
    ) -> tuple[Float[Array, "B T H E"], Any]:
        """Returns the attention's output, and this layer's updated cache."""


class AttendOverTree(Attend, Protocol):
    """Also lets each layer of a scan have a window of its own."""

    def within(self, positions: Int[Array, "B T"], window: Int[Array, ""]) -> Self:
        """Returns the attention in which a token sees only the last `window` positions."""


@dataclass(frozen=True)
class Decoder:
    """Maps tokens to final hidden states. `logits` then projects only those that are needed.

    It holds settings only, and its methods are pure. The learner calls `apply`. The sampler calls
    `embed`, then `layer` for each layer with its cache, and then `final`.
    """

    architecture: Architecture
    dtype: Any = jnp.float32
    lora_scale: float = 1.0
    remat: str = "elementwise"
    mesh: Mesh | None = None  # The learner's mesh, over which rows are split.
    fused_attention: bool = False  # Whether the learner uses `FusedAttention`.

    @property
    def platform(self) -> str:
        """Returns "cpu", "gpu" or "tpu"."""
        return sharding.platform(self.mesh)

    def embed(
        self, weights: Weights, tokens: Int[Array, "B T"], positions: Int[Array, "B T"]
    ) -> tuple[Float[Array, "B T D"], list[Rotation]]:
        """Returns the first residual stream, which stays in float32, and each kind's rotation."""
        rotations = []
        for kind in self.architecture.kinds()[0]:
            angles = positions[..., None, None] * np.array(kind.rope.frequencies, np.float32)
            rotations.append((kind.rope.gain * jnp.cos(angles), kind.rope.gain * jnp.sin(angles)))
        x = weights["params"]["embedding"][tokens].astype(jnp.float32)
        return x * self.architecture.embedding_scale, rotations

    def layer(
        self,
        weights: Weights,
        x: Float[Array, "B T D"],
        rotation: Rotation,
        attend: Attend,
        cache: Any,
        tap: Callable[[str, Array], Array] = lambda name, output: output,
    ) -> tuple[Float[Array, "B T D"], Any]:
        """Applies one pre-norm layer: grouped-query attention with RoPE, and then a gated MLP.

        `weights` and `cache` are that layer's own. Returns the new `x` and the updated cache.
        Each projection's output passes through `tap`, which may record or replace it.
        """
        params, arch = weights["params"], self.architecture

        def project(h: Array, group: str) -> list[Array]:
            outputs = projections.project(weights, group, h, self.lora_scale, self.platform)
            return list(map(tap, projections.GROUPS[group], outputs))

        def residual(output: Array, norm: str) -> Array:
            output = self._norm(params[norm], output) if arch.output_norms else output
            return output.astype(jnp.float32) * arch.residual_scale

        projected = project(self._norm(params["attention_norm"], x), "qkv")
        q, k, v = (y.reshape(*x.shape[:2], -1, arch.head_size) for y in projected)
        if arch.qk_norm:
            q, k = self._norm(params["q_norm"], q), self._norm(params["k_norm"], k)
        q, k = _rotate(q, rotation, arch.query_scale), _rotate(k, rotation)
        attended, cache = attend(q, k, v, cache)
        x += residual(project(attended.reshape(*x.shape[:2], -1), "o")[0], "attention_output_norm")

        gate, up = project(self._norm(params["mlp_norm"], x), "gate_up")
        (down,) = project(_ACTIVATIONS[arch.activation](gate) * up, "down")
        return x + residual(down, "mlp_output_norm"), cache

    def final(self, weights: Weights, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        """Returns the hidden states: the last residual stream, normed and scaled for the logits."""
        return self._norm(weights["params"]["final_norm"], x, self.architecture.logit_scale)

    def apply(
        self,
        weights: Weights,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        attend: AttendOverTree,
        kept: Kept | None = None,
    ) -> Float[Array, "B T D"]:
        """Returns the hidden states.

        The layers are scanned, so one is compiled. Frozen layers, which are not stacked, are
        fetched inside the rematerialised step, so that the backward pass keeps no copy of them.
        With `kept`, both passes read the projections' outputs from there.
        """
        layers = {name: tree["layers"] for name, tree in weights.items() if "layers" in tree}
        frozen = () if is_stacked(weights["params"]) else layers.pop("params")
        x, rotations = self.embed(weights, tokens, positions)
        kinds, indices = self.architecture.kinds()
        windows = [kind.window or self.architecture.context for kind in kinds]
        policy = _REMAT_POLICIES[self.remat] if kept is None else attention.is_residual

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def step(x: Array, scanned: tuple[Array, Weights]) -> tuple[Array, Any]:
            i, own = scanned
            if frozen:
                own = own | {"params": _fetch(frozen, i)}
            if self.mesh is not None:
                rows = sharding.place(self.mesh, x.shape, (sharding.ROWS, None, None))
                x = jax.lax.with_sharding_constraint(x, rows)
            rotation, window = _of_layer(list(zip(rotations, windows, strict=True)), indices, i)
            sees = attend.within(positions, window) if any(k.window for k in kinds) else attend
            if kept is None:
                return self.layer(own, x, rotation, sees, None)
            return self.layer(own, x, rotation, sees, None, functools.partial(kept.substitute, i))

        x, _ = jax.lax.scan(step, x, (jnp.arange(self.architecture.layers), layers))
        return self.final(weights, x)

    def _norm(self, params: dict[str, Array], x: Array, gain: float = 1.0) -> Array:
        """Returns the RMS norm over the last axis, computed in float32."""
        flat = x.reshape(-1, x.shape[-1])  # On a CPU, an axis of 1 slows the sums tenfold.
        flat = flat.astype(jnp.float32)
        mean_square = jnp.square(flat).mean(-1, keepdims=True)
        scale = (params["scale"].astype(jnp.float32) + self.architecture.norm_offset) * gain
        factor = jax.lax.rsqrt(mean_square + self.architecture.norm_epsilon) * scale
        return (flat * factor).astype(self.dtype).reshape(x.shape)


def _of_layer(by_kind: list[Any], indices: list[int], i: Array) -> Any:
    """Returns the element of `by_kind` that belongs to layer `i`, which is traced."""
    if len(by_kind) == 1:
        return by_kind[0]
    return jax.tree.map(lambda *each: jnp.array(each)[jnp.array(indices)[i]], *by_kind)


@jax.jit
def _fetch(layers: tuple[Weights, ...], i: Array) -> Weights:
    """Returns layer `i`. Under its own jit, its many branches are traced once for all shapes."""
    return jax.lax.switch(i, [lambda w=w: w for w in layers])


def is_stacked(params: dict[str, Any]) -> bool:
    """Returns whether the layers are stacked, as trained weights are, or listed, as frozen ones."""
    return isinstance(params["layers"], Mapping)


def unembedding(weights: Weights) -> Float[Array, "V D"]:
    """Returns the output table, which is the embedding if the two are tied."""
    params = weights["params"]
    return params.get("unembedding", params["embedding"])


def logits(
    table: Float[Array, "V D"], hidden: Float[Array, "*T D"], platform: str = ""
) -> Float[Array, "*T V"]:
    """Returns the logits, hidden @ table^T, in float32. `platform` only picks the fastest way."""
    if projections.suits_few_tokens(hidden, platform):
        return projections.few_tokens_product(hidden, table)
    return projections.dot("...d,vd->...v", hidden, table.astype(hidden.dtype))


def _rotate(
    x: Float[Array, "B T H E"], rotation: Rotation, gain: float = 1.0
) -> Float[Array, "B T H E"]:
    """Applies RoPE, pairing each feature in a head's first half with one in its second."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return (jnp.concatenate(rotated, axis=-1) * gain).astype(x.dtype)
