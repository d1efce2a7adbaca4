"""One part of a table: a few columns in an Orbax checkpoint of their own, with checksums."""

import zlib
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.checks.packages import require
from jaxreplay.io.structure import Json

Table: TypeAlias = dict[str, Any]  # arrays with one row for each entry

_NOT_IN_ZARR = ("float8_e4m3", "uint2", "uint4")  # written as their bytes
_ORBAX_NOTE = "commit_success.txt"  # holds no data, only the path it was written to


def write(folder: Path, name: str, columns: Table) -> Json:
    """Returns the part's entry in the manifest."""
    orbax, checkpointer = _orbax()
    columns = {key: np.ascontiguousarray(column) for key, column in columns.items()}
    filled = {
        key: column.view(np.uint8) if column.dtype.name in _NOT_IN_ZARR else column
        for key, column in columns.items()
        if column.size  # Orbax refuses others
    }
    try:
        checkpointer.save(folder / name, orbax.args.PyTreeSave(filled))
    except ValueError as error:  # how TensorStore reports a full disk
        raise OSError(f"Could not write {folder / name}: {error}") from error
    files = sorted(x for x in (folder / name).rglob("*") if x.is_file() and x.name != _ORBAX_NOTE)
    return {
        "name": name,
        "columns": {k: {"dtype": x.dtype.name, "shape": [*x.shape]} for k, x in columns.items()},
        "crc32": {
            x.relative_to(folder / name).as_posix(): zlib.crc32(x.read_bytes()) for x in files
        },
    }


def read(folder: Path, part: Json) -> Table:
    """Decodes the very bytes that it has checked, so a save may remove the files at any moment."""
    tensorstore = require("tensorstore", "checkpoints")
    files = tensorstore.KvStore.open("memory://").result()
    for name, expected in part["crc32"].items():
        try:
            files[name] = content = (folder / part["name"] / name).read_bytes()
        except FileNotFoundError:
            raise ValueError(f"it is damaged: {part['name']}/{name} is missing.") from None
        if zlib.crc32(content) != expected:
            raise ValueError(f"it is damaged: {part['name']}/{name} is not as it was written.")

    def column(key: str, shape: list[int], dtype: np.dtype[Any]) -> np.ndarray:
        if 0 in shape:
            return np.zeros(shape, dtype)
        spec = {"driver": "zarr", "fill_missing_data_reads": False}
        values = tensorstore.open(spec, kvstore=files / f"{key}/").result().read().result()
        if values.shape != tuple(shape):
            raise ValueError(f"it is damaged: {part['name']}/{key} is not of shape {shape}.")
        return values.view(dtype)

    return {k: column(k, x["shape"], jnp.dtype(x["dtype"])) for k, x in part["columns"].items()}


def count_rows(part: Json) -> int:
    return next(iter(part["columns"].values()))["shape"][0]


def _orbax() -> tuple[Any, Any]:
    orbax = require("orbax.checkpoint", "checkpoints")
    # Each process writes its own parts, so Orbax must not wait for the others.
    me = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"jaxreplay{me}"
    )

    class FromAnyProcess(orbax.type_handlers.NumpyHandler):  # type: ignore[misc, name-defined]
        """Orbax's own handler writes NumPy arrays on the first process only."""

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            for value, info in zip(values, infos, strict=True):
                await _write_zarr(Path(info.parent_dir) / info.name, value)
            return []

    handler = orbax.PyTreeCheckpointHandler(
        use_ocdbt=False,
        multiprocessing_options=alone,
        type_handler_registry=orbax.type_handlers.create_type_handler_registry(
            (np.ndarray, FromAnyProcess()), (jax.Array, orbax.type_handlers.ArrayHandler())
        ),
    )
    handler.finalize = lambda directory: None  # it would warn that there is no database to merge
    return orbax, orbax.Checkpointer(handler, multiprocessing_options=alone)


async def _write_zarr(path: Path, column: np.ndarray) -> None:
    metadata = {"chunks": column.shape, "compressor": {"id": "zstd", "level": 1}}
    spec = {
        "driver": "zarr",
        "kvstore": {"driver": "file", "path": str(path)},
        "metadata": metadata,
    }
    tensorstore = require("tensorstore", "checkpoints")
    array = await tensorstore.open(spec, create=True, dtype=column.dtype, shape=column.shape)
    await array.write(column)
