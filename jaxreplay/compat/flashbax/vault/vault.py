"""`Vault`, which writes a buffer's steps to disk and reads them back as a buffer state."""

from __future__ import annotations

import datetime
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import vault_files as files
from jaxreplay.aliases import PyTree
from jaxreplay.compat.flashbax._counts import count_added
from jaxreplay.compat.flashbax._experience import StoredSteps, shape_of
from jaxreplay.compat.flashbax._state import (
    Experience as Experience,
    TrajectoryBufferState,
    checked,
    fields_of,
)
from jaxreplay.compat.flashbax.utils import get_tree_shape_prefix as get_tree_shape_prefix

VERSION = 1.2
METADATA_FILE = files.METADATA
TIME_AXIS_MAX_LENGTH = 10**13
COMPRESSION_DEFAULT = {"id": "gzip", "level": 5}
_REMEMBERED_STEPS = 16


class Vault:
    """Saves a buffer's steps on disk, so that they are kept after the buffer overwrites them.

    The files are in the folder `rel_dir/vault_name/vault_uid`. The constructor opens the Vault in
    that folder, or creates one if the folder does not exist. flashbax can read and write the same
    files.

    Args:
        vault_name: The name of a folder inside `rel_dir`, which can contain several Vaults.
        experience_structure: A buffer state's `experience`, or its shapes, with the leading axes
            `[batch, time]`. It is required for a new Vault. If you pass it for an existing Vault,
            `read` returns the same pytree classes instead of plain dicts.
        rel_dir: The parent folder, relative to the working directory or as an absolute path.
        vault_uid: The name of this Vault's own folder. By default, a new Vault is made, and
            named after the date and time.
        compression: The Zarr compressor settings for a new Vault. The default is gzip at level 5.
        metadata: Extra entries to save in a new Vault's `metadata.json`.

    Attributes:
        vault_index: The number of steps that the Vault contains for each environment.

    Example:
        >>> import tempfile
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_item_buffer(8, 1, 1, add_batches=True)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": jnp.array([5, 6])})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     vault = fbx.vault.Vault("run", state.experience, folder)
        ...     vault.write(state), vault.read().experience["x"].tolist()
        (2, [[5, 6]])
    """

    def __init__(
        self,
        vault_name: str,
        experience_structure: PyTree = None,
        rel_dir: str | os.PathLike[str] = "vaults",
        vault_uid: str | None = None,
        compression: dict[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        parent = Path(os.path.abspath(Path(rel_dir, vault_name)))
        if vault_uid and (parent / vault_uid).exists():
            folder = parent / vault_uid
        elif experience_structure is None:
            raise ValueError(
                f"There is no Vault in {parent} whose vault_uid is {vault_uid!r}. To make one, "
                f"pass experience_structure."
            )
        else:
            folder = _create(parent, vault_uid, experience_structure, compression, metadata or {})
        # Do not rename `_base_path` or `_metadata`. flashbax's Vault has attributes with these
        # names, and existing programs read them.
        self._base_path = str(folder)
        self._metadata = files.read_metadata(folder)

        structure = self._metadata["structure_shape"]
        if experience_structure is not None:
            files.check_same_fields("experience_structure", experience_structure, structure)
            structure = experience_structure
        self._structure: Any = jax.tree.structure(structure)
        self._arrays = {name: files.open_array(folder, name) for name in files.names_in(structure)}
        self._index = files.open_array(folder, files.INDEX)
        self.vault_index = self._last_index = int(self._index[0].read().result())
        # At the last write, the buffer had been given `_added` steps, of which these were newest.
        self._added, self._newest = 0, dict[str, np.ndarray]()

    def write(
        self,
        fbx_state: TrajectoryBufferState[Any],
        source_interval: tuple[int, int] = (0, 0),
        dest_start: int | None = None,
    ) -> int:
        """Appends the steps that were added to the buffer since the last `write`.

        Call `write` at least once for every `max_length_time_axis` steps of an environment, before
        the buffer overwrites them.

        Args:
            fbx_state: The buffer's state.
            source_interval: A `(start, stop)` range of positions on the buffer's time axis, to
                write instead of the new steps. If `stop < start`, the range wraps around the end of
                the axis.
            dest_start: The position in the Vault where the first step is written. By default, the
                steps are appended.

        Returns:
            The number of steps that were written for each environment.

        Raises:
            ValueError: The buffer has overwritten steps that were not yet written, or it is not the
                buffer of the last `write`. Nothing is written.
        """
        state = checked(fbx_state, TrajectoryBufferState)
        leaves, extent = self._leaves(state.experience), StoredSteps.of(fields_of(state))
        if self.vault_index == self._last_index:  # The user has not set it.
            self.vault_index = int(self._index[0].read().result())  # Another Vault may write too.
        max_length, head, size = extent.max_length, int(extent.head), int(extent.size)
        counted = count_added(fields_of(state))
        added = _with_laps(counted, self._added, extent)
        start, stop = map(int, source_interval)
        if not (0 <= start <= max_length and 0 <= stop <= max_length):
            raise ValueError(
                f"source_interval is {(start, stop)}, but the rows have {max_length} steps."
            )

        count = stop - start + max_length * (stop < start)
        if (start, stop) == (0, 0):
            added, count = self._count_new(leaves, added, counted > size, extent)
            start = (head - count) % max_length
        elif not count:
            return 0

        end = self.vault_index if dest_start is None else int(dest_start)
        for low, high in (start, min(start + count, max_length)), (0, start + count - max_length):
            if high > low:
                there = slice(end, end := end + high - low)
                writes = [
                    self._arrays[name][:, there].write(np.asarray(leaf[:, low:high]))
                    for name, leaf in leaves.items()
                ]
                for done in writes:
                    done.result()
        # Update the saved step count only after the data is on disk. If an append is interrupted,
        # readers then still see the old count, and ignore the partly written steps.
        self.vault_index = self._last_index = max(self.vault_index, end if count else 0)
        self._index.write(self.vault_index).result()
        self._added, self._newest = added, _before(leaves, head, min(size, _REMEMBERED_STEPS))
        return count

    def read(
        self, timesteps: int | None = None, percentiles: tuple[float, float] | None = None
    ) -> TrajectoryBufferState[Any]:
        """Loads the Vault's steps, and returns them as a buffer state that you can sample from.

        The state's time axis is exactly as long as the steps that were read, so `is_full` is true.

        Args:
            timesteps: If given, only this many of each environment's newest steps are read.
            percentiles: If given, only this range of the steps is read, in percent. For example,
                `(0, 50)` reads the older half.
        """
        start, stop = 0, self.vault_index
        if timesteps is not None:
            if not 0 <= timesteps <= stop:
                raise ValueError(f"timesteps is {timesteps}, but the Vault has {stop} steps.")
            start = stop - timesteps
        elif percentiles is not None:
            if not 0 <= percentiles[0] < percentiles[1] <= 100:
                raise ValueError(f"percentiles must ascend from 0 to 100, got {percentiles}.")
            start, stop = (int(self.vault_index * (each / 100)) for each in percentiles)
        leaves = [jnp.asarray(x[:, start:stop].read().result()) for x in self._arrays.values()]
        return TrajectoryBufferState(
            self._structure.unflatten(leaves), jnp.zeros((), int), jnp.ones((), bool)
        )

    def _count_new(
        self, leaves: dict[str, Any], added: int, has_overwritten: bool, extent: StoredSteps
    ) -> tuple[int, int]:
        """Returns how many steps the buffer was ever given, and how many of them are to write."""
        max_length, head, size = extent.max_length, int(extent.head), int(extent.size)

        def follows(written: dict[str, np.ndarray], count: int) -> bool:
            """Returns whether the steps before the newest `count` end as `written` does."""
            shared = min([size - count, *(x.shape[1] for x in written.values())])
            stored = _before(leaves, head - count, shared)
            return all(
                x[:, x.shape[1] - shared :].tobytes() == stored[name].tobytes()
                for name, x in written.items()
            )

        count = added - self._added if size else 0
        if not self._newest and size == max_length and (end := self.vault_index):
            # A run may have been resumed, from a checkpoint or from the result of `read`.
            there = slice(max(end - _REMEMBERED_STEPS, 0), end)
            written = {name: x[:, there].read().result() for name, x in self._arrays.items()}
            for new in (added - end, head):
                if 0 <= new < size and follows(written, new):
                    return added, new
        if 0 <= count <= size and follows(self._newest, count):
            return added, count
        if count == 0 and size == max_length and not has_overwritten:
            return added, size  # Without counters, other steps at the same position are a new lap.
        cause = (
            f"The buffer has overwritten {count - size} steps that the Vault lacks. Write at least "
            f"once for every {max_length} steps."
            if count > size
            else "The buffer does not go on from the steps that were last written. It has been "
            "emptied, changed or replaced, or has overwritten them."
        )
        oldest = (head - size) % max_length
        intervals = [(oldest, max_length), (0, head)] if oldest else [(0, size)]
        calls = " and then ".join(f"write(state, source_interval={each})" for each in intervals)
        raise ValueError(
            f"{cause} To append all that it has now, even steps that the Vault has too, call "
            f"{calls}."
        )

    def _leaves(self, experience: PyTree) -> dict[str, Any]:
        """Returns the leaves of `experience` by name, and checks that they fit the Vault."""
        files.check_same_fields("The state", experience, self._metadata["structure_shape"])
        leaves = dict(zip(files.names_in(experience), jax.tree.leaves(experience), strict=True))
        for name, leaf in leaves.items():
            array = self._arrays[name]
            ours, theirs = (
                f"{np.dtype(dtype)} of shape {[x.shape[0], 'time', *x.shape[2:]]}"
                for x, dtype in [(leaf, leaf.dtype), (array, array.dtype.numpy_dtype)]
            )
            if ours != theirs:
                raise ValueError(
                    f"The state's {name[:-1]!r} is {ours}, but the Vault's is {theirs}."
                )
        return leaves


def _with_laps(counted: int, earlier: int, extent: StoredSteps) -> int:
    """Corrects a state's count of added steps, which starts again when a user constructs a state.

    A full buffer has been given at least the `earlier` number of steps.
    """
    least = max(earlier, counted) if extent.size == extent.max_length else counted
    return least + (int(extent.head) - least) % extent.max_length


def _before(leaves: dict[str, Any], position: int, count: int) -> dict[str, np.ndarray]:
    """Returns the `count` steps of each environment that come before `position`."""
    positions = np.arange(position - count, position)
    return {name: np.asarray(x[:, positions % x.shape[1]]) for name, x in leaves.items()}


def _create(
    parent: Path,
    uid: str | None,
    experience: PyTree,
    compression: dict[str, Any] | None,
    more: dict[str, Any],
) -> Path:
    spec, _ = jax.eval_shape(lambda tree: tree, experience), shape_of(experience)
    names = files.names_in(spec)
    if len({*names}) < len(names):
        raise ValueError(
            "A Vault names its arrays by dict keys and field names, so it cannot tell the entries "
            "of a list or tuple apart. Put them in a dict or a NamedTuple."
        )
    metadata = {
        "version": VERSION,
        "structure_shape": files.as_json(jax.tree.map(lambda leaf: str(leaf.shape), spec)),
        "structure_dtype": files.as_json(jax.tree.map(lambda leaf: leaf.dtype.name, spec)),
    }
    compressor = COMPRESSION_DEFAULT if compression is None else compression
    now = datetime.datetime.now().strftime("%Y%m%d%H%M%S")
    folder = parent / (uid or now)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Build the Vault in a temporary folder and rename it at the end, so that an error does not
    # leave an unfinished Vault behind.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        for name, leaf in zip(names, jax.tree.leaves(spec), strict=True):
            shape = leaf.shape[0], TIME_AXIS_MAX_LENGTH, *leaf.shape[2:]
            files.create_array(draft, name, shape, leaf.dtype, compressor=compressor)
        files.create_array(draft, files.INDEX, (1,), np.int32)
        (draft / files.METADATA).write_text(json.dumps(metadata | more, default=str), "ascii")
        numbers = itertools.count(1)
        while True:
            try:
                return draft.rename(folder)
            except OSError:
                if uid or not folder.exists():
                    raise
                # Another Vault was made in this second.
                folder = parent / f"{now}_{next(numbers):03}"
