"""Adding steps to a buffer or ring and removing them: `add`, `extend`, `clear`, `push`, `pop`."""

from __future__ import annotations

import jax
import numpy as np

from jaxreplay import storage
from jaxreplay.aliases import ArrayLike, PyTree
from jaxreplay.operations.staging import Staged, reject_staged
from jaxreplay.operations.steps import CheckedSteps, check_steps
from jaxreplay.records import Items, Transition
from jaxreplay.storage import AnyKind, AnyStore, Buffer, Partition, Ring, check_store, compiled
from jaxreplay.views.items import check_count, read_oldest


def add(
    buffer: AnyStore,
    transition: Transition | PyTree,
    *,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    donate: bool = False,
) -> AnyStore:
    """Adds one step from each environment to a buffer or ring.

    When an environment has reached its capacity, the new step overwrites its oldest step.

    Within an episode, `obs` should equal the environment's previous `next_obs`. If the two differ
    although the previous step was neither terminated nor truncated, the buffer assumes that you
    reset the environment without setting a flag. It marks the previous step as truncated, begins a
    new episode, and counts the event in `stats(buffer).breaks`.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`.
        transition: A `Transition`, or for a ring a pytree with the structure of the ring's example.
            Each leaf has the shape `[num_envs, ...]`. Leave out the first axis if the buffer was
            made without `num_envs`.
        mask: Booleans of shape `[num_envs]`. Nothing is added for an environment whose entry is
            false.
        priority: The priorities of the new transitions in a prioritized buffer, with the shape
            `[num_envs]`. By default a transition gets the largest priority seen so far, which
            starts at 1. That default also replaces a NaN or infinite priority.
        donate: Whether to write in place, after which you cannot use the `buffer` that you passed.
            Set this in a plain Python loop, where each call would otherwise copy the whole buffer.
            Inside `jax.jit`, donate the buffer to the outer function instead.

    Returns:
        The buffer or ring with the step added.

    Example:
        >>> buffer = jrp.init(jrp.Transition(0.0, 0, 0.0, False, False, 0.0), 100, num_envs=3)
        >>> zeros, ones = jnp.zeros(3, int), jnp.ones(3)
        >>> step = jrp.Transition(ones, zeros, ones, zeros, zeros, 2 * ones)
        >>> buffer = jrp.add(buffer, step, mask=[True, False, True], donate=True)
        >>> jrp.stats(buffer).sizes.tolist()
        [1, 0, 1]
    """
    check_store(buffer, Buffer | Ring)
    reject_staged(transition)
    return _add(
        buffer, check_steps(buffer, transition, mask, priority, has_time_axis=False), donate=donate
    )


def extend(
    buffer: AnyStore,
    transitions: Transition | Staged | PyTree,
    *,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    donate: bool = False,
) -> AnyStore:
    """Adds many consecutive steps from each environment to a buffer or ring.

    The result is exactly the same as calling `add` for each step, but `extend` is much faster.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`.
        transitions: A `Transition`, or for a ring a pytree with the structure of the ring's
            example. Each leaf has the shape `[time, num_envs, ...]`, or `[time, ...]` if the buffer
            was made without `num_envs`. There may be more steps than the buffer can store. You can
            also pass the result of `Staging.take`.
        mask: Booleans of shape `[time, num_envs]`. Steps whose entry is false are not added.
        priority: The priorities of the new transitions in a prioritized buffer, with the shape
            `[time, num_envs]`. The default is the largest priority seen so far.
        donate: Whether to write in place, which makes the `buffer` you passed unusable. See `add`.

    Returns:
        The buffer or ring with the steps added.

    Example:
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), capacity=4)
        >>> t, zeros = jnp.arange(10), jnp.zeros(10, int)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
        >>> sorted(set(jrp.sample(buffer, jax.random.key(0), 100).obs.tolist()))
        [6, 7, 8, 9]
    """
    check_store(buffer, Buffer | Ring)
    if isinstance(transitions, Staged):
        transitions, mask = transitions.unpack(buffer.num_envs, mask)
    reject_staged(transitions)
    steps = check_steps(buffer, transitions, mask, priority, has_time_axis=True)
    return _extend(buffer, steps, donate=donate)


def extend_with_cuts(
    buffer: Buffer, transitions: Transition, mask: np.ndarray, cut: np.ndarray
) -> Buffer:
    """Does what `extend(donate=True)` does. `cut` marks the last step of a part of an episode."""
    steps = check_steps(buffer, transitions, mask, None, has_time_axis=True)
    return _extend(buffer, (*steps, cut) if cut.any() else steps, donate=True)


def clear(buffer: AnyKind, *, donate: bool = False) -> AnyKind:
    """Removes everything from a buffer, ring or pool, and invalidates all sampled indices.

    The next step that you add begins a new episode. The default priority of new transitions goes
    back to 1. The event counts in `stats`, such as `overwritten`, are not reset. A pool
    forgets the items that it has seen, so a `Reservoir` starts a new sample.

    Args:
        buffer: A buffer, ring or pool.
        donate: Whether to write in place, which makes the `buffer` you passed unusable. See `add`.

    Returns:
        The empty buffer, ring or pool.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> int(jrp.size(jrp.clear(jrp.add(jrp.init(step, 8), step))))
        0
    """
    check_store(buffer)
    return _clear(buffer, donate=donate)


