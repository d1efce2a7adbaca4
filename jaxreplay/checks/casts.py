"""Casts values to the dtype that the buffer stores, and detects values that would overflow.

For example, 300 does not fit in uint8. Outside `jit`, such a value raises ValueError. Compiled code
cannot raise, so there `rows_that_fit` finds the steps with such values, and they are not written.

A NumPy value that is too large for a float dtype, such as 70,000 for float16, also raises
ValueError. In a JAX array, such a value becomes infinite, and `describe` reports it.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import AnyArray, PyTree, Shape
from jaxreplay.checks.arrays import kind_of
from jaxreplay.checks.scalars import is_traced


def check_cast(name: str, array: AnyArray, dtype: Any, mask: AnyArray | None) -> None:
    """Raises an error unless `array` can be stored as `dtype`.

    A cast such as from float to integer, or from complex to float, raises TypeError. An integer
    that does not fit, such as 300 for uint8, raises ValueError. Integers are not checked if they
    are traced, or in steps where `mask` is false, because those steps will not be stored. A
    finite NumPy value that would become infinite, such as 70,000 in float16, raises ValueError.
    """
    if not _may_cast(array.dtype, dtype):
        raise TypeError(
            f"{name} has dtype {array.dtype}, expected {dtype}. Convert it yourself, or use "
            f"an example with that dtype."
        )
    if isinstance(array, np.ndarray) and (largest := _float_limit(array.dtype, dtype)):
        _check_stays_finite(name, array, dtype, largest, mask)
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


def may_not_fit(tree: PyTree, spec: PyTree) -> bool:
    """Whether `tree` has an integer dtype with values that the dtype in `spec` cannot store."""
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(spec), strict=True)
    return any(_narrower_range(array.dtype, stored.dtype) for array, stored in pairs)


def rows_that_fit(tree: PyTree, spec: PyTree, rows: Shape) -> jax.Array:
    """Returns a boolean for each step in `tree`: whether all its integers can be stored.

    For example, a step with the value 300 in an array that is stored as uint8 gets False. `rows` is
    the batch shape that every array in `tree` begins with, and is also the shape of the result.
    `spec` gives the stored dtypes.
    """
    fits = jnp.ones(rows, bool)
    for array, leaf_spec in zip(jax.tree.leaves(tree), jax.tree.leaves(spec), strict=True):
        if bounds := _narrower_range(array.dtype, leaf_spec.dtype):
            low, high = (np.asarray(bound, array.dtype) for bound in bounds)
            fits &= ((array >= low) & (array <= high)).all(range(len(rows), array.ndim))
    return fits


def _check_stays_finite(
    name: str, array: Any, dtype: Any, largest: float, mask: AnyArray | None
) -> None:
    # A Python loop casts float64 to float32 in every step, so the usual case must be quick. `hypot`
    # is at least the largest magnitude, and for a few values it is much faster than a NumPy call.
    if array.dtype.kind in "fiu":
        extremes = array.ravel().tolist() if array.size <= 64 else (array.min(), array.max())
        if math.hypot(*extremes) <= largest:
            return
    if not _is_readable(mask):
        return
    values = array if mask is None else array[np.asarray(mask)]
    # Values just above `largest` round down to it, so only the cast itself can tell.
    with np.errstate(over="ignore", invalid="ignore"):
        overflows = np.isfinite(values) & ~np.isfinite(values.astype(dtype))
    if overflows.any():
        raise ValueError(
            f"{name} holds {values[overflows][0]}, which would not be finite in its stored dtype "
            f"{dtype}, whose largest value is {largest:g}. Scale or clip the values, or give init "
            f"an example with a wider dtype (64 bits need jax_enable_x64)."
        )


@functools.cache
def _float_limit(source: Any, target: Any) -> float | None:
    """Returns the largest value of the float dtype `target`, or None if every `source` fits."""
    if not jnp.issubdtype(target, jnp.inexact):
        return None
    largest, integers = float(jnp.finfo(target).max), _range(source)
    source_largest = integers[1] if integers else float(jnp.finfo(source).max)
    return largest if source_largest > largest else None


@functools.cache
def _may_cast(source: Any, target: Any) -> bool:
    actual, expected = kind_of(source), kind_of(target)
    # Allow a cast to the same kind or a more general kind (bool < integer < float < complex). The
    # `max` also allows integer to bool, for which `check_cast` accepts only the values 0 and 1.
    return actual is not None and expected is not None and actual <= max(expected, 1)


def _range(dtype: Any) -> tuple[int, int] | None:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return (0, 1) if dtype == np.bool_ else None


@functools.cache
def _narrower_range(source: Any, target: Any) -> tuple[int, int] | None:
    """Returns the `(min, max)` of the integers that survive a cast from `source` to `target`.

    For int32 to uint8 this is `(0, 255)`. The result is None if no range check is needed, because
    every `source` value fits or because one of the dtypes is neither an integer nor a boolean.
    """
    source_range, target_range = _range(source), _range(target)
    if source_range is None or target_range is None:
        return None
    shared = max(source_range[0], target_range[0]), min(source_range[1], target_range[1])
    return None if shared == source_range else shared


def _is_readable(array: Any) -> bool:
    """Returns whether `array` can be converted to NumPy now, so that its values can be checked.

    That is impossible if the array is traced, or is partly on the devices of another process.
    """
    if array is None or type(array) is np.ndarray:
        return True
    return not is_traced(array) and getattr(array, "is_fully_addressable", True)
