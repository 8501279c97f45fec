"""Loads, draws and saves a decoder's weights: shapes, then shardings, then values into them."""

import collections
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
from flax.core.scope import LazyRng
from jax.sharding import Mesh

from grpo_jax.models import projections, sharding
from grpo_jax.models.architecture import SHAPES, Architecture, read_architecture
from grpo_jax.models.decoder import Decoder, Weights, is_stacked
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
_GEMMA_NAMES = {
    "attention_output_norm": "model.layers.{}.post_attention_layernorm",
    "mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
    "mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
}
_GRANITE_NAMES = {  # The gate's rows come first.
    **dict.fromkeys(("gate", "up"), "model.layers.{}.shared_mlp.input_linear"),
    "down": "model.layers.{}.shared_mlp.output_linear",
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


def abstract_params(
    architecture: Architecture, mesh: Mesh, dtype: Any, *, frozen: bool = False
) -> Any:
    """Returns the shapes and shardings of what `load_params` returns, without allocating it."""
    arch, count = architecture, architecture.layers

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    stack = () if frozen else (count,)
    layer = {name: {"scale": array(*stack, size)} for name, size in arch.norms().items()}
    for name, (into, out) in arch.projections().items():
        layer[name] = (
            {"kernel_t": array(out, into)} if frozen else {"kernel": array(count, into, out)}
        )
        if name in arch.biased:
            layer[name]["bias"] = array(*stack, out)
    tables = ("embedding",) if arch.tied_embeddings else ("embedding", "unembedding")
    params: dict[str, Any] = dict.fromkeys(tables, array(arch.vocab_size, arch.width))
    params["final_norm"] = {"scale": array(arch.width)}
    return sharding.abstract(mesh, params | {"layers": (layer,) * count if frozen else layer})


def load_params(model: str, mesh: Mesh, dtype: Any = jnp.float32, *, frozen: bool = False) -> Any:
    """Returns the parameters of a Hugging Face name, a folder or "random:SHAPE", on `mesh`.

    The layers of `frozen` parameters are listed, so that a sampler can share them. Those of others
    are stacked, ready to be trained.
    """
    architecture = architecture_of(model)
    shapes = abstract_params(architecture, mesh, dtype, frozen=frozen)
    if model.startswith(RANDOM):
        return jax.tree.map_with_path(functools.partial(_draw, architecture), shapes)
    folder = model_folder(model)
    tensors = find_tensors(folder)
    if architecture.tied_embeddings and HEAD in tensors:  # Of a tied pair, either may be stored.
        tensors.setdefault(EMBEDDING, tensors[HEAD])
    return jax.tree.map_with_path(functools.partial(_read, architecture, folder, tensors), shapes)


def for_sampling(decoder: Decoder, mesh: Mesh, weights: Weights) -> tuple[Weights, list[Weights]]:
    """Returns the weights for `Decoder.embed` and `final`, and those for each call of `layer`.

    Frozen arrays are shared. Stacked ones are copied, in the type that the decoder computes in,
    since the learner's next update donates them.
    """
    params, count = weights["params"], decoder.architecture.layers
    outer = {name: tree for name, tree in params.items() if name != "layers"}
    stacks = {name: tree["layers"] for name, tree in weights.items() if "layers" in tree}
    shared: list[Weights] = [{}] * count
    if is_stacked(params):
        outer = _copy(decoder.dtype, mesh, outer)
    else:
        shared = [{"params": layer} for layer in stacks.pop("params")]
    # One small program runs for each layer, since one for all of them takes seconds to compile.
    layers = [own | _unstack(decoder, mesh, stacks, i) for i, own in enumerate(shared)]
    return {"params": outer}, layers


@functools.partial(jax.jit, static_argnums=(0, 1))
def _copy(dtype: Any, mesh: Mesh, tree: Any) -> Any:
    return sharding.constrain(mesh, jax.tree.map(lambda w: jnp.array(w, dtype), tree))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unstack(decoder: Decoder, mesh: Mesh, stacks: Weights, i: int) -> Weights:
    """Returns layer `i` of each stacked collection, laid out as a frozen layer is."""
    layer = jax.tree.map(lambda w: w[i], stacks)
    for module in layer.get("params", {}).values():
        if "kernel" in module:
            module["kernel_t"] = module.pop("kernel").T
    # Tensor parallelism splits each projection's outputs, which a joined B would mix.
    if "lora" in layer and decoder.platform != "cpu" and sharding.count(mesh, "tensor") == 1:
        layer["joined"] = projections.joined(layer.pop("lora"), decoder.lora_scale)
    return _copy(decoder.dtype, mesh, layer)


def save_params(params: Any, model: str, folder: Path) -> None:
    """Writes a Hugging Face folder, with the config and the tokenizer of `model`."""
    architecture, parts = architecture_of(model), collections.defaultdict(list)
    # The paths come in the order of the alphabet, so a gate comes before its up.
    for path, leaf in jax.tree.leaves_with_path(jax.device_get(params)):
        name, stacked, order = _stored_as(architecture, path)
        for layer, tensor in enumerate(leaf if stacked else [leaf]):
            parts[name.format(layer)].append(tensor.T if order < 0 else tensor)
    tensors = {
        name: np.ascontiguousarray(np.concatenate(own) if len(own) > 1 else own[0])
        for name, own in parts.items()
    }
    _copy_all_but_weights(model, folder)
    described = json.loads((folder / "config.json").read_bytes())
    described["dtype"] = described["torch_dtype"] = str(params["embedding"].dtype)
    described["tie_word_embeddings"] = "unembedding" not in params
    described.pop("transformers_weights", None)  # It names the base model's file.
    (folder / "config.json").write_text(json.dumps(described, indent=1))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_adapter(lora: Any, model: str, alpha: float, folder: Path) -> None:
    """Writes the adapter as a folder that PEFT loads, with the tokenizer of `model`."""
    architecture, pairs = architecture_of(model), jax.device_get(lora)["layers"]
    names, tensors = _names(architecture), {}
    if architecture.stores_gate_with_up:
        pairs, alpha = _with_gate_and_up_joined(pairs), 2 * alpha
    for name, pair in pairs.items():
        for side, stacked in pair.items():
            for layer, tensor in enumerate(stacked):
                module = names[name].format(layer)
                stored_as = f"base_model.model.{module}.lora_{side.upper()}.weight"
                tensors[stored_as] = np.ascontiguousarray(tensor.T)
    described = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": pairs["q"]["a"].shape[-1],
        "lora_alpha": alpha,
        "target_modules": [names[name].rpartition(".")[2] for name in pairs],
    }
    _copy_all_but_weights(model, folder, "config.json")  # Or it would load as a whole model.
    (folder / "adapter_config.json").write_text(json.dumps(described, indent=1))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _with_gate_and_up_joined(pairs: dict[str, Any]) -> dict[str, Any]:
    """Returns the same adapter at twice the rank, with one pair for the gate and the up together.

    The other pairs are padded with zeros, since servers such as vLLM expect a single rank.
    """
    gate, up = pairs["gate"], pairs["up"]
    joined = {
        "a": np.concatenate([gate["a"], up["a"]], axis=2),
        "b": np.block([[gate["b"], 0 * up["b"]], [0 * gate["b"], up["b"]]]),
    }
    return {"gate": joined} | {
        name: {
            "a": np.block([pair["a"], 0 * pair["a"]]),
            "b": np.block([[pair["b"]], [0 * pair["b"]]]),
        }
        for name, pair in pairs.items()
        if name not in ("gate", "up")
    }


