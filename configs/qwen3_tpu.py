"""Qwen3-4B on Enron mail, on a TPU slice. Run one command, and share its workdir, on every host."""

from ml_collections import ConfigDict

from grpo_jax.configs import base, qwen3_gpu


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = qwen3_gpu.get_config(variant)
    config.grpo.groups_per_step = 32
    # A host samples on its own four chips, so the tensor axis stays within a host.
    config.system.mesh.update(data=1, fsdp=-1, tensor=4)
    config.system.update(distributed=True, remat="full")
    return base.variant(config, variant)
