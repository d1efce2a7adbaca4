"""One ring of items per environment."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.records import PyTree
from jaxreplay.storage.dtypes import decode, encode
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.packing import Flat, Natural, Stacked
from jaxreplay.storage.streams import Slots
from jaxreplay.xla import after_prefetch


class Columns(struct.PyTreeNode):
    """The environments' rings of `length + 1` slots, end to end in one array for each leaf.

    Each ring's last slot, `length`, is blank: it is never written. Invalid rows and zero padding
    are read from it, which spares a pass over the batch.
    """

    items: PyTree
    length: int = struct.field(pytree_node=False)
    packings: tuple[Natural, ...] = struct.field(pytree_node=False)  # one for each leaf

    @classmethod
    def allocate(cls, spec: PyTree, num_envs: int, length: int, layout: Layout) -> Self:
        leaves, structure = jax.tree.flatten(spec)
        packings = tuple(layout.packing(leaf, num_envs, length + 1) for leaf in leaves)
        items = jax.tree.unflatten(structure, [each.zeros(num_envs) for each in packings])
        return cls(items, length, packings)

    @property
    def spec(self) -> PyTree:
        return self.map(lambda packing, _: packing.spec)

    def map(self, function: Callable[..., Any], *trees: PyTree) -> PyTree:
        """Maps `function(packing, array, *leaves)` over the leaves."""
        packings = iter(self.packings)
        return jax.tree.map(lambda *leaves: function(next(packings), *leaves), self.items, *trees)

    def side_by_side(self, stack_dims: int) -> Self:
        """A vmapped stack of these as one, with all of their environments."""
        packings, arrays = [], []
        for packing, array in zip(self.packings, jax.tree.leaves(self.items), strict=True):
            if is_flat := type(packing) is Flat:
                packing = Stacked(packing.spec, packing.slots, array.shape[-1] // packing.width)
            packings.append(packing)
            arrays.append(jax.lax.collapse(array, 0, stack_dims + (not is_flat)))
        items = jax.tree.unflatten(jax.tree.structure(self.items), arrays)
        return self.replace(items=items, packings=tuple(packings))

    def address(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """`slot` may have more trailing axes than `env`."""
        return jnp.expand_dims(env, range(env.ndim, slot.ndim)) * (self.length + 1) + slot

    def write_address(self, at: Slots) -> jax.Array:
        """Slots that are not picked get an address that a write drops."""
        env = jax.lax.broadcasted_iota(jnp.int32, at.slot.shape, 1)
        return jnp.where(at.where, self.address(env, at.slot), -1)

    def read(self, env: jax.Array, slot: jax.Array, lazily: bool = False) -> PyTree:
        address = self.address(env, slot)
        return self.map(
            lambda packing, array: decode(packing.read(array, address, lazily), packing.spec.dtype)
        )

    def prefetched(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """Returns `slot`, `[time, ...]`, once a CPU has these runs of items in its cache."""
        pairs = zip(self.packings, jax.tree.leaves(self.items), strict=True)
        in_rows = [array for packing, array in pairs if type(packing) is Natural]
        return after_prefetch(slot, in_rows, self.address(env, slot))

    def write(self, at: Slots, items: PyTree) -> Self:
        return self.write_at(self.write_address(at), items)

    def write_at(self, address: jax.Array, items: PyTree) -> Self:
        """Writes at distinct addresses, dropping negative ones. A None keeps what is there."""

        def write_leaf(packing: Natural, array: jax.Array, new: jax.Array | None) -> jax.Array:
            return array if new is None else packing.write(array, address, encode(new))

        return self.replace(items=self.map(write_leaf, items))
