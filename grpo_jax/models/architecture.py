"""Describes what tells one decoder from another, and reads that from a Hugging Face config.

Every family is Llama's decoder with some of these changes, which are all data:

    Qwen2      biases on q, k and v
    Qwen3      a norm on each head of q and k
    Mistral    a sliding window, in some versions
    SmolLM3    no RoPE in every fourth layer
    Granite    multipliers on the embedding, the scores, the residuals and the logits
    Gemma 3    Qwen3's norms and one after each block, GELU, and a window in five layers of six
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from grpo_jax.types import InputError

_GRANITES = ("granite", "granitemoehybrid")
_WINDOWED = ("qwen2", "qwen3", "mistral", "ministral", "smollm3", "gemma3_text")
_FAMILIES = ("llama", *_WINDOWED, *_GRANITES)
_ORIGINAL = "original_max_position_embeddings"  # The context before RoPE was stretched.


@dataclass(frozen=True)
class Rope:
    """Holds a rotary position embedding, which turns pair i of a head by position x frequency[i].

    Attributes:
      frequencies: [E / 2]. All are 0 in a layer without RoPE.
      gain: a factor on the turned queries and keys, which YaRN uses to sharpen the softmax.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0

    @classmethod
    def plain(cls, theta: float, head_size: int) -> "Rope":
        """Returns the unscaled frequencies, theta^(-2i / E)."""
        return cls(tuple((theta ** -(np.arange(0, head_size, 2) / head_size)).tolist()))


@dataclass(frozen=True)
class LayerKind:
    """Holds what may differ between the layers of one model."""

    rope: Rope
    window: int | None = None  # A token sees this many positions, its own included. None is all.


@dataclass(frozen=True)
class Architecture:
    """Holds the sizes and options that tell one decoder from another."""

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    layers: int
    pattern: tuple[LayerKind, ...]  # The layers' kinds, repeated if there are more layers.
    norm_epsilon: float = 1e-6
    tied_embeddings: bool = True
    qk_norm: bool = False
    biased: tuple[str, ...] = ()  # The projections that have a bias.
    activation: str = "silu"  # Or "gelu", in its tanh form.
    output_norms: bool = False  # Whether attention's and the MLP's outputs are normed too.
    norm_offset: float = 0.0  # Is added to each norm's stored scale.
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # A factor on the scores, beside the usual 1 / sqrt(E).
    residual_scale: float = 1.0  # A factor on what attention and the MLP add to the stream.
    logit_scale: float = 1.0
    stores_gate_with_up: bool = False  # Whether its files hold the two as one matrix.

    def projections(self) -> dict[str, tuple[int, int]]:
        """Returns the numbers of inputs and outputs of each projection in a layer."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        wide = self.mlp_width
        outputs = {"q": queries, "k": keys, "v": keys, "gate": wide, "up": wide}
        shapes = {name: (self.width, out) for name, out in outputs.items()}
        return shapes | {"o": (queries, self.width), "down": (wide, self.width)}

    def norms(self) -> dict[str, int]:
        """Returns the size of each norm in a layer."""
        outputs = ("attention_output_norm", "mlp_output_norm") if self.output_norms else ()
        norms = dict.fromkeys(("attention_norm", "mlp_norm", *outputs), self.width)
        return norms | dict.fromkeys(("q_norm", "k_norm") if self.qk_norm else (), self.head_size)

    def kinds(self) -> tuple[list[LayerKind], list[int]]:
        """Returns the distinct kinds of layer, and each layer's index among them."""
        distinct = list(dict.fromkeys(self.pattern))
        indices = [distinct.index(kind) for kind in self.pattern]
        return distinct, [indices[i % len(indices)] for i in range(self.layers)]


def _shape(sizes: tuple[int, ...], layers: int, theta: float = 1e6, **rest: Any) -> Architecture:
    vocab_size, width, mlp_width, heads, kv_heads, head_size, context = sizes
    pattern = (LayerKind(Rope.plain(theta, head_size)),)
    return Architecture(
        vocab_size, width, mlp_width, heads, kv_heads, head_size, context, layers, pattern, **rest
    )


