"""A *group*: the tables of some adjacent streams, which one device held when they were saved.

The table "streams" has a row for each. The other tables list their rows stream after stream, and
are written and read in *parts*, so that there is never a second copy of a store in memory.
"""

import collections
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay import storage
from jaxreplay.checks.arrays import size_of
from jaxreplay.io import consistency, folder, parts
from jaxreplay.io.description import Saved, count_streams
from jaxreplay.io.structure import Json
from jaxreplay.statistics.normalizer import Normalizer
from jaxreplay.statistics.tables import export_normalizer, import_normalizer

PART_BYTES = 32 * 2**20
# The other tables, and the column of "streams" that says how many rows each stream has there.
_SIZE_COLUMNS = {"items": "size", "observations": "observations", "starts": "starts"}


def write(data: Path, first_stream: int, value: Saved) -> None:
    """Leaves the group's entry in a file, for the process that writes the manifest."""
    written: dict[str, list[Json]] = collections.defaultdict(list)
    for table, columns in _export(value):
        name = f"{table}-{first_stream}-{len(written[table])}"
        written[table].append(parts.write(data, name, columns))
        folder.flush(data / name)
    entry = json.dumps({"first_stream": first_stream, "tables": written})
    (data / f"group-{first_stream}.json").write_text(entry, "ascii")


def collect(data: Path, streams: int) -> list[Json]:
    """Takes the entries that `write` left, which must cover all streams."""
    groups = []
    for file in data.glob("group-*.json"):
        groups.append(json.loads(file.read_text("ascii")))
        file.unlink()
    if sum(map(_streams, groups)) != streams:
        raise OSError(f"Some processes' data is not in {data}. Save to a folder that all share.")
    return sorted(groups, key=lambda group: group["first_stream"])


def read(empty: Any, data: Path, saved: Json, wanted: range) -> Any:
    """Loads the `wanted` streams into `empty`, which has just that many."""
    firsts = [group["first_stream"] for group in saved["groups"]]
    consistency.check_groups(firsts, [*map(_streams, saved["groups"])], count_streams(saved))
    groups = [
        (group, parts.read(data, group["tables"]["streams"][0]))
        for group in saved["groups"]
        if wanted.start - _streams(group) < group["first_stream"] < wanted.stop
    ]
    skip = wanted.start - groups[0][0]["first_stream"]
    streams = jax.tree.map(
        lambda *columns: np.concatenate(columns)[skip : skip + len(wanted)], *(x for _, x in groups)
    )
    if isinstance(empty, Normalizer):
        return import_normalizer(empty, streams)

    for group, sizes in groups:
        for table, size_column in _SIZE_COLUMNS.items():
            consistency.check_table(empty, table, group["tables"], sizes.get(size_column))
    store = storage.import_streams(empty, streams)
    for group, sizes in groups:
        for table, part, stream, rank in _located_parts(group, sizes):
            env = np.where(stream < wanted.stop, stream - wanted.start, -1)
            if (env >= 0).any():
                columns = jax.tree.map(_padded, parts.read(data, part))
                store = storage.import_rows(store, _padded(env, -1), _padded(rank), columns, table)
                jax.block_until_ready(store)  # or parts could pile up in memory
    return store


def _export(value: Saved) -> Iterator[tuple[str, parts.Table]]:
    """Yields each part, with its table's name."""
    if isinstance(value, Normalizer):
        yield "streams", export_normalizer(value)
        return
    streams, one = storage.export_streams(value), np.zeros(1, np.int32)
    yield "streams", streams
    for table, size_column in _SIZE_COLUMNS.items():
        if (sizes := streams.get(size_column)) is None:
            continue
        export = functools.partial(storage.export_rows, table=table)
        row_bytes = 32 + size_of(jax.eval_shape(export, value, one, one))  # with its addresses
        most = 1 << max(PART_BYTES // row_bytes, 1).bit_length() - 1
        for first in range(0, sizes.sum(), most):
            rows = min(most, sizes.sum() - first)
            columns = export(value, *map(_padded, _locate(sizes, first, rows)))
            yield table, {key: np.asarray(x)[:rows] for key, x in columns.items()}


def _located_parts(
    group: Json, sizes: parts.Table
) -> Iterator[tuple[str, Json, np.ndarray, np.ndarray]]:
    """Yields each part with its table's name, its rows' streams, and their ranks in those."""
    for table, size_column in _SIZE_COLUMNS.items():
        first_row = 0
        for part in group["tables"].get(table, []):
            stream, rank = _locate(sizes[size_column], first_row, parts.count_rows(part))
            first_row += len(rank)
            yield table, part, stream + group["first_stream"], rank


def _locate(sizes: np.ndarray, first_row: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For some rows of a table: each one's stream, and its rank in that stream."""
    ends, row = np.cumsum(sizes, dtype=np.int64), first_row + np.arange(rows)
    stream = np.searchsorted(ends, row, side="right")
    return stream.astype(np.int32), (row - (ends - sizes)[stream]).astype(np.int32)


def _padded(column: np.ndarray, fill: int = 0) -> np.ndarray:
    """Pads to a power of two rows, so that parts of many lengths compile few programs."""
    missing = (1 << (len(column) - 1).bit_length()) - len(column)
    if not missing:
        return column
    return np.concatenate([column, np.full((missing, *column.shape[1:]), fill, column.dtype)])


def _streams(group: Json) -> int:
    return parts.count_rows(group["tables"]["streams"][0])
