"""A sum tree over each environment's slots."""

import itertools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.xla import after, put, put_largest, take

# An environment's top level is at most this wide, or one family. Those above are summed to draw.
_TOP_WIDTH = 16


def fan_out_for(platform: str) -> int:
    """A CPU pays for every child, and an accelerator for the kernels of every level."""
    return 8 if platform == "cpu" else 32


def leaves_for(length: int, fan_out: int) -> tuple[int, int]:
    """An environment's number of leaves, padding included, and of levels above them."""
    depth = 0
    while length > max(_TOP_WIDTH, fan_out):
        length, depth = -(-length // fan_out), depth + 1
    return length * fan_out**depth, depth


class SumTree(struct.PyTreeNode):
    """Levels of nodes, leaves first. Node i is the sum of family i in the level below.

    A parent is always summed afresh from its children, never adjusted, so no error builds up.
    """

    levels: tuple[jax.Array, ...]  # each is [nodes / fan_out, fan_out]: a family to a row
    top: jax.Array  # [nodes]
    leaves_per_env: int = struct.field(pytree_node=False)
    fan_out: int = struct.field(pytree_node=False)  # a power of two

    @classmethod
    def zeros(cls, num_envs: int, length: int, fan_out: int) -> Self:
        leaves, depth = leaves_for(length, fan_out)
        nodes = [num_envs * leaves // fan_out**level for level in range(depth + 1)]
        levels = tuple(jnp.zeros((parents, fan_out), jnp.float32) for parents in nodes[1:])
        return cls(levels, jnp.zeros(nodes[-1], jnp.float32), leaves, fan_out)

    def set(self, env: jax.Array, slot: jax.Array, value: jax.Array, where: jax.Array) -> Self:
        """Sets the leaves that `where` picks (none below 0). The largest duplicate wins."""
        leaf = jnp.where(where, env * self.leaves_per_env + slot, -1).ravel()
        # The top depends on the last write's reads of every level, so this write follows them.
        node, value = after(leaf, self.top), value.ravel()
        levels: list[jax.Array] = []
        for level in [*self.levels, self.top]:
            parent, child = self._family(node)
            row, column = (node, None) if level is self.top else (parent, child)
            if levels:
                levels.append(put(level, row, running_sums(take(levels[-1], node))[-1], column))
            else:
                levels.append(put_largest(level, row, value, column))
            node = parent
        return self.replace(levels=tuple(levels[:-1]), top=levels[-1])

    def get(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        leaf = env * self.leaves_per_env + slot
        return self.levels[0][self._family(leaf)] if self.levels else self.top[leaf]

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
