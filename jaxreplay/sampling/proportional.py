"""Stratified draws in proportion to mass, and their importance weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.records import Draw
from jaxreplay.sampling import shuffle
from jaxreplay.sampling.bits import expand, open_fraction
from jaxreplay.storage.streams import Streams
from jaxreplay.storage.tree import FAN_OUT, SumTree, running_sums
from jaxreplay.xla import materialize, take


class _Descent(NamedTuple):
    """Each row's draw is uniform between the fractions `low` and `high` of `node`'s mass."""

    node: jax.Array
    mass: jax.Array
    low: jax.Array
    high: jax.Array


def draw_proportional(
    streams: Streams,
    tree: SumTree,
    key: jax.Array,
    shape: tuple[int, ...],
    beta: jax.Array,
    normalize: bool,
) -> Draw:
    """Splits the total mass into one equal stratum for each row, and draws once from each."""
    rows, levels = math.prod(shape), tree.from_the_root()
    seeding = 2 * len(levels)
    words = jax.random.bits(key, (seeding + shuffle.words_for(rows),), jnp.uint32)
    # Unshuffled, each part of the batch would come from one region of the buffer.
    stratum = shuffle.permute(jnp.arange(rows, dtype=jnp.int32), rows, words[seeding:])
    total = running_sums(levels[0])[-1][0]
    at = _Descent(
        node=jnp.zeros(rows, jnp.int32),
        mass=jnp.broadcast_to(total, rows),
        low=stratum.astype(jnp.float32) / rows,
        high=(stratum + 1).astype(jnp.float32) / rows,
    )
    for level, seed in zip(levels, words[:seeding].reshape(-1, 2), strict=True):
        masses = take(level, at.node) if len(level) > 1 else jnp.repeat(level, rows, axis=0)
        at = _descend(at, masses, open_fraction(expand(seed, rows)))

    node, mass = at.node.reshape(shape), at.mass.reshape(shape)
    valid = mass > 0
    index = streams.index(node // tree.leaves_per_env, node % tree.leaves_per_env, valid)
    # (size * probability) ** -beta is (mean mass / mass) ** beta. Normalizing swaps the mean for
    # the batch's least mass, so that nothing overflows on the way.
    if normalize:
        reference = jnp.where(valid, mass, jnp.inf).min()
    else:
        reference = total / streams.total().astype(jnp.float32)
    weight = jnp.minimum(jnp.where(valid, reference / mass, 1) ** beta, jnp.finfo(jnp.float32).max)
    return Draw(index, valid, jnp.where(valid, weight, 0), jnp.where(valid, mass / total, 0))


def _descend(at: _Descent, masses: jax.Array, fraction: jax.Array) -> _Descent:
    """Picks a child, and narrows the stratum to it.

    Given the child, the draw is uniform over the stratum's overlap with it. So every level can use
    fresh random bits, and no float32 has to tell millions of slots apart.
    """
    ends = running_sums(masses)
    starts = [jnp.zeros_like(at.low), *ends[:-1]]
    low, high = at.low * ends[-1], at.high * ends[-1]
    reach = fraction * (high - low)
    # The last child that has mass and starts within reach: rounding cannot pick an empty one.
    child = jnp.zeros_like(at.node)
    for k in range(1, FAN_OUT):
        child = jnp.where((ends[k] > starts[k]) & (starts[k] - low <= reach), k, child)
    # Left to itself, XLA would repeat the search for each use, in every level below.
    node = materialize(at.node * FAN_OUT + child)

    def of_child(values: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.select_n(node & (FAN_OUT - 1), *values)

    start = of_child(starts)
    width = jnp.maximum(of_child(ends) - start, jnp.finfo(jnp.float32).tiny)
    low, high = (materialize(jnp.clip((bound - start) / width, 0, 1)) for bound in (low, high))
    return _Descent(node, of_child(jnp.unstack(masses, axis=1)), low, high)
