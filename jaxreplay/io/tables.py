"""What saving and loading share: a store's tables, whose rows run stream after stream."""

from typing import Any

import jax
import numpy as np

from jaxreplay.checks.options import is_key
from jaxreplay.io.parts import Table
from jaxreplay.records import PyTree

# The column of the table "streams" that gives each stream's rows in another table.
SIZE_COLUMNS = {"items": "size", "observations": "observations", "starts": "starts"}


def locate(sizes: np.ndarray, first_row: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For some rows of a table: each one's stream, and its place in that stream."""
    ends, row = np.cumsum(sizes, dtype=np.int64), first_row + np.arange(rows)
    stream = np.searchsorted(ends, row, side="right")
    return stream.astype(np.int32), (row - (ends - sizes)[stream]).astype(np.int32)


def padded(column: np.ndarray, fill: int = 0) -> np.ndarray:
    """Pads to a power of two rows, so that parts of many lengths compile few programs."""
    missing = (1 << (len(column) - 1).bit_length()) - len(column)
    if not missing:
        return column
    return np.concatenate([column, np.full((missing, *column.shape[1:]), fill, column.dtype)])


def side_by_side(store: Any) -> Any:
    """A vmapped stack of stores as one store with all of their environments. Free under jit."""
    dims = store._streams.size.ndim
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, dims), store)


def to_columns(**trees: PyTree) -> Table:
    return {
        f"{name}_{number}": jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf
        for name, tree in trees.items()
        for number, leaf in enumerate(jax.tree.leaves(tree))
    }


def from_columns(columns: Table, name: str, spec: PyTree) -> PyTree:
    def leaf(number: int, like: Any) -> Any:
        column = columns[f"{name}_{number}"]
        return jax.random.wrap_key_data(column, dtype=like.dtype) if is_key(like.dtype) else column

    leaves, structure = jax.tree.flatten(spec)
    return jax.tree.unflatten(structure, [leaf(*each) for each in enumerate(leaves)])
