"""Attention over a prefix tree in one kernel: cuDNN's on a GPU, and Splash on a TPU.

Both kernels take the mask whole, so unlike `TreeAttention` this needs memory for T x T flags.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models import sharding

_SPLASH_BLOCK = 512

Mask = Bool[Array, "B 1 T T"]
Queries = Float[Array, "B T H E"]
Keys = Float[Array, "B T K E"]


class FusedAttention(struct.PyTreeNode):
    mask: Mask
    mesh: Mesh = struct.field(pytree_node=False)
    platform: str = struct.field(pytree_node=False)

    @classmethod
    def over(cls, ends: Int[Array, "B T"], mesh: Mesh, platform: str) -> "FusedAttention":
        j = jnp.arange(ends.shape[1])
        i = j[:, None]
        # A padding token sees itself, since an empty row would be NaN.
        return cls(((j <= i) & (i < ends[:, None, None, :])) | (i == j), mesh, platform)

    def __call__(self, q: Queries, k: Keys, v: Keys, cache: Any) -> tuple[Queries, Any]:
        heads = sharding.place(self.mesh, k.shape, (sharding.ROWS, None, "tensor", None)).spec
        rows = sharding.place(self.mesh, self.mask.shape, (sharding.ROWS, None, None, None)).spec
        on_each_device = jax.shard_map(
            _cudnn if self.platform == "gpu" else self._splash,
            mesh=self.mesh,
            in_specs=(heads, heads, heads, rows),
            out_specs=heads,
            check_vma=False,
        )
        return checkpoint_name(on_each_device(q, k, v, self.mask), "attention"), cache

    def _splash(self, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
        """Anywhere but on a TPU the kernel is interpreted, which serves only to test it."""
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        size = math.gcd(q.shape[1], _SPLASH_BLOCK)
        names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
        blocks = splash.BlockSizes(**{f"block_{name}": size for name in names})  # type: ignore[arg-type]

        def one_row(q: Array, k: Array, v: Array, mask: Array) -> Array:
            kernel = splash.make_splash_mha_single_device(
                mask, block_sizes=blocks, interpret=self.platform != "tpu"
            )
            # This flag only names a profiler scope, but under jit it is traced and cannot be read.
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
            by_head = (x.swapaxes(0, 1) for x in (q * q.shape[-1] ** -0.5, k, v))
            return kernel(*by_head).swapaxes(0, 1)  # type: ignore[union-attr]

        return jnp.stack([one_row(*row) for row in zip(q, k, v, mask, strict=True)])


def _cudnn(q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
    # The mask is within the causal one; saying so lets the kernel skip half of the blocks.
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")
