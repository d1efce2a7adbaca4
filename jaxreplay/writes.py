"""Adding to a buffer or a ring, and emptying it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import arrays
from jaxreplay.checks.steps import check_step, check_steps
from jaxreplay.compiling import vary_with
from jaxreplay.dispatch import compiled
from jaxreplay.records import PyTree, Transition
from jaxreplay.storage.state import AnyStore, Buffer, Ring, Store, check_store, item_spec
from jaxreplay.storage.step import write_item, write_step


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
    """Returns the buffer with many steps added, exactly as by repeated `add`.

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
    if store.num_envs is None:
        step, mask, priority = jax.tree.map(lambda leaf: leaf[None], (step, mask, priority))
    spec, rows = item_spec(store), store._streams.size.shape
    mask = jnp.ones(rows, bool) if mask is None else mask
    fits = arrays.rows_that_fit(step, spec, rows) & room
    checked = arrays.cast(step, spec), mask, fits, jax.lax.stop_gradient(priority)
    if isinstance(store, Ring):
        return write_item(store, *checked)
    return write_step(store, *checked)


@compiled(lambda **_: ({"step": 0, "mask": 0, "priority": 0}, 0))
def _add(store: AnyStore, step: PyTree, mask: Any, priority: Any) -> AnyStore:
    return add_step(store, step, mask, priority)


@compiled(lambda **_: ({"steps": 1, "mask": 1, "priority": 1}, 0))
def _extend(store: AnyStore, steps: PyTree, mask: Any, priority: Any) -> AnyStore:
    inputs = steps, mask, priority
    return jax.lax.scan(lambda s, x: (add_step(s, *x), None), vary_with(store, inputs), inputs)[0]


@compiled(lambda: ({}, 0))
def _clear(store: Store) -> Store:
    if isinstance(store, Buffer):
        store = store.replace(_episode_steps=jnp.zeros_like(store._episode_steps))
    return store.replace(
        _streams=store._streams.cleared(),
        _starts=store._starts and store._starts.cleared(),
        _priorities=store._priorities and store._priorities.cleared(),
    )
