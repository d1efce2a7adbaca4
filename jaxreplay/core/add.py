"""`add` and `extend`, which write steps to a buffer or ring, and `clear`, which removes them."""

from __future__ import annotations

import jax
import numpy as np

from jaxreplay.aliases import ArrayLike, PyTree
from jaxreplay.core.staging import Staged, reject_staged
from jaxreplay.core.validate import CheckedSteps, check_steps
from jaxreplay.records import Transition
from jaxreplay.storage.store import AnyStore, Buffer, BufferOrRing, Ring, check_store, compiled
from jaxreplay.storage.write import append
from jaxreplay.xla.sharding import Partition


def add(
    buffer: BufferOrRing,
    transition: Transition | PyTree,
    *,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    donate: bool = False,
) -> BufferOrRing:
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
    buffer: BufferOrRing,
    transitions: Transition | Staged | PyTree,
    *,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    donate: bool = False,
) -> BufferOrRing:
    """Adds many consecutive steps from each environment to a buffer or ring.

    The result is exactly the same as calling `add` for each step. `extend` is much faster than
    a Python loop of `add`. With few environments, it is also much faster than a scan of `add`.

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


def clear(buffer: AnyStore, *, donate: bool = False) -> AnyStore:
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


@compiled(step=Partition.ENVS, returns=Partition.ENVS)
def _add(store: BufferOrRing, step: CheckedSteps) -> BufferOrRing:
    return append(store, *jax.tree.map(lambda leaf: leaf[None], step))


@compiled(steps=Partition.ENVS_AFTER_TIME, returns=Partition.ENVS)
def _extend(store: BufferOrRing, steps: CheckedSteps) -> BufferOrRing:
    return append(store, *steps)


@compiled(returns=Partition.ENVS)
def _clear(store: AnyStore) -> AnyStore:
    return store._cleared()
