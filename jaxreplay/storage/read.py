"""The interface through which samplers and views read a buffer or ring.

A sampler chooses which transitions to draw. It uses `Ranked` to count them and to turn its choices
into an `Index`. A view, such as an n-step return, reads the data for an `Index`. It does so through
a `Cursor`.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from typing_extensions import Self

from jaxreplay.aliases import ArrayOrNone, PyTree
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.scalars import is_traced
from jaxreplay.chunks import rows_per_chunk
from jaxreplay.records import Draw, Index, Transition
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.headers import Header
from jaxreplay.storage.store import Store, check_store, compiled
from jaxreplay.xla.barriers import (
    after,
    materialize,
    materialize_on_accelerator,
    materialize_on_cpu,
)
from jaxreplay.xla.indexing import count_at_most, wrap_backward, wrap_forward
from jaxreplay.xla.sharding import Partition, vary_with

# For up to this many consecutive steps, `Cursor.window` lets XLA repeat the lookup of a
# transition's position at each step. For more steps, it forces a CPU to do the lookup once.
_SHORT_WINDOW = 4


class Ranked:
    """Numbers each environment's transitions by *rank*: from 0, oldest first.

    With `drawable`, only those that the `Starts` option allows are numbered. `newest` then keeps
    only that many of each environment's newest.
    """

    def __init__(self, store: Store, *, drawable: bool, newest: jax.Array | None = None) -> None:
        self._streams, self._starts = store._streams, store._starts if drawable else None
        self._counted = store._streams if self._starts is None else self._starts.streams
        self.sizes = self._counted.size  # [num_envs]: how many transitions are numbered
        self._older = None  # [num_envs]: the number of older transitions that `newest` excludes
        if newest is not None:
            self._older = self.sizes - jnp.clip(newest, 0, self.sizes)
            self.sizes -= self._older

    def index(self, env: jax.Array, rank: jax.Array, valid: jax.Array) -> Index:
        """Returns the `Index` of transition number `rank` of `env`, or of none if not `valid`."""
        rank = rank if self._older is None else rank + self._older[env]
        slot = (self._starts or self._streams).slot_at(env, rank)
        return self._streams.index(env, slot, valid)

    def identify_oldest(self) -> tuple[jax.Array, jax.Array]:
        """Returns numbers for each environment and its oldest transition, for a validation split.

        The first is unique across devices. The second counts up by one for each later transition,
        modulo 2**32, and a transition keeps its number when older ones are removed.
        """
        streams = self._counted
        serial = streams.oldest_id
        serial = serial if self._older is None else serial + self._older.astype(jnp.uint32)
        return streams.envs + streams.first_env, serial


@dataclasses.dataclass(frozen=True)
class Cursor:
    """Points at a batch of transitions in a store, and reads their data.

    Whatever it reads has the leading axes `valid.shape`, and is zeros where `valid` is false. In a
    ring, all of an environment's items count as one episode.
    """

    valid: jax.Array
    _store: Any
    # If the cursor covers several consecutive steps, `_env` has length 1 on the time axis, because
    # the steps share an environment.
    _env: jax.Array
    _slot: jax.Array
    _rank: jax.Array
    # Whether XLA may merge each read into the operation that uses its result. That is faster when
    # consecutive steps are read.
    _fused: bool = False

    @classmethod
    def at(cls, store: Store, index: Index, *, fused: bool = False) -> Self:
        """Returns a cursor at `index`, which is not `valid` where the index is stale."""
        env, slot, rank, valid = store._streams.locate(index)
        kind: Any = BufferCursor if store._has_episodes else cls
        return kind(valid, store, env, slot, rank, fused)

    def window(self, before: int, length: int, *, fused: bool = False) -> Self:
        """Returns a cursor over `before + length` consecutive steps around each transition.

        The steps lie along a new axis 0, with the original transition at position `before`. A step
        is valid if it is stored, even if it belongs to another episode. Pass `fused=True` if
        observations or items will be read at every step. XLA may then merge each read into the
        operation that uses it, which is faster for data that is adjacent in memory.
        """
        streams = self._store._streams
        steps = np.arange(-before, length, dtype=np.int32).reshape(-1, *[1] * self.valid.ndim)
        # `end` counts the stored steps from this transition to its environment's newest. An offset
        # in `steps` must be below `end` to be valid. An invalid transition gets `-before`, so that
        # all its offsets fail this test.
        end = jnp.where(self.valid, streams.size[self._env] - self._rank, -before)
        env, slot, rank, end = (x[None] for x in (self._env, self._slot, self._rank, end))
        if len(steps) > _SHORT_WINDOW:
            # `materialize_on_cpu` computes env, slot, rank and end once. Otherwise XLA would
            # recompute them for each of the steps.
            env, slot, rank, end = materialize_on_cpu(jnp.stack([env, slot, rank, end]))
        stored = (-rank <= steps) & (end > steps)
        # `wrap_forward` needs offsets of at least 0. `%` turns a negative offset into the positive
        # offset that reaches the same slot.
        slot = wrap_forward(
            slot, jnp.asarray(steps % streams.capacity_per_env), streams.capacity_per_env
        )
        slot = jnp.where(stored, slot, streams.capacity_per_env)
        return type(self)(stored, self._store, env, slot, rank + steps, fused)

    def only(self, keep: jax.Array) -> Self:
        """Returns a cursor at the same transitions that is also invalid where `keep` is false."""
        valid, blank = self.valid & keep, self._store._capacity_per_env
        return dataclasses.replace(self, valid=valid, _slot=jnp.where(valid, self._slot, blank))

    def moved(self, steps: jax.Array) -> Self:
        """Returns a cursor that is `steps` later, or earlier if `steps` is negative.

        The caller must ensure that the target is stored wherever this cursor is valid.
        """
        capacity_per_env = self._store._capacity_per_env
        slot = wrap_forward(
            self._slot, jnp.where(steps < 0, steps + capacity_per_env, steps), capacity_per_env
        )
        return dataclasses.replace(self, _slot=slot, _rank=self._rank + steps).only(self.valid)

    def index(self) -> Index:
        return self._store._streams.index(self._env, self._slot, self.valid)

    def env(self) -> jax.Array:
        """Returns each transition's environment, numbered across all devices."""
        return jnp.where(self.valid, self._env + self._store._streams.first_env, 0)

    def age(self) -> jax.Array:
        """Returns the number of newer transitions in each transition's environment."""
        return jnp.where(self.valid, self._store._streams.size[self._env] - 1 - self._rank, 0)

    def priority(self) -> jax.Array:
        """Returns each transition's priority on the user's scale, before the exponent `alpha`."""
        priorities = self._store._priorities
        scaled_priority = priorities.scaled_priorities(
            self._env, jnp.where(self.valid, self._slot, 0)
        )
        # `materialize_on_accelerator` makes the read above happen once, now. Otherwise a GPU may
        # repeat it after a priority update, and copy all priorities to keep their old values.
        scaled_priority = materialize_on_accelerator(scaled_priority)
        return jnp.where(self.valid, priorities.priority_of(scaled_priority), 0)

    def score(self) -> jax.Array:
        score = self._store._scores.get(self._env, jnp.where(self.valid, self._slot, 0))
        # `materialize` makes the read happen once, now. Otherwise XLA may repeat it after a later
        # write, and copy all scores to keep their old values.
        return jnp.where(self.valid, materialize(score), 0)

    def items(self, *indices: Index) -> tuple[Any, ...]:
        """Returns the items and the `indices`. A later write at those waits for this read."""
        return _wait_for_read(self.as_added(), indices)

    def weights(self, drawn: Draw) -> dict[str, ArrayOrNone]:
        """Returns the draw's `weight` and `probability`, set to 0 where the cursor is invalid."""
        given = {"weight": drawn.weight, "probability": drawn.probability}
        return jax.tree.map(lambda values: jnp.where(self.valid, values, 0), given)

    def as_added(self) -> PyTree:
        """Returns the data in the form in which it was added, so frames are not stacked."""
        return self._store._items.read(self._env, self._slot, self._fused)

    def reaches(self, steps: jax.Array) -> jax.Array:
        """Returns whether the step that is `steps` away is stored, and is in the same episode."""
        return self._moved_if_stored(steps).valid

    def preceding(self) -> jax.Array:
        """Returns the number of earlier stored steps in each transition's episode."""
        return jnp.where(self.valid, self._rank, 0)

    def remaining(self) -> jax.Array:
        """Returns the number of later stored steps in each transition's episode."""
        return self.age()

    def step(self) -> jax.Array:
        """Returns each transition's position in its episode, counted from 0."""
        return self.preceding()

    def ends_episode(self) -> jax.Array:
        """Returns whether each transition is the last of its episode, and not just of a part."""
        return jnp.zeros_like(self.valid)

    def _moved_if_stored(self, steps: jax.Array) -> Self:
        return self.only((-self._rank <= steps) & (steps <= self.age())).moved(steps)


