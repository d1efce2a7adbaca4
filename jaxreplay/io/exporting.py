"""From the private layout to a checkpoint's tables, a part at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.io import tables
from jaxreplay.io.parts import Table
from jaxreplay.statistics.normalizer import Normalizer
from jaxreplay.storage import wrap
from jaxreplay.storage.counts import EVENTS
from jaxreplay.storage.state import Buffer, Ring
from jaxreplay.storage.streams import Streams

PART_BYTES = 32 * 2**20


def export(value: Buffer | Ring | Normalizer) -> Iterator[tuple[str, Table]]:
    """Yields each part, with its table's name."""
    if isinstance(value, Normalizer):
        yield "streams", _normalizer(value)
        return
    streams = _streams(value)
    yield "streams", streams
    for table, size_column in tables.SIZE_COLUMNS.items():
        if size_column not in streams:
            continue
        one = np.zeros(1, np.int32)
        row = jax.eval_shape(functools.partial(_read, table=table), value, one, one)
        row_bytes = 32 + sum(x.size * x.dtype.itemsize for x in row.values())  # with its indices
        step, total = (
            1 << max(PART_BYTES // row_bytes, 1).bit_length() - 1,
            streams[size_column].sum(),
        )
        for first in range(0, total, step):
            rows = min(step, total - first)
            at = map(tables.padded, tables.locate(streams[size_column], first, rows))
            yield table, {key: np.asarray(x)[:rows] for key, x in _read(value, *at, table).items()}


def _normalizer(normalizer: Normalizer) -> Table:
    normalizer, dims = jax.device_get(normalizer), normalizer._epsilon.ndim
    columns = tables.to_columns(
        mean=normalizer._map(lambda moments: moments.mean.high),
        mean_residual=normalizer._map(lambda moments: moments.mean.low),
        variance=normalizer._map(lambda moments: moments.variance.high),
        variance_residual=normalizer._map(lambda moments: moments.variance.low),
    )
    for name, pair in [("count", normalizer._count), ("refused", normalizer._refused)]:
        columns[name] = sum(np.asarray(half).astype(np.int64) for half in pair)
    columns["epsilon"] = normalizer._epsilon
    members = normalizer._epsilon.size
    return {key: np.reshape(x, (members, *np.shape(x)[dims:])) for key, x in columns.items()}


def _streams(store: Buffer | Ring) -> Table:
    def flat(leaf: Any) -> np.ndarray:
        return np.asarray(leaf).reshape(-1, *leaf.shape[store._streams.size.ndim :])

    def position(streams: Streams) -> np.ndarray:
        return flat(streams.lap).astype(np.int64) * streams.length + flat(streams.tail)

    counts = flat(store._counts.high).astype(np.uint64) << np.uint64(32) | flat(store._counts.low)
    columns = {"size": flat(store._streams.size), "position": position(store._streams)}
    columns |= dict(zip(EVENTS, counts.T, strict=True))
    if (priorities := store._priorities) is not None:
        columns["largest_priority"] = flat(priorities.largest)
        columns |= dict(zip(("alpha", "epsilon", "floor"), flat(priorities.options).T, strict=True))
    if (starts := store._starts) is not None:
        columns["starts"], columns["phase"] = flat(starts.streams.size), flat(starts.phase)
        columns["starts_position"] = position(starts.streams)
    if isinstance(store, Buffer):
        columns["episode_steps"] = flat(store._episode_steps)
        columns["observations"] = np.asarray(_count_observations(store))
    return columns


def _first_observation(buffer: Buffer) -> jax.Array:
    """The slot of each environment's oldest frame that a transition still needs."""
    streams, observations = buffer._streams, buffer._observations
    oldest, stack = buffer._rows.read(streams.envs, streams.tail), observations.frame_stack
    history = jnp.minimum(oldest.step, stack.size - 1 if stack else 0)
    return wrap.backward(oldest.obs_slot, history, observations.slots)


@jax.jit
def _count_observations(buffer: Buffer) -> jax.Array:
    buffer = tables.side_by_side(buffer)
    observations = buffer._observations
    newer = wrap.backward(observations.newest_slot, _first_observation(buffer), observations.slots)
    return jnp.where(buffer._streams.size > 0, newer + 1, 0)


@functools.partial(jax.jit, static_argnames="table")
def _read(store: Any, env: jax.Array, place: jax.Array, table: str) -> Table:
    store = tables.side_by_side(store)
    streams, priorities = store._streams, store._priorities
    if table == "starts":
        slot = store._starts.slot_of(env, place)
        return {"item": wrap.backward(slot, streams.tail[env], streams.length)}
    if table == "observations":
        frames = store._observations.frames
        slot = wrap.forward(_first_observation(store)[env], place, frames.length)
        return tables.to_columns(obs=frames.read(env, slot))

    slot, columns = streams.slot_at(env, place), {}
    if priorities is not None:
        gate = priorities.gate
        columns["mass"] = gate.masses.read(env, slot) if gate else priorities.tree.get(env, slot)
    if isinstance(store, Ring):
        return columns | tables.to_columns(item=store._items.read(env, slot))
    row = store._rows.read(env, slot)._asdict()
    first, slots = _first_observation(store)[env], store._observations.slots
    columns["observation"] = wrap.backward(row.pop("obs_slot"), first, slots)
    action, extras = store._action.read(env, slot), store._extras.read(env, slot)
    return columns | row | tables.to_columns(action=action, extras=extras)
