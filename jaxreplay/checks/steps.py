"""Checks on what is added to a buffer or a ring."""

from typing import Any, NamedTuple

import jax

from jaxreplay.checks import arrays
from jaxreplay.checks.index import priorities
from jaxreplay.checks.transitions import check_type, with_boolean_flags
from jaxreplay.records import PyTree
from jaxreplay.storage.state import Buffer, Ring, item_spec

_MOST_SCHEMAS = 256
_schemas: dict[Any, arrays.Schema] = {}


class Checked(NamedTuple):
    steps: PyTree
    mask: arrays.AnyArray | None
    priority: arrays.AnyArray | None


def check_step(store: Buffer | Ring, step: PyTree, mask: Any, priority: Any) -> Checked:
    name = "item" if isinstance(store, Ring) else "transition"
    if isinstance(store, Buffer):
        check_type(name, step)
    axes = arrays.Axes.of({"num_envs": store.num_envs})
    return _check(store, name, Checked(step, mask, priority), axes, "environment")


def check_steps(store: Buffer | Ring, steps: PyTree, mask: Any, priority: Any) -> Checked:
    if isinstance(store, Buffer):
        check_type("transitions", steps)
        name, leaf_name, leaf = "transitions", "transitions.terminated", steps.terminated
    else:
        name = "items"
        leaf_name, _, leaf = _schema(store, name).pair(steps)[0]
    shape = arrays.as_array(leaf_name, leaf).shape
    if not shape:
        raise ValueError(
            f"{leaf_name} has shape (), but extend needs a leading time axis on every leaf. For "
            f"one step use add."
        )
    axes = arrays.Axes.of({"time": shape[0], "num_envs": store.num_envs})
    return _check(store, name, Checked(steps, mask, priority), axes, "step")


def _schema(store: Buffer | Ring, name: str) -> arrays.Schema:
    """Remembered, since making it would take longer than the add itself."""
    # The structure has the layout mark among its keys, and so covers shapes and dtypes.
    key = name, jax.tree.structure(store)
    if (schema := _schemas.get(key)) is None:
        if len(_schemas) >= _MOST_SCHEMAS:
            _schemas.clear()
        schema = _schemas[key] = arrays.Schema(name, item_spec(store))
    return schema


def _check(
    store: Buffer | Ring, name: str, given: Checked, axes: arrays.Axes, one_for_each: str
) -> Checked:
    steps, mask, priority = given
    if mask is not None:
        mask = arrays.flags("mask", mask)
        arrays.check_shape("mask", mask, axes)
    if isinstance(store, Buffer):
        steps = with_boolean_flags(name, steps)
    steps = _schema(store, name).conform(steps, axes, used=mask)
    if priority is not None:
        priority = priorities(store, priority, axes.shape, one_for_each)
    return Checked(steps, mask, priority)
