"""Copies a buffer or ring into one with another capacity or another number of environments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxreplay.algorithms.resize_plan import Plan, lay_out, plan_episodes, plan_items
from jaxreplay.aliases import Device, PyTree
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.scalars import is_key, keys_from_data
from jaxreplay.chunks import rows_per_chunk
from jaxreplay.core.create import check_capacity, init, init_ring
from jaxreplay.core.size import stats
from jaxreplay.storage.observations import USUAL_EPISODE_LENGTH, readable_slots_for
from jaxreplay.storage.packing import encode
from jaxreplay.storage.read import BufferCursor, Cursor, check_scannable, scan
from jaxreplay.storage.slots import Slots, Streams
from jaxreplay.storage.store import Buffer, BufferOrRing, Pool, Store, compiled
from jaxreplay.storage.write import append
from jaxreplay.xla.indexing import wrap_backward
from jaxreplay.xla.sharding import Partition, is_pinned, placed_like

Integers = npt.NDArray[np.int64]


def resize(
    buffer: BufferOrRing,
    *,
    capacity: int | None = None,
    num_envs: int | None = None,
    min_episode_length: int | None = None,
    device: Device | None = None,
) -> BufferOrRing:
    """Returns a copy of a buffer or ring with another capacity or number of environments.

    The copy has the newest transitions that fit. Each keeps its priority, its whole frame stack and
    its step number, which is its position in its episode. The copy's other options are those of
    `buffer`. Indices that were sampled from `buffer` do not refer to anything in the copy, and the
    counters in `stats` start again from 0.

    With the same number of environments, each environment keeps its own transitions, and its
    running episode goes on when you add the next step. Each transition also keeps its side of any
    `validation_split`.

    With another number, whole episodes are spread over the new environments, whose sizes may be
    uneven. An episode is cut only if the capacity is so tight that `resize` finds no way to keep
    all episodes whole. The step before a cut is marked as truncated, and so is the last step of a
    running episode. Such a part never counts as a whole episode, in `episodes`, in `locate` or with
    `Starts(episodes=True)`.

    You cannot call `resize` inside `jit`. It leaves `buffer` unchanged, and needs memory for both
    buffers.

    Args:
        buffer: A `Buffer` or a `Ring`. A `Pool` cannot be resized.
        capacity: The new total number of transitions, which is rounded up to a multiple of the
            number of environments. By default, the capacity stays the same.
        num_envs: The new number of environments. By default, it stays the same.
        min_episode_length: The shortest episode length to reserve memory for, as in `init`. By
            default, the copy reserves as many observations for each transition as `buffer` does,
            or more if the episodes need them in their new environments. If you enlarge a buffer
            that is exactly full, as a dataset's is, the default is that of `init`. A ring has no
            such option.
        device: The `jax.Device` or `NamedSharding` for the copy, as in `init`. By default, the copy
            is placed as `buffer` is.

    Returns:
        The new `Buffer` or `Ring`.

    Raises:
        ValueError: A transition would lose its step number and its frame stack. An environment can
            store only one episode whose first steps are missing, so you cannot merge environments
            that have each overwritten the start of an episode, and a full buffer may need a little
            more capacity to get more environments. The message says what would work.

    Example:
        >>> t = jnp.arange(6)
        >>> steps = jrp.Transition(t, t, jnp.ones(6), t % 3 == 2, t < 0, t + 1)
        >>> buffer = jrp.extend(jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 6), steps)
        >>> jrp.peek(jrp.resize(buffer, capacity=4)).data.obs.tolist()
        [2, 3, 4, 5]
        >>> jrp.peek(jrp.resize(buffer, num_envs=2)).data.obs.T.tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    if isinstance(buffer, Pool):
        raise TypeError(
            "resize keeps the newest data, but a pool's items have no order in time. A pool keeps "
            "the capacity that you gave to init_pool."
        )
    check_scannable("resize", buffer)
    if min_episode_length is not None and not buffer._has_episodes:
        raise ValueError("A ring has no episodes, so resize takes no min_episode_length for it.")
    capacity = buffer.capacity if capacity is None else capacity
    num_envs = buffer.num_envs if num_envs is None else num_envs
    num_envs, capacity_per_env = check_capacity(capacity, num_envs)
    sizes, envs = np.asarray(stats(buffer).sizes, np.int64).reshape(-1), num_envs or 1
    same_envs, first_steps = envs == len(sizes), np.zeros(envs, np.int64)
    options = buffer._options | {"capacity": capacity, "num_envs": num_envs}
    options["device"] = _device_of(buffer) if device is None else device
    if isinstance(buffer, Buffer):
        steps = _step_numbers(buffer)
        plan = plan_episodes(sizes, steps, envs, capacity_per_env)
        first_steps[:] = [steps[own[0].start] if own else 0 for own in plan]
        # A reader of datasets leaves a buffer exactly full, with room for just its own episodes.
        is_dataset = sizes.sum() == buffer.capacity and not stats(buffer).overwritten
        if min_episode_length is None and not (is_dataset and capacity > buffer.capacity):
            min_episode_length = _min_episode_length_for(buffer, plan, capacity_per_env)
        new: Any = init(buffer._spec, **options | {"min_episode_length": min_episode_length})
    else:
        plan = plan_items(sizes, envs, capacity_per_env, buffer._starts is not None)
        new = init_ring(buffer._spec, **options)
    positions, closes = lay_out(plan)
    return _transfer(buffer, new, positions, closes & (not same_envs), first_steps, same_envs)


