"""Asking what a buffer or a ring holds."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.records import Stats
from jaxreplay.shards import Across
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.state import Buffer, Ring, across, check_store, drawable


def size(buffer: Buffer | Ring, *, axis_name: Hashable | None = None) -> jax.Array:
    """Returns the number of transitions held, over all environments, as an int32 scalar.

    Inside `shard_map` or `vmap`, `axis_name` names an axis of shards that all count.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> int(jrp.size(jrp.add(jrp.init(step, 8), step)))
        1
    """
    check_store(buffer)
    return _size(buffer._streams.size, across(buffer, axis_name))


def can_sample(
    buffer: Buffer | Ring,
    minimum: Any = 1,
    *,
    per_env: bool = False,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Returns whether the buffer holds at least `minimum` transitions, and one may be drawn.

    `minimum` is a scalar and may be traced. With `per_env`, both must be true of every
    environment, so that a `per_env` draw has no invalid row. The result is a boolean scalar.
    `axis_name` is as in `size`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> bool(jrp.can_sample(buffer)), bool(jrp.can_sample(buffer, 2))
        (True, False)
    """
    check_store(buffer)
    minimum = options.scalar("minimum", minimum)
    if not options.is_traced(minimum):
        minimum = jnp.uint32(min(math.ceil(minimum), 2**31))
    per_env = options.switch("per_env", per_env)
    return _can_sample(
        buffer._streams.size, drawable(buffer).size, minimum, per_env, across(buffer, axis_name)
    )


def stats(buffer: Buffer | Ring) -> Stats:
    """Returns each environment's size, and counts of what has happened since `init`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)  # obs 0 follows next_obs 1
        >>> int(jrp.stats(buffer).breaks)
        1
    """
    check_store(buffer)
    return _stats(buffer._streams.size, drawable(buffer).size, buffer._counts, across(buffer))


@functools.partial(jax.jit, static_argnames="shards")
def _size(held: jax.Array, shards: Across) -> jax.Array:
    return shards.sum(held.sum(dtype=jnp.int32))


@functools.partial(jax.jit, static_argnames=("per_env", "shards"))
def _can_sample(
    held: jax.Array, starts: jax.Array, minimum: jax.Array, per_env: bool, shards: Across
) -> jax.Array:
    both = jnp.stack([held, starts])
    held, starts = shards.min(both.min(1)) if per_env else shards.sum(both.sum(1))
    wide = jnp.float32 if jnp.issubdtype(minimum.dtype, jnp.floating) else jnp.uint32
    return (starts > 0) & (held.astype(wide) >= jnp.maximum(minimum, 0).astype(wide))


@functools.partial(jax.jit, static_argnames="shards")
def _stats(held: jax.Array, starts: jax.Array, counts: Counts, shards: Across) -> Stats:
    return Stats(sizes=held, starts=starts, **jax.tree.map(shards.sum, counts.totals()))
