"""`from_vault`, which fills a ring or a buffer from a flashbax Vault."""

from __future__ import annotations

import dataclasses
import errno
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np
import tensorstore
from typing_extensions import Unpack

from jaxreplay import chunks, vault_files as files
from jaxreplay.aliases import PyTree, Shape
from jaxreplay.checks import scalars
from jaxreplay.checks.arrays import size_of
from jaxreplay.chunks import rows_per_chunk
from jaxreplay.core.add import extend
from jaxreplay.core.create import init_ring
from jaxreplay.datasets.fill import (
    Filler,
    InitOptions,
    NewBuffer,
    Report,
    check_no_overflow,
    progress_bar,
)
from jaxreplay.datasets.load import load
from jaxreplay.datasets.schema import IncompleteSteps, Schema
from jaxreplay.datasets.sources import Source, as_columns
from jaxreplay.storage.store import Buffer, Ring

_CACHE_BYTES = 32 * 2**20


@overload
def from_vault(
    path: str | os.PathLike[str],
    *,
    like: PyTree = None,
    capacity: int | None = None,
    keep_newest: bool = False,
    progress: bool = True,
    **settings: Unpack[InitOptions],
) -> Ring: ...
@overload
def from_vault(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str | None],
    layout: str | None = None,
    capacity: int | None = None,
    keep_newest: bool = False,
    max_episode_steps: int | None = None,
    extras: Sequence[str] = (),
    incomplete_steps: IncompleteSteps = "raise",
    progress: bool = True,
    report: Report | None = None,
    **settings: Unpack[InitOptions],
) -> Buffer: ...
def from_vault(
    path: str | os.PathLike[str],
    *,
    like: PyTree = None,
    columns: Mapping[str, str | None] | None = None,
    layout: str | None = None,
    capacity: int | None = None,
    keep_newest: bool = False,
    max_episode_steps: int | None = None,
    extras: Sequence[str] = (),
    incomplete_steps: IncompleteSteps = "raise",
    progress: bool = True,
    report: Report | None = None,
    **settings: Unpack[InitOptions],
) -> Ring | Buffer:
    """Loads a flashbax Vault into a new ring, or into a new buffer if you pass `columns`.

    A Vault stores arrays of shape `[rows, time, ...]`, where each row is usually one environment.
    By default the result is a ring that stores the steps unchanged, with one environment for each
    row. If you pass `columns`, each row is converted to transitions as `from_arrays` would convert
    it, and the rows are added to one buffer in turn. An episode that is still running at the end of
    a row is stored as truncated.

    The Vault is read in chunks, and flashbax does not have to be installed.

    Args:
        path: The Vault's folder, `rel_dir/vault_name/vault_uid`. If the Vault has only one uid, you
            may pass `rel_dir/vault_name`.
        like: An example step, whose pytree classes the ring's steps will have. Without it, classes
            such as named tuples become dicts. Only for a ring.
        columns: A dict from the Vault's field names to their roles, as in `from_arrays`. Write a
            nested field as `"timestep/reward"`. Pass `{}` to get a buffer and have all roles worked
            out from the names.
        layout: The library whose conventions the fields follow, as in `from_arrays`. Only for a
            buffer.
        capacity: The number of steps that the result can store, over all rows. By default it is
            just large enough for the whole Vault.
        keep_newest: If True, a Vault that does not fit is cut down to its last steps. If False,
            such a Vault raises ValueError.
        max_episode_steps: The environment's time limit, if the Vault does not flag it. Only for a
            buffer.
        extras: The names of further fields to store in each transition's `extras`. Only for a
            buffer.
        incomplete_steps: What to do with a step whose next observation the Vault lacks, as in
            `from_arrays`. A row's last step is dropped unless it terminated, as flashbax never
            samples it either. Only for a buffer.
        progress: Whether to show a progress bar on stderr. For a buffer, the `Summary` is printed
            there too, unless `report` is given.
        report: A function, such as `print`, that is called with the `Summary` of the dataset. Only
            for a buffer.
        **settings: Options for `init_ring` or `init`, such as `priority` and `starts`.

    Returns:
        A `Ring` with one environment for each row of the Vault, or, if `columns` is given, a
        `Buffer` with one environment.

    Example:
        >>> import tempfile
        >>> import flashbax.vault
        >>> steps = {"obs": [0, 1, 2], "action": [0, 0, 0], "reward": [1, 1, 5], "done": [0, 0, 1]}
        >>> steps = {name: jnp.array([column]) for name, column in steps.items()}
        >>> state = flashbax.trajectory_buffer.TrajectoryBufferState(
        ...     experience=steps, current_index=3, is_full=False)
        >>> with tempfile.TemporaryDirectory() as folder:  # doctest: +ELLIPSIS
        ...     _ = flashbax.vault.Vault("walk", steps, rel_dir=folder).write(state)
        ...     ring = jrp.datasets.from_vault(f"{folder}/walk", progress=False)
        ...     buffer = jrp.datasets.from_vault(
        ...         f"{folder}/walk", columns={"done": "terminated"}, progress=False)
        New vault created ...
        >>> jrp.peek(ring).data["obs"].tolist(), jrp.peek(buffer).data.next_obs.tolist()
        ([[0], [1], [2]], [1, 2, 2])
    """
    if columns is None:
        for_buffer = {"max_episode_steps": max_episode_steps, "extras": extras, "report": report}
        for_buffer |= {"layout": layout, "incomplete_steps": incomplete_steps != "raise"}
        for_buffer |= {
            x: x in settings for x in ("frame_stack", "min_episode_length", "differentiable")
        }
        if given := [name for name, value in for_buffer.items() if value]:
            raise ValueError(
                f"{given[0]} is for a buffer, but without columns= from_vault returns a ring. Pass "
                f"columns= as well to get a buffer, or leave out {given[0]}."
            )
        keep_newest = scalars.switch("keep_newest", keep_newest)
        return _fill_ring(_OpenVault(path, like), capacity, keep_newest, progress, settings)
    if like is not None:
        raise ValueError(
            "like is for a ring, but with columns= from_vault returns a buffer, whose pytrees are "
            "dicts. Leave out like or columns."
        )
    schema = Schema(layout, columns, extras, max_episode_steps, incomplete_steps)
    filler = Filler(capacity, keep_newest, progress, report, settings)
    filled = load(NewBuffer, _OpenVault(path).each_row, schema, filler, keep=None)
    schema.warn()
    return filled.buffer


