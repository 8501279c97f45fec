"""Plans and loads the model that a config names, sized to the devices' memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.learning import losses
from grpo_jax.models import sharding, weights
from grpo_jax.models.byte_tokenizer import byte_chat_format
from grpo_jax.models.chat import ChatFormat, load_chat_format
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.models.hub import model_folder
from grpo_jax.sampling.cache import abstract_cache
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.sampling.sampler import Sampler, Sizes
from grpo_jax.training import hosts
from grpo_jax.types import InputError

_USABLE = 0.6  # The share of free memory to plan for; the rest is for temporaries.
_JUDGE_BATCH = 16


@dataclass(frozen=True)
class Plan:
    """Holds the mesh, shapes and sizes, which are all decided before any weight is loaded."""

    decoder: Decoder
    mesh: Mesh
    frozen: Weights  # Shapes only.
    trainable: Weights
    sampler_sizes: Sizes
    microbatch_sizes: list[int]


def start_jax(system: ConfigDict) -> None:
    """Joins the other hosts, if there are any, and turns on the compilation cache."""
    if system.distributed and not jax.distributed.is_initialized():
        try:
            jax.distributed.initialize(system.coordinator, system.num_hosts, system.host_id)
        except ValueError as error:
            raise InputError(
                f"Cannot join the other hosts ({error}). Set system.coordinator, "
                "system.num_hosts and system.host_id."
            ) from None
        # CPU hosts connect at their first exchange, and wait only 30 s there. Loading takes longer.
        hosts.barrier("start")
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = Path(system.cache_dir).expanduser() / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def chat_format(model: str, syntax: str = "auto") -> ChatFormat:
    """Returns the tokenizer and chat template of a model."""
    if model.startswith(weights.RANDOM):
        return byte_chat_format()
    return load_chat_format(str(model_folder(model, weights=False)), syntax)


def plan(config: ConfigDict, mesh: Mesh | None = None, memory: int | None = None) -> Plan:
    """Returns the plan for a config, or refuses one that does not fit in memory.

    `memory` is that of one device, in bytes. It and `mesh` default to this machine's.
    """
    model, system = config.model, config.system
    mesh = mesh or sharding.make_mesh(**system.mesh)
    architecture = weights.architecture_of(model.name)
    if model.context > architecture.context:
        raise InputError(f"model.context is past this model's limit of {architecture.context}.")
    decoder = Decoder(
        architecture,
        jnp.dtype(model.dtype),
        model.lora_alpha / max(model.lora_rank, 1),
        system.remat,
        mesh,
        fused_attention=_fuses_attention(config),
    )
    params = weights.abstract_params(architecture, mesh, decoder.dtype)
    if model.lora_rank:
        lora = jax.eval_shape(lambda: weights.init_lora(params, model.lora_rank, jax.random.key(0)))
        frozen, trainable = {"params": params}, {"lora": sharding.abstract(mesh, lora)}
    else:  # Small updates would vanish in bfloat16.
        frozen, trainable = {}, {"params": weights.abstract_params(architecture, mesh, jnp.float32)}
    if config.grpo.variant == "ppo":
        head = jax.eval_shape(lambda: losses.init_head(architecture.width))
        trainable["value"] = sharding.abstract(mesh, head)

    # Resident: the weights, Adam's two moments, and the KL's reference.
    trained = bytes_per_device(trainable)
    free = (memory or _device_memory()) - bytes_per_device(frozen)
    free -= trained * (4 if config.grpo.kl else 3)
    local = hosts.local_mesh(mesh)
    if config.reward.weights.ruler and not config.reward.judge.base_url:
        free -= _judge_bytes(config, local)
    sampler_copy = bytes_per_device(sharding.abstract(local, params))
    slots = system.cache_slots or min(
        _cache_slots(decoder, local, system.cache_block, free - sampler_copy),
        system.max_batch * model.context,
    )
    gradients = 2 * trained  # A microbatch's, and their sum.
    tokens = _microbatch_tokens(decoder, mesh, free - gradients)
    if 0 < system.cache_slots < model.context:
        raise InputError(f"system.cache_slots must be at least model.context={model.context}.")
    if min(slots, tokens) < model.context:
        raise InputError(
            f"A conversation of model.context={model.context} tokens does not fit: there is room "
            f"for {slots} in the cache and {tokens} in the learner. Shorten the context, or try "
            "model.dtype=bfloat16, system.remat=full, LoRA or more devices."
        )
    return Plan(
        decoder,
        mesh,
        frozen,
        trainable,
        _sampler_sizes(system, slots, system.max_batch),
        buckets(min(tokens, max(system.microbatch_tokens, model.context)), system.buckets),
    )


def load_frozen(config: ConfigDict, planned: Plan) -> Weights:
    """Returns the weights that are not trained: the base model under LoRA, or else none."""
    if not planned.frozen:
        return {}
    return {"params": weights.load_params(config.model.name, planned.mesh, planned.decoder.dtype)}


def load_untrained(config: ConfigDict, planned: Plan) -> Weights:
    """Returns the trainable weights before any training."""
    new = {name: shapes for name, shapes in planned.trainable.items() if name != "params"}

    def init() -> Weights:
        made: Weights = {}
        if "lora" in new:
            key = jax.random.key(seeds.derive(config.seed, "lora") % 2**31)
            made["lora"] = weights.init_lora(planned.frozen["params"], config.model.lora_rank, key)
        if "value" in new:
            made["value"] = losses.init_head(planned.decoder.architecture.width)
        return made

    untrained = jax.jit(init, out_shardings=sharding.shardings(planned.mesh, new))()
    if not planned.frozen:
        untrained["params"] = weights.load_params(config.model.name, planned.mesh, jnp.float32)
    return untrained


def load_judge(config: ConfigDict, mesh: Mesh) -> LocalModel:
    """Returns the local judge, loaded on this host's devices and compiled."""
    name, mesh = config.reward.judge.model, hosts.local_mesh(mesh)
    decoder = Decoder(weights.architecture_of(name), jnp.dtype(judge_dtype(config)))
    context = min(config.reward.judge.context, decoder.architecture.context)
    chat = chat_format(name)
    sizes = _sampler_sizes(config.system, 2 * context, _JUDGE_BATCH)
    judge = LocalModel(Sampler(decoder, mesh, sizes, chat.stop_ids), chat, context)
    # Read in the type that checkpoints come in, since the sampler makes a copy of its own.
    judge.load({"params": weights.load_params(name, mesh, jnp.bfloat16)})
    judge.sampler.warm_up()
    return judge


