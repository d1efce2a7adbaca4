"""One ring of items per environment."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.records import PyTree
from jaxreplay.storage.streams import Slots
from jaxreplay.xla import has_wide_rows, put, take, take_lazily


class Columns(struct.PyTreeNode):
    """The environments' rings, end to end in leaves of shape `[num_envs * (length + 1), ...]`.

    Each ring's last slot, `length`, is blank: it is never written. Invalid rows and zero padding
    are read from it, which spares a pass over the batch.
    """

    items: PyTree
    length: int = struct.field(pytree_node=False)

    @classmethod
    def allocate(cls, spec: PyTree, num_envs: int, length: int) -> Self:
        rows = num_envs * (length + 1)
        return cls(jax.tree.map(lambda s: jnp.zeros((rows, *s.shape), s.dtype), spec), length)

    @property
    def spec(self) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.items)

    def address(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """`slot` may have more trailing axes than `env`."""
        return jnp.expand_dims(env, range(env.ndim, slot.ndim)) * (self.length + 1) + slot

    def write_address(self, at: Slots) -> jax.Array:
        """Slots that are not picked get an address that a write drops."""
        env = jax.lax.broadcasted_iota(jnp.int32, at.slot.shape, 1)
        return jnp.where(at.where, self.address(env, at.slot), -1)

    def read(self, env: jax.Array, slot: jax.Array, lazily: bool = False) -> PyTree:
        address = self.address(env, slot)
        return jax.tree.map(
            lambda x: (take_lazily if lazily or has_wide_rows(x) else take)(x, address), self.items
        )

    def write(self, at: Slots, items: PyTree) -> Self:
        return self.write_at(self.write_address(at), items)

    def write_at(self, address: jax.Array, items: PyTree) -> Self:
        """Writes at distinct addresses, dropping negative ones. A None keeps what is there."""
        return self.replace(
            items=jax.tree.map(
                lambda old, new: old if new is None else put(old, address, new), self.items, items
            )
        )
