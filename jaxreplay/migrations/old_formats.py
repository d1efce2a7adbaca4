"""Reads the checkpoint formats 1 and 2, and presents their tables as those of format 3.

In those formats, a part is a folder with one Zarr array for each column. A table has no block list.
It has all rows of environment 0, oldest first, then those of environment 1, and so on.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorstore

from jaxreplay.storage.observations import FIRST_SLOT


def read_part(data: Any, part: dict[str, Any]) -> dict[str, np.ndarray]:
    """Loads one part from the `DataFolder` `data`, given the manifest's record of the part."""
    context = tensorstore.Context()
    files = tensorstore.KvStore.open("memory://", context=context).result()
    for name, checksum in part["crc32"].items():
        files[name] = data.read_checked(f"{part['name']}/{name}", checksum)

    def column(key: str, shape: list[int], dtype: np.dtype[Any]) -> np.ndarray:
        if 0 in shape:
            return np.zeros(shape, dtype)
        damaged = f"the checkpoint is damaged: {part['name']}/{key}"
        # Zarr would silently read a missing data file as zeros.
        if f"{key}/{(chunk := '.'.join('0' * len(shape)))}" not in part["crc32"]:
            raise ValueError(f"{damaged}/{chunk} is missing.")
        spec = {"driver": "zarr", "kvstore": f"memory://{key}/"}
        values = tensorstore.open(spec, context=context).result().read().result()
        if values.shape != tuple(shape):
            raise ValueError(f"{damaged} does not have the shape {shape}.")
        return values.view(dtype)

    return {k: column(k, x["shape"], jnp.dtype(x["dtype"])) for k, x in part["columns"].items()}


def read_streams(data: Any, group: dict[str, Any]) -> dict[str, np.ndarray]:
    columns = read_part(data, group["tables"]["streams"][0])
    if "observations" in columns:
        columns["first_observation"] = np.full_like(columns["observations"], FIRST_SLOT)
    return columns


def read_parts(
    data: Any, group: dict[str, Any], sizes: dict[str, np.ndarray], envs: range
) -> Iterator[tuple[str, np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
    """Yields `(table, env, rank, columns)` for each part that has rows of the group's `envs`.

    `sizes` has each environment's number of rows in each table.
    """
    for table in (x for x in sizes if x != "priorities"):  # Those are a column of the items.
        ends, parts = np.cumsum(sizes[table], dtype=np.int64), group["tables"].get(table, [])
        bounds = np.cumsum([0, *(next(iter(x["columns"].values()))["shape"][0] for x in parts)])
        if bounds[-1] != ends[-1]:
            raise LookupError(f"The table {table} has {bounds[-1]} rows instead of {ends[-1]}")
        for part, row in zip(parts, map(np.arange, bounds, bounds[1:]), strict=True):
            env = np.searchsorted(ends, row, side="right")
            if not ((envs.start <= env) & (env < envs.stop)).any():
                continue
            rank, columns = row - (ends - sizes[table])[env], read_part(data, part)
            if "observation" in columns:  # It counts from the oldest observation.
                columns["obs_slot"] = columns.pop("observation") + FIRST_SLOT
            if table == "items" and "priorities" in sizes:
                yield "priorities", env, rank, {"mass": columns.pop("mass")}
            yield table, env, rank, columns
