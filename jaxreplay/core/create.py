"""`init` and `init_ring`, which create an empty buffer or ring."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxreplay.aliases import Device, PyTree
from jaxreplay.checks import arrays, scalars
from jaxreplay.core.validate import describe_example, describe_item
from jaxreplay.options import FrameStack, Prioritized, Starts, stacked_leaves
from jaxreplay.records import Transition
from jaxreplay.storage.headers import MAX_STEP
from jaxreplay.storage.observations import USUAL_EPISODE_LENGTH, readable_slots_for
from jaxreplay.storage.store import Buffer, Ring, empty
from jaxreplay.xla.sharding import as_device


def init(
    example: Transition,
    capacity: int,
    *,
    num_envs: int | None = None,
    frame_stack: FrameStack | None = None,
    priority: Prioritized | None = None,
    min_episode_length: int | None = None,
    starts: Starts | None = None,
    device: Device | None = None,
    differentiable: bool = False,
) -> Buffer:
    """Creates an empty replay buffer for transitions that look like `example`.

    Args:
        example: One transition without a batch axis, which fixes the shapes and dtypes. Its leaves
            are arrays or `jax.ShapeDtypeStruct`s. `obs`, `action` and `extras` keep their dtypes.
            Rewards and discounts are stored as float32, or as float64 if the example's reward is
            float64 and x64 is enabled.
        capacity: The total number of transitions in all environments. It is rounded up to a
            multiple of `num_envs`, and each environment keeps its newest `capacity / num_envs`
            transitions. One device can store at most 2**31 - 1 observations.
        num_envs: The number of parallel environments, which is the length of the leading axis of
            what you pass to `add`. None means one environment and no such axis. The limit is
            2**24.
        frame_stack: A `FrameStack`. You then add single frames, and reads return stacks of frames.
        priority: A `Prioritized`, for prioritized replay. Transitions with higher priorities are
            then sampled more often, and you set the priorities with `update_priorities`.
        min_episode_length: The shortest episode length to reserve memory for. The buffer stores one
            observation for each step, plus each episode's final observation, so short episodes need
            more memory. The buffer fills to `capacity` if all episodes are at least this long, and
            otherwise removes old transitions early. With 1 the buffer always fills, but
            observations take twice the memory. The default is 1. If that costs over 1 GiB more
            than 16 would, and an observation has at least 1 KiB or there is a `frame_stack`, `init`
            raises ValueError and asks you to choose.
        starts: A `Starts`, which restricts sampling to certain steps, such as the steps that begin
            a complete sequence or an episode.
        device: The `jax.Device` to put the buffer on. To divide the environments among the devices
            of a mesh axis, pass a sharding such as `NamedSharding(mesh, PartitionSpec("envs"))`.
            Sharding needs JAX 0.6.2 or later.
        differentiable: Whether gradients flow through stored rewards and discounts, which makes
            reads and writes slower. If this is False, differentiating a stored reward or discount
            raises TypeError. Observations, actions and extras pass gradients without this option.

    Returns:
        An empty `Buffer`.

    Example:
        >>> obs = jax.ShapeDtypeStruct((84, 84), jnp.uint8)
        >>> example = jrp.Transition(obs, 0, 0.0, False, False, obs)
        >>> buffer = jrp.init(example, 1000, num_envs=16, frame_stack=jrp.FrameStack(4))
        >>> buffer.capacity
        1008
    """
    spec = describe_example(example)
    num_envs, capacity_per_env = check_capacity(capacity, num_envs)
    if frame_stack is not None:
        _check_frame_stack(frame_stack, spec.obs, capacity_per_env, num_envs or 1)
    if starts is not None:
        _check_starts(starts, frame_stack, capacity_per_env, num_envs or 1)
    if min_episode_length is None:
        min_episode_length = default_min_episode_length(spec.obs, capacity, num_envs, frame_stack)
    min_episode_length = scalars.whole_number("min_episode_length", min_episode_length)
    priority = check_priority_option(priority)
    differentiable = scalars.switch("differentiable", differentiable)
    return empty(
        Buffer,
        spec,
        num_envs,
        capacity_per_env,
        priority,
        as_device(device),
        min_episode_length,
        frame_stack,
        starts,
        differentiable,
    )


def init_ring(
    example: PyTree,
    capacity: int,
    *,
    num_envs: int | None = None,
    priority: Prioritized | None = None,
    starts: Starts | None = None,
    device: Device | None = None,
) -> Ring:
    """Creates an empty ring, a circular buffer that stores any pytree and does not track episodes.

    Use a ring for on-policy rollouts, queues, and other data that is not a series of transitions.
    `peek` reads a ring in order, and `push` and `pop` use it as a queue. `add`, `extend`, `clear`,
    `size`, `can_sample`, `stats`, `sample`, `draw`, `draw_epoch`, `sequences` and
    `update_priorities` work as they do on a buffer.

    Args:
        example: One item without a batch axis, which fixes the shapes and dtypes. It can be any
            pytree of arrays or `jax.ShapeDtypeStruct`s.
        capacity: The total number of items in all environments. It is rounded up to a multiple of
            `num_envs`.
        num_envs: The number of parallel environments, which is the length of the leading axis of
            what you pass to `add`. None means one environment and no such axis.
        priority: A `Prioritized`, which makes items with higher priorities be sampled more often.
        starts: A `Starts`, which restricts sampling to the items that begin a complete sequence.
            Its `period` is counted from the first item that each environment added.
        device: The `jax.Device` to put the ring on, or a `NamedSharding`. See `init`.

    Returns:
        An empty `Ring`.

    Example:
        >>> ring = jrp.init_ring({"value": 0.0}, capacity=128 * 2, num_envs=2)
        >>> ring = jrp.add(ring, {"value": jnp.array([1.0, 2.0])})
        >>> jrp.peek(ring).data["value"].shape
        (128, 2)
    """
    spec = describe_item(example)
    num_envs, capacity_per_env = check_capacity(capacity, num_envs)
    if starts is not None:
        starts = _without_episodes(starts)
        _check_starts(starts, None, capacity_per_env, num_envs or 1)
    priority, device = check_priority_option(priority), as_device(device)
    return empty(Ring, spec, num_envs, capacity_per_env, priority, device, starts=starts)


def default_min_episode_length(
    obs: PyTree, capacity: Any, num_envs: Any, frame_stack: FrameStack | None
) -> int:
    """Returns 1, or raises ValueError if 1 takes so much memory that the user should choose."""
    num_envs, capacity_per_env = check_capacity(capacity, num_envs)
    safe, compact = (
        readable_slots_for(capacity_per_env, length) * (num_envs or 1) * arrays.size_of(obs)
        for length in (1, USUAL_EPISODE_LENGTH)
    )
    if (frame_stack is not None or arrays.size_of(obs) >= 2**10) and safe - compact > 2**30:
        raise ValueError(
            f"This buffer is large, so you must choose its min_episode_length. With "
            f"min_episode_length=1, it holds its full capacity however short the episodes are, and "
            f"its observations take {arrays.format_bytes(safe)}. If your episodes average at least "
            f"{USUAL_EPISODE_LENGTH} steps, pass min_episode_length={USUAL_EPISODE_LENGTH}, and "
            f"they take {arrays.format_bytes(compact)}."
        )
    return 1


def check_capacity(capacity: Any, num_envs: Any) -> tuple[int | None, int]:
    """Validates both arguments, and returns `num_envs` and the capacity per environment."""
    num_envs, capacity = scalars.num_envs(num_envs), scalars.whole_number("capacity", capacity)
    if capacity > scalars.INT32_MAX:
        raise ValueError(
            f"capacity is {capacity:,}, which is past the limit of 2**31 - 1, the largest int32."
        )
    return num_envs, -(-capacity // (num_envs or 1))


def check_priority_option(priority: Any) -> Prioritized | None:
    if priority is None:
        return None
    scalars.instance("priority", priority, Prioritized, "Prioritized(alpha=0.6)")
    return Prioritized(**{name: scalars.scalar(name, x) for name, x in vars(priority).items()})


def _check_frame_stack(frame_stack: Any, obs: PyTree, capacity_per_env: int, num_envs: int) -> None:
    scalars.instance("frame_stack", frame_stack, FrameStack, "FrameStack(4)")
    # Called only for its errors: it raises if `frame_stack.leaves` or `.axis` does not fit `obs`.
    stacked_leaves(frame_stack, obs)
    if frame_stack.size > MAX_STEP:
        raise ValueError(f"frame_stack's size {frame_stack.size} is past the limit of 2**29 - 1.")
    if capacity_per_env < frame_stack.size:
        raise ValueError(
            f"capacity leaves each environment {capacity_per_env} transitions, too few for a "
            f"frame_stack of {frame_stack.size}. Raise capacity to at least "
            f"{frame_stack.size * num_envs}."
        )


def _without_episodes(starts: Any) -> Starts:
    """Adapts the `starts` option for a ring, in which no sequence has an episode to stay in."""
    scalars.instance("starts", starts, Starts, "Starts(length=80)")
    if starts.episodes or starts.full_stack:
        raise ValueError(
            "A ring has no episodes or frame stacks, so its Starts cannot have episodes=True or "
            "full_stack=True. To use those options, make a buffer with init."
        )
    return dataclasses.replace(starts, cross_episodes=True)


def _check_starts(
    starts: Any, frame_stack: FrameStack | None, capacity_per_env: int, num_envs: int
) -> None:
    scalars.instance("starts", starts, Starts, "Starts(length=80)")
    window = starts.burn_in + starts.length
    if window > capacity_per_env:
        raise ValueError(
            f"capacity leaves each environment {capacity_per_env} transitions, too few for the "
            f"window of {window} that starts asks for. Raise capacity to at least "
            f"{window * num_envs}."
        )
    if starts.episodes and capacity_per_env > MAX_STEP:
        raise ValueError(
            f"capacity leaves each environment {capacity_per_env:,} transitions, past the limit "
            f"of 2**29 - 1 for starts with episodes=True. Lower capacity."
        )
    if starts.full_stack and frame_stack is None:
        raise ValueError(
            "starts has full_stack=True, but init was given no frame_stack. Pass a frame_stack, "
            "or remove full_stack=True."
        )
    if max(window + (frame_stack.size if frame_stack else 0), starts.period) > MAX_STEP:
        raise ValueError(f"{starts} is past the limit of 2**29 - 1 steps for a window or period.")
