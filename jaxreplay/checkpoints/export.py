"""Converts a store or a normalizer, which may be vmapped, to the rows of a checkpoint and back.

The rows do not depend on how the arrays are shaped on a CPU, GPU or TPU, so a checkpoint can be
loaded on any platform. docs/format.md describes them.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.algorithms.normalize import Normalizer, Precise
from jaxreplay.aliases import PyTree
from jaxreplay.checkpoints.compression import Table
from jaxreplay.checks.scalars import INT32_MAX, is_key, keys_from_data
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.counters import EVENTS, Counts, join_halves, split_halves
from jaxreplay.storage.headers import MAX_STEP, Header
from jaxreplay.storage.observations import FIRST_SLOT
from jaxreplay.storage.packing import Flat, Stacked
from jaxreplay.storage.slots import Slots, Streams
from jaxreplay.storage.store import Buffer, Pool, Store
from jaxreplay.xla.indexing import put, wrap_backward, wrap_forward
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.sharding import placed_like

# A checkpoint stores four arrays for each array of an observation, named "mean_0",
# "mean_residual_0" and so on. A residual is the rounding error of the mean or variance. The names
# must be in the order in which `jax.tree.leaves` lists the arrays of a `Moments`.
_COLUMNS = ("mean", "mean_residual", "variance", "variance_residual")


class Extent(NamedTuple):
    """The positions that one table's rows occupy in each environment's circular array."""

    first: np.ndarray  # [num_envs], the position of the oldest row
    sizes: np.ndarray  # [num_envs], the number of rows
    slots: int  # the length of one environment's array

    def slot(self, env: np.ndarray, rank: np.ndarray) -> np.ndarray:
        """Returns the position of the `rank`-th oldest row of environment `env`."""
        return (self.first[env] + rank) % self.slots


def side_by_side(store: Any) -> Any:
    """Merges a vmapped batch of buffers or rings into a single one with all their environments.

    Only reshapes are needed, so under `jit` no data is copied.
    """
    vmapped = store._streams.size.ndim - 1

    def is_columns(part: Any) -> bool:
        return isinstance(part, Columns)

    def join(part: Any) -> Any:
        if not is_columns(part):
            return jax.lax.collapse(part, 0, vmapped + 1)
        packings, arrays = [], []
        for packing, array in zip(part.packings, jax.tree.leaves(part.items), strict=True):
            if is_flat := type(packing) is Flat:
                packing = Stacked(packing.spec, packing.slots, array.shape[-1] // packing.width)
            packings.append(packing)
            arrays.append(jax.lax.collapse(array, 0, vmapped + (not is_flat)))
        items = jax.tree.unflatten(jax.tree.structure(part.items), arrays)
        return part.replace(items=items, packings=tuple(packings))

    if not vmapped:
        return store
    joined = jax.tree.map(join, store, is_leaf=is_columns)
    parts, envs = jax.tree.leaves(joined, is_leaf=is_columns), joined._streams.num_envs
    if max(envs * (x.slots + 1) if is_columns(x) else len(x) for x in parts) > INT32_MAX:
        raise ValueError(
            "These vmapped buffers have more than 2**31 - 1 slots in total, which is too many for "
            "one checkpoint. Save them one by one."
        )
    return joined


def _to_columns(**trees: PyTree) -> Table:
    """Flattens pytrees, so that `action=(a, b)` gives `{"action_0": a, "action_1": b}`."""
    return {
        f"{name}_{number}": jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf
        for name, tree in trees.items()
        for number, leaf in enumerate(jax.tree.leaves(tree))
    }


def _from_columns(columns: Table, name: str, spec: PyTree) -> PyTree:
    """Rebuilds the pytree that `_to_columns` stored under `name`, in the structure of `spec`."""

    def leaf(number: int, like: Any) -> Any:
        column = columns[f"{name}_{number}"]
        return keys_from_data(column, like.dtype) if is_key(like.dtype) else column

    leaves, structure = jax.tree.flatten(spec)
    return jax.tree.unflatten(structure, [leaf(*each) for each in enumerate(leaves)])


def export_streams(store: Store) -> Table:
    """Returns the table "streams", with each environment's size, counters and priority options."""

    def flat(leaf: Any) -> np.ndarray:
        return np.asarray(leaf).reshape(-1, *leaf.shape[store._streams.size.ndim :])

    def position(streams: Streams) -> np.ndarray:
        return flat(streams.lap).astype(np.int64) * streams.capacity_per_env + flat(streams.tail)

    counts = join_halves(flat(store._counts.high), flat(store._counts.low))
    columns = {"size": flat(store._streams.size), "position": position(store._streams)}
    columns |= dict(zip(EVENTS, counts.T, strict=True))
    if (priorities := store._priorities) is not None:
        columns["largest_priority"] = flat(priorities.largest)
        columns |= dict(zip(("alpha", "epsilon", "floor"), flat(priorities.options).T, strict=True))
    if (starts := store._starts) is not None:
        columns["starts"], columns["phase"] = flat(starts.streams.size), flat(starts.phase)
        columns["starts_position"] = position(starts.streams)
    if isinstance(store, Pool):
        columns["seen"] = join_halves(flat(store._streams.seen_high), flat(store._streams.seen_low))
    if isinstance(store, Buffer):
        columns["episode_steps"] = flat(store._episode_steps)
        first, count = map(np.asarray, _stored_observations(store))
        columns["first_observation"], columns["observations"] = first, count
    return columns


