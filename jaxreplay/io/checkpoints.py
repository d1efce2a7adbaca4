"""Saving and loading buffers, rings and normalizers."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import jax

from jaxreplay.aliases import Device
from jaxreplay.checks import scalars
from jaxreplay.io import folder, groups, pieces, structure
from jaxreplay.io.description import (
    Saved,
    allocate,
    check_alike,
    count_streams,
    describe,
    own_sharding,
    spec_of,
)
from jaxreplay.io.structure import Json


def save(path: str | os.PathLike[str], buffer: Saved) -> None:
    """Writes a buffer, ring or normalizer, vmapped or not, to a folder that `load` reads.

    It replaces an earlier checkpoint safely: whenever the process dies or the disk fills, the old
    or the new one loads whole. Any other folder that is not empty is refused. Data goes out in
    small parts, so there is never a second copy in memory.

    If it is sharded over several processes, all must call this, with a folder that all can see.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jrp.save(path, jrp.add(jrp.init_ring(0, capacity=4), 7))
        ...     jrp.peek(jrp.load(path)).data.tolist()
        [7, 0, 0, 0]
    """
    root, description = _resolve(path), describe("buffer", buffer)
    if any(map(scalars.is_traced, jax.tree.leaves(buffer))):
        raise TypeError("save writes files, so it cannot run under jit, scan or vmap.")
    own, shared = pieces.local_pieces(buffer, with_replicas=False), pieces.is_shared(buffer)
    data = root / pieces.together(lambda: folder.prepare(root), shared, only_first=True)

    def write() -> None:
        for streams, piece in own:
            groups.write(data, streams.start, piece)

    def commit() -> None:
        written = groups.collect(data, count_streams(description))
        folder.commit(root, description | {"data": data.name, "groups": written})

    try:
        pieces.together(write, shared)
        pieces.together(commit, shared, only_first=True)
    finally:
        if not shared or jax.process_index() == 0:
            folder.remove_unused(root)


def load(
    path: str | os.PathLike[str], like: Saved | None = None, *, device: Device | None = None
) -> Any:
    """Returns what `save` wrote. It goes on exactly as the saved one, and its indices still live.

    Args:
        path: The checkpoint's folder.
        like: Needed only if pytree classes of your own were stored: one made as the saved one was,
            or its shapes from `jax.eval_shape`. Its options, shapes and dtypes must all match.
        device: As in `init`, whatever devices it was saved from. By default `like`'s mesh, if it
            is sharded.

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
            example, device = spec_of(like), device or own_sharding(like)
        return _fill(allocate(saved, example, device), root / saved["data"], saved)
    except ValueError as error:
        raise ValueError(f"Cannot load {root}: {error}") from error


def _resolve(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}. It comes first.")
    if "://" in os.fspath(path):
        raise ValueError(f"path must be a folder on a file system, got the URL {path}.")
    return Path(path).expanduser().resolve()


def _fill(empty: Saved, data: Path, saved: Json) -> Saved:
    """Each device reads its own streams, however they were grouped when they were saved."""
    if len(jax.tree.leaves(empty)[0].sharding.device_set) == 1:
        return groups.read(empty, data, saved, range(count_streams(saved)))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), empty
    )
    own = pieces.local_pieces(empty, with_replicas=True)
    return pieces.assemble(shapes, [groups.read(x, data, saved, streams) for streams, x in own])
