"""A sum tree over each environment's slots."""

import itertools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.storage.layout import Layout, leaves_for
from jaxreplay.storage.packing import Natural
from jaxreplay.xla import after, put, put_largest


class SumTree(struct.PyTreeNode):
    """Levels of nodes, leaves first. Node i is the sum of family i in the level below.

    A parent is always summed afresh from its children, never adjusted, so no error builds up.
    """

    levels: tuple[jax.Array, ...]  # an item of each is one family
    top: jax.Array  # [nodes]
    leaves_per_env: int = struct.field(pytree_node=False)
    fan_out: int = struct.field(pytree_node=False)  # a power of two
    packings: tuple[Natural, ...] = struct.field(pytree_node=False)  # one for each level

    @classmethod
    def zeros(cls, num_envs: int, length: int, layout: Layout) -> Self:
        fan_out = layout.fan_out
        leaves, depth = leaves_for(length, fan_out)
        nodes = [leaves // fan_out**level for level in range(depth + 1)]  # of one environment
        packings = tuple(layout.tree_packing(parents) for parents in nodes[1:])
        levels = tuple(packing.zeros(num_envs) for packing in packings)
        return cls(levels, jnp.zeros(num_envs * nodes[-1], jnp.float32), leaves, fan_out, packings)

    def set(
        self,
        env: jax.Array,
        slot: jax.Array,
        value: jax.Array,
        where: jax.Array,
        distinct: bool = False,
    ) -> Self:
        """Sets the leaves that `where` picks (none below 0). The largest duplicate wins.

        Knowing that they are `distinct` spares a scatter.
        """
        leaf = jnp.where(where, env * self.leaves_per_env + slot, -1).ravel()
        # The top depends on the last write's reads of every level, so this write follows them.
        node, value = after(leaf, self.top), value.ravel()
        write = put if distinct else put_largest
        levels = []
        for level, packing in zip(self.levels, self.packings, strict=True):
            node, child = self._family(node)  # -1 stays -1, so its writes are dropped
            levels.append(write(level, packing.locate(node, child), value))
            write, value = put, running_sums(packing.read(levels[-1], node))[-1]
        return self.replace(levels=tuple(levels), top=write(self.top, node, value))

    def get(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        leaf = env * self.leaves_per_env + slot
        if not self.levels:
            return self.top[leaf]
        return self.levels[0][self.packings[0].locate(*self._family(leaf))]

    def children(self, level: int, node: jax.Array) -> jax.Array:
        """The masses, `[nodes, fan_out]`, that these nodes have in `levels[level]`."""
        return self.packings[level].read(self.levels[level], node)

    def crown(self, roots: int) -> list[jax.Array]:
        """The top level and those above it, downwards from one family for each of `roots`.

        The environments are shared evenly among the roots, each of which pads its own nodes.
        """
        width, depth, fan_out = len(self.top) // roots, 1, self.fan_out
        while fan_out**depth < width:
            depth += 1
        nodes = self.top.reshape(roots, width)
        # One root needs whole families only. Several need whole subtrees, to keep them apart.
        whole = fan_out if roots == 1 else fan_out**depth
        nodes, levels = jnp.pad(nodes, ((0, 0), (0, -width % whole))).ravel(), []
        for _ in range(depth):
            levels.append(jnp.pad(nodes, (0, -len(nodes) % fan_out)).reshape(-1, fan_out))
            nodes = running_sums(levels[-1])[-1]
        return levels[::-1]

    def _family(self, node: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A node's parent, and which of its children it is."""
        return node >> (self.fan_out.bit_length() - 1), node & (self.fan_out - 1)


def running_sums(families: jax.Array) -> list[jax.Array]:
    """Sums of the first 1, 2, ... children. Their order is fixed, so every backend agrees."""
    return list(itertools.accumulate(jnp.unstack(families, axis=1)))
