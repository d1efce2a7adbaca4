"""`draw`, which chooses stored transitions at random, uniformly or by priority."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import AxisName, BatchSize, Integer, Key, Scalar, Shape
from jaxreplay.checks import scalars
from jaxreplay.checks.scalars import last_axis
from jaxreplay.core.split import Split, check_split, count_members, rank_of_member
from jaxreplay.records import Draw, Index
from jaxreplay.storage.priority_tree import PrioritySearch
from jaxreplay.storage.read import Ranked
from jaxreplay.storage.store import Buffer, Pool, Ring, Store, check_store, compiled
from jaxreplay.xla.indexing import count_at_most, wrap_forward
from jaxreplay.xla.random import (
    expand,
    high_word,
    open_fraction,
    permute,
    random_below,
    random_words,
    words_to_permute,
)
from jaxreplay.xla.sharding import MappedAxis, Partition

_FLOAT32 = jnp.finfo(jnp.float32)


def draw(
    buffer: Buffer | Ring | Pool,
    key: Key,
    batch_size: BatchSize,
    *,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    newest: Integer | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Draw:
    """Chooses random transitions, with replacement, and returns their indices and weights.

    `draw` reads no data. Pass its result to a view, such as `transitions` or `sequences`, to read
    the chosen transitions.

    Without priorities, every stored transition is equally likely, including the newest, even if
    some environments store more transitions than others. With priorities, a transition's
    probability is proportional to its scaled priority, `priority**alpha` (see `Prioritized`). A
    prioritized batch is stratified: the sum of all scaled priorities is divided into equal
    intervals, and one row is drawn from each interval.

    If the buffer was made with a `Starts`, only the steps at which a sequence is allowed to start
    are drawn. If there is nothing to draw, every row has `valid=False`.

    Args:
        buffer: A buffer, ring or pool.
        key: One PRNG key, from `jax.random.key` or `jax.random.PRNGKey`.
        batch_size: The number of transitions, or the shape of the batch. For example, `(5, 256)`
            gives each of an ensemble's 5 members its own batch of 256. It is static.
        beta: The exponent of the importance weights, which are `(size * probability) ** -beta`
            before normalization. `size` is the number of stored transitions, or of allowed starts
            if the buffer has a `Starts`. It may be traced.
        uniform: Whether to ignore priorities and draw uniformly.
        normalize: Whether to divide the importance weights by their maximum in the batch.
        per_env: Whether to draw equally many transitions from each environment. The batch's last
            axis is then divided into equal blocks, and block `e` comes from environment `e`. The
            weights correct for environments that store more or fewer transitions. An empty
            environment gives invalid rows.
        newest: If given, only the newest `newest` transitions (or allowed starts) of each
            environment are drawn. It may be traced. A prioritized buffer also needs `uniform=True`.
        split: If given, only transitions on this side of a `validation_split` are drawn. A
            prioritized buffer also needs `uniform=True`.
        axis_name: The name of the `shard_map` or `vmap` axis over which the buffer is sharded, if
            you call `draw` inside that transformation. `batch_size` is then the total for all
            shards, and each shard draws an equal part of the last axis.

    Returns:
        A `Draw` whose fields have the shape `batch_size`. In a uniform draw from an unsharded
        buffer without `per_env`, every valid row has a weight of 1.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)
        >>> jrp.draw(buffer, jax.random.key(0), (2, 3)).probability.tolist()
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    """
    check_store(buffer)
    key, shape = scalars.prng_key(key), scalars.batch_shape(batch_size)
    request = Request(beta, uniform, normalize, per_env, newest, split, axis_name)
    return compiled_draw(buffer, key, shape, request.checked(buffer, shape))


class Request(struct.PyTreeNode):
    """The options of `draw`, as one pytree that can be passed to a jitted call."""

    beta: Any = 1.0
    uniform: bool = struct.field(pytree_node=False, default=False)
    normalize: bool = struct.field(pytree_node=False, default=True)
    per_env: bool = struct.field(pytree_node=False, default=False)
    newest: Any = None
    split: Split | None = None
    axis_name: AxisName | None = struct.field(pytree_node=False, default=None)

    def checked(self, store: Store, shape: Shape) -> Request:
        """Validates the options, separately and in combination."""
        request = Request(
            scalars.scalar("beta", self.beta),
            scalars.switch("uniform", self.uniform),
            scalars.switch("normalize", self.normalize),
            scalars.switch("per_env", self.per_env),
            None if self.newest is None else scalars.counter("newest", self.newest, minimum=1),
            check_split(self.split),
            self.axis_name,
        )
        if self.newest is not None and isinstance(store, Pool):
            raise ValueError("newest= needs an order in time, which a pool's items do not have.")
        if self.per_env:
            envs = (store.num_envs or 1) * store._shard_axis(self.axis_name).size
            if scalars.last_axis(shape) % envs:
                raise ValueError(
                    f"per_env=True draws equally many rows from each of the {envs} environments, "
                    f"so the last axis of batch_size must be a multiple of {envs}, got "
                    f"{shape[0] if len(shape) == 1 else shape}."
                )
        is_restricted = self.split is not None or self.newest is not None
        if is_restricted and store._prioritized and not self.uniform:
            option = "newest" if self.split is None else "split"
            raise ValueError(
                f"{option}= works only with uniform sampling, but this buffer is prioritized. "
                f"Leave out {option}=, or pass uniform=True to ignore the priorities."
            )
        return request


def draw_requested(store: Store, key: Key, shape: Shape, request: Request) -> Draw:
    """This is `draw` without the checks and the jit, for use inside another compiled function."""
    shard_axis = store._shard_axis(request.axis_name)
    draw = _draw_by_priority if store._prioritized and not request.uniform else _draw_uniformly
    return draw(store, shard_axis.own_key(key), shard_axis.own_shape(shape), request, shard_axis)


compiled_draw = compiled(returns=Partition.BATCH, static=("shape",))(draw_requested)


class Candidates:
    """Numbers the transitions that may be sampled, so that a sampler only has to pick integers.

    The numbers run through environment 0, oldest first, then through environment 1, and so on.
    `sizes` counts each environment's candidates, and `total` counts them all.
    """

    def __init__(self, store: Store, split: Split | None, newest: jax.Array | None = None) -> None:
        self._drawable, self._split = Ranked(store, drawable=True, newest=newest), split
        self.sizes = self._drawable.sizes
        if split is not None:
            self.sizes = count_members(split, self._drawable)
        self.total = self.sizes.sum(dtype=jnp.int32)

    def by_number(self, number: jax.Array, valid: jax.Array) -> Index:
        ends = jnp.cumsum(self.sizes, dtype=jnp.int32)
        env = count_at_most(ends[:-1], number)
        return self.by_rank(env, number - (ends - self.sizes)[env], valid)

    def by_rank(self, env: jax.Array, rank: jax.Array, valid: jax.Array) -> Index:
        """Returns the `Index` of the `rank`-th oldest candidate of `env`."""
        if self._split is not None:
            rank = rank_of_member(self._split, self._drawable, env, rank)
        return self._drawable.index(env, rank, valid)


def _draw_uniformly(
    store: Store, key: Key, shape: Shape, request: Request, shard_axis: MappedAxis
) -> Draw:
    candidates = Candidates(store, request.split, request.newest)
    if request.per_env:
        sizes = candidates.sizes
        env = _equal_shares(shape, len(sizes))[0].reshape(shape)
        size = sizes[env]
        index = candidates.by_rank(env, random_below(key, shape, size), size > 0)
    else:
        sizes, size = candidates.total[None], jnp.broadcast_to(candidates.total, shape)
        number = random_below(key, shape, candidates.total)
        index = candidates.by_number(number, size > 0)

    valid, size, groups = size > 0, size.astype(jnp.float32), len(sizes) * shard_axis.size
    weight = valid.astype(jnp.float32)
    if groups > 1:
        # A group is an environment (with `per_env`) or one device's part of the buffer. Every group
        # supplies equally many samples, so the transitions of a small group are drawn too often. To
        # correct for that, a sample's weight is proportional to its group's size.
        sizes = sizes.astype(jnp.float32)
        if request.normalize:
            reference = shard_axis.max(sizes.max())
        else:
            reference = shard_axis.sum(sizes.sum()) / groups
        weight = jnp.where(valid, size / reference, 0)
    return Draw(index, valid, weight, jnp.where(valid, 1 / (size * groups), 0))


def _draw_by_priority(
    store: Store, key: Key, shape: Shape, request: Request, shard_axis: MappedAxis
) -> Draw:
    """Draws a batch in proportion to `priority**alpha`, and computes its importance weights."""
    assert store._priorities is not None
    beta = request.beta.astype(jnp.float32)
    search = PrioritySearch(store._streams, store._priorities.tree, request.per_env)
    index, scaled_priority, group = jax.tree.map(
        lambda x: x.reshape(shape), _draw_rows(search, key, shape)
    )
    valid, total = scaled_priority > 0, shard_axis.sum(search.totals.sum())
    # The importance weight is `(size * probability) ** -beta`. That equals `(reference /
    # scaled_priority) ** beta`, where `reference` is the mean scaled priority. To normalize, use
    # the batch's smallest scaled priority as `reference` instead. The largest weight is then 1, and
    # no large intermediate value can overflow.
    if request.normalize:
        reference = shard_axis.min(jnp.where(valid, scaled_priority, jnp.inf).min())
    else:
        size = shard_axis.sum(Ranked(store, drawable=True).sizes.sum(dtype=jnp.int32))
        reference = total / size.astype(jnp.float32)
    weight, probability = (
        jnp.where(valid, reference / scaled_priority, 1) ** beta,
        scaled_priority / total,
    )
    if (groups := search.groups * shard_axis.size) > 1:
        # A group is an environment (with `per_env`) or one device's part of the buffer. Every group
        # supplies equally many samples, so a group with a low total priority is drawn too often. To
        # correct for that, multiply each weight by its group's total over the average total.
        weight = jnp.where(valid, weight * (search.totals[group] / total * groups), 0)
        probability = scaled_priority / search.totals[group] / groups
        if request.normalize:
            weight /= jnp.maximum(shard_axis.max(weight.max()), _FLOAT32.tiny)
    weight = jnp.minimum(weight, _FLOAT32.max)
    return Draw(index, valid, jnp.where(valid, weight, 0), jnp.where(valid, probability, 0))


def _draw_rows(
    search: PrioritySearch, key: Key, shape: Shape
) -> tuple[Index, jax.Array, jax.Array]:
    """Returns each sample's `Index`, scaled priority and group, as flat arrays.

    Imagine a group's scaled priorities laid end to end on a line. The line is cut into equal
    intervals, called *strata*, and each sample picks a random point in its own stratum.
    """
    rows, groups = math.prod(shape), search.groups
    # The search down the sum tree uses new random numbers at each level, and each level makes them
    # from a seed of two uint32 values. With several groups, `rotation` below needs one more seed.
    strata, seed_words = rows // groups, 2 * (search.depth + (groups > 1))
    # All random bits come from one call, because each call runs the costly Threefry generator.
    words = random_words(key, seed_words + words_to_permute(strata))
    seeds = words[:seed_words].reshape(-1, 2)
    group, position = _equal_shares(shape, groups)
    # Give the priority intervals (strata) to the samples in a random order. Otherwise the batch
    # would be sorted by position in the buffer, and `batch[:32]` would cover only one region.
    stratum = permute(position, strata, words[seed_words:])
    if groups > 1:
        # Every group (environment) got the same shuffle above, so sample j of each group would come
        # from the same interval. To avoid that, each group adds its own random offset to its
        # interval numbers, wrapping around at the end.
        rotation = high_word(expand(seeds[0], groups), jnp.uint32(strata)).astype(jnp.int32)
        stratum = wrap_forward(stratum, rotation[group], strata)
    low, high = stratum.astype(jnp.float32) / strata, (stratum + 1).astype(jnp.float32) / strata
    fractions = open_fraction(jax.vmap(lambda seed: expand(seed, rows))(seeds[-search.depth :]))
    return *search.find(group, low, high, fractions), group


def _equal_shares(shape: Shape, groups: int) -> tuple[jax.Array, jax.Array]:
    """Returns each row's group, and its number within the group, for equal parts of the last axis.

    For `shape=(6,)` and `groups=2`, they are `[0, 0, 0, 1, 1, 1]` and `[0, 1, 2, 0, 1, 2]`.
    """
    row, block_size = jnp.arange(math.prod(shape), dtype=jnp.int32), last_axis(shape) // groups
    if groups == 1:
        return jnp.zeros_like(row), row
    return row // block_size % groups, row // (block_size * groups) * block_size + row % block_size


def deal_rows(key: Key, shape: Shape, shares: jax.Array) -> jax.Array:
    """Assigns each row of a batch to a random source, in proportion to `shares` on the last axis.

    A source's number of rows is rounded up or down at random, so that it is exact on average. A
    share of 0 gets no rows, unless all shares are 0.
    """
    members, rows = math.prod(shape[:-1]), last_axis(shape)
    ends = jnp.cumsum(shares)
    # Rescale `ends`, so that `ends[g]` is the number of samples for sources 0 to g together. For
    # the last source with a nonzero share, set it to exactly `rows`. If the division rounded down,
    # a later source with a share of 0 could get the leftover sample.
    ends = jnp.where(ends < ends[-1], ends * rows / ends[-1], rows)[:-1]
    whole, fraction = jnp.floor(ends).astype(jnp.int32), ends - jnp.floor(ends)

    def assign(words: jax.Array) -> jax.Array:
        ends = whole + (fraction > open_fraction(words[0])).astype(jnp.int32)
        position = permute(jnp.arange(rows, dtype=jnp.int32), rows, words[1:])
        return (position[:, None] >= ends[None]).sum(1, dtype=jnp.int32)

    words = random_words(key, members * (1 + words_to_permute(rows)))
    return jax.vmap(assign)(words.reshape(members, 1 + words_to_permute(rows))).reshape(shape)
