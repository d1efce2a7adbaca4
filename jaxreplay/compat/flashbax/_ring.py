"""Converts a flashbax state to a jaxreplay `Ring`, and back.

This is needed for `state.ring`, and for checkpoints from jaxreplay 0.2, whose states contained a
`Ring`. The ring has one environment for each entry of `experience`'s first axis.

A flashbax state has one priority per sequence, but a ring has one per step. So the ring stores a
sequence's priority with the sequence's last step. The value is already raised to the power
`priority_exponent`, so the ring's own exponent is 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.scalars import is_traced
from jaxreplay.compat.flashbax._counts import COUNTS, RingCounts, counts_of
from jaxreplay.compat.flashbax._experience import Fields, StoredSteps, shape_of, step_spec
from jaxreplay.compat.flashbax._heap import (
    Heap,
    WindowShape,
    empty_tree,
    known_windows,
    set_leaves,
    with_windows,
)
from jaxreplay.core.create import init_ring
from jaxreplay.options import Prioritized, Starts
from jaxreplay.storage.counters import EVENTS
from jaxreplay.storage.store import Ring
from jaxreplay.storage.write import append
from jaxreplay.xla.indexing import wrap_backward, wrap_forward
from jaxreplay.xla.jitting import jit

_OVERWRITTEN, _REFUSED = EVENTS.index("overwritten"), EVENTS.index("refused")


def to_ring(state: Fields) -> Ring:
    """Returns a `Ring` with the steps and priorities of a flashbax state, which may be vmapped."""
    shape = window_shape(state) if "sum_tree_state" in state else None
    return _for_each(functools.partial(_to_ring, shape=shape), np.ndim(state["is_full"]), state)


def with_ring(names: tuple[str, ...], given: Fields) -> Fields:
    """Returns the fields `names` of a state that has the contents of the ring `given["ring"]`.

    In `state.replace(ring=...)`, `given` also has the old state's fields. They are used to put the
    oldest step at the same position on the time axis as before.
    """
    if unknown := given.keys() - {"ring", COUNTS, *names}:
        raise TypeError(f"A state has no field {min(unknown)!r}.")
    if not given.keys() >= {*names}:
        return from_ring(given["ring"], names, 0, 1.0)
    old = {name: given[name] for name in names}
    largest = getattr(old.get("sum_tree_state"), "max_recorded_priority", 1.0)
    removed = _for_each(_count_removed, np.ndim(old["is_full"]), old)
    return from_ring(given["ring"], names, removed, largest)


def from_ring(ring: Any, names: tuple[str, ...], removed: Any, largest: Any) -> Fields:
    """Returns the fields `names` of a state with the steps and priorities of `ring`.

    The ring may be vmapped, or have only shapes. The number of `removed` steps decides where the
    oldest step goes. `largest` is the largest value that was ever set in the sum tree.
    """
    if not isinstance(ring, Ring) or ring.num_envs is None:
        raise TypeError(f"A state needs a ring that has num_envs, got {ring!r}.")
    if "sum_tree_state" in names and not ring._prioritized:
        raise ValueError("A prioritised state needs a ring that was made with priority=.")
    sizes = ring._streams.size
    if (
        isinstance(sizes, jax.Array)
        and not is_traced(sizes)
        and np.ptp(np.asarray(sizes), axis=-1).any()
    ):
        raise ValueError(
            f"A state stores equally many steps for each environment, but the ring has {sizes}."
        )
    stack = ring._vmapped_shape
    removed, largest = (
        x if np.shape(x) == stack else jnp.broadcast_to(x, stack) for x in (removed, largest)
    )
    return _for_each(functools.partial(_from_ring, names=names), len(stack), ring, removed, largest)


def window_shape(state: Fields) -> WindowShape:
    """Returns the length and period of the sequences that are sampled from a prioritised state.

    A sum tree that the user made has not recorded them. The length is then taken to be 1, and the
    period follows from the size of the tree.
    """
    tree = state["sum_tree_state"]
    rows, max_length = shape_of(state["experience"], np.ndim(state["is_full"]))
    return known_windows(tree) or WindowShape(1, max(rows * max_length // tree.capacity, 1))


def _for_each(convert: Callable[..., Any], stack_axes: int, *args: Any) -> Any:
    """Returns `convert(*args)`, vmapped over `stack_axes` axes, or only its shapes for shapes."""
    for _ in range(stack_axes):
        convert = jax.vmap(convert)
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(args))
    return jax.eval_shape(convert, *args) if is_abstract else convert(*args)


@jit()
def _count_removed(state: Fields) -> jax.Array:
    extent = StoredSteps.of(state)
    if "running_index" not in state:
        return extent.oldest
    laps = (state["running_index"] // extent.max_length).astype(jnp.int32)
    return laps * extent.max_length + extent.head - extent.size


@jit("shape")
def _to_ring(state: Fields, shape: WindowShape | None) -> Ring:
    extent = StoredSteps.of(state)
    position = extent.position_of(jnp.arange(extent.max_length, dtype=jnp.int32))
    steps = jax.tree.map(lambda leaf: leaf[:, position].swapaxes(0, 1), state["experience"])
    make = functools.partial(
        init_ring,
        step_spec(state["experience"]),
        extent.rows * extent.max_length,
        num_envs=extent.rows,
    )
    if shape is None:
        return _refill(make(), steps, extent.size, counts_of(state))

    tree, (length, period) = state["sum_tree_state"], shape
    last_steps = Starts(burn_in=length - 1, period=period)
    empty = make(
        priority=Prioritized(alpha=1.0, epsilon=0.0),
        starts=None if last_steps == Starts() else last_steps,
    )
    start = wrap_backward(position, length - 1, extent.max_length)
    first_leaves = jnp.arange(extent.rows, dtype=jnp.int32) * (extent.max_length // period)
    scaled_priorities = Heap(tree.nodes).get(start[:, None] // period + first_leaves[None])
    largest = tree.max_recorded_priority.astype(jnp.float32)
    ends_a_window = (start % period == 0) & extent.has_window(start, length)
    scaled_priorities = jnp.where(
        ends_a_window[:, None], scaled_priorities.astype(jnp.float32), largest
    )
    phase = (extent.oldest - (length - 1)) % period
    return _refill(empty, steps, extent.size, counts_of(state), scaled_priorities, largest, phase)


@jit("names")
def _from_ring(
    ring: Ring, removed: jax.Array, largest: jax.Array, names: tuple[str, ...]
) -> Fields:
    contents, rows, max_length = (
        _RingContents(ring),
        ring.num_envs or 1,
        ring._capacity_per_env,
    )
    starts, removed = ring._starts_option or Starts(), removed.astype(jnp.int32)
    length, period = shape = WindowShape(starts.burn_in + 1, starts.period)
    if "sum_tree_state" in names:
        # In a flashbax state, sequences start only at positions that are multiples of `period`.
        # Shift all the steps forward until the ring's sequences start at such positions.
        removed += (contents.phase + length - 1 - removed) % period
    if "read_index" not in names:
        removed = jnp.where(contents.size == max_length, removed, 0)
    oldest = removed % max_length
    head = wrap_forward(oldest, contents.size, max_length)
    extent = StoredSteps(rows, max_length, oldest, head, contents.size)
    rank = extent.rank_of(jnp.arange(max_length, dtype=jnp.int32))
    state = extent.as_fields({name: False if name == "is_full" else 0 for name in names})
    state |= {"experience": contents.items(rank), COUNTS: jnp.stack(contents.counts)}
    if "sum_tree_state" not in names:
        return state

    scaled_priorities = contents.scaled_priorities(
        rank[::period][: max_length // period] + length - 1
    ).ravel()
    tree = set_leaves(
        empty_tree(len(scaled_priorities)),
        jnp.arange(len(scaled_priorities), dtype=jnp.int32),
        scaled_priorities,
        True,
    )
    largest = jnp.maximum(largest.astype(jnp.float32), contents.largest_priority)
    tree = with_windows(tree.replace(max_recorded_priority=largest.astype(float)), shape)
    return state | {"sum_tree_state": tree, "running_index": removed + contents.size}


class _RingContents:
    """Reads a ring's items and priorities by `rank`, as `[num_envs, len(rank), ...]`."""

    def __init__(self, ring: Ring) -> None:
        self._ring, streams, counts = ring, ring._streams, ring._counts
        self.size = streams.size.min()
        self.counts = RingCounts(
            streams.lap[0] - 1,
            streams.tail[0].astype(jnp.uint32),
            counts.low[0, _OVERWRITTEN],
            counts.high[0, _OVERWRITTEN],
            counts.low[:, _REFUSED].sum(dtype=jnp.uint32),
        )
        # With `Starts(period=p)`, a sequence may start at every p-th item. `phase % p` is the
        # oldest item's position in that cycle of p items. `phase` itself may be negative.
        self.phase = ring._starts.phase[0] - self.size if ring._starts else 0
        self.largest_priority = ring._priorities.largest.max() if ring._priorities else 1.0

    def items(self, rank: jax.Array) -> PyTree:
        """Returns each environment's `rank`-th oldest items, or zeros if it has too few items."""
        env, slot, stored = self._locate(rank)
        return self._ring._items.read(
            env, jnp.where(stored, slot, self._ring._streams.capacity_per_env), True
        )

    def scaled_priorities(self, rank: jax.Array) -> jax.Array:
        assert self._ring._priorities is not None
        env, slot, stored = self._locate(rank)
        return jnp.where(stored, self._ring._priorities.scaled_priorities(env, slot), 0)

    def _locate(self, rank: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        streams = self._ring._streams
        env, rank = jnp.broadcast_arrays(streams.envs[:, None], rank[None])
        stored = rank < self.size
        return env, streams.slot_at(env, jnp.where(stored, rank, 0)), stored


def _refill(
    empty: Ring,
    items: PyTree,
    size: jax.Array,
    counts: RingCounts,
    priorities: jax.Array | None = None,
    largest_priority: jax.Array | float = 1.0,
    phase: jax.Array | int = 0,
) -> Ring:
    """Fills an empty ring with the first `size` items, and restores the ring's counters.

    `items` has leading axes `[capacity_per_env, num_envs]`, with the oldest item first.
    """
    streams = empty._streams

    def for_each_env(like: jax.Array, value: jax.Array | float) -> jax.Array:
        return jnp.full(like.shape, value, like.dtype)

    low = empty._counts.low.at[:, _OVERWRITTEN].set(counts.overwritten_low)
    ring = empty.replace(
        _streams=streams.replace(
            tail=for_each_env(streams.tail, counts.tail % streams.capacity_per_env),
            lap=streams.lap + counts.wraps,
        ),
        _counts=empty._counts.replace(
            low=low.at[0, _REFUSED].set(counts.refused),
            high=empty._counts.high.at[:, _OVERWRITTEN].set(counts.overwritten_high),
        ),
    )
    if starts := ring._starts:
        ring = ring.replace(_starts=starts.replace(phase=for_each_env(starts.phase, phase)))
    if stored := ring._priorities:
        largest = for_each_env(stored.largest, largest_priority)
        ring = ring.replace(_priorities=stored.replace(largest=largest))
    rank = jax.lax.broadcasted_iota(jnp.int32, (streams.capacity_per_env, streams.num_envs), 0)
    return append(ring, items, rank < size, priorities)