def table_extents(store: Store, streams: Table) -> dict[str, Extent]:
    """Says which slots each table's rows occupy, in the order in which to import the tables."""
    capacity, extents = store._capacity_per_env, {}
    extents["items"] = Extent(streams["position"] % capacity, streams["size"], capacity)
    if store._priorities is not None:
        extents["priorities"] = extents["items"]
    if isinstance(store, Pool) and store._scores is not None:
        extents["scores"] = extents["items"]
    if store._starts is not None:
        slots = store._starts.streams.capacity_per_env
        extents["starts"] = Extent(streams["starts_position"] % slots, streams["starts"], slots)
    if isinstance(store, Buffer):
        first, sizes = streams["first_observation"], streams["observations"]
        extents["observations"] = Extent(first.astype(np.int64), sizes, store._observations.slots)
    return extents


@jit("table")
def export_rows(store: Any, env: jax.Array, rank: jax.Array, table: str) -> Table:
    """Returns rows of a table. Row i is the `rank[i]`-th oldest of environment `env[i]`."""
    store = side_by_side(store)
    streams, priorities = store._streams, store._priorities
    if table == "starts":
        slot = store._starts.slot_at(env, rank)
        return {"item": wrap_backward(slot, streams.tail[env], streams.capacity_per_env)}
    if table == "observations":
        frames = store._observations.frames
        slot = wrap_forward(_first_observation(store)[env], rank, frames.slots)
        return _to_columns(obs=frames.read(env, slot))

    slot = streams.slot_at(env, rank)
    if table == "priorities":
        return {"mass": priorities.scaled_priorities(env, slot)}
    if table == "scores":
        return {"score": store._scores.get(env, slot)}
    if isinstance(store, Pool):
        writes = store._streams.writes.read(env, slot)
        return _to_columns(item=store._items.read(env, slot)) | {"writes": writes}
    if not store._has_episodes:
        return _to_columns(item=store._items.read(env, slot))
    read = store._rows.read(env, slot)
    fields = read._replace(step=read.signed_step, cut=None)._asdict()
    header = {name: field for name, field in fields.items() if field is not None}
    action, extras = store._action.read(env, slot), store._extras.read(env, slot)
    return header | _to_columns(action=action, extras=extras)


def columns_of(store: Any, table: str) -> Table:
    """Returns the shapes and dtypes of one row of a table."""
    one = np.zeros(1, np.int32)
    return jax.eval_shape(functools.partial(export_rows, table=table), store, one, one)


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


