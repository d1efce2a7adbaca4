"""Estimators of returns and advantages. They take plain arrays with time as the first axis."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.algorithms.backward_scan import Later, estimate
from jaxreplay.aliases import ArrayLike, Integer, Scalar
from jaxreplay.checks import scalars, series
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.sharding import vary_with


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
    skip: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Returns generalized advantage estimates (GAE) and value targets for a rollout.

        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]
        target[t] = advantage[t] + value[t]

    If step t is terminated, `next_value[t]` is treated as 0. If step t is terminated or truncated,
    or is the last step in the arrays, `advantage[t + 1]` is treated as 0. A value that is ignored
    in these ways cannot affect step t, even if the value is NaN.

    `compute_gae` sees only the arrays that you pass. If you reset an environment by hand, set
    `truncated` on the step before the reset.

    Args:
        reward: The rewards, with the shape `[time, ...]`, such as `[time, num_envs]`.
        value: The value estimate of each step's observation, in `reward`'s shape.
        next_value: The value estimate of each step's next observation, in `reward`'s shape. At the
            end of an episode, use the final observation and not the one after the reset.
        terminated: Whether the episode terminated at each step, in `reward`'s shape. For rewards
            `[time, num_envs, agents]`, the shape `[time, num_envs]` is also accepted.
        truncated: Whether the episode was cut short at each step, as by a time limit. It is shaped
            like `terminated`. None means that no step is truncated.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced.
        lam: The trace decay (lambda), a scalar in [0, 1]. It may be traced.
        valid: An optional mask shaped like `terminated`, which is false for padding. An invalid
            step's results are 0, and the step before it is treated as truncated.
        discount: An optional factor for each step, so that step t is discounted by
            `gamma * discount[t]`. It is shaped like `terminated`, or is one number for all steps. A
            factor of 0 has the same effect as termination.
        skip: An optional mask shaped like `terminated`, which is true for steps to pass over, such
            as those on which an agent waits for its turn. The other steps get the results that they
            would get if the skipped steps were cut out of the arrays. A skipped step's results are
            0, and its inputs are ignored except for its flags. If it has a flag, the episode ends
            at the last earlier step that is not skipped.

    Returns:
        The pair `(advantage, target)`, both in `reward`'s shape.

    Example:
        >>> advantage, target = jrp.compute_gae(
        ...     reward=[2, 1, 1], value=[1, 2, 10], next_value=[2, 6, 30],
        ...     terminated=[0, 0, 0], truncated=[0, 1, 0], gamma=0.5, lam=1.0)
        >>> advantage.tolist(), target.tolist()
        ([3.0, 2.0, 6.0], [4.0, 4.0, 16.0])
    """
    series = {"reward": reward, "value": value, "next_value": next_value}
    flags, fractions = (terminated, truncated, valid), {"gamma": gamma, "lam": lam}
    return estimate(_gae, series, flags, discount, fractions, skip)


