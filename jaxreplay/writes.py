"""Adding transitions, and changing those that are held."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import arrays
from jaxreplay.checks.index import as_index, priorities
from jaxreplay.checks.transitions import check_type, conform_steps
from jaxreplay.compiling import jit_write, vary_with
from jaxreplay.records import Draw, Index, Transition
from jaxreplay.storage.state import Buffer, check_buffer, transition_spec
from jaxreplay.storage.step import write_step


def add(
    buffer: Buffer,
    transition: Transition,
    *,
    mask: Any = None,
    priority: Any = None,
    donate: bool = False,
) -> Buffer:
    """Returns the buffer with one more step of each environment.

    If `obs` is not the environment's previous `next_obs` though no flag was set, that is a break:
    it is counted in `stats`, and the step before reads as truncated from then on.

    Args:
        buffer: From `init`.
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
    check_buffer(buffer)
    check_type("transition", transition)
    axes = arrays.Axes.of({"num_envs": buffer.num_envs})
    transition, mask = conform_steps("transition", transition, transition_spec(buffer), axes, mask)
    if priority is not None:
        priority = _check_priority(buffer, priority, axes.shape, "environment")
    return _add(buffer, transition, mask, priority, donate=donate)


def extend(
    buffer: Buffer,
    transitions: Transition,
    *,
    mask: Any = None,
    priority: Any = None,
    donate: bool = False,
) -> Buffer:
    """Returns the buffer with many steps added, exactly as by repeated `add`.

    Args:
        buffer: From `init`.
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
    check_buffer(buffer)
    check_type("transitions", transitions)
    terminated = arrays.as_array("transitions.terminated", transitions.terminated)
    if terminated.ndim == 0:
        raise ValueError(
            "transitions.terminated has shape (), but extend needs a leading time axis on every "
            "leaf. For one step use add."
        )
    axes = arrays.Axes.of({"time": len(terminated), "num_envs": buffer.num_envs})
    spec = transition_spec(buffer)
    transitions, mask = conform_steps("transitions", transitions, spec, axes, mask)
    if priority is not None:
        priority = _check_priority(buffer, priority, axes.shape, "step")
    return _extend(buffer, transitions, mask, priority, donate=donate)


def update_priorities(
    buffer: Buffer, index: Draw | Index, priority: Any, *, donate: bool = False
) -> Buffer:
    """Returns the buffer with new priorities for the transitions in `index`.

    Dead indices are dropped, and of duplicates the largest wins. A NaN or infinite priority
    changes nothing and is counted in `stats(buffer).refused`.

    Args:
        buffer: From `init`, with `priority`.
        index: An `Index`, such as `batch.index`, or a `Draw`.
        priority: In the index's shape. The sign is ignored, so a TD error can go in as it is.
        donate: As in `add`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 0.0)
        >>> buffer = jrp.init(step, 8, priority=jrp.Prioritized(alpha=1.0, epsilon=0.0))
        >>> buffer = jrp.add(jrp.add(buffer, step), step)
        >>> one = jrp.draw(buffer, jax.random.key(0), 1)
        >>> buffer = jrp.update_priorities(buffer, one, jnp.array([-3.0]))
        >>> sorted(jrp.draw(buffer, jax.random.key(1), 4).probability.tolist())
        [0.25, 0.75, 0.75, 0.75]
    """
    check_buffer(buffer)
    index = as_index(index)
    priority = _check_priority(buffer, priority, index.shape, "index")
    return _update_priorities(buffer, index, priority, donate=donate)


def _check_priority(
    buffer: Buffer, priority: Any, shape: arrays.Shape, one_for_each: str
) -> arrays.AnyArray:
    if buffer._priorities is None:
        raise ValueError(
            "This buffer has no priorities to set. Make it with init(..., priority=Prioritized())."
        )
    return priorities(priority, shape, one_for_each)


def _add_step(
    buffer: Buffer, step: Transition, mask: jax.Array | None, priority: jax.Array | None
) -> Buffer:
    if buffer.num_envs is None:
        step, mask, priority = jax.tree.map(lambda leaf: leaf[None], (step, mask, priority))
    spec, rows = transition_spec(buffer), step.terminated.shape
    mask = jnp.ones(rows, bool) if mask is None else mask
    fits = arrays.rows_that_fit(step, spec, rows)
    return write_step(buffer, arrays.cast(step, spec), mask, fits, jax.lax.stop_gradient(priority))


_add = jit_write(_add_step)


@jit_write
def _extend(buffer: Buffer, *inputs: Any) -> Buffer:
    return jax.lax.scan(lambda b, x: (_add_step(b, *x), None), vary_with(buffer, inputs), inputs)[0]


@jit_write
def _update_priorities(buffer: Buffer, index: Index, priority: jax.Array) -> Buffer:
    assert buffer._priorities is not None
    priority = jax.lax.stop_gradient(priority)
    at, finite = buffer._streams.locate(index), jnp.isfinite(priority)
    accepted, refused = at.live & finite, (at.live & ~finite).astype(jnp.int32)
    seen = buffer._priorities.seen(priority, accepted)
    return buffer.replace(
        _priorities=seen.set_masses(at.env, at.slot, seen.mass(priority), accepted),
        _counts=buffer._counts.add(
            refused=jnp.zeros_like(buffer._streams.size).at[at.env].add(refused)
        ),
    )
