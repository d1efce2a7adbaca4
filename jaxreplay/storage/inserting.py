"""Inserts a batch of items into a pool, with the same result as inserting them one by one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree
from jaxreplay.checks.casts import cast, rows_that_fit
from jaxreplay.runtime.barriers import materialize, materialize_on_accelerator
from jaxreplay.runtime.indexing import last_of_each
from jaxreplay.runtime.mapped import MappedAxis
from jaxreplay.storage.eviction.rule import Arrivals
from jaxreplay.storage.in_parts import write_in_parts
from jaxreplay.storage.parts import running
from jaxreplay.storage.parts.score_tree import as_stored
from jaxreplay.storage.parts.streams import Slots
from jaxreplay.storage.store import Pool


class NewItems(NamedTuple):
    """The validated arguments of `insert`, with a leading batch axis, or None if not given."""

    items: PyTree
    mask: jax.Array | None
    score: jax.Array | None
    priority: jax.Array | None


def insert(pool: Pool, new: NewItems, key: jax.Array | None) -> Pool:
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
    number = running.count(offered[:, None])[:, 0]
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