def discounted_return(
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    next_value: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    discount: ArrayLike | None = None,
    skip: ArrayLike | None = None,
) -> Array:
    """Returns the discounted sum of the rewards from each step to the end of its episode.

        target[t] = reward[t] + gamma * target[t + 1]

    If step t is terminated, its target is just its reward. If step t is truncated, or is the last
    step in the arrays, `next_value[t]` takes the place of `target[t + 1]`.

    Args:
        reward: The rewards, with the shape `[time, ...]`, such as `[time, num_envs]`.
        terminated: Whether the episode terminated at each step, in `reward`'s shape. For rewards
            `[time, num_envs, agents]`, the shape `[time, num_envs]` is also accepted.
        truncated: Whether the episode was cut short at each step, as by a time limit. It is shaped
            like `terminated`. None means that no step is truncated.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced.
        next_value: The value estimate of each step's next observation, in `reward`'s shape. It is
            used only where an episode is cut short. The default is 0.
        valid: An optional mask shaped like `terminated`, which is false for padding. An invalid
            step's results are 0, and the step before it is treated as truncated.
        discount: An optional factor for each step, so that step t is discounted by
            `gamma * discount[t]`. It is shaped like `terminated`, or is one number for all steps. A
            factor of 0 has the same effect as termination.
        skip: An optional mask shaped like `terminated`, which is true for steps to pass over, such
            as those on which an agent waits for its turn. The other steps get the results that they
            would get if the skipped steps were cut out of the arrays. A skipped step's results are
            0, and its inputs are ignored except for its flags. If it has a flag, the episode ends
            at the last earlier step that is not skipped.

    Returns:
        The discounted returns, in `reward`'s shape.

    Example:
        >>> jrp.discounted_return([1, 2, 4, 8], terminated=[0, 1, 0, 0], gamma=0.5).tolist()
        [2.0, 2.0, 8.0, 8.0]
    """
    series = {"reward": reward} | ({} if next_value is None else {"next_value": next_value})
    return estimate(
        _discounted, series, (terminated, truncated, valid), discount, {"gamma": gamma}, skip
    )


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
    skip: ArrayLike | None = None,
) -> Array:
    """Returns the TD(lambda) target of every step of a rollout.

        target[t] = reward[t] + gamma * ((1 - lam) * next_value[t] + lam * target[t + 1])

    If step t is terminated, its target is just its reward. If step t is truncated, or is the last
    step in the arrays, `next_value[t]` takes the place of `target[t + 1]`. To get Peng's Q(lambda),
    pass the largest action value at each next observation as `next_value`.

    Args:
        reward: The rewards, with the shape `[time, ...]`, such as `[time, num_envs]`.
        next_value: The value estimate of each step's next observation, in `reward`'s shape. At the
            end of an episode, use the final observation and not the one after the reset.
        terminated: Whether the episode terminated at each step, in `reward`'s shape. For rewards
            `[time, num_envs, agents]`, the shape `[time, num_envs]` is also accepted.
        truncated: Whether the episode was cut short at each step, as by a time limit. It is shaped
            like `terminated`. None means that no step is truncated.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced.
        lam: The trace decay (lambda), a scalar in [0, 1]. It may be traced.
        valid: An optional mask shaped like `terminated`, which is false for padding. An invalid
            step's results are 0, and the step before it is treated as truncated.
        discount: An optional factor for each step, so that step t is discounted by
            `gamma * discount[t]`. It is shaped like `terminated`, or is one number for all steps. A
            factor of 0 has the same effect as termination.
        skip: An optional mask shaped like `terminated`, which is true for steps to pass over, such
            as those on which an agent waits for its turn. The other steps get the results that they
            would get if the skipped steps were cut out of the arrays. A skipped step's results are
            0, and its inputs are ignored except for its flags. If it has a flag, the episode ends
            at the last earlier step that is not skipped.

    Returns:
        The targets, in `reward`'s shape.

    Example:
        >>> jrp.lambda_return([1, 2], [4, 8], terminated=[0, 0], gamma=0.5, lam=0.5).tolist()
        [3.5, 6.0]
    """
    series = {"reward": reward, "next_value": next_value}
    flags, fractions = (terminated, truncated, valid), {"gamma": gamma, "lam": lam}
    return estimate(_lambda, series, flags, discount, fractions, skip)


def _gae(
    later: Later, reward: Array, value: Array, next_value: Array, gamma: Array, lam: Array
) -> tuple[Array, tuple[Array, Array]]:
    """One step of GAE, which passes its advantage to the step before."""
    advantage = reward - value + gamma * (next_value + lam * later.value)
    return advantage, (advantage, advantage + value)


def _discounted(
    later: Later, reward: Array, gamma: Array, next_value: Array | float = 0
) -> tuple[Array, Array]:
    """One step of the discounted return, which passes that return to the step before."""
    target = reward + gamma * jnp.where(later.linked, later.value, next_value)
    return target, target


def _lambda(
    later: Later, reward: Array, next_value: Array, gamma: Array, lam: Array
) -> tuple[Array, Array]:
    """One step of the lambda return, which passes its target to the step before."""
    mixed = (1 - lam) * next_value + lam * later.value
    target = reward + gamma * jnp.where(later.linked, mixed, next_value)
    return target, target


