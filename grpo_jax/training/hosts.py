"""Shares work between hosts: each rolls out on its own devices, and all see every result."""

import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from grpo_jax.models import sharding
from grpo_jax.training import concurrency

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_leader() -> bool:
    """Returns whether this is host 0, which alone writes logs and holds the memory."""
    return jax.process_index() == 0


def barrier(name: str) -> None:
    """Waits for every host to get here."""
    multihost_utils.sync_global_devices(name)


def all_hold(condition: Callable[[], bool]) -> bool:
    """Waits for every host to get here, and only then checks the condition on each."""
    barrier("condition")
    return bool(multihost_utils.process_allgather(np.bool_(condition())).all())


def on_any(flag: bool) -> bool:
    """Returns whether any host's flag is set, so that all act on one host's clock or signal."""
    return flag if jax.process_count() == 1 else not all_hold(lambda: not flag)


def my_share(items: Sequence[Item]) -> Sequence[Item]:
    """Returns the items that this host works on."""
    return items[jax.process_index() :: jax.process_count()]


async def share_out(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
) -> list[Result]:
    """Runs this host's share of the items concurrently. Returns every host's results, in order."""
    hosts = jax.process_count()
    mine = await concurrency.gather(*map(work, my_share(items)))
    if hosts == 1:
        return mine
    shares = await concurrency.in_thread(_exchange, mine)  # Other rollouts go on meanwhile.
    return [shares[i % hosts][i // hosts] for i in range(len(items))]


def _exchange(mine: list[Result]) -> list[list[Result]]:
    """Waits for every host, and returns the results of each."""
    data = np.frombuffer(pickle.dumps(mine), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.pad(data, (0, 2 ** longest.bit_length() - len(data)))  # Few shapes to compile.
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def local_mesh(mesh: Mesh) -> Mesh:
    """Returns this host's part of `mesh`, on which it samples."""
    return sharding.make_mesh(**mesh.local_mesh.shape, devices=mesh.local_devices)


def local_copy(tree: Any, mesh: Mesh) -> Any:
    """Returns the whole weights on this host's devices. Every host must call it.

    An array that the host already holds whole is shared. Others are gathered into a copy.
    """
    if jax.process_count() == 1:
        return tree
    local = local_mesh(mesh)
    names = ("host", *local.axis_names)
    by_host = Mesh(mesh.devices.reshape(-1, *local.devices.shape), names, (AxisType.Auto,) * 4)

    def copy(array: jax.Array, placed: jax.NamedSharding) -> jax.Array:
        on_each_host = jax.NamedSharding(by_host, placed.spec)
        if not array.sharding.is_equivalent_to(on_each_host, array.ndim):
            array = jax.device_put(array, on_each_host)
        shards = [shard.data for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, placed, shards)

    return jax.tree.map(copy, tree, sharding.shardings(local, tree))
