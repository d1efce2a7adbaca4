"""Gathers the columns of a source that are read, and checks that none is missing or misshapen."""

import dataclasses
import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree, Shape
from jaxreplay.checks.arrays import kind_of, size_of
from jaxreplay.checks.pytrees import check_structure
from jaxreplay.chunks import rows_per_chunk
from jaxreplay.datasets.layouts import (
    DATA_ROLES,
    Given,
    NamedColumns,
    advice,
    looks_like,
    normalized,
)
from jaxreplay.datasets.sources import Rows, Source, as_array, lookup, paths_in, read
from jaxreplay.storage.observations import same_values

# These flags may be one value for a whole episode, which applies to its last step.
_EPISODE_FLAGS = ("terminated", "truncated", "ends", "terminals", "dones")
# Datasets also use these names for other things, such as action masks, which have another shape.
_OVERLOADED = ("masks", "valids", "episode_index")
# These names suggest that an unread column has no step's data, or a reward, or a next observation.
_BOOKKEEPING = re.compile(r"(^|[_./])(time\w*|steps?|step_type|index|idx|ids?|success)$")
_REWARD = re.compile(r"rew|return|score|(^|/)r$")
_NEXT_OBS = re.compile(r"(next|new|final).*(ob|state)|(obs|state).*(next|tp1|2$)|^(s2|next_s)$")


@dataclasses.dataclass
class Gathered:
    """The columns of one source that are read. A *row* is one time index.

    Attributes:
        source: Where the rows come from, without its columns.
        data: Pytrees under the keys "observations", "actions" and, if the source has them,
            "next_observations", "rewards" and "extras". Their arrays may be on disk.
        flags: The columns that say, or seem to say, where episodes end. Each has the shape `[rows]`
            or `[rows, agents]`.
        roles: The user's role, or else the standard name, of each column that is read.
        unread: The names of the other columns.
        offsets: The columns that seem to say where episodes end, but have another length.
        chained: Whether each next observation is known to be the next row's observation.
    """

    source: Source
    data: dict[str, PyTree]
    flags: dict[str, np.ndarray]
    roles: dict[str, str]
    unread: list[str]
    offsets: dict[str, np.ndarray]
    chained: bool

    @functools.cached_property
    def rows(self) -> int:
        return count_rows(self.data["actions"])

    @functools.cached_property
    def boundaries(self) -> dict[Any, Any]:
        """Remembers the episode ends under each reading that has been tried."""
        return {}

    @functools.cached_property
    def chunk_rows(self) -> int:
        return rows_per_chunk(size_of(read(self.data, slice(1))))

    def chunks(self) -> list[slice]:
        starts = range(0, self.rows, self.chunk_rows)
        return [slice(start, min(start + self.chunk_rows, self.rows)) for start in starts]

    def part(self, start: int, stop: int, **source: Any) -> "Gathered":
        """Returns the table of some rows, with `source` as changes to its `Source`."""
        return dataclasses.replace(
            self,
            source=self.source._replace(headless=self.source.headless and not start, **source),
            data=_rows_of(self.data, start, stop),
            flags={name: column[start:stop] for name, column in self.flags.items()},
            offsets={},
        )

    def copied(self) -> "Gathered":
        """Returns a copy in memory, which outlives a file or an array that a generator reuses."""
        data, flags = jax.tree.map(np.array, (read(self.data, slice(None)), self.flags))
        return dataclasses.replace(self, data=data, flags={x: flags[x] for x in self.flags})

    @functools.cached_property
    def resets(self) -> np.ndarray:
        """True in each row whose next observation differs from the next row's observation."""
        resets = np.zeros(self.rows, bool)
        for rows in self.chunks() if "next_observations" in self.data and not self.chained else ():
            start, stop = rows.start, min(rows.stop, self.rows - 1)
            following = read(self.data["observations"], slice(start + 1, stop + 1))
            next_obs = read(self.data["next_observations"], slice(start, stop))
            resets[start:stop] = differ(following, next_obs)
        return resets


