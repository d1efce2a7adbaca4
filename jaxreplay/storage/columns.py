"""Stores the values of a pytree, in one array for each leaf.

Each environment has its own circular range of slots. The ranges lie end to end in the array, so a
single number, the *address*, identifies both the environment and the slot. This is an array with 3
slots per environment:

                environment 0       environment 1
    slot        0   1   2   3       0   1   2   3
              [ a   b   c   blank | x   y   z   blank ]
    address     0   1   2   3       4   5   6   7

Each environment has one extra *blank slot*, which is never written and so contains zeros. Wherever
a batch needs zeros, such as for padding, they are read from the blank slot. That is faster than
reading real data and then masking it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.aliases import PyTree
from jaxreplay.storage.packing import Layout, Natural, decode, encode
from jaxreplay.storage.slots import Slots
from jaxreplay.xla.indexing import after_prefetch, run_by_run


class Columns(struct.PyTreeNode):
    """Stores one pytree per step, such as the actions, in one large array for each leaf."""

    items: PyTree  # the arrays, in the structure of the stored pytree
    # The number of steps that each environment can store. One more entry, at index `slots`, always
    # stays zero and is read wherever padding is needed.
    slots: int = struct.field(pytree_node=False)
    packings: tuple[Natural, ...] = struct.field(pytree_node=False)  # how each array is arranged

    @classmethod
    def empty(cls, spec: PyTree, num_envs: int, slots: int, layout: Layout) -> Self:
        leaves, structure = jax.tree.flatten(spec)
        packings = tuple(layout.packing(leaf, num_envs, slots + 1) for leaf in leaves)
        items = jax.tree.unflatten(structure, [each.zeros(num_envs) for each in packings])
        return cls(items, slots, packings)

    @property
    def spec(self) -> PyTree:
        return self.map(lambda packing, _: packing.spec)

    def map(self, function: Callable[..., Any], *trees: PyTree) -> PyTree:
        """Calls `function(packing, array, *leaves)` for each stored array, like `jax.tree.map`."""
        packings = iter(self.packings)
        return jax.tree.map(lambda *leaves: function(next(packings), *leaves), self.items, *trees)

    def address(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """Combines `env` and `slot` into one index. `slot` may have more trailing axes."""
        return jnp.expand_dims(env, range(env.ndim, slot.ndim)) * (self.slots + 1) + slot

    def write_address(self, at: Slots) -> jax.Array:
        """Returns the flat indices to write to, with -1 to skip a write if `at.used` is false."""
        return jnp.where(at.used, self.address(at.envs, at.slot), -1)

    def read(self, env: jax.Array, slot: jax.Array, fused: bool = False) -> PyTree:
        """Returns the values in `slot` of `env`. `indexing.take` explains `fused`."""
        address = self.address(env, slot)
        return self.map(
            lambda packing, array: decode(packing.read(array, address, fused), packing.spec.dtype)
        )

    def prefetched(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """Returns `slot`, which is `[time, ...]`, after a CPU has cached its data."""
        pairs = zip(self.packings, jax.tree.leaves(self.items), strict=True)
        by_address = [array for packing, array in pairs if type(packing) is Natural]
        return after_prefetch(slot, by_address, self.address(env, slot))

    def write(self, at: Slots, items: PyTree) -> Self:
        address = self.write_address(at)

        def write_leaf(packing: Natural, array: jax.Array, new: jax.Array) -> jax.Array:
            return packing.write(array, *run_by_run(address, encode(new)))

        return self.replace(items=self.map(write_leaf, items))

    def write_at(self, address: jax.Array, items: PyTree) -> Self:
        """Writes at addresses that are all different. A leaf that is None is left unchanged."""

        def write_leaf(packing: Natural, array: jax.Array, new: jax.Array | None) -> jax.Array:
            return array if new is None else packing.write(array, address, encode(new))

        return self.replace(items=self.map(write_leaf, items))
