"""Going through all that is held, once, in a random order."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.records import Draw
from jaxreplay.sampling import shuffle
from jaxreplay.sampling.bits import hashed_below
from jaxreplay.sampling.candidates import Candidates
from jaxreplay.sampling.split import Split, check_split
from jaxreplay.sampling.uniform import evenly_weighted
from jaxreplay.storage.state import Buffer, Ring, Store, check_store
from jaxreplay.xla import materialize


def draw_epoch(
    buffer: Buffer | Ring,
    key: jax.Array,
    i: Any,
    batch_size: options.BatchSize,
    *,
    bootstrap: jax.Array | None = None,
    split: Split | None = None,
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
    return _draw_epoch(buffer, key, options.counter("i", i), bootstrap, check_split(split), shape)


def num_batches(
    buffer: Buffer | Ring, batch_size: options.BatchSize, *, split: Split | None = None
) -> jax.Array:
    """Returns how many batches an epoch has, by `batch_size`'s last axis, as an int32 scalar.

    Under `jax.jit` it is traced: give it to `lax.fori_loop`, and a growing buffer compiles once.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 8), jnp.arange(5))
        >>> int(jrp.num_batches(ring, (7, 2)))
        3
    """
    check_store(buffer)
    return _num_batches(buffer, check_split(split), _last(options.batch_shape(batch_size)))


def _last(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1


@functools.partial(jax.jit, static_argnames="rows")
def _num_batches(store: Store, split: Split | None, rows: int) -> jax.Array:
    return -(-Candidates(store, split).total() // rows)


@functools.partial(jax.jit, static_argnames="shape")
def _draw_epoch(
    store: Store,
    key: jax.Array,
    i: jax.Array,
    bootstrap: jax.Array | None,
    split: Split | None,
    shape: tuple[int, ...],
) -> Draw:
    candidates, members, rows = Candidates(store, split), math.prod(shape[:-1]), _last(shape)
    total, row, i = candidates.total(), jnp.arange(rows, dtype=jnp.int32), i.astype(jnp.int32)
    valid = (i >= 0) & (i <= total // rows) & (row < total - i * rows)
    position = jnp.where(valid, i * rows + row, 0)
    words = jax.random.bits(key, (members, shuffle.words_for(store.capacity)), jnp.uint32)
    number = jax.vmap(lambda each: shuffle.permute(position, jnp.maximum(total, 1), each))(words)
    if bootstrap is not None:
        keys = jax.random.split(bootstrap, members)
        number = materialize(jax.vmap(hashed_below, (0, 0, None))(keys, number, total))
    valid = jnp.broadcast_to(valid, number.shape).reshape(shape)
    return evenly_weighted(candidates, number.reshape(shape), valid)
