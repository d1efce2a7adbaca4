"""Retrace and V-trace: targets for one policy, from steps that another took."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay.aliases import ArrayLike, Scalar
from jaxreplay.checks import scalars
from jaxreplay.returns.backward import Later, estimate


def retrace(
    reward: ArrayLike,
    q: ArrayLike,
    next_value: ArrayLike,
    log_ratio: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    lam: Scalar = 1.0,
    valid: ArrayLike | None = None,
    discount: ArrayLike | None = None,
) -> Array:
    """Returns Retrace targets for `q` (Munos et al., 2016), in `reward`'s shape.

        c[t] = lam * min(1, exp(log_ratio[t]))
        target[t] = reward[t] + gamma * (next_value[t] + c[t + 1] * (target[t + 1] - q[t + 1]))

    Termination drops `next_value[t]`. Either flag, and the end of the arrays, drop step t + 1.

    Args:
        reward: `[time, ...]`, with any trailing axes.
        q: The value of step t's observation and action.
        next_value: The target policy's expected action value at step t's true next observation.
        log_ratio: The log-probability of step t's action under the target policy, minus that
            under the policy that acted. It may be infinite.
        terminated: Flags, as in `compute_gae`.
        truncated: Like `terminated`; None for no time limits.
        gamma: The discount, a scalar in [0, 1] that may be traced.
        lam: The trace decay, likewise.
        valid: Like `terminated`. Invalid steps give 0, and the step before one bootstraps.
        discount: As in `compute_gae`.

    Example:
        >>> jrp.retrace(
        ...     reward=[1, 2], q=[0, 2], next_value=[4, 8], log_ratio=jnp.log(jnp.array([1, 0.5])),
        ...     terminated=[0, 0], gamma=0.5).tolist()
        [4.0, 6.0]
    """
    series = {"reward": reward, "q": q, "next_value": next_value, "log_ratio": log_ratio}
    return estimate(
        _retrace, series, (terminated, truncated, valid), discount, {"gamma": gamma, "lam": lam}
    )


def vtrace(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    log_ratio: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    lam: Scalar = 1.0,
    max_rho: Scalar = 1.0,
    max_c: Scalar = 1.0,
    valid: ArrayLike | None = None,
    discount: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Returns V-trace's policy advantages and value targets (Espeholt et al., 2018).

        rho[t], c[t] = min(max_rho, exp(log_ratio[t])), min(max_c, exp(log_ratio[t]))
        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        later[t] = gamma * lam * (target[t + 1] - value[t + 1])
        target[t] = value[t] + rho[t] * delta[t] + c[t] * later[t]
        advantage[t] = rho[t] * (delta[t] + later[t])

    On policy this equals `compute_gae`, whose boundaries and arguments it shares.

    Args:
        log_ratio: As in `retrace`.
        max_rho: Clips the ratio that weighs a step's own error. May be traced, or `inf`.
        max_c: Clips the ratio that carries later errors back; likewise.

    Example:
        >>> advantage, target = jrp.vtrace(
        ...     reward=[1, 2], value=[0, 4], next_value=[4, 8], terminated=[0, 0], gamma=0.5,
        ...     log_ratio=jnp.log(jnp.array([1, 0.5])))
        >>> advantage.tolist(), target.tolist()
        ([3.5, 1.0], [3.5, 5.0])
    """
    series = {"reward": reward, "value": value, "next_value": next_value, "log_ratio": log_ratio}
    flags, fractions = (terminated, truncated, valid), {"gamma": gamma, "lam": lam}
    limits = {"max_rho": _limit("max_rho", max_rho), "max_c": _limit("max_c", max_c)}
    return estimate(_vtrace, series, flags, discount, fractions, **limits)


def _limit(name: str, value: Any) -> Any:
    return value if isinstance(value, float) and value == math.inf else scalars.scalar(name, value)


def _clipped_ratio(log_ratio: Array, limit: Array | float) -> Array:
    # Clipped before exp, which would overflow and put a NaN in the gradient.
    return jnp.exp(jnp.minimum(log_ratio, jnp.log(limit)))


def _retrace(
    later: Later,
    reward: Array,
    q: Array,
    next_value: Array,
    log_ratio: Array,
    gamma: Array,
    lam: Array,
) -> tuple[Array, Array]:
    target = reward + gamma * (next_value + later.value)
    return lam * _clipped_ratio(log_ratio, 1.0) * (target - q), target


def _vtrace(
    later: Later,
    reward: Array,
    value: Array,
    next_value: Array,
    log_ratio: Array,
    gamma: Array,
    lam: Array,
    max_rho: Array,
    max_c: Array,
) -> tuple[Array, tuple[Array, Array]]:
    rho, c = _clipped_ratio(log_ratio, max_rho), _clipped_ratio(log_ratio, max_c)
    delta, trace = reward + gamma * next_value - value, gamma * lam * later.value
    correction = rho * delta + c * trace
    return correction, (rho * (delta + trace), value + correction)
