"""Drawing every transition held with the same chance."""

import jax
import jax.numpy as jnp

from jaxreplay.compiling import materialize
from jaxreplay.records import Draw
from jaxreplay.storage.streams import Streams

# Up to here, comparing with every environment beats a binary search.
_FEW_ENVS = 32


def draw_uniform(streams: Streams, key: jax.Array, shape: tuple[int, ...]) -> Draw:
    """Numbers all transitions held, environment after environment, and draws among the numbers."""
    ends = jnp.cumsum(streams.size, dtype=jnp.int32)
    total = ends[-1]
    rank = materialize(random_below(key, shape, total))
    method = "compare_all" if streams.num_envs <= _FEW_ENVS else "scan"
    env = jnp.searchsorted(ends[:-1], rank, side="right", method=method).astype(jnp.int32)
    slot = streams.slot_at(env, rank - (ends - streams.size)[env])
    valid = jnp.broadcast_to(total > 0, shape)
    weight = valid.astype(jnp.float32)
    probability = weight / jnp.maximum(total, 1).astype(jnp.float32)
    return Draw(streams.index(env, slot, valid), valid, weight, probability)


def random_below(key: jax.Array, shape: tuple[int, ...], limit: jax.Array) -> jax.Array:
    """Integers in `[0, limit)`, as `floor(limit * u)` for a 64-bit fraction u.

    With 32 bits, some of a billion slots would be a quarter more likely than others.
    """
    high, low = jax.random.bits(key, (2, *shape), jnp.uint32)
    scale = jnp.broadcast_to(limit.astype(jnp.uint32), shape)
    fraction = high * scale
    carry = fraction + _high_word(low, scale) < fraction
    return (_high_word(high, scale) + carry.astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """The top 32 bits of `a * b`. On JAX 0.10, `lax.mulhi` does not compile inside `shard_map`."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)
