"""Adding to a buffer or a ring, and emptying it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import arrays
from jaxreplay.checks.steps import check_step, check_steps
from jaxreplay.compiling import vary_with
from jaxreplay.dispatch import compiled
from jaxreplay.records import PyTree, Transition
from jaxreplay.storage.block import longest_block, write_items, write_transitions
from jaxreplay.storage.state import AnyStore, Buffer, Ring, Store, check_store, item_spec
from jaxreplay.xla import materialize_on_accelerator, select


def add(
    buffer: AnyStore,
    transition: Transition | PyTree,
    *,
    mask: Any = None,
    priority: Any = None,
    donate: bool = False,
) -> AnyStore:
    """Returns the buffer with one more step of each environment.

    If `obs` is not the environment's previous `next_obs` though no flag was set, that is a break:
    it is counted in `stats`, and the step before reads as truncated from then on.

    Args:
        buffer: From `init`; or from `init_ring`, and then a step is like that ring's example.
        transition: Leaves `[num_envs, ...]`, or `[...]` for a buffer without `num_envs`.
        mask: `[num_envs]`, false for environments to leave out of this step.
        priority: `[num_envs]`, for a buffer with priorities. By default, and in place of a NaN or
            infinite one, a transition gets the largest priority seen so far (1 at first).
        donate: Update in place and consume `buffer`. Use it in a plain Python loop, where each
            call would otherwise copy the buffer. Under `jax.jit`, donate to the outer function.

    Example:
        >>> buffer = jrp.init(jrp.Transition(0.0, 0, 0.0, False, False, 0.0), 100, num_envs=3)
        >>> zeros, ones = jnp.zeros(3, int), jnp.ones(3)
        >>> step = jrp.Transition(ones, zeros, ones, zeros, zeros, 2 * ones)
        >>> buffer = jrp.add(buffer, step, mask=[True, False, True], donate=True)
        >>> jrp.stats(buffer).sizes.tolist()
        [1, 0, 1]
    """
    check_store(buffer)
    return _add(buffer, *check_step(buffer, transition, mask, priority), donate=donate)


def extend(
    buffer: AnyStore,
    transitions: Transition | PyTree,
    *,
    mask: Any = None,
    priority: Any = None,
    donate: bool = False,
) -> AnyStore:
    """Returns the buffer with many steps added: exactly as by repeated `add`, but in one write.

    Args:
        buffer: From `init`; or from `init_ring`, and then a step is like that ring's example.
        transitions: Leaves `[time, num_envs, ...]`, or `[time, ...]` for a buffer without
            `num_envs`. Any length, also above the capacity.
        mask: `[time, num_envs]`, false for steps to leave out.
        priority: `[time, num_envs]`; as in `add`.
        donate: As in `add`.

    Example:
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), capacity=4)
        >>> t, zeros = jnp.arange(10), jnp.zeros(10, int)
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
        >>> sorted(set(jrp.sample(buffer, jax.random.key(0), 100).obs.tolist()))
        [6, 7, 8, 9]
    """
    check_store(buffer)
    return _extend(buffer, *check_steps(buffer, transitions, mask, priority), donate=donate)


def clear(buffer: AnyStore, *, donate: bool = False) -> AnyStore:
    """Returns the buffer or ring emptied. Every index dies, and the next step begins an episode.

    New priorities start from 1 again, while the counts in `stats` go on. `donate` is as in `add`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> int(jrp.size(jrp.clear(jrp.add(jrp.init(step, 8), step))))
        0
    """
    check_store(buffer)
    return _clear(buffer, donate=donate)


def add_step(
    store: Buffer | Ring,
    step: PyTree,
    mask: jax.Array | None,
    priority: jax.Array | None,
    room: jax.Array | bool = True,
) -> Any:
    """Writes one checked step. Environments without `room` refuse it."""
    step, mask, priority = jax.tree.map(lambda leaf: leaf[None], (step, mask, priority))
    return _add_block(store, step, mask, priority, jnp.reshape(room, (1, -1)))


def _add_block(
    store: Buffer | Ring,
    steps: PyTree,
    mask: jax.Array | None,
    priority: jax.Array | None,
    room: jax.Array | bool = True,
) -> Any:
    if store.num_envs is None:
        steps, mask, priority = jax.tree.map(lambda leaf: leaf[:, None], (steps, mask, priority))
    spec, rows = item_spec(store), jax.tree.leaves(steps)[0].shape[:2]
    mask = jnp.ones(rows, bool) if mask is None else mask
    fits = arrays.rows_that_fit(steps, spec, rows) & room
    if rows[0] > 1:
        # If these are constants, a GPU's compiler takes many seconds to fold their running sums.
        mask, fits = materialize_on_accelerator((mask, fits))
    checked = arrays.cast(steps, spec), mask, fits, jax.lax.stop_gradient(priority)
    if isinstance(store, Ring):
        return write_items(store, *checked)
    return write_transitions(store, *checked)


@compiled(lambda **_: ({"step": 0, "mask": 0, "priority": 0}, 0))
def _add(store: AnyStore, step: PyTree, mask: Any, priority: Any) -> AnyStore:
    return add_step(store, step, mask, priority)


@compiled(lambda **_: ({"steps": 1, "mask": 1, "priority": 1}, 0))
def _extend(store: AnyStore, steps: PyTree, mask: Any, priority: Any) -> AnyStore:
    time = len(jax.tree.leaves(steps)[0])
    blocks = -(-time // longest_block(store))
    if blocks <= 1:
        return _add_block(store, steps, mask, priority) if blocks else store
    length = -(-time // blocks)
    if mask is None:
        mask = jnp.ones((time, *store._streams.size.shape[: store._has_env_axis]), bool)

    def add_next(block: jax.Array, store: AnyStore) -> AnyStore:
        # The last block overlaps the one before, and leaves out the steps that they share.
        start = jnp.minimum(block * length, time - length)
        own_steps, own_mask, own_priority = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, length), (steps, mask, priority)
        )
        is_new = start + jnp.arange(length, dtype=jnp.int32) >= block * length
        return _add_block(store, own_steps, select(is_new, own_mask, False), own_priority)

    first = vary_with(store, (steps, mask, priority))
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(blocks), add_next, first)


@compiled(lambda: ({}, 0))
def _clear(store: Store) -> Store:
    if isinstance(store, Buffer):
        store = store.replace(_episode_steps=jnp.zeros_like(store._episode_steps))
    return store.replace(
        _streams=store._streams.cleared(),
        _starts=store._starts and store._starts.cleared(),
        _priorities=store._priorities and store._priorities.cleared(),
    )
