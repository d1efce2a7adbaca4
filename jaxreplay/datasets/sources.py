"""Opens dicts, DataFrames and files, and separates the episodes or environments in each.

An array in an HDF5 file stays on disk until it is sliced, so a large file can be read in chunks.
"""

import contextlib
import dataclasses
import errno
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxreplay.aliases import PyTree, Shape
from jaxreplay.checks.packages import require
from jaxreplay.datasets.layouts import NamedColumns, standard_name

# A dict of columns, a pandas DataFrame, or the path of an `.npz` or HDF5 file.
Data: TypeAlias = Any

_ADVICE_BY_SUFFIX = {
    ".csv .tsv": "Read it with pandas.read_csv, and pass the frame or a dict of its columns.",
    ".parquet": "Read it with pandas.read_parquet, and pass the frame.",
    ".pkl .pickle": "If you trust it, unpickle it yourself, and pass the dict.",
    ".npy": "Load each array with numpy.load, and pass them in a dict.",
}
# DreamerV3 names a file "{time}-{id}-{id of the next file}-{number of rows}.npz".
_DREAMER_FILE = re.compile(r"\d\w*-(\w+)-(\w+)-(\d+)\.npz")
# In a file of d3rlpy 2, "observations_7_1" is element 1 of the tuple observation in episode 7.
_NUMBERED = re.compile(r"(.*?)_(\d+)(?:_(\d+))?")


class Source(NamedTuple):
    """Consecutive rows of a dataset.

    Attributes:
        name: What an error calls these rows, such as "episode 3". It is empty for a whole dataset.
        kind: What happens at the last row. An "episode" ends there. In a "stream", one
            environment's recording stops. In "flat" data, the last episode may still be running.
        goes_on: Whether the next source continues this one, or None if only the rows can tell.
        headless: Whether the first episode is known to lack its first steps.
        layout: The layout that the form of the file reveals, if any.
    """

    name: str
    columns: NamedColumns
    kind: Literal["episode", "stream", "flat"]
    goes_on: bool | None = False
    headless: bool = False
    layout: str | None = None


@contextlib.contextmanager
def errors_located_in(name: str) -> Iterator[None]:
    """Starts the message of a TypeError or ValueError with "In {name}: ", if there is a name."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not name:
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In {name}: {error}") from error


@contextlib.contextmanager
def opened(data: Data, name: str = "") -> Iterator[NamedColumns]:
    """Yields `data` as a nested dict of columns, and closes any file afterwards."""
    with contextlib.ExitStack() as files:
        with errors_located_in(name):
            if isinstance(data, str | os.PathLike):
                data = _open_file(Path(data).expanduser(), files)
            elif hasattr(data, "pos") and hasattr(data, "dones"):
                data = vars(data)  # a replay buffer of Stable-Baselines3
            elif not hasattr(data, "keys"):
                raise TypeError(
                    f"data must be a dict of arrays or a path, got {type(data).__name__}. For a "
                    f"list of episodes, each a dict of arrays, use from_episodes."
                )
        yield {key: x for key, x in as_columns(data).items() if isinstance(key, str)}


def episode_sources(episodes: Iterable[Data], layout: str | None) -> Iterator[Source]:
    """Opens each item of `episodes` in turn. DreamerV3's files come in the order of their links."""
    chunks: dict[Path, tuple[int, Path, Path]] = {}
    for number, episode in enumerate(episodes):
        path = Path(episode) if isinstance(episode, str | os.PathLike) else None
        name = f"episode {number}" + (f" ({episode})" if path else "")
        with opened(episode, name) as columns:
            if path and "is_first" in columns and (match := _DREAMER_FILE.fullmatch(path.name)):
                # Older versions save a chunk again each time it grows, so read the longest copy.
                own, chunk = path.parent / match[1], (int(match[3]), path.parent / match[2], path)
                chunks[own] = max(chunks.get(own, chunk), chunk)
            else:
                yield from separated(Source(name, columns, "episode", goes_on=None), layout)
    successors = {successor for _, successor, _ in chunks.values()}
    for key in sorted(chunks, key=successors.__contains__):
        while key in chunks:
            rows, key, path = chunks.pop(key)
            with opened(path) as columns:
                # Older versions also save the unused rows of a chunk.
                columns = {name: Rows(column, 0, rows) for name, column in columns.items()}
                yield Source(str(path), columns, "stream", goes_on=key in chunks)


