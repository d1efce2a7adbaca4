"""Implements `add`, `sample` and `set_priorities` for all the prioritised flashbax buffers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, Key, PyTree, Scalar
from jaxreplay.checks import arrays, scalars
from jaxreplay.compat.flashbax import _ring, _uniform
from jaxreplay.compat.flashbax._counts import count_rejected
from jaxreplay.compat.flashbax._experience import (
    Drawn,
    Fields,
    Leading,
    Reader,
    StoredSteps,
    as_steps,
    copied,
    shape_of,
)
from jaxreplay.compat.flashbax._heap import (
    Heap,
    WindowShape,
    draw_leaves,
    known_windows,
    set_leaves,
)
from jaxreplay.compat.flashbax._sizes import within
from jaxreplay.compat.flashbax._state import PrioritisedTrajectoryBufferState, checked, fields_of
from jaxreplay.xla.barriers import materialize, materialize_on_cpu
from jaxreplay.xla.indexing import divide, wrap_backward, wrap_forward
from jaxreplay.xla.jitting import jit


def add(
    state: Any,
    batch: PyTree,
    sample_sequence_length: int,
    period: int,
    device: str = "cpu",
    *,
    leading: Leading,
) -> Any:
    state, shape = _checked(state, sample_sequence_length, period)
    return state.replace(**_add(fields_of(state), copied(batch), leading, shape))


def sample(
    state: Any, key: Key, batch_size: int, length: int, period: int, read: Reader
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Returns `(data, indices, probabilities)`. `read` gathers whole sequences, pairs or items."""
    state, shape = _checked(state, length, period)
    batch_size = scalars.whole_number("batch_size", batch_size)
    return _sample(fields_of(state), scalars.prng_key(key, "rng_key"), batch_size, shape, read)


def set_priorities(
    state: Any,
    indices: ArrayLike,
    priorities: ArrayLike,
    exponent: Scalar,
    length: int | None,
    period: int | None,
) -> Any:
    state, shape = _checked(state, length, period)
    named = arrays.as_array("indices", indices)
    if not jnp.issubdtype(named.dtype, jnp.integer):
        raise TypeError(f"indices must be integers, got dtype {named.dtype}.")
    values = arrays.real_array("priorities", priorities)
    arrays.check_shape("priorities", values, arrays.Axes(("*indices",), named.shape, False))
    changes = _set_priorities(fields_of(state), scalars.saturated(named), values, exponent, shape)
    return state.replace(**changes)


