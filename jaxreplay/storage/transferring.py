"""Copies transitions from one buffer or ring to an empty one of another size, for `resize`.

The transitions are written by `append`, as any others are. The functions here carry over what
`append` could not work out from the transitions alone: the step numbers and earlier frames of
episodes whose start is gone, the exact priorities, and the numbers that validation splits use.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.keys import keys_from_data
from jaxreplay.checks.scalars import is_key
from jaxreplay.chunks import rows_per_chunk
from jaxreplay.runtime.indexing import wrap_backward
from jaxreplay.runtime.placement import Partition, is_pinned, placed_like
from jaxreplay.storage.appending import append
from jaxreplay.storage.layout.packing import encode
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.parts.streams import Slots, Streams
from jaxreplay.storage.reading import Cursor
from jaxreplay.storage.scanning import scan
from jaxreplay.storage.store import Buffer, Store, compiled

Integers = npt.NDArray[np.int64]


def device_of(store: Store) -> Any:
    """Returns the `device` argument with which `init` would put a buffer where `store` is."""
    sizes = store._streams.size
    if store._shards is not None:
        mesh = getattr(sizes.sharding, "mesh", store._shards.mesh)
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(store._shards.axis_name))
    return next(iter(sizes.devices())) if is_pinned(sizes) and len(sizes.devices()) == 1 else None


def step_numbers(buffer: Buffer) -> Integers:
    """Returns every transition's step number, by environment and then from oldest to newest."""
    steps = np.zeros(np.asarray(buffer._streams.size).sum(dtype=np.int64), np.int64)
    for positions, chunk in scan(buffer, Cursor.step):
        steps[positions] = chunk
    return steps


