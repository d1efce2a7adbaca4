"""Reading the priorities of stored transitions."""

from __future__ import annotations

import jax

from jaxreplay.checks.records import as_draw
from jaxreplay.records import Draw, Index
from jaxreplay.storage import (
    Buffer,
    Cursor,
    Partition,
    Pool,
    Ring,
    Store,
    check_prioritized,
    check_store,
    compiled,
)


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
