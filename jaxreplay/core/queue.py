"""`push` and `pop`, which use a ring as a queue."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, PyTree
from jaxreplay.core.validate import CheckedSteps, check_steps
from jaxreplay.core.views import check_count, read_oldest
from jaxreplay.records import Items
from jaxreplay.storage.store import Ring, check_store, compiled
from jaxreplay.storage.write import enqueue
from jaxreplay.xla.barriers import after, materialize_on_accelerator
from jaxreplay.xla.sharding import Partition


def push(
    ring: Ring,
    item: PyTree,
    *,
    count: int | None = None,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    donate: bool = False,
) -> tuple[Ring, jax.Array]:
    """Appends items to a ring that is used as a queue, without overwriting anything.

    If an environment already stores as many items as it can, `push` rejects the new item, whereas
    `add` would overwrite the oldest item. `stats(ring).refused` counts the rejected items.

    Args:
        ring: A ring from `init_ring`.
        item: A pytree with the structure of the ring's example. Each leaf has the shape
            `[num_envs, ...]`, or `[count, num_envs, ...]` if you pass `count`. Leave out the
            `num_envs` axis if the ring was made without `num_envs`.
        count: The number of items for each environment, if you push several at once. The result is
            the same as pushing them one by one. `count` is static, and cannot exceed the capacity
            per environment.
        mask: One boolean for each item. Items whose entry is false are not pushed.
        priority: One priority for each item, if the ring is prioritized. See `add`.
        donate: Whether to write in place, which makes the `ring` you passed unusable. See `add`.

    Returns:
        The new ring, and booleans that say which items were accepted. The booleans have the shape
        `[num_envs]` or `[count, num_envs]`, again without the `num_envs` axis if the ring has none.

    Example:
        >>> queue, first = jrp.push(jrp.init_ring(0, capacity=1), 5)
        >>> queue, second = jrp.push(queue, 6)
        >>> bool(first), bool(second), jrp.peek(queue).data.tolist()
        (True, False, [5])
        >>> queue = jrp.add(jrp.init_ring(0, capacity=3), 5)
        >>> jrp.push(queue, [6, 7, 8], count=3)[1].tolist()
        [True, True, False]
    """
    check_store(ring, Ring)
    if count is None:
        return _push(
            ring, check_steps(ring, item, mask, priority, has_time_axis=False), donate=donate
        )
    count, steps = (
        check_count(ring, count),
        check_steps(ring, item, mask, priority, has_time_axis=True),
    )
    if (given := len(jax.tree.leaves(steps)[0])) != count:
        raise ValueError(
            f"count is {count}, but the items' leading axis has {given} steps. Pass count={given}."
        )
    return _push_several(ring, steps, donate=donate)


def pop(ring: Ring, count: int = 1, *, donate: bool = False) -> tuple[Ring, Items]:
    """Removes and returns the oldest items of each environment in a ring.

    Args:
        ring: A ring from `init_ring`.
        count: The number of items to remove from each environment. It is static, and cannot exceed
            the capacity per environment.
        donate: Whether to write in place, which makes the `ring` you passed unusable. See `add`.

    Returns:
        The new ring, and the removed `Items`, oldest first, as `peek(ring, count)` would return
        them. The leaves have the shape `[count, num_envs, ...]`. If an environment had fewer than
        `count` items, its remaining rows are zeros with `valid=False`.

    Example:
        >>> queue, taken = jrp.pop(jrp.add(jrp.init_ring(0, capacity=4), 5), 2)
        >>> taken.data.tolist(), taken.valid.tolist(), int(jrp.size(queue))
        ([5, 0], [True, False], 0)
    """
    check_store(ring, Ring)
    return _pop(ring, check_count(ring, count), donate=donate)


@compiled(step=Partition.ENVS, returns=Partition.ENVS)
def _push(ring: Ring, step: CheckedSteps) -> tuple[Ring, jax.Array]:
    pushed, accepted = enqueue(ring, *jax.tree.map(lambda leaf: leaf[None], step))
    return pushed, accepted[0]


@compiled(steps=Partition.ENVS_AFTER_TIME, returns=(Partition.ENVS, Partition.ENVS_AFTER_TIME))
def _push_several(ring: Ring, steps: CheckedSteps) -> tuple[Ring, jax.Array]:
    return enqueue(ring, *steps)


@compiled(returns=(Partition.ENVS, Partition.ENVS_AFTER_TIME), static=("count",))
def _pop(ring: Ring, count: int) -> tuple[Ring, Items]:
    streams, starts = ring._streams, ring._starts
    # A later `push` may overwrite the items that are read here. The next two lines make the ring's
    # new size depend on the read, so that the `push` has to wait for it. Otherwise XLA would copy
    # the whole ring to keep the old items.
    oldest = materialize_on_accelerator(read_oldest(ring, count, 0))
    removed = after(jnp.minimum(streams.size, count), oldest.data)
    leaving = streams.oldest(removed, count)
    if starts is not None:
        starts, leaving = starts.update_after_pop(streams, removed, count)
    priorities = ring._priorities and ring._priorities.remove(leaving)
    streams = streams.remove_oldest(removed)
    return ring.replace(_streams=streams, _starts=starts, _priorities=priorities), oldest
