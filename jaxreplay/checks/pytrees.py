"""Checks that a user's pytree has the expected structure, shapes and dtypes.

What is expected is given as a `spec`, which is a pytree of `jax.ShapeDtypeStruct`s.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from jaxreplay.aliases import AnyArray, PyTree
from jaxreplay.checks.arrays import Axes, as_array, check_shape
from jaxreplay.checks.overflow import check_cast

_NAME_FIELDS = {DictKey: "key", FlattenedIndexKey: "key", GetAttrKey: "name", SequenceKey: "idx"}


class PytreeChecker:
    """Checks pytrees against `spec`, which it flattens only once. Errors call them `name`."""

    def __init__(self, name: str, spec: PyTree) -> None:
        leaves, structure = jax.tree_util.tree_flatten_with_path(spec)
        self._name, self._spec = name, spec
        self._structure: Any = structure
        # Record where `spec` has a None, such as `extras=None`, so that `flatten` can check that
        # the user's pytree has None there too. Older versions of JAX accept any data in the place
        # of a None, and would silently drop that data.
        places, structure_with_nones = jax.tree.flatten(spec, is_leaf=lambda node: node is None)
        self._structure_with_nones: Any = structure_with_nones
        self._none_positions = [i for i, place in enumerate(places) if place is None][::-1]
        self._leaves = [(name + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]

    def pair(self, tree: PyTree) -> list[tuple[str, Any, Any]]:
        """Returns `(name for errors, expected shape and dtype, value)` for each array."""
        return [
            (*leaf, value) for leaf, value in zip(self._leaves, self.flatten(tree), strict=True)
        ]

    def leaves(self, tree: PyTree, axes: Axes, mask: AnyArray | None = None) -> list[AnyArray]:
        """Checks `tree`, whose arrays have the leading `axes`, and returns them as a flat list.

        Only NumPy arrays are cast here, because casting JAX arrays later in compiled code costs
        nothing.
        """
        leaves = []
        for (name, expected), value in zip(self._leaves, self.flatten(tree), strict=True):
            array = as_array(name, value)
            if array.shape != axes.shape + expected.shape:
                check_shape(name, array, axes, expected.shape)
            if array.dtype != expected.dtype:
                check_cast(name, array, expected.dtype, mask)
                if isinstance(array, np.ndarray) and mask is None:
                    array = array.astype(expected.dtype)
                elif isinstance(array, np.ndarray):
                    with np.errstate(over="ignore"):  # a step that is masked out may hold anything
                        array = array.astype(expected.dtype)
            leaves.append(array)
        return leaves

    def conform(self, tree: PyTree, axes: Axes) -> PyTree:
        return self.unflatten(self.leaves(tree, axes))

    def unflatten(self, leaves: list[AnyArray]) -> PyTree:
        return self._structure.unflatten(leaves)

    def flatten(self, tree: PyTree) -> list[Any]:
        """Returns `tree`'s value for each expected array, or raises if its structure differs.

        A Python list in the place of an expected array stays one value, and is not flattened
        further.
        """
        try:
            values = self._structure_with_nones.flatten_up_to(tree)
        except (TypeError, ValueError):
            raise self._mismatch(tree) from None
        for number in self._none_positions:
            if values.pop(number) is not None:
                raise self._mismatch(tree)
        return values

    def _mismatch(self, tree: PyTree) -> ValueError:
        return ValueError(_structure_mismatch(self._name, tree, "the example", self._spec))


def conform(name: str, tree: PyTree, spec: PyTree, axes: Axes) -> PyTree:
    return PytreeChecker(name, spec).conform(tree, axes)


def conform_some(name: str, tree: PyTree, spec: PyTree, axes: Axes) -> list[AnyArray | None]:
    """Returns checked new values for each leaf of `spec`, or None where `tree` omits the leaf."""

    stored = jax.tree_util.tree_leaves_with_path(spec)
    # Identify each array by the names on its path, as plain strings. The user can then pass
    # `{"state": x}` to update the field `state` of a stored dataclass.
    specs = {names_of(path): leaf for path, leaf in stored}
    given: dict[tuple[str, ...], AnyArray | None] = dict.fromkeys(specs)
    for path, value in _leaves_with_paths(specs, tree):
        leaf_name = name + jax.tree_util.keystr(path)
        if names_of(path) not in specs:
            known = ", ".join(name + jax.tree_util.keystr(each) for each, _ in stored)
            raise ValueError(
                f"{leaf_name} is not in the example, which has {known or f'no {name}'}."
            )
        given[names_of(path)] = conform(leaf_name, value, specs[names_of(path)], axes)
    return list(given.values())


def _leaves_with_paths(
    leaf_paths: Container[tuple[str, ...]], node: PyTree, path: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, Any]]:
    """Yields `(path, value)` pairs, and takes a list at one of `leaf_paths` for one array."""
    if node is None:
        return
    if names_of(path) in leaf_paths or jax.tree_util.all_leaves([node]):
        yield path, node
        return
    for key, child in jax.tree_util.tree_leaves_with_path(node, lambda each: each is not node):
        yield from _leaves_with_paths(leaf_paths, child, path + key)


def check_structure(name: str, tree: PyTree, like_name: str, like: PyTree) -> None:
    structure: Any = jax.tree.structure(tree)
    if structure != jax.tree.structure(like):
        raise ValueError(_structure_mismatch(name, tree, like_name, like))


def _structure_mismatch(name: str, tree: PyTree, like_name: str, spec: PyTree) -> str:
    actual, expected = (
        [name + jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(each)]
        for each in (tree, spec)
    )
    message = f"{name} does not have the structure of {like_name}."
    if missing := [path for path in expected if path not in actual]:
        message += f" Missing: {', '.join(missing)}."
    if unexpected := [path for path in actual if path not in expected]:
        message += f" Not in {like_name}: {', '.join(unexpected)}."
    return f"{message} Expected {jax.tree.structure(spec)}, got {jax.tree.structure(tree)}."


def names_of(path: Any) -> tuple[str, ...]:
    """Converts a path from `jax.tree_util.tree_leaves_with_path` to a tuple of strings."""
    return tuple(
        str(getattr(key, _NAME_FIELDS[type(key)]) if type(key) in _NAME_FIELDS else key)
        for key in path
    )


def path_name(path: Any) -> str:
    """Converts JAX's path to an array in a pytree to one string, such as `camera/left/0`."""
    return "/".join(names_of(path))
