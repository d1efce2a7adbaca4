"""Changes the priorities, extras, rewards or items that a store already has.

Every function skips an index whose transition has since been overwritten or removed.
"""

from __future__ import annotations

from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AnyArray, ArrayLike, PyTree
from jaxreplay.checks import arrays, pytrees
from jaxreplay.checks.overflow import cast, rows_that_fit
from jaxreplay.core.validate import GradientGuard, as_draw, check_priorities
from jaxreplay.records import Draw, Index
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.counters import Counts
from jaxreplay.storage.slots import Slots
from jaxreplay.storage.store import (
    AnyStore,
    Buffer,
    Pool,
    Ring,
    RingOrPool,
    Store,
    check_store,
    compiled,
)
from jaxreplay.xla.indexing import last_of_each
from jaxreplay.xla.sharding import Partition

# A list with a new value for each leaf of a pytree, in `jax.tree.leaves` order. None means that the
# leaf keeps its stored value.
_SomeLeaves: TypeAlias = list[jax.Array | None]


def update_priorities(
    buffer: AnyStore, index: Draw | Index, priority: ArrayLike, *, donate: bool = False
) -> AnyStore:
    """Sets the priorities of stored transitions, typically to their latest TD errors.

    An index whose transition is no longer stored is ignored. If a transition appears more than
    once, it gets the largest of its new priorities. A NaN or infinite priority is ignored, and is
    counted in `stats(buffer).refused`.

    Args:
        buffer: A buffer, ring or pool that was made with `priority=Prioritized(...)`.
        index: The transitions to update, as an `Index` such as `batch.index`, or as a `Draw`.
        priority: The new priorities, with the shape `index.shape`. Their absolute values are used,
            so you can pass signed TD errors.
        donate: Whether to write in place, which makes the `buffer` you passed unusable. See `add`.

    Returns:
        The buffer, ring or pool with the new priorities.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 0.0)
        >>> buffer = jrp.init(step, 8, priority=jrp.Prioritized(alpha=1.0, epsilon=0.0))
        >>> buffer = jrp.add(jrp.add(buffer, step), step)
        >>> one = jrp.draw(buffer, jax.random.key(0), 1)
        >>> buffer = jrp.update_priorities(buffer, one, jnp.array([-3.0]))
        >>> sorted(jrp.draw(buffer, jax.random.key(1), 4).probability.tolist())
        [0.25, 0.75, 0.75, 0.75]
    """
    check_store(buffer)
    index = as_draw(index).index
    priority = check_priorities(buffer, priority, index.shape, "index")
    return _set_priorities(buffer, index, priority, donate=donate)


def update_extras(
    buffer: Buffer, index: Draw | Index, extras: PyTree, *, donate: bool = False
) -> Buffer:
    """Overwrites the `extras` of stored transitions, for example to refresh recurrent states.

    An index whose transition is no longer stored is ignored. If a transition appears more than
    once, its last occurrence in the flattened index wins, for every array and on every backend. For
    example, `sequence.index` has the shape `[time, batch]`. If a step is at time 2 in one sequence
    and at time 7 in another, it gets the value given at time 7.

    Args:
        buffer: A buffer from `init`.
        index: The transitions to update, as a `Draw` or as an `Index` of any shape, such as
            `sequence.index`.
        extras: The new values, with leaves of shape `[*index.shape, ...]`. A leaf that you leave
            out or set to None keeps its stored value.
        donate: Whether to write in place, which makes the `buffer` you passed unusable. See `add`.

    Returns:
        The buffer with the new extras.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0, {"state": 0.0, "logp": -1.0})
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> one = jrp.draw(buffer, jax.random.key(0), 1)
        >>> buffer = jrp.update_extras(buffer, one, {"state": jnp.array([5.0])})
        >>> jax.tree.map(lambda leaf: leaf.item(), jrp.transitions(buffer, one).extras)
        {'logp': -1.0, 'state': 5.0}
    """
    check_store(buffer, Buffer)
    index = as_draw(index).index
    leaves = _check_partial_update("extras", extras, buffer._spec.extras, index)
    return _set_extras(buffer, index, leaves, donate=donate)


def update_rewards(
    buffer: Buffer, index: Draw | Index, reward: ArrayLike, *, donate: bool = False
) -> Buffer:
    """Overwrites the rewards of stored steps, for example with those of a learned reward model.

    Later n-step reads use the new rewards, because they sum the rewards when they read. An index
    whose transition is no longer stored is ignored. If a step appears more than once, its last
    occurrence in the flattened index wins.

    Args:
        buffer: A buffer from `init`.
        index: The steps to update, as a `Draw` or as an `Index` of any shape.
        reward: The new rewards, with the shape `[*index.shape, ...]`. Pass the reward of each
            single step, and not an n-step sum.
        donate: Whether to write in place, which makes the `buffer` you passed unusable. See `add`.

    Returns:
        The buffer with the new rewards.

    Example:
        >>> t, zeros = jnp.arange(3), jnp.zeros(3, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 3)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
        >>> index = jrp.peek(buffer).index
        >>> buffer = jrp.update_rewards(buffer, index[1], 4.0)
        >>> jrp.transitions(buffer, index, n_step=3, gamma=0.5).reward.tolist()
        [2.0, 4.0, 0.0]
    """
    check_store(buffer, Buffer)
    index = as_draw(index).index
    spec = buffer._spec.reward
    reward = pytrees.conform("reward", reward, spec, _axes_of(index))
    if not buffer._differentiable:
        [reward] = GradientGuard("reward", spec, in_header=((),))([reward])
    return _set_rewards(buffer, index, reward, donate=donate)