def nstep_return(
    reward: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    n_step: Integer,
    gamma: Scalar,
    max_n_step: int | None = None,
    discount: ArrayLike | None = None,
) -> jax.Array:
    """Returns the n-step return of every step of a rollout.

        target[t] = sum(gamma**k * reward[t + k] for k in range(m))
                    + gamma**m * next_value[t + m - 1]

    The number of steps `m` is `n_step`, or fewer if the episode or the arrays end sooner. If the
    last of the `m` steps is terminated, the `next_value` term is left out.

    Args:
        reward: The rewards, with the shape `[time, ...]`, such as `[time, num_envs]`.
        next_value: The value estimate of each step's next observation, in `reward`'s shape. At the
            end of an episode, use the final observation and not the one after the reset.
        terminated: Whether the episode terminated at each step, in `reward`'s shape. For rewards
            `[time, num_envs, agents]`, the shape `[time, num_envs]` is also accepted.
        truncated: Whether the episode was cut short at each step, as by a time limit. It is shaped
            like `terminated`. None means that no step is truncated.
        n_step: The largest number of rewards to sum. It is static, unless you give `max_n_step`.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced.
        max_n_step: A static upper bound on `n_step`. Give it to let `n_step` be traced, as in a
            schedule. A traced `n_step` is clipped to between 1 and `max_n_step`.
        discount: An optional factor for each step, so that step t is discounted by
            `gamma * discount[t]`. It is shaped like `terminated`, or is one number for all steps. A
            factor of 0 has the same effect as termination.

    Returns:
        The targets, in `reward`'s shape.

    Example:
        >>> jrp.nstep_return([1, 2, 4, 8], [10] * 4, [0, 1, 0, 0], n_step=3, gamma=0.5).tolist()
        [2.0, 2.0, 10.5, 13.0]
    """
    reward, next_value = series.check_alike(reward, next_value=next_value).values()
    most, n_step = scalars.horizon(n_step, max_n_step)
    return _nstep_return(
        reward,
        next_value,
        series.check_flags("terminated", terminated, reward.shape),
        series.optional_flags("truncated", truncated, reward.shape),
        scalars.scalar("gamma", gamma, maximum=1),
        series.optional_discount(discount, reward.shape),
        n_step,
        min(most, len(reward)),
    )


