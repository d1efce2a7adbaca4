"""`transitions`, which reads one-step and n-step transitions and sums their rewards."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import Integer, Scalar
from jaxreplay.checks import scalars
from jaxreplay.checks.series import spread
from jaxreplay.core.validate import as_draw
from jaxreplay.records import Batch, Draw, Index
from jaxreplay.storage.read import BufferCursor
from jaxreplay.storage.store import Buffer, Store, check_store, compiled
from jaxreplay.xla import cumulative
from jaxreplay.xla.indexing import select, unstack
from jaxreplay.xla.sharding import Partition

# Up to this many discounts are multiplied one by one, because `cumprod` launches extra kernels on a
# GPU. For more, the time to compile would grow with their number.
_FEW_STEPS = 10


def transitions(
    buffer: Buffer,
    index: Draw | Index,
    *,
    n_step: Integer = 1,
    max_n_step: int | None = None,
    gamma: Scalar | None = None,
) -> Batch:
    """Reads the transition at each index, optionally combining `n_step` steps into one.

    An n-step transition has the first step's observation and action, the discounted sum of the
    steps' rewards, and the last step's `next_obs`. It covers fewer than `n_step` steps if it
    reaches the end of the episode, an unflagged reset, or the environment's newest transition. The
    result's `steps` field gives the number of steps that it covers.

    Args:
        buffer: A buffer from `init`.
        index: A `Draw` or an `Index`, of any shape. A `Draw`'s weights and probabilities are copied
            to the result.
        n_step: The largest number of steps to combine. It is static, unless you give `max_n_step`.
        max_n_step: A static upper bound on `n_step`. Give it to let `n_step` be traced, as in a
            schedule. A traced `n_step` is clipped to between 1 and `max_n_step`, and every call
            costs as much as reading `max_n_step` steps.
        gamma: The discount factor, a scalar in [0, 1]. It may be traced. It is required for more
            than one step. Without it, the result's `discount` is None.

    Returns:
        A `Batch` whose leaves start with the shape of `index`. Where `index` is invalid or stale
        (its transition is no longer stored), the row is zeros with `valid=False`.

    Example:
        >>> step = jrp.Transition(0, 0, 1.0, False, False, 1)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> first = jrp.draw(buffer, jax.random.key(0), 1)
        >>> buffer = jrp.add(buffer, step.replace(obs=1, next_obs=2))
        >>> batch = jrp.transitions(buffer, first, n_step=3, gamma=0.5)
        >>> batch.steps.item(), batch.reward.item(), batch.discount.item(), batch.next_obs.item()
        (2, 1.5, 0.25, 2)
    """
    check_store(buffer, Buffer)
    horizon = check_horizon(buffer, n_step, max_n_step, gamma)
    return compiled_transitions(buffer, as_draw(index), horizon)


def read_transitions(buffer: Buffer, drawn: Draw, horizon: Horizon) -> Batch:
    """This is `transitions` without the checks and the jit."""
    start = BufferCursor.at(buffer, drawn.index)
    ahead = start.window(0, horizon.max_steps)
    headers, (extras, index) = ahead.header(), start.extras(drawn.index)
    # `sum_steps` finds the end of an episode from `terminated` and `truncated` alone. That is
    # enough: if an environment was reset with neither flag set, `add` marked the step before the
    # reset as truncated.
    outcome = sum_steps(ahead.valid, headers, horizon)
    first = jax.tree.map(lambda leaf: leaf[0], headers)
    return Batch(
        obs=start.obs(first),
        action=start.action(),
        next_obs=start.obs(first, later=outcome["steps"]),
        extras=extras,
        index=index,
        valid=start.valid,
        **outcome,
        **start.weights(drawn),
    )


compiled_transitions = compiled(drawn=Partition.BATCH, returns=Partition.BATCH)(read_transitions)


class Horizon(struct.PyTreeNode):
    """The options of an n-step transition, which reads `max_steps` and sums `n_step` of them.

    `max_steps` is static. `n_step` may be traced, and is None if all steps are summed.
    """

    max_steps: int = struct.field(pytree_node=False)
    n_step: jax.Array | None = None
    gamma: jax.Array | None = None


def check_horizon(store: Store, n_step: Any, max_n_step: Any, gamma: Any) -> Horizon:
    most, n_step = scalars.horizon(n_step, max_n_step)
    if not store._has_episodes and (most > 1 or n_step is not None or gamma is not None):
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
    return Horizon(min(most, store._capacity_per_env), n_step, gamma)


def sum_steps(stored: jax.Array, steps: Any, horizon: Horizon) -> dict[str, Any]:
    """Combines `steps` into an n-step transition's `steps`, `reward`, `discount` and flags.

    The inputs are `[horizon.max_steps, *batch, ...]`. The sum stops after `n_step` steps, at the
    end of the episode, or at the last step that is `stored`.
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
        # `factors[k]` is the product of the discounts of the steps before step k.
        factors, product = _products(spread(select(taken, steps.discount, 1), rewards))
        # After a discount of 0, as when one agent dies, later rewards must not count. `where`
        # removes them, because multiplying by 0 would not remove a NaN.
        rewards, discount = factors * jnp.where(factors == 0, 0, rewards), product * discount
    reward = (spread(powers[:-1], rewards) * rewards).sum(0)
    return {"reward": reward, "discount": discount, **ends}


def _products(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the product of the values before each step, and the product of them all."""
    one = jnp.ones_like(values[0])
    if len(values) <= _FEW_STEPS:
        *earlier, product = itertools.accumulate(unstack(values), operator.mul, initial=one)
        return jnp.stack(earlier), product
    products = jax.lax.cumprod(values)
    return cumulative.previous(products, one), products[-1]
