"""Checking the steps and priorities that a user writes, against the store that they go into."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import AnyArray, PyTree, Shape
from jaxreplay.checks import arrays, trees
from jaxreplay.checks.records import as_transition
from jaxreplay.storage import Facts, Ring, Store

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MOST_SCHEMAS = 256
_schemas: dict[Any, trees.Schema] = {}


class Checked(NamedTuple):
    """One step or several, with their `mask` and `priority` if those were given."""

    steps: PyTree
    mask: Any
    priority: Any


def check_steps(store: Store, steps: PyTree, mask: Any, priority: Any, timed: bool) -> Checked:
    """Checks `add`'s arguments or, if `timed`, `extend`'s."""
    name = ("item" if isinstance(store, Ring) else "transition") + "s" * timed
    schema = _schema(store, name)
    if not isinstance(store, Ring):
        steps = as_transition(name, steps)
    time = _count_steps(store, schema, steps) if timed else None
    axes = arrays.Axes.of({"time": time, "num_envs": store.num_envs})
    if mask is not None:
        mask = arrays.flags("mask", mask)
        arrays.check_shape("mask", mask, axes)
    steps = schema.conform(steps, axes, mask)
    if not isinstance(store, Ring) and steps.discount is not None:
        _check_finite(f"{name}.discount", steps.discount, mask)
    if priority is not None:
        priority = check_priorities(store, priority, axes.shape, "step" if timed else "environment")
    return Checked(steps, mask, priority)


def check_priorities(store: Store, priority: Any, shape: Shape, one_for_each: str) -> AnyArray:
    """Returns priorities of this shape as float32, in which a finite value stays finite."""
    if not Facts(store).prioritized:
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


def _check_finite(name: str, array: AnyArray, mask: Any) -> None:
    """Only on the host. For JAX's arrays, the write refuses such a step and counts it."""
    if isinstance(array, np.ndarray) and not isinstance(mask, jax.Array):
        values = array if mask is None else array[mask]
        if not np.isfinite(values).all():
            raise ValueError(f"{name} must be finite, got {values[~np.isfinite(values)][0]}.")


def _count_steps(store: Store, schema: trees.Schema, steps: PyTree) -> int:
    if isinstance(store, Ring):
        name, _, leaf = schema.pair(steps)[0]
    else:
        name, leaf = "transitions.terminated", steps.terminated
    shape = arrays.as_array(name, leaf).shape
    if not shape:
        raise ValueError(
            f"{name} has shape (), but extend needs a leading time axis on every leaf. For one "
            f"step use add."
        )
    return shape[0]


def _schema(store: Store, name: str) -> trees.Schema:
    """Remembered, since making it would take longer than the add itself."""
    # A store's structure includes its static fields, and so its shapes and dtypes.
    key = name, jax.tree.structure(store)
    if (schema := _schemas.get(key)) is None:
        if len(_schemas) >= _MOST_SCHEMAS:
            _schemas.clear()
        schema = _schemas[key] = trees.Schema(name, Facts(store).spec)
    return schema
