"""Writes a few named arrays to a file, and reads them back while verifying their checksum.

A checkpoint divides its data into many such files, called *parts*, so that only one part has to be
in memory at a time. Each array is a *column* of the part.
"""

import math
import zlib
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import tensorstore

from jaxreplay.checkpoints.arguments import Json
from jaxreplay.checkpoints.backends import DataFolder

# Maps each column's name to an array, and all the arrays have the same length.
Table: TypeAlias = dict[str, Any]


def write_part(data: DataFolder, name: str, columns: Table) -> Json:
    """Saves the arrays in `columns` as one compressed file in the folder `data`.

    Returns the JSON record that `read` needs to load the arrays. It lists the file's name, size and
    checksum, and the arrays' shapes and dtypes.
    """
    raw = [as_bytes(columns[key]) for key in sorted(columns)]
    content = _compress(raw[0] if len(raw) == 1 else np.concatenate(raw))
    data.write(file := f"{name}-{data.save_id}.zst", content)
    return {
        "name": name,
        "file": file,
        "bytes": len(content),
        "crc32": zlib.crc32(content),
        "columns": {k: {"dtype": x.dtype.name, "shape": [*x.shape]} for k, x in columns.items()},
    }


def read_part(data: DataFolder, part: Json) -> Table:
    """Loads the arrays that `write` saved, given the JSON record `part` that `write` returned.

    Raises ValueError if the file is missing or has the wrong checksum. The file is read only once,
    and is then checked and decoded in memory. So it does no harm if another process's save deletes
    the file after the check.
    """
    if "file" not in part:
        return _read_zarr(data, part)
    specs = [(k, jnp.dtype(x["dtype"]), x["shape"]) for k, x in sorted(part["columns"].items())]
    sizes = [dtype.itemsize * math.prod(shape) for _, dtype, shape in specs]
    content = _read_checked(data, part["file"], part["crc32"])
    try:
        raw = _decompress(content, sum(sizes))
    except ValueError:
        raise _damaged(part["file"], "does not have the shapes that the manifest lists") from None
    return {
        key: np.require(values.view(dtype), requirements="A").reshape(shape)
        for (key, dtype, shape), values in zip(specs, np.split(raw, np.cumsum(sizes)), strict=False)
    }


def is_intact(data: DataFolder, part: Json) -> bool:
    """Returns whether a part's file can be read, and still has the content that was written."""
    try:
        _read_checked(data, part["file"], part["crc32"])
    except (ValueError, OSError):
        return False
    return True


def as_bytes(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column).reshape(-1).view(np.uint8)


def _read_checked(data: DataFolder, file: str, checksum: int) -> bytes:
    try:
        content = data.read(file)
    except FileNotFoundError:
        raise _damaged(file, "is missing") from None
    if zlib.crc32(content) != checksum:
        raise _damaged(file, "changed after it was written")
    return content


def _compress(raw: np.ndarray) -> bytes:
    if not raw.size:
        return b""
    array, files = _zstd_array(raw.size)
    array.write(raw).result()
    return files["0"]


def _decompress(content: bytes, size: int) -> np.ndarray:
    if not size:
        return np.zeros(0, np.uint8)
    array, files = _zstd_array(size)
    files["0"] = content
    return array.read().result()


def _zstd_array(size: int) -> tuple[tensorstore.TensorStore, tensorstore.KvStore]:
    """Returns an array of `size` bytes, and a folder in memory whose file "0" is their zstd frame.

    Python has no zstd of its own before version 3.14, so TensorStore does the compression.
    """
    context, files = _folder_in_memory()
    metadata = {"chunks": [size], "compressor": {"id": "zstd", "level": 1}}
    spec = {"driver": "zarr", "kvstore": "memory://", "metadata": metadata}
    opened = tensorstore.open(
        spec, context=context, create=True, dtype=tensorstore.uint8, shape=[size]
    )
    return opened.result(), files


def _read_zarr(data: DataFolder, part: Json) -> Table:
    """Loads a part of format 1 or 2, which is a folder with a Zarr array for each column."""
    context, files = _folder_in_memory()
    for name, checksum in part["crc32"].items():
        files[name] = _read_checked(data, f"{part['name']}/{name}", checksum)

    def column(key: str, shape: list[int], dtype: np.dtype[Any]) -> np.ndarray:
        if 0 in shape:
            return np.zeros(shape, dtype)
        # Zarr would silently read a missing data file as zeros, so check that the file exists.
        if (chunk := f"{key}/{'.'.join('0' * len(shape))}") not in part["crc32"]:
            raise _damaged(f"{part['name']}/{chunk}", "is missing")
        spec = {"driver": "zarr", "kvstore": f"memory://{key}/"}
        values = tensorstore.open(spec, context=context).result().read().result()
        if values.shape != tuple(shape):
            raise _damaged(f"{part['name']}/{key}", f"does not have the shape {shape}")
        return values.view(dtype)

    return {k: column(k, x["shape"], jnp.dtype(x["dtype"])) for k, x in part["columns"].items()}


def _damaged(file: str, problem: str) -> ValueError:
    return ValueError(f"the checkpoint is damaged: {file} {problem}.")


def _folder_in_memory() -> tuple[tensorstore.Context, tensorstore.KvStore]:
    """Creates an empty in-memory folder, for encoding and decoding Zarr files without a disk.

    Returns a TensorStore context and the folder. An array that is opened with this context and the
    path `memory://` keeps its files in that folder.
    """
    context = tensorstore.Context()
    return context, tensorstore.KvStore.open("memory://", context=context).result()


def count_rows(part: Json) -> int:
    return next(iter(part["columns"].values()))["shape"][0]
