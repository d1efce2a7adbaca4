"""The sum tree that holds a prioritised buffer's priorities, and the function that updates it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.compat.flashbax.core.heap import Heap
from jaxreplay.runtime.indexing import last_of_each
from jaxreplay.storage import MAX_SCALED_PRIORITY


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
