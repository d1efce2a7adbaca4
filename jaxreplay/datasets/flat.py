"""Flat arrays in the style of D4RL."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.packages import require
from jaxreplay.checks.trees import check_structure
from jaxreplay.datasets.filling import InitOptions, fill, nested, part_of, rows_per_chunk
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer

_NAMES = {
    "observations": ("observations",),
    "actions": ("actions",),
    "rewards": ("rewards",),
    "terminals": ("terminals", "terminations", "dones"),
    "timeouts": ("timeouts", "truncations"),
    "next_observations": ("next_observations",),
}
_OPTIONAL = ("timeouts", "next_observations")


def from_arrays(
    data: Mapping[str, Any] | str | os.PathLike[str],
    *,
    capacity: int | None = None,
    keep_newest: bool = False,
    max_episode_steps: int | None = None,
    extras: Sequence[str] = (),
    progress: bool = True,
    **settings: Unpack[InitOptions],
) -> Buffer:
    """Returns a buffer filled from flat arrays, with one row for each step.

    Without `next_observations`, nothing says where an episode's last row led. If it terminates, it
    gets its own `obs` as `next_obs`, which no target uses. Otherwise it is dropped, and the episode
    ends one step earlier.

    Args:
        data: A dict, or the path of an `.npz` or HDF5 file, with `observations`, `actions`,
            `rewards` and `terminals`, and perhaps `timeouts` and `next_observations`. Flags may be
            of any dtype; they and the rewards may be `[N]` or `[N, 1]`.
        capacity: By default, just enough.
        keep_newest: Keep what fits in `capacity`, instead of raising.
        max_episode_steps: For data without `timeouts`: the time limit to infer them from.
        extras: More columns to keep, as a dict, such as `["infos/qpos"]`.
        progress: Show a progress bar.
        **settings: For `init`, such as `priority`. `min_episode_length` is set from the data.

    Example:
        >>> data = {"observations": [0, 1, 2, 10, 11], "actions": [0] * 5, "rewards": [1.0] * 5,
        ...         "terminals": [0, 0, 0, 0, 1], "timeouts": [0, 0, 1, 0, 0]}
        >>> steps = jrp.peek(jrp.datasets.from_arrays(data, progress=False)).data
        >>> steps.obs.tolist(), steps.truncated.tolist()
        ([0, 1, 10, 11], [False, True, False, False])
    """
    with _opened(data) as source:
        columns = _columns(source, [extras] if isinstance(extras, str) else extras)
        terminated = _per_step(columns["terminals"], "terminals").astype(bool)
        truncated = _time_limits(columns["timeouts"], terminated, max_episode_steps)
        reward, kept = _per_step(columns["rewards"]), np.ones_like(terminated)
        ends = terminated | truncated
        ends[-1:] = True
        if columns["next_observations"] is None:
            # A last row that does not terminate is dropped, and the one before gets its flag.
            kept = terminated | ~ends
            truncated[:-1] |= ~ends[:-1] & ~kept[1:] & truncated[1:]
        else:
            for rows in _chunks(columns):
                ends[rows] |= _breaks(columns, rows)
        lengths = np.diff(np.cumsum(kept)[ends], prepend=0)

        def piece(rows: slice) -> Transition:
            obs, next_obs = _observations(columns, rows, ends[rows])
            action, more = _read((columns["actions"], columns["extras"]), rows)
            flags = terminated[rows], truncated[rows]
            return part_of(
                Transition(obs, action, reward[rows], *flags, next_obs, more), kept[rows]
            )

        pieces = map(piece, _chunks(columns))
        return fill(pieces, lengths[lengths > 0], capacity, keep_newest, progress, settings)


@contextlib.contextmanager
def _opened(data: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(data, Mapping):
        yield data
    elif not isinstance(data, str | os.PathLike):
        raise TypeError(f"data must be a dict of arrays or a path, got {type(data).__name__}.")
    elif (path := Path(data).expanduser()).suffix == ".npz":
        with np.load(path, allow_pickle=False) as file:
            yield file
    else:
        with require("h5py", "datasets").File(path, "r") as file:
            yield file


def _columns(source: Mapping[str, Any], extras: Sequence[str]) -> dict[str, PyTree]:
    """The columns as pytrees of arrays. Those of an HDF5 file are not read yet."""

    def as_tree(value: Any) -> PyTree:
        if isinstance(value, Mapping):
            return {key: as_tree(child) for key, child in value.items()}
        lazy = hasattr(value, "shape") and not isinstance(value, jax.Array)
        return value if lazy else np.asarray(value)

    def column(names: Sequence[str], needed: bool) -> PyTree:
        for name in names:
            if (found := nested(source, name)) is not None:
                return as_tree(found)
        if needed:
            raise ValueError(f"data has no {' or '.join(map(repr, names))}, only {sorted(source)}.")
        return None

    columns = {key: column(names, key not in _OPTIONAL) for key, names in _NAMES.items()}
    columns["extras"] = {name: column([name], needed=True) for name in extras} or None
    rows = jax.tree.leaves(columns["observations"])[0].shape[:1]
    for path, leaf in jax.tree.leaves_with_path(columns):
        if not rows or leaf.shape[:1] != rows:
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} has shape {leaf.shape}, but every column needs "
                f"one row for each step, and observations has {rows[0] if rows else 'none'}."
            )
    return columns


def _per_step(column: Any, flag: str | None = None) -> np.ndarray:
    values = np.asarray(column)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if flag and (values.ndim != 1 or not np.isin(values, (0, 1)).all()):
        raise ValueError(f"data['{flag}'] must be [N] or [N, 1], and hold only 0 and 1.")
    return values


def _time_limits(timeouts: Any, terminated: np.ndarray, limit: int | None) -> np.ndarray:
    if timeouts is not None:
        if limit is not None:
            raise ValueError("data has timeouts of its own: leave out max_episode_steps.")
        return _per_step(timeouts, "timeouts").astype(bool)
    if limit is None:
        return np.zeros_like(terminated)
    row = np.arange(1, len(terminated) + 1)
    since_termination = row - np.maximum.accumulate(np.where(terminated, row, 0))
    return ~terminated & (since_termination % scalars.whole_number("max_episode_steps", limit) == 0)


def _chunks(columns: dict[str, PyTree]) -> Iterator[slice]:
    total, step = len(columns["terminals"]), rows_per_chunk(_read(columns, slice(1)))
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def _read(columns: PyTree, rows: slice) -> PyTree:
    return jax.tree.map(lambda column: np.asarray(column[rows]), columns)


def _with_following(columns: dict[str, PyTree], rows: slice) -> tuple[PyTree, PyTree]:
    """These rows' observations, and each following row's; the data's last row follows itself."""
    both = _read(columns["observations"], slice(rows.start, rows.stop + 1))
    count = rows.stop - rows.start
    following = np.minimum(np.arange(1, count + 1), len(columns["terminals"]) - 1 - rows.start)
    return part_of(both, slice(count)), part_of(both, following)


def _observations(
    columns: dict[str, PyTree], rows: slice, ends: np.ndarray
) -> tuple[PyTree, PyTree]:
    if columns["next_observations"] is not None:
        return _read((columns["observations"], columns["next_observations"]), rows)
    obs, following = _with_following(columns, rows)
    for own, leaf in zip(*map(jax.tree.leaves, (obs, following)), strict=True):
        leaf[ends] = own[ends]
    return obs, following


def _breaks(columns: dict[str, PyTree], rows: slice) -> np.ndarray:
    """Which rows' next observation is not the following row's observation."""
    following = _with_following(columns, rows)[1]
    next_obs = _read(columns["next_observations"], rows)
    check_structure("next_observations", next_obs, "observations", following)
    differs = np.zeros(rows.stop - rows.start, bool)
    for a, b in zip(*map(jax.tree.leaves, (following, next_obs)), strict=True):
        if a.shape != b.shape:
            raise ValueError(
                f"next_observations has rows of {b.shape[1:]}, but observations {a.shape[1:]}."
            )
        differs |= (a != b).reshape(len(a), -1).any(1)
    return differs