def count_rows(tree: PyTree) -> int:
    return (*jax.tree.leaves(tree)[0].shape, 0)[0]


def differ(obs: PyTree, next_obs: PyTree) -> np.ndarray:
    """Returns in which rows a buffer would take two batches of observations for different ones."""
    result = np.zeros(count_rows(obs), bool)
    for a, b in zip(*map(jax.tree.leaves, (obs, next_obs)), strict=True):
        values = tuple(range(1, a.ndim))
        if len(rows := np.flatnonzero((a != b).any(values))):
            with np.errstate(all="ignore"):
                stored = jax.dtypes.canonicalize_dtype(a.dtype)
                a, b = a[rows].astype(stored), b[rows].astype(stored)
                result[rows] |= ~same_values(a, b, np).all(values)
    return result


def read_table(source: Source, chosen: Given, columns: Given, extras: Sequence[str]) -> Gathered:
    """Returns the `chosen` columns of `source`. Raises ValueError if their shapes do not agree."""
    raw, is_episode = source.columns, source.kind == "episode"
    roles = {name: role for name, role in chosen.items() if role}
    data, chained = _read_data(source, roles, columns, extras)
    table = Gathered(source._replace(columns={}), data, {}, dict(roles), [], {}, chained)
    for name, role in roles.items():
        if role in DATA_ROLES:
            continue
        column = as_array(name, _require(raw, name))
        if column.shape[1:] not in ((), (1,)) or not column.shape:
            # A single discount is gamma, which is not part of the data.
            is_other = role in _OVERLOADED or (role == "discounts" and not column.shape)
            if is_other and name not in columns:
                del table.roles[name]
                continue
            if column.shape and column.shape != getattr(data.get("rewards"), "shape", None):
                raise ValueError(
                    f"data[{name!r}] has shape {column.shape}, but must be [N] or [N, 1]. If the "
                    f"data has several environments side by side, pass one dict for each to "
                    f"from_episodes. If it has a value for each agent, the rewards need the same "
                    f"shape. If it says nothing about episodes, pass "
                    f"{advice(columns, {name: None})}."
                )
        table.flags[name] = _load(column, table.rows, is_episode and role in _EPISODE_FLAGS)
        check_rows(name, table.flags[name], [table.rows], "the column of actions", table.rows)
    for path in paths_in(raw):
        if not (_is_within(path, [*table.roles, *extras]) and columns.get(path, True)):
            table.unread.append(path)
        if looks_like(path) and not _is_within(path, chosen):
            shape = _shape(column := lookup(raw, path))
            if shape is not None and shape[1:] in ((), (1,)):
                column = as_array(path, column)
                values = _load(column, table.rows, is_episode and _dtype(column).kind == "b")
                if values.ndim:
                    (table.flags if len(values) == table.rows else table.offsets)[path] = values
    return table


def _read_data(
    source: Source, roles: dict[str, str], columns: Given, extras: Sequence[str]
) -> tuple[dict[str, PyTree], bool]:
    """Returns `Table.data` and `Table.chained`."""
    raw, groups = source.columns, dict[str, NamedColumns]()
    # What is left out of the observations is left out of the next observations too.
    own, later = ([x for x in roles if roles[x] == role] for role in DATA_ROLES[:2])
    pairs = [(a, b) for a, b in zip(own, later, strict=False) if len(own) == 1]
    mirrored = {b + x[len(a) :]: None for a, b in pairs for x in columns if x.startswith(f"{a}/")}
    for name, role in roles.items():
        if role in DATA_ROLES:
            tree = numeric_tree(
                name, _require(raw, name), {**mirrored, **columns} if name in later else columns
            )
            groups.setdefault(role.removeprefix("previous_"), {})[name] = tree
    for role in "observations", "actions":
        if role not in groups:
            raise ValueError(
                f"data has no {role!r}. Its columns are {_listed(raw)}. Say which column to use by "
                f"passing columns={{'your_column': {role!r}}}, or name the dataset's layout."
            )
    obs_name, obs = next(iter(groups["observations"].items()))
    obs_rows = count_rows(obs)
    has_extra_row = obs_rows == count_rows(groups["actions"]) + 1
    chained = has_extra_row and source.kind == "episode" and "next_observations" not in groups
    rows = obs_rows - chained
    for role, group in groups.items():
        for name, tree in group.items():
            allowed = obs_rows if role == "observations" else rows
            check_rows(name, tree, [allowed], repr(obs_name), obs_rows)
    data = {role: x if len(x) > 1 else next(iter(x.values())) for role, x in groups.items()}
    if isinstance(data.get("rewards"), dict):
        raise ValueError(
            f"The rewards must be one array, got {[*data['rewards']]}. Stack them into one column."
        )
    if chained:
        data["next_observations"] = _rows_of(data["observations"], 1, obs_rows)
        data["observations"] = _rows_of(data["observations"], 0, rows)
    elif "next_observations" in data:
        data["next_observations"] = _paired(groups["observations"], groups["next_observations"])
    for name in extras:
        tree = numeric_tree(name, _require(raw, name), columns)
        check_rows(name, tree, [rows, obs_rows], repr(obs_name), obs_rows)
        data.setdefault("extras", {})[name] = _rows_of(tree, 0, rows)
    return data, chained


