"""Defines one decoder for the Llama, Qwen2 and Qwen3 families, and reads their configs.

A collection of weights holds its layers under "layers", in one of two layouts:

    stacked   {"q": {"kernel": [layers, in, out]}, ...}    trained, as checkpoints store it
    listed    ({"q": {"kernel_t": [out, in]}, ...}, ...)   frozen, a subtree for each layer

The sampler needs the second, since slicing a stack would copy the weights for each token. The
learner takes either, so the two share one copy of the frozen weights.

Axes: B rows, T tokens, D width, H query heads, K key-value heads, E head size, V vocabulary.
"""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from grpo_jax.models import attention, projections, sharding
from grpo_jax.models.activations import Kept
from grpo_jax.types import InputError

Weights = dict[str, Any]  # The collections "params" and, if there is an adapter, "lora".
Rotation = tuple[Float[Array, "B T 1 E/2"], Float[Array, "B T 1 E/2"]]

_FAMILIES = ("llama", "qwen2", "qwen3")
_policies = jax.checkpoint_policies
# What the backward pass keeps; the rest it computes again.
_REMAT_POLICIES = {
    "elementwise": _policies.save_from_both_policies(
        _policies.save_only_these_names("projection"), attention.is_residual
    ),
    "full": _policies.nothing_saveable,
}


