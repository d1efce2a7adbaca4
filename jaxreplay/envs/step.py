"""`Step`, the record that every adapter's `step` method returns."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Leaf, PyTree
from jaxreplay.records import Transition

# The type hint for an environment from Gymnasium, Brax or another library. It is `Any` because
# those libraries may not be installed.
Env: TypeAlias = Any


def own_copy(obs: PyTree) -> PyTree:
    """Copies an observation that the state has too, because JAX cannot donate one array twice."""
    return jax.tree.map(jnp.copy, obs)


class Step(NamedTuple):
    """The result of stepping all of an adapter's environments once.

    Store the step with `add(buffer, step.transition)`. The arrays in `obs`, `transition` and
    `mask` have a leading axis of length `num_envs`, unless `num_envs` is None.

    Attributes:
        obs: The observations that the policy should act on next. After an episode ends, this may
            already be the first observation of the new episode.
        transition: The `Transition` to store. Its `next_obs` is the observation that the action led
            to, even if the environment was then reset.
        mask: False for each environment that used this step to reset, and so has no real
            transition. `add`, `extend` and the other writes leave such steps out by themselves. If
            you build a new `Transition` from the fields, pass them this `mask`. If you train on
            stacked steps without a buffer, multiply your loss by it.
        info: The `info` that the environment returned.

    Example:
        >>> def move(key, x, action):
        ...     return x + action, x + action, 1.0, False, False, {}
        >>> env = jrp.envs.JaxAdapter(lambda key: (0, 0), move, action=0)
        >>> obs, state = env.reset(jax.random.key(0))
        >>> state, step = env.step(jax.random.key(1), state, 3)
        >>> buffer = jrp.add(jrp.init(env.example, 8), step.transition)
        >>> int(step.obs), int(jrp.size(buffer))
        (3, 1)
    """

    obs: PyTree
    transition: Transition
    mask: Leaf
    info: PyTree