def init_lora(architecture: Architecture, rank: int, key: jax.Array) -> Any:
    """Returns an adapter for each projection in the blocks. B is zero, so it has no effect yet."""
    layers, adapters = architecture.layers, {}
    for i, (name, (into, out)) in enumerate(sorted(architecture.projections().items())):
        a = jax.random.uniform(jax.random.fold_in(key, i), (layers, into, rank), minval=-1)
        adapters[name] = {"a": a * into**-0.5, "b": jnp.zeros((layers, rank, out))}
    return {"layers": adapters}


def merge_lora(weights: Weights, lora_scale: float) -> Weights:
    """Returns weights that compute the same function without an adapter: W + scale A B."""
    params, adapters = weights["params"], weights.get("lora", {}).get("layers", {})

    def merged(layer: dict[str, Any], which: int | slice) -> dict[str, Any]:
        layer = {name: dict(module) for name, module in layer.items()}
        for name, lora in adapters.items():
            a, b = lora["a"][which], lora["b"][which]
            change = jnp.matmul(a * lora_scale, b, precision="highest")
            key, change = ("kernel", change) if is_stacked(params) else ("kernel_t", change.T)
            layer[name][key] = layer[name][key] + change
        return layer

    if is_stacked(params):
        return {"params": params | {"layers": merged(params["layers"], slice(None))}}
    layers = tuple(merged(layer, i) for i, layer in enumerate(params["layers"]))
    return {"params": params | {"layers": layers}}


