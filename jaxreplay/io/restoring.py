"""From a checkpoint's tables to the private layout, a part at a time and in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.io import tables
from jaxreplay.io.parts import Table
from jaxreplay.statistics.moments import Moments
from jaxreplay.statistics.normalizer import Normalizer
from jaxreplay.statistics.precise import Precise
from jaxreplay.storage import wrap
from jaxreplay.storage.counts import EVENTS, Counts
from jaxreplay.storage.rows import Row
from jaxreplay.storage.state import Buffer, Ring
from jaxreplay.storage.streams import Streams
from jaxreplay.xla import put

_FIRST_SLOT = 1  # where an empty buffer stores its first observation


def restore_normalizer(empty: Normalizer, columns: Table) -> Normalizer:
    def pair(count: np.ndarray) -> Precise:
        high = count.astype(empty.count.dtype)
        return Precise(high, (count - high.astype(np.int64)).astype(high.dtype))  # type: ignore[arg-type]

    names = "mean", "mean_residual", "variance", "variance_residual"
    moments = jax.tree.map(
        lambda *four: Moments(Precise(*four[:2]), Precise(*four[2:])),
        *(tables.from_columns(columns, name, empty.mean) for name in names),
    )
    filled = Normalizer(
        moments, pair(columns["count"]), pair(columns["refused"]), columns["epsilon"]
    )
    return _shaped_like(empty, filled)


def restore_streams(store: Any, columns: Table) -> Any:
    """Sets all of an empty store that is kept for each environment."""

    def streams(empty: Streams, position: np.ndarray, size: np.ndarray) -> Streams:
        lap, tail = np.divmod(position, empty.length)
        return _shaped_like(empty, empty.replace(tail=tail, lap=lap, size=size))

    counts: Any = np.stack([columns[event] for event in EVENTS], -1)
    store = store.replace(
        _streams=streams(store._streams, columns["position"], columns["size"]),
        _counts=_shaped_like(store._counts, Counts(counts % 2**32, counts // 2**32)),
    )
    if (priorities := store._priorities) is not None:
        options = np.stack([columns[name] for name in ("alpha", "epsilon", "floor")], -1)
        largest = _shaped_like(priorities.largest, columns["largest_priority"])
        options = _shaped_like(priorities.options, options)
        store = store.replace(_priorities=priorities.replace(largest=largest, options=options))
    if (starts := store._starts) is not None:
        queue = streams(starts.streams, columns["starts_position"], columns["starts"])
        phase = _shaped_like(starts.phase, columns["phase"])
        store = store.replace(_starts=starts.replace(streams=queue, phase=phase))
    if isinstance(store, Buffer):
        observations = store._observations
        newest = (_FIRST_SLOT + columns["observations"] - 1) % observations.slots
        newest = _shaped_like(observations.newest_slot, newest)
        store = store.replace(
            _episode_steps=_shaped_like(store._episode_steps, columns["episode_steps"]),
            _observations=observations.replace(newest_slot=newest),
        )
    return store


def restore_rows(store: Any, table: str, env: np.ndarray, place: np.ndarray, columns: Table) -> Any:
    """Writes rows of a table, consuming `store`. Items must come before starts."""
    columns = {key: tables.padded(column) for key, column in columns.items()}
    return _write(store, tables.padded(env, fill=-1), tables.padded(place), columns, table)


def _shaped_like(empty: Any, filled: Any) -> Any:
    def shaped(old: jax.Array, new: Any) -> jax.Array:
        new = jnp.array(new.astype(old.dtype).reshape(old.shape))
        return jax.device_put(new, old.sharding) if old.committed else new

    return jax.tree.map(shaped, empty, filled)


@functools.partial(jax.jit, static_argnames="table", donate_argnums=0)
def _write(stacked: Any, env: jax.Array, place: jax.Array, columns: Table, table: str) -> Any:
    write: Any = {
        "items": _write_items,
        "observations": _write_observations,
        "starts": _write_starts,
    }
    store = write[table](
        tables.side_by_side(stacked), jnp.maximum(env, 0), place, columns, env >= 0
    )
    leaves, structure = jax.tree.flatten(stacked)
    pairs = zip(leaves, jax.tree.leaves(store), strict=True)
    return jax.tree.unflatten(structure, [new.reshape(old.shape) for old, new in pairs])


def _write_items(
    store: Any, env: jax.Array, place: jax.Array, columns: Table, used: jax.Array
) -> Any:
    slot = store._streams.slot_at(env, place)

    def written(kept: Any, items: Any) -> Any:
        return kept.write_at(jnp.where(used, kept.address(env, slot), -1), items)

    def leaves(kept: Any, name: str) -> Any:
        return written(kept, tables.from_columns(columns, name, kept.spec))

    if (priorities := store._priorities) is not None:
        if (gate := priorities.gate) is None:
            priorities = priorities.replace(
                tree=priorities.tree.set(env, slot, columns["mass"], used)
            )
        else:
            priorities = priorities.replace(
                gate=gate.replace(masses=written(gate.masses, columns["mass"]))
            )
    if isinstance(store, Ring):
        return store.replace(_priorities=priorities, _items=leaves(store._items, "item"))
    obs_slot = wrap.forward(columns["observation"], _FIRST_SLOT, store._observations.slots)
    row = Row(obs_slot, *(columns[name] for name in Row._fields[1:]))
    return store.replace(
        _priorities=priorities,
        _rows=store._rows.write_at(jnp.where(used, store._rows.words.address(env, slot), -1), row),
        _action=leaves(store._action, "action"),
        _extras=leaves(store._extras, "extras"),
    )


def _write_observations(
    buffer: Buffer, env: jax.Array, place: jax.Array, columns: Table, used: jax.Array
) -> Buffer:
    observations, streams = buffer._observations, buffer._streams
    frames, slot = observations.frames, wrap.forward(place, _FIRST_SLOT, observations.slots)
    obs = tables.from_columns(columns, "obs", frames.spec)
    frames = frames.write_at(jnp.where(used, frames.address(env, slot), -1), obs)
    newest = frames.read(streams.envs, observations.newest_slot)
    return buffer.replace(_observations=observations.replace(frames=frames, newest=newest))


def _write_starts(
    buffer: Buffer, env: jax.Array, place: jax.Array, columns: Table, used: jax.Array
) -> Buffer:
    starts, priorities = buffer._starts, buffer._priorities
    assert starts is not None
    slot, slots = buffer._streams.slot_at(env, columns["item"]), starts.slots
    if slots is not None:
        address = slots.address(env, starts.streams.slot_at(env, place))
        slots = slots.write_at(jnp.where(used, address, -1), slot)
    is_newest = used & (place == starts.streams.size[env] - 1)
    newest = put(starts.newest, jnp.where(is_newest, env, -1), slot)
    if priorities is not None and (gate := priorities.gate) is not None:
        eligible = gate.eligible.write_at(
            jnp.where(used, gate.eligible.address(env, slot), -1), used
        )
        tree = priorities.tree.set(env, slot, gate.masses.read(env, slot), used)
        priorities = priorities.replace(tree=tree, gate=gate.replace(eligible=eligible))
    return buffer.replace(
        _starts=starts.replace(slots=slots, newest=newest), _priorities=priorities
    )
