"""`size`, `can_sample` and `stats`, which say how much a store has.

Their jitted functions take a few small arrays and not the whole store, which makes a call faster.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AxisName, Scalar
from jaxreplay.checks import scalars
from jaxreplay.records import Stats
from jaxreplay.storage.read import Ranked
from jaxreplay.storage.store import Buffer, Pool, Ring, check_store
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.sharding import MappedAxis


def size(buffer: Buffer | Ring | Pool, *, axis_name: AxisName | None = None) -> jax.Array:
    """Returns the total number of transitions or items that a buffer, ring or pool stores.

    Args:
        buffer: A buffer, ring or pool.
        axis_name: Inside `shard_map` or `vmap`, the name of the mapped axis. If you pass it, the
            result is summed over the buffers of all devices or `vmap` entries along that axis.

    Returns:
        An int32 scalar, which is summed over all environments.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> int(jrp.size(jrp.add(jrp.init(step, 8), step)))
        1
    """
    check_store(buffer)
    return _size(buffer._streams.size, buffer._shard_axis(axis_name))


def can_sample(
    buffer: Buffer | Ring | Pool,
    minimum: Scalar = 1,
    *,
    per_env: bool = False,
    axis_name: AxisName | None = None,
) -> jax.Array:
    """Returns whether a buffer, ring or pool stores enough transitions or items to start sampling.

    The result is true if at least `minimum` transitions are stored and at least one of them can be
    sampled. A transition cannot be sampled if the buffer's `starts` option excludes it, or if its
    priority gives it a probability of 0.

    If episodes are shorter than `min_episode_length`, a buffer evicts transitions before it is
    full. Those transitions count towards `minimum` too, so any `minimum` up to the capacity is
    reached.

    Args:
        buffer: A buffer, ring or pool.
        minimum: The number of stored transitions to require. It is a scalar and may be traced.
        per_env: Whether every environment must meet both conditions by itself. If the result is
            then true, sampling with `per_env=True` returns no invalid rows.
        axis_name: Inside `shard_map` or `vmap`, the name of the mapped axis. If you pass it, the
            buffers of all devices or `vmap` entries along that axis count as one buffer.

    Returns:
        A boolean scalar.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> bool(jrp.can_sample(buffer)), bool(jrp.can_sample(buffer, 2))
        (True, False)
    """
    check_store(buffer)
    least = scalars.scalar("minimum", minimum)
    if not scalars.is_traced(least):
        # Convert `minimum` to an integer, so that it is compared exactly with the buffer's size. In
        # float32, sizes above 2**24 would be rounded.
        least = jnp.uint32(min(math.ceil(least), 2**31))
    per_env = scalars.switch("per_env", per_env)
    sizes, shard_axis = (
        (buffer._streams.size, Ranked(buffer, drawable=True).sizes),
        buffer._shard_axis(axis_name),
    )
    counts = buffer._counts if isinstance(buffer, Buffer) and buffer._can_evict else None
    sums = buffer._priorities and buffer._priorities.tree.top
    return _can_sample(*sizes, counts, sums, least, buffer._capacity_per_env, per_env, shard_axis)


def stats(buffer: Buffer | Ring | Pool) -> Stats:
    """Returns each environment's size, and counts of events such as overwrites and rejected input.

    Args:
        buffer: A buffer, ring or pool.

    Returns:
        A `Stats`. Its event counts cover the time since the buffer was created.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)  # obs 0 follows next_obs 1
        >>> int(jrp.stats(buffer).breaks)
        1
    """
    check_store(buffer)
    return _stats(
        buffer._streams.size,
        Ranked(buffer, drawable=True).sizes,
        buffer._counts,
        buffer._shard_axis(),
    )


@jit("shard_axis")
def _size(stored: jax.Array, shard_axis: MappedAxis) -> jax.Array:
    return shard_axis.sum(stored.sum(dtype=jnp.int32))


@jit("capacity_per_env", "per_env", "shard_axis")
def _can_sample(
    stored: jax.Array,
    drawable: jax.Array,
    counts: Any,
    scaled_priorities: jax.Array | None,
    minimum: jax.Array,
    capacity_per_env: int,
    per_env: bool,
    shard_axis: MappedAxis,
) -> jax.Array:
    if counts is not None:
        stored += jnp.minimum(counts.recently_evicted(capacity_per_env), capacity_per_env - stored)
    if scaled_priorities is not None:
        drawable = jnp.where((scaled_priorities.reshape(len(stored), -1) > 0).any(1), drawable, 0)
    both = jnp.stack([stored, drawable])
    stored, drawable = shard_axis.min(both.min(1)) if per_env else shard_axis.sum(both.sum(1))
    common_dtype = jnp.float32 if jnp.issubdtype(minimum.dtype, jnp.floating) else jnp.uint32
    return (drawable > 0) & (
        stored.astype(common_dtype) >= jnp.maximum(minimum, 0).astype(common_dtype)
    )


@jit("shard_axis")
def _stats(stored: jax.Array, drawable: jax.Array, counts: Any, shard_axis: MappedAxis) -> Stats:
    return Stats(sizes=stored, starts=drawable, **jax.tree.map(shard_axis.sum, counts.totals()))
