"""Builds the device mesh, and holds the rules that say where each array lives on it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from grpo_jax.types import InputError

ROWS = ("data", "fsdp")  # The mesh axes that split a batch.

Axis = str | tuple[str, ...] | None


def make_mesh(
    data: int = -1, fsdp: int = 1, tensor: int = 1, devices: Sequence[Any] | None = None
) -> Mesh:
    """Returns a (data, fsdp, tensor) mesh, along which hosts vary slowest.

    One axis may be -1, to take the devices that are left.
    """
    devices = sorted(devices or jax.devices(), key=lambda d: (d.process_index, d.id))
    try:
        grid = np.array(devices).reshape(data, fsdp, tensor)
    except ValueError:
        raise InputError(
            f"A mesh of data={data}, fsdp={fsdp}, tensor={tensor} does not fit the "
            f"{len(devices)} device(s) here."
        ) from None
    return Mesh(grid, ("data", "fsdp", "tensor"), axis_types=(AxisType.Auto,) * 3)


def platform(mesh: Mesh | None) -> str:
    """Returns "cpu", "gpu" or "tpu": what a program for this mesh, or for none, is compiled for."""
    return jax.default_backend() if mesh is None else mesh.devices.flat[0].platform


def count(mesh: Mesh, axis: Axis) -> int:
    """Returns the number of parts into which `axis` splits an array."""
    names = (axis,) if isinstance(axis, str) else axis or ()
    return math.prod(mesh.shape[name] for name in names)


def place(mesh: Mesh, shape: Sequence[int] = (), axes: Sequence[Axis] = ()) -> NamedSharding:
    """Returns the sharding of `shape`'s last dimensions over `axes`, where they divide evenly."""
    padded = [*[None] * len(shape), *axes][len(axes) :]
    even = [
        axis if count(mesh, axis) > 1 and size % count(mesh, axis) == 0 else None
        for size, axis in zip(shape, padded, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*even) if any(even) else PartitionSpec())


def shardings(mesh: Mesh, tree: Any) -> Any:
    """Returns a sharding for each leaf of the weights, or of an optimiser's state for them."""

    def rule(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        *_, module, name = None, None, *(getattr(key, "key", None) for key in path)
        into, out = ("tensor", "fsdp") if module in ("o", "down") else ("fsdp", "tensor")
        axes: dict[str | None, tuple[Axis, ...]] = {
            "kernel": (into, out),
            "kernel_t": (out, into),
            "a": (into, None),
            "b": (None, out),
            "embedding": ("tensor", "fsdp"),
            "unembedding": ("tensor", "fsdp"),
        }
        return place(mesh, leaf.shape, axes.get(name, ()))

    return jax.tree.map_with_path(rule, tree)


def constrain(mesh: Mesh, tree: Any) -> Any:
    """Returns `tree`, inside a jitted function, held to its `shardings`."""
    return jax.lax.with_sharding_constraint(tree, shardings(mesh, tree))


def abstract(mesh: Mesh, tree: Any) -> Any:
    """Returns the shapes of `tree`, each with its sharding."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        tree,
        shardings(mesh, tree),
    )
