"""A sum tree over each environment's slots."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.xla import after, put, put_largest, take

_FAN_OUT_BITS = 3
FAN_OUT = 1 << _FAN_OUT_BITS
# An environment's top level is at most this wide. The levels above it are summed when drawing.
_TOP_WIDTH = 16


def leaves_for(length: int) -> tuple[int, int]:
    """An environment's number of leaves, padding included, and of levels above them."""
    depth = 0
    while length > _TOP_WIDTH:
        length, depth = -(-length // FAN_OUT), depth + 1
    return length * FAN_OUT**depth, depth


class SumTree(struct.PyTreeNode):
    """Levels of nodes, leaves first. Node i is the sum of family i in the level below.

    A parent is always summed afresh from its children, never adjusted, so no error builds up.
    """

    levels: tuple[jax.Array, ...]  # each is [nodes / FAN_OUT, FAN_OUT]: a family to a row
    top: jax.Array  # [nodes]
    leaves_per_env: int = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, num_envs: int, length: int, dtype: type) -> Self:
        leaves, depth = leaves_for(length)
        nodes = [num_envs * leaves // FAN_OUT**level for level in range(depth + 1)]
        levels = tuple(jnp.zeros((parents, FAN_OUT), dtype) for parents in nodes[1:])
        return cls(levels, jnp.zeros(nodes[-1], dtype), leaves)

    def set(self, env: jax.Array, slot: jax.Array, value: jax.Array, where: jax.Array) -> Self:
        """Sets the leaves that `where` picks (none below 0). The largest duplicate wins."""
        leaf = jnp.where(where, env * self.leaves_per_env + slot, -1).ravel()
        # The top depends on the last write's reads of every level, so this write follows them.
        leaf, value = after(leaf, self.top), value.ravel()
        levels = []
        for height, level in enumerate([*self.levels, self.top]):
            node = leaf >> (height * _FAN_OUT_BITS)
            family = node >> _FAN_OUT_BITS, node & (FAN_OUT - 1)
            row, column = (node, None) if level is self.top else family
            if height == 0:
                levels.append(put_largest(level, row, value, column))
            else:
                levels.append(put(level, row, running_sums(take(levels[-1], node))[-1], column))
        return self.replace(levels=tuple(levels[:-1]), top=levels[-1])

    def get(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        leaf = env * self.leaves_per_env + slot
        if not self.levels:
            return self.top[leaf]
        return self.levels[0][leaf >> _FAN_OUT_BITS, leaf & (FAN_OUT - 1)]

    def crown(self, roots: int) -> list[jax.Array]:
        """The top level and those above it, downwards from one family for each of `roots`.

        The environments are shared evenly among the roots, each of which pads its own nodes.
        """
        width, depth = len(self.top) // roots, 1
        while FAN_OUT**depth < width:
            depth += 1
        nodes = self.top.reshape(roots, width)
        # One root needs whole families only. Several need whole subtrees, to keep them apart.
        whole = FAN_OUT if roots == 1 else FAN_OUT**depth
        nodes, levels = jnp.pad(nodes, ((0, 0), (0, -width % whole))).ravel(), []
        for _ in range(depth):
            levels.append(jnp.pad(nodes, (0, -len(nodes) % FAN_OUT)).reshape(-1, FAN_OUT))
            nodes = running_sums(levels[-1])[-1]
        return levels[::-1]


def running_sums(families: jax.Array) -> list[jax.Array]:
    """Sums of the first 1, 2, ... children. Their order is fixed, so every backend agrees."""
    sums = [families[:, 0]]
    for child in range(1, FAN_OUT):
        sums.append(sums[-1] + families[:, child])
    return sums
