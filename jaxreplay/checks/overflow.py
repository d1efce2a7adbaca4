"""Casts values to the dtype that the buffer stores, and detects values that would overflow.

For example, 300 does not fit in uint8. Outside `jit`, such a value raises ValueError. Compiled code
cannot raise, so there `rows_that_fit` finds the steps with such values, and they are not written.

A NumPy value that is too large for a float dtype, such as 70,000 for float16, also raises
ValueError. In a JAX array, such a value becomes infinite, and `describe` reports it.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import AnyArray, PyTree, Shape
from jaxreplay.checks.arrays import is_readable, kind_of

_NUMPY_TYPES = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefd")
_SCALAR_TYPES = _NUMPY_TYPES | {bool, int, float}
# Up to this many values, Python's own functions find the extremes faster than a NumPy call does.
_FEW_VALUES = 64
# A float64 represents every integer up to this size, so a cast through it rounds only once.
_EXACT_INTEGER = 2**53


def check_cast(name: str, array: AnyArray, dtype: Any, mask: AnyArray | None) -> None:
    """Raises unless `array` can be stored as `dtype`, in the steps where `mask` is true."""
    if not _may_cast(array.dtype, dtype):
        raise TypeError(
            f"{name} has dtype {array.dtype}, expected {dtype}. Convert it yourself, or use "
            f"an example with that dtype."
        )
    if (value := first_overflow(array, dtype, mask)) is None:
        return
    advice = "an example with a wider dtype (64 bits need jax_enable_x64)."
    if _range(dtype):
        raise ValueError(
            f"{name} holds {value}, which its stored dtype {dtype} cannot hold. Give init {advice}"
        )
    raise ValueError(
        f"{name} holds {value}, which would not be finite in its stored dtype {dtype}, whose "
        f"largest value is {float(jnp.finfo(dtype).max):g}. Scale or clip the values, or give "
        f"init {advice}"
    )


def first_overflow(array: AnyArray, dtype: Any, mask: AnyArray | None = None) -> Any:
    """Returns a value of `array` that `dtype` cannot store, or None if none is known."""
    bounds = _narrower_range(array.dtype, dtype)
    largest = isinstance(array, np.ndarray) and _float_limit(array.dtype, dtype)
    if largest and array.dtype.kind in "fiu":
        # A Python loop casts float64 to float32 in every step, so that case must be quick. `hypot`
        # is at least the largest magnitude, and for a few values it is much faster than NumPy.
        few = array.ravel().tolist() if array.size <= _FEW_VALUES else (array.min(), array.max())
        if math.hypot(*few) <= largest:
            return None
    if not (bounds or largest) or not (is_readable(array) and is_readable(mask)):
        return None
    values = np.asarray(array) if mask is None else np.asarray(array)[np.asarray(mask)]
    if bounds:
        extremes = values.flat if values.size < 3 else (values.min(), values.max())
        return next((x for x in extremes if not bounds[0] <= int(x) <= bounds[1]), None)
    # Values just above `largest` round down to it, so only the cast itself can tell.
    with np.errstate(over="ignore", invalid="ignore"):
        return next(iter(values[np.isfinite(values) & ~np.isfinite(values.astype(dtype))]), None)


def cast(tree: PyTree, spec: PyTree) -> PyTree:
    return jax.tree.map(lambda x, s: x if x.dtype == s.dtype else x.astype(s.dtype), tree, spec)


def may_not_fit(tree: PyTree, spec: PyTree) -> bool:
    """Whether `tree` has an integer dtype with values that the dtype in `spec` cannot store."""
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(spec), strict=True)
    return any(_narrower_range(array.dtype, stored.dtype) for array, stored in pairs)


def rows_that_fit(tree: PyTree, spec: PyTree, rows: Shape) -> jax.Array:
    """Returns whether each step's integers fit their dtypes in `spec`, in the shape `rows`."""
    fits = jnp.ones(rows, bool)
    for array, leaf_spec in zip(jax.tree.leaves(tree), jax.tree.leaves(spec), strict=True):
        if bounds := _narrower_range(array.dtype, leaf_spec.dtype):
            low, high = (np.asarray(bound, array.dtype) for bound in bounds)
            fits &= ((array >= low) & (array <= high)).all(range(len(rows), array.ndim))
    return fits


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
    """Returns the `(min, max)` of the integers that survive the cast, or None if all do."""
    source_range, target_range = _range(source), _range(target)
    if source_range is None or target_range is None:
        return None
    shared = max(source_range[0], target_range[0]), min(source_range[1], target_range[1])
    return None if shared == source_range else shared


class _Limit(NamedTuple):
    """The range within which the values of one array can certainly be stored."""

    position: int  # the array's position in the flat list of values
    is_float: bool
    low: float
    high: float


class RepeatChecker:
    """Quickly accepts a flat list of values, if values of the same types and shapes were valid.

    A Python loop adds such steps again and again, so only their values need checking. If `accepts`
    returns False, the caller runs the full checks. `finite` is the position of a value that must be
    finite.
    """

    def __init__(self, dtypes: list[Any], finite: int | None) -> None:
        self._dtypes, self._finite = dtypes, finite
        # An entry is None if values of those types need the full checks every time.
        self._limits: dict[tuple[Any, ...], list[_Limit] | None] = {}

    def accepts(self, values: list[Any]) -> bool:
        """Returns whether the values are valid, and can be assigned to NumPy arrays as they are."""
        limits = self._limits.get(_types_and_shapes(values))
        if limits is None:
            return False
        for position, is_float, low, high in limits:
            value = values[position]
            if type(value) is not np.ndarray:
                fits = low <= (float(value) if is_float else int(value)) <= high
            elif value.size > _FEW_VALUES:
                fits = low <= value.min().item() and value.max().item() <= high
            elif is_float:
                # `hypot` is at least the largest magnitude. Unlike `max`, it never skips a NaN.
                fits = math.hypot(*value.ravel().tolist()) <= high
            else:
                numbers = value.ravel().tolist()
                fits = low <= min(numbers) and max(numbers) <= high
            if not fits:
                return False
        return True

    def remember(self, values: list[Any]) -> bool:
        """Records the types and shapes of values that have passed the full checks.

        Returns whether `accepts` can accept values of these types and shapes.
        """
        if (key := _types_and_shapes(values)) not in self._limits:
            self._limits[key] = self._limits_for(values)
        return self._limits[key] is not None

    def _limits_for(self, values: list[Any]) -> list[_Limit] | None:
        limits = []
        for position, (value, target) in enumerate(zip(values, self._dtypes, strict=True)):
            # The type of a list or a JAX array does not tell its shape.
            if type(value) is not np.ndarray and type(value) not in _SCALAR_TYPES:
                return None
            source = value.dtype if type(value) is np.ndarray else np.dtype(type(value))
            always_fits = source == target and type(value) is not int and position != self._finite
            if always_fits or not np.size(value):
                continue
            if source.type not in _NUMPY_TYPES or target.type not in _NUMPY_TYPES:
                return None
            if source.kind == "f" and target.kind != "f":
                return None
            if source.kind != "b":
                limits.append(_Limit(position, source.kind == "f", *_safe_range(source, target)))
        return limits


def _types_and_shapes(values: list[Any]) -> tuple[Any, ...]:
    return tuple([(x.dtype, x.shape) if type(x) is np.ndarray else type(x) for x in values])


def _safe_range(source: Any, target: Any) -> tuple[float, float]:
    if target.kind == "f":
        largest = float(np.finfo(target).max)
        largest = largest if source.kind == "f" else min(largest, _EXACT_INTEGER)
        return -largest, largest
    return _range(target) or (0, 0)
