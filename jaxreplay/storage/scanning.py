"""Copies stored data to the host a chunk at a time, for functions that inspect all of it.

This module numbers the stored transitions from 0, by environment and then from oldest to newest.
A transition's number is called its *position*. If two environments store 3 and 2 transitions, the
first has the positions 0 to 2, and the second has 3 and 4.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.scalars import is_traced
from jaxreplay.chunks import rows_per_chunk
from jaxreplay.runtime.indexing import count_at_most
from jaxreplay.runtime.placement import Partition
from jaxreplay.storage.reading import Cursor, Ranked
from jaxreplay.storage.store import Store, check_store, compiled


def check_scannable(name: str, store: Any, kind: Any = Store) -> None:
    """Raises an error unless this process can read all of `store`. `name` is the caller's name."""
    if isinstance(store, Store):
        if any(map(is_traced, jax.tree.leaves(store))):
            raise TypeError(
                f"{name} runs on the host, so it cannot be called inside jit, scan or vmap. Return "
                f"the buffer from the compiled function, and call {name} on the result."
            )
        if vmapped := store._streams.size.shape[:-1]:
            raise ValueError(
                f"buffer is a stack of buffers, of shape {vmapped}. Pass one of them to {name}, as "
                f"in jax.tree.map(lambda leaf: leaf[0], buffer)."
            )
    check_store(store, kind)
    if not getattr(store._streams.size, "is_fully_addressable", True):
        raise ValueError(
            f"{name} reads the whole buffer, but part of this buffer belongs to another process. "
            f"Save the buffer, and load it in a single process."
        )


def scan(
    store: Store,
    read: Callable[[Cursor], PyTree],
    spec: PyTree = None,
    positions: npt.NDArray[np.int64] | None = None,
) -> Iterator[tuple[npt.NDArray[np.int64], PyTree]]:
    """Yields `(positions, data)` for one chunk of transitions after another, as NumPy arrays.

    Positions increase within a chunk. The chunks of a sharded buffer do not come in order, because
    all shards are read at the same time.

    Args:
        store: A buffer or ring.
        read: A function that reads the data at a cursor. It is compiled once for each function
            object, so define it at the top level of a module.
        spec: The shapes and dtypes of one transition's data. It determines how many transitions
            fit in a chunk, and may be left out if the data is only a few numbers.
        positions: The positions to read, in increasing order. By default, all are read.
    """
    shards = store._shards.count if store._shards else 1
    totals = np.asarray(store._streams.size).reshape(shards, -1).sum(1, dtype=np.int64)
    first_positions = np.concatenate([[0], totals.cumsum()])
    bounds = first_positions if positions is None else positions.searchsorted(first_positions)
    # The length does not depend on how full the buffer is, so a growing buffer compiles only once.
    length = max(min(rows_per_chunk(size_of(spec)), store.capacity) // shards, 1)
    for done in range(0, np.diff(bounds).max(), length):
        chunks, within_shard = [], np.full((shards, length), -1, np.int32)
        for shard in range(shards):
            start = bounds[shard] + done
            chunk = np.arange(start, min(start + length, bounds[shard + 1]))
            chunks.append(chunk if positions is None else positions[chunk])
            within_shard[shard, : len(chunk)] = chunks[-1] - first_positions[shard]
        data = jax.device_get(_read_chunk(store, within_shard.ravel(), read))
        for shard, chunk in enumerate(chunks):
            if len(chunk):
                rows = slice(shard * length, shard * length + len(chunk))
                yield chunk, jax.tree.map(operator.itemgetter(rows), data)


def sampling_priority(at: Cursor) -> jax.Array:
    """Returns each transition's `priority ** alpha`, or 0 if the transition cannot be sampled."""
    scaled_priority = at._store._priorities.tree.get(at._env, jnp.where(at.valid, at._slot, 0))
    return jnp.where(at.valid, scaled_priority, 0)


@compiled(position=Partition.ENVS, returns=Partition.ENVS, static=("read",))
def _read_chunk(store: Store, position: jax.Array, read: Callable[[Cursor], PyTree]) -> PyTree:
    """Calls `read` at positions that count from this shard's first one. A -1 is padding."""
    ranked = Ranked(store, drawable=False)
    ends = jnp.cumsum(ranked.sizes, dtype=jnp.int32)
    env = count_at_most(ends, position)
    rank = jnp.maximum(position - (ends - ranked.sizes)[env], 0)
    return read(Cursor.at(store, ranked.index(env, rank, position >= 0)))
