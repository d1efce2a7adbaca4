"""flashbax's binary sum tree, which is stored level by level in a single array, and its search.

    level 0, the root              10                 nodes[0]
    level 1                    3        7             nodes[1:3]
    level 2, the leaves      1   2    7   0           nodes[3:7]

A parent is always recomputed from its children and never incremented, so rounding errors do not
accumulate. Reads and writes handle several levels at once, which needs far fewer gathers and
scatters than one level at a time.

Imagine the leaves' values as intervals laid end to end on a line. A random point on that line falls
into each interval with the right probability. The search walks down the tree to find the interval,
and tracks the point as a distance from the start of the current node.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from typing_extensions import Self

from jaxreplay.aliases import Key
from jaxreplay.storage.packing import Layout
from jaxreplay.storage.priority_updates import MAX_SCALED_PRIORITY
from jaxreplay.xla.barriers import materialize, materialize_on_accelerator, materialize_on_cpu
from jaxreplay.xla.indexing import last_of_each, put, take_runs, unstack, wrap_forward
from jaxreplay.xla.random import expand, high_word, open_fraction
from jaxreplay.xla.sharding import platform_of

# After k leaves of the sum tree change, the sums above them need updating. Near the root, it is
# faster to recompute whole levels. That starts at a level with at most `_NODES_PER_LEAF * k` nodes.
_NODES_PER_LEAF = 16
# The search picks a leaf with one random float32, which has 24 bits of precision. Each level of the
# binary tree uses up about one bit, so deep trees would run out. The search therefore adds fresh
# random bits after at most this many levels.
_LEVELS_PER_POINT = 12


class WindowShape(NamedTuple):
    length: int
    period: int


@struct.dataclass
class SumTreeState:
    """A binary tree for sampling by priority, in which each parent is the sum of its two children.

    Attributes:
        nodes: All the nodes' values, in an array of length `2 ** (tree_depth + 1) - 1`. The root
            comes first, then its two children, and so on. The leaves, which hold the priorities,
            come last.
        max_recorded_priority: The largest value that a leaf was ever set to, and at least 1.
        tree_depth: The number of levels below the root.
        capacity: The number of leaves in use.
        dtype: The dtype of the nodes.
    """

    nodes: jax.Array
    max_recorded_priority: jax.Array
    tree_depth: int = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False, default=None)
    # The sequences that the leaves stand for, if a buffer's `init` made the tree. They are recorded
    # here and not in the buffer's state, so that a state which a user constructs has them too.
    _windows: WindowShape | None = struct.field(pytree_node=False, default=None, repr=False)

    def __post_init__(self) -> None:
        dtype = getattr(self.nodes, "dtype", float) if self.dtype is None else self.dtype
        object.__setattr__(self, "dtype", jax.dtypes.canonicalize_dtype(dtype))


def known_windows(tree: Any) -> WindowShape | None:
    return getattr(tree, "_windows", None)


def with_windows(tree: Any, shape: WindowShape | None) -> Any:
    """Records `shape` in a tree of the drop-in, and returns any other value unchanged."""
    return tree.replace(_windows=shape) if isinstance(tree, SumTreeState) else tree  # type: ignore[attr-defined]


def depth_for(capacity: int) -> int:
    return (capacity - 1).bit_length()


def empty_tree(capacity: int, dtype: Any = None) -> SumTreeState:
    depth = depth_for(capacity)
    return SumTreeState(
        jnp.zeros(2 ** (depth + 1) - 1, dtype), jnp.ones((), dtype), depth, capacity
    )


def set_leaves(tree: Any, leaf: jax.Array, value: jax.Array, distinct: bool = False) -> Any:
    """Returns the sum tree with the leaves numbered `leaf` set to `abs(value)`.

    An entry is skipped if its leaf number is negative, or if its value is NaN or infinite. A leaf
    that is named twice gets its last value. Pass `distinct=True` if that cannot matter.
    """
    value = jnp.abs(jax.lax.stop_gradient(value).astype(tree.nodes.dtype))
    finite, largest = jnp.isfinite(value), tree.max_recorded_priority
    leaf = jnp.where(finite, leaf, -1)
    if not distinct:  # Only a CPU writes repeated positions in order.
        leaf = jax.lax.platform_dependent(leaf, cpu=lambda leaf: leaf, default=last_of_each)
    limit = min(MAX_SCALED_PRIORITY, float(jnp.finfo(value.dtype).max))
    heap = Heap(tree.nodes).set(leaf, jnp.minimum(value, limit))
    seen = jnp.where(finite, value, 0).max(initial=0).astype(largest.dtype)
    return tree.replace(nodes=heap.nodes, max_recorded_priority=jnp.maximum(largest, seen))


class Heap(NamedTuple):
    nodes: jax.Array

    @property
    def depth(self) -> int:
        """The number of levels below the root, so the tree has `2 ** depth` leaves."""
        return len(self.nodes).bit_length() - 1

    def level(self, level: int) -> jax.Array:
        return self.nodes[_first(level) : _first(level + 1)]

    def get(self, leaf: jax.Array) -> jax.Array:
        return self.nodes[_first(self.depth) + leaf]

    def descendants(self, node: jax.Array, level: int, lower: int) -> jax.Array:
        """Returns the values on level `lower` below each `node` of `level`. The root is 0."""
        count = 2 ** (lower - level)
        return take_runs(self.nodes, _first(lower) + node * count, count)

    def search_levels(self) -> list[int]:
        """Returns the levels of the tree that sampling reads on its way down, ending at the leaves.

        Sampling descends several levels with each read, so the result looks like `[1, 4, 7, 10]`.
        """
        return [*range(self.depth, 0, -_levels_at_once())][::-1] or [0]

    def set(self, leaf: jax.Array, scaled_priority: jax.Array) -> Self:
        """Sets leaves and recomputes the sums above them. A negative `leaf` is skipped.

        A leaf that is repeated gets its last value on a CPU, and any of its values elsewhere.
        """
        # `materialize_on_cpu` computes the leaf numbers once. Otherwise XLA would recompute them
        # for each level of the tree.
        node, level = materialize_on_cpu(leaf.ravel()), self.depth
        scaled_priority = scaled_priority.ravel().astype(self.nodes.dtype)
        heap = type(self)(put(self.nodes, _address(level, node), scaled_priority))
        while level and 2**level > _NODES_PER_LEAF * len(node):
            steps = min(_levels_at_once(), level)
            heap = heap.sum_up(node, level, steps)
            node, level = node >> steps, level - steps  # a skipped leaf stays negative
        if not level:
            return heap
        top = jnp.concatenate(_sums_above(materialize(heap.level(level))))
        return type(self)(jax.lax.dynamic_update_slice(heap.nodes, materialize(top), (0,)))

    def sum_up(self, node: jax.Array, level: int, steps: int) -> Self:
        """Recomputes the ancestors of each `node` of `level`, going up `steps` levels."""
        values = unstack(self.descendants(jnp.maximum(node, 0) >> steps, level - steps, level), 1)
        nodes = self.nodes
        for up in range(1, steps + 1):
            values = [left + right for left, right in zip(values[::2], values[1::2], strict=True)]
            on_path = jax.lax.select_n((node >> up) & (len(values) - 1), *values)
            nodes = put(nodes, _address(level - up, node >> up), on_path)
        return type(self)(nodes)


def _sums_above(values: jax.Array) -> list[jax.Array]:
    """Given one level of a binary sum tree, returns all the levels above it, root first."""
    levels = []
    while len(values) > 1:
        left, right = (jax.lax.slice_in_dim(values, first, None, 2) for first in (0, 1))
        levels.append(values := left + right)
    return levels[::-1]


def _first(level: int) -> int:
    """Returns the position in `nodes` at which a level starts."""
    return 2**level - 1


def _address(level: int, node: jax.Array) -> jax.Array:
    return jnp.where(node >= 0, _first(level) + node, -1)


def _levels_at_once() -> int:
    """Returns how many levels of the binary tree to handle with each read: 3 on a CPU, 5 on a GPU.

    Each read then covers 8 or 32 nodes, the number of children per node that suits the platform.
    """
    return Layout.for_platform(platform_of(None), capacity_per_env=1).fan_out.bit_length() - 1


class Found(NamedTuple):
    """The leaves drawn from a sum tree: their positions, their values, and the tree's total."""

    leaf: jax.Array
    value: jax.Array  # 0 only if the whole tree is empty
    total: jax.Array


