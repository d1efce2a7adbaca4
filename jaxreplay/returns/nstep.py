"""N-step returns."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, Scalar
from jaxreplay.checks import scalars, series
from jaxreplay.runtime.mapped import vary_with


def nstep_return(
    reward: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    n_step: int,
    gamma: Scalar,
) -> jax.Array:
    """Returns each step's n-step target, in `reward`'s shape.

        target[t] = sum(gamma**k * reward[t + k] for k in range(m))
                    + gamma**m * next_value[t + m - 1]

    m is `n_step`, or less where an episode or the arrays end first. Termination drops the value.

    Args:
        reward: `[time, ...]`, with any trailing axes.
        next_value: The value of step t's true next observation, also at an episode's end.
        terminated: Flags in `reward`'s shape; `[time, envs]` serves `[time, envs, agents]` too.
        truncated: Like `terminated`; None for no time limits.
        n_step: The most rewards to sum. Static.
        gamma: The discount, a scalar in [0, 1] that may be traced.

    Example:
        >>> jrp.nstep_return([1, 2, 4, 8], [10] * 4, [0, 1, 0, 0], n_step=3, gamma=0.5).tolist()
        [2.0, 2.0, 10.5, 13.0]
    """
    reward, next_value = series.check_alike(reward, next_value=next_value).values()
    return _nstep_return(
        reward,
        next_value,
        series.check_flags("terminated", terminated, reward.shape),
        series.optional_flags("truncated", truncated, reward.shape),
        scalars.scalar("gamma", gamma, maximum=1),
        min(scalars.whole_number("n_step", n_step), len(reward)),
    )


@functools.partial(jax.jit, static_argnames="n_step")
def _nstep_return(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array | None,
    gamma: jax.Array,
    n_step: int,
) -> jax.Array:
    reward, next_value = series.widen(reward, next_value)
    gamma = gamma.astype(reward.dtype)
    terminated = series.spread(terminated, reward)
    bootstrap = jnp.where(terminated, 0, next_value)
    stops = (terminated | series.spread(truncated, reward)).at[-1:].set(True)

    def one_step_more(_: jax.Array, target: jax.Array) -> jax.Array:
        # Step t's target over k + 1 steps is its reward, and then step t + 1's over k.
        return reward + gamma * jnp.where(stops, bootstrap, jnp.roll(target, -1, axis=0))

    one_step = vary_with(reward + gamma * bootstrap, stops)
    return jax.lax.fori_loop(0, max(n_step - 1, 0), one_step_more, one_step)
