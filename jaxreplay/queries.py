"""Asking what a buffer or a ring holds."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.records import Stats
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.state import Buffer, Ring, check_store, drawable
from jaxreplay.storage.streams import Streams


def size(buffer: Buffer | Ring) -> jax.Array:
    """Returns the number of transitions held, over all environments, as an int32 scalar.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> int(jrp.size(jrp.add(jrp.init(step, 8), step)))
        1
    """
    check_store(buffer)
    return _size(buffer._streams)


def can_sample(buffer: Buffer | Ring, minimum: Any = 1, *, per_env: bool = False) -> jax.Array:
    """Returns whether the buffer holds at least `minimum` transitions, and one may be drawn.

    `minimum` is a scalar and may be traced. With `per_env`, both must be true of every
    environment, so that a `per_env` draw has no invalid row. The result is a boolean scalar.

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
    return _can_sample(buffer._streams.size, drawable(buffer).size, minimum, per_env)


def stats(buffer: Buffer | Ring) -> Stats:
    """Returns each environment's size, and counts of what has happened since `init`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)  # obs 0 follows next_obs 1
        >>> int(jrp.stats(buffer).breaks)
        1
    """
    check_store(buffer)
    return _stats(buffer._streams.size, drawable(buffer).size, buffer._counts)


_size = jax.jit(Streams.total)


@functools.partial(jax.jit, static_argnames="per_env")
def _can_sample(held: jax.Array, starts: jax.Array, minimum: jax.Array, per_env: bool) -> jax.Array:
    held, starts = (held.min(), starts.min()) if per_env else (held.sum(), starts.max())
    wide = jnp.float32 if jnp.issubdtype(minimum.dtype, jnp.floating) else jnp.uint32
    return (starts > 0) & (held.astype(wide) >= jnp.maximum(minimum, 0).astype(wide))


@jax.jit
def _stats(held: jax.Array, starts: jax.Array, counts: Counts) -> Stats:
    return Stats(sizes=held, starts=starts, **counts.totals())
