"""Reading up to n steps as one transition."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Scalar
from jaxreplay.checks import scalars
from jaxreplay.checks.records import as_draw
from jaxreplay.records import Batch, Draw, Index
from jaxreplay.runtime.xla import select
from jaxreplay.storage import Buffer, Cursor, Cut, Facts, Store, after_read, check_store, compiled
from jaxreplay.views.weights import weights


def transitions(
    buffer: Buffer, index: Draw | Index, *, n_step: int = 1, gamma: Scalar | None = None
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
    return compiled_transitions(buffer, as_draw(index), *check_horizon(buffer, n_step, gamma))


def check_horizon(store: Store, n_step: Any, gamma: Any) -> tuple[int, Any]:
    n_step = scalars.whole_number("n_step", n_step)
    if not isinstance(store, Buffer) and (n_step > 1 or gamma is not None):
        raise ValueError("A ring has no rewards or episodes, so it takes no n_step or gamma.")
    if gamma is not None:
        gamma = scalars.scalar("gamma", gamma, maximum=1)
    elif n_step > 1:
        raise ValueError(f"n_step={n_step} needs gamma to discount the rewards: pass gamma=0.99.")
    return min(n_step, Facts(store).room), gamma  # no read is longer than a stream


def read_transitions(buffer: Buffer, drawn: Draw, n_step: int, gamma: jax.Array | None) -> Batch:
    start = Cursor.at(buffer, drawn.index)
    ahead = start.window(0, n_step)
    headers, extras = ahead.header(), start.extras()
    # A break was stored as `truncated`, so the flags stop the sum there too.
    outcome = sum_steps(ahead.valid, headers.reward, headers.terminated, headers.truncated, gamma)
    first = jax.tree.map(lambda leaf: leaf[0], headers)
    return Batch(
        obs=start.obs(first),
        action=start.action(),
        next_obs=start.obs(first, later=outcome["steps"]),
        extras=extras,
        index=after_read(drawn.index, extras),
        valid=start.valid,
        **outcome,
        **weights(drawn, start.valid),
    )


compiled_transitions = compiled(drawn=Cut.BATCH, returns=Cut.BATCH, static=("n_step",))(
    read_transitions
)


def sum_steps(
    held: jax.Array,
    rewards: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: jax.Array | None,
) -> dict[str, Any]:
    """Sums `[n_step, *batch]` consecutive steps up to the first flag, or the last that is held.

    Returns a `Batch`'s `steps`, `reward`, `discount`, `terminated` and `truncated`.
    """
    n_step, time = len(held), jax.lax.broadcasted_iota(jnp.int32, held.shape, 0)
    first_flag = jnp.where(terminated | truncated, time, n_step).min(0, keepdims=True)
    taken = held & (time <= first_flag)
    steps = taken.sum(0, dtype=jnp.int32)
    flags = {"terminated": (taken & terminated).any(0), "truncated": (taken & truncated).any(0)}
    if gamma is None:  # and so there is one step
        return {"steps": steps, "reward": rewards[0], "discount": None, **flags}
    powers = gamma.astype(rewards.dtype) ** jnp.arange(n_step + 1, dtype=rewards.dtype)
    reward = (jnp.expand_dims(powers[:-1], range(1, rewards.ndim)) * select(taken, rewards, 0)).sum(
        0
    )
    discount = jnp.where(flags["terminated"] | (steps == 0), 0, powers[steps])
    # A reward with several entries gets a discount for each.
    discount = jax.lax.broadcast_in_dim(discount, reward.shape, range(discount.ndim))
    return {"steps": steps, "reward": reward, "discount": discount, **flags}
