"""Saving and loading buffers, rings and normalizers."""

import collections
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.checks import options
from jaxreplay.io import folder, parts, restoring, structure, tables
from jaxreplay.io.description import (
    Saved,
    allocate,
    check_alike,
    count_streams,
    describe,
    example_of,
    stack_shape,
)
from jaxreplay.io.exporting import export
from jaxreplay.io.structure import Json


def save(path: str | os.PathLike[str], buffer: Saved) -> None:
    """Writes a buffer, ring or normalizer, vmapped or not, to a folder that `load` reads.

    It replaces an earlier checkpoint safely: whenever the process dies or the disk fills, the old
    or the new one loads whole. Any other folder that is not empty is refused. Data goes out in
    small parts, so there is never a second copy in memory.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jrp.save(path, jrp.add(jrp.init_ring(0, capacity=4), 7))
        ...     jrp.peek(jrp.load(path)).data.tolist()
        [7, 0, 0, 0]
    """
    root, description = _resolve(path), describe("buffer", buffer)
    _check_savable(buffer)
    data = folder.prepare(root)
    try:
        groups = [_write_group(root / data, 0, buffer)]
        folder.commit(root, description | {"data": data, "groups": groups})
    finally:
        folder.remove_unused(root)


def load(path: str | os.PathLike[str], like: Saved | None = None) -> Any:
    """Returns what `save` wrote. It goes on exactly as the saved one, and its indices still live.

    Args:
        path: The checkpoint's folder.
        like: Needed only if pytree classes of your own were stored: one made as the saved one was,
            or its shapes from `jax.eval_shape`. Its options, shapes and dtypes must all match.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: It is damaged, has a newer format, or does not match `like`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jrp.save(path, jrp.Normalizer.init(0.0).update([1, 3]))
        ...     float(jrp.load(path).mean)
        2.0
    """
    root, expected = _resolve(path), None if like is None else describe("like", like)
    try:
        saved = folder.read(root)
        example = structure.decode(saved["example"], classes_as_dicts=like is not None)
        if like is not None:
            check_alike(saved, expected)
            example = example_of(like)
        empty = jax.jit(lambda: allocate(saved, example))()
        return _fill(empty, root / saved["data"], saved, range(count_streams(saved)))
    except ValueError as error:
        raise ValueError(f"Cannot load {root}: {error}") from error


def _resolve(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}. It comes first.")
    if "://" in os.fspath(path):
        raise ValueError(f"path must be a folder on a file system, got the URL {path}.")
    return Path(path).expanduser().resolve()


def _check_savable(value: Saved) -> None:
    leaves = jax.tree.leaves(value)
    if any(map(options.is_traced, leaves)):
        raise TypeError("save writes files, so it cannot run under jit, scan or vmap.")
    dims = len(stack_shape(value))
    if max(np.prod(leaf.shape[: dims + 1], dtype=np.int64) for leaf in leaves) > options.INT32_MAX:
        raise ValueError("Together these buffers pass 2**31 - 1 slots. Save them one by one.")


def _write_group(data: Path, first_stream: int, value: Saved) -> Json:
    written: dict[str, list[Json]] = collections.defaultdict(list)
    for table, columns in export(value):
        name = f"{table}-{first_stream}-{len(written[table])}"
        written[table].append(parts.write(data, name, columns))
    return {"first_stream": first_stream, "tables": written}


def _fill(empty: Any, data: Path, saved: Json, wanted: range) -> Any:
    """Loads the `wanted` streams into `empty`, which has just that many."""
    groups = []
    for group in saved["groups"]:
        (part,) = group["tables"]["streams"]
        if group["first_stream"] < wanted.stop and wanted.start < group["first_stream"] + _rows(
            part
        ):
            groups.append((group, parts.read(data, part)))
    skip = wanted.start - groups[0][0]["first_stream"]
    streams = jax.tree.map(
        lambda *columns: np.concatenate(columns)[skip : skip + len(wanted)], *(x for _, x in groups)
    )
    if saved["kind"] == "normalizer":
        return restoring.restore_normalizer(empty, streams)

    store = restoring.restore_streams(empty, streams)
    for group, sizes in groups:
        for table, size_column in tables.SIZE_COLUMNS.items():
            first_row = 0
            for part in group["tables"].get(table, []):
                stream, place = tables.locate(sizes[size_column], first_row, _rows(part))
                env, first_row = (
                    stream + group["first_stream"] - wanted.start,
                    first_row + len(place),
                )
                env = np.where(env < len(wanted), env, -1)
                if (env >= 0).any():
                    store = restoring.restore_rows(store, table, env, place, parts.read(data, part))
                    jax.block_until_ready(store)  # or parts could pile up in memory
    return store


def _rows(part: Json) -> int:
    return next(iter(part["columns"].values()))["shape"][0]
