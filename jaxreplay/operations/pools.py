"""Writing to a pool and reading its scores: `insert`, `update_scores` and `scores`."""

from __future__ import annotations

from typing import Any

import jax

from jaxreplay import storage
from jaxreplay.aliases import ArrayLike, Key, PyTree, Shape
from jaxreplay.checks import arrays, scalars, trees
from jaxreplay.checks.records import as_draw, check_mask, has_transitions, without_masks
from jaxreplay.operations.gradients import GradientGuard
from jaxreplay.operations.steps import check_float32, check_priorities
from jaxreplay.records import Draw, Index
from jaxreplay.storage import Cursor, Metadata, NewItems, Partition, Pool, check_store, compiled

# A pool is never sharded, so `returns` has no effect on these functions.
_insert = compiled(returns=Partition.ENVS)(storage.insert)
_set_scores = compiled(returns=Partition.ENVS)(storage.set_scores)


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
    metadata = Metadata(pool)
    rule = metadata.rule
    assert rule is not None
    schema = trees.Schema("items", metadata.spec)
    items, own_masks = without_masks(items) if has_transitions(metadata.spec) else (items, [])
    axes = arrays.Axes(("batch",), _batch_shape(schema, items), hints=False)
    mask = check_mask(mask, own_masks, axes)
    leaves = GradientGuard("items", metadata.spec)(schema.leaves(items, axes, mask))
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


def _batch_shape(schema: trees.Schema, items: PyTree) -> Shape:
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
    if not (metadata := Metadata(pool)).scored:
        raise ValueError(
            f"A pool with {metadata.rule} has no scores. To keep the items with the highest "
            f"scores, make the pool with init_pool(..., evict=LowestScore())."
        )
