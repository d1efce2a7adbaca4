"""Checks that hold a user's arrays and pytrees to the example's structure, shapes and dtypes."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.checks.options import is_real, is_traced
from jaxreplay.records import PyTree

AnyArray: TypeAlias = jax.Array | np.ndarray
Shape: TypeAlias = tuple[int, ...]

# A value may go into a leaf of its own kind, or of a later one.
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


class Axes(NamedTuple):
    """The named axes that come before each leaf's own shape."""

    names: tuple[str, ...] = ()
    shape: Shape = ()
    hints: bool = True  # whether a wrong number of axes is likely a slip with add or extend

    @classmethod
    def of(cls, sizes: Mapping[str, int | None]) -> "Axes":
        present = {name: size for name, size in sizes.items() if size is not None}
        return cls(tuple(present), tuple(present.values()))


def as_array(name: str, value: Any) -> AnyArray:
    """Returns JAX arrays as they are, and anything else as a NumPy array of its own.

    The copy matters: environments reuse their output arrays, and JAX may read them late.
    """
    if type(value) is not np.ndarray and isinstance(value, jax.Array):  # the second test is slow
        return value
    try:
        if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
            with jax.numpy_dtype_promotion("standard"):  # as NumPy does without jit
                return jnp.asarray(value)
        array = np.array(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array or a number: {error}") from None
    if _kind(array.dtype) is None:
        came = f"dtype {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{name} must be a numeric array or a number, got {came}.")
    return array


def real_array(name: str, value: Any) -> AnyArray:
    array = as_array(name, value)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}.")
    return array


def flags(name: str, value: Any) -> AnyArray:
    """Reads 0/1 flags of any dtype as booleans."""
    array = real_array(name, value)
    return array if array.dtype == bool else array.astype(bool)


