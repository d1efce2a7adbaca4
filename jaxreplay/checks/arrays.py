"""Converts user input to arrays, and checks their shapes."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import AnyArray, PyTree, Shape
from jaxreplay.checks.scalars import is_real, is_traced

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_MAX_NESTING = 200
_NUMBERS = frozenset([bool, float, np.bool_, np.int32, np.int64, np.float32, np.float64])


class Axes(NamedTuple):
    """The leading axes that an input must have, and their names for error messages."""

    names: tuple[str, ...] = ()
    shape: Shape = ()
    # Whether a shape error should add advice such as "For several steps use extend".
    hints: bool = True

    @classmethod
    def of(cls, sizes: Mapping[str, int | None]) -> "Axes":
        """Builds `Axes` from a mapping of names to sizes, omitting any axis whose size is None."""
        present = {name: size for name, size in sizes.items() if size is not None}
        return cls(tuple(present), tuple(present.values()))


def as_array(name: str, value: Any) -> AnyArray:
    """Returns a JAX array unchanged, and copies any other numeric value into a new NumPy array.

    The copy is needed because environments reuse their output arrays. JAX runs asynchronously, so
    it could otherwise read an array after the environment has overwritten it.
    """
    # This is a fast path for the common types. A Python loop calls this function for every leaf of
    # every step, and the general checks below are slow.
    if type(value) in _NUMBERS or (type(value) is np.ndarray and value.dtype.kind in "fbiu"):
        return np.array(value)
    if isinstance(value, jax.Array):
        return value
    try:
        if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
            # Let a list such as `[traced_int, traced_float]` become one array even if JAX's strict
            # dtype promotion is on, because `np.array` accepts such a list outside jit.
            with jax.numpy_dtype_promotion("standard"):
                return jnp.asarray(value)
        array = np.array(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array or a number: {error}") from None
    if kind_of(array.dtype) is None:
        actual = f"dtype {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{name} must be a numeric array or a number, got {actual}.")
    return array


def is_readable(array: Any) -> bool:
    """Returns whether `array` is neither traced nor partly on another process's devices."""
    if array is None or type(array) is np.ndarray:
        return True
    return not is_traced(array) and getattr(array, "is_fully_addressable", True)


def real_array(name: str, value: Any) -> AnyArray:
    array = as_array(name, value)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must contain real numbers, got dtype {array.dtype}.")
    return array


def flags(name: str, value: Any) -> AnyArray:
    """Converts flags of any real dtype, such as 0.0 and 1.0, to a boolean array."""
    array = real_array(name, value)
    return array if array.dtype == bool else array.astype(bool)


def describe(name: str, tree: PyTree) -> PyTree:
    """Returns `tree` with each array or number replaced by its shape and dtype."""

    def describe_leaf(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = as_array(name + jax.tree_util.keystr(path), leaf)
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    _check_nesting(name, tree)
    return jax.tree_util.tree_map_with_path(describe_leaf, tree)


def _check_nesting(name: str, tree: PyTree) -> None:
    """Raises ValueError for a pytree so deep that saving it would exhaust Python's stack."""
    level = [tree]
    for _ in range(_MAX_NESTING + 1):
        if not (containers := [x for x in level if not jax.tree_util.all_leaves([x])]):
            return
        level = [
            child
            for node in containers
            for child in jax.tree.leaves(node, lambda each, node=node: each is not node)  # type: ignore[misc]
        ]
    raise ValueError(f"{name} is nested past the limit of {_MAX_NESTING} levels. Flatten it.")


def size_of(tree: PyTree) -> int:
    """Returns the total number of bytes in a pytree of arrays or `jax.ShapeDtypeStruct`s."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def check_shape(name: str, array: AnyArray, axes: Axes, shape: Shape = ()) -> None:
    """Raises ValueError unless `array` has the shape `[*axes.shape, *shape]`."""
    expected = axes.shape + shape
    if array.shape == expected:
        return
    message = f"{name} has shape {array.shape}, expected {expected}"
    if axes.names:
        message += f": [{', '.join(axes.names)}]"
        message += f" and then the example's {shape}" if shape else ""
    extra = array.ndim - len(expected)
    if axes.hints and array.shape[max(array.ndim - len(shape), 0) :] == shape:
        if extra < 0:
            message += f". Give every leaf the leading {' and '.join(axes.names)} axis"
        elif extra > 0 and "num_envs" not in axes.names:
            message += ". For several environments pass num_envs to init"
        if extra > 0 and "time" not in axes.names:
            message += ". For several steps use extend"
    raise ValueError(message + ".")


def mask(value: Any, axes: Axes) -> Any:
    """Returns a `mask` argument as booleans of the shape `axes.shape`, or None if it is None."""
    if value is not None:
        check_shape("mask", value := flags("mask", value), axes)
    return value


@functools.cache
def kind_of(dtype: Any) -> int | None:
    """Returns 0 for a boolean, 1 for an integer, 2 for a float, 3 for a complex, else None."""
    # Kind "m" is timedelta64, which NumPy would count as an integer below. JAX cannot store it.
    if getattr(dtype, "kind", None) == "m":
        return None
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)
