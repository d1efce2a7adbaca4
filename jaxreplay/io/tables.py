"""What saving and loading share: a store's tables, whose rows run stream after stream."""

from typing import Any

import jax
import numpy as np

from jaxreplay.checks.options import INT32_MAX, is_key
from jaxreplay.io.parts import Table
from jaxreplay.records import PyTree
from jaxreplay.storage.columns import Columns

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
    stack_dims = store._streams.size.ndim - 1

    def is_columns(part: Any) -> bool:
        return isinstance(part, Columns)

    def join(part: Any) -> Any:
        if is_columns(part):
            return part.side_by_side(stack_dims)
        return jax.lax.collapse(part, 0, stack_dims + 1)

    if not stack_dims:
        return store
    joined = jax.tree.map(join, store, is_leaf=is_columns)
    parts = jax.tree.leaves(joined, is_leaf=is_columns)
    envs = joined._streams.num_envs
    if max(envs * (x.length + 1) if is_columns(x) else len(x) for x in parts) > INT32_MAX:
        raise ValueError("Together these buffers pass 2**31 - 1 slots. Save them one by one.")
    return joined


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
