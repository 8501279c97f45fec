"""Loads, draws and saves a decoder's weights: shapes, then shardings, then values into them."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from grpo_jax.models import sharding
from grpo_jax.models.attention import TreeAttention
from grpo_jax.models.decoder import SHAPES, Architecture, Decoder, Weights, read_architecture
from grpo_jax.models.hub import (
    EMBEDDING,
    HEAD,
    TensorLocation,
    find_tensors,
    has_own_head,
    model_folder,
)
from grpo_jax.types import InputError

RANDOM = "random:"  # A model named "random:SHAPE" has random weights.

_HUGGING_FACE_NAMES = {
    "embedding": "model.embed_tokens",
    "unembedding": "lm_head",
    "final_norm": "model.norm",
    "attention_norm": "model.layers.{}.input_layernorm",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    **{name: f"model.layers.{{}}.self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"model.layers.{{}}.self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"model.layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def architecture_of(model: str) -> Architecture:
    """Returns the architecture of a Hugging Face name, a folder, or "random:SHAPE".

    As in transformers, a stored head that differs from the embedding is used even if the config
    ties the two. Fine-tuning often leaves a model so.
    """
    if not model.startswith(RANDOM):
        described = read_architecture(model_folder(model, weights=False))
        is_tied = described.tied_embeddings and not has_own_head(model_folder(model))
        return replace(described, tied_embeddings=is_tied)
    if (shape := model.removeprefix(RANDOM)) not in SHAPES:
        raise InputError(f"There is no shape {shape!r}. Choose from {', '.join(SHAPES)}.")
    return SHAPES[shape]


def abstract_params(architecture: Architecture, mesh: Mesh, dtype: Any) -> Any:
    """Returns the parameters' shapes and shardings, without allocating them."""
    shapes = jax.eval_shape(functools.partial(_random_params, architecture, dtype))
    return sharding.abstract(mesh, shapes)


def load_params(model: str, mesh: Mesh, dtype: Any = jnp.float32) -> Any:
    """Returns the parameters of a Hugging Face name, a folder or "random:SHAPE", on `mesh`."""
    architecture = architecture_of(model)
    shapes = abstract_params(architecture, mesh, dtype)
    if model.startswith(RANDOM):
        draw = functools.partial(_random_params, architecture, dtype)
        return jax.jit(draw, out_shardings=sharding.shardings(mesh, shapes))()
    folder = model_folder(model)
    tensors = find_tensors(folder)
    if architecture.tied_embeddings and HEAD in tensors:  # Of a tied pair, either may be stored.
        tensors.setdefault(EMBEDDING, tensors[HEAD])
    return jax.tree.map_with_path(functools.partial(_read, folder, tensors), shapes)


def save_params(params: Any, model: str, folder: Path) -> None:
    """Writes a Hugging Face folder, with the config and the tokenizer of `model`."""
    tensors = {}
    for path, leaf in jax.tree.leaves_with_path(jax.device_get(params)):
        name, stacked, order = _stored_as(path)
        for layer, tensor in enumerate(leaf if stacked else [leaf]):
            tensors[name.format(layer)] = np.ascontiguousarray(tensor.T if order < 0 else tensor)
    _copy_all_but_weights(model, folder)
    described = json.loads((folder / "config.json").read_bytes())
    described["dtype"] = described["torch_dtype"] = str(params["embedding"].dtype)
    described["tie_word_embeddings"] = "unembedding" not in params
    described.pop("transformers_weights", None)  # It names the base model's file.
    (folder / "config.json").write_text(json.dumps(described, indent=1))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_adapter(lora: Any, model: str, alpha: float, folder: Path) -> None:
    """Writes the adapter as a folder that PEFT loads, with the tokenizer of `model`."""
    tensors = {}
    for name, pair in jax.device_get(lora)["layers"].items():
        for side, stacked in pair.items():
            for layer, tensor in enumerate(stacked):
                module = _HUGGING_FACE_NAMES[name].format(layer)
                stored_as = f"base_model.model.{module}.lora_{side.upper()}.weight"
                tensors[stored_as] = np.ascontiguousarray(tensor.T)
    described = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": lora["layers"]["q"]["a"].shape[-1],
        "lora_alpha": alpha,
        "target_modules": [f"{name}_proj" for name in lora["layers"]],
    }
    _copy_all_but_weights(model, folder, "config.json")  # Or it would load as a whole model.
    (folder / "adapter_config.json").write_text(json.dumps(described, indent=1))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def init_lora(params: Any, rank: int, key: jax.Array) -> Any:
    """Returns an adapter for each projection in the blocks. B is zero, so it has no effect yet."""
    kernels = {name: p["kernel"].shape for name, p in params["layers"].items() if "kernel" in p}
    adapters = {}
    for i, (name, (layers, into, out)) in enumerate(sorted(kernels.items())):
        a = jax.random.uniform(jax.random.fold_in(key, i), (layers, into, rank), minval=-1)
        adapters[name] = {"a": a * into**-0.5, "b": jnp.zeros((layers, rank, out))}
    return {"layers": adapters}