def separated(source: Source, layout: str | None) -> Iterator[Source]:
    """Yields each episode or environment that a library keeps apart within `source`."""
    columns = source.columns

    def named(part: str) -> str:
        return f"{source.name}, {part}" if source.name else part

    if "terminated_0" in columns and "observations" not in columns:
        for number, episode in _numbered_episodes(columns):
            yield Source(named(f"episode {number}"), episode, "episode", layout="d3rlpy")
    elif isinstance(columns.get("data"), dict) and _are_demos(columns["data"]):
        for name in sorted(columns["data"], key=lambda name: (len(name), name)):
            yield Source(named(name), columns["data"][name], "episode", layout="robomimic")
    elif "steps" in columns and layout in ("rlds", "open_x"):
        if not isinstance(steps := columns["steps"], dict):
            rows = [*steps]
            steps = jax.tree.map(lambda *each: np.stack(each), *rows) if rows else None
        yield from [source._replace(columns=steps)] * (steps is not None)
    elif np.ndim(columns.get("dones", 0)) == 2 and (layout == "sb3" or "full" in columns):
        for env, stream in enumerate(_ring_streams(columns)):
            headless = bool(columns.get("full"))
            yield Source(named(f"environment {env}"), stream, "stream", False, headless, "sb3")
    elif layout in ("tdmpc2", "torchrl") and (count := _batch_size(columns)):
        for row in range(count):
            # TorchRL may pad the rows to one length.
            mask = lookup(columns, "collector/mask" if "collector" in columns else "mask")
            at = row, slice(None if mask is None else int(mask[row].sum()))
            part = _map(lambda x, at=at: x[at[0]][at[1]] if np.ndim(x) > 1 else x, columns)
            yield Source(named(f"row {row}"), part, "episode" if layout == "tdmpc2" else "stream")
    else:
        yield source


def lookup(columns: Any, name: str) -> Any:
    """Returns `columns[name]`, or None. The name "a/b" also finds `columns["a"]["b"]`."""
    if not isinstance(columns, Mapping):
        return None
    head, slash, rest = name.partition("/")
    return lookup(columns.get(head), rest) if slash and name not in columns else columns.get(name)


def paths_in(columns: NamedColumns) -> Iterator[str]:
    """Yields the name of every array in `columns`. A nested array has a name such as "a/b"."""
    for name, column in columns.items():
        if isinstance(column, dict):
            yield from (f"{name}/{path}" for path in paths_in(column))
        else:
            yield str(name)


def as_array(name: str, value: Any) -> Any:
    """Converts a column, such as a list or a pandas Series, to NumPy, unless it is on disk."""
    try:
        in_memory = isinstance(value, jax.Array | _NpzColumn) or hasattr(value, "iloc")
        if in_memory or not hasattr(value, "shape"):
            value = np.asarray(value)
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
            rows = _unpacked(value)
            if standard_name(name) in ("rewards", "discounts"):
                rows = [np.nan if x is None else x for x in rows]  # dm_env pads with None
            return np.array(rows)
    except ValueError:
        raise ValueError(
            f"data[{name!r}] has rows of different shapes. Pad the rows to one shape."
        ) from None
    return value


def read(tree: PyTree, rows: Any) -> PyTree:
    """Loads `x[rows]` for each array `x` in `tree`, as NumPy in this computer's byte order."""

    def read_leaf(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf[rows])
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    return jax.tree.map(read_leaf, tree)


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows `start` to `stop - 1` of a column, which are read only when they are sliced."""

    column: Any
    start: int
    stop: int

    @property
    def shape(self) -> Shape:
        return self.stop - self.start, *self.column.shape[1:]

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.stop - self.start)
            return self.column[self.start + start : self.start + stop]
        return self.column[self.start + rows]


class _NpzColumn:
    """An array in an `.npz` file, which is decompressed only if its values are needed."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name = file, name

    @functools.cached_property
    def shape(self) -> Shape:
        with self._file.zip.open(f"{self._name}.npy") as member:
            is_first_version = np.lib.format.read_magic(member) == (1, 0)
            header = "read_array_header_1_0" if is_first_version else "read_array_header_2_0"
            return getattr(np.lib.format, header)(member)[0]

    @functools.cached_property
    def _values(self) -> np.ndarray:
        try:
            return self._file[self._name]
        except ValueError:  # Pickled objects are unsafe to load, so they count as text.
            return np.full(self.shape, "")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self._values

    def __getitem__(self, rows: Any) -> Any:
        return self._values[rows]


