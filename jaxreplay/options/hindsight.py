"""What goals mean in a task."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax

from jaxreplay.aliases import ArrayLike, PyTree
from jaxreplay.records import Transition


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
    reward: Callable[[Transition], ArrayLike]
    terminated: Callable[[Transition], ArrayLike]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not callable(value):
                raise TypeError(f"Hindsight's {name} must be a function, got {value!r}.")
