"""Changing transitions that are held."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import arrays
from jaxreplay.checks.index import as_index, priorities
from jaxreplay.dispatch import batch_axis, compiled
from jaxreplay.records import Draw, Index, PyTree
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.state import AnyStore, Buffer, Store, check_store


def update_priorities(
    buffer: AnyStore, index: Draw | Index, priority: Any, *, donate: bool = False
) -> AnyStore:
    """Returns the buffer with new priorities for the transitions in `index`.

    Dead indices are dropped, and of duplicates the largest wins. A NaN or infinite priority
    changes nothing and is counted in `stats(buffer).refused`.

    Args:
        buffer: From `init` or `init_ring`, with `priority`.
        index: An `Index`, such as `batch.index`, or a `Draw`.
        priority: In the index's shape. The sign is ignored, so a TD error can go in as it is.
        donate: As in `add`.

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
    index = as_index(index)
    priority = priorities(buffer, priority, index.shape, "index")
    return _update_priorities(buffer, index, priority, donate=donate)


def update_extras(
    buffer: Buffer, index: Draw | Index, extras: PyTree, *, donate: bool = False
) -> Buffer:
    """Returns the buffer with new `extras`, such as recurrent states, for these transitions.

    Dead indices are dropped. Of duplicates the last wins, in every leaf and on every backend;
    among overlapping sequences that is the one that has come furthest when it gets there.

    Args:
        buffer: From `init`.
        index: Of any shape, such as `sequence.index`; or a `Draw`.
        extras: Leaves `[*index.shape, ...]`. Those that are left out or None stay as they are.
        donate: As in `add`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0, {"state": 0.0, "logp": -1.0})
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> one = jrp.draw(buffer, jax.random.key(0), 1)
        >>> buffer = jrp.update_extras(buffer, one, {"state": jnp.array([5.0])})
        >>> jax.tree.map(lambda leaf: leaf.item(), jrp.transitions(buffer, one).extras)
        {'logp': -1.0, 'state': 5.0}
    """
    check_store(buffer, Buffer)
    index = as_index(index)
    axes = arrays.Axes(("*index.shape",), index.shape, hints=False)
    extras = arrays.conform_some("extras", extras, buffer._extras.spec, axes)
    return _update_extras(buffer, index, extras, donate=donate)


def _layout(index: Index, **values: Any) -> tuple[dict[str, int], int]:
    return dict.fromkeys(["index", *values], batch_axis(index)), 0


@compiled(_layout)
def _update_priorities(store: Store, index: Index, priority: jax.Array) -> Store:
    assert store._priorities is not None
    priority = jax.lax.stop_gradient(priority)
    at, finite = store._streams.locate(index), jnp.isfinite(priority)
    return store.replace(
        _priorities=store._priorities.update(at.env, at.slot, priority, at.live & finite),
        _counts=_refuse(store, index, at.live & ~finite),
    )


@compiled(_layout)
def _update_extras(buffer: Buffer, index: Index, extras: list[jax.Array | None]) -> Buffer:
    at, columns = buffer._streams.locate(index), buffer._extras
    specs, structure = jax.tree.flatten(columns.spec)
    specs = [None if new is None else spec for new, spec in zip(extras, specs, strict=True)]
    fits = arrays.rows_that_fit(extras, specs, index.shape)
    address = _last_of_each(jnp.where(at.live & fits, columns.address(at.env, at.slot), -1))
    extras = jax.tree.unflatten(structure, arrays.cast(extras, specs))
    return buffer.replace(
        _extras=columns.write_at(address, extras),
        _counts=_refuse(buffer, index, at.live & ~fits),
    )


def _last_of_each(address: jax.Array) -> jax.Array:
    """Drops all but the last of equal addresses, since a scatter leaves the winner open."""
    rows = jnp.arange(address.size, dtype=jnp.int32)
    ordered, rows = jax.lax.sort((address.ravel(), rows), num_keys=2, is_stable=False)
    last = (ordered != jnp.roll(ordered, -1)).at[-1:].set(True)
    winners = ordered.at[rows].set(jnp.where(last, ordered, -1), unique_indices=True)
    return winners.reshape(address.shape)


def _refuse(store: Store, index: Index, refused: jax.Array) -> Counts:
    refused |= store._streams.is_elsewhere(index)
    # Only the total is ever read, so the first environment takes them all.
    first = store._streams.envs == 0
    return store._counts.add(refused=jnp.where(first, refused.sum(dtype=jnp.int32), 0))
