"""Reading items, or transitions, as they were added."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.index import as_index
from jaxreplay.dispatch import by_row, compiled
from jaxreplay.records import Draw, Index, Items, Transition
from jaxreplay.storage import wrap
from jaxreplay.storage.state import Buffer, Ring, Store, check_store
from jaxreplay.storage.streams import Position
from jaxreplay.views.chosen import weights


def items(buffer: Buffer | Ring, index: Draw | Index) -> Items:
    """Reads what was added at `index`, of any shape. A dead index gives zeros with `valid=False`.

    From a buffer, `data` is a `Transition` of single frames.

    Example:
        >>> ring = jrp.add(jrp.init_ring({"x": 0}, 8), {"x": 7})
        >>> jrp.items(ring, jrp.draw(ring, jax.random.key(0), 2)).data["x"].tolist()
        [7, 7]
    """
    check_store(buffer)
    as_index(index)
    return read_items(buffer, index)


def peek(buffer: Buffer | Ring, count: int | None = None, *, skip: Any = 0) -> Items:
    """Reads each environment's oldest `count`, in order, and in the form that `extend` takes.

    Args:
        buffer: From `init` or `init_ring`.
        count: Static; by default, all that there is room for.
        skip: How many of the oldest to pass over, for reading in parts. May be traced.

    Returns:
        `Items` with leaves `[count, num_envs, ...]`, or `[count, ...]` without `num_envs`. Rows
        past an environment's newest are invalid.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, capacity=3), jnp.array([5, 6]))
        >>> held = jrp.peek(ring)
        >>> held.data.tolist(), held.valid.tolist()
        ([5, 6, 0], [True, True, False])
    """
    check_store(buffer)
    count = buffer._streams.length if count is None else check_count(buffer, count)
    return read_oldest(buffer, count, options.counter("skip", skip))


def check_count(store: Store, count: int) -> int:
    count = options.whole_number("count", count)
    if count > store._streams.length:
        raise ValueError(
            f"count is {count}, but each environment has room for {store._streams.length} items."
        )
    return count


@compiled(by_row)
def read_items(store: Buffer | Ring, chosen: Draw | Index) -> Items:
    index = as_index(chosen)
    at = store._streams.locate(index)
    data = store._items.read(at.env, at.slot) if isinstance(store, Ring) else _as_added(store, at)
    return Items(data, index, at.live, **weights(chosen, at.live))


@compiled(lambda **_: ({}, 1), static=("count",))
def read_oldest(store: Buffer | Ring, count: int, skip: jax.Array) -> Items:
    streams, skip = store._streams, skip.astype(jnp.int32)
    row, env = jnp.indices((count, streams.num_envs), jnp.int32)
    held = (row >= -skip) & (row < streams.size[env] - skip)
    index = streams.index(env, streams.slot_at(env, jnp.where(held, row + skip, 0)), held)
    if store.num_envs is None:
        index = jax.tree.map(lambda leaf: leaf[:, 0], index)
    return read_items(store, index)


def _as_added(buffer: Buffer, at: Position) -> Transition:
    row, frames = buffer._rows.read(at.env, at.slot), buffer._observations.frames
    obs, next_obs = (
        frames.read(at.env, jnp.where(at.live, slot, frames.length))
        for slot in (row.obs_slot, wrap.forward(row.obs_slot, 1, frames.length))
    )
    action, extras = buffer._action.read(at.env, at.slot), buffer._extras.read(at.env, at.slot)
    return Transition(obs, action, row.reward, row.terminated, row.truncated, next_obs, extras)