def _fill_ring(
    vault: _OpenVault, capacity: int | None, keep_newest: bool, progress: bool, settings: PyTree
) -> Ring:
    if "num_envs" in settings:
        raise TypeError(
            f"from_vault makes one environment for each of the Vault's {vault.rows} rows. Leave "
            f"out num_envs."
        )
    total = vault.rows * vault.length
    capacity = total if capacity is None else scalars.whole_number("capacity", capacity)
    if capacity < total and not keep_newest:
        raise ValueError(
            f"The Vault has {total:,} steps, more than capacity {capacity:,}. Increase capacity, "
            f"or pass keep_newest=True to keep only the last steps."
        )
    ring = init_ring(vault.example, capacity, num_envs=vault.rows, **settings)
    kept = min(vault.length, ring.capacity // vault.rows)
    steps = min(max(rows_per_chunk(size_of(vault.example)) // vault.rows, 1), kept)
    with progress_bar("Filling the ring", kept * vault.rows, progress) as advance:
        for start in range(vault.length - kept, vault.length, steps):
            # Every chunk must have the same length, so that `extend` compiles only once. If too few
            # steps remain, the last chunk starts earlier and overlaps the one before it. `is_new`
            # masks out the steps that were already added.
            first = min(start, vault.length - steps)
            is_new = np.repeat(first + np.arange(steps)[:, None] >= start, vault.rows, axis=1)
            chunk = vault.steps(first, first + steps)
            check_no_overflow(chunk, vault.example)
            ring = extend(ring, chunk, mask=is_new, donate=True)
            # JAX runs `extend` asynchronously. Wait for it to finish before reading the next chunk,
            # or the chunks that are waiting to be added could fill the memory.
            jax.block_until_ready(ring)
            advance(int(is_new.sum()))
    return ring


class _OpenVault:
    """A Vault's arrays, which are `[rows, length, ...]`. A row is usually one environment.

    Steps are returned as dicts, or in the pytree classes of `like`.
    """

    def __init__(self, path: str | os.PathLike[str], like: PyTree = None) -> None:
        self._folder = _find_folder(Path(path).expanduser().absolute())
        self._context = tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})
        structure = self._structure(like)
        self.length = int(self._open(files.INDEX)[0].read().result())
        if not self.length:
            raise ValueError(
                f"Nothing was written to the Vault in {self._folder}. Check the path and the uid."
            )
        self._arrays = jax.tree_util.tree_map_with_path(
            lambda keys, _: self._open(files.name_of(keys))[:, : self.length], structure
        )
        self.rows: int = jax.tree.leaves(self._arrays)[0].shape[0]
        self.example = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype.numpy_dtype), self._arrays
        )

    def steps(self, start: int, stop: int) -> PyTree:
        """Reads the steps from `start` to before `stop`, as `[time, num_envs, ...]`."""
        return jax.tree.map(lambda x: _read(x[:, start:stop]).swapaxes(0, 1), self._arrays)

    def each_row(self) -> Iterator[Source]:
        """Yields each environment's steps, as arrays that are read only when they are sliced."""
        if not isinstance(self._arrays, Mapping):
            raise ValueError(
                "This Vault's steps have no named fields, so they cannot be given roles. Leave out "
                "columns= to load the Vault as a ring."
            )
        # On disk, the data of many environments is compressed together, so reading environments one
        # by one would decompress the same data repeatedly. Instead, read and cache as many
        # environments at once as fit in one chunk. If not even one fits, nothing is cached.
        rows_per_group = chunks.MAX_BYTES // max(size_of(self.example) * self.length, 1)
        for first in range(0, self.rows, rows_per_group or 1):
            rows = slice(first, min(first + (rows_per_group or 1), self.rows))
            readers = jax.tree.map(
                functools.partial(_reader, rows, rows_per_group > 0), self._arrays
            )
            for row in range(rows.stop - first):
                columns = jax.tree.map(functools.partial(_Column.of, row), self._arrays, readers)
                yield Source(f"row {first + row} of the Vault", as_columns(columns), "stream")

    def _structure(self, like: PyTree) -> PyTree:
        saved = files.read_metadata(self._folder)["structure_shape"]
        if like is None:
            return saved
        files.check_same_fields("like", like, saved)
        return like

    def _open(self, name: str) -> Any:
        return files.open_array(self._folder, name, read=True, context=self._context)


