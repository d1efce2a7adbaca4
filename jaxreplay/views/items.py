"""Reading a ring."""

import functools

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.index import as_index
from jaxreplay.records import Draw, Index, Items
from jaxreplay.storage.state import Ring, check_store
from jaxreplay.views.chosen import weights


def items(ring: Ring, index: Draw | Index) -> Items:
    """Reads a ring at `index`, of any shape. A dead index gives zeros with `valid=False`.

    Example:
        >>> ring = jrp.add(jrp.init_ring({"x": 0}, 8), {"x": 7})
        >>> jrp.items(ring, jrp.draw(ring, jax.random.key(0), 2)).data["x"].tolist()
        [7, 7]
    """
    check_store(ring, Ring)
    as_index(index)
    return read_items(ring, index)


def peek(ring: Ring, count: int | None = None) -> Items:
    """Reads each environment's oldest `count` items, in the order they were added.

    Args:
        ring: From `init_ring`.
        count: Static; by default, all that there is room for.

    Returns:
        `Items` with leaves `[count, num_envs, ...]`, or `[count, ...]` for a ring without
        `num_envs`. Rows past an environment's newest are invalid.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, capacity=3), jnp.array([5, 6]))
        >>> held = jrp.peek(ring)
        >>> held.data.tolist(), held.valid.tolist()
        ([5, 6, 0], [True, True, False])
    """
    check_store(ring, Ring)
    return read_oldest(ring, ring._streams.length if count is None else check_count(ring, count))


def check_count(ring: Ring, count: int) -> int:
    count = options.whole_number("count", count)
    if count > ring._streams.length:
        raise ValueError(
            f"count is {count}, but each environment has room for {ring._streams.length} items."
        )
    return count


@jax.jit
def read_items(ring: Ring, chosen: Draw | Index) -> Items:
    index = as_index(chosen)
    at = ring._streams.locate(index)
    return Items(ring._items.read(at.env, at.slot), index, at.live, **weights(chosen, at.live))


@functools.partial(jax.jit, static_argnames="count")
def read_oldest(ring: Ring, count: int) -> Items:
    streams = ring._streams
    offset, env = jnp.indices((count, streams.num_envs), jnp.int32)
    index = streams.index(env, streams.slot_at(env, offset), offset < streams.size[env])
    if ring.num_envs is None:
        index = jax.tree.map(lambda leaf: leaf[:, 0], index)
    return read_items(ring, index)
