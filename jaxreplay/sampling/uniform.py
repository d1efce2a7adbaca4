"""Drawing every candidate with the same chance."""

import jax
import jax.numpy as jnp

from jaxreplay.records import Draw, Index
from jaxreplay.sampling.bits import random_below
from jaxreplay.sampling.candidates import Candidates, share_rows
from jaxreplay.shards import Across
from jaxreplay.xla import materialize_on_cpu


def draw_uniform(
    candidates: Candidates, key: jax.Array, shape: tuple[int, ...], normalize: bool, shards: Across
) -> Draw:
    total = candidates.total()
    number = materialize_on_cpu(random_below(key, shape, total))
    size = jnp.broadcast_to(total, shape)
    return _weighted(candidates.index(number, size > 0), size, total[None], normalize, shards)


def draw_uniform_per_env(
    candidates: Candidates, key: jax.Array, shape: tuple[int, ...], normalize: bool, shards: Across
) -> Draw:
    sizes = candidates.sizes
    env = share_rows(shape, len(sizes))[0].reshape(shape)
    size = sizes[env]
    rank = materialize_on_cpu(random_below(key, shape, size))
    return _weighted(candidates.index_in(env, rank, size > 0), size, sizes, normalize, shards)


def _weighted(
    index: Index, size: jax.Array, sizes: jax.Array, normalize: bool, shards: Across
) -> Draw:
    """Groups of these `sizes` gave as many rows each, so a row counts by its own group's `size`."""
    valid, size, groups = size > 0, size.astype(jnp.float32), len(sizes) * shards.count
    weight = valid.astype(jnp.float32)
    if groups > 1:
        sizes = sizes.astype(jnp.float32)
        reference = shards.max(sizes.max()) if normalize else shards.sum(sizes.sum()) / groups
        weight = jnp.where(valid, size / reference, 0)
    return Draw(index, valid, weight, jnp.where(valid, 1 / (size * groups), 0))
