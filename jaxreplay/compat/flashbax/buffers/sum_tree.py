"""Functions for programs that read or change a prioritised buffer's sum tree directly.

A sum tree keeps one priority in each leaf, and each parent is the sum of its two children. A
sample's `indices` are the numbers of leaves. A number that is out of range has the value 0.

Example:
    >>> from jaxreplay.compat.flashbax.buffers import sum_tree
    >>> tree = sum_tree.set_batch_scan(sum_tree.init(4), jnp.array([0, 2]), jnp.array([1.0, 3.0]))
    >>> float(sum_tree.get_probability(tree, 2)), int(sum_tree.sample(tree, query_value=0.5))
    (0.75, 2)
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxreplay.aliases import ArrayLike, Key
from jaxreplay.checks.scalars import prng_key, whole_number
from jaxreplay.compat.flashbax._heap import (
    Heap,
    SumTreeState as SumTreeState,
    depth_for,
    draw_leaves,
    empty_tree,
    find_leaves,
    set_leaves,
)
from jaxreplay.xla.jitting import jit


def init(capacity: int, dtype: DTypeLike | None = None) -> SumTreeState:
    """Returns a sum tree with `capacity` leaves, which all have the value 0."""
    return empty_tree(whole_number("capacity", capacity), dtype)


def get_tree_depth(capacity: int) -> int:
    """Returns the number of levels below the root in a sum tree with `capacity` leaves."""
    return depth_for(whole_number("capacity", capacity))


def get_tree_index(depth_level: jax.Array | int, node_index: jax.Array | int) -> jax.Array:
    """Returns where a node of the sum tree is stored in the flat array `state.nodes`.

    The node is number `node_index` from the left, on the level `depth_level`. The root's level is
    0.
    """
    return jnp.left_shift(1, depth_level) - 1 + node_index


def get(state: SumTreeState, node_index: ArrayLike) -> jax.Array:
    """Returns the priorities in the sum tree's leaves numbered `node_index`, in the same shape."""
    leaf = _leaf(state, node_index)
    return jnp.where(leaf >= 0, Heap(jnp.asarray(state.nodes)).get(leaf), 0)


def get_batch(state: SumTreeState, node_indices: ArrayLike) -> jax.Array:
    """Returns the priorities in the sum tree's leaves numbered `node_indices`, as `get` does."""
    return get(state, node_indices)


def get_probability(state: SumTreeState, node_index: ArrayLike) -> jax.Array:
    """Returns the probability of sampling each of the sum tree's leaves numbered `node_index`.

    That is the leaf's value divided by the sum of all leaves, or 0 if all leaves are 0.
    """
    total = _total_priority(state)
    return get(state, node_index) / jnp.where(total > 0, total, 1)


def set_batch_bincount(
    state: SumTreeState, node_indices: ArrayLike, values: ArrayLike
) -> SumTreeState:
    """Returns the sum tree with the leaves numbered `node_indices` set to `abs(values)`.

    The sums above those leaves are recomputed. If an index appears more than once, its last value
    is used. Entries with an index out of range, or a NaN or infinite value, are ignored.
    """
    leaf = _leaf(state, node_indices)
    return _set_leaves(state, leaf, jnp.broadcast_to(jnp.asarray(values), leaf.shape))


def set_batch_scan(state: SumTreeState, node_indices: ArrayLike, values: ArrayLike) -> SumTreeState:
    """Returns the sum tree with the leaves numbered `node_indices` set to `abs(values)`.

    flashbax has two implementations of this update. Here both names do the same thing.
    """
    return set_batch_bincount(state, node_indices, values)


def set_non_batched(state: SumTreeState, node_index: ArrayLike, value: ArrayLike) -> SumTreeState:
    """Returns the sum tree with the one leaf numbered `node_index` set to `abs(value)`."""
    return set_batch_bincount(state, node_index, value)


def sample(
    state: SumTreeState, rng_key: Key | None = None, query_value: ArrayLike | None = None
) -> jax.Array:
    """Picks a leaf of the sum tree with probability proportional to its value.

    Args:
        state: The sum tree.
        rng_key: The random key. It is used only if `query_value` is None.
        query_value: A number from 0 to 1 to use instead of a random number. The chosen leaf is the
            one at which the running sum of the leaves passes this fraction of their total.

    Returns:
        The number of the chosen leaf.
    """
    if query_value is not None:
        return _find(state.nodes, jnp.asarray(query_value))
    if rng_key is None:
        raise ValueError("Give rng_key or query_value.")
    return _find(state.nodes, jax.random.uniform(rng_key))


def stratified_sample(state: SumTreeState, batch_size: int, rng_key: Key) -> jax.Array:
    """Samples `batch_size` leaves in proportion to their values, and returns their sorted numbers.

    The range from 0 to the sum of all leaves is divided into `batch_size` equal intervals, and one
    point is drawn in each. This spreads the batch more evenly than independent draws would.
    """
    batch_size = whole_number("batch_size", batch_size)
    return _stratified(state.nodes, prng_key(rng_key, "rng_key"), batch_size)


def _total_priority(state: SumTreeState) -> jax.Array:
    return state.nodes[0]


def _leaf(state: SumTreeState, index: ArrayLike) -> jax.Array:
    index = jnp.asarray(index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"A leaf's index must be an integer, got dtype {index.dtype}.")
    index = index.astype(jnp.int32)
    return jnp.where((index >= 0) & (index < 2**state.tree_depth), index, -1)


_set_leaves = jax.jit(set_leaves)


@jit()
def _find(nodes: jax.Array, query: jax.Array) -> jax.Array:
    leaf = find_leaves(Heap(nodes), query.ravel().astype(jnp.float32)).leaf
    return leaf.reshape(query.shape).astype(int)


@jit("batch_size")
def _stratified(nodes: jax.Array, key: Key, batch_size: int) -> jax.Array:
    return draw_leaves(Heap(nodes), key, batch_size).leaf.sort().astype(int)
