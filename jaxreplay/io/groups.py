"""A group: the tables of some adjacent streams, which one device held when they were saved."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.io import folder, parts, restoring, tables
from jaxreplay.io.description import Saved
from jaxreplay.io.exporting import export
from jaxreplay.io.structure import Json


def write(data: Path, first_stream: int, value: Saved) -> None:
    """Leaves the group's entry in a file, for the process that writes the manifest."""
    written: dict[str, list[Json]] = collections.defaultdict(list)
    for table, columns in export(value):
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
    groups = [
        (group, parts.read(data, group["tables"]["streams"][0]))
        for group in saved["groups"]
        if wanted.start - _streams(group) < group["first_stream"] < wanted.stop
    ]
    skip = wanted.start - groups[0][0]["first_stream"]
    streams = jax.tree.map(
        lambda *columns: np.concatenate(columns)[skip : skip + len(wanted)], *(x for _, x in groups)
    )
    if saved["kind"] == "normalizer":
        return restoring.restore_normalizer(empty, streams)

    store = restoring.restore_streams(empty, streams)
    for group, sizes in groups:
        for table, part, stream, place in _located_parts(group, sizes):
            env = stream - wanted.start
            env = np.where(env < len(wanted), env, -1)
            if (env >= 0).any():
                store = restoring.restore_rows(store, table, env, place, parts.read(data, part))
                jax.block_until_ready(store)  # or parts could pile up in memory
    return store


def _located_parts(
    group: Json, sizes: parts.Table
) -> Iterator[tuple[str, Json, np.ndarray, np.ndarray]]:
    """Yields each part with its table's name, its rows' streams, and their places in those."""
    for table, size_column in tables.SIZE_COLUMNS.items():
        first_row = 0
        for part in group["tables"].get(table, []):
            stream, place = tables.locate(sizes[size_column], first_row, _rows(part))
            first_row += len(place)
            yield table, part, stream + group["first_stream"], place


def _streams(group: Json) -> int:
    return _rows(group["tables"]["streams"][0])


def _rows(part: Json) -> int:
    return next(iter(part["columns"].values()))["shape"][0]
