"""Finding a transition's environment, its position in its episode, and its age."""

from __future__ import annotations

import jax.numpy as jnp

from jaxreplay.checks.records import as_draw
from jaxreplay.records import Draw, Index, Location
from jaxreplay.storage import Buffer, Cursor, Partition, Ring, Store, check_store, compiled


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
    if isinstance(store, Ring):
        finished = jnp.zeros_like(at.valid)
        return Location(at.env(), at.preceding(), remaining, at.age(), finished, at.valid)
    finished = at.moved(remaining).ends_episode()
    return Location(at.env(), at.step(), remaining, at.age(), finished, at.valid)
