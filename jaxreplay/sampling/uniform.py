"""Drawing every transition held with the same chance."""

import jax
import jax.numpy as jnp

from jaxreplay.records import Draw
from jaxreplay.sampling.bits import random_below
from jaxreplay.storage.streams import Streams
from jaxreplay.xla import materialize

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
