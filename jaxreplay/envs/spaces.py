"""Gymnasium's spaces as pytrees."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require


def map_space(function: Callable[..., Any], space: Any, *values: Any) -> PyTree:
    """Calls `function(leaf_space, *leaves)` over a space, into plain dicts and tuples."""
    spaces = require("gymnasium.spaces", "gymnasium")
    if isinstance(space, spaces.Dict):
        return {k: map_space(function, x, *(v[k] for v in values)) for k, x in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(function, x, *(v[k] for v in values)) for k, x in enumerate(space))
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise TypeError(
            f"{space} has no fixed shape, so a buffer cannot hold it. Use Box, Discrete, "
            f"MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )
    return function(space, *values)


def spec_of(space: Any) -> PyTree:
    return map_space(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), space)


def copy_of(space: Any, value: Any) -> PyTree:
    """A value of the space, or a batch of them, in arrays that the environment cannot reuse."""
    return map_space(lambda _, leaf: np.array(leaf), space, value)