def describe(name: str, tree: PyTree) -> PyTree:
    """Returns the shape and stored dtype of each leaf of an example."""

    def describe_leaf(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = as_array(name + jax.tree_util.keystr(path), leaf)
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    return jax.tree.map_with_path(describe_leaf, tree)


def check_shape(name: str, array: AnyArray, axes: Axes, shape: Shape = ()) -> None:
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


def check_structure(name: str, tree: PyTree, like_name: str, like: PyTree) -> None:
    structure: Any = jax.tree.structure(tree)
    if structure != jax.tree.structure(like):
        raise ValueError(_structure_mismatch(name, tree, like_name, like))


class Schema:
    """The shapes and dtypes expected of a pytree, which errors call `name`."""

    def __init__(self, name: str, spec: PyTree) -> None:
        leaves, structure = jax.tree.flatten_with_path(spec)
        self._name, self._spec = name, spec
        self._structure: Any = structure
        self._leaves = [(name + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]

    def pair(self, tree: PyTree) -> list[tuple[str, Any, Any]]:
        """For each leaf: its name, what is expected, and what `tree` has in its place."""
        try:
            values = self._structure.flatten_up_to(tree)
        except (TypeError, ValueError):
            message = _structure_mismatch(self._name, tree, "the example", self._spec)
            raise ValueError(message) from None
        return [(*leaf, value) for leaf, value in zip(self._leaves, values, strict=True)]

    def conform(self, tree: PyTree, axes: Axes, used: Any = None) -> PyTree:
        """Holds `tree` to the schema, after the leading `axes`.

        NumPy leaves come back in their stored dtype; JAX arrays are left for `cast`. Rows where
        `used` is false may hold integers that are out of range.
        """
        leaves = []
        for name, expected, value in self.pair(tree):
            array = as_array(name, value)
            check_shape(name, array, axes, expected.shape)
            if array.dtype != expected.dtype:
                _check_fits(name, array, expected.dtype, used)
                if isinstance(array, np.ndarray):
                    array = array.astype(expected.dtype)
            leaves.append(array)
        return self._structure.unflatten(leaves)


def conform(name: str, tree: PyTree, spec: PyTree, axes: Axes) -> PyTree:
    return Schema(name, spec).conform(tree, axes)


def conform_some(name: str, tree: PyTree, spec: PyTree, axes: Axes) -> list[AnyArray | None]:
    """Like `conform`, for some of the leaves. Returns all in `spec`'s order, None if left out."""

    def plain(path: Any) -> tuple[str, ...]:  # so that a dict can name a dataclass's fields
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    specs = {plain(path): leaf for path, leaf in jax.tree.leaves_with_path(spec)}
    given: dict[tuple[str, ...], AnyArray | None] = dict.fromkeys(specs)
    for path, value in jax.tree.leaves_with_path(
        tree, lambda path, node: node is not None and plain(path) in specs, is_leaf_takes_path=True
    ):
        leaf_name = name + jax.tree_util.keystr(path)
        if plain(path) not in specs:
            stored = [name + jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(spec)]
            raise ValueError(
                f"{leaf_name} is not in the example, which has {', '.join(stored) or f'no {name}'}."
            )
        given[plain(path)] = conform(leaf_name, value, specs[plain(path)], axes)
    return list(given.values())


def cast(tree: PyTree, spec: PyTree) -> PyTree:
    """Gives a conformed tree its stored dtypes."""
    return jax.tree.map(lambda x, s: x if x.dtype == s.dtype else x.astype(s.dtype), tree, spec)


def rows_that_fit(tree: PyTree, spec: PyTree, rows: Shape) -> jax.Array:
    """Says which rows of a conformed tree would keep their integers through `cast`."""
    fits = jnp.ones(rows, bool)
    for array, leaf_spec in zip(jax.tree.leaves(tree), jax.tree.leaves(spec), strict=True):
        if bounds := _narrower_range(array.dtype, leaf_spec.dtype):
            low, high = (np.asarray(bound, array.dtype) for bound in bounds)
            fits &= ((array >= low) & (array <= high)).all(range(len(rows), array.ndim))
    return fits


@functools.cache
def _kind(dtype: Any) -> int | None:
    if getattr(dtype, "kind", None) == "m":  # NumPy files time spans under the integers
        return None
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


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


def _check_fits(name: str, array: AnyArray, dtype: Any, used: Any) -> None:
    came, expected = _kind(array.dtype), _kind(dtype)
    # Integers may go into a boolean leaf; the range check below limits them to 0 and 1.
    if came is None or expected is None or came > max(expected, 1):
        raise TypeError(
            f"{name} has dtype {array.dtype}, expected {dtype}. Convert it yourself, or give "
            f"init an example with that dtype."
        )
    bounds = _narrower_range(array.dtype, dtype)
    if bounds is None or not (_is_readable(array) and _is_readable(used)):
        return
    values = np.asarray(array) if used is None else np.asarray(array)[np.asarray(used)]
    for value in (values.min(initial=0), values.max(initial=0)):
        if not bounds[0] <= int(value) <= bounds[1]:
            raise ValueError(
                f"{name} holds {value}, which its stored dtype {dtype} cannot hold. Give init an "
                f"example with a wider dtype (64 bits need jax_enable_x64)."
            )


def _is_readable(array: Any) -> bool:
    return not is_traced(array) and getattr(array, "is_fully_addressable", True)


def _structure_mismatch(name: str, tree: PyTree, like_name: str, spec: PyTree) -> str:
    came, expected = (
        [name + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(each)]
        for each in (tree, spec)
    )
    message = f"{name} does not have the structure of {like_name}."
    if missing := [path for path in expected if path not in came]:
        message += f" Missing: {', '.join(missing)}."
    if unexpected := [path for path in came if path not in expected]:
        message += f" Not in {like_name}: {', '.join(unexpected)}."
    return f"{message} Expected {jax.tree.structure(spec)}, got {jax.tree.structure(tree)}."
