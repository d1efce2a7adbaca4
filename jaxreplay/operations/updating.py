"""Changing transitions that are held."""

from __future__ import annotations

from jaxreplay import storage
from jaxreplay.aliases import ArrayLike, PyTree
from jaxreplay.checks import arrays, trees
from jaxreplay.checks.records import as_draw
from jaxreplay.operations.steps import check_priorities
from jaxreplay.records import Draw, Index
from jaxreplay.storage import AnyStore, Buffer, Cut, Facts, check_store, compiled

_set_priorities = compiled(index=Cut.BATCH, priority=Cut.BATCH, returns=Cut.ENVS)(
    storage.set_priorities
)
_set_extras = compiled(index=Cut.BATCH, leaves=Cut.BATCH, returns=Cut.ENVS)(storage.set_extras)


def update_priorities(
    buffer: AnyStore, index: Draw | Index, priority: ArrayLike, *, donate: bool = False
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
    index = as_draw(index).index
    priority = check_priorities(buffer, priority, index.shape, "index")
    return _set_priorities(buffer, index, priority, donate=donate)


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
    index = as_draw(index).index
    axes = arrays.Axes(("*index.shape",), index.shape, hints=False)
    leaves = trees.conform_some("extras", extras, Facts(buffer).spec.extras, axes)
    return _set_extras(buffer, index, leaves, donate=donate)
