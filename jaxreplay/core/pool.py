"""Creates a pool, inserts items into it, and reads and changes their scores."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, Device, Key, PyTree, Shape
from jaxreplay.checks import arrays, pytrees, scalars
from jaxreplay.checks.overflow import cast, rows_that_fit
from jaxreplay.core.create import check_priority_option
from jaxreplay.core.update import count_rejected_updates
from jaxreplay.core.validate import (
    GradientGuard,
    as_draw,
    check_float32,
    check_mask,
    check_priorities,
    describe_item,
    has_transitions,
    without_masks,
)
from jaxreplay.options import Prioritized
from jaxreplay.records import Draw, Index
from jaxreplay.storage.eviction import Arrivals, EvictionRule, as_stored
from jaxreplay.storage.read import Cursor
from jaxreplay.storage.slots import Slots
from jaxreplay.storage.store import Pool, check_store, compiled, empty
from jaxreplay.storage.write import write_in_parts
from jaxreplay.xla import cumulative
from jaxreplay.xla.barriers import materialize, materialize_on_accelerator
from jaxreplay.xla.indexing import last_of_each
from jaxreplay.xla.sharding import MappedAxis, Partition, as_device


def init_pool(
    example: PyTree,
    capacity: int,
    *,
    evict: EvictionRule,
    priority: Prioritized | None = None,
    device: Device | None = None,
) -> Pool:
    """Creates an empty pool, which stores any pytree and keeps items by a rule other than age.

    A buffer or ring always removes its oldest data. Use a pool to keep a uniform sample of all that
    was ever seen, or to keep the best items so far. Write to it with `insert`, and read from it
    with `sample`, or with `draw` and `items`. A pool's items have no order in time, so functions
    such as `add`, `pop` and `sequences` raise `TypeError`.

    Args:
        example: One item without a batch axis, which fixes the shapes and dtypes. It can be any
            pytree of arrays or `jax.ShapeDtypeStruct`s.
        capacity: The maximum number of items.
        evict: The rule that decides which items a full pool keeps. `Reservoir()` keeps a uniform
            sample, and `LowestScore()` keeps the items with the highest scores.
        priority: Pass a `Prioritized` to sample items with higher priorities more often. By
            default, sampling is uniform. Priorities do not affect which items are kept.
        device: The `jax.Device` to put the pool on. A pool cannot be sharded.

    Returns:
        An empty `Pool`.

    Example:
        >>> pool = jrp.init_pool({"action": 0}, capacity=100, evict=jrp.Reservoir())
        >>> pool = jrp.insert(pool, {"action": jnp.arange(1000)}, jax.random.key(0))
        >>> int(jrp.size(pool)), jrp.sample(pool, jax.random.key(1), 32).data["action"].shape
        (100, (32,))
    """
    spec, capacity = describe_item(example), scalars.whole_number("capacity", capacity)
    if not isinstance(evict, EvictionRule):
        raise TypeError(
            f"evict must be Reservoir() or LowestScore(), with the parentheses, got {evict!r}."
        )
    if isinstance(device := as_device(device), jax.sharding.Sharding):
        raise ValueError(
            "A pool cannot be sharded, because its rule compares all of its items. Pass one "
            "jax.Device, or give each device its own pool with jax.vmap or jax.shard_map."
        )
    return empty(Pool, spec, None, capacity, check_priority_option(priority), device, rule=evict)


def insert(
    pool: Pool,
    items: PyTree,
    key: Key | None = None,
    *,
    score: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    donate: bool = False,
) -> Pool:
    """Inserts a batch of items into a pool, whose `evict` rule decides which items to keep.

    Until the pool is full, it keeps every item. After that, each new item either replaces a stored
    item or is dropped. `stats(pool).overwritten` counts the replacements, and `stats(pool).evicted`
    counts the dropped items. An index to an item that was replaced becomes stale, which means that
    reading at it gives `valid=False`, and updates at it are ignored.

    The result is the same as inserting the items one by one, in order. The time grows with the
    batch size, and at most with the logarithm of the capacity.

    Args:
        pool: A pool from `init_pool`.
        items: A pytree with the structure of the pool's example. Each leaf has the shape
            `[batch, ...]`. The batch may be larger than the pool.
        key: One PRNG key, which `Reservoir` needs. `LowestScore` makes no random choices, so you
            can leave the key out.
        score: The items' scores, with the shape `[batch]`. `LowestScore` needs them, and
            `Reservoir` takes none. They are stored as float32, and may be negative or infinite. An
            item with a NaN score is rejected, and is counted in `stats(pool).refused`.
        mask: Booleans of shape `[batch]`. An item whose entry is false is left out, as if it were
            not in the batch.
        priority: The items' priorities in a prioritized pool, with the shape `[batch]`. Priorities
            decide how often an item is sampled, and not whether it is kept. The default is the
            largest priority that the pool has stored so far, which starts at 1. That default
            also replaces a NaN or infinite priority, which is counted in `stats(pool).refused`.
        donate: Whether to write in place, which makes the `pool` you passed unusable. See `add`.

    Returns:
        The pool after the insert.

    Example:
        >>> pool = jrp.init_pool({"seed": 0}, capacity=2, evict=jrp.LowestScore())
        >>> pool = jrp.insert(pool, {"seed": jnp.array([7, 8, 9])}, score=[0.5, 0.1, 0.9])
        >>> jrp.peek(pool).data["seed"].tolist()
        [7, 9]
    """
    check_store(pool, Pool)
    rule = pool._rule
    schema = pytrees.PytreeChecker("items", pool._spec)
    items, own_masks = without_masks(items) if has_transitions(pool._spec) else (items, [])
    axes = arrays.Axes(("batch",), _batch_shape(schema, items), hints=False)
    mask = check_mask(mask, own_masks, axes)
    leaves = GradientGuard("items", pool._spec)(schema.leaves(items, axes, mask))
    if score is not None:
        _check_has_scores(pool)
        score = check_float32("score", score, axes.shape, "item")
    elif rule.needs_scores:
        raise ValueError(f"A pool with {rule} needs a score for each item. Pass score= to insert.")
    if key is not None:
        key = scalars.prng_key(key)
    elif rule.needs_key:
        raise ValueError(
            f"A pool with {rule} makes random choices, so it needs a PRNG key. Call "
            f"insert(pool, items, key)."
        )
    if priority is not None:
        priority = check_priorities(pool, priority, axes.shape, "item")
    checked: Any = schema.unflatten(leaves), mask, score, priority
    return _insert(pool, NewItems(*checked), key, donate=donate)


class NewItems(NamedTuple):
    """The validated arguments of `insert`, with a leading batch axis, or None if not given."""

    items: PyTree
    mask: jax.Array | None
    score: jax.Array | None
    priority: jax.Array | None


# A pool is never sharded, so `returns` has no effect here.
@compiled(returns=Partition.ENVS)
def _insert(pool: Pool, new: NewItems, key: jax.Array | None) -> Pool:
    """Returns `pool` after its rule has been offered the new items, in order."""
    count = len(jax.tree.leaves(new.items)[0])
    mask = jnp.ones(count, bool) if new.mask is None else new.mask
    data = new._replace(mask=None)
    return write_in_parts(_insert_part, pool, data, mask, pool._rule.largest_batch, key)


def _insert_part(pool: Pool, new: NewItems, mask: jax.Array, key: jax.Array | None) -> Pool:
    occupancy, spec, capacity = pool._streams, pool._items.spec, pool.capacity
    score = None if new.score is None else as_stored(new.score)
    usable = rows_that_fit(new.items, spec, mask.shape)
    if score is not None:
        usable &= ~jnp.isnan(score)
    # The mask may be a constant. `materialize` keeps XLA from counting it at compile time, which
    # is very slow for a large batch.
    offered = materialize(mask & usable)
    number = cumulative.count(offered[:, None])[:, 0]
    fills = offered & (number <= capacity - occupancy.size)
    free_slot, competing = jnp.where(fills, occupancy.size + number - 1, -1), offered & ~fills
    seen = occupancy.seen_after(number)
    arrivals = Arrivals(capacity, free_slot, competing, *seen, key, score, pool._scores)
    slot = jnp.where(competing, pool._rule.choose_slots(arrivals), free_slot)
    # `materialize_on_accelerator` finishes the rule's reads before anything is written. Otherwise
    # a GPU may repeat them for each write, and copy the arrays to keep their old values.
    slot = materialize_on_accelerator(slot)
    # If several items take the same slot in turn, only the last of them has to be written.
    final, kept = last_of_each(slot), slot >= 0

    scores, priorities, rejected = pool._scores, pool._priorities, mask & ~usable
    if scores is not None and score is not None:
        scores = scores.set(Slots(final, kept, jnp.zeros_like(final)), score, distinct=True)
    if priorities is not None:
        priority = None if new.priority is None else jax.lax.stop_gradient(new.priority)[:, None]
        priorities = priorities.add(Slots(final[:, None], kept[:, None]), priority, MappedAxis())
    if new.priority is not None:
        rejected |= offered & ~jnp.isfinite(new.priority)
    events = {"overwritten": competing & kept, "evicted": competing & ~kept, "refused": rejected}
    return pool.replace(
        _streams=occupancy.after_insert(slot, number[-1]),
        _items=pool._items.write_at(final, cast(new.items, spec)),
        _scores=scores,
        _priorities=priorities,
        _counts=pool._counts.add(**{name: x.sum(keepdims=True) for name, x in events.items()}),
    )


def update_scores(
    pool: Pool, index: Draw | Index, score: ArrayLike, *, donate: bool = False
) -> Pool:
    """Sets the scores of stored items, which changes the order in which they will be evicted.

    No item leaves the pool until a later `insert` replaces it. An index whose item has been
    replaced is ignored. If `index` names an item more than once, the item gets the last of its
    scores in `score.ravel()`. A NaN score is ignored, and is counted in `stats(pool).refused`.

    Args:
        pool: A pool that was made with `evict=LowestScore()`.
        index: The items to update, as an `Index` of any shape, such as `batch.index`, or a `Draw`.
        score: The new scores, with the shape `index.shape`.
        donate: Whether to write in place, which makes the `pool` you passed unusable. See `add`.

    Returns:
        The pool with the new scores.

    Example:
        >>> pool = jrp.init_pool(0, capacity=2, evict=jrp.LowestScore())
        >>> pool = jrp.insert(pool, jnp.array([7, 8]), score=[1.0, 2.0])
        >>> pool = jrp.update_scores(pool, jrp.peek(pool).index[1], -1.0)
        >>> jrp.peek(jrp.insert(pool, jnp.array([9]), score=[0.0])).data.tolist()
        [7, 9]
    """
    check_store(pool, Pool)
    _check_has_scores(pool)
    index = as_draw(index).index
    return _set_scores(
        pool, index, check_float32("score", score, index.shape, "index"), donate=donate
    )


def scores(pool: Pool, index: Draw | Index) -> jax.Array:
    """Returns the current scores of the items at `index`.

    Args:
        pool: A pool that was made with `evict=LowestScore()`.
        index: The items to read, as an `Index` of any shape, such as `batch.index`, or a `Draw`.

    Returns:
        A float32 array with the shape of `index`. It is 0 where `index` refers to no item, or to an
        item that has been replaced. A real score can be 0 too, so use `items(pool, index).valid`
        to tell the two apart.

    Example:
        >>> pool = jrp.init_pool(0, capacity=3, evict=jrp.LowestScore())
        >>> pool = jrp.insert(pool, jnp.array([7, 8]), score=[-1.5, 2.0])
        >>> jrp.scores(pool, jrp.peek(pool).index).tolist()
        [-1.5, 2.0, 0.0]
    """
    check_store(pool, Pool)
    _check_has_scores(pool)
    return _scores(pool, as_draw(index).index)


@compiled(returns=Partition.BATCH)
def _scores(pool: Pool, index: Index) -> jax.Array:
    return Cursor.at(pool, index).score()


def _batch_shape(schema: pytrees.PytreeChecker, items: PyTree) -> Shape:
    name, expected, leaf = schema.pair(items)[0]
    shape = arrays.as_array(name, leaf).shape
    if len(shape) <= len(expected.shape):
        raise ValueError(
            f"{name} has shape {shape}, but insert needs a leading batch axis and then the "
            f"example's shape {expected.shape}. To insert one item, give every leaf a leading axis "
            f"of length 1."
        )
    return shape[:1]


def _check_has_scores(pool: Pool) -> None:
    if pool._scores is None:
        raise ValueError(
            f"A pool with {pool._rule} has no scores. To keep the items with the highest "
            f"scores, make the pool with init_pool(..., evict=LowestScore())."
        )


@compiled(returns=Partition.ENVS)
def _set_scores(pool: Pool, index: Index, score: jax.Array) -> Pool:
    """Sets the scores at `index`. NaN is rejected. If an index is repeated, its last score wins."""
    assert pool._scores is not None
    (env, slot, _, valid), is_nan = pool._streams.locate(index), jnp.isnan(score)
    slot = last_of_each(jnp.where(valid & ~is_nan, slot, -1))
    return pool._after_locating(valid).replace(
        _scores=pool._scores.set(Slots(slot, slot >= 0, env), as_stored(score), distinct=True),
        _counts=count_rejected_updates(pool, index, valid & is_nan),
    )