def transfer(
    old: Any,
    new: Any,
    positions: Integers,
    closes: npt.NDArray[np.bool_],
    first_steps: Integers,
    same_envs: bool,
) -> Any:
    """Fills `new`, which is empty and is donated, with transitions from `old`.

    Args:
        old: The buffer or ring to read.
        new: A buffer or ring that stores the same fields.
        positions: `[time, num_envs]`, the position in `old` of each transition to add, as `scan`
            numbers them. An environment with fewer transitions ends with entries of -1.
        closes: `[time, num_envs]`, true where the episode's next step does not follow.
        first_steps: `[num_envs]`, the step number of each environment's first transition.
        same_envs: Whether each environment gets the newest transitions of the same environment.
    """
    spec = Metadata(old).spec
    new = _prepare(old, new, (positions >= 0).sum(0), first_steps, same_envs)
    if isinstance(old, Buffer) and first_steps.any():
        stack = Metadata(old).frame_stack
        firsts = np.where(first_steps > 0, positions[0], -1)
        history = _gather(old, _read_history, [spec.obs] * (stack.size if stack else 1), firsts)
        new = _write_history(new, history, first_steps.astype(np.int32), donate=True)
    rows = rows_per_chunk(size_of(spec))
    length = max(min(rows // positions.shape[1], Metadata(new).capacity_per_env), 1)
    for start in range(0, len(positions), length):
        # Padding gives the last chunk the shape of the others, so that it needs no compiling.
        padding = (0, max(start + length - len(positions), 0)), (0, 0)
        chunk = np.pad(positions[start : start + length], padding, constant_values=-1)
        steps, priority, cut = _gather(old, _read_steps, spec, chunk)
        if isinstance(old, Buffer):
            goes_on = ~(steps.terminated | steps.truncated)
            cut |= np.pad(closes[start : start + length], padding) & goes_on
            steps = steps.replace(truncated=steps.truncated | cut)
        # Waiting keeps chunks from piling up in memory when reading is faster than writing.
        written = steps, chunk >= 0, priority, cut
        new = jax.block_until_ready(_write_steps(new, written, donate=True))
    if same_envs and (starts := new._starts) is not None:
        position = _position(old._starts.streams, starts.streams, np.asarray(starts.streams.size))
        new = _move_starts(new, position, donate=True)
    if old._priorities is None:
        return new
    envs = new._streams.num_envs
    return _with_priority_settings(
        new,
        options=np.tile(np.asarray(old._priorities.options)[0], (envs, 1)),
        largest=np.full(envs, np.asarray(old._priorities.largest).max()),
    )


def _prepare(old: Any, new: Any, counts: Integers, first_steps: Integers, same_envs: bool) -> Any:
    """Sets the counters of the empty buffer or ring `new`, before anything is added to it."""
    envs = new._streams.num_envs
    position = _position(old._streams, new._streams, counts)
    new = new.replace(_streams=new._streams.replace(**position))
    if (starts := new._starts) is not None:
        # `phase` counts steps modulo the period, so this keeps the same transitions as starts.
        phase = first_steps
        if starts.rule.cross_episodes:
            phase = np.asarray(old._starts.phase) - counts if same_envs else 0 * counts
        phase = placed_like(starts.phase, phase % starts.rule.period)
        new = new.replace(_starts=starts.replace(phase=phase))
    if new._priorities is not None:
        # The old priorities already have `epsilon`, `floor` and `alpha` applied. With alpha = 1 and
        # the other two 0, `append` stores them as they are.
        new = _with_priority_settings(new, options=np.tile([1.0, 0.0, 0.0], (envs, 1)))
    return new


def _position(old: Streams, new: Streams, counts: Integers) -> dict[str, jax.Array]:
    """Returns the `lap` and `tail` at which `new` must store the newest `counts` entries of `old`.

    With the same environments, each entry then keeps its side of any validation split.
    """
    oldest_id = np.zeros_like(counts)
    if old.num_envs == new.num_envs:
        oldest_id = np.asarray(old.oldest_id, np.int64) + np.asarray(old.size) - counts
    return placed_like({"lap": new.lap, "tail": new.tail}, new.position_after(old, oldest_id))


@compiled(position=Partition.ENVS, returns=Partition.ENVS)
def _move_starts(store: Any, position: dict[str, jax.Array]) -> Any:
    """Rotates each environment's queue of starts, so that it begins at `position`."""
    starts = store._starts
    moved = starts.streams.replace(**position)
    env, rank = moved.envs[None], jnp.arange(moved.capacity_per_env, dtype=jnp.int32)[:, None]
    at = Slots(moved.slot_at(env, rank), rank < moved.size[None])
    slots = starts.slots and starts.slots.write(at, starts.slot_at(env, rank))
    return store.replace(_starts=starts.replace(streams=moved, slots=slots))


def _with_priority_settings(store: Any, **settings: Any) -> Any:
    like = {name: getattr(store._priorities, name) for name in settings}
    return store.replace(_priorities=store._priorities.replace(**placed_like(like, settings)))


def _gather(
    store: Store, read: Callable[[Cursor], PyTree], spec: PyTree, positions: Integers
) -> PyTree:
    """Returns what `read` gives at `positions`, as NumPy arrays. A -1 gets arbitrary values."""
    wanted = np.unique(positions[positions >= 0])
    found, chunks = zip(*scan(store, read, spec, wanted), strict=True)
    order = np.concatenate(found).argsort()[wanted.searchsorted(positions)]
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *chunks)
    return jax.tree.map(operator.itemgetter(order), joined)


def _read_steps(at: Cursor) -> tuple[PyTree, jax.Array | None, jax.Array | None]:
    """Returns the transitions as they were added, their `priority ** alpha`, and `Header.cut`."""
    priorities, slot = at._store._priorities, jnp.where(at.valid, at._slot, 0)
    priority = priorities and priorities.scaled_priorities(at._env, slot)
    cut = at.header().cut if isinstance(at._store, Buffer) else None
    return _without_keys(at.as_added()), priority, cut


def _read_history(at: Cursor) -> PyTree:
    """Returns the frames of each transition's stack along axis 1, ending with its own `obs`."""
    observations, header = at._store._observations, at.header()
    size = observations.frame_stack.size if observations.frame_stack else 1
    age = jnp.minimum(jnp.arange(size - 1, -1, -1, dtype=jnp.int32)[None], header.step[:, None])
    slot = wrap_backward(header.obs_slot[:, None], age, observations.slots)
    return _without_keys(observations.frames.read(at._env, slot))


@compiled(history=Partition.ENVS, steps=Partition.ENVS, returns=Partition.ENVS)
def _write_history(buffer: Buffer, history: PyTree, steps: jax.Array) -> Buffer:
    """Puts an empty buffer in the middle of an episode, in each environment where `steps > 0`."""
    observations = buffer._observations
    history = _with_keys(history, observations.frames.spec)
    size = observations.frame_stack.size if observations.frame_stack else 1
    slot = jax.lax.broadcasted_iota(jnp.int32, (size, len(steps)), 0)
    frames = observations.frames.write(
        Slots(slot, jnp.broadcast_to(steps[None] > 0, slot.shape)),
        jax.tree.map(lambda leaf: jnp.swapaxes(encode(leaf), 0, 1), history),
    )
    observations = observations.replace(
        frames=frames,
        newest_slot=jnp.full_like(observations.newest_slot, size - 1),
        newest=jax.tree.map(lambda leaf: leaf[:, -1], history),
    )
    return buffer.replace(_observations=observations, _episode_steps=steps)


@compiled(written=Partition.ENVS_AFTER_TIME, returns=Partition.ENVS)
def _write_steps(store: Any, written: tuple[Any, ...]) -> Any:
    """Appends steps. `written` has the arguments of `append`, always with an environment axis."""
    arguments = _with_keys(written[0], Metadata(store).spec), *written[1:]
    if store.num_envs is None:
        arguments = jax.tree.map(lambda leaf: leaf[:, 0], arguments)
    return append(store, *arguments)


def _without_keys(tree: PyTree) -> PyTree:
    """Replaces PRNG keys, for which NumPy has no dtype, with their integers."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x.dtype) else x, tree)


def _with_keys(tree: PyTree, spec: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, s: keys_from_data(x, s.dtype) if is_key(s.dtype) else x, tree, spec
    )
