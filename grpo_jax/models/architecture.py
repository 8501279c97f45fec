"""What tells one decoder from another, and how to read it from a Hugging Face config."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grpo_jax.types import InputError

_FAMILIES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3 slows the rotations whose wavelength is long beside its first context."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Architecture:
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
        frequencies = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if scaling := self.rope_scaling:
            turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
            kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
            frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
        return frequencies.astype(np.float32)


# For random weights, which need no download.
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
    """Refuses, by name, whatever the decoder would compute differently from transformers."""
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
