"""Splits a write that is too long to do at once into several writes of equal length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree
from jaxreplay.runtime.indexing import select
from jaxreplay.runtime.mapped import vary_with
from jaxreplay.storage.store import AnyKind


def write_in_parts(
    write: Callable[[AnyKind, PyTree, jax.Array, jax.Array | None], AnyKind],
    store: AnyKind,
    data: PyTree,
    mask: jax.Array,
    longest: int,
    key: jax.Array | None = None,
) -> AnyKind:
    """Calls `write(store, data, mask, key)` on consecutive parts of axis 0, and returns the store.

    No part has more than `longest` entries. If there are several parts, each gets its own key.
    """
    total = len(mask)
    parts = -(-total // longest)
    if parts <= 1:
        return write(store, data, mask, key) if parts else store
    length = -(-total // parts)

    def write_next(store: AnyKind, number: jax.Array) -> tuple[AnyKind, None]:
        # `scan` needs every part to have the same length. If `length` does not divide `total`, the
        # last part starts early and overlaps the one before it. `is_new` masks out the overlap, so
        # that nothing is written twice.
        start = jnp.minimum(number * length, total - length)
        own_data, own_mask = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, length), (data, mask)
        )
        is_new = start + jnp.arange(length, dtype=jnp.int32) >= number * length
        own_key = None if key is None else jax.random.fold_in(key, number)
        return write(store, own_data, select(is_new, own_mask, False), own_key), None

    first = vary_with(store, (data, mask, key))
    return jax.lax.scan(write_next, first, jnp.arange(parts, dtype=jnp.int32))[0]
