"""The sum tree of a prioritized buffer or ring, with one leaf for each transition it can store.

A leaf holds a transition's priority raised to the power `alpha`, and every other node holds the sum
of its `fan_out` children. The levels above `top` are not stored, but are computed each time a batch
is sampled. This tree has a fan-out of 2, and two environments of 4 transitions each:

    computed for each draw                  16
                                    9                 7
    top                         3       6         7       0
    levels[0], the leaves     1   2   6   0  |  3   4   0   0
                              environment 0     environment 1

No stored node covers two environments, so the arrays can be sharded by environment. A parent is
always recomputed from its children and never incremented, so rounding errors do not accumulate.
"""

import abc
import itertools
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.runtime.barriers import after
from jaxreplay.runtime.indexing import gather_in_range, put, put_largest, unstack
from jaxreplay.storage.layout.packing import Natural
from jaxreplay.storage.layout.platforms import CPU_FAN_OUT, Layout, tree_size_for
from jaxreplay.storage.parts.streams import Slots


class Tree(struct.PyTreeNode):
    """The arrays and updates that the sum tree shares with a pool's tree of lowest scores."""

    EMPTY: ClassVar[float]  # the value of a leaf that has no transition

    # One array for each level of the tree below `top`, starting with the leaves. The `fan_out`
    # children of a node are stored next to each other, so that they can be read together.
    levels: tuple[jax.Array, ...]
    # The highest stored level of the tree, as a vector. In a tree so small that `levels` is empty,
    # these are the leaves themselves.
    top: jax.Array
    leaves_per_env: int = struct.field(pytree_node=False)
    fan_out: int = struct.field(pytree_node=False)  # a power of two
    packings: tuple[Natural, ...] = struct.field(pytree_node=False)  # how each level is arranged

    @classmethod
    def empty(cls, num_envs: int, capacity_per_env: int, layout: Layout) -> Self:
        fan_out = layout.fan_out
        leaves, depth = tree_size_for(capacity_per_env, fan_out)
        nodes = [leaves // fan_out**level for level in range(depth + 1)]  # per environment
        packings = tuple(layout.tree_packing(parents) for parents in nodes[1:])
        shapes = [packing.shape(num_envs) for packing in packings] + [(num_envs * nodes[-1],)]
        *levels, top = (jnp.full(shape, cls.EMPTY, jnp.float32) for shape in shapes)
        return cls(tuple(levels), top, leaves, fan_out, packings)

    @staticmethod
    @abc.abstractmethod
    def parents_of(sibling_groups: jax.Array) -> jax.Array:
        """Returns each parent's value, given its children's values as `[parents, fan_out]`."""

    def cleared(self) -> Self:
        return jax.tree.map(lambda level: jnp.full_like(level, self.EMPTY), self)

    def set(self, at: Slots, values: jax.Array, distinct: bool = False) -> Self:
        """Sets leaves and recomputes the nodes above them.

        If `at` names a leaf more than once, the leaf gets the largest of its values, which must not
        be negative. If no leaf is repeated, pass `distinct=True`, which is faster.
        """
        leaf = jnp.where(at.used, at.envs * self.leaves_per_env + at.slot, -1).ravel()
        # `after` delays this update until `self.top` is ready. The previous update read every level
        # to compute `top`, so those reads are then finished. Otherwise XLA would copy each level to
        # keep its old values for them.
        node, values = after(leaf, self.top), values.ravel()
        write = put if distinct else put_largest
        levels = []
        for height, (level, packing) in enumerate(zip(self.levels, self.packings, strict=True)):
            node, child = self._parent(node)  # a skipped leaf stays -1, so its writes are dropped
            levels.append(write(level, packing.locate(node, child), values))
            # Above the leaves, a plain `put` is enough even if a node is repeated. Updates that
            # share a parent all compute the same value, so it does not matter which is written.
            siblings = self._read_siblings(height, levels[-1], jnp.maximum(node, 0))
            write, values = put, self.parents_of(siblings)
        return self.replace(levels=tuple(levels), top=write(self.top, node, values))

    def get(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        leaf = env * self.leaves_per_env + slot
        if not self.levels:
            return self.top[leaf]
        return self.levels[0][self.packings[0].locate(*self._parent(leaf))]

    def children(self, height: int, node: jax.Array) -> jax.Array:
        """Returns the values of each node's children in `levels[height]`, as `[nodes, fan_out]`."""
        return self._read_siblings(height, self.levels[height], node)

    @property
    def is_laid_out_for_cpu(self) -> bool:
        """Whether the tree has stored levels, and was made for a CPU."""
        return self.fan_out == CPU_FAN_OUT and any(type(x) is Natural for x in self.packings)

    def _read_siblings(self, height: int, level: jax.Array, parent: jax.Array) -> jax.Array:
        """Returns the values, `[parents, fan_out]`, of each parent's children in `level`."""
        if self.is_laid_out_for_cpu:
            return gather_in_range(level, parent, level.shape[1:])
        return self.packings[height].read(level, parent)

    def _parent(self, node: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each node's parent, and the node's position among its siblings."""
        return node >> (self.fan_out.bit_length() - 1), node & (self.fan_out - 1)


class SumTree(Tree):
    EMPTY = 0.0

    @staticmethod
    def parents_of(sibling_groups: jax.Array) -> jax.Array:
        return running_sums(sibling_groups)[-1]

    def upper_levels(self, roots: int) -> list[jax.Array]:
        """Computes the tree's highest levels, which sampling needs but which are not stored.

        `roots` is 1 to sample from all environments together, or `num_envs` to give each
        environment its own root. Each returned level has the shape `[parents, fan_out]`. The first
        level holds the roots' children, and the last is `self.top`, the highest stored level,
        padded with zeros.
        """
        width, depth, fan_out = len(self.top) // roots, 1, self.fan_out
        while fan_out**depth < width:
            depth += 1
        nodes = self.top.reshape(roots, width)
        # With one root, padding to a multiple of `fan_out` is enough. With several roots, each
        # root's nodes are padded to a full subtree, so that no parent mixes the nodes of two roots.
        whole = fan_out if roots == 1 else fan_out**depth
        nodes, levels = jnp.pad(nodes, ((0, 0), (0, -width % whole))).ravel(), []
        for _ in range(depth):
            levels.append(jnp.pad(nodes, (0, -len(nodes) % fan_out)).reshape(-1, fan_out))
            nodes = running_sums(levels[-1])[-1]
        return levels[::-1]


def running_sums(sibling_groups: jax.Array) -> list[jax.Array]:
    """Returns the cumulative sums along axis 1, as a list with one array for each column.

    The values are added strictly from left to right, so the rounding is the same on every backend.
    With `jnp.sum`, it would not be.
    """
    return list(itertools.accumulate(unstack(sibling_groups, axis=1)))