class BufferCursor(Cursor):
    """A cursor on a `Buffer`, which can also read a transition's fields and find its episode.

    Step numbers and flags share an array with the rewards. `materialize_on_accelerator` makes each
    read of them happen at once, or a GPU would copy the array to repeat it after a reward update.
    """

    def header(self) -> Header:
        """Returns each transition's reward, flags, step number and the slot of its `obs`."""
        rows = self._store._rows
        header = rows.read(self._env, self._slot_in(rows.words), self._fused)
        if not self._fused:
            return header
        frames = self._store._observations.frames
        return header._replace(obs_slot=frames.prefetched(self._env, header.obs_slot))

    def obs(self, header: Header, later: jax.Array | int | None = None) -> PyTree:
        """Returns each transition's `obs`, with frames stacked if the buffer has a `FrameStack`.

        `header` must be the result of `self.header()`, which says where each `obs` is stored. With
        `later=k`, the result is the observation k steps later, so `later=1` gives `next_obs`. The
        episode must not end before those k steps are over.
        """
        observations, slot, step = self._store._observations, header.obs_slot, header.step
        if later is not None:
            slot, step = wrap_forward(slot, later, observations.slots), step + later
        return observations.read(self._env, slot, step, self.valid, self._fused)

    def action(self) -> PyTree:
        actions = self._store._action
        return actions.read(self._env, self._slot_in(actions), self._fused)

    def _slot_in(self, columns: Columns) -> jax.Array:
        """Returns the slots to read, which for a fused read a CPU has loaded into its cache.

        Each field has its own prefetch, so that XLA drops it if the program never uses the field.
        """
        return columns.prefetched(self._env, self._slot) if self._fused else self._slot

    def extras(self, *indices: Index) -> tuple[Any, ...]:
        """Returns the extras and the `indices`. A later write at those waits for this read."""
        return _wait_for_read(self._store._extras.read(self._env, self._slot), indices)

    def as_added(self) -> PyTree:
        store, env, slot = self._store, self._env, self._slot
        header, frames = self.header(), store._observations
        obs, next_obs = (
            frames.read_frames(env, jnp.where(self.valid, obs_slot, frames.slots))
            for obs_slot in (header.obs_slot, wrap_forward(header.obs_slot, 1, frames.slots))
        )
        outcome = header.reward, header.terminated, header.truncated
        extras = store._extras.read(env, slot)
        return Transition(obs, self.action(), *outcome, next_obs, extras, header.discount)

    def step(self) -> jax.Array:
        return materialize_on_accelerator(self.header().step)

    def ends_episode(self) -> jax.Array:
        # The two flags are enough, because `add` marks the step before an unflagged reset.
        header: Any = self.header()
        return materialize_on_accelerator((header.terminated | header.truncated) & ~header.cut)

    def preceding(self) -> jax.Array:
        return materialize_on_accelerator(jnp.minimum(self.header().step, self._rank))

    def reaches(self, steps: jax.Array) -> jax.Array:
        # Transitions that are k steps apart in one episode have observations exactly k slots apart.
        # Across episodes the distance is more, because a final observation takes an extra slot.
        there = self._moved_if_stored(steps)
        apart = jnp.sign(steps) * (there.header().obs_slot - self.header().obs_slot)
        apart = jnp.where(apart < 0, apart + self._store._observations.slots, apart)
        return materialize_on_accelerator(there.valid & (apart == jnp.abs(steps)))

    def remaining(self) -> jax.Array:
        # This is a binary search for the largest number of steps that passes the test of `reaches`.
        capacity, obs_slots = self._store._capacity_per_env, self._store._observations.slots
        bits, first, newer = (capacity - 1).bit_length(), self.header().obs_slot, self.age()

        def try_bit(done: jax.Array, known: jax.Array) -> jax.Array:
            k = jnp.minimum(known + (jnp.int32(2**bits // 2) >> jnp.int32(done)), newer)
            header = self._store._rows.read(self._env, wrap_forward(self._slot, k, capacity))
            return jnp.where(wrap_backward(header.obs_slot, first, obs_slots) == k, k, known)

        none = vary_with(jnp.zeros_like(first), first)
        return jax.lax.fori_loop(jnp.int32(0), bits, try_bit, none)


def _wait_for_read(read: PyTree, indices: tuple[Index, ...]) -> tuple[Any, ...]:
    """Returns `(read, *indices)` unchanged, but makes the indices depend on the data `read`.

    A later write at the indices must then wait for the read, so XLA does not copy the buffer.
    """
    # `materialize_on_accelerator` computes `read` once. Otherwise a GPU could still repeat the read
    # after the write, and copy the stored array to keep its old values.
    read = materialize_on_accelerator(read)
    return read, *(index.replace(_slot=after(index._slot, read)) for index in indices)


def check_scannable(name: str, store: Any, kind: Any = Store) -> None:
    """Raises an error unless this process can read all of `store`. `name` is the caller's name."""
    if isinstance(store, Store):
        if any(map(is_traced, jax.tree.leaves(store))):
            raise TypeError(
                f"{name} runs on the host, so it cannot be called inside jit, scan or vmap. Return "
                f"the buffer from the compiled function, and call {name} on the result."
            )
        if vmapped := store._vmapped_shape:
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
    read: Callable[[Any], PyTree],
    spec: PyTree = None,
    positions: npt.NDArray[np.int64] | None = None,
) -> Iterator[tuple[npt.NDArray[np.int64], PyTree]]:
    """Yields `(positions, read(cursor))` for one chunk of transitions after another, in NumPy.

    A transition's *position* is its number among all stored ones, by environment and then from
    oldest to newest. `positions` may select some, in increasing order. A sharded buffer's chunks do
    not come in order.

    `read` is compiled once for each function object, so define it at the top level of a module.
    `spec` has the shapes of one transition's data, and may be left out if that is small.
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
def _read_chunk(store: Store, position: jax.Array, read: Callable[[Any], PyTree]) -> PyTree:
    """Calls `read` at positions that count from this shard's first one. A -1 is padding."""
    ranked = Ranked(store, drawable=False)
    ends = jnp.cumsum(ranked.sizes, dtype=jnp.int32)
    env = count_at_most(ends, position)
    rank = jnp.maximum(position - (ends - ranked.sizes)[env], 0)
    return read(Cursor.at(store, ranked.index(env, rank, position >= 0)))