# The architectures of "random:SHAPE" models, which need no download.
SHAPES = {
    "tiny": _shape((320, 64, 128, 4, 2, 16, 2048), layers=2, theta=1e4),
    "smollm2-135m": _shape((49152, 576, 1536, 9, 3, 64, 8192), layers=30, theta=1e5),
    "qwen3-0.6b": _shape((151936, 1024, 3072, 16, 8, 128, 40960), layers=28, qk_norm=True),
    "qwen3-1.7b": _shape((151936, 2048, 6144, 16, 8, 128, 40960), layers=28, qk_norm=True),
    "qwen3-4b": _shape((151936, 2560, 9728, 32, 8, 128, 40960), layers=36, qk_norm=True),
    "qwen3-14b": _shape(
        (151936, 5120, 17408, 40, 8, 128, 40960), 40, tied_embeddings=False, qk_norm=True
    ),
    "qwen2.5-7b": _shape(
        (152064, 3584, 18944, 28, 4, 128, 32768), 28, tied_embeddings=False, biased=("q", "k", "v")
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
    if feature := _unsupported(family, config):
        raise refuse(feature)

    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    extended = (
        rope["factor"] * rope[_ORIGINAL]
        for rope in _rope_settings(config)
        if rope["rope_type"] == "yarn" and rope["factor"]
    )
    sizes = {
        "vocab_size": config["vocab_size"],
        "width": config["hidden_size"],
        "mlp_width": config["intermediate_size"],
        "heads": config["num_attention_heads"],
        "kv_heads": config["num_key_value_heads"],
        "head_size": head_size,
        "context": int(max([config["max_position_embeddings"], *extended])),
        "layers": config["num_hidden_layers"],
        "pattern": _layer_kinds(family, config, head_size),
        "norm_epsilon": config["rms_norm_eps"],
        "tied_embeddings": config["tie_word_embeddings"],
    }
    return Architecture(**sizes | _changes(family, config, head_size))


def _unsupported(family: str, config: dict[str, Any]) -> str:
    """Returns the feature of a known family that the decoder lacks, or "" if there is none."""
    attention = {"attention", "full_attention", "sliding_attention"}
    if others := set(config.get("layer_types") or ()) - attention:
        return f"it has {min(others)!r} (Mamba) layers. Of Granite 4, take a model without -h-"
    if family == "granitemoehybrid" and config["num_local_experts"]:
        return "it is a mixture of experts"
    for rope in _rope_settings(config):
        if rope["rope_type"] not in ("default", "linear", "llama3", "yarn"):
            return f"it has {rope['rope_type']!r} RoPE scaling"
        if rope.get("partial_rotary_factor", 1) != 1:
            return "its RoPE turns only part of each head"
    is_gemma = family == "gemma3_text"
    activation = config["hidden_activation" if is_gemma else "hidden_act"]
    if activation != ("gelu_pytorch_tanh" if is_gemma else "silu"):
        return f"its activation is {activation!r}"
    for name in (
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ):
        if is_gemma and config.get(name):
            return f"it sets {name}"
    return "it is quantised" if config.get("quantization_config") else ""


def _changes(family: str, config: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Returns the fields in which a family's layers differ from Llama's."""
    biased: tuple[str, ...] = ("q", "k", "v") if family == "qwen2" else ()
    if config.get("attention_bias") and family not in ("qwen2", "mistral", "ministral"):
        biased += ("q", "k", "v", "o")
    if config.get("mlp_bias") and family in ("llama", "smollm3", "granite"):
        biased += ("gate", "up", "down")
    changes: dict[str, Any] = {"biased": biased, "qk_norm": family in ("qwen3", "gemma3_text")}
    if family in _GRANITES:
        changes["embedding_scale"] = config["embedding_multiplier"]
        changes["query_scale"] = config["attention_multiplier"] * head_size**0.5
        changes["residual_scale"] = config["residual_multiplier"]
        changes["logit_scale"] = 1 / config["logits_scaling"]
    if family == "granitemoehybrid":
        changes |= {"mlp_width": config["shared_intermediate_size"], "stores_gate_with_up": True}
    if family == "gemma3_text":
        changes |= {"activation": "gelu", "output_norms": True, "norm_offset": 1.0}
        changes["embedding_scale"] = config["hidden_size"] ** 0.5
        changes["query_scale"] = (head_size / config["query_pre_attn_scalar"]) ** 0.5
    return changes


def _layer_types(config: dict[str, Any]) -> list[str]:
    """Returns each layer's type. Mistral lists none, and has its window in all or none of them."""
    is_sliding = config["model_type"] == "mistral" and config.get("sliding_window")
    usual = "sliding_attention" if is_sliding else "full_attention"
    return config.get("layer_types") or [usual] * config["num_hidden_layers"]


def _rope_settings(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns each layer's RoPE settings. Gemma has one set for each type of layer."""
    settings = config["rope_parameters"]
    return [settings.get(kind, settings) for kind in _layer_types(config)]


def _layer_kinds(family: str, config: dict[str, Any], head_size: int) -> tuple[LayerKind, ...]:
    turns = [True] * config["num_hidden_layers"]
    if family == "smollm3":
        turns = config["no_rope_layers"]  # Despite its name, 1 marks a layer with RoPE.
    elif family == "granitemoehybrid" and config["position_embedding_type"] != "rope":
        turns = [False] * len(turns)
    window = config.get("sliding_window") if family in _WINDOWED else None
    return tuple(
        LayerKind(
            _rope(settings, config, head_size) if has_rope else Rope((0.0,) * (head_size // 2)),
            window if kind == "sliding_attention" else None,
        )
        for kind, settings, has_rope in zip(
            _layer_types(config), _rope_settings(config), turns, strict=False
        )
    )


def _rope(settings: dict[str, Any], config: dict[str, Any], head_size: int) -> Rope:
    """Returns a RoPE whose slow pairs may be slowed further by `factor`, to stretch the context.

    "linear" slows all pairs. "llama3" and "yarn" (arXiv 2309.00071) keep those that make many
    turns within the original context, slow those that make few, and blend the ones between.
    """
    theta, kind = settings["rope_theta"], settings["rope_type"]
    plain = Rope.plain(theta, head_size)
    if kind == "default":
        return plain
    frequencies, original = np.array(plain.frequencies), settings.get(_ORIGINAL, 0)
    factor = settings["factor"] or config["max_position_embeddings"] / original
    kept, gain = np.zeros(len(frequencies)), 1.0
    if kind == "llama3":
        bounds = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = np.interp(original * frequencies / (2 * np.pi), bounds, [0, 1])
    elif kind == "yarn":
        turns = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
        first, last = head_size / 2 * np.log(original / (2 * np.pi * turns)) / np.log(theta)
        if settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        kept = 1 - np.clip((np.arange(len(kept)) - first) / (last - first or 1e-3), 0, 1)
        gain = settings.get("attention_factor") or _yarn_gain(settings, factor)
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), gain)


def _yarn_gain(settings: dict[str, Any], factor: float) -> float:
    """Returns 1 + 0.1 ln(factor), or the ratio of two such gains if the config weighs them."""
    step = 0.1 * math.log(max(factor, 1))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    return (1 + step * above) / (1 + step * below) if above and below else 1 + step