def _checked(state: Any, length: int | None, period: int | None) -> tuple[Any, WindowShape]:
    """Validates `state`, and returns it with the length and period, by default its own."""
    state = checked(state, PrioritisedTrajectoryBufferState, period)
    known, (rows, max_length) = _ring.window_shape(fields_of(state)), shape_of(state.experience)
    shape = WindowShape(
        within(max_length, "sequence_length", known.length if length is None else length),
        within(max_length, "period", known.period if period is None else period),
    )
    tree, windows = state.sum_tree_state, rows * (max_length // shape.period)
    if tree.capacity != windows or len(tree.nodes) < 2 * windows - 1:
        raise ValueError(
            f"state is from another buffer. Its sum tree has a capacity of {tree.capacity} in "
            f"{len(tree.nodes)} nodes, but {rows} rows of {max_length} steps with a period of "
            f"{shape.period} have {windows} windows."
        )
    if known_windows(tree) and shape.length > known.length:
        raise ValueError(
            f"state has priorities for sequences of length {known.length}, but this call needs "
            f"{shape.length}. Make the state with this buffer's init, or from a ring that has "
            f"starts=Starts(burn_in={shape.length - 1}, period={shape.period})."
        )
    return state, shape


@jit("leading", "shape")
def _add(state: Fields, batch: PyTree, leading: Leading, shape: WindowShape) -> Fields:
    new, count = as_steps(state["experience"], batch, leading)
    changes = _uniform.append(state, new, count)
    changes["running_index"] = state["running_index"] + count
    leaves, is_stored = Windows(state | changes, shape).changed_by_newest(count)
    tree = state["sum_tree_state"]
    # A partly overwritten sequence gets 0, so that it is not sampled.
    values = jnp.where(is_stored, tree.max_recorded_priority, 0)
    return changes | {"sum_tree_state": set_leaves(tree, leaves, values, distinct=True)}


@jit("batch_size", "shape", "read")
def _sample(
    state: Fields, key: Key, batch_size: int, shape: WindowShape, read: Reader
) -> tuple[PyTree, jax.Array, jax.Array]:
    windows = Windows(state, shape)
    heap = Heap(state["sum_tree_state"].nodes)
    leaf, value, total = draw_leaves(heap, key, batch_size)
    if heap.nodes.dtype == jnp.float64:  # The search works in float32.
        value, total = materialize(heap.get(leaf)), materialize(heap.nodes[:1])
    row, start, is_stored = windows.locate(leaf)
    if not known_windows(state["sum_tree_state"]):
        # `set_priorities` may not have known the length, so any leaf can have a priority.
        is_stored = leaf < windows.leaves
    # `materialize_on_cpu` computes `row`, `start` and `valid` once. Otherwise XLA on a CPU would
    # recompute them for every array element that `read` copies.
    row, start, valid = map(materialize_on_cpu, (row, start, is_stored & (value > 0)))
    indices = jnp.where(valid, leaf, -1)
    probabilities = jnp.where(valid, value / total, 0)
    found = read(state["experience"], Drawn(row, start, valid), shape.length)
    # If `jax_enable_x64` is on, these casts give int64 and float64, which is what flashbax returns.
    return found, indices.astype(int), probabilities.astype(float)


@jit("shape")
def _set_priorities(
    state: Fields,
    indices: jax.Array,
    priorities: jax.Array,
    exponent: jax.Array,
    shape: WindowShape,
) -> Fields:
    tree, leaves = state["sum_tree_state"], Windows(state, shape).stored_leaf(indices)
    size = jnp.abs(jax.lax.stop_gradient(priorities).astype(tree.nodes.dtype))
    finite = jnp.isfinite(size)
    values = jnp.where(finite & (size > 0), size ** exponent.astype(size.dtype), size)
    # `materialize_on_cpu` computes `values` once. Otherwise XLA on a CPU would repeat the
    # exponentiation everywhere that `set_leaves` uses them.
    values = materialize_on_cpu(values)
    changes = count_rejected(state, ((leaves >= 0) & ~finite).sum(dtype=jnp.int32))
    return changes | {"sum_tree_state": set_leaves(tree, leaves, values)}


class Windows:
    """Maps the sequences in a prioritised buffer to the leaves of its sum tree.

    The code calls a sequence of consecutive steps a *window*, and one environment's storage a
    *row*. A sequence can start at every `period`-th position of a row. Its priority is kept in the
    same leaf of the sum tree as in flashbax:

        leaf = environment * sequences_per_environment + position // period
    """

    def __init__(self, state: Fields, shape: WindowShape) -> None:
        self._length, self._period = shape
        self._extent = extent = StoredSteps.of(state)
        self._per_row = extent.max_length // shape.period
        self.leaves = extent.rows * self._per_row

    def locate(self, leaf: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each leaf's environment and start, and whether its whole sequence is stored."""
        row, number = divide(leaf, self._per_row)
        start = number * self._period
        stored = self._extent.has_window(start, self._length) & (leaf < self.leaves)
        return jnp.minimum(row, self._extent.rows - 1), start, stored

    def stored_leaf(self, leaf: jax.Array) -> jax.Array:
        """Returns `leaf` where it stands for a sequence whose steps are all stored, and else -1."""
        return jnp.where((leaf >= 0) & self.locate(jnp.maximum(leaf, 0))[2], leaf, -1)

    def changed_by_newest(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Finds the sequences that the last `count` steps completed or began to overwrite.

        Returns their leaves, as `[environments, n]` and padded with -1, and which are complete.
        """
        if self._length - 1 <= count:
            starts = self._starts_before_head(count + self._length - 1, 0)
        else:
            # The add changes two separate groups of sequences: the ones it completed, and the ones
            # it began to overwrite. Sequences that start between the two groups stay incomplete, so
            # skip them.
            runs = [self._starts_before_head(count, gap) for gap in (self._length - 1, 0)]
            starts = jnp.concatenate(runs)
        first_leaves = jnp.arange(self._extent.rows, dtype=jnp.int32) * self._per_row
        leaves = jnp.where(
            starts[None] >= 0, first_leaves[:, None] + starts[None] // self._period, -1
        )
        stored = self._extent.has_window(starts, self._length)
        return leaves, jnp.broadcast_to(stored, leaves.shape)

    def _starts_before_head(self, span: int, gap: int) -> jax.Array:
        """Lists the starts among `span` positions that end `gap` before `head`, padded with -1."""
        max_length = self._extent.max_length
        span = min(span, max_length)
        first = wrap_backward(self._extent.head, (span + gap) % max_length, max_length)
        first_number = jnp.minimum(-(-first // self._period), self._per_row)
        later = jnp.arange(min(-(-span // self._period), self._per_row), dtype=jnp.int32)
        starts = wrap_forward(first_number, later, self._per_row) * self._period
        return jnp.where(wrap_backward(starts, first, max_length) < span, starts, -1)
