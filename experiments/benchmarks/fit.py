"""Whether a config fits its devices, found by compiling for shapes alone: no weight is loaded."""

import functools
from typing import Any

import jax
from ml_collections import ConfigDict

from grpo_jax import sizing
from grpo_jax.learning import packing
from grpo_jax.learning.learner import Learner
from grpo_jax.models import sharding
from grpo_jax.recipes import grpo, policy
from grpo_jax.sampling import steps
from grpo_jax.sampling.sampler import Sampler


def check(config: ConfigDict, devices: int, device_gb: float) -> dict[str, Any]:
    """Compiles for the devices here, which on a CPU are simulated. Sizes are for one device."""
    if jax.config.values["jax_num_cpu_devices"] < devices:
        jax.config.update("jax_num_cpu_devices", devices)
    mesh = sharding.make_mesh(**config.system.mesh, devices=jax.devices()[:devices])
    plan = policy.plan(config, mesh, int(device_gb * 1e9))
    optimizer = grpo.build_optimizer(config.optimizer, config.grpo.steps)
    objective = grpo.variant_of(config).objective
    learner = Learner(plan.decoder, mesh, plan.frozen, optimizer, objective, plan.microbatch_sizes)
    state = sharding.abstract(mesh, jax.eval_shape(learner.init, plan.trainable))
    sampler = Sampler(plan.decoder, mesh, plan.sampler_sizes, stop_ids=[0])
    copy = functools.partial(steps.sampling_weights, plan.decoder, mesh)
    weights = sharding.abstract(mesh, jax.eval_shape(copy, plan.frozen | plan.trainable))

    sizes, cache = plan.sampler_sizes, sampler.cache_shapes
    prefill = sampler.prefill.lower(weights, cache, *sampler.prefill_inputs([], sizes.chunks[-1]))
    decode = sampler.decode.lower(weights, cache, *sampler.decode_inputs([], sizes.rows[-1]))
    batch = learner.place(packing.empty_batch(plan.microbatch_sizes[-1], learner.rows))
    held = {
        "weights": plan.frozen | plan.trainable,
        "optimizer": (state.optimizer, state.reference),
        "gradient": state.trainable,
        "sampler_weights": weights,
        "cache": cache,
    }
    gb = {name: sizing.bytes_per_device(tree) / 1e9 for name, tree in held.items()}
    gb["prefill_working"] = _working_gb(prefill.compile())
    gb["decode_working"] = _working_gb(decode.compile())
    gb["update_working"] = _working_gb(learner.compile_gradient(state.trainable, batch))

    resident = gb["weights"] + gb["optimizer"]
    sampling = (
        gb["sampler_weights"] + gb["cache"] + max(gb["prefill_working"], gb["decode_working"])
    )
    peaks = {
        "sampler_peak_gb": resident + sampling,
        "update_peak_gb": resident + gb["gradient"] + gb["update_working"],
    }
    return {
        "compiled_for": f"{mesh.size} x {jax.devices()[0].device_kind}",
        "cache_slots": sizes.cache_slots,
        "microbatch_tokens": plan.microbatch_sizes[-1],
        "gb_on_all_devices": {name: _whole_gb(tree) for name, tree in held.items()},
        "gb_on_each_device": gb,
        **peaks,
        "peak_gb": max(peaks.values()),
        "fits": max(peaks.values()) <= device_gb,
    }


def _working_gb(compiled: Any) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e9


def _whole_gb(tree: Any) -> float:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 1e9