@dataclasses.dataclass(frozen=True)
class _Column:
    """One environment's values of one field, which are read from disk only when sliced."""

    shape: Shape
    _row: int
    _read: Callable[[int, Any], np.ndarray]

    @classmethod
    def of(cls, row: int, array: Any, read: Callable[[int, Any], np.ndarray]) -> _Column:
        return cls(array.shape[1:], row, read)

    def __getitem__(self, steps: Any) -> np.ndarray:
        if isinstance(steps, slice):
            # Clip the slice to the length of the array. Unlike NumPy, TensorStore (the library that
            # reads the files) raises an error for a slice that reaches past the end.
            steps = slice(*steps.indices(self.shape[0]))
        return self._read(self._row, steps)


def _reader(rows: slice, keep: bool, array: Any) -> Callable[[int, Any], np.ndarray]:
    """Returns a function `read(row, steps)`. With `keep`, it loads all of `array[rows]` once."""
    if not keep:
        return lambda row, steps: _read(array[rows.start + row][steps])
    whole = functools.cache(lambda: _read(array[rows]))
    return lambda row, steps: whole()[row][steps]


def _read(array: Any) -> np.ndarray:
    return array.read().result()


def _find_folder(path: Path) -> Path:
    """Returns `path`, or its only subfolder, whichever contains a Vault's metadata."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if (path / files.METADATA).is_file():
        return path
    within = sorted(each.parent for each in path.glob(f"*/{files.METADATA}"))
    if len(within) != 1:
        found = f" Choose one of {[each.name for each in within]} in it." * bool(within)
        raise ValueError(
            f"{path} is not a Vault's folder, because it has no {files.METADATA}. Pass "
            f"rel_dir/vault_name/vault_uid.{found}"
        )
    return within[0]
