"""Places a buffer or ring on its devices, and runs functions on those devices.

A buffer or ring is either on one device, or is split across devices by environment. Each device's
part is called a *shard*. With 8 environments and 4 devices, each shard is a complete buffer for 2
environments. The rest of the package can therefore treat a shard like any other buffer.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreplay.aliases import AxisName, Device, PyTree, Shape
from jaxreplay.checks.scalars import INT32_MAX, is_traced, last_axis
from jaxreplay.xla import versions
from jaxreplay.xla.jitting import jit_both_ways
from jaxreplay.xla.versions import mark_as_varying, varying_axes


class Partition(enum.Enum):
    """Says which axis of an argument or a result is split across devices, for a sharded buffer."""

    REPLICATED = enum.auto()  # no axis is divided, and every shard has the whole array
    ENVS = enum.auto()  # axis 0 of [num_envs, ...], and of every array inside a buffer or ring
    ENVS_AFTER_TIME = enum.auto()  # axis 1 of [time, num_envs, ...]
    BATCH = enum.auto()  # the last batch axis of [*batch, ...]
    BATCH_AFTER_TIME = enum.auto()  # the last batch axis of [time, *batch, ...]


@dataclasses.dataclass(frozen=True)
class Shards:
    """Describes how a buffer or ring is split across devices."""

    mesh: Mesh | jax.sharding.AbstractMesh
    axis_name: AxisName

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self._names)

    @property
    def are_entered(self) -> bool:
        """Whether the caller is inside a `shard_map` over `axis_name`, and sees one shard."""
        return set(self._names) <= set(jax.sharding.get_abstract_mesh().manual_axes)

    def sharding(self, partition: Partition, batch: Shape = ()) -> NamedSharding:
        """Returns the JAX sharding that splits an array across devices as `partition` says."""
        axis = {
            Partition.REPLICATED: -1,
            Partition.ENVS: 0,
            Partition.ENVS_AFTER_TIME: 1,
            Partition.BATCH: len(batch) - 1,
            Partition.BATCH_AFTER_TIME: len(batch),
        }[partition]
        spec = PartitionSpec() if axis < 0 else PartitionSpec(*[None] * axis, self.axis_name)
        return NamedSharding(self.mesh, spec)

    def map(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        partitions: tuple[PyTree, ...],
        returns: PyTree,
        batch: Shape = (),
    ) -> Any:
        """Runs `function(*args)` with `jax.shard_map`, for a sampled batch of the shape `batch`."""
        ins, outs = jax.tree.map(
            lambda partition: self.sharding(partition, batch), (partitions, returns)
        )
        axis_type = self.mesh.axis_types[self.mesh.axis_names.index(self._names[0])]
        if axis_type == jax.sharding.AxisType.Explicit:
            # If the mesh axis has the type `Explicit`, `shard_map` does not split its arguments
            # across the devices by itself, and raises an error instead. So split them first.
            args = jax.tree.map(lambda sharding, arg: versions.reshard(arg, sharding), ins, args)
        ins, outs = jax.tree.map(lambda sharding: sharding.spec, (ins, outs))
        return jax.shard_map(function, mesh=self.mesh, in_specs=ins, out_specs=outs)(*args)

    @property
    def _names(self) -> tuple[AxisName, ...]:
        return self.axis_name if isinstance(self.axis_name, tuple) else (self.axis_name,)


class ShardedFunction:
    """Jits `function(store, *args)` so that it runs on each shard, for `store.compiled`."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: tuple[str, ...],
        partitions: dict[str, Partition],
        returns: PyTree,
    ) -> None:
        self._names = [*inspect.signature(function).parameters][1:]
        self._partitions = {
            x: partitions.get(x, Partition.REPLICATED) for x in self._names if x not in static
        }

        # `fixed` is a tuple of `(name, value)` pairs for the static arguments. `traced` is a dict
        # of the other arguments.
        def on_shards(store: Any, shards: Shards, batch: Shape, fixed: Any, traced: Any) -> Any:
            def one_shard(store: Any, arguments: dict[str, Any]) -> Any:
                return function(store, **arguments, **dict(fixed))

            return shards.map(
                one_shard, (store, traced), (Partition.ENVS, self._partitions), returns, batch
            )

        self._jitted = jit_both_ways(on_shards, ("shards", "batch", "fixed"))

    def __call__(self, shards: Shards, store: Any, args: tuple[Any, ...], donate: bool) -> Any:
        given = dict(zip(self._names, args, strict=True))
        batch = given.get("shape", ())
        if indices := [
            given[name]
            for name, partition in self._partitions.items()
            if partition is Partition.BATCH
        ]:
            batch = jax.tree.leaves(indices)[0].shape
            _check_divides(
                "The index's last axis", last_axis(batch), shards.count, shards.axis_name
            )
        traced = {
            x: _send(given.pop(x), shards.sharding(partition, batch))
            for x, partition in self._partitions.items()
        }
        return self._jitted[donate](store, shards, batch, tuple(given.items()), traced)


