"""Fills an empty buffer or ring, which may be vmapped, from a checkpoint's tables.

The large tables are imported a batch of rows at a time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.runtime.indexing import put, wrap_forward
from jaxreplay.runtime.jitting import jit
from jaxreplay.runtime.placement import placed_like
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.counts import EVENTS, Counts
from jaxreplay.storage.parts.headers import MAX_STEP, Header
from jaxreplay.storage.parts.streams import Slots, Streams
from jaxreplay.storage.saving.tables import FIRST_SLOT, Table, from_columns, side_by_side
from jaxreplay.storage.store import Buffer, Pool


def import_streams(store: Any, columns: Table) -> Any:
    """Restores each environment's size and counters from the checkpoint's table "streams".

    Call this before `import_rows`, which needs those values to know where each row belongs.
    """

    def streams(empty: Streams, position: np.ndarray, size: np.ndarray) -> Streams:
        lap, tail = np.divmod(position, empty.capacity_per_env)
        return _set(empty, tail=tail, lap=lap, size=size)

    counts: Any = np.stack([columns[event] for event in EVENTS], -1)
    store = store.replace(
        _streams=streams(store._streams, columns["position"], columns["size"]),
        _counts=placed_like(store._counts, Counts(counts % 2**32, counts // 2**32)),
    )
    if store._priorities is not None:
        options = np.stack([columns[name] for name in ("alpha", "epsilon", "floor")], -1)
        priorities = _set(store._priorities, largest=columns["largest_priority"], options=options)
        store = store.replace(_priorities=priorities)
    if (starts := store._starts) is not None:
        queue = streams(starts.streams, columns["starts_position"], columns["starts"])
        store = store.replace(_starts=_set(starts, phase=columns["phase"]).replace(streams=queue))
    if isinstance(store, Pool):
        high, low = np.divmod(columns["seen"], np.uint64(2**32))
        store = store.replace(_streams=_set(store._streams, seen_high=high, seen_low=low))
    if isinstance(store, Buffer):
        first = columns.get("first_observation", FIRST_SLOT)  # formats 1 and 2 lack this column
        newest = (np.int64(first) + columns["observations"] - 1) % store._observations.slots
        store = store.replace(_observations=_set(store._observations, newest_slot=newest))
        store = _set(store, _episode_steps=columns["episode_steps"])
    return store


@jit("table", donate=True)
def import_rows(store: Any, env: jax.Array, slot: jax.Array, columns: Table, table: str) -> Any:
    """Writes a batch of rows from a checkpoint's table into the buffer or ring `store`.

    Row i is written at position `slot[i]` in the circular array of environment `env[i]`. Rows whose
    `env` is -1 are padding, and are skipped. Import the table "priorities" before the table
    "starts". `store` is donated, so use only the returned buffer afterwards.
    """
    at = Slots(slot, env >= 0, jnp.maximum(env, 0))
    written = _WRITERS[table](side_by_side(store), at, columns)
    leaves, structure = jax.tree.flatten(store)
    pairs = zip(leaves, jax.tree.leaves(written), strict=True)
    return jax.tree.unflatten(structure, [new.reshape(old.shape) for old, new in pairs])


def _set(part: Any, **fields: Any) -> Any:
    """Returns `part.replace(**fields)`, with each new array put on the same devices as the old."""
    return part.replace(**placed_like({name: getattr(part, name) for name in fields}, fields))


def _items(store: Any, at: Slots, columns: Table) -> Any:
    def filled(part: Columns, name: str) -> Columns:
        return part.write(at, from_columns(columns, name, part.spec))

    if "mass" in columns:  # Formats 1 and 2 keep the priorities in this table.
        store = _priorities(store, at, columns)
    if isinstance(store, Pool):
        writes = store._streams.writes.write(at, columns["writes"])
        store = store.replace(_streams=store._streams.replace(writes=writes))
    if not isinstance(store, Buffer):
        return store.replace(_items=filled(store._items, "item"))
    fields: dict[str, Any] = {name: columns.get(name) for name in Header._fields}
    fields |= {"step": columns["step"] & MAX_STEP, "cut": columns["step"] < 0}
    if "observation" in columns:  # Formats 1 and 2 count from the oldest observation.
        slots = store._observations.slots
        fields["obs_slot"] = wrap_forward(columns["observation"], FIRST_SLOT, slots)
    return store.replace(
        _rows=store._rows.write(at, Header(**fields)),
        _action=filled(store._action, "action"),
        _extras=filled(store._extras, "extras"),
    )


def _priorities(store: Any, at: Slots, columns: Table) -> Any:
    priorities = store._priorities
    if (pending := priorities.gate) is None:
        priorities = priorities.replace(tree=priorities.tree.set(at, columns["mass"]))
    else:
        pending = pending.replace(masses=pending.masses.write(at, columns["mass"]))
        priorities = priorities.replace(gate=pending)
    return store.replace(_priorities=priorities)


def _scores(pool: Any, at: Slots, columns: Table) -> Any:
    return pool.replace(_scores=pool._scores.set(at, columns["score"], distinct=True))


def _observations(buffer: Buffer, at: Slots, columns: Table) -> Buffer:
    observations = buffer._observations
    frames = observations.frames.write(at, from_columns(columns, "obs", observations.frames.spec))
    newest = frames.read(buffer._streams.envs, observations.newest_slot)
    return buffer.replace(_observations=observations.replace(frames=frames, newest=newest))


def _starts(store: Any, in_queue: Slots, columns: Table) -> Any:
    starts, priorities = store._starts, store._priorities
    env, used = in_queue.envs, in_queue.used
    at = Slots(store._streams.slot_at(env, columns["item"]), used, env)
    newest = starts.streams.slot_at(env, starts.streams.size[env] - 1)
    starts = starts.replace(
        slots=starts.slots and starts.slots.write(in_queue, at.slot),
        newest=put(starts.newest, jnp.where(used & (in_queue.slot == newest), env, -1), at.slot),
    )
    if priorities is not None and (pending := priorities.gate) is not None:
        priorities = priorities.replace(
            tree=priorities.tree.set(at, pending.masses.read(env, at.slot)),
            gate=pending.replace(eligible=pending.eligible.write(at, used)),
        )
    return store.replace(_starts=starts, _priorities=priorities)


_WRITERS: dict[str, Any] = {
    "items": _items,
    "priorities": _priorities,
    "scores": _scores,
    "observations": _observations,
    "starts": _starts,
}
