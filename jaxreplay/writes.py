"""Adding transitions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import arrays
from jaxreplay.checks.transitions import check_type, conform_steps
from jaxreplay.compiling import jit_write, vary_with
from jaxreplay.records import Transition
from jaxreplay.storage.state import Buffer, check_buffer, transition_spec, write_step


def add(
    buffer: Buffer, transition: Transition, *, mask: Any = None, donate: bool = False
) -> Buffer:
    """Returns the buffer with one more step of each environment.

    If `obs` is not the environment's previous `next_obs` though no flag was set, that is a break:
    it is counted in `stats`, and the step before reads as truncated from then on.

    Args:
        buffer: From `init`.
        transition: Leaves `[num_envs, ...]`, or `[...]` for a buffer without `num_envs`.
        mask: `[num_envs]`, false for environments to leave out of this step.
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
    return _add(buffer, transition, mask, donate=donate)


def extend(
    buffer: Buffer, transitions: Transition, *, mask: Any = None, donate: bool = False
) -> Buffer:
    """Returns the buffer with many steps added, exactly as by repeated `add`.

    Args:
        buffer: From `init`.
        transitions: Leaves `[time, num_envs, ...]`, or `[time, ...]` for a buffer without
            `num_envs`. Any length, also above the capacity.
        mask: `[time, num_envs]`, false for steps to leave out.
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
    return _extend(buffer, transitions, mask, donate=donate)


def _add_step(buffer: Buffer, step: Transition, mask: jax.Array | None) -> Buffer:
    if buffer.num_envs is None:
        step, mask = jax.tree.map(lambda leaf: leaf[None], (step, mask))
    spec, rows = transition_spec(buffer), step.terminated.shape
    mask = jnp.ones(rows, bool) if mask is None else mask
    return write_step(buffer, arrays.cast(step, spec), mask, arrays.rows_that_fit(step, spec, rows))


_add = jit_write(_add_step)


@jit_write
def _extend(buffer: Buffer, steps: Transition, mask: jax.Array | None) -> Buffer:
    inputs = steps, mask
    return jax.lax.scan(lambda b, x: (_add_step(b, *x), None), vary_with(buffer, inputs), inputs)[0]
