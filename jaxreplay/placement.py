"""Allocating a buffer or ring on the device, or over the mesh, that the user chose."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxreplay.checks import options
from jaxreplay.prioritized import Prioritized
from jaxreplay.shards import WHOLE, Across, Shards
from jaxreplay.storage.state import AnyStore


def check_device(device: Any, num_envs: int | None, capacity: int) -> Shards | None:
    if device is None or isinstance(device, jax.Device):
        return None
    if not isinstance(device, NamedSharding):
        raise TypeError(
            f"device must be a jax.Device, such as jax.devices('cpu')[0], or a NamedSharding, got "
            f"{device!r}."
        )
    if len(device.spec) != 1 or device.spec[0] is None:
        raise ValueError(
            f"device must name the mesh axis to spread environments over, as in "
            f"NamedSharding(mesh, jax.P('envs')), got {device.spec}."
        )
    if num_envs is None:
        raise ValueError("Shards divide the environments among them, so init needs num_envs.")
    if capacity > options.INT32_MAX:
        raise ValueError(f"capacity {capacity:,} is past the limit of 2**31 - 1.")
    shards = Shards(device.mesh, device.spec[0])
    shards.check_divides("num_envs", num_envs)
    return shards


def platform_of(device: Any) -> str:
    """The kind of device on which a store for this checked `device` will live."""
    if isinstance(device, NamedSharding):
        device = device.mesh.devices.flat[0] if isinstance(device.mesh, Mesh) else None
    device = device or jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def place(
    allocate: Callable[[Prioritized | None], AnyStore],
    priority: Prioritized | None,
    device: Any,
    shards: Shards | None,
) -> AnyStore:
    """`allocate` makes one shard. No device ever holds more than its own."""
    if device is None:
        return allocate(priority)
    if shards is None:
        with jax.default_device(device):
            return jax.device_put(allocate(jax.device_put(priority, device)), device)

    def one_shard(priority: Prioritized | None) -> AnyStore:
        store = allocate(priority)
        first = jax.lax.axis_index(shards.axis_name) * store._streams.num_envs
        names = first + jnp.arange(store._streams.num_envs, dtype=jnp.int32)
        streams, starts = store._streams.replace(names=names), store._starts
        return store.replace(
            _streams=streams,
            _starts=starts and starts.replace(streams=starts.streams.replace(names=names)),
            _priorities=store._priorities
            and store._priorities.replace(across=Across(shards.axis_name)),
            _shards=shards,
        )

    return jax.jit(lambda priority: shards.map(one_shard, (priority,), (WHOLE,), 0))(priority)
