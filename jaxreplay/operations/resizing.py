"""Copies a buffer or ring into one with another capacity or another number of environments."""

from __future__ import annotations

import bisect
import itertools
from typing import Any

import numpy as np

from jaxreplay import storage
from jaxreplay.aliases import Device
from jaxreplay.operations.making import check_capacity, init, init_ring
from jaxreplay.operations.queries import stats
from jaxreplay.operations.spreading import (
    Integers,
    Piece,
    Plan,
    find_pieces,
    newest_counts,
    newest_pieces,
    spread,
)
from jaxreplay.options import Prioritized
from jaxreplay.storage import AnyStore, Buffer, Metadata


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
    if isinstance(buffer, storage.Pool):
        raise TypeError(
            "resize keeps the newest data, but a pool's items have no order in time. A pool keeps "
            "the capacity that you gave to init_pool."
        )
    storage.check_scannable("resize", buffer)
    if min_episode_length is not None and not isinstance(buffer, Buffer):
        raise ValueError("A ring has no episodes, so resize takes no min_episode_length for it.")
    capacity = buffer.capacity if capacity is None else capacity
    num_envs = buffer.num_envs if num_envs is None else num_envs
    num_envs, capacity_per_env = check_capacity(capacity, num_envs)
    sizes, metadata = np.asarray(stats(buffer).sizes, np.int64).reshape(-1), Metadata(buffer)
    envs = num_envs or 1
    same_envs = envs == len(sizes)
    options: dict[str, Any] = {
        "num_envs": num_envs,
        "priority": Prioritized() if metadata.prioritized else None,  # `transfer` sets its values
        "starts": metadata.starts,
        "device": storage.device_of(buffer) if device is None else device,
    }
    first_steps = np.zeros(envs, np.int64)
    if isinstance(buffer, Buffer):
        steps = storage.step_numbers(buffer)
        plan = _plan_episodes(sizes, steps, envs, capacity_per_env)
        first_steps[:] = [steps[own[0].start] if own else 0 for own in plan]
        # A reader of datasets leaves a buffer exactly full, with room for just its own episodes.
        is_dataset = sizes.sum() == buffer.capacity and not stats(buffer).overwritten
        if min_episode_length is None and not (is_dataset and capacity > buffer.capacity):
            min_episode_length = _min_episode_length_for(metadata, plan, capacity_per_env)
        options |= {"frame_stack": metadata.frame_stack, "differentiable": metadata.differentiable}
        new: Any = init(metadata.spec, capacity, min_episode_length=min_episode_length, **options)
    else:
        plan = _plan_items(sizes, envs, capacity_per_env, metadata.starts is not None)
        new = init_ring(metadata.spec, capacity, **options)
    positions, closes = _lay_out(plan)
    return storage.transfer(
        buffer, new, positions, closes & (not same_envs), first_steps, same_envs
    )


def _plan_episodes(sizes: Integers, steps: Integers, num_envs: int, capacity_per_env: int) -> Plan:
    """Decides where a buffer's transitions go. `steps` has the step number at each position."""
    if num_envs == len(sizes):
        plan: Plan = [[] for _ in sizes]
        pieces = find_pieces(sizes, np.minimum(sizes, capacity_per_env), steps)
        owners = sizes.cumsum().searchsorted([piece.start for piece in pieces], "right")
        for env, piece in zip(owners, pieces, strict=True):
            plan[env].append(piece)
        return plan
    total, pieces = capacity_per_env * num_envs, find_pieces(sizes, sizes, steps)
    # Keeping the newest steps of every environment shortens one episode in each, and there may be
    # no room for that many headless pieces.
    found = spread(
        find_pieces(sizes, newest_counts(sizes, total), steps), num_envs, capacity_per_env
    )
    if found is None and total < sizes.sum():
        found = spread(newest_pieces(pieces, total), num_envs, capacity_per_env)
    if found is not None:
        return found
    envs = max(num_envs, sum(piece.headless for piece in pieces))
    # With room for an even share and the longest piece, every piece fits without a cut.
    share = -(-int(sizes.sum()) // envs)
    rooms = range(share, share + max(piece.length for piece in pieces))
    spare = bisect.bisect(rooms, False, key=lambda room: spread(pieces, envs, room) is not None)
    raise ValueError(
        f"With this capacity and number of environments, resize would change some step numbers and "
        f"frame stacks. An environment can store only one episode whose first steps are missing, "
        f"because they were overwritten or went to another environment. Pass num_envs={envs} and "
        f"capacity={envs * (share + spare)}, or keep the buffer's num_envs, which works with any "
        f"capacity."
    )


def _plan_items(sizes: Integers, num_envs: int, capacity_per_env: int, has_starts: bool) -> Plan:
    """Decides where a ring's items go. Other environments get equal shares of them, in order."""
    if num_envs == len(sizes):
        shares = counts = np.minimum(sizes, capacity_per_env)
    else:
        counts = newest_counts(sizes, capacity_per_env * num_envs)
        shares = counts.sum() // num_envs + (np.arange(num_envs) < counts.sum() % num_envs)
    # Number the kept items from 0, and cut them wherever an old or a new environment ends.
    old_ends, new_ends = counts.cumsum(), shares.cumsum()
    offsets = (sizes - counts).cumsum().tolist()
    plan: Plan = [[] for _ in shares]
    for start, stop in itertools.pairwise(np.unique([0, *old_ends, *new_ends]).tolist()):
        old, new = (ends.searchsorted(start, "right") for ends in (old_ends, new_ends))
        plan[new].append(Piece(start + offsets[old], stop - start, headless=False, age=0))
    if has_starts and any(len(own) > 1 for own in plan):
        raise ValueError(
            f"With num_envs={num_envs}, one environment would get the items of several, and this "
            f"ring's sequences would run from the items of one into those of another. Keep the "
            f"ring's {len(sizes):,} environments, which works with any capacity."
        )
    return plan


def _min_episode_length_for(old: Metadata, plan: Plan, capacity_per_env: int) -> int:
    """Returns the old `min_episode_length`, lowered until the pieces' observations fit."""

    def slots(min_episode_length: int) -> int:
        return storage.readable_slots_for(old.capacity_per_env, min_episode_length)

    # A buffer does not record the value, and in a small buffer several values give the same shapes.
    length = old.min_episode_length
    if length > 1 and slots(length) == slots(storage.USUAL_EPISODE_LENGTH):
        length = storage.USUAL_EPISODE_LENGTH
    # A piece needs one observation for each step, and a final one. `init` allocates
    # `capacity_per_env + 1` observations, and one more for every `min_episode_length` steps.
    needed = max(sum(piece.length + 1 for piece in own) for own in plan)
    if needed <= storage.readable_slots_for(capacity_per_env, length):
        return length
    return (capacity_per_env - 1) // (needed - capacity_per_env - 1)


def _lay_out(plan: Plan) -> tuple[Integers, Any]:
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
