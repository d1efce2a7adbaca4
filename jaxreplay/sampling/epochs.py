"""Going through all that is held, once, in a random order."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.dispatch import compiled
from jaxreplay.records import Draw
from jaxreplay.sampling import shuffle
from jaxreplay.sampling.bits import hashed_below
from jaxreplay.sampling.candidates import Candidates
from jaxreplay.sampling.split import Split, check_split
from jaxreplay.shards import WHOLE
from jaxreplay.storage.state import Buffer, Ring, Store, across, check_store
from jaxreplay.xla import materialize


def draw_epoch(
    buffer: Buffer | Ring,
    key: jax.Array,
    i: Any,
    batch_size: options.BatchSize,
    *,
    bootstrap: jax.Array | None = None,
    split: Split | None = None,
    axis_name: Hashable | None = None,
) -> Draw:
    """Chooses batch `i` of an epoch, in which every transition that may be drawn comes once.

    Priorities play no part. Rows past the epoch's end are invalid. An add during the epoch voids
    the guarantee: some transitions may then come twice, and others not at all.

    Args:
        buffer: From `init` or `init_ring`.
        key: Fixes the order: the same for all batches of an epoch, and a new one for the next.
        i: From 0 to `num_batches - 1`. May be traced.
        batch_size: An int or a shape. With `(members, n)` each member has its own order. Static.
        bootstrap: A key that gives each member a resample with replacement, of the same size, to
            go through instead. It is the same in every epoch while nothing is added.
        split: Go through one side of a `validation_split` only.
        axis_name: As in `draw`. Each shard goes through its own, and pads once it has none left.

    Returns:
        A `Draw` whose fields have the shape `batch_size`.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 8), jnp.arange(1, 6))
        >>> draws = [jrp.draw_epoch(ring, jax.random.key(0), i, 3) for i in range(2)]
        >>> sorted(x for each in draws for x in jrp.items(ring, each).data.tolist())
        [0, 1, 2, 3, 4, 5]
    """
    check_store(buffer)
    key, shape = options.prng_key(key), options.batch_shape(batch_size)
    if bootstrap is not None:
        options.prng_key(bootstrap, "bootstrap")
    return _draw_epoch(
        buffer, key, options.counter("i", i), bootstrap, check_split(split), shape, axis_name
    )


def num_batches(
    buffer: Buffer | Ring,
    batch_size: options.BatchSize,
    *,
    split: Split | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Returns how many batches an epoch has, by `batch_size`'s last axis, as an int32 scalar.

    Under `jax.jit` it is traced: give it to `lax.fori_loop`, and a growing buffer compiles once.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 8), jnp.arange(5))
        >>> int(jrp.num_batches(ring, (7, 2)))
        3
    """
    check_store(buffer)
    return _num_batches(buffer, check_split(split), options.batch_shape(batch_size), axis_name)


@compiled(lambda **_: ({}, WHOLE), static=("shape", "axis_name"))
def _num_batches(
    store: Store, split: Split | None, shape: tuple[int, ...], axis_name: Hashable | None
) -> jax.Array:
    shards = across(store, axis_name)
    return shards.max(
        -(-Candidates(store, split).total() // options.last_axis(shards.own_shape(shape)))
    )


@compiled(lambda shape, **_: ({}, len(shape) - 1), static=("shape", "axis_name"))
def _draw_epoch(
    store: Store,
    key: jax.Array,
    i: jax.Array,
    bootstrap: jax.Array | None,
    split: Split | None,
    shape: tuple[int, ...],
    axis_name: Hashable | None,
) -> Draw:
    shards = across(store, axis_name)
    key, shape = shards.own_key(key), shards.own_shape(shape)
    candidates = Candidates(store, split)
    members, rows = math.prod(shape[:-1]), options.last_axis(shape)
    total, row, i = candidates.total(), jnp.arange(rows, dtype=jnp.int32), i.astype(jnp.int32)
    valid = (i >= 0) & (i <= total // rows) & (row < total - i * rows)
    position = jnp.where(valid, i * rows + row, 0)
    words = jax.random.bits(key, (members, shuffle.words_for(store.capacity)), jnp.uint32)
    number = jax.vmap(lambda each: shuffle.permute(position, jnp.maximum(total, 1), each))(words)
    if bootstrap is not None:
        keys = jax.random.split(shards.own_key(bootstrap), members)
        number = materialize(jax.vmap(hashed_below, (0, 0, None))(keys, number, total))
    valid = jnp.broadcast_to(valid, number.shape).reshape(shape)
    weight = valid.astype(jnp.float32)
    probability = weight / jnp.maximum(shards.sum(total), 1).astype(jnp.float32)
    return Draw(candidates.index(number.reshape(shape), valid), valid, weight, probability)
