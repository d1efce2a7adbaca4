"""Reading n-step transitions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.index import as_index
from jaxreplay.dispatch import by_row, compiled
from jaxreplay.records import Batch, Draw, Index
from jaxreplay.storage import wrap
from jaxreplay.storage.state import Buffer, Store, check_store
from jaxreplay.views.chosen import after_extras, read_extras, weights
from jaxreplay.xla import select


def transitions(
    buffer: Buffer, index: Draw | Index, *, n_step: int = 1, gamma: Any = None
) -> Batch:
    """Reads up to `n_step` steps from each index, as one transition.

    A read stops early at an episode's end, a break or the newest transition, and `steps` says how
    far it got. A dead index gives a row of zeros with `valid=False`.

    Args:
        buffer: From `init`.
        index: A `Draw`, whose weights and probabilities carry over, or an `Index`, of any shape.
        n_step: The most steps to read. Static.
        gamma: The discount, a scalar in [0, 1] that may be traced. Needed if `n_step > 1`.

    Returns:
        A `Batch` whose leaves start with the index's shape.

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
    as_index(index)
    n_step, gamma = check_horizon(buffer, n_step, gamma)
    return read_transitions(buffer, index, gamma, n_step)


def check_horizon(buffer: Store, n_step: Any, gamma: Any) -> tuple[int, Any]:
    n_step = options.whole_number("n_step", n_step)
    if not isinstance(buffer, Buffer) and (n_step > 1 or gamma is not None):
        raise ValueError("A ring has no rewards or episodes, so it takes no n_step or gamma.")
    if gamma is not None:
        gamma = options.scalar("gamma", gamma, maximum=1)
    elif n_step > 1:
        raise ValueError(f"n_step={n_step} needs gamma to discount the rewards: pass gamma=0.99.")
    return min(n_step, buffer._streams.length), gamma


@compiled(by_row, static=("n_step",))
def read_transitions(
    buffer: Buffer, chosen: Draw | Index, gamma: jax.Array | None, n_step: int
) -> Batch:
    index = as_index(chosen)
    start = buffer._streams.locate(index)
    ahead = buffer._streams.window(start, 0, n_step)
    rows = buffer._rows.read(ahead.env, ahead.slot)
    taken = steps_taken(ahead.live, rows.terminated | rows.truncated)
    steps = taken.sum(0, dtype=jnp.int32)
    terminated = (taken & rows.terminated).any(0)
    reward, discount = discounted(rows.reward, taken, steps, terminated, gamma)

    observations = buffer._observations
    obs_slot, step = rows.obs_slot[0], rows.step[0]
    next_slot = wrap.forward(obs_slot, steps, observations.slots)
    extras = read_extras(buffer, start.env, start.slot)
    return Batch(
        obs=observations.read(start.env, obs_slot, step, start.live),
        action=buffer._action.read(start.env, start.slot),
        reward=reward,
        discount=discount,
        terminated=terminated,
        truncated=(taken & rows.truncated).any(0),
        steps=steps,
        next_obs=observations.read(start.env, next_slot, step + steps, start.live),
        extras=extras,
        index=after_extras(index, extras),
        valid=start.live,
        **weights(chosen, start.live),
    )


def steps_taken(held: jax.Array, ends: jax.Array) -> jax.Array:
    """Which of `[n_step, *batch]` consecutive steps belong to the transition."""
    ahead = jax.lax.broadcasted_iota(jnp.int32, held.shape, 0)
    return held & (ahead <= jnp.where(ends, ahead, len(held)).min(0, keepdims=True))


def discounted(
    rewards: jax.Array,
    taken: jax.Array,
    steps: jax.Array,
    terminated: jax.Array,
    gamma: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the discounted sum of the rewards taken, and the discount for what follows."""
    if gamma is None:
        return rewards[0], None
    n_step = len(rewards)
    powers = gamma.astype(rewards.dtype) ** jnp.arange(n_step + 1, dtype=rewards.dtype)
    rewards = select(taken, rewards, 0)
    reward = (jnp.expand_dims(powers[:-1], range(1, rewards.ndim)) * rewards).sum(0)
    discount = jnp.where(terminated | (steps == 0), 0, powers[steps])
    return reward, jax.lax.broadcast_in_dim(discount, reward.shape, range(discount.ndim))
