"""Giving values their stored dtype without changing them.

An integer that its dtype cannot hold raises if it is concrete. If it is traced, nothing can raise,
so `rows_that_fit` finds it in the compiled code, and the write refuses that row.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import AnyArray, PyTree, Shape
from jaxreplay.checks.arrays import kind_of
from jaxreplay.checks.scalars import is_traced


def check_cast(name: str, array: AnyArray, dtype: Any, mask: AnyArray | None) -> None:
    """Raises if `dtype` is a lesser kind, or cannot hold an integer in a row that `mask` keeps."""
    if not _may_cast(array.dtype, dtype):
        raise TypeError(
            f"{name} has dtype {array.dtype}, expected {dtype}. Convert it yourself, or give "
            f"init an example with that dtype."
        )
    bounds = _narrower_range(array.dtype, dtype)
    if bounds is None or not (_is_readable(array) and _is_readable(mask)):
        return
    values = np.asarray(array) if mask is None else np.asarray(array)[np.asarray(mask)]
    for value in values.flat if values.size < 3 else (values.min(), values.max()):
        if not bounds[0] <= int(value) <= bounds[1]:
            raise ValueError(
                f"{name} holds {value}, which its stored dtype {dtype} cannot hold. Give init an "
                f"example with a wider dtype (64 bits need jax_enable_x64)."
            )


def cast(tree: PyTree, spec: PyTree) -> PyTree:
    return jax.tree.map(lambda x, s: x if x.dtype == s.dtype else x.astype(s.dtype), tree, spec)


def rows_that_fit(tree: PyTree, spec: PyTree, rows: Shape) -> jax.Array:
    """Which rows of a tree with leaves `[*rows, ...]` would keep their integers through `cast`."""
    fits = jnp.ones(rows, bool)
    for array, leaf_spec in zip(jax.tree.leaves(tree), jax.tree.leaves(spec), strict=True):
        if bounds := _narrower_range(array.dtype, leaf_spec.dtype):
            low, high = (np.asarray(bound, array.dtype) for bound in bounds)
            fits &= ((array >= low) & (array <= high)).all(range(len(rows), array.ndim))
    return fits


@functools.cache
def _may_cast(source: Any, target: Any) -> bool:
    came, expected = kind_of(source), kind_of(target)
    # Integers may go into a boolean leaf, where their range limits them to 0 and 1.
    return came is not None and expected is not None and came <= max(expected, 1)


def _range(dtype: Any) -> tuple[int, int] | None:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return (0, 1) if dtype == np.bool_ else None


@functools.cache
def _narrower_range(source: Any, target: Any) -> tuple[int, int] | None:
    """The integers that both dtypes hold, or None if `target` holds all of `source`'s."""
    ours, theirs = _range(source), _range(target)
    if ours is None or theirs is None:
        return None
    shared = max(ours[0], theirs[0]), min(ours[1], theirs[1])
    return None if shared == ours else shared


def _is_readable(array: Any) -> bool:
    if array is None or type(array) is np.ndarray:
        return True
    return not is_traced(array) and getattr(array, "is_fully_addressable", True)
