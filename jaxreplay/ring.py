"""Making a ring of any pytrees, and using it as a queue."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import arrays, options
from jaxreplay.checks.capacity import check_capacity, check_prioritized
from jaxreplay.checks.steps import check_step
from jaxreplay.dispatch import compiled
from jaxreplay.placement import check_device, place, platform_of
from jaxreplay.prioritized import Prioritized
from jaxreplay.records import Items, PyTree
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.layout import Layout, name_contents
from jaxreplay.storage.state import Ring, check_store, shared_parts
from jaxreplay.views.items import check_count, read_oldest
from jaxreplay.writes import add_step
from jaxreplay.xla import after, materialize_on_accelerator


def init_ring(
    example: PyTree,
    capacity: int,
    *,
    num_envs: int | None = None,
    priority: Prioritized | None = None,
    device: Any = None,
) -> Ring:
    """Allocates an empty ring: a buffer of any pytrees, with no episode logic.

    `add`, `extend`, `clear`, the queries, the samplers and `update_priorities` work as on a
    buffer. `peek` reads it in order, and `push` and `pop` make it a queue.

    Args:
        example: One unbatched item: any pytree of arrays or `jax.ShapeDtypeStruct`s.
        capacity: Items over all environments, rounded up to a multiple of `num_envs`.
        num_envs: The length of the leading axis in `add`. None means there is no such axis.
        priority: Makes draws proportional to priorities.
        device: As in `init`.

    Example:
        >>> ring = jrp.init_ring({"value": 0.0}, capacity=128 * 2, num_envs=2)
        >>> ring = jrp.add(ring, {"value": jnp.array([1.0, 2.0])})
        >>> jrp.peek(ring).data["value"].shape
        (128, 2)
    """
    spec = arrays.describe("example", example)
    if not jax.tree.leaves(spec):
        raise ValueError(f"example must hold at least one array, got {example!r}.")
    envs, length = check_capacity(capacity, num_envs)
    shards = check_device(device, num_envs, length * envs)
    own_envs = envs // (shards.count if shards else 1)
    if (slots := (length + 1) * own_envs) > options.INT32_MAX:
        raise ValueError(
            f"capacity {length * envs:,} needs {slots:,} slots, and an int32 index can address "
            f"2**31 - 1. Lower capacity."
        )
    layout = Layout.for_platform(platform_of(device), length)
    if priority is not None:
        priority = check_prioritized(priority, own_envs, length, layout.fan_out)
    mark = layout.mark(name_contents(spec, envs, length), spec, priority is not None)

    def allocate(priority: Prioritized | None) -> Ring:
        return Ring(
            **shared_parts(own_envs, length, layout, mark, priority),
            _items=Columns.allocate(spec, own_envs, length, layout),
            _has_env_axis=num_envs is not None,
        )

    return place(allocate, priority, device, shards)


def push(
    ring: Ring, item: PyTree, *, mask: Any = None, priority: Any = None, donate: bool = False
) -> tuple[Ring, jax.Array]:
    """Like `add`, but a full environment refuses the item instead of overwriting its oldest.

    Returns:
        The ring, and whether each item went in: `[num_envs]`, or a scalar without `num_envs`.

    Example:
        >>> queue, first = jrp.push(jrp.init_ring(0, capacity=1), 5)
        >>> queue, second = jrp.push(queue, 6)
        >>> bool(first), bool(second), jrp.peek(queue).data.tolist()
        (True, False, [5])
    """
    check_store(ring, Ring)
    return _push(ring, *check_step(ring, item, mask, priority), donate=donate)


def pop(ring: Ring, count: int = 1, *, donate: bool = False) -> tuple[Ring, Items]:
    """Takes out each environment's oldest `count` items, or as many as it holds.

    Returns:
        The ring, and what `peek(ring, count)` gave before, in which missing rows are invalid.

    Example:
        >>> queue, taken = jrp.pop(jrp.add(jrp.init_ring(0, capacity=4), 5), 2)
        >>> taken.data.tolist(), taken.valid.tolist(), int(jrp.size(queue))
        ([5, 0], [True, False], 0)
    """
    check_store(ring, Ring)
    return _pop(ring, check_count(ring, count), donate=donate)


@compiled(lambda **_: ({"item": 0, "mask": 0, "priority": 0}, 0))
def _push(
    ring: Ring, item: PyTree, mask: jax.Array | None, priority: jax.Array | None
) -> tuple[Ring, jax.Array]:
    before = ring._streams
    ring = add_step(ring, item, mask, priority, room=before.size < before.length)
    accepted = ring._streams.size > before.size
    return ring, accepted[0] if ring.num_envs is None else accepted


@compiled(lambda **_: ({}, (0, 1)), static=("count",))
def _pop(ring: Ring, count: int) -> tuple[Ring, Items]:
    streams, oldest = ring._streams, materialize_on_accelerator(read_oldest(ring, count, 0))
    # A push may reuse these slots, so it has to wait for the read.
    taken = after(jnp.minimum(streams.size, count), oldest.data)
    priorities = ring._priorities and ring._priorities.remove(streams.oldest(taken, count))
    return ring.replace(_streams=streams.retire(taken), _priorities=priorities), oldest
