"""Plans and loads the model that a config names, sized to the devices' memory."""

import bisect
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.learning import losses
from grpo_jax.models import sharding, weights
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.byte_tokenizer import byte_chat_format
from grpo_jax.models.chat import ChatFormat, load_chat_format
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.models.hub import model_folder
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.training import devices, hosts, sizing
from grpo_jax.types import InputError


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
    """Claims the GPUs' memory, joins any other hosts, and turns on the compilation cache."""
    devices.claim_gpu_memory()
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

    `memory` is what JAX may use on one device, in bytes. It and `mesh` default to this machine's.
    """
    model = config.model
    mesh, memory = mesh or sharding.make_mesh(**config.system.mesh), memory or devices.memory()
    architecture = weights.architecture_of(model.name)
    if model.context > architecture.context:
        raise InputError(f"model.context is past this model's limit of {architecture.context}.")
    if 0 < config.system.cache_slots < model.context:
        raise InputError(f"system.cache_slots must be at least model.context={model.context}.")
    if planned := _fitting_plan(config, architecture, mesh, memory):
        return planned
    raise InputError(
        f"A conversation of model.context={model.context} tokens does not fit beside {model.name} "
        f"in the {memory / 1e9:.1f} GB that JAX may use on each device. "
        + _advice(config, architecture, mesh, memory)
    )


def _fitting_plan(
    config: ConfigDict, architecture: Architecture, mesh: Mesh, memory: int
) -> Plan | None:
    """Returns the plan, or None if there is no room for one whole conversation."""
    model, system, device = config.model, config.system, devices.of(mesh)
    dtype = devices.dtype(model.dtype, device)
    added = sharding.abstract(mesh, jax.eval_shape(lambda: _added_weights(config, architecture)))
    if model.lora_rank:
        params = weights.abstract_params(architecture, mesh, dtype, frozen=True)
        frozen, trainable = {"params": params}, added
    else:  # Small updates would vanish in bfloat16.
        params = weights.abstract_params(architecture, mesh, jnp.float32)
        frozen, trainable = {}, {"params": params, **added}

    scale = model.lora_alpha / max(model.lora_rank, 1)
    fused = devices.fuses_attention(system.attention, device, dtype, architecture)
    for remat in ("elementwise", "full") if system.remat == "auto" else (system.remat,):
        decoder = Decoder(architecture, dtype, scale, remat, mesh, fused_attention=fused)
        sampler, tokens = sizing.room(config, decoder, frozen, trainable, memory)
        if min(sampler.cache_slots, tokens) >= model.context:
            return Plan(decoder, mesh, frozen, trainable, sampler, buckets(tokens, system.buckets))
    return None


def _added_weights(config: ConfigDict, architecture: Architecture) -> Weights:
    """Returns the initial weights that training adds to the model: any adapter and value head."""
    added: Weights = {}
    if rank := config.model.lora_rank:
        key = jax.random.key(seeds.derive(config.seed, "lora") % 2**31)
        added["lora"] = weights.init_lora(architecture, rank, key)
    if config.grpo.variant == "ppo":
        added["value"] = losses.init_head(architecture.width)
    return added


def _advice(config: ConfigDict, architecture: Architecture, mesh: Mesh, memory: int) -> str:
    """Returns the changes to a refused config that would make it fit. Each has been sized."""

    def fits(changes: dict[str, Any]) -> bool:
        changed = config.copy_and_resolve_references()
        changed.update_from_flattened_dict(changes)
        return _fitting_plan(changed, architecture, mesh, memory) is not None

    def with_longest_context(changes: dict[str, Any]) -> dict[str, Any] | None:
        contexts = range(config.model.context, config.agent.max_tokens, -sizing.GRANULE)
        i = bisect.bisect(contexts, False, key=lambda n: fits(changes | {"model.context": n}))
        if i == len(contexts):
            return None
        return changes | {"model.context": contexts[i]} if i else changes

    savings: dict[str, Any] = {}
    if config.system.remat == "elementwise":
        savings["system.remat"] = "auto"
    if config.model.dtype == "float32" and devices.has_bfloat16(devices.of(mesh)):
        savings["model.dtype"] = "bfloat16"
    if config.grpo.staleness:
        savings["grpo.staleness"] = 0
    if not config.model.lora_rank:
        savings["model.lora_rank"] = 16
    alone = [{name: value} for name, value in savings.items() if fits({name: value})]
    together = [] if alone or not savings else [with_longest_context(savings)]
    found = [
        " with ".join(f"{name}={value}" for name, value in changes.items())
        for changes in (*alone, *together, with_longest_context({}))
        if changes
    ]
    others = "a smaller model, or more devices along system.mesh.tensor"
    if sizing.judge_bytes(config, hosts.local_mesh(mesh)):
        others = f"a judge on a server (reward.judge.base_url), {others}"
    return f"Set {', or '.join(found)}. Or use {others}." if found else f"Use {others}."


def load_frozen(config: ConfigDict, planned: Plan) -> Weights:
    """Returns the weights that are not trained: the base model under LoRA, or else none."""
    if not planned.frozen:
        return {}
    name, dtype = config.model.name, planned.decoder.dtype
    return {"params": weights.load_params(name, planned.mesh, dtype, frozen=True)}


def load_untrained(config: ConfigDict, planned: Plan) -> Weights:
    """Returns the trainable weights before any training."""
    added = {name: shapes for name, shapes in planned.trainable.items() if name != "params"}
    init = functools.partial(_added_weights, config, planned.decoder.architecture)
    untrained = jax.jit(init, out_shardings=sharding.shardings(planned.mesh, added))()
    if not planned.frozen:
        untrained["params"] = weights.load_params(config.model.name, planned.mesh, jnp.float32)
    return untrained


def load_judge(config: ConfigDict) -> LocalModel:
    """Returns the local judge, loaded on this host's devices and compiled."""
    name = config.reward.judge.model
    mesh = hosts.local_mesh(sharding.make_mesh(**config.system.mesh))
    decoder, sizes = sizing.judge(config, mesh)
    chat = chat_format(name)
    judge = LocalModel(Sampler(decoder, mesh, sizes, chat.stop_ids), chat, sizes.context)
    judge.load({"params": weights.load_params(name, mesh, decoder.dtype, frozen=True)})
    judge.sampler.warm_up()
    return judge


def buckets(largest: int, count: int, granule: int = sizing.GRANULE) -> list[int]:
    """Returns up to `count` evenly spaced sizes, each a whole number of granules."""
    return sorted({math.ceil(largest * (i + 1) / count / granule) * granule for i in range(count)})
