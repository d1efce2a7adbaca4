"""Stratified draws in proportion to mass, and their importance weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.records import Draw
from jaxreplay.sampling import shuffle
from jaxreplay.sampling.bits import expand, high_word, open_fraction
from jaxreplay.sampling.candidates import share_rows
from jaxreplay.shards import Across
from jaxreplay.storage import wrap
from jaxreplay.storage.state import Store, drawable
from jaxreplay.storage.tree import SumTree, running_sums
from jaxreplay.xla import materialize_on_accelerator, materialize_on_cpu, take

_FLOAT32 = jnp.finfo(jnp.float32)


class _Descent(NamedTuple):
    """Each row's draw is uniform between the fractions `low` and `high` of `node`'s mass."""

    node: jax.Array
    mass: jax.Array
    low: jax.Array
    high: jax.Array


def draw_proportional(
    store: Store,
    key: jax.Array,
    shape: tuple[int, ...],
    beta: jax.Array,
    normalize: bool,
    per_env: bool,
    shards: Across,
) -> Draw:
    """Splits the mass, or each environment's, into one equal stratum for each row."""
    assert store._priorities is not None
    tree, roots = store._priorities.tree, store._streams.num_envs if per_env else 1
    leaf, mass, totals, root = _draw_leaves(tree, key, shape, roots)
    valid, total = mass > 0, shards.sum(totals.sum())
    index = store._streams.index(leaf // tree.leaves_per_env, leaf % tree.leaves_per_env, valid)
    # (size * probability) ** -beta is (mean mass / mass) ** beta. Normalizing swaps the mean for
    # the batch's least mass, so that nothing overflows on the way.
    if normalize:
        reference = shards.min(jnp.where(valid, mass, jnp.inf).min())
    else:
        reference = total / shards.sum(drawable(store).total()).astype(jnp.float32)
    weight, probability = jnp.where(valid, reference / mass, 1) ** beta, mass / total
    if (groups := roots * shards.count) > 1:
        # A heavy environment or shard gets no more rows than a light one, so they count for more.
        weight = jnp.where(valid, weight * (totals[root] / total * groups), 0)
        probability = mass / totals[root] / groups
        if normalize:
            weight /= jnp.maximum(shards.max(weight.max()), _FLOAT32.tiny)
    weight = jnp.minimum(weight, _FLOAT32.max)
    return Draw(index, valid, jnp.where(valid, weight, 0), jnp.where(valid, probability, 0))


def _draw_leaves(
    tree: SumTree, key: jax.Array, shape: tuple[int, ...], roots: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Returns each row's leaf and its mass, the mass under each root, and each row's root."""
    rows, crown = math.prod(shape), tree.crown(roots)
    strata, seeding = rows // roots, 2 * (len(crown) + len(tree.levels) + (roots > 1))
    words = jax.random.bits(key, (seeding + shuffle.words_for(strata),), jnp.uint32)
    seeds = iter(words[:seeding].reshape(-1, 2))
    root, number = share_rows(shape, roots)
    # Unshuffled, each part of the batch would come from one region of the buffer.
    stratum = shuffle.permute(number, strata, words[seeding:])
    if roots > 1:
        turn = high_word(expand(next(seeds), roots), jnp.uint32(strata)).astype(jnp.int32)
        stratum = wrap.forward(stratum, turn[root], strata)
    totals = running_sums(crown[0])[-1]
    at = _Descent(
        node=root,
        mass=totals[root],
        low=stratum.astype(jnp.float32) / strata,
        high=(stratum + 1).astype(jnp.float32) / strata,
    )

    def descend(at: _Descent, masses: jax.Array) -> _Descent:
        return _descend(at, masses, open_fraction(expand(next(seeds), rows)))

    for level in crown:
        at = descend(at, take(level, at.node) if len(level) > 1 else jnp.repeat(level, rows, 0))
    if roots > 1:
        padding = (crown[-1].size - len(tree.top)) // roots
        at = at._replace(node=at.node - root * padding)
    for height in reversed(range(len(tree.levels))):
        at = descend(at, tree.children(height, at.node))
    return at.node.reshape(shape), at.mass.reshape(shape), totals, root.reshape(shape)


def _descend(at: _Descent, masses: jax.Array, fraction: jax.Array) -> _Descent:
    """Picks a child, and narrows the stratum to it.

    Given the child, the draw is uniform over the stratum's overlap with it. So every level can use
    fresh random bits, and no float32 has to tell millions of slots apart.
    """
    ends, fan_out = running_sums(masses), masses.shape[1]
    starts = [jnp.zeros_like(at.low), *ends[:-1]]
    low, high = at.low * ends[-1], at.high * ends[-1]
    reach = fraction * (high - low)
    # The last child that has mass and starts within reach: rounding cannot pick an empty one.
    child = jnp.zeros_like(at.node)
    for k in range(1, fan_out):
        child = jnp.where((ends[k] > starts[k]) & (starts[k] - low <= reach), k, child)
    # Left to itself, XLA would repeat the search for each use, in every level below.
    node = materialize_on_cpu(at.node * fan_out + child)

    def of_child(values: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.select_n(node & (fan_out - 1), *values)

    start = of_child(starts)
    width = jnp.maximum(of_child(ends) - start, _FLOAT32.tiny)
    low, high = (
        materialize_on_cpu(jnp.clip((bound - start) / width, 0, 1)) for bound in (low, high)
    )
    mass = of_child(jnp.unstack(masses, axis=1))
    return materialize_on_accelerator(_Descent(node, mass, low, high))
