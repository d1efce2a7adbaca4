"""Converts a buffer or ring, which may be vmapped, to the tables that `save` writes.

The tables do not depend on how the arrays are shaped on a CPU, GPU or TPU, so a checkpoint can be
loaded on any platform.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.runtime.indexing import wrap_backward, wrap_forward
from jaxreplay.runtime.jitting import jit
from jaxreplay.storage.parts.counts import EVENTS
from jaxreplay.storage.parts.streams import Streams
from jaxreplay.storage.saving.tables import FIRST_SLOT, Extent, Table, side_by_side, to_columns
from jaxreplay.storage.store import Buffer, Pool, Ring, Store


def export_streams(store: Store) -> Table:
    """Returns each environment's size, counters and priority settings, to save in a checkpoint.

    The result maps names to arrays with one entry per environment. The checkpoint calls this table
    "streams".
    """

    def flat(leaf: Any) -> np.ndarray:
        return np.asarray(leaf).reshape(-1, *leaf.shape[store._streams.size.ndim :])

    def position(streams: Streams) -> np.ndarray:
        return flat(streams.lap).astype(np.int64) * streams.capacity_per_env + flat(streams.tail)

    counts = flat(store._counts.high).astype(np.uint64) << np.uint64(32) | flat(store._counts.low)
    columns = {"size": flat(store._streams.size), "position": position(store._streams)}
    columns |= dict(zip(EVENTS, counts.T, strict=True))
    if (priorities := store._priorities) is not None:
        columns["largest_priority"] = flat(priorities.largest)
        columns |= dict(zip(("alpha", "epsilon", "floor"), flat(priorities.options).T, strict=True))
    if (starts := store._starts) is not None:
        columns["starts"], columns["phase"] = flat(starts.streams.size), flat(starts.phase)
        columns["starts_position"] = position(starts.streams)
    if isinstance(store, Pool):
        high, low = store._streams.seen_high, store._streams.seen_low
        columns["seen"] = flat(high).astype(np.uint64) << np.uint64(32) | flat(low)
    if isinstance(store, Buffer):
        columns["episode_steps"] = flat(store._episode_steps)
        first, count = map(np.asarray, _stored_observations(store))
        columns["first_observation"], columns["observations"] = first, count
    return columns


def table_extents(store: Store, streams: Table) -> dict[str, Extent]:
    """Says where the rows of each of a checkpoint's tables lie in the circular arrays of `store`.

    `streams` is a result of `export_streams`. The tables are listed in the order in which they must
    be imported.
    """
    capacity, extents = store._streams.capacity_per_env, {}
    extents["items"] = Extent(streams["position"] % capacity, streams["size"], capacity)
    if store._priorities is not None:
        extents["priorities"] = extents["items"]
    if isinstance(store, Pool) and store._scores is not None:
        extents["scores"] = extents["items"]
    if store._starts is not None:
        slots = store._starts.streams.capacity_per_env
        extents["starts"] = Extent(streams["starts_position"] % slots, streams["starts"], slots)
    if isinstance(store, Buffer):
        sizes = streams["observations"]
        first = streams.get("first_observation", np.full_like(sizes, FIRST_SLOT))
        extents["observations"] = Extent(first.astype(np.int64), sizes, store._observations.slots)
    return extents


@jit("table")
def export_rows(store: Any, env: jax.Array, rank: jax.Array, table: str) -> Table:
    """Returns a batch of rows for one of a checkpoint's tables, as a dict of arrays.

    `table` is "items" for the transitions, "priorities" for their priorities, "observations" for
    their observations, "starts" for the steps at which a sequence may start, or "scores" for a
    pool's scores. Row i is the `rank[i]`-th oldest entry of environment `env[i]`, counting from 0.
    """
    store = side_by_side(store)
    streams, priorities = store._streams, store._priorities
    if table == "starts":
        slot = store._starts.slot_at(env, rank)
        return {"item": wrap_backward(slot, streams.tail[env], streams.capacity_per_env)}
    if table == "observations":
        frames = store._observations.frames
        slot = wrap_forward(_first_observation(store)[env], rank, frames.slots)
        return to_columns(obs=frames.read(env, slot))

    slot = streams.slot_at(env, rank)
    if table == "priorities":
        return {"mass": priorities.scaled_priorities(env, slot)}
    if table == "scores":
        return {"score": store._scores.get(env, slot)}
    if isinstance(store, Pool):
        writes = store._streams.writes.read(env, slot)
        return to_columns(item=store._items.read(env, slot)) | {"writes": writes}
    if isinstance(store, Ring):
        return to_columns(item=store._items.read(env, slot))
    read = store._rows.read(env, slot)
    fields = read._replace(step=read.signed_step, cut=None)._asdict()
    header = {name: field for name, field in fields.items() if field is not None}
    action, extras = store._action.read(env, slot), store._extras.read(env, slot)
    return header | to_columns(action=action, extras=extras)


def _first_observation(buffer: Buffer) -> jax.Array:
    """Returns the position of the oldest observation that must be saved, for each environment.

    This is the oldest transition's `obs`, or with frame stacking, the earliest frame in its stack.
    """
    streams, observations = buffer._streams, buffer._observations
    oldest, stack = buffer._rows.read(streams.envs, streams.tail), observations.frame_stack
    history = jnp.minimum(oldest.step, stack.size - 1 if stack else 0)
    return wrap_backward(oldest.obs_slot, history, observations.slots)


@jit()
def _stored_observations(buffer: Buffer) -> tuple[jax.Array, jax.Array]:
    """Returns the position of each environment's oldest observation to save, and their number."""
    buffer = side_by_side(buffer)
    observations, first = buffer._observations, _first_observation(buffer)
    newer = wrap_backward(observations.newest_slot, first, observations.slots)
    stored = buffer._streams.size > 0
    return jnp.where(stored, first, FIRST_SLOT), jnp.where(stored, newer + 1, 0)
