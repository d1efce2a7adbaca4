"""Generalized advantage estimation (GAE), discounted returns and lambda returns."""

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
    """Computes GAE for step t, as part of a loop from the last step to the first.

    Returns `(carry, (advantage, target))`. `carry` is the advantage again, for step t - 1 to use.

    `later.value` is step t + 1's advantage. It is 0 if the episode or the data ends at step t.
    """
    advantage = reward - value + gamma * (next_value + lam * later.value)
    return advantage, (advantage, advantage + value)


def _discounted(
    later: Later, reward: Array, gamma: Array, next_value: Array | float = 0
) -> tuple[Array, Array]:
    """Computes the discounted return of step t, as part of a loop from the last step to the first.

    Returns `(carry, target)`. Both are step t's return, and `carry` is for step t - 1 to use.

    `later.value` is step t + 1's return. `later.linked` is false if the episode or the data ends at
    step t.
    """
    target = reward + gamma * jnp.where(later.linked, later.value, next_value)
    return target, target


def _lambda(
    later: Later, reward: Array, next_value: Array, gamma: Array, lam: Array
) -> tuple[Array, Array]:
    """Computes the TD(lambda) target of step t, as part of a loop from the last step to the first.

    Returns `(carry, target)`. The two are equal, and `carry` is for step t - 1 to use.

    `later.value` is step t + 1's target. `later.linked` is false if the episode or the data ends at
    step t.
    """
    mixed = (1 - lam) * next_value + lam * later.value
    target = reward + gamma * jnp.where(later.linked, mixed, next_value)
    return target, target