@dataclass(frozen=True)
class RopeScaling:
    """Holds Llama 3's RoPE scaling, which slows the rotations that have long wavelengths."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Architecture:
    """Holds the sizes and options that tell one decoder from another."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    rope_theta: float = 1e6
    rope_scaling: RopeScaling | None = None
    norm_epsilon: float = 1e-6
    tied_embeddings: bool = True
    qk_norm: bool = False
    biased: tuple[str, ...] = ()  # The projections that have a bias.

    def projections(self) -> dict[str, tuple[int, int]]:
        """Returns the numbers of inputs and outputs of each projection in a layer."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        wide = self.mlp_width
        outputs = {"q": queries, "k": keys, "v": keys, "gate": wide, "up": wide}
        shapes = {name: (self.width, out) for name, out in outputs.items()}
        return shapes | {"o": (queries, self.width), "down": (wide, self.width)}

    def rope_frequencies(self) -> np.ndarray:
        """Returns the angle per position, [E / 2]. Before any scaling it is theta^(-2i / E)."""
        frequencies = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if scaling := self.rope_scaling:
            turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
            kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
            frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
        return frequencies.astype(np.float32)


# The architectures of "random:SHAPE" models, which need no download.
SHAPES = {
    "tiny": Architecture(320, 64, 128, 2, 4, 2, 16, context=2048, rope_theta=1e4),
    "smollm2-135m": Architecture(49152, 576, 1536, 30, 9, 3, 64, context=8192, rope_theta=1e5),
    "qwen3-0.6b": Architecture(151936, 1024, 3072, 28, 16, 8, 128, context=40960, qk_norm=True),
    "qwen3-1.7b": Architecture(151936, 2048, 6144, 28, 16, 8, 128, context=40960, qk_norm=True),
    "qwen3-4b": Architecture(151936, 2560, 9728, 36, 32, 8, 128, context=40960, qk_norm=True),
    "qwen2.5-7b": Architecture(
        152064, 3584, 18944, 28, 28, 4, 128, 32768, tied_embeddings=False, biased=("q", "k", "v")
    ),
}


def read_architecture(folder: Path) -> Architecture:
    """Returns the architecture in a Hugging Face folder's config.

    Raises `InputError`, naming the feature, if the decoder would compute anything differently from
    transformers.
    """
    import transformers  # Slow to import, and random weights do without it.

    def refuse(what: str) -> InputError:
        return InputError(f"The model in {folder} is not supported: {what}.")

    try:
        family = json.loads((folder / "config.json").read_bytes()).get("model_type")
    except ValueError as error:
        raise refuse(f"its config.json is not JSON ({error})") from None
    if family not in _FAMILIES:
        raise refuse(f"its architecture is {family!r}, not one of {', '.join(_FAMILIES)}")
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    rope = config["rope_parameters"]
    if rope["rope_type"] not in ("default", "llama3"):
        raise refuse(f"it has {rope['rope_type']!r} RoPE scaling")
    if "sliding_attention" in (config.get("layer_types") or ()):
        raise refuse("it has sliding-window attention")
    if config["hidden_act"] != "silu":
        raise refuse(f"its activation is {config['hidden_act']!r}")
    if config.get("quantization_config"):
        raise refuse("it is quantised")

    scaling = None
    if rope["rope_type"] == "llama3":
        scaling = RopeScaling(**{name: rope[name] for name in RopeScaling.__annotations__})
    biased: tuple[str, ...] = ("q", "k", "v") if family == "qwen2" else ()
    if config.get("attention_bias") and family != "qwen2":
        biased += ("q", "k", "v", "o")
    if config.get("mlp_bias"):
        biased += ("gate", "up", "down")
    return Architecture(
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        context=config["max_position_embeddings"],
        rope_theta=rope["rope_theta"],
        rope_scaling=scaling,
        norm_epsilon=config["rms_norm_eps"],
        tied_embeddings=config["tie_word_embeddings"],
        qk_norm=family == "qwen3",
        biased=biased,
    )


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

    def clone(self, **changes: Any) -> "Decoder":
        """Returns a decoder with some settings changed."""
        return replace(self, **changes)

    def embed(
        self, weights: Weights, tokens: Int[Array, "B T"], positions: Int[Array, "B T"]
    ) -> tuple[Float[Array, "B T D"], Rotation]:
        """Returns the first residual stream, which stays in float32, and RoPE's rotation."""
        angles = positions[..., None, None] * self.architecture.rope_frequencies()
        x = weights["params"]["embedding"][tokens].astype(jnp.float32)
        return x, (jnp.cos(angles), jnp.sin(angles))

    def layer(
        self,
        weights: Weights,
        x: Float[Array, "B T D"],
        rotation: Rotation,
        attend: Attend,
        cache: Any,
        tap: Callable[[str, Array], Array] = lambda name, output: output,
    ) -> tuple[Float[Array, "B T D"], Any]:
        """Applies one pre-norm layer: grouped-query attention with RoPE, and then a SwiGLU MLP.

        `weights` and `cache` are that layer's own. Returns the new `x` and the updated cache.
        Each projection's output passes through `tap`, which may record or replace it.
        """
        params = weights["params"]

        def project(h: Array, group: str) -> list[Array]:
            outputs = projections.project(weights, group, h, self.lora_scale, self.platform)
            return list(map(tap, projections.GROUPS[group], outputs))

        projected = project(self._norm(params["attention_norm"], x), "qkv")
        q, k, v = (y.reshape(*x.shape[:2], -1, self.architecture.head_size) for y in projected)
        if self.architecture.qk_norm:
            q, k = self._norm(params["q_norm"], q), self._norm(params["k_norm"], k)
        attended, cache = attend(_rotate(q, rotation), _rotate(k, rotation), v, cache)
        x += project(attended.reshape(*x.shape[:2], -1), "o")[0]

        gate, up = project(self._norm(params["mlp_norm"], x), "gate_up")
        return x + project(jax.nn.silu(gate) * up, "down")[0], cache

    def final(self, weights: Weights, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        """Returns the hidden states: the last residual stream after the final norm."""
        return self._norm(weights["params"]["final_norm"], x)

    def apply(
        self,
        weights: Weights,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        attend: Attend,
        kept: Kept | None = None,
    ) -> tuple[Float[Array, "B T D"], Any]:
        """Returns the hidden states, and what `attend` gave as each layer's cache, stacked.

        The layers are scanned, so one is compiled. Frozen layers, which are not stacked, are
        fetched inside the rematerialised step, so that the backward pass keeps no copy of them.
        With `kept`, both passes read the projections' outputs from there.
        """
        layers = {name: tree["layers"] for name, tree in weights.items() if "layers" in tree}
        frozen = () if is_stacked(weights["params"]) else layers.pop("params")
        x, rotation = self.embed(weights, tokens, positions)
        policy = _REMAT_POLICIES[self.remat] if kept is None else attention.is_residual

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def step(x: Array, scanned: tuple[Array, Weights]) -> tuple[Array, Any]:
            i, own = scanned
            if frozen:
                own = own | {"params": _fetch(frozen, i)}
            if self.mesh is not None:
                rows = sharding.place(self.mesh, x.shape, (sharding.ROWS, None, None))
                x = jax.lax.with_sharding_constraint(x, rows)
            if kept is None:
                return self.layer(own, x, rotation, attend, None)
            return self.layer(own, x, rotation, attend, None, functools.partial(kept.substitute, i))

        x, caches = jax.lax.scan(step, x, (jnp.arange(self.architecture.layers), layers))
        return self.final(weights, x), caches

    def _norm(self, params: dict[str, Array], x: Array) -> Array:
        """Returns the RMS norm over the last axis, computed in float32."""
        flat = x.reshape(-1, x.shape[-1])  # On a CPU, an axis of 1 slows the sums tenfold.
        flat = flat.astype(jnp.float32)
        mean_square = jnp.square(flat).mean(-1, keepdims=True)
        factor = jax.lax.rsqrt(mean_square + self.architecture.norm_epsilon) * params["scale"]
        return (flat * factor).astype(self.dtype).reshape(x.shape)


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


def _rotate(x: Float[Array, "B T H E"], rotation: Rotation) -> Float[Array, "B T H E"]:
    """Applies RoPE, pairing each feature in a head's first half with one in its second."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
