"""Drawing every candidate with the same chance."""

import jax
import jax.numpy as jnp

from jaxreplay.records import Draw
from jaxreplay.sampling.bits import random_below
from jaxreplay.sampling.candidates import Candidates, share_rows
from jaxreplay.xla import materialize


def draw_uniform(candidates: Candidates, key: jax.Array, shape: tuple[int, ...]) -> Draw:
    total = candidates.total()
    number = materialize(random_below(key, shape, total))
    return evenly_weighted(candidates, number, jnp.broadcast_to(total > 0, shape))


def evenly_weighted(candidates: Candidates, number: jax.Array, valid: jax.Array) -> Draw:
    """The draw of these candidates, each of which was as likely as any other."""
    weight = valid.astype(jnp.float32)
    probability = weight / jnp.maximum(candidates.total(), 1).astype(jnp.float32)
    return Draw(candidates.index(number, valid), valid, weight, probability)


def draw_uniform_per_env(
    candidates: Candidates, key: jax.Array, shape: tuple[int, ...], normalize: bool
) -> Draw:
    """Draws as many from each environment, with weights that make up for their sizes."""
    sizes = candidates.sizes
    env = share_rows(shape, len(sizes))[0].reshape(shape)
    valid, size = sizes[env] > 0, sizes[env].astype(jnp.float32)
    rank = materialize(random_below(key, shape, sizes[env]))
    reference = size.max() if normalize else sizes.astype(jnp.float32).mean()
    return Draw(
        index=candidates.index_in(env, rank, valid),
        valid=valid,
        weight=jnp.where(valid, size / reference, 0),
        probability=jnp.where(valid, 1 / (size * len(sizes)), 0),
    )
