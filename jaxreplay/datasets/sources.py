"""Getting arrays out of dicts and files. Those of an HDF5 file are read only when sliced."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import kind_of
from jaxreplay.checks.packages import require
from jaxreplay.datasets.conventions import known_as

# A dict of columns, a pandas DataFrame, or the path of an `.npz` or HDF5 file.
Source: TypeAlias = Any

_WAYS = {
    ".csv": "Read it with pandas.read_csv, and pass the frame or a dict of its columns.",
    ".parquet": "Pass pandas.read_parquet(path).",
    ".pkl": "If you trust it, unpickle it yourself, and pass the dict or use from_episodes.",
    ".npy": "Pass a dict of numpy.load's arrays.",
}
_WAYS |= {".tsv": _WAYS[".csv"], ".pickle": _WAYS[".pkl"]}
_FOLDER_WAY = (
    "For a folder with a file for each episode, use from_episodes(sorted(folder.glob('*.npz')))."
)


@contextlib.contextmanager
def opened(data: Source) -> Iterator[Mapping[str, Any]]:
    if isinstance(data, Mapping):
        yield data
    elif hasattr(data, "keys"):
        yield dict(data)
    elif not isinstance(data, str | os.PathLike):
        raise TypeError(
            f"data must be a dict of arrays or a path, got {type(data).__name__}. For a list of "
            f"episodes, each a dict of arrays, use from_episodes."
        )
    else:
        with _open_file(Path(data).expanduser()) as file:
            yield file


def nested(source: Any, name: str) -> Any:
    """`source[name]`, where "a/b" may stand for `source["a"]["b"]`. None if it is not there."""
    if not isinstance(source, Mapping):
        return None
    if name not in source:
        head, slash, rest = name.partition("/")
        return nested(source.get(head), rest) if slash else None
    try:
        return source[name]
    except ValueError:
        if not isinstance(source, np.lib.npyio.NpzFile):
            raise
        return np.array([None])  # stands for Python objects, which only a pickle could load


def paths_in(source: Mapping[str, Any]) -> Iterator[str]:
    """The name of every array, as `nested` takes it."""
    for name in filter(lambda name: isinstance(name, str), source):
        # Looking at an entry of an `.npz` file would read all of it.
        inner = None if isinstance(source, np.lib.npyio.NpzFile) else source[name]
        if isinstance(inner, Mapping):
            yield from (f"{name}/{path}" for path in paths_in(inner))
        else:
            yield name


def as_array(name: str, value: Any) -> Any:
    """An array, or something that reads as one when sliced. It may hold text."""
    try:
        if isinstance(value, jax.Array) or not hasattr(value, "shape") or hasattr(value, "iloc"):
            value = np.asarray(value)
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
            rows = value.tolist()  # as from Parquet, an array of arrays
            if known_as(name) in ("rewards", "discounts"):
                rows = [np.nan if x is None else x for x in rows]  # dm_env's first step has None
            value = np.array(rows)
    except ValueError:
        raise ValueError(f"data[{name!r}] has rows of different shapes.") from None
    return value


def is_numeric(array: Any) -> bool:
    return kind_of(read(array, slice(0) if array.shape else ()).dtype) is not None


def numeric_tree(name: str, value: Any, left_out: list[str]) -> PyTree:
    """A column that was asked for, as a pytree of arrays. Text within it goes to `left_out`."""

    def prune(path: str, node: Any) -> PyTree:
        if isinstance(node, Mapping):
            pruned = {key: prune(f"{path}/{key}", child) for key, child in node.items()}
            return {key: child for key, child in pruned.items() if child is not None} or None
        if is_numeric(array := as_array(path, node)):
            return array
        left_out.append(path)
        return None

    if (tree := prune(name, value)) is None:
        raise text_error(name)
    return tree


def text_error(name: str) -> TypeError:
    return TypeError(
        f"{name!r} holds text or other objects, and a buffer holds only numbers. Encode it as "
        f"numbers, or leave it out."
    )


def read(tree: PyTree, rows: Any) -> PyTree:
    """Some rows of each leaf, in this machine's byte order."""

    def read_leaf(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf[rows])
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    return jax.tree.map(read_leaf, tree)


def _open_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_file() and suffix == ".npz":
        return np.load(path, allow_pickle=False)
    way = _FOLDER_WAY if path.is_dir() else _WAYS.get(suffix)
    if way is None and (h5py := require("h5py", "datasets")).is_hdf5(path):
        return h5py.File(path, "r")
    raise ValueError(
        f"{path} is not an .npz or HDF5 file. Those are read, and dicts of arrays. "
        f"{way or 'Load it yourself, and pass a dict.'}"
    )
