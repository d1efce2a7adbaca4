"""Reading transitions as if their goal had been one that was reached."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import arrays, options
from jaxreplay.checks.index import as_index
from jaxreplay.dispatch import batch_axis, compiled
from jaxreplay.records import Batch, Draw, Index, PyTree, Transition
from jaxreplay.sampling.shares import deal_rows
from jaxreplay.storage.state import Buffer, across, check_store
from jaxreplay.views.chosen import weights
from jaxreplay.views.future import choose_future
from jaxreplay.views.sequences import read_sequences
from jaxreplay.views.transitions import check_horizon, discounted, read_transitions, steps_taken
from jaxreplay.xla import select


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Tells `relabel` what goals mean in a task. Each function takes one unbatched value.

    Attributes:
        achieved_goal: `obs -> goal`: the goal that this observation reaches; any pytree.
        set_goal: `(obs, goal) -> obs`: the observation, aiming at that goal instead.
        reward: `step -> reward`, for a `Transition` whose `obs` and `next_obs` have the new goal.
            Its other fields are as stored.
        terminated: `step -> flag`, likewise. If success ends no episode, `step.terminated`.
    """

    achieved_goal: Callable[[PyTree], PyTree]
    set_goal: Callable[[PyTree, PyTree], PyTree]
    reward: Callable[[Transition], Any]
    terminated: Callable[[Transition], Any]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not callable(value):
                raise TypeError(f"Hindsight's {name} must be a function, got {value!r}.")


def relabel(
    buffer: Buffer,
    key: jax.Array,
    index: Draw | Index,
    hindsight: Hindsight,
    *,
    share: Any = 0.8,
    goal: Draw | Index | None = None,
    n_step: int = 1,
    gamma: Any = None,
) -> Batch:
    """Like `transitions`, but a share of the rows get a new goal.

    In those rows, reward and termination are recomputed at every step, and the read stops at the
    first that now terminates. A stored termination that no longer holds reads as truncated.

    Args:
        buffer: From `init`.
        key: Picks the rows, and their goals.
        index: A `Draw`, whose weights and probabilities carry over, or an `Index`, of any shape.
        hindsight: The task.
        share: Of the last axis, rounded up or down at random. In [0, 1]; may be traced.
        goal: For each row, the transition whose `next_obs` achieves its new goal. By default
            `future`'s uniform choice. A row whose goal is dead stays as stored.
        n_step: The most steps to read. Static.
        gamma: The discount, as in `transitions`.

    Example:
        >>> task = jrp.Hindsight(
        ...     achieved_goal=lambda obs: obs["at"],
        ...     set_goal=lambda obs, goal: {**obs, "goal": goal},
        ...     reward=lambda step: jnp.where(step.next_obs["at"] == step.obs["goal"], 0.0, -1.0),
        ...     terminated=lambda step: step.next_obs["at"] == step.obs["goal"])
        >>> miss = jrp.Transition({"at": 0, "goal": 9}, 0, -1.0, False, False, {"at": 1, "goal": 9})
        >>> buffer, key = jrp.add(jrp.init(miss, 8), miss), jax.random.key(0)
        >>> batch = jrp.relabel(buffer, key, jrp.draw(buffer, key, 2), task, share=0.5, gamma=0.5)
        >>> sorted(zip(batch.obs["goal"].tolist(), batch.reward.tolist(), batch.discount.tolist()))
        [(1, 0.0, 0.0), (9, -1.0, 0.5)]
    """
    check_store(buffer, Buffer)
    key, shape = options.prng_key(key), as_index(index).shape
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight must be a Hindsight, got {type(hindsight).__name__}.")
    goal = None if goal is None else as_index(goal, "goal")
    if goal is not None and goal.shape != shape:
        raise ValueError(f"goal has shape {goal.shape}, expected index's {shape}.")
    n_step, gamma = check_horizon(buffer, n_step, gamma)
    share = options.scalar("share", share, maximum=1)
    return _relabel(buffer, key, index, hindsight, share, goal, gamma, n_step)


