"""The sum tree of a prioritized buffer or ring, with one leaf for each transition it can store.

A leaf holds a transition's scaled priority, and every other node holds the sum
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

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.records import Index
from jaxreplay.storage.packing import CPU_FAN_OUT, Layout, Natural, tree_size_for
from jaxreplay.storage.slots import Slots, Streams
from jaxreplay.xla.barriers import after, materialize_on_accelerator, materialize_on_cpu
from jaxreplay.xla.indexing import divide, gather_in_range, put, put_largest, unstack
from jaxreplay.xla.sharding import vary_with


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
        return _running_sums(sibling_groups)[-1]

    def upper_levels(self, roots: int) -> list[jax.Array]:
        """Computes the levels from the roots' children down to `top`, as `[parents, fan_out]` each.

        `roots` is 1, or `num_envs` to give each environment its own root. Levels are padded with
        zeros.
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
            nodes = _running_sums(levels[-1])[-1]
        return levels[::-1]


def _running_sums(sibling_groups: jax.Array) -> list[jax.Array]:
    """Returns the cumulative sums along axis 1, as a list with one array for each column.

    The values are added strictly from left to right, so the rounding is the same on every backend.
    With `jnp.sum`, it would not be.
    """
    return list(itertools.accumulate(unstack(sibling_groups, axis=1)))