def _copy_all_but_weights(model: str, folder: Path, *left_out: str) -> None:
    folder.mkdir(parents=True)
    for file in model_folder(model).iterdir():
        is_needed = file.suffix in (".json", ".txt", ".jinja", ".model")
        if is_needed and ".index." not in file.name and file.name not in left_out:
            shutil.copyfile(file, folder / file.name)


def _draw(arch: Architecture, path: tuple[Any, ...], like: Any) -> jax.Array:
    """Returns a random weight, which is the same in both layouts.

    Its key comes from its name and a count, as in a scanned Flax module. That must not change,
    since the checkpoint of an adapter on a random model does not hold the model.
    """
    *modules, name = (key.key for key in path if hasattr(key, "key"))
    if name in ("scale", "bias"):
        ones = np.full(like.shape, name == "scale", like.dtype)
        return jax.make_array_from_callback(like.shape, like.sharding, ones.__getitem__)
    keys, count = [jax.random.key(0)], 1 + (name == "unembedding")
    if modules:
        keys, count = list(jax.random.split(keys[0], arch.layers)), 2 + (modules[-1] in arch.biased)
    keys = [keys[path[1].idx]] if name == "kernel_t" else keys
    return _normal(name, like, [LazyRng.create(key, *modules, count).as_jax_rng() for key in keys])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _normal(name: str, like: Any, keys: list[jax.Array]) -> jax.Array:
    kernel = jax.nn.initializers.lecun_normal()
    if name == "kernel":
        drawn = jax.vmap(lambda key: kernel(key, like.shape[1:]))(jnp.stack(keys))
    elif name == "kernel_t":
        drawn = kernel(keys[0], like.shape[::-1]).T
    else:
        drawn = jax.random.normal(keys[0], like.shape) * like.shape[1] ** -0.5
    return jax.lax.with_sharding_constraint(drawn.astype(like.dtype), like.sharding)


def _names(arch: Architecture) -> dict[str, str]:
    """Returns each module's name in a Hugging Face file, with {} for the layer."""
    names = _HUGGING_FACE_NAMES | (_GEMMA_NAMES if arch.output_norms else {})
    return names | (_GRANITE_NAMES if arch.stores_gate_with_up else {})


def _stored_as(arch: Architecture, path: tuple[Any, ...]) -> tuple[str, bool, int]:
    """Returns a weight's Hugging Face name, whether it is stacked, and -1 if it is transposed."""
    keys = [key.key for key in path if hasattr(key, "key")]
    in_layer, listed = keys[0] == "layers", len(keys) < len(path)
    name = _names(arch)[keys[in_layer]] + (".bias" if keys[-1] == "bias" else ".weight")
    name = name.format(path[1].idx) if listed else name
    return name, in_layer and not listed, -1 if keys[-1] == "kernel" else 1


def _read(
    arch: Architecture,
    folder: Path,
    stored: dict[str, TensorLocation],
    path: tuple[Any, ...],
    like: Any,
) -> jax.Array:
    """Reads only the slices that this host's devices hold."""
    name, stacked, order = _stored_as(arch, path)
    rows, *columns = like.shape[stacked:][::order]
    module = path[-2].key if arch.stores_gate_with_up and "kernel" in path[-1].key else ""
    first, parts = {"gate": (0, 2), "up": (rows, 2)}.get(module, (0, 1))

    def read_tensor(name: str, index: tuple[slice, ...]) -> np.ndarray:
        if name not in stored:
            raise InputError(f"The safetensors files in {folder} have no tensor {name}.")
        with safetensors.safe_open(stored[name].file, "numpy") as tensors:
            tensor = tensors.get_slice(stored[name].name)
            if tuple(tensor.get_shape()) != (parts * rows, *columns):
                raise InputError(f"The shape of {name} does not match {folder / 'config.json'}.")
            wanted, *rest = index[::order]
            start, stop, _ = wanted.indices(rows)
            part = tensor[(slice(first + start, first + stop), *rest)]
        return part.T if order < 0 else part

    def read_shard(index: Any) -> np.ndarray:
        if not stacked:
            return read_tensor(name, index).astype(like.dtype)
        shard = np.empty(like.sharding.shard_shape(like.shape), like.dtype)
        for layer in range(len(shard)):
            shard[layer] = read_tensor(name.format(layer), index[1:])
        return shard

    return jax.make_array_from_callback(like.shape, like.sharding, read_shard)