def _layout(chosen: Draw | Index, **_: Any) -> tuple[dict[str, int], int]:
    return dict.fromkeys(("chosen", "goal"), batch_axis(chosen)), batch_axis(chosen)


@compiled(_layout, static=("n_step",))
def _relabel(
    buffer: Buffer,
    key: jax.Array,
    chosen: Draw | Index,
    hindsight: Hindsight,
    share: jax.Array,
    goal: Index | None,
    gamma: jax.Array | None,
    n_step: int,
) -> Batch:
    index, share = as_index(chosen), share.astype(jnp.float32)
    rows_key, goal_key = jax.random.split(across(buffer).own_key(key))
    if goal is None:
        goal = choose_future(buffer, goal_key, index, None, "uniform")
    reached = read_transitions(buffer, goal, None, 1)
    window = read_sequences(buffer, index, n_step, 0, False)
    stored = Transition(**{name: getattr(window, name) for name in Transition.__dataclass_fields__})

    aim = jax.vmap(functools.partial(_aim_at, hindsight))
    rows = math.prod(index.shape)
    aimed = jax.vmap(aim, (0, None))(
        jax.tree.map(lambda x: x.reshape(n_step, rows, *x.shape[window.valid.ndim :]), stored),
        jax.tree.map(lambda x: x.reshape(rows, *x.shape[reached.valid.ndim :]), reached.next_obs),
    )
    picked = deal_rows(rows_key, index.shape, jnp.stack([share, 1 - share])) == 0
    changed = window.valid & (picked & reached.valid)[None]
    steps = jax.tree.map(
        lambda new, old: select(changed, new.reshape(old.shape), old), aimed, stored
    )

    taken = steps_taken(window.valid, steps.terminated | steps.truncated)
    count, terminated = taken.sum(0, dtype=jnp.int32), (taken & steps.terminated).any(0)
    reward, discount = discounted(steps.reward, taken, count, terminated, gamma)
    first = jax.tree.map(lambda x: x[0], steps)
    return Batch(
        obs=first.obs,
        action=first.action,
        reward=reward,
        discount=discount,
        terminated=terminated,
        truncated=(taken & steps.truncated).any(0),
        steps=count,
        next_obs=jax.tree.map(lambda x: _at_step(x, jnp.maximum(count - 1, 0)), steps.next_obs),
        extras=first.extras,
        index=window.start,
        valid=window.valid[0],
        **weights(chosen, window.valid[0]),
    )


def _aim_at(hindsight: Hindsight, step: Transition, reached: PyTree) -> Transition:
    """One step, as it would have been with the goal that `reached` achieves."""

    def like(name: str, value: PyTree, stored: PyTree) -> PyTree:
        spec = arrays.describe(name, stored)
        return arrays.cast(arrays.conform(name, value, spec, arrays.Axes(hints=False)), spec)

    goal = hindsight.achieved_goal(reached)
    # set_goal gets new containers, as it may well assign to a dict's key.
    obs, next_obs = (
        like("set_goal(obs, goal)", hindsight.set_goal(jax.tree.map(lambda x: x, each), goal), each)
        for each in (step.obs, step.next_obs)
    )
    step = step.replace(obs=obs, next_obs=next_obs)
    flag = arrays.flags("terminated(step)", hindsight.terminated(step))
    terminated = like("terminated(step)", flag, step.terminated)
    return step.replace(
        reward=like("reward(step)", hindsight.reward(step), step.reward),
        terminated=terminated,
        truncated=step.truncated | (step.terminated & ~terminated),
    )


def _at_step(values: jax.Array, step: jax.Array) -> jax.Array:
    step = jnp.expand_dims(step[None], range(step.ndim + 1, values.ndim))
    return jnp.take_along_axis(values, step, axis=0)[0]