def push(
    ring: Ring,
    item: PyTree,
    *,
    count: int | None = None,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    donate: bool = False,
) -> tuple[Ring, jax.Array]:
    """Appends items to a ring that is used as a queue, without overwriting anything.

    If an environment already stores as many items as it can, `push` rejects the new item, whereas
    `add` would overwrite the oldest item. `stats(ring).refused` counts the rejected items.

    Args:
        ring: A ring from `init_ring`.
        item: A pytree with the structure of the ring's example. Each leaf has the shape
            `[num_envs, ...]`, or `[count, num_envs, ...]` if you pass `count`. Leave out the
            `num_envs` axis if the ring was made without `num_envs`.
        count: The number of items for each environment, if you push several at once. The result is
            the same as pushing them one by one. `count` is static, and cannot exceed the capacity
            per environment.
        mask: One boolean for each item. Items whose entry is false are not pushed.
        priority: One priority for each item, if the ring is prioritized. See `add`.
        donate: Whether to write in place, which makes the `ring` you passed unusable. See `add`.

    Returns:
        The new ring, and booleans that say which items were accepted. The booleans have the shape
        `[num_envs]` or `[count, num_envs]`, again without the `num_envs` axis if the ring has none.

    Example:
        >>> queue, first = jrp.push(jrp.init_ring(0, capacity=1), 5)
        >>> queue, second = jrp.push(queue, 6)
        >>> bool(first), bool(second), jrp.peek(queue).data.tolist()
        (True, False, [5])
        >>> queue = jrp.add(jrp.init_ring(0, capacity=3), 5)
        >>> jrp.push(queue, [6, 7, 8], count=3)[1].tolist()
        [True, True, False]
    """
    check_store(ring, Ring)
    if count is None:
        return _push(
            ring, check_steps(ring, item, mask, priority, has_time_axis=False), donate=donate
        )
    count, steps = (
        check_count(ring, count),
        check_steps(ring, item, mask, priority, has_time_axis=True),
    )
    if (given := len(jax.tree.leaves(steps)[0])) != count:
        raise ValueError(
            f"count is {count}, but the items' leading axis has {given} steps. Pass count={given}."
        )
    return _push_several(ring, steps, donate=donate)


def pop(ring: Ring, count: int = 1, *, donate: bool = False) -> tuple[Ring, Items]:
    """Removes and returns the oldest items of each environment in a ring.

    Args:
        ring: A ring from `init_ring`.
        count: The number of items to remove from each environment. It is static, and cannot exceed
            the capacity per environment.
        donate: Whether to write in place, which makes the `ring` you passed unusable. See `add`.

    Returns:
        The new ring, and the removed `Items`, oldest first, as `peek(ring, count)` would return
        them. The leaves have the shape `[count, num_envs, ...]`. If an environment had fewer than
        `count` items, its remaining rows are zeros with `valid=False`.

    Example:
        >>> queue, taken = jrp.pop(jrp.add(jrp.init_ring(0, capacity=4), 5), 2)
        >>> taken.data.tolist(), taken.valid.tolist(), int(jrp.size(queue))
        ([5, 0], [True, False], 0)
    """
    check_store(ring, Ring)
    return _pop(ring, check_count(ring, count), donate=donate)


@compiled(step=Partition.ENVS, returns=Partition.ENVS)
def _add(store: AnyStore, step: CheckedSteps) -> AnyStore:
    return storage.append(store, *jax.tree.map(lambda leaf: leaf[None], step))


@compiled(steps=Partition.ENVS_AFTER_TIME, returns=Partition.ENVS)
def _extend(store: AnyStore, steps: CheckedSteps) -> AnyStore:
    return storage.append(store, *steps)


_clear = compiled(returns=Partition.ENVS)(storage.clear)


@compiled(step=Partition.ENVS, returns=Partition.ENVS)
def _push(ring: Ring, step: CheckedSteps) -> tuple[Ring, jax.Array]:
    pushed, accepted = storage.enqueue(ring, *jax.tree.map(lambda leaf: leaf[None], step))
    return pushed, accepted[0]


@compiled(steps=Partition.ENVS_AFTER_TIME, returns=(Partition.ENVS, Partition.ENVS_AFTER_TIME))
def _push_several(ring: Ring, steps: CheckedSteps) -> tuple[Ring, jax.Array]:
    return storage.enqueue(ring, *steps)


@compiled(returns=(Partition.ENVS, Partition.ENVS_AFTER_TIME), static=("count",))
def _pop(ring: Ring, count: int) -> tuple[Ring, Items]:
    return storage.remove_after_reading(ring, read_oldest(ring, count, 0), count)