def draw_leaves(heap: Heap, key: Key, count: int) -> Found:
    """Draws `count` leaves of a sum tree in proportion to their values, by stratified sampling.

    The sum of all leaves is divided into `count` equal ranges, and one leaf is drawn from each.
    """
    seeds = iter(jax.random.bits(key, (2 + len(heap.search_levels()), 2), jnp.uint32))
    rotation = high_word(next(seeds)[0], jnp.uint32(count)).astype(jnp.int32)
    stratum = wrap_forward(jnp.asarray(_strata_order(count)), rotation, count)
    fractions = (open_fraction(expand(seed, count)) for seed in seeds)
    return find_leaves(heap, (stratum.astype(jnp.float32) + next(fractions)) / count, fractions)


def find_leaves(
    heap: Heap, share: jax.Array, fractions: Iterator[jax.Array] | None = None
) -> Found:
    """Picks leaves of a sum tree in proportion to their values, given uniform numbers `share`.

    The result is the leaf where the running sum of the leaves passes `share * total`. `total` is
    the sum of all leaves.

    A float32 `share` is too coarse to reach every leaf of a deep tree. `fractions` fixes this. It
    is an optional iterator of uniform random arrays, which supply more random bits.
    """
    levels = heap.search_levels()
    # `materialize` makes this read happen once, now. Otherwise XLA could repeat it after a later
    # priority update, and copy the whole tree to keep the old values.
    children = [*materialize(_non_negative(heap.level(levels[0])))]
    total = _sum(children)
    point, node = materialize_on_cpu(share * total), jnp.zeros(share.shape, jnp.int32)
    node, point, value = _descend(node, point, children)
    drawn_at, cell = 0, total * 2.0**-_LEVELS_PER_POINT
    for level, lower in itertools.pairwise(levels):
        children = unstack(_non_negative(heap.descendants(node, level, lower)), axis=1)
        if fractions is not None and lower - drawn_at > _LEVELS_PER_POINT:
            value = _sum(children)
            point = _draw_within_cell(point, cell, value, next(fractions))
            drawn_at, cell = level, value * 2.0**-_LEVELS_PER_POINT
        node, point, value = _descend(node, point, children)
    return Found(node, jnp.broadcast_to(value, node.shape), total)