def as_device(device: Any) -> Device | None:
    """Validates a `device` argument. The sharding of an ordinary array stands for its device."""
    if isinstance(device, jax.sharding.Sharding):
        _check_memory_kind(device)
        if not isinstance(device, NamedSharding) and len(device.device_set) == 1:
            [device] = device.device_set
    if not isinstance(device, jax.Device | NamedSharding | None):
        raise TypeError(
            f"device must be a jax.Device, such as jax.devices('cpu')[0], or a NamedSharding, got "
            f"{device!r}."
        )
    return device


def shards_for(device: Device | None, num_envs: int | None, capacity: int) -> Shards | None:
    """Returns how a buffer will be divided among devices, or None if `device` is no sharding."""
    if not isinstance(device, NamedSharding):
        return None
    versions.check_shards_are_supported()
    if len(device.spec) != 1 or device.spec[0] is None:
        raise ValueError(
            f"device must name the mesh axis to spread environments over, as in "
            f"NamedSharding(mesh, PartitionSpec('envs')), got {device.spec}."
        )
    if num_envs is None:
        raise ValueError(
            "A sharded buffer divides its environments among the devices, so init needs num_envs. "
            "Pass a num_envs that is a multiple of the number of shards."
        )
    if capacity > INT32_MAX:
        raise ValueError(
            f"capacity is {capacity:,}, but the limit is 2**31 - 1. Use a smaller capacity."
        )
    shards = Shards(device.mesh, device.spec[0])
    _check_divides("num_envs", num_envs, shards.count, shards.axis_name)
    return shards


def _check_memory_kind(sharding: Any) -> None:
    """Raises ValueError if `sharding` asks for special memory, such as `"pinned_host"`.

    A buffer is read and written by index, and XLA can do that only in a device's default memory.
    """
    kind = sharding.memory_kind
    if kind is not None and kind != sharding.with_memory_kind(None).memory_kind:
        raise ValueError(
            f"device has memory_kind={kind!r}, but a buffer can only live in its "
            f"devices' default memory. To keep it in the host's memory, pass "
            f"device=jax.devices('cpu')[0]."
        )


def platform_of(device: Any) -> str:
    """Returns the platform, such as "cpu", that `init` will use for this `device` argument."""
    if isinstance(device, NamedSharding):
        device = device.mesh.devices.flat[0] if isinstance(device.mesh, Mesh) else None
    device = device or jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def make_on(device: Any, make: Callable[[PyTree], Any], given: PyTree) -> Any:
    """Returns `make(given)` on `device`. With a sharding, each device makes only its own part."""
    if device is None:
        return make(given)
    if isinstance(device, jax.Device):
        with jax.default_device(device):
            return jax.device_put(make(jax.device_put(given, device)), device)
    shards = Shards(device.mesh, device.spec[0])
    return jax.jit(
        lambda given: shards.map(make, (given,), (Partition.REPLICATED,), Partition.ENVS)
    )(given)


def move_beside(array: Any, tree: PyTree) -> PyTree:
    """Moves the arrays in `tree` to the device of `array`, so one jitted call can take both.

    `jit` raises an error if its arguments were explicitly placed on different devices, as by
    `jax.device_put`. So only explicitly placed arrays are moved, and JAX moves the others by
    itself. Nothing is moved if `array` was not explicitly placed, or is spread over several
    devices.
    """
    if not is_pinned(array) or len(home := array.sharding.device_set) > 1:
        return tree

    def move(leaf: Any) -> Any:
        elsewhere = is_pinned(leaf) and leaf.sharding.device_set != home
        return jax.device_put(leaf, *home) if elsewhere else leaf

    return jax.tree.map(move, tree)


