"""`draw_weighted`, which samples by any condition or weight that the user computes."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import ArrayLike, BatchSize, Key, Shape
from jaxreplay.checks import arrays, scalars
from jaxreplay.core.validate import check_float32
from jaxreplay.records import Draw
from jaxreplay.storage.read import Ranked
from jaxreplay.storage.store import Buffer, Pool, Ring, Store, check_store, compiled
from jaxreplay.xla.sharding import Partition

_FAN_OUT = 32
_BELOW_ANY_EXPONENT = -2000  # The smallest float64 is 2**-1074.


def draw_weighted(
    buffer: Buffer | Ring | Pool,
    key: Key,
    batch_size: BatchSize,
    weights: ArrayLike,
    *,
    replace: bool = True,
) -> Draw:
    """Chooses transitions in proportion to `weights`, in O(capacity) time and memory.

    Use this function to sample by a condition, such as "the game has finished". Compute the weights
    from `peek(buffer)`, which costs O(capacity) too. For weights that change only a few at a time,
    `Prioritized` is much faster.

    A transition with a weight of 0 is never drawn. Neither is one that the buffer's `Starts` rules
    out. The buffer's priorities are ignored.

    Each shard of a sharded buffer fills an equal part of the batch from its own transitions, which
    `probability` takes into account. With replacement, `weight` then corrects for shards with
    unequal total weights. Without replacement, a shard that has too few positive weights leaves
    the rest of its rows invalid.

    Args:
        buffer: A buffer, ring or pool.
        key: One PRNG key.
        batch_size: The number of transitions, or the shape of the batch. It is static.
        weights: Booleans or numbers of at least 0, with the shape and the order of
            `peek(buffer).valid`. The entries at which nothing is stored are ignored. A negative,
            NaN or infinite weight raises ValueError, or counts as 0 inside `jit`.
        replace: Whether a transition can be drawn more than once. If this is False, each row is
            drawn from the transitions that the rows before it have left. The rows beyond the number
            of positive weights then have `valid=False`.

    Returns:
        A `Draw` whose fields have the shape `batch_size`. Its `probability` is the transition's
        share of all the weights. Its `weight` is 1 in valid rows, so a loss follows the
        distribution that you asked for.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 8), jnp.arange(6))
        >>> is_odd = jrp.peek(ring).data % 2 == 1
        >>> drawn = jrp.draw_weighted(ring, jax.random.key(0), 4, is_odd, replace=False)
        >>> sorted(jrp.items(ring, drawn).data[drawn.valid].tolist()), drawn.valid.tolist()
        ([1, 3, 5], [True, True, True, False])
    """
    check_store(buffer)
    key, shape = scalars.prng_key(key), scalars.batch_shape(batch_size)
    rows = buffer._capacity_per_env, *arrays.Axes.of({"num_envs": buffer.num_envs}).shape
    given, sizes = arrays.real_array("weights", weights), buffer._streams.size
    # Weights such as `exp(returns)` may not fit in float32, so their exponents are kept apart.
    xp: Any = np if isinstance(given, np.ndarray) else jnp
    fraction, exponent = xp.frexp(given if given.dtype == np.float64 else given.astype(np.float32))
    fraction = check_float32("weights", fraction, rows, "entry of peek(buffer).valid")
    if arrays.is_readable(given) and arrays.is_readable(sizes):
        stored = np.asarray(given)[(np.arange(rows[0])[:, None] < np.asarray(sizes)).reshape(rows)]
        if len(wrong := stored[~(np.isfinite(stored) & (stored >= 0))]):
            raise ValueError(f"weights must be finite and at least 0, got {wrong[0]}.")
    parts = fraction.reshape(rows[0], -1), exponent.reshape(rows[0], -1)
    return _draw_weighted(buffer, key, parts, shape, scalars.switch("replace", replace))


@compiled(parts=Partition.ENVS_AFTER_TIME, returns=Partition.BATCH, static=("shape", "replace"))
def _draw_weighted(store: Store, key: Key, parts: Any, shape: Shape, replace: bool) -> Draw:
    shard_axis, drawable = store._shard_axis(), Ranked(store, drawable=True)
    key, shape = shard_axis.own_key(key), shard_axis.own_shape(shape)
    rank, env = jnp.indices(parts[0].shape, jnp.int32)
    allowed = rank < drawable.sizes[None]
    if store._starts is not None:  # From here on, a rank counts only the starts.
        among_all = store._streams.locate(drawable.index(env, rank, allowed))[2]
        parts = [part[among_all, env] for part in parts]
    fraction, exponent = (jax.lax.stop_gradient(part.ravel()) for part in parts)
    allowed = allowed.ravel() & jnp.isfinite(fraction) & (fraction > 0)
    largest = exponent.max(where=allowed, initial=_BELOW_ANY_EXPONENT)
    fraction, exponent = jnp.where(allowed, fraction, 0), jnp.where(allowed, exponent - largest, 0)
    weights, count = jnp.ldexp(fraction, exponent), math.prod(shape)
    total = weights.sum()

    if replace:
        chosen = _with_replacement(key, weights, count).reshape(shape)
        share = jnp.ldexp(total, largest - shard_axis.max(largest))
        weight = share / shard_axis.max(share)
    else:
        logarithms = jnp.log2(fraction) + exponent.astype(jnp.float32)
        chosen, weight = _without_replacement(key, logarithms, count).reshape(shape), jnp.float32(1)
    valid = (chosen >= 0) & allowed[chosen]
    rank, env = jnp.divmod(jnp.maximum(chosen, 0), len(drawable.sizes))
    probability = jnp.where(valid, weights[chosen] / total / shard_axis.size, 0)
    return Draw(drawable.index(env, rank, valid), valid, jnp.where(valid, weight, 0), probability)


def _with_replacement(key: Key, weights: jax.Array, count: int) -> jax.Array:
    """Walks down a sum tree, because one cumulative sum in float32 is too coarse for a million."""
    levels: list[jax.Array] = []
    while not levels or len(weights) > 1:
        levels.append(jnp.pad(weights, (0, -len(weights) % _FAN_OUT)).reshape(-1, _FAN_OUT))
        weights = levels[-1].sum(1)
    node = jnp.zeros(count, jnp.int32)
    times = _waiting_times(key, (len(levels), count, _FAN_OUT))
    for level, time in zip(levels[::-1], times, strict=True):
        node = node * _FAN_OUT + (level[node] / time).argmax(1).astype(jnp.int32)
    return node


def _without_replacement(key: Key, log2_weights: jax.Array, count: int) -> jax.Array:
    """Returns the first `count` winners of the race in `_waiting_times`, padded with -1."""
    speeds = log2_weights - jnp.log2(_waiting_times(key, log2_weights.shape))
    winners = jax.lax.top_k(speeds, min(count, len(speeds)))[1]
    return jnp.pad(winners, (0, count - len(winners)), constant_values=-1)


def _waiting_times(key: Key, shape: Shape) -> jax.Array:
    """Returns exponential random numbers, for a race that the largest `weight / time` wins.

    Each entry wins in proportion to its weight. The shortest times decide the winners, so they get
    all 32 random bits.
    """
    fraction = (jax.random.bits(key, shape, jnp.uint32).astype(jnp.float32) + 0.5) * 2.0**-32
    return -jnp.log1p(-jnp.minimum(fraction, 1 - 2.0**-24))
