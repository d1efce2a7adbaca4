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
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay import chunks
from jaxreplay.algorithms.normalize import Normalizer
from jaxreplay.checkpoints.arguments import Json, Saved, count_streams
from jaxreplay.checkpoints.backends import DataFolder
from jaxreplay.checkpoints.compression import Table, count_rows, read_part, write_part
from jaxreplay.checkpoints.export import (
    Extent,
    export_normalizer,
    export_rows,
    export_streams,
    import_normalizer,
    import_rows,
    import_streams,
    table_extents,
)
from jaxreplay.checkpoints.incremental import TableReader, locate_blocks, write_table
from jaxreplay.checks.arrays import size_of
from jaxreplay.migrations.widening import moved_slots
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.store import Store

# This text begins the error for a checkpoint whose JSON description contradicts itself or the saved
# arrays. `load` puts "Cannot load <path>: " in front of it.
DISAGREES = "the checkpoint is damaged, because its manifest disagrees with itself or the data:"


class Outside(NamedTuple):
    """Connects a checkpoint to a buffer that stores only references to its observations.

    The checkpoint contains the observations themselves, so an ordinary buffer can load it too.
    """

    like: Any  # the shapes of that ordinary buffer, from `jax.eval_shape`
    # Takes `(env, slot, columns)`, where row i of the columns belongs at position `slot[i]` among
    # the observations of environment `env[i]`. When saving, it gets references and returns
    # observations. When loading, it gets observations and returns references.
    convert: Callable[[np.ndarray, np.ndarray, Table], Table]
    # Takes `(env, rank)` once a save has read those observations, which it does oldest first.
    release: Callable[[np.ndarray, np.ndarray], None] = lambda env, rank: None


