"""Epochs in a random order: `draw_epoch` for a store, and `minibatches` for plain arrays."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AxisName, BatchSize, Integer, Key, PyTree, Shape
from jaxreplay.checks import arrays, pytrees, scalars
from jaxreplay.core.samplers import Candidates
from jaxreplay.core.split import Split, check_split
from jaxreplay.records import Draw
from jaxreplay.storage.store import Buffer, Pool, Ring, Store, check_store, compiled
from jaxreplay.xla.indexing import take_alone
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.random import permute, resample, words_to_permute
from jaxreplay.xla.sharding import Partition


def draw_epoch(
    buffer: Buffer | Ring | Pool,
    key: Key,
    i: Integer,
    batch_size: BatchSize,
    *,
    bootstrap: Key | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Draw:
    """Chooses batch `i` of an epoch, which visits every stored transition once in a random order.

    Use this function to train on a buffer as you would on a supervised dataset. Pass the result to
    a view, such as `transitions`, to read the data. Priorities are ignored. If the buffer was made
    with a `Starts`, the epoch visits only the allowed starts.

    The last batch is padded with rows that have `valid=False`. Do not add to the buffer during an
    epoch, or some transitions may be visited twice and others not at all.

    Args:
        buffer: A buffer, ring or pool.
        key: One PRNG key, which determines the order. Use the same key for all batches of an epoch,
            and a new key for the next epoch.
        i: The number of the batch, from 0 to `num_batches(...) - 1`. It may be traced.
        batch_size: The number of transitions, or the shape of the batch. With the shape
            `(members, n)`, each member of an ensemble goes through all transitions in its own
            order, `n` at a time. It is static.
        bootstrap: An optional PRNG key for bootstrapped ensembles. Each member then goes through
            its own resample of the transitions, which is drawn with replacement and is as large as
            the original. The same key gives the same resamples in every epoch, as long as nothing
            is added to the buffer.
        split: If given, the epoch visits only this side of a `validation_split`.
        axis_name: The axis over which the buffer is sharded, inside `shard_map` or `vmap`. See
            `draw`. Each shard goes through its own transitions, and returns invalid rows once it
            has visited them all.

    Returns:
        A `Draw` whose fields have the shape `batch_size`.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 8), jnp.arange(1, 6))
        >>> draws = [jrp.draw_epoch(ring, jax.random.key(0), i, 3) for i in range(2)]
        >>> batches = [jrp.items(ring, drawn) for drawn in draws]
        >>> sorted(x for batch in batches for x in batch.data[batch.valid].tolist())
        [1, 2, 3, 4, 5]
    """
    check_store(buffer)
    key, shape = scalars.prng_key(key), scalars.batch_shape(batch_size)
    if bootstrap is not None:
        scalars.prng_key(bootstrap, "bootstrap")
    i, split = scalars.counter("i", i), check_split(split)
    return _draw_epoch(buffer, key, i, bootstrap, split, shape, axis_name)


def num_batches(
    buffer: Buffer | Ring | Pool,
    batch_size: BatchSize,
    *,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> jax.Array:
    """Returns the number of batches that `draw_epoch` needs to go through the buffer once.

    Under `jax.jit` the result is traced. Use it as the upper bound of a `lax.fori_loop`, and the
    loop compiles only once, even as the buffer fills.

    Args:
        buffer: A buffer, ring or pool.
        batch_size: The `batch_size` that you pass to `draw_epoch`. If it is a shape, only the last
            axis matters, because each member of an ensemble goes through the whole buffer.
        split: If given, only this side of a `validation_split` is counted.
        axis_name: The axis over which the buffer is sharded, inside `shard_map` or `vmap`. Every
            shard then gets the count of the shard that needs the most batches.

    Returns:
        An int32 scalar. A last batch that is only partly full is included.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 8), jnp.arange(5))
        >>> int(jrp.num_batches(ring, (7, 2)))
        3
    """
    check_store(buffer)
    return _num_batches(buffer, check_split(split), scalars.batch_shape(batch_size), axis_name)


@compiled(returns=Partition.REPLICATED, static=("shape", "axis_name"))
def _num_batches(
    store: Store, split: Split | None, shape: Shape, axis_name: AxisName | None
) -> jax.Array:
    shard_axis = store._shard_axis(axis_name)
    rows = scalars.last_axis(shard_axis.own_shape(shape))
    return shard_axis.max(-(-Candidates(store, split).total // rows))


@compiled(returns=Partition.BATCH, static=("shape", "axis_name"))
def _draw_epoch(
    store: Store,
    key: Key,
    i: jax.Array,
    bootstrap: Key | None,
    split: Split | None,
    shape: Shape,
    axis_name: AxisName | None,
) -> Draw:
    shard_axis, candidates = store._shard_axis(axis_name), Candidates(store, split)
    key, shape = shard_axis.own_key(key), shard_axis.own_shape(shape)
    members, rows = math.prod(shape[:-1]), scalars.last_axis(shape)
    total, row, i = candidates.total, jnp.arange(rows, dtype=jnp.int32), i.astype(jnp.int32)
    # Sample `row` of batch `i` is sample `i * rows + row` of the epoch. It is valid if that number
    # is from 0 to `total - 1`. The test is rearranged so that int32 overflow cannot give a wrong
    # answer.
    valid = (i >= 0) & (i <= total // rows) & (row < total - i * rows)
    position = jnp.where(valid, i * rows + row, 0)
    random_words = jax.random.bits(key, (members, words_to_permute(store.capacity)), jnp.uint32)
    number = jax.vmap(lambda member_words: permute(position, jnp.maximum(total, 1), member_words))(
        random_words
    )
    if bootstrap is not None:
        # Each ensemble member goes through its own list of `total` transitions, drawn with
        # replacement. That list is never stored. `resample` computes element `number` of the list
        # when it is needed, by hashing `number` with the member's key.
        keys = jax.random.split(shard_axis.own_key(bootstrap), members)
        number = resample(keys, number, total)
    valid = jnp.broadcast_to(valid, number.shape).reshape(shape)
    weight = valid.astype(jnp.float32)
    probability = weight / jnp.maximum(shard_axis.sum(total), 1).astype(jnp.float32)
    return Draw(candidates.by_number(number.reshape(shape), valid), valid, weight, probability)


def minibatches(
    data: PyTree,
    key: Key,
    batch_size: int,
    *,
    batch_dims: int = 2,
    drop_remainder: bool = False,
    keep_time: bool = False,
) -> PyTree:
    """Shuffles a rollout into minibatches, stacked on a new first axis for `lax.scan`.

    The first `batch_dims` axes of `data` are flattened into rows, and each row appears in one
    minibatch. The order depends only on the key and the number of rows, so two calls with the same
    key shuffle two pytrees with equally many rows in the same way.

    Args:
        data: Any pytree whose leaves share their first `batch_dims` axes, such as a rollout with
            leaves `[time, num_envs, ...]`.
        key: One PRNG key. Use a new key for each epoch.
        batch_size: The number of rows in a minibatch. It is static.
        batch_dims: The number of leading axes that are flattened into rows.
        drop_remainder: What to do if `batch_size` does not divide the number of rows. If true, the
            leftover rows, which are chosen at random, are left out. If false, the call raises
            `ValueError`.
        keep_time: Whether to keep the first (time) axis in order, as a recurrent policy needs. A
            row is then one environment's whole rollout, so `batch_size` counts environments.

    Returns:
        A pytree with the structure of `data`. Its leaves have the shape
        `[num_minibatches, batch_size, ...]`, or `[num_minibatches, time, batch_size, ...]` with
        `keep_time`.

    Example:
        >>> rollout = {"obs": jnp.zeros((16, 8, 3)), "advantage": jnp.zeros((16, 8))}
        >>> jrp.minibatches(rollout, jax.random.key(0), 32)["obs"].shape
        (4, 32, 3)
        >>> jrp.minibatches(rollout, jax.random.key(0), 4, keep_time=True)["obs"].shape
        (2, 16, 4, 3)
    """
    key, batch_size = scalars.prng_key(key), scalars.whole_number("batch_size", batch_size)
    keep_time = scalars.switch("keep_time", keep_time)
    batch_dims = scalars.whole_number("batch_dims", batch_dims, minimum=1 + keep_time)
    data, shape = _check_data(data, batch_dims)
    rows, kind = math.prod(shape[keep_time:]), "environments" if keep_time else "rows"
    if math.prod(shape) > scalars.INT32_MAX:
        raise ValueError(
            f"data has {math.prod(shape):,} rows, which is past the limit of 2**31 - 1. "
            "Shuffle it in smaller parts."
        )
    if rows % batch_size and not scalars.switch("drop_remainder", drop_remainder):
        raise ValueError(
            f"batch_size {batch_size} does not divide the {rows} {kind} in data. Choose a "
            f"batch_size that does, or pass drop_remainder=True to leave {rows % batch_size} of "
            f"the {kind} out of each epoch."
        )
    if rows < batch_size:
        raise ValueError(
            f"batch_size {batch_size} is more than the {rows} {kind} in data. "
            "Choose a smaller batch_size."
        )
    return _minibatches(data, key, shape, batch_size, keep_time)


def _check_data(data: PyTree, batch_dims: int) -> tuple[PyTree, Shape]:
    """Returns `data` with arrays as leaves, and the first `batch_dims` axes, which all share."""
    spec = arrays.describe("data", data)
    leaves = jax.tree_util.tree_leaves_with_path(spec)
    if not leaves:
        raise ValueError(f"data must hold at least one array, got {data!r}.")
    shape = leaves[0][1].shape[:batch_dims]
    for path, leaf in leaves:
        if leaf.ndim < batch_dims or leaf.shape[:batch_dims] != shape:
            expected = (
                f"{batch_dims} axes" if leaf.ndim < batch_dims else f"{shape}, like the first leaf"
            )
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} has shape {leaf.shape}, expected it to start "
                f"with {expected}. Set batch_dims to the number of leading axes that all leaves "
                "share."
            )
    return pytrees.conform("data", data, spec, arrays.Axes()), shape


@jit("shape", "batch_size", "keep_time")
def _minibatches(data: PyTree, key: Key, shape: Shape, batch_size: int, keep_time: bool) -> PyTree:
    rows = math.prod(shape[keep_time:])
    random_words = jax.random.bits(key, (words_to_permute(rows),), jnp.uint32)
    positions = jnp.arange(rows - rows % batch_size, dtype=jnp.int32)
    order = permute(positions, rows, random_words).reshape(-1, batch_size)
    if keep_time:
        # Turn the shuffled environment numbers into the positions of their steps. `rows` is the
        # number of environments. Once `[time, num_envs]` is flattened, step t of environment e is
        # at `e + t * rows`.
        order = order[:, None] + rows * jnp.arange(shape[0], dtype=jnp.int32)[None, :, None]
    return jax.tree.map(lambda leaf: take_alone(jax.lax.collapse(leaf, 0, len(shape)), order), data)