def _open_file(path: Path, files: contextlib.ExitStack) -> Any:
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_file() and suffix == ".npz":
        file = files.enter_context(np.load(path, allow_pickle=False))
        return {name: _NpzColumn(file, name) for name in file}
    advice = next((x for each, x in _ADVICE_BY_SUFFIX.items() if suffix in each.split()), None)
    if path.is_dir():
        advice = "For a folder of episodes, use from_episodes(sorted(folder.glob('*.npz')))."
    if advice is None and (h5py := require("h5py", "datasets")).is_hdf5(path):
        return files.enter_context(h5py.File(path, "r"))
    raise ValueError(
        f"{path} is not an .npz or HDF5 file, and no other type of file can be read directly. "
        f"{advice or 'Load it yourself, and pass a dict of arrays.'}"
    )


def as_columns(data: Any) -> NamedColumns:
    items = data.items() if isinstance(data, Mapping) else dict(data).items()
    return {
        key: as_columns(x) if isinstance(x, Mapping) else x for key, x in items if x is not None
    }


def _map(function: Any, columns: Any) -> Any:
    """Maps over the dicts in `columns` alone, because a list is one column."""
    return jax.tree.map(function, columns, is_leaf=lambda node: not isinstance(node, dict))


def _unpacked(value: Any) -> Any:
    """Turns nested object arrays, as from Parquet, into lists."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [*map(_unpacked, value)]
    return value


def _are_demos(group: NamedColumns) -> bool:
    return all(str(name).startswith("demo_") and isinstance(x, dict) for name, x in group.items())


def _numbered_episodes(columns: NamedColumns) -> list[tuple[int, NamedColumns]]:
    episodes: dict[int, NamedColumns] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, columns)):
        episode = episodes.setdefault(int(match[2]), {})
        within = episode if match[3] is None else episode.setdefault(match[1], {})
        within[match[3] or match[1]] = columns[match[0]]
    return sorted(episodes.items())


def _batch_size(columns: NamedColumns) -> int:
    """Returns the length of the axis before the time axis, or 0 if there is no such axis."""
    if (done := lookup(columns, "next/done")) is not None:
        return len(done) * (np.ndim(done) > 2)
    shape = np.shape(columns.get("reward", 0))
    return shape[0] if len(shape) > 1 and shape[1] > 1 else 0


def _ring_streams(buffer: NamedColumns) -> Iterator[NamedColumns]:
    """Yields each environment's rows of a Stable-Baselines3 buffer, from oldest to newest."""
    capacity, envs = shape = np.shape(buffer["dones"])
    names = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
    rings = {
        name: _map(np.asarray, column)
        for name, column in buffer.items()
        if name in names or getattr(column, "shape", ())[:2] == shape
    }
    if not buffer.get("handle_timeout_termination", True):
        rings.pop("timeouts", None)  # It is all zeros, and "dones" has the time limits too.
    position = int(buffer["pos"]) if "pos" in buffer else capacity
    # Without next observations, the oldest row has already got the newest observation.
    oldest = position - capacity + ("next_observations" not in rings) if buffer.get("full") else 0
    rows = np.arange(oldest, position)
    if "pos" not in buffer and not any(x[-1:].any() for x in jax.tree.leaves(rings)):
        raise ValueError("The buffer's last rows are empty. Pass its 'pos' and 'full' too.")
    for env in range(envs):
        stream = _map(lambda ring, env=env: ring[rows, env], rings)
        if hasattr(space := buffer.get("action_space", object), "low"):
            # The actions of a Box are stored rescaled to [-1, 1].
            low, high = space.low.ravel(), space.high.ravel()
            stream["actions"] = low + (stream["actions"] + 1) / 2 * (high - low)
        yield stream