def merge_lora(weights: Weights, lora_scale: float) -> Weights:
    """Returns weights that compute the same function without an adapter: W + scale A B."""
    layers = dict(weights["params"]["layers"])
    for name, lora in weights.get("lora", {}).get("layers", {}).items():
        change = jnp.matmul(lora["a"] * lora_scale, lora["b"], precision="highest")
        layers[name] = layers[name] | {"kernel": layers[name]["kernel"] + change}
    return {"params": weights["params"] | {"layers": layers}}


def _copy_all_but_weights(model: str, folder: Path, *left_out: str) -> None:
    folder.mkdir(parents=True)
    for file in model_folder(model).iterdir():
        is_needed = file.suffix in (".json", ".txt", ".jinja", ".model")
        if is_needed and ".index." not in file.name and file.name not in left_out:
            shutil.copyfile(file, folder / file.name)


def _random_params(architecture: Architecture, dtype: Any) -> Any:
    ones = jnp.ones((1, 1), jnp.int32)
    params = Decoder(architecture).init(jax.random.key(0), ones, ones, TreeAttention(ones))
    return jax.tree.map(lambda p: p.astype(dtype), params["params"])


def _stored_as(path: tuple[Any, ...]) -> tuple[str, bool, int]:
    """Returns a weight's Hugging Face name, whether each layer has one, and -1 if transposed."""
    keys = [key.key for key in path]
    stacked = keys[0] == "layers"
    name = _HUGGING_FACE_NAMES[keys[stacked]] + (".bias" if keys[-1] == "bias" else ".weight")
    return name, stacked, -1 if keys[-1] == "kernel" else 1


def _read(
    folder: Path, stored: dict[str, TensorLocation], path: tuple[Any, ...], like: Any
) -> jax.Array:
    """Reads only the slices that this host's devices hold."""
    name, stacked, order = _stored_as(path)

    def read_tensor(name: str, index: tuple[slice, ...]) -> np.ndarray:
        if name not in stored:
            raise InputError(f"The safetensors files in {folder} have no tensor {name}.")
        with safetensors.safe_open(stored[name].file, "numpy") as tensors:
            tensor = tensors.get_slice(stored[name].name)
            if tuple(tensor.get_shape()) != like.shape[stacked:][::order]:
                raise InputError(f"The shape of {name} does not match {folder / 'config.json'}.")
            part = tensor[index[::order]]
        return part.T if order < 0 else part

    def read_shard(index: Any) -> np.ndarray:
        if not stacked:
            return read_tensor(name, index).astype(like.dtype)
        shard = np.empty(like.sharding.shard_shape(like.shape), like.dtype)
        for layer in range(len(shard)):
            shard[layer] = read_tensor(name.format(layer), index[1:])
        return shard

    return jax.make_array_from_callback(like.shape, like.sharding, read_shard)
