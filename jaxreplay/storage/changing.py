"""Updates or removes data that a buffer or ring already stores.

The `set_` functions skip any index whose transition has since been overwritten or removed.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxreplay.checks.casts import cast, rows_that_fit
from jaxreplay.records import Index, Items
from jaxreplay.runtime.barriers import after, materialize_on_accelerator
from jaxreplay.runtime.indexing import last_of_each
from jaxreplay.storage.block import can_evict
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.counts import Counts
from jaxreplay.storage.parts.score_tree import as_stored
from jaxreplay.storage.parts.streams import Slots
from jaxreplay.storage.store import AnyKind, Buffer, Pool, Ring, RingOrPool, Store

# A list with a new value for each leaf of a pytree, in `jax.tree.leaves` order. None means that the
# leaf keeps its stored value.
_SomeLeaves: TypeAlias = list[jax.Array | None]


def set_priorities(store: AnyKind, index: Index, priority: jax.Array) -> AnyKind:
    """Sets the priorities of the transitions at `index`.

    A NaN or infinite priority is skipped, and is added to the `refused` count in `stats`.
    """
    assert store._priorities is not None
    priority, axis = jax.lax.stop_gradient(priority), Metadata(store).shard_axis()
    (env, slot, _, valid), finite = store._streams.locate(index), jnp.isfinite(priority)
    return _after_locating(store, valid).replace(
        _priorities=store._priorities.update(Slots(slot, valid & finite, env), priority, axis),
        _counts=_count_rejected(store, index, valid & ~finite),
    )


def set_scores(pool: Pool, index: Index, score: jax.Array) -> Pool:
    """Sets the scores at `index`. NaN is rejected. If an index is repeated, its last score wins."""
    assert pool._scores is not None
    (env, slot, _, valid), is_nan = pool._streams.locate(index), jnp.isnan(score)
    slot = last_of_each(jnp.where(valid & ~is_nan, slot, -1))
    return _after_locating(pool, valid).replace(
        _scores=pool._scores.set(Slots(slot, slot >= 0, env), as_stored(score), distinct=True),
        _counts=_count_rejected(pool, index, valid & is_nan),
    )


def set_extras(buffer: Buffer, index: Index, leaves: _SomeLeaves) -> Buffer:
    buffer, extras = _set_leaves(buffer, buffer._extras, index, leaves)
    return buffer.replace(_extras=extras)


def set_items(store: RingOrPool, index: Index, leaves: _SomeLeaves) -> RingOrPool:
    store, items = _set_leaves(store, store._items, index, leaves)
    return store.replace(_items=items)


def set_rewards(buffer: Buffer, index: Index, reward: jax.Array) -> Buffer:
    """Sets the rewards at `index`. If an index is repeated, its last reward is stored."""
    (env, slot, _, valid), headers = buffer._streams.locate(index), buffer._rows
    address = last_of_each(headers.write_address(Slots(slot, valid, env)))
    return buffer.replace(
        _rows=headers.write_rewards(address, cast(reward, headers.reward_spec)),
        _counts=_count_rejected(buffer, index, jnp.zeros_like(valid)),
    )


def remove_after_reading(ring: Ring, oldest: Items, max_count: int) -> tuple[Ring, Items]:
    """Removes up to `max_count` of each environment's oldest items, for `pop`.

    `oldest` holds those items, which the caller has already read. The function returns the new ring
    and `oldest`. Use the returned `oldest`, because XLA is made to finish reading it before any
    later write to the ring.
    """
    streams, starts = ring._streams, ring._starts
    # A later `push` may overwrite the items that were just read. The next two lines make the ring's
    # new size depend on the read, so that the `push` has to wait for it. Otherwise XLA would copy
    # the whole ring to keep the old items.
    oldest = materialize_on_accelerator(oldest)
    count = after(jnp.minimum(streams.size, max_count), oldest.data)
    leaving = streams.oldest(count, max_count)
    if starts is not None:
        starts, leaving = starts.update_after_pop(streams, count, max_count)
    priorities = ring._priorities and ring._priorities.remove(leaving)
    ring = ring.replace(
        _streams=streams.remove_oldest(count), _starts=starts, _priorities=priorities
    )
    return ring, oldest


def clear(store: AnyKind) -> AnyKind:
    """Returns the store marked as empty. The old data is not erased from its arrays."""
    if isinstance(store, Buffer):
        store = store.replace(_episode_steps=jnp.zeros_like(store._episode_steps))
        if can_evict(store):
            store = store.replace(_counts=store._counts.after_clear())
    if isinstance(store, Pool):
        store = store.replace(_scores=store._scores and store._scores.cleared())
    return store.replace(
        _streams=store._streams.cleared(),
        _starts=store._starts and store._starts.cleared(),
        _priorities=store._priorities and store._priorities.cleared(),
    )


def _set_leaves(
    store: AnyKind, columns: Columns, index: Index, leaves: _SomeLeaves
) -> tuple[AnyKind, Columns]:
    """Overwrites stored extras or items at `index` with the new values in `leaves`.

    Returns `store` with new counters for `stats`, and the updated `columns` (the stored arrays). A
    write is rejected if its value does not fit the stored dtype.
    """
    env, slot, _, valid = store._streams.locate(index)
    specs, structure = jax.tree.flatten(columns.spec)
    specs = [None if new is None else spec for new, spec in zip(leaves, specs, strict=True)]
    fits = rows_that_fit(leaves, specs, index.shape)
    address = last_of_each(columns.write_address(Slots(slot, valid & fits, env)))
    written = columns.write_at(address, jax.tree.unflatten(structure, cast(leaves, specs)))
    counts = _count_rejected(store, index, valid & ~fits)
    return _after_locating(store, valid).replace(_counts=counts), written


def _after_locating(store: AnyKind, valid: jax.Array) -> AnyKind:
    """Returns `store` unchanged, but makes a pool's next insert wait until `valid` is computed.

    A pool reads a large array to find out which indices are stale, and `insert` writes to that
    array. Without the wait, XLA would copy the array to keep its old values for the read.
    """
    if not isinstance(store, Pool):
        return store
    return store.replace(_streams=store._streams.replace(size=after(store._streams.size, valid)))


def _count_rejected(store: Store, index: Index, rejected: jax.Array) -> Counts:
    """Returns the counters for `stats`, with the number of rejected updates added to `refused`.

    An update also counts as rejected if its index refers to a transition on another device.
    """
    rejected |= store._streams.is_on_another_shard(index)
    # Each environment has its own counter, but users only ever see the sum. So the whole count is
    # added to environment 0, which is cheaper than adding each update to its own environment.
    first = store._streams.envs == 0
    return store._counts.add(refused=jnp.where(first, rejected.sum(dtype=jnp.int32), 0))