def part_bytes(total: int) -> int:
    """Returns how large the parts of a table or array of `total` bytes should be.

    A part is deleted or written again as a whole, so it should be a small share of the total.
    """
    return min(max(total // 100, 2**18), chunks.MAX_BYTES)


def write_group(
    data: DataFolder, first_stream: int, value: Saved, earlier: Json, outside: Outside | None = None
) -> None:
    """Saves one device's share of a buffer, ring or normalizer in the folder `data`.

    `value` is that share. Its environments are numbered from `first_stream` in the whole buffer.
    `earlier` is the manifest of the checkpoint whose files may be reused.

    The names of the written files go into a temporary JSON file. Process 0 later merges all
    devices' lists with `collect`.
    """
    olds = (x for x in earlier.get("groups", []) if x["first_stream"] == first_stream)
    old: Json = next(olds, {"tables": {}, "blocks": {}})
    if isinstance(value, Normalizer):
        streams, extents = export_normalizer(value), {}
    else:
        streams = export_streams(value)
        extents = table_extents(value, streams)
    tables, lists = {"streams": [write_part(data, f"streams-{first_stream}-0", streams)]}, {}
    # The observations come first, because a `Replay` cannot overwrite them until they are saved.
    for table, extent in sorted(extents.items(), key=lambda item: item[0] != "observations"):
        tables[table], lists[table] = write_table(
            data,
            f"{table}-{first_stream}",
            _source(value, table, extent, outside if table == "observations" else None),
            old["tables"].get(table, []),
            old["blocks"].get(table),
        )
    entry = json.dumps({"first_stream": first_stream, "tables": tables, "blocks": lists})
    data.write(f"group-{data.save_id}-{first_stream}.json", entry.encode())


def collect_groups(data: DataFolder, streams: int) -> list[Json]:
    """Returns the JSON file lists that each device's `write` left in the folder `data`.

    `streams` is the total number of environments. If some are missing, a process must have written
    to a different disk, and OSError is raised.
    """
    files, prefix = data.place.sizes(data.name), f"{data.name}/group-{data.save_id}-"
    groups = [json.loads(data.place.read(file)) for file in files if file.startswith(prefix)]
    if sum(map(_count_envs, groups)) != streams:
        raise OSError(
            f"Some of the data that was just written is missing from {data.place}, so any earlier "
            f"checkpoint is kept. Save to a place that all processes share, and that no other "
            f"program is saving to."
        )
    return sorted(groups, key=lambda group: group["first_stream"])


def read_groups(
    empty: Any, data: DataFolder, saved: Json, wanted: range, outside: Outside | None = None
) -> Any:
    """Loads the saved environments in the range `wanted` into `empty`, and returns the result.

    `empty` must have `len(wanted)` environments. `data` is the folder with the saved arrays, and
    `saved` is the checkpoint's JSON description.
    """
    firsts = [group["first_stream"] for group in saved["groups"]]
    check_groups(firsts, [*map(_count_envs, saved["groups"])], count_streams(saved))
    groups = [
        (group, read_part(data, group["tables"]["streams"][0]))
        for group in saved["groups"]
        if wanted.start - _count_envs(group) < group["first_stream"] < wanted.stop
    ]
    skip = wanted.start - groups[0][0]["first_stream"]
    streams = jax.tree.map(
        lambda *columns: np.concatenate(columns)[skip : skip + len(wanted)], *(x for _, x in groups)
    )
    if isinstance(empty, Normalizer):
        return import_normalizer(empty, streams)

    # Locate all rows before reading any, so that an inconsistent checkpoint fails early.
    like = outside.like if outside else empty
    located = [_located_parts(like, data, group, sizes) for group, sizes in groups]
    store = import_streams(empty, streams)
    for each in located:
        for table, part, row, stream, slot in each:
            if not (mine := (wanted.start <= stream) & (stream < wanted.stop)).any():
                continue
            row, env, slot = row[mine], stream[mine] - wanted.start, slot[mine]
            columns = read_part(data, part)
            if not np.array_equal(row, np.arange(count_rows(part))):
                columns = {key: column[row] for key, column in columns.items()}
            if outside and table == "observations":
                columns = outside.convert(env, slot, columns)
            if "obs_slot" in columns:
                first, length = (
                    streams["first_observation"][env],
                    saved["options"]["min_episode_length"],
                )
                columns["obs_slot"] = moved_slots(store, length, columns["obs_slot"], first)
            # A jitted function compiles again for every new input length, and padding to a power
            # of two keeps the number of different lengths small.
            pad = functools.partial(_padded, length=1 << (len(row) - 1).bit_length())
            env, slot = pad(env.astype(np.int32), fill=-1), pad(slot.astype(np.int32))
            store = import_rows(store, env, slot, jax.tree.map(pad, columns), table)
            # Wait until these rows are written before reading more from disk. JAX runs
            # asynchronously, so otherwise much of the checkpoint could pile up in memory.
            jax.block_until_ready(store)
    return store


def _source(store: Any, table: str, extent: Extent, outside: Outside | None) -> TableReader:
    """Returns what `blocks.write` needs to read one table of `store`, a part at a time."""
    export, one = functools.partial(export_rows, table=table), np.zeros(1, np.int32)
    row_bytes = max(
        size_of(jax.eval_shape(export, outside.like if outside else store, one, one)), 1
    )
    capacity = extent.slots * len(extent.sizes)
    # Exporting a row takes the row's own memory, plus 32 bytes for the indices that gather it.
    rows = min(part_bytes(capacity * row_bytes) // row_bytes, chunks.MAX_BYTES // (row_bytes + 32))
    rows_per_part = max(min(rows, capacity), 1)

    def read(env: np.ndarray, rank: np.ndarray) -> Table:
        # Every call has the same length, so only the first save compiles anything.
        padded = (_padded(x.astype(np.int32), rows_per_part) for x in (env, rank))
        columns = {key: np.asarray(x)[: len(env)] for key, x in export(store, *padded).items()}
        if outside:
            columns = outside.convert(env, extent.slot(env, rank), columns)
            outside.release(env, rank)
        return columns

    return TableReader(extent, row_bytes, rows_per_part, read)


def _located_parts(
    like: Any, data: DataFolder, group: Json, streams: Table
) -> Iterator[tuple[str, Json, np.ndarray, np.ndarray, np.ndarray]]:
    """Checks that one device's saved tables fit into `like`, and says where their rows belong.

    The result yields `(table, part, row, env, slot)` for every part. `part` is the JSON record of
    the part's file. Its row number `row[i]` belongs at position `slot[i]` in the circular array of
    environment `env[i]`.
    """
    check_options(like, streams)
    extents, located = table_extents(like, streams), {}
    for table, extent in extents.items():
        records = group["tables"].get(table, [])
        if "blocks" in group:
            listed = read_part(data, group["blocks"][table])
            check_blocks(table, listed, records, extent.sizes)
            located[table] = locate_blocks(listed, len(records))
        elif table != "priorities":  # Formats 1 and 2 keep the priorities in the table "items".
            check_rows(table, sum(map(count_rows, records)), extent.sizes)
            located[table] = _locate_in_order(records, extent.sizes)
        check_table(like, table, records, extent, "blocks" in group)
    return (
        (table, part, row, env + group["first_stream"], extents[table].slot(env, rank))
        for table, each in located.items()
        for part, (row, env, rank) in zip(group["tables"].get(table, []), each, strict=True)
    )


def _locate_in_order(
    records: list[Json], sizes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Works like `blocks.locate`, for a table of format 1 or 2.

    Such a table lists the `sizes[0]` rows of environment 0, oldest first, then the `sizes[1]` rows
    of environment 1, and so on.
    """
    ends, done = np.cumsum(sizes, dtype=np.int64), 0
    for rows in map(count_rows, records):
        row = np.arange(rows)
        env = np.searchsorted(ends, done + row, side="right")
        yield row, env, done + row - (ends - sizes)[env]
        done += rows


def _padded(column: np.ndarray, length: int, fill: int = 0) -> np.ndarray:
    if not (missing := length - len(column)):
        return column
    return np.concatenate([column, np.full((missing, *column.shape[1:]), fill, column.dtype)])


def _count_envs(group: Json) -> int:
    return count_rows(group["tables"]["streams"][0])


# Checks that a checkpoint's manifest agrees with itself and with the saved data.
#
# The manifest is the JSON file that describes a checkpoint. A correct checksum shows that the
# manifest has not changed since it was written, but not that its entries make sense together.


def check_groups(firsts: list[int], counts: list[int], streams: int) -> None:
    """Raises ValueError unless the checkpoint has the data of every environment exactly once.

    Each device saved a consecutive range of environments. Range `i` starts at environment number
    `firsts[i]`, and has `counts[i]` environments. `streams` is the total number of environments.
    """
    if [*firsts, streams] != [0, *itertools.accumulate(counts)]:
        raise ValueError(
            f"{DISAGREES} groups of {counts} environments, starting at {firsts}, do not cover the "
            f"{streams} environments exactly."
        )


def check_options(empty: Store, streams: Table) -> None:
    """Raises ValueError unless the saved counters `streams` are those that `empty` has too."""
    metadata = Metadata(empty)
    for column, needed in [
        ("observations", metadata.has_episodes),
        ("starts", bool(metadata.starts)),
        ("seen", metadata.rule is not None),
        ("alpha", metadata.prioritized),
    ]:
        if needed != (column in streams):
            raise ValueError(
                f"{DISAGREES} the options and the data disagree on whether there is {column!r}."
            )


def check_rows(table: str, rows: int, sizes: np.ndarray) -> None:
    """Raises ValueError unless a table has as many `rows` as the sum of `sizes`."""
    if rows != sizes.sum():
        raise ValueError(
            f"{DISAGREES} the table {table!r} has {rows} rows, but should have {sizes.sum()}."
        )


def check_blocks(table: str, blocks: Table, parts: list[Json], sizes: np.ndarray) -> None:
    """Raises ValueError unless a table's block list agrees with its parts and with `sizes`."""
    check_rows(table, blocks["rows"].sum(), sizes)
    lengths = np.array([*map(count_rows, parts)])
    if (
        np.unique(blocks["part"]).tolist() != [*range(len(parts))]
        or (blocks["offset"] + blocks["rows"] > lengths[blocks["part"]]).any()
    ):
        raise ValueError(f"{DISAGREES} the table {table!r} has other parts than its blocks need.")


def check_table(
    empty: Store, table: str, parts: list[Json], extent: Extent, has_format_3: bool
) -> None:
    """Raises ValueError unless some saved data fits into the new buffer or ring `empty`.

    The data must not exceed the capacity, and must have the shapes and dtypes that `empty` stores.

    Args:
        empty: The buffer or ring that the data is about to be loaded into.
        table: Which kind of data to check, such as "items" or "observations".
        parts: The JSON records of the files that one device saved for this kind of data.
        extent: How many entries of this kind each environment saved, and has room for.
        has_format_3: False if the checkpoint has format 1 or 2.
    """
    if extent.sizes.max() > extent.slots:
        raise ValueError(
            f"{DISAGREES} an environment has {extent.sizes.max()} {table}, but its capacity is "
            f"{extent.slots}."
        )
    one = np.zeros(1, np.int32)
    columns = dict(jax.eval_shape(functools.partial(export_rows, table=table), empty, one, one))
    if table == "items" and not has_format_3:
        if "obs_slot" in columns:
            columns["observation"] = columns.pop("obs_slot")
        if Metadata(empty).prioritized:
            export = functools.partial(export_rows, table="priorities")
            columns |= jax.eval_shape(export, empty, one, one)
    expected = {name: (x.dtype.name, [*x.shape[1:]]) for name, x in columns.items()}
    for part in parts:
        found = {name: (x["dtype"], x["shape"][1:]) for name, x in part["columns"].items()}
        if found != expected:
            raise ValueError(
                f"{DISAGREES} the table {table!r} has the columns {found}, but should have "
                f"{expected}."
            )
