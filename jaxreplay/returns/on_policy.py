"""Generalized advantages, discounted returns and lambda returns."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxreplay.aliases import ArrayLike, Scalar
from jaxreplay.returns.backward import Later, estimate


def compute_gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    lam: Scalar,
    valid: ArrayLike | None = None,
    discount: ArrayLike | None = None,
) -> tuple[Array, Array]:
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
        discount: Makes step t's gamma `gamma * discount[t]`. Shaped like `terminated`, or one
            number for all steps. A 0 drops what termination drops.

    Example:
        >>> advantage, target = jrp.compute_gae(
        ...     reward=[2, 1, 1], value=[1, 2, 10], next_value=[2, 6, 30],
        ...     terminated=[0, 0, 0], truncated=[0, 1, 0], gamma=0.5, lam=1.0)
        >>> advantage.tolist(), target.tolist()
        ([3.0, 2.0, 6.0], [4.0, 4.0, 16.0])
    """
    series = {"reward": reward, "value": value, "next_value": next_value}
    flags, fractions = (terminated, truncated, valid), {"gamma": gamma, "lam": lam}
    return estimate(_gae, series, flags, discount, fractions)


def discounted_return(
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    next_value: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    discount: ArrayLike | None = None,
) -> Array:
    """Returns each step's reward to go, in `reward`'s shape.

        target[t] = reward[t] + gamma * target[t + 1]

    Where an episode is cut short, by `truncated`, an invalid step or the end of the arrays,
    `next_value[t]` stands for `target[t + 1]`. Without `next_value` that is 0. The arguments are
    as in `compute_gae`.

    Example:
        >>> jrp.discounted_return([1, 2, 4, 8], terminated=[0, 1, 0, 0], gamma=0.5).tolist()
        [2.0, 2.0, 8.0, 8.0]
    """
    series = {"reward": reward} | ({} if next_value is None else {"next_value": next_value})
    return estimate(_discounted, series, (terminated, truncated, valid), discount, {"gamma": gamma})


def lambda_return(
    reward: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    lam: Scalar,
    valid: ArrayLike | None = None,
    discount: ArrayLike | None = None,
) -> Array:
    """Returns the TD(lambda) targets, in `reward`'s shape.

        target[t] = reward[t] + gamma * ((1 - lam) * next_value[t] + lam * target[t + 1])

    Where an episode is cut short, `next_value[t]` stands for `target[t + 1]`; termination drops
    both. The arguments are as in `compute_gae`. With the largest action value as `next_value`,
    this is Peng's Q(lambda).

    Example:
        >>> jrp.lambda_return([1, 2], [4, 8], terminated=[0, 0], gamma=0.5, lam=0.5).tolist()
        [3.5, 6.0]
    """
    series = {"reward": reward, "next_value": next_value}
    return estimate(
        _lambda, series, (terminated, truncated, valid), discount, {"gamma": gamma, "lam": lam}
    )


def _gae(
    later: Later, reward: Array, value: Array, next_value: Array, gamma: Array, lam: Array
) -> tuple[Array, tuple[Array, Array]]:
    advantage = reward - value + gamma * (next_value + lam * later.value)
    return advantage, (advantage, advantage + value)


def _discounted(
    later: Later, reward: Array, gamma: Array, next_value: Array | float = 0
) -> tuple[Array, Array]:
    target = reward + gamma * jnp.where(later.linked, later.value, next_value)
    return target, target


def _lambda(
    later: Later, reward: Array, next_value: Array, gamma: Array, lam: Array
) -> tuple[Array, Array]:
    mixed = (1 - lam) * next_value + lam * later.value
    target = reward + gamma * jnp.where(later.linked, mixed, next_value)
    return target, target