def was_donated(leaf: Any) -> bool:
    return not is_traced(leaf) and isinstance(leaf, jax.Array) and leaf.is_deleted()


def placed_like(like: PyTree, values: PyTree) -> PyTree:
    """Returns the NumPy `values` as JAX arrays with the shapes, dtypes and devices of `like`."""

    def place(old: jax.Array, new: Any) -> jax.Array:
        new = jnp.array(new.astype(old.dtype).reshape(old.shape))
        return jax.device_put(new, old.sharding) if is_pinned(old) else new

    return jax.tree.map(place, like, values)


def _send(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Moves the arguments in `tree` to a sharded buffer's devices, as `sharding` specifies.

    Only NumPy arrays, and JAX arrays that were explicitly placed on other devices, are moved. `jit`
    handles the remaining arrays by itself.
    """

    def send(leaf: Any) -> Any:
        on_host = isinstance(leaf, np.ndarray) and sharding.is_fully_addressable
        elsewhere = is_pinned(leaf) and leaf.sharding.device_set != sharding.device_set
        return jax.device_put(leaf, sharding) if on_host or elsewhere else leaf

    return jax.tree.map(send, tree)


def is_pinned(leaf: Any) -> bool:
    """Returns whether `leaf` is a JAX array that was explicitly placed, as by `jax.device_put`.

    JAX calls such an array *committed*, and never moves it automatically. JAX moves any other array
    to whichever device needs it.
    """
    return isinstance(leaf, jax.Array) and not is_traced(leaf) and versions.is_committed(leaf)


class MappedAxis(NamedTuple):
    """The `shard_map` or `vmap` axis along which a buffer is divided into shards.

    `sum`, `max` and `min` combine a value from all shards. Without a `name`, they do nothing.
    """

    name: AxisName | None = None

    @property
    def size(self) -> int:
        return 1 if self.name is None else int(jax.lax.psum(1, self.name))

    def sum(self, value: jax.Array) -> jax.Array:
        return value if self.name is None else jax.lax.psum(value, self.name)

    # JAX cannot differentiate `pmax` or `pmin`. Without `stop_gradient`, `jax.grad` would raise for
    # any user function that calls one of these two methods.
    def max(self, value: jax.Array) -> jax.Array:
        return value if self.name is None else jax.lax.pmax(jax.lax.stop_gradient(value), self.name)

    def min(self, value: jax.Array) -> jax.Array:
        return value if self.name is None else jax.lax.pmin(jax.lax.stop_gradient(value), self.name)

    def own_key(self, key: jax.Array) -> jax.Array:
        """Returns a different key on each shard, so that shards draw different random numbers."""
        return key if self.name is None else jax.random.fold_in(key, jax.lax.axis_index(self.name))

    def own_shape(self, batch_shape: Shape) -> Shape:
        """Returns the shape of the part of a batch that one shard (one device) samples."""
        if self.size == 1:
            return batch_shape
        _check_divides("batch_size's last axis", last_axis(batch_shape), self.size, self.name)
        return *batch_shape[:-1], batch_shape[-1] // self.size


def _check_divides(name: str, size: int, shards: int, axis_name: AxisName) -> None:
    if size % shards:
        raise ValueError(
            f"{name} is {size}, which cannot be divided equally among the {shards} shards of the "
            f"axis {axis_name!r}. Use a multiple of {shards}."
        )


def vary_with(carry: PyTree, inputs: PyTree) -> PyTree:
    """Prepares the initial `carry` of a loop so that the loop also works inside `shard_map`.

    Inside `shard_map`, an array's type records whether the array may differ from device to device.
    A carry that starts as a constant, such as zeros, changes type once it is combined with
    per-device `inputs`. `lax.scan` raises an error if its carry changes type.

    So if any array in `carry` or `inputs` may differ between devices, this function marks every
    array in `carry` in the same way. No values change.
    """
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves((carry, inputs))))
    if not axes:
        return carry
    return jax.tree.map(lambda leaf: mark_as_varying(leaf, tuple(axes - varying_axes(leaf))), carry)