def _descend(
    node: jax.Array, point: jax.Array, children: list[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Moves each sample several levels down a sum tree.

    `children` holds the sums of `node`'s descendants on the target level. Imagine them laid end to
    end, and pick the one that `point` falls in. Returns that descendant's node number, the point's
    distance from its start, and its sum.
    """
    while half := len(children) // 2:
        left, right = children[:half], children[half:]
        # Rounding can push a point past the last nonzero child. The second condition keeps the
        # search out of a subtree whose sum is zero.
        goes_right = (point >= _sum(left)) & (_sum(right) > 0)
        node = 2 * node + goes_right.astype(jnp.int32)
        point = jnp.where(goes_right, point - _sum(left), point)
        children = [jnp.where(goes_right, b, a) for a, b in zip(left, right, strict=True)]
    # The `materialize` calls compute these results once. Otherwise XLA would redo the loop above
    # inside the search of every lower level.
    found = materialize_on_cpu(node), materialize_on_cpu(point), children[0]
    return materialize_on_accelerator(found)


def _draw_within_cell(
    point: jax.Array, cell: jax.Array, end: jax.Array, fraction: jax.Array
) -> jax.Array:
    """Moves `point` a small random distance, to replace precision that it lost to rounding.

    The range from 0 to `end` is divided into pieces of width `cell`. The point moves to a new
    position within its own piece, chosen by the uniform random number `fraction`. A point that was
    uniform over the whole range is still uniform afterwards.
    """
    start = jnp.floor(jnp.minimum(point, end * (1 - 2.0**-23)) / cell) * cell
    start = jnp.where(cell > 0, start, 0)
    return materialize_on_cpu(start + fraction * jnp.minimum(cell, end - start))


def _sum(values: list[jax.Array]) -> jax.Array:
    """Sums the values in pairs, as a binary sum tree does, so that both round in the same way."""
    half = len(values) // 2
    return _sum(values[:half]) + _sum(values[half:]) if half else values[0]


def _non_negative(values: jax.Array) -> jax.Array:
    """Replaces NaN and negative values, which a user's edit may have left in the tree, by 0."""
    return jnp.where(values > 0, values, 0).astype(jnp.float32)


def _strata_order(count: int) -> np.ndarray:
    """Returns a fixed permutation of `range(count)` in which neighbouring entries are far apart.

    A batch draws one sample from each of `count` equal ranges of the total priority, and this
    permutation orders the ranges. In sorted order, a minibatch sliced from the batch would cover
    only one part of the buffer. Steps of about `0.618 * count`, the golden ratio, spread every
    slice evenly.
    """
    stride = next(x for x in itertools.count(round(0.618 * count)) if math.gcd(x, count) == 1)
    return (np.arange(count, dtype=np.int64) * stride % count).astype(np.int32)
