"""`draw_weighted`, which samples by any condition or weight that the user computes."""

from __future__ import annotations

import math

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

    Args:
        buffer: A buffer, ring or pool. Each shard of one draws an equal part of the batch.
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
        distribution that you asked for. On a sharded buffer, `weight` corrects for shards with
        unequal total weights.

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
    checked = check_float32("weights", weights, rows, "entry of peek(buffer).valid")
    checked, sizes = checked.reshape(len(checked), -1), buffer._streams.size
    if arrays.is_readable(checked) and arrays.is_readable(sizes):
        stored = np.asarray(checked)[np.arange(len(checked))[:, None] < np.asarray(sizes)[None]]
        if len(wrong := stored[~(np.isfinite(stored) & (stored >= 0))]):
            raise ValueError(f"weights must be finite and at least 0, got {wrong[0]}.")
    return _draw_weighted(buffer, key, checked, shape, scalars.switch("replace", replace))


@compiled(weights=Partition.ENVS_AFTER_TIME, returns=Partition.BATCH, static=("shape", "replace"))
def _draw_weighted(store: Store, key: Key, weights: jax.Array, shape: Shape, replace: bool) -> Draw:
    shard_axis, drawable = store._shard_axis(), Ranked(store, drawable=True)
    key, shape = shard_axis.own_key(key), shard_axis.own_shape(shape)
    rank, env = jnp.indices(weights.shape, jnp.int32)
    allowed = rank < drawable.sizes[None]
    if store._starts is not None:  # From here on, a rank counts only the starts.
        weights = weights[store._streams.locate(drawable.index(env, rank, allowed))[2], env]
    weights = jnp.where(allowed & jnp.isfinite(weights) & (weights > 0), weights, 0)
    # Scaling by a power of two keeps sums and quotients from overflowing or underflowing.
    largest = shard_axis.max(weights.max())
    weights *= jnp.where(largest > 2.0**40, 2.0**-80, jnp.where(largest < 2.0**-40, 2.0**80, 1))
    weights = jax.lax.stop_gradient(weights.ravel())

    choose = _with_replacement if replace else _without_replacement
    chosen = choose(key, weights, math.prod(shape)).reshape(shape)
    weight, total = jnp.where(chosen >= 0, weights[chosen], 0), weights.sum()
    valid, (rank, env) = weight > 0, jnp.divmod(jnp.maximum(chosen, 0), len(drawable.sizes))
    return Draw(
        drawable.index(env, rank, valid),
        valid,
        weight=jnp.where(valid, total / shard_axis.max(total), 0),
        probability=jnp.where(valid, weight / total / shard_axis.size, 0),
    )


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


def _without_replacement(key: Key, weights: jax.Array, count: int) -> jax.Array:
    """Returns the first `count` winners of the race in `_waiting_times`, padded with -1."""
    speeds = weights / _waiting_times(key, weights.shape)
    winners = jax.lax.top_k(speeds, min(count, len(weights)))[1]
    return jnp.pad(winners, (0, count - len(winners)), constant_values=-1)


def _waiting_times(key: Key, shape: Shape) -> jax.Array:
    """Returns exponential random numbers, for a race that the largest `weight / time` wins.

    Each entry wins in proportion to its weight. The shortest times decide the winners, so they get
    all 32 random bits.
    """
    fraction = (jax.random.bits(key, shape, jnp.uint32).astype(jnp.float32) + 0.5) * 2.0**-32
    return -jnp.log1p(-jnp.minimum(fraction, 1 - 2.0**-24))
