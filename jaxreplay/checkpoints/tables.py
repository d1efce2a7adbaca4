"""Writes and reads the data of the environments on one device, which is called a *group*.

A group is saved as several tables. The table "streams" has one row per environment, with that
environment's sizes and counters. The other tables hold the stored data. The environments of vmapped
buffers are numbered consecutively, so 3 buffers with 4 environments each have environments 0 to 11.

A table is written and read in *parts* of limited size, so that saving and loading never
need a second copy of the buffer in memory.
"""

from __future__ import annotations

import functools
import itertools
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.algorithms.normalize import Normalizer
from jaxreplay.checkpoints.arguments import Json, Saved, count_streams
from jaxreplay.checkpoints.backends import DataFolder
from jaxreplay.checkpoints.compression import Table, count_rows, read_part, write_part
from jaxreplay.checkpoints.export import (
    columns_of,
    export_normalizer,
    export_streams,
    import_normalizer,
    import_rows,
    import_streams,
    table_extents,
)
from jaxreplay.checkpoints.incremental import TableReader, locate_blocks, write_table
from jaxreplay.migrations import old_formats
from jaxreplay.migrations.widening import moved_slots
from jaxreplay.storage.store import Store

# This text begins the error for a checkpoint whose JSON description contradicts itself or the saved
# arrays. `load` puts "Cannot load <path>: " in front of it.
DISAGREES = "the checkpoint is damaged, because its manifest disagrees with itself or the data:"


class Group(NamedTuple):
    """The tables of one device's environments, ready to be saved."""

    first_stream: int  # the number of its first environment in the whole store
    streams: Table
    tables: dict[str, TableReader]


class Rows(NamedTuple):
    """Some rows of a table. Row `i` belongs at `slot[i]` in the array of environment `env[i]`."""

    table: str
    env: np.ndarray
    slot: np.ndarray
    columns: Table


def group_of(value: Saved, first_stream: int) -> Group:
    if isinstance(value, Normalizer):
        return Group(first_stream, export_normalizer(value), {})
    extents = table_extents(value, streams := export_streams(value))
    return Group(first_stream, streams, {k: TableReader(value, k, x) for k, x in extents.items()})


def write_group(data: DataFolder, group: Group, earlier: Json) -> None:
    """Saves a group, and reuses the files that the manifest `earlier` lists where it can.

    The names of the files go into a temporary JSON file, which `collect_groups` reads.
    """
    first = group.first_stream
    olds = (x for x in earlier.get("groups", []) if x["first_stream"] == first)
    old: Json = next(olds, {"tables": {}, "blocks": {}})
    parts, lists = {"streams": [write_part(data, f"streams-{first}-0", group.streams)]}, {}
    # The observations come first, because a `Replay` cannot overwrite them until they are saved.
    for table in sorted(group.tables, key=lambda table: table != "observations"):
        known = old["tables"].get(table, []), old["blocks"].get(table)
        parts[table], lists[table] = write_table(
            data, f"{table}-{first}", group.tables[table], *known
        )
    entry = json.dumps({"first_stream": first, "tables": parts, "blocks": lists})
    data.write(f"group-{data.save_id}-{first}.json", entry.encode())


def collect_groups(data: DataFolder, streams: int) -> list[Json]:
    """Returns the JSON file lists that each device's `write_group` left in the folder `data`.

    `streams` is the total number of environments. If some are missing, a process must have written
    to a different disk, and OSError is raised.
    """
    files, prefix = data.backend.sizes(data.name), f"{data.name}/group-{data.save_id}-"
    groups = [json.loads(data.backend.read(file)) for file in files if file.startswith(prefix)]
    if sum(map(_count_envs, groups)) != streams:
        raise OSError(
            f"Some of the data that was just written is missing from {data.backend}, so any "
            f"earlier checkpoint is kept. Save to a place that all processes share, and that no "
            f"other program is saving to."
        )
    return sorted(groups, key=lambda group: group["first_stream"])


def read_tables(
    data: DataFolder, saved: Json, wanted: range, like: Any
) -> tuple[Table, Iterator[Rows]]:
    """Returns the table "streams" for the environments `wanted`, and their other rows.

    `saved` is the manifest, and `like` has the shapes of the store that the rows must fit into. The
    rows are read only when the iterator reaches them, and their environments are numbered from 0.
    """
    firsts = [group["first_stream"] for group in saved["groups"]]
    counts, total = [*map(_count_envs, saved["groups"])], count_streams(saved)
    if [*firsts, total] != [0, *itertools.accumulate(counts)]:
        raise ValueError(
            f"{DISAGREES} groups of {counts} environments, starting at {firsts}, do not cover the "
            f"{total} environments exactly."
        )
    groups = [
        (group, _streams_of(data, group))
        for group in saved["groups"]
        if wanted.start - _count_envs(group) < group["first_stream"] < wanted.stop
    ]
    skip = wanted.start - groups[0][0]["first_stream"]
    streams = jax.tree.map(
        lambda *columns: np.concatenate(columns)[skip : skip + len(wanted)], *(x for _, x in groups)
    )
    if isinstance(like, Store):
        _check_fits(like, streams)
    return streams, (x for each in groups for x in _rows_of(data, saved, *each, wanted, like))


