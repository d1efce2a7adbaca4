"""Checks on indices, and on the priorities that go with them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreplay.checks import arrays
from jaxreplay.records import Draw, Index
from jaxreplay.storage.state import Store

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_index(index: Any, name: str = "index") -> Index:
    if isinstance(index, Draw):
        index = index.index
    if not isinstance(index, Index):
        hint = " Of a mixed batch, use batch.index[k] with buffer k." * isinstance(index, tuple)
        raise TypeError(
            f"{name} must be a Draw or an Index, such as batch.index, got "
            f"{type(index).__name__}.{hint}"
        )
    return index


def priorities(
    store: Store, priority: Any, shape: arrays.Shape, one_for_each: str
) -> arrays.AnyArray:
    """Returns priorities of this shape as float32, in which a finite value stays finite."""
    if store._priorities is None:
        raise ValueError(
            "This buffer has no priorities to set. Make it with init(..., priority=Prioritized())."
        )
    array = arrays.real_array("priority", priority)
    if array.shape != shape:
        raise ValueError(
            f"priority has shape {array.shape}, expected {shape}: one for each {one_for_each}."
        )
    if array.dtype == np.float64:
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        array = xp.where(xp.isfinite(array), array.clip(-_FLOAT32_MAX, _FLOAT32_MAX), array)
    return array if array.dtype == np.float32 else array.astype(np.float32)
