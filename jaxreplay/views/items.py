"""Reading a ring's items, or a buffer's transitions, exactly as they were added."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Integer
from jaxreplay.checks import scalars
from jaxreplay.checks.records import as_draw
from jaxreplay.records import Draw, Index, Items
from jaxreplay.storage import (
    Buffer,
    Cursor,
    Metadata,
    Partition,
    Pool,
    Ranked,
    Ring,
    Store,
    check_store,
    compiled,
)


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
    count = Metadata(buffer).capacity_per_env if count is None else check_count(buffer, count)
    return _peek(buffer, count, scalars.counter("skip", skip))


def check_count(store: Store, count: Any) -> int:
    """Returns `count` as an int, and raises unless it is from 1 to the capacity per environment."""
    count, capacity_per_env = scalars.whole_number("count", count), Metadata(store).capacity_per_env
    if count > capacity_per_env:
        raise ValueError(
            f"count is {count}, but each environment holds only {capacity_per_env} items. Pass "
            f"a count of at most {capacity_per_env}."
        )
    return count


def read_items(store: Store, drawn: Draw) -> Items:
    """Reads the items at `drawn.index`. This is `items` without the argument checks and the jit."""
    return _items_at(Cursor.at(store, drawn.index), drawn)


def _items_at(at: Cursor, drawn: Draw) -> Items:
    return Items(at.as_added(), drawn.index, at.valid, **at.weights(drawn))


def read_oldest(store: Store, count: int, skip: jax.Array | int) -> Items:
    """Reads `count` items from each environment, oldest first, after skipping the oldest `skip`.

    This is `peek` without the argument checks and the jit.
    """
    stored, skip = Ranked(store, drawable=False), jnp.asarray(skip).astype(jnp.int32)
    row, env = jnp.indices((count, len(stored.sizes)), jnp.int32)
    # Result `row` is an environment's item number `row + skip`, counting from the oldest. It is
    # valid if the environment has such an item. The test avoids that sum, which could overflow.
    valid = (row >= -skip) & (row < stored.sizes[env] - skip)
    index = stored.index(env, jnp.where(valid, row + skip, 0), valid)
    if store.num_envs is None:
        index = jax.tree.map(lambda leaf: leaf[:, 0], index)
    return _items_at(Cursor.at(store, index, fused=isinstance(store, Ring)), as_draw(index))


compiled_items = compiled(drawn=Partition.BATCH, returns=Partition.BATCH)(read_items)
_peek = compiled(returns=Partition.ENVS_AFTER_TIME, static=("count",))(read_oldest)