def import_streams(store: Any, columns: Table) -> Any:
    """Restores each environment's size and counters, which `import_rows` then relies on."""

    def streams(empty: Streams, position: np.ndarray, size: np.ndarray) -> Streams:
        lap, tail = np.divmod(position, empty.capacity_per_env)
        return _set(empty, tail=tail, lap=lap, size=size)

    high, low = split_halves(np.stack([columns[event] for event in EVENTS], -1))
    store = store.replace(
        _streams=streams(store._streams, columns["position"], columns["size"]),
        _counts=placed_like(store._counts, Counts(low, high)),
    )
    if store._priorities is not None:
        options = np.stack([columns[name] for name in ("alpha", "epsilon", "floor")], -1)
        priorities = _set(store._priorities, largest=columns["largest_priority"], options=options)
        store = store.replace(_priorities=priorities)
    if (starts := store._starts) is not None:
        queue = streams(starts.streams, columns["starts_position"], columns["starts"])
        store = store.replace(_starts=_set(starts, phase=columns["phase"]).replace(streams=queue))
    if isinstance(store, Pool):
        high, low = split_halves(columns["seen"])
        store = store.replace(_streams=_set(store._streams, seen_high=high, seen_low=low))
    if isinstance(store, Buffer):
        end = columns["first_observation"].astype(np.int64) + columns["observations"]
        newest = (end - 1) % store._observations.slots
        store = store.replace(_observations=_set(store._observations, newest_slot=newest))
        store = _set(store, _episode_steps=columns["episode_steps"])
    return store


@jit("table", donate=True)
def import_rows(store: Any, env: jax.Array, slot: jax.Array, columns: Table, table: str) -> Any:
    """Writes row i at `slot[i]` of environment `env[i]`, unless that is -1. Donates `store`."""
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
        return part.write(at, _from_columns(columns, name, part.spec))

    if isinstance(store, Pool):
        writes = store._streams.writes.write(at, columns["writes"])
        store = store.replace(_streams=store._streams.replace(writes=writes))
    if not store._has_episodes:
        return store.replace(_items=filled(store._items, "item"))
    fields: dict[str, Any] = {name: columns.get(name) for name in Header._fields}
    fields |= {"step": columns["step"] & MAX_STEP, "cut": columns["step"] < 0}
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
    frames = observations.frames.write(at, _from_columns(columns, "obs", observations.frames.spec))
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


def export_normalizer(normalizer: Normalizer) -> dict[str, np.ndarray]:
    """Returns a normalizer's statistics as a table, with one row for each vmapped copy."""
    normalizer, count = jax.device_get(normalizer), normalizer.count
    leaves = jax.tree.leaves(normalizer._moments)
    columns = {
        f"{name}_{number}": leaf
        for k, name in enumerate(_COLUMNS)
        for number, leaf in enumerate(leaves[k :: len(_COLUMNS)])
    }
    for name, pair in [("count", normalizer._count), ("refused", normalizer._refused)]:
        columns[name] = sum(np.asarray(half).astype(np.int64) for half in pair)
    columns["epsilon"] = normalizer._epsilon
    return {
        key: np.reshape(x, (count.size, *np.shape(x)[count.ndim :])) for key, x in columns.items()
    }


def import_normalizer(empty: Normalizer, columns: dict[str, Any]) -> Normalizer:
    """Undoes `export_normalizer`. The result has the structure and devices of `empty`."""

    def precise(count: Any) -> Precise:
        high = count.astype(empty.count.dtype)
        return Precise(high, (count - high.astype(np.int64)).astype(high.dtype))

    numbers = range(len(jax.tree.leaves(empty.mean)))
    leaves = [columns[f"{name}_{number}"] for number in numbers for name in _COLUMNS]
    moments = jax.tree.unflatten(jax.tree.structure(empty._moments), leaves)
    counts = precise(columns["count"]), precise(columns["refused"])
    return placed_like(empty, Normalizer(moments, *counts, columns["epsilon"]))