def judge_dtype(config: ConfigDict) -> str:
    """Returns the dtype that the local judge computes in."""
    return config.reward.judge.dtype or config.model.dtype


def _device_memory() -> int:
    """Returns one device's total bytes. Free bytes would vary between hosts and restarts."""
    stats = jax.local_devices()[0].memory_stats()
    return (
        stats["bytes_limit"] if stats else psutil.virtual_memory().total // jax.local_device_count()
    )


def bytes_per_device(tree: Any) -> int:
    """Returns the bytes that a tree of sharded arrays or shapes takes on one device."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _cache_slots(decoder: Decoder, mesh: Mesh, block: int, free_bytes: int) -> int:
    """Returns how many tokens of KV cache fit, in whole blocks."""
    one_block = abstract_cache(decoder.architecture, mesh, decoder.dtype, block)
    return max(0, int(_USABLE * free_bytes / bytes_per_device(one_block))) * block


def _microbatch_tokens(decoder: Decoder, mesh: Mesh, free_bytes: int) -> int:
    """Returns how many tokens fit in one row of a microbatch.

    Each layer keeps its input and, unless `decoder.remat` is "full", its projections' outputs.
    """
    arch = decoder.architecture
    outputs = 2 * (arch.heads + arch.kv_heads) * arch.head_size + 2 * arch.mlp_width + arch.width
    outputs = outputs * jnp.dtype(decoder.dtype).itemsize // sharding.count(mesh, "tensor")
    kept = 4 * arch.width + (0 if decoder.remat == "full" else outputs)
    return max(0, int(_USABLE * free_bytes / (arch.layers * kept + 4 * outputs)))


def buckets(largest: int, count: int, granule: int = 128) -> list[int]:
    """Returns up to `count` evenly spaced sizes, each a whole number of granules."""
    return sorted({math.ceil(largest * (i + 1) / count / granule) * granule for i in range(count)})


def _judge_bytes(config: ConfigDict, mesh: Mesh) -> int:
    judge, dtype = config.reward.judge, jnp.dtype(judge_dtype(config))
    architecture = weights.architecture_of(judge.model)
    cache = abstract_cache(architecture, mesh, dtype, 2 * judge.context)
    return bytes_per_device((weights.abstract_params(architecture, mesh, dtype), cache))


def _sampler_sizes(system: ConfigDict, slots: int, max_batch: int) -> Sizes:
    block = system.cache_block
    return Sizes(math.ceil(slots / block) * block, max_batch, system.prefill_tokens, block)


def _fuses_attention(config: ConfigDict) -> bool:
    """Returns whether to use a fused kernel. A CPU has none, and cuDNN none for float32."""
    if config.system.attention != "auto":
        return config.system.attention == "fused"
    platform = jax.default_backend()
    return platform == "tpu" or (platform == "gpu" and config.model.dtype == "bfloat16")
