"""A mesh axis that environments are spread over, and the few scalars that cross it."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreplay.checks.options import last_axis
from jaxreplay.records import PyTree

WHOLE = -1  # in place of a sharded axis: every shard has all of it


@dataclasses.dataclass(frozen=True)
class Shards:
    """Where a sharded store lives. A `dims` is a pytree prefix of sharded axes: ints, or WHOLE."""

    mesh: Mesh | AbstractMesh
    axis_name: Hashable

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self._names)

    @property
    def are_entered(self) -> bool:
        """Whether this is inside a `shard_map` over them, where arrays are one shard's."""
        return set(self._names) <= set(jax.sharding.get_abstract_mesh().manual_axes)

    def sharding(self, dim: int) -> NamedSharding:
        spec = PartitionSpec() if dim == WHOLE else PartitionSpec(*[None] * dim, self.axis_name)
        return NamedSharding(self.mesh, spec)

    def map(
        self, function: Callable[..., Any], args: PyTree, dims: PyTree, out_dims: PyTree
    ) -> Any:
        """Runs `function(*args)` on every shard."""
        if self.mesh.axis_types[self.mesh.axis_names.index(self._names[0])] == AxisType.Explicit:
            args = jax.tree.map(lambda dim, arg: jax.reshard(arg, self.sharding(dim)), dims, args)
        ins, outs = jax.tree.map(lambda dim: self.sharding(dim).spec, (dims, out_dims))
        return jax.shard_map(function, mesh=self.mesh, in_specs=ins, out_specs=outs)(*args)

    def check_divides(self, name: str, size: int) -> None:
        _check_divides(name, size, self)

    @property
    def _names(self) -> tuple[Hashable, ...]:
        return self.axis_name if isinstance(self.axis_name, tuple) else (self.axis_name,)


@dataclasses.dataclass(frozen=True)
class Across:
    """Reductions over a mapped axis. With no axis there is one shard, and they change nothing."""

    axis_name: Hashable | None = None

    def __bool__(self) -> bool:
        return self.axis_name is not None

    @property
    def count(self) -> int:
        return jax.lax.axis_size(self.axis_name) if self else 1

    def sum(self, value: jax.Array) -> jax.Array:
        return jax.lax.psum(value, self.axis_name) if self else value

    def max(self, value: jax.Array) -> jax.Array:
        return jax.lax.pmax(jax.lax.stop_gradient(value), self.axis_name) if self else value

    def min(self, value: jax.Array) -> jax.Array:
        return jax.lax.pmin(jax.lax.stop_gradient(value), self.axis_name) if self else value

    def own_key(self, key: jax.Array) -> jax.Array:
        return jax.random.fold_in(key, jax.lax.axis_index(self.axis_name)) if self else key

    def own_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """This shard's part of a batch."""
        if self.count == 1:
            return shape
        _check_divides("batch_size's last axis", last_axis(shape), self)
        return *shape[:-1], shape[-1] // self.count


def _check_divides(name: str, size: int, over: Shards | Across) -> None:
    if size % over.count:
        raise ValueError(
            f"{name} is {size}, which does not divide over the {over.count} shards of the axis "
            f"{over.axis_name!r}. Use a multiple of {over.count}."
        )
