"""Moves arrays between NumPy and JAX, without involving an accelerator's memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxreplay.aliases import PyTree, Shape
from jaxreplay.checks import scalars

_SMALL_SIZE, _JOINED_DTYPES = 2**13, ("bool", "int32", "uint32", "float32")


def on_cpu(tree: PyTree) -> PyTree:
    return jax.device_put(tree, jax.local_devices(backend="cpu")[0])


def to_host(tree: PyTree) -> PyTree:
    """Copies the JAX arrays in `tree` to NumPy, except PRNG keys, which NumPy cannot represent."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        return leaf if scalars.is_key(leaf.dtype) else np.array(leaf)

    return jax.tree.map(fetch, tree)


class Packed(struct.PyTreeNode):
    """A jitted function's result, with the small arrays of each dtype joined into one.

    Copying an array from JAX to NumPy takes about 7 microseconds, however small it is.
    """

    arrays: list[Any]
    structure: Any = struct.field(pytree_node=False)
    # For each leaf, the number of its array, its range there if that array is shared, and its shape
    places: tuple[tuple[int, tuple[int, int] | None, Shape], ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        groups: dict[Any, list[jax.Array]] = {}
        places = []
        for number, leaf in enumerate(map(jnp.asarray, leaves)):
            is_small = leaf.size <= _SMALL_SIZE and leaf.dtype.name in _JOINED_DTYPES
            group = groups.setdefault(name := leaf.dtype.name if is_small else number, [])
            start = sum(each.size for each in group)
            span = (start, start + leaf.size) if is_small else None
            places.append(([*groups].index(name), span, leaf.shape))
            group.append(leaf.ravel() if is_small else leaf)
        arrays = [jnp.concatenate(x) if len(x) > 1 else x[0] for x in groups.values()]
        return cls(arrays, structure, (*places,))

    def to_host(self) -> PyTree:
        arrays = to_host(self.arrays)
        leaves = [
            arrays[number][span[0] : span[1]].reshape(shape) if span else arrays[number]
            for number, span, shape in self.places
        ]
        return jax.tree.unflatten(self.structure, leaves)
