"""Gymnasium's spaces as pytrees."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree, Shape
from jaxreplay.checks.packages import require


@functools.cache
def _spaces() -> Any:
    """Remembered, since every step needs it several times."""
    return require("gymnasium.spaces", "gymnasium")


def map_space(function: Callable[..., Any], space: Any, *values: Any) -> PyTree:
    """Calls `function(leaf_space, *leaves)` over a space, into plain dicts and tuples."""
    spaces = _spaces()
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


def as_action(space: Any, action: Any, envs: Shape) -> PyTree:
    """A copy of `action` in the space's dtypes, which some environments insist on."""

    def convert(leaf_space: Any, value: Any) -> np.ndarray:
        array, expected = np.array(value), envs + leaf_space.shape
        if array.shape != expected:
            raise ValueError(f"action has shape {array.shape}, expected {expected}.")
        converted = array.astype(leaf_space.dtype)
        if converted.dtype.kind != "f" and (converted != array).any():
            raise ValueError(f"action holds {array}, which {leaf_space} cannot.")
        return converted

    return map_space(convert, space, action)


def copy_of(space: Any, value: Any) -> PyTree:
    """A value of the space, or a batch of them, in arrays that the environment cannot reuse."""
    return map_space(lambda _, leaf: np.array(leaf), space, value)
