"""Building n-step transitions: validating the options, and summing the discounted rewards."""

import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.checks import scalars
from jaxreplay.checks.series import spread
from jaxreplay.runtime.indexing import select, unstack
from jaxreplay.storage import Buffer, Metadata, Store


class Horizon(struct.PyTreeNode):
    """The validated options that say how to combine several steps into one n-step transition.

    Attributes:
        most: The number of steps to read from the buffer. It is static. It comes from the user's
            `max_n_step` if that was given, and otherwise from `n_step`.
        n_step: How many of the steps that were read to sum, which may be traced. None means all of
            them.
        gamma: The discount factor, or None if the caller gave none.
    """

    most: int = struct.field(pytree_node=False)
    n_step: jax.Array | None = None
    gamma: jax.Array | None = None


def check_horizon(store: Store, n_step: Any, max_n_step: Any, gamma: Any) -> Horizon:
    """Validates the options for n-step transitions, and returns them together as a `Horizon`."""
    most, n_step = scalars.horizon(n_step, max_n_step)
    if not isinstance(store, Buffer) and (most > 1 or n_step is not None or gamma is not None):
        raise ValueError(
            f"A {type(store).__name__.lower()} has no rewards or episodes, so n_step, max_n_step "
            f"and gamma do not apply. Leave them out, or store transitions in a buffer from init."
        )
    if gamma is not None:
        gamma = scalars.scalar("gamma", gamma, maximum=1)
    elif most > 1:
        name = "n_step" if max_n_step is None else "max_n_step"
        raise ValueError(
            f"{name}={most} needs gamma to discount the rewards. Pass one, such as gamma=0.99."
        )
    # An n-step transition comes from one environment, so there is no point in reading more steps
    # than one environment can store.
    return Horizon(min(most, Metadata(store).capacity_per_env), n_step, gamma)


def sum_steps(stored: jax.Array, steps: Any, horizon: Horizon) -> dict[str, Any]:
    """Combines consecutive steps into the reward, discount and flags of one n-step transition.

    The sum stops after `n_step` steps, at the end of the episode, or at the last stored step,
    whichever comes first.

    Args:
        stored: Whether each step is in the buffer, with the shape `[horizon.most, *batch]`. The
            first axis is time, and `horizon.most` is the number of steps that were read.
        steps: A record with the steps' `reward`, `discount`, `terminated` and `truncated`, each
            with the shape `[horizon.most, *batch, ...]`.
        horizon: The validated `n_step` and `gamma`.

    Returns:
        A dict with the `Batch` fields `steps`, `reward`, `discount`, `terminated` and `truncated`.
    """
    time = jax.lax.broadcasted_iota(jnp.int32, stored.shape, 0)
    last = jnp.where(steps.terminated | steps.truncated, time, len(stored)).min(0, keepdims=True)
    if horizon.n_step is not None:
        last = jnp.minimum(last, jnp.maximum(horizon.n_step, 1) - 1)
    taken = stored & (time <= last)
    count, terminated = taken.sum(0, dtype=jnp.int32), (taken & steps.terminated).any(0)
    ends = {"steps": count, "terminated": terminated, "truncated": (taken & steps.truncated).any(0)}
    if horizon.gamma is None:  # `gamma` is optional only for one step, which needs no sum.
        return {"reward": steps.reward[0], "discount": None, **ends}

    rewards, dtype = select(taken, steps.reward, 0), steps.reward.dtype
    # The gradient of `gamma**0` is NaN at gamma = 0, so that power is computed as `1**0`.
    exponent = jnp.arange(len(stored) + 1, dtype=dtype)
    powers = jnp.where(exponent == 0, 1, horizon.gamma.astype(dtype)) ** exponent
    discount = spread(jnp.where(terminated | (count == 0), 0, powers[count]), rewards[0])
    if steps.discount is not None:
        step_discounts = unstack(spread(select(taken, steps.discount, 1), rewards))
        # `factors[k]` is the product of the discounts of the steps before step k, and `product`
        # covers all steps. A Python loop computes them, because `jnp.cumprod` would launch extra
        # kernels on a GPU.
        *earlier, product = itertools.accumulate(
            step_discounts, operator.mul, initial=jnp.ones_like(discount)
        )
        factors = jnp.stack(earlier)
        # After a discount of 0, as when one agent dies, later rewards must not count. `where`
        # removes them, because multiplying by 0 would not remove a NaN.
        rewards, discount = factors * jnp.where(factors == 0, 0, rewards), product * discount
    reward = (spread(powers[:-1], rewards) * rewards).sum(0)
    return {"reward": reward, "discount": discount, **ends}
