"""The views `items`, `peek`, `priorities` and `locate`, and `shift`, which moves an `Index`.

A view reads data at an `Index`. `nstep.py` and `sequences.py` have the other two views.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AnyArray, ArrayLike, Integer
from jaxreplay.checks import arrays, scalars
from jaxreplay.core.validate import as_draw
from jaxreplay.records import Draw, Index, Items, Location
from jaxreplay.storage.read import Cursor, Ranked
from jaxreplay.storage.store import (
    Buffer,
    Pool,
    Ring,
    Store,
    check_prioritized,
    check_store,
    compiled,
)
from jaxreplay.xla.sharding import Partition

# The views, such as `transitions` and `sequences`, which read data at an `Index`.
#
# A view makes no random choices. A sampler, such as `draw`, chooses the index.


def items(buffer: Buffer | Ring | Pool, index: Draw | Index) -> Items:
    """Reads the items or transitions at `index`, exactly as they were added.

    This is the usual way to read from a ring or pool. For a buffer, each item is a one-step
    `Transition` whose observations are single frames, even if the buffer has a frame stack.

    Args:
        buffer: A buffer, ring or pool.
        index: A `Draw` or an `Index`, of any shape. A `Draw`'s weights and probabilities are copied
            to the result.

    Returns:
        An `Items` record whose leaves start with the shape of `index`. Where `index` is invalid or
        stale (its item is no longer stored), the row is zeros with `valid=False`.

    Example:
        >>> ring = jrp.add(jrp.init_ring({"x": 0}, 8), {"x": 7})
        >>> jrp.items(ring, jrp.draw(ring, jax.random.key(0), 2)).data["x"].tolist()
        [7, 7]
    """
    check_store(buffer)
    return compiled_items(buffer, as_draw(index))


def peek(buffer: Buffer | Ring | Pool, count: int | None = None, *, skip: Integer = 0) -> Items:
    """Reads each environment's oldest items or transitions in order, without removing them.

    The result's `data` has the layout that `extend` takes, so you can add it to another buffer.
    A pool's items have no order in time, so for a pool `peek` lists them in an arbitrary order.

    Args:
        buffer: A buffer, ring or pool.
        count: The number of items to read from each environment. It is static. The default is the
            capacity per environment, which reads everything.
        skip: The number of oldest items to skip, for reading a large buffer in parts. It may be
            traced.

    Returns:
        An `Items` record with leaves `[count, num_envs, ...]`, or `[count, ...]` if the buffer was
        made without `num_envs`. Rows after an environment's newest item have `valid=False`.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, capacity=3), jnp.array([5, 6]))
        >>> stored = jrp.peek(ring)
        >>> stored.data.tolist(), stored.valid.tolist()
        ([5, 6, 0], [True, True, False])
    """
    check_store(buffer)
    count = buffer._capacity_per_env if count is None else check_count(buffer, count)
    return _peek(buffer, count, scalars.counter("skip", skip))


def check_count(store: Store, count: Any) -> int:
    count, capacity_per_env = scalars.whole_number("count", count), store._capacity_per_env
    if count > capacity_per_env:
        raise ValueError(
            f"count is {count}, but each environment holds only {capacity_per_env} items. Pass "
            f"a count of at most {capacity_per_env}."
        )
    return count


def read_items(store: Store, drawn: Draw, fused: bool = False) -> Items:
    """This is `items` without the checks and the jit."""
    at = Cursor.at(store, drawn.index, fused=fused)
    return Items(at.as_added(), drawn.index, at.valid, **at.weights(drawn))


def read_oldest(store: Store, count: int, skip: jax.Array | int) -> Items:
    """This is `peek` without the checks and the jit."""
    stored, skip = Ranked(store, drawable=False), jnp.asarray(skip).astype(jnp.int32)
    row, env = jnp.indices((count, len(stored.sizes)), jnp.int32)
    # Result `row` is an environment's item number `row + skip`, counting from the oldest. It is
    # valid if the environment has such an item. The test avoids that sum, which could overflow.
    valid = (row >= -skip) & (row < stored.sizes[env] - skip)
    index = stored.index(env, jnp.where(valid, row + skip, 0), valid)
    if store.num_envs is None:
        index = jax.tree.map(lambda leaf: leaf[:, 0], index)
    return read_items(store, as_draw(index), fused=isinstance(store, Ring))


@compiled(drawn=Partition.BATCH, returns=Partition.BATCH)
def compiled_items(store: Store, drawn: Draw) -> Items:
    return read_items(store, drawn)


_peek = compiled(returns=Partition.ENVS_AFTER_TIME, static=("count",))(read_oldest)


def priorities(buffer: Buffer | Ring | Pool, index: Draw | Index) -> jax.Array:
    """Returns the current priorities of the transitions at `index`.

    The buffer stores only the scaled priority, `max(abs(priority) + epsilon, floor) ** alpha`. This
    function inverts that formula to float32 precision, so some information is lost. A negative
    priority reads as positive. A priority that was raised to meet `floor` reads as the raised
    value. With `alpha=0`, every priority reads as 1. Even so, passing the result to
    `update_priorities` leaves the sampling probabilities unchanged.

    Args:
        buffer: A buffer, ring or pool that was made with `priority=Prioritized(...)`.
        index: A `Draw` or an `Index`, of any shape.

    Returns:
        A float32 array with the shape of `index`. It is 0 where `index` is invalid or stale.

    Example:
        >>> ring = jrp.init_ring(0, 3, priority=jrp.Prioritized(alpha=0.5, epsilon=0.0))
        >>> ring = jrp.extend(ring, jnp.arange(2), priority=jnp.array([4.0, -9.0]))
        >>> jrp.priorities(ring, jrp.peek(ring).index).round(3).tolist()
        [4.0, 9.0, 0.0]
    """
    check_store(buffer)
    check_prioritized(buffer, "read")
    return _priorities(buffer, as_draw(index).index)


@compiled(index=Partition.BATCH, returns=Partition.BATCH)
def _priorities(store: Store, index: Index) -> jax.Array:
    return Cursor.at(store, index).priority()


def locate(buffer: Buffer | Ring, index: Draw | Index) -> Location:
    """Returns each transition's environment, its position in its episode, and its age.

    The fields `remaining` and `finished` need a search that takes O(log capacity) time for each
    row. Under `jax.jit`, the search runs only if you use one of those two fields.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`. In a ring, the stored items of one
            environment count as one unfinished episode, so `step` is 0 for the oldest stored item.
        index: A `Draw` or an `Index`, of any shape.

    Returns:
        A `Location` whose fields have the shape of `index`. Where `index` is invalid or stale,
        `valid` is False and the other fields are 0.

    Example:
        >>> t, zeros = jnp.arange(6), jnp.zeros(6, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 6)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, t == 3, zeros, t + 1))
        >>> where = jrp.locate(buffer, jrp.peek(buffer).index)
        >>> where.step.tolist(), where.remaining.tolist()
        ([0, 1, 2, 3, 0, 1], [3, 2, 1, 0, 1, 0])
        >>> where.age.tolist(), where.finished.tolist()
        ([5, 4, 3, 2, 1, 0], [True, True, True, True, False, False])
    """
    check_store(buffer, Buffer | Ring)
    return _locate(buffer, as_draw(index).index)


@compiled(index=Partition.BATCH, returns=Partition.BATCH)
def _locate(store: Store, index: Index) -> Location:
    at = Cursor.at(store, index)
    remaining = at.remaining()
    finished = at.moved(remaining).ends_episode()
    return Location(at.env(), at.step(), remaining, at.age(), finished, at.valid)


def shift(
    buffer: Buffer | Ring, index: Draw | Index, steps: ArrayLike, *, clip: bool = False
) -> Index:
    """Returns the index of the transition that comes `steps` steps later in the same episode.

    Negative steps move backwards. If the target step is outside the episode or is not stored, the
    result is an invalid index, which views read as zeros with `valid=False`. Shifting an invalid or
    stale index always gives an invalid index.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`. In a ring, all items of one
            environment count as one episode.
        index: The transitions to start from, as a `Draw` or an `Index` of any shape.
        steps: How far to move: one integer, or an integer array with as many axes as `index`. It
            may be traced. Axes of length 1 are broadcast, so `index[None]` with steps of shape
            `[k, 1]` gives a result of shape `[k, batch_size]`. A scalar index takes steps of any
            shape.
        clip: Whether to stop at the episode's first or last stored step, instead of returning an
            invalid index. Clipping takes O(log capacity) time for each row.

    Returns:
        An `Index` whose shape is the shapes of `index` and `steps` broadcast together.

    Example:
        >>> t, zeros = jnp.arange(6), jnp.zeros(6, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 6)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, t == 3, zeros, t + 1))
        >>> second, steps = jrp.peek(buffer).index[1], [-2, -1, 2, 3]
        >>> jrp.transitions(buffer, jrp.shift(buffer, second, steps)).valid.tolist()
        [False, True, True, False]
        >>> jrp.transitions(buffer, jrp.shift(buffer, second, steps, clip=True)).obs.tolist()
        [0, 0, 3, 3]
    """
    check_store(buffer, Buffer | Ring)
    index, steps = as_draw(index).index, _check_steps(steps)
    sizes = zip(index.shape, steps.shape, strict=False)
    compatible = len(index.shape) == steps.ndim and all(a == b or 1 in (a, b) for a, b in sizes)
    if index.shape and steps.shape and not compatible:
        raise ValueError(
            f"steps has shape {steps.shape}, expected () or the index's {index.shape}. To shift "
            "each row by several amounts, give index and steps the same number of axes, as in "
            "index[None] and steps[:, None]."
        )
    shape = jnp.broadcast_shapes(index.shape, steps.shape)
    index, steps = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), (index, steps))
    return _shift(buffer, index, steps, scalars.switch("clip", clip))


def _check_steps(steps: Any) -> AnyArray:
    """Checks that `steps` holds integers, and clips them to the range of int32."""
    array = arrays.as_array("steps", steps)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"steps must be integers, got dtype {array.dtype}. Round them, and convert them with "
            f".astype(int)."
        )
    return scalars.saturated(array)


@compiled(index=Partition.BATCH, steps=Partition.BATCH, returns=Partition.BATCH, static=("clip",))
def _shift(store: Store, index: Index, steps: jax.Array, clip: bool) -> Index:
    at = Cursor.at(store, index)
    if clip:
        return at.moved(jnp.clip(steps, -at.preceding(), at.remaining())).index()
    return at.only(at.reaches(steps)).moved(steps).index()
