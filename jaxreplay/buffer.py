"""Making a buffer."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.capacity import check_capacity, check_prioritized
from jaxreplay.checks.transitions import describe_example
from jaxreplay.frame_stack import FrameStack, stacked_leaves
from jaxreplay.placement import check_device, place, platform_of
from jaxreplay.prioritized import Prioritized
from jaxreplay.records import PyTree, Transition
from jaxreplay.starts import Starts
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.layout import Layout, name_contents
from jaxreplay.storage.observations import Observations, slots_for, window_for
from jaxreplay.storage.rows import MAX_STEP, Rows
from jaxreplay.storage.state import Buffer, shared_parts


def init(
    example: Transition,
    capacity: int,
    *,
    num_envs: int | None = None,
    frame_stack: FrameStack | None = None,
    priority: Prioritized | None = None,
    min_episode_length: int | None = None,
    starts: Starts | None = None,
    device: Any = None,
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
        starts: Limits draws to eligible starts, such as those of full sequences.
        device: A `jax.Device` to live on; or a `NamedSharding` such as `NamedSharding(mesh,
            jax.P("envs"))`, to spread the environments over that mesh axis.

    Example:
        >>> obs = jax.ShapeDtypeStruct((84, 84), jnp.uint8)
        >>> example = jrp.Transition(obs, 0, 0.0, False, False, obs)
        >>> buffer = jrp.init(example, 1000, num_envs=16, frame_stack=jrp.FrameStack(4))
        >>> buffer.capacity
        1008
    """
    spec = describe_example(example)
    envs, length = check_capacity(capacity, num_envs)
    if frame_stack is not None:
        _check_frame_stack(frame_stack, spec.obs, length, envs)
    if min_episode_length is None:
        min_episode_length = 1 if frame_stack is None and _bytes(spec.obs) < 1024 else 16
    window = window_for(length, options.whole_number("min_episode_length", min_episode_length))
    shards = check_device(device, num_envs, length * envs)
    own_envs = envs // (shards.count if shards else 1)
    _check_addressable(length * envs, (slots_for(window, frame_stack) + 1) * own_envs)
    if starts is not None:
        _check_starts(starts, frame_stack, length, envs)
    layout = Layout.for_platform(platform_of(device), length)
    if priority is not None:
        priority = check_prioritized(priority, own_envs, length, layout.fan_out)
    contents = name_contents(spec, envs, length, window, frame_stack, starts)
    mark = layout.mark(contents, spec, priority is not None)

    def allocate(priority: Prioritized | None) -> Buffer:
        return Buffer(
            **shared_parts(own_envs, length, layout, mark, priority, starts),
            _rows=Rows.allocate(spec.reward, own_envs, length, layout),
            _observations=Observations.allocate(spec.obs, own_envs, window, frame_stack, layout),
            _action=Columns.allocate(spec.action, own_envs, length, layout),
            _extras=Columns.allocate(spec.extras, own_envs, length, layout),
            _episode_steps=jnp.zeros(own_envs, jnp.int32),
            _has_env_axis=num_envs is not None,
        )

    return place(allocate, priority, device, shards)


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


def _check_starts(starts: Any, frame_stack: FrameStack | None, length: int, num_envs: int) -> None:
    if not isinstance(starts, Starts):
        raise TypeError(f"starts must be a Starts, such as Starts(length=80), got {starts!r}.")
    window = starts.burn_in + starts.length
    if window > length:
        raise ValueError(
            f"capacity leaves each environment {length} transitions, too few for the window of "
            f"{window} that starts asks for. Raise capacity to at least {window * num_envs}."
        )
    if starts.full_stack and frame_stack is None:
        raise ValueError("starts has full_stack=True, but init was given no frame_stack.")
    if max(window + (frame_stack.size if frame_stack else 0), starts.period) > MAX_STEP:
        raise ValueError(f"{starts} is past the limit of 2**29 - 1 steps for a window or period.")


def _check_addressable(capacity: int, observation_slots: int) -> None:
    if observation_slots > options.INT32_MAX:
        raise ValueError(
            f"capacity {capacity:,} needs {observation_slots:,} observation slots, and an int32 "
            f"index can address 2**31 - 1. Lower capacity, or raise min_episode_length."
        )
