"""Making a buffer, asking what it holds, and emptying it."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.transitions import describe_example
from jaxreplay.compiling import jit_write
from jaxreplay.frame_stack import FrameStack, stacked_leaves
from jaxreplay.prioritized import Prioritized
from jaxreplay.records import PyTree, Stats, Transition
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.observations import Observations, slots_for, window_for
from jaxreplay.storage.priorities import Priorities
from jaxreplay.storage.ring import Rings
from jaxreplay.storage.rows import MAX_STEP, Rows
from jaxreplay.storage.state import Buffer, check_buffer
from jaxreplay.storage.streams import Streams
from jaxreplay.storage.tree import leaves_for


def init(
    example: Transition,
    capacity: int,
    *,
    num_envs: int | None = None,
    frame_stack: FrameStack | None = None,
    priority: Prioritized | None = None,
    min_episode_length: int | None = None,
) -> Buffer:
    """Allocates an empty buffer.

    Args:
        example: One unbatched transition, of arrays or `jax.ShapeDtypeStruct`s. `obs`, `action`
            and `extras` keep their dtypes; rewards are stored in at least float32.
        capacity: Transitions over all environments, rounded up to a multiple of `num_envs`.
            Each environment keeps its newest. Its observations must fit in 2**31 - 1 slots.
        num_envs: The length of the leading axis in `add`. None means there is no such axis.
        frame_stack: Makes reads return stacks of frames.
        priority: Makes draws proportional to priorities, which `update_priorities` sets.
        min_episode_length: Sizes the observation store, since an episode takes one more
            observation than it has steps. The buffer fills to `capacity` whenever episodes are
            at least this long; shorter ones evict old transitions early. With 1 it always fills,
            at twice the memory for observations. The default is 1 for observations under 1 KiB,
            and 16 for larger ones or with `frame_stack`.

    Example:
        >>> obs = jax.ShapeDtypeStruct((84, 84), jnp.uint8)
        >>> example = jrp.Transition(obs, 0, 0.0, False, False, obs)
        >>> buffer = jrp.init(example, 1000, num_envs=16, frame_stack=jrp.FrameStack(4))
        >>> buffer.capacity
        1008
    """
    spec = describe_example(example)
    envs = 1 if num_envs is None else options.whole_number("num_envs", num_envs)
    length = -(-options.whole_number("capacity", capacity) // envs)
    if frame_stack is not None:
        _check_frame_stack(frame_stack, spec.obs, length, envs)
    if min_episode_length is None:
        min_episode_length = 1 if frame_stack is None and _bytes(spec.obs) < 1024 else 16
    window = window_for(length, options.whole_number("min_episode_length", min_episode_length))
    _check_addressable(length * envs, (slots_for(window, frame_stack) + 1) * envs)
    if priority is not None:
        priority = _check_priority(priority, length, envs)
    return Buffer(
        _streams=Streams.empty(envs, length),
        _rows=Rows.allocate(spec.reward, envs, length),
        _observations=Observations.allocate(spec.obs, envs, window, frame_stack),
        _action=Rings.allocate(spec.action, envs, length),
        _extras=Rings.allocate(spec.extras, envs, length),
        _episode_steps=jnp.zeros(envs, jnp.int32),
        _counts=Counts.zeros(envs),
        _priorities=None if priority is None else Priorities.allocate(priority, envs, length),
        _has_env_axis=num_envs is not None,
    )


def size(buffer: Buffer) -> jax.Array:
    """Returns the number of transitions held, over all environments, as an int32 scalar.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> int(jrp.size(jrp.add(jrp.init(step, 8), step)))
        1
    """
    check_buffer(buffer)
    return _size(buffer._streams)


def can_sample(buffer: Buffer, minimum: Any = 1) -> jax.Array:
    """Returns whether the buffer holds at least `minimum` transitions, and at least one.

    `minimum` is a scalar and may be traced. The result is a boolean scalar.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> bool(jrp.can_sample(buffer)), bool(jrp.can_sample(buffer, 2))
        (True, False)
    """
    check_buffer(buffer)
    minimum = options.scalar("minimum", minimum)
    if not options.is_traced(minimum):
        minimum = jnp.uint32(min(math.ceil(minimum), 2**31))
    return _can_sample(buffer._streams, minimum)


def stats(buffer: Buffer) -> Stats:
    """Returns each environment's size, and counts of what has happened since `init`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)  # obs 0 follows next_obs 1
        >>> int(jrp.stats(buffer).breaks)
        1
    """
    check_buffer(buffer)
    return _stats(buffer._streams, buffer._counts)


def clear(buffer: Buffer, *, donate: bool = False) -> Buffer:
    """Returns the buffer emptied. Every index dies, and the next step begins an episode.

    New priorities start from 1 again, while the counts in `stats` go on. `donate` is as in `add`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> int(jrp.size(jrp.clear(jrp.add(jrp.init(step, 8), step))))
        0
    """
    check_buffer(buffer)
    return _clear(buffer, donate=donate)


_size = jax.jit(Streams.total)


@jax.jit
def _can_sample(streams: Streams, minimum: jax.Array) -> jax.Array:
    total = streams.total()
    wide = jnp.float32 if jnp.issubdtype(minimum.dtype, jnp.floating) else jnp.uint32
    return (total > 0) & (total.astype(wide) >= jnp.maximum(minimum, 0).astype(wide))


@jax.jit
def _stats(streams: Streams, counts: Counts) -> Stats:
    return Stats(sizes=streams.size, **counts.totals())


@jit_write
def _clear(buffer: Buffer) -> Buffer:
    return buffer.replace(
        _streams=buffer._streams.retire(buffer._streams.size),
        _episode_steps=jnp.zeros_like(buffer._episode_steps),
        _priorities=buffer._priorities and buffer._priorities.cleared(),
    )


def _bytes(spec: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(spec))


def _check_frame_stack(frame_stack: Any, obs: PyTree, length: int, num_envs: int) -> None:
    if not isinstance(frame_stack, FrameStack):
        raise TypeError(
            f"frame_stack must be a FrameStack, such as FrameStack(4), got {frame_stack!r}."
        )
    stacked_leaves(frame_stack, obs)
    if frame_stack.size > MAX_STEP:
        raise ValueError(f"frame_stack's size {frame_stack.size} is past the limit of 2**29 - 1.")
    if length < frame_stack.size:
        raise ValueError(
            f"capacity leaves each environment {length} transitions, too few for a frame_stack of "
            f"{frame_stack.size}. Raise capacity to at least {frame_stack.size * num_envs}."
        )


def _check_priority(priority: Any, length: int, num_envs: int) -> Prioritized:
    if not isinstance(priority, Prioritized):
        raise TypeError(
            f"priority must be a Prioritized, such as Prioritized(alpha=0.6), got {priority!r}."
        )
    if (leaves := leaves_for(length)[0] * num_envs) > options.INT32_MAX:
        raise ValueError(
            f"capacity {length * num_envs:,} needs a priority tree of {leaves:,} leaves, and an "
            f"int32 index can address 2**31 - 1. Lower capacity."
        )
    return Prioritized(**{name: options.scalar(name, x) for name, x in vars(priority).items()})


def _check_addressable(capacity: int, observation_slots: int) -> None:
    if observation_slots > options.INT32_MAX:
        raise ValueError(
            f"capacity {capacity:,} needs {observation_slots:,} observation slots, and an int32 "
            f"index can address 2**31 - 1. Lower capacity, or raise min_episode_length."
        )