def check_unread(table: Gathered, raw: NamedColumns, chosen: Given, columns: Given) -> None:
    """Raises ValueError if an unread column could have the rewards or the next observations."""
    obs = jax.tree.leaves(table.data["observations"]) * ("next_observations" not in table.data)
    # A layout may take all remaining columns for observations.
    unread = [x for x in table.unread if not _is_within(x, chosen)]
    taken = [x for x, role in table.roles.items() if role == "observations" and x not in columns]
    unread += [x for x in taken if "rewards" not in table.data and _REWARD.search(x.lower())]
    for name in unread if obs or "rewards" not in table.data else ():
        shape, lower = _shape(column := lookup(raw, name)) or (), name.lower()
        is_data = not (looks_like(name) or _BOOKKEEPING.search(lower))
        if "rewards" not in table.data and shape[:1] in ((table.rows,), (table.rows + 1,)):
            is_scalar = is_data and "/" not in name and shape in ((table.rows,), (table.rows, 1))
            if (is_scalar or _REWARD.search(lower)) and _is_numeric(as_array(name, column)):
                raise ValueError(
                    f"data has no 'rewards', unless {name!r} contains them. If it does, pass "
                    f"{advice(columns, {name: 'rewards'})}. If not, pass "
                    f"{advice(columns, {name: None})}, and every reward will be 0."
                )
        for leaf in (leaf for leaf in obs if leaf.shape == shape):
            # A simulator's state in "infos" may be that after the step, but it is no observation.
            if _NEXT_OBS.search(lower) or (
                is_data and "info" not in name and _follows(column, leaf)
            ):
                if isinstance(table.data["observations"], dict) and "/" in name:
                    name = name.rpartition("/")[0]
                raise ValueError(
                    f"data has no 'next_observations', unless {name!r} contains them. If it does, "
                    f"pass {advice(columns, {name: 'next_observations'})}. If not, pass "
                    f"{advice(columns, {name: None})}."
                )


