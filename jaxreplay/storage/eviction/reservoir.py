"""Reservoir sampling, which keeps a uniform sample of all the items that a pool has seen."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxreplay.runtime.random_bits import hashed, hashed_below, scramble, set_apart
from jaxreplay.storage.eviction.rule import Arrivals, EvictionRule


class Reservoir(EvictionRule):
    """The rule for a pool that keeps a uniform random sample of all the items ever inserted.

    Pass it to `init_pool` as `evict`, and pass a key to `insert`. Once the pool is full, item
    number `n` replaces a random stored item with probability `capacity / n`. After `n` items, each
    of them is therefore in the pool with that probability, however old it is. This is Algorithm R
    in Vitter, "Random sampling with a reservoir" (1985).

    Example:
        >>> pool = jrp.init_pool(0, capacity=100, evict=jrp.Reservoir())
        >>> pool = jrp.insert(pool, jnp.arange(10_000), jax.random.key(0))
        >>> 30 < int((jrp.peek(pool).data < 5000).sum()) < 70  # about half are from the first half
        True
    """

    needs_key = True

    def choose_slots(self, new: Arrivals) -> jax.Array:
        assert new.key is not None
        # An item's random numbers depend on how many items came before it, and not on its position
        # in the batch. So a user who passes the same key again does not repeat the same choices.
        counter = new.seen_low + scramble(new.seen_high)
        slot = hashed_below(set_apart(new.key, "slot"), counter, jnp.int32(new.capacity))
        # `capacity / n` can be far below 2**-32, so it is compared with 64 random bits.
        seeds = jax.random.bits(set_apart(new.key, "keep"), (2, 2), jnp.uint32)
        fraction = _as_float(hashed(seeds[0], counter), hashed(seeds[1], counter)) * 2.0**-64
        keep = fraction * _as_float(new.seen_high, new.seen_low) < float(new.capacity)
        return jnp.where(keep, slot, -1)


def _as_float(high: jax.Array, low: jax.Array) -> jax.Array:
    """Returns `high * 2**32 + low` as a float32, which has seven correct digits."""
    return high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