def fill(empty: Any, streams: Table, rows: Iterable[Rows]) -> Any:
    """Returns the newly allocated store or normalizer `empty`, with a checkpoint's data."""
    if isinstance(empty, Normalizer):
        return import_normalizer(empty, streams)
    store = import_streams(empty, streams)
    for table, env, slot, columns in rows:
        # `import_rows` compiles for every new length, so the rows are padded to a power of two.
        pad = functools.partial(_padded, length=1 << (len(env) - 1).bit_length())
        env, slot = pad(env.astype(np.int32), fill=-1), pad(slot.astype(np.int32))
        store = import_rows(store, env, slot, jax.tree.map(pad, columns), table)
        # JAX runs asynchronously, so without this wait the checkpoint could pile up in memory.
        jax.block_until_ready(store)
    return store


def _rows_of(
    data: DataFolder, saved: Json, group: Json, streams: Table, wanted: range, like: Any
) -> Iterator[Rows]:
    envs = range(wanted.start - group["first_stream"], wanted.stop - group["first_stream"])
    extents = table_extents(like, streams)
    expected = {table: columns_of(like, table) for table in extents}
    read = _read_parts if "blocks" in group else old_formats.read_parts
    for table, env, rank, columns in read(
        data, group, {k: x.sizes for k, x in extents.items()}, envs
    ):
        _check_columns(table, columns, expected[table])
        if "obs_slot" in columns:
            length, oldest = saved["options"]["min_episode_length"], streams["first_observation"]
            columns["obs_slot"] = moved_slots(like, length, columns["obs_slot"], oldest[env])
        located = env - envs.start, extents[table].slot(env, rank), columns
        if not (mine := (envs.start <= env) & (env < envs.stop)).all():
            located = jax.tree.map(operator.itemgetter(mine), located)
        yield Rows(table, *located)


def _streams_of(data: DataFolder, group: Json) -> Table:
    if "blocks" not in group:
        return old_formats.read_streams(data, group)
    return read_part(data, group["tables"]["streams"][0])


def _read_parts(
    data: DataFolder, group: Json, sizes: dict[str, np.ndarray], envs: range
) -> Iterator[tuple[str, np.ndarray, np.ndarray, Table]]:
    """Yields `(table, env, rank, columns)` for each part that has rows of the group's `envs`."""
    # All block lists are checked first, so that an inconsistent checkpoint fails early.
    lists = {table: _block_list(data, group, table, x.sum()) for table, x in sizes.items()}
    for table, blocks in lists.items():
        parts = group["tables"].get(table, [])
        for part, (row, env, rank) in zip(parts, locate_blocks(blocks, len(parts)), strict=True):
            if ((envs.start <= env) & (env < envs.stop)).any():
                columns = read_part(data, part)
                if not np.array_equal(row, np.arange(count_rows(part))):
                    columns = {key: column[row] for key, column in columns.items()}
                yield table, env, rank, columns


def _block_list(data: DataFolder, group: Json, table: str, size: int) -> Table:
    blocks = read_part(data, group["blocks"][table])
    if (rows := blocks["rows"].sum()) != size:
        raise ValueError(
            f"{DISAGREES} the table {table!r} has {rows} rows, but should have {size}."
        )
    lengths = np.array([*map(count_rows, group["tables"].get(table, []))])
    if (
        np.unique(blocks["part"]).tolist() != [*range(len(lengths))]
        or (blocks["offset"] + blocks["rows"] > lengths[blocks["part"]]).any()
    ):
        raise ValueError(f"{DISAGREES} the table {table!r} has other parts than its blocks need.")
    return blocks


def _check_fits(like: Store, streams: Table) -> None:
    for column, needed in [
        ("observations", like._has_episodes),
        ("starts", like._starts is not None),
        ("seen", "evict" in like._options),
        ("alpha", like._prioritized),
    ]:
        if needed != (column in streams):
            raise ValueError(
                f"{DISAGREES} the options and the data disagree on whether there is {column!r}."
            )
    for table, extent in table_extents(like, streams).items():
        if extent.sizes.max() > extent.slots:
            raise ValueError(
                f"{DISAGREES} an environment has {extent.sizes.max()} {table}, but its capacity is "
                f"{extent.slots}."
            )


def _check_columns(table: str, *both: Table) -> None:
    found, expected = ({k: (x.dtype.name, x.shape[1:]) for k, x in y.items()} for y in both)
    if found != expected:
        raise ValueError(
            f"{DISAGREES} the table {table!r} has the columns {found}, but should have {expected}."
        )


def _padded(column: np.ndarray, length: int, fill: int = 0) -> np.ndarray:
    if not (missing := length - len(column)):
        return column
    return np.concatenate([column, np.full((missing, *column.shape[1:]), fill, column.dtype)])


def _count_envs(group: Json) -> int:
    return count_rows(group["tables"]["streams"][0])