def check_rows(
    name: str, tree: PyTree, allowed: Sequence[int], other: str, other_rows: int
) -> None:
    """Raises ValueError unless each array of the column `name` has an `allowed` length."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        if not leaf.shape or leaf.shape[0] not in allowed:
            raise ValueError(
                f"data[{name!r}]{jax.tree_util.keystr(path)} has shape {leaf.shape}, but it needs "
                f"{allowed[0]} rows, because {other} has {other_rows}. Every column must have "
                f"one row for each step. In from_episodes and from_minari, the observations may "
                f"have one more row."
            )


def numeric_tree(name: str, column: Any, columns: Given) -> PyTree:
    """Converts a column, which may be a nested dict, to arrays. `columns` may leave parts out."""

    def convert(path: str, node: Any) -> PyTree:
        if isinstance(node, dict):
            kept = [key for key in node if columns.get(f"{path}/{key}", True)]
            parts = {key: convert(f"{path}/{key}", node[key]) for key in kept}
            return {key: part for key, part in parts.items() if part is not None} or None
        if not _is_numeric(array := as_array(path, node)):
            raise text_error(path, columns)
        return array

    if (tree := convert(name, column)) is None:
        raise ValueError(f"data[{name!r}] contains no array. Give it one, or use another column.")
    return tree


def text_error(name: str, columns: Given) -> TypeError:
    return TypeError(
        f"{name!r} contains text or other objects, but a buffer can store only numbers. Encode it "
        f"as numbers, or leave it out with {advice(columns, {name: None})}."
    )


def without_column_axis(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _rows_of(tree: PyTree, start: int, stop: int) -> PyTree:
    return jax.tree.map(lambda column: Rows(column, start, stop), tree)


def _dtype(array: Any) -> np.dtype:
    return np.asarray(array[slice(0) if array.shape else ()]).dtype


def _is_numeric(array: Any) -> bool:
    return kind_of(_dtype(array)) is not None


def _shape(column: Any) -> Shape | None:
    """Returns a column's shape without loading a file, or None if its rows differ in shape."""
    if hasattr(column, "shape") and not str(getattr(column, "dtype", "")).startswith("obj"):
        return tuple(column.shape)
    try:
        return as_array("", column).shape
    except ValueError:
        return None


def _follows(column: Any, obs: Any) -> bool:
    """Returns whether the first rows of `column` mostly equal the next row of `obs`."""
    values, obs = read(as_array("", column), slice(16)), read(obs, slice(16))
    if not _is_numeric(values):
        return False
    moves = differ(obs[1:], obs[:-1])
    return 2 * (moves & ~differ(obs[1:], values[:-1])).sum() >= max(moves.sum(), 1)


def _load(column: Any, rows: int, is_for_episode: bool) -> np.ndarray:
    """Loads a column of flags. One value for a whole episode is put in its last row."""
    values = without_column_axis(read(column, slice(None) if column.shape else ()))
    if is_for_episode and not values.ndim:
        return np.where(np.arange(rows) == rows - 1, values, np.zeros_like(values))
    return values


def _paired(own: NamedColumns, later: NamedColumns) -> PyTree:
    """Returns the columns of next observations, with the keys and shapes of the observations."""
    obs, following = (x if len(x) > 1 else next(iter(x.values())) for x in (own, later))
    if len(own) == len(later) > 1:
        by_name = {re.sub("^(next|new)/?|next$", "", normalized(x)): x for x in later}
        names = [by_name.get(normalized(x), "") for x in own]
        if not all(names):
            # Take the columns in order, but only if their values show that they belong together.
            names, last = [*later], min(count_rows(own), 64)
            a, b = read([*own.values()], slice(1, last)), read([*later.values()], slice(last - 1))
            if jax.tree.map(np.shape, a) != jax.tree.map(np.shape, b) or differ(a, b).all():
                raise ValueError(
                    f"It is not clear which of {names} belongs to which of {[*own]}. List both in "
                    f"the same order, or name them like 'next_{next(iter(own))}'."
                )
        following = {name: later[other] for name, other in zip(own, names, strict=True)}
    check_structure("next_observations", following, "observations", obs)
    for a, b in zip(*map(jax.tree.leaves, (obs, following)), strict=True):
        if a.shape != b.shape:
            raise ValueError(
                f"next_observations has rows of shape {b.shape[1:]}, but observations has rows "
                f"of shape {a.shape[1:]}. Give both columns the same shape."
            )
    return following


def _require(raw: NamedColumns, name: str) -> Any:
    if (column := lookup(raw, name)) is None:
        raise ValueError(f"data has no {name!r}. Use one of its columns, which are {_listed(raw)}.")
    return column


def _listed(raw: NamedColumns) -> str:
    return f"{sorted(raw)[:30]}{' and more' * (len(raw) > 30)}"


def _is_within(path: str, names: Collection[str]) -> bool:
    return any(path == name or path.startswith(f"{name}/") for name in names)
