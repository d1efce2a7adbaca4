"""Saves one table so that a later save has to write only the rows that have changed.

Each environment's circular array is cut at fixed positions, and the stored rows between two cuts
are a *block*. A row never moves in its array, so adding steps changes only the blocks at the newest
and the oldest end. A block is recognized by a SHA-256 digest of its position and its contents.

Blocks are small, so that little is written even if there are many environments. Many blocks
therefore share one file, called a *part*. The table's *block list* says where each block is.

    environment 0    | a0 | a1 | a2 |        part 0:  a0 b0    (the oldest blocks)
    environment 1    | b0 | b1 | b2 |        part 1:  a1 b1
                                             part 2:  a2 b2    (the newest blocks)
"""

import collections
import functools
import hashlib
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import chunks
from jaxreplay.aliases import PyTree
from jaxreplay.checkpoints import background
from jaxreplay.checkpoints.arguments import Json
from jaxreplay.checkpoints.backends import DataFolder
from jaxreplay.checkpoints.compression import (
    Table,
    as_bytes,
    count_rows,
    is_intact,
    read_part,
    write_part,
)
from jaxreplay.checkpoints.export import Extent, columns_of, export_rows
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.scalars import is_key

_BLOCKS_PER_ENV = 256
_SMALLEST_BLOCK_BYTES = 4096  # This keeps the block list below 1% of the table's size.
_DIGEST_BYTES = 16
_HASHING_THREADS = 2