@jit("most")
def _nstep_return(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array | None,
    gamma: jax.Array,
    discount: jax.Array | None,
    n_step: jax.Array | None,
    most: int,
) -> jax.Array:
    reward, next_value = series.widen(reward, next_value)
    gamma = gamma.astype(reward.dtype)
    terminated = series.spread(terminated, reward)
    if discount is not None:
        # Treat a step with a discount of 0 as terminated, so later steps are left out. Merely
        # multiplying them by 0 would not remove a NaN, because `0 * NaN` is NaN.
        discount = series.spread(discount.astype(reward.dtype), reward)
        gamma *= jnp.where(terminated, 0, discount)
        terminated |= discount == 0
    bootstrap = jnp.where(terminated, 0, next_value)
    stops = (terminated | series.spread(truncated, reward)).at[-1:].set(True)

    def one_step_more(k: jax.Array, target: jax.Array) -> jax.Array:
        # The (k + 1)-step target of step t is its reward plus the discounted k-step target of step
        # t + 1.
        longer = reward + gamma * jnp.where(stops, bootstrap, jnp.roll(target, -1, axis=0))
        # A traced `n_step` cannot be the loop's length, because `jax.grad` fails on such a loop. So
        # the loop always runs to the static bound `most`, and `where` keeps `target` unchanged once
        # it covers `n_step` steps.
        return longer if n_step is None else jnp.where(k < n_step, longer, target)

    one_step = vary_with(reward + gamma * bootstrap, (stops, n_step))
    return jax.lax.fori_loop(1, max(most, 1), one_step_more, one_step)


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
    """Returns Retrace targets, for learning action values off-policy (Munos et al., 2016).

        c[t] = lam * min(1, exp(log_ratio[t]))
        target[t] = reward[t] + gamma * (next_value[t] + c[t + 1] * (target[t + 1] - q[t + 1]))

    If step t is terminated, its target is just its reward. If step t is truncated, or is the last
    step in the arrays, the term with `c[t + 1]` is left out.

    Args:
        reward: The rewards, with the shape `[time, ...]`, such as `[time, num_envs]`.
        q: The value estimate of each step's observation and action, in `reward`'s shape.
        next_value: The expected action value under the target policy at each step's next
            observation, in `reward`'s shape. At the end of an episode, use the final observation
            and not the one after the reset.
        log_ratio: The log-probability of each step's action under the target policy, minus its
            log-probability under the policy that acted. It has `reward`'s shape, and may be
            infinite.
        terminated: Whether the episode terminated at each step, in `reward`'s shape. For rewards
            `[time, num_envs, agents]`, the shape `[time, num_envs]` is also accepted.
        truncated: Whether the episode was cut short at each step, as by a time limit. It is shaped
            like `terminated`. None means that no step is truncated.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced.
        lam: The trace decay (lambda), a scalar in [0, 1]. It may be traced.
        valid: An optional mask shaped like `terminated`, which is false for padding. An invalid
            step's results are 0, and the step before it is treated as truncated.
        discount: An optional factor for each step, so that step t is discounted by
            `gamma * discount[t]`. It is shaped like `terminated`, or is one number for all steps. A
            factor of 0 has the same effect as termination.

    Returns:
        The targets for `q`, in `reward`'s shape.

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
    """Returns V-trace advantages and value targets, as used by IMPALA (Espeholt et al., 2018).

        rho[t], c[t] = min(max_rho, exp(log_ratio[t])), min(max_c, exp(log_ratio[t]))
        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        later[t] = gamma * lam * (target[t + 1] - value[t + 1])
        target[t] = value[t] + rho[t] * delta[t] + c[t] * later[t]
        advantage[t] = rho[t] * (delta[t] + later[t])

    If step t is terminated, `next_value[t]` is treated as 0. If step t is terminated or truncated,
    or is the last step in the arrays, `later[t]` is 0. For on-policy data (`log_ratio` is 0) and
    the default limits, the results equal those of `compute_gae`.

    Args:
        reward: The rewards, with the shape `[time, ...]`, such as `[time, num_envs]`.
        value: The value estimate of each step's observation, in `reward`'s shape.
        next_value: The value estimate of each step's next observation, in `reward`'s shape. At the
            end of an episode, use the final observation and not the one after the reset.
        log_ratio: The log-probability of each step's action under the target policy, minus its
            log-probability under the policy that acted. It has `reward`'s shape, and may be
            infinite.
        terminated: Whether the episode terminated at each step, in `reward`'s shape. For rewards
            `[time, num_envs, agents]`, the shape `[time, num_envs]` is also accepted.
        truncated: Whether the episode was cut short at each step, as by a time limit. It is shaped
            like `terminated`. None means that no step is truncated.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced.
        lam: The trace decay (lambda), a scalar in [0, 1]. It may be traced.
        max_rho: The upper limit of `rho`, the importance ratio that weights a step's own TD error.
            It may be traced, and `inf` means no limit.
        max_c: The upper limit of `c`, the importance ratio that weights the TD errors of later
            steps. It may be traced, and `inf` means no limit.
        valid: An optional mask shaped like `terminated`, which is false for padding. An invalid
            step's results are 0, and the step before it is treated as truncated.
        discount: An optional factor for each step, so that step t is discounted by
            `gamma * discount[t]`. It is shaped like `terminated`, or is one number for all steps. A
            factor of 0 has the same effect as termination.

    Returns:
        The pair `(advantage, target)`, both in `reward`'s shape. The advantages are for the policy
        gradient, and the targets are for the value function.

    Example:
        >>> advantage, target = jrp.vtrace(
        ...     reward=[1, 2], value=[0, 4], next_value=[4, 8], terminated=[0, 0], gamma=0.5,
        ...     log_ratio=jnp.log(jnp.array([1, 0.5])))
        >>> advantage.tolist(), target.tolist()
        ([3.5, 1.0], [3.5, 5.0])
    """
    series = {"reward": reward, "value": value, "next_value": next_value, "log_ratio": log_ratio}
    flags, fractions = (terminated, truncated, valid), {"gamma": gamma, "lam": lam}
    limits = {"max_rho": _check_limit("max_rho", max_rho), "max_c": _check_limit("max_c", max_c)}
    return estimate(_vtrace, series, flags, discount, fractions, **limits)


def _check_limit(name: str, value: Any) -> Any:
    """Validates V-trace's `max_rho` or `max_c`, which is a scalar, or `inf` for no limit."""
    return value if isinstance(value, float) and value == math.inf else scalars.scalar(name, value)


def _clipped_ratio(log_ratio: Array, limit: Array | float) -> Array:
    """Returns `min(exp(log_ratio), limit)`."""
    # Take the minimum before `exp`. Otherwise a large `log_ratio` could overflow to infinity, which
    # would make the gradient NaN.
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
    """One step of Retrace, which passes `lam * clipped_ratio * (target - q)` to the step before."""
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
    """One step of V-trace, which passes `target - value` to the step before."""
    rho, c = _clipped_ratio(log_ratio, max_rho), _clipped_ratio(log_ratio, max_c)
    delta, trace = reward + gamma * next_value - value, gamma * lam * later.value
    correction = rho * delta + c * trace
    return correction, (rho * (delta + trace), value + correction)
