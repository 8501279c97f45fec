"""Checks whether a config fits one host's devices, by compiling for shapes without any weights."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from grpo_jax.learning import packing
from grpo_jax.learning.learner import Learner
from grpo_jax.models import sharding
from grpo_jax.models.decoder import Weights
from grpo_jax.sampling import steps
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.training import builders, policy, sizing


def check(config: ConfigDict, devices: int, device_gb: float) -> dict[str, Any]:
    """Returns the memory that each device needs, by part, and whether it fits in `device_gb`.

    It compiles for the devices here, which on a CPU are simulated.
    """
    if jax.config.values["jax_num_cpu_devices"] < devices:
        jax.config.update("jax_num_cpu_devices", devices)
    mesh = sharding.make_mesh(**config.system.mesh, devices=jax.devices()[:devices])
    plan = policy.plan(config, mesh, int(device_gb * 1e9))
    state = sharding.abstract(mesh, jax.eval_shape(_learner(config, plan).init, plan.trainable))
    held = {
        "weights": plan.frozen | plan.trainable,
        "optimizer": (state.optimizer, state.reference),
        "gradient": state.trainable,
        "sampler_weights": _sampler_weights(plan),
        "cache": _sampler(plan).cache_shapes,
    }
    gb = {name: sizing.bytes_per_device(tree) / 1e9 for name, tree in held.items()}
    # A CPU would copy every bfloat16 array to float32. Compiling in float32 gives an upper bound.
    gb |= _working_gb(config, _in_float32(plan) if jax.default_backend() == "cpu" else plan)

    resident = gb["weights"] + gb["optimizer"]
    working = max(gb["prefill_working"], gb["decode_working"])
    peaks = {
        "sampler_peak_gb": resident + gb["sampler_weights"] + gb["cache"] + working,
        "update_peak_gb": resident + gb["gradient"] + gb["update_working"],
    }
    return {
        "compiled_for": f"{mesh.size} x {jax.devices()[0].device_kind}",
        "cache_slots": plan.sampler_sizes.cache_slots,
        "microbatch_tokens": plan.microbatch_sizes[-1],
        "gb_on_all_devices": {name: _whole_gb(tree) for name, tree in held.items()},
        "gb_on_each_device": gb,
        **peaks,
        "peak_gb": max(peaks.values()),
        "fits": max(peaks.values()) <= device_gb,
    }


def _working_gb(config: ConfigDict, plan: policy.Plan) -> dict[str, float]:
    """Returns the memory of each program's temporaries, at its largest shape."""
    sampler, learner, sizes = _sampler(plan), _learner(config, plan), plan.sampler_sizes
    held = _sampler_weights(plan), sampler.cache_shapes
    prefill = sampler.prefill.lower(*held, *sampler.prefill_inputs([], sizes.chunks[-1]))
    decode = sampler.decode.lower(*held, *sampler.decode_inputs([], sizes.rows[-1]))
    batch = learner.place(packing.empty_batch(plan.microbatch_sizes[-1], learner.rows))
    if learner.objective.kl:
        batch = batch._replace(reference_logprobs=batch.sampler_logprobs)
    programs = {
        "prefill_working": prefill.compile(),
        "decode_working": decode.compile(),
        "update_working": learner.compile_gradient(plan.trainable, batch),
    }
    return {name: p.memory_analysis().temp_size_in_bytes / 1e9 for name, p in programs.items()}


def _in_float32(plan: policy.Plan) -> policy.Plan:
    frozen = jax.tree.map(lambda shape: shape.update(dtype=jnp.float32), plan.frozen)
    return replace(plan, decoder=plan.decoder.clone(dtype=jnp.float32), frozen=frozen)


def _learner(config: ConfigDict, plan: policy.Plan) -> Learner:
    optimizer = builders.build_optimizer(config)
    objective = builders.variant_of(config).objective
    return Learner(
        plan.decoder, plan.mesh, plan.frozen, optimizer, objective, plan.microbatch_sizes
    )


def _sampler(plan: policy.Plan) -> Sampler:
    return Sampler(plan.decoder, plan.mesh, plan.sampler_sizes, stop_ids=[0])


def _sampler_weights(plan: policy.Plan) -> Weights:
    copy = functools.partial(steps.sampling_weights, plan.decoder, plan.mesh)
    return sharding.abstract(plan.mesh, jax.eval_shape(copy, plan.frozen | plan.trainable))


def _whole_gb(tree: Any) -> float:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 1e9