class TableReader:
    """Reads one table of a store that is being saved, a part at a time.

    `like` has the shapes of the store that the checkpoint describes, if that is another one.
    """

    def __init__(self, store: Any, table: str, extent: Extent, like: Any = None) -> None:
        self.extent, self._export = extent, functools.partial(export_rows, store, table=table)
        self.row_bytes = max(size_of(columns_of(like or store, table)), 1)
        capacity = extent.slots * len(extent.sizes)
        # Exporting a row takes the row's own memory, plus 32 bytes for the indices that gather it.
        most = min(chunks.MAX_BYTES // (self.row_bytes + 32), capacity)
        self.rows_per_part = max(
            min(_part_bytes(capacity * self.row_bytes) // self.row_bytes, most), 1
        )

    def read(self, env: np.ndarray, rank: np.ndarray) -> Table:
        """Returns the `rank[i]`-th oldest row of each `env[i]`."""
        # Every call has the same length, so only the first save compiles anything.
        padding = 0, self.rows_per_part - len(env)
        rows = self._export(*(np.pad(x.astype(np.int32), padding) for x in (env, rank)))
        return {key: np.asarray(column)[: len(env)] for key, column in rows.items()}


def write_table(
    data: DataFolder, name: str, source: TableReader, old_parts: list[Json], old_list: Json | None
) -> tuple[list[Json], Json]:
    """Saves a table, and returns the JSON records of its parts and of its block list.

    `old_parts` and `old_list` are those records from the earlier checkpoint, if there is one.
    """
    blocks, records, known = _cut(source), [*old_parts], _known(data, old_list)
    part, offset = np.full((2, len(blocks["rows"])), -1, np.int64)
    digests, intact = [np.zeros((0, _DIGEST_BYTES), np.uint8)], _check_in_thread(data, old_parts)
    waiting: list[tuple[np.ndarray, Table]] = []  # blocks and their rows, for the next new part

    def write_waiting() -> None:
        chosen = np.concatenate([numbers for numbers, _ in waiting])
        columns = jax.tree.map(
            lambda *x: np.concatenate(x) if x[1:] else x[0], *(x for _, x in waiting)
        )
        part[chosen], offset[chosen] = len(records), _starts(blocks["rows"][chosen])
        records.append(write_part(data, f"{name}-{len(records)}", columns))
        waiting.clear()

    def keep(chosen: np.ndarray, columns: Table, firsts: np.ndarray) -> None:
        """Queues the blocks `chosen`, whose rows begin at `firsts` in `columns`."""
        rows = _ranges(firsts, blocks["rows"][chosen])
        if (
            sum(blocks["rows"][x].sum() for x, _ in waiting) + len(rows) > source.rows_per_part
            and waiting
        ):
            write_waiting()
        is_all = np.array_equal(rows, np.arange(len(next(iter(columns.values()), rows))))
        waiting.append(
            (chosen, columns if is_all else {key: x[rows] for key, x in columns.items()})
        )

    # Each row is read once, oldest first, so that a `Replay` can soon overwrite its oldest rows.
    for chosen, columns, own in _hashed(source, blocks):
        digests.append(own)
        part[chosen], offset[chosen] = np.array([known.get(bytes(x), (-1, -1)) for x in own]).T
        if (changed := np.array([x < 0 or not intact[x].result() for x in part[chosen]])).any():
            part[chosen[changed]] = -1
            keep(chosen[changed], columns, _starts(blocks["rows"][chosen])[changed])

    # A part is kept only while at least half of its rows are in use, so the folder never needs more
    # than twice the space of a first save.
    for number, record in enumerate(old_parts):
        chosen = np.flatnonzero(part == number)
        if 0 < 2 * blocks["rows"][chosen].sum() < count_rows(record):
            keep(chosen, read_part(data, record), offset[chosen])
    if waiting:
        write_waiting()
    wait(intact)
    kept, part = np.unique(part, return_inverse=True)
    blocks |= {"digest": np.concatenate(digests), "part": part, "offset": offset}
    columns = {k: x if k == "digest" else x.astype(np.int32) for k, x in blocks.items()}
    return [records[number] for number in kept], write_part(data, f"{name}-blocks", columns)


def write_arrays(data: DataFolder, arrays: PyTree, earlier: Json) -> list[list[Json]]:
    """Saves the plain arrays of a flashbax state, and returns the records of each array's parts.

    A part is a slice along the array's longest axis. It keeps its file from the checkpoint
    `earlier` if it has not changed.
    """
    old = {part["name"]: part for array in earlier.get("arrays", []) for part in array}
    leaves = enumerate(jax.tree.leaves(arrays))
    return [_write_array(data, f"array-{number}", leaf, old) for number, leaf in leaves]


def locate_blocks(blocks: Table, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields `(row, env, rank)` for each of a table's `count` parts, given its block list.

    Row number `row[i]` of the part is the `rank[i]`-th oldest row of environment `env[i]`. The
    part's other rows are out of date.
    """
    order = np.argsort(blocks["part"], kind="stable")
    bounds = np.searchsorted(blocks["part"][order], np.arange(count + 1))
    for number in range(count):
        chosen = order[bounds[number] : bounds[number + 1]]
        rows = blocks["rows"][chosen]
        env = np.repeat(blocks["stream"][chosen], rows)
        yield _ranges(blocks["offset"][chosen], rows), env, _ranges(blocks["rank"][chosen], rows)


def _cut(source: TableReader) -> Table:
    """Returns each block's environment, the rank of its first row, and its number of rows.

    The blocks are sorted from old to new. Blocks that will be overwritten at about the same time
    then share a part, and the whole part can be deleted.
    """
    first, sizes, slots = source.extent
    length = max(slots // _BLOCKS_PER_ENV, _SMALLEST_BLOCK_BYTES // source.row_bytes)
    length = max(min(length, source.rows_per_part // 4), 1)
    ranks = (np.arange(0, slots, length) - first[:, None]) % slots
    ranks = np.sort(np.minimum(np.c_[np.zeros_like(first), ranks, sizes], sizes[:, None]))
    rows = np.diff(ranks)
    number, env = np.nonzero(rows.T)
    return {"stream": env, "rank": ranks[env, number], "rows": rows[env, number]}


def _hashed(source: TableReader, blocks: Table) -> Iterator[tuple[np.ndarray, Table, np.ndarray]]:
    """Yields the numbers of some blocks, their rows, and a digest for each block."""
    slots = source.extent.slot(blocks["stream"], blocks["rank"])
    positions = np.c_[blocks["stream"], slots, blocks["rows"]].astype(np.int64)
    jobs: collections.deque[tuple[np.ndarray, Table, Future[bytes]]] = collections.deque()

    def oldest() -> tuple[np.ndarray, Table, np.ndarray]:
        chosen, columns, job = jobs.popleft()
        return chosen, columns, np.frombuffer(job.result(), np.uint8).reshape(-1, _DIGEST_BYTES)

    # Threads hash the rows while the next ones are read. Waiting for them bounds the memory.
    for chosen, columns in _batches(source, blocks):
        hashing = background.in_thread(functools.partial(_hash, positions[chosen], columns))
        jobs.append((chosen, columns, hashing))
        if len(jobs) >= _HASHING_THREADS:
            yield oldest()
    while jobs:
        yield oldest()


def _hash(positions: np.ndarray, columns: Table) -> bytes:
    """Hashes consecutive blocks of `columns`. `positions` has their `(env, slot, rows)`."""
    kinds = [(key, x.dtype.name, x.shape[1:]) for key, x in sorted(columns.items())]
    seed, rows = hashlib.sha256(repr(kinds).encode()), positions[:, 2]
    raw = [as_bytes(columns[key]).reshape(rows.sum(), -1) for key in sorted(columns)]
    digests = []
    for position, start, count in zip(positions, _starts(rows), rows, strict=True):
        digest = seed.copy()
        digest.update(position.tobytes())
        for column in raw:
            digest.update(column[start : start + count].data)
        digests.append(digest.digest()[:_DIGEST_BYTES])
    return b"".join(digests)


def _known(data: DataFolder, old_list: Json | None) -> dict[bytes, list[int]]:
    """Returns the earlier checkpoint's part and first row for each of its digests."""
    if old_list is None or not is_intact(data, old_list):
        return {}
    old = read_part(data, old_list)
    where = np.c_[old["part"], old["offset"]].tolist()
    return dict(zip(map(bytes, old["digest"]), where, strict=True))


def _check_in_thread(data: DataFolder, old_parts: list[Json]) -> list[Future[bool]]:
    """Returns whether each part is intact, as futures that are resolved in order."""
    results = [Future[bool]() for _ in old_parts]

    def check() -> None:
        for part, result in zip(old_parts, results, strict=True):
            try:
                result.set_result(is_intact(data, part))
            except Exception as error:
                result.set_exception(error)

    background.in_thread(check)
    return results


def _batches(source: TableReader, blocks: Table) -> Iterator[tuple[np.ndarray, Table]]:
    """Reads the blocks, and yields the numbers and rows of as many at a time as fit in a part."""
    starts = _starts(blocks["rows"])
    ends, done = starts + blocks["rows"], 0
    while done < len(starts):
        background.check_not_cancelled()
        stop = int(np.searchsorted(ends, starts[done] + source.rows_per_part, side="right"))
        chosen, done = np.arange(done, stop), stop
        rows = blocks["rows"][chosen]
        env, rank = np.repeat(blocks["stream"][chosen], rows), _ranges(blocks["rank"][chosen], rows)
        yield chosen, source.read(env, rank)


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts, dtype=np.int64) - counts


def _ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Joins ranges of integers. For example, firsts `[5, 0]` and counts `[2, 1]` give `5, 6, 0`."""
    return np.repeat(firsts - _starts(counts), counts) + np.arange(counts.sum())


def _write_array(data: DataFolder, name: str, leaf: Any, old: dict[str, Json]) -> list[Json]:
    if not hasattr(leaf, "dtype"):
        leaf = jnp.asarray(leaf)
    leaf = jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf
    dtype, leaf = jax.dtypes.canonicalize_dtype(leaf.dtype), leaf if leaf.ndim else leaf[None]
    axis = leaf.shape.index(max(leaf.shape))
    written: list[Json] = []
    length = leaf.shape[axis]
    part_length = max(_part_bytes(size_of(leaf)) * length // max(size_of(leaf), 1), 1)
    for start in range(0, length, part_length):
        values = np.asarray(
            leaf[(slice(None),) * axis + (slice(start, start + part_length),)], dtype
        )
        digest = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
        digest.update(as_bytes(values).data)
        part = old.get(part_name := f"{name}-{len(written)}", {})
        if part.get("sha256") != digest.hexdigest() or not is_intact(data, part):
            part = write_part(data, part_name, {"values": values})
        written.append(part | {"sha256": digest.hexdigest()})
    return written


def _part_bytes(total: int) -> int:
    # A part is deleted or written again as a whole, so it should be a small share of the total.
    return min(max(total // 100, 2**18), chunks.MAX_BYTES)
