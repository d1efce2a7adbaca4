"""Adds steps to a buffer or ring.

Steps are written in *blocks*. A block has the shape `[time, num_envs, ...]`, and is written all at
once by `block.py`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.casts import cast, may_not_fit, rows_that_fit
from jaxreplay.runtime.barriers import materialize_on_accelerator, materialize_on_cpu
from jaxreplay.storage.block import Block, longest_block, write_items, write_transitions
from jaxreplay.storage.in_parts import write_in_parts
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.parts import running
from jaxreplay.storage.store import AnyStore, Ring, Store


def append(
    store: AnyStore,
    steps: PyTree,
    mask: jax.Array | None,
    priority: jax.Array | None,
    cut: jax.Array | None = None,
) -> AnyStore:
    """Returns `store` with the steps added. The steps are already checked, and time is axis 0.

    If there are too many steps for one write, they are split into several blocks. `cut` marks the
    steps at which `resize` has truncated an episode.
    """
    (steps, cut), mask, priority = _with_env_axis(store, (steps, cut), mask, priority)
    return write_in_parts(_append_block, store, (steps, priority, cut), mask, longest_block(store))


def enqueue(
    ring: Ring, items: PyTree, mask: jax.Array | None, priority: jax.Array | None
) -> tuple[Ring, jax.Array]:
    """Adds items with a leading time axis to a ring, but never overwrites stored items.

    An item is rejected if its environment is already full.

    Returns the new ring, and a mask that is true for the items that were added.
    """
    block = _block(ring, *_with_env_axis(ring, items, mask, priority))
    free = ring._streams.capacity_per_env - ring._streams.size
    too_many = block.kept & (running.count(block.kept) > free[None])
    block = block._replace(kept=block.kept & ~too_many, rejected=block.rejected | too_many)
    return write_items(ring, block), block.kept[:, 0] if ring.num_envs is None else block.kept


def _with_env_axis(
    store: Store, steps: PyTree, mask: jax.Array | None, priority: jax.Array | None
) -> tuple[PyTree, jax.Array, jax.Array | None]:
    """Returns the arguments with leading axes `[time, num_envs]`, adding the second if needed.

    If `mask` is None, it is replaced by a mask that is all true.
    """
    if store.num_envs is None:
        steps, mask, priority = jax.tree.map(lambda leaf: leaf[:, None], (steps, mask, priority))
    rows = jax.tree.leaves(steps)[0].shape[:2]
    # A NumPy mask is known at trace time, so the code for a block of steps can skip all masking.
    all_true: Any = np.ones(rows, bool) if rows[0] > 1 else jnp.ones(rows, bool)
    return steps, all_true if mask is None else mask, priority


def _append_block(store: Any, data: PyTree, mask: jax.Array, _key: jax.Array | None) -> Any:
    steps, priority, cut = data
    block = _block(store, steps, mask, priority)._replace(cut=cut)
    return write_items(store, block) if isinstance(store, Ring) else write_transitions(store, block)


def _block(store: Store, steps: PyTree, mask: jax.Array, priority: jax.Array | None) -> Block:
    """Casts new steps to the stored dtypes, and works out which of the steps can be stored.

    A step is marked as rejected if it has an integer that does not fit the stored dtype, or a
    discount that is NaN or infinite.
    """
    spec = Metadata(store).spec
    has_discount = not isinstance(store, Ring) and steps.discount is not None
    can_reject = has_discount or may_not_fit(steps, spec)
    fits = rows_that_fit(steps, spec, mask.shape)
    steps = cast(steps, spec)
    if has_discount:
        fits &= jnp.isfinite(steps.discount).all(range(2, steps.discount.ndim))
    if running.is_all_true(mask) and not can_reject:
        fits = mask
    elif len(mask) > 1:
        # A mask may be a constant, and later code takes its cumulative sums. XLA can spend a minute
        # evaluating those sums at compile time, so the barriers hide the mask's values from it.
        mask = materialize_on_accelerator(materialize_on_cpu(jnp.asarray(mask)))
    # A priority is often a TD error. `stop_gradient` keeps gradients from flowing through the
    # stored priorities back to the network that computed that error.
    return Block(steps, mask & fits, mask & ~fits, jax.lax.stop_gradient(priority))
