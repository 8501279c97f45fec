"""Defines one decoder for the Llama, Qwen2 and Qwen3 families, and reads their configs.

Axes: B rows, T tokens, D width, H query heads, K key-value heads, E head size, V vocabulary.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from grpo_jax.models.sharding import ROWS, place
from grpo_jax.types import InputError

Weights = dict[str, Any]  # The Flax collections "params" and, if there is an adapter, "lora".
_Rotation = tuple[Float[Array, "B T 1 E/2"], Float[Array, "B T 1 E/2"]]

_FAMILIES = ("llama", "qwen2", "qwen3")
# What the backward pass keeps; the rest it computes again.
_REMAT_POLICIES = {
    "elementwise": jax.checkpoint_policies.save_only_these_names("projection", "attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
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


class _Linear(nn.Module):
    """Computes x W + b, plus `lora_scale` x A B where the "lora" collection has an A and a B."""

    features: int
    use_bias: bool
    lora_scale: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        y = _product(x, kernel.astype(x.dtype))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        if self.has_variable("lora", "a"):
            a, b = (self.variables["lora"][name].astype(x.dtype) for name in "ab")
            y += _product(checkpoint_name(_matmul(x, a) * self.lora_scale, "projection"), b)
        return checkpoint_name(y, "projection")


def _matmul(x: Array, w: Array) -> Array:
    """Returns x @ w, summed in float32, which is the only fast bfloat16 product on a CPU."""
    return jnp.matmul(x, w, preferred_element_type=jnp.float32).astype(x.dtype)


@jax.custom_vjp
def _product(x: Float[Array, "B T I"], w: Float[Array, "I O"]) -> Float[Array, "B T O"]:
    """Returns x @ w, with a gradient that neither mixes types nor transposes the wide side."""
    return _matmul(x, w)


def _product_backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, w = saved
    d_w = jnp.tensordot(x, d_out, ((0, 1), (0, 1)), preferred_element_type=jnp.float32)
    return _matmul(d_out, w.T), d_w.astype(w.dtype)


_product.defvjp(lambda x, w: (_matmul(x, w), (x, w)), _product_backward)


class _Block(nn.Module):
    """Applies one pre-norm layer: grouped-query attention with RoPE, and then a SwiGLU MLP."""

    architecture: Architecture
    dtype: Any
    lora_scale: float
    mesh: Mesh | None

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], rotation: _Rotation, attend: Attend, cache: Any
    ) -> tuple[Float[Array, "B T D"], Any]:
        arch = self.architecture

        def linear(name: str, features: int, h: Array) -> Array:
            return _Linear(features, name in arch.biased, self.lora_scale, name=name)(h)

        def norm(name: str, h: Array) -> Array:
            flat = h.reshape(-1, h.shape[-1])  # On a CPU, an axis of 1 slows the sums tenfold.
            return nn.RMSNorm(arch.norm_epsilon, self.dtype, name=name)(flat).reshape(h.shape)

        def heads(name: str, count: int, h: Array) -> Array:
            return linear(name, count * arch.head_size, h).reshape(*h.shape[:2], count, -1)

        if self.mesh is not None and cache is None:
            x = jax.lax.with_sharding_constraint(x, place(self.mesh, x.shape, (ROWS, None, None)))
        h = norm("attention_norm", x)
        q, k = heads("q", arch.heads, h), heads("k", arch.kv_heads, h)
        v = heads("v", arch.kv_heads, h)
        if arch.qk_norm:
            q, k = norm("q_norm", q), norm("k_norm", k)
        attended, cache = attend(_rotate(q, rotation), _rotate(k, rotation), v, cache)
        x += linear("o", arch.width, attended.reshape(*x.shape[:2], -1))

        h = norm("mlp_norm", x)
        h = nn.silu(linear("gate", arch.mlp_width, h)) * linear("up", arch.mlp_width, h)
        return x + linear("down", arch.width, h), cache


_apply_block = jax.jit(_Block.apply, static_argnums=0)  # Traced once for all the layers.


class Decoder(nn.Module):
    """Maps tokens to final hidden states. `logits` then projects only those that are needed.

    Without a cache the layers are stacked under "layers" and scanned, which compiles fast. With one
    they are "layer_0", "layer_1", ...: slicing a stack would copy the weights for each token.
    """

    architecture: Architecture
    dtype: Any = jnp.float32
    lora_scale: float = 1.0
    remat: str = "elementwise"
    mesh: Mesh | None = None  # The learner's mesh, over which rows are split.
    fused_attention: bool = False  # Whether the learner uses `FusedAttention`.

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        attend: Attend,
        cache: tuple[Any, ...] | None = None,
    ) -> tuple[Float[Array, "B T D"], tuple[Any, ...] | None]:
        """Returns the hidden states after the final norm, and the updated cache if there is one."""
        arch = self.architecture
        init = nn.initializers.normal(arch.width**-0.5)
        embedding = self.param("embedding", init, (arch.vocab_size, arch.width))
        if not arch.tied_embeddings:
            self.param("unembedding", init, (arch.vocab_size, arch.width))
        angles = positions[..., None, None] * arch.rope_frequencies()
        rotation = jnp.cos(angles), jnp.sin(angles)
        settings = arch, self.dtype, self.lora_scale, self.mesh

        x = embedding[tokens].astype(jnp.float32)  # The residual stream stays in float32.
        if cache is None:
            stack = nn.scan(
                nn.remat(_Block, policy=_REMAT_POLICIES[self.remat], prevent_cse=False),
                variable_axes={"params": 0, "lora": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=arch.layers,
            )
            x, _ = stack(*settings, name="layers")(x, rotation, attend, None)
        else:
            block, layers = _Block(*settings, parent=None), list(cache)
            for i in range(arch.layers):
                own = {name: tree[f"layer_{i}"] for name, tree in self.variables.items()}
                x, layers[i] = _apply_block(block, own, x, rotation, attend, layers[i])
            cache = tuple(layers)
        return nn.RMSNorm(arch.norm_epsilon, self.dtype, name="final_norm")(x), cache


def unembedding(weights: Weights) -> Float[Array, "V D"]:
    """Returns the output table, which is the embedding if the two are tied."""
    params = weights["params"]
    return params.get("unembedding", params["embedding"])


def logits(table: Float[Array, "V D"], hidden: Float[Array, "*T D"]) -> Float[Array, "*T V"]:
    """Returns the logits, hidden @ table^T, in float32."""
    table = table.astype(hidden.dtype)
    return jnp.einsum("...d,vd->...v", hidden, table, preferred_element_type=jnp.float32)


def _rotate(x: Float[Array, "B T H E"], rotation: _Rotation) -> Float[Array, "B T H E"]:
    """Applies RoPE, pairing each feature in a head's first half with one in its second."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