def _min_episode_length_for(old: Buffer, plan: Plan, capacity_per_env: int) -> int:
    """Returns the old `min_episode_length`, lowered until the pieces' observations fit."""

    def slots(min_episode_length: int) -> int:
        return readable_slots_for(old._capacity_per_env, min_episode_length)

    # A buffer does not record the value, and in a small buffer several values give the same shapes.
    length = old._min_episode_length
    if length > 1 and slots(length) == slots(USUAL_EPISODE_LENGTH):
        length = USUAL_EPISODE_LENGTH
    # A piece needs one observation for each step, and a final one. `init` allocates
    # `capacity_per_env + 1` observations, and one more for every `min_episode_length` steps.
    needed = max(sum(piece.length + 1 for piece in own) for own in plan)
    if needed <= readable_slots_for(capacity_per_env, length):
        return length
    return (capacity_per_env - 1) // (needed - capacity_per_env - 1)


def _device_of(store: Store) -> Any:
    """Returns the `device` argument with which `init` would put a buffer where `store` is."""
    sizes = store._streams.size
    if store._shards is not None:
        mesh = getattr(sizes.sharding, "mesh", store._shards.mesh)
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(store._shards.axis_name))
    return next(iter(sizes.devices())) if is_pinned(sizes) and len(sizes.devices()) == 1 else None


def _step_numbers(buffer: Buffer) -> Integers:
    """Returns every transition's step number, by environment and then from oldest to newest."""
    steps = np.zeros(np.asarray(buffer._streams.size).sum(dtype=np.int64), np.int64)
    for positions, chunk in scan(buffer, BufferCursor.step):
        steps[positions] = chunk
    return steps


def _transfer(
    old: Any,
    new: Any,
    positions: Integers,
    closes: npt.NDArray[np.bool_],
    first_steps: Integers,
    same_envs: bool,
) -> Any:
    """Fills `new`, which is empty and is donated, with transitions from `old`.

    They are written by `append`, as any others are. The rest of this file carries over what
    `append` cannot work out: the step numbers and earlier frames of episodes whose start is gone,
    the exact priorities, and the numbers that validation splits use.

    `positions` is `[time, num_envs]`, is numbered as `scan` does, and is padded with -1. `closes`
    is true where the episode's next step does not follow. `first_steps` has the step number of each
    environment's first transition. `same_envs` says whether each environment keeps its own data.
    """
    spec = old._spec
    new = _prepare(old, new, (positions >= 0).sum(0), first_steps, same_envs)
    if first_steps.any():
        stack = old._frame_stack
        firsts = np.where(first_steps > 0, positions[0], -1)
        history = _gather(old, _read_history, [spec.obs] * (stack.size if stack else 1), firsts)
        new = _write_history(new, history, first_steps.astype(np.int32), donate=True)
    rows = rows_per_chunk(size_of(spec))
    length = max(min(rows // positions.shape[1], new._capacity_per_env), 1)
    for start in range(0, len(positions), length):
        # Padding gives the last chunk the shape of the others, so that it needs no compiling.
        padding = (0, max(start + length - len(positions), 0)), (0, 0)
        chunk = np.pad(positions[start : start + length], padding, constant_values=-1)
        steps, priority, cut = _gather(old, _read_steps, spec, chunk)
        if cut is not None:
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
    store: Store, read: Callable[[Any], PyTree], spec: PyTree, positions: Integers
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
    cut = at.header().cut if isinstance(at, BufferCursor) else None
    return _without_keys(at.as_added()), priority, cut


def _read_history(at: BufferCursor) -> PyTree:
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
    arguments = _with_keys(written[0], store._spec), *written[1:]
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
