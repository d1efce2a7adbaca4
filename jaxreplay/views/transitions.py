"""Reading n-step transitions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.checks.index import as_index
from jaxreplay.records import Batch, Draw, Index
from jaxreplay.sampling.draw import Request, check_request
from jaxreplay.storage import ring
from jaxreplay.storage.rows import Row
from jaxreplay.storage.state import Buffer, check_buffer
from jaxreplay.storage.streams import Position


def sample(
    buffer: Buffer,
    key: jax.Array,
    batch_size: int | Sequence[int],
    *,
    n_step: int = 1,
    gamma: Any = None,
    beta: Any = 1.0,
    uniform: bool = False,
    normalize: bool = True,
) -> Batch:
    """Returns a random batch: `draw`, then `transitions`, which describe the options.

    Every leaf of the `Batch` starts with the shape `batch_size`.

    Example:
        >>> step = jrp.Transition(jnp.zeros(3), 0, 1.0, False, False, jnp.ones(3))
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> batch = jrp.sample(buffer, jax.random.key(0), 2, gamma=0.5)
        >>> batch.obs.shape, batch.discount.tolist()
        ((2, 3), [0.5, 0.5])
    """
    check_buffer(buffer)
    n_step, gamma = _check_horizon(buffer, n_step, gamma)
    request = check_request(key, batch_size, beta, uniform, normalize)
    return _sample(buffer, request, gamma, n_step)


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
    check_buffer(buffer)
    as_index(index)
    n_step, gamma = _check_horizon(buffer, n_step, gamma)
    return _transitions(buffer, index, gamma, n_step)


def _check_horizon(buffer: Buffer, n_step: Any, gamma: Any) -> tuple[int, Any]:
    n_step = options.whole_number("n_step", n_step)
    if gamma is not None:
        gamma = options.scalar("gamma", gamma, maximum=1)
    elif n_step > 1:
        raise ValueError(f"n_step={n_step} needs gamma to discount the rewards: pass gamma=0.99.")
    return min(n_step, buffer._streams.length), gamma


@functools.partial(jax.jit, static_argnames="n_step")
def _sample(buffer: Buffer, request: Request, gamma: jax.Array | None, n_step: int) -> Batch:
    return _transitions(buffer, request.draw_from(buffer), gamma, n_step)


@functools.partial(jax.jit, static_argnames="n_step")
def _transitions(
    buffer: Buffer, chosen: Draw | Index, gamma: jax.Array | None, n_step: int
) -> Batch:
    index = as_index(chosen)
    start = buffer._streams.locate(index)
    rows, taken = _read_ahead(buffer, start, n_step)
    steps = taken.sum(0, dtype=jnp.int32)
    terminated = (taken & rows.terminated).any(0)
    reward, discount = _discount(rows.reward, taken, steps, terminated, gamma)

    observations = buffer._observations
    obs_slot, step = rows.obs_slot[0], rows.step[0]
    next_slot = ring.forward(obs_slot, steps, observations.slots)
    weight = probability = None
    if isinstance(chosen, Draw):
        weight = jnp.where(start.live, chosen.weight, 0)
        probability = jnp.where(start.live, chosen.probability, 0)
    return Batch(
        obs=observations.read(start.env, obs_slot, step, start.live),
        action=buffer._action.read(start.env, start.slot),
        reward=reward,
        discount=discount,
        terminated=terminated,
        truncated=(taken & rows.truncated).any(0),
        steps=steps,
        next_obs=observations.read(start.env, next_slot, step + steps, start.live),
        extras=buffer._extras.read(start.env, start.slot),
        index=index,
        valid=start.live,
        weight=weight,
        probability=probability,
    )


def _read_ahead(buffer: Buffer, start: Position, n_step: int) -> tuple[Row, jax.Array]:
    """Reads `[n_step, *batch]` rows, and says which belong to the transition."""
    streams = buffer._streams
    ahead = jnp.expand_dims(jnp.arange(n_step, dtype=jnp.int32), range(1, 1 + start.env.ndim))
    held = start.live[None] & (ahead < (streams.size[start.env] - start.offset)[None])
    slot = jnp.where(held, ring.forward(start.slot[None], ahead, streams.length), streams.length)
    rows = buffer._rows.read(start.env[None], slot)
    last = jnp.where(rows.terminated | rows.truncated, ahead, n_step).min(0, keepdims=True)
    return rows, held & (ahead <= last)


def _discount(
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
    # Selecting, where multiplying by 0 would let another episode's NaN through.
    rewards = jnp.where(jnp.expand_dims(taken, range(taken.ndim, rewards.ndim)), rewards, 0)
    reward = (jnp.expand_dims(powers[:-1], range(1, rewards.ndim)) * rewards).sum(0)
    discount = jnp.where(terminated | (steps == 0), 0, powers[steps])
    return reward, jax.lax.broadcast_in_dim(discount, reward.shape, range(discount.ndim))
