"""Copies a buffer or ring into one with another capacity or another number of environments."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from jaxreplay import storage
from jaxreplay.aliases import Device
from jaxreplay.checks import scalars
from jaxreplay.operations.making import init, init_ring
from jaxreplay.operations.queries import stats
from jaxreplay.operations.spreading import Integers, Piece, find_pieces, newest_counts, spread
from jaxreplay.options import Prioritized
from jaxreplay.storage import AnyStore, Buffer, Metadata

_USUAL_MIN_EPISODE_LENGTH = 16  # `init`'s default for frames


def resize(
    buffer: AnyStore,
    *,
    capacity: int | None = None,
    num_envs: int | None = None,
    min_episode_length: int | None = None,
    device: Device | None = None,
) -> AnyStore:
    """Returns a copy of a buffer or ring with another capacity or number of environments.

    The copy has the newest transitions that fit. Each keeps its priority, its whole frame stack and
    its step number, which is its position in its episode. The copy's other options are those of
    `buffer`. Indices that were sampled from `buffer` do not refer to anything in the copy, and the
    counters in `stats` start again from 0.

    With the same number of environments, each environment keeps its own transitions, and its
    running episode goes on when you add the next step.

    With another number, the episodes are spread evenly over the new environments. Transitions are
    dropped only if the total capacity is too small, or if you pass a `min_episode_length` that is
    too large for them. An episode that was still running is marked as truncated. If an episode must
    be divided between two environments, its first part is marked as truncated too.

    An environment can store only one episode whose first steps have been overwritten. If there are
    too many such episodes, as when you merge full environments, the others are numbered from step 0
    again. Their first frame stacks are then padded, and `resize` warns about that.

    You cannot call `resize` inside `jit`. It leaves `buffer` unchanged, and needs memory for both
    buffers.

    Args:
        buffer: A `Buffer` or a `Ring`. A `Pool` cannot be resized.
        capacity: The new total number of transitions, which is rounded up to a multiple of the
            number of environments. By default, the capacity stays the same.
        num_envs: The new number of environments. By default, it stays the same.
        min_episode_length: The shortest episode length to reserve memory for, as in `init`. By
            default, the copy reserves as many observations for each transition as `buffer` does,
            or more if the episodes need them in their new environments. A ring has no such option.
        device: The `jax.Device` or `NamedSharding` for the copy, as in `init`. By default, the copy
            is placed as `buffer` is.

    Returns:
        The new `Buffer` or `Ring`.

    Example:
        >>> t = jnp.arange(6)
        >>> steps = jrp.Transition(t, t, jnp.ones(6), t % 3 == 2, t < 0, t + 1)
        >>> buffer = jrp.extend(jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 6), steps)
        >>> jrp.peek(jrp.resize(buffer, capacity=4)).data.obs.tolist()
        [2, 3, 4, 5]
        >>> jrp.peek(jrp.resize(buffer, num_envs=2)).data.obs.T.tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    if isinstance(buffer, storage.Pool):
        raise TypeError(
            "resize keeps the newest data, but a pool's items have no order in time. A pool keeps "
            "the capacity that you gave to init_pool."
        )
    storage.check_scannable("resize", buffer)
    if min_episode_length is not None and not isinstance(buffer, Buffer):
        raise ValueError("A ring has no episodes, so resize takes no min_episode_length for it.")
    capacity = buffer.capacity if capacity is None else scalars.whole_number("capacity", capacity)
    num_envs = buffer.num_envs if num_envs is None else scalars.whole_number("num_envs", num_envs)
    envs, sizes = num_envs or 1, np.asarray(stats(buffer).sizes, np.int64).reshape(-1)
    capacity_per_env, same_envs = -(-capacity // envs), envs == len(sizes)

    if isinstance(buffer, Buffer):
        steps = storage.step_numbers(buffer)
    else:  # all the items of one environment count as one episode
        steps = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    if same_envs:
        plan = _keep_environments(sizes, capacity_per_env)
    else:
        pieces = find_pieces(sizes, newest_counts(sizes, capacity_per_env * envs), steps)
        plan = spread(pieces, envs, capacity_per_env)

    metadata = Metadata(buffer)
    options: dict[str, Any] = {
        "num_envs": num_envs,
        "priority": Prioritized() if metadata.prioritized else None,  # `transfer` sets its values
        "starts": metadata.starts,
        "device": storage.device_of(buffer) if device is None else device,
    }
    if isinstance(buffer, Buffer):
        if min_episode_length is None:
            min_episode_length = _min_episode_length_for(metadata, plan, capacity_per_env)
        options |= {"frame_stack": metadata.frame_stack, "differentiable": metadata.differentiable}
        new: Any = init(metadata.spec, capacity, min_episode_length=min_episode_length, **options)
        _warn_about_lost_frames(metadata, plan, steps)
    else:
        new = init_ring(metadata.spec, capacity, **options)

    positions, closes = _lay_out(plan)
    first_steps = np.array([steps[own[0].start] if own and own[0].headless else 0 for own in plan])
    return storage.transfer(
        buffer, new, positions, closes & (not same_envs), first_steps, same_envs
    )


def _keep_environments(sizes: Integers, capacity_per_env: int) -> list[list[Piece]]:
    """Returns each environment's newest transitions as one piece, which may span episodes."""
    counts = np.minimum(sizes, capacity_per_env).tolist()
    return [
        [Piece(end - count, count, headless=True, age=0)] if count else []
        for end, count in zip(sizes.cumsum().tolist(), counts, strict=True)
    ]


def _min_episode_length_for(old: Metadata, plan: list[list[Piece]], capacity_per_env: int) -> int:
    """Returns the old `min_episode_length`, lowered until the pieces' observations fit."""

    def slots(min_episode_length: int) -> int:
        return storage.readable_slots_for(old.capacity_per_env, min_episode_length)

    # A buffer does not record the value, and in a small buffer several values give the same shapes.
    length = old.min_episode_length
    if length > 1 and slots(length) == slots(_USUAL_MIN_EPISODE_LENGTH):
        length = _USUAL_MIN_EPISODE_LENGTH
    # A piece needs one observation for each step, and a final one. `init` allocates
    # `capacity_per_env + 1` observations, and one more for every `min_episode_length` steps.
    needed = max(sum(piece.length + 1 for piece in own) for own in plan)
    if needed <= storage.readable_slots_for(capacity_per_env, length):
        return length
    return (capacity_per_env - 1) // (needed - capacity_per_env - 1)


def _warn_about_lost_frames(old: Metadata, plan: list[list[Piece]], steps: Integers) -> None:
    renumbered = sum(
        1 for own in plan for piece in own if steps[piece.start] and not piece.headless
    )
    if renumbered and old.frame_stack and old.frame_stack.size > 1:
        warnings.warn(
            f"resize padded the frame stacks of up to {old.frame_stack.size - 1} transitions in "
            f"each of {renumbered:,} episodes, because an environment can store only one episode "
            f"whose first step is missing. To keep every frame, pass a larger capacity and no "
            f"fewer environments than the buffer has.",
            stacklevel=3,
        )


def _lay_out(plan: list[list[Piece]]) -> tuple[Integers, Any]:
    """Returns the positions to copy, as `[time, num_envs]`, and a mask of each piece's last one."""
    time = max(sum(piece.length for piece in own) for own in plan)
    positions, closes = np.full((time, len(plan)), -1, np.int64), np.zeros((time, len(plan)), bool)
    for env, own in enumerate(plan):
        end = 0
        for piece in own:
            start, end = end, end + piece.length
            positions[start:end, env] = np.arange(piece.start, piece.start + piece.length)
            closes[end - 1, env] = True
    return positions, closes