class PrioritySearch:
    """Walks down the sum tree. Each sample is drawn from one *group* of transitions.

    With `per_env`, each environment is a group. Otherwise there is one group.
    """

    def __init__(self, streams: Streams, tree: SumTree, per_env: bool) -> None:
        self._streams, self._tree = streams, tree
        self.groups = streams.num_envs if per_env else 1
        self._upper_levels = self._tree.upper_levels(self.groups)
        self.depth = len(self._upper_levels) + len(self._tree.levels)
        # The sum of the scaled priorities for each environment if `per_env`, or else one overall
        # sum.
        self.totals = _running_sums(self._upper_levels[0])[-1]

    def find(
        self, group: jax.Array, low: jax.Array, high: jax.Array, fractions: jax.Array
    ) -> tuple[Index, jax.Array]:
        """Draws transitions, and returns their `Index` and scaled priorities, or 0 for none.

        Imagine the scaled priorities of `group[i]` laid end to end on a line from 0 to 1. Sample i
        gets the transition at a uniform point between `low[i]` and `high[i]`. `fractions` has
        uniform random numbers, as `[levels of the tree, batch]`, because `_descend` draws anew on
        each level.
        """
        tree, at = self._tree, _Interval(group, self.totals[group], low, high)
        levels = [*map(self._upper_level_reader, self._upper_levels)]
        levels += [functools.partial(tree.children, x) for x in reversed(range(len(tree.levels)))]
        # The upper levels have zero padding after each environment's nodes, and the stored levels
        # have none. Between the two, the padding of all earlier environments is subtracted.
        padding = (self._upper_levels[-1].size - len(tree.top)) // self.groups
        last_upper = len(self._upper_levels) - 1

        def step(depth: Any, at: _Interval, children: jax.Array, fraction: jax.Array) -> _Interval:
            at = _descend(at, children, fraction)
            if self.groups == 1:
                return at
            return at._replace(node=at.node - jnp.where(depth == last_upper, group * padding, 0))

        if tree.is_laid_out_for_cpu:
            # A loop is compiled once for all levels, and is as fast on a CPU. On a GPU it would
            # launch more kernels.
            def next_level(at: _Interval, xs: Any) -> tuple[_Interval, None]:
                depth, fraction = xs
                return step(depth, at, jax.lax.switch(depth, levels, at.node), fraction), None

            xs = jnp.arange(self.depth, dtype=jnp.int32), fractions
            at = jax.lax.scan(next_level, vary_with(at, (at, fractions)), xs)[0]
        else:
            for depth, (read, fraction) in enumerate(zip(levels, fractions, strict=True)):
                at = step(depth, at, read(at.node), fraction)
                # Storing the result stops XLA from repeating this search in every lower level.
                at = materialize_on_accelerator(jax.tree.map(materialize_on_cpu, at))
        env, slot = divide(at.node, tree.leaves_per_env)
        return self._streams.index(env, slot, at.scaled_priority > 0), at.scaled_priority

    @staticmethod
    def _upper_level_reader(level: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """Returns a function that looks up the children of each sample's node in `level`."""
        if len(level) == 1:  # every sample is at the same node
            return lambda node: vary_with(level.repeat(len(node), 0), node)
        return functools.partial(gather_in_range, level, part=level.shape[1:])


class _Interval(NamedTuple):
    """Tracks how far each sample has got on its way down the sum tree.

    `node` is the current node, and `scaled_priority` is the sum of the leaves below it. The sample
    must come from the part of that sum between the fractions `low` and `high`.
    """

    node: jax.Array
    scaled_priority: jax.Array
    low: jax.Array
    high: jax.Array


def _descend(at: _Interval, scaled_priorities: jax.Array, fraction: jax.Array) -> _Interval:
    """Moves each sample one level down the sum tree, from its current node to a random child.

    The child is the one that contains a uniform random point between `at.low` and `at.high`.

    `scaled_priorities` holds the children's sums, with the shape `[batch, number of children]`.

        the node     | child 0 |    child 1    | child 2 |
        at                low [----x------] high              x is the random point
        the result             |[---------]    |              the overlap, as fractions of child 1

    Given the chosen child, the point is equally likely to be anywhere in the overlap. The next
    level can therefore draw a fresh point in the overlap without changing any probability. A fresh
    point is needed because one float32 is too coarse to choose among millions of transitions.
    """
    # A fraction of a tiny sum would underflow to zero, so tiny sums are scaled up. Multiplying by a
    # power of two is exact and keeps all ratios.
    scale = jnp.where(at.scaled_priority < 2.0**-32, jnp.float32(2.0**64), 1)
    ends = [end * scale for end in _running_sums(scaled_priorities)]
    fan_out = len(ends)
    starts = [jnp.zeros_like(at.low), *ends[:-1]]
    total = at.scaled_priority * scale  # This equals `ends[-1]`.
    low, high = at.low * total, at.high * total
    # The random point is `low + past_low`, but that sum is never computed. If `high - low` is tiny
    # compared with `low`, float32 would round the sum to `low` and lose the randomness.
    past_low = fraction * (high - low)
    # Choose the last child that starts at or before the point and has a nonzero sum. Rounding can
    # then never select an empty child.
    child = jnp.zeros_like(at.node)
    for k in range(1, fan_out):
        child = jnp.where((ends[k] > starts[k]) & (starts[k] - low <= past_low), k, child)
    # `materialize_on_cpu` computes `node` once. Otherwise XLA would search for the child again for
    # each of the other results. Only `by_scatter` prevents all of those searches.
    node = materialize_on_cpu(at.node * fan_out + child, by_scatter=True)

    # `node & (fan_out - 1)` equals `child`. It is derived from `node`, which XLA has already
    # stored, because using `child` here would make XLA search for the child again.
    child, siblings = node & (fan_out - 1), unstack(scaled_priorities, axis=1)
    # Summing again is faster than using `starts`, which would make a CPU store all of its arrays.
    start = sum((jnp.where(k < child, x, 0) for k, x in enumerate(siblings[:-1])), jnp.float32(0))
    scaled_priority = jax.lax.select_n(child, *siblings)
    start, end = start * scale, (start + scaled_priority) * scale
    width = jnp.maximum(end - start, jnp.finfo(jnp.float32).tiny)
    low, high = (jnp.clip((x - start) / width, 0, 1) for x in (low, high))
    return _Interval(node, scaled_priority, low, high)
