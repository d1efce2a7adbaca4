"""Generalized advantage estimation."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.compiling import vary_with
from jaxreplay.returns import inputs


def compute_gae(
    reward: Any,
    value: Any,
    next_value: Any,
    terminated: Any,
    truncated: Any = None,
    *,
    gamma: Any,
    lam: Any,
    valid: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns generalized advantages and value targets, both in `reward`'s shape.

        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]
        target[t] = advantage[t] + value[t]

    Termination drops `next_value[t]`. Either flag, and the end of the arrays, drop
    `advantage[t + 1]`. What is dropped reaches no result, even if it is NaN.

    Args:
        reward: `[time, ...]`, with any trailing axes.
        value: The value of step t's observation.
        next_value: The value of step t's true next observation, also at an episode's end.
        terminated: Flags in `reward`'s shape; `[time, envs]` serves `[time, envs, agents]` too.
        truncated: Like `terminated`; None for no time limits.
        gamma: The discount, a scalar in [0, 1] that may be traced.
        lam: The trace decay, likewise.
        valid: Like `terminated`. Invalid steps give 0, and the step before one bootstraps.

    Example:
        >>> advantage, target = jrp.compute_gae(
        ...     reward=[2, 1, 1], value=[1, 2, 10], next_value=[2, 6, 30],
        ...     terminated=[0, 0, 0], truncated=[0, 1, 0], gamma=0.5, lam=1.0)
        >>> advantage.tolist(), target.tolist()
        ([3.0, 2.0, 6.0], [4.0, 4.0, 16.0])
    """
    reward, value, next_value = inputs.check_series(reward, value=value, next_value=next_value)
    return _compute_gae(
        reward,
        value,
        next_value,
        inputs.check_flags("terminated", terminated, reward.shape),
        inputs.optional_flags("truncated", truncated, reward.shape),
        inputs.optional_flags("valid", valid, reward.shape),
        options.scalar("gamma", gamma, maximum=1),
        options.scalar("lam", lam, maximum=1),
    )


@jax.jit
def _compute_gae(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array | None,
    valid: jax.Array | None,
    gamma: jax.Array,
    lam: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    reward, value, next_value = inputs.widen(reward, value, next_value)
    gamma, lam = gamma.astype(reward.dtype), lam.astype(reward.dtype)

    def step(later: jax.Array, xs: Any) -> tuple[jax.Array, jax.Array]:
        reward, value, next_value, terminated, truncated, valid = xs
        terminated = inputs.spread(terminated, reward)
        valid = inputs.spread(valid, reward, default=True)
        ends = terminated | inputs.spread(truncated, reward) | ~valid
        bootstrap = jnp.where(terminated | ~valid, 0, next_value) + lam * jnp.where(ends, 0, later)
        advantage = jnp.where(valid, reward - value, 0) + gamma * bootstrap
        return advantage, advantage

    xs = reward, value, next_value, terminated, truncated, valid
    last = vary_with(jnp.zeros(reward.shape[1:], reward.dtype), (xs, gamma, lam))
    _, advantage = jax.lax.scan(step, last, xs, reverse=True)
    return advantage, advantage + jnp.where(inputs.spread(valid, reward, default=True), value, 0)
