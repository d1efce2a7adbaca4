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
from jaxreplay.migrations import old_formats

# Maps each column's name to an array, and all the arrays have the same length.
Table: TypeAlias = dict[str, Any]


def write_part(data: DataFolder, name: str, columns: Table) -> Json:
    """Saves `columns` as one compressed file, and returns its JSON record for `read_part`."""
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
        return old_formats.read_part(data, part)
    specs = [(k, jnp.dtype(x["dtype"]), x["shape"]) for k, x in sorted(part["columns"].items())]
    sizes = [dtype.itemsize * math.prod(shape) for _, dtype, shape in specs]
    content = data.read_checked(part["file"], part["crc32"])
    try:
        raw = _decompress(content, sum(sizes))
    except ValueError:
        raise ValueError(
            f"the checkpoint is damaged: {part['file']} does not have the shapes that the "
            f"manifest lists."
        ) from None
    return {
        key: np.require(values.view(dtype), requirements="A").reshape(shape)
        for (key, dtype, shape), values in zip(specs, np.split(raw, np.cumsum(sizes)), strict=False)
    }


def is_intact(data: DataFolder, part: Json) -> bool:
    """Returns whether a part's file can be read, and still has the content that was written."""
    try:
        data.read_checked(part["file"], part["crc32"])
    except (ValueError, OSError):
        return False
    return True


def as_bytes(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column).reshape(-1).view(np.uint8)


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
    context = tensorstore.Context()
    files = tensorstore.KvStore.open("memory://", context=context).result()
    metadata = {"chunks": [size], "compressor": {"id": "zstd", "level": 1}}
    spec = {"driver": "zarr", "kvstore": "memory://", "metadata": metadata}
    opened = tensorstore.open(
        spec, context=context, create=True, dtype=tensorstore.uint8, shape=[size]
    )
    return opened.result(), files


def count_rows(part: Json) -> int:
    return next(iter(part["columns"].values()))["shape"][0]