def update_items(
    ring: RingOrPool, index: Draw | Index, data: PyTree, *, donate: bool = False
) -> RingOrPool:
    """Overwrites the contents of items in a ring or pool, and changes nothing else about them.

    An index whose item is no longer stored is ignored. If an item appears more than once, its last
    occurrence in the flattened index wins, for every leaf.

    Args:
        ring: A ring or pool. For a buffer, use `update_rewards` or `update_extras`.
        index: The items to update, as a `Draw` or as an `Index` of any shape.
        data: The new values, with leaves of shape `[*index.shape, ...]`. A leaf that you leave out
            or set to None keeps its stored value.
        donate: Whether to write in place, which makes the `ring` you passed unusable. See `add`.

    Returns:
        The ring or pool with the new contents.

    Example:
        >>> ring = jrp.add(jrp.init_ring({"board": 0, "value": 0.0}, 8), {"board": 7, "value": 0.0})
        >>> one = jrp.draw(ring, jax.random.key(0), ())
        >>> ring = jrp.update_items(ring, one, {"value": 0.5})
        >>> jax.tree.map(lambda leaf: leaf.item(), jrp.items(ring, one).data)
        {'board': 7, 'value': 0.5}
    """
    check_store(ring, Ring | Pool)
    index = as_draw(index).index
    leaves = _check_partial_update("data", data, ring._spec, index)
    return _set_items(ring, index, leaves, donate=donate)


def _check_partial_update(
    name: str, tree: PyTree, spec: PyTree, index: Index
) -> list[AnyArray | None]:
    """Returns new values for each leaf of `spec`, or None where `tree` omits the leaf."""
    return GradientGuard(name, spec)(pytrees.conform_some(name, tree, spec, _axes_of(index)))


def _axes_of(index: Index) -> arrays.Axes:
    return arrays.Axes(("*index.shape",), index.shape, hints=False)


@compiled(index=Partition.BATCH, priority=Partition.BATCH, returns=Partition.ENVS)
def _set_priorities(store: AnyStore, index: Index, priority: jax.Array) -> AnyStore:
    """Sets the priorities of the transitions at `index`."""
    assert store._priorities is not None
    priority, axis = jax.lax.stop_gradient(priority), store._shard_axis()
    (env, slot, _, valid), finite = store._streams.locate(index), jnp.isfinite(priority)
    return store._after_locating(valid).replace(
        _priorities=store._priorities.update(Slots(slot, valid & finite, env), priority, axis),
        _counts=count_rejected_updates(store, index, valid & ~finite),
    )


@compiled(index=Partition.BATCH, leaves=Partition.BATCH, returns=Partition.ENVS)
def _set_extras(buffer: Buffer, index: Index, leaves: _SomeLeaves) -> Buffer:
    buffer, extras = _set_leaves(buffer, buffer._extras, index, leaves)
    return buffer.replace(_extras=extras)


@compiled(index=Partition.BATCH, leaves=Partition.BATCH, returns=Partition.ENVS)
def _set_items(store: RingOrPool, index: Index, leaves: _SomeLeaves) -> RingOrPool:
    store, items = _set_leaves(store, store._items, index, leaves)
    return store.replace(_items=items)


@compiled(index=Partition.BATCH, reward=Partition.BATCH, returns=Partition.ENVS)
def _set_rewards(buffer: Buffer, index: Index, reward: jax.Array) -> Buffer:
    (env, slot, _, valid), headers = buffer._streams.locate(index), buffer._rows
    address = last_of_each(headers.write_address(Slots(slot, valid, env)))
    return buffer.replace(
        _rows=headers.write_rewards(address, cast(reward, headers.reward_spec)),
        _counts=count_rejected_updates(buffer, index, jnp.zeros_like(valid)),
    )


def _set_leaves(
    store: AnyStore, columns: Columns, index: Index, leaves: _SomeLeaves
) -> tuple[AnyStore, Columns]:
    """Writes the `leaves` that fit their dtypes, and returns the counted `store` and `columns`."""
    env, slot, _, valid = store._streams.locate(index)
    specs, structure = jax.tree.flatten(columns.spec)
    specs = [None if new is None else spec for new, spec in zip(leaves, specs, strict=True)]
    fits = rows_that_fit(leaves, specs, index.shape)
    address = last_of_each(columns.write_address(Slots(slot, valid & fits, env)))
    written = columns.write_at(address, jax.tree.unflatten(structure, cast(leaves, specs)))
    counts = count_rejected_updates(store, index, valid & ~fits)
    return store._after_locating(valid).replace(_counts=counts), written


def count_rejected_updates(store: Store, index: Index, rejected: jax.Array) -> Counts:
    """Counts the `rejected` updates, and those whose transition is on another device."""
    rejected |= store._streams.is_on_another_shard(index)
    # Each environment has its own counter, but users only ever see the sum. So the whole count is
    # added to environment 0, which is cheaper than adding each update to its own environment.
    first = store._streams.envs == 0
    return store._counts.add(refused=jnp.where(first, rejected.sum(dtype=jnp.int32), 0))
